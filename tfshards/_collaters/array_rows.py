"""Pads the fields of the numpy and PyTorch readers, which have one array for each row."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfshards._base.errors import OptionError
from tfshards._collaters.readers import field_named
from tfshards._format.schema import STRINGS, numpy_dtype

TOO_LONG = "Raise the length of pad_collater, or select the rows that fit."


class ArrayRows:
    """The rows of one field. `library` is numpy or torch, whose functions are alike here."""

    def __init__(self, name: str, rows: Any, library: Any) -> None:
        self._name, self._rows, self._library = name, rows, library
        field = field_named(name)
        if len(rows):
            self._dtype, self._shape = rows[0].dtype, tuple(rows[0].shape)
        else:
            assert field
            is_numpy, self._shape = library is np, field.shape
            self._dtype = numpy_dtype(field.dtype) if is_numpy else getattr(library, field.dtype)
        self.dtype = str(self._dtype).removeprefix("torch.")
        if len(self._shape) == 1:
            self._axis = 0
        elif field and field.is_ragged and len(field.shape) == len(self._shape):
            self._axis = field.shape.index(-1)
        else:
            raise OptionError(
                f'The rows of "{name}" have several axes, and only a reader knows which is free. '
                "Give pad_collater to the reader as collate, and change the field after padding."
            )

    def padded(self, value: int, multiple: int, length: int | None) -> tuple[Any, Any]:
        library, outer = self._library, self._shape[: self._axis]
        lengths = [row.shape[self._axis] for row in self._rows]
        longest = max([1, *lengths])
        if length and longest > length:
            raise OptionError(f'A row of "{self._name}" has the length {longest:,}. {TOO_LONG}')
        shape = len(lengths), *outer, length or -(-longest // multiple) * multiple
        values = library.full(shape + self._shape[self._axis + 1 :], value, dtype=self._dtype)
        mask, whole = library.zeros(shape, dtype=bool), [slice(None)] * self._axis
        for number, (row, size) in enumerate(zip(self._rows, lengths, strict=True)):
            place = number, *whole, slice(size)
            values[place], mask[place] = row, True
        return values, mask

    def blanked(self, padded: Any, weights: Any, value: int) -> Any:
        padded[weights == 0] = value
        return padded


def uneven_fields(batch: Mapping[str, Any]) -> dict[str, ArrayRows]:
    return {
        name: ArrayRows(name, rows, _library_of(rows))
        for name, rows in batch.items()
        if _is_uneven(name, rows)
    }


def _is_uneven(name: str, rows: Any) -> bool:
    if not (isinstance(rows, list) or (isinstance(rows, np.ndarray) and rows.dtype == object)):
        return False
    if len(rows):
        return bool(getattr(rows[0], "shape", ())) and rows[0].dtype != object
    field = field_named(name)
    return field is not None and field.dtype not in STRINGS


def _library_of(rows: Any) -> Any:
    if isinstance(rows[0] if len(rows) else rows, np.ndarray):
        return np
    import torch

    return torch
