"""`Pack` cuts the rows that a plain loop over the tokens would."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import DataError, Dataset, LimitExceeded, Loader, Pack, Shuffle
from tests.support.proxy import Proxy
from tests.support.reading import read_all
from tests.support.tables import write

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is weak")


def reference(shards, pack, *, flat=False):
    """`shards` holds each shard's documents."""
    rows, after = [], [] if pack.separator is None else [pack.separator]
    if not (pack.remainder == "drop" or (flat and pack.remainder == "pad")):
        shards = [[document for documents in shards for document in documents]]
    for documents in shards:
        tokens = [token for document in documents for token in [*(document or []), *after]]
        covered = 0
        for start in range(0, len(tokens), pack.stride or pack.length):
            row = tokens[start : start + pack.length]
            if len(row) == pack.length or (pack.remainder == "pad" and covered < len(tokens)):
                rows.append(row + [0] * (pack.length - len(row)))
                covered = start + pack.length
    return rows


def packed(data, server, batch_size=16, **options):
    found = read_all(data, batch_size, server=server, **options)
    assert list(found) in ([], [data.pack.column])
    return found[data.pack.column].tolist() if found else []


def packs(column, remainders):
    lengths = st.integers(1, 12)
    return st.builds(
        Pack,
        st.just(column),
        lengths,
        stride=st.none() | lengths,
        separator=st.none() | st.just(0),
        remainder=st.sampled_from(remainders),
    )


DOCUMENTS = st.lists(st.none() | st.lists(st.integers(1, 255), max_size=9), max_size=12)
SHUFFLES = st.sampled_from([False, True, Shuffle(block_rows=2, window_rows=5)])


@settings(max_examples=30)
@given(
    shards=st.lists(DOCUMENTS, min_size=1, max_size=3),
    pack=packs("tokens", [None, "carry", "pad", "drop"]),
    kind=st.sampled_from([pa.list_(pa.uint8()), pa.large_list(pa.int32())]),
    group_rows=st.integers(1, 5),
    filtered=st.booleans(),
    shuffle=SHUFFLES,
)
def test_parquet_lists_are_packed_across_row_groups_and_shards(
    shards, pack, kind, group_rows, filtered, shuffle, shared_server, tmp_path_factory
):
    folder = tmp_path_factory.mktemp("lists")
    for number, documents in enumerate(shards):
        columns = {"tokens": pa.array(documents, kind), "n": np.arange(len(documents)) % 3}
        write(folder / f"{number}.parquet", columns, row_group_size=group_rows)
    kept = [[d for row, d in enumerate(documents) if row % 3 != 1 or not filtered] for documents in shards]
    data = Dataset(folder, pack=pack, filter=[("n", "!=", 1)] if filtered else None, accept=["empty"])
    assert packed(data, shared_server.address, shuffle=shuffle) == reference(kept, pack)


@settings(max_examples=30)
@given(
    shards=st.lists(st.lists(st.integers(1, 255), max_size=40), min_size=1, max_size=3),
    pack=packs("data", ["carry", "pad", "drop"]),
    dtype=st.sampled_from(["u1", "<u2", ">i4"]),
    save=st.sampled_from([np.save, np.savez, np.savez_compressed]),
    filtered=st.booleans(),
    shuffle=SHUFFLES,
)
def test_numpy_tokens_are_packed_as_their_remainder_says(
    shards, pack, dtype, save, filtered, shuffle, shared_server, tmp_path_factory
):
    folder = tmp_path_factory.mktemp("arrays")
    for number, tokens in enumerate(shards):
        save(folder / str(number), **{"arr" if save is np.save else "data": np.array(tokens, dtype)})
    kept = [[[token for token in tokens if token > 50 or not filtered]] for tokens in shards]
    data = Dataset(folder, pack=pack, filter=[("data", ">", 50)] if filtered else None, accept=["empty"])
    assert packed(data, shared_server.address, shuffle=shuffle) == reference(kept, pack, flat=True)


@pytest.mark.slow
def test_shards_of_many_parts_are_packed_from_disk_and_s3(tmp_path, bucket, serve):
    rng, address = np.random.default_rng(0), serve("--memory", "16M").address
    tokens = rng.integers(0, 50_000, 900_001).astype("u2")
    np.save(tmp_path / "a.npy", tokens)
    offsets = np.append(np.sort(rng.integers(0, len(tokens), 2000)), len(tokens))
    lists = pa.LargeListArray.from_arrays(np.append(0, offsets), tokens)
    write(tmp_path / "a.parquet", {"data": lists}, row_group_size=700)
    for name in "a.npy", "a.parquet":
        for source, length, stride in [
            (tmp_path / name, 1000, 1000),
            (tmp_path / name, 200_000, 300_000),
            (bucket.put(tmp_path / name), 1025, 1024),
        ]:
            data = Dataset(source, pack=Pack("data", length, stride=stride, remainder="drop"))
            found = read_all(data, 1 + 100_000 // length, shuffle=True, server=address)["data"]
            assert found.dtype == np.uint16
            np.testing.assert_array_equal(
                found, np.lib.stride_tricks.sliding_window_view(tokens, length)[::stride]
            )


def test_size_statistics_spare_the_scan_for_token_counts(tmp_path, s3, bucket, serve):
    path = write(tmp_path / "a.parquet", {"t": [[1, 2, 3], [], None, [4]] * 5}, row_group_size=4)
    with Proxy(s3.endpoint) as proxy:
        address, uri = serve(env={"AWS_ENDPOINT_URL": proxy.endpoint}).address, bucket.put(path)
        assert len(Loader(uri, server=address)) == 20
        proxy.reset()
        assert len(Loader(Dataset(uri, pack=Pack("t", 2, separator=0)), server=address)) == 20
        assert proxy.stats()["ranges"] <= 1  # a lone file's first bytes tell whether it is a manifest


def test_fixed_size_lists_are_documents_too(tmp_path, either_server):
    documents, pack = [[1, 2], [3, 4], [5, 6]], Pack("t", 4, separator=-1)
    for name, cells in ("full", documents), ("gaps", [None, *documents]):
        path = write(
            tmp_path / f"{name}.parquet", {"t": pa.array(cells, pa.list_(pa.int8(), 2))}, row_group_size=2
        )
        assert packed(Dataset(path, pack=pack), either_server) == reference([cells], pack)


def test_token_counts_are_not_shared_between_filters(tmp_path, server):
    path = write(tmp_path / "a.parquet", {"t": [[1], [2, 3, 4]], "n": [0, 1]})
    for filter, expected in (None, [1, 2, 3, 4]), ([("n", "==", 0)], [1]), ([("n", "==", 1)], [2, 3, 4]):
        assert packed(Dataset(path, filter=filter, pack=Pack("t", 1)), server) == [[n] for n in expected]


def test_a_null_token_is_refused_unless_its_document_is_filtered_out(tmp_path, server):
    path = write(tmp_path / "a.parquet", {"t": [[1, 2], [3, None]], "n": [0, 1]})
    with pytest.raises(DataError, match=r"'t' has a null token.*a\.parquet"):
        len(Loader(Dataset(path, pack=Pack("t", 2)), server=server))
    assert packed(Dataset(path, pack=Pack("t", 2), filter=[("n", "==", 0)]), server) == [[1, 2]]


@pytest.mark.parametrize("cells", [[1], ["text"], [["text"]], [[[1]]]], ids=str)
def test_a_parquet_column_that_is_not_lists_of_numbers_is_refused(cells, tmp_path, server):
    with pytest.raises(ValueError, match=r"column 't' of .*a\.parquet"):
        packed(Dataset(write(tmp_path / "a.parquet", {"t": cells}), pack=Pack("t", 1)), server)


@pytest.mark.parametrize(
    ("array", "pack", "error", "words"),
    [
        (np.array(["a", "b"]), Pack("data", 2), ValueError, "batchwire tokenize"),
        (np.zeros(4, "u2"), Pack("data", 2, split=False), ValueError, "flat run of tokens"),
        (np.zeros(4, "u2"), Pack("data", 2, separator=65_536), ValueError, "65536.*uint16"),
        (np.zeros(4, "u2"), Pack("data", 2, separator=-1), ValueError, "-1.*uint16"),
        (np.zeros(4, "u2"), Pack("data", 2**40), LimitExceeded, "packed row"),
    ],
)
def test_a_pack_that_does_not_suit_the_array_is_refused(array, pack, error, words, tmp_path, server):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(error, match=words):
        packed(Dataset(tmp_path / "a.npy", pack=pack), server)
