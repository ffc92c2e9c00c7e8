"""What a worker process does: it loads one object, and answers the server's requests one at a time.

A request is `(method of Worker, arguments)`. The answer is `("done", result)`, or `("failed", text)`,
after which the process is ended. Before it may come any number of `("alive", None)`.
"""

import contextlib
import copy
import functools
import mmap
import os
import pickle
import pkgutil
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwire._shared import user_code
from batchwire._shared.data.dataset import runs_once
from batchwire._shared.user_code import WorkerInfo
from batchwire_server.base.hashing import derive
from batchwire_server.python.channel import POLL_S, Channel
from batchwire_server.python.worker import nested
from batchwire_server.python.worker.code_hash import hash_of_code
from batchwire_server.python.worker.global_shuffles import GlobalShuffles, orders_by_plain_draws, shuffles_for
from batchwire_server.python.worker.held_generators import HeldGenerators
from batchwire_server.python.worker.iterable_generators import EpochGenerators, GeneratorHistory
from batchwire_server.python.worker.process_state import ProcessState
from batchwire_server.python.worker.row_generators import generators
from batchwire_server.python.worker.schema import RowSchema, as_columns, batch_of, copy_row, describe
from batchwire_server.python.worker.serialization import JSON, KEPT, Field, MapInputs, RowWriter
from batchwire_server.python.worker.sharing import OriginalOrders, Sharing, is_shared
from batchwire_server.python.worker.values import BadValue

RankInfo = tuple[int, int, int]
"""Rank, world size and epoch."""
Requested = tuple[tuple[str, ...] | None, frozenset[str] | None]
"""The columns selected, and those that may be ragged."""

_END = object()
_REPEATABLE = frozenset(["probe_row", "take", "probe_map", "map", "map_batch"])
"""The requests that can be run again, with the same result."""
_TRACEBACK_CHARACTERS = 6000


@dataclass
class OpenEpoch:
    """One epoch of an iterable that a stream is epoch. A worker may have several open at once."""

    rows: Iterator[Any]
    info: WorkerInfo
    key: int
    sharing: Sharing
    held: EpochGenerators
    shuffles: GlobalShuffles | None
    first: Mapping[Any, Any] | None = None
    problem: str | None = None
    generators: tuple[Any, ...] = ()


class Worker:
    """Holds the user's object. Each public method but `serve` is a request, run on the main thread."""

    def __init__(self, channel: Channel, worker_id: int, workers: int) -> None:
        self._channel, self._id, self._workers = channel, worker_id, workers
        self._process_state = ProcessState()
        self._object: Any = None
        self._length: int | None = None
        self._source_hash = ""
        self._worker_init: Callable[[int], None] | None = None
        self._held = HeldGenerators(None)
        self._sharded: bool | None = None
        self._sharings: dict[tuple[int, int], Sharing] = {}
        """By rank and world size."""
        self._history = GeneratorHistory()
        self._original_orders = OriginalOrders()
        self._epochs: dict[int, OpenEpoch] = {}
        self._current: OpenEpoch | None = None
        self._reported = time.monotonic()

    def load(
        self,
        kind: str,
        pickle_fd: int | None,
        target: str | None,
        arguments: bytes,
        init: str | None,
        sharded: bool | None,
    ) -> Any:
        """Loads the code that `target` names, or that is pickled in `pickle_fd`. Returns as `loaded` does."""
        data: Any = None
        self._sharded = sharded
        if pickle_fd is not None:
            data = mmap.mmap(pickle_fd, 0, access=mmap.ACCESS_COPY)  # shared with other workers until written
            os.close(pickle_fd)

        def make() -> Any:
            if target is None:
                found, self._worker_init, self._sharded = user_code.load_code(memoryview(data))
                return found
            found = pkgutil.resolve_name(target)
            options = pickle.loads(arguments)
            if kind == "map":
                return found(**options) if isinstance(found, type) else functools.partial(found, **options)
            is_source = hasattr(found, "__getitem__") or hasattr(found, "__iter__")
            return found if is_source and not isinstance(found, type) else found(**options)

        if kind == "iterable":
            self._process_state.wrap_shuffles()
        self._process_state.seed(0)  # an object that draws as it is built must be the same in every worker
        self._make, self._object = make, make()
        self._held = HeldGenerators(self._object)
        if init is not None:
            self._worker_init = pkgutil.resolve_name(init)
        if kind == "indexable":
            self._length = len(self._object)
        elif kind == "iterable":
            with contextlib.suppress(TypeError, NotImplementedError):  # how wrappers say that they have none
                self._length = len(self._object)
        self._source_hash = hash_of_code([name for name in (target, init) if name])
        return self.loaded()

    def loaded(self) -> tuple[int | None, str]:
        """The object's length, and a hash of the source of the code that the config names."""
        return self._length, self._source_hash

    def probe_row(self, row: int, wanted: Requested) -> Any:
        """Returns the row's columns as `_describe` gives them, or else a text that says what is wrong."""
        self._enter((0, 1, 0))
        self._seed(0)
        try:
            return _describe(as_columns(self._object[row]), wanted)
        except BaseException as error:
            return _explain(error)

    def take(
        self, rank_info: RankInfo, fields: list[Any], selected: bool, keys: list[int], rows: list[int]
    ) -> Any:
        schema = RowSchema(fields, selected=selected)
        return self._write_rows(rank_info, schema, keys, lambda place: as_columns(self._object[rows[place]]))

    def probe_map(
        self,
        rank_info: RankInfo,
        key: int,
        inputs: list[Any],
        ragged: frozenset[str] | None,
        kinds: dict[str, str],
        batched: bool,
    ) -> Any:
        """As `probe_row`, for Map. `kinds` gives the kind of each object column that comes back unchanged."""
        given = MapInputs(self._bulk, inputs).row(0)
        self._enter(rank_info)
        self._seed(key)
        try:
            row = made = self._call(dict(given), np.random.default_rng(key))
            if batched:
                made = batch_of(made, 1)
                row = {name: values[0] for name, values in made.items()}
            handed_on = {
                name: kind
                for name, kind in kinds.items()
                if name in made and (made[name] is given[name] or (batched and row[name] is given[name][0]))
            }
            return _describe_mapped(row, handed_on, ragged, kinds)
        except BaseException as error:
            return _explain(error)

    def map_batch(
        self, rank_info: RankInfo, fields: list[Any], key: int, inputs: list[Any], rows: int
    ) -> Any:
        """Returns as `_write_rows` does. Any error is reported as that of the first row."""
        given, schema = MapInputs(self._bulk, inputs).row(0), RowSchema(fields)
        kept = {field.name: _pickles(given[field.name]) for field in schema.fields if field.kind == KEPT}
        self._enter(rank_info)
        self._seed(key)
        started = time.perf_counter()
        writer, problems = RowWriter(self._channel.outbox, schema.fields, rows), {}
        try:
            made = batch_of(self._call(given, np.random.default_rng(key)), rows)
            for name, before in kept.items():
                if name in made and _pickles(made[name]) != before:
                    raise _cannot_change(name)
            schema.put_batch(made, writer)
        except BaseException as error:
            problems[0] = _explain(error), isinstance(error, BadValue)
        shapes, self._bulk_bytes = writer.finish()
        return shapes, problems, time.perf_counter() - started

    def map(self, rank_info: RankInfo, fields: list[Any], keys: list[int], inputs: list[Any]) -> Any:
        given, schema = MapInputs(self._bulk, inputs), RowSchema(fields)
        kept = [field.name for field in schema.fields if field.kind == KEPT]
        generator = generators(keys)

        def make(place: int) -> Mapping[Any, Any]:
            row = given.row(place)
            if not kept:
                return self._call(row, generator(place))
            before = {name: pickle.dumps(row[name]) for name in kept}
            result = self._call(row, generator(place))
            for name in kept:
                if name in result and pickle.dumps(result[name]) != before[name]:
                    raise _cannot_change(name)
            return result

        return self._write_rows(rank_info, schema, keys, make)

    def begin(self, number: int, rank_info: RankInfo, key: int, common_key: int, wanted: Requested) -> Any:
        """Open an epoch. Returns as `probe_row` does for its first row, or None if it has none.

        `key` is the rank's own, and `common_key` is the same on every rank.
        """
        self._switch(None)
        source = self._object
        if runs_once(source):
            source, self._object = source, self._remake()  # a generator runs only once
        elif any(epoch.info.dataset is source for epoch in self._epochs.values()):
            source = copy.copy(source)  # it may keep its place in its own attributes
        sharing = self._sharings.setdefault(rank_info[:2], Sharing(self._sharded))
        takes_turns = sharing.sharded is False
        key = common_key if takes_turns else key
        info = self._enter(rank_info, source, key, sharing)
        own_key = derive(key, 0 if takes_turns else self._id)
        self._process_state.seed(own_key)
        splits_itself = is_shared(info) and not takes_turns
        held = EpochGenerators(source, own_key, common_key if splits_itself else None, self._history)
        shuffles = shuffles_for(held.search, sharing.sharded, key, common_key) if splits_itself else None
        self._process_state.shuffles = shuffles
        starts_alike = shuffles is not None and orders_by_plain_draws(held.search)
        if shuffles and starts_alike:
            self._process_state.seed(shuffles.key)
            self._process_state.has_shuffled_alike = True
        seeded_here = takes_turns or held.search.held or self._process_state.has_shuffled_alike
        if is_shared(info) and (seeded_here or self._original_orders.is_empty) and held.may_shuffle_in_place:
            self._original_orders.restore(source)
        epoch = OpenEpoch(iter(()), info, key, sharing, held, shuffles)
        self._current = self._epochs[number] = epoch
        try:
            epoch.rows = sharing.share(iter(source), info)
            if (row := next(epoch.rows, _END)) is _END:
                epoch.rows = iter(())
                return None
            epoch.first = copy_row(as_columns(row), wanted[0])
            if shuffles and starts_alike:
                self._process_state.seed(own_key, skip=shuffles.seeded)
            held.after_first_item()
            sharing.check(info, held.search.foreign_iterables)
        except BaseException as error:
            epoch.problem = _explain(error)
            return epoch.problem
        try:
            return _describe(as_columns(row), wanted)
        except BaseException as error:
            return _explain(error)  # which matters only if this is the first row of all

    def pull(self, number: int, fields: list[Any], selected: bool, room: int) -> Any:
        """Writes up to `room` more rows. Returns their number, their shapes, and any error."""
        epoch, schema = self._epochs[number], RowSchema(fields, selected=selected)
        self._switch(epoch)
        writer = RowWriter(self._channel.outbox, schema.fields, room)
        rows = 0
        while rows < room and not epoch.problem and self._should_continue():
            try:
                row: Any = epoch.first
                epoch.first = None
                if row is None and (row := next(epoch.rows, _END)) is _END:
                    epoch.rows = iter(())
                    break
                writer.put(rows, schema.fit(as_columns(row)))
                rows += 1
            except BaseException as error:
                epoch.problem = _explain(error)
        shapes, self._bulk_bytes = writer.finish()
        return rows, shapes, epoch.problem

    def end(self, number: int) -> None:
        if epoch := self._epochs.pop(number, None):
            self._switch(epoch)  # a generator's `finally` runs as the last reference goes
            self._current = self._process_state.shuffles = None

    def serve(self) -> None:
        while True:
            (method, arguments), self._bulk = self._channel.receive()
            if method == "stop":  # it came after the work that it was meant for
                continue
            self._bulk_bytes = 0
            try:
                request = functools.partial(getattr(self, method), *arguments)
                answer = "done", self._held.repeatably(request) if method in _REPEATABLE else request()
            except BaseException as error:
                answer = "failed", _explain(error)
            self._channel.send(answer, self._bulk_bytes)

    def _write_rows(
        self, rank_info: RankInfo, schema: RowSchema, keys: list[int], make: Callable[[int], Any]
    ) -> Any:
        """Returns the cells' shapes, what is wrong with each bad row, and the seconds spent."""
        self._enter(rank_info)
        started = time.perf_counter()
        writer, problems = RowWriter(self._channel.outbox, schema.fields, len(keys)), {}
        should_continue, seed, put, fit = self._should_continue, self._seed, writer.put, schema.fit
        for place, key in enumerate(keys):
            if not should_continue():
                break
            seed(key)
            try:
                put(place, fit(make(place)))
            except BaseException as error:
                problems[place] = _explain(error), isinstance(error, BadValue)
        shapes, self._bulk_bytes = writer.finish()
        return shapes, problems, time.perf_counter() - started

    def _call(self, row: dict[str, Any], rng: np.random.Generator) -> Mapping[Any, Any]:
        result = self._object(row, rng)
        if type(result) is not dict and not isinstance(result, Mapping):
            raise BadValue(f"Map's function must return a dict of columns, not {type(result).__name__}.")
        return result

    def _seed(self, key: int) -> None:
        self._process_state.seed(key)
        self._held.seed(key)

    def _enter(
        self, rank_info: RankInfo, source: Any = None, key: int | None = None, sharing: Sharing | None = None
    ) -> WorkerInfo:
        info = WorkerInfo(self._id, self._workers, *rank_info, self._object if source is None else source)
        info = sharing.watched(info) if sharing else info
        self._process_state.enter(info, derive(info.epoch) if key is None else key, sharing)
        if init := self._worker_init:  # only now is the rank known
            self._worker_init = None
            init(self._id)
        return info

    def _remake(self) -> Any:
        init, found = self._worker_init, self._make()
        self._worker_init = init
        return found

    def _switch(self, epoch: OpenEpoch | None) -> None:
        """Swaps in an epoch's random state, so that its draws do not depend on other open epochs."""
        if epoch is not self._current:
            if self._current:
                self._current.generators = self._process_state.save()
                self._current.held.save()
            if epoch:
                self._process_state.enter(epoch.info, epoch.key, epoch.sharing)
                self._process_state.restore(epoch.generators)
                epoch.held.restore()
            self._current, self._process_state.shuffles = epoch, epoch.shuffles if epoch else None

    def _should_continue(self) -> bool:
        """Called between rows, to report progress. It is False once the server has sent "stop"."""
        if (now := time.monotonic()) - self._reported < POLL_S:
            return True
        self._reported = now
        self._channel.send(("alive", None))
        return not self._channel.has_message()


def _describe(row: Mapping[Any, Any], wanted: Requested) -> tuple[list[Any], list[str]]:
    """The fields of the selected columns that the row has, and the names of all its columns."""
    columns, ragged = wanted
    fields = [describe(name, row[name], ragged) for name in columns or row if name in row]
    return list(map(tuple, fields)), ["".join(str(name)) for name in row]


def _describe_mapped(
    row: Mapping[Any, Any], handed_on: dict[str, str], ragged: frozenset[str] | None, kinds: dict[str, str]
) -> tuple[list[Any], list[str]]:
    fields = []
    for name, value in row.items():
        from_json = JSON in kinds.values() and name not in handed_on and nested.is_json_object(value)
        if from_json or handed_on.get(name) == JSON:
            fields.append(Field(name, JSON, shape=(len(nested.as_json(name, value)),)))
        elif name not in handed_on or isinstance(value, str | bytes):
            fields.append(describe(name, value, ragged))
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            fields.append(describe(name, value, {name}))  # a list column, so lengths vary
        else:
            fields.append(Field(name, handed_on[name]))
    return list(map(tuple, fields)), []


def _pickles(values: Any) -> list[bytes]:
    return [pickle.dumps(value) for value in values]


def _cannot_change(name: str) -> BadValue:
    return BadValue(
        f"Column {name!r} is of a type that Map can hand on or leave out, but not change. "
        "Return the new values under another name."
    )


def _explain(error: BaseException) -> str:
    if isinstance(error, BadValue):
        text = str(error)
    else:
        report = traceback.TracebackException.from_exception(error)
        while report.stack and os.path.dirname(report.stack[0].filename) == os.path.dirname(__file__):
            del report.stack[0]
        trace = "".join(report.format()).rstrip()
        if len(trace) > _TRACEBACK_CHARACTERS:
            half = _TRACEBACK_CHARACTERS // 2
            trace = f"{trace[:half]}\n...\n{trace[-half:]}"
        text = f"The worker's code raised {type(error).__name__}:\n{trace}"
    return text.encode(errors="backslashreplace").decode()
