"""Taking up a changed config file, with no restart."""

import asyncio
import contextlib
import logging
import sys
import threading
from collections.abc import Sequence

from batchwire import Error
from batchwire._shared.data_messages import data_to_message
from batchwire_server.base import counters, limits
from batchwire_server.config.loading import Config, load
from batchwire_server.config.options import OPTIONS
from batchwire_server.engine.datasets.catalog import Catalog
from batchwire_server.engine.datasets.revisions import maps_in
from batchwire_server.python.registry import CodeRegistry
from batchwire_server.service.auth import rotation
from batchwire_server.service.auth.tokens import Tokens
from batchwire_server.service.process import checking
from batchwire_server.service.rpc.calls import Calls

STEADY_S = 2.0
RELOADED_KEYS = ("allow", "token_file")
"""The top-level keys that are part of grants. The others need a restart."""

log = logging.getLogger(__name__)


class _ConfiguredCode(CodeRegistry):
    """A reload can take a name away, as well as add one."""

    def remove(self, name: str) -> None:
        with self._lock:
            self._pools.pop(name).stop()


class Definitions:
    """One process's datasets, code and grants. One thread at a time gives it a new config."""

    def __init__(self, config: Config) -> None:
        self._code = _ConfiguredCode()
        self.catalog, self.tokens = Catalog(code=self._code), Tokens(config)
        self.config = Config()
        self.adopt(config)

    def adopt(self, config: Config) -> None:
        """An opening sees all of the old config or all of the new. Streams keep their snapshots."""
        find_code_beside(config)
        with self.catalog.revisions.changing(changed_names(self.config, config)):
            # A file that the config has ceased to name may still be in use, or hold tokens that are.
            self.catalog.secrets |= frozenset(config.private_paths())
            self.tokens.adopt(config)
            for name in self.config.code.keys() - config.code.keys():
                self._code.remove(name)
            for name, code in config.code.items():
                self._code.add(name, code)  # which stops the workers of any other code of that name
            # Updated in place, an opening might meet a name that has gone.
            self.catalog.datasets, self.catalog.filterable = config.datasets, config.filterable
            self.config = config


def find_code_beside(config: Config) -> None:
    if config.code and config.folder and config.folder not in sys.path:
        sys.path.append(config.folder)  # workers inherit it; last, so that it hides nothing installed


def changed_names(old: Config, new: Config) -> set[str]:
    """The datasets and Map functions that were added, removed or redefined."""

    def definition(config: Config, name: str) -> object:
        if (dataset := config.datasets.get(name)) is None:
            return None
        message = data_to_message(dataset, lambda source: source.obj)
        code = [config.code.get(used) for used in (name, *maps_in(message.dataset))]
        return message.SerializeToString(deterministic=True), code, config.filterable.get(name)

    datasets = {
        name for name in old.datasets | new.datasets if definition(old, name) != definition(new, name)
    }
    return datasets | {name for name in old.code | new.code if old.code.get(name) != new.code.get(name)}


class Reloader:
    """Loads the config again on SIGHUP or, under `--watch-config`, when its file has changed.

    The primary process has one. It works on a thread of its own, and passes each good config to the others.
    """

    def __init__(self, definitions: Definitions, calls: Calls, started_with: Config) -> None:
        self._definitions, self._calls, self._started_with = definitions, calls, started_with
        self._loop = asyncio.get_running_loop()
        self._awaited: rotation.FileWatcher | None = None
        """The token files of a config that was refused. In Kubernetes they may well arrive after it."""

    def start(self, hangup: threading.Event, *, watch: bool) -> None:
        threading.Thread(target=self._run, args=(hangup, watch), name="reload", daemon=True).start()

    def _run(self, hangup: threading.Event, watch: bool) -> None:
        path = self._started_with.arguments.path
        watcher = rotation.FileWatcher(
            [path] if path else [], steady_s=STEADY_S, most_bytes=limits.REQUEST_BYTES
        )
        watcher.contents = [self._started_with.file_bytes]
        while True:
            try:
                if hangup.wait(rotation.POLL_S if watch else None):
                    hangup.clear()
                    watcher.contents = watcher.read()
                    self._reload(None)
                elif watcher.changed() or (self._awaited and self._awaited.changed()):
                    self._reload(watcher.contents)
            except Exception:
                counters.add("reload_failures")
                log.exception("Reloading the config failed unexpectedly.")

    def _reload(self, steady: Sequence[bytes | str] | None) -> None:
        """`steady` is what the watched file was seen to hold."""
        old, self._awaited = self._definitions.config, None
        if old.arguments.path is None:
            log.warning("There is no --config to reload. Token and TLS files reload by themselves.")
            return
        try:
            config = load(*old.arguments)
            if steady is not None and [config.file_bytes] != steady:
                return  # it is being written again, and will be taken once it has stood
            self._check(old, config)
        except (Error, ValueError) as error:
            counters.add("reload_failures")
            log.error("The config was not reloaded, and the previous one stays in use. %s", error)
            return
        self._definitions.adopt(config)
        for answer in [rpc.call("reload", config) for rpc in self._calls.registry.secondaries]:
            answer.result()
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._calls.recheck)
        changed = changed_names(old, config)
        counters.add("reloads")
        log.info("Reloaded the config. Datasets and maps added, changed or removed: %r.", sorted(changed))
        fixed = (key for key in OPTIONS if key not in RELOADED_KEYS)
        if ignored := [key for key in fixed if getattr(config, key) != getattr(self._started_with, key)]:
            log.warning("The config has a new value for %s, which needs a restart.", ", ".join(ignored))
        checking.warn_of_mistakes(config)
        checking.warn_of_sources([(name, path) for name, path in config.paths() if name in changed])

    def _check(self, old: Config, config: Config) -> None:
        if not (config.datasets or config.allow or config.tokens):
            raise ValueError("It lets nothing be opened, as if the file had been emptied by mistake.")
        try:
            self._definitions.tokens.check(config)
        except ValueError:
            self._awaited = rotation.FileWatcher([path for path, _ in config.token_files])
            raise
        find_code_beside(config)
        fresh = {name: code for name, code in config.code.items() if code != old.code.get(name)}
        if problems := checking.import_problems(fresh):
            raise ValueError(" ".join(problems))
