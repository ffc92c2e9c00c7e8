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
from tests.ops.data import encode, exif, parquet, photo, pillow, run, same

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


DARK = DEEP >> 4
OPAQUE = np.full((6, 9, 1), 65535, np.uint16)


def pages(*arrays):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for array in arrays:
            writer.write(array)
    return file.getvalue()


def with_undeclared_fourth_sample(pixels):
    file = tiff(pixels, photometric="rgb", extrasamples=["unspecified"])
    return file.replace(struct.pack("<HHI", 338, 3, 1), struct.pack("<HHI", 65000, 3, 1))


LOSSY = {
    "gray png": encode(DARK[..., 0], "PNG"),
    "gray png under 256": encode(DEEP[..., 0] >> 8, "PNG"),
    "colour png": cv2.imencode(".png", DARK[..., :3])[1].tobytes(),
    "colour png under 256": cv2.imencode(".png", DEEP[..., :3] >> 8)[1].tobytes(),
    "opaque png": cv2.imencode(".png", np.dstack([DARK[..., :3], OPAQUE]))[1].tobytes(),
    "gray and alpha png": gray_png(np.dstack([DARK[..., :1], OPAQUE]).astype(">u2"), 9, 16, 4),
    "gray tiff": tiff(DARK[..., 0], byteorder=">"),
    "colour tiff": tiff(DEEP[..., :3] >> 8, photometric="rgb"),
    "ppm": b"P6 9 6 65535\n" + DARK[..., :3].astype(">u2").tobytes(),
    "jpeg 2000": encode(DARK[..., 0], "JPEG2000"),
    "colour jpeg 2000": cv2.imencode(".jp2", np.tile(DARK[..., :3] >> 1, (8, 8, 1)))[1].tobytes(),
    "pages": PAGES,
    "a page after a thumbnail": pages(BYTES[..., 0], BYTES[:3, :3, 0], BYTES[..., 1]),
    "extra sample": EXTRA_SAMPLE,
    "undeclared sample": with_undeclared_fourth_sample(BYTES[..., :4]),
}


@pytest.mark.parametrize("name", LOSSY)
def test_an_image_that_its_mode_would_lose_is_bad(server, tmp_path, name):
    path = parquet(tmp_path, x=[encode(photo(6, 9), "TIFF"), LOSSY[name]])
    for op in ops.Image("x"), ops.Image("x", size=4, mode="L"):
        assert len(run(server, path, op, accept="lossy_images")["x"]) == 2  # whose pixels may be kept
        with pytest.raises(DataError, match=r'row 1 .*mode="stored".*lossy_images'):
            run(server, path, op)
    assert len(run(server, path, ops.Image("x", mode="stored"))["x"]) == 2


def test_images_that_lose_little_are_converted_in_silence(server, tmp_path):
    thirteen_bits = np.maximum(DARK, 4096 * np.eye(6, 9, dtype=np.uint16)[..., None])
    cases = [
        (encode(PALETTE, "PNG"), PALETTE.convert("RGB")),
        (DEEP_COLOUR, DEEP[..., :3] >> 8),
        (encode(thirteen_bits[..., 0], "PNG"), thirteen_bits[..., [0, 0, 0]] >> 8),
        (tiff(thirteen_bits[..., :3], photometric="rgb"), thirteen_bits[..., :3] >> 8),
        (encode(0 * DEEP[..., 0], "PNG"), 0 * DEEP[..., :3]),
        (cv2.imencode(".png", 0 * DEEP[..., :3])[1].tobytes(), 0 * DEEP[..., :3]),
        (encode(BYTES[..., :4], "TIFF"), BYTES[..., :3]),
        (pages(BYTES[..., :3], BYTES[:3, :4, :3]), BYTES[..., :3]),
    ]
    with warnings.catch_warnings(action="error"):
        found = decode(server, tmp_path, [file for file, _ in cases])
    same(np.stack(found), np.uint8([expected for _, expected in cases]))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("mode", ["RGB", "stored"])
def test_an_image_is_turned_upright_unless_orient_is_false(server, tmp_path, format, mode):
    files, upright = [], []
    plain = pillow(encode(photo(16, 24), format))
    for turn in range(1, 9):
        plain.getexif()[0x0112] = turn
        files.append(encode(photo(16, 24), format, exif=exif(turn, "<>"[turn % 2])))
        upright.append(PIL.ImageOps.exif_transpose(plain))
    same(np.stack(decode(server, tmp_path, files, mode=mode, orient=False)), [plain] * 8)
    cropped = decode(server, tmp_path, files, mode=mode, orient=True, size=(8, 12), crop="center")
    for whole, middle, expected in zip(
        decode(server, tmp_path, files, mode=mode), cropped, upright, strict=True
    ):
        same(whole, expected)
        top, left = (expected.height - 8) // 2, (expected.width - 12) // 2
        same(middle, whole[top : top + 8, left : left + 12])


def segment(marker, body):
    return bytes([0xFF, marker]) + struct.pack(">H", len(body) + 2) + body


def test_an_orientation_is_found_wherever_pillow_finds_it(server, tmp_path):
    jpeg, png = encode(photo(16, 24)), encode(photo(16, 24), "PNG")
    xmp = segment(0xE1, b'http://ns.adobe.com/xap/1.0/\0<a tiff:Orientation="8"/>')
    turned, scan = segment(0xE1, exif(6)), jpeg.index(b"\xff\xda")
    thumbnail = encode(photo(8, 8), exif=exif(6))
    profile = f"Raw profile type exif\0\nexif\n{len(exif(6))}\n{exif(6).hex()}".encode()
    headers = [
        xmp,
        xmp + turned,
        segment(0xE1, exif(1)) + xmp,
        segment(0xE2, bytes(60_000)) + b"\xff\xff" + turned,
        segment(0xED, thumbnail),
        segment(0xE1, exif(0)),
        segment(0xE1, exif(9)),
    ]
    files = [
        *(jpeg[:2] + header + jpeg[2:] for header in headers),
        jpeg[:scan] + turned + jpeg[scan:],
        jpeg + thumbnail,
        png[:-12] + chunk(b"eXIf", exif(6)[6:]) + png[-12:],
        png[:-12] + chunk(b"tEXt", profile) + png[-12:],
        png[:33] + chunk(b"tEXt", profile) + png[33:],
    ]
    found = decode(server, tmp_path, files)
    assert [len(pixels) for pixels in found] == [24, 24, 16, 24, 16, 16, 16, 24, 16, 24, 24, 24]
    for pixels, file in zip(found, files, strict=True):
        same(pixels, pillow(file))
    cut_short = [jpeg[:2] + segment(0xE1, exif(6)[:end]) + jpeg[2:] for end in range(34)]
    same(np.stack(decode(server, tmp_path, cut_short)), [pillow(jpeg)] * 34)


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
    data = Dataset(
        parquet(tmp_path, x=[file, *damaged]), ops=[ops.Image("x", size=8)], on_error="fill", max_bad=1
    )
    with Loader(data, 500, server=server) as loader:
        [batch] = loader
    assert len(damaged) > 10 and batch.valid.tolist() == [True] + [False] * len(damaged)
