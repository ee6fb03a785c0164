"""Records that are huge, deep, cut short or absent give the right rows, or a clear refusal."""

import io
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import tfshards
from tests.support import chat
from tests.support.tables import (
    TABLES,
    as_arrow,
    as_jsonl,
    as_parquet,
    batches_of,
    plain_rows,
    save,
)


@pytest.fixture
def table(tmp_path, out):
    def table(name, content, **options):
        path = save(tmp_path, {name: content}) / name
        options = {"workers": 1, "overwrite": "append" not in options, **options}
        return tfshards.import_table(path, out, **options)

    return table


LONG, COUNT = "word " * 200_000, 400
REPEATED = pa.DictionaryArray.from_arrays(np.zeros(COUNT, np.int32), [LONG])
STEPS = np.arange(COUNT + 1, dtype=np.int32)
REPEATS = {
    "text": lambda: REPEATED,
    "after nulls": lambda: REPEATED.take(pa.array([None] * 20 + [0] * (COUNT - 20))),
    "nested": lambda: pa.ListArray.from_arrays(
        STEPS, pa.StructArray.from_arrays([STEPS[1:], REPEATED], ["n", "text"])
    ),
}
ARROW_REPEATS = {
    **REPEATS,
    "runs": lambda: pa.RunEndEncodedArray.from_arrays([COUNT], [LONG]),
    "list views": lambda: pa.ListViewArray.from_arrays([0] * COUNT, [1] * COUNT, [LONG]),
    "fixed lists": lambda: pa.FixedSizeListArray.from_arrays(REPEATED, 1),
}


@pytest.mark.parametrize("kind", REPEATS)
def test_parquet_is_read_in_little_memory(kind):
    columns = pa.table({"a.b": STEPS[1:], "x": REPEATS[kind]()})
    pyarrow.parquet.write_table(columns, file := io.BytesIO(), store_schema=False)
    before, numbers = pa.total_allocated_bytes(), []
    for batch in batches_of(file.getvalue(), "parquet"):
        assert pa.total_allocated_bytes() - before < COUNT * len(LONG) / 2
        assert batch.column("a.b") == batch.origins.rows.tolist()
        numbers += batch.column("a.b")
    assert numbers == list(range(1, COUNT + 1))


@pytest.mark.parametrize("kind", ARROW_REPEATS)
def test_a_batch_of_arrow_is_small_once_it_is_unpacked(kind):
    batches = list(batches_of(as_arrow(pa.table({"x": ARROW_REPEATS[kind]()})), "arrow"))
    assert sum(batch.count for batch in batches) == COUNT
    assert all(len(str(batch.columns.records())) < 2 * len(LONG) for batch in batches[:8])


@pytest.mark.parametrize("kind", [pa.string_view(), pa.dictionary(pa.int32(), pa.string())])
def test_a_worker_is_sent_only_its_own_rows(kind):
    texts = pa.array([f"{n}{LONG}" for n in range(9)], kind)
    lists = pa.ListArray.from_arrays(STEPS[:10], pa.StructArray.from_arrays([texts], ["text"]))
    for batch in list(batches_of(as_arrow(pa.table({"x": texts, "y": lists})), "arrow"))[1:]:
        assert len(sent := pickle.dumps(batch)) < 3 * len(LONG)
        assert pickle.loads(sent).columns.records() == batch.columns.records()


def test_running_out_of_memory_does_not_blame_the_file(table, monkeypatch):
    def fail(*arguments, **options):
        raise pa.ArrowMemoryError("realloc of size 1966080000 failed")

    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", fail)
    with pytest.raises(tfshards.WorkerError, match="memory"):
        table("a.parquet", as_parquet([{"n": 1}]))


def test_an_arrow_stream_that_is_cut_between_batches(table):
    # The last value has the bytes of the mark that ends a stream.
    rows, mark = [{"n": 2**32 - 1}] * 20, b"\377\377\377\377\0\0\0\0"
    cut = as_arrow(rows).removesuffix(mark)
    with pytest.raises(tfshards.InputError, match=r"a\.arrow is cut short.*printf"):
        table("a.arrow", cut)
    assert plain_rows(table("a.arrow", cut + mark)) == rows
    options = pa.ipc.IpcWriteOptions(use_legacy_format=True)
    legacy = as_arrow(rows, lambda *given: pa.ipc.new_stream(*given, options=options))
    assert plain_rows(table("a.arrow", legacy, input_format="arrow")) == rows


@pytest.mark.parametrize(
    "row", ["," * 200_000, '"\n",' * 200_000, "a" * 2_000_000], ids=["commas", "lines", "cell"]
)
def test_a_csv_row_past_the_limits(row, table, monkeypatch):
    monkeypatch.setattr("tfshards._sources.records.options.MAX_JSON_VALUES", 50_000)
    monkeypatch.setattr("tfshards._sources.records.options.MAX_RECORD", 1_000_000)
    with pytest.raises(tfshards.InputError, match="line 3: the row has over 1,000,000 characters"):
        table("a.csv", f"a,b\n1,2\n{row}")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_long_csv_lines_keep_their_ends(end, table):
    texts = ["a" * size for size in (*range(2**15 - 9, 2**15), 2**21)]
    content = "".join(f'"{text}{end}",1{end}{text},2{end}' for text in texts)
    data = table("a.csv", f"a,b{end}{content}", text_encoding="latin-1")
    assert [row["a"] for row in data] == [each for text in texts for each in (text + end, text)]


@pytest.mark.parametrize("end", ["\n", "\r\n", " \n", "\r"])
@pytest.mark.parametrize(
    ("name", "first", "last"), [("a.csv", "a,b", "1"), ("a.jsonl", '{"a": 1}', "{")]
)
def test_blank_lines_count_as_lines(name, first, last, end, table):
    with pytest.raises(tfshards.InputError, match="line 50001: "):
        table(name, first + end * 50_000 + last, delimiter=",")


def nested(depth):
    """A record of that many levels."""
    return '{"text": "a", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", "{}\n"), ("a.json", "[{}]")])
def test_json_is_taken_up_to_its_greatest_depth(name, form, table, tmp_path, out):
    for depth in (257, 1020, 5000):
        with pytest.raises(tfshards.InputError, match="1: JSON nested more than 256 deep"):
            table(name, form.format(nested(depth)), dtype={"x": "json"})
    (row,) = table(name, form.format(nested(256)), dtype={"x": "json"})
    data = tfshards.tokenize(tmp_path / name, tmp_path / "kept", keep="x", workers=1)
    assert json.loads(row["x"]) == data.origin(0)["x"] == json.loads(nested(256))["x"]


def test_the_deepest_chat_reaches_a_worker(run, tmp_path, out):
    messages = [each | {"more": json.loads(nested(253))} for each in chat.talk("a", "b")]
    tokenizer = chat.byte_tokenizer(tmp_path / "tokenizer")
    flags = [f"--tokenizer={tokenizer}", "--keep=messages", "--workers=2", f"--out_dir={out}"]
    run("tokenize-chat", "-", *flags, stdin=as_jsonl([{"messages": messages}]))
    assert tfshards.open(out).origin(0)["messages"] == messages


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", "{}"), ("a.json", "[{}]")])
def test_a_float_that_overflows_does_not_become_infinity(name, form, table):
    with pytest.raises(tfshards.InputError, match=r"line 1: -1e400 is too large.*in quotes"):
        table(name, form.format('{"x": [1.5, -1e400]}'))
    data = table(name, form.format('{"x": "-1e400", "y": -Infinity, "z": 1e308}'))
    assert plain_rows(data) == [{"x": "-1e400", "y": float("-inf"), "z": 1e308}]


def test_an_endless_integer_does_not_become_infinity(table):
    with pytest.raises(tfshards.InputError, match="line 1: an integer of over 4,000 digits"):
        table("a.jsonl", f'{{"x": {"9" * 5000}}}\n')


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("dtype", "value"), [("float64", 2**53 + 1), ("float32", 2**24 + 1), ("float32", 0.1)]
)
def test_an_append_rounds_nothing(name, dtype, value, table):
    table("first.parquet", as_parquet(pa.table({"x": pa.array([0.5], dtype)})))
    with pytest.raises(tfshards.InputError, match=f"holds {value}.*a new import of all inputs"):
        table(name, TABLES[name]([{"x": value}]), append=True)
    data = table(name, TABLES[name]([{"x": 2**60}]), append=True)
    assert plain_rows(data) == [{"x": 0.5}, {"x": 2**60}]


def test_a_table_with_no_rows_blocks_no_append(table):
    rows = [{"n": 1, "text": "a", "boxes": [[1, 2]]}]
    other_types = pa.table({"n": pa.array([], "string"), "text": pa.array([], "float64")})
    empty = {
        "b.csv": "n,text,boxes\n",
        "b.jsonl": "",
        "b.json": "[]",
        "b.parquet": as_parquet(pa.Table.from_pylist(rows)[:0]),
        "c.parquet": as_parquet(other_types),
        "c.arrow": as_arrow(other_types),
    }
    options = {"tokenize": "text", "tokenizer": "gpt2"}
    expected = plain_rows(table("a.jsonl", as_jsonl(rows), **options))
    for name, content in empty.items():
        assert plain_rows(table(name, content, append=True, **options)) == expected
