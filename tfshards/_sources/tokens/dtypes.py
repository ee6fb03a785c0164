"""Refuses a dtype that plainly does not suit a file's ids, or a tokenizer's."""

import numpy as np

from tfshards._base.errors import InputError
from tfshards._sources.arrays.files import ArrayFile
from tfshards._sources.tokens.ids import Ids
from tfshards._storage import storage
from tfshards._tokenizers.files import Tokenizer

_SAMPLE_BYTES = 1 << 12
_TINY = 16  # The upper half of a uint32 id is below this, for up to a million ids.
_HUGE = 1 << 21  # No vocabulary is this large.


def check_width(ids: ArrayFile) -> None:
    """Checks the dtype of a file with no header, against the start, middle and end of the file."""
    size, total = ids.dtype.itemsize, ids.rows * ids.dtype.itemsize // 8 * 8
    last = max(total - _SAMPLE_BYTES, 0)
    starts = sorted({0, last // 16 * 8, last})
    stops = [min(a + _SAMPLE_BYTES, b) for a, b in zip(starts, [*starts[1:], total], strict=True)]
    sample = b"".join(storage.read(ids.url, *each) for each in zip(starts, stops, strict=True))
    halves = [n for n in (1, 2, 4) if n >= size and _are_halves(np.frombuffer(sample, f"<u{n}"))]
    values = np.frombuffer(sample, ids.dtype)
    if halves:
        problem, bits = "has ids that alternate with zeros or tiny ones", 16 * max(halves)
    elif size == 1 and _are_uneven(values):
        problem, bits = "has a smaller id at every second place", 16
    elif 2 * np.count_nonzero(values >= _HUGE) > len(values):
        problem, bits = f"has mostly ids of over {_HUGE:,}", 4 * size
    else:
        return
    raise InputError(
        f"Read as {ids.dtype}, {ids} {problem}: {values[:6].tolist()}. Pass --dtype=uint{bits}. "
        "If those really are its ids, write it with numpy.save, which records the dtype."
    )


def _are_halves(values: np.ndarray) -> bool:
    """Whether the values are the lower and upper halves of ids that are twice as wide."""
    low, high = values.reshape(-1, 2).T
    if not high.any() and np.count_nonzero(low) >= 32:
        return True
    has_large = np.count_nonzero(low >= _TINY) >= max(0.4 * len(low), 4)
    # A list of numbers alternates with a comma, whose id may be tiny but is not 0.
    return bool(has_large and high.max() < _TINY and not high.all())


def _are_uneven(values: np.ndarray) -> bool:
    """Whether bytes at odd places are smaller than chance explains, as upper halves of ids are."""
    low, high = (np.bincount(half, minlength=256) for half in values.reshape(-1, 2).T)
    # The lower halves take most values, and a separator or a script's bytes take few.
    if np.count_nonzero(low) < 96 or np.count_nonzero(high) < 2:
        return False
    return bool(np.cumsum(high - low).max() > max(low.sum() / 10, 6 * np.sqrt(low.sum())))


def check_vocabulary(files: list[Ids], tokenizer: Tokenizer) -> None:
    """Refuses a dtype that cannot hold a tokenizer's ids. Its special ones may well be unused."""
    ids = min(files, key=lambda each: np.iinfo(each.dtype).max)
    if tokenizer.max_id - len(tokenizer.special_tokens()) > np.iinfo(ids.dtype).max:
        raise InputError(
            f"{ids} holds {ids.dtype}, and the ids of {tokenizer.name} go up to "
            f"{tokenizer.max_id:,}. Either its large ids overflowed when it was written, and the "
            "text must be tokenized again, or another tokenizer made it. Name that one, or drop "
            "--tokenizer."
        )
