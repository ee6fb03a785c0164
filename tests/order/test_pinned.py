"""The orders of plans, at production sizes. Users' checkpoints depend on these digests."""

import hashlib

import numpy as np
import pytest

from tests.support.timelines import Reader, rows, timeline, tokens, weighted
from tfshards._order.timeline import Change

WEB, CODE, SMALL, TINY = (tokens(10**power + 7, str(power)) for power in (11, 9, 7, 5))
CHANGES = [
    Change(
        20 * n, weighted({WEB: 3, CODE: 1 + n % 5, TINY: 0.1}), 96 + n % 2 * 32, 512 << n % 3, n % 2
    )
    for n in range(1, 60)
]
RUNS = {
    "64 x 2,048": timeline(WEB, 64, seq_len=2048),
    "256 x 1,000": timeline(WEB, 256, seq_len=1000),
    "4,096 x 128": timeline(WEB, 4096, seq_len=128),
    "long windows": timeline(CODE, 96, seq_len=8192, max_seq_len=2**17),
    "a small source": timeline(SMALL, 512, seq_len=1024),
    "7 examples for each lane": timeline(rows(511), 64),
    "8 examples for each lane": timeline(rows(512), 64),
    "light sources": timeline({WEB: 125, SMALL: 1, CODE: 2, TINY: 1}, 64, seq_len=512),
    "a source that grows": timeline(
        {WEB: 99, CODE: 1}, 512, Change(900, weighted(CODE)), seq_len=2048
    ),
    "narrow rows": timeline(rows(10**8), 1024),
    "few rows": timeline(rows(10**5), 256),
    "wide rows": timeline(rows(10**7, row_bytes=3000), 32),
    "packed rows": timeline(rows(128 * 10**4, row_bytes=3000, record_rows=128), 256),
    "in full": timeline({WEB: 2, CODE: 1}, 64, seq_len=2048, shuffle="full"),
    "many changes": timeline(WEB, 64, *CHANGES, seq_len=2048),
    "many coarse changes": timeline(WEB, 48, *CHANGES, seq_len=2048, shuffle="coarse"),
}
DIGESTS = {
    "64 x 2,048": "ef9b041e2621",
    "256 x 1,000": "4bb98bf1c83e",
    "4,096 x 128": "a2de7009aab9",
    "long windows": "f1c2bdf48eb4",
    "a small source": "ff60cf2efdd6",
    "7 examples for each lane": "562dd4ed0731",
    "8 examples for each lane": "1dbbd07b878a",
    "light sources": "bf14e8ba728e",
    "a source that grows": "f8ba4f0757b1",
    "narrow rows": "3bdfce73eadc",
    "few rows": "da1f3b227fcb",
    "wide rows": "293d9c7b0ab7",
    "packed rows": "1963e72e846d",
    "in full": "85d2c0b652de",
    "many changes": "c88c7fa1003a",
    "many coarse changes": "70bf6e91051c",
}


def digest(run, lengths=None):
    batches = Reader(run, range(1000, 1200), 16, 5, lengths=lengths).batches
    return hashlib.sha256(np.concatenate(batches).astype("<i8").tobytes()).hexdigest()[:12]


@pytest.mark.parametrize("name", RUNS)
def test_the_order_is_pinned(name):
    assert digest(RUNS[name]) == DIGESTS[name]


def test_the_order_with_grouping_is_pinned():
    changes = Change(1013, batch_size=48), Change(1100, skip=7)
    run = timeline(rows(20_000), 32, *changes, group_by_length=50)
    assert digest(run, {0: np.arange(20_000) ** 2 % 499}) == "593aa605af38"
