"""The rows of row datasets, in numpy."""

import itertools

import numpy as np

from tfshards._format.batched import as_batch, objects
from tfshards._format.decode import decode_rows
from tfshards._format.schema import numpy_dtype
from tfshards._numpy.pipeline import Batch, Compact
from tfshards._numpy.records import Records
from tfshards._plan.groups import Group


class Rows:
    """Reads rows.

    A row's compact form is its serialized record. If a record holds several rows, it is the row's
    decoded fields instead.
    """

    def __init__(self, group: Group, hosts: int) -> None:
        self.group, self._records = group, Records(group, hosts)
        self._schema = dict(sorted(group.manifest.schema.items()))
        self._shares_records = group.manifest.samples_per_record > 1

    def empty(self, count: int, seq_len: int) -> Compact:
        if not self._shares_records:
            return (np.empty(count, object),)
        fields = self._schema.values()
        return tuple(np.empty((count, *each.shape), numpy_dtype(each.dtype)) for each in fields)

    def read(
        self, starts: np.ndarray, firsts: np.ndarray, seq_len: int, out: Compact, rows: np.ndarray
    ) -> None:
        if self.group.is_local and not self._shares_records:
            out[0][rows] = objects(self._records.scattered(starts))
            return
        for first, after in itertools.pairwise(firsts.tolist()):
            self._read_run(starts[first:after], out, rows[first:after])

    def _read_run(self, starts: np.ndarray, out: Compact, rows: np.ndarray) -> None:
        manifest = self.group.manifest
        for start, payloads, _, url in self._records.holding(int(starts[0]), int(starts[-1]) + 1):
            stop = start + len(payloads) * manifest.samples_per_record
            own = slice(*np.searchsorted(starts, [start, stop]))
            wanted = starts[own] - start
            if self._shares_records:
                columns = decode_rows(payloads, manifest, self._schema, url)
                for target, values in zip(out, columns.values(), strict=True):
                    target[rows[own]] = values[wanted]
            else:
                out[0][rows[own]] = objects([bytes(payloads[n]) for n in wanted.tolist()])

    def unpack(self, compact: Compact, seq_len: int) -> Batch:
        if self._shares_records:
            return dict(zip(self._schema, compact, strict=True))
        path = self.group.datasets[0].path
        columns = decode_rows(compact[0].tolist(), self.group.manifest, self._schema, path)
        return {name: as_batch(columns[name], field) for name, field in self._schema.items()}
