"""Special tokens that a tokenizer's configuration adds, or that a text holds."""

import pytest

import tfshards
from tests.support.chat import byte_tokenizer, chat_dataset, talk, write_lines
from tests.support.text import documents_of

TYPED = "special_tokens_in_the_text"


def test_a_configuration_that_may_add_tokens_is_not_passed_over(tmp_path, out):
    folder = byte_tokenizer(tmp_path / "tokenizer")
    (folder / "tokenizer_config.json").write_text('{"additional_special_tokens": ["<tool>"')
    options = {"tokenizer": folder, "eos": None, "workers": 1}
    with pytest.raises(tfshards.OptionError, match=r"is not valid.*copy tokenizer\.json alone"):
        tfshards.tokenize(iter(["<tool>"]), out, **options)
    (folder / "tokenizer_config.json").unlink()
    assert documents_of(tfshards.tokenize(iter(["<tool>"]), out, **options)) == [[*b"<tool>"]]


@pytest.mark.parametrize(
    ("tokenizer", "token"), [("gpt2", "<|endoftext|>"), ("google-bert/bert-base-uncased", "[PAD]")]
)
def test_typed_tokens_are_counted_however_the_work_is_divided(tokenizer, token, sizes, tmp_path):
    texts = [f"some 🦀 words {token * (n % 3)} " * (400 if n == 7 else 1) for n in range(60)]
    path = write_lines(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    options = {"tokenizer": tokenizer, "workers": 1, "overwrite": True}
    found = [tfshards.tokenize(path, tmp_path / "whole", **options)]
    sizes(300, 900)
    found += [tfshards.tokenize(path, tmp_path / "cut", **options | {"workers": 2})]
    found += [tfshards.import_table(path, tmp_path / "rows", tokenize="text", **options)]
    assert [data.manifest["noted"] for data in found] == [{TYPED: "".join(texts).count(token)}] * 3
    as_text = tfshards.tokenize(path, tmp_path / "text", special_tokens="text", **options)
    plain = tfshards.tokenize(iter(["a", "b 🦀"]), tmp_path / "plain", **options)
    assert as_text.manifest["noted"] == plain.manifest["noted"] == {}


def test_a_chat_templates_own_tokens_are_not_counted(tmp_path):
    data = chat_dataset(tmp_path, [talk("Hi", "Ho"), talk("Is </s> the end?", "</s> is.")])
    assert data.manifest["noted"] == {TYPED: 2}
