"""SentencePiece models, and what lies beside a `tokenizer.json`."""

import importlib.util
import io
import json
import os
import random
from pathlib import Path

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download

import tfshards
from tests.support.tables import save
from tests.support.text import awkward_text, documents_of, one_shot
from tfshards._tokenizers import library
from tfshards._tokenizers.pieces import PieceTokenizer

BERT = "google-bert/bert-base-uncased"


def description_of(name):
    return json.loads(Path(hf_hub_download(name, "tokenizer.json")).read_bytes())


def trained_bpe(**options):
    lines = awkward_text(random.Random(1), 20_000).replace("\0", "").splitlines()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=(model := io.BytesIO()),
        **{"model_type": "bpe", "vocab_size": 500, "byte_fallback": True, "minloglevel": 2},
        **options,
    )
    return model.getvalue()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Path(hf_hub_download("google-t5/t5-small", "spiece.model")).read_bytes(),
        trained_bpe,
        lambda: trained_bpe(split_by_whitespace=False, remove_extra_whitespaces=False),
    ],
    ids=["t5", "bpe", "bpe across spaces"],
)
def test_a_sentencepiece_model_gives_its_librarys_ids(make, tmp_path, out, sizes):
    sizes(1000, 4000)
    texts = [awkward_text(random.Random(n), 20_000) for n in range(2)] + ["the of </s>"]
    folder = save(tmp_path / "in", {f"{n}.txt": text for n, text in enumerate(texts)})
    model = save(tmp_path, {"tokenizer.model": make()}) / "tokenizer.model"
    oracle = sentencepiece.SentencePieceProcessor(str(model))
    data = tfshards.tokenize(folder, out, tokenizer=model, workers=2)
    assert documents_of(data) == oracle.encode(texts, add_eos=True)
    assert PieceTokenizer(model.read_bytes(), "").words_stand_alone() == (make is trained_bpe)
    other = tfshards.tokenize(iter(["the"]), tmp_path / "other", tokenizer=tmp_path, workers=1)
    both = tfshards.reshard([other, data], tmp_path / "both", workers=1)
    assert tfshards.head(both, documents=True, count=1) == ["the</s>"]


def test_a_file_that_is_no_tokenizer(tmp_path, out):
    for content, message in [
        (trained_bpe()[:99], "nor a whole SentencePiece model"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ]:
        with pytest.raises(tfshards.OptionError, match=message):
            tfshards.tokenize(iter("a"), out, tokenizer=save(tmp_path, {"t": content}) / "t")


def test_tokens_that_only_the_config_adds_are_kept_with_the_dataset(tmp_path, out):
    config = {"added_tokens_decoder": {"50257": {"content": "<|tool|>", "special": True}}}
    files = {"tokenizer.json": description_of("gpt2"), "tokenizer_config.json": config}
    folder = save(tmp_path / "t", {name: json.dumps(each) for name, each in files.items()})
    data = tfshards.tokenize(iter(["ask<|tool|>now"]), out, tokenizer=folder, eos=None, workers=1)
    assert documents_of(data) == [[2093, 50257, 2197]]
    assert tfshards.head(data) == ["ask<|tool|>now"]


def test_a_frame_that_is_in_doubt(tmp_path, messages):
    bert = description_of(BERT)
    bert["post_processor"]["single"].insert(1, {"SpecialToken": {"id": "[SEP]", "type_id": 0}})
    files = {
        "tokenizer.json": json.dumps(bert),
        "tokenizer_config.json": '{"add_bos_token": false}',
    }
    folder = save(tmp_path / "t", files)
    options = {"tokenizer": folder, "engine": "tokenizers", "workers": 1}
    tfshards.tokenize(iter("a"), tmp_path / "chosen", bos="[CLS]", **options)
    assert not messages
    tfshards.tokenize(iter("a"), tmp_path / "auto", **options)
    assert "add_bos_token=false" in messages[0] and "only [CLS] is kept" in messages[1]


@pytest.mark.parametrize("removed", ["\u0301", "\u200b", "~"])
def test_cuts_under_a_normalizer_that_removes_characters(removed, tmp_path, out, sizes):
    sizes(3000, 9000)
    bert, rng = description_of(BERT), random.Random(0)
    tilde = {"type": "Replace", "pattern": {"String": "~"}, "content": ""}
    if removed == "~":
        bert["normalizer"] = {"type": "Sequence", "normalizers": [tilde, bert["normalizer"]]}
    lengths = [105, 99, 3] * 9
    text = " ".join("".join(rng.choice("abcdef") + removed * 20 for _ in range(n)) for n in lengths)
    save(tmp_path, {"t.json": json.dumps(bert), "a.txt": text})
    data = tfshards.tokenize(tmp_path / "a.txt", out, tokenizer=tmp_path / "t.json", workers=1)
    assert documents_of(data) == [[101, *one_shot(text, tmp_path / "t.json"), 102]]


def test_the_slow_library_is_mentioned_on_a_large_job(tmp_path, out, messages):
    folder = save(tmp_path / "in", {"a.jsonl": '{"text": 1}\n' * 9999})
    os.truncate(folder / "a.jsonl", 20_000_000)
    with pytest.raises(tfshards.InputError, match="line 1"):  # The advice comes before any work.
        tfshards.tokenize(folder, out, workers=1)
    assert sum('"fast" extra' in each for each in messages) == (
        not (library.IS_V1 or importlib.util.find_spec("gigatoken"))
    )
