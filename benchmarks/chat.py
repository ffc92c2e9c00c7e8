"""`batchwire tokenize --chat`, against `datasets.map` with transformers: python -m benchmarks.chat

Both turn the same JSON Lines into `input_ids` and `labels` on disk, on all the cores, and must agree on every
row. Ours is timed from outside, with its start. The peer's clock starts once it has imported its libraries
and loaded its tokenizer, and it is run both in one process and in one for each core.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import DATA, child, made, report, result_of, timed

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = int(os.environ.get("BATCHWIRE_BENCH_CHATS", 20_000))
ROUNDS = int(os.environ.get("BATCHWIRE_BENCH_ROUNDS", 3))


def template(name):
    return Path(find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja"


def write(folder):
    """Chats of one to four exchanges. No text repeats, and words follow Zipf's law."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder / "tokenizer")
    rng, vocabulary = np.random.default_rng(0), tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    words = [
        token[1:] for token in vocabulary if token[0] == "Ġ" and token[1:].isascii() and token[1:].isalpha()
    ]
    words += [a + b for a, b in zip(words, reversed(words), strict=True)]  # which take several tokens
    words, shares = np.array(words, object), (1 / np.arange(1, len(words) + 1)).cumsum()

    def text(mean):
        picked = words[
            shares.searchsorted(rng.random(1 + int(rng.lognormal(np.log(mean), 0.7))) * shares[-1])
        ]
        return ". ".join(" ".join(picked[at : at + 15]) for at in range(0, len(picked), 15)) + "."

    (folder / "chats").mkdir()
    for shard in range(2):
        with open(folder / f"chats/{shard}.jsonl", "w") as file:
            for _ in range(CHATS // 2):
                turns = [("user", 25), ("assistant", 100)] * rng.integers(1, 5)
                messages = [{"role": role, "content": text(mean)} for role, mean in turns]
                print(json.dumps({"messages": messages}), file=file)


def peer(folder, out, processes):
    """It needs the template's variant that has `generation` marks, to find the assistant's tokens."""
    import datasets
    from transformers import AutoTokenizer

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(f"{folder}/tokenizer")
    tokenizer.chat_template = template("smollm2_training").read_text()

    def tokenize(batch):
        found = tokenizer.apply_chat_template(batch["messages"], return_assistant_tokens_mask=True)
        ids = [np.array(own, np.int32) for own in found["input_ids"]]
        labels = [np.where(mask, own, -100) for own, mask in zip(ids, found["assistant_masks"], strict=True)]
        return {"input_ids": ids, "labels": labels}

    began = time.perf_counter()
    chats = datasets.Dataset.from_json(f"{folder}/chats/*.jsonl", cache_dir=out)
    tokens = chats.map(tokenize, batched=True, remove_columns="messages", num_proc=int(processes) or None)
    seconds = time.perf_counter() - began
    ours = pq.read_table(Path(out).with_name("ours"))
    for name in "input_ids", "labels":
        assert tokens.data.table[name].cast(pa.large_list(pa.int32())).equals(ours[name]), name
    print(json.dumps(seconds))


def main():
    folder, cores = made(f"chats-{CHATS}", write), len(os.sched_getaffinity(0))
    command = [Path(sys.executable).with_name("batchwire"), "tokenize", folder / "chats", "--chat"]
    command += ["--tokenizer", folder / "tokenizer"]
    seconds = {"ours": [], 0: [], cores: []}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory(dir=DATA) as out:
            run = [*command, "-o", f"{out}/ours"]
            seconds["ours"].append(
                timed(lambda run=run: subprocess.run(run, check=True, capture_output=True))
            )
            for processes in 0, cores:
                seconds[processes].append(result_of(child("chat", folder, f"{out}/peer", processes)))
                shutil.rmtree(f"{out}/peer")
    ours, alone, forked = map(statistics.median, seconds.values())
    times = f"{ours:.1f} s, against {alone:.1f} s, or {forked:.1f} s with num_proc"
    figure = f"{min(alone, forked) / ours:.2f}x: {times}"
    report(f"`tokenize --chat` on {CHATS:,} chats, against `datasets.map`", figure, "1.5x")


if __name__ == "__main__":
    peer(*sys.argv[1:]) if sys.argv[1:] else main()
