"""What a model must be given, so that it treats each document as it would treat that document alone.

Transformers' models differ in this, by architecture, kind of attention and release, and one that is given the
wrong form raises nothing. So each form is tried on a few tokens, and used only if it gives the right output.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, TypeAlias

import torch
from accelerate.utils import extract_model_from_parallel, send_to_device

Form: TypeAlias = Callable[[torch.Tensor], dict[str, Any]]
"""Makes a model's further arguments, from a mask of the real tokens or from their positions."""

_WINDOWS = ("sliding_window", "local_attention", "attention_window", "attention_chunk_size", "window_size")
_LEAKING_LAYERS = ("conv", "linear_attention", "hybrid", "compressed")
"""These carry one document into the next, though perhaps too faintly, or too far, for a trial to show."""
_TRIED_TOKENS = 3  # in each of two documents


def transformers_model(model: torch.nn.Module) -> Any:
    """The model itself, or the first that it wraps, if that is from transformers."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return next(
        (part for part in model.modules() if modeling and isinstance(part, modeling.PreTrainedModel)), None
    )


class ModelNeeds:
    """One model's needs. A trial calls the model, so ranks that share its weights must ask together."""

    def __init__(self, model: torch.nn.Module, accelerator: Any) -> None:
        outer = extract_model_from_parallel(model, keep_torch_compile=False)
        outer = outer.get_base_model() if hasattr(outer, "get_base_model") else outer  # PEFT's
        self.name = type(outer).__name__
        self.core = core = transformers_model(model)
        """None for a model of the user's own, of which only the arguments' names are known."""
        local = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
        self._tried = local if outer is core else core
        self._full_precision = accelerator.device.type == "cpu" and accelerator.mixed_precision == "no"
        parameters = inspect.signature(outer.forward).parameters
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self.own_arguments = set() if outer is core else set(parameters)
        """The arguments that the user's own code names, and so may give any meaning."""
        self.arguments = set(parameters)
        if core and self.takes_any:
            self.arguments |= set(inspect.signature(core.forward).parameters)
        self._config = core.config.get_text_config() if core else None
        self.is_encoder_decoder = bool(core and core.config.is_encoder_decoder)
        self.classifies_rows = type(core).__name__.endswith("ForSequenceClassification")
        self.predicts_next = bool(core and core.can_generate() and not self.is_encoder_decoder)
        """Whether each label is predicted from the tokens before it."""
        self._is_causal = self.predicts_next or (
            not self.is_encoder_decoder
            and any(getattr(part, "is_causal", None) is True for part in model.modules())
        )

    @property
    def pad_token(self) -> int | None:
        """Some models tell their padding by its id, whatever the mask says."""
        token = getattr(self._config, "pad_token_id", None)
        return (
            token if isinstance(token, int) and 0 <= token < getattr(self._config, "vocab_size", 0) else None
        )

    @property
    def reads_last_place(self) -> bool:
        """Whether it classifies a row by its last token, padding or not."""
        return self.classifies_rows and self._is_causal and self.pad_token is None

    @cached_property
    def left_padding(self) -> Form | None:
        """What goes with the attention mask of rows that are padded on the left. None if nothing serves."""
        if not self._is_causal:
            return None
        documents = self._documents()[:1]  # A classifier with no id for padding takes only one row.
        ids = torch.cat([torch.full_like(documents, self.pad_token or 0), documents], dim=1)
        real = (torch.arange(ids.shape[1]) >= _TRIED_TOKENS).expand_as(ids)
        masked = {"attention_mask": real.long()} if "attention_mask" in self.arguments else {}
        forms = [partial(self._after_padding, first) for first in self._first_positions()]
        return self._first_correct(ids, documents, ((form, masked | form(real)) for form in forms))

    def packing(self, positions: torch.Tensor) -> dict[str, Any] | None:
        """The arguments that keep these documents apart. None if the model cannot."""
        if self.core is None:
            return {"position_ids": positions} if "position_ids" in self.arguments else None
        arguments = self._packing(positions) if self._packing else None
        if arguments and "attention_mask" in arguments:  # which takes the place of the model's own window
            windows = (getattr(self._config, name, None) for name in _WINDOWS)
            if any(
                window and not (isinstance(window, int) and window >= positions.shape[1])
                for window in windows
            ):
                return None
        return arguments

    @cached_property
    def _packing(self) -> Form | None:
        layers = " ".join(getattr(self._config, "layer_types", None) or ())
        if self.is_encoder_decoder or self.classifies_rows or any(kind in layers for kind in _LEAKING_LAYERS):
            return None
        both = self._documents()
        documents = both[[0, 0]]
        ids = torch.cat([both, documents], dim=1)
        positions = torch.arange(_TRIED_TOKENS).repeat(2, 2)
        ways = [self._by_positions, *([self._by_mask] if "attention_mask" in self.arguments else [])]
        forms = [partial(way, first) for way in ways for first in self._first_positions()]
        return self._first_correct(ids, documents, ((form, form(positions)) for form in forms))

    def _first_positions(self) -> list[int]:
        """RoBERTa and its kin count from just after their padding's id."""
        return [0] if self.pad_token is None else [0, self.pad_token + 1]

    def _after_padding(self, first: int, real: torch.Tensor) -> dict[str, Any]:
        return self._accepted(position_ids=(real.cumsum(1) - 1).clamp(min=0) + first)

    def _by_positions(self, first: int, positions: torch.Tensor) -> dict[str, Any]:
        """Transformers finds the documents by their positions, but only with neither a mask nor a cache."""
        arguments = self._accepted(position_ids=positions + first, use_cache=False)
        if "flash" in self._attention and self.takes_any:  # which would find them only in a batch of one row
            starts = (positions.flatten() == 0).nonzero()[:, 0]
            edges = torch.cat([starts, starts.new_tensor([positions.numel()])]).int()
            longest = int(positions.max()) + 1
            arguments |= {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges}
            arguments |= {"max_length_q": longest, "max_length_k": longest}
        return arguments

    def _by_mask(self, first: int, positions: torch.Tensor) -> dict[str, Any]:
        documents = (positions == 0).cumsum(1)
        mask = (documents[:, :, None] == documents[:, None, :])[:, None]
        mask = mask.tril() if self._is_causal else mask
        if self._attention != "sdpa":  # The others add it to the scores.
            mask = (~mask).to(self.core.dtype) * torch.finfo(self.core.dtype).min
        return self._accepted(position_ids=positions + first, use_cache=False, attention_mask=mask)

    @property
    def _attention(self) -> str:
        return str(getattr(self._config, "_attn_implementation", ""))

    def _accepted(self, **arguments: Any) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if name in self.arguments}

    def _documents(self) -> torch.Tensor:
        """Two rows of ordinary tokens. A vocabulary's special ones are at its ends."""
        size = getattr(self._config, "vocab_size", 0) or 2
        tokens = [token % size for token in range(size // 3, size // 3 + 4 * _TRIED_TOKENS)]
        return torch.tensor([token for token in tokens if token != self.pad_token][: 2 * _TRIED_TOKENS]).view(
            2, -1
        )

    def _first_correct(
        self, ids: torch.Tensor, documents: torch.Tensor, trials: Iterable[tuple[Form, dict[str, Any]]]
    ) -> Form | None:
        """The first form under which the rows `ids`, which end with `documents`, give what those give alone.

        The rows differ only before that document, so they must also agree with each other. A fault is told
        from rounding by comparing it with that of giving the model no form at all.
        """
        alone, mixed = self._output(documents, {}), self._output(ids, {})
        if alone is None or mixed is None or alone.shape != mixed.shape:
            return None

        def errors(output: torch.Tensor) -> torch.Tensor:
            return torch.stack([(output - alone).norm(), (output[0] - output[-1]).norm()])

        exact = self._full_precision and self.core.dtype is torch.float32
        allowed = (1e-3 if exact else 0.15) * errors(mixed) + 1e-6 * alone.norm()
        for form, arguments in trials:
            if (found := self._output(ids, arguments)) is not None and (errors(found) <= allowed).all():
                return form
        return None

    def _output(self, ids: torch.Tensor, arguments: dict[str, Any]) -> torch.Tensor | None:
        """The model's output for the last document in each row. None if it refuses these arguments."""
        training = [part for part in self._tried.modules() if part.training]
        self._tried.eval()
        try:
            with torch.no_grad():
                output = self._tried(**send_to_device({"input_ids": ids, **arguments}, self.core.device))[0]
        except (TypeError, ValueError, IndexError, RuntimeError, AssertionError):
            return None
        finally:
            for part in training:
                part.training = True
        return (output if self.classifies_rows else output[:, -_TRIED_TOKENS:]).float()
