"""Sizes as people write and read them."""

import re

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?(b?)", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """ "4G", "4Gi" and "4GiB" are powers of 1024, and "4GB" is a power of 1000."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise ValueError(
            f"{text!r} is not a size. Write bytes, or a number with a unit, such as 512M or 4GiB."
        )
    number, unit, binary, byte = match.groups()
    base = 1000 if byte and not binary else 1024
    return int(float(number) * base ** (" kmgt".index(unit.lower()) if unit else 0))


def format_size(nbytes: float) -> str:
    for unit in "B", "KiB", "MiB", "GiB":
        if nbytes < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"
