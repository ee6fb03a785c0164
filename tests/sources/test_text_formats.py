"""Tokenizing tables, archives and their neighbours, and naming what cannot be taken."""

import csv
import gzip
import io
import json
import random
import re
from pathlib import Path

import h5py
import numpy as np
import pyarrow
import pytest
from warcio.warcwriter import WARCWriter

import tfshards
from tests.support.tables import (
    TABLES,
    as_arrow,
    as_csv,
    as_parquet,
    as_tar,
    as_zip,
    batches_of,
    save,
)
from tests.support.text import documents_of, gpt2_documents

TEXTS = [f'{n}: a "spring" tide; they say,\r\nin the Café\t{"so " * n}' for n in range(40)]
ROWS = [{"id": n, "text": text, "label": "x"} for n, text in enumerate(TEXTS)]
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


@pytest.fixture
def tokenize(tmp_path, out):
    def tokenize(files, **options):
        folder = save(tmp_path / "in", files)
        inputs = folder if len(files) > 1 else folder / next(iter(files))
        return tfshards.tokenize(inputs, out, **{"workers": 1, "overwrite": True, **options})

    return tokenize


def as_wet(texts):
    writer = WARCWriter(file := io.BytesIO(), gzip=True)
    writer.write_record(writer.create_warcinfo_record("a.wet", {"software": "none"}))
    for text in texts:
        content = io.BytesIO(text.encode())
        writer.write_record(writer.create_warc_record("urn:page", "conversion", payload=content))
    return file.getvalue()


@pytest.mark.parametrize("name", TABLES)
def test_every_table_gives_its_texts(name, tokenize, sizes, tmp_path):
    sizes(200, 700)
    content, expected = TABLES[name](ROWS), gpt2_documents(TEXTS)
    assert documents_of(tokenize({name: content})) == expected
    assert documents_of(tokenize({f"{name}.gz": gzip.compress(content)}, workers=2)) == expected


def test_a_file_is_known_by_its_first_bytes(tokenize):
    contents = [gzip.compress(TABLES["a.jsonl"](ROWS)), as_parquet(ROWS), as_arrow(ROWS)]
    files = {f"part-{n}": each for n, each in enumerate([*contents, as_wet(TEXTS)])}
    assert documents_of(tokenize(files)) == gpt2_documents(TEXTS) * 4


def test_views_and_tfrecord_features(tokenize, tmp_path):
    encoded = pyarrow.array([text.encode() for text in TEXTS], pyarrow.binary_view())
    data = tfshards.write(ROWS, tmp_path / "rows", workers=1)
    shard = Path(data.files[0]).read_bytes()
    files = {
        "a": as_parquet(pyarrow.table({"text": encoded})),
        "b": shard,
        "c": gzip.compress(shard),
    }
    assert documents_of(tokenize(files)) == gpt2_documents(TEXTS) * 3
    assert documents_of(tfshards.tokenize(data, tmp_path / "named")) == gpt2_documents(TEXTS)


@pytest.mark.parametrize("pack", [as_tar, lambda files: as_tar(files, "w:xz"), as_zip])
def test_an_archive_is_read_as_its_folder_is(pack, tokenize):
    inner = {"d/a.txt": b"one", "d/b.jsonl.gz": gzip.compress(b'{"text": "two"}\n'), ".x": b"no"}
    data = tokenize({"all": pack(inner | {"e.zip": as_zip({"f.txt": b"three"})})})
    assert documents_of(data) == gpt2_documents(["one", "two", "three"])
    assert data.manifest["skipped"] == {"hidden_files": 1}
    with pytest.raises(tfshards.InputError, match=r"member b\.png: it is an image"):
        tokenize({"all": pack({"a.txt": b"one", "b.png": b"\x89PNG\r\n\x1a\n"})})


def test_what_lies_beside_data_is_counted(tokenize):
    state = json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]})
    files = {"data-00000-of-00001.arrow": as_arrow(ROWS), "cache-1.arrow": as_arrow(ROWS)}
    extras = {"state.json": state, "dataset_info.json": "{}", "README.md": "# A", "_SUCCESS": ""}
    data = tokenize(files | extras | {"LICENSE": "Free"})
    assert documents_of(data) == gpt2_documents(TEXTS)
    assert data.manifest["skipped"] == {"other_files": 6}


def test_source_code_stays_plain_text(tokenize, messages):
    files = {"README.md": "# A tool", "a.py": "print(1)\n" * 9, "b.csv": "x,y\n1,2\n"}
    data = tokenize(files)
    assert documents_of(data) == gpt2_documents(files.values())
    assert 'no "text" column' in data.manifest["warnings"][0]
    with pytest.raises(tfshards.InputError, match="--input_format=text"):
        tokenize({"b.csv": files["b.csv"]})
    forced = tokenize({"c.csv": "text\nall\n"}, input_format="text", text_key="body")
    assert documents_of(forced) == gpt2_documents(["text\nall\n"])
    assert any("--text_key has no effect" in each for each in messages)


def test_gaps_and_splits_of_a_glob_stay_in_the_manifest(tmp_path, out):
    names = ["train-00000-of-00003.txt", "train-00002-of-00003.txt", "test-00000-of-00001.txt"]
    folder = save(tmp_path / "in", dict.fromkeys(names, "a"))
    warnings = tfshards.tokenize(folder / "*", out, workers=1).manifest["warnings"]
    assert "test, train" in warnings[0] and "lacks number 1." in warnings[1]


@pytest.mark.parametrize(
    ("content", "message", "flags"),
    [
        ("Report\n\ntext,n\none,1\ntwo,2\n", "--header_line=3", {"header_line": 3}),
        ('text,n\n"one,1\ntwo,2\n', "--quoting=none", {"quoting": "none"}),
        ("text,n\none,1\ntwo,2,3\n", "line 3: it has 3 cells", {"bad_rows": "skip"}),
        ("Body,n\none,1\n", "--text_key=Body", {"text_key": "Body"}),
        ("text\nà\n".encode("latin-1"), "--text_encoding", {"text_encoding": "latin-1"}),
        ("text\nà\n".encode("utf-16"), "--text_encoding=utf-16", {"text_encoding": "utf-16"}),
    ],
)
def test_the_remedy_for_a_csv_works(content, message, flags, tokenize):
    with pytest.raises(tfshards.InputError, match=message):
        tokenize({"a.csv": content})
    assert tokenize({"a.csv": content}, **flags).num_documents


def hdf5():
    with h5py.File(file := io.BytesIO(), "w") as opened:
        opened["x"] = np.arange(8)
    return file.getvalue()


FOREIGN = {
    "Git LFS pointer": lambda: LFS,
    "Parquet": lambda: as_parquet(ROWS),
    "Arrow": lambda: as_arrow(ROWS),
    "ArrayRecord": lambda: b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f" + bytes(56),
    "HDF5": hdf5,
    "tar archive": lambda: as_tar({"a.txt": b"a"}),
    "zip archive": lambda: as_zip({"a.txt": b"a"}),
}
COMMANDS = {
    "tokenize": ({}, ["Parquet", "Arrow", "tar archive", "zip archive"]),
    "import_table": ({}, ["Parquet", "Arrow"]),
    "import_files": ({}, ["tar archive"]),
    "import_tokens": ({"dtype": "uint8"}, []),
    "import_hdf5": ({}, ["HDF5"]),
    "import_memmap": ({}, []),
    "adopt": ({}, []),
    "reshard": ({}, []),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_format_that_a_command_cannot_take_is_named(command, tmp_path, out):
    options, taken = COMMANDS[command]
    for what in FOREIGN.keys() - taken:
        path = save(tmp_path, {"data.bin": FOREIGN[what]()}) / "data.bin"
        with pytest.raises(tfshards.InputError, match=f"is an? {what}") as caught:
            getattr(tfshards, command)(path, out, **options)
        assert command.replace("_", "-") not in re.findall(r"tfshards ([\w-]+)", str(caught.value))


@pytest.mark.parametrize("name", ["a.json", "line.json", "a.csv", "a.arrow", "a.warc"])
def test_damaged_records_are_read_or_refused(name):
    format, rng, refused = name.rpartition(".")[2], random.Random(0), 0
    good = gzip.decompress(as_wet(TEXTS)) if format == "warc" else TABLES[name](ROWS)
    for _ in range(150):
        start, content = rng.randrange(len(good)), bytearray(good)
        content[start : start + rng.choice([1, 1, 9, 9999])] = rng.choice(
            [b"", b'"', b"\xff", b"["]
        )
        try:
            batches = list(batches_of(content, format, 64))
        except tfshards.InputError:
            refused += 1
            continue
        if format == "json":
            assert [each for batch in batches for each in batch.columns.records()] == json.loads(
                content
            )
    assert 30 < refused < 150


def test_a_csv_is_divided_as_pythons_csv_does():
    rng, quick = random.Random(0), 0
    atoms = ["a", "é", ",", '"', '""', "\n", "\r\n", "\r", " ", "\xa0", "x,y"]
    for _ in range(400):
        cells = ("".join(rng.choices(atoms, k=rng.randrange(4))) for _ in range(40))
        rows = [rng.sample([cell, "b" if rng.random() < 0.97 else ""], 2) for cell in cells]
        writer = csv.writer(file := io.StringIO(), lineterminator=rng.choice(["\n", "\r\n"]))
        writer.writerows([["x", "y"], ["1", "2"], *rows])
        text, at = file.getvalue(), rng.randrange(20, 200)
        text = text[:at] + rng.choice(["", "", "", *atoms]) + text[at:]
        reader, expected, line = csv.reader(io.StringIO(text, ""), strict=True), [], 1
        batches = batches_of(
            text.encode(),
            "csv",
            256,
            bad_rows="skip",
            delimiter=",",
            header_line=1,
            quoting="double",
            header_rows=1,
        )
        try:
            for row in reader:
                if "".join(row).strip() and row != ["x", "y"] and row[1:] and not any(row[2:]):
                    expected.append((line, *row[:2]))
                line = reader.line_num + 1
        except csv.Error:
            with pytest.raises(tfshards.InputError, match=f"line {line}: the row is broken"):
                list(batches)
            continue
        batches = list(batches)
        quick += any(isinstance(batch.columns.cells, bytes) for batch in batches)
        found = [zip(b.origins.rows, b.column("x"), b.column("y"), strict=True) for b in batches]
        assert [row for rows in found for row in rows] == expected
    assert quick > 50


def test_a_csv_from_a_pipe(run, out):
    run("tokenize", "-", "--input_format=csv", f"--out_dir={out}", stdin=as_csv(ROWS))
    assert documents_of(tfshards.open(out)) == gpt2_documents(TEXTS)
