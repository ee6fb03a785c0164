"""The index of fields, against a plain scan."""

import collections
import math
import pickle
import shutil

import numpy as np
import pytest

import tfshards
from tests.support.rows import DTYPES, assert_same_rows, random_rows
from tfshards import Field

ODD = "x'); DROP TABLE counts; --"


@pytest.fixture
def labelled(tmp_path):
    rows = [{"n": n, "label": n * n % 5, ODD: [ODD, "1", "", "é\0%"][n % 4]} for n in range(3000)]
    return tfshards.write(rows, tmp_path / "a?b#c%20", num_shards=3, index_fields=["label", ODD])


def plain(value):
    value = value if isinstance(value, str | bytes) else value.item()
    return math.nan if value != value else value


@pytest.mark.parametrize("store_as", ["list", "bytes"])
def test_every_dtype_against_a_scan(store_as, out, small_tasks, monkeypatch):
    monkeypatch.setattr("tfshards._sinks.field_index._NOTED_BYTES", 1000)
    monkeypatch.setattr("tfshards._sinks.row_steps._COPIED_BYTES", 2000)
    indexed = [dtype for dtype in DTYPES if "complex" not in dtype]
    schema = {name: Field(name) for name in indexed} | {"g": Field("int64", (-1, 900))}
    rng = np.random.default_rng(0)
    distinct = random_rows(rng, schema, 12)
    distinct[0] |= {"float32": np.float32("nan"), "float16": np.float16(-0.0)}
    distinct[1] |= {"float64": np.float64("inf"), "float16": np.float16(0.0)}
    options = {"index_fields": indexed, "seed": 1, "num_shards": 3, "store_as": store_as}
    data = tfshards.write(rng.choice(distinct, 60), out, schema=schema, **options)
    rows = list(data)
    for name in indexed:
        values = [plain(row[name]) for row in rows]
        assert data.counts(name) == collections.Counter(values)
        for row in distinct:
            expected = [n for n, value in enumerate(values) if value in [plain(row[name])]]
            assert data.where(name, row[name]).row_numbers().tolist() == expected


def test_pages_and_readers(labelled):
    rows = [row for row in labelled if row["label"] == 4]
    found = pickle.loads(pickle.dumps(labelled.where("label", 4)))
    assert_same_rows(found, rows)
    for page in (slice(490, 520), slice(1190, 2000), slice(None, None, -170), slice(9, 3)):
        assert found[page] == rows[page]
    assert (found[-1], found[0], len(found)) == (rows[-1], rows[0], 1200)
    with pytest.raises(IndexError):
        found[1200]
    shares = [tfshards.read(found, stride=3, offset=n, schema={"n": "int64"}) for n in range(3)]
    assert [row["n"] for share in shares for row in share.as_numpy_iterator()] == [
        row["n"] for row in rows
    ]
    assert list(tfshards.read(labelled.where("label", 2))) == []


def test_names_and_values_stay_text(labelled):
    assert labelled.counts(ODD) == {"": 750, "1": 750, ODD: 750, "é\0%": 750}
    assert [len(labelled.where(ODD, value)) for value in (ODD, "é", "%", "1")] == [750, 0, 0, 750]
    assert [len(labelled.where("label", v)) for v in (0.0, 0.5, 10**30, math.nan)] == [600, 0, 0, 0]


def test_the_command(labelled, call):
    assert "label: int64" in call("query", labelled.path).stdout
    counts = call("query", labelled.path, "--field=label", "--page_size=2").stdout
    assert counts.split()[2:6] == ["600", "0", "1,200", "1"] and "--page=1" in counts
    page = call("query", labelled.path, "--field=label", "--value=0", "--page=2", "--page_size=2")
    assert [line for line in page.stdout.split("\n") if line.startswith("n:")] == ["n: 20", "n: 25"]
    assert "600 rows with label = 0. This is page 2 of pages 0 to 299." in page.stdout
    assert len(tfshards.query(labelled, field=ODD, value="1")) == 20


def test_mistakes(labelled, out):
    for call, message in [
        (lambda: labelled.counts("n"), r'no index on "n" \(indexed: label'),
        (lambda: labelled.where("label", "1"), "is int64; got the str"),
        (lambda: labelled.where(ODD, 1), "is string; got the int"),
        (lambda: tfshards.query(labelled, field="label", value="one"), "holds numbers"),
        (lambda: tfshards.write([{"x": [1]}], out, index_fields=["x"]), "Only a single"),
    ]:
        with pytest.raises(tfshards.OptionError, match=message):
            call()


def test_the_index_is_one_of_the_datasets_files(labelled, tmp_path):
    copy = tfshards.reshard(labelled, tmp_path / "copy", seed=0)
    assert copy.counts("label") == labelled.counts("label")
    assert {row["label"] for row in copy.where("label", 4)} == {4}
    moved = tfshards.open(shutil.move(copy.path, tmp_path / "moved"))
    index = tmp_path / "moved/tfshards-fields.sqlite"
    index.write_bytes(index.read_bytes()[:5000])
    for call in (lambda: moved.counts("label"), lambda: tfshards.verify(moved)):
        with pytest.raises(tfshards.DatasetError, match=index.name):
            call()
    tfshards.reshard(labelled, moved, index_fields=[], overwrite=True)
    assert not index.exists()


def test_bytes_are_asked_for_as_the_counts_show_them(out):
    tfshards.write([{"x": b"\xff"}, {"x": b"a"}], out, index_fields=["x"])
    assert r"b'\xff'" in str(tfshards.query(out, field="x"))
    assert tfshards.query(out, field="x", value=r"b'\xff'") == [{"x": b"\xff"}]
    assert tfshards.query(out, field="x", value="a") == [{"x": b"a"}]
