"""Segmenting shapes, with each mask given its image's own crop and flip.

python examples/segmentation.py /tmp/shapes
"""

import io
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image, ImageDraw
from torch import nn

from batchwire import Dataset, Loader, ops

COLOURS = [(40, 40, 40), (200, 60, 40), (40, 90, 210)]  # of the background, a disc and a square


def make_data(folder: Path) -> None:
    """Noisy JPEGs, and their masks as palette PNGs."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(320):
        mask = Image.new("P", (64, 48))
        mask.putpalette(np.ravel(COLOURS).tolist())
        pen = ImageDraw.Draw(mask)
        for number, draw in (1, pen.ellipse), (2, pen.rectangle):
            left, top = rng.integers(0, 40), rng.integers(0, 24)
            draw((left, top, left + 22, top + 22), fill=number)
        pixels = np.asarray(mask.convert("RGB")) + rng.normal(0, 25, (48, 64, 3))
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        rows.append({"image": encoded(image, "JPEG"), "mask": encoded(mask, "PNG")})
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), folder / "shapes.parquet")


def encoded(image: Image.Image, format: str) -> bytes:
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


def train(folder: Path) -> None:
    augment = ops.Image(
        "image", size=32, crop="random_resized", scale=(0.3, 1), flip=True, layout="CHW", masks=["mask"]
    )
    normalize = ops.Normalize("image", mean=0.4, std=0.27, scale=1 / 255)
    data = Dataset(folder, ops=[augment, normalize, ops.Cast("mask", "int64")])
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, len(COLOURS), 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    with Loader(data, 16, shuffle=True, output="torch") as loader:
        for epoch in range(3):
            for batch in loader:
                scores = model(batch["image"])
                loss = nn.functional.cross_entropy(scores, batch["mask"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            right = (scores.argmax(1) == batch["mask"]).float().mean()
            print(f"epoch {epoch}: {right:.1%} of pixels right, loss {loss.item():.4f}")


if __name__ == "__main__":
    make_data(Path(sys.argv[1]))
    train(Path(sys.argv[1]))
