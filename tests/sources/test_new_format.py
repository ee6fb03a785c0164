"""A format is one file, which every command that takes records then reads."""

import pytest

import tfshards
from tests.support.corpus import ids_of, word_tokenizer
from tfshards._sources import formats

MODULE = """
import ast

from tfshards._sources.records.reading import LINE, Format
from tfshards._sources.records.tables import Objects

def read(stream, reading):
    lines = stream.read().decode().splitlines()
    yield reading.batch(Objects([*map(ast.literal_eval, lines)]), range(1, len(lines) + 1), 0, LINE)

FORMATS = [Format("literals", read, suffixes=("lit",))]
"""
ROW = {"text": "w1 w2", "prompt": "w3 ", "completion": "w4"}


@pytest.fixture
def file(tmp_path, monkeypatch):
    (tmp_path / "literals.py").write_text(MODULE)
    (tmp_path / "a.lit").write_text(f"{ROW}\n{ROW}")
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path)])
    formats.by_name.cache_clear()
    yield tmp_path / "a.lit"
    formats.by_name.cache_clear()


def test_every_command_reads_it(file, tmp_path):
    words = word_tokenizer(tmp_path)
    text = tfshards.tokenize(file, tmp_path / "text", **words)
    chat = tfshards.tokenize_chat(file, tmp_path / "chat", **words)
    rows = tfshards.import_table(file, tmp_path / "rows", workers=1)
    assert text.tokens().tolist() == ids_of("w1 w2") * 2
    assert chat.tokens().tolist() == ids_of("w3 w4") * 2
    assert list(rows) == [ROW, ROW]
    assert all(each.origin(1) == {"file": str(file), "row": 2} for each in (text, chat, rows))
