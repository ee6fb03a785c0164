"""Where a saved plan's sources stand in its last stage, so that loading need not work it out.

Each stage moves every source on, and each append that is taken in adds a stage and a source. So the
work grows with the square of their number, and a snapshot only in proportion to it.
"""

import base64
import dataclasses
import hashlib
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfshards._order.blocks import Blocks, Stream
from tfshards._order.progress import Progress
from tfshards._order.shuffle import Source, Widening
from tfshards._order.timeline import Stage

_DIGEST_BYTES = 32


def encode(stage: Stage, labels: Mapping[Stream, str], key: bytes) -> str:
    """Returns a stage's snapshot. `key` stands for all that decides the plan's order."""
    mixture = stage.mixture
    sources = [_as_list(each, labels[each.source.stream]) for each in mixture.progress]
    packed = zlib.compress(json.dumps([mixture.first_turn, mixture.taken, sources]).encode())
    return base64.b64encode(hashlib.sha256(key + packed).digest() + packed).decode()


def restore(stage: Stage, text: Any, streams: Mapping[str, Stream], key: bytes) -> None:
    """Gives a stage its mixture from a snapshot, unless that is damaged or had another key."""
    try:
        content = base64.b64decode(text)
    except (TypeError, ValueError):
        return
    digest, packed = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    if digest == hashlib.sha256(key + packed).digest():
        first_turn, taken, sources = json.loads(zlib.decompress(packed))
        progress = [_from_list(number, each, streams) for number, each in enumerate(sources)]
        stage.restore(first_turn, taken, progress)


def _as_list(progress: Progress, label: str) -> list[Any]:
    source = progress.source
    blocks = source.blocks and dataclasses.astuple(source.blocks)
    borrowed = sorted(progress.borrowed.items())
    return [
        [label, source.window, source.count, blocks],
        [progress.seq_len, progress.base, progress.used, progress.passed_over],
        progress.ahead.tolist(),
        progress.widenings,
        [(*place, *other) for place, other in borrowed],
    ]


def _from_list(number: int, listed: list[Any], streams: Mapping[str, Stream]) -> Progress:
    (label, window, count, blocks), counts, ahead, widenings, borrowed = listed
    seq_len, base, used, passed_over = counts
    return Progress(
        Source(number, streams[label], window, count, blocks and Blocks(*blocks)),
        seq_len,
        base,
        np.array(ahead, np.min_scalar_type(-max(ahead) - 1)),
        tuple(map(Widening._make, widenings)),
        used,
        {(lane, position): tuple(other) for lane, position, *other in borrowed},
        passed_over,
    )
