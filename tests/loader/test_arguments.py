"""Bad arguments fail where they are given, and good ones do no I/O."""

import pytest

from batchwire import TLS, Dataset, Loader, Mix, Pack, Server, Shuffle, ops

STREAM = Dataset.from_iterable([1, 2])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Loader("a", 0), ValueError, "batch_size"),
        (lambda: Loader("a", 1.5), TypeError, "batch_size"),
        (lambda: Loader("a", True), TypeError, "batch_size"),
        (lambda: Loader("a", shuffle="yes"), TypeError, "shuffle"),
        (lambda: Loader("a", seed=-1), ValueError, "seed"),
        (lambda: Loader("a", seed=None), TypeError, "seed"),
        (lambda: Loader("a", drop_last=True, pad_last=True), ValueError, "choose one"),
        (lambda: Loader("a", rank=0), ValueError, "both"),
        (lambda: Loader("a", world_size=2), ValueError, "both"),
        (lambda: Loader("a", rank=2, world_size=2), ValueError, "below"),
        (lambda: Loader("a", lanes=0), ValueError, "lanes"),
        (lambda: Loader("a", prefetch=0), ValueError, "prefetch"),
        (lambda: Loader("a", output="tensorflow"), ValueError, "output"),
        (lambda: Loader("a", device="cuda"), ValueError, "torch"),
        (lambda: Loader("a", collate_fn=3), TypeError, "collate_fn"),
        (lambda: Loader("a", None, batches_per_step=2), ValueError, "single rows"),
        (lambda: Loader("a", 4, batch_sampler=[[0]]), ValueError, "excludes"),
        (lambda: Loader("a", shuffle=True, batch_sampler=[[0]]), ValueError, "excludes"),
        (lambda: Loader("a", pad_last=True, batch_sampler=[[0]]), ValueError, "excludes"),
        (lambda: Loader(Mix([("a", 1)]), batch_sampler=[[0]]), ValueError, "Mix"),
        (lambda: Loader("a", server="http://host:1"), ValueError, "HOST:PORT"),
        (lambda: Loader("a", server=7420), TypeError, "address"),
        (lambda: Loader("a", server=[]), ValueError, "empty"),
        (lambda: Loader(STREAM, shuffle=True), ValueError, "iterable"),
        (lambda: Loader(STREAM, server="127.0.0.1:1"), ValueError, "embedded"),
        (lambda: Loader(STREAM).state_dict(), TypeError, "iterable"),
        (lambda: Loader("a").set_epoch(-1), ValueError, "epoch"),
        (lambda: Loader(range(3)), TypeError, "from_indexable"),
        (lambda: Dataset([]), ValueError, "empty"),
        (lambda: Dataset(""), ValueError, "empty"),
        (lambda: Dataset("a", format="orc"), ValueError, "parquet"),
        (lambda: Dataset("a", columns=["x", "x"]), ValueError, "twice"),
        (lambda: Dataset("a", on_error="skip"), ValueError, "fill"),
        (lambda: Dataset("a", ops=[len]), TypeError, "Map"),
        (lambda: Dataset("a", filter="x > 1"), TypeError, "conditions"),
        (lambda: Dataset("a", filter=("x", "==", 1)), ValueError, "conditions"),
        (lambda: Dataset("a", filter=[("x", "~", 1)]), ValueError, "operator"),
        (lambda: Dataset("a", filter=[("x", "in", "abc")]), TypeError, "list of values"),
        (lambda: Pack("x", 0), ValueError, "length"),
        (lambda: Mix([]), ValueError, "at least one"),
        (lambda: Mix([("a", 0)]), ValueError, "positive"),
        (lambda: Mix([("a", float("nan"))]), ValueError, "positive"),
        (lambda: Mix(["a", "b"]), TypeError, "pairs"),
        (lambda: Mix([(STREAM, 1)]), ValueError, "iterable"),
        (lambda: Shuffle(window_rows=0), ValueError, "window_rows"),
        (lambda: Server("host:1", timeout_s=0), ValueError, "timeout_s"),
        (lambda: Server("host:1", token="two\nlines"), ValueError, "one line"),
        (lambda: TLS(cert="a.pem"), ValueError, "both"),
    ],
)
def test_a_bad_argument_raises_at_once(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_descriptions_are_frozen_values():
    def make():
        return Dataset(["a", "b"], columns=["x"], filter=[("x", "in", {2, 1})], ops=[ops.Rename("x", "y")])

    assert len({make(), make()}) == 1
    with pytest.raises(AttributeError):
        make().format = "npy"


def test_a_token_is_not_shown():
    assert "hunter2" not in repr(Server("host:1", token="hunter2"))
