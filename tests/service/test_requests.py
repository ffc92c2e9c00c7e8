"""Malformed requests, on raw gRPC, get our own failures, and cost the server nothing."""

import io
import os
import random
import re
import threading
from pathlib import Path

import grpc
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from PIL import Image

from batchwire import Dataset, Loader, Mix, Pack, ops
from batchwire.v1 import batchwire_pb2 as pb
from tests.support.internals import SERVICE, data_to_message
from tests.support.servers import ServerProcess, eventually

ROUNDS = int(os.environ.get("BATCHWIRE_FUZZ_ROUNDS", "60"))
ROWS, MIB = 60, 1 << 20
NUMBERS = [0, 1, 2, 3, 7, 59, 60, 61, 2**31 - 1, 2**31, 2**32 - 1, 2**48, 2**62, 2**63 - 1, 2**63, 2**64 - 1]
REALS = [0.0, -1.0, 0.5, 5e-324, 1e308, -1e308, float("inf"), float("nan")]
TEXTS = [
    *("", "\0", "\x1b[2J", "é" * 5000, "x", "id", "text", "image", "tokens", "when", "data", "_index"),
    *("table", "array", "tokens", "npy", "npz", "npy-files", "parquet", "recordio", "in", "<", "!="),
    *("float16", "bfloat16", "float8_x", "int8", "bool", "complex64", "M8", "M8[as]", "m8[D]", "O", "V0"),
    *("U999999999", "(99999,99999)f8", "i4,i4", "random", "center", "pad", "trim", "CHW", "L"),
    *("NaN", "sNaN", "1E+999999999", "-Infinity", "9999-12-31", "0001-01-01T00:00:00+23:59", "23:59:59Z"),
    *ops.__all__,
    "__builtins__",
    "np",
]
DATA = [
    Dataset("array"),
    Dataset("array", ops=[ops.Crop("data", 2, start=1, axes=0, out_of_bounds="pad"), ops.Cast("data", "f2")]),
    Dataset("array", ops=[ops.Reinterpret("data", "uint8"), ops.Normalize("data", 1.0, 2.0)]),
    Dataset("array", ops=[ops.Crop("data", 2, out_of_bounds="trim"), ops.Ragged("data")]),
    Dataset("tokens", pack=Pack("data", 4, stride=2, separator=1, remainder="pad")),
    Dataset("table", pack=Pack("tokens", 4, stride=2, separator=1)),
    Dataset("table", filter=[[("id", ">", 3), ("text", "in", ["a", "b"])], [("x", "<", 0.5)]]),
    Dataset("table", filter=[("when", ">=", np.datetime64(0, "us"))], columns=["id", "when"]),
    Dataset(
        "table",
        ops=[
            ops.Pad("tokens", 3, value=1, overlong="truncate"),
            ops.FillNull("x", 2.0),
            ops.Rename("id", "key"),
        ],
    ),
    Dataset("table", ops=[ops.Nullable("id"), ops.FillNull("text", "a"), ops.Stack(["x"], "all")]),
    Dataset("table", ops=[ops.Image("image", size=4, resize=6, crop="random", flip=True)], on_error="fill"),
    Dataset("table", ops=[ops.Image("image", resize=6)]),
    Mix([("array", 0.7), ("array", 0.3)], rows=50),
]


class Raw:
    """A server of these tests' own, and a client that checks nothing."""

    def __init__(self, process):
        self.process, self.channel = process, grpc.insecure_channel(process.address)

    def open(self, message):
        return self._outcome(
            self.channel.unary_stream(f"/{SERVICE}/Open")(message, timeout=20), pb.OpenResponse
        )

    def call(self, messages):
        messages = (m if isinstance(m, bytes) else m.SerializeToString() for m in messages)
        return self.channel.stream_stream(f"/{SERVICE}/Read")(messages, timeout=20)

    def read(self, *messages):
        return self._outcome(self.call(messages), pb.ReadResponse)

    def _outcome(self, call, kind):
        """The last response. Anything but success or one of our own failures fails the test."""
        last = kind()
        try:
            for number, message in enumerate(call):
                last = kind.FromString(message)
                if number == 40 and not last.HasField("failure"):
                    call.cancel()
                    break
        except grpc.RpcError as error:
            assert last.failure.kind, f"{error.code()}: {error.details()}"
            assert "ran out of memory" not in last.failure.message
        return last

    def start(self, data="array", **fields):
        data = data_to_message(data if isinstance(data, Dataset | Mix) else Dataset(data), str)
        plan = self.open(pb.OpenRequest(data=data).SerializeToString()).plan
        usual = {"order_version": 1, "world_size": 1, "batch_size": 4}
        return pb.Start(data=data, digest=plan.digest, **{**usual, **fields}), plan.rows

    def peak_bytes(self):
        return 1024 * int(
            re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]
        )

    def assert_unharmed(self):
        with Loader("array", ROWS, server=self.process.address) as loader:
            assert np.array_equal(next(iter(loader))["data"], np.arange(ROWS * 4).reshape(ROWS, 4))
        assert "Traceback" not in self.process.log()
        assert self.peak_bytes() < 600 * MIB


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    folder, png = tmp_path_factory.mktemp("requests"), io.BytesIO()
    Image.new("RGB", (8, 6)).save(png, "PNG")
    np.save(folder / "array.npy", np.arange(ROWS * 4, dtype=np.float32).reshape(ROWS, 4))
    np.save(folder / "tokens.npy", np.arange(ROWS, dtype=np.uint16))
    np.lib.format.open_memmap(folder / "large.npy", "w+", np.uint8, (4, 4 * MIB))
    columns = {
        "id": range(ROWS),
        "x": [None if n % 7 == 0 else n / ROWS for n in range(ROWS)],
        "text": ["abc"[n % 3] for n in range(ROWS)],
        "tokens": [list(range(n % 5)) for n in range(ROWS)],
        "when": np.arange(ROWS).astype("M8[ms]"),
        "image": [png.getvalue()] * ROWS,
    }
    pq.write_table(pa.table(columns), folder / "table.parquet", row_group_size=16)
    named = [f"{path.stem}={path}" for path in folder.iterdir()]
    with ServerProcess(*named, "--memory", "64M", prefix=["prlimit", f"--data={3 << 30}"]) as process:
        raw = Raw(process)
        with raw.channel:
            yield raw


def walk(rows=ROWS, **fields):
    return pb.Span(walk=pb.Walk(lanes=1, lane_rows=rows // 4 * 4), **fields)


def absurd(rng, field):
    match field.cpp_type:
        case Field.CPPTYPE_STRING:
            text = rng.choice(TEXTS)
            return text.encode() if field.type == Field.TYPE_BYTES else text
        case Field.CPPTYPE_DOUBLE:
            return rng.choice(REALS)
        case Field.CPPTYPE_BOOL:
            return rng.random() < 0.5
        case Field.CPPTYPE_ENUM:
            return rng.choice([0, 1, 2, 99])
        case Field.CPPTYPE_INT64:
            return rng.choice([1, -1]) * rng.choice([n for n in NUMBERS if n < 2**63])
    return rng.choice([n for n in NUMBERS if n < 2**32 or field.cpp_type == Field.CPPTYPE_UINT64])


def messages_in(message, skip):
    yield message
    for field, value in message.ListFields():
        if field.message_type and field.name != skip:
            items = value.values() if hasattr(value, "items") else value if field.is_repeated else [value]
            for item in items:
                yield from messages_in(item, skip)


def mutate(rng, message, skip=None):
    """Give one field, anywhere in the message, a value that no client would."""
    target = rng.choice(list(messages_in(message, skip)))
    fields = [field for field, _ in target.ListFields()] if rng.random() < 0.5 else []
    field = rng.choice(fields or target.DESCRIPTOR.fields)
    value = getattr(target, field.name)
    if rng.random() < 0.1:
        target.ClearField(field.name)
    elif hasattr(value, "items"):
        value[rng.choice([*sorted(value), "column", "nonsense"])].Clear()
    elif field.is_repeated and field.message_type:
        value.add().CopyFrom(value[0])
    elif field.is_repeated:
        value[rng.randint(0, len(value)) :] = [absurd(rng, field)]
    elif field.message_type:
        value.SetInParent()
    else:
        setattr(target, field.name, absurd(rng, field))


def damaged(rng, message):
    data = bytearray(message.SerializeToString())
    at = rng.randrange(len(data))
    data[at : at + rng.choice([0, 1, 1, 1, 999])] = rng.randbytes(rng.choice([0, 1, 1, 1, 5]))
    return bytes(data)


def random_bytes(raw, rng):
    yield raw.open, rng.randbytes(rng.randrange(40))
    yield raw.read, rng.randbytes(rng.randrange(40))


def damaged_bytes(raw, rng):
    start, rows = raw.start(rng.choice(DATA))
    yield raw.open, damaged(rng, pb.OpenRequest(data=start.data))
    yield raw.read, damaged(rng, pb.ReadRequest(start=start, spans=[walk(rows)], credits=3))


def absurd_datasets(raw, rng):
    request = pb.OpenRequest(data=data_to_message(rng.choice(DATA), str), shuffle=pb.Shuffle())
    for _ in range(rng.choice([1, 1, 2])):
        mutate(rng, request)
    response = yield raw.open, request.SerializeToString()
    if plan := response.HasField("plan") and response.plan:
        start = pb.Start(data=request.data, digest=plan.digest, order_version=1, world_size=1, batch_size=4)
        yield raw.read, pb.ReadRequest(start=start, spans=[walk(plan.rows)], credits=2)


def absurd_reads(raw, rng):
    start, rows = raw.start(
        rng.choice([DATA[0], DATA[0], DATA[-1], DATA[-1], *DATA]), last_step=rng.randrange(3)
    )
    span = walk(rows)
    if rng.random() < 0.6:
        span.walk.shuffle.CopyFrom(pb.Shuffle(block_rows=3, window_rows=12))
    elif rng.random() < 0.6:
        span.picks.CopyFrom(pb.Picks(rows=[3, 1, 1], batch_rows=[2, 1]))
    request = pb.ReadRequest(start=start, spans=[span, span], credits=20)
    for _ in range(rng.randint(1, 3)):
        mutate(rng, request, skip="data")
    yield raw.read, request


@pytest.mark.parametrize("requests", [random_bytes, damaged_bytes, absurd_datasets, absurd_reads])
def test_malformed_requests_get_only_our_own_failures(raw, requests):
    faults, refused = {}, 0
    for seed in range(ROUNDS):
        calls, response = requests(raw, random.Random(seed)), None
        try:
            while True:
                send, message = calls.send(response)
                response = send(message)
                refused += response.HasField("failure")
        except StopIteration:
            pass
        except AssertionError as error:
            faults.setdefault(str(error)[:200], seed)
    assert not faults, "\n".join(f"seed {seed}: {fault}" for fault, seed in faults.items())
    assert refused > ROUNDS / 10
    raw.assert_unharmed()


def test_a_read_must_begin_with_its_start(raw):
    start, _ = raw.start()
    late = pb.ReadRequest(spans=[walk()], credits=1), pb.ReadRequest(start=start)
    for messages in late, (), (b"",):
        assert raw.read(*messages).failure.kind == pb.FAILURE_KIND_INVALID


def test_a_second_start_and_unknown_segments_change_nothing(raw):
    (start, _), (other, _) = raw.start(), raw.start("table", batch_size=9)
    second = pb.ReadRequest(start=other, spans=[walk()], credits=1, released=[0, 99], retired=[2**32 - 1])
    assert raw.read(pb.ReadRequest(start=start), second).chunk.batch_rows == [4]


def test_garbage_after_a_good_start_is_invalid(raw):
    assert raw.read(pb.ReadRequest(start=raw.start()[0]), b"\xff\xff").failure.kind == pb.FAILURE_KIND_INVALID


def test_too_many_spans_are_refused(raw):
    request = pb.ReadRequest(start=raw.start()[0], spans=[walk()] * 5000)
    assert raw.read(request).failure.kind == pb.FAILURE_KIND_LIMIT


def test_deeply_nested_values_are_invalid(raw):
    for depth in 20, 1000:
        request = pb.OpenRequest(data=data_to_message(DATA[6], str))
        value = request.data.dataset.filter[0].conditions[1].value
        for _ in range(depth):
            value = value.list.values.add()
        assert raw.open(request.SerializeToString()).failure.kind == pb.FAILURE_KIND_INVALID


@pytest.mark.parametrize("manner", ["listens on", "ends its input", "keeps adding credits"])
def test_huge_credits_from_a_client_that_reads_nothing_stay_within_the_memory_budget(raw, manner):
    start, _ = raw.start("large", batch_size=1)
    done = threading.Event()

    def requests():
        yield pb.ReadRequest(start=start, spans=[walk(4)] * 100, credits=2**32 - 1)  # 1.6 GB
        for _ in range(400 * (manner == "keeps adding credits")):
            done.wait(0.003)
            yield pb.ReadRequest(credits=2**32 - 1)
        if manner != "ends its input":
            done.wait()

    call, peaks = raw.call(requests()), [0]
    try:
        next(call)
        eventually(lambda: done.wait(0.4) or peaks.append(raw.peak_bytes()) or peaks[-1] == peaks[-2])
        assert peaks[-1] < 600 * MIB
        # It was only held back: once it reads, it gets more than the budget could hold.
        assert sum(len(next(call)) for _ in range(60)) > 64 * MIB
    finally:
        done.set()
        call.cancel()
    raw.assert_unharmed()
