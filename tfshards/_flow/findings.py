"""What a stage finds out about a dataset's documents or rows, besides their numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np

_HELD_ROWS = 1 << 16

# Makes a table of findings smaller. The result must not depend on the order of the rows, nor on
# whether some of them were condensed before.
Condense = Callable[[np.ndarray], np.ndarray]


class Findings:
    """Collects tables of whole numbers, and condenses them as they grow."""

    def __init__(self, condense: Condense | None) -> None:
        self._condense, self._tables = condense, list[np.ndarray]()
        self._room = _HELD_ROWS

    def add(self, table: Any) -> None:
        if table is not None and len(table):
            self._tables.append(np.asarray(table, np.int64))
            self._room -= len(table)
        if self._room < 0:
            self._tables = [self.table()]
            self._room = _HELD_ROWS + len(self._tables[0])

    def table(self) -> np.ndarray:
        if not self._tables:
            return np.zeros((0, 0), np.int64)
        whole = np.concatenate(self._tables)
        return self._condense(whole) if self._condense else whole
