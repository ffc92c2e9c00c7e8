"""One set of checks over every feature: exactly once, level ranks, resume, failover and ownership."""

import io
import itertools
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from batchwire import Batching, Context, Csv, Dataset, Loader, Mix, Pack, Raw, Server, Shuffle, ops
from tests.extensions import EXTENDED
from tests.support import delta, media, writers
from tests.support.chats import said, write_tokenizer
from tests.support.numbered import ranks
from tests.support.recordio import pack, write_records
from tests.support.servers import ServerProcess
from tests.support.stores import KINDS
from tests.support.transports import DIRECT, TRANSPORTS
from tests.support.user_code import jitter

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is weak")

ROWS = 61
CONFIG = """
[datasets.squares]
indexable = "tests.support.user_code:Squares"
arguments = {rows = 61}
workers = 2

[datasets.chats]
source = "chats.jsonl"
ops = [{op = "Chat", column = "messages", tokenizer = "tokenizer"}]

[maps.jitter]
function = "tests.support.user_code:jitter"
workers = 2
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, stores):
    folder, rng, numbers = tmp_path_factory.mktemp("promises"), np.random.default_rng(0), np.arange(ROWS)
    grid = rng.integers(0, 99, (ROWS, 6, 6)).astype(np.float32)
    np.save(folder / "x_0.npy", grid)
    np.save(folder / "y_0.npy", numbers)
    np.savez_compressed(folder / "both.npz", x=grid, y=numbers)
    (folder / "samples").mkdir()
    for number in numbers:
        np.save(folder / "samples" / f"{number}.npy", rng.random((number % 4 + 1, 2)))
    table = {
        "id": np.arange(2 * ROWS),
        "maybe": [None if n % 5 == 0 else n for n in range(2 * ROWS)],
        "text": [f"row {n}" for n in range(2 * ROWS)],
        "tokens": [[n] * (n % 3) for n in range(2 * ROWS)],
    }
    pq.write_table(pa.table(table), folder / "table.parquet", row_group_size=25)

    def jpeg():
        file = io.BytesIO()
        Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8)).save(file, "JPEG")
        return file.getvalue()

    write_records(folder / "images.rec", [pack(n, n, jpeg()) for n in range(ROWS)])
    write_records(folder / "damaged.rec", [pack(n, n, b"?" if n % 20 == 0 else jpeg()) for n in range(ROWS)])
    texts = [{"__key__": f"{n:02}", "cls": n % 3, "txt": f"row {n}"} for n in range(ROWS)]
    for name in "samples.tar", "samples.tar.gz":
        writers.write_tar(folder / name, texts)
    for name in "lines.jsonl", "lines.jsonl.zst":
        writers.write_jsonl(folder / name, texts)
    (folder / "items.json").write_text(json.dumps(texts, indent=1))
    (folder / "rows.csv").write_text("Title\nid,text\n" + "".join(f'{n},"row\n{n}"\n' for n in range(ROWS)))
    (folder / "lines.txt").write_text("".join(f"line {n}\n" for n in range(ROWS)))
    writers.write_tfrecord(
        folder / "examples.tfrecord", [{"n": [n], "t": [b"x"] * (n % 3)} for n in range(ROWS)]
    )
    writers.write_arrow(folder / "table.arrow", pa.table(table)[:ROWS], rows=9, stream=True)
    writers.write_megatron(folder / "documents", [[n] * (3 + n % 2) for n in range(2 * ROWS)])
    (folder / "carried").mkdir()
    for number, size in enumerate([100, 2, 80]):
        pq.write_table(pa.table({"t": [[number] * size]}), folder / f"carried/{number}.parquet")
    writers.write_llmc(folder / "llmc.bin", range(2 * ROWS))
    deltalake.write_deltalake(
        folder / "delta",
        pa.table(table).append_column("half", [np.arange(2 * ROWS) % 2]),
        partition_by=["half"],
    )
    mapped = {"delta.columnMapping.mode": "name"}
    deltalake.write_deltalake(folder / "mapped", pa.table(table), configuration=mapped)
    delta.Log(folder / "mapped").delete(range(0, 2 * ROWS, 2))
    for number in numbers:
        (folder / "classes" / str(number % 3)).mkdir(parents=True, exist_ok=True)
        (folder / "classes" / str(number % 3) / f"{number}.jpg").write_bytes(jpeg())
    pictures = sorted(f"{number % 3}/{number}.jpg" for number in numbers)
    pq.write_table(pa.table({"path": pictures}), folder / "paths.parquet")
    shutil.copytree(folder / "classes", folder / "repository/train")
    shutil.copytree(folder / "classes/0", folder / "repository/test")
    writers.write_jsonl(
        folder / "repository/train/metadata.jsonl", [{"file_name": name} for name in pictures]
    )
    (folder / "archives").mkdir()
    for number in numbers:
        np.savez(folder / "archives" / f"{number}.npz", x=grid[number], y=number)
    masks = rng.integers(0, 9, (ROWS, 24, 32)).tolist()
    masked = {"data": [jpeg() for _ in numbers], "mask": masks, "box": [[[0, 1, 2 + n, 20]] for n in numbers]}
    pq.write_table(pa.table(masked), folder / "masked.parquet")
    sounds = [media.sound_file(media.noise(80 + n, seed=n), 8000, "FLAC") for n in range(ROWS)]
    film = media.video_file(frames=8, height=16, width=16)
    pq.write_table(pa.table({"sound": sounds, "film": [film] * ROWS}), folder / "media.parquet")
    (folder / "toys").mkdir()
    (folder / "toys/text.lines").write_text("".join(f"line {n}\n" for n in range(ROWS)))
    np.save(folder / "toys/boxed.npy", grid)
    writers.write_jsonl(folder / "chats.jsonl", [{"messages": said("a", str(n))} for n in range(ROWS)])
    write_tokenizer(folder / "tokenizer")
    (folder / "config.toml").write_text(f"allow = {stores.prefixes}\n{CONFIG}")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in stores.hub.environment().items():
            patch.setenv(name, value)
        yield folder


def features(folder):
    """Each has 61 rows an epoch."""
    x, table = folder / "x_0.npy", folder / "table.parquet"
    half = [("id", ">=", ROWS)]
    augment = ops.Image("data", size=8, crop="random_resized", flip=True)
    tidy = [ops.FillNull("maybe", -1), ops.Cast("maybe", "float32"), ops.Cast("id", "float32")]
    recorded = [
        ops.Audio("sound", seconds=0.012, crop="random"),
        ops.Video("film", frames=2, fps=15, size=4, crop="random", flip=True),
    ]
    marks = {"positions": "positions", "segments": "segments"}
    halves = Dataset(folder / "documents.bin", pack=Pack("tokens", 4, split=False, **marks)).split([1, 1])
    return {
        "raw": (Dataset(x, format=Raw("f4", shape=(6, 6), header_bytes=128)), {}),
        "llmc": (Dataset(folder / "llmc.bin", pack=Pack("data", 2)), {}),
        "megatron": (Dataset(folder / "documents.idx").select(slice(ROWS)), {}),
        "arrow": (folder / "table.arrow", {}),
        "jsonl": (folder / "lines.jsonl", {}),
        "compressed jsonl": (folder / "lines.jsonl.zst", {}),
        "json": (folder / "items.json", {}),
        "csv": (Dataset(folder / "rows.csv", format=Csv(skip_rows=1, types={"id": "int16"})), {}),
        "text": (folder / "lines.txt", {}),
        "webdataset": (folder / "samples.tar", {}),
        "compressed webdataset": (folder / "samples.tar.gz", {}),
        "tfrecord": (folder / "examples.tfrecord", {}),
        "image folder": (Dataset(folder / "classes", ops=[augment]), {}),
        "split of a repository, with metadata": (Dataset(folder / "repository", split_name="train"), {}),
        "read": (
            Dataset(
                folder / "paths.parquet",
                ops=[ops.Read("path", root=folder / "classes", into="data"), augment],
            ),
            {},
        ),
        "npz files": (Dataset(folder / "archives", format="npz-files"), {}),
        "pruned delta": (Dataset(folder / "delta", filter=[("half", "==", 1)], prune=True), {}),
        "delta with deleted rows": (folder / "mapped", {}),
        "split of whole documents": (halves[0], {}),
        "named mix": (Mix({"a": (halves[0], 2), "b": (halves[1], 1), "c": (halves[1], 0)}, rows=ROWS), {}),
        "weights": (Dataset(table, filter=half), {"shuffle": Shuffle(window_rows=24, weights="id")}),
        "parallel arrays": ({"x": folder / "x_*.npy", "y": folder / "y_*.npy"}, {}),
        "compressed npz": (folder / "both.npz", {}),
        "ragged samples": (Dataset(folder / "samples", format="npy-files", ops=[ops.Ragged("data")]), {}),
        "filter": (Dataset(table, filter=half, ops=[ops.Nullable("maybe"), ops.Pad("tokens")]), {}),
        "numbers": (Dataset(table, filter=half, ops=[*tidy, ops.Stack(["id", "maybe"], "both")]), {}),
        "pack": (Dataset(table, pack=Pack("tokens", 3, stride=4, separator=-1)), {}),
        "carried pack": (Dataset(folder / "carried", pack=Pack("t", 3, remainder="pad")), {}),
        "crop": (Dataset(x, ops=[ops.Crop("data", (3, 3)), ops.Normalize("data", 1, 2)]), {}),
        "image": (Dataset(folder / "images.rec", ops=[augment]), {}),
        "fill": (Dataset(folder / "damaged.rec", ops=[augment], on_error="fill"), {}),
        "mix": (Mix([(x, 0.7), (Dataset(x, ops=[ops.Normalize("data", 0, 2)]), 0.3)], rows=ROWS), {}),
        "indexable": ("squares", {}),
        "chat": ("chats", {}),
        "map": (Dataset(x, ops=[ops.Map("jitter")]), {}),
        "batched map": (Dataset(x, ops=[ops.Map("jitter", batched=True)]), {}),
        "callable map": (Dataset(x, ops=[ops.Map(jitter, workers=1), ops.Crop("data", (3, 3))]), {}),
        "ids": (
            Dataset(table, filter=half, ops=[ops.Hash(["text", "tokens"], 99), ops.Jagged("tokens")]),
            {},
        ),
        "masks": (Dataset(folder / "masked.parquet", ops=[replace(augment, masks="mask", boxes="box")]), {}),
        "context": (
            Dataset(table, filter=half, context=Context({"id": [-2, 0], "text": [1]}, edges="repeat")),
            {},
        ),
        "budget": (
            Dataset(table, filter=half, ops=[ops.Pad("tokens")], columns=["id", "tokens"]),
            {"batch_size": Batching(4, budget=5, length="tokens")},
        ),
        "groups": (Dataset(folder / "classes", ops=[augment]), {"batch_size": Batching(4, same="label")}),
        "sound and video": (Dataset(folder / "media.parquet", ops=recorded, accept="independent_crops"), {}),
        "toy format": (folder / "toys/text.lines", {}),
        "toy store": ("box://toys/boxed.npy", {}),
        **{kind: (table, {}) for kind in KINDS},  # which `feature` copies to that store
        "joined and padded": (x, {"batches_per_step": 2, "pad_last": True, "meta_columns": True}),
    }


def start(folder, *flags, **options):
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    arguments = "--allow", folder, "--allow", "box://toys", "--config", folder / "config.toml"
    env = {"PYTHONPATH": path, "BOX_ROOT": str(folder)}
    return ServerProcess(*arguments, *flags, command=EXTENDED, env=env, **options)


@pytest.fixture(scope="module")
def standing(folder):
    with start(folder) as process:
        yield process


@pytest.fixture(params=features(Path()))
def feature(request, folder, stores):
    data, options = features(folder)[request.param]
    if request.param in KINDS:
        data = Dataset(stores.prefix(request.param).put(data), filter=[("id", ">=", ROWS)])
    return request.param, data, {"shuffle": Shuffle(block_rows=3, window_rows=24), "seed": 3, **options}


def sized(batch_size, options):
    """A feature may bring a Batching of its own."""
    return {"batch_size": batch_size, **options}


def frozen(batches):
    """All that the batches hold, as plain values."""
    return [(b.epoch, b.step, b.index.tolist(), b.source.tolist(), b.to_arrow().to_pylist()) for b in batches]


def test_each_row_comes_once_and_ranks_stay_level(standing, feature):
    name, data, options = feature
    with ranks(data, world_size=3, server=standing.address, **sized(4, options)) as loaders:
        per_rank = [list(loader) for loader in loaders]
        steps = len(loaders[0]) if "batch_size" in options else 3 if "joined" in name else 6
        assert set(map(len, per_rank)) == set(map(len, loaders)) == {steps}
    rows = [
        (s, i)
        for batches in per_rank
        for b in batches
        for s, i in zip(b.source, b.index, strict=True)
        if i >= 0
    ]
    if isinstance(data, Mix):  # whose epoch is rounded up to whole steps
        assert len(rows) == len(set(rows)) == 6 * 4 * 3
    else:
        assert len(rows) == (ROWS - 4 if name == "fill" else ROWS)
        assert len(set(rows)) == len(rows) or name == "weights"


def test_a_resumed_run_has_the_same_values(standing, feature):
    _, data, options = feature
    with Loader(data, server=standing.address, **sized(4, options)) as first:
        batches = first.repeat(2)
        list(itertools.islice(batches, 5))
        with Loader(data, prefetch=1, server=standing.address, **sized(4, options)) as second:
            second.load_state_dict(first.state_dict())
            assert frozen(second.repeat(2)) == frozen(batches)


@pytest.fixture(scope="module")
def victim(folder):
    """Each test kills the server in this list, and leaves its replacement there for the next."""
    running = [start(folder, *DIRECT)]
    yield running
    running[0].kill()


@pytest.mark.slow
def test_held_batches_are_unchanged_by_losing_the_server(folder, standing, victim, feature):
    """The features take turns at the transports, which know nothing of them."""
    name, data, options = feature
    transport = TRANSPORTS[list(features(folder)).index(name) % len(TRANSPORTS)]
    with Loader(data, server=standing.address, **sized(2, options)) as undisturbed:
        expected = frozen(undisturbed.repeat(4))
    address = victim[0].address
    server = Server(address, shared_memory=transport == "shared_memory", direct=transport == "direct")
    with Loader(data, prefetch=1, server=server, **sized(2, options)) as loader:
        batches = loader.repeat(4)
        held = list(itertools.islice(batches, 3))
        victim[0].kill()
        victim[0] = start(folder, *DIRECT, listen=address)
        held += batches
        assert loader.stats()["transport"] == transport
        assert loader.stats()["reconnects"] > 0
    assert frozen(held) == expected
