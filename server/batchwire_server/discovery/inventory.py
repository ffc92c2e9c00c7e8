"""A dataset's shards as they were at one moment, each with its header."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from batchwire import DataError
from batchwire_server.formats import Format, OpenContext, Pairs, Reader, Shard
from batchwire_server.storage import File

WHOLE = ""
"""The name of the only group of shards, where the source is not parallel arrays."""


@dataclass(frozen=True)
class Inventory:
    """A format, and the shards found in it. It never changes."""

    format: Format
    groups: dict[str, list[Shard]]
    """For parallel arrays, each column's shards, paired."""
    manifest: str | None = None
    """The path of the manifest that it came from."""
    scans: dict[str, bytes] = field(default_factory=dict)
    """What that manifest holds of the counts that a filter or pack needs."""
    checksum: str = ""
    """That manifest's checksum."""
    accept: frozenset[str] = frozenset()
    """The refusals that were lifted when that manifest was written. They stay lifted for its readers."""
    checked: bool = True
    """False for a manifest from before `batchwire index` refused anything."""
    changed_ns: int = 0
    """That manifest vouches for no local file with a later ctime, which may have been rewritten unseen."""

    def accepting(self, context: OpenContext) -> OpenContext:
        return replace(context, accept=context.accept | self.accept) if self.accept else context

    def open(self, context: OpenContext) -> Reader:
        context = self.accepting(context)
        with wrap_manifest_errors(self.manifest):
            if WHOLE in self.groups:
                return self.format.open(self.groups[WHOLE], context)
            assert isinstance(self.format, Pairs)
            return self.format.open_paired(self.groups, context)

    def folders(self) -> set[str]:
        """The folder of each source: the one that it names, or that its file or its glob lies in."""
        return {shard.entry.root for shards in self.groups.values() for shard in shards}

    def files(self) -> list[File]:
        return [
            file
            for name in sorted(self.groups)
            for shard in self.groups[name]
            for file in (shard.entry.file, *shard.companions)
        ]


@contextmanager
def wrap_manifest_errors(manifest: str | None) -> Iterator[None]:
    """Report a Python error as damage to the manifest, if there is one, since its values are untrusted."""
    try:
        yield
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RecursionError,
        OSError,
    ) as error:
        if manifest is None:
            raise
        raise DataError(
            f"Manifest {manifest!r} is damaged ({error!r:.200}). Run `batchwire index` again."
        ) from error
