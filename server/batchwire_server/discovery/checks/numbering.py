"""Gaps and late starts in the numbers of shards, and two sets of them.

Only numbers that count shards are judged. Dates, sparse ids, Spark's task numbers and the files of a
partition may have gaps, and a glob such as *[02468].tar may make them.

A count starts late if it starts at 2 or more, or at 1 under a name that writers count from 0 (`_FROM_ZERO`).
The shards of a held-out split, such as val/, may start anywhere. So may those of a glob such as shard-001*.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from batchwire_server.discovery.checks.listed_source import ListedSource, is_partition
from batchwire_server.formats.splits import split_in

_OF_TOTAL = re.compile(r"(.*?)(?<![0-9])([0-9]{1,9})[-_]of[-_]([0-9]{1,9})(?![0-9])(?:-([0-9a-f]{16}))?")
_LAST_NUMBER = re.compile(r"(.*[^0-9]|)([0-9]{1,9})([^0-9]*)")
_BEFORE_WORDS = re.compile(r"(.*?)(?<![0-9])([0-9]{1,9})((?:[._-][0-9]*[A-Za-z][A-Za-z0-9]*){2,8})")
_WRITERS_ID = re.compile(r"[0-9a-f]{8}|[._-]c[0-9]{3}[._-]")  # as Spark's have, whose numbers may skip
_CODEC = re.compile(r"\.(?:bz2|lz4)(?![^./])")
_SHARD_WORD = re.compile(
    r"(?:^|(?<![a-z])(?:shard|part|partition|chunk|batch|block|split|file|data|tokens|train|val|test)s?)[._-]?\Z",
    re.IGNORECASE,
)
_DATE = re.compile(
    r"(?:(?<![0-9])(?:19|20)[0-9]{2}(?:[-_./T]?[0-9]{2}){0,2}|(?<![a-z])(?:day|hour|week|month))[-_./T]?\Z",
    re.IGNORECASE,
)
_FROM_ZERO = re.compile(
    r"(?:.*[^a-z])?(?:shard|part|data)[._-]?0[0-9]{4,}(?!.*\.bin\Z).*"  # llm.c's training shards start at 1
    r"|.*(?<![0-9])0[0-9]{4,}\.tar(?:\.\w+)?"  # WebDataset's and img2dataset's
    r"|part\.[0-9]+\.parquet",  # Dask's
    re.IGNORECASE,
)
_PIECE_WORD = re.compile(r"(?<![a-z])(?:shard|part|chunk)[._-]?\Z", re.IGNORECASE)
_LEADING_DIGITS = re.compile(r"[0-9][*?\[]")
_CHOOSING = re.compile(r"\[(?!0-9\])|[*?\]][0-9]")
_TWICE = "so the data was written twice, and rows may repeat. Remove the older set, or use a glob."
_CURE = "Finish the copy or download. To read only some shards, list them."


class _Series(NamedTuple):
    """The shards of one folder whose names differ only in one number."""

    before: str
    after: str
    folder: str
    total: str = ""
    """The total in names such as 00003-of-00008, which have no `after`."""
    upload: str = ""
    """The hash with which the Hub once ended such names."""
    chosen: bool = False
    """Whether a glob spells out some of the number, and so does not ask for the whole set."""


_Numbers = dict[_Series, list[str]]


def missing_shards(sources: Sequence[ListedSource]) -> Iterator[str]:
    series: dict[tuple[str, str], dict[str, _Numbers]] = {}
    for source in sources:
        for run, numbers in _runs(source).items():
            own = series.setdefault((run.before, run.after), {}).setdefault(run.folder, {})
            own.setdefault(run, []).extend(numbers)
    for folders in series.values():
        # One set may be dealt out to several folders, and is whole if they make it so between them.
        together = {run: numbers for runs in folders.values() for run, numbers in runs.items()}
        every = list(itertools.chain(*together.values()))
        if len(folders) == 1 or len(set(every)) < len(every) or _problem(together):
            yield from filter(None, map(_problem, folders.values()))


def _runs(source: ListedSource) -> _Numbers:
    found = source.found
    if found.glob and _CHOOSING.search(found.glob[-1].partition("-of-")[0]):  # as *[02468].tar does
        return {}
    runs: dict[tuple[Any, ...], list[str]] = defaultdict(list)  # plain tuples are quicker to make
    has_totals, has_codecs = "of" in source.text, bool(_CODEC.search(source.text))
    for entry, path in zip(source.shards, source.names, strict=True):
        folder, slash, name = path.rpartition("/")
        if has_totals and (match := _OF_TOTAL.match(name)):
            before, number, total, upload = match.groups("")
            chosen = bool(found.glob) and not any(number in text for text in entry.wildcards)
            runs[before, "", folder + slash, total, upload, chosen].append(number)
        elif match := _LAST_NUMBER.fullmatch(_CODEC.sub("", name) if has_codecs else name):
            before, number, after = match.groups()
            runs[before, after, folder + slash].append(number)
    _join_by_earlier_numbers(runs)
    located = {
        _Series(before, after, source.root + folder, *rest): numbers
        for (before, after, folder, *rest), numbers in runs.items()
    }
    chosen = source.in_manifest or any(map(_LEADING_DIGITS.search, found.glob[-1:]))
    return {
        run if run.total else run._replace(chosen=chosen): numbers
        for run, numbers in located.items()
        if run.total or not _may_skip(run, found.hidden)
    }


def _join_by_earlier_numbers(runs: dict[tuple[Any, ...], list[str]]) -> None:
    """Regroup lone names by an earlier number, if the last is part of a word, as in shard_003_uint16.npy."""
    for key in [key for key, numbers in runs.items() if len(key) == 3 and len(numbers) == 1]:
        before, after, folder = key
        match = _BEFORE_WORDS.fullmatch(before + runs[key][0] + after)
        if match and len(match[1]) < len(before) and not _WRITERS_ID.search(match[3]):
            del runs[key]
            runs[match[1], match[3], folder].append(match[2])


def _may_skip(run: _Series, hidden: set[str]) -> bool:
    """Whether gaps are normal: Spark and Hadoop number tasks, and others number across partitions."""
    by_task = run.before in ("part-r-", "part-m-") or (
        run.before == "part-" and f"{run.folder}_SUCCESS" in hidden
    )
    return by_task or is_partition(run.folder)


def _problem(runs: _Numbers) -> str | None:
    run, spelt = next(iter(runs)), list(itertools.chain(*runs.values()))
    where = f"The shards {f'{run.folder}{run.before}*{run.after}'!r}"
    numbers = set(map(int, spelt))
    first, last = min(numbers), max(numbers)
    if len(totals := sorted({int(each.total) for each in runs if each.total})) > 1:
        return f"{where} show sets of {' and of '.join(map(str, totals))} shards, {_TWICE}"
    if totals:
        repeated = len({(number, each.upload) for each in runs for number in runs[each]}) > len(numbers)
    else:  # as in shard-000 and shard-00000
        repeated = len(set(spelt)) > len(numbers) and len({text for text in spelt if int(text) == first}) > 1
    if repeated:
        return f"{where} have a number twice, {_TWICE}"
    if totals and not run.chosen:
        if len(numbers) >= (total := totals[0]):
            return None
        missing = _first_missing(numbers, int(total in numbers and 0 not in numbers))
        return (
            f"{where} say that there are {total:,}, but only {len(numbers):,} are there: number {missing} is "
            f"missing. {_CURE}"
        )
    if len(numbers) <= last - first and (totals or _is_a_count(run, spelt, numbers)):
        missing = _first_missing(numbers, first)
    elif not any(each.chosen for each in runs) and _starts_late(run, spelt, numbers):
        missing = first - 1
    else:
        return None
    return f"{where} are numbered from {first} to {last}, but number {missing} is missing. {_CURE}"


def _is_a_count(run: _Series, spelt: list[str], numbers: set[int]) -> bool:
    """Whether the numbers count shards. Dates, ids and offsets promise nothing."""
    first, last = min(numbers), max(numbers)
    if _are_dates(run, spelt):
        return False
    padded = str(first) not in spelt
    if not (padded or run.before or len(numbers) > 2):  # two bare numbers are as likely to be ids
        return False
    signs = (first <= 1) + padded + bool(_SHARD_WORD.search(run.before))
    most_are_there = 2 * len(numbers) > last + 1 - first
    return (signs >= 2 and most_are_there) or (signs == 3 and math.gcd(*(n - first for n in numbers)) < 10)


def _starts_late(run: _Series, spelt: list[str], numbers: set[int]) -> bool:
    """Whether the numbers count shards, and those before the first are lost."""
    first, name = min(numbers), min(spelt, key=int)
    if not first or len(numbers) < 2 or 2 * len(numbers) <= max(numbers) - first or _are_dates(run, spelt):
        return False
    split = split_in(run.before) or split_in(run.folder[:-1].rpartition("/")[2])
    if split and split.kind != "train" and (split.exact or split.glob[0] == "*"):
        return False  # held-out shards often keep their numbers from the whole set
    if _FROM_ZERO.fullmatch(run.before + name + run.after):
        return True
    padded = name[0] == "0"
    if _PIECE_WORD.search(run.before):
        return first > 1 and (padded or first <= len(numbers))
    counts = (padded and len(name) > 2) or (bool(run.before) and bool(_SHARD_WORD.search(run.before)))
    return counts and 1 < first <= len(numbers)


def _are_dates(run: _Series, spelt: list[str]) -> bool:
    return max(map(len, spelt)) <= 2 and bool(_DATE.search(run.folder + run.before))


def _first_missing(numbers: set[int], start: int) -> int:
    return next(number for number in itertools.count(start) if number not in numbers)
