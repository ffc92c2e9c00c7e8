"""Writes the workloads' seeded data. Each writer makes one shard of a workload, and adds its own suffix."""

import functools
import io
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import writers
from tests.support.recordio import MAGIC, pack, write_records

VOCABULARY = 50257


def pixels(w, stem, rng):
    np.save(stem, rng.integers(256, size=(w.shard_rows, *w.shape), dtype=w.dtype))


def token_rows(w, stem, rng):
    np.save(stem, rng.integers(VOCABULARY, size=(w.shard_rows, *w.shape), dtype=w.dtype))


def raw_tokens(w, stem, rng):
    """Those of `token_rows`, with no header."""
    rng.integers(VOCABULARY, size=(w.shard_rows, *w.shape), dtype=w.dtype).tofile(stem.with_suffix(".bin"))


def megatron_tokens(w, stem, rng):
    """Those of `token_rows`, cut into documents."""
    tokens = rng.integers(VOCABULARY, size=(w.shard_rows, *w.shape), dtype=w.dtype).ravel()
    writers.write_megatron(stem, np.split(tokens, document_edges(len(tokens), rng)[1:-1]), w.dtype)


def vectors(w, stem, rng):
    np.save(stem, rng.random((w.shard_rows, *w.shape), w.dtype))


def sample(w, stem, rng):
    np.save(stem, rng.random(w.shape, w.dtype))


def clicks(w, stem, rng):
    """Shaped like a click log: a label, 13 log counts, and 26 hashed categories with Zipf's frequencies."""
    table = {"label": rng.binomial(1, 0.25, w.shard_rows).astype(np.int32)}
    for number, typical in enumerate(np.linspace(1, 5, 13)):
        counts = np.exp(rng.normal(typical, 1.5, w.shard_rows)).astype(np.int64)
        table[f"count{number}"] = np.log1p(counts).astype(np.float32)
    for number, distinct in enumerate(np.logspace(np.log10(4), 7, 26)):
        ranks = ((distinct + 1) ** rng.random(w.shard_rows)).astype(np.uint32)
        table[f"category{number}"] = (ranks * np.uint32(0x9E3779B1)).astype(np.int64)
    pq.write_table(pa.table(table), stem.with_suffix(".parquet"), row_group_size=1 << 16)


def scenery(rng):
    """1600 x 1600 pixels, with detail at every scale."""
    from PIL import Image

    picture = np.full((1600, 1600, 3), 128.0)
    for cell, strength, channels in (
        (256, 30, 3),
        (64, 20, 3),
        (16, 14, 1),
        (4, 15, 1),
        (2, 13, 1),
        (1, 10, 1),
    ):
        for channel in range(channels):
            noise = Image.fromarray(rng.normal(0, strength, (1600 // cell,) * 2).astype(np.float32))
            layer = np.asarray(noise.resize((1600, 1600), Image.Resampling.BICUBIC))[..., None]
            picture[..., slice(None) if channels == 1 else slice(channel, channel + 1)] += layer
    return picture.clip(0, 255).astype(np.uint8)


def photos(count, rng):
    """JPEGs of about 500 x 375 pixels and 90 KB, as in ImageNet."""
    from PIL import Image

    scene, jpegs = Image.fromarray(scenery(rng)), []
    while len(jpegs) < count:
        left, top, file = *rng.integers(1000, size=2), io.BytesIO()
        scene.crop((left, top, left + 500, top + rng.integers(333, 418))).save(file, "JPEG", quality=92)
        if MAGIC not in file.getvalue():  # so that the peers need not rejoin a record's parts
            jpegs.append(file.getvalue())
    return jpegs


@functools.cache
def panorama():
    from PIL import Image

    return Image.fromarray(np.tile(scenery(np.random.default_rng(0)), (2, 3, 1)))


def photo_file(w, stem, rng, *, width, height):
    left, top = rng.integers(1000, size=2)
    panorama().crop((left, top, left + width, top + height)).save(stem.with_suffix(".jpg"), quality=85)


large_photo = functools.partial(photo_file, width=3000, height=2000)
small_photo = functools.partial(photo_file, width=500, height=375)


def photo_records(w, stem, rng):
    records = [pack(row % 1000, row, jpeg) for row, jpeg in enumerate(photos(w.shard_rows, rng))]
    write_records(stem.with_suffix(".rec"), records)


def photo_tar(w, stem, rng):
    jpegs = enumerate(photos(w.shard_rows, rng))
    samples = ({"__key__": f"{stem.name}{row:05}", "jpg": jpeg, "cls": row % 1000} for row, jpeg in jpegs)
    writers.write_tar(stem.with_suffix(".tar"), samples)


def photo_folder(w, stem, rng):
    """A class of an image folder."""
    stem.mkdir(exist_ok=True)
    for row, jpeg in enumerate(photos(w.shard_rows, rng)):
        (stem / f"{row:05}.jpg").write_bytes(jpeg)


def photo_table(w, stem, rng):
    """As Hugging Face stores images: a struct of bytes and a path, in row groups of 100."""
    paths = [f"{row}.jpg" for row in range(w.shard_rows)]
    images = pa.StructArray.from_arrays([photos(w.shard_rows, rng), paths], ["bytes", "path"])
    table = pa.table({"image": images, "label": np.arange(w.shard_rows) % 1000})
    pq.write_table(table, stem.with_suffix(".parquet"), row_group_size=100)


def zipf(below, count, rng):
    """Ids from 1, each about as frequent as its reciprocal."""
    return below ** rng.random(count)


def document_edges(tokens, rng):
    """Lengths are lognormal, with a mean of 600. The last document is cut so that no token is left over."""
    lengths = 1 + rng.lognormal(np.log(600) - 0.5, 1, tokens // 400).astype(np.int64)
    return np.unique(np.append(lengths.cumsum().clip(max=tokens), 0))


def text_lines(w, stem, rng):
    """Web pages as JSON Lines: a number, a URL, a score, and some 2 KB of made-up words."""
    letters = np.array(list("etaoinshrdlucmfw"))
    words = np.array(["".join(rng.choice(letters, 2 + rank % 7)) for rank in range(30_000)], object)
    edges = np.cumsum([0, *(1 + rng.lognormal(np.log(400) - 0.5, 1, w.shard_rows).astype(np.int64))])
    texts = words[zipf(len(words), edges[-1], rng).astype(np.int64)].tolist()
    lines = (
        {"id": row, "url": f"https://example.com/{row}", "score": rng.random(), "text": " ".join(texts[a:b])}
        for row, (a, b) in enumerate(itertools.pairwise(edges))
    )
    writers.write_jsonl(stem.with_suffix(".jsonl"), lines)


def documents(w, stem, rng):
    tokens = w.shard_rows * w.shape[0]
    offsets = document_edges(tokens, rng)
    lists = pa.ListArray.from_arrays(offsets, zipf(VOCABULARY, tokens, rng).astype(w.dtype))
    table = pa.table({"input_ids": lists})
    pq.write_table(table, stem.with_suffix(".parquet"), row_group_size=1000, compression="zstd")


def interactions(w, stem, rng):
    """What a recommender trains on: a label, four numbers, two strings and three lists of ids."""
    rows = w.shard_rows
    table = {"label": rng.binomial(1, 0.25, rows).astype(np.int32)}
    for number in range(4):
        table[f"score{number}"] = rng.random(rows, np.float32)
    table["user"] = pa.array(rng.integers(10**11, 10**12, rows)).cast(pa.string())
    table["country"] = pa.array(np.char.add("C", rng.integers(200, size=rows).astype(str)))
    for name, mean_length in {"history": 30, "tags": 5, "queries": 10}.items():
        offsets = np.append(0, rng.poisson(mean_length, rows).cumsum())
        table[name] = pa.ListArray.from_arrays(offsets, zipf(1e6, offsets[-1], rng).astype(np.int64))
    pq.write_table(pa.table(table), stem.with_suffix(".parquet"), row_group_size=1 << 16)
