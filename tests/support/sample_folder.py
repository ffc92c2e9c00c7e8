"""The small folder of data in which the manual's code runs. Making it needs no torch, and no download."""

import json
import random
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.support.chats import WORDS, said, write_tokenizer
from tests.support.media import noise, sound_file, video_file
from tests.support.servers import BATCHWIRE
from tests.support.writers import write_jsonl, write_tar

ROWS, EPISODE_ROWS = 2048, 64
CLASSES = ("cat", "dog")


def write_sample_folder(root):
    """Writes `data/`, `photos/`, `photos.csv`, `shards/`, `documents/`, `chats.jsonl`, `model/`, `tokens/`,
    `sounds/` and `videos/`."""
    rng = random.Random(0)

    def text(least, most):
        return " ".join(rng.choices(WORDS.split(), k=rng.randint(least, most)))

    _write_table(root, [text(2, 12) for _ in range(ROWS)])
    _write_photos(root)
    for shard in range(2):
        write_jsonl(_new(root / f"documents/{shard}.jsonl"), [{"text": text(20, 200)} for _ in range(256)])
    write_jsonl(root / "chats.jsonl", [{"messages": said(text(2, 12), text(2, 12))} for _ in range(64)])
    _write_model(write_tokenizer(root / "model"))
    tokenize = [BATCHWIRE, "tokenize", "documents", "--tokenizer", "model", "-o", "tokens"]
    subprocess.run(tokenize, cwd=root, check=True)

    video = video_file()
    for number in range(8):
        for word in "yes", "no":
            sound = sound_file(noise(8000 + 2000 * number, seed=number), 16000)
            _new(root / f"sounds/{word}/{number}.wav").write_bytes(sound)
        for gait in "walk", "run":
            _new(root / f"videos/{gait}/{number}.mp4").write_bytes(video)
    return root


def _new(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _write_table(root, texts):
    rng, ids = np.random.default_rng(0), np.arange(ROWS)
    x = rng.normal(size=(ROWS, 8)).astype(np.float32)
    columns = {
        "id": ids,
        "x": pa.FixedSizeListArray.from_arrays(x.ravel(), 8),
        "label": (x @ rng.normal(size=(8, 10))).argmax(axis=1),  # which a linear model can learn
        "text": texts,
        "user": [f"user-{n}" for n in rng.integers(100, size=ROWS)],
        "episode": ids // EPISODE_ROWS,
    }
    for shard in range(2):
        half = pa.table(columns).slice(shard * ROWS // 2, ROWS // 2)
        pq.write_table(half, _new(root / f"data/{shard}.parquet"))


def _write_photos(root):
    """The same 32 photos as class folders, as a table of paths and as tars."""
    rng, lines, samples = np.random.default_rng(0), ["path,label"], []
    for number in range(32):
        label = number % 2
        name = f"photos/{CLASSES[label]}/{number}.jpg"
        photo = Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8))
        photo.resize((320, 256 + number)).save(_new(root / name))
        lines.append(f"{name},{label}")
        samples.append({"__key__": f"{number:04}", "jpg": (root / name).read_bytes(), "cls": label})
    (root / "photos.csv").write_text("\n".join(lines) + "\n")
    for shard in range(2):
        write_tar(_new(root / f"shards/{shard:03}.tar"), samples[16 * shard : 16 * (shard + 1)])


def _write_model(folder):
    """A random Llama of one layer, as `save_pretrained` would write it."""
    width, vocabulary = 16, 512
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))

    rng, layer = np.random.default_rng(0), "model.layers.0"
    squares = [*(f"self_attn.{n}" for n in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    norms = ["model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    weights = {name: rng.normal(0, 0.5, (vocabulary, width)) for name in ("model.embed_tokens", "lm_head")}
    weights |= {f"{layer}.{name}_proj": rng.normal(0, 0.5, (width, width)) for name in squares}
    weights |= {name: np.ones(width) for name in norms}

    header, body = {"__metadata__": {"format": "pt"}}, b""
    for name, values in weights.items():
        start, body = len(body), body + values.astype("<f4").tobytes()
        header[f"{name}.weight"] = {"dtype": "F32", "shape": values.shape, "data_offsets": [start, len(body)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + body)
