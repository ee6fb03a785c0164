"""Conversations, a template, and what they must become, worked out without Jinja."""

import json

import numpy as np

import tfshards

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TAGGED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>\n{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = {"<|im_start|>": 256, "<|im_end|>": 257, "</s>": 258}
WORDS = ["yes", "no", "été", "中文", "a\nb", " ", "assistant", "<b>"]


def byte_tokenizer(folder, template=CHATML, **settings):
    """Each byte is its own id, so a test can say what the ids of any text are."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": n, "content": text, "special": True, **flags} for text, n in SPECIAL.items()]
    vocab = {f"<0x{n:02X}>": n for n in range(256)} | SPECIAL
    model = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}
    decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    nothing = dict.fromkeys(["normalizer", "pre_tokenizer", "post_processor"])
    description = {"version": "1.0", "added_tokens": added, "model": model, "decoder": decoder}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(description | nothing))
    config = {"eos_token": "</s>", "chat_template": template, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def talk(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]


def conversations(count, seed=0, words=6):
    rng = np.random.default_rng(seed)
    return [
        talk(*("".join(rng.choice(WORDS, rng.integers(1, words))) for _ in range(2 * turns)))
        for turns in rng.integers(1, 4, count)
    ]


def expected(messages, trained=None):
    """The ids and the mask under `CHATML`. `trained` has the numbers of the answers."""
    ids, mask = [], []
    for number, each in enumerate(messages):
        head, body = [256, *f"{each['role']}\n".encode()], [*each["content"].encode(), 257, 10]
        is_target = each["role"] == "assistant" if trained is None else number in trained
        ids, mask = ids + head + body, mask + [False] * len(head) + [is_target] * len(body)
    return ids, mask


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat_dataset(folder, talks, name="chat", **options):
    rows = ({"id": n, "messages": each} for n, each in enumerate(talks))
    tokenizer, path = byte_tokenizer(folder / "tokenizer"), folder / f"{name}.jsonl"
    options = {"tokenizer": tokenizer, "keep": "id", "workers": 1, **options}
    return tfshards.tokenize_chat(write_lines(path, rows), folder / name, **options)


def masked(data):
    numbers = range(data.num_documents)
    return [(data.document(n).tolist(), data.loss_mask(n).tolist()) for n in numbers]


def targets_of(data, number=0):
    """The text of each run of targets in a document of `byte_tokenizer`."""
    ids, mask = data.document(number), data.loss_mask(number)
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    pieces = {n: text.encode() for text, n in SPECIAL.items()}
    runs = (ids[start:stop].tolist() for start, stop in edges)
    return [b"".join(pieces.get(n) or bytes([n]) for n in run).decode() for run in runs]
