import struct
import zlib

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
import simplejpeg

from batchwire import DataError, Dataset, LimitExceeded, Loader, Server, ops
from tests.ops.data import corpus_entry, encode, parquet, photo, pillow, run, same
from tests.support import corpus
from tests.support.recordio import pack, write_records

TOLERANCE = 1  # levels out of 255, as docs/ops.md states


def decode(server, folder, files, *later, **options):
    return run(server, parquet(folder, x=files), ops.Image("x", **options), *later)["x"]


def close(found, expected, tolerance=TOLERANCE):
    expected = np.atleast_3d(expected)
    assert (found.dtype, found.shape) == (np.uint8, expected.shape)
    assert np.abs(found.astype(int) - expected).max() <= tolerance


def resized(image, height, width):
    return np.asarray(image.resize((width, height), PIL.Image.BILINEAR))


def every_kind():
    image = PIL.Image.fromarray(photo(37, 52))
    alpha = PIL.Image.fromarray(np.dstack([photo(37, 52), photo(37, 52, 1)[:, :, 0]]))
    turned = PIL.Image.Exif()
    turned[0x0112] = 6
    return [
        *(encode(image, subsampling=subsampling) for subsampling in range(3)),
        encode(image, progressive=True),
        encode(image, keep_rgb=True),
        encode(image, exif=turned),
        encode(image.convert("CMYK"), exif=turned),
        encode(image, restart_marker_rows=1),
        encode(image) + b"trailing bytes",
        encode(image)[:-2] + bytes(40) + b"\xff\xd9",
        encode(image).replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
        encode(image.convert("L")),
        encode(image.convert("CMYK")),
        simplejpeg.encode_jpeg(np.array(alpha), colorspace="CMYK"),  # stored as YCCK
        *(encode(image.convert(mode), "PNG") for mode in ("RGB", "L", "P", "1")),
        encode(alpha, "PNG"),
        encode(alpha.convert("LA"), "PNG"),
        encode(image.convert("P"), "PNG", transparency=3),
        *(encode(image, format) for format in ("WEBP", "GIF", "BMP", "TIFF", "PPM")),
    ]


@pytest.mark.parametrize("mode", ["RGB", "BGR", "RGBA", "L"])
def test_every_kind_of_image_decodes_as_in_pillow(server, tmp_path, mode):
    files = every_kind()
    for data, found in zip(files, decode(server, tmp_path, files, mode=mode), strict=True):
        expected = np.asarray(pillow(data))[:, :, ::-1] if mode == "BGR" else np.asarray(pillow(data, mode))
        close(found, expected)


def test_sixteen_bits_are_scaled_not_clipped(server, tmp_path):
    deep = np.arange(0, 65536, 1024, dtype=np.uint16).reshape(8, 8)
    close(decode(server, tmp_path, [encode(deep, "PNG")], mode="L")[0], deep >> 8, 0)


@pytest.mark.parametrize("size", [16, (20, 90), (128, 131)])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
def test_scaling_agrees_with_pillow(server, tmp_path, size, mode):
    files = every_kind()
    height, width = np.broadcast_to(size, 2).tolist()
    for data, found in zip(files, decode(server, tmp_path, files, size=size, mode=mode), strict=True):
        close(found, resized(pillow(data, mode), height, width))


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_shrinking_gives_pillows_very_values(server, tmp_path, mode, interpolation):
    rng = np.random.default_rng(0)
    sizes = [(37, 200), (200, 43), (90, 20), (20, 90), (38, 44), (1100, 12), (1300, 12), (700, 900)]
    sizes += rng.integers(44, 160, (20, 2)).tolist()
    images = [rng.choice(np.uint8([0, 90, 255]), (*size, 3)) for size in sizes]
    stripes = np.broadcast_to(np.uint8([0, 255, 0, 255, 255] * 200)[:, None], (600, 1000, 3))
    images = [PIL.Image.fromarray(image).convert(mode) for image in (*images, stripes.copy())]
    path = parquet(tmp_path, x=[encode(image, "BMP") for image in images])
    found = run(server, path, ops.Image("x", size=(37, 43), mode=mode, interpolation=interpolation))["x"]
    how = PIL.Image.Resampling[interpolation.upper()]
    same(found, [np.atleast_3d(image.resize((43, 37), how)) for image in images])


def test_without_antialiasing_each_pixel_blends_four(server, tmp_path):
    pixels = expected = photo(70, 90)
    for axis, size in enumerate((20, 31)):
        at = (np.arange(size) + 0.5) * pixels.shape[axis] / size - 0.5
        expected = np.apply_along_axis(
            lambda line, at=at: np.interp(at, range(len(line)), line), axis, expected
        )
    close(decode(server, tmp_path, [encode(pixels, "PNG")], size=(20, 31), antialias=False)[0], expected)


def test_resize_and_center_crop_follow_torchvision(either_server, tmp_path):
    files = [encode(photo(60, 83)), encode(photo(91, 48))]
    wide, tall = resized(pillow(files[0]), 32, 44), resized(pillow(files[1]), 60, 32)
    whole = decode(either_server, tmp_path, files, resize=32)
    close(whole[0], wide)
    close(whole[1], tall)
    cropped = decode(either_server, tmp_path, files, resize=32, size=(25, 27), crop="center")
    close(cropped[0], wide[4:29, 8:35])  # halves round to even
    close(cropped[1], tall[18:43, 2:29])


def test_a_small_image_is_centered_on_black_but_has_no_random_crop(server, tmp_path):
    pixels = photo(5, 12)
    found = decode(server, tmp_path, [encode(pixels, "PNG")], size=8, crop="center")
    same(found[0], np.pad(pixels[:, 2:10], [(1, 2), (0, 0), (0, 0)]))
    with pytest.raises(DataError, match="Set resize"):
        decode(server, tmp_path, [encode(pixels, "PNG")], size=8, crop="random")


def coordinates(height, width):
    """A PNG whose first two channels say where each pixel is."""
    return encode(np.dstack([*np.mgrid[:height, :width], np.zeros((height, width))]).astype(np.uint8), "PNG")


def test_random_crops_and_flips_reach_every_case(server, tmp_path):
    data = coordinates(6, 7)
    found = decode(server, tmp_path, [data] * 200, size=(4, 5), crop="random", flip=True)
    pixels = np.asarray(pillow(data))
    cases = [pixels[y : y + 4, x : x + 5][:, ::step] for y in range(3) for x in range(3) for step in (1, -1)]
    assert {image.tobytes() for image in found} == {case.tobytes() for case in cases}


def test_random_resized_crops_keep_to_torchvisions_ranges(server, tmp_path):
    found = decode(server, tmp_path, [coordinates(80, 80)] * 300, size=80, crop="random_resized").astype(int)
    first, last = found[:, 0, 0, :2], found[:, -1, -1, :2]
    heights, widths = (last - first + 1).T
    areas, ratios = heights * widths / 80**2, widths / heights
    assert 0.07 < areas.min() < 0.12
    assert 0.4 < areas.mean() < 0.55
    assert areas.max() > 0.9
    assert 0.71 < ratios.min() < 0.79
    assert 1.27 < ratios.max() < 1.4
    assert (first.min(), last.max()) == (0, 79)


def test_a_strip_falls_back_to_its_center(server, tmp_path):
    found = decode(server, tmp_path, [coordinates(3, 250)], size=(3, 4), crop="random_resized")
    same(found[0], np.asarray(pillow(coordinates(3, 250)))[:, 123:127])


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    "options", [{}, {"size": 3}, {"size": (9, 3), "crop": "random_resized", "antialias": False}]
)
def test_layout_only_moves_the_channels(server, tmp_path, mode, options):
    files = [encode(photo(20, 30, seed)) for seed in range(8)]
    mean = [10, 20, 30][: len(mode)]
    for later in [], [ops.Normalize("x", mean, 2)], [ops.Crop("x", (2, 3)), ops.Normalize("x", mean, 2)]:
        last, first = (
            decode(server, tmp_path, files, *later, mode=mode, flip=True, layout=layout, **options)
            for layout in ("HWC", "CHW")
        )
        for planar, packed in zip(first, last, strict=True):
            same(planar, packed.transpose(2, 0, 1))


def test_decoding_part_of_a_jpeg_changes_no_pixel_and_no_verdict(server, serve, tmp_path):
    rng, files = np.random.default_rng(0), []
    for seed in range(400):
        image = PIL.Image.fromarray(photo(*rng.integers(1, 120, 2).tolist(), seed))
        image = image.convert("L") if seed % 7 == 0 else image
        data = bytearray(encode(image, subsampling=seed % 3, restart_marker_blocks=seed % 5 // 3 * 4))
        if seed % 4 == 0:
            data[rng.integers(data.index(b"\xff\xda"), len(data))] ^= 1 << rng.integers(8)
        files.append(bytes(data))
    crop = ops.Image("x", size=64, crop="random_resized", antialias=False)
    data = Dataset(parquet(tmp_path, x=files), ops=[crop], on_error="fill", max_bad=1)
    batches = []
    for address in server, Server(serve(env={"BATCHWIRE_NO_KERNEL": "1"}).address):
        with Loader(data, len(files), server=address) as loader:
            batches.append([*loader, *loader])  # In the second epoch, sound files are known.
    for partial, whole in zip(*batches, strict=True):
        assert 300 <= whole.valid.sum() < 390
        same(partial.valid, whole.valid)
        same(partial["x"][whole.valid], whole["x"][whole.valid])


JPEG, PNG = encode(photo(64, 64)), encode(photo(64, 64), "PNG")
DAMAGED = {
    "cut": JPEG[:-200],
    "no end marker": JPEG[:-2],
    "cut and closed": JPEG[:-60] + b"\xff\xd9",
    "hole": JPEG[:-400] + JPEG[-100:],
    "header only": JPEG[:100],
    "cut progressive": encode(photo(64, 64), progressive=True)[:-200],
    "cut png": PNG[:-200],
    "altered png": PNG[:-30] + bytes([PNG[-30] ^ 1]) + PNG[-29:],
    "cut webp": encode(photo(64, 64), "WEBP")[:-50],
    "postscript": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n",
    "empty": b"",
    "null": None,
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_image_is_an_error_even_outside_the_crop(server, tmp_path, name):
    with pytest.raises(DataError, match=r"(?s)(?=.*[Rr]ow 1 )(?=.*\.parquet)(?=.*column 'x')"):
        decode(server, tmp_path, [JPEG, DAMAGED[name]], size=8, crop="center")


def test_bad_rows_become_fillers_that_are_counted_and_logged(serve, transport, tmp_path):
    files = [PNG, *DAMAGED.values(), PNG]
    records = [pack(row, row, data or b"") for row, data in enumerate(files)]
    data = Dataset(
        write_records(tmp_path / "a.rec", records), ops=[ops.Image("data", size=64)], on_error="fill"
    )
    process = serve()
    with Loader(data, 20, server=Server(process.address, shared_memory=transport != "grpc")) as loader:
        (batch,) = loader
        assert loader.stats()["bad_rows"] == len(DAMAGED)
    assert batch.index.tolist() == [0, *[-1] * len(DAMAGED), len(files) - 1]
    same(batch.valid, batch.index >= 0)
    same(batch["data"], [photo(64, 64)] * len(files))
    assert any("a.rec" in line and "row 1 " in line.lower() for line in process.log().splitlines())


def test_an_enormous_image_is_refused_from_its_header(server, tmp_path):
    at = JPEG.index(b"\xff\xc0") + 5
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + PNG[24:29]
    for data in (
        JPEG[:at] + struct.pack(">HH", 60_000, 60_000) + JPEG[at + 4 :],
        PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:],
    ):
        with pytest.raises(LimitExceeded, match="60000 x 60000"):
            decode(server, tmp_path, [data], size=8)
    with pytest.raises(LimitExceeded, match="Pixels"):
        decode(server, tmp_path, [PNG], resize=60_000, size=8, crop="center")


def test_a_hugging_face_path_is_never_opened(server, tmp_path):
    (tmp_path / "real.png").write_bytes(PNG)
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    same(decode(server, tmp_path, pa.array([{"bytes": PNG}], kind))[0], photo(64, 64))
    with pytest.raises(DataError, match="never opened"):
        decode(server, tmp_path, pa.array([{"path": str(tmp_path / "real.png")}], kind))


def test_the_corpus_hugging_face_images_are_exact(server):
    path, expected = corpus_entry("parquet", "written/huggingface_images.parquet")
    found = run(server, path, ops.Image("image"))["image"]
    assert corpus.digest(list(found)) == expected["decoded"]["image"]["sha256"]


@pytest.mark.parametrize(
    ("path", "expected"),
    [case for case in corpus.entries("recordio") if "decoded" in (case.values[1] or ["decoded"])],
)
def test_the_corpus_records_decode(server, path, expected):
    found, decoded = (
        run(server, path, ops.Image("data", orient=False), columns=["data"])["data"],
        expected["decoded"],
    )
    assert [list(image.shape) for image in found] == decoded["shapes"]
    np.testing.assert_allclose([image.mean(axis=(0, 1)) for image in found], decoded["rgb_mean"], atol=2)
    if "sha256" in decoded:
        assert corpus.digest(list(found)) == decoded["sha256"]
