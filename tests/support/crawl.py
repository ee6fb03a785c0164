"""Documents with kept fields, whose ids are their bytes."""

import random

import tfshards
from tests.support.chat import byte_tokenizer, write_lines

EOS = 258


def pages(count, first=0, longest=40):
    """Returns records with a `text`, a `lang`, a `url` that three share, and mostly a `score`."""
    found = []
    for number in range(first, first + count):
        rng = random.Random(number)
        text = f"{number} " + "".join(rng.choices("abcé ", k=rng.randint(0, longest)))
        found.append(
            {"text": text, "lang": rng.choice(["en", "de", "fr"]), "url": f"u{number // 3}"}
        )
        if number % 7:
            found[-1]["score"] = rng.randint(0, 100) / 100
    return found


def ids_of(record):
    return [*record["text"].encode(), EOS]


def crawl(folder, records, name="data", part="a", keep="lang,url,score", **options):
    """Writes or appends to a dataset of small records and shards."""
    path = write_lines(folder / f"{name}-{part}.jsonl", records)
    options = {"record_tokens": 64, "shard_tokens": 4000, "workers": 1, **options}
    tokenizer = byte_tokenizer(folder / "tokenizer")
    return tfshards.tokenize(path, folder / name, tokenizer=tokenizer, keep=keep, **options)


def numbers(selection):
    has_tokens = "document" in repr(selection).split(" of ")[1]
    return (selection.document_numbers() if has_tokens else selection.row_numbers()).tolist()
