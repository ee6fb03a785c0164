"""`tfshards head`: a few records, with tokens as text."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tfshards.commands.display import Shown, counted, row_text
from tfshards.errors import RangeError, check_int
from tfshards.format import storage
from tfshards.format.dataset import Dataset
from tfshards.sources.text.library import LibraryTokenizer


def head(
    dataset: storage.PathLike,
    *,
    count: int = 3,
    start: int = 0,
    documents: bool = False,
    max_length: int = 500,
) -> Shown:
    """Shows a few records. Tokens are decoded with the tokenizer that the dataset keeps.

    Args:
        dataset: The dataset's folder.
        count: How many to show.
        start: The number of the first one, from 0.
        documents: Show a token dataset's documents instead of its records.
        max_length: The tokens, or the characters of a value, to show of each.

    Returns:
        A list of texts for a token dataset, and of dicts for a row dataset.
    """
    data = Dataset(dataset)
    noun, total = ("document", data.num_documents) if documents else ("record", len(data))
    start, max_length = check_int("start", start, 0), check_int("max_length", max_length, 1)
    if start >= max(total, 1):
        raise RangeError(f"{data.path} has {counted(total, noun)}; --start is {start:,}.")
    numbers = range(start, min(start + check_int("count", count, 0), total))
    key, blocks = data.manifest.get("token_key"), []
    samples: list[Any] = []
    decode = decoder(data) if key else str
    for number in numbers:
        if key is None:
            samples.append(data[number])
            blocks.append(row_text(number, samples[-1], max_length))
            continue
        ids, length = _first_ids(data, number, None if documents else key, max_length)
        samples.append(decode(ids))
        shown = f"the first {len(ids):,} of " if len(ids) < length else ""
        blocks.append(f"--- {noun} {number}: {shown}{counted(length, 'token')} ---\n{samples[-1]}")
    return Shown(samples, blocks)


def decoder(data: Dataset) -> Callable[[np.ndarray], str]:
    """Returns what turns ids into text. With no tokenizer, it lists the numbers."""
    about = data.manifest.get("tokenizer")
    if not about:
        return lambda ids: " ".join(map(str, ids.tolist()))
    url = storage.join(data.path, about["file"])
    tokenizer = LibraryTokenizer(storage.read(url), url)
    return lambda ids: tokenizer.decode(ids.tolist())


def _first_ids(data: Dataset, number: int, key: str | None, limit: int) -> tuple[np.ndarray, int]:
    """Returns the start and the length of a record's feature `key`, or else of a document."""
    if key is not None:
        ids = data[number][key]
        return ids[:limit], len(ids)
    start, stop = data.document_range(number)
    return data.tokens(start, min(stop, start + limit)), stop - start
