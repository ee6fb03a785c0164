"""Awkward text, tokenizers of every family, and one-shot encoding as the oracle."""

import collections
import functools
import itertools
import json
import random
from pathlib import Path

import tokenizers
from huggingface_hub import hf_hub_download

EOT = 50256
HUB = [
    "gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/all-MiniLM-L6-v2",
    "EleutherAI/pythia-70m",
]
_PROSE = "the of and to in is that it's we'll DON'T tokenizer naïve Straße привет мир x_1 e\u0301"
_WORDS = _PROSE.split()
_ATOMS = [
    *"中文没有空格。日本語、テキスト",
    *[
        "😀",
        "👩‍👩‍👧",
        "🇩🇪",
        "\u00a0",
        "\u2028",
        "\ufb01",
        "\x00",
        "\x1c",
        '"',
        "...",
        "--",
        "3",
        "42",
    ],
    *["<|endoftext|>", "<|endof", "<mask>", "[SEP]", "</s>", "<s>", "<|im_end|>"],
    *[" ", " ", "  ", "\t", "\n", "\n", "\n\n"],
]


def awkward_text(rng, size):
    """Prose, other scripts and special tokens, with runs longer than a cut's window."""
    parts, length = [], 0
    while length < size:
        kind = rng.random()
        if kind < 0.55:
            part = " ".join(rng.choices(_WORDS, k=rng.randint(1, 12)))
        elif kind < 0.97:
            part = "".join(rng.choices(_ATOMS, k=rng.randint(1, 8)))
        elif kind < 0.98:
            part = "".join(rng.choices("中文没有空格日本語", k=rng.randint(300, 1500)))
        else:
            part = rng.choice([*" \na7.=😀", "ab", "the ", " \n"]) * rng.randint(50, 900)
        parts.append(part)
        length += len(part)
    return "".join(parts)


@functools.cache
def _oracle(name):
    path = name if Path(name).is_file() else hf_hub_download(name, "tokenizer.json")
    description = json.loads(Path(path).read_text("utf-8"))
    description["truncation"] = description["padding"] = None
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def one_shot(text, name="gpt2", special_as_text=False):
    tokenizer = _oracle(str(name))
    if hasattr(tokenizer, "decode_tokens"):
        options = {"encode_special_tokens": special_as_text}
    else:
        tokenizer.encode_special_tokens, options = special_as_text, {}
    return tokenizer.encode(text, add_special_tokens=False, **options).ids


def gpt2_documents(texts):
    return [[*one_shot(text), EOT] for text in texts]


def documents_of(data):
    """Cuts the records at their starts, which is far quicker than asking for each document."""
    count = data.num_documents
    if count < 10 or "num_padding" in data.manifest or "document_starts" not in data.schema:
        return [data.document(number).tolist() for number in range(count)]
    ids, starts = [], []
    for record in data:
        starts += [len(ids) + start for start in record["document_starts"].tolist()]
        ids += record[data.manifest["token_key"]].tolist()
    documents = [ids[start:stop] for start, stop in itertools.pairwise([*starts, len(ids)])]
    for number in (0, count // 2, count - 1):
        assert data.document(number).tolist() == documents[number]
    return documents


def _special(content, token_id):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": token_id, "content": content, "special": True, **flags}


@functools.cache
def _merges_across_spaces():
    """A small BPE, learnt with no regard for word boundaries."""
    text = awkward_text(random.Random(0), 6000).replace(" ", "▁") + "the▁" * 50
    symbols, merges = list(text), []
    for _ in range(120):
        pair = collections.Counter(itertools.pairwise(symbols)).most_common(1)[0][0]
        merges.append(list(pair))
        merged = []
        for symbol in symbols:
            if merged and (merged[-1], symbol) == pair:
                merged[-1] += symbol
            else:
                merged.append(symbol)
        symbols = merged
    pieces = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set(text))]
    vocab = {piece: n for n, piece in enumerate(dict.fromkeys(pieces + [a + b for a, b in merges]))}
    return {
        "type": "BPE",
        "vocab": vocab,
        "merges": merges,
        "unk_token": "<unk>",
        "byte_fallback": True,
    }


def _split(regex):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


def built_tokenizers():
    """Descriptions of the families that the hub tokenizers above do not cover."""
    gpt2 = json.loads(Path(hf_hub_download("gpt2", "tokenizer.json")).read_text("utf-8"))
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }

    def before_bytes(first):
        return {**gpt2, "pre_tokenizer": {"type": "Sequence", "pretokenizers": [first, byte_level]}}

    small = {
        **dict.fromkeys(["normalizer", "pre_tokenizer", "post_processor", "decoder"]),
        "version": "1.0",
        "added_tokens": [_special("</s>", 1)],
        "model": _merges_across_spaces(),
    }
    prefix = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    words = {word: n for n, word in enumerate(["<unk>", "</s>", *_WORDS])}
    return {
        "prefix-on-everything": {
            **small,
            "normalizer": {"type": "Sequence", "normalizers": prefix},
        },
        "prefix-on-first": {**small, "pre_tokenizer": metaspace},
        "prefix-space": {
            **gpt2,
            "pre_tokenizer": {**gpt2["pre_tokenizer"], "add_prefix_space": True},
        },
        "digit-groups": before_bytes(
            _split(
                r"'s|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
                r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
            )
        ),
        "quoted": before_bytes(_split(r'"[^"]*"|\w+')),
        "long-repeat": before_bytes(_split(r"\S{1,700}|\s")),
        "fixed-length": before_bytes({"type": "FixedLength", "length": 1000}),
        "one-word": {**small, "model": {"type": "WordLevel", "vocab": words, "unk_token": "<unk>"}},
    }
