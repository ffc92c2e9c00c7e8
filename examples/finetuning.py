"""Fine-tuning on whole examples, several to a row. The model learns to say a prompt backwards.

python examples/finetuning.py /tmp/prompts
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

from batchwire import Dataset, Loader, Pack

VOCABULARY, ANSWER, CONTEXT, IGNORED = 12, 1, 48, -100
WIDTH, HEADS = 48, 4


def make_data(folder: Path) -> None:
    """Only an answer's tokens have labels, since the prompt is given."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    prompts = [rng.integers(2, VOCABULARY, size).tolist() for size in rng.integers(2, 6, 4000)]
    ids = [[*prompt, ANSWER, *prompt[::-1]] for prompt in prompts]
    labels = [[IGNORED] * (len(prompt) + 1) + prompt[::-1] for prompt in prompts]
    pq.write_table(pa.table({"input_ids": ids, "labels": labels}), folder / "0.parquet", row_group_size=500)


def packed(folder: Path) -> Dataset:
    pad = {"input_ids": 0, "labels": IGNORED}
    pack = Pack(list(pad), CONTEXT, split=False, pad=pad, positions="positions", segments="segments")
    return Dataset(folder, pack=pack)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, dropout=0, batch_first=True) for _ in range(2)
        )
        self.predict = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids: torch.Tensor, positions: torch.Tensor, segments: torch.Tensor) -> torch.Tensor:
        # A token sees neither the future nor the other examples in its row.
        future = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
        hidden = (future | (segments[:, :, None] != segments[:, None, :])).repeat_interleave(HEADS, 0)
        states = self.tokens(ids) + self.positions(positions)
        for layer in self.layers:
            states = layer(states, hidden)
        return self.predict(states)


def loss_of(model: Transformer, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """The mean over the labelled tokens, each predicted from those before it in its own example."""
    logits = model(batch["input_ids"], batch["positions"], batch["segments"])
    labels = batch["labels"].masked_fill(batch["positions"] == 0, IGNORED)
    return nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], ignore_index=IGNORED)


def train(folder: Path) -> None:
    torch.manual_seed(0)
    model = Transformer()
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    with Loader(packed(folder), 8, shuffle=True, output="torch") as loader:
        for step, batch in enumerate(loader.steps(400)):
            loss = loss_of(model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 50 == 0:
                print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    make_data(Path(sys.argv[1]))
    train(Path(sys.argv[1]))
