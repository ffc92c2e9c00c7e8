"""The one list of what lies in a dataset's folder without being its data. It goes by names."""

import re
from collections.abc import Callable

from batchwire_server.storage import Entry

SIDECAR_EXTENSIONS = frozenset(
    """
    idx index nidx lst crc crc32c md5 sha1 sha256 sha512 sig asc etag dvc lock log
    json jsonl yaml yml toml xml ini cfg csv tsv txt md rst html pdf py pyc ipynb sh pkl
    """.split()  # noqa: SIM905
)
"""Indexes, checksums, settings, notes and scripts. They are skipped unread, unless a format claims them."""
MEDIA_EXTENSIONS = frozenset("wav mp3 flac ogg opus m4a mp4 mkv webm avi mov pt pth".split())  # noqa: SIM905
"""No shard has one of these, so they are skipped unread too. Many such files together are data."""
VIDEO_EXTENSIONS = frozenset("mp4 m4v mov mkv webm avi ts mts m2ts mpg mpeg flv wmv ogv 3gp".split())  # noqa: SIM905
RECORDING_EXTENSIONS = VIDEO_EXTENSIONS | frozenset(
    "wav flac mp3 mp2 ogg oga opus m4a m4b aif aiff aifc au sph mka aac wma".split()  # noqa: SIM905
)
"""Sound and video. In a folder with no other data, each such file is a row."""
UNREAD_RECORDING_EXTENSIONS = frozenset(
    """
    caf amr awb 3ga ac3 eac3 ec3 dts adts alac ape wv tta tak mpc shn spx gsm w64 rf64 bwf wave snd voc nist
    pcm ulaw alaw mp1 mpa mpga m4p m4r weba ra dsf dff qcp silk
    3g2 asf divx dv f4v h264 h265 hevc m1v m2v mjpeg mxf ogm qt rm rmvb vob y4m
    """.split()  # noqa: SIM905
)
"""Sound and video that is not detected as rows. It is data all the same, so skipping it is refused."""
DESKTOP_FILES = ("thumbs.db", "desktop.ini")
"""Windows leaves these in folders of images."""

_NOTE_NAMES = ("readme", "licence", "license", "copying", "citation", "notice", "makefile")
_WRITERS_JSON = re.compile(r"(?:dataset_infos?|features|state|stats|.*_stats|config|meta|metadata)\.json")
_DESCRIPTION = re.compile(
    r"""
    (?:.*/)?(?:
        _?metadata\.[^/]*
      | (?:[^/]*[._-])?
        (?:labels?|annotations?|captions?|classes|manifest|index|info|meta|metadata|schema|stats|logs?
          |config|vocab|tokenizer|dataset_dict)
        \.(?:jsonl?|ndjson|csv|tsv)(?:\.gz)?
      | (?:readme[^/]*|licen[cs]es?|copying|citation|notice|changelog|authors
          |requirements(?:[-_]dev)?|(?:md5|sha[0-9]+|check)sums?|labels|classes|vocab|merges|info)\.txt
      | metadata/[^/]*\.avro | deletion_vector_[^/]*\.bin  # Iceberg's and Delta's own
    )
    """,
    re.VERBOSE | re.IGNORECASE,
)
_ILLUSTRATION = re.compile(
    r"(?:^|/)(?:assets?|docs?|fig(?:ure)?s|plots|static)/"
    r"|(?<![a-z])(?:logo|banner|cover|preview|teaser|overview|figure|fig|plot|diagram)(?![a-z])[^/]*\Z",
    re.IGNORECASE,
)
_TABLE = re.compile(r"\.(?:csv|tsv|jsonl?|ndjson|parquet)(?:\.(?:gz|bz2|xz|zst))?\Z")
_EXCERPT = re.compile(r"(?<![a-z])(?:sample|example|preview|head|submission)s?(?![a-z])", re.IGNORECASE)
_MEGATRON_CACHE = re.compile(r"[_-](?:doc|document|sample|shuffle|dataset)_(?:idx|index)\.npy\Z")
_DATASETS_CACHE = re.compile(r"cache-[0-9a-f]{8,}(?:_[0-9]+_of_[0-9]+)?\.arrow")
_HOUSEKEEPING = re.compile(
    r"\._|\.hoodie|_(?:committed|started)_|_(?:SUCCESS|FAILURE|metadata|common_metadata|_MACOSX|_pycache__"
    r"|temporary|delta_log|change_data|spark_metadata|impala_insert_staging|logs|symlink_format_manifest)\Z"
)
LEFTOVER = re.compile(
    r"(?:~|\.(?:bak|backup|old|orig|te?mp|part|partial|incomplete|inprogress|(?:cr)?download|_copying_))\Z",
    re.IGNORECASE,
)
"""What follows a shard's name in a backup, or in an unfinished copy."""


def is_writers_json(base_name: str) -> bool:
    """Whether it is what a writer keeps beside shards, which may be named .json themselves."""
    return bool(_WRITERS_JSON.fullmatch(base_name))


def is_description(name: str) -> bool:
    """Whether it is about its neighbours, as labels.jsonl is. It is data only where there is no other."""
    return bool(_DESCRIPTION.fullmatch(name)) or is_writers_json(name.rpartition("/")[2])


def without_descriptions(tables: list[Entry], columns_of: Callable[[Entry], set[str]]) -> list[Entry]:
    """Leave out a file such as labels.csv, unless it has the columns of the largest of the others."""
    data = [entry for entry in tables if not is_description(entry.name)]
    if len(data) in (0, len(tables)):
        return tables
    usual = columns_of(max(data, key=lambda entry: entry.file.size))
    return [entry for entry in tables if not is_description(entry.name) or columns_of(entry) == usual]


def is_note(base_name: str) -> bool:
    """Whether a file among images tells of them, as a README or a table of labels does."""
    name = base_name.lower()
    return name.startswith(_NOTE_NAMES) or name.rpartition(".")[2] in SIDECAR_EXTENSIONS | {"parquet"}


def is_table(base_name: str) -> bool:
    """Whether a file beside images or recordings may list them, with their labels."""
    name = base_name.lower()
    return bool(_TABLE.search(name)) and not (name.startswith(_NOTE_NAMES) or is_writers_json(name))


def is_illustration(name: str) -> bool:
    """Whether a picture is named as those of a README are."""
    return bool(_ILLUSTRATION.search(name))


def is_excerpt(base_name: str) -> bool:
    """Whether a table is named as a few rows of the data are, such as sample.csv."""
    return bool(_EXCERPT.search(base_name))


def is_megatron_cache(name: str) -> bool:
    """Whether it is one of the index maps that Megatron saves beside its tokens when it trains."""
    return bool(_MEGATRON_CACHE.search(name))


def is_datasets_cache(base_name: str) -> bool:
    """Whether it is what Hugging Face's `map` and `shuffle` leave beside a dataset."""
    return bool(_DATASETS_CACHE.fullmatch(base_name))


def is_housekeeping(base_name: str) -> bool:
    """Whether a hidden file or folder is a writer's own, so that nothing in it is data."""
    return bool(_HOUSEKEEPING.match(base_name))
