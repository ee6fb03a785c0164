"""The loop behind both numpy readers: it reads each span on threads, and gathers its batches."""

import concurrent.futures
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from tfshards._base.cores import usable_cores
from tfshards._format.stored import Stored
from tfshards._numpy.ahead import Threads
from tfshards._order.ops import NUMPY
from tfshards._order.pool import empty_pool, refill
from tfshards._order.spans import Spans
from tfshards._plan.groups import Arrangement, Group
from tfshards._storage.cache import run_reads
from tfshards._storage.storage import REMOTE_THREADS

Batch = dict[str, np.ndarray]
# Some pieces in the compact form that the pool holds: arrays with one row for each piece.
Compact = tuple[np.ndarray, ...]

_LOAD_BYTES = 1 << 22
_DECODED_ROWS, _DECODED_BYTES = 1 << 12, 1 << 21
_LOCAL_THREADS = 4


class Examples(Protocol):
    """Reads the rows or windows of a group of datasets. Positions count from the group's start."""

    group: Group

    def empty(self, count: int, seq_len: int) -> Compact:
        """Returns uninitialized arrays for `count` pieces."""

    def read(
        self, starts: np.ndarray, firsts: np.ndarray, seq_len: int, out: Compact, rows: np.ndarray
    ) -> None:
        """Reads pieces into some rows of `out`. Runs of neighbours begin at `firsts[:-1]`."""

    def unpack(self, compact: Compact, seq_len: int) -> Batch:
        """Returns the pieces as users get them."""


class _PoolArrays:
    """The arrays that hold a pool's pieces.

    The next span is read while this one's batches are gathered. So a slot that gets a new piece
    also gets another row of the arrays, and its old row is free only one span later.
    """

    def __init__(self, decoders: Sequence[Examples], seq_len: int) -> None:
        self._decoders, self.seq_len = decoders, seq_len
        self.arrays = [decoder.empty(0, seq_len) for decoder in decoders]
        self.rows = self._free = self._leaving = np.zeros(0, np.int64)  # `rows` is by slot.
        self._used = 0

    def assign(self, slots: np.ndarray, count: int) -> None:
        """Gives some slots new rows of the arrays. The pool now has `count` slots in all."""
        self.rows = np.concatenate([self.rows, np.full(count - len(self.rows), -1)])
        free, old = np.concatenate([self._free, self._leaving]), self.rows[slots]
        used = self._used + max(len(slots) - len(free), 0)
        free = np.concatenate([free, np.arange(self._used, used)])
        self.rows[slots] = free[: len(slots)]
        self._free = free[len(slots) :]
        self._leaving = old[old >= 0]
        if used > len(self.arrays[0][0]):
            # The arrays can be generous, since rows that are never written cost no memory.
            grown = [decoder.empty(8 * used, self.seq_len) for decoder in self._decoders]
            for new, own in zip(chain(*grown), chain(*self.arrays), strict=True):
                new[: self._used] = own[: self._used]
            self.arrays = grown
        self._used = used


class _LoadedSpan(NamedTuple):
    """A span whose pieces are in memory. `starts` and `rows` are `[steps, rows]`."""

    first_step: int
    seq_len: int
    starts: np.ndarray
    rows: np.ndarray
    arrays: list[Compact]


class Pipeline:
    """Reads spans of some sources, with one decoder for each of their groups."""

    def __init__(self, arrangement: Arrangement, decoders: Sequence[Examples]) -> None:
        self._arrangement, self._decoders = arrangement, decoders
        self._is_local = all(group.is_local for group in arrangement.groups)
        rows = min(_DECODED_ROWS, _DECODED_BYTES // max(*arrangement.unit_bytes, 1))
        self._has_tokens = arrangement.groups[0].has_tokens
        self._decoded_at_once = 1 if self._has_tokens else rows

    def steps(self, spans: Spans, wanted: range) -> Iterator[tuple[Batch, int, np.ndarray, int]]:
        """Yields each wanted step's batch, its number, where its pieces begin, and their length."""
        # Reading rows mostly holds Python's lock, so their decoder needs a core more than it does.
        cores = usable_cores() if self._has_tokens else max(usable_cores() - 1, 1)
        count = min(_LOCAL_THREADS, cores) if self._is_local else REMOTE_THREADS
        stopped = list[bool]()  # Unlike an event, it has no lock that a fork could copy while held.
        with Threads(1) as loader, Threads(count) as readers, Threads(1) as decoder:
            loaded = self._load(spans, readers, stopped)
            try:
                coming = loader.submit(next, loaded, None)
                while ready := coming.result():
                    coming = loader.submit(next, loaded, None)
                    numbers = [n for n in range(len(ready.rows)) if ready.first_step + n in wanted]
                    batches = self._batches(ready, numbers, decoder)
                    for number, batch in zip(numbers, batches, strict=True):
                        yield batch, ready.first_step + number, ready.starts[number], ready.seq_len
                        loader.check_not_forked()
            finally:
                stopped.append(True)

    def _load(
        self, spans: Spans, readers: concurrent.futures.Executor, stopped: list[bool]
    ) -> Iterator[_LoadedSpan]:
        pool, memory = empty_pool(NUMPY), _PoolArrays(self._decoders, 0)
        load_bytes = _LOAD_BYTES if self._is_local else 0  # Each remote run gets its own thread.

        def read(group: int, starts: np.ndarray, rows: np.ndarray, firsts: np.ndarray) -> None:
            if stopped or not threading.main_thread().is_alive():
                raise concurrent.futures.CancelledError
            out, own = memory.arrays[group], slice(firsts[0], firsts[-1])
            runs = firsts - firsts[0]
            self._decoders[group].read(starts[own], runs, memory.seq_len, out, rows[own])

        for number in range(spans.count):
            span = spans[np.int64(number)]
            pool, missing, slots = refill(NUMPY, pool, span)
            if span.seq_len != memory.seq_len:
                memory = _PoolArrays(self._decoders, int(span.seq_len))
            memory.assign(missing.slots, len(pool.starts))
            loads, used = [], list[Stored]()
            for group, decoder in enumerate(self._decoders):
                own = self._arrangement.part(NUMPY, missing, group)
                runs = decoder.group.runs(NUMPY, own, span.seq_len, load_bytes)
                numbers = decoder.group.holding(NUMPY, own.starts)
                used += [decoder.group.datasets[n] for n in numbers]
                rows, firsts = memory.rows[own.slots], runs.firsts
                for first, after in pairwise(runs.loads.tolist()):
                    bounds = firsts[first : after + 1]
                    loads.append(partial(read, group, own.starts, rows, bounds))
            run_reads(loads, readers)
            list(readers.map(Stored.check_fetched, used))
            places = pool.starts[slots], memory.rows[slots]
            yield _LoadedSpan(int(span.first_step), memory.seq_len, *places, memory.arrays)

    def _batches(self, ready: _LoadedSpan, numbers: list[int], threads: Threads) -> Iterator[Batch]:
        """Yields some of a span's batches. Small batches of rows are decoded several at a time."""
        size = ready.rows.shape[1]
        count = max(self._decoded_at_once // size, 1)

        def decoded(first: int) -> list[Batch]:
            own = numbers[first : first + count]
            joined = self._gathered(ready, ready.starts[own].ravel(), ready.rows[own].ravel())
            return [
                {name: values[row : row + size] for name, values in joined.items()}
                for row in range(0, len(own) * size, size)
            ]

        # Tokens are unpacked in less time than it takes to hand them over from a thread.
        mapped: Any = map if self._has_tokens else threads.ahead
        return chain.from_iterable(mapped(decoded, range(0, len(numbers), count)))

    def _gathered(self, ready: _LoadedSpan, starts: np.ndarray, rows: np.ndarray) -> Batch:
        def unpacked(group: int, rows: np.ndarray) -> Batch:
            compact = tuple(array.take(rows, 0) for array in ready.arrays[group])
            return self._decoders[group].unpack(compact, ready.seq_len)

        if len(self._decoders) == 1:
            return unpacked(0, rows)
        groups = np.searchsorted(self._arrangement.splits, starts, "right") - 1
        parts = [unpacked(n, rows[groups == n]) for n in np.unique(groups)]
        order = np.argsort(np.argsort(groups, kind="stable"))
        return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}
