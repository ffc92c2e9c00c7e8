"""What a card says of how a config's files are read. Each such setting is honoured or refused."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from batchwire import Csv
from batchwire._shared.columns import Column
from batchwire._shared.columns.arrow_types import is_text
from batchwire._shared.columns.json_text import is_json
from batchwire._shared.columns.to_arrow import arrow_field
from batchwire_server.discovery.hub.card import HubConfig, literal
from batchwire_server.formats import OpenContext, Reader

REFUSAL = "card_settings"

_ENCODING = {"encoding": "utf-8", "encoding_errors": "strict"}
_JSON = {"field": None, **_ENCODING}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "csv": {
        **dict.fromkeys(
            """
            sep delimiter names column_names index_col usecols prefix converters true_values false_values
            nrows na_values thousands lineterminator escapechar comment dialect date_format
            """.split()  # noqa: SIM905
        ),
        **dict.fromkeys(("skiprows", "skipfooter", "quoting"), "0"),
        **dict.fromkeys(("skip_blank_lines", "doublequote", "error_bad_lines"), True),
        "header": "infer",
        "decimal": ".",
        "quotechar": '"',
        "on_bad_lines": "error",
        "skipinitialspace": False,
        **_ENCODING,
    },
    "json": _JSON,
    "jsonl": _JSON,
    "text": {"sample_by": "line", "keep_linebreaks": False, **_ENCODING},
    "parquet": {"columns": None, "filters": None},
    "files": dict.fromkeys(("drop_labels", "drop_metadata", "metadata_filenames", "filters", "features")),
}
"""By format, the settings that change which rows or values `datasets` gives, with what each is by default."""
_HONOURED = {
    "csv": ("sep", "delimiter", "header", "skiprows", "encoding"),
    "files": ("drop_labels", "drop_metadata"),
}
_DELIMITERS = {"csv": ",", "tsv": "\t"}
_CURES = {"columns": "Pass the same as `columns`.", "filters": "Pass the same as `filter`."}
_FAMILIES = {
    "numbers": ("int", "uint", "float", "double", "halffloat", "decimal"),
    "text": ("string", "large_string"),
    "booleans": ("bool",),
    "times": ("timestamp", "date", "time", "duration"),
}


def has_any(format: str) -> bool:
    return format in _DEFAULTS


def changed(config: HubConfig, format: str) -> dict[str, Any]:
    """The config's settings for this format that are not as they are by default."""
    defaults = _DEFAULTS.get(format, {})
    given = {key: config.settings[key] for key in defaults if key in config.settings}
    return {
        key: value
        for key, value in given.items()
        if (literal(value) is not None or key == "header")
        and str(literal(value)).lower().replace("utf8", "utf-8") != str(defaults[key]).lower()
    }


def refuse_unhonoured(config: HubConfig, format: str, card: str, context: OpenContext) -> None:
    for key in sorted(changed(config, format).keys() - set(_HONOURED.get(format, ()))):
        _refuse(key, config, card, context)


def _refuse(key: str, config: HubConfig, card: str, context: OpenContext) -> None:
    cure = _CURES.get(key, "Convert the files with `datasets`.")
    context.refuse(
        REFUSAL,
        f"{card!r} sets `{key}` for {config.name!r} in a way that Batchwire does not follow, so the files "
        f"would give other rows than they do in `datasets`. {cure} They can also be read without it.",
    )


def csv_of(config: HubConfig, extensions: set[str], card: str, context: OpenContext) -> Csv:
    """The format that reads a config's CSV files, which have these extensions, as its card says."""
    types: dict[str, Any] = {}
    for name, kind in config.features.items():
        with suppress(ValueError):  # `other_types` sees to the rest
            types |= Csv(types={name: kind}).types or {}
    arguments: dict[str, Any] = {"types": types, "delimiter": _DELIMITERS.get("".join(extensions))}
    for key, value in changed(config, "csv").items():
        try:
            if key in ("sep", "delimiter"):
                argument: dict[str, Any] = {"delimiter": "\t" if value == r"\t" else value}
            elif key == "header":
                argument = {"header": {"0": True, None: False}[literal(value)]}
            elif key == "skiprows":
                argument = {"skip_rows": int(value)}
            else:
                argument = {key: value} if key == "encoding" else {}
            Csv(**argument)
        except (TypeError, ValueError, LookupError):
            _refuse(key, config, card, context)
        else:
            arguments |= argument
    return Csv(**arguments)


def other_types(config: HubConfig, reader: Reader, card: str) -> Iterator[str]:
    """Find columns that `datasets` would convert to another kind of value. A number's width is no matter."""
    for column in reader.columns if reader.format != "files" else ():  # whose types it finds for itself
        declared = config.features.get(column.name)
        labels = isinstance(declared, dict) and "class_label" in declared
        wanted, stored = "numbers" if labels else _family(declared), _stored_family(column)
        if wanted and stored and wanted != stored:
            cure = (
                f"ops.Lookup({column.name!r}, names) numbers its classes"
                if labels
                else "an op can convert it"
            )
            yield (
                f"{card!r} says that column {column.name!r} holds {wanted}, but the files store {stored}. "
                f"Leave it out of `columns`, or read it as it is stored: {cure}."
            )


def _stored_family(column: Column) -> str | None:
    kind = arrow_field(column).type
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return None if is_json(kind) else "text" if is_text(kind) else _family(str(kind))


def _family(kind: Any) -> str | None:
    return next((name for name, starts in _FAMILIES.items() if str(kind).startswith(starts)), None)
