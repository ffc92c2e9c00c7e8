"""Which rows a dataset has: `filter`, then `split` and `select`, then `pack`.

Each step wraps a `Reader` of any format, and must count its rows on opening: by arithmetic, by the shards'
statistics, or else by one of the `scans`. All but the pack give one of the `subsets`.

- `filtering` finds a filter's `matches`, by its `conditions` and `json_conditions`. `comparing` and `fields`
  read the columns that it names. `pruning` rules out partitions before they are opened.
- `subset_chain` applies splits and selections. `splitting` makes a plain split, `group_split` one by a
  column, and `arithmetic` exact splits, slices and lists.
- `episodes` finds the rows that a context leaves, before any of those.
- `weighing` reads the weights of a weighted shuffle, and `batch_keys` the columns of a `Batching`.
- `packing` makes rows of one length from documents.

Most are imported late, because they load pyarrow's compute functions, which is slow.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from batchwire import Context, DataError, Dataset, NotFound, Pack
from batchwire._shared.columns import unknown_column
from batchwire._shared.data.choices import Choice, Split, Weighing, Where
from batchwire._shared.data.context import reach_of
from batchwire._shared.data.dataset import choices_of
from batchwire._shared.data.filters import Filter, meaning_of
from batchwire._shared.data.pack import pads_of
from batchwire._shared.data.rules import Rules
from batchwire._shared.errors import InvalidRequest
from batchwire_server.formats import OpenContext, Reader, Shard
from batchwire_server.selection.fields import stored_column
from batchwire_server.selection.splitting import NamedShards
from batchwire_server.selection.subset_chain import SubsetChain
from batchwire_server.selection.subsets import Subset, SubsetReader

if TYPE_CHECKING:
    from batchwire_server.selection.packing.reader import PackedReader

_PACKING_COMES_FIRST = (
    "Packing comes first, so it cannot use a column that Map or Tokenize makes. Store the tokens beforehand, "
    "as `batchwire tokenize` does."
)


@dataclass
class Selection:
    """Applies a dataset's filter, choices and pack to its reader, which `make` leaves in `reader`."""

    open_reader: Callable[[OpenContext], Reader]
    context: OpenContext
    groups: Mapping[str, Sequence[Shard]]
    """The inventory's shards, by column if they are parallel arrays."""
    pairing: Sequence[str] = field(init=False)
    """The names of the parallel arrays and aliased columns. They are part of the key of each scan."""
    stored: Reader = field(init=False)
    reader: Reader = field(init=False)
    _chain: SubsetChain = field(init=False)
    packed: "PackedReader | None" = field(init=False, default=None)
    episodes: np.ndarray | None = field(init=False, default=None)
    """For a context: each episode's first stored row, and then the number of rows."""
    _aliases: dict[str, str] = field(default_factory=dict)
    """How a column was asked for, where that is not its name: "jpg;png" gives `jpg`."""

    def make(self, dataset: Dataset) -> None:
        context, pack = self.context, dataset.pack
        if pack:
            pack = replace(pack, pad=pads_of(pack, dataset.ops))
            context = replace(
                context, columns=pack.columns, ragged=frozenset(pack.columns), cropped=frozenset()
            )
        try:
            self.stored = self.reader = self.open_reader(context)
        except NotFound as error:
            if pack and dataset.ops:
                raise NotFound(f"{error} {_PACKING_COMES_FIRST}") from None
            raise
        served = zip(self.stored.columns, context.columns or (), strict=False)
        self._aliases = {column.name: asked for column, asked in served if asked != column.name}
        self.pairing = [*self.groups, *self._aliases.values()]  # since scans depend on them too
        self._start_chain()
        if pack:
            from batchwire_server.selection.packing.documents import Documents

            Documents(self.stored, pack)  # a mistake must not wait for the filter's scan
        if dataset.context:
            self._find_episodes(dataset.context)
        if dataset.filter:
            self._filter(dataset.filter)
        # A flat shard is one document, so choices count its packed rows instead.
        packs_first = pack and self.stored.layout.flat
        for choice in () if packs_first else choices_of(dataset):
            self._choose(choice)
        if pack:
            self._pack(pack, dataset.columns, choices_of(dataset) if packs_first else ())

    def stored_rows(self, rows: np.ndarray) -> np.ndarray:
        """The stored numbers of rows that have not been packed."""
        for subset in reversed(self._chain.subsets):
            rows = subset.rows(rows)
        return rows

    def stored_columns(self, names: Sequence[str]) -> Reader:
        """`stored`, with only these of its columns."""
        return self.open_reader(replace(self.context, columns=tuple(self._aliases.get(n, n) for n in names)))

    def probe(self, names: Sequence[str], purpose: str, *, ragged: bool = False) -> Reader:
        """A reader of the columns that these names refer to, with just the rows that are kept so far."""
        columns = tuple(dict.fromkeys(stored_column(self.open_reader, self.context, name) for name in names))
        columns = tuple(self._aliases.get(name, name) for name in columns)
        probe = self.open_reader(
            replace(
                self.context,
                columns=columns,
                ragged=None if ragged else frozenset(),
                cropped=frozenset(),
                comparing=True,
            )
        )
        if not np.array_equal(probe.layout.section_rows, self.stored.layout.section_rows):
            raise DataError(
                f"In {self.stored.shards[0].entry.path!r} or its neighbours, the columns {columns} of the "
                f"{purpose} differ in length from those selected. Use columns of equal length."
            )
        for subset in self._chain.subsets:
            probe = SubsetReader(probe, subset)
        return probe

    def _start_chain(self) -> None:
        """Starts a new chain of subsets. Plain splits go by the numbers that the rows have at this point."""
        reader, groups = self.reader, self.groups  # not self, whose cycle would keep the files mapped

        def shards() -> NamedShards:
            names = [shard.entry.name for shard in groups[min(groups)]]
            if reader.layout.file_per_row:
                return NamedShards.of(names, np.arange(len(names) + 1))
            return NamedShards.of(names, reader.layout.section_starts[reader.first_sections])

        self._chain = SubsetChain(reader.layout, shards)

    def _find_episodes(self, context: Context) -> None:
        from batchwire_server.selection.episodes import WholeContexts, episode_edges

        served, layout = [column.name for column in self.stored.columns], self.stored.layout
        for name in context.offsets:
            if name not in served and not self.context.narrowed:
                raise unknown_column(name, served, "the rows that the Context is made of")
        self.episodes = np.array([0, layout.rows])
        if context.by:
            probe = self.probe([context.by], "context")
            self.episodes = episode_edges(probe, context.by, self.context, self.pairing)
        if context.edges == "drop":
            self._keep(WholeContexts(layout, self.episodes, *reach_of(context)))

    def _filter(self, filter: Filter) -> None:
        from batchwire_server.selection.filtering import matching

        names = [name for clause in filter for name, _, _ in clause]
        filter = meaning_of(filter, self.context.rules)
        self._keep(matching(self.probe(names, "filter"), filter, self.context, self.pairing))

    def _choose(self, choice: Choice) -> None:
        if isinstance(choice, Weighing):  # which keeps every row, and is the order's business
            return
        if isinstance(choice, Where):
            self._filter(choice.filter)
        elif isinstance(choice, Split) and choice.by:
            from batchwire_server.selection.group_split import side_of_split

            probe = self.probe([choice.by], "split")
            self._keep(side_of_split(probe, choice, self._chain.splits, self.context, self.pairing))
        else:
            if isinstance(choice, Split) and not choice.exact and "table" in self.stored.shards[0].header:
                raise DataError(
                    f"{self.stored.shards[0].entry.path!r} belongs to a Delta table, whose rows move between "
                    "files when it is updated or compacted, and so would change sides in a split. Split by a "
                    'column, as in by="id". If the table will not change, pass exact=True.'
                )
            self._keep(self._chain.subset_for(choice))
        self._chain.splits += isinstance(choice, Split)

    def _pack(self, pack: Pack, columns: Sequence[str] | None, choices: Sequence[Choice]) -> None:
        from batchwire_server.selection.packing import packed

        self.reader = self.packed = packed(self.reader, pack, self.context, self.pairing)
        served = [column.name for column in self.reader.columns]
        left_out = [name for name in columns or () if name not in served]
        if left_out and self.context.rules > Rules.V1:
            raise InvalidRequest(
                f"`columns` names {left_out[0]!r}, but a packed row has only {served}. To keep a column that "
                "has a value for each token, add it to Pack's columns. Otherwise leave it out."
            )
        if choices:
            self._start_chain()
        for choice in choices:
            if isinstance(choice, Where) or (isinstance(choice, Split) and choice.by):
                raise InvalidRequest(
                    "These shards are flat runs of tokens, so a split counts packed rows, which have no "
                    "column to filter or split by."
                )
            # An overlap of one leaks nothing: the token is one row's target and the next row's input.
            overlap = pack.length - (pack.stride or pack.length)
            if isinstance(choice, Split) and overlap > 1 and self.context.rules > Rules.V1:
                raise InvalidRequest(
                    f"These shards are flat runs of tokens, and neighbouring rows share {overlap:,} of "
                    "them, so the parts of a split would too. Hold out a stretch with select(slice(...)), "
                    "or raise stride."
                )
            if isinstance(choice, Split) and not choice.exact and self.packed.remainder == "carry":
                raise InvalidRequest(
                    "These shards are flat runs of tokens whose remainders are carried, so adding a shard "
                    'would move tokens between the sides of a split. Pass remainder="drop" or "pad", or '
                    "split with exact=True."
                )
            self._choose(choice)

    def _keep(self, subset: Subset) -> None:
        self._chain.subsets.append(subset)
        self.reader = SubsetReader(self.reader, subset)
