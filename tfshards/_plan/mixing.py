"""Whether several datasets can share batches."""

from collections.abc import Sequence

import numpy as np

from tfshards._base import log
from tfshards._base.errors import DatasetError, OptionError
from tfshards._format import documents
from tfshards._format.classes import common_class_names
from tfshards._format.same_tokenizer import check_same_tokenizer
from tfshards._format.schema import describe
from tfshards._format.stored import Stored
from tfshards._storage import storage

# An import of 8-bit or 16-bit ids may have its dtype's bound as its `vocab_size`.
_DTYPE_BOUNDS = (1 << 7, 1 << 8, 1 << 15, 1 << 16)
# The ids of such datasets are looked at: this many samples in all, of this many tokens each.
_SAMPLES, _SAMPLE_TOKENS = 128, 1 << 16


def check_alike(datasets: Sequence[Stored]) -> None:
    """Checks that the values of a plan's datasets mean the same."""
    first, *others = datasets
    for other in others:
        if _content(other) != _content(first):
            raise OptionError(
                f"A mixture needs one schema, but {first.path} holds {_content(first)} and "
                f"{other.path} holds {_content(other)}."
            )
    check_same_tokenizer({each.path: each.manifest.tokenizer for each in datasets})
    common_class_names({each.path: each.manifest.class_names for each in datasets})
    if first.manifest.kind == "tokens":
        check_vocabularies(datasets)


def check_vocabularies(datasets: Sequence[Stored]) -> None:
    """Checks the ids of any token datasets that name no tokenizer against those that do."""
    unnamed = [each for each in datasets if not each.manifest.tokenizer]
    if len(datasets) < 2 or not unnamed:
        return
    if named := [each for each in datasets if each.manifest.tokenizer]:
        _check_vocabulary(unnamed, max(named, key=_vocab_size))
    more = f" So it is with {len(unnamed) - 1:,} more." if len(unnamed) > 1 else ""
    log.warning(
        f"{unnamed[0].path} names no tokenizer, so nothing shows that its ids mean the same as "
        f"the others.{more}"
    )


def _content(data: Stored) -> str:
    if data.manifest.kind == "tokens":
        return "tokens"
    return describe(dict(sorted(data.manifest.schema.items())))


def _vocab_size(data: Stored) -> int:
    return data.manifest.vocab_size or 0


def _check_vocabulary(unnamed: Sequence[Stored], named: Stored) -> None:
    size, tokenizer = _vocab_size(named), (named.manifest.tokenizer or {})["name"]
    larger = [each for each in unnamed if _vocab_size(each) > size]
    for data in larger:
        if (largest := _largest_id(data, max(_SAMPLES // len(larger), 1))) >= size:
            raise DatasetError(
                f"{data.path} has ids up to {largest:,}, and {named.path} was made with "
                f"{tokenizer}, whose ids end at {size - 1:,}. Tokenize the text of both with one "
                "tokenizer, or leave one out."
            )


def _largest_id(data: Stored, samples: int) -> int:
    """Returns the largest id that the manifest shows, or else that evenly spread samples hold."""
    if _vocab_size(data) not in _DTYPE_BOUNDS:
        return _vocab_size(data) - 1

    def largest(start: int) -> int:
        stop = min(start + _SAMPLE_TOKENS, data.num_tokens)
        return int(documents.read_tokens(data, start, stop).ids.max())

    starts = np.arange(0, data.num_tokens, max(-(-data.num_tokens // samples), _SAMPLE_TOKENS))
    return max(storage.for_each(largest, starts.tolist(), data.path), default=0)
