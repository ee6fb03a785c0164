#!/usr/bin/env python3
"""Compares gigatoken with `tokenizers` on random tokenizers and texts, with no help from samples.

Run it after an upgrade of either library, and after a change of `fast_rules`.
"""

import argparse
import collections
import random
import sys

import orjson

from tfshards._base.errors import Error
from tfshards._tokenizers import fast
from tfshards._tokenizers.fast_rules import LETTER_OF_BYTE, UnsupportedError
from tfshards._tokenizers.library import LibraryTokenizer

ATOMS = [*"aaabbAs'11.</>     \n\n\t\r▁é中😀\0\xa0ſ", "e\u0301", "<x>", "<0x41>", "<unk>", "'S"]
ATOMS += ["'ll", "'rE", *"の٣²ǅʰ\u3000\x85\x1c\u200b\u0323€"]
CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
SIGNS, CASED = r" ?[^\s\p{L}\p{N}]+", [f"{LEAD}{UPPER}*{LOWER}+", f"{LEAD}{UPPER}+{LOWER}*"]
# The regexes of Llama 3, Qwen2, Qwen3.5, GPT-4o, Mistral NeMo and DeepSeek V3.
SCHEMES = [
    [rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*{SPACES}"],
    [rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}|{SIGNS}[\r\n]*{SPACES}"],
    [CONTRACTIONS + "|" + LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + SPACES],
    [f"{CONTRACTIONS}?|".join([*CASED, rf"\p{{N}}{{1,3}}|{SIGNS}[\r\n/]*{SPACES}"])],
    ["|".join([*CASED, rf"\p{{N}}|{SIGNS}[\r\n/]*{SPACES}"])],
    [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?"
        "[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
]


def random_text(rng: random.Random, most: int) -> str:
    atoms = rng.choices(ATOMS, k=rng.randint(0, most))
    return "".join(atom * (rng.randint(2, 70) if rng.random() < 0.03 else 1) for atom in atoms)


def random_model(rng: random.Random, is_byte_level: bool) -> dict:
    if is_byte_level:
        tokens = list(LETTER_OF_BYTE.values())
        common = [LETTER_OF_BYTE[byte] for byte in "".join(ATOMS).encode()]
    else:
        common = list("aaabbAs'11.<>x▁▁▁▁▁\n\té")
        tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *dict.fromkeys(common)]
    if rng.random() < 0.2:
        tokens.remove(rng.choice(rng.choice([common, tokens[:64]])))
    common, merges = [each for each in common if each in tokens], {}
    if not is_byte_level and rng.random() < 0.1:
        common += [each for each in ("<0x00>", "<0xAD>", "<0x2F>") if each in tokens]
    for _ in range(rng.choice([5, 60, 400])):
        merges[pair := (rng.choice(common), rng.choice(common))] = None
        common.append("".join(pair))
    unmerged = [
        rng.choice(common[:40]) + rng.choice(common[:40]) for _ in range(rng.choice([0, 30]))
    ]
    pairs = rng.choice([list(merges), rng.sample(list(merges), len(merges))])
    tokens = list(dict.fromkeys(["<unk>", *tokens, *map("".join, pairs), *unmerged]))
    tokens = rng.choice([tokens, rng.sample(tokens, len(tokens))])
    return {
        "type": "BPE",
        "vocab": {token: n for n, token in enumerate(tokens)},
        "merges": pairs,
        "unk_token": rng.choice([None, "<unk>"]),
        "fuse_unk": rng.random() < 0.5,
        "byte_fallback": not is_byte_level,
        "ignore_merges": is_byte_level and rng.random() < 0.4,
    }


def random_steps(rng: random.Random, is_byte_level: bool) -> dict:
    if is_byte_level:
        last = {"type": "ByteLevel", "trim_offsets": False, "add_prefix_space": rng.random() < 0.2}
        words = {"type": "Split", "behavior": "Isolated", "invert": False}
        steps = [words | {"pattern": {"Regex": each}} for each in rng.choice(SCHEMES)]
        steps.append(last | {"use_regex": rng.random() < 0.1})
        splitter = rng.choice([last, {"type": "Sequence", "pretokenizers": steps}])
        return {"normalizer": rng.choice([None, {"type": "NFC"}]), "pre_tokenizer": splitter}
    if rng.random() < 0.5:
        scheme = rng.choice(["first", "always", "never"])
        splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}
        return {"pre_tokenizer": splitter | rng.choice([{}, {"split": False}, {"split": True}])}
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    both = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]}
    words = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}
    splitter = rng.choice([None, words | {"invert": False}])
    return {"normalizer": rng.choice([spaces, both]), "pre_tokenizer": splitter}


def random_tokenizer(rng: random.Random) -> dict:
    is_byte_level = rng.random() < 0.5
    model = random_model(rng, is_byte_level)
    texts = [rng.choice(["<x>", "<unk>", random_text(rng, 3)]) for _ in range(rng.randint(0, 4))]
    added = []
    for number, text in enumerate(dict.fromkeys(filter(None, texts)), len(model["vocab"])):
        flags = {name: rng.random() < 0.08 for name in ("single_word", "lstrip", "rstrip")}
        flags |= {name: rng.random() < 0.4 for name in ("normalized", "special")}
        added.append({"id": model["vocab"].get(text, number), "content": text, **flags})
    steps = random_steps(rng, is_byte_level)
    return {"version": "1.0", "model": model, "added_tokens": added, **steps}


def outcome(seed: int) -> str:
    rng = random.Random(seed)
    content = orjson.dumps(random_tokenizer(rng))
    try:
        reference = LibraryTokenizer(content, f"seed {seed}", match_special=rng.random() < 0.7)
    except Error:
        return "invalid"
    try:
        engine = fast.FastTokenizer(reference)
    except UnsupportedError:
        return "unsupported"
    for text in sorted((random_text(rng, rng.choice([3, 10, 200])) for _ in range(100)), key=len):
        if _ids(engine, text) != _ids(reference, text):
            text = _shortened(text, lambda text: _ids(engine, text) != _ids(reference, text))
            print(f"Seed {seed}, {text!r}: {_ids(engine, text)} against {_ids(reference, text)}")
            return "different"
    return "equal"


def _shortened(text: str, fails) -> str:
    for place in reversed(range(len(text))):
        if fails(shorter := text[:place] + text[place + 1 :]):
            text = shorter
    return text


def _ids(engine, text: str) -> list[int] | str:
    try:
        return engine.encode(text).tolist()
    except Error as error:
        return str(error)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    args = parser.parse_args()
    fast._FIRST_CHECKED_CHARS = fast._CHECKED_SHARE = 0
    outcomes = collections.Counter(
        map(outcome, range(args.first_seed, args.first_seed + args.count))
    )
    print(dict(outcomes))
    sys.exit("different" in outcomes)
