"""Finding the gaps in a series of files, such as `part-00003-of-00008`."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence

from tfshards._inputs import kinds
from tfshards._inputs.skipped import Skipped

_NUMBERED = re.compile(r"(.*[-_./])(\d{1,9})[-_]of[-_](\d{1,9})([^/]*)")
# The hub puts a hash in each name, and only some files of a series may have been compressed.
_VARYING = re.compile(r"^-[0-9a-f]{16}|\.(gz|zst|bz2|xz)$")
_MEDIA = re.compile(r"\.(jpe?g|png|tiff?|webp|gif|bmp|wav|mp[34]|flac|pdf)$", re.I)  # Not shards.
_SHOWN = 5


def first_gap(names: Sequence[str]) -> str | None:
    """Returns the message that refuses the files of a folder, if a series of them is not whole."""
    remedy = "Fetch what is missing or, to take what is there, name it with a glob: 'FOLDER/*'."
    return next((f"{message} {remedy}" for _, message in _gaps(names)), None)


def note_gaps(names: Sequence[str], skipped: Skipped) -> None:
    """Counts what is missing from the files that a user has chosen by a glob or a list."""
    for count, message in _gaps(names):
        skipped.note("missing_shards", count, message)


def _gaps(names: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yields, for each series that is not whole, how many files it lacks and a message."""
    series = collections.defaultdict(set)
    shards = (name for name in names if "of" in name and kinds.is_data(name))
    for match in filter(None, map(_NUMBERED.fullmatch, shards)):
        if not _MEDIA.search(match[4]):
            series[match[1], match[3], _VARYING.sub("", match[4])].add(int(match[2]))
    # Each append continues a dataset's numbering with a new total, so its shards belong to the same
    # series.
    grown = sorted(key for key in series if key[0].endswith("/rows-") and key[2] == ".tfrecord")
    for earlier, later in itertools.pairwise(grown):
        if earlier[0] == later[0]:
            series[later] |= series.pop(earlier)
    for (start, total, ending), numbers in series.items():
        # Programs count from 0, as in `00000-of-00003`, and people from 1, as in `1-of-3`.
        first = int(0 not in numbers and (int(total) in numbers or len(total) < 4))
        wanted = range(first, first + int(total))
        if count := len(wanted) - sum(number in wanted for number in numbers):
            some = itertools.islice((n for n in wanted if n not in numbers), _SHOWN)
            listed = ", ".join(map(str, some)) + (", ..." if count > _SHOWN else "")
            yield count, f"{start}*-of-{total}{ending} lacks number {listed}."
