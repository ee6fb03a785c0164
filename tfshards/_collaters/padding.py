"""`tfshards.pad_collater`: dense batches from rows of different lengths."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from tfshards._base.errors import OptionError, check_int
from tfshards._collaters import array_rows
from tfshards._collaters.readers import ForEveryReader, is_tensorflows
from tfshards._format.token_columns import IGNORED_LABEL

_MAX_LENGTH = 1 << 26
# The names of integer fields that hold no token ids.
_NO_IDS = re.compile(
    r"(^|[_/])(masks?|weights|lengths(_\d+)?|positions|(position|segment|token_type)_ids)$"
)


class UnevenRows(Protocol):
    """One field of a batch, with numbers along a free axis. `dtype` is numpy's name for them."""

    dtype: str

    def padded(self, value: int, multiple: int, length: int | None) -> tuple[Any, Any]:
        """Returns the padded values, and the mask of the real ones."""

    def blanked(self, padded: Any, weights: Any, value: int) -> Any:
        """Puts a value all over the rows that have weight 0."""


def pad_collater(
    pad_id: int | Mapping[str, int] = 0,
    multiple: int = 8,
    *,
    length: int | Mapping[str, int] | None = None,
) -> Callable[..., dict[str, Any]]:
    """Returns a `collate` that pads each free axis of numbers at its end. It suits every reader.

    Each such field gets a bool `NAME_mask`, which is true at the real values, unless the field is a
    mask or has one. Strings and the other fields stay as they are.

    Padding is never a target. Only integers get `pad_id`, and `labels` get -100 instead. Floats and
    bools get 0. So do `position_ids`, `segment_ids`, `token_type_ids`, and fields whose last word
    is `mask`, `masks`, `weights`, `lengths` or `positions`. In a row of weight 0, all of
    `loss_mask` and `labels` counts as padding.

    Args:
        pad_id: The id to pad with. `{field: value}` sets the value of some fields, whatever they
            hold, and pads the others as `pad_id=0` does.
        multiple: A field is as long as its longest row on this host, rounded up to a multiple of
            this. It is never shorter than this.
        length: The length of every field, or `{field: length}` for some. It gives one shape to all
            steps, hosts and groups of `collate_size`. A longer row is an error. Give an optional
            field the length 1, since a schema does not tell it from a list.
    """
    return _Padding(
        _checked("pad_id", pad_id, -(2**63), 2**63 - 1),
        check_int("multiple", multiple, 1, _MAX_LENGTH),
        {} if length is None else _checked("length", length, 1, _MAX_LENGTH),
    )


def _checked(option: str, given: Any, low: int, high: int) -> int | dict[str, int]:
    if isinstance(given, Mapping):
        return {
            name: check_int(f"The {option} of {name}", given[name], low, high) for name in given
        }
    return check_int(option, given, low, high)


@dataclasses.dataclass(frozen=True, eq=False)
class _Padding(ForEveryReader):
    pad_id: int | dict[str, int]
    multiple: int
    length: int | dict[str, int]

    def __call__(self, batch: Mapping[str, Any], seed: Any = None) -> dict[str, Any]:
        uneven, result = _uneven_fields(batch), dict(batch)
        self._check_names(uneven)
        weights = None if "weights" in uneven else batch.get("weights")
        for name, rows in uneven.items():
            value = self._value(name, rows.dtype)
            length = self.length.get(name) if isinstance(self.length, dict) else self.length
            result[name], mask = rows.padded(value, self.multiple, length)
            if name in ("loss_mask", "labels") and weights is not None and len(weights.shape) == 1:
                result[name] = rows.blanked(result[name], weights, value)
            if name.endswith("_mask") or f"{name}_mask" in uneven:
                continue
            if f"{name}_mask" in batch:
                raise OptionError(
                    f'The batch has a field "{name}_mask", which pad_collater would replace. '
                    "Rename it in your own collate, and then call the collater."
                )
            result[f"{name}_mask"] = mask
        return result

    def _check_names(self, uneven: Mapping[str, UnevenRows]) -> None:
        for option, given in (("pad_id", self.pad_id), ("length", self.length)):
            if isinstance(given, dict) and (unknown := sorted(given.keys() - uneven.keys())):
                raise OptionError(
                    f'{option} names "{unknown[0]}", which is no field of numbers with a free axis '
                    f"(found: {', '.join(uneven) or 'none'})."
                )

    def _value(self, name: str, dtype: str) -> int:
        given = self.pad_id if isinstance(self.pad_id, dict) else {}
        if "int" not in dtype:
            return given.get(name, 0)
        if name in given:
            value = given[name]
        elif name == "labels":
            value = IGNORED_LABEL
        else:
            value = 0 if isinstance(self.pad_id, dict) or _NO_IDS.search(name) else self.pad_id
        if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            raise OptionError(
                f'"{name}" is {dtype}, which cannot hold the padding {value}. Give each field its '
                f'own, as in pad_id={{"{name}": 0, ...}}.'
            )
        return value


def _uneven_fields(batch: Mapping[str, Any]) -> Mapping[str, UnevenRows]:
    if not is_tensorflows(batch):
        return array_rows.uneven_fields(batch)
    from tfshards._collaters import graph_rows

    return graph_rows.uneven_fields(batch)
