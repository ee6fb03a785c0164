"""The engines give the same datasets, whatever the tokenizer and the text."""

import importlib.metadata
import itertools
import json
import multiprocessing
import random
import sys

import gigatoken
import pytest

import tfshards
from tests.support.text import awkward_text, built_tokenizers, documents_of, one_shot
from tfshards._tokenizers import fast
from tfshards._tokenizers.fast_rules import LETTER_OF_BYTE

BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
NFC = {"type": "NFC"}
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MERGES = [list(pair) for pair in itertools.product("1ab'sĠĊĉ", repeat=2)]


@pytest.fixture
def encoded(monkeypatch):
    """The texts that gigatoken gets in this process. `auto` takes it for the smallest job."""
    monkeypatch.setattr(fast, "_PAYING_CHARS", 0)
    monkeypatch.setattr(fast, "_PAYING_CHARS_OF_QUICK", 0)
    encode, texts = gigatoken.Tokenizer.encode, []

    def spy(self, text):
        texts.append(text if isinstance(text, str) else text.decode())
        ids = encode(self, text).copy()
        if "wrong" in texts[-1]:
            ids[0] += 1
        return ids

    monkeypatch.setattr(gigatoken.Tokenizer, "encode", spy)
    return texts


def small(*added, model=(), **parts):
    tokens = [*LETTER_OF_BYTE.values(), *map("".join, MERGES)]
    bpe = {"type": "BPE", "vocab": {each: n for n, each in enumerate(tokens)}, "merges": MERGES}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {
        "version": "1.0",
        "model": bpe | dict(model),
        "added_tokens": [flags | {"id": n} | each for n, each in enumerate(added, len(tokens))],
        "pre_tokenizer": BYTES,
        **parts,
    }


def split(regex, *more):
    words = {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [*more, words, BYTES | {"use_regex": False}]}


def saved(description, folder):
    (path := folder / "t.json").write_text(json.dumps(description))
    return path


# gigatoken 0.10 loads each of these tokenizers, and gives the text other ids.
TRAPS = {
    "no regex": (small(pre_tokenizer=BYTES | {"use_regex": False}), "a b"),
    "digits": (
        small(pre_tokenizer=split(WORDS, {"type": "Digits", "individual_digits": True})),
        "11",
    ),
    "last spaces": (small(pre_tokenizer=split(WORDS.replace(r"\n]+|", r"\n]|"))), "a\n\t"),
    "a merge twice": (small(model={"merges": [["a", "b"], ["b", "s"], ["a", "b"]]}), "abs"),
    "word ends": (small(model={"end_of_word_suffix": "</w>"}), "ab ab"),
    "a wrong id": (small({"content": "<x>", "id": 999}), "a<x>"),
    "a single word": (small({"content": "<x>", "single_word": True}), "a<x>b"),
    "two passes": (small({"content": "a<x", "normalized": True}, {"content": "x>b"}), "a<x>b"),
    "a joined mark": (small({"content": "<x>", "normalized": True}, normalizer=NFC), "<x>\u0338"),
    "a token by NFC": (small({"content": "été"}, normalizer=NFC), "e\u0301te\u0301"),
    "a token by prefix": (
        small({"content": " abs"}, pre_tokenizer=BYTES | {"add_prefix_space": True}),
        "abs",
    ),
    "a new letter": (small(), "a\U000323b0's"),
}


@pytest.mark.parametrize("name", TRAPS)
def test_auto_is_exact_without_the_help_of_samples(name, encoded, monkeypatch, tmp_path, out):
    monkeypatch.setattr(fast, "_FIRST_CHECKED_CHARS", 0)
    description, text = TRAPS[name]
    path = saved(description, tmp_path)
    data = tfshards.tokenize(iter([text]), out, tokenizer=path, eos="none", workers=1)
    assert documents_of(data) == [one_shot(text, path)]


@pytest.mark.parametrize(
    ("name", "special_tokens"),
    [
        ("gpt2", "match"),
        ("EleutherAI/pythia-70m", "match"),
        ("EleutherAI/pythia-70m", "text"),
        ("prefix-on-everything", "text"),
        ("prefix-on-first", "match"),
    ],
)
def test_gigatoken_gives_the_same_ids(name, special_tokens, encoded, sizes, tmp_path, out):
    name = saved(built_tokenizers()[name], tmp_path) if name.startswith("prefix") else name
    rng = random.Random(2)
    texts = [awkward_text(rng, rng.choice([3, 100, 9000])) for _ in range(30)]
    sizes(block=1000, task=30_000)
    options = {"special_tokens": special_tokens, "eos": "none", "workers": 1}
    data = tfshards.tokenize(iter(texts), out, tokenizer=name, **options)
    assert documents_of(data) == [one_shot(text, name, special_tokens == "text") for text in texts]
    assert any("привет" in text for text in encoded)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("command", "options"),
    [
        (tfshards.tokenize, {"text_key": "prompt", "eos": "<e>"}),
        (tfshards.tokenize_chat, {"eos": "<e>"}),
        (tfshards.import_table, {"tokenize": ["prompt"]}),
    ],
)
def test_no_byte_shows_the_engine(command, options, encoded, tmp_path, messages):
    options = options | {"tokenizer": saved(small({"content": "<e>"}), tmp_path), "workers": 1}
    for name in ("first", "more", "wrong"):
        row = {"prompt": f"{name} ab's", "completion": " é 11"}
        (tmp_path / f"{name}.jsonl").write_text(f"{json.dumps(row)}\n" * 3)
    for name, engines in {"a": ["tokenizers"] * 3, "b": ["auto", "gigatoken", "auto"]}.items():
        for file, engine in zip(["first", "more", "wrong"], engines, strict=True):
            is_later = file != "first"
            given = tmp_path / f"{file}.jsonl", tmp_path / name
            command(*given, engine=engine, append=is_later, **options)
            command(*given, engine="tokenizers", append=is_later, **options)
            assert any(file in text for text in encoded) == (engine != "tokenizers")
    assert files_of(tmp_path / "a") == files_of(tmp_path / "b")
    assert sum("Starting again with --engine=tokenizers" in each for each in messages) == 1


@pytest.mark.parametrize("is_file", [False, True])
def test_a_late_disagreement_keeps_no_work(is_file, encoded, sizes, tmp_path, out):
    sizes(block=10_000, task=50_000)
    texts = ["so early " * 20_000, "so wrong " * 40_000]
    (file := tmp_path / "a.txt").write_text("\n".join(texts))
    options = {"tokenizer": saved(small(), tmp_path), "eos": "none", "workers": 1}
    options |= {"engine": "gigatoken", "separator": "\n"} if is_file else {}
    with pytest.raises(tfshards.InputError, match=r"disagree.* Use --engine=tokenizers"):
        tfshards.tokenize(file if is_file else iter(texts), out, **options)
    assert not out.exists()


def test_a_small_job_does_not_load_gigatoken(monkeypatch, out):
    monkeypatch.setattr(gigatoken.Tokenizer, "from_json", lambda _: pytest.fail("It was loaded."))
    assert tfshards.tokenize(iter(["a b " * 9999]), out, workers=1).num_documents == 1


@pytest.mark.parametrize("version", ["0.9.0", "0.10.0"])
def test_workers_do_without_a_fit_gigatoken(version, encoded, monkeypatch, tmp_path, out):
    def start(process, start=multiprocessing.process.BaseProcess.start):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "gigatoken", None if version == "0.10.0" else gigatoken)
            patch.setattr(importlib.metadata, "version", lambda _: version)
            start(process)

    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", start)
    path = saved(small(), tmp_path)
    data = tfshards.tokenize(iter(["wrong"]), out, tokenizer=path, eos="none", workers=2)
    assert documents_of(data) == [one_shot("wrong", path)]


def test_a_missing_extra_is_named(monkeypatch, out):
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    with pytest.raises(tfshards.Error, match=r"tfshards\[fast\]"):
        tfshards.tokenize(iter(["a"]), out, engine="gigatoken")
