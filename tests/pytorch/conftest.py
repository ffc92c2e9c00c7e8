import numpy as np
import pytest


@pytest.fixture(autouse=True)
def torch():
    """Imported here and not by the test modules, so that collecting them needs no torch."""
    return pytest.importorskip("torch")


@pytest.fixture
def numbers(tmp_path):
    """A shard of 22 rows, each holding its own number."""
    np.save(tmp_path / "numbers.npy", np.arange(22))
    return tmp_path / "numbers.npy"


@pytest.fixture
def distributed_batches(torch):
    """Makes torch's usual batch sampler over `numbers`, for rank 1."""

    def make(*, replicas=2, epoch=0):
        sampler = torch.utils.data.DistributedSampler(range(22), num_replicas=replicas, rank=1)
        sampler.set_epoch(epoch)
        return torch.utils.data.BatchSampler(sampler, 4, drop_last=False)

    return make
