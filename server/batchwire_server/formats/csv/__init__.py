"""CSV and TSV, on the `row_groups.text_groups` base.

`records` turns bytes into columns of text, and `values` finds and applies their types. `preamble` learns a
file's dialect and names from its first lines, and `misreadings` refuses a file that the arguments do not fit.
`scanning` describes a file, and `reading` serves it. All are imported late, as pyarrow.csv is slow to import.
"""

from collections.abc import Sequence
from dataclasses import asdict

from batchwire import Csv
from batchwire_server.formats import Detection, Format, OpenContext, Precedence, Reader, Shard, SourceFiles
from batchwire_server.formats.sidecars import without_descriptions
from batchwire_server.storage import Entry


class CsvFormat(Format):
    """There is one for each `Csv`. The registry's has the defaults, or else a manifest's arguments."""

    name, title = "csv", "CSV"
    detection = Detection(fallback_extensions=("csv", "tsv"), compressible=True, precedence=Precedence.LAST)
    scans = partitioned = True
    smaller_blocks = "decompress the files and save them as UTF-8, or write smaller ones"

    def __init__(self, options: Csv | None = None) -> None:
        self._given, self._options = options, options or Csv()

    def __repr__(self) -> str:
        return repr(self._options)

    def shards_among(self, candidates: list[Entry], found: SourceFiles, context: OpenContext) -> list[Entry]:
        from batchwire_server.formats.csv.preamble import names_in

        return without_descriptions(candidates, lambda entry: names_in(entry, self._options, context))

    def for_manifest(self, shards: Sequence[Shard]) -> Format | None:
        if self._given is None:
            return CsvFormat(Csv(**shards[0].header["options"]))
        return self if all(shard.header["options"] == asdict(self._given) for shard in shards) else None

    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        from batchwire_server.formats.csv.scanning import describe

        return describe(entry, self._options, context)

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        from batchwire_server.formats.csv.reading import CsvReader

        return CsvReader(shards, context)


CSV = CsvFormat()
