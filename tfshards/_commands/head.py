"""`tfshards head`: a few records, with tokens as text."""

from collections.abc import Callable
from typing import Any

from tfshards._base.errors import OptionError, RangeError, check_int
from tfshards._base.words import counted
from tfshards._format.dataset import Dataset
from tfshards._format.marks import TARGET
from tfshards._format.selection import Selection, opened
from tfshards._inputs.files import Inputs
from tfshards._inputs.tfrecords import RecordFile, declared
from tfshards._view import files
from tfshards._view.display import Listing, field_texts, row_text
from tfshards._view.samples import decoder, excerpts, marked_texts, rows_by_number


def head(
    dataset: Inputs | Selection,
    *,
    count: int = 3,
    start: int = 0,
    documents: bool = False,
    max_length: int = 500,
    split: str | None = None,
) -> Listing:
    """Shows a few records. Tokens are decoded with the tokenizer that the dataset keeps.

    Args:
        dataset: A dataset, a selection, or a file, folder or glob of any TFRecord files.
        count: The number of records to show.
        start: The number of the first record to show, counted from 0.
        documents: Show a token dataset's documents instead of its records.
        max_length: The most tokens to show of each record, or the most characters of each value.
        split: In a folder of TensorFlow Datasets, the split to show.

    Returns:
        A list of texts for a token dataset, and of dicts for a row dataset.
    """
    start, max_length = check_int("start", start, 0), check_int("max_length", max_length, 1)
    count, path = check_int("count", count, 0), files.dataset_path(dataset)
    if path is None or split is not None:
        if documents:
            raise OptionError("documents needs a token dataset, and these are files. Drop it.")
        return _head_of_files(files.found(dataset, split), start, count, max_length)
    data = Dataset(opened(path))
    noun, total = ("document", data.num_documents) if documents else ("record", len(data))
    if start >= max(total, 1):
        raise RangeError(f"{data._stored.name} has {counted(total, noun)}; --start is {start:,}.")
    numbers = range(start, min(start + count, total))
    token_key, samples, blocks = data.manifest.get("token_key"), list[Any](), []
    about = data.manifest.get("tokenizer") or {}
    encoded, has_masked_rows = about.get("fields") or (), about.get("task") == "sft"
    decode = decoder(data._stored) if token_key or encoded else str
    if token_key is None:
        for number, row in rows_by_number(data, numbers).items():
            samples.append(row)
            mask = row["loss_mask"] if has_masked_rows else None
            texts = {name: _decoded(row[name], mask, max_length, decode) for name in encoded}
            if mask is not None:
                texts["loss_mask"] = f"{counted(int(mask.sum()), 'target')}, between ⟦ and ⟧"
            texts = field_texts(row, max_length, data.class_names) | texts
            blocks.append(row_text(number, texts))
        return Listing(samples, blocks)
    for label, text, runs in excerpts(data, numbers, documents, max_length, decode):
        samples.append(text)
        blocks.append(f"--- {label} ---\n{_marked(runs)}")
    if data._stored.manifest.has_mask:
        blocks.append("(Targets stand between ⟦ and ⟧.)")
    return Listing(samples, blocks)


def _head_of_files(found: list[RecordFile], start: int, count: int, max_length: int) -> Listing:
    rows, names = list(files.first_rows(found, start, count)), declared(found)[1]
    if start and count and not rows:
        raise RangeError(f"The files have no record {start:,}. Lower --start.")
    blocks = (row_text(n, field_texts(row, max_length, names)) for n, row in enumerate(rows, start))
    return Listing(rows, blocks)


def _marked(runs: list[tuple[str, bool]]) -> str:
    return "".join(f"⟦{run}⟧" if is_target else run for run, is_target in runs)


def _decoded(ids: Any, mask: Any, limit: int, decode: Callable[[Any], str]) -> str:
    if mask is None:
        text = decode(ids[:limit])
    else:
        text = _marked(marked_texts(ids[:limit], mask[:limit] * TARGET, decode))
    more = "..." if len(ids) > limit else ""
    return f"{text!r}{more} ({counted(len(ids), 'token')})"
