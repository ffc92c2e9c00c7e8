"""The indexes of Megatron's relatives."""

import struct

import numpy as np
import pytest

from batchwire import DataError, Dataset, Pack
from tests.support.reading import read_table

SEQUENCES = [[11, 12], [21, 22, 23, 24, 25], [31, 32, 33]]


def write(folder, sequences, dtype, code, bounds):
    """With no `bounds`, the index is fairseq's."""
    lengths = np.array(list(map(len, sequences)), "<i4")
    starts = (lengths.cumsum(dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    head = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, len(lengths))
    if bounds is not None:
        head += struct.pack("<Q", len(bounds))
    (folder / "a.idx").write_bytes(
        head + lengths.tobytes() + starts.tobytes() + np.array(bounds or [], "<i8").tobytes()
    )
    np.concatenate(sequences).astype(dtype).tofile(folder / "a.bin")
    return folder / "a.bin"


@pytest.mark.parametrize("bounds", [None, [], [0], [0, 1, 2, 3]], ids=["fairseq", "none", "merged", "usual"])
@pytest.mark.parametrize(
    ("dtype", "code"), [("u2", 8), ("i4", 4), ("u4", 9), ("u8", 10), ("f4", 6), ("f8", 6), ("f8", 7)]
)
def test_each_sequence_is_a_document_where_the_index_lists_no_documents(
    server, tmp_path, bounds, dtype, code
):
    sequences = [*SEQUENCES[:2], [np.iinfo(dtype).max if "f" not in dtype else 0.5]]
    path = write(tmp_path, [np.array(each, dtype) for each in sequences], dtype, code, bounds)
    assert [row["tokens"] for row in read_table(path, server=server)] == sequences


def test_fairseqs_tokens_can_be_packed_from_s3(server, tmp_path, bucket):
    write(tmp_path, SEQUENCES, "u4", 9, None)
    rows = read_table(Dataset(bucket.put(tmp_path), pack=Pack("tokens", 5)), server=server)
    assert [row["tokens"] for row in rows] == np.concatenate(SEQUENCES).reshape(2, 5).tolist()


def test_an_unknown_code_is_named_and_not_called_damage(server, tmp_path):
    with pytest.raises(DataError, match="dtype code 11") as caught:
        read_table(write(tmp_path, SEQUENCES, "u2", 11, [0]), server=server)
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize("bounds", [None, [0], [0, 2, 3]])
def test_no_cut_of_an_index_passes_for_another_dialect(server, tmp_path, bounds):
    path = write(tmp_path, SEQUENCES, "u2", 8, bounds)
    whole = path.with_suffix(".idx").read_bytes()
    for size in range(len(whole)):
        path.with_suffix(".idx").write_bytes(whole[:size])
        with pytest.raises(DataError):
            read_table(Dataset(path, format="megatron"), server=server)


def write_lazy(folder, bounds):
    """The index of --dataset-impl lazy or cached. With no `bounds`, it is fairseq's."""
    lengths = list(map(len, SEQUENCES))
    numbers = [1, 4, 4, 3, 3, *([len(bounds)] if bounds else []), *range(4), *np.cumsum([0, *lengths])]
    index = b"TNTIDX\0\0" + np.array([*numbers, *lengths, *(bounds or [])], "<i8").tobytes()
    (folder / "a.idx").write_bytes(index)
    np.concatenate(SEQUENCES).astype("<i4").tofile(folder / "a.bin")
    return index


def test_the_lazy_index_is_read_but_for_fairseqs_whose_tokens_are_shifted(server, tmp_path):
    for bounds, documents in ([0], SEQUENCES), ([0, 2, 3], [SEQUENCES[0] + SEQUENCES[1], SEQUENCES[2]]):
        whole = write_lazy(tmp_path, bounds)
        assert [row["tokens"] for row in read_table(tmp_path, server=server)] == documents
    for size in range(8, len(whole), 8):
        (tmp_path / "a.idx").write_bytes(whole[:size])
        with pytest.raises(DataError):
            read_table(tmp_path, server=server)
    write_lazy(tmp_path, None)
    with pytest.raises(DataError, match=r"fairseq's lazy.*mmap"):
        read_table(tmp_path, server=server)
