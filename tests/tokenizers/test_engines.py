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
from tfshards._tokenizers import fast, library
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
        if "panic" in texts[-1]:
            raise type("PanicException", (BaseException,), {})("index out of bounds")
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


def with_bytes(*merges, without=None):
    tokens = ["<unk>", *"▁abA", *(f"<0x{byte:02X}>" for byte in range(256) if byte != without)]
    vocab = {each: n for n, each in enumerate([*tokens, *map("".join, merges)])}
    model = {"vocab": vocab, "merges": merges, "byte_fallback": True, "unk_token": "<unk>"}
    return small(model=model, pre_tokenizer={"type": "Metaspace", "replacement": "▁"})


def as_file(texts, folder):
    (path := folder / "texts.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in texts))
    return path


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
    "a missing byte": (with_bytes(without=0), "a\0b"),
    "merged bytes": (with_bytes(["<0x41>", "b"]), "Ab"),
    "a new letter": (small(), "a\U000323b0's"),
}


@pytest.mark.parametrize("name", TRAPS)
def test_auto_is_exact_without_the_help_of_samples(name, encoded, monkeypatch, tmp_path, out):
    monkeypatch.setattr(fast, "_FIRST_CHECKED_CHARS", 0)
    description, text = TRAPS[name]
    path = saved(description, tmp_path)
    if name == "a missing byte" and library.IS_V1:
        pytest.skip("tokenizers 1.x does not load this tokenizer.")
    data = tfshards.tokenize(as_file([text], tmp_path), out, tokenizer=path, eos="none", workers=1)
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
    data = tfshards.tokenize(as_file(texts, tmp_path), out, tokenizer=name, **options)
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
            for each in (engine, "tokenizers"):
                paths = tmp_path.glob(f"{file}.jsonl")
                command(paths, tmp_path / name, engine=each, append=is_later, **options)
            assert any(file in text for text in encoded) == (engine != "tokenizers")
    assert files_of(tmp_path / "a") == files_of(tmp_path / "b")
    assert sum("Starting again with --engine=tokenizers" in each for each in messages) == 1


@pytest.mark.parametrize(("word", "problem"), [("wrong", "disagree"), ("panic", "failed")])
def test_a_late_fault_keeps_no_work(word, problem, encoded, sizes, tmp_path, out, messages):
    sizes(block=10_000, task=50_000)
    texts = ["so early " * 20_000, f"so {word} " * 40_000]
    file, path = as_file(texts, tmp_path), saved(small(), tmp_path)
    options = {"tokenizer": path, "eos": "none", "workers": 2}
    with pytest.raises(tfshards.InputError, match=rf"{problem}.* Use --engine=tokenizers"):
        tfshards.tokenize(file, out, engine="gigatoken", **options)
    assert not out.exists()
    data = tfshards.tokenize(file, out, **options)
    assert documents_of(data) == [one_shot(text, path) for text in texts]
    assert any("Starting again" in each for each in messages)


def test_auto_gives_gigatoken_nothing_that_cannot_be_read_again(encoded, tmp_path, out):
    path = saved(small(), tmp_path)
    data = tfshards.tokenize(iter(["wrong"]), out, tokenizer=path, eos="none", workers=1)
    assert (documents_of(data), encoded) == ([one_shot("wrong", path)], [])


def test_a_small_job_does_not_load_gigatoken(monkeypatch, tmp_path, out):
    monkeypatch.setattr(gigatoken.Tokenizer, "from_json", lambda _: pytest.fail("It was loaded."))
    assert tfshards.tokenize(as_file(["a b " * 9999], tmp_path), out, workers=1).num_documents == 1


@pytest.mark.parametrize("version", ["0.9.0", "0.10.0"])
def test_workers_do_without_a_fit_gigatoken(version, encoded, monkeypatch, tmp_path, out):
    def start(process, start=multiprocessing.process.BaseProcess.start):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "gigatoken", None if version == "0.10.0" else gigatoken)
            patch.setattr(importlib.metadata, "version", lambda _: version)
            start(process)

    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", start)
    path, file = saved(small(), tmp_path), as_file(["wrong"], tmp_path)
    data = tfshards.tokenize(file, out, tokenizer=path, eos="none", workers=2)
    assert documents_of(data) == [one_shot("wrong", path)]


def test_a_missing_extra_is_named(monkeypatch, out):
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    with pytest.raises(tfshards.Error, match=r"tfshards\[fast\]"):
        tfshards.tokenize(iter(["a"]), out, engine="gigatoken")
