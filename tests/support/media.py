"""Sound and video files, written and read by their formats' own libraries."""

import io
import struct
import zlib
from fractions import Fraction

import av
import numpy as np
import soundfile


def noise(length, channels=1, seed=0):
    """A tone under noise, as (length, channels)."""
    tone = 0.3 * np.sin(np.arange(length) * 0.05)[:, None]
    return (tone + np.random.default_rng(seed).normal(0, 0.1, (length, channels))).astype(np.float32)


def sound_file(samples, rate, format="WAV", subtype=None, **options):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format, **options)
    return file.getvalue()


def samples_of(data):
    return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0]


class Pipe(io.BytesIO):
    """A writer cannot go back in it to fill in sizes."""

    def seekable(self):
        return False


def ffmpeg_sound_file(samples, rate, format, codec, *, piped=False, options=None, **codec_options):
    with av.open(file := Pipe() if piped else io.BytesIO(), "w", format, options) as container:
        layout = "mono" if samples.shape[1] == 1 else "stereo"
        stream = container.add_stream(codec, rate, codec_options, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.T), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def recounted_ogg(data, change, pages):
    """The file, with `change` added to the count of samples in a slice of its pages."""
    found = [bytearray(b"OggS" + page) for page in data.split(b"OggS")[1:]]
    for page in found[pages]:
        struct.pack_into("<q", page, 6, struct.unpack_from("<q", page, 6)[0] + change)
        page[22:26] = bytes(4)
        mirrored = bytes(int(f"{byte:08b}"[::-1], 2) for byte in page)  # zlib takes the bits the other way
        struct.pack_into("<I", page, 22, int(f"{zlib.crc32(mirrored, -1) ^ 0xFFFFFFFF:032b}"[::-1], 2))
    return b"".join(found)


def video_file(
    format="mp4",
    codec="libx264",
    *,
    frames=60,
    height=48,
    width=64,
    stamps=None,
    turn=None,
    piped=False,
    options=None,
    **coding,
):
    """A moving texture, at 30 frames a second. `stamps` are the frames' times, in thirtieths of a second."""
    texture = np.random.default_rng(0).integers(0, 256, (height // 4 + 40, width // 4 + 40, 3), np.uint8)
    texture = texture.repeat(4, axis=0).repeat(4, axis=1)
    coding = {"g": "16", "bf": "3", **({"b_strategy": "0"} if codec == "libx264" else {}), **coding}
    with av.open(file := Pipe() if piped else io.BytesIO(), "w", format, options) as container:
        stream = container.add_stream(codec, 30, coding, width=width, height=height)
        stream.codec_context.thread_count = 1
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        for number, stamp in enumerate(stamps or range(frames)):
            frame = av.VideoFrame.from_ndarray(texture[number:, 2 * number :][:height, :width].copy())
            frame.pts, frame.time_base = stamp, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def frames_of(data):
    """A sequential decode."""
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
