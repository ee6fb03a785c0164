"""Rows with every kind of free axis, and what padding should make of them."""

import numpy as np

SCHEMA = {
    "n": "int32",
    "words": ("string", [-1]),
    "input_ids": ("int32", [-1]),
    "loss_mask": ("int32", [-1]),
    "labels": ("int64", [-1]),
    "scores": ("float16", [-1]),
    "flags": ("bool", [-1]),
    "age": ("uint16", [-1]),
    "wide": ("int32", [2, -1, 3]),
}
PADDING = {
    "input_ids": 999,
    "loss_mask": 0,
    "labels": -100,
    "scores": 0,
    "flags": 0,
    "age": 999,
    "wide": 999,
}
ROWS = [
    {
        "n": n,
        "words": ["a"] * (n % 3),
        "input_ids": np.arange(size) + n,
        "loss_mask": np.ones(size, np.int32),
        "labels": np.arange(size),
        "scores": np.full(size, 0.5),
        "flags": np.ones(size, bool),
        "age": np.arange(n % 2) + 30,
        "wide": np.arange(12).reshape(2, 2, 3) + n,  # Equal shapes hide which axis is free.
    }
    for n, size in enumerate([3, 1, 5, 2, 9, 1, 4, 4, 2])
]


def assert_padded(batch, rows):
    """Checks a batch of `pad_collater(pad_id=999, multiple=4)`."""
    for name, value in PADDING.items():
        dtype, shape = SCHEMA[name]
        axis, got = shape.index(-1), np.asarray(batch[name])
        width = -(-max(row[name].shape[axis] for row in rows) // 4) * 4
        assert got.dtype == dtype
        for number, own in enumerate(row[name] for row in rows):
            room = [(0, width - own.shape[axis] if size < 0 else 0) for size in shape]
            assert np.array_equal(got[number], np.pad(own, room, constant_values=value))
            if name != "loss_mask":
                real = np.pad(np.ones(own.shape[: axis + 1], bool), room[: axis + 1])
                assert np.array_equal(batch[f"{name}_mask"][number], real)
