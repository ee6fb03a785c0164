"""Text whose documents say where they lie, and a tokenizer that is quick to load."""

import json
import random

WORDS = ["<eos>", "<unk>", *(f"w{n}" for n in range(200))]


def word_tokenizer(folder):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    description = {
        **dict.fromkeys(["normalizer", "post_processor", "decoder"]),
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<eos>", "special": True, **flags}],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {word: n for n, word in enumerate(WORDS)},
            "unk_token": "<unk>",
        },
    }
    (folder / "words.json").write_text(json.dumps(description))
    return {"tokenizer": folder / "words.json", "eos": "<eos>", "workers": 1}


def ids_of(text):
    return [*map(WORDS.index, text.split()), 0]


def write_lines(path, count, longest=30):
    """Returns the records of a new JSON Lines file. Each `id` is the file's name and the line."""
    rng = random.Random(path.name)
    records = [
        {
            "id": f"{path.name}:{n}",
            "text": " ".join(rng.choices(WORDS[2:], k=rng.randint(1, longest))),
        }
        for n in range(1, count + 1)
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return records
