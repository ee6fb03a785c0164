"""No key is in both splits, whichever command makes them."""

import hashlib
import json

import pytest

import tfshards
from tests.support import chat
from tests.support.corpus import word_tokenizer
from tests.support.tables import as_tar, save

TEXTS = [f"w{n % 150} w{n * 7 % 150}" for n in range(600)]
SPACES = ["{}", "{}\n", " {}\r\n", "{}\u00a0"]
ROWS = [
    {"id": n, "text": SPACES[n // 150].format(text), "meta": {"site": f"site {n % 61}"}}
    for n, text in enumerate(TEXTS)
]


def is_held(key):
    """The rule as the manual gives it."""
    digest = hashlib.sha256("".join(str(key).split()).encode()).hexdigest()
    return int(digest[:16], 16) < 0.3 * 2**64


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def ids_in(data):
    if data.manifest["kind"] == "rows":
        return [row["id"] for row in data]
    return [data.origin(n)["id"] for n in range(data.num_documents)]


@pytest.fixture
def splits(tmp_path):
    def made(command, inputs, held_options=None, **options):
        options = {"holdout": 0.3, "workers": 1, "overwrite": True} | options
        held = options | {"split": "validation"} | (held_options or {})
        return command(inputs, tmp_path / "a", **options), command(inputs, tmp_path / "b", **held)

    return made


def check(made, keys):
    train, held = map(ids_in, made)
    assert held == [n for n, key in enumerate(keys) if is_held(key)]
    assert sorted(train + held) == list(range(len(keys)))
    assert made[0].manifest["splits"] == {"train": len(train), "validation": len(held)}


def test_texts_that_differ_in_white_space_and_id(splits, tmp_path):
    file, words = write(tmp_path / "a.jsonl", ROWS), word_tokenizer(tmp_path)
    check(splits(tfshards.tokenize, file, keep="id", **words), TEXTS)
    table = {"tokenize": "text", "tokenizer": words["tokenizer"]}
    check(splits(tfshards.import_table, file, {"columns": "id,text"}, **table), TEXTS)


def test_a_named_key_need_not_be_kept(splits, tmp_path):
    rows = [row | {"prompt": row["text"], "completion": " w1"} for row in ROWS]
    file, words = write(tmp_path / "a.jsonl", rows), word_tokenizer(tmp_path)
    for command, options in [
        (tfshards.tokenize, words | {"keep": "id"}),
        (tfshards.tokenize_chat, words | {"keep": "id"}),
        (tfshards.import_table, {"columns": "id"}),
    ]:
        made = splits(command, file, holdout_key="meta/site", **options)
        check(made, [row["meta"]["site"] for row in ROWS])
        with pytest.raises(tfshards.InputError, match='line 1: no "site" to decide its split'):
            splits(command, file, holdout_key="site", **options)


def test_a_table_with_no_text_needs_a_key(splits, tmp_path):
    file = write(
        tmp_path / "a.jsonl", [{"x": n % 9, "text": r["text"]} for n, r in enumerate(ROWS)]
    )
    with pytest.raises(tfshards.OptionError, match=r"needs --holdout_key"):
        splits(tfshards.import_table, file)
    train, held = (
        {(row["x"], row["text"].strip()) for row in data}
        for data in splits(tfshards.import_table, file, holdout_key="all")
    )
    assert len(held) > 90 and len(train | held) == 450 and not train & held


@pytest.mark.parametrize("other", [{"columns": "id,text"}, {"dtype": "id:float64"}])
def test_whole_rows_are_no_key_where_a_run_may_change_them(other, splits, tmp_path):
    file = write(tmp_path / "a.jsonl", ROWS)
    with pytest.raises(tfshards.InputError, match=r"could get other keys.*--holdout_key=text"):
        splits(tfshards.import_table, file, other, holdout_key="all")
    check(splits(tfshards.import_table, file, other, holdout_key="text"), TEXTS)


def test_the_default_key_must_be_that_of_the_other_split(tmp_path):
    def run(split, tokenize, **options):
        options |= {"tokenizer": word_tokenizer(tmp_path)["tokenizer"], "workers": 1}
        return tfshards.import_table(
            file, tmp_path / split, holdout=0.3, split=split, tokenize=tokenize, **options
        )

    file = write(tmp_path / "a.jsonl", [row | {"title": f"w{row['id']}"} for row in ROWS])
    train = run("train", "text,title")
    with pytest.raises(tfshards.InputError, match=r"would overlap\. Pass --holdout_key=text, or"):
        run("validation", "title,text")
    check([train, run("validation", "title,text", holdout_key="text")], TEXTS)
    assert run("train", "title,text", holdout_key="title", overwrite=True)


def test_several_answers_to_one_prompt(splits, tmp_path):
    def talk(n):
        greeting = [{"role": "assistant", "content": "Hello"}] * (n % 2)
        system = [{"role": "system", "content": f"Be {n}"}] * (n % 3 == 0)
        return [*system, *greeting, *chat.talk(ROWS[n]["text"], f"Answer {n}", f"And {n}?", "Yes")]

    file = write(tmp_path / "a.jsonl", [{"id": n, "messages": talk(n)} for n in range(600)])
    (template := tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role }} {{ m.content }} <eos> {% endfor %}"
    )
    words = word_tokenizer(tmp_path) | {"eos": "auto", "train_on": "all"}
    check(splits(tfshards.tokenize_chat, file, chat_template=template, keep="id", **words), TEXTS)


def test_one_image_with_several_captions(splits, tmp_path):
    members = {}
    for n in range(200):
        members |= {f"{n}.cls": b"%d" % n, f"{n}.jpg": b"\xff%d" % (n % 50), f"{n}.txt": b"%d" % n}
    folder = save(tmp_path / "in", {"a.tar": as_tar(members)})
    train, held = ({row["jpg"] for row in data} for data in splits(tfshards.import_files, folder))
    assert held and len(train | held) == 50 and not train & held


@pytest.mark.parametrize("common", ["w1", "w2"], ids=is_held)
def test_a_key_that_is_too_common(common, tmp_path, out):
    rows = [row | {"text": common} if row["id"] % 8 else row for row in ROWS]
    file, words = write(tmp_path / "a.jsonl", rows), word_tokenizer(tmp_path)
    for split in ("train", "validation"):
        with pytest.raises(tfshards.InputError, match=r"of 600 records.*same text.*--holdout_key"):
            tfshards.tokenize(file, out, holdout=0.3, split=split, **words)
    assert tfshards.tokenize(file, out, holdout=0.3, holdout_key="id", **words).num_documents > 380


def test_an_append_keeps_the_rule(tmp_path, out):
    options = word_tokenizer(tmp_path) | {"holdout": 0.3, "append": True, "keep": "id"}
    manifest = tfshards.tokenize(write(tmp_path / "a.jsonl", ROWS[:550]), out, **options).manifest
    later = write(tmp_path / "b.jsonl", [row | {"text": "w1"} for row in ROWS[550:]])
    with pytest.raises(tfshards.InputError, match="its holdout_key is 'text'"):
        tfshards.tokenize(later, out, holdout_key="id", **options)
    assert sum(tfshards.tokenize(later, out, **options).manifest["splits"].values()) == 600
    del manifest["recipe"]["options"]["holdout_key"]  # As the first two releases wrote it.
    (out / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(tfshards.InputError, match="Write both splits again"):
        tfshards.tokenize(later, out, **options)


def test_the_order_of_a_keys_names_does_not_count(tmp_path):
    file = write(tmp_path / "a.jsonl", ROWS)
    train, held = (
        tfshards.import_table(file, tmp_path / split, holdout=0.3, holdout_key=key, split=split)
        for split, key in [("train", "id,text"), ("validation", "text,id")]
    )
    assert sorted(row["id"] for row in [*train, *held]) == [row["id"] for row in ROWS]


@pytest.mark.parametrize("bad", [{"text": ["w1"]}, {"text": {"a": 1}}])
def test_bad_rows_are_in_no_split(bad, tmp_path, out):
    good = [{"text": f"w{n % 200} w{n // 200}"} for n in range(600)]
    file = write(tmp_path / "a.jsonl", [row for each in good for row in (each, bad)])
    words, options = word_tokenizer(tmp_path), {"holdout": 0.3, "bad_rows": "skip"}
    table = {"tokenize": "text", "columns": "text", "tokenizer": words["tokenizer"], "workers": 1}
    for data in (
        tfshards.import_table(file, out, **table, **options),
        tfshards.tokenize(file, tmp_path / "text", holdout_key="text", **words, **options),
    ):
        assert sum(data.manifest["splits"].values()) == len(good)


def test_a_row_with_no_key_is_a_bad_row(tmp_path, out):
    file = write(tmp_path / "a.jsonl", [*ROWS, {"text": "w1"}])
    options = word_tokenizer(tmp_path) | {"holdout": 0.3, "holdout_key": "id"}
    with pytest.raises(tfshards.InputError, match='line 601: no "id"'):
        tfshards.tokenize(file, out, **options)
    data = tfshards.tokenize(file, out, bad_rows="skip", **options)
    assert sum(data.manifest["splits"].values()) == len(ROWS)


def test_a_class_keeps_its_split_however_it_is_numbered(tmp_path):
    folder = save(tmp_path / "in", {f"{name}/1.jpg": name for name in "abcdefgh"})
    options = {"holdout": 0.5, "holdout_key": "label", "workers": 1}
    train, held = (
        tfshards.import_files(folder, tmp_path / split, split=split, labels=[*labels], **options)
        for split, labels in [("train", "abcdefgh"), ("validation", "hgfedcba")]
    )
    assert sorted(row["label_name"] for row in [*train, *held]) == [*"abcdefgh"]
