"""`tfshards head`: a few records, with tokens as text."""

from collections.abc import Callable
from typing import Any

from tfshards._base.errors import RangeError, check_int
from tfshards._base.words import counted
from tfshards._format import storage
from tfshards._format.dataset import Dataset
from tfshards._view.display import Shown, row_text
from tfshards._view.samples import decoder, opening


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
    encoded = (data.manifest.get("tokenizer") or {}).get("fields") or ()
    decode = decoder(data._stored) if key or encoded else str
    for number in numbers:
        if key is None:
            samples.append(data[number])
            texts = {name: _decoded(samples[-1][name], max_length, decode) for name in encoded}
            blocks.append(row_text(number, samples[-1], max_length, texts))
            continue
        label, text, runs = opening(data, number, documents, max_length, decode)
        samples.append(text)
        marked = "".join(f"⟦{run}⟧" if is_target else run for run, is_target in runs)
        blocks.append(f"--- {label} ---\n{marked}")
    if data._stored.manifest.has_mask:
        blocks.append("(Targets stand between ⟦ and ⟧.)")
    return Shown(samples, blocks)


def _decoded(ids: Any, limit: int, decode: Callable[[Any], str]) -> str:
    return f"{decode(ids[:limit])!r}{'...' * (len(ids) > limit)} ({counted(len(ids), 'token')})"
