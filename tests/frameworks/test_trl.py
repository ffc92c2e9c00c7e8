"""Chat against transformers, on TRL's templates, and TRL's trainers against their own loading."""

import datetime as dt
import json
import re
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from batchwire import DataError, Dataset, Loader, ops
from tests.support.chats import said, tokens, write_config, write_tokenizer
from tests.support.reading import read_table
from tests.support.servers import ServerProcess
from tests.support.writers import write_jsonl

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/finetuning.py"
PLACE = {"type": "object", "properties": {"city": {"type": "string", "description": "Où?"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The <tide>", "parameters": PLACE}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": {"city": "Brest"}}}
RESULT = {"role": "tool", "name": "tide", "tool_call_id": "call00001", "content": "3 m"}
ASKED, FIRST, AGAIN, SECOND = TALK = said(
    "the tide?", "High, crème 港.", "<|im_start|>assistant\nLow", "Yes."
)
CHATS = {
    "plain": [[ASKED, FIRST], [{"role": "system", "content": "Be brief."}, *TALK]],
    "greeting": [TALK[1:]],
    "tools": [[ASKED, FIRST | {"content": "", "tool_calls": [CALL]}, RESULT, *TALK[1:]]],
    "thinking": [[ASKED, FIRST | {"reasoning_content": "Moon"}, AGAIN, SECOND | {"thinking": "Sun"}]],
    "parts": [[ASKED | {"content": [{"type": "image"}, {"type": "text", "text": "What?"}]}, *TALK[1:]]],
}
TEMPLATES = {
    "qwen2_5": ["plain", "tools"],
    "qwen3": ["plain", "tools", "thinking"],
    "qwen3_vl": ["plain", "tools", "parts"],
    "llama3_1": ["plain", "tools"],
    "gptoss": ["plain", "tools", "thinking"],
    "gemma3": ["plain", "parts"],
    "olmo3_instruct": ["plain", "tools"],
    "smollm2": ["plain", "greeting"],
    "llama3": ["plain", "greeting"],
    "mistral": ["plain"],
    "phi3": ["plain"],
}


@pytest.fixture(scope="module")
def templates():
    return Path(pytest.importorskip("trl").__file__).with_name("chat_templates")


@pytest.fixture(scope="module")
def model(templates, tmp_path_factory):
    """The folder of a tiny random model. Its tokenizer has SmolLM2's template, and every one's tokens."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    texts = "".join((templates / f"{name}.jinja").read_text() for name in TEMPLATES)
    added, own = re.findall(r"<\|\w+\|>|<\w+_of_turn>", texts), (templates / "smollm2.jinja").read_text()
    folder = write_tokenizer(tmp_path_factory.mktemp("model"), "split", added=added, template=own)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=640, initializer_range=0.5, **sizes)).save_pretrained(folder)
    return str(folder)


def test_ids_are_transformers_and_labels_those_of_generation_marks(templates, model, tmp_path, monkeypatch):
    from transformers import AutoTokenizer
    from transformers.utils import chat_template_utils

    today = dt.date(2025, 1, 31)
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: today))
    tokenizer, datasets, chats = AutoTokenizer.from_pretrained(model), {}, {}
    for name, kinds in [*TEMPLATES.items(), ("gemma4", ["tools"])]:
        chats[name] = [(chat, TOOLS if kind == "tools" else None) for kind in kinds for chat in CHATS[kind]]
        path = write_jsonl(tmp_path / f"{name}.jsonl", [{"messages": m, "tools": t} for m, t in chats[name]])
        for variant in name, f"{name}_training":
            own = {"template": templates / f"{variant}.jinja", "tools": "tools", "date": today}
            datasets[variant] = path, {"tokenizer": model, **own}

    def theirs(variant, chat, tools):
        text = (templates / f"{variant}.jinja").read_text()
        marks = "training" in variant
        found = tokenizer.apply_chat_template(
            chat, tools, chat_template=text, return_assistant_tokens_mask=marks
        )
        pairs = zip(found["input_ids"], found.get("assistant_masks", ()), strict=False)
        return {"input_ids": found["input_ids"], "labels": [n if learnt else -100 for n, learnt in pairs]}

    def learnt(row):
        return tokenizer.decode([n for n in row["labels"] if n >= 0])

    with ServerProcess("--config", write_config(tmp_path / "config.toml", datasets)) as server:
        for name in TEMPLATES:
            marked = [theirs(f"{name}_training", *chat) for chat in chats[name]]
            assert tokens(read_table(f"{name}_training", server=server.address)) == marked, name
            rows = tokens(read_table(name, server=server.address))
            for row, chat, other in zip(rows, chats[name], marked, strict=True):
                assert row["input_ids"] == theirs(name, *chat)["input_ids"], name
                assert row == other or row["input_ids"] != other["input_ids"], name
            if name == "olmo3_instruct":  # whose marked variant ends a chat with another token
                assert learnt(rows[0]) == f"{FIRST['content']}</s>"
            else:
                assert rows[0] == marked[0], name
        # Qwen3 leaves out the reasoning of earlier turns, which its marked variant keeps.
        rewritten = learnt(read_table("qwen3", server=server.address)[-1])
        assert rewritten == "High, crème 港.<|im_end|>\n<think>\nSun\n</think>\n\nYes.<|im_end|>\n"
        # Gemma 4 writes a tool's result within the assistant's turn.
        with pytest.raises(DataError, match="cannot be told for sure"):
            read_table("gemma4", server=server.address)


def run(kind, model, data, folder, **options):
    """The losses of two updates, each of all the rows, and then of an evaluation."""
    import datasets
    import trl

    import batchwire.hf

    base, ours = getattr(trl, f"{kind}Trainer"), isinstance(data, Loader)
    data = data if ours else datasets.Dataset.from_list(data)
    usual = {"max_steps": 2, "learning_rate": 0.01, "logging_steps": 1, "save_strategy": "no", "bf16": False}
    usual |= {"per_device_train_batch_size": 8, "gradient_checkpointing": False, "disable_tqdm": True}
    settings = getattr(trl, f"{kind}Config")(str(folder), **usual | options)
    trainer = type("Mine", (batchwire.hf.TrainerMixin, base) if ours else (base,), {})(
        model, args=settings, train_dataset=data, eval_dataset=data
    )
    trainer.train()
    return [*(step["loss"] for step in trainer.state.log_history[:2]), trainer.evaluate()["eval_loss"]]


def test_the_example_has_the_loss_of_trls_own_loading_and_resumes(model, server, tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    whole = example["train"](tmp_path, model, steps=4)
    losses = [step["loss"] for step in whole.state.log_history[:4]]
    shutil.rmtree(tmp_path / "model/checkpoint-4")
    resumed = example["train"](tmp_path, model, steps=4)
    assert [step["loss"] for step in resumed.state.log_history[:4]] == losses
    assert resumed.model.lm_head.weight.equal(whole.model.lm_head.weight)

    stored = list(map(json.loads, (tmp_path / "chats/chats.jsonl").read_text().splitlines()))
    with Loader(example["packed"](tmp_path, model), 2, shuffle=True, server=server) as loader:
        rows = [stored[own["row"]] for n in next(iter(loader)).index for own in loader.locate(n)]
    options = {"assistant_only_loss": True, "per_device_train_batch_size": len(rows)}
    assert len(rows) > 2
    assert run("SFT", model, rows, tmp_path, **options)[0] == pytest.approx(losses[0], rel=1e-5)


def test_sft_on_padded_chats_and_on_rows_that_trl_prepares(model, server, tmp_path):
    rows = [{"messages": said(*["the tide", "plum " * n] * (1 + n % 2))} for n in range(1, 6)]
    path, options = write_jsonl(tmp_path / "a.jsonl", rows), {"assistant_only_loss": True}
    own = run("SFT", model, rows, tmp_path, **options)
    for listed in [ops.Chat("messages", model), ops.Pad(["input_ids", "labels"])], []:
        with Loader(Dataset(path, ops=listed), 3, server=server) as loader:
            found = run("SFT", model, loader, tmp_path, gradient_accumulation_steps=2, **options)
        assert found == pytest.approx(own, rel=1e-4)


def test_steps_that_cannot_be_done_a_row_at_a_time_are_refused(model, server, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "the", "completion": " tide", "label": True}] * 2)
    with Loader(path, 2, server=server) as loader:
        with pytest.raises(ValueError, match=r"packing_strategy='wrapped'.*use a Pack"):
            run("SFT", model, loader, tmp_path, packing=True, packing_strategy="wrapped")
        with pytest.raises(ValueError, match="several at a time"):
            run("KTO", model, loader, tmp_path)


def test_dpo_leaves_out_the_rows_that_trl_would(model, server, tmp_path):
    prompts = ["the", "tide", "ferry " * 200, "the tide", "plum " * 200, "plum " * 200, "plum"]
    rows = [{"chosen": said(p, "ferry"), "rejected": said(p, "plum plum")} for p in prompts]
    own, path = run("DPO", model, rows, tmp_path, max_length=150), write_jsonl(tmp_path / "a.jsonl", rows)
    with Loader(path, 2, output="torch", server=server) as loader:
        found = run("DPO", model, loader, tmp_path, max_length=150, gradient_accumulation_steps=4)
        assert found == pytest.approx(own, rel=1e-3) and own[1] < own[0]
        with pytest.raises(ValueError, match="precompute_ref_log_probs"):
            run("DPO", model, loader, tmp_path, precompute_ref_log_probs=True)
