"""Fine-tuning an instruction model under TRL, on packed chats. The model learns to answer in capitals.

python examples/finetuning.py /tmp/chats [MODEL]

Stop it and run it again: it goes on from its last checkpoint, with the rows that it had not reached.
"""

import json
import random
import subprocess
import sys
from pathlib import Path

from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

import batchwire.hf
from batchwire import Dataset, Loader, Pack

MODEL, CONTEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", 256
WORDS = ["tide", "ferry", "plum", "lantern", "harbour", "meadow", "copper", "thistle"]


class Trainer(batchwire.hf.TrainerMixin, SFTTrainer):
    pass


def make_data(folder: Path) -> None:
    folder.mkdir(parents=True)
    rng = random.Random(0)
    with open(folder / "chats.jsonl", "w") as file:
        for _ in range(400):
            messages = []
            for _ in range(rng.randint(1, 3)):
                words = " ".join(rng.choices(WORDS, k=rng.randint(1, 4)))
                messages += [
                    {"role": "user", "content": words},
                    {"role": "assistant", "content": words.upper()},
                ]
            print(json.dumps({"messages": messages}), file=file)


def packed(folder: Path, model: str) -> Dataset:
    """A pack must know every chat's length, so the tokens are written first. A second run skips that."""
    command = [sys.executable, "-m", "batchwire_server.cli", "tokenize", str(folder / "chats"), "--chat"]
    subprocess.run([*command, "--tokenizer", model, "-o", str(folder / "tokens")], check=True)
    pack = Pack(["input_ids", "labels"], CONTEXT, split=False, positions="position_ids")
    return Dataset(folder / "tokens", pack=pack)


def train(folder: Path, model: str = MODEL, steps: int = 20) -> Trainer:
    if not (folder / "chats").exists():
        make_data(folder / "chats")
    out = str(folder / "model")
    settings = SFTConfig(
        out,
        max_steps=steps,
        learning_rate=1e-4,
        logging_steps=1,
        save_steps=2,
        save_total_limit=2,
        bf16=False,
    )
    with Loader(packed(folder, model), 2, shuffle=True, output="torch") as loader:
        trainer = Trainer(model, settings, train_dataset=loader)
        trainer.train(resume_from_checkpoint=get_last_checkpoint(out))
    return trainer


if __name__ == "__main__":
    train(Path(sys.argv[1]), *sys.argv[2:3])
