"""Under `batchwire.hf`, padded and packed rows have the loss and the gradient of each document alone."""

import gc
import itertools

import pytest

from batchwire import Dataset, Loader, Mix, Pack, ops
from tests.support.tools import strict

pytestmark = pytest.mark.slow

BOTH = ["input_ids", "labels"]
ZEROS = dict.fromkeys(BOTH, 0)  # so that the trainer, and not the padding, must keep it out of the loss
PACK = Pack(BOTH, 16, split=False, pad=ZEROS, positions="where")
SHAPES = {
    "right": {"ops": [ops.Pad(BOTH, value=ZEROS)]},
    "left": {"ops": [ops.Pad(BOTH, 12, value=ZEROS, side="left")]},
    "packed": {"pack": PACK},
}


@pytest.fixture(scope="module", autouse=True)
def frameworks():
    """They are imported only once a test needs them, since the quick tests collect this file too."""
    global accelerate, docs, hf, torch, transformers
    transformers = pytest.importorskip("transformers")
    import accelerate
    import torch

    from batchwire import hf
    from tests.frameworks import documents as docs

    gc.freeze()  # Each run of a trainer collects garbage, which takes long among so many modules.
    yield
    gc.unfreeze()


@pytest.fixture
def load(tmp_path, server):
    def load(rows, shape=None, *, batch_size=3, dtype="int64", loader=(), **dataset):
        path = docs.write(tmp_path / "rows.parquet", rows, dtype)
        data = Dataset(path, **SHAPES.get(shape, {}) | dataset)
        return Loader(data, 2 if data.pack else batch_size, server=server, **dict(loader))

    return load


@pytest.fixture
def check(tmp_path, load):
    def check(model, shape=None, labels="same", *, trainer=(), **options):
        rows = docs.documents(labels)
        docs.assert_as_alone(model, rows, load(rows, shape, **options), tmp_path, **dict(trainer))

    return check


@pytest.fixture
def evaluate(tmp_path):
    def evaluate(model, loader, **options):
        with loader:
            return hf.Trainer(model, docs.arguments(tmp_path), **options).evaluate(loader)["eval_loss"]

    return evaluate


CAUSAL = {
    "rotary, eager": ("llama", "eager", {}),
    "rotary, sdpa": ("llama", "sdpa", {}),
    "learned": ("gpt2", None, {}),
    "learned, with an offset": ("opt", None, {"ffn_dim": 16, "word_embed_proj_dim": 16, "init_std": 0.4}),
    "counted from the padding's id": ("roberta", None, {"is_decoder": True}),
    "sliding": ("mistral", None, {"sliding_window": 4}),
    "partly sliding": ("gemma2", "eager", {"sliding_window": 4}),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("kind", "attention", "config"), CAUSAL.values(), ids=CAUSAL)
def test_causal_models(check, shape, kind, attention, config):
    check(docs.tiny(kind, attention=attention, **config), shape, trainer={"args": {"use_cache": True}})


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("kind", "attention"),
    [("bert", "eager"), ("roberta", "sdpa"), ("albert", "eager"), ("distilbert", "sdpa")],
)
def test_encoders_that_label_each_token(check, shape, kind, attention):
    check(docs.tiny(kind, "TokenClassification", attention), shape, "tags")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("kind", "pad_token"), [("bert", 1), ("llama", 1), ("gpt2", None)])
def test_classifiers(check, side, kind, pad_token):
    model = docs.tiny(kind, "SequenceClassification", pad_token_id=pad_token)
    check(model, labels="class", ops=[ops.Pad("input_ids", 12, side=side)], batch_size=3 if pad_token else 1)


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_encoder_decoder(check, side):
    model = docs.tiny("t5", "Seq2SeqLM", d_ff=16, decoder_start_token_id=1)
    check(model, labels="text", ops=[ops.Pad(BOTH, 12, value=ZEROS, side=side)])


@pytest.mark.parametrize("shape", SHAPES)
def test_flash_attention(check, monkeypatch, shape):
    """Transformers' own code runs, down to the kernels, for which plain attention stands in."""
    flash = transformers.modeling_flash_attention_utils

    def whole(q, k, v, **_):
        q, k, v = (each.transpose(-3, -2) for each in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(-3, -2)

    def varying(q, k, v, cu_seqlens_q, **_):
        sizes = cu_seqlens_q.diff().tolist()
        return torch.cat(list(map(whole, q.split(sizes), k.split(sizes), v.split(sizes))))

    kernels = (whole, varying, None, flash._pad_input, flash._unpad_input), (dict, dict)
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_, **__: kernels)
    model = docs.tiny("llama")
    model.config._attn_implementation = "flash_attention_2"
    check(model, shape)


@pytest.mark.parametrize("kind", ["mamba", "bloom", "rwkv"])
def test_a_model_that_cannot_keep_documents_apart_takes_padding_but_no_pack(check, kind):
    check(docs.tiny(kind), "left")
    with pytest.raises(ValueError, match="cannot keep the documents in a packed row apart"):
        check(docs.tiny(kind), "packed")


@pytest.mark.parametrize(
    ("kind", "task", "config"),
    [
        ("t5", "Seq2SeqLM", {"decoder_start_token_id": 1}),
        ("lfm2", "CausalLM", {"layer_types": ["conv", "full_attention"]}),
        ("modernbert", "MaskedLM", {"local_attention": 8}),
    ],
)
def test_other_models_that_take_no_pack(check, kind, task, config):
    with pytest.raises(ValueError, match="cannot keep the documents"):
        check(docs.tiny(kind, task, **config), "packed")


@pytest.mark.parametrize("kind", ["openai-gpt", "jamba"])
def test_a_faint_leak_is_not_taken_for_the_rounding_of_bfloat16(load, evaluate, kind):
    model = docs.tiny(kind, initializer_range=0.02, attn_layer_offset=1, use_mamba_kernels=False).bfloat16()
    with pytest.raises(ValueError, match="cannot keep the documents"):
        evaluate(model, load(docs.documents(), "packed"))


@pytest.mark.parametrize("segments", [None, "segments"])
def test_a_pack_of_whole_documents_needs_positions(check, segments):
    with pytest.raises(ValueError, match="positions="):
        check(docs.tiny("llama"), pack=Pack(BOTH, 16, split=False, segments=segments))


@pytest.mark.parametrize("positions", [None, "where"])
def test_a_pack_that_cuts_documents_keeps_the_pieces_apart_if_it_has_positions(load, tmp_path, positions):
    rows = docs.documents(lengths=[5, 6, 5])
    tokens = [token for row in rows for token in row["input_ids"]]
    edges = [0, 5, 8, 11, 16] if positions else [0, 8, 16]
    pieces = [dict.fromkeys(BOTH, tokens[start:stop]) for start, stop in itertools.pairwise(edges)]
    loader = load(rows, pack=Pack(BOTH, 8, positions=positions), dtype="uint16")
    docs.assert_as_alone(docs.tiny("llama"), pieces, loader, tmp_path)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int32", "uint32", "uint64"])
@pytest.mark.parametrize("shape", ["left", "packed"])
def test_any_integers(check, shape, dtype):
    check(docs.tiny("gpt2"), shape, dtype=dtype)


def copying(row, rng):
    return {**row, "labels": row["input_ids"]}


RENAMED = [ops.Rename("input_ids", "ids"), ops.Pad("ids", 12, side="left"), ops.Rename("ids_length", "n")]
ROUTES = {
    "two sides": {"ops": [ops.Pad("input_ids", side="left"), ops.Pad("labels", value=0)]},
    "all -100": {"ops": [ops.Pad(BOTH, value=-100, multiple=8)]},
    "renamed, cast": {
        "ops": [
            *RENAMED,
            ops.Rename("ids", "input_ids"),
            ops.Cast("input_ids", "int16"),
            ops.Pad("labels", 12),
        ]
    },
    "padded, mapped": {
        "columns": ["input_ids"],
        "ops": [ops.Pad("input_ids", 12, side="left"), ops.Map(copying, workers=1)],
    },
    "packed, mapped": {"pack": PACK, "ops": [ops.Map(copying, workers=1)]},
    "arguments' names": {
        "pack": Pack(BOTH, 16, split=False, positions="position_ids", segments="token_type_ids")
    },
    "renamed marks": {
        "pack": Pack(BOTH, 16, split=False, positions="a", segments="b"),
        "ops": [ops.Rename("a", "c"), ops.Rename("b", "attention_mask")],
    },
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_the_columns_say_what_they_are_after_other_ops(check, route):
    check(docs.tiny("gpt2"), trainer={"args": {"remove_unused_columns": False}}, **route)


@pytest.mark.parametrize(
    "shape",
    [
        {"ops": [ops.Pad([*BOTH, "attention_mask"], value=1)]},
        {"pack": Pack([*BOTH, "attention_mask"], 16, split=False, positions="at")},
    ],
)
def test_a_stored_attention_mask(load, tmp_path, shape):
    rows = [row | {"attention_mask": [1] * len(row["labels"])} for row in docs.documents("tags")]
    docs.assert_as_alone(docs.tiny("bert", "TokenClassification"), rows, load(rows, **shape), tmp_path)


def test_padding_that_a_crop_has_hidden_is_refused(check):
    with pytest.raises(ValueError, match="its padding is unknown"):
        check(docs.tiny("gpt2"), ops=[ops.Pad(BOTH, 12, side="left"), ops.Crop(BOTH, (8,), start="center")])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_mix(server, tmp_path, shape):
    rows = docs.documents()
    data = Dataset(docs.write(tmp_path / "a.parquet", rows), **SHAPES[shape])
    loader = Loader(Mix([(data, 1), (data, 1)]), 2, server=server, meta_columns=True, output="torch")
    docs.assert_as_alone(docs.tiny("llama"), rows, loader, tmp_path)


def test_a_servers_named_datasets(serve, tmp_path):
    rows = docs.documents()
    path = docs.write(tmp_path / "a.parquet", rows)
    (tmp_path / "server.toml").write_text(f"""
        [datasets.packed]
        source = "{path}"
        pack = {{column = {BOTH}, length = 16, split = false, positions = "at"}}
        [datasets.padded]
        source = "{path}"
        ops = [{{op = "Pad", column = {BOTH}, side = "left"}}]
    """)
    address = serve("--config", tmp_path / "server.toml").address
    for name in "packed", "padded":
        docs.assert_as_alone(docs.tiny("gpt2"), rows, Loader(name, 2, server=address), tmp_path)


def tokenizer(side):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(50)}, "0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="1", padding_side=side)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("way", ["tokenizer", "language", "rows", "whole", "copied"])
def test_collators(check, shape, way):
    wider = {} if shape == "packed" else {"pad_to_multiple_of": 8}
    language = transformers.DataCollatorForLanguageModeling(tokenizer("left"), mlm=False, **wider)
    options = {
        "tokenizer": {"trainer": {"processing_class": tokenizer("right")}},
        "language": {"trainer": {"data_collator": language}, "columns": ["input_ids"]},
        "rows": {"trainer": {"data_collator": torch.utils.data.default_collate}},
        "whole": {"loader": {"collate_fn": lambda batch: batch.to_torch()}},
        "copied": {
            "loader": {"output": "torch", "collate_fn": lambda batch: dict.fromkeys(BOTH, batch["input_ids"])}
        },
    }[way]
    if way == "language":
        pad = ops.Pad("input_ids", side="right" if shape == "right" else "left")
        options |= (
            {"pack": Pack("input_ids", 16, split=False, positions="at")}
            if shape == "packed"
            else {"ops": [pad]}
        )
    check(docs.tiny("gpt2"), shape, **options)


def test_a_collate_fns_own_mask_of_blocks_is_kept(check):
    def collate(batch):
        blocks = (batch["segments"][:, :, None] == batch["segments"][:, None, :]).tril()
        return batch | {"attention_mask": blocks[:, None]}

    pack = Pack(BOTH, 16, split=False, positions="position_ids", segments="segments")
    check(docs.tiny("gpt2"), pack=pack, loader={"output": "torch", "collate_fn": collate})


def test_lists_that_only_the_collator_pads(check):
    collator = transformers.DataCollatorForSeq2Seq(tokenizer("right"))
    check(docs.tiny("gpt2"), dtype="int32", trainer={"data_collator": collator})


@pytest.mark.parametrize("shape", SHAPES)
def test_a_model_of_ones_own_around_a_transformers_model(load, evaluate, shape):
    class Own(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = docs.tiny("gpt2", use_cache=False)

        def forward(self, input_ids, labels, attention_mask=None, position_ids=None):
            return self.inner(
                input_ids, labels=labels, attention_mask=attention_mask, position_ids=position_ids
            )

    model, rows = Own(), docs.documents()
    loader = load(rows, shape, loader={"collate_fn": lambda batch: batch.to_torch()})
    assert evaluate(model, loader) == pytest.approx(docs.alone(model.inner, rows), rel=1e-4)


def test_a_model_that_reads_the_marks_itself_gets_them(load, evaluate):
    class Own(torch.nn.Module):
        def forward(self, input_ids, labels, where):
            assert (labels[where == 0] == -100).all()
            return {"loss": where.float().max()}

    assert evaluate(Own(), load(docs.documents(lengths=[9, 4]), "packed")) == 8


def test_fit_inputs_false_gives_the_columns_as_they_are(load, evaluate):
    model, rows = docs.tiny("llama"), docs.documents(lengths=[8, 8])
    joined = [{name: rows[0][name] + rows[1][name] for name in BOTH}]
    loss = evaluate(model, load(rows, pack=Pack(BOTH, 16, split=False)), fit_inputs=False)
    assert loss == pytest.approx(docs.alone(model, joined), rel=1e-4)


def test_left_padding_stays_where_generation_needs_it(load, tmp_path):
    class Trainer(hf.TrainerMixin, transformers.Seq2SeqTrainer):
        pass

    model, rows = docs.tiny("gpt2", eos_token_id=None), docs.documents(lengths=[3, 7, 5])
    args = transformers.Seq2SeqTrainingArguments(tmp_path, use_cpu=True, predict_with_generate=True)
    with load(rows, "left") as loader:
        made = Trainer(model, args).predict(loader, max_new_tokens=4).predictions[:, 12:16]
    each = [
        model.generate(torch.tensor([row["input_ids"]]), max_new_tokens=4)[0, -4:].tolist() for row in rows
    ]
    assert made.tolist() == each


@pytest.mark.parametrize("shape", SHAPES)
def test_prepare_fits_the_model_that_is_prepared_even_after_it(load, shape):
    accelerator, model, rows = accelerate.Accelerator(cpu=True), docs.tiny("gpt2"), docs.documents()
    with load(rows, shape, batch_size=8, dtype="uint16") as loader:
        batches = hf.prepare(accelerator, loader)
        prepared = accelerator.prepare(model)
        loss = sum(prepared(**batch, num_items_in_batch=sum(docs.LENGTHS) - 8).loss for batch in batches)
    assert loss.item() == pytest.approx(docs.alone(model, rows), rel=1e-4)


TEXTS = [
    "The river rose in the night, and by morning the lower field was under water.",
    "Bread needs flour, water, salt and time.",
    "She closed the door.",
    "Trains to the coast leave every hour from the second platform.",
]


@pytest.mark.parametrize(
    ("name", "task", "shapes"),
    [
        ("distilbert/distilgpt2", "CausalLM", 3),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM", 3),
        ("distilbert/distilbert-base-uncased", "MaskedLM", 3),
        ("google-t5/t5-small", "Seq2SeqLM", 2),
    ],
)
def test_pretrained_models(load, evaluate, name, task, shapes):
    try:
        encode = transformers.AutoTokenizer.from_pretrained(name)
        model = getattr(transformers, f"AutoModelFor{task}").from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        (pytest.fail if strict() else pytest.skip)(f"{name} cannot be downloaded: {error}")
    rows = [dict.fromkeys(BOTH, ids) for ids in encode(TEXTS)["input_ids"]]
    expected = docs.alone(model, rows)
    pads = [{"ops": [ops.Pad(BOTH, value=ZEROS, side=side)]} for side in ("right", "left")]
    for shape in [*pads, {"pack": Pack(BOTH, 32, split=False, positions="at")}][:shapes]:
        assert evaluate(model, load(rows, dtype="uint16", **shape)) == pytest.approx(expected, rel=1e-4)
