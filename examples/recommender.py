"""Predicting clicks from hashed ids, with an embedding bag over each user's history.

python examples/recommender.py /tmp/clicks
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

from batchwire import Dataset, Loader, ops

BUCKETS, WIDTH = 1 << 12, 8
COUNTRIES = ["de", "fr", "us"]


def make_data(folder: Path) -> None:
    """Users mostly click on items of the genre that they have seen before. Some have no history."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(12_000):
        liked, item = rng.integers(2), rng.integers(60)
        history = [f"item {2 * n + liked}" for n in rng.integers(30, size=rng.integers(8))]
        rows.append(
            {
                "history": history or None,
                "item": f"item {item}",
                "country": rng.choice([*COUNTRIES, "elsewhere"]),
                "clicked": rng.random() < (0.95 if item % 2 == liked else 0.05),
            }
        )
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), folder / "clicks.parquet", row_group_size=1000)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.history = nn.EmbeddingBag(BUCKETS, WIDTH, include_last_offset=True)
        self.item = nn.Embedding(BUCKETS, WIDTH)
        self.country = nn.Embedding(len(COUNTRIES) + 1, 1)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        taste = self.history(batch["history_values"], batch["history_offsets"])
        return (taste * self.item(batch["item"])).sum(1) + self.country(batch["country"])[:, 0]


def train(folder: Path) -> None:
    data = Dataset(
        folder,
        ops=[
            ops.Hash(["history", "item"], BUCKETS),
            ops.Lookup("country", COUNTRIES, default=len(COUNTRIES)),
            ops.Jagged("history"),
            ops.Cast("clicked", "float32"),
        ],
    )
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)

    with Loader(data, 256, shuffle=True, output="torch") as loader:
        for epoch in range(4):
            losses = []
            for batch in loader:
                loss = nn.functional.binary_cross_entropy_with_logits(model(batch), batch["clicked"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            print(f"epoch {epoch}: loss {np.mean(losses):.4f}")


if __name__ == "__main__":
    make_data(Path(sys.argv[1]))
    train(Path(sys.argv[1]))
