from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FailureKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FAILURE_KIND_UNSPECIFIED: _ClassVar[FailureKind]
    FAILURE_KIND_INVALID: _ClassVar[FailureKind]
    FAILURE_KIND_NOT_FOUND: _ClassVar[FailureKind]
    FAILURE_KIND_DATA: _ClassVar[FailureKind]
    FAILURE_KIND_DENIED: _ClassVar[FailureKind]
    FAILURE_KIND_LIMIT: _ClassVar[FailureKind]
    FAILURE_KIND_UNAVAILABLE: _ClassVar[FailureKind]
    FAILURE_KIND_FULL: _ClassVar[FailureKind]
    FAILURE_KIND_RANKS: _ClassVar[FailureKind]

class PlanKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PLAN_KIND_UNSPECIFIED: _ClassVar[PlanKind]
    PLAN_KIND_FILES: _ClassVar[PlanKind]
    PLAN_KIND_MIX: _ClassVar[PlanKind]
    PLAN_KIND_INDEXABLE: _ClassVar[PlanKind]
    PLAN_KIND_ITERABLE: _ClassVar[PlanKind]

class ColumnKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    COLUMN_KIND_UNSPECIFIED: _ClassVar[ColumnKind]
    COLUMN_KIND_DENSE: _ClassVar[ColumnKind]
    COLUMN_KIND_ARROW: _ClassVar[ColumnKind]
    COLUMN_KIND_RAGGED: _ClassVar[ColumnKind]

class LastStep(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LAST_STEP_UNSPECIFIED: _ClassVar[LastStep]
    LAST_STEP_DROP: _ClassVar[LastStep]
    LAST_STEP_PAD: _ClassVar[LastStep]
FAILURE_KIND_UNSPECIFIED: FailureKind
FAILURE_KIND_INVALID: FailureKind
FAILURE_KIND_NOT_FOUND: FailureKind
FAILURE_KIND_DATA: FailureKind
FAILURE_KIND_DENIED: FailureKind
FAILURE_KIND_LIMIT: FailureKind
FAILURE_KIND_UNAVAILABLE: FailureKind
FAILURE_KIND_FULL: FailureKind
FAILURE_KIND_RANKS: FailureKind
PLAN_KIND_UNSPECIFIED: PlanKind
PLAN_KIND_FILES: PlanKind
PLAN_KIND_MIX: PlanKind
PLAN_KIND_INDEXABLE: PlanKind
PLAN_KIND_ITERABLE: PlanKind
COLUMN_KIND_UNSPECIFIED: ColumnKind
COLUMN_KIND_DENSE: ColumnKind
COLUMN_KIND_ARROW: ColumnKind
COLUMN_KIND_RAGGED: ColumnKind
LAST_STEP_UNSPECIFIED: LastStep
LAST_STEP_DROP: LastStep
LAST_STEP_PAD: LastStep

class Data(_message.Message):
    __slots__ = ("dataset", "mix", "protocol", "release")
    DATASET_FIELD_NUMBER: _ClassVar[int]
    MIX_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    dataset: Dataset
    mix: Mix
    protocol: int
    release: str
    def __init__(self, dataset: _Optional[_Union[Dataset, _Mapping]] = ..., mix: _Optional[_Union[Mix, _Mapping]] = ..., protocol: _Optional[int] = ..., release: _Optional[str] = ...) -> None: ...

class Dataset(_message.Message):
    __slots__ = ("sources", "column_sources", "format", "columns", "filter", "pack", "ops", "fill_on_error", "raw", "null_missing_columns", "prune", "choices", "classes", "max_bad", "accept", "rules", "csv", "subset", "split_name", "context", "batching")
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    COLUMN_SOURCES_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    PACK_FIELD_NUMBER: _ClassVar[int]
    OPS_FIELD_NUMBER: _ClassVar[int]
    FILL_ON_ERROR_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    NULL_MISSING_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    PRUNE_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    MAX_BAD_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    CSV_FIELD_NUMBER: _ClassVar[int]
    SUBSET_FIELD_NUMBER: _ClassVar[int]
    SPLIT_NAME_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    BATCHING_FIELD_NUMBER: _ClassVar[int]
    sources: _containers.RepeatedScalarFieldContainer[str]
    column_sources: _containers.RepeatedCompositeFieldContainer[ColumnSource]
    format: str
    columns: _containers.RepeatedScalarFieldContainer[str]
    filter: _containers.RepeatedCompositeFieldContainer[Clause]
    pack: Pack
    ops: _containers.RepeatedCompositeFieldContainer[Op]
    fill_on_error: bool
    raw: Raw
    null_missing_columns: bool
    prune: bool
    choices: _containers.RepeatedCompositeFieldContainer[Choice]
    classes: _containers.RepeatedScalarFieldContainer[str]
    max_bad: float
    accept: _containers.RepeatedScalarFieldContainer[str]
    rules: int
    csv: Csv
    subset: str
    split_name: str
    context: Context
    batching: Batching
    def __init__(self, sources: _Optional[_Iterable[str]] = ..., column_sources: _Optional[_Iterable[_Union[ColumnSource, _Mapping]]] = ..., format: _Optional[str] = ..., columns: _Optional[_Iterable[str]] = ..., filter: _Optional[_Iterable[_Union[Clause, _Mapping]]] = ..., pack: _Optional[_Union[Pack, _Mapping]] = ..., ops: _Optional[_Iterable[_Union[Op, _Mapping]]] = ..., fill_on_error: bool = ..., raw: _Optional[_Union[Raw, _Mapping]] = ..., null_missing_columns: bool = ..., prune: bool = ..., choices: _Optional[_Iterable[_Union[Choice, _Mapping]]] = ..., classes: _Optional[_Iterable[str]] = ..., max_bad: _Optional[float] = ..., accept: _Optional[_Iterable[str]] = ..., rules: _Optional[int] = ..., csv: _Optional[_Union[Csv, _Mapping]] = ..., subset: _Optional[str] = ..., split_name: _Optional[str] = ..., context: _Optional[_Union[Context, _Mapping]] = ..., batching: _Optional[_Union[Batching, _Mapping]] = ...) -> None: ...

class Context(_message.Message):
    __slots__ = ("columns", "by", "repeat")
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    REPEAT_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[Offsets]
    by: str
    repeat: bool
    def __init__(self, columns: _Optional[_Iterable[_Union[Offsets, _Mapping]]] = ..., by: _Optional[str] = ..., repeat: bool = ...) -> None: ...

class Offsets(_message.Message):
    __slots__ = ("column", "offsets")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    column: str
    offsets: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, column: _Optional[str] = ..., offsets: _Optional[_Iterable[int]] = ...) -> None: ...

class Batching(_message.Message):
    __slots__ = ("rows", "budget", "length", "same")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    SAME_FIELD_NUMBER: _ClassVar[int]
    rows: int
    budget: float
    length: str
    same: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, rows: _Optional[int] = ..., budget: _Optional[float] = ..., length: _Optional[str] = ..., same: _Optional[_Iterable[str]] = ...) -> None: ...

class Choice(_message.Message):
    __slots__ = ("split", "slice", "listed", "weighing")
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    SLICE_FIELD_NUMBER: _ClassVar[int]
    LISTED_FIELD_NUMBER: _ClassVar[int]
    WEIGHING_FIELD_NUMBER: _ClassVar[int]
    split: Split
    slice: Slice
    listed: RowList
    weighing: Weighing
    def __init__(self, split: _Optional[_Union[Split, _Mapping]] = ..., slice: _Optional[_Union[Slice, _Mapping]] = ..., listed: _Optional[_Union[RowList, _Mapping]] = ..., weighing: _Optional[_Union[Weighing, _Mapping]] = ...) -> None: ...

class Weighing(_message.Message):
    __slots__ = ("column", "balance")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    BALANCE_FIELD_NUMBER: _ClassVar[int]
    column: str
    balance: bool
    def __init__(self, column: _Optional[str] = ..., balance: bool = ...) -> None: ...

class Split(_message.Message):
    __slots__ = ("shares", "part", "seed", "by", "exact")
    SHARES_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    shares: _containers.RepeatedScalarFieldContainer[float]
    part: int
    seed: int
    by: str
    exact: bool
    def __init__(self, shares: _Optional[_Iterable[float]] = ..., part: _Optional[int] = ..., seed: _Optional[int] = ..., by: _Optional[str] = ..., exact: bool = ...) -> None: ...

class Slice(_message.Message):
    __slots__ = ("start", "stop", "step")
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    start: int
    stop: int
    step: int
    def __init__(self, start: _Optional[int] = ..., stop: _Optional[int] = ..., step: _Optional[int] = ...) -> None: ...

class RowList(_message.Message):
    __slots__ = ("steps",)
    STEPS_FIELD_NUMBER: _ClassVar[int]
    steps: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, steps: _Optional[_Iterable[int]] = ...) -> None: ...

class Raw(_message.Message):
    __slots__ = ("dtype", "shape", "header_bytes")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    HEADER_BYTES_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    header_bytes: int
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., header_bytes: _Optional[int] = ...) -> None: ...

class Csv(_message.Message):
    __slots__ = ("delimiter", "header", "skip_rows", "types", "encoding")
    class TypesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    DELIMITER_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    SKIP_ROWS_FIELD_NUMBER: _ClassVar[int]
    TYPES_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    delimiter: str
    header: bool
    skip_rows: int
    types: _containers.ScalarMap[str, str]
    encoding: str
    def __init__(self, delimiter: _Optional[str] = ..., header: bool = ..., skip_rows: _Optional[int] = ..., types: _Optional[_Mapping[str, str]] = ..., encoding: _Optional[str] = ...) -> None: ...

class ColumnSource(_message.Message):
    __slots__ = ("column", "sources")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    column: str
    sources: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, column: _Optional[str] = ..., sources: _Optional[_Iterable[str]] = ...) -> None: ...

class Clause(_message.Message):
    __slots__ = ("conditions",)
    CONDITIONS_FIELD_NUMBER: _ClassVar[int]
    conditions: _containers.RepeatedCompositeFieldContainer[Condition]
    def __init__(self, conditions: _Optional[_Iterable[_Union[Condition, _Mapping]]] = ...) -> None: ...

class Condition(_message.Message):
    __slots__ = ("column", "operator", "value")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    column: str
    operator: str
    value: Value
    def __init__(self, column: _Optional[str] = ..., operator: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class Pack(_message.Message):
    __slots__ = ("column", "length", "stride", "separator", "other_columns", "separators", "whole", "pads", "pad", "overlong", "remainder", "positions", "segments")
    class SeparatorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Value
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...
    class PadsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Value
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    SEPARATOR_FIELD_NUMBER: _ClassVar[int]
    OTHER_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    SEPARATORS_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    PADS_FIELD_NUMBER: _ClassVar[int]
    PAD_FIELD_NUMBER: _ClassVar[int]
    OVERLONG_FIELD_NUMBER: _ClassVar[int]
    REMAINDER_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    column: str
    length: int
    stride: int
    separator: int
    other_columns: _containers.RepeatedScalarFieldContainer[str]
    separators: _containers.MessageMap[str, Value]
    whole: bool
    pads: _containers.MessageMap[str, Value]
    pad: int
    overlong: str
    remainder: str
    positions: str
    segments: str
    def __init__(self, column: _Optional[str] = ..., length: _Optional[int] = ..., stride: _Optional[int] = ..., separator: _Optional[int] = ..., other_columns: _Optional[_Iterable[str]] = ..., separators: _Optional[_Mapping[str, Value]] = ..., whole: bool = ..., pads: _Optional[_Mapping[str, Value]] = ..., pad: _Optional[int] = ..., overlong: _Optional[str] = ..., remainder: _Optional[str] = ..., positions: _Optional[str] = ..., segments: _Optional[str] = ...) -> None: ...

class Op(_message.Message):
    __slots__ = ("name", "arguments")
    class ArgumentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Value
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    arguments: _containers.MessageMap[str, Value]
    def __init__(self, name: _Optional[str] = ..., arguments: _Optional[_Mapping[str, Value]] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("boolean", "integer", "unsigned", "real", "text", "binary", "list", "date", "datetime", "time", "duration_us", "decimal")
    BOOLEAN_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    UNSIGNED_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    BINARY_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    DATE_FIELD_NUMBER: _ClassVar[int]
    DATETIME_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    DURATION_US_FIELD_NUMBER: _ClassVar[int]
    DECIMAL_FIELD_NUMBER: _ClassVar[int]
    boolean: bool
    integer: int
    unsigned: int
    real: float
    text: str
    binary: bytes
    list: ValueList
    date: str
    datetime: str
    time: str
    duration_us: int
    decimal: str
    def __init__(self, boolean: bool = ..., integer: _Optional[int] = ..., unsigned: _Optional[int] = ..., real: _Optional[float] = ..., text: _Optional[str] = ..., binary: _Optional[bytes] = ..., list: _Optional[_Union[ValueList, _Mapping]] = ..., date: _Optional[str] = ..., datetime: _Optional[str] = ..., time: _Optional[str] = ..., duration_us: _Optional[int] = ..., decimal: _Optional[str] = ...) -> None: ...

class ValueList(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedCompositeFieldContainer[Value]
    def __init__(self, values: _Optional[_Iterable[_Union[Value, _Mapping]]] = ...) -> None: ...

class Mix(_message.Message):
    __slots__ = ("datasets", "weights", "rows", "names")
    DATASETS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    datasets: _containers.RepeatedCompositeFieldContainer[Dataset]
    weights: _containers.RepeatedScalarFieldContainer[float]
    rows: int
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, datasets: _Optional[_Iterable[_Union[Dataset, _Mapping]]] = ..., weights: _Optional[_Iterable[float]] = ..., rows: _Optional[int] = ..., names: _Optional[_Iterable[str]] = ...) -> None: ...

class ListDatasetsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListDatasetsResponse(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class OpenRequest(_message.Message):
    __slots__ = ("data", "shuffle", "digest", "locate", "file_keys", "start", "span")
    DATA_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    LOCATE_FIELD_NUMBER: _ClassVar[int]
    FILE_KEYS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    data: Data
    shuffle: Shuffle
    digest: str
    locate: RowNumber
    file_keys: bytes
    start: Start
    span: Span
    def __init__(self, data: _Optional[_Union[Data, _Mapping]] = ..., shuffle: _Optional[_Union[Shuffle, _Mapping]] = ..., digest: _Optional[str] = ..., locate: _Optional[_Union[RowNumber, _Mapping]] = ..., file_keys: _Optional[bytes] = ..., start: _Optional[_Union[Start, _Mapping]] = ..., span: _Optional[_Union[Span, _Mapping]] = ...) -> None: ...

class Ending(_message.Message):
    __slots__ = ("batches", "fillers")
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    FILLERS_FIELD_NUMBER: _ClassVar[int]
    batches: _containers.RepeatedScalarFieldContainer[int]
    fillers: bool
    def __init__(self, batches: _Optional[_Iterable[int]] = ..., fillers: bool = ...) -> None: ...

class RowNumber(_message.Message):
    __slots__ = ("source", "row")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    source: int
    row: int
    def __init__(self, source: _Optional[int] = ..., row: _Optional[int] = ...) -> None: ...

class Origin(_message.Message):
    __slots__ = ("shard", "row", "start", "stop")
    SHARD_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    shard: bytes
    row: int
    start: int
    stop: int
    def __init__(self, shard: _Optional[bytes] = ..., row: _Optional[int] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...

class NamedSource(_message.Message):
    __slots__ = ("rows", "fingerprint", "grain", "contents", "batches")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    GRAIN_FIELD_NUMBER: _ClassVar[int]
    CONTENTS_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    rows: int
    fingerprint: str
    grain: Shuffle
    contents: str
    batches: int
    def __init__(self, rows: _Optional[int] = ..., fingerprint: _Optional[str] = ..., grain: _Optional[_Union[Shuffle, _Mapping]] = ..., contents: _Optional[str] = ..., batches: _Optional[int] = ...) -> None: ...

class OpenResponse(_message.Message):
    __slots__ = ("progress", "plan", "failure")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    progress: Progress
    plan: Plan
    failure: Failure
    def __init__(self, progress: _Optional[_Union[Progress, _Mapping]] = ..., plan: _Optional[_Union[Plan, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("task", "done", "total", "ticks", "problem")
    TASK_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    TICKS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    task: str
    done: int
    total: int
    ticks: int
    problem: str
    def __init__(self, task: _Optional[str] = ..., done: _Optional[int] = ..., total: _Optional[int] = ..., ticks: _Optional[int] = ..., problem: _Optional[str] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "message", "release", "protocol")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    kind: FailureKind
    message: str
    release: str
    protocol: int
    def __init__(self, kind: _Optional[_Union[FailureKind, str]] = ..., message: _Optional[str] = ..., release: _Optional[str] = ..., protocol: _Optional[int] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("rows", "shards", "columns", "arrow_schema", "fingerprint", "digest", "shuffle", "kind", "remote", "fill_on_error", "warnings", "order_version", "order_versions", "release", "protocol", "sources", "origins", "classes", "file_keys", "unfinished", "batches", "ending", "slow_path")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ARROW_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    REMOTE_FIELD_NUMBER: _ClassVar[int]
    FILL_ON_ERROR_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    ORDER_VERSION_FIELD_NUMBER: _ClassVar[int]
    ORDER_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    FILE_KEYS_FIELD_NUMBER: _ClassVar[int]
    UNFINISHED_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    ENDING_FIELD_NUMBER: _ClassVar[int]
    SLOW_PATH_FIELD_NUMBER: _ClassVar[int]
    rows: int
    shards: int
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    arrow_schema: bytes
    fingerprint: _containers.ScalarMap[str, str]
    digest: str
    shuffle: Shuffle
    kind: PlanKind
    remote: bool
    fill_on_error: bool
    warnings: _containers.RepeatedScalarFieldContainer[str]
    order_version: int
    order_versions: _containers.RepeatedScalarFieldContainer[int]
    release: str
    protocol: int
    sources: _containers.RepeatedCompositeFieldContainer[NamedSource]
    origins: _containers.RepeatedCompositeFieldContainer[Origin]
    classes: _containers.RepeatedScalarFieldContainer[str]
    file_keys: bytes
    unfinished: _containers.RepeatedCompositeFieldContainer[Unfinished]
    batches: int
    ending: Ending
    slow_path: str
    def __init__(self, rows: _Optional[int] = ..., shards: _Optional[int] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., arrow_schema: _Optional[bytes] = ..., fingerprint: _Optional[_Mapping[str, str]] = ..., digest: _Optional[str] = ..., shuffle: _Optional[_Union[Shuffle, _Mapping]] = ..., kind: _Optional[_Union[PlanKind, str]] = ..., remote: bool = ..., fill_on_error: bool = ..., warnings: _Optional[_Iterable[str]] = ..., order_version: _Optional[int] = ..., order_versions: _Optional[_Iterable[int]] = ..., release: _Optional[str] = ..., protocol: _Optional[int] = ..., sources: _Optional[_Iterable[_Union[NamedSource, _Mapping]]] = ..., origins: _Optional[_Iterable[_Union[Origin, _Mapping]]] = ..., classes: _Optional[_Iterable[str]] = ..., file_keys: _Optional[bytes] = ..., unfinished: _Optional[_Iterable[_Union[Unfinished, _Mapping]]] = ..., batches: _Optional[int] = ..., ending: _Optional[_Union[Ending, _Mapping]] = ..., slow_path: _Optional[str] = ...) -> None: ...

class Unfinished(_message.Message):
    __slots__ = ("plan", "ops", "history", "max_bad", "accept")
    PLAN_FIELD_NUMBER: _ClassVar[int]
    OPS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    MAX_BAD_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_FIELD_NUMBER: _ClassVar[int]
    plan: Plan
    ops: int
    history: str
    max_bad: float
    accept: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, plan: _Optional[_Union[Plan, _Mapping]] = ..., ops: _Optional[int] = ..., history: _Optional[str] = ..., max_bad: _Optional[float] = ..., accept: _Optional[_Iterable[str]] = ...) -> None: ...

class Column(_message.Message):
    __slots__ = ("name", "kind", "dtype", "shape", "has_nulls", "masked", "role", "lengths", "pads_left", "pad_token", "padding")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    HAS_NULLS_FIELD_NUMBER: _ClassVar[int]
    MASKED_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    PADS_LEFT_FIELD_NUMBER: _ClassVar[int]
    PAD_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: ColumnKind
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    has_nulls: bool
    masked: bool
    role: str
    lengths: str
    pads_left: bool
    pad_token: int
    padding: bytes
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[_Union[ColumnKind, str]] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., has_nulls: bool = ..., masked: bool = ..., role: _Optional[str] = ..., lengths: _Optional[str] = ..., pads_left: bool = ..., pad_token: _Optional[int] = ..., padding: _Optional[bytes] = ...) -> None: ...

class Shuffle(_message.Message):
    __slots__ = ("block_rows", "window_rows", "coarse")
    BLOCK_ROWS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_ROWS_FIELD_NUMBER: _ClassVar[int]
    COARSE_FIELD_NUMBER: _ClassVar[int]
    block_rows: int
    window_rows: int
    coarse: bool
    def __init__(self, block_rows: _Optional[int] = ..., window_rows: _Optional[int] = ..., coarse: bool = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("start", "spans", "credits", "released", "retired", "wait_s", "mover", "finishing_wait_s")
    START_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    CREDITS_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    RETIRED_FIELD_NUMBER: _ClassVar[int]
    WAIT_S_FIELD_NUMBER: _ClassVar[int]
    MOVER_FIELD_NUMBER: _ClassVar[int]
    FINISHING_WAIT_S_FIELD_NUMBER: _ClassVar[int]
    start: Start
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    credits: int
    released: _containers.RepeatedScalarFieldContainer[int]
    retired: _containers.RepeatedScalarFieldContainer[int]
    wait_s: float
    mover: bytes
    finishing_wait_s: float
    def __init__(self, start: _Optional[_Union[Start, _Mapping]] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., credits: _Optional[int] = ..., released: _Optional[_Iterable[int]] = ..., retired: _Optional[_Iterable[int]] = ..., wait_s: _Optional[float] = ..., mover: _Optional[bytes] = ..., finishing_wait_s: _Optional[float] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ("data", "digest", "order_version", "seed", "rank", "world_size", "batch_size", "batches_per_step", "last_step", "rules", "job", "file_keys")
    DATA_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    ORDER_VERSION_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    BATCHES_PER_STEP_FIELD_NUMBER: _ClassVar[int]
    LAST_STEP_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    FILE_KEYS_FIELD_NUMBER: _ClassVar[int]
    data: Data
    digest: str
    order_version: int
    seed: int
    rank: int
    world_size: int
    batch_size: int
    batches_per_step: int
    last_step: LastStep
    rules: int
    job: str
    file_keys: bytes
    def __init__(self, data: _Optional[_Union[Data, _Mapping]] = ..., digest: _Optional[str] = ..., order_version: _Optional[int] = ..., seed: _Optional[int] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., batch_size: _Optional[int] = ..., batches_per_step: _Optional[int] = ..., last_step: _Optional[_Union[LastStep, str]] = ..., rules: _Optional[int] = ..., job: _Optional[str] = ..., file_keys: _Optional[bytes] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("epoch", "step", "walk", "picks", "sample")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    WALK_FIELD_NUMBER: _ClassVar[int]
    PICKS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    step: int
    walk: Walk
    picks: Picks
    sample: RowNumber
    def __init__(self, epoch: _Optional[int] = ..., step: _Optional[int] = ..., walk: _Optional[_Union[Walk, _Mapping]] = ..., picks: _Optional[_Union[Picks, _Mapping]] = ..., sample: _Optional[_Union[RowNumber, _Mapping]] = ...) -> None: ...

class Walk(_message.Message):
    __slots__ = ("position", "lanes", "lane_rows", "shuffle", "remix", "first_draw")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    LANE_ROWS_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    REMIX_FIELD_NUMBER: _ClassVar[int]
    FIRST_DRAW_FIELD_NUMBER: _ClassVar[int]
    position: int
    lanes: int
    lane_rows: int
    shuffle: Shuffle
    remix: Remix
    first_draw: int
    def __init__(self, position: _Optional[int] = ..., lanes: _Optional[int] = ..., lane_rows: _Optional[int] = ..., shuffle: _Optional[_Union[Shuffle, _Mapping]] = ..., remix: _Optional[_Union[Remix, _Mapping]] = ..., first_draw: _Optional[int] = ...) -> None: ...

class Remix(_message.Message):
    __slots__ = ("epoch", "position", "sources")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    position: int
    sources: _containers.RepeatedCompositeFieldContainer[SourcePosition]
    def __init__(self, epoch: _Optional[int] = ..., position: _Optional[int] = ..., sources: _Optional[_Iterable[_Union[SourcePosition, _Mapping]]] = ...) -> None: ...

class SourcePosition(_message.Message):
    __slots__ = ("rows", "grain", "kept_lanes", "kept_grain")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    GRAIN_FIELD_NUMBER: _ClassVar[int]
    KEPT_LANES_FIELD_NUMBER: _ClassVar[int]
    KEPT_GRAIN_FIELD_NUMBER: _ClassVar[int]
    rows: int
    grain: Shuffle
    kept_lanes: int
    kept_grain: Shuffle
    def __init__(self, rows: _Optional[int] = ..., grain: _Optional[_Union[Shuffle, _Mapping]] = ..., kept_lanes: _Optional[int] = ..., kept_grain: _Optional[_Union[Shuffle, _Mapping]] = ...) -> None: ...

class Picks(_message.Message):
    __slots__ = ("rows", "batch_rows", "as_walked", "position")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    BATCH_ROWS_FIELD_NUMBER: _ClassVar[int]
    AS_WALKED_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedScalarFieldContainer[int]
    batch_rows: _containers.RepeatedScalarFieldContainer[int]
    as_walked: bool
    position: int
    def __init__(self, rows: _Optional[_Iterable[int]] = ..., batch_rows: _Optional[_Iterable[int]] = ..., as_walked: bool = ..., position: _Optional[int] = ...) -> None: ...

class ReadResponse(_message.Message):
    __slots__ = ("piece", "checksum", "sequence", "chunk", "progress", "failure", "piece_bytes")
    PIECE_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    PIECE_BYTES_FIELD_NUMBER: _ClassVar[int]
    piece: bytes
    checksum: int
    sequence: int
    chunk: Chunk
    progress: Progress
    failure: Failure
    piece_bytes: int
    def __init__(self, piece: _Optional[bytes] = ..., checksum: _Optional[int] = ..., sequence: _Optional[int] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., piece_bytes: _Optional[int] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("epoch", "step", "batch_rows", "positions", "last", "body_bytes", "tensors", "arrow", "index", "source", "bad_rows", "segment", "stage_s", "plan", "bad", "shares", "keys", "upstream_transport", "upstream_reconnects")
    class StageSEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    BATCH_ROWS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    BODY_BYTES_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    ARROW_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    BAD_ROWS_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    STAGE_S_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    BAD_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    UPSTREAM_TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    UPSTREAM_RECONNECTS_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    step: int
    batch_rows: _containers.RepeatedScalarFieldContainer[int]
    positions: _containers.RepeatedScalarFieldContainer[int]
    last: bool
    body_bytes: int
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    arrow: Extent
    index: Extent
    source: Extent
    bad_rows: int
    segment: int
    stage_s: _containers.ScalarMap[str, float]
    plan: Plan
    bad: _containers.RepeatedCompositeFieldContainer[BadRows]
    shares: _containers.RepeatedCompositeFieldContainer[Share]
    keys: Extent
    upstream_transport: str
    upstream_reconnects: int
    def __init__(self, epoch: _Optional[int] = ..., step: _Optional[int] = ..., batch_rows: _Optional[_Iterable[int]] = ..., positions: _Optional[_Iterable[int]] = ..., last: bool = ..., body_bytes: _Optional[int] = ..., tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., arrow: _Optional[_Union[Extent, _Mapping]] = ..., index: _Optional[_Union[Extent, _Mapping]] = ..., source: _Optional[_Union[Extent, _Mapping]] = ..., bad_rows: _Optional[int] = ..., segment: _Optional[int] = ..., stage_s: _Optional[_Mapping[str, float]] = ..., plan: _Optional[_Union[Plan, _Mapping]] = ..., bad: _Optional[_Iterable[_Union[BadRows, _Mapping]]] = ..., shares: _Optional[_Iterable[_Union[Share, _Mapping]]] = ..., keys: _Optional[_Union[Extent, _Mapping]] = ..., upstream_transport: _Optional[str] = ..., upstream_reconnects: _Optional[int] = ...) -> None: ...

class Share(_message.Message):
    __slots__ = ("source", "rows")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    source: int
    rows: Chunk
    def __init__(self, source: _Optional[int] = ..., rows: _Optional[_Union[Chunk, _Mapping]] = ...) -> None: ...

class BadRows(_message.Message):
    __slots__ = ("batch", "source", "max_bad", "count", "rows", "kind", "where", "cause")
    BATCH_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    MAX_BAD_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    batch: int
    source: int
    max_bad: float
    count: int
    rows: _containers.RepeatedScalarFieldContainer[int]
    kind: int
    where: str
    cause: str
    def __init__(self, batch: _Optional[int] = ..., source: _Optional[int] = ..., max_bad: _Optional[float] = ..., count: _Optional[int] = ..., rows: _Optional[_Iterable[int]] = ..., kind: _Optional[int] = ..., where: _Optional[str] = ..., cause: _Optional[str] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("offset", "shape", "step_widths")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    STEP_WIDTHS_FIELD_NUMBER: _ClassVar[int]
    offset: int
    shape: _containers.RepeatedScalarFieldContainer[int]
    step_widths: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, offset: _Optional[int] = ..., shape: _Optional[_Iterable[int]] = ..., step_widths: _Optional[_Iterable[int]] = ...) -> None: ...

class Extent(_message.Message):
    __slots__ = ("offset", "bytes")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    offset: int
    bytes: int
    def __init__(self, offset: _Optional[int] = ..., bytes: _Optional[int] = ...) -> None: ...

class AttachRequest(_message.Message):
    __slots__ = ("direct",)
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    direct: bool
    def __init__(self, direct: bool = ...) -> None: ...

class AttachResponse(_message.Message):
    __slots__ = ("socket", "key", "proof", "direct")
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    socket: str
    key: bytes
    proof: bytes
    direct: DirectOffer
    def __init__(self, socket: _Optional[str] = ..., key: _Optional[bytes] = ..., proof: _Optional[bytes] = ..., direct: _Optional[_Union[DirectOffer, _Mapping]] = ...) -> None: ...

class DirectOffer(_message.Message):
    __slots__ = ("ip", "port", "key", "proof")
    IP_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    ip: str
    port: int
    key: bytes
    proof: bytes
    def __init__(self, ip: _Optional[str] = ..., port: _Optional[int] = ..., key: _Optional[bytes] = ..., proof: _Optional[bytes] = ...) -> None: ...

class ListStreamsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListStreamsResponse(_message.Message):
    __slots__ = ("streams", "replica")
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    streams: _containers.RepeatedCompositeFieldContainer[StreamStatus]
    replica: str
    def __init__(self, streams: _Optional[_Iterable[_Union[StreamStatus, _Mapping]]] = ..., replica: _Optional[str] = ...) -> None: ...

class StreamStatus(_message.Message):
    __slots__ = ("dataset", "grant", "peer", "rank", "world_size", "epoch", "step", "transport", "rows_per_s", "wait_share", "slowest_stage")
    DATASET_FIELD_NUMBER: _ClassVar[int]
    GRANT_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    ROWS_PER_S_FIELD_NUMBER: _ClassVar[int]
    WAIT_SHARE_FIELD_NUMBER: _ClassVar[int]
    SLOWEST_STAGE_FIELD_NUMBER: _ClassVar[int]
    dataset: str
    grant: str
    peer: str
    rank: int
    world_size: int
    epoch: int
    step: int
    transport: str
    rows_per_s: float
    wait_share: float
    slowest_stage: str
    def __init__(self, dataset: _Optional[str] = ..., grant: _Optional[str] = ..., peer: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., epoch: _Optional[int] = ..., step: _Optional[int] = ..., transport: _Optional[str] = ..., rows_per_s: _Optional[float] = ..., wait_share: _Optional[float] = ..., slowest_stage: _Optional[str] = ...) -> None: ...

class BalanceRequest(_message.Message):
    __slots__ = ("mover", "leave_above")
    MOVER_FIELD_NUMBER: _ClassVar[int]
    LEAVE_ABOVE_FIELD_NUMBER: _ClassVar[int]
    mover: bytes
    leave_above: int
    def __init__(self, mover: _Optional[bytes] = ..., leave_above: _Optional[int] = ...) -> None: ...

class BalanceResponse(_message.Message):
    __slots__ = ("replica", "load", "here", "leaving")
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    HERE_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    replica: str
    load: int
    here: bool
    leaving: bool
    def __init__(self, replica: _Optional[str] = ..., load: _Optional[int] = ..., here: bool = ..., leaving: bool = ...) -> None: ...

class PrepareRequest(_message.Message):
    __slots__ = ("start", "span", "mover", "arrive_below")
    START_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    MOVER_FIELD_NUMBER: _ClassVar[int]
    ARRIVE_BELOW_FIELD_NUMBER: _ClassVar[int]
    start: Start
    span: Span
    mover: bytes
    arrive_below: int
    def __init__(self, start: _Optional[_Union[Start, _Mapping]] = ..., span: _Optional[_Union[Span, _Mapping]] = ..., mover: _Optional[bytes] = ..., arrive_below: _Optional[int] = ...) -> None: ...

class PrepareResponse(_message.Message):
    __slots__ = ("progress", "ready", "failure")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    progress: Progress
    ready: bool
    failure: Failure
    def __init__(self, progress: _Optional[_Union[Progress, _Mapping]] = ..., ready: bool = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class WarmRequest(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: Data
    def __init__(self, data: _Optional[_Union[Data, _Mapping]] = ...) -> None: ...

class WarmResponse(_message.Message):
    __slots__ = ("progress", "warmed", "failure")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    WARMED_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    progress: Progress
    warmed: Warmed
    failure: Failure
    def __init__(self, progress: _Optional[_Union[Progress, _Mapping]] = ..., warmed: _Optional[_Union[Warmed, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class Warmed(_message.Message):
    __slots__ = ("rows", "warnings")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    rows: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, rows: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...
