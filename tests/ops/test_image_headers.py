"""A header that claims more pixels than the file could code is a bad row, and no valid image is."""

import struct
import zlib

import numpy as np
import PIL.Image
import pytest

from batchwire import DataError, Dataset, Loader, ops
from tests.ops.data import encode, parquet, photo, pillow, run, same

CLAIMED = 16_000
SMALL = PIL.Image.fromarray(photo(16, 16))


def overwrite(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def damaged_jpeg(marker=b"\xff\xc0", image=SMALL, **options):
    data = encode(image, **options)
    return overwrite(data, data.rindex(marker) + 5, struct.pack(">HH", CLAIMED, CLAIMED))


def damaged_png():
    data = encode(SMALL, "PNG")
    return overwrite(data, 8, png_chunk(b"IHDR", struct.pack(">II", CLAIMED, CLAIMED) + data[24:29]))


def damaged_gif():
    return encode(SMALL, "GIF").replace(struct.pack("<HH", 16, 16), struct.pack("<HH", CLAIMED, CLAIMED), 2)


def damaged_tiff(compression):
    data = encode(SMALL, "TIFF", compression=compression)
    for tag in 256, 257, 278:  # width, height and rows in a strip, as either kind of integer
        for kind in 3, 4:
            data = data.replace(*(struct.pack("<HHII", tag, kind, 1, value) for value in (16, CLAIMED)))
    return data


DAMAGED = {
    "baseline": damaged_jpeg,
    "progressive": lambda: damaged_jpeg(b"\xff\xc2", progressive=True),
    "cmyk": lambda: damaged_jpeg(image=SMALL.convert("CMYK")),
    "long metadata": lambda: damaged_jpeg(icc_profile=bytes(2_000_000)),
    "png": damaged_png,
    "gif": damaged_gif,
    "bmp": lambda: overwrite(encode(SMALL, "BMP"), 18, struct.pack("<II", CLAIMED, CLAIMED)),
    "ppm": lambda: encode(SMALL, "PPM").replace(b"16 16", b"16000 16000", 1),
    **{
        f"tiff {name}": lambda name=name: damaged_tiff(name)
        for name in ("raw", "packbits", "tiff_lzw", "tiff_adobe_deflate")
    },
}


@pytest.mark.parametrize("kind", DAMAGED)
def test_a_header_that_claims_too_much_is_a_bad_row(server, tmp_path, kind):
    path, op = parquet(tmp_path, x=[encode(SMALL), DAMAGED[kind]()]), ops.Image("x", size=8)
    with pytest.raises(DataError, match=r"header says 16000 x 16000 pixels, which its .* bytes cannot code"):
        run(server, path, op)
    with Loader(Dataset(path, ops=[op], on_error="fill"), 2, server=server) as loader:
        assert [batch.valid.tolist() for batch in loader] == [[True, False]]


def flat(mode, side=2048):
    return PIL.Image.new(mode, (side, side), "#808080" if mode != "1" else 0)


def dc_only_jpeg(side=2048):
    """A progressive JPEG of one scan and one bit a block: the densest that Huffman codes allow."""

    def segment(marker, body):
        return bytes([0xFF, marker]) + struct.pack(">H", len(body) + 2) + body

    return b"".join([
        b"\xff\xd8",
        segment(0xDB, b"\0" + b"\1" * 64),
        segment(0xC2, struct.pack(">BHHB", 8, side, side, 1) + b"\1\x11\0"),
        segment(0xC4, b"\0\1" + bytes(15) + b"\0"),
        segment(0xDA, b"\1\1\0\0\0\0"),
        bytes((side // 8) ** 2 // 8),
        b"\xff\xd9",
    ])  # fmt: skip


def small_frame_on_a_large_screen():
    return overwrite(encode(SMALL, "GIF"), 6, struct.pack("<HH", 2048, 2048))


def run_length_bmp(side=2048):
    """Each line is one escape that ends it."""
    header = struct.pack("<IiiHHIIiiII", 40, side, side, 1, 8, 1, 0, 0, 0, 2, 0) + b"\x10\x20\x30\0" * 2
    lines = b"\1\0\0\0" * side + b"\0\1"
    return b"BM" + struct.pack("<III", 0, 0, 14 + len(header)) + header + lines


def test_the_densest_valid_images_are_decoded(server, tmp_path):
    files = [
        *(encode(flat(mode), optimize=True, subsampling=2) for mode in ("RGB", "CMYK")),
        encode(flat("L"), optimize=True),
        *(encode(flat(mode), progressive=True) for mode in ("L", "RGB")),
        dc_only_jpeg(),
        *(
            encode(PIL.Image.new(mode, (2048, 2048)), "PNG", optimize=True)
            for mode in ("1", "L", "P", "RGBA")
        ),
        encode(flat("L"), "GIF"),
        small_frame_on_a_large_screen(),
        run_length_bmp(),
        *(encode(flat("1"), format) for format in ("BMP", "PPM", "TIFF")),
        *(
            encode(flat(mode), "TIFF", compression=compression, strip_size=1 << 30)
            for compression in ("packbits", "tiff_lzw", "tiff_adobe_deflate")
            for mode in ("1", "L")
        ),
        encode(flat("1"), "TIFF", compression="group4"),
        encode(flat("RGB"), "WEBP", lossless=True, method=0),
    ]
    found = run(server, parquet(tmp_path, x=files), ops.Image("x", size=8, crop="center"))["x"]
    same(found, [np.asarray(pillow(data).crop((1020, 1020, 1028, 1028))) for data in files])
