"""Conditions, samples, splits and groups, against plain Python."""

import collections
import csv
import json
import math
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfshards
from tests.support import chat
from tests.support.crawl import crawl, ids_of, numbers, pages
from tfshards import DatasetError, OptionError, RangeError

PAGES = pages(900)
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return crawl(tmp_path_factory.mktemp("crawl"), PAGES)


def meeting(test, records=PAGES):
    return [number for number, record in enumerate(records) if test(record)]


@pytest.mark.parametrize(
    ("condition", "test"),
    [
        (
            "lang = 'en' AND score > 0.5 AND num_tokens >= 20",
            lambda r: r["lang"] == "en" and r.get("score", 0) > 0.5 and len(ids_of(r)) >= 20,
        ),
        ("NOT score > 0.5", lambda r: r.get("score", 1) <= 0.5),
        ("score IS NULL -- A comment.", lambda r: "score" not in r),
        (
            "LANG IN ('de', 'fr') AND url LIKE 'u1_'",
            lambda r: r["lang"] != "en" and len(r["url"]) == 3 and r["url"][1] == "1",
        ),
        (
            "row = number + 1 AND file LIKE '%data-a.jsonl' AND num_targets = num_tokens",
            lambda r: True,
        ),
        ("false", lambda r: False),
    ],
)
def test_a_condition_gives_the_documents_that_meet_it(data, condition, test):
    found, expected = data.select(condition), meeting(test)
    assert numbers(found) == expected
    assert found.num_documents == len(found) == len(expected)
    assert [ids.tolist() for ids in found] == [ids_of(PAGES[n]) for n in expected]
    assert found.tokens().tolist() == [each for n in expected for each in ids_of(PAGES[n])]
    assert found.num_tokens == len(found.tokens())


def test_a_selection_is_a_sequence_and_can_be_narrowed(data):
    few = data.select(numbers=[300, 1, 4, 1, 899])
    assert numbers(few) == [1, 4, 300, 899] == numbers(pickle.loads(pickle.dumps(few)))
    assert [n for n in np.arange(6) if n in few] == [1, 4]
    assert few[-1].tolist() == ids_of(PAGES[899])
    assert [ids.tolist() for ids in few[::-2]] == [ids_of(PAGES[899]), ids_of(PAGES[4])]
    assert numbers(few.select("number > 3")) == [4, 300, 899]
    assert numbers(few.select(numbers=range(5))) == [1, 4]
    with pytest.raises(RangeError, match="900 documents, numbered from 0; asked for number 900"):
        data.select(numbers=[900])
    with pytest.raises(OptionError, match="whole numbers"):
        data.select(numbers=[True, False])
    with pytest.raises(OptionError, match="Use document_numbers"):
        few.row_numbers()


@settings(max_examples=25)
@given(*[st.sets(st.sampled_from([*range(12), 898, 899]))] * 2, st.booleans())
def test_selections_combine_as_sets_do(data, one, other, knows_tokens):
    a, b = data.select(numbers=one), data.select(numbers=other)
    if knows_tokens:
        assert min(a.num_tokens, b.num_tokens) >= 0
    rest = set(range(900)) - one
    for found, expected in [
        (a & b, one & other),
        (a | b, one | other),
        (a - b, one - other),
        (~a, rest),
    ]:
        assert numbers(found) == sorted(expected)
        assert found.tokens().tolist() == [
            n for each in sorted(expected) for n in ids_of(PAGES[each])
        ]


def test_documents_that_lack_a_field_are_counted(data, messages):
    data.select("score > 0.5 OR lang = 'en'")
    (message,) = messages
    assert f'documents that lack "score": {len(meeting(lambda r: "score" not in r))}.' in message


@pytest.mark.parametrize(
    ("condition", "problem"),
    [
        ("scor > 1", "no field 'scor'"),
        ('lang = "en"', "no field 'en', and text goes in single quotes"),
        ("lang = ", "syntax error"),
        ("", "is empty"),
        ("lang > 3", "Cannot compare"),
        ("random() < 0.5", "use sample"),
        ("score > avg(score)", "aggregate"),
        ("score > (SELECT 0)", "one expression"),
        ("true) LIMIT (1", "one expression"),
        ("true); SELECT (1", "one expression"),
        ("(" * 2000 + "true" + ")" * 2000 + " +", "cannot be used"),
        ("a\0", "valid text"),
    ],
    ids=range(12),
)
def test_a_bad_condition_gets_the_fields_and_their_types(data, condition, problem):
    with pytest.raises(OptionError, match=problem) as error:
        data.select(condition)
    assert "lang VARCHAR, url VARCHAR, score DOUBLE, number BIGINT" in str(error.value)


def test_a_condition_cannot_read_or_write_files(data, tmp_path):
    (secret := tmp_path / "secret.csv").write_text("lang\nen\n")
    for condition in [
        f"lang IN (SELECT lang FROM '{secret}')",
        f"read_text('{secret}') IS NOT NULL",
        f"true); COPY (SELECT 1) TO '{tmp_path}/made.csv'; SELECT (1",
        "getenv('HOME') <> ''",
    ]:
        with pytest.raises(OptionError, match="cannot be used"):
            data.select(condition)
    assert [path.name for path in tmp_path.iterdir()] == ["secret.csv"]


def test_types_are_those_of_the_whole_dataset(tmp_path):
    """Each odd value comes in the last shard, long after the first documents."""
    records = [{**each, "n": 1, "meta": {"tags": ["a"]}} for each in pages(400)]
    records[-1] |= {"n": 1.5, "late": True, "id": 2**70 + 1, "meta": {"tags": ["b"], "site": "x"}}
    records[-2] |= {"lang": 7, "url": "\ud83d}{", "score": math.nan, "number": -1, "id": 2**70}
    data = crawl(tmp_path, records, keep="lang,url,score,n,meta,late,id,number")
    for condition in [
        "n > 1.2",
        "late",
        f"id = {2**70 + 1}",
        "meta.site = 'x'",
        "\"meta/site\" = 'x'",
    ]:
        assert numbers(data.select(condition)) == [399], condition
    assert numbers(data.select("list_contains(meta.tags, 'b')")) == [399]
    for condition in ["lang = '7'", "url = '?}{'", "number = -1"]:
        assert numbers(data.select(condition)) == [398], condition
    assert 398 not in numbers(data.select("score > 0"))
    assert list(data.group_by("meta/site")) == ["x", None]


def test_a_nan_is_a_missing_value_of_any_type(tmp_path, messages):
    """That is how pandas writes one."""
    lacking = dict.fromkeys(["lang", "url", "score"], math.nan)
    records = [{"text": "a", "lang": "en", "url": ["x"], "score": 0.5}]
    data = crawl(tmp_path, records + [{"text": str(n), **lacking} for n in range(40)])
    for condition in ("lang <> 'de'", "list_contains(url, 'x')", "score > 0"):
        assert numbers(data.select(condition)) == [0]
        assert '": 40.' in messages[-1]
    assert min(map(len, data.split({"a": 1, "b": 1}, key="lang").values())) > 9


def test_numbers_that_were_kept_from_a_csv_file_compare_as_numbers(tmp_path):
    rows = [["text", "score", "zip"], ["a", "9", "007"], ["b", "10.5", "7"], ["c", "", "7"]]
    with (path := tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    tokenizer = chat.byte_tokenizer(tmp_path / "tokenizer")
    data = tfshards.tokenize(
        path, tmp_path / "out", tokenizer=tokenizer, keep="score,zip", workers=1
    )
    assert numbers(data.select("score > 9.5")) == [1]
    assert numbers(data.select("score IS NULL")) == [2]
    assert numbers(data.select("zip = '7'")) == [1, 2]


def test_targets_and_lengths_leave_out_the_padding_of_packs(tmp_path):
    chats = chat.chat_dataset(tmp_path, chat.conversations(60))
    for data in (chats, tfshards.pack(chats, tmp_path / "packs", seq_len=400, workers=1)):
        found = chat.masked(data)
        expected = meeting(lambda each: sum(each[1]) > 20 and len(each[0]) % 2, found)
        selection = data.select("num_targets > 20 AND num_tokens % 2 = 1")
        assert numbers(selection) == expected
        assert [ids.tolist() for ids in selection] == [found[n][0] for n in expected]


def test_a_condition_on_rows_sees_nulls_lists_and_members(tmp_path):
    rows = [
        {"age": None if n % 3 else n, "w": n / 10, "tags": ["a"] * (n % 2), "m": {"k": f"é{n % 4}"}}
        for n in range(30)
    ]
    path = chat.write_lines(tmp_path / "rows.jsonl", rows)
    data = tfshards.import_table(
        path, tmp_path / "out", dtype={"w": "float32"}, num_shards=3, workers=1
    )
    for condition, test in [
        ("age > 10", lambda r: (r["age"] or 0) > 10),
        ("age IS NULL AND len(tags) = 1", lambda r: r["age"] is None and r["tags"]),
        ("w = 0.1", lambda r: r["w"] == 0.1),
        ("m.k = 'é1' OR \"m/k\" = 'é2'", lambda r: r["m"]["k"] in ("é1", "é2")),
    ]:
        assert numbers(data.select(condition)) == meeting(test, rows), condition
    assert [row["m/k"] for row in data.select("row IN (2, 30)")] == ["é1", "é1"]
    assert {k: len(v) for k, v in data.group_by("m/k").items()} == {
        "é0": 8,
        "é1": 8,
        "é2": 7,
        "é3": 7,
    }
    with pytest.raises(OptionError, match=r"age BIGINT, w FLOAT, tags VARCHAR\[\]"):
        data.select("height > 1")
    with pytest.raises(OptionError, match="single number or text"):
        data.group_by("tags")


def test_a_lookup_in_the_index_combines_with_the_rest(tmp_path):
    rows = (
        {"n": n, "label": n % 3, "raw": bytes([n % 2, 255]), "all": [bytes([n + 90, 255])]}
        for n in range(20)
    )
    data = tfshards.write(rows, tmp_path / "out", index_fields=["label"], workers=1)
    assert numbers(data.where("label", 1) & data.select("n > 9")) == [10, 13, 16, 19]
    assert numbers(data.where("label", 1).select("n < 5")) == [1, 4]
    assert numbers(data.select(r"""list_contains("all", 'a\xFF'::BLOB)""")) == [7]
    assert list(data.group_by("raw")) == [b"\0\xff", b"\1\xff"]


def test_groups_cover_every_document_once(data):
    groups = data.group_by("lang")
    assert list(groups) == ["de", "en", "fr"]
    for lang, group in groups.items():
        assert numbers(group) == meeting(lambda r, lang=lang: r["lang"] == lang)
        assert group.tokens().tolist() == data.select(numbers=numbers(group)).tokens().tolist()
    assert numbers(data.group_by("score")[None]) == meeting(lambda r: "score" not in r)
    with pytest.raises(OptionError, match=r"names no field: 'language'\. The fields are: lang "):
        data.group_by("language")


def is_near(count, total, share):
    return abs(count - total * share) < 4 * math.sqrt(total * share * (1 - share))


@pytest.mark.parametrize("key", [None, "url", ["url", "lang"], "score"])
def test_a_split_is_disjoint_and_complete_and_survives_growth(data, tmp_path, key):
    shares = {"train": 6, "validation": 2, "test": 2}
    parts = {name: numbers(part) for name, part in data.split(shares, key=key).items()}
    assert list(parts) == list(shares)
    assert sorted(n for part in parts.values() for n in part) == list(range(900))
    if key == "url":
        urls = [{PAGES[n]["url"] for n in part} for part in parts.values()]
        assert sum(map(len, urls)) == 300
        assert is_near(len(urls[0]), 300, 0.6)
    elif key is None:
        assert is_near(len(parts["test"]), 900, 0.2)
    crawl(tmp_path, PAGES[:300], store_as="bytes", shard_tokens=999)
    grown = crawl(tmp_path, PAGES[300:] + PAGES[:50], part="b", store_as="bytes", append=True)
    for name, part in grown.split(dict(reversed(shares.items())), key=key).items():
        assert numbers(part) == parts[name] + [900 + n for n in parts[name] if n < 50]


def test_samples_are_independent_of_each_other_and_of_splits(data, tmp_path):
    one, other = data.sample(0.5, seed=0), data.sample(0.5, seed=1)
    halves = data.split({"a": 1, "b": 1})
    assert numbers(one) == numbers(data.sample(0.5))
    assert is_near(len(one), 900, 0.5)
    for selection in (one & other, one & halves["a"], other & halves["b"], one.sample(0.5)):
        assert is_near(len(selection), 900, 0.25)
    halves["a"].save(tmp_path / "a")
    assert is_near(len(tfshards.open(tmp_path / "a").split({"a": 1, "b": 1})["b"]), 900, 0.25)
    english = data.select("lang = 'en'")
    assert numbers(english.sample(0.5)) == numbers(english & one)
    assert (len(data.sample(0)), len(data.sample(1))) == (0, 900)
    assert set(
        collections.Counter(PAGES[n]["url"] for n in numbers(data.sample(0.3, key="url"))).values()
    ) == {3}


def test_the_copy_of_a_sample_or_a_part_can_be_divided_again(data, tmp_path):
    halves, some = {"a": 1, "b": 1}, data.sample(0.7).split({"a": 1, "b": 1})["a"]
    copy = tfshards.reshard(some, tmp_path / "copy", workers=1)
    packs = tfshards.pack(copy, tmp_path / "packs", seq_len=99, workers=1)
    tfshards.Plan(some, global_batch_size=1, seed=0, seq_len=8).save(tmp_path / "plan.json")
    of_plan = tfshards.open(tfshards.Plan.load(tmp_path / "plan.json").datasets[0])
    expected = len(some.sample(0.5)), len(some.split(halves)["b"])
    assert all(is_near(count, len(some), 0.5) for count in expected)
    for each in (copy, copy.select(numbers=range(len(some))), packs, of_plan):
        assert (len(each.sample(0.5)), len(each.split(halves)["b"])) == expected


def test_a_selection_of_the_same_tokens_does_not_bring_its_fields(data, tmp_path):
    data.select("number < 99").save(tmp_path / "first")
    bare = crawl(tmp_path, PAGES, keep=()).select(numbers=range(50))
    found = tfshards.select(tmp_path / "first", without=bare, where="lang = 'en'")
    assert numbers(found) == [n for n in range(50, 99) if PAGES[n]["lang"] == "en"]


def test_answers_to_one_prompt_stay_in_one_part(tmp_path):
    talks = [chat.talk(f"Question {n // 4}", f"Answer {n}") for n in range(200)]
    data = chat.chat_dataset(tmp_path, talks)
    asked = [{n // 4 for n in numbers(part)} for part in data.split({"a": 1, "b": 1}).values()]
    assert (len(asked[0] & asked[1]), all(asked)) == (0, True)
    asked = [{n // 4 for n in numbers(p)} for p in data.split({"a": 1, "b": 1}, key="all").values()]
    assert len(asked[0] & asked[1]) > 30


def test_rows_with_one_tokenized_text_stay_in_one_part(tmp_path):
    path = chat.write_lines(
        tmp_path / "a.jsonl", ({"id": n, "text": f"t{n % 40}"} for n in range(200))
    )
    tokenizer = chat.byte_tokenizer(tmp_path / "tokenizer")
    data = tfshards.import_table(
        path, tmp_path / "out", tokenize=["text"], tokenizer=tokenizer, workers=1
    )
    texts = [{n % 40 for n in numbers(part)} for part in data.split({"a": 1, "b": 1}).values()]
    assert (len(texts[0] & texts[1]), all(texts)) == (0, True)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({}, "either --shares"),
        ({"shares": {"a": -1, "b": 2}}, "numbers from 0 up"),
        ({"shares": "a:x"}, "numbers from 0 up"),
        ({"shares": "98,2"}, "a name for each part"),
        ({"shares": "a:0"}, "above 0"),
        ({"shares": "a:1,a:2"}, "twice"),
        ({"shares": "a:1", "key": "ur"}, "names no field: 'ur'"),
    ],
)
def test_a_bad_split_leaves_nothing(data, out, options, problem):
    with pytest.raises(OptionError, match=problem):
        tfshards.split(data, out, **options)
    assert not out.exists()


def test_a_common_key_is_reported(data, messages):
    data.split({"train": 9, "test": 1}, key="lang")
    assert any("where its share is 90" in each for each in messages)


def test_a_saved_selection_follows_its_dataset_and_no_other(tmp_path):
    (old := tmp_path / "old").mkdir()
    english = (first := crawl(old, PAGES[:200])).select("lang = 'en'")
    english.save(old / "english")
    english.save(old / "english")
    crawl(old, PAGES[200:300], part="b", append=True)
    assert numbers(first.select("lang = 'en'")) == numbers(english)
    new = old.rename(tmp_path / "new")
    saved, expected = (
        tfshards.open(new / "english"),
        meeting(lambda r: r["lang"] == "en", PAGES[:200]),
    )
    assert (numbers(saved), saved.version, saved.path) == (expected, 1, str(new / "data"))
    assert len(~saved) == 200 - len(expected)
    assert [ids.tolist() for ids in saved] == [ids_of(PAGES[n]) for n in expected]
    later = tfshards.open(new / "data").select("number >= 250")
    assert numbers(saved | later) == expected + list(range(250, 300))
    with pytest.raises(DatasetError, match="holds a different selection: lang = 'en'"):
        later.save(new / "english")
    with pytest.raises(DatasetError, match="holds a dataset"):
        later.save(new / "data", overwrite=True)
    with pytest.raises(DatasetError, match="is a saved selection"):
        crawl(new, PAGES[:9], name="english", overwrite=True)
    crawl(new, PAGES[1:200], overwrite=True)
    with pytest.raises(DatasetError, match="has been replaced since the selection"):
        tfshards.open(new / "english")
    with pytest.raises(DatasetError, match="replaced"):
        saved.tokens()
    shutil.rmtree(new / "data")
    with pytest.raises(DatasetError, match="is not at"):
        tfshards.open(new / "english")


def test_a_saved_selection_is_no_input_file(data, tmp_path, out):
    data.select(numbers=[1]).save(tmp_path / "in/some")
    for command in (tfshards.import_table, tfshards.import_tokens, tfshards.tokenize):
        with pytest.raises(DatasetError, match="is a saved selection"):
            command(tmp_path / "in/some", out, workers=1)
    chat.write_lines(tmp_path / "in/a.jsonl", [{"n": 1}])
    assert list(tfshards.import_table(tmp_path / "in", out, workers=1)) == [{"n": 1}]


def test_a_saved_selection_is_small_and_notices_damage(data, out):
    data.select("number < 3").save(out)
    (out / "notes.txt").write_text("mine")
    data.sample(0.5).save(out, overwrite=True)
    manifest, notes, members = sorted(out.iterdir())
    assert (notes.read_text(), members.stat().st_size < 2 * 900) == ("mine", True)
    members.write_bytes(members.read_bytes()[:-1] + b"x")
    with pytest.raises(DatasetError, match="fails its checksum"):
        tfshards.verify(out)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"shards": "7"}))
    with pytest.raises(DatasetError, match="is damaged"):
        tfshards.open(out)


def test_the_commands_count_save_and_leave_out(data, tmp_path, call):
    english = meeting(lambda r: r["lang"] == "en")
    tokens = sum(len(ids_of(PAGES[n])) for n in english)
    counts = f"{len(english)} of 900 documents, with {tokens:,} of {data.num_tokens:,} tokens"
    assert f"\nen: {counts}\n" in call("split", data.path, "--by=lang", "--out_dir=by").stdout
    flags = "--where=number >= 0", "--without=by/de,by/fr", "--workers=2"
    assert call("select", data.path, *flags, "--out_dir=rest").stdout == f"{counts}\n"
    assert numbers(tfshards.open(tmp_path / "rest")) == english
    assert sorted(path.name for path in (tmp_path / "by").iterdir()) == ["de", "en", "fr"]


def test_no_part_of_an_earlier_split_stays_beside_the_new_ones(data, out):
    tfshards.split(data, out, by="lang")
    tfshards.split(data, out, shares="train:8,validation:1,test:1")
    with pytest.raises(DatasetError, match="test is a part of an earlier split"):
        tfshards.split(data, out, shares="train:9,validation:1")
    tfshards.split(data, out, shares="train:90%,validation:10%", overwrite=True)
    assert sorted(path.name for path in out.iterdir()) == ["de", "en", "fr", "train", "validation"]
    assert len(tfshards.open(out / "train")) + len(tfshards.open(out / "validation")) == 900
    tfshards.split(data.select("number > 9"), out, shares="train:1,test:1", overwrite=True)
    assert sorted(path.name for path in out.iterdir()) == ["de", "en", "fr", "test", "train"]


def test_any_value_gets_a_folder_inside_out_dir(tmp_path, out):
    values = [
        "..",
        "/etc",
        "a/b",
        "",
        None,
        "(none)",
        "x" * 300,
        "x" * 301,
        "\n\0",
        "manifest.json",
        "en",
        "EN",
    ]
    data = crawl(tmp_path, [{"text": "a", "lang": each} for each in values], keep="lang")
    tfshards.split(data, out, by="lang")
    assert sorted(n for path in out.iterdir() for n in numbers(tfshards.open(path))) == list(
        range(12)
    )
    assert len({path.name.lower() for path in out.iterdir()}) == 12


def test_an_interrupted_job_resumes(tmp_path, out, messages):
    data = crawl(tmp_path, PAGES)
    whole = (last := Path(data.files[-1])).read_bytes()
    last.write_bytes(bytes(len(whole)))
    with pytest.raises(DatasetError):
        tfshards.select(data, out, sample=0.5)
    last.write_bytes(whole)
    resumed = tfshards.select(data, out, sample=0.5)
    assert any(each.startswith("Resuming") for each in messages)
    assert resumed.tokens().tolist() == data.sample(0.5).tokens().tolist()
    assert len(list(out.iterdir())) == 2


@pytest.mark.slow
def test_beam_gives_the_same_parts(data, out):
    parts = tfshards.split(data, out, shares="a:1,b:1", runner="beam")
    assert numbers(tfshards.open(out / "a")) == numbers(parts["a"])
    assert numbers(parts["a"]) == numbers(data.split({"a": 1, "b": 1})["a"])


@pytest.mark.parametrize(
    "name", ["format-1/tokens-list", "format-1/rows-bytes", "format-2/chat", "format-2/appended"]
)
def test_datasets_of_released_formats_can_be_selected_and_copied(name, tmp_path):
    data = tfshards.open(FIXTURES / name)
    data.select("number % 2 = 1").save(tmp_path / "odd")
    copy = tfshards.reshard(tmp_path / "odd", tmp_path / "copy", workers=1)
    if data.manifest["kind"] == "tokens":
        assert chat.masked(copy) == chat.masked(data)[1::2] != []
    else:
        np.testing.assert_equal(list(copy), list(data)[1::2])
    assert sum(map(len, data.split({"a": 1, "b": 1}).values())) in (
        len(data),
        data.manifest.get("num_documents"),
    )
