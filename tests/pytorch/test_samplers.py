"""torch's own BatchSampler, around a DistributedSampler."""

import itertools

import pytest

from batchwire import Loader, StateMismatch
from tests.support.reading import row_numbers

pytestmark = pytest.mark.slow


def test_it_follows_the_epochs_resumes_and_knows_its_replicas(numbers, server, distributed_batches):
    def make(**options):
        return Loader(numbers, batch_sampler=distributed_batches(**options), server=server)

    epochs = [list(distributed_batches(epoch=epoch)) for epoch in range(3)]
    with make() as first, make() as second, make(replicas=3) as other:
        assert row_numbers(first) == epochs[0] != epochs[1]
        assert row_numbers(itertools.islice(first.start(), 1)) == epochs[1][:1]
        second.load_state_dict(first.state_dict())
        assert row_numbers(second) + row_numbers(second) == epochs[1][1:] + epochs[2]
        with pytest.raises(StateMismatch, match="num_replicas=2, and this one has 3"):
            other.load_state_dict(first.state_dict())
