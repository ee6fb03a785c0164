"""What a collater knows of the reader that calls it."""

import contextlib
import contextvars
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from tfshards._format.schema import Field, Schema

_SCHEMA = contextvars.ContextVar[Schema]("schema")


class ForEveryReader:
    """A collater that can be pickled, for PyTorch's workers, and that AutoGraph leaves alone."""

    autograph_info__ = None  # This is how `do_not_convert` marks a function.


def is_tensorflows(batch: Mapping[str, Any]) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and any(map(tf.is_tensor, batch.values()))


@contextlib.contextmanager
def reading(schema: Schema) -> Iterator[None]:
    """Tells the collaters the fields of a batch, since arrays do not show which axis is free."""
    token = _SCHEMA.set(schema)
    try:
        yield
    finally:
        _SCHEMA.reset(token)


def field_named(name: str) -> Field | None:
    return _SCHEMA.get({}).get(name)
