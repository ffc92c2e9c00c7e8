"""How a `Read`'s messages travel as bytes: their frames on a socket, their checksums and their pieces."""

import struct

import xxhash

from batchwire._shared.errors import Unavailable
from batchwire.v1 import batchwire_pb2 as pb

FRAME = struct.Struct("<I")
"""On the Unix socket, each message follows its length."""
CHECKED_FRAME = struct.Struct("<IIQ")
"""On the direct port, each message follows its length, the length's complement and its own XXH3-64."""
SOCKET_PREFIX = "batchwire-"
KEY_BYTES = 32

_ONES = 0xFFFF_FFFF
_DAMAGED = "a message arrived damaged"
_PIECE_FIELD, _PIECE_TAG = 1, 0x0A  # ReadResponse.piece, and the first byte of its header


def checksum(piece: memoryview, sequence: int) -> int:
    return xxhash.xxh3_64_intdigest(piece, sequence)


def checked_frame(message: bytes) -> bytes:
    head = CHECKED_FRAME.pack(len(message), len(message) ^ _ONES, xxhash.xxh3_64_intdigest(message))
    return head + message


def open_frame(head: bytes) -> tuple[int, int]:
    """The length of the message that follows, and its hash. A wrong length would be waited for in vain."""
    nbytes, complement, expected = CHECKED_FRAME.unpack(head)
    if nbytes ^ complement != _ONES:
        raise Unavailable(_DAMAGED)
    return nbytes, expected


def check_message(message: bytes, expected: int) -> bytes:
    if xxhash.xxh3_64_intdigest(message) != expected:
        raise Unavailable(_DAMAGED)
    return message


def encode_response(response: pb.ReadResponse, piece: memoryview | None = None) -> bytes:
    """The same bytes as protobuf would write with `piece` set, for one copy of it instead of three."""
    if not piece:
        return response.SerializeToString()
    response.checksum = checksum(piece, response.sequence)
    return b"".join((field_header(_PIECE_FIELD, len(piece)), piece, response.SerializeToString()))


def field_header(field: int, length: int) -> bytes:
    """What protobuf writes before the bytes of a field: two varints."""
    digits = bytearray()
    for number in field << 3 | 2, length:
        while number > 0x7F:
            digits.append(number & 0x7F | 0x80)
            number >>= 7
        digits.append(number)
    return bytes(digits)


def decode_response(message: bytes) -> tuple[pb.ReadResponse, memoryview]:
    """A response, and its piece as a view of `message`."""
    if not message or message[0] != _PIECE_TAG:
        response = pb.ReadResponse.FromString(message)
        return response, memoryview(response.piece)
    length, at = 0, 1
    for at, byte in enumerate(message[1:6], 2):
        length |= (byte & 0x7F) << 7 * (at - 2)
        if byte < 0x80:
            break
    return pb.ReadResponse.FromString(message[at + length :]), memoryview(message)[at : at + length]
