"""Nested fields, wherever a field is named."""

import pyarrow as pa
import pytest

import tfshards
from tests.support.tables import NESTED, as_jsonl, as_parquet, save
from tests.support.text import documents_of, gpt2_documents

ROWS = [
    {
        "doc": {"body": f"Text {n}", "a/b": {"c": n}},
        "metadata": {"domain": f"{n % 7}.org", "links": [{"to": "x"}, {"to": str(n)}]},
        "prompt": "Say",
        "completion": f" {n}",
    }
    for n in range(30)
]
KEEP = "metadata/domain,metadata/links/to,doc/a/b/c"
KEPT = [[f"{n % 7}.org", ["x", str(n)], n] for n in range(30)]


def kept(data, names=KEEP):
    origins = map(data.origin, range(data.num_documents))
    return [[origin.get(name, "absent") for name in names.split(",")] for origin in origins]


@pytest.mark.parametrize("name", NESTED)
def test_text_and_kept_fields(name, tmp_path, out):
    path = save(tmp_path, {name: NESTED[name](ROWS)}) / name
    data = tfshards.tokenize(path, out, text_key="doc/body", keep=KEEP, workers=1)
    assert documents_of(data) == gpt2_documents(row["doc"]["body"] for row in ROWS)
    assert kept(data) == KEPT
    options = {"tokenizer": "gpt2", "chat_template": "none", "keep": KEEP, "workers": 1}
    held = {"holdout": 0.4, "holdout_key": "metadata/domain"}
    train, valid = (
        kept(tfshards.tokenize_chat(path, tmp_path / split, split=split, **held, **options))
        for split in ("train", "validation")
    )
    assert sorted(train + valid) == sorted(KEPT)
    assert train and valid and not {row[0] for row in train} & {row[0] for row in valid}


def test_rows_that_differ(tmp_path, out):
    others = [{"m": {"d": 1}}, {"m/d": 2}, {"m": None}, {"m": "text"}, {"m": {}}, {}]
    path = save(tmp_path, {"a.jsonl": as_jsonl([{"text": "a"} | each for each in others])})
    data = tfshards.tokenize(path / "a.jsonl", out, keep="m/d,m.d", workers=1)
    assert kept(data, "m/d") == [[1], [2], [None], ["absent"], ["absent"], ["absent"]]
    assert data.manifest["noted"] == {"missing_fields_to_keep": 3 + 6}


def test_a_key_of_a_map(tmp_path, out):
    tags = pa.array([[("lang", "de")], [("year", "1999")]], pa.map_(pa.string(), pa.string()))
    path = save(tmp_path, {"a.pq": as_parquet(pa.table({"text": ["a", "b"], "tags": tags}))})
    data = tfshards.tokenize(path / "a.pq", out, keep="tags/lang", workers=1)
    assert kept(data, "tags/lang") == [["de"], ["absent"]]


@pytest.mark.parametrize(
    ("name", "key"), [("a.jsonl", "text"), ("a.jsonl", "doc.body"), ("a.parquet", "doc/text")]
)
def test_a_wrong_key_is_answered_with_the_nested_one(name, key, tmp_path, out):
    path = save(tmp_path, {name: NESTED[name]([{"doc": ROWS[0]["doc"], "id": "x"}])}) / name
    with pytest.raises(tfshards.InputError, match=r"Pass --text_key=doc/body\."):
        tfshards.tokenize(path, out, text_key=key, workers=1)
