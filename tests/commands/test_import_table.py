"""Tables to rows, with every value as it was."""

import datetime
import decimal
import json
import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfshards
from tests.support.jobs import files_of
from tests.support.tables import NESTED, TABLES, as_arrow, as_jsonl, plain_rows, save
from tests.support.text import one_shot
from tfshards._stages.columns import cells

ROWS = [
    {"id": 10**16 + n, "text": f'row "{n}",\r\nà; NA', "zip": f"{n:05}", "score": n / 7}
    for n in range(60)
]


@pytest.fixture
def table(tmp_path, out):
    def table(name, content, **options):
        path = save(tmp_path, {name: content}) / name
        return tfshards.import_table(path, out, **{"workers": 1, "overwrite": True, **options})

    return table


def described(data):
    return {name: str(field) for name, field in data.schema.items()}


@pytest.mark.parametrize("name", TABLES)
def test_every_format_gives_the_same_rows(name, table, sizes):
    sizes(200, 700)
    data = table(name, TABLES[name](ROWS), workers=2, num_shards=3)
    assert plain_rows(data) == ROWS
    assert described(data) == {"id": "int64", "text": "string", "zip": "string", "score": "float64"}


@pytest.mark.parametrize(
    ("column", "dtype", "values"),
    [
        ("1|-2| 3", "int64", [1, -2, 3]),
        ("1|18446744073709551615", "uint64", [1, 2**64 - 1]),
        ("1|2.50|1e-3|.5|-inf", "float64", [1, 2.5, 0.001, 0.5, -math.inf]),
        ("0.10000000000000001|1.000000000000000056e-01", "float64", [0.1, 0.1]),
        ("1,5|2|1,250", "float64", [1.5, 2, 1.25]),
        *[
            (text, "string", text.split("|"))
            for text in [
                *("501|00501", "1|+2", "1|NA", "1|1_000", "1|٣", "true|false", "nan|inf", "a||b"),
                *("-1|18446744073709551615", "1|18446744073709551616", "0.5|9007199254740993"),
                *("0.5|0.12345678901234567890123", "1|1e999", "1|1e-999", "1,000|2,500", "1,5|2.5"),
            ]
        ],
    ],
)
def test_cells_become_numbers_only_if_nothing_is_lost(column, dtype, values, table, sizes):
    sizes(1, 1)  # Each row is a batch, so no batch sees the whole column.
    data = table("a.csv", "n;x\n" + "".join(f"0;{cell}\n" for cell in column.split("|")))
    assert (str(data.schema["x"]), [row["x"] for row in plain_rows(data)]) == (dtype, values)


@settings(max_examples=100)
@given(st.lists(st.from_regex(r"-?[0-9]{1,18}(\.[0-9]{1,18})?", fullmatch=True), min_size=1))
def test_a_cell_that_counts_as_a_number_prints_as_itself(column):
    if {tag for tag, n in cells.tags_of(column, ",").items() if n} <= {"int", "float", "negative"}:
        for cell in column:
            digits = len(cell.partition(".")[2])
            assert cell == f"{float(cell):.{digits}f}" or decimal.Decimal(cell) == decimal.Decimal(
                repr(float(cell))
            )


@pytest.mark.parametrize(
    ("name", "content", "message", "dtype", "kept"),
    [
        ("a.jsonl", as_jsonl([{"x": 1}, {"x": "2"}, {"x": 3}]), "line 2: .* '2'", "string", "2"),
        ("a.jsonl", as_jsonl([{"x": 1}, {"x": True}, {"x": 3}]), "line 2: ", "string", "true"),
        ("a.jsonl", as_jsonl([{"x": 1}, {"x": [2]}, {"x": 3}]), "line 2: ", "json", "[2]"),
        (
            "a.jsonl",
            as_jsonl([{"x": 1}, {"x": 10**30}, {"x": 3}]),
            "line 2: ",
            "string",
            str(10**30),
        ),
    ],
    ids=range(4),
)
def test_a_misfit_is_named_and_each_remedy_works(name, content, message, dtype, kept, table):
    with pytest.raises(tfshards.InputError, match=f"{name}, {message}.*--dtype=x:{dtype}"):
        table(name, content)
    assert [row["x"] for row in table(name, content, dtype=f"x:{dtype}")] == ["1", kept, "3"]
    data = table(name, content, bad_rows="skip")
    assert ([row["x"] for row in data], data.manifest["skipped"]) == ([1, 3], {"bad_rows": 1})


@pytest.mark.parametrize("name", NESTED)
@pytest.mark.parametrize("size", [1, 10**6])
def test_lists_and_structs(name, size, table, sizes):
    sizes(size, 1000)
    rows = [
        {
            "ids": list(range(n % 3)),
            "meta": {"ok": n > 1, "deep": {"name": str(n)}},
            "boxes": [[n, 0.5]] * (n % 4),
            "answers": [{"text": "é", "at": n}] * (n // 3),
        }
        for n in range(8)
    ]
    data = table(name, NESTED[name](rows))
    assert described(data) == {
        "ids": "int64[-1]",
        "meta/ok": "bool",
        "meta/deep/name": "string",
        "boxes": "float64[-1, 2]",
        "answers/text": "string[-1]",
        "answers/at": "int64[-1]",
    }
    for found, row in zip(plain_rows(data), rows, strict=True):
        assert (found["ids"], found["boxes"]) == (row["ids"], row["boxes"])
        assert (found["meta/ok"], found["meta/deep/name"]) == (
            row["meta"]["ok"],
            row["meta"]["deep"]["name"],
        )
        assert found["answers/at"] == [each["at"] for each in row["answers"]]
    chosen = table(name, NESTED[name](rows), columns="meta/deep,ids")
    assert list(chosen.schema) == ["ids", "meta/deep/name"]
    rows[5]["boxes"] = [[1.5]]
    whole = table(name, NESTED[name](rows), dtype={"boxes": "json"})
    assert [json.loads(row["boxes"]) for row in whole] == [row["boxes"] for row in rows]


def test_arrows_own_types(table):
    columns = {
        "small": (pa.array([1, 2], pa.uint8()), "uint8", 2),
        "half": (pa.array(np.array([1, 0.5], "f2")), "float16", 0.5),
        "pair": (pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)), "float32[2]", [3, 4]),
        "class": (pa.array(["a", "b"]).dictionary_encode(), "string", "b"),
        "view": (pa.array([b"", b"\xff\0"], pa.binary_view()), "bytes", b"\xff\0"),
        "day": (pa.array([datetime.date(2020, 1, 2)] * 2), "string", "2020-01-02"),
        "time": (pa.array([0, 1], pa.timestamp("ns")), "string", "1970-01-01 00:00:00.000000001"),
        "wait": (pa.array([0, 5], pa.duration("ms")), "string", "5ms"),
        "price": (pa.array([decimal.Decimal("1.10")] * 2), "string", "1.10"),
        "image": (pa.array([{"bytes": b"\x89PNG", "path": None}] * 2), "bytes", b"\x89PNG"),
    }
    arrays = {name: each[0] for name, each in columns.items()}
    arrays["map"] = pa.array([[], [("k", 1)]], pa.map_(pa.string(), pa.int8()))
    data = table("a.arrow", as_arrow(pa.table(arrays)))
    in_map = {"map/key": (None, "string[-1]", ["k"]), "map/value": (None, "int8[-1]", [1])}
    assert described(data) == {name: each[1] for name, each in (columns | in_map).items()}
    assert plain_rows(data)[1] == {name: each[2] for name, each in (columns | in_map).items()}
    arrays["image"] = pa.array([{"bytes": b"", "path": None}, {"bytes": None, "path": "a.png"}])
    with pytest.raises(tfshards.InputError, match=r"row 2: .* has a file's path"):
        table("a.arrow", as_arrow(pa.table(arrays)))
    assert len(table("a.arrow", as_arrow(pa.table(arrays)), bad_rows="skip")) == 1


def test_a_row_of_totals_is_mentioned(table):
    data = table("a.csv", "id,zip,name\n1,00501,a\n2,94110,7\n3,10001,b\nTotal,,\n")
    assert data.manifest["noted"] == {"columns_kept_as_text": 1, "last_rows_called_total": 1}
    assert "--dtype=id:int64 finds them" in data.manifest["warnings"][0]


def test_a_given_dtype(table):
    content = "a,b,c,d\n007,0.1,TRUE,2.0\n300,1,false,3\n"
    data = table("a.csv", content, dtype=["a:int16", "b:float32", "c:bool", "d:int8"])
    assert plain_rows(data)[0] == {"a": 7, "b": np.float32(0.1), "c": True, "d": 2}
    for flag, message in [("a:uint8", 'line 3: "a" holds 300'), ("b:int64", "line 2: .*0.1")]:
        with pytest.raises(tfshards.InputError, match=message):
            table("a.csv", content, dtype=flag)
    with pytest.raises(tfshards.OptionError, match=r'no column "A".*mean "a"'):
        table("a.csv", content, dtype="A:int8")


@pytest.mark.parametrize(
    ("tokenizer", "before", "after"),
    [("gpt2", [], []), ("google-bert/bert-base-uncased", [101], [102])],
)
def test_tokenized_columns(tokenizer, before, after, table, tmp_path):
    rows = [{"source": text, "target": "12", "n": 1} for text in ("Hello there", "", "naïve\n")]
    data = table("a.csv", TABLES["a.csv"](rows), tokenize="source,target", tokenizer=tokenizer)
    for name in ("source", "target"):
        expected = [[*before, *one_shot(row[name], tokenizer), *after] for row in rows]
        assert [row[name] for row in plain_rows(data)] == expected
    copy = tfshards.reshard(data, tmp_path / "copy", workers=1)
    assert "hello there" in repr(tfshards.head(copy)).lower()


def test_holdout_goes_by_the_row_and_not_its_file(table):
    def ids(name, split, rows=ROWS, **options):
        data = table(
            name, TABLES[name](rows), holdout=0.3, holdout_key="all", split=split, **options
        )
        assert data.manifest["skipped"]["rows_of_the_other_split"] == len(ROWS) - len(data)
        return sorted(int(row["id"]) for row in data)

    held = ids("a.csv", "validation")
    assert 8 < len(held) < 30 and sorted(held + ids("a.csv", "train")) == [r["id"] for r in ROWS]
    assert held == ids("a.parquet", "validation", ROWS[::-1], tokenize="text", tokenizer="gpt2")


def test_several_files_and_any_number_of_workers(tmp_path, sizes):
    sizes(200, 700)
    files = {name: TABLES[name](ROWS) for name in ("a.csv", "a.jsonl", "a.parquet")}
    folder = save(tmp_path / "in", files | {"README.md": "# Card", "load.py": "pass"})
    for workers in (1, 3):
        data = tfshards.import_table(folder, tmp_path / str(workers), seed=1, workers=workers)
    assert sorted(row["id"] for row in data) == sorted(row["id"] for row in ROWS * 3)
    assert data.manifest["skipped"] == {"other_files": 2}
    assert files_of(tmp_path / "1") == files_of(tmp_path / "3")


def test_limits(table):
    with pytest.raises(tfshards.InputError, match="nested more than 32 deep"):
        table("a.jsonl", '{"a":' * 40 + "1" + "}" * 40)
    with pytest.raises(tfshards.InputError, match="over 10,000 fields"):
        table("a.jsonl", as_jsonl([dict.fromkeys(map(str, range(10_001)), 1)]))
    with pytest.raises(tfshards.InputError, match="no row to write, and 2 rows are bad"):
        table("a.csv", "a\n1.5\n2.5\n", dtype="a:int8", bad_rows="skip")


def test_the_command(call, tmp_path):
    save(tmp_path, {"a.csv": ",text,age,\n0,one,NA,\n1,two,3,\n"})
    done = call("import-table", "a.csv", "--tokenize=text", "--tokenizer=gpt2", "--out_dir=out")
    assert '"age" stays text' in done.stderr and "empty columns: 1" in done.stdout
    assert "text: 'two' (1 token)" in repr(tfshards.head(tmp_path / "out"))


def test_points_that_may_mark_thousands_stay_text(tmp_path, out):
    (tmp_path / "a.csv").write_text("price;weight;ratio\n1.000;3,5;1.125\n12;2,25;0.5\n")
    data = tfshards.import_table(tmp_path / "a.csv", out, workers=1)
    assert data[0] == {"price": "1.000", "weight": 3.5, "ratio": 1.125}
    assert "could mark decimals or thousands" in data.manifest["warnings"][0]
