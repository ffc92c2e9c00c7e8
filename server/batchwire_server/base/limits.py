"""Every stated limit. docs/limits.md explains them; past one, the answer is `LimitExceeded`."""

from batchwire import LimitExceeded

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

NPY_HEADER_BYTES = 1 * MIB
NPZ_DIRECTORY_BYTES = 16 * MIB
PARQUET_FOOTER_BYTES = 256 * MIB
DELETION_VECTOR_BYTES = 256 * MIB
ZSTD_WINDOW_BYTES = 2 * GIB  # the most that zstd itself writes
ARROW_BATCH_BYTES = 8 * GIB  # of a compressed batch, once decompressed
NESTING_DEPTH = 32
COLUMNS = 20_000
ROW_BYTES = 1 * GIB
RECORD_BYTES = 512 * MIB  # the RecordIO format's own bound
INDEX_BYTES = 2 * GIB  # of one .idx file
MEGATRON_INDEX_BYTES = 16 * GIB
LINE_BYTES = 256 * MIB  # of a row of JSON, CSV or text
LINE_VALUES = 1 << 22  # in one such line
JSON_FIELDS = 2000  # nested in one column
TAR_COLUMNS = 1000
MANIFEST_BYTES = 1 * GIB
CARD_BYTES = 16 * MIB  # of a repository's README.md
CARD_GLOBS = 1_000_000
METADATA_BYTES = 2 * GIB  # of the rows of a folder's metadata.csv, .jsonl or .parquet
IMAGE_PIXELS = 1 << 28
VIDEO_PIXELS = 1 << 26  # of one frame
TEXT_CHARACTERS = 1 << 27  # of one text to tokenize
CHAT_CHARACTERS = 1 << 24  # of one chat's text, or any one value that its template makes
TEMPLATE_LENGTH = 1 << 18
TEMPLATE_CHARACTERS = 1 << 28  # of all the values that a template makes for one chat
TEMPLATE_STEPS = 1 << 21
TEMPLATE_SECONDS = 10
STEP_BYTES = 8 * GIB
STEP_ROWS = 1 << 24  # on all ranks together
DATASET_ROWS = 1 << 48
WEIGHED_ROWS = 1 << 30
BATCHED_ROWS = 1 << 31
EMPTY_ROWS = 1 << 32  # in an array whose rows have no bytes, so that its file size does not bound them
SHARDS = 10_000_000
PATH_CHARACTERS = 4096  # of one path, glob or URI, or a name in a tar
MIX_SOURCES = 1024
OPS = 1024
LANES = 1 << 16
REQUEST_BYTES = 64 * MIB
STREAMS = 256  # by default; `serve --max-streams`


def enforce_step_bytes(nbytes: int) -> None:
    enforce(nbytes, STEP_BYTES, "Bytes in one step", "Lower batch_size.")


def enforce(amount: int, limit: int, what: str, advice: str) -> None:
    """`what` names the place and the unit, as in "Bytes in the header of 'a.npy'"."""
    if amount > limit:
        raise LimitExceeded(f"{what}: {amount:,}, over the limit of {limit:,}. {advice}")
