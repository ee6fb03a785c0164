"""Special tokens that a tokenizer's configuration adds, or that a text holds."""

import pytest

import tfshards
from tests.support.chat import byte_tokenizer
from tests.support.text import documents_of


def test_a_configuration_that_may_add_tokens_is_not_passed_over(tmp_path, out):
    folder = byte_tokenizer(tmp_path / "tokenizer")
    (folder / "tokenizer_config.json").write_text('{"additional_special_tokens": ["<tool>"')
    options = {"tokenizer": folder, "eos": None, "workers": 1}
    with pytest.raises(tfshards.OptionError, match=r"is not valid.*copy tokenizer\.json alone"):
        tfshards.tokenize(iter(["<tool>"]), out, **options)
    (folder / "tokenizer_config.json").unlink()
    assert documents_of(tfshards.tokenize(iter(["<tool>"]), out, **options)) == [[*b"<tool>"]]
