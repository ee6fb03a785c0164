"""The keys of a datastore, as FAISS wants them."""

import collections
from collections.abc import Iterator

import numpy as np

from tfshards._base import log
from tfshards._base.errors import InputError, OptionError
from tfshards._base.words import counted
from tfshards._format import taking
from tfshards._format.columns import Column, Columns, concatenated, flatten
from tfshards._format.schema import STRINGS, Schema
from tfshards._format.stored import Stored

_BLOCK_VALUES, _BLOCK_ROWS = 1 << 22, 1 << 16
_UNFILLED, _NOT_FINITE = "is empty or all zeros", "holds NaN or infinity"


class Keys:
    """Reads a field of vectors as float32, and leaves out those that can be no one's neighbour.

    Rows are named by their indexes in `data`, which may be a selection.
    """

    def __init__(self, data: Stored, name: str) -> None:
        if data.manifest.kind != "rows":
            raise OptionError(f"{data.path} holds tokens. An index needs rows with a vector each.")
        self._data, self._name = data, name
        self._schema = taking.fields_of(data, data.manifest.schema, [name])
        field = self._schema[name]
        if field.dtype in STRINGS or "complex" in field.dtype or not field.shape or not field.size:
            raise OptionError(
                f'"{name}" of {data.path} is {field}. Name a field of real vectors with field=.'
            )
        self.width = self._first_width() if field.is_ragged else field.size
        self._left_out = collections.Counter[str]()

    def _first_width(self) -> int:
        for columns in self._data.rows(0, self._data.count, self._schema):
            if (sizes := np.diff(flatten(columns[self._name]).splits)).any():
                return int(sizes[sizes > 0][0])
        raise self.none_usable()

    def none_usable(self) -> InputError:
        return InputError(
            f'{self._data.name} has no key to index. In every row that it has, "{self._name}" '
            f"{_UNFILLED}, or {_NOT_FINITE}."
        )

    def sample(self, size: int, seed: int) -> np.ndarray:
        """Returns from half of `size` to about `size` random keys, or all if there are fewer."""
        count, drawn = self._data.count, size
        while True:
            rng = np.random.default_rng(seed)
            indexes = np.sort(rng.choice(count, min(drawn, count), replace=False, shuffle=False))
            found, done = bytearray(), 0  # It grows in place, where joining would need twice.
            for columns in taking.rows_at(self._data, indexes, self._schema):
                column = flatten(columns[self._name])
                own = indexes[done : (done := done + len(column.splits) - 1)]
                found += self._usable(column, own, collections.Counter())[0].tobytes()
            keys = np.frombuffer(found, np.float32).reshape(-1, self.width)
            if 2 * len(keys) >= size or drawn >= count:
                return keys
            drawn *= 2

    def blocks(
        self, first: int, others: Schema
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray, Columns]]:
        """Yields a count of rows, their usable keys with those keys' numbers, and other fields."""
        data, schema = self._data, self._schema | others
        size = min(max(_BLOCK_VALUES // self.width, 1), _BLOCK_ROWS)
        for start in range(first, data.count, size):
            stop = min(start + size, data.count)
            parts = list(data.rows(start, stop, schema))
            columns = {name: concatenated([each.pop(name) for each in parts]) for name in schema}
            column, indexes = columns.pop(self._name), np.arange(start, stop)
            yield stop - start, *self._usable(column, indexes, self._left_out), columns

    def _usable(
        self, column: Column, indexes: np.ndarray, left_out: collections.Counter[str]
    ) -> tuple[np.ndarray, np.ndarray]:
        (values, splits), numbers = flatten(column), self._data.numbers_at(indexes)
        sizes = np.diff(splits)
        if (is_odd := (sizes != 0) & (sizes != self.width)).any():
            raise InputError(
                f'{self._data.path}, row {numbers[is_odd][0]:,}: "{self._name}" has '
                f"{counted(sizes[is_odd][0], 'value')}, but the first key has {self.width:,}. "
                "Build the index from a selection whose keys are equally long."
            )
        with np.errstate(over="ignore"):
            keys = values.astype(np.float32, copy=False).reshape(-1, self.width)
        is_filled, is_finite = keys.any(1), np.isfinite(keys).all(1)
        left_out[_UNFILLED] += len(sizes) - int(is_filled.sum())
        left_out[_NOT_FINITE] += int((~is_finite).sum())
        is_usable = is_filled & is_finite
        return keys[is_usable], numbers[sizes > 0][is_usable]

    def report_left_out(self) -> None:
        for reason, count in (+self._left_out).items():
            log.warning(
                f'The index leaves out {counted(count, "row")} whose "{self._name}" {reason}.'
            )
