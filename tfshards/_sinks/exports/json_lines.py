"""A dataset as JSON Lines: each document's text and kept fields, or each row's values."""

import base64
import functools
import itertools
import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tfshards._base import log
from tfshards._base.errors import DatasetError, InputError
from tfshards._build.job import Job
from tfshards._flow.batch import Batch
from tfshards._flow.encoded import columns_of
from tfshards._flow.flow import Flow
from tfshards._flow.tokens import Tokens
from tfshards._format.marks import PADDING
from tfshards._format.nesting import ColumnType, python_values, read_type
from tfshards._format.schema import Schema
from tfshards._format.stored import Stored
from tfshards._sinks.exports.export import FilePerTask
from tfshards._storage import storage
from tfshards._tokenizers.files import Tokenizer, load

# What a tokenizer may change, with a text that shows it.
_PROBES = {
    "capital letters": "a B c",
    "accents": "a \u00e9 e\u0301 c",
    "ligatures and wide letters": "a \ufb01 \uff41 c",
    "white space": " a  b\n\tc ",
    "the spaces around punctuation": "a.b , c-d",
    "characters that it does not know": "a \U00013000\u9f98 c",
}


class JsonLines(FilePerTask):
    def run(self, job: Job, flow: Callable[[], Flow]) -> list[str]:
        data, manifest = self.data, self.data.manifest
        convert: Callable[[Batch], Any]
        if manifest.kind == "rows":
            convert = functools.partial(_rows, manifest.schema, read_type(data.path, manifest))
        else:
            convert = functools.partial(_documents, _tokenizer_of(data), manifest.tokenizer or {})
        return self.write_files(job, flow().mapped(convert), "jsonl", _write_file)


def _tokenizer_of(data: Stored) -> Tokenizer:
    """Loads a dataset's tokenizer, and says in which ways its text is not the original's."""
    if not (about := data.manifest.tokenizer):
        raise DatasetError(
            f"{data.path} names no tokenizer, so its ids cannot become text. --to=parquet writes "
            "them as they are."
        )
    tokenizer = load(storage.read(url := data.url(about["file"])), url)
    if changed := [what for what, text in _PROBES.items() if not _comes_back(tokenizer, text)]:
        log.warning(
            f"This is not the original text: the normalizer or the vocabulary of {about['name']} "
            f"has changed {', '.join(changed)}, wherever the text had any. To get that back, "
            "tokenize the original files."
        )
    totals = data.manifest.totals()
    # In a pack, even a plain document's first token is no target.
    plain = totals["num_tokens"] - totals.get("num_padding", 0) - totals["num_documents"]
    if totals.get("num_targets", plain) < plain:
        log.warning(
            "The text has no loss mask, so tokenizing it would make targets of the prompts. For "
            "another tokenizer, run tokenize-chat on the conversations. --to=parquet has the mask."
        )
    return tokenizer


def _comes_back(tokenizer: Tokenizer, text: str) -> bool:
    try:
        return tokenizer.decode(tokenizer.encode(text).tolist()) == text
    except InputError:  # Such a text would have been refused, and not changed.
        return True


def _documents(tokenizer: Tokenizer, about: dict[str, Any], batch: Batch[Tokens]) -> list[Any]:
    tokens, found = batch.columns, []
    for number, (start, stop) in enumerate(itertools.pairwise(tokens.bounds.tolist())):
        if tokens.marks is not None:
            stop -= int(np.count_nonzero(tokens.marks[start:stop] == PADDING))
        ids = tokens.ids[start:stop].tolist()
        # Tokenizing adds these two again.
        if ids[-1:] == [about.get("eos_id")]:
            del ids[-1]
        if ids[:1] == [about.get("bos_id")]:
            del ids[0]
        text, kept = tokenizer.decode(ids), batch.origins.fields(number)
        if (own := kept.pop("text", text)) != text:
            kept["kept/text"] = own
        found.append({"text": text, **kept})
    return found


def _rows(schema: Schema, row: ColumnType, batch: Batch) -> list[Any]:
    return python_values(columns_of(batch, schema), row, None, batch.count)


def _as_json(value: bytes | complex) -> Any:
    if isinstance(value, complex):
        return [value.real, value.imag]
    return base64.b64encode(value).decode()


def _write_file(url: str, batches: Iterable[list[Any]]) -> None:
    encode = json.JSONEncoder(ensure_ascii=False, default=_as_json).encode
    with storage.create(url) as file:
        for batch in batches:
            # Half a character comes out as JSON's own escape for it.
            file.write("".join(f"{encode(e)}\n" for e in batch).encode(errors="backslashreplace"))
