"""Which way rows are read, for each kind of dataset and demand."""

import pytest

from tests.support.internals import ReadPath, choose_read_path

TOKENS = {"random_access": True, "remote": False, "row_bytes": 8192}
TENSORS = {**TOKENS, "row_bytes": 150_000}
ROW_GROUPS = {**TENSORS, "random_access": False}
SAMPLED = {"remote": True, "wanted_share": 0.01, "outgrows_cache": True}
MAPS = {"mappable": True}
OUTGROWN = {"mappable": True, "outgrows_maps": True}


@pytest.mark.parametrize(
    ("facts", "path"),
    [
        (TENSORS, "ROW_BY_ROW"),
        (TENSORS | {"file_per_row": True}, "ROW_BY_ROW"),
        (TENSORS | {"region_saves": True}, "REGIONS"),
        (TOKENS, "BLOCKS_IF_THEY_FIT"),
        (TOKENS | {"row_bytes": 32_767}, "BLOCKS_IF_THEY_FIT"),
        (TOKENS | {"row_bytes": 32_768}, "ROW_BY_ROW"),
        (TOKENS | {"file_per_row": True}, "BLOCKS_IN_BACKGROUND"),
        (TOKENS | MAPS, "MAPPED"),
        (TOKENS | MAPS | {"read_ahead": True}, "MAPPED"),
        (TOKENS | MAPS | {"wanted_share": 0.01}, "MAPPED"),
        (TOKENS | MAPS | {"cold": True}, "MAPPED_ONCE_WARM"),
        (TOKENS | MAPS | {"remote": True}, "BLOCKS"),
        (TOKENS | OUTGROWN, "MAPPED"),
        (TOKENS | OUTGROWN | {"wanted_share": 0.01}, "BLOCKS_IF_THEY_FIT"),
        (TENSORS | MAPS, "MAPPED"),
        (TENSORS | MAPS | {"cold": True}, "ROW_BY_ROW"),
        (TENSORS | MAPS | {"region_saves": True}, "REGIONS"),
        (TENSORS | OUTGROWN, "ROW_BY_ROW"),
        (ROW_GROUPS, "BLOCKS"),
        (ROW_GROUPS | {"read_ahead": True}, "BLOCKS_IF_THEY_FIT"),
        (ROW_GROUPS | {"read_ahead": True, "remote": True}, "BLOCKS"),
        (TENSORS | {"remote": True}, "BLOCKS"),
        (TENSORS | {"remote": True, "region_saves": True}, "BLOCKS"),
        (TENSORS | SAMPLED, "ROW_BY_ROW"),
        (TENSORS | SAMPLED | {"outgrows_cache": False}, "BLOCKS"),
        (TENSORS | SAMPLED | {"wanted_share": 0.25}, "BLOCKS"),
        (TOKENS | SAMPLED, "BLOCKS"),
        (ROW_GROUPS | SAMPLED, "BLOCKS"),
    ],
)
def test_the_read_path(facts, path):
    assert choose_read_path(**facts) is ReadPath[path]
