"""Nulls, uneven lists and maps, into fields and back."""

import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfshards
from tests.support.arrow_tables import random_table
from tests.support.tables import NESTED, TABLES, as_arrow, as_jsonl, as_parquet, plain_rows, save
from tests.support.text import one_shot

FORMATS = ["a.csv", "a.jsonl", "a.parquet", "a.arrow"]
BERT = "google-bert/bert-base-uncased"


@pytest.fixture
def table(tmp_path, out):
    def table(name, content, **options):
        content = (
            TABLES[f"a.{name.partition('.')[2]}"](content) if type(content) is list else content
        )
        options = {"workers": 1, "overwrite": not options.get("append"), **options}
        return tfshards.import_table(save(tmp_path, {name: content}) / name, out, **options)

    return table


@pytest.fixture
def exported(tmp_path):
    def exported(data):
        files = tfshards.export(data, tmp_path / "p", to="parquet", workers=1, overwrite=True)
        return pa.concat_tables(map(pq.read_table, files))

    return exported


def column(data, name):
    return [row[name] for row in plain_rows(data)]


def survives(table, name):
    """Whether pyarrow itself reads back the column that it has written."""
    one = table.select([name])
    try:
        return pq.ParquetFile(io.BytesIO(as_parquet(one))).read().equals(one)
    except pa.ArrowException:
        return False


@pytest.mark.parametrize("seed", range(6))
def test_any_table_comes_back_equal(seed, table, exported, sizes):
    sizes(10_000, 10**6)
    original = random_table(random.Random(seed), columns=40, rows=20)
    original = original.select([n for n in original.column_names if survives(original, n)])
    assert original.num_columns > 20
    name, write = ("a.arrow", as_arrow) if seed % 2 else ("a.parquet", as_parquet)
    found = exported(table(name, write(original)))
    assert found.schema == original.schema
    for each in original.column_names:
        assert found[each].equals(original[each]), original[each].type


@pytest.mark.parametrize("name", FORMATS)
def test_a_late_null_makes_its_column_optional_or_is_filled(name, table, sizes, exported):
    sizes(50, 100)
    rows = [{"n": n, "age": None if n == 28 else n} for n in range(30)]
    data = table(name, rows)
    assert plain_rows(data) == [{"n": n, "age": [] if n == 28 else [n]} for n in range(30)]
    assert data.manifest["noted"] == {'nulls in "age"': 1}
    assert exported(data).to_pylist() == rows
    data = table(name, rows, fill="age:-1")
    assert column(data, "age") == [*range(28), -1, 29]
    assert data.manifest["noted"] == {'filled nulls in "age"': 1}
    with pytest.raises(tfshards.OptionError, match=r"cannot put '0.5'.*--dtype=age:float64"):
        table(name, rows, fill={"age": 0.5})
    assert table(name, rows, fill={"age": 0.5}, dtype="age:float64")[28]["age"] == 0.5
    with pytest.raises(tfshards.OptionError, match='no column "Age"'):
        table(name, rows, fill="Age:0")
    with pytest.raises(tfshards.OptionError, match="each a --fill of its own"):
        table(name, rows, fill="age:0,n:0", dtype="age:string")


def test_parquet_without_statistics(table, tmp_path):
    pq.write_table(pa.table({"a": [1, None], "b": [1, 2]}), tmp_path / "x", write_statistics=False)
    data = table("a.parquet", (tmp_path / "x").read_bytes())
    assert plain_rows(data) == [{"a": [1], "b": 1}, {"a": [], "b": 2}]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow"])
def test_the_fields_of_nested_nulls(name, table, sizes, exported):
    sizes(1, 1000)
    rows = [
        {"ids": None, "gaps": [1, None, 3], "spans": [[1, 2], [3]], "meta": None, "no": None},
        {"ids": [], "gaps": [], "spans": [[]], "meta": {"a": 1, "b": "x"}, "no": None},
        {"ids": [4, 5], "gaps": [6], "spans": [], "meta": {"a": 2, "b": None}, "no": None},
    ]
    data = table(name, rows)
    assert {key: column(data, key) for key in data.schema} == {
        "ids/ragged_flat_values": [[], [], [4, 5]],
        "ids/ragged_row_lengths_0": [[], [0], [2]],
        "gaps/ragged_flat_values": [[1, 3], [], [6]],
        "gaps/ragged_row_lengths_0": [[1, 0, 1], [], [1]],
        "spans/ragged_flat_values": [[1, 2, 3], [], []],
        "spans/ragged_row_lengths_0": [[2, 1], [0], []],
        "meta/a": [[], [1], [2]],
        "meta/b/ragged_flat_values": [[], ["x"], []],
        "meta/b/ragged_row_lengths_0": [[], [1], [0]],
        "no": [[], [], []],
    }
    assert exported(data).to_pylist() == rows
    fill = ["ids:[]", "gaps:-1", "meta/a:0", "no:7"]
    data = table(name, rows, fill=fill, columns="ids,gaps,meta,no")
    assert plain_rows(data)[0] == {
        "ids": [],
        "gaps": [1, -1, 3],
        "meta/a": 0,
        "meta/b": [],
        "no": 7,
    }


def test_a_missing_key_is_a_null_and_a_files_missing_column_is_not(tmp_path, out, table, sizes):
    sizes(1, 1)
    rows = [{"a": 1, "m": {}}, {"m": {"k": 2}, "raw": [3]}, {"a": 4, "m": {}}]
    assert plain_rows(table("a.jsonl", rows, dtype="raw:json")) == [
        {"a": [1], "m/k": [], "raw": "null"},
        {"a": [], "m/k": [2], "raw": "[3]"},
        {"a": [4], "m/k": [], "raw": "null"},
    ]
    files = {"a.csv": "n,label\n1,5\n", "b.parquet": as_parquet([{"n": None}, {"n": 2}])}
    folder = save(tmp_path / "in", files)
    with pytest.raises(tfshards.InputError, match=r'row 1: "label" is missing.*--optional=label'):
        tfshards.import_table(folder, tmp_path / "both", workers=1)
    data = tfshards.import_table(folder, tmp_path / "both", workers=1, optional="label")
    assert (column(data, "n"), column(data, "label")) == ([[1], [], [2]], [[5], [], []])


def test_a_split_without_labels_gets_the_same_fields(table):
    flags = {"optional": "label", "dtype": "label:int64"}
    schema = table("train.csv", "n,label\n1,5\n", **flags).schema
    data = table("test.csv", "n\n2\n", **flags)
    assert (data.schema, plain_rows(data)) == (schema, [{"n": 2, "label": []}])


def test_an_optional_field_can_be_tokenized(table, tmp_path):
    rows = table("a.jsonl", [{"text": None}, {"text": "Hi"}])
    data = tfshards.tokenize(rows, tmp_path / "tokens", workers=1)
    assert (data.num_documents, data.manifest["skipped"]) == (1, {"null_texts": 1})


def test_objects_whose_keys_are_data(table):
    rows = [{"counts": {f"word {n}": n}} for n in range(1001)]
    with pytest.raises(tfshards.InputError, match=r"1,001 different keys.*--dtype=counts:json"):
        table("a.jsonl", rows)
    assert json.loads(table("a.jsonl", rows, dtype="counts:json")[5]["counts"]) == {"word 5": 5}


def test_cells_that_are_null(table):
    content = "age,city,day\n31,Oslo,1\nNA,,\n ,NA,3\n"
    data = table("a.csv", content)
    assert plain_rows(data)[1] == {"age": "NA", "city": "", "day": []}
    assert "--dtype=age:int64 reads those as nulls" in data.manifest["warnings"][0]
    data = table("a.csv", content, dtype="age:int64", fill="city:at 12:00")
    assert column(data, "age") == [[31], [], []]
    assert column(data, "city") == ["Oslo", "at 12:00", "NA"]
    assert column(table("a.csv", content, optional="city"), "city") == [["Oslo"], [], ["NA"]]


@pytest.mark.parametrize("name", FORMATS)
def test_both_splits_get_one_schema_and_count_their_own_nulls(name, table):
    rows, found = [{"n": n, "age": n or None} for n in range(20)], []
    for split in ("train", "validation"):
        data = table(name, rows, holdout=0.5, holdout_key="all", split=split)
        assert str(data.schema["age"]) == "int64[-1]"
        assert sum(data.manifest["noted"].values()) == column(data, "age").count([])
        found += column(data, "n")
    assert sorted(found) == list(range(20))


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_appends(ending, table, exported):
    first, second = [{"n": 1, "age": 31}], [{"n": 2, "age": None}]
    table(f"a.{ending}", first)
    with pytest.raises(tfshards.InputError, match=r'"age" is null.*--fill=age:.*--optional'):
        table(f"b.{ending}", second, append=True)
    assert column(table(f"b.{ending}", second, append=True, fill="age:0"), "age") == [31, 0]
    table(f"a.{ending}", first, optional="age")
    table(f"b.{ending}", second, append=True)
    data = table(f"c.{ending}", third := [{"n": 3, "age": 47}], append=True)
    assert exported(data).to_pylist() == first + second + third


def test_an_append_keeps_the_nesting(table, exported):
    rows = [{"s": [[1], [2, 3]], "v": None, "box": [[1, 2]]}, {"s": [], "v": 1, "box": []}]
    table("a.jsonl", rows)
    data = table("b.jsonl", [{"s": [[4]], "box": []}], append=True)
    assert exported(data).to_pylist() == [*rows, {"s": [[4]], "v": None, "box": []}]
    for row, message in [({"v": [1]}, "is not one value"), ({"box": [[1]]}, "not 2 long")]:
        with pytest.raises(tfshards.InputError, match=message):
            table("c.jsonl", [rows[0] | row], append=True)


def test_lists_in_a_list_of_fixed_size(table):
    def lists(*values):
        return as_parquet(pa.table({"a": pa.array(values, pa.list_(pa.list_(pa.int8()), 2))}))

    assert column(table("b.parquet", lists([[1, 2], [3]])), "a/ragged_row_lengths_0") == [[2, 1]]
    assert str(table("a.parquet", lists([[1], [2]], [[], []])).schema["a"]) == "int8[2, -1]"
    with pytest.raises(tfshards.InputError, match=r"row 1.* lists of different lengths"):
        table("b.parquet", lists([[1, 2], [3]]), append=True)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_null_text_has_no_ids(name, table, exported):
    rows = [{"t": t, "m": m} for t, m in [("Hi", None), (None, {"t": None}), ("", {"t": "Hi"})]]
    options = {"tokenize": "t,m/t", "tokenizer": BERT, "holdout": 0.0, "seed": None}
    data, ids = table(name, NESTED[name](rows), **options), [101, *one_shot("Hi", BERT), 102]
    assert exported(data).to_pylist() == [
        {"t": ids, "m": None},
        {"t": None, "m": {"t": None}},
        {"t": [101, 102], "m": {"t": ids}},
    ]
    assert "hi" in repr(tfshards.head(data))
    data = table("b.jsonl", as_jsonl([{"t": "Hi"}]), append=True, **options)
    assert column(data, "t/ragged_flat_values") == [ids, [], [101, 102], ids]
    assert column(table(name, rows, fill="t:", **options), "t") == [ids, [101, 102], [101, 102]]


def test_a_time_that_a_fill_has_spoiled_is_exported_as_text(table, exported):
    content = as_parquet(pa.table({"day": pa.array([0, None], pa.date32())}))
    found = exported(table("a.parquet", content, fill="day:never"))
    assert found["day"].to_pylist() == ["1970-01-01", "never"]


def test_a_null_partition(tmp_path, out):
    names = ["k=1/a.parquet", "k=__HIVE_DEFAULT_PARTITION__/a.parquet"]
    folder = save(tmp_path / "in", {name: as_parquet([{"n": n}]) for n, name in enumerate(names)})
    assert column(tfshards.import_table(folder, out, workers=1), "k") == [[1], []]


def test_the_readers_give_optional_fields_as_free_axes(table):
    data = table("a.jsonl", [{"age": 31, "ids": None}, {"age": None, "ids": [4, 5]}])
    batch = next(iter(tfshards.eval_batches(data, global_batch_size=2)))
    assert batch["age"].to_list() == [[31], []]
    assert batch["ids/ragged_row_lengths_0"].to_list() == [[], [2]]
    assert 'nulls in "age"' in repr(tfshards.inspect(data))


def test_a_copy_keeps_the_nesting(table, tmp_path, exported):
    data = table("a.jsonl", rows := [{"m": {"age": 31}}, {"m": {"age": None}}])
    copy = tfshards.reshard(data, tmp_path / "copy", workers=1)
    assert exported(copy).to_pylist() == rows
    lists = table("b.jsonl", [{"m": {"age": [1, 2]}}])
    with pytest.raises(tfshards.InputError, match='"m/age" can be null in it'):
        tfshards.reshard(lists, copy.path, append=True, workers=1)
    both = tfshards.reshard([copy, lists], tmp_path / "both", workers=1)
    assert exported(both)["m/age"].to_pylist() == [[31], [], [1, 2]]


def test_an_optional_field_can_be_indexed_once_it_is_filled(table):
    with pytest.raises(tfshards.OptionError, match="--fill"):
        table("a.jsonl", rows := [{"a": "x"}, {"a": None}], index_fields="a")
    assert table("a.jsonl", rows, index_fields="a", fill="a:?").counts("a") == {"x": 1, "?": 1}
