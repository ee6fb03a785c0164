"""MinHash signatures of the 5-grams of documents. It does no I/O.

A **signature** has, for each of 128 permutations, the least hash of a document's 5-grams. Two
signatures agree at a place with a chance that is the Jaccard similarity of their sets of 5-grams.

Each hash falls into one of 128 **bins**, and permutation `n` puts those of bin `n` first. So a long
document takes one pass, and only one that leaves a bin empty needs its hashes permuted.
"""

import numpy as np

from tfshards._format.columns import splits_of
from tfshards._stages.shuffle import random_keys

NGRAM, PERMUTATIONS = 5, 128
_BLOCK = 1 << 16  # So many hashes stay in the CPU's cache while they are permuted.
_BAND_RECALL = 0.8  # The least chance that a pair just at the threshold shares a band.
_NONE = 2**32 - 1
_BIN_SHIFT = np.uint32(25)  # A hash's first 7 bits are its bin.
_LATER = np.uint32(1 << 31)  # Puts a permuted hash after those of the bin.
_GOLDEN = np.uint32(0x9E3779B1)
# The number of a byte's four pairs of bits that are zero.
_ZERO_PAIRS = (np.arange(256)[:, None] >> [0, 2, 4, 6] & 3 == 0).sum(1, np.uint8)


def _odd_numbers(stream: int, count: int) -> np.ndarray:
    return random_keys(0, stream, 0, np.arange(count)) | np.uint64(1)


_OF_PLACES = _odd_numbers(0, NGRAM).astype(np.uint32)
_OF_PERMUTATIONS = _odd_numbers(1, PERMUTATIONS).astype(np.uint32)
_OF_BANDS = _odd_numbers(2, PERMUTATIONS)


def ngram_hashes(ids: np.ndarray) -> np.ndarray:
    """Returns a hash for each place at which 5 ids begin."""
    ids, count = ids.astype(np.uint32), max(len(ids) - NGRAM + 1, 0)
    hashes = np.zeros(count, np.uint32)
    for place, factor in enumerate(_OF_PLACES):
        hashes += ids[place : place + count] * factor
    hashes ^= hashes >> np.uint32(16)
    hashes *= _GOLDEN
    hashes ^= hashes >> np.uint32(15)
    # To permute is to multiply, so a hash of 0 would be the least under every permutation.
    return hashes | np.uint32(1)


def empty_signatures(count: int) -> np.ndarray:
    return np.full((PERMUTATIONS, count), _NONE, np.uint32)


def take_in(signatures: np.ndarray, hashes: np.ndarray, splits: np.ndarray) -> None:
    """Lowers each column `n` of `signatures` by the hashes from `splits[n]` to `splits[n + 1]`."""
    for start in range(0, len(hashes), _BLOCK):
        block = hashes[start : start + _BLOCK]
        first, last = np.searchsorted(splits, [start, start + len(block) - 1], "right") - 1
        counts = np.diff(np.clip(splits[first : last + 2] - start, 0, len(block)))
        own, found = signatures[:, first : last + 1], _least_in_bins(block, counts)
        np.minimum(own, found, out=own)
        if (has_gaps := (found.max(0) == _NONE) & (counts > 0)).any():
            found = _least_permuted(block[np.repeat(has_gaps, counts)], counts[has_gaps])
            # Taking columns is slow, and among short documents all have gaps.
            columns = slice(None) if has_gaps.all() else np.flatnonzero(has_gaps)
            own[:, columns] = np.minimum(own[:, columns], found | _LATER, out=found)


def _least_in_bins(hashes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    found = empty_signatures(len(counts))
    places = (hashes >> _BIN_SHIFT).astype(np.intp) * len(counts)
    places += np.repeat(np.arange(len(counts)), counts)
    np.minimum.at(found.ravel(), places, hashes >> np.uint32(1))
    return found


def _least_permuted(hashes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    found, permuted = empty_signatures(len(counts)), np.empty_like(hashes)
    starts = splits_of(counts)[:-1]
    for factor, row in zip(_OF_PERMUTATIONS, found, strict=True):
        np.minimum.reduceat(np.multiply(hashes, factor, out=permuted), starts, out=row)
    return found


def band_size(threshold: float) -> int:
    """Returns how many places of a signature make a **band**. Pairs that share one are compared.

    >>> band_size(0.5), band_size(0.75), band_size(0.9)
    (4, 8, 16)
    """
    sizes = range(1, PERMUTATIONS + 1)
    return max(n for n in sizes if (1 - threshold**n) ** (PERMUTATIONS // n) <= 1 - _BAND_RECALL)


def band_keys(signatures: np.ndarray, size: int) -> list[np.ndarray]:
    """Returns each band's key for every signature."""
    bands = (slice(start, start + size) for start in range(0, PERMUTATIONS - size + 1, size))
    return [(signatures[each] * _OF_BANDS[each, None]).sum(0, np.uint64) for each in bands]


def sketches(signatures: np.ndarray) -> np.ndarray:
    """Returns a row of 32 bytes for each signature, with two bits for each of its places."""
    pairs = (signatures * _GOLDEN >> np.uint32(30)).astype(np.uint8)
    return (pairs[::4] | pairs[1::4] << 2 | pairs[2::4] << 4 | pairs[3::4] << 6).T


def similarities(these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """Estimates the Jaccard similarity of sketches, which lie along the last axis."""
    agreeing = _ZERO_PAIRS.take(these ^ those).sum(-1) / PERMUTATIONS
    return (4 * agreeing - 1) / 3  # A quarter of the unequal places agree by chance.
