"""Whether several datasets can share batches."""

from collections.abc import Sequence

from tfshards._base import log
from tfshards._base.errors import DatasetError, OptionError
from tfshards._format.classes import common_class_names
from tfshards._format.columns import flatten
from tfshards._format.same_tokenizer import check_same_tokenizer
from tfshards._format.schema import describe
from tfshards._format.stored import Stored
from tfshards._storage import storage

# An import of 8-bit or 16-bit ids may have its dtype's bound as its `vocab_size`. Rows have none.
_LOOSE_SIZES = (0, 1 << 7, 1 << 8, 1 << 15, 1 << 16)
# The ids of such datasets are looked at: this many samples in all, of this many bytes each.
_SAMPLES, _SAMPLE_BYTES = 128, 1 << 17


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
    check_vocabularies(datasets)


def _content(data: Stored) -> str:
    if data.manifest.kind == "tokens":
        return "tokens"
    return describe(dict(sorted(data.manifest.schema.items())))


def check_vocabularies(datasets: Sequence[Stored]) -> None:
    """Checks the ids for which a dataset names no tokenizer against the datasets that name one."""
    if datasets[0].manifest.kind == "tokens":
        _check_ids(datasets, [each for each in datasets if each.manifest.tokenizer])
        return
    fields = {each: (each.manifest.tokenizer or {}).get("fields", ()) for each in datasets}
    for field in sorted(set().union(*fields.values())):
        _check_ids(datasets, [each for each in datasets if field in fields[each]], field)


def _check_ids(datasets: Sequence[Stored], named: list[Stored], field: str | None = None) -> None:
    """Checks a field of rows, or with no `field` a stream of tokens."""
    unnamed = sorted(set(datasets) - set(named), key=lambda each: each.path)
    if len(datasets) < 2 or not unnamed:
        return
    if named:
        size, about = _vocabulary_size(named), named[0].manifest.tokenizer or {}
        larger = [each for each in unnamed if not 0 < (each.manifest.vocab_size or 0) <= size]
        for data in larger:
            if (largest := _largest_id(data, field, max(_SAMPLES // len(larger), 1))) >= size:
                raise DatasetError(
                    f"{data.path} has ids up to {largest:,}, and {named[0].path} was made with "
                    f"{about['name']}, whose ids end at {size - 1:,}. Tokenize the text of both "
                    "with one tokenizer, or leave one out."
                )
    more = f" So it is with {len(unnamed) - 1:,} more." if len(unnamed) > 1 else ""
    log.warning(
        f"{unnamed[0].path} names no tokenizer, so nothing shows that its ids mean the same as "
        f"the others.{more}"
    )


def _vocabulary_size(named: list[Stored]) -> int:
    if size := max(each.manifest.vocab_size or 0 for each in named):
        return size
    from tfshards._tokenizers.files import load  # Imported late, since a reader seldom needs it.

    about = named[0].manifest.tokenizer or {}
    return load(storage.read(named[0].url(about["file"])), about["name"]).max_id + 1


def _largest_id(data: Stored, field: str | None, samples: int) -> int:
    """Returns the largest id that the manifest shows, or else that evenly spread samples hold."""
    if (size := data.manifest.vocab_size or 0) not in _LOOSE_SIZES:
        return size - 1
    key, rows = field or str(data.manifest.token_key), data.num_rows
    length = max(_SAMPLE_BYTES * rows // max(data.size, 1), 1)

    def largest(start: int) -> int:
        found = data.rows(start, min(start + length, rows), {key: data.manifest.schema[key]})
        return max(int(flatten(columns[key]).values.max(initial=0)) for columns in found)

    starts = range(0, rows, max(-(-rows // samples), length))
    return max(storage.for_each(largest, starts, data.path), default=0)
