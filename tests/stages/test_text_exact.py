"""Streamed ids against one-shot ids."""

import json
import random

import numpy as np
import pytest

import tfshards
from tests.support.text import EOT, HUB, awkward_text, documents_of, gpt2_documents, one_shot
from tfshards._stages.text import cuts, documents, rules
from tfshards._tokenizers.files import TokenizerFile

BUILT = [
    "prefix-on-everything",
    "prefix-on-first",
    "prefix-space",
    "digit-groups",
    "quoted",
    "long-repeat",
    "fixed-length",
    "one-word",
]
NO_CUTS = {"quoted", "fixed-length"}


def write(path, text):
    path.write_bytes(text.encode())
    return path


@pytest.fixture
def pieces(monkeypatch):
    """The length of every piece that is encoded in this process."""
    lengths = []

    def spy(piece, engine):
        lengths.append(sum(map(len, piece.parts)))
        return cuts.encode_piece(piece, engine)

    monkeypatch.setattr("tfshards._stages.text.encoder.encode_piece", spy)
    return lengths


@pytest.fixture(scope="module", params=HUB + BUILT)
def any_name(request):
    """The scope makes pytest run a tokenizer's tests together, while it is still loaded."""
    return request.param


def test_a_long_document_has_its_one_shot_ids(any_name, built, sizes, pieces, tmp_path, out):
    name, tokenizer = any_name, built.get(any_name, any_name)
    text = awkward_text(random.Random(name), 80_000)
    sizes(block=301, task=5003)
    data = tfshards.tokenize(
        write(tmp_path / "a.txt", text), out, tokenizer=tokenizer, bos="none", eos="none", workers=1
    )
    assert documents_of(data) == [one_shot(text, tokenizer)]
    if name in NO_CUTS:
        assert not pieces
    else:
        assert len(pieces) > (5 if name == "one-word" else 40)


@pytest.mark.parametrize("special_tokens", ["match", "text"])
def test_short_documents_have_their_one_shot_ids(any_name, special_tokens, built, sizes, out):
    tokenizer, rng = built.get(any_name, any_name), random.Random(any_name)
    texts = [awkward_text(rng, rng.choice([1, 1, 5, 40, 2500])) for _ in range(120)]
    sizes(block=200, task=5000)
    options = {"bos": "none", "eos": "none", "special_tokens": special_tokens, "workers": 1}
    data = tfshards.tokenize(iter(texts), out, tokenizer=tokenizer, record_tokens=64, **options)
    expected = [one_shot(text, tokenizer, special_tokens == "text") for text in texts]
    assert documents_of(data) == list(filter(None, expected))
    assert data.manifest["skipped"].get("empty_documents", 0) == expected.count([])


@pytest.mark.parametrize("separator", ["\n", "\n\n", "<|endoftext|>", "aa", "。", " \n "])
@pytest.mark.parametrize("seed", range(3))
def test_separators_split_as_str_split_does(separator, seed, sizes, tmp_path, out):
    rng = random.Random(seed)
    text = awkward_text(rng, 30_000) + " word" * 900 + separator * rng.randint(0, 3)
    sizes(block=rng.choice([7, 64, 1000]), task=(task := rng.choice([11, 700, 2500])))
    text = text[: 300 * task] + text[-100 * task :] if task < 100 else text  # Tasks take the time.
    line_end = ["\n", "\r\n", "\r"][seed]
    path = write(tmp_path / "a.txt", "\ufeff" * (seed == 1) + text.replace("\n", line_end))
    data = tfshards.tokenize(path, out, separator=separator, workers=1, record_tokens=100)
    texts = text.split(separator)
    texts = texts if texts[-1] else texts[:-1]
    assert documents_of(data) == gpt2_documents(filter(None, texts))
    assert data.manifest["skipped"].get("empty_documents", 0) == texts.count("")


@pytest.mark.parametrize("name", ["gpt2", "google-t5/t5-small", "digit-groups", "prefix-on-first"])
def test_text_with_no_spaces_is_still_cut(name, built, sizes, pieces, tmp_path, out):
    rng, tokenizer = random.Random(1), built.get(name, name)
    text = "".join(rng.choices("中文没有空格日本語の文章です。，", k=40_000))
    sizes(block=3000, task=20_000)
    path = write(tmp_path / "a.txt", text)
    data = tfshards.tokenize(path, out, tokenizer=tokenizer, eos="none", workers=1)
    assert data.tokens().tolist() == one_shot(text, tokenizer)
    assert max(pieces, default=len(text)) < 10_000 or name.endswith(
        "t5-small"
    )  # To T5, all of it is one unknown.


@pytest.mark.parametrize("unit", ["7", "a", "the ", "ab", " ", "\n", "hello world. "])
@pytest.mark.parametrize("name", ["gpt2", "digit-groups", "prefix-on-everything"])
def test_periodic_text(unit, name, built, sizes, tmp_path, out):
    text, tokenizer = "x" + unit * (9001 // len(unit)) + "y", built.get(name, name)
    sizes(block=500, task=2000)
    path = write(tmp_path / "a.txt", text)
    data = tfshards.tokenize(path, out, tokenizer=tokenizer, eos="none", workers=1)
    assert data.tokens().tolist() == one_shot(text, tokenizer)


def test_a_special_token_at_every_distance_from_a_boundary(sizes, tmp_path):
    sizes(block=64, task=1024)
    text = "".join("ab" * 300 + "c" * shift + "<|endoftext|>" for shift in range(40))
    path = write(tmp_path / "a.txt", text)
    matched = tfshards.tokenize(path, tmp_path / "match", workers=1)
    plain = tfshards.tokenize(path, tmp_path / "text", special_tokens="text", workers=1)
    assert documents_of(matched) == gpt2_documents([text])
    assert documents_of(plain) == [[*one_shot(text, special_as_text=True), EOT]]
    assert (matched.tokens() == EOT).sum() == 41
    assert (plain.tokens() == EOT).sum() == 1


def test_a_cut_that_distant_text_refutes_stops_the_run(built, sizes, monkeypatch, tmp_path, out):
    monkeypatch.setattr(rules, "cut_places", lambda _: rules.Places.ANYWHERE)
    sizes(block=700, task=100_000)
    text = "".join(random.Random(0).choices(["the", "word", "is", "that"], k=9000))
    path = write(tmp_path / "a.txt", text)
    options = {"tokenizer": built["long-repeat"], "eos": "none"}
    with pytest.raises(tfshards.InputError, match="--whole_documents"):
        tfshards.tokenize(path, out, workers=1, **options)
    data = tfshards.tokenize(path, out, whole_documents=True, **options)
    assert data.tokens().tolist() == one_shot(text, built["long-repeat"])


def test_a_stretch_past_the_limit_is_refused(built, sizes, monkeypatch, tmp_path, out):
    monkeypatch.setattr(documents, "MAX_STRETCH", 5000)
    sizes(block=100, task=1000)
    path = write(tmp_path / "a.txt", "word " * 2000)
    with pytest.raises(tfshards.InputError, match=r"a\.txt: a document runs for over 5,000"):
        tfshards.tokenize(path, out, tokenizer=built["one-word"], eos="none", workers=1)
    assert tfshards.tokenize(path, out, workers=1).num_tokens == 2002


def test_real_tokenizers_can_be_cut():
    for name in HUB:
        description = json.loads(TokenizerFile.find(name).content)
        assert rules.cut_places(description) >= rules.Places.SPACES, name


def test_unigram_scores_that_round_are_cut_only_between_words():
    model = {"vocab": [["a", -1.1], ["b", -2.0]]}
    splitter = {"type": "Metaspace", "split": True}
    assert rules.cut_places({"model": model, "pre_tokenizer": splitter}) == rules.Places.SPACES
    assert rules.cut_places({"model": model}) == rules.Places.NOWHERE
    exact = {"vocab": [["a", float(np.float32(-7.1))]]}
    assert rules.cut_places({"model": exact}) == rules.Places.ANYWHERE


@pytest.mark.parametrize("store_as", ["list", "bytes"])
def test_bytes_do_not_depend_on_workers_blocks_or_engine(store_as, sizes, tmp_path):
    rng = random.Random(5)
    write(tmp_path / "a.txt", awkward_text(rng, 40_000))
    lines = (json.dumps({"text": awkward_text(rng, 300)}) + "\n" for _ in range(100))
    write(tmp_path / "b.jsonl", "".join(lines))
    results = []
    for number, (workers, engine) in enumerate(
        [(1, "tokenizers"), (3, "tokenizers"), (2, "gigatoken")]
    ):
        sizes(block=500 * (number + 1), task=3000 * (number + 1))
        inputs = [tmp_path / "a.txt", tmp_path / "b.jsonl"]
        options = {"shard_tokens": 5000, "record_tokens": 300, "store_as": store_as}
        data = tfshards.tokenize(
            inputs, tmp_path / f"{number}", workers=workers, engine=engine, **options
        )
        results.append(data.manifest["shards"])
    assert results[0] == results[1] == results[2]
    assert len(results[0]) > 5


def test_bytes_do_not_depend_on_the_version_of_tokenizers(out):
    """CI runs this under both. The checksums are those of the ids that the oracle gives."""
    texts = [awkward_text(random.Random(seed), 3000) for seed in range(5)]
    data = tfshards.tokenize(iter(texts), out)
    assert documents_of(data) == gpt2_documents(texts)
    assert [shard["crc32c"] for shard in data.manifest["shards"]] == ["b0fb4cff"]
