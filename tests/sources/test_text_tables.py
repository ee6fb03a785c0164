"""CSV and JSON as people and pandas write them: the right rows, or a remedy that gives them."""

import csv
import gzip
import io
import json
import re

import pytest

import tfshards
from tests.support.tables import as_csv, batches_of, plain_rows, save
from tests.support.text import documents_of, gpt2_documents


def rows_of(content, format="csv", block_size=1 << 19, **options):
    batches = batches_of(content.encode(), format, block_size, **options)
    return [row for batch in batches for row in batch.columns.records()]


def cells_of(content, format="csv", **options):
    rows = rows_of(content, format, **options)
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def by_python(content, **dialect):
    return list(csv.reader(io.StringIO(content, newline=""), **dialect))


def remedies(content, format="csv", **options):
    """Returns the flags that the refusal names, each as keywords."""
    with pytest.raises(tfshards.InputError) as caught:
        rows_of(content, format, **options)
    flags = re.findall(r"--(\w+)=(\w+)", str(caught.value))
    return [{name: int(value) if value.isdigit() else value} for name, value in flags]


STRAY = [
    'text\tlabel\n"Wait, she said\t0\nA plain line\t1\nand left."\t0\n',
    'a\tb\n"Wait\tx\n\nleft."\ty\n',
    'a\tb\n"Wait\tx\nplain\ty\nlast\t5"\n',
    'id,text\r\n1,"Wait\r\n2,plain\r\n3,left."\r\n4,end\r\n',
]


@pytest.mark.parametrize("content", STRAY)
@pytest.mark.parametrize("before", [0, 200])
def test_stray_quotes_swallow_no_rows(content, before):
    header, rest = content.split("\n", 1)
    delimiter, format = ("\t", "tsv") if "\t" in header else (",", "csv")
    content = f"{header}\n" + f"7{delimiter}7\n" * before + rest
    none, double = remedies(content, format, block_size=256, bad_rows="skip")
    plain = by_python(content, delimiter=delimiter, quoting=csv.QUOTE_NONE)
    assert cells_of(content, format, **none) == list(filter(None, plain))
    quoted = [row for row in by_python(content, delimiter=delimiter) if len(row) == 2]
    assert len(rows_of(content, format, bad_rows="skip", **double)) == len(quoted) - 1


@pytest.mark.parametrize("place", [0, 50])
@pytest.mark.parametrize("block_size", [400, 1 << 19])
def test_one_cell_among_many_may_look_like_rows_by_chance(place, block_size):
    rows = [{"n": str(n), "text": "two\nlines"} for n in range(50)]
    rows.insert(place, {"n": "1", "text": "men\n28,286\n35,396\n2,621"})
    content = as_csv(rows).decode()
    assert rows_of(content, block_size=block_size) == rows


def test_a_stray_quote_among_real_ones():
    assert remedies('id,text\n0,"a, b"\n1,"Wait\n2,plain\n3,left."\n')


@pytest.mark.parametrize("block_size", [64, 1 << 19])
@pytest.mark.parametrize(
    ("delimiter", "texts"),
    [
        (",", ["Hello, there\nfine"]),
        (",", ["1,000 dollars\nfine", "a,b"]),
        (",", ["two\nlines", *"abcdefghijklmnopqrstuvwxyz", "a,b\nc"]),
        ("\t", ["if a:\n\tb\n"]),
        ("\t", ["a\tb\nc", *"abcdefghijklmnopqrstuvwxyz", "two\nlines"]),
    ],
)
def test_cells_with_line_breaks_are_taken(delimiter, texts, block_size):
    rows = [{"text": text, "label": "1"} for text in texts]
    content = as_csv(rows, delimiter=delimiter).decode()
    assert rows_of(content, "csv" if delimiter == "," else "tsv", block_size) == rows


@pytest.mark.parametrize(
    "content",
    [
        "1,A warm film.\n0,A cold film.\n",
        "ham,Hi\nspam,Win\nham,Bye\n",
        "Guten Tag.,Good day.\nDanke sehr.,Many thanks.\n",
        "cat.jpg,cat\ndog.jpg,dog\n",
        "a1,x\na2,y\n",
        "2024-01-31,rain\n2024-02-01,sun\n",
        "0,1\n0,2\n",
        "0,1,2\n3,4,5\n",
        "1999,Matrix\n2003,Nemo\n",
        "?,1.5\n3,2.5\n",
        "5\n7\n",
        "5,x\n",
    ],
)
def test_a_first_line_that_is_data(content):
    none, first = remedies(content)
    assert cells_of(content, **none)[1:] == by_python(content)
    assert len(rows_of(content, **first)) == content.count("\n") - 1


@pytest.mark.parametrize(
    "content",
    [
        "country,2019,2020\nNorway,5.3,5.4\nPeru,32,33\n",
        "country,2020\nNorway,5\n",
        "id,400,410\n1,3,4\n",
        "0,1,2\n0.5,1.5,2.5\n",
        "0,1\nGood,1\n",
        ",0,1\n0,5,6\n1,7,8\n",
        "sentence1,sentence2\nA man.,A dog.\n",
        "name,What did you think of the course?\nAnn,It was good.\n",
        "word,tag\nword,noun\nruns,verb\nthe,article\nred,adjective\n",
        "age,city\nNA,Oslo\n31,Lima\n47,Pune\n",
        "answer,points\nyes,1\n4,2\n5,3\n",
        "prompt,completion\nGood?, yes\nTwo and two?, 4\n",
        "text,label\nA warm film.,#DIV/0!\nA cold film.,0\nA long film.,1\n",
        'a,b\n1," x"\n2," y"\n',
        "prompt,chosen,rejected\nTwo and two?, 4, 5\nThe capital?, Oslo, Rome\n",
        "prompt,answer,why\nTwo and two?, 4, Count\nTwo and one?, 3, Add\n",
        "question,answer\nThe capital?,Paris\nTwo and two?,4\nTwo and one?,3\n",
        "text,label,\nWin,spam,odd\nHi,ham,\n",
        'id,text\n1,"x,1\ny,2\nz,3\nq,4\nw,5\ne,6"\n',
        "text,spam\nWin,spam\nHi,ham\nBuy,spam\nBye,ham\n",
        "word,0,1,2,3\nthe,1,5,2,7\nof,3,4,0,1\n",
        ",16.5,17.5\n71,0,1\n70,2,5\n",
        "word,count\nthe,1\nof,1\ntotal,2\n",
        'y\n1.5\n""\n2.5\n',
    ],
)
def test_an_ordinary_file_needs_no_flag(content):
    names, *rows = cells_of(content)
    assert [[re.sub("Unnamed: .", "", name) for name in names], *rows] == by_python(content)


@pytest.mark.parametrize(
    "content",
    [
        'age, city, hours\n31, "Oslo, NO", 40\n47, Pune, 13\n',
        'age,city,hours\n31, "Oslo, NO", 40\n47, Pune, 13\n',
        'age; city; hours\r\n31; Oslo, NO; 40\r\n47; "Pune"; 13\r\n',
        'age , city , hours\n31  , "Oslo, NO", 40\n47  , Pune , 13\n',
    ],
)
def test_spaces_after_delimiters(content):
    rows = [["age", "city", "hours"], ["31", "Oslo, NO", "40"], ["47", "Pune", "13"]]
    assert cells_of(content) == rows


def test_spaces_without_a_header():
    adults = "39, Private, 13, 40\n50, State, 9, 13\n"
    assert cells_of(adults, header_line=0)[1] == ["39", "Private", "13", "40"]
    assert cells_of("Good?, yes\nBad?, no\n", header_line=0)[1] == ["Good?", " yes"]
    assert cells_of('a\tb\nSay\t "Hi"\n', "tsv")[1] == ["Say", ' "Hi"']


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("name,weight,price\n,kg,EUR\n", ["name", "weight/kg", "price/EUR"]),
        ("name,weight,price\n,-,\n", ["name", "weight/-", "price"]),
        ("name,score,\n,math,art\n", ["name", "score/math", "score/art"]),
        ("name,sales,\n,2019,2020\n", ["name", "sales/2019", "sales/2020"]),
        (",a,a\n,x,y\nname,,\n", ["name", "a/x", "a/y"]),  # A MultiIndex of pandas.
    ],
)
def test_a_header_of_several_rows(header, names):
    content = header + "fig,3,4\npear,5,6\n"
    tall, _ = remedies(content)
    assert cells_of(content, **tall) == [names, ["fig", "3", "4"], ["pear", "5", "6"]]


def test_a_second_row_that_only_looks_like_a_header():
    content = "name,size\nfig,small\npear,5\nplum,6\n"
    assert cells_of(content, **remedies(content)[1]) == by_python(content)
    assert remedies("id,answer,\n,short,long\na,yes,yes indeed\n")[0] == {"header_rows": 2}


@pytest.mark.parametrize("end", ["TOTAL;3,75\r\n;\r\n", '"Grand total:";3,75'])
def test_a_spreadsheet_with_capitals_and_a_sum(end, tmp_path, out):
    path = save(tmp_path, {"a.csv": "Text;kg\r\nfig;1,5\r\npear;2,25\r\n" + end}) / "a.csv"
    data = tfshards.tokenize(path, out, workers=1)
    assert documents_of(data) == gpt2_documents(["fig", "pear", end.split(";")[0].strip('"')])
    assert "a.csv, line 4 is kept" in data.manifest["warnings"][0]


ROWS = [{"text": "a", "n": 5}, {"text": "b", "n": 6}]
FIELDS = [{"name": name} for name in ("index", "text", "n")]
JSON_TABLES = {
    "wrapped": {"version": "1", "data": ROWS},
    "deep": {"status": "ok", "response": {"total": 2, "records": ROWS}},
    "columns": {"text": {"0": "a", "1": "b"}, "n": {"0": 5, "1": 6}},
    "index": {"0": ROWS[0], "1": ROWS[1]},
    "split": {"columns": ["text", "n"], "index": [0, 1], "data": [["a", 5], ["b", 6]]},
    "split, no index": {"columns": ["text", "n"], "data": [["a", 5], ["b", 6]]},
    "table": {
        "schema": {"fields": FIELDS, "primaryKey": ["index"]},
        "data": [{"index": n} | row for n, row in enumerate(ROWS)],
    },
}


@pytest.mark.parametrize("layout", JSON_TABLES)
def test_json_that_holds_a_table(layout):
    assert rows_of(json.dumps(JSON_TABLES[layout]), "json") == ROWS


def test_an_index_that_says_something_is_a_column():
    columns = {"text": {"3": "a", "8": "b"}, "n": {"3": 5, "8": 6}}
    assert rows_of(json.dumps(columns), "json") == [{"index": 3} | ROWS[0], {"index": 8} | ROWS[1]]


@pytest.mark.parametrize(
    ("value", "first"),
    [
        ({"train": ROWS, "test": ROWS[:1]}, ROWS),
        ({"title": "x", "comments": ROWS}, ROWS),
        ({"turns": ROWS}, ROWS),
        ({"label": 1, "data": ROWS}, ROWS),
        ({"description": "A cat", "boxes": ROWS}, ROWS),
        ({"text": ["a", "b"], "n": [5, 6]}, ROWS),
        ({"text": {"p": "a"}, "n": {"p": 5}}, [{"index": "p"} | ROWS[0]]),
    ],
)
def test_json_whose_rows_are_unclear(value, first):
    *others, whole = remedies(content := json.dumps(value), "json")
    assert rows_of(content, "json", **others[0]) == first
    assert all(rows_of(content, "json", **flag) for flag in others)
    assert rows_of(content, "json", **whole) == [value]


@pytest.mark.parametrize(
    "value",
    [
        {"id": 1, "authors": [{"name": "x"}]},
        {"messages": [{"role": "user", "content": "Hi"}]},
        {"a": {"x": 1}, "b": {"y": 2}},
        {"name": "x", "data": [1, 2]},
        {"schema": {"v": 1}, "data": 5},
        {"a": {}, "b": {}},
    ],
)
def test_a_file_of_one_record_stays_one(value):
    assert rows_of(json.dumps(value), "json") == [value]


def test_arrays_as_rows_and_pages_as_lines():
    for format, content in {"json": '[["a", 5]]', "jsonl": '["a", 5]\n'}.items():
        assert rows_of(content, format, **remedies(content, format)[0]) == [{"1": "a", "2": 5}]
    assert rows_of((json.dumps({"hits": ROWS}) + "\n") * 2, "jsonl", json_rows="hits") == ROWS * 2


def test_every_command_finds_the_rows(tmp_path, sizes):
    sizes(8, 16)
    files = {f"{n}.json": json.dumps(value) for n, value in enumerate(JSON_TABLES.values())}
    files["pandas.jsonl"] = json.dumps(JSON_TABLES["columns"], separators=",:")
    files["z.json.gz"] = gzip.compress(json.dumps(JSON_TABLES["wrapped"], indent=1).encode())
    data = tfshards.import_table(save(tmp_path / "in", files), tmp_path / "rows", workers=1)
    assert plain_rows(data) == ROWS * len(files)
    assert data.manifest["skipped"] == {"keys_beside_the_rows": 4}
    assert data.origin(1)["row"] == 2
    files["lists.json"] = json.dumps({"text": ["a", "b"]})
    files["named.json"] = json.dumps({"p": ROWS[0], "q": ROWS[1]})
    data = tfshards.tokenize(save(tmp_path / "in", files), tmp_path / "tokens", workers=1)
    assert documents_of(data) == gpt2_documents("ab") * len(files)
    chat = {"prompt": "Say", "completion": " it"}
    chats = [chat, {"conversations": [chat]}, {key: {"0": text} for key, text in chat.items()}]
    folder = save(tmp_path / "chats", {f"{n}.json": json.dumps(c) for n, c in enumerate(chats)})
    options = {"tokenizer": "gpt2", "chat_template": "none", "workers": 1}
    data = tfshards.tokenize_chat(folder, tmp_path / "chat", **options)
    assert documents_of(data) == gpt2_documents(["Say it"] * 3)


PAGES = [
    "\ufeff\n<!DOCTYPE html>\n<html>\n<body>Sign in</body>\n</html>\n",
    "<!-- a, b -->\n<HTML lang=en><head></head></HTML>",
    '<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>',
]
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"
NAMES = ["a.tsv", "a.CSV", "a.jsonl", "a.parquet", "a.jsonl.gz", "a.txt.zst", "a.zip", "a.bin"]


@pytest.mark.parametrize("command", [tfshards.import_table, tfshards.tokenize])
def test_a_failed_download_is_named(command, tmp_path, out):
    cases = [(name, PAGES[n % 3], "auto") for n, name in enumerate(NAMES)]
    cases += [("b.csv.gz", gzip.compress(PAGES[0].encode()), "auto"), ("uc", PAGES[0], "csv")]
    for name, content, format in [*cases, ("c.gz", LFS, "auto"), ("c", LFS, "tsv")]:
        with pytest.raises(tfshards.InputError, match="LFS" if content == LFS else "HTML"):
            command(save(tmp_path, {name: content}) / name, out, input_format=format)


def test_pages_as_text_are_taken(tmp_path, out):
    files = {"a.html": PAGES[0], "b.html.gz": gzip.compress(PAGES[1].encode()), "c.txt": PAGES[2]}
    assert tfshards.tokenize(save(tmp_path / "in", files), out, workers=1).num_documents == 3
    path = save(tmp_path, {"a.tsv": "<html>Hi</html>\t1\n"}) / "a.tsv"
    assert len(tfshards.import_table(path, tmp_path / "rows", header_line=0, workers=1)) == 1
