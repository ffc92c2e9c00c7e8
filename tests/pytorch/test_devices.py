"""`device=`. The meta device needs no hardware; the CUDA tests skip without a GPU."""

import collections
import contextlib
import dataclasses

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


def test_collate_fn_gets_cpu_tensors_and_what_it_makes_is_moved(numbers, server, device, torch):
    Pair = collections.namedtuple("Pair", "x more")

    @dataclasses.dataclass(frozen=True)
    class More:
        y: object

    def collate(batch):
        assert batch["data"].is_cpu
        return Pair(batch["data"] + 1, collections.UserDict(a=[More(batch["data"][::2])], name="text"))

    with Loader(numbers, 4, output="torch", device=device, collate_fn=collate, server=server) as loader:
        for x, more in next(iter(loader)), loader.take([0, 1, 2, 3]):
            assert {x.device.type, more["a"][0].y.device.type} == {device}
            assert type(more) is collections.UserDict and more["name"] == "text"
            assert device == "meta" or (x.tolist(), more["a"][0].y.tolist()) == ([1, 2, 3, 4], [0, 2])


def test_packed_tensors_share_one_buffer_and_nothing_else(device, torch):
    """The buffer is made on the CPU, so this needs no GPU but for the copy."""
    from batchwire._loader.outputs.devices import packed

    rng = torch.Generator().manual_seed(0)
    kinds = torch.bool, torch.uint8, torch.bfloat16, torch.int64, torch.complex128
    step = {
        str(kind): [(9 * torch.rand(shape, generator=rng)).to(kind) for shape in [(), (0, 3), (7,), (3, 101)]]
        for kind in kinds
    }
    found, buffer = packed(step, pin=device == "cuda", device=torch.device(device))
    for name, tensors in step.items():
        for given, own in zip(tensors, found[name], strict=True):
            assert (own.dtype, own.shape, own.device.type) == (given.dtype, given.shape, device)
            if device != "meta":
                assert torch.equal(own.cpu(), given)
                assert own.untyped_storage().data_ptr() == buffer.data_ptr()
    weight = torch.ones(7, dtype=torch.bfloat16, device=device, requires_grad=True)
    loss = (weight * found["torch.bfloat16"][2]).sum()
    found["torch.int64"][2].add_(1)
    loss.backward()
    assert device == "meta" or torch.equal(weight.grad.cpu(), step["torch.bfloat16"][2])
