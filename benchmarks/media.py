"""Audio and Video, against a DataLoader that does the same work on the same cores.

Each figure is the median of three whole epochs, taken in turns. Batchwire's includes opening the dataset on
a running server. The DataLoader's workers are started beforehand, and its best number of them counts. Peers
decode only what a crop needs. torchcodec needs FFmpeg's shared libraries on LD_LIBRARY_PATH.
"""

import functools
import importlib
import os
import random
import shutil
import statistics
import warnings

import av
import numpy as np
import soundfile
import soxr
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from batchwire import Dataset, Loader, ops
from benchmarks.harness import made, report, run_chosen, say, serve, timed, warm

CORES = len(os.sched_getaffinity(0))
RATE, SECONDS = 16_000, 4
FRAMES, STRIDE, FPS, SIZE = 16, 4, 30, 224
DISTINCT = 8  # files of each kind. The rest are copies, which neither side can take advantage of.


def write_files(folder, suffix, rows, write):
    rng = np.random.default_rng(0)
    for row in range(rows):
        path = folder / f"{row:05}.{suffix}"
        if row < DISTINCT:
            write(path, rng)
        else:
            shutil.copyfile(folder / f"{row % DISTINCT:05}.{suffix}", path)


def write_speech(rate, path, rng):
    """10 to 15 seconds of a buzz that rises and falls, over noise."""
    time = np.arange(int(rng.uniform(10, 15) * rate)) / rate
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(time * rng.uniform(1, 3))) / rate
    voice = sum(np.sin(n * phase) / n for n in range(1, 9)) * np.sin(time * 9) ** 2
    soundfile.write(path, 0.2 * voice + rng.normal(0, 0.003, len(time)), rate)


def write_film(path, rng):
    """Ten seconds of a camera's pan, at the size of Kinetics' usual copies, with x264's defaults."""
    scene = np.asarray(Image.fromarray(rng.integers(0, 256, (40, 90, 3), np.uint8)).resize((1000, 420)))
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", FPS, width=340, height=256)
        for number in range(10 * FPS):
            view = scene[number // 2 :, 2 * number :][:256, :340] + rng.integers(-8, 9, (256, 340, 1))
            file.mux(stream.encode(av.VideoFrame.from_ndarray(view.clip(0, 255).astype(np.uint8))))
        file.mux(stream.encode())


class Files(torch.utils.data.Dataset):
    def __init__(self, folder, read):
        self.paths, self.read = sorted(map(str, folder.iterdir())), read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, row):
        return self.read(self.paths[row])


def read_sound(path, seconds=None):
    with soundfile.SoundFile(path) as file:
        rate, length = file.samplerate, seconds * file.samplerate if seconds else -1
        if seconds:
            file.seek(random.randint(0, file.frames - length))
        samples = file.read(length, "float32")
    return torch.from_numpy(samples if rate == RATE else soxr.resample(samples, rate, RATE))


def numbers_among(frames):
    start = random.randint(0, frames - (FRAMES - 1) * STRIDE - 1)
    return list(range(start, start + FRAMES * STRIDE, STRIDE))


def cropped(frames):
    top, left = (random.randint(0, side - SIZE) for side in frames.shape[1:3])
    frames = frames[:, top : top + SIZE, left : left + SIZE]
    return frames.flip(2) if random.random() < 0.5 else frames


def with_torchcodec(path):
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, dimension_order="NHWC", num_ffmpeg_threads=1, seek_mode="approximate")
    return cropped(decoder.get_frames_at(numbers_among(len(decoder))).data)


def with_decord(path):
    from decord import VideoReader

    reader = VideoReader(path, num_threads=1)
    return cropped(torch.from_dlpack(reader.get_batch(numbers_among(len(reader))).to_dlpack()))


def compare(what, server, data, batch_size, peers, collate=None):
    """`peers` has a dataset for each name."""

    def ours():
        with Loader(data, batch_size, shuffle=True, output="torch", server=server.address) as loader:
            assert sum(len(batch["data"]) for batch in loader) == rows

    def theirs(loader):
        assert sum(map(len, loader)) == rows

    rows, epochs = len(next(iter(peers.values()))), {"Batchwire": ours}
    for name, files in peers.items():
        for workers in CORES, 2 * CORES:
            with warnings.catch_warnings(action="ignore"):  # of more workers than cores
                loader = DataLoader(
                    files, batch_size, True, num_workers=workers, collate_fn=collate, persistent_workers=True
                )
                next(iter(loader))
            epochs[f"{name} with {workers} workers"] = functools.partial(theirs, loader)
    rounds = [{name: rows / timed(epoch) for name, epoch in epochs.items()} for _ in range(3)]
    rates = {name: statistics.median(found[name] for found in rounds) for name in epochs}
    say(f"{what}: " + ", ".join(f"{name} {rate:,.0f}" for name, rate in rates.items()))
    own, best = rates.pop("Batchwire"), max(rates, key=rates.get)
    report(what, f"{own / rates[best]:.2f} ({own:,.0f} rows/s; {best}, {rates[best]:,.0f})", "1.2")


def first_rows(server, data):
    with Loader(data, DISTINCT, server=server.address) as loader:
        return next(iter(loader))


def check_sounds(server, data):
    """Each row must be some stretch of the whole file, as soundfile and soxr give it."""
    batch = first_rows(server, data)
    for path, row, length in zip(batch["path"], batch["data"], batch["data_length"], strict=True):
        whole = read_sound(path).numpy()
        heads = np.lib.stride_tricks.sliding_window_view(whole, 16)
        start = np.abs(heads - row[:16]).max(axis=1).argmin()
        np.testing.assert_allclose(row[:length], whole[start : start + length], rtol=0, atol=1e-6)


def check_films(server, data):
    """Each row must be one region of evenly spaced frames of a sequential decode, perhaps mirrored."""
    batch = first_rows(server, data)
    for path, row in zip(batch["path"][:3], batch["data"], strict=False):
        with av.open(path) as file:
            whole = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
        assert any(is_part_of(whole, clip) for clip in (row, row[:, :, ::-1]))


def is_part_of(whole, clip):
    corners = whole[:, : 1 - SIZE, : 1 - SIZE]
    for at, top, left in np.argwhere((corners == clip[0, 0, 0]).all(axis=3)):
        if np.array_equal(whole[at::STRIDE, top:, left:][:FRAMES, :SIZE, :SIZE], clip):
            return True
    return False


def audio():
    crop = [ops.Audio("data", rate=RATE, seconds=SECONDS, crop="random")], SECONDS, None
    whole = [ops.Audio("data"), ops.Pad("data")], None, functools.partial(pad_sequence, batch_first=True)
    cases = {
        "4 s of 16 kHz WAV": ("wav", 16_000, 2048, *crop),
        "4 s of 16 kHz FLAC": ("flac", 16_000, 1536, *crop),
        "Whole 16 kHz FLAC, padded": ("flac", 16_000, 768, *whole),
        "4 s of 44.1 kHz WAV, at 16 kHz": ("wav", 44_100, 768, *crop),
        "4 s of 48 kHz MP3, at 16 kHz": ("mp3", 48_000, 384, *crop),
    }
    with serve() as server:
        for what, (suffix, rate, rows, listed, seconds, collate) in cases.items():
            write = functools.partial(write_speech, rate)
            fill = functools.partial(write_files, suffix=suffix, rows=rows, write=write)
            warm(folder := made(f"speech-{rate}-{rows}-{suffix}", fill))
            check_sounds(server, data := Dataset(folder, ops=listed))
            peers = {"soundfile": Files(folder, functools.partial(read_sound, seconds=seconds))}
            compare(what, server, data, 32, peers, collate)


def video():
    warm(folder := made("films", functools.partial(write_files, suffix="mp4", rows=64, write=write_film)))
    peers = {}
    for name, read in {"torchcodec": with_torchcodec, "decord": with_decord}.items():
        try:
            importlib.import_module(name)
            peers[name] = Files(folder, read)
        except (ImportError, OSError, RuntimeError):
            report(f"Video against {name}", "skipped, since it cannot be imported")
    op = ops.Video("data", frames=FRAMES, fps=FPS / STRIDE, size=SIZE, crop="random", flip=True)
    with serve() as server:
        check_films(server, data := Dataset(folder, ops=[op]))
        if peers:
            compare("16 frames of 224 pixels, from 10 s of H.264", server, data, 4, peers)


if __name__ == "__main__":
    run_chosen(audio, video)
