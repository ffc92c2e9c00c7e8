"""`Map(f, batched=True)`."""

import numpy as np
import pytest

from batchwire import DataError, Dataset, Loader, ops
from tests.support.tables import write


@pytest.fixture
def table(tmp_path):
    columns = {
        "n": [300 if n == 4 else n for n in range(14)],
        "text": [f"row {n}" for n in range(14)],
        "tokens": [[n] * (n % 3) for n in range(14)],
        "meta": [{"at": n} for n in range(14)],
        "maybe": [n if n % 2 else None for n in range(14)],
    }
    return write(tmp_path / "a.parquet", columns)


def test_the_function_gets_each_batch_whole_with_its_fillers(table):
    def summed(columns, rng):
        count = len(columns["n"])
        return {
            **columns,
            "total": np.full(count, columns["n"].sum(dtype=np.int64)),
            "loud": [text.upper() for text in columns["text"]],
            "nulls": [int(np.ma.count_masked(columns["maybe"]))] * count,
            "draw": np.full(count, rng.random()),
        }

    listed = [ops.Cast("n", "uint8"), ops.Nullable("maybe"), ops.Map(summed, batched=True, workers=1)]
    with Loader(Dataset(table, ops=listed, on_error="fill"), 3, batches_per_step=2, pad_last=True) as loader:
        first, second = ([part for step in loader for part in step.parts()] for _ in range(2))
        loader.set_epoch(0)
        again = [part for step in loader for part in step.parts()]
    assert [part.index.tolist() for part in first[1::3]] == [[3, -1, 5], [12, 13, -1]]
    for part in first[:5]:
        real = part.valid
        assert set(part["total"][real]) == {part["n"].sum()}
        assert set(part["nulls"][real]) == {np.ma.count_masked(part["maybe"])}
        assert list(part["loud"][real]) == [f"ROW {n}" for n in part.index[real]]
        assert list(part["meta"][real]) == [{"at": n} for n in part.index[real]]
        assert [len(tokens) for tokens in part["tokens"][real]] == [n % 3 for n in part.index[real]]
    draws = [[part["draw"][0] for part in epoch[:5]] for epoch in (first, second, again)]
    assert draws[0] == draws[2] and len({*draws[0], *draws[1]}) == 10


def test_a_raise_or_a_wrong_result_is_an_error_even_under_fill(table):
    def faulty(columns, rng):
        match int(columns["n"][0]):
            case 1:
                raise KeyError("no such thing")
            case 2:
                return {"n": columns["n"][1:], "meta": columns["meta"]}
            case 3:
                return {name: columns[name][::-1] for name in ("n", "meta")}
            case 5:
                return {"n": columns["n"] / 2, "meta": columns["meta"]}
        return {"n": columns["n"], "meta": columns["meta"]}

    data, sampler = (
        Dataset(
            table, columns=["n", "meta"], ops=[ops.Map(faulty, batched=True, workers=1)], on_error="fill"
        ),
        [],
    )
    messages = {1: "no such thing", 2: "has 1 rows, and the batch has 2", 3: "not change", 5: "cannot hold"}
    with Loader(data, batch_sampler=sampler) as loader:
        for row, message in messages.items():
            sampler[:] = [[row, 0]]
            with pytest.raises(DataError, match=f"(?s)batched Map failed.*{message}"):
                list(loader)


def test_workers_are_for_a_callable():
    with pytest.raises(ValueError, match="config sets the workers"):
        ops.Map("named", workers=2)
