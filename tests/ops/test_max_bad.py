"""`on_error="fill"` stops once too many rows are bad."""

import itertools

import numpy as np
import pyarrow as pa
import pytest

from batchwire import DataError, Dataset, Loader, Mix, ops
from tests.ops.data import npz, parquet
from tests.support.operating import do_get

NARROW = ops.Cast("x", "uint8")
UNCHANGED = ops.Map(lambda row, rng: row, workers=1)


def values(rows, bad):
    """`NARROW` refuses the `bad` ones, each for a value of its own."""
    return np.where(np.isin(np.arange(rows), bad), 1000 + np.arange(rows), 1)


def damaged(folder, rows, bad, listed=(NARROW,), **options):
    return Dataset(npz(folder, x=values(rows, bad)), ops=listed, on_error="fill", **options)


def steps_until_stopped(steps, message="max_bad"):
    given = []
    with pytest.raises(DataError, match=message):
        given += steps
    return len(given)


@pytest.mark.parametrize("seed", range(12))
def test_it_stops_at_the_first_step_with_20_bad_rows_and_more_than_max_bad(server, tmp_path, seed):
    rng = np.random.default_rng(seed)
    is_bad = rng.random(600) < np.linspace(0, rng.uniform(0.05, 0.5), 600)
    max_bad, batch_size, joined = rng.choice([0, 0.05, 0.1]), int(rng.integers(1, 30)), seed % 3 + 1
    ends = [min(end, 600) for end in range(batch_size * joined, 700, batch_size * joined)]
    over = [is_bad[:end].sum() >= 20 and is_bad[:end].mean() > max_bad for end in ends]
    data = damaged(tmp_path, 600, np.flatnonzero(is_bad), max_bad=max_bad)
    with Loader(data, batch_size, batches_per_step=joined, server=server) as loader:
        if any(over):
            end = ends[over.index(True)]
            assert steps_until_stopped(loader, f"^{is_bad[:end].sum()} of the {end} ") == over.index(True)
        else:
            assert np.concatenate([batch.valid for batch in loader]).tolist() == (~is_bad).tolist()


def test_the_error_gives_the_commonest_cause_and_comes_again(server, tmp_path):
    texts = ["1", "300", *(f"word {'z' * n}" for n in range(22)), *map(str, range(301, 309))]
    path = parquet(tmp_path, x=texts)
    with Loader(Dataset(path, ops=[NARROW], on_error="fill"), 32, server=server) as loader:
        steps = iter(loader)
        for _ in range(2):
            with pytest.raises(
                DataError, match=r"31 of the 32 .* in 22 of .*row 2 of .*not a value of uint8"
            ):
                next(steps)
    with Loader(Dataset(path, ops=[NARROW], on_error="fill", max_bad=1), 32, server=server) as loader:
        assert [batch.valid.sum() for batch in loader] == [1]


@pytest.mark.parametrize("listed", [[NARROW], [NARROW, UNCHANGED], [UNCHANGED, NARROW]], ids=range(3))
def test_no_row_counts_twice(server, tmp_path, listed):
    """The last row is bad, and so are its copies that pad the last step."""
    data = damaged(tmp_path, 65, range(46, 65), listed)
    with Loader(data, 32, pad_last=True, server=server) as loader:
        assert sum(batch.valid.sum() for batch in loader.repeat(3)) == 3 * 46
    with Loader(damaged(tmp_path, 400, range(380, 400), listed), 100, server=server) as loader:
        assert len(list(loader.repeat(2))) == 8  # exactly 5%


def test_short_epochs_add_up(server, tmp_path):
    data = damaged(tmp_path, 400, range(1, 400, 4))
    with Loader(Mix([(data, 1)], rows=10), 10, server=server) as loader:
        assert steps_until_stopped(itertools.chain.from_iterable([loader] * 20)) == 7
    with Loader(damaged(tmp_path, 10, range(1, 10)), 10, server=server) as loader:
        assert steps_until_stopped(loader.repeat(20)) == 2


def test_the_count_outlasts_a_server(serve, tmp_path):
    first = serve()
    with Loader(damaged(tmp_path, 400, range(1, 400, 4)), 4, server=first.address, prefetch=1) as loader:
        steps = iter(loader)
        assert len(list(itertools.islice(steps, 3))) == 3
        first.kill()
        serve(listen=first.address)
        assert steps_until_stopped(steps, "^20 of the 80 ") == 16


@pytest.mark.parametrize("later", [[], [UNCHANGED]], ids=["served", "finished"])
def test_each_source_of_a_mix_has_its_own_count(server, tmp_path, later):
    def mix(**options):
        sound = Dataset(npz(tmp_path, x=np.ones(100, np.uint8)))
        return Mix(
            [(sound, 97), (damaged(tmp_path, 100, range(1, 100), [*later, NARROW], **options), 3)], rows=1000
        )

    with Loader(mix(), 100, server=server) as loader:
        steps_until_stopped(loader, "from dataset 1 of the mix")
    with Loader(mix(max_bad=1), 100, server=server) as loader:
        assert len(list(loader)) == 10


def test_the_server_and_the_finisher_share_a_count(server, tmp_path):
    path = npz(tmp_path, x=values(100, range(1, 13)), y=values(100, range(12, 21)))
    data = Dataset(path, ops=[NARROW, UNCHANGED, ops.Cast("y", "uint8")], on_error="fill")
    with Loader(data, 50, server=server) as loader:
        steps_until_stopped(loader, "^20 of the 50 .* in 12 of .*column 'x'")


def test_python_sources_stop_too():
    class Broken:
        def __len__(self):
            return 100

        def __getitem__(self, row):
            if row % 2:
                raise OSError(f"no file '{row}.jpg'")
            return {"x": row}

    with Loader(Dataset.from_indexable(Broken(), workers=1, on_error="fill"), 10) as loader:
        assert steps_until_stopped(loader, "(?s)in 20 of .*no file") == 3
    rows = [{"x": value} for value in values(100, range(1, 100, 2))]
    with Loader(Dataset.from_iterable(rows, ops=[NARROW], on_error="fill"), 10) as loader:
        assert steps_until_stopped(loader) == 3


@pytest.mark.parametrize("listed", [[NARROW], [NARROW, UNCHANGED], [UNCHANGED, NARROW]], ids=range(3))
def test_a_few_rows_that_are_all_bad_give_their_cause(server, tmp_path, listed):
    with (
        pytest.raises(DataError, match=r"all bad.*uint8 cannot hold"),
        Loader(damaged(tmp_path, 5, range(5), listed), 2, server=server) as loader,
    ):
        list(loader)


def test_flight_stops_too_and_counts_across_tickets(shared_server, tmp_path):
    def ticket(rows, bad):
        cast = {"op": "Cast", "column": "x", "dtype": "uint8"}
        return {
            "source": npz(tmp_path, x=values(rows, bad)),
            "ops": [cast],
            "on_error": "fill",
            "batch_size": 5,
        }

    many, short = ticket(100, range(1, 100, 2)), ticket(10, range(1, 10))
    with pytest.raises(pa.ArrowException, match=r"20 of the 40 .*uint8 cannot hold"):
        do_get(shared_server.address, many)
    assert len(do_get(shared_server.address, many | {"max_bad": 0.6})[1]) == 20
    for epoch in 0, 1, 0, 1:
        assert len(do_get(shared_server.address, short | {"epoch": epoch})[1]) == 2
    with pytest.raises(pa.ArrowException, match="max_bad"):
        do_get(shared_server.address, short | {"epoch": 2})


def test_a_named_dataset_has_its_operators_max_bad(serve, tmp_path):
    path = npz(tmp_path, x=values(100, range(1, 100, 2)))
    config = tmp_path / "server.toml"
    config.write_text(f'[datasets.a]\nsource = "{path}"\non_error = "fill"\nmax_bad = 0.6\n')
    address = serve("--config", config).address
    with Loader(Dataset("a", ops=[UNCHANGED, NARROW]), 50, server=address) as loader:
        assert len(list(loader)) == 2
    with Loader(Dataset("a", ops=[NARROW], max_bad=0.1), 50, server=address) as loader:
        assert steps_until_stopped(loader, "max_bad=0.1 ") == 0
