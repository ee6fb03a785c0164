"""Each document's file and line, through everything that may happen to it."""

import csv
import gzip
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfshards
from tests.support.corpus import ids_of, word_tokenizer, write_lines
from tests.support.jobs import files_of
from tests.support.text import documents_of

RELEASED = Path(__file__).parents[1] / "fixtures/format-1"
SMALL = {"shard_tokens": 900, "record_tokens": 64}


@pytest.fixture
def words(tmp_path, sizes):
    sizes(300, 1500)
    return word_tokenizer(tmp_path) | SMALL


def origins_of(data):
    return [data.origin(n) for n in range(data.num_documents)]


def found_in(data):
    """Each document by its origin."""
    places = [(Path(each["file"]).name, each["row"]) for each in origins_of(data)]
    assert len(set(places)) == len(places)
    return dict(zip(places, documents_of(data), strict=True))


def with_gaps(path, records, newline="\n"):
    """Puts blank, empty and broken lines between records. Returns what each line should give."""
    lines, expected = [], {}
    for number, record in enumerate(records):
        lines += [[""], ['{"text": ""}'], ["{broken", ""], []][min(number % 9, 3)]
        lines.append(json.dumps(record | {"line": len(lines) + 1}))
        expected[path.name, len(lines)] = ids_of(record["text"])
    content = newline.join(lines).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return expected


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"workers": 2},
        {"runner": "beam", "beam_options": ["--direct_running_mode=in_memory"]},
    ],
    ids=["alone", "workers", "beam"],
)
def test_lines_with_gaps_in_many_tasks(how, words, tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    expected = {}
    for name, newline in [("a.jsonl", "\n"), ("b.jsonl.gz", "\n"), ("c.jsonl", "\r\n")]:
        expected |= with_gaps(folder / name, write_lines(tmp_path / name, 300, 90), newline)
    data = tfshards.tokenize(folder, out, bad_rows="skip", keep="line,id", **words | how)
    assert found_in(data) == expected
    assert all(each["line"] == each["row"] for each in origins_of(data))
    assert data.origin(0) == {
        "file": str(folder / "a.jsonl"),
        "row": 2,
        "line": 2,
        "id": "a.jsonl:1",
    }
    tfshards.verify(data)


def test_holdout_and_the_shards_bytes(words, tmp_path):
    expected = with_gaps(path := tmp_path / "a.jsonl", write_lines(tmp_path / "x", 400))
    options = {"bad_rows": "skip", "holdout": 0.3, **words}
    train, validation = (
        tfshards.tokenize(path, tmp_path / split, split=split, **options)
        for split in ("train", "validation")
    )
    assert found_in(train) | found_in(validation) == expected
    assert 80 < validation.num_documents == len(expected) - train.num_documents
    kept = tfshards.tokenize(path, tmp_path / "kept", keep=["id"], **options)
    assert kept.manifest["shards"] == train.manifest["shards"]
    assert kept.manifest["format_version"] == 1


@pytest.mark.parametrize("separator", ["\n", "\n\n", "<doc>"])
def test_text_with_a_separator(separator, words, tmp_path, out):
    texts = [each["text"] for each in write_lines(tmp_path / "x", 300, 150)]
    if separator != "\n":
        texts = [text.replace(" w1", "\nw1") for text in texts]
    content, expected = "", []
    for number, text in enumerate(texts):
        content += separator * (number % 5 == 4)
        expected.append(content.count("\n") + 1)
        content += text + separator
    (tmp_path / "a.txt").write_text(content)
    data = tfshards.tokenize(tmp_path / "a.txt", out, separator=separator, **words)
    assert [each["row"] for each in origins_of(data)] == expected


def test_tables_archives_and_iterables(words, tmp_path, out):
    records, folder = write_lines(tmp_path / "m.jsonl", 200), tmp_path / "in"
    folder.mkdir()
    pq.write_table(pa.Table.from_pylist(records), folder / "p.parquet", row_group_size=17)
    (folder / "j.json").write_text(json.dumps(records, indent=1))
    with (folder / "c.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *(each.values() for each in records)])
    with tarfile.open(folder / "t.tar", "w") as archive:
        archive.add(tmp_path / "m.jsonl", "m.jsonl")
    found = origins_of(tfshards.tokenize(folder, out, keep="id", **words))
    assert [each["id"] for each in found] == [each["id"] for each in records] * 4
    assert [each["row"] for each in found] == [*range(2, 202), *[*range(1, 201)] * 3]
    assert "t.tar" in found[-1]["file"] and found[-1]["file"].endswith("m.jsonl")
    data = tfshards.tokenize(iter(["w1", "", "w2"]), tmp_path / "strings", **words)
    assert origins_of(data) == [{"file": None, "row": 1}, {"file": None, "row": 3}]


def test_kept_values_stay_what_they_were(words, tmp_path, out, messages):
    values = [2**70 + 1, "née\n", None, {"a": [1.5]}, True]
    lines = [json.dumps({"text": "w1", "x": each}) for each in values] + ['{"text": "w2"}']
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    data = tfshards.tokenize(tmp_path / "a.jsonl", out, keep="x", **words)
    assert [each.get("x", "absent") for each in origins_of(data)] == [*values, "absent"]
    assert any('no "x"' in each for each in messages)
    with pytest.raises(tfshards.OptionError, match='cannot name "row"'):
        tfshards.tokenize(tmp_path / "a.jsonl", out, keep="row", **words)


@pytest.mark.parametrize("seed", [None, 4])
def test_origins_survive_reshard(seed, words, small_tasks, tmp_path, out):
    for name in "ab":
        write_lines(tmp_path / name / f"{name}.jsonl", 600)
    parts = [
        tfshards.tokenize(tmp_path / n, tmp_path / f"{n}-out", keep="id", **words) for n in "ab"
    ]
    data = tfshards.reshard(parts, out, seed=seed, shard_tokens=5000, record_tokens=50, workers=1)
    assert found_in(data) == found_in(parts[0]) | found_in(parts[1])
    before = origins_of(parts[0]) + origins_of(parts[1])
    assert sorted(map(str, origins_of(data))) == sorted(map(str, before))
    assert (origins_of(data) == before) == (seed is None)


def test_the_files_do_not_depend_on_the_tasks(words, sizes, tmp_path):
    write_lines(tmp_path / "a.jsonl", 900)
    tfshards.tokenize(tmp_path / "a.jsonl", tmp_path / "one", keep="id", **words)
    sizes(1 << 19, 1 << 22)
    tfshards.tokenize(tmp_path / "a.jsonl", tmp_path / "two", keep="id", **words)
    assert files_of(tmp_path / "one") == files_of(tmp_path / "two")


def test_document_at(words, tmp_path, out):
    records = write_lines(tmp_path / "a.jsonl", 60, 150)
    data = tfshards.tokenize(tmp_path / "a.jsonl", out, **words)
    owners = np.repeat(range(60), [len(ids_of(each["text"])) for each in records])
    assert [data.document_at(n) for n in range(0, data.num_tokens, 3)] == owners[::3].tolist()
    with pytest.raises(tfshards.RangeError):
        data.document_at(data.num_tokens)


def test_dolmas_ids(tmp_path, out):
    np.arange(9, dtype="u2").tofile(tmp_path / "a.npy")
    index = '0,4,first,"s3://b/x,y.jsonl",7\n4,9,second,s3://b/z.jsonl,1\n'
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(index.encode()))
    assert origins_of(tfshards.import_tokens(tmp_path / "a.npy", out, dtype="uint16")) == [
        {"file": "s3://b/x,y.jsonl", "row": 7, "id": "first"},
        {"file": "s3://b/z.jsonl", "row": 1, "id": "second"},
    ]


def test_a_released_dataset_has_none_and_damage_is_named(words, tmp_path, out):
    with pytest.raises(tfshards.DatasetError, match="has no origins"):
        tfshards.open(RELEASED / "tokens-list").origin(0)
    write_lines(tmp_path / "a.jsonl", 20)
    data = tfshards.tokenize(tmp_path / "a.jsonl", out, **words)
    content = (out / "origins-00000.bin").read_bytes()
    for place in range(0, len(content), 7):
        changed = content[:place] + bytes([content[place] ^ 64]) + content[place + 1 :]
        (out / "origins-00000.bin").write_bytes(changed)
        with pytest.raises(tfshards.DatasetError, match=r"origins-00000\.bin is damaged"):
            data.origin(3)
    with pytest.raises(tfshards.DatasetError, match=r"origins-00000\.bin is damaged"):
        tfshards.verify(data)


def test_a_large_file_after_an_archive(tmp_path, out, words):
    with tarfile.open(tmp_path / "0.tar", "w") as archive:
        write_lines(tmp_path / "member.jsonl", 3)
        archive.add(tmp_path / "member.jsonl", "member.jsonl")
        (tmp_path / "member.txt").write_text("w1\nw2")
        archive.add(tmp_path / "member.txt", "member.txt")
    (tmp_path / "0.tgz").write_bytes(gzip.compress((tmp_path / "0.tar").read_bytes()))
    write_lines(tmp_path / "a.jsonl", 200)
    data = tfshards.tokenize([tmp_path / "0.tgz", tmp_path / "a.jsonl"], out, **words)
    assert [each["row"] for each in origins_of(data)[4:]] == list(range(1, 201))
