"""The windows of token datasets, in numpy."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from tfshards._base.errors import DatasetError
from tfshards._format import index
from tfshards._format.columns import flatten, in_stream, slice_rows
from tfshards._format.decode import decode_records, without_end
from tfshards._format.documents import NEAR_TOKENS
from tfshards._format.encode import feature_prefix
from tfshards._format.manifest import STARTS_KEY
from tfshards._format.marks import PADDING_KEY, TARGETS_KEY, inside
from tfshards._format.ranges import Ranges
from tfshards._numpy.pipeline import Batch, Compact
from tfshards._numpy.records import RecordRun, Records
from tfshards._plan.groups import Group
from tfshards._storage.storage import Buffer


class _Run(NamedTuple):
    """What is needed to add the notes of some pieces, once their ids are stored.

    Attributes:
        records: The records that were read, without their ids where those are easily cut off.
        splits: Where each record begins among the ids that were read, and then their number.
        size: The number of those ids, with the zeros after them.
        kept: Which of them are in the stream.
        places: Where each piece begins among the kept ones.
    """

    records: list[Buffer]
    splits: np.ndarray
    size: int
    kept: Any
    places: np.ndarray


class Windows:
    """Reads windows of tokens. The piece at `start` is `stream[start : start + seq_len + 1]`.

    A piece's compact form is those ids in the narrowest dtype, followed by one bit per id for each
    of `Group.notes`. The bit says whether a document starts there, whether the id is a target, or
    whether it is padding. A piece that passes the end of the stream, or of its pack, is filled with
    zeros.
    """

    def __init__(self, group: Group, hosts: int, *, segments: bool, weights: bool) -> None:
        self.group, self._records = group, Records(group, hosts)
        self._segments, self._weights, self._notes = segments, weights, group.notes(segments)
        self._key = str(group.manifest.token_key)
        self._field = group.manifest.schema[self._key]

    def empty(self, count: int, seq_len: int) -> Compact:
        bits = (np.empty((count, seq_len // 8 + 1), np.uint8) for _ in self._notes)
        return np.empty((count, seq_len + 1), self.group.id_dtype), *bits

    def read(
        self, starts: np.ndarray, firsts: np.ndarray, seq_len: int, out: Compact, rows: np.ndarray
    ) -> None:
        parts = list(itertools.starmap(slice, itertools.pairwise(firsts.tolist())))
        runs = [self._read_ids(starts[own], seq_len, out[0], rows[own]) for own in parts]
        if not self._notes:
            return
        # The notes are tiny, so decoding those of all the runs at once takes hardly longer.
        records = [record for run in runs for record in run.records]
        columns = decode_records(records, self._notes, self.group.datasets[0].path)
        for key, bits in zip(self._notes, out[1:], strict=True):
            column, done = flatten(columns[key]), 0
            for own, run in zip(parts, runs, strict=True):
                notes = slice_rows(column, done, done := done + len(run.records))
                listed = in_stream(flatten(notes), run.splits)
                flags = np.zeros(run.size, bool) if key == STARTS_KEY else inside(listed, run.size)
                if key == STARTS_KEY:
                    flags[listed] = True
                windows = _windows(flags[run.kept], run.places, seq_len)
                bits[rows[own]] = np.packbits(windows, axis=1)

    def _read_ids(
        self, starts: np.ndarray, seq_len: int, out: np.ndarray, rows: np.ndarray
    ) -> _Run:
        first, stop = int(starts[0]), int(starts[-1]) + seq_len + self.group.overlap
        chosen, spans = self.group.chosen and self.group.chosen.part(first, stop), [(first, stop)]
        if chosen:
            wide = Ranges.covering(chosen.starts, chosen.stops + NEAR_TOKENS)
            spans = [(low, high - NEAR_TOKENS) for low, high in wide.edges.reshape(-1, 2).tolist()]
        runs = [run for span in spans for run in self._records.holding(*span)]
        records = list[Buffer]()
        parts = [part for run in runs for part in self._ids(run, records)]
        zeros = max(stop - self.group.size, 0) + 1
        parts.append(bytes(zeros * self.group.id_dtype.itemsize))
        ids = np.frombuffer(b"".join(parts), self.group.id_dtype)
        # Where each run begins in `ids`.
        offsets = [0, *itertools.accumulate(_size(run) for run in runs[:-1])]
        kept, places = slice(None), starts - runs[0].start
        if chosen:
            kept, places = _flags_of(chosen, runs, offsets, len(ids), zeros), starts - first
        out[rows] = _windows(ids[kept], places, seq_len)
        if not self.group.overlap:
            out[rows, seq_len] = 0
        befores = [run.entries[:, index.TOKENS] for run in runs]
        shifted = [own[1:] + (at - own[0]) for own, at in zip(befores, offsets, strict=True)]
        return _Run(records, np.concatenate([[0], *shifted]), len(ids), kept, places)

    def _ids(self, run: RecordRun, records: list[Buffer]) -> list[Any]:
        """Returns buffers that, end to end, are the ids. Adds the notes to `records`."""
        tokens, size = run.entries[:, index.TOKENS].tolist(), self.group.id_dtype.itemsize
        if self._field.raw_dtype:
            # A record that tfshards wrote ends in its ids, so it needs no parsing. The header
            # before those last bytes confirms that these records are of that kind.
            sizes = [(after - before) * size for before, after in itertools.pairwise(tokens)]
            pairs = list(zip(run.payloads, sizes, strict=True))
            heads = {n: feature_prefix(self._key, self._field.stored_as, n) for n in set(sizes)}
            if all(record[-n - len(heads[n]) : -n] == heads[n] for record, n in pairs):
                if self._notes:
                    records += [without_end(record, n + len(heads[n])) for record, n in pairs]
                return [record[-n:] for record, n in pairs]
        if self._notes:
            records += run.payloads
        columns = decode_records(run.payloads, {self._key: self._field}, run.url)
        column = flatten(columns[self._key])
        if len(column.values) != tokens[-1] - tokens[0]:
            raise DatasetError(
                f"{run.url} does not hold what its index says. Run `tfshards verify`."
            )
        return [column.values.astype(self.group.id_dtype)]

    def unpack(self, compact: Compact, seq_len: int) -> Batch:
        ids, bits = compact[0], dict(zip(self._notes, compact[1:], strict=True))
        batch = {"inputs": ids[:, :-1].astype(np.int32), "targets": ids[:, 1:].astype(np.int32)}

        def flags(key: str, count: int, absent: bool) -> np.ndarray:
            if key not in bits:
                return np.full((len(ids), count), absent)
            return np.unpackbits(bits[key], axis=1, count=count).view(bool)

        if self._segments:
            batch |= _segments(flags(STARTS_KEY, seq_len, False), seq_len)
        if PADDING_KEY in bits:
            is_padding = flags(PADDING_KEY, seq_len, False)
            batch["segment_ids"][is_padding] = batch["positions"][is_padding] = 0
        if self._weights:
            batch["weights"] = flags(TARGETS_KEY, seq_len + 1, True)[:, 1:].astype(np.float32)
        return batch


def _size(run: RecordRun) -> int:
    return int(run.entries[-1, index.TOKENS] - run.entries[0, index.TOKENS])


def _flags_of(
    chosen: Ranges, runs: list[RecordRun], offsets: list[int], size: int, zeros: int
) -> Any:
    """Tells which of the runs' tokens, end to end, are chosen. So are the `zeros` after them."""
    firsts = [run.start for run in runs]
    shifts = np.subtract(offsets, firsts)[np.searchsorted(firsts, chosen.starts, "right") - 1]
    flags = inside(chosen.edges + np.repeat(shifts, 2), size)
    flags[-zeros:] = True
    return flags


def _windows(values: np.ndarray, places: np.ndarray, seq_len: int) -> np.ndarray:
    """Returns `values[place : place + seq_len + 1]` for each of some ascending places."""
    length, strides = seq_len + 1, (values.itemsize, values.itemsize)
    every = np.ndarray((len(values) - length + 1, length), values.dtype, values, 0, strides)
    back_to_back = every[places[0] : places[-1] + 1 : seq_len]
    # If the places are exactly `seq_len` apart, as in a whole block, a view needs no copy.
    is_whole = len(back_to_back) == len(places) and not ((places - places[0]) % seq_len).any()
    return back_to_back if is_whole else every[places]


def _segments(marks: np.ndarray, seq_len: int) -> Batch:
    """Numbers the documents of each row, and the tokens of each document."""
    marks[:, 0] = True
    starts = np.flatnonzero(marks)
    lengths, columns = np.diff(starts, append=marks.size), (starts % seq_len).astype(np.int32)
    numbers = np.arange(len(starts), dtype=np.int32)
    numbers -= numbers[columns == 0][starts // seq_len] - 1
    begins = np.repeat(columns, lengths).reshape(marks.shape)
    return {
        "segment_ids": np.repeat(numbers, lengths).reshape(marks.shape),
        "positions": np.subtract(np.arange(seq_len, dtype=np.int32), begins, out=begins),
    }
