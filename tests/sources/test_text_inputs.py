"""Formats, compression, files as people save them, and bad input."""

import bz2
import gzip
import hashlib
import json
import lzma
import os
import random
import threading

import pyarrow
import pyarrow.parquet
import pytest

import tfshards
from tests.support.text import awkward_text, documents_of, gpt2_documents
from tfshards._inputs.compression import zstd

TEXTS = ["first line\nof the first", "Straße, 中文", "tab\there \u2028 too", "last"]
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}


def as_jsonl(texts, key="text"):
    return "".join(json.dumps({"id": 1, key: text}, ensure_ascii=False) + "\n" for text in texts)


@pytest.fixture
def tokenize(tmp_path, out):
    """Saves `content` under `name`, and tokenizes it."""

    def tokenize(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tfshards.tokenize(tmp_path / name, out, **{"workers": 1, **options})

    return tokenize


@pytest.fixture
def refused(tokenize, out):
    def refused(name, content, message, **options):
        with pytest.raises(tfshards.InputError, match=message):
            tokenize(name, content, **options)
        assert not (out / "manifest.json").exists()

    return refused


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("a.jsonl", lambda text: "\ufeff" + text),
        ("a.jsonl", lambda text: text.replace("\n", "\r\n")),
        ("a.jsonl", lambda text: text.replace("\n", "\r")),
        ("a.jsonl", lambda text: "\ufeff\n" + text.replace("\n", "\n \r\n\n")),
        ("a.jsonl", str.rstrip),
        ("A.JSONL", str),
        ("a.json", str),
        ("a.ndjson", lambda text: text.replace('"id": 1', f'"id": NaN, "big": {"9" * 5000}')),
    ],
)
def test_json_lines_as_people_save_them(name, change, tokenize):
    data = tokenize(name, change(as_jsonl(TEXTS)))
    assert documents_of(data) == gpt2_documents(TEXTS)
    assert data.manifest["skipped"] == {}


@pytest.mark.parametrize("seed", range(6))
def test_every_json_line_belongs_to_one_task(seed, sizes, tokenize):
    rng = random.Random(seed)
    texts = [awkward_text(rng, rng.choice([1, 1, 30, 900])) for _ in range(40)]
    sizes(block=rng.choice([1, 5, 300]), task=[7, 13, 24, 25, 200, 2000][seed])
    assert documents_of(
        tokenize("a.jsonl", as_jsonl(texts)[: -1 if seed % 2 else None])
    ) == gpt2_documents(texts)


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("task", [100, 1 << 20])
def test_compressed_files_of_several_members(suffix, task, sizes, tokenize):
    sizes(block=16, task=task)
    content = COMPRESSORS[suffix](as_jsonl(TEXTS).encode()) * 2
    data = tokenize(f"a.jsonl.{suffix.upper()}", content, workers=2)
    assert documents_of(data) == gpt2_documents(TEXTS * 2)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_damaged_compressed_files(suffix, refused):
    content = COMPRESSORS[suffix](awkward_text(random.Random(0), 5000).encode())
    refused(f"a.txt.{suffix}", content[:-9], "is cut short or is not")
    refused(
        f"b.txt.{suffix}", b"plain text, and long enough to have a header", "is cut short or is not"
    )


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_damaged_later_stream_and_an_empty_file(suffix, refused):
    first = COMPRESSORS[suffix](b"some text " * 50)
    refused(f"a.txt.{suffix}", first + b"?" + first[1:], "is cut short or is not")
    refused(f"a.txt.{suffix}", b"", "it is empty")


def test_padding_between_xz_streams(tokenize):
    content = (lzma.compress(b"one\n") + bytes(4)) * 2
    assert documents_of(tokenize("a.txt.xz", content, separator="\n")) == gpt2_documents(
        ["one"] * 2
    )


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1"])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_other_encodings_need_the_flag(encoding, name, tokenize, refused):
    text = "plain words\nand more" if "-16-" in encoding else "café au\nlait"
    content = (
        (as_jsonl([text]) if name == "a.jsonl" else text).replace("\n", "\r\n").encode(encoding)
    )
    refused(name, content, rf"{name}.*--text_encoding=")
    assert documents_of(tokenize(name, content, text_encoding=encoding)) == gpt2_documents([text])


def test_a_bad_byte_is_placed(sizes, refused):
    sizes(block=100, task=1000)
    refused("a.txt", "é ".encode() * 1500 + b"\xe9 rest", "byte 4,500 is 0xe9")


BAD_LINES = {
    '{"text": "unclosed': r"broken JSON \(Unterminated string",
    '{"content": "a", "id": 3}': r'no "text" key \(found: content, id\). Pass --text_key=content',
    '{"text": ["a"]}': '"text" is a list',
    '{"text": "\\ud83d"}': "half of a character",
    '["text"]': "a JSON array",
    "[" * 100_000: "nested more than",
}


@pytest.mark.parametrize("line", BAD_LINES, ids=range(len(BAD_LINES)))
@pytest.mark.parametrize("task", [50, 1 << 20])
def test_a_bad_line_is_placed_or_counted(line, task, sizes, tokenize, refused):
    sizes(block=1000, task=max(task, len(line) // 10))
    content = as_jsonl(TEXTS) + "\n" + line + "\n" + as_jsonl(["", "after"])
    refused(
        "a.jsonl", content, rf"a\.jsonl, line 6: .*{BAD_LINES[line]}.*--bad_rows=skip", workers=2
    )
    data = tokenize("a.jsonl", content, bad_rows="skip")
    assert documents_of(data) == gpt2_documents([*TEXTS, "after"])
    assert data.manifest["skipped"] == {"bad_rows": 1, "empty_documents": 1}


def test_a_null_text_is_counted_like_an_empty_one(tokenize):
    data = tokenize("a.jsonl", as_jsonl([None, "", "after"]))
    assert documents_of(data) == gpt2_documents(["after"])
    assert data.manifest["skipped"] == {"empty_documents": 1, "null_texts": 1}


def test_skipping_every_row_is_an_error(refused):
    refused("a.jsonl", as_jsonl(TEXTS, "body"), "4 rows are bad.*--text_key=body", bad_rows="skip")


def test_a_line_past_the_limit_is_refused(monkeypatch, sizes, refused):
    monkeypatch.setattr("tfshards._sources.records.options.MAX_RECORD", 1000)
    sizes(block=100, task=400)
    refused("a.jsonl", as_jsonl(["a", "b" * 2000]), "line 2: the line is longer than 1,000 bytes")


def test_mutated_json_lines_agree_with_the_json_module(tokenize):
    rng, lines, expected = random.Random(0), [], []
    for _ in range(3000):
        line = bytearray(
            json.dumps({"n": [1.5, {}], "text": 'é"\\x'}, ensure_ascii=rng.random() < 0.5).encode()
        )
        line[rng.randrange(len(line))] = rng.choice(b'"\\{}[],:u0 \xff\xc3ex')
        lines.append(bytes(line))
        try:
            expected.append(json.loads(line.decode())["text"].encode().decode())
        except (ValueError, KeyError):
            continue
    data = tokenize("a.jsonl", b"\n".join(lines), bad_rows="skip")
    assert data.tokens().tolist() == [i for ids in gpt2_documents(expected) for i in ids]
    assert data.manifest["skipped"] == {"bad_rows": 3000 - len(expected)}


def as_parquet(columns, **options):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink, **options)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("kind", [pyarrow.string(), pyarrow.large_string(), pyarrow.binary()])
@pytest.mark.parametrize("task", [300, 1 << 20])
def test_parquet(kind, task, sizes, tokenize):
    sizes(block=100, task=task)
    texts = [f"{text} {n}" for n in range(10) for text in TEXTS]
    content = as_parquet(
        {"n": range(40), "body": pyarrow.array(texts).cast(kind)}, row_group_size=7
    )
    assert documents_of(
        tokenize("a.Parquet", content, text_key="body", workers=2)
    ) == gpt2_documents(texts)


def test_bad_parquet(tokenize, refused):
    content = as_parquet({"n": [1, 2, 3], "text": ["a", "b", None]}, row_group_size=2)
    refused("a.parquet", content, r'no "body" column \(found: n, text\)', text_key="body")
    refused("a.parquet", content, 'column "n" holds int64', text_key="n")
    refused("a.parquet", content[:-20], "not a whole Parquet file")
    twice = pyarrow.Table.from_arrays([["a"], ["b"]], ["text", "text"])
    refused("a.parquet", as_parquet(twice), "several columns")
    refused("a.parquet", b"", "not a whole Parquet file")
    assert tokenize("a.parquet", content).manifest["skipped"] == {"null_texts": 1}


def test_an_empty_input_gives_an_empty_dataset(tokenize):
    data = tokenize("a.txt", "")
    assert (len(data), data.num_tokens, data.manifest["skipped"]) == (0, 0, {"empty_documents": 1})


def test_a_named_pipe(tmp_path, out):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(as_jsonl(TEXTS).encode(),), daemon=True).start()
    assert documents_of(tfshards.tokenize(pipe, out)) == gpt2_documents(TEXTS)


def test_iterables(tmp_path, out):
    with pytest.raises(tfshards.InputError, match=r"iter\(texts\)"):
        tfshards.tokenize(["two words", "x " * 5000], out)
    with pytest.raises(tfshards.InputError, match="item 1: it is bytes, not text"):
        tfshards.tokenize(iter(["a", b"b"]), out)
    for name in "ba":
        (tmp_path / f"{name}.txt").write_text(name)
    assert documents_of(tfshards.tokenize(tmp_path.glob("*.txt"), out)) == gpt2_documents("ab")


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_holdout_follows_the_documented_hash(name, sizes, tmp_path):
    rng, start = random.Random(0), "same start " * 8000
    texts = [f"document {rng.randrange(150)}" for _ in range(400)] + [start + end for end in "abcd"]
    rng.shuffle(texts)
    (tmp_path / name).write_text(as_jsonl(texts) if name == "a.jsonl" else "\n".join(texts))
    sizes(block=900, task=2000)

    def is_validation(text):
        return (
            int(hashlib.sha256(text.replace(" ", "")[:65536].encode()).hexdigest()[:16], 16)
            < 0.3 * 2**64
        )

    for split in ("train", "validation"):
        data = tfshards.tokenize(
            tmp_path / name, tmp_path / split, separator="\n", holdout=0.3, split=split
        )
        expected = [text for text in texts if is_validation(text) == (split == "validation")]
        assert documents_of(data) == gpt2_documents(expected)
        assert data.manifest["skipped"] == {"documents_of_the_other_split": 404 - len(expected)}
        assert 70 < len(expected) < 334


@pytest.mark.parametrize(
    "options",
    [
        {"holdout": 1.5},
        {"holdout": float("nan")},
        {"split": "validation"},
        {"holdout": 0.1, "split": "test"},
        {"separator": ""},
        {"text_encoding": "klingon"},
        {"text_encoding": "hex"},
        {"shard_tokens": 0},
        {"record_tokens": 2.5},
        {"workers": 0},
        {"store_as": "raw"},
        {"bad_rows": "ignore"},
        {"special_tokens": "no"},
        {"engine": "fast"},
    ],
)
def test_bad_options_are_named(options, out):
    with pytest.raises(tfshards.OptionError, match=list(options)[-1]):
        tfshards.tokenize(iter(["a"]), out, **options)
