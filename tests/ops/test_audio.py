"""Audio, against soundfile, soxr and PyAV."""

import io
import struct

import av
import numpy as np
import pyarrow as pa
import pytest
import soundfile
import soxr

from batchwire import DataError, Dataset, Error, Loader, Mix, ops
from tests.ops.data import parquet, run, same
from tests.support.media import ffmpeg_sound_file, noise, recounted_ogg, samples_of, sound_file, video_file

KINDS = [
    *(("WAV", subtype, 8000, 2) for subtype in ("PCM_16", "PCM_24", "PCM_32", "PCM_U8", "FLOAT", "ULAW")),
    ("WAV", "GSM610", 8000, 1),
    ("WAVEX", "PCM_16", 8000, 6),
    ("RF64", "PCM_16", 8000, 1),
    *((format, "PCM_16", 8000, 1) for format in ("AIFF", "AU", "NIST")),
    *(("FLAC", subtype, 16000, n) for subtype, n in [("PCM_16", 1), ("PCM_24", 2), ("PCM_S8", 3)]),
    *(("MP3", None, rate, channels) for rate, channels in [(44100, 2), (48000, 1), (16000, 1)]),
    ("OGG", "VORBIS", 22050, 1),
    ("OGG", "OPUS", 8000, 1),
]


@pytest.fixture(scope="module")
def files():
    """Opus is long enough for a crop to seek in it."""
    return [
        sound_file(noise(rate * (9 if subtype == "OPUS" else 2) + 7, channels), rate, format, subtype)
        for format, subtype, rate, channels in KINDS
    ]


def place_in(whole, part, tolerance=0):
    """Where a crop lies in the whole sound."""
    heads = np.lib.stride_tricks.sliding_window_view(whole, 32)
    start = np.abs(heads - part[:32]).max(axis=1).argmin()
    np.testing.assert_allclose(part, whole[start : start + len(part)], rtol=0, atol=tolerance)
    return start


def valid(server, tmp_path, cells, *listed):
    """Which rows are good. A good one goes first, for a filler."""
    source = parquet(tmp_path, x=[sound_file(noise(800), 8000), *cells])
    data = Dataset(source, ops=listed, on_error="fill", max_bad=1)
    with Loader(data, len(cells) + 1, server=server) as loader:
        return next(iter(loader)).valid.tolist()[1:]


@pytest.mark.parametrize("kernel", [True, False])
def test_samples_and_crops_equal_soundfiles(server, serve, tmp_path, files, kernel):
    server = server if kernel else serve(env={"BATCHWIRE_NO_KERNEL": "1"}).address
    for rate in {kind[2] for kind in KINDS} if kernel else [16000]:
        own = [file for file, kind in zip(files, KINDS, strict=True) if kind[2] == rate] * 4
        listed = ops.Audio("x", mono=False, into="all"), ops.Audio("x", seconds=0.1, crop="random")
        found, starts = run(server, parquet(tmp_path, x=own), *listed), set()
        for file, whole, crop in zip(own, found["all"], found["x"], strict=True):
            same(whole, samples_of(file))
            starts.add(place_in(whole.mean(axis=1), crop))
        assert len(starts) > len(own) / 2


@pytest.mark.parametrize("rate", [16000, 12347])
def test_resampled_sound_equals_soxrs(server, tmp_path, files, rate):
    crops = [
        ops.Audio("x", rate=rate, seconds=0.25, crop=at, into=at) for at in ("start", "center", "random")
    ]
    found = run(
        server, parquet(tmp_path, x=files), *crops, ops.Audio("x", rate=rate), ops.Pad("x"), batch_size=99
    )
    for row, (file, kind) in enumerate(zip(files, KINDS, strict=True)):
        whole = samples_of(file).mean(axis=1)
        whole = whole if kind[2] == rate else soxr.resample(whole, kind[2], rate)
        same(found["x"][row, : found["x_length"][row]], whole)
        start, center, _ = (place_in(whole, found[op.into][row], 1e-6) for op in crops)
        assert (start, center) == (0, (len(whole) - round(rate / 4)) // 2)


def test_short_sounds_are_padded_and_the_hubs_struct_is_read(server, tmp_path):
    sounds = [noise(length, 2) for length in (0, 30, 80, 200)]
    cells = [{"bytes": sound_file(sound, 8000, subtype="FLOAT"), "path": "a.wav"} for sound in sounds]
    found = run(server, parquet(tmp_path, x=cells), ops.Audio("x", mono=False, seconds=0.01))
    same(found["x_length"], [0, 30, 80, 80])
    same(found["x"], [np.pad(sound, [(0, 80), (0, 0)])[:80] for sound in sounds])
    padded = run(server, parquet(tmp_path, x=cells), ops.Audio("x", mono=False), ops.Pad("x"))
    assert padded["x"].shape == (4, 200, 2)


def test_m4a_and_the_sound_of_other_containers(server, tmp_path):
    sound = noise(20_001, 2)
    files = [
        ffmpeg_sound_file(sound, 16000, *how)
        for how in [("ipod", "aac"), ("ipod", "alac"), ("matroska", "flac")]
    ]
    listed = ops.Audio("x", seconds=0.2, into="first"), ops.Audio("x", mono=False)
    found = run(server, parquet(tmp_path, x=files), *listed)
    with av.open(io.BytesIO(files[0])) as container:
        same(found["x"][0], np.hstack([f.to_ndarray() for f in container.decode(audio=0)]).T[: len(sound)])
    for whole, first in zip(found["x"], found["first"], strict=True):
        same(first, whole[:3200].mean(axis=1))
    np.testing.assert_allclose(np.stack(found["x"][1:]), [sound, sound], atol=1e-4)


def test_bare_aac(server, tmp_path):
    file = ffmpeg_sound_file(noise(9000), 16000, "adts", "aac")
    with av.open(io.BytesIO(file)) as container:
        whole = np.hstack([frame.to_ndarray() for frame in container.decode(audio=0)])[0]
    for found in run(server, parquet(tmp_path, x=[file, file + b"TAG" + bytes(125)]), ops.Audio("x"))["x"]:
        same(found, whole)
    others = [file[:3], file[:-3], file + file[:2], file + bytes(9) + file]
    assert not any(valid(server, tmp_path, others, ops.Audio("x", rate=8000, seconds=0.01)))


@pytest.mark.parametrize(("codec", "error"), [("VORBIS", 0), ("VORBIS", -19), ("OPUS", 24)])
def test_crops_on_every_page_of_ogg(server, tmp_path, codec, error):
    """A file that was copied from WebM has its pages' counts of samples rounded."""
    file = sound_file(noise(8000 * 9 + 7), 8000, "OGG", codec, compression_level=0.3)
    file = recounted_ogg(file, error, slice(2, -1))
    plain = sound_file(samples_of(file), 8000, subtype="FLOAT")
    op = ops.Audio("x", seconds=0.01, crop="random")
    same(*(run(server, parquet(tmp_path, x=[own] * 40), op)["x"] for own in (file, plain)))


def test_ogg_files_whose_counts_came_from_another_containers_clock(server, tmp_path):
    vorbis = recounted_ogg(sound_file(noise(1 << 16), 8000, "OGG", "VORBIS"), 8, slice(-1, None))
    (found,) = run(server, parquet(tmp_path, x=[vorbis]), ops.Audio("x", mono=False))["x"]
    assert len(found) < soundfile.info(io.BytesIO(vorbis)).frames
    same(found, samples_of(vorbis))
    whole = ffmpeg_sound_file(noise(150_000), 48000, "ogg", "libopus")
    opus = recounted_ogg(whole, -10, slice(2, -1))
    (found,) = run(server, parquet(tmp_path, x=[opus]), ops.Audio("x", mono=False))["x"]
    np.testing.assert_allclose(found[:150_000], samples_of(whole), atol=1e-3)
    middle = len(opus) // 2
    others = [opus[:middle] + bytes(9) + opus[middle + 9 :], recounted_ogg(vorbis, 800, slice(-1, None))]
    assert not any(valid(server, tmp_path, others, ops.Audio("x", rate=8000)))


def test_files_that_were_written_to_a_pipe_are_whole(server, tmp_path):
    files, expected = [], []
    for subtype, block in ("PCM_16", 4), ("PCM_24", 6):
        whole = sound_file(noise(1001, 2), 8000, subtype=subtype)
        at = whole.index(b"data") + 4
        for size in 0, 0xFFFFFFFF, 0x7FFFF000 // block * block:
            riff = struct.pack("<I", size and min(size + 36, 0xFFFFFFFF))
            files.append(b"RIFF" + riff + whole[8:at] + struct.pack("<I", size) + whole[at + 4 :])
            expected.append(samples_of(whole))
    for format, codec in ("wav", "pcm_s16le"), ("flac", "flac"):
        files.append(ffmpeg_sound_file(noise(9000), 8000, format, codec, piped=True))
        expected.append(samples_of(ffmpeg_sound_file(noise(9000), 8000, format, codec)))
    found = run(server, parquet(tmp_path, x=files), ops.Audio("x", mono=False))
    for samples, whole in zip(found["x"], expected, strict=True):
        same(samples, whole)
    assert not any(
        valid(server, tmp_path, [file[:-1] for file in files[:3] + files[-2:]], ops.Audio("x", seconds=0.01))
    )


def test_an_mp3_with_no_length_is_read_past_soundfiles_guess(server, tmp_path):
    """Its first frame is its largest. With the header, the decoder leaves out the encoder's delay."""
    whole = sound_file(np.vstack([noise(9000), np.zeros((50_000, 1)), noise(9000)]), 44100, "MP3")
    bare = whole[whole.index(b"\xff\xfb", whole.index(b"Xing")) :]
    (found,) = run(server, parquet(tmp_path, x=[bare + b"TAG" + bytes(125)]), ops.Audio("x", mono=False))["x"]
    assert len(samples_of(bare)) < len(found)
    same(found[: len(samples_of(bare))], samples_of(bare))
    np.testing.assert_allclose(found[1105:][:68_000], samples_of(whole), atol=1e-6)
    assert valid(server, tmp_path, [bare[:-5], whole + whole], ops.Audio("x", rate=8000)) == [False, False]


def test_cut_files_are_bad_wherever_the_crop_lies(server, tmp_path, files):
    m4a = ffmpeg_sound_file(noise(30_000), 16000, "ipod", "aac")
    cut = [file[:end] for file in [*files, m4a] for end in (3, 30, len(file) // 2, -3)]
    cut += [file[: file.rindex(b"OggS")] for file in files[-2:]]
    assert not any(valid(server, tmp_path, cut, ops.Audio("x", rate=8000, seconds=0.01)))
    with pytest.raises(DataError, match=r"row 0 .* column 'x' holds a truncated WAV file"):
        run(server, parquet(tmp_path, x=[files[0][:999]]), ops.Audio("x"))


def test_tags_do_no_harm_and_damage_is_found(server, tmp_path, files):
    flac, mp3, ogg = files[12], files[15], files[-2]
    id3, id3v1 = b"ID3\4\0\0\0\0\1\0" + bytes(128), b"TAG" + bytes(125)
    tagged = [id3 + flac, id3 + mp3 + id3v1, mp3 + b"APETAGEX" + bytes(999), ogg + id3v1]
    assert all(valid(server, tmp_path, tagged, ops.Audio("x", rate=8000)))
    others = [flac[:9000] + bytes(50) + flac[9050:], ogg + ogg, video_file(frames=2), b"", b"<html>", None]
    assert not any(valid(server, tmp_path, others, ops.Audio("x", rate=8000)))
    (tmp_path / "a.wav").write_bytes(files[0])
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    with pytest.raises(DataError, match="only a path, which is never opened"):
        run(server, parquet(tmp_path, x=pa.array([{"path": str(tmp_path / "a.wav")}], kind)), ops.Audio("x"))


def test_huge_claims_are_bad_rows(server, tmp_path, files):
    wav, flac, mp3 = bytearray(files[0]), bytearray(files[12]), bytearray(files[15])
    struct.pack_into("<I", wav, wav.index(b"data") + 4, 0xF0000000)
    flac[21] |= 15  # the highest bits of its 36-bit length
    struct.pack_into(">I", mp3, mp3.index(b"Xing") + 8, 1 << 30)
    slow = sound_file(noise(100_000), 1)
    assert not any(valid(server, tmp_path, [*map(bytes, [wav, flac, mp3]), slow], ops.Audio("x", rate=8000)))


def test_the_first_rate_is_the_datasets_on_every_rank(server, tmp_path):
    cells = [b"?", *(sound_file(noise(99), rate) for rate in [8000, 16000] * 4)]
    data = Dataset(parquet(tmp_path, x=cells), ops=[ops.Audio("x", seconds=0.5)], on_error="fill", max_bad=1)
    good = []
    for rank in range(3):
        with Loader(data, 3, shuffle=True, rank=rank, world_size=3, server=server) as loader:
            (batch,) = loader
            assert batch["x"].shape == (3, 4000)
            good += batch.index[batch.valid].tolist()
    assert sorted(good) == [1, 3, 5, 7]
    with pytest.raises(DataError, match="has 16,000 samples a second, but the first row has 8,000"):
        run(server, parquet(tmp_path, x=cells[1:]), ops.Audio("x"))


def test_a_mix_or_an_iterable_cannot_hide_two_rates(server, tmp_path):
    sources = [parquet(tmp_path, x=[sound_file(noise(99), rate)]) for rate in (8000, 16000)]
    with pytest.raises(DataError, match="Give each Audio the same `rate`"):
        len(Loader(Mix([(Dataset(source, ops=[ops.Audio("x")]), 1) for source in sources]), 2, server=server))
    data = Dataset.from_iterable(
        [{"x": sound_file(noise(99), 8000)}] * 4, sharded=False, ops=[ops.Audio("x")]
    )
    with Loader(data, 2, rank=1, world_size=2) as loader, pytest.raises(DataError, match="needs a `rate`"):
        list(loader)


def test_random_crops_of_two_columns_are_refused(server, tmp_path):
    source = parquet(tmp_path, noisy=[sound_file(noise(99), 8000)], clean=[sound_file(noise(99), 8000)])
    with pytest.raises(DataError, match="one Crop of both"):
        run(server, source, *(ops.Audio(name, seconds=0.001, crop="random") for name in ("noisy", "clean")))
    found = run(server, source, ops.Audio("noisy"), ops.Audio("clean"), ops.Crop(["noisy", "clean"], 8))
    same(found["noisy"], found["clean"])


def test_without_pyav_only_m4a_fails_and_it_names_the_extra(serve, tmp_path, files):
    (tmp_path / "av.py").write_text("raise ImportError('absent')")
    server = serve(env={"PYTHONPATH": str(tmp_path)}).address
    assert all(valid(server, tmp_path, files, ops.Audio("x", rate=8000, seconds=0.1)))
    with pytest.raises(Error, match=r"batchwire\[video\]"):
        valid(server, tmp_path, [ffmpeg_sound_file(noise(999), 8000, "ipod", "aac")], ops.Audio("x"))


@pytest.mark.parametrize(
    "options", [{"rate": 0}, {"seconds": 0}, {"seconds": "1"}, {"crop": "random"}, {"mono": 2}, {"into": "x"}]
)
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError)):
        ops.Audio("x", **options)
