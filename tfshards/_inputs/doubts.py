"""Warns if the inputs' names show that shards are missing, or that several splits are mixed."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence

from tfshards._inputs.skipped import Skipped

_NUMBERED = re.compile(r"(.*[-_.])(\d{1,9})[-_]of[-_](\d{1,9})([^/]*)")
_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?)(?![a-z])", re.IGNORECASE
)
_SHOWN = 5


def note_doubts(names: Sequence[str], skipped: Skipped, tfds_splits: Sequence[str] = ()) -> None:
    if gaps := list(_gaps(names)):
        more = f" So do {len(gaps) - 1:,} more series." if len(gaps) > 1 else ""
        skipped.note("missing_shards", sum(count for count, _ in gaps), gaps[0][1] + more)
    if len(splits := tfds_splits or _splits(names)) > 1:
        remedy = "pass --split" if tfds_splits else "name the files of one"
        skipped.note(
            "merged_splits",
            len(splits),
            f"The inputs hold {', '.join(splits)}, which go into one dataset. To keep them apart, "
            f"{remedy}.",
        )


def _gaps(names: Sequence[str]) -> Iterator[tuple[int, str]]:
    series = collections.defaultdict(set)
    for match in filter(None, (_NUMBERED.fullmatch(name) for name in names if "of" in name)):
        series[match[1], match[3], match[4]].add(int(match[2]))
    # Each append continues a dataset's numbering with a new total, so its shards belong to the same
    # series.
    grown = sorted(key for key in series if key[0].endswith("/rows-") and key[2] == ".tfrecord")
    for earlier, later in itertools.pairwise(grown):
        if earlier[0] == later[0]:
            series[later] |= series.pop(earlier)
    for (start, total, end), numbers in series.items():
        first = int(int(total) in numbers and 0 not in numbers)  # Some series count from 1.
        wanted = range(first, first + int(total))
        if count := len(wanted) - sum(number in wanted for number in numbers):
            some = itertools.islice((n for n in wanted if n not in numbers), _SHOWN)
            listed = ", ".join(map(str, some)) + ", ..." * (count > _SHOWN)
            yield count, f"{start}*-of-{total}{end} lacks number {listed}."


def split_of(name: str) -> str | None:
    """Returns the split that a relative path names first.

    >>> split_of("data/wiki.Valid.txt"), split_of("latest/a.txt")
    ('valid', None)
    """
    match = _SPLIT.search(name)
    return match[1].lower() if match else None


def is_split(name: str) -> bool:
    return bool(_SPLIT.fullmatch(name))


def _splits(names: Sequence[str]) -> list[str]:
    """Returns the splits that the paths name, but only if most of the paths name one.

    A single `test` folder in a tree of source code is not a split.
    """
    first, last = min(names, default=""), max(names, default="")
    ends = (match.end() for match in re.finditer("/", first))
    shared = max((end for end in ends if last.startswith(first[:end])), default=0)
    counts = collections.Counter(split_of(name[shared:]) for name in names)
    return sorted(filter(None, counts)) if 2 * counts[None] < len(names) else []
