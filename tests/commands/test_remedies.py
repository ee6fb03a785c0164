"""The remedy that an error names must work, and must not lead back to that error."""

import pyarrow.parquet
import pytest

import tfshards
from tests.support.tables import as_jsonl, save
from tests.support.text import documents_of, gpt2_documents

ROWS = [{"text": "One", "lang": "en", "spans": [1]}, {"text": "Zwei", "lang": "de", "spans": []}]


@pytest.fixture
def path(tmp_path):
    return save(tmp_path, {"a.jsonl": as_jsonl(ROWS)}) / "a.jsonl"


def refusal(command, *arguments, **options):
    with pytest.raises(tfshards.Error) as caught:
        command(*arguments, **options)
    return str(caught.value)


def test_a_query_asks_only_for_an_index_that_can_be_made(path, tmp_path, out):
    rows = tfshards.import_table(path, tmp_path / "rows", workers=1)
    assert "--index_fields=lang" in refusal(tfshards.query, rows, field="lang")
    indexed = tfshards.reshard(rows, out, index_fields="lang", workers=1)
    assert tfshards.query(indexed, field="lang") == [("de", 1), ("en", 1)]
    for field in ("spans", "missing"):
        message = refusal(tfshards.query, rows, field=field)
        assert message == refusal(tfshards.reshard, rows, tmp_path / field, index_fields=field)


@pytest.mark.parametrize("store_as", ["list", "bytes"])
def test_a_token_dataset_where_rows_or_text_belong(store_as, path, tmp_path, out):
    data = tfshards.tokenize(path, tmp_path / "tokens", keep="lang", store_as=store_as, workers=1)
    assert "--index_fields" not in (message := refusal(tfshards.query, data, field="lang"))
    assert "export --to=parquet" in message
    assert "export --to=parquet" in refusal(tfshards.reshard, data, out, index_fields="lang")
    tfshards.export(data, table := tmp_path / "table", to="parquet")
    exported = pyarrow.parquet.read_table(list(table.glob("*.parquet")))
    assert exported["lang"].to_pylist() == ["en", "de"]

    for bad_rows in ("fail", "skip"):
        message = refusal(tfshards.tokenize, data, out, bad_rows=bad_rows, workers=1)
        assert "token ids already" in message and "--bad_rows" not in message
    assert path.name in str(tfshards.inspect(data))
    assert documents_of(tfshards.reshard(data, out, workers=1)) == documents_of(data)


def test_rows_of_ids_given_to_tokenize(tmp_path, out):
    rows = tfshards.write([{"text": [5, 6]}], tmp_path / "rows", workers=1)
    assert "reshard --token_key=text" in refusal(tfshards.tokenize, rows, out, workers=1)
    assert tfshards.reshard(rows, out, token_key="text", workers=1).tokens().tolist() == [5, 6]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_wide_encoding_with_no_mark(encoding, tmp_path, out):
    texts = {"a.csv": "text,n\nà,1\n", "a.jsonl": '{"text": "à"}\n', "a.txt": "à la"}
    folder = save(tmp_path / "in", {name: text.encode(encoding) for name, text in texts.items()})
    for name in texts:
        message = refusal(tfshards.tokenize, folder / name, out, workers=1)
        assert f"Pass --text_encoding={encoding}." in message
    data = tfshards.tokenize(folder, out, text_encoding=encoding, workers=1)
    assert documents_of(data) == gpt2_documents(["à", "à", "à la"])


@pytest.mark.parametrize(
    ("name", "content", "flags", "texts"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "b\0"}\n', {"bad_rows": "skip"}, ["a"]),
        ("a.jsonl", '{"text": "a"}\n' + "\0" * 999, {"bad_rows": "skip"}, ["a"]),
        ("a.csv", "n,text\n1,a\n2,b" + "\0" * 999, {"bad_rows": "skip"}, ["a"]),
        ("a.csv", "n,text\n2,b" + "\0" * 20, {"text_encoding": "utf-8"}, ["b" + "\0" * 20]),
        ("a.txt", "\0" * 99, {"text_encoding": "utf-8"}, ["\0" * 99]),
    ],
    ids=["in a string", "after lines", "after rows", "in a cell", "nothing else"],
)
def test_nul_bytes_are_not_called_utf_16(name, content, flags, texts, tmp_path, out):
    path = save(tmp_path, {name: content}) / name
    message = refusal(tfshards.tokenize, path, out, workers=1)
    assert "NUL" in message and "utf-16" not in message.lower()
    assert all(f"--{flag}={value}" in message for flag, value in flags.items())
    assert documents_of(tfshards.tokenize(path, out, workers=1, **flags)) == gpt2_documents(texts)


def test_packs_and_exports(path, tmp_path, out):
    data = tfshards.tokenize(path, tmp_path / "tokens", workers=1)
    packs = tfshards.pack(data, tmp_path / "packs", seq_len=8, workers=1)
    assert "`tfshards pack`" in refusal(tfshards.reshard, packs, out, seed=1)
    assert tfshards.pack(packs, out, seq_len=16, seed=1, workers=1).num_documents == 2
    for to, row in {"npy": {"a": 1, "a/b": 2}, "parquet": {"s": ["x"]}}.items():
        rows = [row, {name: value * 2 for name, value in row.items()}]
        data = tfshards.write(rows, tmp_path / f"for-{to}", workers=1)
        assert f"--to={to}" in refusal(tfshards.export, data, tmp_path / to, to="hdf5")
        tfshards.export(data, tmp_path / to, to=to)
