"""What a file stores: its depth, channels and orientation, and oddities that are not damage."""

import io
import struct
import warnings
import zlib

import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import simplejpeg
import tifffile

from batchwire import DataError, Dataset, Loader, ops
from tests.ops.data import encode, parquet, photo, pillow, run, same

DEEP = np.random.default_rng(0).integers(0, 2**16, (6, 9, 5), np.uint16)
BYTES = DEEP.astype(np.uint8)


def decode(server, folder, files, **options):
    return run(server, parquet(folder, x=files), ops.Image("x", **options))["x"]


def tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def gray_png(rows, width, bits, colour_type=0):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, len(rows), bits, colour_type, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


PALETTE = PIL.Image.fromarray(photo(6, 9)).quantize(7)
PAGES = tiff(BYTES[..., :3].transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"})
DEEP_COLOUR = cv2.imencode(".png", DEEP[..., 2::-1])[1].tobytes()
EXTRA_SAMPLE = tiff(BYTES[..., :4], photometric="rgb", extrasamples=["unspecified"])


def test_stored_keeps_channels_depth_and_ids(server, tmp_path):
    gray, cmyk = encode(BYTES[..., 0]), encode(PIL.Image.fromarray(photo(6, 9)).convert("CMYK"))
    bands = {"photometric": "minisblack", "compression": "zlib"}
    cases = [
        (encode(PALETTE, "PNG"), PALETTE),
        (encode(PALETTE, "GIF", optimize=False), PALETTE),
        (encode(PALETTE, "TIFF", compression="tiff_lzw"), PALETTE),
        (encode(DEEP[..., 0], "PNG"), DEEP[..., 0]),
        (encode(DEEP[..., 0], "PPM"), DEEP[..., 0]),
        (encode(DEEP[..., 0], "TIFF", compression="tiff_lzw"), DEEP[..., 0]),
        (DEEP_COLOUR, DEEP[..., :3]),
        (b"P6 9 6 65535\n" + DEEP[..., :3].astype(">u2").tobytes(), DEEP[..., :3]),
        (gray_png(DEEP[..., :2].astype(">u2"), 9, 16, 4), DEEP[..., :2]),
        (gray_png(np.uint8([[0b00011011]]), 4, 2), np.uint8([[0, 1, 2, 3]])),
        (encode(BYTES[..., :2], "PNG"), BYTES[..., :2]),
        (PAGES, BYTES[..., :3]),
        (EXTRA_SAMPLE, BYTES[..., :4]),
        (tiff(DEEP, planarconfig="contig", byteorder=">", **bands), DEEP),
        (tiff(DEEP.transpose(2, 0, 1).astype("f4"), planarconfig="separate", **bands), DEEP.astype("f4")),
        (gray, pillow(gray, "L")),
        (cmyk, pillow(cmyk, "CMYK")),
        (encode(photo(6, 9)), pillow(encode(photo(6, 9)))),
    ]
    with warnings.catch_warnings(action="error"):
        found = decode(server, tmp_path, [file for file, _ in cases], mode="stored")
    for pixels, (_, expected) in zip(found, cases, strict=True):
        same(pixels, np.atleast_3d(expected))


def test_stored_pixels_are_resized_by_channel_and_ids_never_blended(server, tmp_path):
    deep = tiff(DEEP, photometric="minisblack", planarconfig="contig")
    [found] = decode(server, tmp_path, [deep], mode="stored", size=(4, 5), layout="CHW")
    planes = [
        PIL.Image.fromarray(DEEP[..., n].astype("f4")).resize((5, 4), PIL.Image.BILINEAR) for n in range(5)
    ]
    same(found, np.rint(planes).astype(np.uint16))
    [found] = decode(server, tmp_path, [encode(PALETTE, "PNG")], mode="stored", size=20)
    same(found[..., 0], PALETTE.resize((20, 20), PIL.Image.NEAREST))
    with pytest.raises(DataError, match=r"row 1.*3 channels of uint8.*5 of uint16"):
        decode(server, tmp_path, [deep, PAGES], mode="stored", size=4)
    with pytest.raises(DataError, match="damaged"):
        decode(server, tmp_path, [deep[:-50]], mode="stored")
    with pytest.raises(DataError, match='mode="stored"'):
        decode(server, tmp_path, [deep])


@pytest.mark.parametrize(
    ("file", "loss"),
    [
        (encode(PALETTE, "PNG"), "palette"),
        (encode(DEEP[..., 0], "PNG"), "16 bits"),
        (DEEP_COLOUR, "16 bits"),
        (PAGES, "further channels"),
        (EXTRA_SAMPLE, "further channels"),
    ],
    ids=range(5),
)
def test_a_mode_that_throws_values_away_warns(server, tmp_path, file, loss):
    with pytest.warns(UserWarning, match=f'{loss}.*mode="stored"'):
        decode(server, tmp_path, [encode(photo(6, 9), "TIFF"), file])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("mode", ["RGB", "stored"])
def test_only_orient_turns_an_image(server, tmp_path, format, mode):
    files, upright = [], []
    plain = pillow(encode(photo(16, 24), format))
    for turn in range(1, 9):
        plain.getexif()[0x0112] = turn
        files.append(encode(photo(16, 24), format, exif=plain.getexif().tobytes()))
        upright.append(PIL.ImageOps.exif_transpose(plain))
    same(np.stack(decode(server, tmp_path, files, mode=mode)), [plain] * 8)
    cropped = decode(server, tmp_path, files, mode=mode, orient=True, size=(8, 12), crop="center")
    for whole, middle, expected in zip(
        decode(server, tmp_path, files, mode=mode, orient=True), cropped, upright, strict=True
    ):
        same(whole, expected)
        top, left = (expected.height - 8) // 2, (expected.width - 12) // 2
        same(middle, whole[top : top + 8, left : left + 12])


def test_a_png_with_a_large_profile_or_text_is_decoded(server, tmp_path):
    plain, large = encode(photo(6, 9), "PNG"), b"name\0\0" + zlib.compress(bytes(3 << 20))
    files = [
        plain[:33] + chunk(b"iCCP", large) + plain[33:],
        plain[:-12] + chunk(b"zTXt", large) + plain[-12:],
    ]
    same(np.stack(decode(server, tmp_path, files)), [photo(6, 9)] * 2)
    with pytest.raises(DataError, match=r"The decoder says.*checksum"):
        decode(server, tmp_path, [plain[:20] + b"\1" + plain[21:]])


def jpegs(count):
    for seed in range(count):
        image = photo(64 + seed % 3 * 90, 120, seed)
        options = {"subsampling": seed % 3, "optimize": seed % 2, "restart_marker_rows": seed % 5 == 0}
        yield encode(image[..., 0] if seed % 7 == 0 else image, **options)


def test_stray_bytes_before_a_jpegs_end_are_passed_over(server, tmp_path):
    rng, files = np.random.default_rng(0), list(jpegs(20))
    odd = [
        file[:-2] + rng.integers(1, 255, rng.integers(9, 60), np.uint8).tobytes() + file[-2:]
        for file in files
    ]
    data = Dataset(parquet(tmp_path, x=odd), ops=[ops.Image("x")], on_error="fill")
    with Loader(data, 20, server=server) as loader:
        [batch] = loader
    assert batch.valid.sum() >= 17, "a few read as whole blocks, and so cannot be told from damage"
    for row in batch.index[batch.valid]:
        same(batch["x"][row], pillow(files[row]))


def test_damage_that_leaves_bytes_over_is_still_an_error(server, tmp_path):
    rng, damaged = np.random.default_rng(0), []
    for file in [*jpegs(20)] * 12:
        data = bytearray(file)
        data[rng.integers(file.index(b"\xff\xda") + 20, len(file) - 200)] ^= 1 << rng.integers(8)
        try:
            simplejpeg.decode_jpeg(data)
        except ValueError as error:
            damaged += [bytes(data)] * ("before marker 0xd9" in str(error))
    data = Dataset(parquet(tmp_path, x=[file, *damaged]), ops=[ops.Image("x", size=8)], on_error="fill")
    with Loader(data, 500, server=server) as loader:
        [batch] = loader
    assert len(damaged) > 10 and batch.valid.tolist() == [True] + [False] * len(damaged)
