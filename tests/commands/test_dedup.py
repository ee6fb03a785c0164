"""`dedup`, against sets and exact Jaccard similarities in plain Python."""

import collections
import json
import pickle
import random
import string
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import tfshards
from tests.support import chat
from tests.support.crawl import crawl, numbers
from tfshards import DatasetError, OptionError

FIXTURES = Path(__file__).parents[1] / "fixtures"
BIG = {"record_tokens": 4096, "shard_tokens": 1 << 20}


def text(seed, length=200):
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=length))


def documents(folder, texts, name="data", **options):
    return crawl(folder, [{"text": each} for each in texts], name, keep=(), **options)


def table(folder, rows, name="rows", tokenize="a,b"):
    tokenizer = chat.byte_tokenizer(folder / "tokenizer") if tokenize else None
    path = chat.write_lines(folder / f"{name}.jsonl", rows)
    options = {"tokenize": tokenize, "tokenizer": tokenizer, "workers": 1}
    return tfshards.import_table(path, folder / name, **options)


def firsts(items, known=()):
    return [n for n, each in enumerate(items) if each not in known and items.index(each) == n]


def jaccard(*pair):
    a, b = ({(each + "$")[n : n + 5] for n in range(len(each) - 3)} for each in pair)
    return len(a & b) / len(a | b)


TEXTS = [text(n, 1 + n % 90) for n in np.random.default_rng(0).zipf(1.2, 600).tolist()]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return documents(tmp_path_factory.mktemp("dedup"), TEXTS)


def test_the_first_of_each_group_is_kept_and_the_largest_are_reported(data, call, out):
    kept = tfshards.dedup(data)
    assert numbers(kept) == numbers(pickle.loads(pickle.dumps(kept))) == firsts(TEXTS)
    assert [bytes(ids[:-1].tolist()).decode() for ids in kept] == list(dict.fromkeys(TEXTS))
    report = json.loads(call("dedup", data.path, "--json", "--out_dir", out).stdout)
    assert numbers(tfshards.open(out)) == firsts(TEXTS)
    assert report == kept.report
    assert report["removed"] == {"equal": 600 - len(set(TEXTS)), "similar": 0, "against": 0}
    commonest = collections.Counter(TEXTS).most_common(10)
    for group, (own, count) in zip(report["groups"], commonest, strict=True):
        rows = [each["origin"]["row"] for each in [group["first"], *group["repeats"]]]
        assert rows == [n for n, each in enumerate(TEXTS, 1) if each == own][:4]
        assert group["removed"] == count - 1
        assert group["text"].startswith(own[:40])


def test_the_report_is_safe_to_print(tmp_path):
    shown = str(tfshards.dedup(documents(tmp_path, ["\x1b[2J\n"] * 3, name="\x1b")))
    assert "2 equal to an earlier one" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize("near", [False, True])
def test_a_selection_against_others(data, tmp_path, near):
    other = documents(tmp_path, [*TEXTS[5:9], "new", "new"], eos="none", bos="<|im_start|>")
    odd, few = data.select("number % 2 = 1"), data.select(numbers=[0, 20, 40])
    known = {*TEXTS[5:9], *TEXTS[:41:20]}
    for against, held in [([other.path, few], known), (few, {*TEXTS[:41:20]})]:
        kept = tfshards.dedup(odd, against=against, near=near)
        assert numbers(kept) == [2 * n + 1 for n in firsts(TEXTS[1::2], held)]
        assert kept.report["removed"]["against"] == sum(each in held for each in TEXTS[1::2])
    assert not tfshards.dedup(data, against=data, near=near)
    assert not tfshards.dedup(data.select(numbers=[]), against=data, near=near)


@pytest.mark.parametrize(("threshold", "low", "high"), [(0.75, 0.5, 0.9), (0.5, 0.25, 0.7)])
def test_planted_copies_go_by_their_exact_similarity(tmp_path, threshold, low, high):
    rng, pairs = random.Random(0), []
    for seed in range(1500):
        copy = list(original := text(seed, rng.choice([20, 60, 300])))
        for _ in range(int(len(copy) * rng.random() ** 2 / 5)):
            copy[rng.randrange(len(copy))] = "#"
        pairs.append((original, "#" + "".join(copy)))
    data = documents(tmp_path, [each for side in zip(*pairs, strict=True) for each in side], **BIG)
    kept = tfshards.dedup(data, near=True, threshold=threshold)
    is_kept, exact = np.isin(range(3000), numbers(kept)), np.array([jaccard(*e) for e in pairs])
    assert is_kept[:1500].all()
    assert min((exact > high).sum(), (exact < low).sum()) > 50
    assert is_kept[1500:][exact > high].mean() <= 0.01
    assert is_kept[1500:][exact < low].mean() > 0.99
    assert kept.report["removed"] == {"equal": 0, "similar": 3000 - len(kept), "against": 0}


def test_short_documents_and_a_shared_template_are_not_similar(tmp_path):
    short = [f"{n:03}" for n in range(300)] + ["a" * n for n in range(1, 12)]
    templated = [text(0, 200) + text(n, 100) for n in range(1, 400)]  # Their similarity is 0.5.
    with_zeros = ["\0" * 9 + text(-n, 50) for n in range(1000, 1020)]
    data = documents(tmp_path, short + templated + with_zeros, **BIG)
    assert len(tfshards.dedup(data, near=True)) == data.num_documents


def test_the_result_does_not_depend_on_how_the_work_is_divided(tmp_path, monkeypatch):
    texts = [text(n % 7, 150 - n % 60) + text(n, n % 5) for n in range(300)] + ["same"] * 700
    whole = tfshards.dedup(documents(tmp_path, texts, **BIG), near=True)
    assert all(map(whole.report["removed"].get, ["equal", "similar"]))
    monkeypatch.setattr("tfshards._build.sorted_parts.SORTED_BYTES", 40_000)
    monkeypatch.setattr("tfshards._flow.facts._STRETCH_TOKENS", 97)
    monkeypatch.setattr("tfshards._flow.facts._BATCH_COUNT", 50)
    monkeypatch.setattr("tfshards._stages.duplicates.minhash._BLOCK", 80)
    monkeypatch.setattr("tfshards._stages.duplicates.groups._BLOCK", 64)
    divided = tfshards.dedup(documents(tmp_path, texts, overwrite=True), near=True, workers=2)
    assert (numbers(divided), divided.report) == (numbers(whole), whole.report)


@pytest.mark.parametrize("length", [3, 200_000])
def test_memory_is_bounded_for_many_repeats_and_for_long_documents(tmp_path, monkeypatch, length):
    count = 60_000 if length == 3 else 2
    np.save(path := tmp_path / "ids.npy", np.tile(np.arange(length, dtype=np.int32)[::-1], count))
    data = tfshards.import_tokens(path, tmp_path / "data", eos_id=0, workers=1)
    monkeypatch.setattr("tfshards._build.sorted_parts.SORTED_BYTES", 400_000)
    monkeypatch.setattr("tfshards._flow.facts._STRETCH_TOKENS", 1 << 14)
    monkeypatch.setattr("tfshards._flow.facts._BATCH_COUNT", 2000)
    monkeypatch.setattr("tfshards._stages.duplicates.groups._BLOCK", 1 << 12)
    monkeypatch.setattr("tfshards._sinks.links._PART_LINKS", 1 << 12)
    tracemalloc.start()
    try:
        assert numbers(tfshards.dedup(data, near=True)) == [0]
        assert tracemalloc.get_traced_memory()[1] < 4e6
    finally:
        tracemalloc.stop()


def test_loss_masks_count_and_padding_does_not(tmp_path):
    talks = [chat.talk("a", "b", "c", "d"), chat.talk("e", "f"), chat.talk("e", "f")]
    every = chat.chat_dataset(tmp_path, talks)
    last = chat.chat_dataset(tmp_path, talks, "last", train_on="last")
    both = tfshards.reshard([every, last], tmp_path / "both", workers=1)
    plain = documents(tmp_path, ["x", "yy", "x", "zzz", "x"])
    assert (
        numbers(tfshards.dedup(both)) == numbers(tfshards.dedup(both, against=plain)) == [0, 1, 3]
    )
    for source, count in [(both, 3), (plain, 3)]:
        packs = tfshards.pack(source, tmp_path / "packs", seq_len=90, overwrite=True, workers=1)
        assert len(tfshards.dedup(packs)) == count
        assert not tfshards.dedup(packs, against=source)
        assert not tfshards.dedup(source, against=packs)


def test_a_long_prompt_does_not_make_answers_similar(tmp_path):
    prompt, answer = text(0, 2000), text(1, 100)
    talks = [(prompt, answer), (prompt, text(2, 100)), (prompt + "?", answer), ("hi", answer)]
    chats = chat.chat_dataset(tmp_path, [chat.talk(*each) for each in talks])
    assert numbers(tfshards.dedup(chats, near=True)) == [0, 1, 3]
    talks += [(prompt, "yes"), (prompt, "no"), (prompt + "?", "no")]
    rows = table(tmp_path, [{"a": a, "b": b} for a, b in talks])
    assert numbers(tfshards.dedup(rows, near=True)) == [0, 1, 3, 4, 5]


def test_rows_go_by_their_tokenized_fields(tmp_path):
    values = [("ab", "c", 0), ("a", "bc", 0), ("ab", "c", 1), ("ab", "", 0), ("ab", "c", 0)]
    records = [dict(zip("abc", each, strict=True)) for each in values]
    rows, plain = table(tmp_path, records), table(tmp_path, records, "plain", ())
    assert numbers(kept := tfshards.dedup(rows)) == [0, 1, 3]
    assert "compared by a, b.\nDifferences in c did not count. --field=all" in str(kept)
    assert "compared by a, b, c.\nThe largest" in str(tfshards.dedup(plain))
    assert numbers(tfshards.dedup(rows, field="a")) == [0, 1]
    assert (
        numbers(tfshards.dedup(rows, field="all")) == numbers(tfshards.dedup(plain)) == [0, 1, 2, 3]
    )
    texts = documents(tmp_path, ["a", "c"])
    with pytest.raises(OptionError, match="Name the one to compare with --field"):
        tfshards.dedup(rows, against=texts)
    assert numbers(tfshards.dedup(rows, against=texts, field="a")) == [0]
    assert numbers(tfshards.dedup(texts, against=rows, field="b")) == [0]
    with pytest.raises(OptionError, match="--near compares tokenized fields"):
        tfshards.dedup(plain, near=True)
    with pytest.raises(OptionError, match="has other fields"):
        tfshards.dedup(plain, against=rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 0.9}, "no effect without --near"),
        ({"threshold": 75, "near": True}, "from 0.4 to 1; got 75"),
        ({"field": "text"}, "--field is for rows"),
    ],
)
def test_mistakes_are_refused(data, options, message):
    with pytest.raises(OptionError, match=message):
        tfshards.dedup(data, **options)


def test_another_tokenizer_is_refused(data, tmp_path, built, out):
    other = tfshards.tokenize(
        iter(["a"]), out, tokenizer=min(built.values()), eos="none", workers=1
    )
    with pytest.raises(OptionError, match="different tokenizers"):
        tfshards.dedup(data, against=other)


def test_an_interrupted_job_resumes(tmp_path, out, messages):
    data = documents(tmp_path, TEXTS)
    whole = (last := Path(data.files[-1])).read_bytes()
    last.write_bytes(bytes(len(whole)))
    with pytest.raises(DatasetError):
        tfshards.dedup(data, out)
    last.write_bytes(whole)
    assert numbers(tfshards.dedup(data, out)) == firsts(TEXTS)
    assert any(each.startswith("Resuming") for each in messages)
    assert len(list(out.iterdir())) == 2


@pytest.mark.parametrize("name", ["format-1/tokens-list", "format-1/rows-bytes", "format-2/chat"])
def test_datasets_of_released_formats(name):
    data = tfshards.open(FIXTURES / name)
    assert tfshards.dedup(data)
    assert not tfshards.dedup(data, against=data)


@pytest.mark.slow
def test_beam_gives_the_same_selection(data, out):
    tfshards.dedup(data, out, runner="beam", workers=1)
    assert numbers(tfshards.open(out)) == firsts(TEXTS)
