"""A loader finds its ranks, however late they join, and never reads under a guess."""

import contextlib
import copy
import itertools
import os
import sys
from types import SimpleNamespace

import pytest

from batchwire import Dataset, Loader, Mix, worker_info
from tests.support.numbered import checked, numbered

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_", "PMI_", "MV2_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def make(server, tmp_path):
    rows = numbered(tmp_path, [23])
    with contextlib.ExitStack() as stack:

        def loader(mix=False, **options):
            data = Mix([(rows, 2), (rows, 1)]) if mix else rows
            return stack.enter_context(Loader(data, 4, shuffle=True, server=server, **options))

        yield loader


@pytest.fixture
def join(monkeypatch):
    """Makes this process rank 1 of 2, as far as asking torch.distributed can tell."""
    group = SimpleNamespace(
        is_available=lambda: True, is_initialized=lambda: True, get_rank=lambda: 1, get_world_size=lambda: 2
    )
    return lambda: monkeypatch.setitem(sys.modules, "torch.distributed", group)


def test_ranks_come_from_the_environment(server, tmp_path, monkeypatch):
    with Loader(numbered(tmp_path, [8]), 2, server=server) as loader:
        monkeypatch.setenv("RANK", "1")
        with pytest.raises(ValueError, match="WORLD_SIZE"):
            len(loader)
        monkeypatch.setenv("WORLD_SIZE", "2")
        assert checked(loader) == [[4, 5], [6, 7]]


@pytest.mark.parametrize("mix", [False, True])
@pytest.mark.parametrize("half_set", [False, True])
@pytest.mark.parametrize("use", [len, Loader.start, Loader.state_dict])
def test_no_use_before_the_first_step_fixes_the_ranks(make, join, monkeypatch, use, half_set, mix):
    if half_set:
        monkeypatch.setenv("WORLD_SIZE", "2")
    early, explicit = make(mix), make(mix, rank=1, world_size=2)
    use(early)
    with copy.deepcopy(early) as pickled:
        join()
        wanted = len(explicit), explicit.state_dict(), checked(explicit.repeat(2))
        for loader in early, pickled:
            assert (len(loader), loader.state_dict(), checked(loader.repeat(2))) == wanted


@pytest.mark.parametrize("pick", [None, 0, 3])
@pytest.mark.parametrize(("saved_on", "steps"), [(1, 0), (2, 0), (2, 1), (1, 4)])
def test_a_loaded_state_is_fitted_to_the_ranks_finally_found(make, join, saved_on, steps, pick):
    first = make(rank=0, world_size=saved_on, drop_last=True)
    list(itertools.islice(first, steps))  # after 4 steps, one is left for one rank, and none for two
    early, explicit = make(drop_last=True), make(rank=1, world_size=2, drop_last=True)
    for loader in early, explicit:
        loader.load_state_dict(first.state_dict())
        if pick is not None:
            loader.set_epoch(pick)
    with copy.deepcopy(early.start()) as pickled:
        join()
        assert early.epoch == explicit.epoch
        assert checked(early.repeat(4)) == checked(pickled.repeat(4)) == checked(explicit.repeat(4))


def test_a_world_size_with_no_rank_has_a_len_but_gives_no_rows(make, join, monkeypatch):
    loader = make()
    before = len(loader)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(loader) == before, "Lightning's ranks must agree with its first, which has no $WORLD_SIZE yet"
    batches = iter(loader.start())
    with pytest.raises(ValueError, match=r"\$RANK is '' and \$WORLD_SIZE is '2'"):
        next(batches)
    join()
    assert checked(batches) == checked(make(rank=1, world_size=2))


def test_a_stream_that_was_started_early_learns_its_rank(join):
    class Ranks:
        def __iter__(self):
            yield from [worker_info().rank] * 2

    with Loader(Dataset.from_iterable(Ranks()), 2).start() as loader:
        join()
        assert [batch["data"].tolist() for batch in loader] == [[1, 1]]


@pytest.mark.parametrize("same_loop", [False, True])
def test_ranks_that_join_after_the_first_step_stop_the_next(make, join, same_loop):
    early, explicit = make(), make(rank=0, world_size=1)
    next(batches := iter(early)), next(iter(explicit))
    join()
    with pytest.raises(RuntimeError, match=r"rank 0 of 1.*now rank 1 of 2"):
        next(batches if same_loop else iter(early))
    assert [len(list(loader)) for loader in (explicit, make())] == [6, 3]


def test_a_group_that_confirms_the_environments_ranks_changes_nothing(make, join, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    first = next(batches := iter(make()))
    join()
    assert checked([first, *batches]) == checked(make(rank=1, world_size=2))


@pytest.mark.parametrize("replicas", [None, 1, 2])
def test_a_sampler_must_show_that_it_shares_the_rows_among_ranks_that_were_detected(
    server, tmp_path, join, replicas
):
    class Sampler(list):
        num_replicas = replicas

    join()
    options = {"data": numbered(tmp_path, [4]), "batch_sampler": Sampler([[1, 3]]), "server": server}
    assert checked(Loader(**options, rank=1, world_size=2)) == [[1, 3]]
    with contextlib.nullcontext() if replicas == 2 else pytest.raises(ValueError, match="num_replicas"):
        assert checked(Loader(**options)) == [[1, 3]]


ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4"}
LAUNCHES = {
    "srun": (ALLOCATION | {"SLURM_PROCID": "0", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}, True),
    "a later task": (ALLOCATION | {"SLURM_PROCID": "3"}, True),
    "OpenMPI": ({"OMPI_COMM_WORLD_SIZE": "4"}, True),
    "PMI": ({"PMI_SIZE": "4"}, True),
    "sbatch": (ALLOCATION | {"SLURM_PROCID": "0"}, False),
    "salloc": (ALLOCATION, False),
    "srun -n1": (
        ALLOCATION | {"SLURM_PROCID": "0", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"},
        False,
    ),
    "one task": ({"OMPI_COMM_WORLD_SIZE": "1", "PMI_SIZE": "x"}, False),
    "ranks found": ({"OMPI_COMM_WORLD_SIZE": "4", "RANK": "1", "WORLD_SIZE": "4"}, False),
}


@pytest.mark.parametrize(("variables", "refused"), LAUNCHES.values(), ids=LAUNCHES)
def test_several_tasks_that_each_find_one_rank_are_refused(make, monkeypatch, variables, refused):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    loader = make()
    steps = len(loader.start())  # the ranks may yet join
    assert len(list(make(rank=0, world_size=1))) == 6
    with pytest.raises(ValueError, match=r"is 4, but.*every row") if refused else contextlib.nullcontext():
        assert len(list(loader)) == steps
