"""Documents, tiny models, and what a model makes of each document alone."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers

from batchwire import hf

torch.set_num_threads(1)  # More would only wait for one another, on models as small as these.

LENGTHS = [5, 9, 2, 7, 3, 11, 1, 6]
SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 1,
    "bos_token_id": 2,
    "eos_token_id": 2,
    "initializer_range": 0.4,
}


def tiny(kind, task="CausalLM", attention=None, **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | config)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config, attn_implementation=attention)
    return without_dropout(model)


def without_dropout(model):
    for part in model.modules():
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0
        vars(part).update({name: 0.0 for name, value in vars(part).items() if "dropout" in name and value})
    return model


def documents(labels="same", lengths=LENGTHS):
    """Their `labels` are the "same" as their ids, "tags" for each id, a "class" or a "text" of their own."""
    rng = np.random.default_rng(0)
    make = {
        "same": lambda ids: ids,
        "tags": lambda ids: [token % 2 for token in ids],
        "class": lambda ids: ids[0] % 2,
        "text": lambda ids: rng.integers(3, 50, rng.integers(1, 12)).tolist(),
    }[labels]
    rows = [rng.integers(3, 50, length).tolist() for length in lengths]
    return [{"input_ids": ids, "labels": make(ids)} for ids in rows]


def write(path, rows, dtype="int64"):
    table, kind = pa.Table.from_pylist(rows), pa.type_for_alias(dtype)
    types = [(field.name, pa.list_(kind) if pa.types.is_list(field.type) else kind) for field in table.schema]
    pq.write_table(table.cast(pa.schema(types)), path)
    return path


def alone(model, rows, *, learn=False):
    """The mean loss of all the labels, with each row given to the model by itself."""
    shifted = hasattr(model, "generate") and not model.config.is_encoder_decoder
    counts = [np.size(row["labels"]) - shifted for row in rows]
    model.zero_grad()
    total = 0.0
    with torch.set_grad_enabled(learn):
        for row, count in zip(rows, counts, strict=True):
            if count:
                loss = model(**{name: torch.tensor([value]) for name, value in row.items()}).loss
                total = total + loss * count / sum(counts)
    if learn:
        total.backward()
    return float(total.detach())


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def gradients(model):
    return flat(torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters())


def arguments(folder, **options):
    """For plain gradient descent at a rate of 1, under which one update takes away the gradient."""
    descent = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    return transformers.TrainingArguments(folder, use_cpu=True, **descent | quiet | options)


def assert_as_alone(model, rows, loader, folder, args=(), **options):
    """In evaluation, and then in one update that accumulates all the loader's batches."""
    loss = alone(model, rows, learn=True)
    gradient, before = gradients(model), flat(model.parameters())
    args = arguments(folder, num_train_epochs=1, gradient_accumulation_steps=len(loader), **dict(args))
    with loader:
        trainer = hf.Trainer(model, args, train_dataset=loader, **options)
        np.testing.assert_allclose(trainer.evaluate(loader)["eval_loss"], loss, rtol=1e-4)
        np.testing.assert_allclose(trainer.train().training_loss, loss, rtol=1e-4)
        error = (before - flat(model.parameters()) - gradient).norm() / gradient.norm()
        assert error < 1e-3, f"The gradient is off by {error:.1%}"
