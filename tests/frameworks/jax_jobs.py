"""Jobs for test_jax.py, which need a JAX of their own: `devices`, or one of two `processes`."""

import contextlib
import functools
import sys

import numpy as np
import pytest

from batchwire import DataError, Dataset, Loader, ops

job, path, address, *rest = sys.argv[1:]
EXPECTED = sum(3 * n for n in range(61))


def loader(batch_size=8, columns=("n", "x"), ops=(), **options):
    return Loader(Dataset(path, columns=columns, ops=ops), batch_size, server=address, **options)


early = next(iter(loader(pad_last=True)))
assert "jax" not in sys.modules

import jax  # noqa: E402
from jax.experimental import multihost_utils  # noqa: E402
from jax.sharding import Mesh, NamedSharding, PartitionSpec  # noqa: E402


@jax.jit
def step(batch):
    return (batch["x"].sum(axis=1) * batch["_valid"]).sum(), batch["_valid"].sum()


def total(batches):
    return np.sum([[int(value) for value in step(batch)] for batch in batches], axis=0).tolist()


def over(axis):
    return NamedSharding(Mesh(np.array(jax.devices()), ["data"]), PartitionSpec(*axis))


def devices():
    jax.config.update("jax_num_cpu_devices", 4)
    moved = jax.device_put(early)
    assert type(moved) is dict and moved["n"].tolist() == list(range(8)) and moved["_valid"].all()
    assert total(loader(pad_last=True)) == [EXPECTED, 61]

    batches = list(loader(output="jax", device=over(["data"]), shuffle=True, pad_last=True))
    assert total(batches) == [EXPECTED, 61]
    assert all(list(batch) == ["n", "x", "_valid"] for batch in batches)
    assert {tuple(shard.data.shape for shard in b["x"].addressable_shards) for b in batches} == {
        ((2, 3),) * 4
    }
    assert next(iter(loader(output="jax", device=jax.devices()[2])))["x"].devices() == {jax.devices()[2]}

    seen = []
    with pytest.raises(ValueError, match="pad_last"):
        seen += (batch["n"] for batch in loader(output="jax", device=over(["data"])))
    assert np.concatenate(seen).tolist() == list(range(56))
    with pytest.raises(ValueError, match="Change batch_size"):
        next(iter(loader(6, output="jax", device=over(["data"]))))

    tidy = [ops.Jagged("list"), ops.Nullable("maybe")]
    batch = next(iter(loader(4, ["list", "maybe"], tidy, output="jax", device=over(["data"]))))
    assert {name: array.tolist() for name, array in batch.items()} == {
        "list_values": [1, 2, 2],
        "list_offsets": [0, 0, 1, 3, 3],
        "maybe": [0, 1, 0, 3],
        "maybe_is_null": [True, False, True, False],
    }
    with pytest.raises(DataError, match=r"'list'.*Pad"):
        next(iter(loader(columns=["list"], output="jax")))
    with pytest.raises(DataError, match=r"'big' holds 4294967296.*x64"):
        next(iter(loader(columns=["big"], output="jax")))
    with jax.enable_x64(True):
        assert next(iter(loader(2, columns=["big"], output="jax")))["big"].tolist() == [0, 2**32]
    narrowing()


def narrowing():
    """JAX would wrap each of these columns, or make it infinite."""
    cases = [
        ("big", []),
        ("big", [ops.Cast("big", "uint64")]),
        ("bigs", [ops.Pad("bigs")]),
        ("bigs", [ops.Jagged("bigs")]),
        ("huge", []),
        ("huge", [ops.Cast("huge", "complex128")]),
    ]
    for column, listed in cases:
        with pytest.raises(DataError, match=f"'{column}.*x64"):
            next(iter(loader(2, [column], listed, output="jax")))
        batch = next(iter(loader(2, [column], listed)))
        for hand_over in jax.device_put, jax.jit(lambda batch: batch):
            with pytest.raises(DataError, match=f"'{column}.*x64"):
                hand_over(batch)
            with jax.enable_x64(True):
                assert all(array.tolist() == batch[name].tolist() for name, array in hand_over(batch).items())
    with pytest.raises(DataError, match="'big'"):
        jax.device_put(list(loader(None, ["big"]))[1])
    (batch,) = loader(61, ["n", "maybe"], [ops.Cast("maybe", "float64")], output="jax")
    assert (batch["n"].dtype, batch["maybe"].dtype) == (np.int32, np.float32)


def processes(coordinator, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    # JAX has no setting that keeps its collectives on loopback.
    native = sys.modules["jaxlib._jax"]
    native.make_gloo_tcp_collectives = functools.partial(
        native.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.distributed.initialize(
        coordinator, 2, int(rank), coordinator_bind_address=coordinator, cluster_detection_method="deactivate"
    )
    batches = list(loader(4, output="jax", device=over(["data"]), shuffle=True, pad_last=True))
    assert {batch["x"].shape for batch in batches} == {(8, 3)}
    assert total(batches) == [EXPECTED, 61]
    assert total(loader(output="jax", device=over([]), pad_last=True, rank=0, world_size=1)) == [EXPECTED, 61]

    with pytest.raises(ValueError, match="rank and world_size"):
        next(iter(loader(4, output="jax", device=over([]))))
    with pytest.raises(ValueError, match="Pad with a length"):
        next(iter(loader(4, ["list"], [ops.Pad("list")], output="jax", device=over(["data"]))))
    steps = iter(loader(16, output="jax", device=over(["data"])))
    next(steps)
    with pytest.raises(ValueError, match=r"29 rows.*pad_last"):
        next(steps)

    for turn in "01":  # JAX's own store shows the later process that the seeds differ
        if turn == rank:
            with pytest.raises(ValueError, match="seed=1") if rank == "1" else contextlib.nullcontext():
                assert list(loader(columns=["n"], shuffle=True, seed=int(rank)))
        multihost_utils.sync_global_devices(turn)


{"devices": devices, "processes": processes}[job](*rest)
print("done")
