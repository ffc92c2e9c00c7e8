"""`device=`. The meta device needs no hardware; the CUDA tests skip without a GPU."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import Loader

pytestmark = pytest.mark.slow


@pytest.fixture
def cuda(torch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.cuda


@pytest.fixture(params=["cpu", "meta", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


def test_every_tensor_of_a_step_arrives_on_the_device(tmp_path, either_server, device, torch):
    columns = {"n": [1, 2, 3], "tokens": [[1], [], [2, 3]], "text": ["a", "b", "c"]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    with Loader(tmp_path, 4, pad_last=True, output="torch", device=device, server=either_server) as loader:
        [sent] = loader
    with Loader(tmp_path, 4, pad_last=True, server=either_server) as loader:
        [moved] = (batch.to_torch(torch.device(device)) for batch in loader)
    assert sent["_valid"].device.type == device
    for batch in sent, moved:
        assert {tensor.device.type for tensor in [batch["n"], *batch["tokens"]]} == {device}
        assert [tensor.shape for tensor in [batch["n"], *batch["tokens"][:3]]] == [(4,), (1,), (0,), (2,)]
        assert batch["text"][:3] == ["a", "b", "c"]


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_a_device_that_is_not_there_is_a_value_error(numbers, server, device):
    with pytest.raises(ValueError, match=device):
        next(iter(Loader(numbers, 4, output="torch", device=device, server=server)))


def test_a_gpu_that_lags_far_behind_still_sees_every_row(tmp_path, either_server, cuda, torch):
    """Each batch is freed while its kernels are still queued, so a buffer reused early changes the result."""
    stored = np.random.default_rng(0).integers(256, size=(512, 2**16), dtype="u1")
    np.save(tmp_path / "a.npy", stored)
    seen = []
    with (
        cuda.stream(cuda.Stream()),
        Loader(tmp_path, 8, output="torch", device="cuda", server=either_server) as loader,
    ):
        for batch in loader:
            cuda._sleep(20_000_000)  # cycles
            seen.append(batch["data"].clone())
        assert torch.equal(torch.cat(seen).cpu(), torch.from_numpy(stored))


def test_a_bare_cuda_is_the_device_that_is_current_at_first_use(numbers, server, cuda):
    last = cuda.device_count() - 1
    with Loader(numbers, 4, output="torch", device="cuda", server=server) as loader, cuda.device(last):
        assert {batch["data"].device.index for batch in loader} == {last}


def test_pin_memory_pins_where_there_is_a_gpu_and_warns_elsewhere(numbers, server, torch):
    has_gpu, threads = torch.cuda.is_available(), torch.get_num_threads()
    with (
        contextlib.nullcontext() if has_gpu else pytest.warns(UserWarning, match="no CUDA device"),
        Loader(numbers, 4, output="torch", pin_memory=True, server=server) as loader,
    ):
        tensors = [batch["data"] for batch in loader]
    assert torch.cat(tensors).tolist() == list(range(22))
    assert {tensor.is_pinned() for tensor in tensors} == {has_gpu}
    assert torch.get_num_threads() == threads
    for options in {}, {"output": "torch", "device": "cpu"}:
        with pytest.raises(ValueError, match="pin_memory needs"):
            Loader(numbers, pin_memory=True, **options)
