"""Tells four spoken words apart, from FLAC clips of different lengths and sample rates, 30 seconds to a
batch.

python examples/speech.py /tmp/words
"""

import io
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
import torch
from torch import nn

from batchwire import Batching, Dataset, Loader, ops

RATE, WINDOW, HOP = 8000, 128, 128
VOWELS = [(300, 2300), (700, 1200), (350, 800), (550, 1800)]  # each word's two resonances, in Hz


def make_data(folder: Path) -> None:
    """A parquet file as the Hub stores speech: the encoded clip, its duration and its label."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(0), []
    for _ in range(300):
        label, rate = rng.integers(len(VOWELS)), int(rng.choice([8000, 16000]))
        time = np.arange(int(rng.uniform(0.3, 1.5) * rate), dtype=np.float32) / rate
        harmonics = rng.uniform(110, 220) * np.arange(1, 18)
        loudness = sum(np.exp(-(((harmonics - peak) / 150) ** 2)) for peak in VOWELS[label])
        voice = loudness @ np.sin(np.outer(2 * np.pi * harmonics, time).astype(np.float32))
        clip = io.BytesIO()
        soundfile.write(clip, 0.1 * voice + rng.normal(0, 0.02, len(time)), rate, format="FLAC")
        rows.append({"audio": {"bytes": clip.getvalue()}, "seconds": len(time) / rate, "label": label})
    pq.write_table(pa.Table.from_pylist(rows), folder / "words.parquet")


def spectrum(samples: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Each clip's mean spectrum. The padding adds nothing to the sum, and is not counted."""
    window = torch.hann_window(WINDOW)
    frames = torch.stft(samples, WINDOW, HOP, window=window, return_complex=True).abs().log1p()
    return frames.sum(dim=2) / (lengths[:, None] / HOP)


def train(folder: Path) -> None:
    data = Dataset(folder, ops=[ops.Audio("audio", rate=RATE), ops.Pad("audio")])
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WINDOW // 2 + 1, 32), nn.ReLU(), nn.Linear(32, len(VOWELS)))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    with Loader(data, Batching(budget=30.0, length="seconds"), shuffle=True, output="torch") as loader:
        for epoch in range(4):
            losses = []
            for batch in loader:
                logits = model(spectrum(batch["audio"], batch["audio_length"]))
                loss = nn.functional.cross_entropy(logits, batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            print(f"epoch {epoch}: {len(losses)} steps, loss {np.mean(losses):.4f}")


if __name__ == "__main__":
    make_data(Path(sys.argv[1]))
    train(Path(sys.argv[1]))
