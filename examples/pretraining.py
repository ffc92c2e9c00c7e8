"""Pre-training from text: tokenize, split, mix, anneal on another world size, and trace a step to its texts.

python examples/pretraining.py /tmp/corpus

The ranks take turns in one process here. In a real job each is a process, and finds its own rank.
"""

import json
import random
import subprocess
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

from batchwire import Dataset, Loader, Mix, Pack

PHRASES = {
    "web": ["the cat sat on the mat .", "a dog ran in the park .", "the rain fell all day ."],
    "code": ["for x in xs : print ( x )", "if x : return xs", "xs = [ x , x ]"],
    "maths": ["one plus one is two .", "two plus two is four .", "four less one is three ."],
}
WORDS = ["<end>", *sorted({word for phrases in PHRASES.values() for word in " ".join(phrases).split()})]
END, CONTEXT = 0, 16


def make_text(folder: Path) -> None:
    """A shard of JSON Lines for each source, and a tokenizer that gives each word a token."""
    dice = random.Random(0)
    for name, phrases in PHRASES.items():
        (folder / "text" / name).mkdir(parents=True, exist_ok=True)
        texts = (" ".join(dice.choices(phrases, k=dice.randint(1, 5))) for _ in range(1000))
        (folder / "text" / name / "0.jsonl").write_text(
            "".join(json.dumps({"text": t}) + "\n" for t in texts)
        )
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(WORDS)}, unk_token="<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


def tokenize(folder: Path) -> None:
    command = "tokenize", folder / "text", "--tokenizer", folder / "tokenizer.json", "-o", folder / "tokens"
    subprocess.run([Path(sys.executable).with_name("batchwire"), *command], check=True)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.predict = nn.Embedding(len(WORDS), 32), nn.Linear(32, len(WORDS))
        self.recur = nn.GRU(32, 32, batch_first=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss."""
        logits = self.predict(self.recur(self.embed(tokens[:, :-1]))[0])
        return nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:].long())


def train(model: Model, mix: Mix, state: dict | None, *, world_size: int, steps: int) -> dict:
    """Goes on from `state`, whatever its weights and world size were, and returns the next."""
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    ranks = [Loader(mix, 8, shuffle=True, rank=rank, world_size=world_size) for rank in range(world_size)]
    for loader in ranks if state else ():
        loader.load_state_dict(state, remix=True)
    for batches in zip(*(loader.steps(steps) for loader in ranks), strict=True):
        optimizer.zero_grad()
        for batch in batches:
            (model(batch.to_torch()["input_ids"]) / world_size).backward()
        optimizer.step()
    passes = {name: round(source["passes"], 2) for name, source in ranks[0].stats()["sources"].items()}
    print(f"{steps} steps on world size {world_size}. Passes so far: {passes}")
    return ranks[0].state_dict()


def evaluate(model: Model, held_out: Dataset) -> None:
    with Loader(held_out, 64, output="torch") as loader, torch.no_grad():
        print(f"held-out loss {model(torch.cat([batch['input_ids'] for batch in loader])):.4f}")


def trace(folder: Path, mix: Mix, state: dict, step: int) -> None:
    """Prints the first row of a step after `state`, and the texts that it was cut from."""
    with Loader(mix, 8, shuffle=True, rank=0, world_size=1) as loader:
        loader.load_state_dict(state, remix=True)
        loader.skip(step)
        (batch,) = loader.steps(1)
        print("row:", *(WORDS[token] for token in batch["input_ids"][0] if token != END))
        for origin in loader.locate(batch.index[0], batch.source[0]):
            shard = folder / "text" / Path(origin["shard"]).parent.name / "0.jsonl"
            words = json.loads(shard.read_text().splitlines()[origin["row"]])["text"].split()
            print(f"from line {origin['row'] + 1} of {shard}:", *words[origin["start"] : origin["stop"]])


def main(folder: Path) -> None:
    make_text(folder)
    tokenize(folder)
    pack = Pack("input_ids", CONTEXT + 1, stride=CONTEXT, separator=END)
    web, code, maths = (Dataset(folder / "tokens" / name, pack=pack) for name in PHRASES)
    web, held_out = web.split([0.9, 0.1])

    torch.manual_seed(0)
    model = Model()
    evaluate(model, held_out)
    state = train(model, Mix({"web": (web, 0.8), "code": (code, 0.2)}), None, world_size=2, steps=60)
    annealing = Mix({"web": (web, 0.3), "code": (code, 0.2), "maths": (maths, 0.5)})
    train(model, annealing, state, world_size=1, steps=40)
    evaluate(model, held_out)
    trace(folder, annealing, state, step=25)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
