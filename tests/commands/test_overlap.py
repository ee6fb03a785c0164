"""`tfshards overlap`, against sets of n-grams."""

import json
import random

import pytest

import tfshards
from tests.support.chat import chat_dataset, talk, write_lines
from tests.support.corpus import WORDS, word_tokenizer
from tests.support.crawl import numbers
from tests.support.datasets import token_dataset
from tfshards import InputError, OptionError, Plan

LONG = "Photosynthesis turns the light of the sun into sugar, in the green leaves of plants."
SHORT = "Whence came Ozymandias?"
TEXTS = [
    "Nothing of note is here.",
    f"We all know that {LONG} So it goes.",
    f'He asked, "{SHORT}" and left.',
    f"Tell me: {SHORT}",
    f"Questions\n{SHORT}\n\n{LONG[:60]}",
    "Whence came the light?",
]


def share_in(item, document, ngram):
    size = min(ngram, len(item))
    known = {tuple(document[n : n + size]) for n in range(len(document) - size + 1)}
    starts = (n for n in range(len(item) - size + 1) if tuple(item[n : n + size]) in known)
    covered, places = {start + n for start in starts for n in range(size)}, set(range(len(item)))
    repeats = {n + k for n in places if item[n : n + 4] == [item[n]] * 4 for k in range(4)}
    if counted := places - repeats:
        return len(covered & counted) / len(counted)
    return float(covered == places)


def holders(found):
    items = found.report["items"]
    return {i["number"]: {each["number"]: each["share"] for each in i["found_in"]} for i in items}


@pytest.mark.parametrize("seed", range(6))
def test_it_agrees_with_sets_of_ngrams(seed, tmp_path, out, monkeypatch):
    for name, size in [
        ("_flow.facts._STRETCH_TOKENS", 53),
        ("_flow.findings._HELD_ROWS", 20),
        ("_stages.finding.ngrams._BLOCK", 37),
        ("_stages.finding.ngrams._PAIRS_AT_ONCE", 50),
        ("_stages.finding.ngrams._COMMON", (2, 6)),
        ("_stages.finding.overlap.LISTED_DOCUMENTS", 4),
    ]:
        monkeypatch.setattr(f"tfshards.{name}", size)
    rng = random.Random(seed)
    ngram, share = [1, 3, 4, 8][seed % 4], [0.5, 0, 1, 0.5, 0.7][seed % 5]

    def words(most):
        return rng.choices(WORDS[2 : 5 + 60 // ngram**2], k=rng.randint(1, most))

    phrase = words(9)
    items = [rng.choice([[], phrase]) + words(rng.choice([3, 25])) for _ in range(40)]
    parts = [*items[:20], *(item[rng.randrange(len(item)) :] for item in items), phrase, words(150)]
    documents = [words(9) + rng.choice(parts) + rng.choice(parts) for _ in range(60)]
    options = word_tokenizer(tmp_path) | {"eos": "none", "record_tokens": 16, "shard_tokens": 700}
    data = tfshards.tokenize(map(" ".join, documents), out, **options)
    found = tfshards.overlap(data, map(" ".join, items), ngram=ngram, share=share, workers=1)
    shares = [[share_in(item, document, ngram) for document in documents] for item in items]
    ranked = [sorted((-s, n) for n, s in enumerate(own) if s >= max(share, 1e-9)) for own in shares]
    assert numbers(found) == sorted({number for own in ranked for _, number in own}) != []
    assert [each["num_found"] for each in found.report["items"]] == [len(e) for e in ranked if e]
    assert holders(found) == {
        item: pytest.approx({number: -s for s, number in own[:4]}, abs=1e-6)
        for item, own in enumerate(ranked)
        if own
    }


def test_indentation_is_no_overlap(out):
    indent = "\n" + " " * 16
    item = f"if ready:{indent}start(engine){indent}return speed"
    data = tfshards.tokenize(iter([f"A poem{indent}of roses", item]), out, tokenizer="gpt2")
    assert holders(tfshards.overlap(data, iter([item]))) == {0: {1: 1}}


@pytest.mark.parametrize("name", ["gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_an_item_is_found_whatever_stands_around_it(name, out):
    data = tfshards.tokenize(iter(TEXTS), out, tokenizer=name, workers=1)
    items = iter([LONG, f" {SHORT}\n", "Whence came it?"])
    found = tfshards.overlap(data, items, share=1, workers=1)
    assert holders(found) == {0: {1: 1}, 1: {2: 1, 3: 1, 4: 1}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tfshards.tokenize(iter(TEXTS), tmp_path_factory.mktemp("overlap"), workers=1)


def test_the_command_reads_files_and_says_when(data, tmp_path, call):
    (tmp_path / "test.csv").write_text(f'id,question\n1,Who?\n2,"{LONG}"\n')
    plan = Plan(data, global_batch_size=1, seq_len=8, seed=0).exclude(0, data, [4])
    plan.save(tmp_path / "plan.json")
    flags = ["--items=test.csv", "--text_key=question", "--steps=20", "--workers=1"]
    lines = call("overlap", "plan.json", *flags, "--out_dir=out").stdout.splitlines()
    exposures = plan.exposures(tmp_path / "out", 20)
    assert lines == [
        f"{data.path}: found 1 of 2 items, in 2 of 6 documents.",
        "Before step 20, the plan trained on 1 of them.",
        "Items that it trained on: 1.",
        "",
        f"Item 1: {tmp_path}/test.csv:3",
        f'    "{LONG}"',
        "  100% is in document 1: item 2 of an iterable",
        f"    Trained on at steps {str(exposures[1])[1:-1]}. It next comes at step "
        f"{exposures.next_steps[1]}.",
        "  72% is in document 4: item 5 of an iterable",
        "    Not trained on. No later step trains on it.",
    ]
    (item,) = json.loads(call("overlap", "plan.json", *flags, "--json").stdout)["items"]
    assert item["found_in"][0]["steps"] == exposures[1]


def test_items_from_datasets_and_rows_on_both_sides(data, tmp_path):
    table = write_lines(tmp_path / "a.jsonl", [{"q": "Who?", "a": ""}, {"q": SHORT, "a": TEXTS[0]}])
    t5 = {"tokenizer": "google-t5/t5-small", "workers": 1}
    rows = tfshards.import_table(table, tmp_path / "rows", tokenize="q,a", **t5)
    items = tfshards.overlap(data, rows).report["items"]
    assert [(e["number"], e["field"], e["num_found"]) for e in items] == [(1, "q", 3), (1, "a", 1)]
    assert numbers(tfshards.overlap(data, [rows.path], text_key="a")) == [0]
    assert holders(tfshards.overlap(rows, data.select("number < 2"))) == {0: {1: 1}}
    assert numbers(tfshards.overlap(data, data.select(numbers=[5]))) == [5]
    ids = token_dataset(tmp_path / "ids", [1, 2, 3, 9, 1, 2, 3, 3, 9], starts=[0, 3, 7])
    assert holders(tfshards.overlap(ids, ids)) == {0: {0: 1, 1: 1}, 1: {1: 1}, 2: {2: 1}}


@pytest.mark.parametrize("train_on", ["last", "all"])
def test_a_template_and_a_system_prompt_are_no_overlap(train_on, tmp_path):
    def dataset(name, pairs):
        talks = [[{"role": "system", "content": LONG}, *talk(*pair)] for pair in pairs]
        return chat_dataset(tmp_path, talks, name, train_on=train_on)

    known = [(SHORT, "Egypt"), ("2+2", "4"), ("Name a fish", "Cod")]
    train = dataset("train", [("Hi", "Hello"), *known])
    test = dataset("test", [("Bye", "Ciao"), known[1], (SHORT, "Greek"), ("Why?", "Because")])
    expected = {1: {2: 1}, 2: {1: pytest.approx(len(SHORT) / len(SHORT + "Greek"), abs=0.03)}}
    assert holders(tfshards.overlap(train, test)) == expected
    assert numbers(tfshards.overlap(train, test.select(numbers=[0]))) == []
    assert numbers(tfshards.overlap(train, dataset("same", [known[2]] * 3))) == [3]


def test_mistakes(data, monkeypatch):
    with pytest.raises(InputError, match="no item with any text"):
        tfshards.overlap(data, iter([" "]), workers=1)
    monkeypatch.setattr("tfshards._commands.items.MAX_ITEM_TOKENS", 9)
    for items, arguments, message in [
        (data, {}, "over 9 tokens"),
        (data, {"ngram": 0}, "ngram must be"),
        (data, {"share": 50}, "share must be"),
        (data, {"separator": "\n"}, "separator is for items in files"),
        ([data, data], {}, "or one dataset"),
    ]:
        with pytest.raises(OptionError, match=message):
            tfshards.overlap(data, items, **arguments)
