"""Small chat tokenizers, and the ids and labels that plain Python expects of them."""

import json

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WITH_TOOLS = "{% if tools %}{{ tools | tojson }}\n{% endif %}" + CHATML
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
TEXT = "The tide's  turning,\n\n  isn't it? crème e\u0301 港口\u00a0 \u3000 x.\ny_z 12345 (a)\r\n b "
WORDS = "user assistant the tide ferry plum lantern harbour meadow copper thistle You are a helpful"


def said(*texts):
    """A chat in which the user and the assistant take turns."""
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def write_tokenizer(folder, kind="bytes", *, added=(), template=WITH_TOOLS):
    """Its merges run across every place at which it does not cut, so that a wrong cut changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    if kind == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    else:
        steps = [pre_tokenizers.Split(Regex(SPLIT), "isolated")] if kind == "split" else []
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "bytes"))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if kind == "split":
        tokenizer.normalizer = normalizers.NFC()
    special = list(dict.fromkeys(["<s>", "</s>", "<|im_start|>", "<|im_end|>", *added]))
    alphabet = [*pre_tokenizers.ByteLevel.alphabet(), "\n"]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT, WORDS], trainer)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return folder


def expected(folder, messages, tools=None, *, learnt=None):
    """The row that `WITH_TOOLS` gives. `learnt` has the places of the messages that get labels."""
    text, spans = json.dumps(tools) + "\n" if tools else "", []
    for place, message in enumerate(messages):
        text += f"<|im_start|>{message['role']}\n"
        calls = "".join(json.dumps(call["function"]) for call in message.get("tool_calls", ()))
        start, text = len(text), f"{text}{message.get('content', '')}{calls}<|im_end|>\n"
        if message["role"] == "assistant" and (learnt is None or place in learnt):
            spans.append((start, len(text)))
    found = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text)
    inside = [any(a < stop and b > start for start, stop in spans) for a, b in found.offsets]
    return {
        "input_ids": found.ids,
        "labels": [n if i else -100 for n, i in zip(found.ids, inside, strict=True)],
    }


def tokens(rows):
    return [{name: row[name] for name in ("input_ids", "labels")} for row in rows]


def write_config(path, datasets):
    """A server's config. Each name has a source, and the arguments of its Chat."""
    lines = []
    for name, (source, arguments) in datasets.items():
        chat = {"op": "Chat", "column": "messages", **arguments}
        spelt = ", ".join(
            f"{key} = {json.dumps(v, default=str, ensure_ascii=False)}" for key, v in chat.items()
        )
        lines.append(f'[datasets."{name}"]\nsource = "{source}"\nops = [{{{spelt}}}]\n')
    path.write_text("".join(lines))
    return path
