"""`tfshards overlap`: the documents or rows that hold a test item."""

import functools
import os
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from typing_extensions import Unpack

from tfshards._base.errors import OptionError, check_fraction, check_int
from tfshards._build.options import RunOptions
from tfshards._build.signatures import among, takes
from tfshards._commands.items import Items, is_dataset
from tfshards._commands.keywords import OverlapKeywords, RecordKeywords
from tfshards._commands.scanning import as_selection
from tfshards._commands.searching import Search
from tfshards._commands.tokenize import tokenize
from tfshards._format.selection import Key, Selection
from tfshards._plan.plan import Plan
from tfshards._sources.records.options import RecordOptions
from tfshards._stages.finding.ngrams import MAX_NGRAM
from tfshards._stages.finding.overlap import ITEM, NUMBER, WHOLE, Overlap
from tfshards._storage import storage
from tfshards._tokenizers import library
from tfshards._view.found import Report, overlap_text


@takes(RecordOptions, RunOptions)
def overlap(
    dataset: storage.PathLike | Selection | Plan,
    items: Sequence[str] | Iterable[Any] | storage.PathLike | Selection,
    out_dir: storage.PathLike | None = None,
    *,
    text_key: str | None = None,
    separator: str | None = None,
    split: str | None = None,
    ngram: int = 8,
    share: float = 0.5,
    field: Key = None,
    steps: int | None = None,
    count: int = 10,
    json: bool = False,
    tokenizer: storage.PathLike | None = None,
    **options: Unpack[OverlapKeywords],
) -> Any:
    r"""Finds the documents or rows that hold a test item, or a large part of one.

    Given a plan, it also says at which steps they were trained on.

    Args:
        dataset: A dataset, a selection, or a plan whose datasets to search.
        items: Any input that `tokenize` reads, or else one dataset or selection. Can be given more
            than once, for several files.
        out_dir: The folder to save the selection in. For a plan with several datasets, each gets
            `OUT_DIR/NAME`.
        text_key: The key or column that holds an item's text, by default `text`. For a dataset of
            rows it names tokenized fields, and by default each of those is an item.
        separator: What divides a text file into items, such as `\n` for one on each line.
        split: The split to take, from items whose files are named by split.
        ngram: The number of consecutive tokens that count as shared. A shorter item must be there
            whole.
        share: The share of an item's tokens that must lie in n-grams of one document. With 0, any
            n-gram is enough.
        field: For rows, the tokenized fields to search. By default, all are searched.
        steps: For a plan, the number of steps that the run has done. By default it is 0.
        count: The number of items to show. The JSON has all that were found.
        json: Print the report as JSON.
        tokenizer: For a dataset that has no tokenizer, the one that made its ids.

    Returns:
        The selection, whose `report` is a dict of what was found. For a plan with several datasets,
        it is a dict with a selection for each.

        The report is like that of `find`, with `num_items` and `items` in place of the matches.
        Each item that was found has its `number`, `origin`, `field` and `text`, its highest
        `share`, and in `num_found` how many documents hold it. `found_in` lists the 100 that hold
        the most of it, with their `number`, `origin` and `share`.
    """
    ngram, share = check_int("ngram", ngram, 1, MAX_NGRAM), check_fraction("share", share)
    as_text = functools.partial(overlap_text, count=check_int("count", count, 0))
    search = Search("overlap", dataset, field, steps, among(options, RunOptions))
    search.use_tokenizer(tokenizer)
    reading: Any = {k: v for k, v in options.items() if k in RecordKeywords.__annotations__}
    reading |= {k: v for k, v in {"separator": separator, "split": split}.items() if v is not None}
    with library.one_thread(), tempfile.TemporaryDirectory() as scratch:
        if (source := _as_dataset(items, reading, text_key)) is None:
            reading |= {"text_key": text_key or "text", "workers": options.get("workers")}
            reading |= {"tokenizer": search.engine.name, "bos": "none", "eos": "none"}
            source = tokenize(items, os.path.join(scratch, "items"), store_as="bytes", **reading)
            text_key = None
        listed = Items(source, text_key, search, ngram)
        stage = Overlap(listed.forms, listed.owners, listed.ignored, ngram, share, search.fields)
        condition = f"holds {share:g} of one of {len(listed):,} items, in {ngram}-grams"
        details = functools.partial(_details, search, listed)
        return search.run(stage, condition, out_dir, details, None if json else as_text)


def _as_dataset(items: Any, reading: dict[str, Any], text_key: str | None) -> Any:
    """Returns the dataset or selection that the items are, or None if they are text."""
    listed = items if isinstance(items, list | tuple) else [items]
    if not any(map(is_dataset, listed)):
        return None
    if len(listed) > 1:
        raise OptionError("items can be several files, or one dataset. Check each on its own.")
    source = as_selection(listed[0])
    if text_key is not None and source._stored.manifest.kind == "tokens":
        reading = {"text_key": text_key}
    if reading:
        raise OptionError(f"{min(reading)} is for items in files, and {source.path} is a dataset.")
    return source


def _details(search: Search, items: Items, found: Selection, findings: np.ndarray) -> Report:
    if not len(findings):
        return {"num_items": len(items), "items": []}
    records = search.records(found._stored, np.unique(findings[:, NUMBER]))
    indexes, firsts = np.unique(findings[:, ITEM], return_index=True)
    described = items.described(indexes.tolist())
    for item, own in zip(described, np.split(findings, firsts[1:]), strict=True):
        _, numbers, shares, counts = own.T.tolist()
        holders = [records[n] | {"share": s / WHOLE} for n, s in zip(numbers, shares, strict=True)]
        item |= {"share": holders[0]["share"], "num_found": sum(counts), "found_in": holders}
    return {"num_items": len(items), "items": described}
