"""The rows of a dataset that have one value in an indexed field."""

import json
from typing import Any, NamedTuple

import numpy as np

from tfshards._format.field_index import FieldIndex, as_stored_value
from tfshards._format.stored import Stored


class Where(NamedTuple):
    """A condition. `value` is JSON text, in which bytes are a list of numbers."""

    field: str
    value: str

    @classmethod
    def of(cls, data: Stored, field: str, given: Any) -> "Where":
        value = as_stored_value(given, field, data.manifest.schema[field])
        return cls(field, json.dumps(list(value) if type(value) is bytes else value))

    def __str__(self) -> str:
        return f"{self.field}={self.value}"

    def rows(self, data: Stored, shards: range) -> np.ndarray:
        """Returns the rows that meet it, in the writes and appends that have these shards."""
        if (value := json.loads(self.value)) is None:  # No row can have the value.
            return np.zeros(0, np.int64)
        value = bytes(value) if type(value) is list else value
        found = FieldIndex(data, shards).find(self.field, value)
        return found.rows(range(found.count))
