"""The server's large buffers are used again, but never while anything can still see them."""

import numpy as np
import pyarrow as pa
import pytest

from tests.support.internals import allocator

SIZE = 4 << 20


@pytest.fixture(autouse=True)
def room_for_two():
    allocator.keep_for_reuse(0)
    allocator.keep_for_reuse(4 * SIZE)
    yield
    allocator.keep_for_reuse(0)


def filled(value, size=SIZE):
    buffer = allocator.to_fill(size)
    assert len(buffer) == size
    buffer[:] = value
    return buffer


@pytest.mark.parametrize(
    "view",
    [
        lambda buffer: buffer[5:][::3],
        lambda buffer: buffer.reshape(-1, 64).view(np.int64).T[1].view(np.dtype((np.uint8, 8))),
        lambda buffer: buffer[9:].data,
        lambda buffer: pa.py_buffer(buffer[1:]).slice(7),
        lambda buffer: pa.array(buffer)[3:],
    ],
    ids=["slice", "reshaped", "memoryview", "arrow buffer", "arrow array"],
)
def test_any_view_keeps_a_buffer_from_being_used_again(view):
    kept = view(filled(1))
    for _ in range(4):
        filled(2)
    assert np.unique(np.asarray(kept, np.uint8)).tolist() == [1]


def test_freed_buffers_are_used_again_and_each_by_one_taker():
    buffers = [filled(1) for _ in range(4)]
    buffers.clear()
    again = [allocator.to_fill(SIZE - 100) for _ in range(2)]
    assert all((buffer == 1).all() for buffer in again)
    assert not np.shares_memory(*again)
