"""Recognises the files that a decoder complains of, though all their pixels are there."""

import re
from typing import NamedTuple

# What libjpeg warns of in files whose pixels are whole.
_HARMLESS = re.compile("Invalid SOS parameters|unknown JFIF revision|Unknown Adobe color")
_EXTRA_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_MARKER = re.compile(rb"\xff+[^\x00\xd0-\xd7\xff]")
_MOST_STRAY_BYTES = 1024
_READ_AHEAD = 16  # bytes that libjpeg may have taken in already, and so does not count as extraneous
_TAIL_BYTES = 8192
_PNG_METADATA = (b"iCCP", b"zTXt", b"iTXt", b"tEXt")


def without_metadata(png: memoryview) -> bytes:
    """The PNG without its colour profile and text, which Pillow refuses to inflate beyond a megabyte."""
    kept, at = [png[:8]], 8
    while at < len(png):
        end = at + 12 + int.from_bytes(png[at : at + 4])
        if png[at + 4 : at + 8] not in _PNG_METADATA:
            kept.append(png[at:end])
        at = end
    return b"".join(kept)


def is_harmless(warning: str, jpeg: memoryview) -> bool:
    extra = _EXTRA_BYTES.search(warning)
    if not extra:
        return bool(_HARMLESS.search(warning))
    if extra[2] == "d9":
        data, count = bytes(jpeg), int(extra[1])
        return data.rpartition(b"\xff\xd9")[0].endswith(bytes(max(count, 4))) or _are_stray(data, count)
    return not "d0" <= extra[2] <= "d7"  # not before a restart marker, so between header segments


class _Block(NamedTuple):
    """The Huffman tables of one block of an MCU: from a code, as a string of bits, to its symbol."""

    dc: dict[str, int]
    ac: dict[str, int]


def _are_stray(jpeg: bytes, count: int) -> bool:
    """Whether the bytes left over at a JPEG's end were added to it, and are not the end of its pixels.

    Damage too can leave bytes over, by making the decoder count too many blocks. But then the coded data
    goes on, and ends as a scan does: with a whole MCU, padded with ones to a whole byte. Stray bytes follow
    such an ending. Huffman codes fall into step wherever one starts reading, so the scan's tail is enough.
    Stray bytes that happen to end so too are taken for damage, as in about one such file in twelve.
    """
    if count > _MOST_STRAY_BYTES or not (found := _baseline_scan(jpeg)):
        return False
    blocks, scan = found
    tail = _RESTART.split(scan[-_TAIL_BYTES - count :])[-1]
    stray = tail[-count:].replace(b"\xff\0", b"\xff")
    tail = tail.replace(b"\xff\0", b"\xff")
    bits = f"{int.from_bytes(tail):0{8 * len(tail)}b}"
    endings = {-(-at // 8) for at in _mcu_ends(bits, blocks) if "0" not in bits[at : at + -at % 8]}
    last = len(tail) - len(stray)
    return len(tail) not in endings and any(last - _READ_AHEAD <= ending <= last for ending in endings)


def _baseline_scan(jpeg: bytes) -> tuple[list[_Block], bytes] | None:
    """An MCU's blocks and the coded data, if there is just one scan, and it is sequential."""
    tables: dict[int, dict[str, int]] = {}
    sampling: dict[int, int] = {}
    at = 2
    while match := _MARKER.search(jpeg, at):
        marker, at = match[0][-1], match.end() + int.from_bytes(jpeg[match.end() : match.end() + 2])
        body = jpeg[match.end() + 2 : at]
        if marker == 0xC4:
            tables |= _huffman_tables(body)
        elif marker in (0xC0, 0xC1):
            sampling = {name: (n >> 4) * (n & 15) for name, n in zip(body[6::3], body[7::3], strict=False)}
        elif marker == 0xDA:
            components = list(zip(body[1:-3:2], body[2:-3:2], strict=False))
            end = _MARKER.search(jpeg, at)
            if not (end and end[0][-1] == 0xD9 and sampling and sampling.keys() == dict(components).keys()):
                return None
            blocks = [
                _Block(tables.get(chosen >> 4, {}), tables.get(16 + (chosen & 15), {}))
                for name, chosen in components
                for _ in range(sampling[name] if len(components) > 1 else 1)
            ]
            return blocks, jpeg[at : end.start()]
    return None


def _huffman_tables(body: bytes) -> dict[int, dict[str, int]]:
    tables = {}
    while body:
        table: dict[str, int] = {}
        counts, code = body[1:17], 0
        symbols = iter(body[17 : 17 + sum(counts)])
        for length, count in enumerate(counts, 1):
            table |= {f"{code + n:0{length}b}": next(symbols, 0) for n in range(count)}
            code = (code + count) * 2
        tables[body[0]], body = table, body[17 + sum(counts) :]
    return tables


def _mcu_ends(bits: str, blocks: list[_Block]) -> list[int]:
    """The places at which an MCU ends, reading as if one began at the first bit."""
    ends: list[int] = []
    at = 0
    while blocks:
        for block in blocks:
            coefficient = 0
            while coefficient < 64:
                table = block.ac if coefficient else block.dc
                length = next((n for n in range(1, 17) if bits[at : at + n] in table), 0)
                zeros, size = divmod(table.get(bits[at : at + length], 0), 16)
                at += max(length, 1) + size
                if at > len(bits):
                    return ends
                ends_block = coefficient and not size and zeros != 15
                coefficient = 64 if ends_block else coefficient + zeros + 1
        ends.append(at)
    return ends
