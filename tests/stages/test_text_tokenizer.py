"""Finding tokenizers, and BOS and EOS."""

import json
import shutil
from pathlib import Path

import huggingface_hub.errors
import pytest
from huggingface_hub import hf_hub_download

import tfshards
from tests.support.text import EOT, documents_of, one_shot

LONG = "many more words than the limit " * 100


@pytest.mark.parametrize(
    ("name", "bos", "eos"),
    [
        ("gpt2", [], [EOT]),
        ("google-bert/bert-base-uncased", [101], [102]),
        ("sentence-transformers/all-MiniLM-L6-v2", [101], [102]),
        ("google-t5/t5-small", [], [1]),
        ("FacebookAI/roberta-base", [0], [2]),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", [], [2]),
        ("openai/whisper-tiny", [50258], [50257]),
    ],
)
def test_auto_bos_and_eos_frame_each_document_once(name, bos, eos, sizes, out):
    sizes(block=600, task=10_000)
    texts = ["one", "two words", LONG]
    data = tfshards.tokenize(iter(texts), out, tokenizer=name)
    assert documents_of(data) == [bos + one_shot(text, name) + eos for text in texts]


def test_named_bos_and_eos(out):
    data = tfshards.tokenize(iter(["a", "b"]), out, bos="<|endoftext|>", eos="!")
    assert documents_of(data) == [[EOT, 64, 0], [EOT, 65, 0]]


@pytest.mark.parametrize(
    ("name", "raw"), [("gpt2", "raw:uint16"), ("FacebookAI/xlm-roberta-base", "raw:uint32")]
)
def test_bytes_use_the_narrowest_dtype(name, raw, out):
    data = tfshards.tokenize(
        iter(["中文 text"]), out, tokenizer=name, store_as="bytes", bos=None, eos=None
    )
    assert data.schema["text"].stored_as == raw
    assert data.tokens().tolist() == one_shot("中文 text", name)


@pytest.mark.parametrize(
    ("files", "eos"),
    [
        (
            {
                "tokenizer_config.json": {"eos_token": {"content": "!"}},
                "config.json": {"eos_token_id": 7},
            },
            0,
        ),
        (
            {"tokenizer_config.json": {"eos_token": None}, "config.json": {"eos_token_id": [7, 8]}},
            7,
        ),
    ],
)
def test_a_local_tokenizer_takes_its_eos_from_the_files_beside_it(files, eos, tmp_path):
    shutil.copy(hf_hub_download("gpt2", "tokenizer.json"), tmp_path)
    with pytest.raises(tfshards.OptionError, match=r"names no EOS.*--eos=none.*<\|endoftext\|>"):
        tfshards.tokenize(iter(["a"]), tmp_path / "none", tokenizer=tmp_path)
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content), "utf-8-sig")
    for number, tokenizer in enumerate([tmp_path, tmp_path / "tokenizer.json"]):
        data = tfshards.tokenize(iter(["a"]), tmp_path / str(number), tokenizer=tokenizer)
        assert documents_of(data) == [[64, eos]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": "./missing"}, 'Unknown tokenizer "./missing": there is no such file'),
        ({"tokenizer": "not a/valid/name"}, "Unknown tokenizer.*from the hub"),
        ({"tokenizer": __file__}, "is not a tokenizer.json"),
        ({"eos": "</s>"}, r'EOS token "</s>" is not in the vocabulary.*<\|endoftext\|>'),
        ({"eos": "\udcff"}, "EOS token"),
        ({"tokenizer": "a\0b"}, "Expected a path"),
        ({"bos": "<s>"}, 'BOS token "<s>"'),
        ({"engine": "gigatoken", "tokenizer": "google-t5/t5-small"}, "gigatoken does not support"),
    ],
)
def test_bad_tokenizer_options(options, message, out):
    with pytest.raises(tfshards.OptionError, match=message):
        tfshards.tokenize(iter(["a"]), out, **options)
    assert not out.exists()


def test_a_config_that_cannot_be_fetched_is_not_taken_for_absent(monkeypatch, out):
    def offline(*_):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    content = Path(hf_hub_download("gpt2", "tokenizer.json")).read_bytes()
    monkeypatch.setattr(
        "tfshards._tokenizers.files._from_snapshot",
        lambda _, name: {"tokenizer.json": content}.get(name),
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(
        tfshards.OptionError, match=r"tokenizer_config\.json of x/y could not be fetched"
    ):
        tfshards.tokenize(iter(["a"]), out, tokenizer="x/y")


def test_dropout_is_refused(built, tmp_path, out):
    description = json.loads(built["prefix-space"].read_text())
    description["model"]["dropout"] = 0.1
    (tmp_path / "random.json").write_text(json.dumps(description))
    with pytest.raises(tfshards.OptionError, match="dropout"):
        tfshards.tokenize(iter(["a"]), out, tokenizer=tmp_path / "random.json")
