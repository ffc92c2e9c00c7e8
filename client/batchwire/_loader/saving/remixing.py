"""How far each source of a named mix has come, and going on from there with other weights and sources."""

from dataclasses import replace

from batchwire._loader.saving.state import OF_EXACT_SPLITS
from batchwire._shared.data.rules import Rules
from batchwire._shared.data.shares import Rounds
from batchwire._shared.errors import StateMismatch
from batchwire._shared.position import Position, SourcePosition


def sources_at(position: Position, epoch_rows: int) -> list[SourcePosition]:
    """The sources as they would stand if the mix were remixed at this position, whose lanes are fixed."""
    remix, lanes = position.remix, position.lanes
    assert remix and lanes
    by_name = sorted(remix.sources)
    weights = [source.weight for source in by_name]
    if position.first_draw is None:
        rounds = Rounds(
            weights, lanes=lanes.count, rows=epoch_rows, epoch=remix.epoch, position=remix.consumed
        )
        counts = rounds.drawn_before(position.epoch, position.consumed)
    else:
        counts = Rounds.endless(weights, lanes=lanes.count).drawn_before(
            0, position.first_draw + position.consumed
        )
    drawn = dict(zip(by_name, counts.tolist(), strict=True))
    return [_advanced(source, drawn[source], lanes.count) for source in remix.sources]


def _advanced(source: SourcePosition, drawn: int, lanes: int) -> SourcePosition:
    rows, size = source.rows + drawn, max(source.size, 1)
    if not rows % size:
        return source._replace(rows=rows, kept_lanes=0, kept_block_rows=0, kept_window_rows=0)
    if source.kept_lanes and rows // size == source.rows // size:
        return source._replace(rows=rows)
    return source._replace(
        rows=rows, kept_lanes=lanes, kept_block_rows=source.block_rows, kept_window_rows=source.window_rows
    )


def _same_rows(old: SourcePosition, new: SourcePosition) -> bool:
    return (old.fingerprint, old.size) == (new.fingerprint, new.size) and old.contents in ("", new.contents)


def remixed(saved: Position, saved_rows: int, fresh: Position, rows: int) -> Position:
    """A saved position, as one in the mix that would begin at `fresh`. Each has so many rows an epoch."""
    assert saved.remix and saved.lanes and fresh.remix and fresh.lanes
    known = {source.name: source for source in sources_at(saved, saved_rows)}
    sources = []
    for source in fresh.remix.sources:
        if (old := known.get(source.name)) and not _same_rows(old, source):
            raise StateMismatch(
                f"The state was saved with other data, filter, split or pack for source {source.name!r} "
                f"({old.size:,} rows, and now {source.size:,}). Restore it, or give the new data a new name."
                + (OF_EXACT_SPLITS if old.rules == Rules.V1 else "")
            )
        if old:
            source = old._replace(
                contents=source.contents,
                weight=source.weight,
                block_rows=source.block_rows,
                window_rows=source.window_rows,
            )
        sources.append(source)

    def outline(of: Position, epoch_rows: int) -> object:
        assert of.remix and of.lanes
        sources = sorted((s.name, s.weight, s.block_rows, s.window_rows) for s in of.remix.sources)
        return epoch_rows, of.lanes.count, sources

    if outline(saved, saved_rows) == outline(fresh, rows):  # so that a job may always pass remix=True
        return saved
    ended = saved.finished or saved.consumed >= rows > 0
    epoch, consumed = (saved.epoch + 1, 0) if ended else (saved.epoch, saved.consumed)
    remix = replace(fresh.remix, sources=tuple(sources), epoch=epoch, consumed=consumed, takes_any_lanes=True)
    return replace(
        saved,
        consumed=(kept := min(saved.consumed, rows)),
        first_draw=None if saved.first_draw is None else -kept,
        finished=ended,
        lanes=fresh.lanes,
        grain=fresh.grain,
        remix=remix,
    )
