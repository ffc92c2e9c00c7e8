"""TFRecord's framing, and the tf.train.Example or SequenceExample in each record.

A record is its length in 8 bytes, a checksum of those, its data, and a checksum of that.
"""

import functools
import struct
from typing import Any

import google_crc32c

HEAD, CHECKSUM_BYTES = struct.Struct("<QI"), 4


class BadRecord(Exception):
    """Its text continues a sentence whose subject is the record."""


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFF_FFFF


def length_in(head: bytes) -> int | None:
    """The length of the record that starts with these bytes, or None if their checksum is wrong."""
    if len(head) < HEAD.size:
        return None
    length, checksum = HEAD.unpack_from(head)
    return length if checksum == _checksum(head[:8]) else None


def features_in(rest: bytes) -> tuple[Any, Any]:
    """Given a record's data and its checksum, its maps from names to Features and to FeatureLists.

    An Example has the same bytes as a SequenceExample with only a context, so its second map is empty.
    """
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    data = rest[:-CHECKSUM_BYTES]
    if int.from_bytes(rest[-CHECKSUM_BYTES:], "little") != _checksum(data):
        raise BadRecord("is damaged: its checksum is wrong. Write or copy the file again")
    try:
        example = _example_class().FromString(data)
    except DecodeError:
        example = None
    if example is None or len(UnknownFieldSet(example)):
        raise BadRecord("is not a tf.train.Example. To parse other records, use Dataset.from_indexable")
    if len(UnknownFieldSet(example.feature_lists)):
        raise BadRecord("is not a tf.train.SequenceExample. To parse it, use Dataset.from_indexable")
    return example.features.entries, example.feature_lists.entries


@functools.cache
def _example_class() -> Any:
    """The message class of a SequenceExample, in a pool of its own so as not to clash with TensorFlow's."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    def values(name: str, kind: str) -> str:
        repeated = f'field {{name: "value" number: 1 label: LABEL_REPEATED type: {kind}}}'
        return f'message_type {{name: "{name}" {repeated}}}'

    def field(name: str, number: int, kind: str, more: str = "") -> str:
        return f'field {{name: "{name}" number: {number} type: TYPE_MESSAGE type_name: "{kind}" {more}}}'

    def by_name(name: str, kind: str) -> str:
        return f"""message_type {{
            name: "{name}" {field("entries", 1, f".{name}.EntriesEntry", "label: LABEL_REPEATED")}
            nested_type {{
                name: "EntriesEntry" options {{map_entry: true}}
                field {{name: "key" number: 1 type: TYPE_STRING}} {field("value", 2, kind)}
            }}
        }}"""

    text = f"""
        name: "example.proto" syntax: "proto3"
        {values("Bytes", "TYPE_BYTES")} {values("Floats", "TYPE_FLOAT")} {values("Integers", "TYPE_INT64")}
        message_type {{
            name: "Feature" oneof_decl {{name: "kind"}}
            {field("bytes_list", 1, ".Bytes", "oneof_index: 0")}
            {field("float_list", 2, ".Floats", "oneof_index: 0")}
            {field("int64_list", 3, ".Integers", "oneof_index: 0")}
        }}
        message_type {{name: "FeatureList" {field("steps", 1, ".Feature", "label: LABEL_REPEATED")}}}
        {by_name("Features", ".Feature")} {by_name("FeatureLists", ".FeatureList")}
        message_type {{
            name: "Example" {field("features", 1, ".Features")} {field("feature_lists", 2, ".FeatureLists")}
        }}
    """
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
