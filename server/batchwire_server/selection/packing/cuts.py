"""Where rows are cut from a dataset's tokens. It is arithmetic alone, and saved states rest on all of it.

The tokens are numbered from the first section to the last. A *chain* is some neighbouring sections through
which rows run on: a shard, or the whole dataset if remainders are carried. A chain's row r starts at its
token r * stride, and belongs to the section in which it starts.
"""

import numpy as np

from batchwire_server.base.limits import MIB

_MERGED_BYTES, _MERGED_SECTIONS = 4 * MIB, 16


class Cuts:
    """How many rows each section has, and the token at which its first starts."""

    def __init__(
        self, tokens: np.ndarray, chains: np.ndarray, length: int, stride: int, *, pad: bool
    ) -> None:
        """`tokens` counts each section's. `chains` has each chain's first section, and then their number.

        With `pad`, a chain gets one more row if that would hold tokens which no other row does.
        """
        self.edges = np.append(0, tokens.cumsum())
        """Each section's first token, and then the number of tokens."""
        sizes, chain = np.diff(self.edges[chains]), np.repeat(np.arange(len(chains) - 1), np.diff(chains))
        rows = np.maximum((sizes - length) // stride + 1, 0)
        self.reached = np.where(rows > 0, (rows - 1) * stride + max(length, stride), 0)
        """In each chain, the first token of its remainder."""
        padded = pad & (sizes > self.reached)
        self.padded, rows = bool(padded.any()), (rows + padded)[chain]
        begins = self.edges[chains[:-1]][chain]
        self.ends = begins + sizes[chain]
        """Where each section's chain ends."""
        rows_before = np.minimum(-(-(self.edges[:-1] - begins) // stride), rows)
        self.rows = np.minimum(-(-(self.edges[1:] - begins) // stride), rows) - rows_before
        self.starts = begins + rows_before * stride
        """The token at which each section's first row starts."""

    def sections(self, start: int, stop: int) -> list[int]:
        """The sections that hold any of these tokens."""
        first, last = (self.edges.searchsorted([start, stop - 1], "right") - 1).tolist()
        return (first + np.flatnonzero(np.diff(self.edges[first : last + 2]))).tolist()

    def merge_shards(self, firsts: np.ndarray, shard_bytes: np.ndarray) -> None:
        """Gives the rows of a few small shards to the first section among them, so that they make one block.

        A block's last row ends in the next section. To read the start of a small shard is to read all of it,
        so each would otherwise be read twice. `firsts` has each shard's first section. There is one chain.
        """
        counts = np.diff(firsts)
        large = np.repeat(shard_bytes >= _MERGED_BYTES, counts)
        by_bytes = np.repeat((shard_bytes.cumsum() - shard_bytes) // _MERGED_BYTES, counts)
        by_count = np.arange(len(self.rows)) // _MERGED_SECTIONS
        begins = large | np.append(True, (np.diff(by_bytes) > 0) | (np.diff(by_count) > 0))
        rows, self.rows = self.rows, np.zeros_like(self.rows)
        self.rows[begins] = np.add.reduceat(rows, np.flatnonzero(begins))


def carrying_matters(shard_tokens: np.ndarray, length: int, stride: int) -> bool:
    """Whether rows that run on from shard to shard may differ from those that are cut from each alone."""
    followed = shard_tokens[shard_tokens > 0][:-1]
    return bool(len(followed) and (stride < length or (followed % stride).any()))
