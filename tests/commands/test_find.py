"""`tfshards find`, against `needle in decode(document)`."""

import json
import random
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

import tfshards
from tests.support.chat import byte_tokenizer, write_lines
from tests.support.crawl import crawl, numbers, pages
from tests.support.datasets import token_dataset
from tests.support.text import awkward_text, built_tokenizers, documents_of
from tfshards import DatasetError, OptionError, Plan
from tfshards._tokenizers.files import TokenizerFile

PAGES = pages(400)
LLAMA = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return crawl(tmp_path_factory.mktemp("find"), PAGES)


def holding(needle, records=PAGES):
    return [number for number, page in enumerate(records) if needle in page["text"]]


@pytest.mark.parametrize(
    "name", ["gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small", "spiece.model", "llama"]
)
def test_it_finds_what_the_decoded_text_holds(name, tmp_path, out, monkeypatch):
    if name == "spiece.model":
        name = hf_hub_download("google-t5/t5-small", name)
    if name == "llama":
        decoder = {"decoder": {"type": "Sequence", "decoders": LLAMA}}
        description = built_tokenizers()["prefix-on-everything"] | decoder
        (name := tmp_path / "llama.json").write_text(json.dumps(description))
    rng = random.Random(0)
    texts = [
        awkward_text(rng, rng.choice([1, 30, 1500])) + " İßǅ ΟΔΟΣ ไทย x\u2028y" for _ in range(20)
    ]
    sizes = {"record_tokens": 64, "shard_tokens": 3000, "eos": "none", "workers": 1}
    data = tfshards.tokenize(iter(texts), out, tokenizer=name, **sizes)
    monkeypatch.setattr("tfshards._flow.facts._STRETCH_TOKENS", 333)
    monkeypatch.setattr("tfshards._stages.finding.text._PART_TOKENS", 41)
    decoded = list(map(TokenizerFile.find(name).load().decode, documents_of(data)))
    needles = [max(decoded, key=len), "\ufffd", "  ", "SS", "οδοσ", "中文", "x\u2028y", "ß"]
    for text in rng.choices(decoded, list(map(len, decoded)), k=8):
        start = rng.randrange(len(text))
        needles.append(text[start : start + rng.choice([1, 2, 5, 30])])
    for ignore_case, needle in zip([False, True] * 8, needles, strict=True):
        ignore_case |= needle == "οδοσ"
        fold = str.casefold if ignore_case else str
        counts = [fold(text).count(fold(needle)) for text in decoded]
        found = tfshards.find(data, needle, ignore_case=ignore_case, count=2)
        assert numbers(found) == [number for number, count in enumerate(counts) if count]
        assert found.report["num_matches"] == sum(counts)
        for match in found.report["matches"]:
            assert fold(needle) in fold(match["text"]) and len(match["text"]) <= len(fold(needle))
            assert match["before"] + match["text"] + match["after"] in decoded[match["number"]]


def test_the_command_prints_safe_text_and_saves(tmp_path, call):
    texts = ["nothing", "a \x1b[2J\n--dry-run b --dry-run", "--dry-run"]
    data = crawl(tmp_path, [{"text": text, "url": "u"} for text in texts], keep="url")
    assert call("find", "data", "--count=1", "--out_dir=out", "--", "--dry-run").stdout == (
        f"{data.path}: 3 matches in 2 of 3 documents.\n\n"
        f'Document 1: {tmp_path}/data-a.jsonl:2, url="u"\n'
        '    "a \\u001b[2J\\n[[--dry-run]] b --dry-run</s>"\n\n'
        "Raise --count to see 1 more document.\n"
    )
    assert numbers(tfshards.open(tmp_path / "out")) == [1, 2]
    report = json.loads(call("find", "out", "RUN B", "--ignore_case", "--json").stdout)
    assert report == tfshards.find(tmp_path / "out", "run b").report
    assert (report["num_searched"], report["matches"][0]["origin"]) == (2, data.origin(1))
    assert "find takes DATASET|PLAN TEXT" in call("find", "data", code=2).stderr


def test_selections_packs_and_workers(data, out):
    german = data.select("lang = 'de'")
    found = tfshards.find(german, "é a", workers=2)
    assert numbers(found) == sorted({*holding("é a")} & {*numbers(german)}) != []
    assert len(german - found) == len(german) - len(found)
    assert not tfshards.find(data, "</s>1") and not tfshards.find(data.select(numbers=[]), "a")
    packs = tfshards.pack(data, out, seq_len=128, workers=1)
    rows = [packs.origin(number)["row"] - 1 for number in numbers(tfshards.find(packs, "é a"))]
    assert sorted(rows) == holding("é a")
    assert tfshards.find(packs, "</s>").report["num_matches"] == len(PAGES)


def test_the_token_fields_of_rows(tmp_path, out):
    rows = [{"q": "one", "a": "two"}, {"q": "", "a": "none"}, {"q": "x", "a": None}] * 2
    options = {"tokenize": "q,a", "tokenizer": byte_tokenizer(tmp_path / "tokenizer"), "workers": 1}
    data = tfshards.import_table(write_lines(tmp_path / "a.jsonl", rows), out, **options)
    found = tfshards.find(data, "one")
    assert numbers(found) == [0, 1, 3, 4] and not tfshards.find(data, "onetwo")
    assert [match["field"] for match in found.report["matches"]] == ["q", "a", "q", "a"]
    assert numbers(tfshards.find(data, "one", field="a")) == [1, 4]
    plan = Plan(data.select("number > 0"), global_batch_size=5, seed=0)
    assert tfshards.find(plan, "two", steps=2).report["matches"][0]["steps"] == [0, 1]
    with pytest.raises(OptionError, match=r"tokenized fields \(q, a\); got 'b'"):
        tfshards.find(data, "one", field="b")


def test_a_plan_is_searched_as_far_as_it_reads(data, tmp_path, call):
    other, german = crawl(tmp_path, pages(50, 400)), data.select("lang = 'de'")
    plan = Plan([german, other], global_batch_size=4, seq_len=16, seed=0)
    plan.save(tmp_path / "plan.json")
    crawl(tmp_path, pages(50, 450), part="b", append=True)
    reports = json.loads(
        call("find", "plan.json", "é a", "--steps=30", "--json", "--out_dir=o").stdout
    )
    assert [report["num_searched"] for report in reports] == [len(german), 50]
    assert numbers(tfshards.open(tmp_path / "o/data(2)")) == holding("é a", pages(50, 400))
    found = tfshards.find(plan, "é a", steps=30)[data.path]
    exposures = plan.exposures(found, 30)
    assert found.report == reports[0]
    assert 0 < found.report["num_trained"] == sum(map(bool, exposures.values())) < len(found)
    for match in found.report["matches"]:
        assert match["steps"] == exposures[match["number"]]
        assert f"It next comes at step {exposures.next_steps[match['number']]}." in str(found)


@pytest.mark.parametrize("place", [0, 47, 95, 200])
def test_the_steps_of_a_match_itself(place, tmp_path, out, monkeypatch):
    monkeypatch.setattr("tfshards._flow.facts._STRETCH_TOKENS", 100)
    monkeypatch.setattr("tfshards._stages.finding.text._WINDOW_TOKENS", 50)
    texts = ["a" * 70, "b" * 33, "c" * place + "HERON!!" + "c" * (200 - place), "d" * 40]
    tokenizer = byte_tokenizer(tmp_path / "tokenizer")
    data = tfshards.tokenize(iter(texts), out, tokenizer=tokenizer, eos="none", workers=1)
    plan = Plan(data.select("number > 0"), global_batch_size=1, seq_len=4, seed=0)
    ids = set(data.tokens(103 + place, 110 + place).tolist())
    batches = tfshards.numpy.train_batches(plan, stop_step=150)
    steps = [step for step, batch in enumerate(batches) if ids & set(batch["inputs"][0].tolist())]
    found = tfshards.find(plan, "heron!!", ignore_case=True, steps=150, workers=1)
    assert found.report["matches"][0]["match_steps"] == steps
    assert f"This match itself was in steps {str(steps)[1:-1]}." in str(found)


def test_an_interrupted_search_resumes(tmp_path, out, messages):
    data = crawl(tmp_path, PAGES)
    whole = (last := Path(data.files[-1])).read_bytes()
    last.write_bytes(bytes(len(whole)))
    with pytest.raises(DatasetError):
        tfshards.find(data, "ab", out)
    last.write_bytes(whole)
    assert tfshards.find(data, "ab", out).report == tfshards.find(data, "ab").report
    assert any(each.startswith("Resuming") for each in messages)


@pytest.mark.slow
def test_beam_finds_the_same(data, tmp_path):
    found = tfshards.find(data, "ab", tmp_path / "a", runner="beam")
    assert found.report == tfshards.find(data, "ab").report
    items = data.select(numbers=[5, 300])
    found = tfshards.overlap(data, items, tmp_path / "b", runner="beam")
    assert found.report == tfshards.overlap(data, items).report


def test_mistakes_and_their_remedies(data, tmp_path, out, messages):
    for arguments, message in [
        ({"text": ""}, "not empty"),
        ({"text": "a", "steps": 3}, "steps is for a plan"),
        ({"text": "a", "field": "x"}, "field is for rows"),
        ({"text": "a", "tokenizer": "gpt2"}, "has its own"),
    ]:
        with pytest.raises(OptionError, match=message):
            tfshards.find(data, **arguments)
    ids = token_dataset(tmp_path / "ids", [15496, 995, 15496], starts=[0, 2])
    with pytest.raises(OptionError, match="--tokenizer=gpt2"):
        tfshards.find(ids, "lo wo")
    assert numbers(tfshards.find(ids, "lo wo", tokenizer="gpt2")) == [0]
    bert = {"tokenizer": "google-bert/bert-base-uncased", "workers": 1}
    uncased = tfshards.tokenize(iter(["At the Café."]), out, **bert)
    assert not tfshards.find(uncased, "Café") and "search for 'cafe'" in messages[-1]
    assert tfshards.find(uncased, "cafe")
