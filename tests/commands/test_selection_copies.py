"""Selections in the commands that copy, export and show a dataset."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import tfshards
from tests.support import chat
from tests.support.crawl import crawl, ids_of, numbers, pages
from tests.support.text import documents_of
from tfshards import DatasetError, OptionError

PAGES = pages(600, longest=120)
ENGLISH = [number for number, record in enumerate(PAGES) if record["lang"] == "en"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return crawl(tmp_path_factory.mktemp("crawl"), PAGES)


@pytest.fixture(scope="module")
def english(data):
    return data.select("lang = 'en'")


def sources(data):
    """The number of the page that each document came from."""
    return [origin["row"] - 1 for origin in map(data.origin, range(data.num_documents))]


def lines_of(paths):
    return [json.loads(line) for path in paths for line in Path(path).read_bytes().splitlines()]


def test_the_copy_has_the_bytes_of_tokenizing_only_those_documents(english, tmp_path, small_tasks):
    sizes = {"record_tokens": 8192, "shard_tokens": 1 << 24}
    expected = crawl(tmp_path, [PAGES[n] for n in ENGLISH], **sizes)
    copy = tfshards.reshard(english, tmp_path / "copy", workers=1)
    assert Path(copy.files[0]).read_bytes() == Path(expected.files[0]).read_bytes()
    assert sources(copy) == ENGLISH
    shuffled = tfshards.reshard(english, tmp_path / "shuffled", seed=1, workers=1)
    assert sorted(sources(shuffled)) == ENGLISH != sources(shuffled)
    assert [shuffled.document(n).tolist() for n in range(9)] == [
        ids_of(PAGES[n]) for n in sources(shuffled)[:9]
    ]


def test_no_document_is_written_twice(data, english, out):
    low = data.select("number < 100")
    for inputs in ([english, low], [data, low]):
        with pytest.raises(OptionError, match="would be written twice"):
            tfshards.reshard(inputs, out, workers=1)
    tfshards.reshard([english, low - english], out, workers=1)
    for source, version in [(low, 1), (data.select("number < 200"), 2), (data, 3), (data, 3)]:
        grown = tfshards.reshard(source, out, append=True, workers=1)
        assert grown.version == version
    assert sorted(sources(grown)) == list(range(600))


@pytest.mark.parametrize("too_long", ["split", "truncate", "skip"])
def test_a_selection_carries_through_reshard_and_pack(data, english, tmp_path, too_long):
    shuffled = tfshards.reshard(data, tmp_path / "shuffled", seed=0, store_as="bytes", workers=1)
    packs = tfshards.pack(shuffled, tmp_path / "packs", seq_len=64, too_long=too_long, workers=1)
    expected = [number for number, page in enumerate(sources(packs)) if page in ENGLISH]
    carried = packs.select(english)
    assert numbers(carried) == expected
    assert numbers(tfshards.select(packs, without=english)) == numbers(~carried)
    with pytest.raises(OptionError, match="different datasets"):
        _ = carried & english


def test_documents_that_were_cut_twice_are_carried_in_two_steps(data, english, tmp_path):
    once = tfshards.pack(data, tmp_path / "once", seq_len=100, too_long="split", workers=1)
    twice = tfshards.pack(once, tmp_path / "twice", seq_len=64, too_long="split", workers=1)
    with pytest.raises(OptionError, match="cut by two runs of pack"):
        twice.select(english)
    expected = [number for number, page in enumerate(sources(twice)) if page in ENGLISH]
    assert numbers(twice.select(once.select(english))) == expected


def test_rows_without_origins_are_carried_by_their_values(tmp_path):
    data = tfshards.write(({"n": n, "v": [n, n]} for n in range(50)), tmp_path / "rows", workers=1)
    odd = data.select("n % 2 = 1")
    copy = tfshards.reshard(
        data.select("n > 9"), tmp_path / "copy", seed=0, store_as="bytes", workers=1
    )
    assert sorted(row["n"] for row in copy.select(odd)) == list(range(11, 50, 2))


def test_a_selection_of_packs_is_packed_again(tmp_path):
    chats = chat.chat_dataset(tmp_path, chat.conversations(40))
    some = tfshards.pack(chats, tmp_path / "packs", seq_len=400, workers=1).select("id < 15")
    for call in (
        lambda: tfshards.reshard(some, tmp_path / "copy"),
        lambda: tfshards.export(some, tmp_path / "copy", to="npy"),
        lambda: tfshards.Plan(some, global_batch_size=1, seed=0),
        lambda: tfshards.numpy.eval_batches(some, global_batch_size=1),
    ):
        with pytest.raises(OptionError, match="Run `tfshards pack` on it"):
            call()
    again = tfshards.pack(some, tmp_path / "again", seq_len=400, workers=1)
    assert sorted(chat.masked(again)) == sorted(chat.masked(chats)[:15])
    assert "15 of 40 documents" in tfshards.inspect(some)._repr_html_()


def test_exports_have_only_the_selection(english, tmp_path, small_tasks):
    expected = [ids_of(PAGES[n]) for n in ENGLISH]
    tfshards.export(english, tmp_path / "parquet", to="parquet", workers=1)
    table = pyarrow.parquet.read_table(tmp_path / "parquet").to_pydict()
    assert (table["input_ids"], set(table["lang"])) == (expected, {"en"})
    tfshards.export(english, tmp_path / "npy", to="npy", workers=1)
    ids, starts = (np.load(tmp_path / f"npy/{name}.npy") for name in ("text", "document_starts"))
    assert [each.tolist() for each in np.split(ids, starts[1:])] == expected
    with pytest.raises(OptionError, match="tfshards reshard"):
        tfshards.export(english, tmp_path / "tfds", to="tfds")


def test_a_masked_selection_is_exported_as_its_copy_is(tmp_path):
    some = chat.chat_dataset(tmp_path, chat.conversations(30)).select("id % 3 > 0")
    copy = tfshards.reshard(some, tmp_path / "copy", workers=1)
    found, expected = (
        tfshards.export(each, tmp_path / name, to="memmap", workers=1)
        for name, each in [("a", some), ("b", copy)]
    )
    assert [Path(e).read_bytes() for e in found] == [Path(e).read_bytes() for e in expected]


def test_json_lines_give_the_text_back_for_another_tokenizer(
    english, tmp_path, small_tasks, messages
):
    paths = tfshards.export(english, tmp_path / "text", to="jsonl", workers=1)
    assert (lines_of(paths), messages) == ([PAGES[n] for n in ENGLISH], [])
    again = tfshards.tokenize(tmp_path / "text", tmp_path / "again", keep="url", workers=1)
    direct = tfshards.tokenize(
        iter(PAGES[n]["text"] for n in ENGLISH), tmp_path / "direct", workers=1
    )
    assert documents_of(again) == documents_of(direct)
    assert lines_of(tfshards.export(direct, tmp_path / "gpt2", to="jsonl", workers=1)) == [
        {"text": PAGES[n]["text"]} for n in ENGLISH
    ]


def test_json_lines_say_what_the_text_has_lost(tmp_path, messages):
    path = chat.byte_tokenizer(tmp_path / "lower") / "tokenizer.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"normalizer": {"type": "Lowercase"}})
    )
    data = tfshards.tokenize(iter(["Big"]), tmp_path / "data", tokenizer=path.parent, workers=1)
    assert lines_of(tfshards.export(data, tmp_path / "a", to="jsonl", workers=1)) == [
        {"text": "big"}
    ]
    assert "not the original text: the normalizer" in messages[-1]
    assert "has changed capital letters" in messages[-1]
    tfshards.export(
        chat.chat_dataset(tmp_path, chat.conversations(3)), tmp_path / "b", to="jsonl", workers=1
    )
    assert "no loss mask" in messages[-1]
    np.save(tmp_path / "ids.npy", np.arange(9, dtype="u2"))
    ids = tfshards.import_tokens(tmp_path / "ids.npy", tmp_path / "ids", workers=1)
    with pytest.raises(DatasetError, match="names no tokenizer"):
        tfshards.export(ids, tmp_path / "c", to="jsonl", workers=1)


def test_json_lines_of_rows_are_the_tables_own(tmp_path):
    rows = [
        {"a": None if n % 2 else n, "b": [[n], []][: n % 3], "c": {"d": f"é{n}"}} for n in range(9)
    ]
    data = tfshards.import_table(
        chat.write_lines(tmp_path / "a.jsonl", rows), tmp_path / "rows", workers=1
    )
    assert (
        lines_of(tfshards.export(data.select("number > 1"), tmp_path / "a", to="jsonl", workers=1))
        == rows[2:]
    )


def test_inspect_counts_the_kept_fields(data, english):
    def counts(test, records=PAGES):
        own = list(filter(test, records))
        return {"documents": len(own), "tokens": sum(len(ids_of(each)) for each in own)}

    fields = (report := tfshards.inspect(data))["kept"]["fields"]
    assert {"value": "en", **counts(lambda r: r["lang"] == "en")} in fields["lang"]["values"]
    assert fields["url"]["other"]["documents"] == 570
    assert (fields["score"]["min"], fields["score"]["max"]) == (0, 1)
    assert fields["score"]["missing"] == counts(lambda r: "score" not in r)
    for each in fields["score"]["ranges"]:
        assert (
            each.items()
            > counts(lambda r, e=each: e["min"] <= r.get("score", 9) <= e["max"]).items()
        )
    for shown in (repr(report), report._repr_html_()):
        assert "Among all 600 documents" in shown
        assert f"{english.num_tokens:,}" in shown
    report = tfshards.inspect(english, json=True)
    assert (report["num_documents"], report["num_tokens"]) == (len(ENGLISH), english.num_tokens)
    assert json.loads(repr(report))["kept"]["fields"]["lang"]["values"][0]["documents"] == len(
        ENGLISH
    )


def test_kept_values_stay_text(tmp_path):
    report = tfshards.inspect(
        crawl(tmp_path, [{"text": "a", "<i>": "<script>\x1b[2J"}], keep="<i>")
    )
    assert "<script" not in report._repr_html_() and "<i>" not in report._repr_html_()
    assert "\x1b" not in repr(report)


def test_a_selection_shows_the_numbers_of_its_dataset(english, tmp_path):
    english.save(path := tmp_path / "english")
    shown = tfshards.head(path, documents=True, start=2, count=1)
    assert shown == [PAGES[ENGLISH[2]]["text"] + "</s>"]
    assert f"document {ENGLISH[2]}:" in str(shown)
    assert tfshards.head(english, count=1)[0].startswith(PAGES[ENGLISH[0]]["text"])
    assert f"{len(ENGLISH)} of 600 documents" in tfshards.verify(path)
    tfshards.inspect(path, html=tmp_path / "page.html")
    assert "lang = &#39;en&#39;" in (tmp_path / "page.html").read_text()
    rows = tfshards.write(({"n": n} for n in range(9)), tmp_path / "rows", workers=1).select(
        "n > 6"
    )
    assert (tfshards.head(rows), "7" in str(tfshards.head(rows)).splitlines()[0]) == (
        list(rows),
        True,
    )
    assert "2 of 9 records" in rows._repr_html_()


def test_a_folder_of_parts_names_one_of_them(data, tmp_path):
    tfshards.split(data, tmp_path / "parts", by="lang")
    with pytest.raises(tfshards.InputError, match=r"parts/\w+ is a selection"):
        tfshards.reshard(tmp_path / "parts", tmp_path / "copy")
