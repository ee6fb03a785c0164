"""The windows of token datasets, in numpy."""

import itertools
from typing import Any

import numpy as np

from tfshards._base.errors import DatasetError
from tfshards._format import index, varint
from tfshards._format.columns import flatten
from tfshards._format.decode import decode_records
from tfshards._format.manifest import STARTS_KEY
from tfshards._numpy.pipeline import Batch, Compact
from tfshards._numpy.records import Records, Stretch
from tfshards._plan.groups import Group


class Windows:
    """The piece at `start` is `stream[start : start + seq_len + 1]`.

    Its compact form is those ids in the narrowest dtype. With `segments`, a bit follows for each
    input: whether a document starts there. A piece that passes the end of the stream is filled with
    zeros.
    """

    def __init__(self, group: Group, hosts: int, *, segments: bool) -> None:
        self.group, self._records, self._segments = group, Records(group, hosts), segments
        self._key, schema = str(group.manifest.token_key), group.manifest.schema
        self._starts = {STARTS_KEY: schema[STARTS_KEY]} if segments and STARTS_KEY in schema else {}
        self._field = schema[self._key]

    def empty(self, count: int, seq_len: int) -> Compact:
        ids = np.empty((count, seq_len + 1), self.group.id_dtype)
        return (ids, np.empty((count, -(-seq_len // 8)), np.uint8)) if self._segments else (ids,)

    def read(self, starts: np.ndarray, seq_len: int, out: Compact, rows: np.ndarray) -> None:
        stop = int(starts[-1]) + seq_len + 1
        stretches = list(self._records.holding(int(starts[0]), stop))
        parts = list(itertools.chain.from_iterable(map(self._ids, stretches)))
        parts.append(bytes(max(stop - self.group.size, 0) * self.group.id_dtype.itemsize))
        ids, places = (
            np.frombuffer(b"".join(parts), self.group.id_dtype),
            starts - stretches[0].start,
        )
        out[0][rows] = _windows(ids, places, seq_len + 1, seq_len)
        if self._segments:
            marks = np.zeros(len(ids), bool)
            for stretch in stretches if self._starts else ():
                marks[self._documents(stretch) + (stretch.start - stretches[0].start)] = True
            out[1][rows] = np.packbits(_windows(marks, places, seq_len, seq_len), axis=1)

    def _ids(self, stretch: Stretch) -> list[Any]:
        """Returns buffers that, end to end, are the records' ids."""
        tokens, size = stretch.entries[:, index.TOKENS].tolist(), self.group.id_dtype.itemsize
        if self._field.raw_dtype:
            # Our own records end in their ids. The length before those shows that these do.
            sizes = [(after - before) * size for before, after in itertools.pairwise(tokens)]
            pairs = list(zip(stretch.payloads, sizes, strict=True))
            heads = {count: _head(self._key, count) for count in set(sizes)}
            if all(record[-n - len(heads[n]) : -n] == heads[n] for record, n in pairs):
                return [record[-n:] for record, n in pairs]
        columns = decode_records(stretch.payloads, {self._key: self._field}, stretch.url)
        column = flatten(columns[self._key])
        if len(column.values) != tokens[-1] - tokens[0]:
            raise DatasetError(
                f"{stretch.url} does not hold what its index says. Run `tfshards verify`."
            )
        return [column.values.astype(self.group.id_dtype)]

    def _documents(self, stretch: Stretch) -> np.ndarray:
        columns = decode_records(stretch.payloads, self._starts, stretch.url)
        within, splits = flatten(columns[STARTS_KEY])
        befores = stretch.entries[:, index.TOKENS]
        return within + np.repeat(befores[:-1] - befores[0], np.diff(splits))

    def unpack(self, compact: Compact, seq_len: int) -> Batch:
        ids, *marks = compact
        batch = {"inputs": ids[:, :-1].astype(np.int32), "targets": ids[:, 1:].astype(np.int32)}
        return batch | _segments(marks[0], seq_len) if marks else batch


def _head(key: str, size: int) -> bytes:
    """Returns what precedes the value in a feature that is one byte string of this size."""
    head = b""
    for tag in b"\n\n\x12":  # The string in its list, the list in its feature, and that in a map.
        head = bytes([tag]) + varint.encode_one(len(head) + size) + head
    return key.encode() + head


def _windows(values: np.ndarray, places: np.ndarray, length: int, seq_len: int) -> np.ndarray:
    """Returns `values[place : place + length]` for each of some ascending places."""
    strides = (values.itemsize, values.itemsize)
    every = np.ndarray((len(values) - length + 1, length), values.dtype, values, 0, strides)
    regular = every[places[0] : places[-1] + 1 : seq_len]
    # A whole block needs no copy. Pieces of one source lie multiples of their length apart.
    is_whole = len(regular) == len(places) and not ((places - places[0]) % seq_len).any()
    return regular if is_whole else every[places]


def _segments(bits: np.ndarray, seq_len: int) -> Batch:
    """Numbers the documents of each row, and the tokens of each document."""
    marks = np.unpackbits(bits, axis=1, count=seq_len).view(bool)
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
