"""An index of the n-grams of some sequences of ids, and how much of each a document covers."""

import itertools
from collections.abc import Iterator

import numpy as np

from tfshards._format.columns import Ragged, ranges, splits_of

MAX_NGRAM = 256  # A polynomial hash has regular collisions from 1,024 terms on.
_FACTOR = 0x9E3779B97F4A7C15
_BLOCK = 1 << 15  # This many hashes stay in the CPU's cache.
_PAIRS_AT_ONCE = 1 << 19
_PREFIX = 2
_TEMPLATE_NGRAM = _LEAST_REPEATS = 4
_COMMON = (16, 256, 4096)  # Grades of how often the sequences have an n-gram.
_MIN_FLAG_BITS, _MAX_FLAG_BITS, _SPARE_BITS = 17, 28, 4
# The hash of some ids is the sum of `ids[n] * _FACTOR ** (n + 2)`. It is found from running sums.
_POWERS = np.cumprod(np.full(_BLOCK + MAX_NGRAM, _FACTOR, np.uint64))
_INVERSES = np.cumprod(np.full(_BLOCK, pow(_FACTOR, -1, 2**64), np.uint64)) * _POWERS[1]


class _Block:
    """The n-grams that begin at `_BLOCK` places of some ids, from `start` on."""

    def __init__(self, ids: np.ndarray, start: int) -> None:
        own = ids[start : start + _BLOCK + MAX_NGRAM - 1].astype(np.uint64)
        self.start, self._sums = start, np.zeros(len(own) + 1, np.uint64)
        np.cumsum(own * _POWERS[: len(own)], out=self._sums[1:])

    def hashes(self, size: int) -> np.ndarray:
        found = (self._sums[size:] - self._sums[:-size])[:_BLOCK]
        found *= _INVERSES[: len(found)]
        return found

    def hashes_at(self, places: np.ndarray, size: int) -> np.ndarray:
        """The hash of an n-gram that would run past the ids' end has no meaning."""
        ends = self._sums.take(places + size, mode="clip")
        return (ends - self._sums[places]) * _INVERSES[places]


def _hashes(ids: np.ndarray, size: int) -> np.ndarray:
    return np.concatenate([_Block(ids, n).hashes(size) for n in range(0, len(ids), _BLOCK)])


def in_template(ids: np.ndarray, sample: list[np.ndarray]) -> np.ndarray:
    """Tells which ids lie in a run that a tenth of some conversations have, and at least three.

    Those are the template's, or a shared prompt's. Of only two conversations, both must have it.
    """
    runs = [distinct(_hashes(each, _TEMPLATE_NGRAM)) for each in sample if len(each)]
    hashes, counts = np.unique(np.concatenate([np.zeros(0, np.uint64), *runs]), return_counts=True)
    common = hashes[counts >= max(len(runs) // 10, 3 if len(runs) > 2 else 2)]
    starts = np.flatnonzero(np.isin(_hashes(ids, _TEMPLATE_NGRAM), common))
    flags = np.zeros(len(ids), bool)
    for offset in range(_TEMPLATE_NGRAM):
        flags[starts + offset] = True
    return flags


def in_repeats(sequences: Ragged) -> np.ndarray:
    """Tells which ids lie in a run of one id, such as indentation, which many documents have.

    >>> in_repeats(Ragged(np.array([5, 7, 7, 7, 7, 7, 7]), np.array([0, 5, 7]))).astype(int)
    array([0, 1, 1, 1, 1, 0, 0])
    """
    ids = sequences.values
    is_edge = np.ones(len(ids) + 1, bool)
    is_edge[1:-1] = ids[1:] != ids[:-1]
    is_edge[sequences.splits] = True
    lengths = np.diff(np.flatnonzero(is_edge))
    return np.repeat(lengths >= _LEAST_REPEATS, lengths)


class _Table:
    """The ascending hashes of the n-grams of one size, which are numbered from `first` on."""

    def __init__(self, hashes: np.ndarray, first: int) -> None:
        self._hashes, self._first = np.append(hashes, np.uint64(2**64 - 1)), first
        # A hash's highest bits tell whether it may be here. Fewer of them tell where to look.
        bits = min(max((len(hashes) * 16).bit_length(), _MIN_FLAG_BITS), _MAX_FLAG_BITS)
        flags, self._shift = np.zeros(1 << bits, bool), np.uint64(64 - bits)
        flags[slots := (hashes >> self._shift).view(np.int64)] = True
        self._flags = np.packbits(flags, bitorder="little")  # As bits, more of them stay cached.
        self._starts = splits_of(np.bincount(slots >> _SPARE_BITS)).astype(np.int32)

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indexes of the known hashes, and their n-grams' numbers."""
        slots = (hashes >> self._shift).view(np.int64)
        flags = self._flags.take(slots >> 3, mode="wrap") >> (slots.astype(np.uint8) & 7) & 1
        likely = np.flatnonzero(flags.view(bool))
        wanted, places = hashes[likely], self._starts[slots[likely] >> _SPARE_BITS]
        behind = np.flatnonzero(self._hashes[places] < wanted)
        while len(behind):
            places[behind] += 1
            behind = behind[self._hashes[places[behind]] < wanted[behind]]
        is_known = self._hashes[places] == wanted
        return likely[is_known], places[is_known] + self._first


class NgramIndex:
    """Finds the sequences that have at least a `share` of their ids in a document's n-grams.

    A sequence that is shorter than `ngram` is one n-gram of its own size. A **key** says that a
    document has an n-gram: it is `document * count + n-gram`.

    The ids that are `ignored` belong to n-grams, but count towards no share. A sequence with no
    other ids must be there whole.

    Attributes:
        count: The number of distinct n-grams.
        lengths: The length of each sequence. None is 0.
        totals: How many of each one's ids count.
    """

    def __init__(self, sequences: Ragged, ignored: np.ndarray, ngram: int, share: float) -> None:
        self.lengths = np.diff(sequences.splits)
        self._sizes = np.minimum(self.lengths, ngram)
        is_bare = np.logical_and.reduceat(ignored, sequences.splits[:-1])
        self._counted = np.zeros(len(ignored) + 1, np.int32)  # How many count before each id.
        np.cumsum(~ignored | np.repeat(is_bare, self.lengths), out=self._counted[1:])
        self.totals = np.diff(self._counted[sequences.splits])
        self._needed = np.maximum(np.ceil(self.totals * np.where(is_bare, 1, share) - 1e-9), 1)
        self._splits = splits_of(self.lengths - self._sizes + 1)
        # Added to an n-gram's place among all, this gives the place at which its ids end.
        self._shifts = sequences.splits[:-1] - self._splits[:-1] + self._sizes
        self._ngrams = np.empty(self._splits[-1], np.int32)  # Each sequence's, in order.
        self._tables, self.count = dict[int, _Table](), 0
        for size in np.unique(self._sizes).tolist():
            self._add_table(sequences, size)
        self._list_holders()
        # Short sequences are looked for only where one of them begins, which saves a pass for each.
        self._short = [size for size in self._tables if _PREFIX <= size < ngram]
        starts = sequences.splits[:-1][np.isin(self._sizes, self._short)]
        prefixes = sequences.values[starts[:, None] + np.arange(_PREFIX)].astype(np.uint64)
        self._prefixes = _Table(distinct(prefixes @ _POWERS[1 : _PREFIX + 1]), 0)

    def _add_table(self, sequences: Ragged, size: int) -> None:
        own = self._sizes == size
        ids, lengths = sequences.values[np.repeat(own, self.lengths)], self.lengths[own]
        counts = lengths - size + 1
        hashes = _hashes(ids, size)[ranges(splits_of(lengths)[:-1], counts)]
        # A sequence often ends as the one before does, and those n-grams need no sorting.
        earlier = np.arange(len(hashes)) - np.repeat(counts, counts)
        is_new = (earlier < 0) | (hashes != hashes.take(earlier, mode="clip"))
        self._tables[size] = table = _Table(known := distinct(hashes[is_new]), self.count)
        blocks = np.split(hashes, range(_BLOCK, len(hashes), _BLOCK))
        numbers = np.concatenate([table.find(block)[1] for block in blocks])
        self._ngrams[np.repeat(own, np.diff(self._splits))] = numbers
        self.count += len(known)

    def _list_holders(self) -> None:
        """Lists the sequences that have each n-gram.

        A sequence is not listed under its commonest n-grams if those alone are not enough. So a
        phrase with which every item begins costs next to nothing.
        """
        owners = np.repeat(np.arange(len(self.lengths), dtype=np.int32), np.diff(self._splits))
        repeats, is_unlisted = np.bincount(self._ngrams), np.zeros(len(owners), bool)
        common = np.flatnonzero((repeats > min(_COMMON))[self._ngrams])
        self._unlisted = np.zeros(len(self.lengths), np.int64)  # The ids that those can cover.
        for least in sorted(_COMMON, reverse=True):
            own = common[repeats[self._ngrams[common]] > least]
            covered = self._covered(owners[own], owners[own], own, len(self.lengths))
            is_spare = covered < self._needed
            is_unlisted[own[is_spare[owners[own]]]] = True
            self._unlisted[is_spare] = covered[is_spare]
        ngrams, total = self._ngrams[~is_unlisted], len(self.lengths)
        pairs = np.sort(ngrams * np.int64(total) + owners[~is_unlisted])
        splits = splits_of(np.bincount(ngrams, minlength=self.count))
        self._holders = Ragged((pairs % total).astype(np.int32), splits)

    def keys_in(self, ids: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """Returns the keys of the documents between some bounds, with repeats."""
        found = [np.zeros(0, np.int64)]
        for block in (_Block(ids, start) for start in range(0, len(ids), _BLOCK)):
            for size, places, ngrams in self._ngrams_in(block):
                documents = np.searchsorted(bounds, places + block.start, "right") - 1
                is_inside = places + block.start + size <= bounds[documents + 1]
                found.append(distinct((documents * self.count + ngrams)[is_inside]))
        return np.concatenate(found)

    def _ngrams_in(self, block: _Block) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields each size, with the places and the numbers of the known n-grams of that size."""
        for size in self._tables.keys() - self._short:
            yield size, *self._tables[size].find(block.hashes(size))
        if self._short:
            places, _ = self._prefixes.find(block.hashes(_PREFIX))
            for size in self._short:
                found, ngrams = self._tables[size].find(block.hashes_at(places, size))
                yield size, places[found], ngrams

    def matches(self, keys: np.ndarray) -> Iterator[np.ndarray]:
        """Yields arrays of `[3, n]`: a document, a sequence, and how many of its ids are covered.

        The keys ascend. All of a document's matches are in one array, in order.
        """
        documents, ngrams = np.divmod(keys, self.count)
        starts = self._holders.splits[ngrams]
        counts = self._holders.splits[ngrams + 1] - starts
        for some in _groups(counts, np.flatnonzero(np.diff(documents, prepend=-1))):
            holders = self._holders.values[ranges(starts[some], counts[some])]
            pairs = np.repeat(documents[some], counts[some]) * len(self.lengths) + holders
            pairs, hits = np.unique(pairs, return_counts=True)
            document, sequence = np.divmod(pairs, len(self.lengths))
            most = hits * self._sizes[sequence] + self._unlisted[sequence]
            document, sequence = np.stack([document, sequence])[:, most >= self._needed[sequence]]
            covered = np.zeros(len(sequence), np.int64)
            for own in _groups(self.lengths[sequence], np.arange(len(sequence))):
                covered[own] = self._covered_by(keys[some], document[own], sequence[own])
            yield np.stack([document, sequence, covered])[:, covered >= self._needed[sequence]]

    def _covered_by(
        self, keys: np.ndarray, documents: np.ndarray, sequences: np.ndarray
    ) -> np.ndarray:
        counts = self._splits[sequences + 1] - self._splits[sequences]
        pairs = np.repeat(np.arange(len(sequences)), counts)
        places = ranges(self._splits[sequences], counts)
        wanted = documents[pairs] * self.count + self._ngrams[places]
        found = np.flatnonzero(keys[np.searchsorted(keys, wanted) % len(keys)] == wanted)
        return self._covered(pairs[found], sequences[pairs[found]], places[found], len(sequences))

    def _covered(
        self, owners: np.ndarray, sequences: np.ndarray, places: np.ndarray, count: int
    ) -> np.ndarray:
        """Counts, for `count` owners, the ids in their sequences' n-grams at ascending places."""
        is_first, ends = np.diff(owners, prepend=-1) > 0, places + self._shifts[sequences]
        steps = np.where(is_first, MAX_NGRAM, np.diff(places, prepend=0))
        starts = ends - np.minimum(steps, self._sizes[sequences])
        added = self._counted[ends] - self._counted[starts]
        return np.bincount(owners, added, count).astype(np.int64)


def distinct(values: np.ndarray) -> np.ndarray:
    """Does the work of `np.unique`, whose hash table is far slower here."""
    values, is_new = np.sort(values), np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_new[1:])
    return values[is_new]


def _groups(weights: np.ndarray, starts: np.ndarray) -> Iterator[slice]:
    """Divides some weights into slices with a bounded sum, which begin only at the `starts`."""
    groups = splits_of(weights)[starts] // _PAIRS_AT_ONCE
    cuts = [*starts[np.diff(groups, prepend=-1) > 0].tolist(), len(weights)]
    return itertools.starmap(slice, itertools.pairwise(cuts))
