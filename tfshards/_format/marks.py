"""What each token is to a trainer: context, a target of the loss, or the padding of a pack.

In memory, each token has one byte for this, its **mark**. A record stores the spans of its targets
and of its padding, as `[start, stop, start, stop, ...]`.
"""

import numpy as np

from tfshards._format.columns import Columns, Ragged, flatten, in_stream

CONTEXT, TARGET, PADDING = range(3)
TARGETS_KEY, PADDING_KEY = "target_spans", "padding_spans"
MARK_OF_KEY = {TARGETS_KEY: TARGET, PADDING_KEY: PADDING}


def spans_of(is_inside: np.ndarray, splits: np.ndarray) -> Ragged:
    """Returns the spans of each record. The records begin at `splits`, and none is empty.

    >>> spans = spans_of(np.array([0, 1, 1, 1, 0, 1], bool), np.array([0, 3, 6]))
    >>> spans.values.tolist(), spans.splits.tolist()
    ([1, 3, 0, 1, 2, 3], [0, 2, 6])
    """
    is_edge = np.ones(len(is_inside) + 1, bool)
    np.not_equal(is_inside[1:], is_inside[:-1], out=is_edge[1:-1])
    is_edge[splits] = True
    edges = np.flatnonzero(is_edge)
    spans = np.stack([edges[:-1], edges[1:]], 1)[is_inside[edges[:-1]]]
    before = np.searchsorted(spans[:, 0], splits)
    spans -= np.repeat(splits[:-1], np.diff(before))[:, None]
    return Ragged(spans.ravel(), 2 * before)


def inside(edges: np.ndarray, size: int) -> np.ndarray:
    """Tells which of `size` places lie in some ascending spans.

    >>> inside(np.array([1, 3, 3, 4]), 5).astype(int).tolist()
    [0, 1, 1, 1, 0]
    """
    return np.repeat(np.arange(len(edges) + 1) % 2 > 0, np.diff(edges, prepend=0, append=size))


def marks_of(columns: Columns, splits: np.ndarray) -> np.ndarray | None:
    """Returns the marks of records whose tokens begin at `splits`, if they store any."""
    if TARGETS_KEY not in columns:
        return None
    marks = np.zeros(splits[-1], np.uint8)
    for key in MARK_OF_KEY.keys() & columns.keys():
        marks[inside(in_stream(flatten(columns[key]), splits), len(marks))] = MARK_OF_KEY[key]
    return marks
