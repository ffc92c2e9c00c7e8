"""Video, against PyAV's sequential decode."""

import io
import os
import select
import socket
import struct

import av
import numpy as np
import PIL.Image
import pytest

from batchwire import DataError, Dataset, LimitExceeded, Loader, ops
from tests.ops.data import parquet, run, same
from tests.support.media import frames_of, noise, sound_file, video_file

HEVC = {"x265-params": "log-level=none:pools=none:frame-threads=1", "preset": "ultrafast"}
KINDS = {
    "mp4": {},
    "fragments": {"options": {"movflags": "frag_keyframe+empty_moov"}},
    "no B-frames": {"bf": "0"},
    "open groups": {"x264-params": "open-gop=1"},
    "no whole key frames": {"x264-params": "intra-refresh=1"},
    "matroska": {"format": "matroska"},
    "piped matroska": {"format": "matroska", "piped": True},
    "ts": {"format": "mpegts"},
    "hevc in ts": {"format": "mpegts", "codec": "libx265", **HEVC},
    "avi, which has no times": {"format": "avi"},
    "mpeg4": {"format": "avi", "codec": "mpeg4"},
    "flv": {"format": "flv"},
    "vp8": {"format": "webm", "codec": "libvpx", "cpu-used": "8"},
}


@pytest.fixture(scope="module")
def files():
    return {name: video_file(**options) for name, options in KINDS.items()}


def valid(server, tmp_path, cells, op, **columns):
    """Which rows are good. A good one goes first, for a filler."""
    data = Dataset(
        parquet(tmp_path, x=[video_file(), *cells], **columns), ops=[op], on_error="fill", max_bad=1
    )
    with Loader(data, len(cells) + 1, server=server) as loader:
        return next(iter(loader)).valid.tolist()[1:]


def numbers_in(whole, clip):
    return [next(n for n, frame in enumerate(whole) if np.array_equal(frame, own)) for own in clip]


@pytest.mark.parametrize("kind", KINDS)
def test_frames_equal_a_sequential_decodes(server, tmp_path, files, kind):
    whole, starts = frames_of(files[kind]), [0, 1, 13, 14, 15, 16, 31, 44, 53]
    source = parquet(tmp_path, x=[files[kind]] * len(starts), at=np.float32(starts) / 30)
    listed = [
        ops.Video("x", frames=4, fps=15, start="at", into="given"),
        ops.Video("x", frames=10, fps=30, start="center", into="center"),
        ops.Video("x", frames=3, fps=10, into="random"),
        ops.Video("x", frames=7),
    ]
    found = run(server, source, *listed)
    same(np.stack(found["given"]), [whole[start : start + 7 : 2] for start in starts])
    same(found["center"][0], whole[25:35])
    same(found["x"][0], whole[np.linspace(0, 59, 7).astype(int)])
    drawn = np.array([numbers_in(whole, clip) for clip in found["random"]])
    assert (np.diff(drawn) == 3).all() and len(set(drawn[:, 0])) > 3


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts"])
def test_each_frame_is_the_one_on_screen_at_a_variable_rate(server, tmp_path, format):
    stamps = np.cumsum([0, *np.random.default_rng(0).choice([1, 1, 2, 9], 39)])
    file = video_file(format, stamps=stamps.tolist())
    (found,) = run(server, parquet(tmp_path, x=[file]), ops.Video("x", frames=30, fps=10, start=0.21))["x"]
    same(found, frames_of(file)[stamps.searchsorted(6.3 + 3 * np.arange(30), "right") - 1])


def test_a_recording_that_begins_between_key_frames(server, tmp_path, files):
    late = files["ts"][188 * 30 :]
    (found,) = run(server, parquet(tmp_path, x=[late]), ops.Video("x", frames=20, fps=30, start=0))["x"]
    first = numbers_in(whole := frames_of(files["ts"]), found[:1])[0]
    assert first in (16, 32)
    same(found, whole[first : first + 20])


def test_a_palette_that_only_the_first_packet_brings(server, tmp_path):
    rng = np.random.default_rng(0)
    palette = rng.integers(0, 256, (256, 4), np.uint8)
    with av.open(file := io.BytesIO(), "w", "avi") as container:
        stream = container.add_stream("rawvideo", 30, width=16, height=8, pix_fmt="pal8")
        for pixels in rng.integers(0, 256, (9, 8, 16), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray((pixels, palette), "pal8")))
    source = parquet(tmp_path, x=[file.getvalue()])
    (found,) = run(server, source, ops.Video("x", frames=2, fps=30, start=0.1))["x"]
    same(found, frames_of(file.getvalue())[3:5])


def test_phone_video_is_turned_upright(server, tmp_path):
    turns = [(degrees, mirror) for degrees in (0, 90, 180, 270) for mirror in (False, True)]
    files = [video_file(frames=3, turn=turn) for turn in turns]
    found = run(server, parquet(tmp_path, x=files), ops.Video("x", frames=3))["x"]
    for clip, file, (degrees, mirror) in zip(found, files, turns, strict=True):
        same(clip, np.rot90(frames_of(file), degrees // 90, (1, 2))[:, :, :: -1 if mirror else 1])


def test_one_crop_and_flip_serve_a_clip_in_every_layout(server, tmp_path, files):
    source, whole = parquet(tmp_path, x=[files["mp4"]] * 12), frames_of(files["mp4"])[[0, 29, 59]]
    found = {
        layout: run(
            server, source, ops.Video("x", frames=3, size=(40, 60), crop="random", flip=True, layout=layout)
        )["x"]
        for layout in ("THWC", "TCHW", "CTHW")
    }
    same(found["TCHW"], found["THWC"].transpose(0, 1, 4, 2, 3))
    same(found["CTHW"], found["THWC"].transpose(0, 4, 1, 2, 3))
    crops = {
        whole[:, top : top + 40, left : left + 60][:, :, ::step].tobytes(): (top, left, step)
        for top in range(9)
        for left in range(5)
        for step in (1, -1)
    }
    drawn = np.array([crops[clip.tobytes()] for clip in found["THWC"]])
    assert all(len(set(own)) > 1 for own in drawn.T)


def test_sizes_are_images_and_channels_are_normalised(server, tmp_path, files):
    source, whole = parquet(tmp_path, x=[files["mp4"]]), frames_of(files["mp4"])[[0, 29, 59]]
    listed = (
        ops.Video("x", frames=3, size=(56, 32), crop="center", into="c"),
        ops.Video("x", frames=3, size=20, layout="TCHW"),
    )
    found = run(server, source, *listed, ops.Normalize("x", [10, 20, 30], 2))
    same(found["c"][0], np.pad(whole[:, :, 16:48], [(0, 0), (4, 4), (0, 0), (0, 0)]))
    small = np.stack([PIL.Image.fromarray(frame).resize((20, 20), PIL.Image.BILINEAR) for frame in whole])
    same(found["x"][0], ((small - np.float32([10, 20, 30])) / 2).transpose(0, 3, 1, 2))


def test_clips_that_are_too_short_or_small_are_bad(server, tmp_path):
    cells = [video_file(frames=count) for count in (9, 10, 11)]
    for options in {}, {"fps": 30}, {"fps": 30, "start": "center"}, {"fps": 30, "start": 0}:
        assert valid(server, tmp_path, cells, ops.Video("x", frames=10, **options)) == [False, True, True]
    op, starts = ops.Video("x", frames=1, fps=1, start="at"), [0, None, -1, 0.3, 0.34]
    assert valid(server, tmp_path, [cells[1]] * 4, op, at=starts) == [False, False, True, False]
    with pytest.raises(DataError, match="too small for a crop"):
        run(server, parquet(tmp_path, x=cells), ops.Video("x", frames=1, size=50, crop="random"))


def test_cut_files_are_bad_wherever_the_frames_lie(server, tmp_path, files):
    cut = [file[:end] for file in files.values() for end in (20, len(file) // 2 | 1, len(file) * 4 // 5 | 1)]
    for file in files["ts"], files["hevc in ts"]:  # between two packets of one frame
        within = [
            at
            for at in range(0, len(file), 188)
            if file[at + 1 : at + 3] == b"\x01\x00" and not file[at + 3] & 0x20
        ]
        cut += [file[:at] for at in within[-4:]]
    flv = files["flv"]
    cut.append(flv[: -4 - int.from_bytes(flv[-4:])])  # between two tags
    others = [files["ts"] * 2, sound_file(noise(99), 8000), b"", None]
    assert not any(valid(server, tmp_path, cut + others, ops.Video("x", frames=1, fps=1, start=0)))


def test_huge_claims_are_refused(server, tmp_path, files):
    counted, wide = bytearray(files["mp4"]), bytearray(video_file("avi", "ffv1", frames=1, bf="0"))
    struct.pack_into(">II", counted, counted.rindex(b"stsz") + 8, 1, 80_000_000)
    with pytest.raises(DataError, match="cannot hold 80,000,000 samples"):
        run(server, parquet(tmp_path, x=[bytes(counted)]), ops.Video("x", frames=1))
    struct.pack_into("<II", wide, wide.index(b"strf") + 12, 16000, 16000)
    with pytest.raises(LimitExceeded, match="Pixels in a 16000 x 16000 frame"):
        run(server, parquet(tmp_path, x=[bytes(wide)]), ops.Video("x", frames=1))
    with pytest.raises(LimitExceeded, match="Give Video a size"):
        run(server, parquet(tmp_path, x=[files["mp4"]]), ops.Video("x", frames=500_000, fps=10**6))


def box(name, body):
    return struct.pack(">I4s", 8 + len(body), name) + body


def referring_to(path, movie):
    """The MOV file, with an alias record that says that its samples lie at that path."""
    name = os.fsencode(path)
    name += bytes(len(name) % 2)
    alias = (
        bytes(130)
        + struct.pack(">HH", 1, 1)
        + bytes(16)
        + struct.pack(">HH", 2, len(name))
        + name
        + b"\xff\xff\0\0"
    )
    new, at = (
        box(b"dref", struct.pack(">II", 0, 1) + box(b"alis", bytes(4) + alias)),
        movie.rindex(b"dref") - 4,
    )
    old = int.from_bytes(movie[at : at + 4])
    edited = bytearray(movie[:at] + new + movie[at + old :])
    for parent in b"moov", b"trak", b"mdia", b"minf", b"dinf":
        start = movie.rindex(parent, 0, at) - 4
        struct.pack_into(">I", edited, start, int.from_bytes(movie[start : start + 4]) + len(new) - old)
    return bytes(edited)


def test_what_a_file_names_is_never_opened(server, tmp_path):
    """Opening the pipe would block, and a connection would wait at the listener."""
    os.mkfifo(pipe := tmp_path / "other.ts")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, cells = f"http://127.0.0.1:{listener.getsockname()[1]}/other.ts", []
        for named in pipe, url:
            texts = [
                f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{named}\n#EXT-X-ENDLIST\n",
                f"ffconcat version 1.0\nfile '{named}'\n",
                f"xxxxftyp\n#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{named}\n",
                str(named),
            ]
            cells += [*map(str.encode, texts), referring_to(named, video_file("mov", frames=3))]
        assert not any(valid(server, tmp_path, cells, ops.Video("x", frames=1)))
        for cell in cells:
            with pytest.raises(DataError):
                run(server, parquet(tmp_path, x=[cell]), ops.Audio("x", rate=8000))
        assert not select.select([listener], [], [], 0)[0]


def test_sound_and_frames_from_different_moments_are_refused(server, tmp_path, files):
    listed = ops.Audio("x", rate=8000, seconds=1, into="sound"), ops.Video("x", frames=2, fps=2)
    with pytest.raises(DataError, match="do not share a random start"):
        run(server, parquet(tmp_path, x=[files["mp4"]]), *listed)


@pytest.mark.parametrize(
    "options",
    [{"frames": 0}, {"fps": 0}, {"start": -1}, {"crop": "center"}, {"layout": "HWC"}, {"into": "x"}],
)
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError)):
        ops.Video("x", **{"frames": 2, **options})
