"""The stage that shuffles rows or whole documents, by sorting them on random keys."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfshards._build.build import Stage
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._build.sorted_parts import Keyed
from tfshards._build.sorting import sorted_by_key
from tfshards._flow.batch import Batch
from tfshards._flow.encoded import Encoded, records_of
from tfshards._flow.flow import Flow, Task
from tfshards._flow.needs import Needs
from tfshards._flow.tokens import Tokens, narrowest_dtype
from tfshards._format.columns import splits_of
from tfshards._format.framing import FRAMING_BYTES, Records
from tfshards._format.schema import Schema, as_stored
from tfshards._inputs.skipped import Skipped

_SIZE_BYTES = 4


class Shuffle(Stage):
    """Shuffles by a seed. With None, the order stays."""

    def __init__(self, seed: int | None) -> None:
        self._seed, self.settings = seed, Settings(options={"seed": seed})
        # A record's key depends on where its task begins.
        self.needs = Needs(whole_documents=seed is not None, fixed_tasks=seed is not None)

    def apply(self, flow: Flow, job: Job) -> Flow:
        if self._seed is None:
            return flow
        tasks = (t._replace(work=(t.work, self.keys_of(n, t))) for n, t in enumerate(flow.tasks))
        read = functools.partial(_with_keys, flow.read)
        return in_order_of_keys(dataclasses.replace(flow, tasks=tasks, read=read), job)

    def keys_of(self, number: int, task: Task) -> Callable[[np.ndarray], np.ndarray]:
        """Returns a function that maps the numbers of a task's records to their keys."""
        # If the rows' numbers in the whole input are known, the keys come from them, and so do not
        # depend on how the input was divided into tasks.
        stream, first = (number + 1, 0) if task.rows is None else (0, task.rows.start)
        return functools.partial(random_keys, self._seed or 0, stream, first)


def random_keys(seed: int, stream: int, first: int, rows: np.ndarray) -> np.ndarray:
    """Hashes with SplitMix64's mixer. Different rows of one stream never get the same key."""
    keys = np.zeros(1, np.uint64)
    for number in (np.array([seed]), np.array([stream]), rows + first):
        keys = keys + (number.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        keys = (keys ^ keys >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        keys = (keys ^ keys >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        keys ^= keys >> np.uint64(31)
    return keys


def _with_keys(
    read: Callable[..., Iterator[Batch]], work: Any, skipped: Skipped
) -> Iterator[tuple[Batch, np.ndarray]]:
    (inner, keys_of), done = work, 0
    for batch in read(inner, skipped):
        yield batch, keys_of(np.arange(done, done := done + batch.count))


def in_order_of_keys(flow: Flow, job: Job) -> Flow:
    """Runs a flow of batches that each come with keys, and returns their records, sorted."""
    codec: _Rows | _Documents
    if (schema := flow.content.schema) is not None:
        codec = _Rows({name: as_stored(f, job.options.store_as) for name, f in schema.items()})
    else:
        codec = _Documents(narrowest_dtype(flow.content.max_id), bool(flow.content.span_keys))
    return sorted_by_key(job, flow.mapped(codec.keyed), codec).mapped(codec.batch)


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Rows are sorted as the records that they will be, each followed by any kept fields."""

    schema: Schema

    def keyed(self, pair: tuple[Batch, np.ndarray]) -> Keyed:
        batch, keys = pair
        records, (kept, splits) = records_of(batch, self.schema), batch.origins.kept
        if len(kept):
            bodies = _pieces(memoryview(records.data), splits_of(records.sizes))
            data = _interleaved(bodies, _pieces(kept.tobytes(), splits))
            records = Records(data, records.sizes + np.diff(splits))
        return Keyed(records, keys, batch.origins)

    def batch(self, keyed: Keyed) -> Batch:
        records, origins = keyed.records, keyed.origins
        bounds, data = splits_of(records.sizes), np.frombuffer(records.data, np.uint8)
        # A record begins with the size of its payload.
        sizes = data[bounds[:-1, None] + np.arange(8)].view("<i8").ravel() + FRAMING_BYTES
        if (sizes != records.sizes).any():
            pieces = _pieces(data.data, np.sort(np.append(bounds, bounds[:-1] + sizes)))
            records = Records(b"".join(pieces[::2]), sizes)
            origins = origins.with_kept(pieces[1::2])
        return Batch(Encoded(records, self.schema), origins)


@dataclasses.dataclass(frozen=True)
class _Documents:
    """A document is sorted as the size of its kept fields, those fields, and its ids and marks."""

    id_dtype: np.dtype
    has_marks: bool

    @property
    def _dtype(self) -> np.dtype:
        return (
            np.dtype([("id", self.id_dtype), ("mark", "u1")]) if self.has_marks else self.id_dtype
        )

    def keyed(self, pair: tuple[Batch[Tokens], np.ndarray]) -> Keyed:
        (batch, keys), tokens = pair, pair[0].columns
        values = tokens.ids.astype(self.id_dtype)
        if tokens.marks is not None:
            values = np.rec.fromarrays([values, tokens.marks], dtype=self._dtype)
        kept = _pieces(batch.origins.kept.values.tobytes(), batch.origins.kept.splits)
        heads = [len(each).to_bytes(_SIZE_BYTES, "little") + each for each in kept]
        bodies = _pieces(values.view(np.uint8).data, bounds := tokens.bounds * values.itemsize)
        sizes = np.diff(bounds) + np.diff(batch.origins.kept.splits) + _SIZE_BYTES
        return Keyed(Records(_interleaved(heads, bodies), sizes), keys, batch.origins)

    def batch(self, keyed: Keyed) -> Batch[Tokens]:
        kept, bodies = [], []
        for document in _pieces(memoryview(keyed.records.data), splits_of(keyed.records.sizes)):
            middle = _SIZE_BYTES + int.from_bytes(document[:_SIZE_BYTES], "little")
            kept.append(document[_SIZE_BYTES:middle])
            bodies.append(document[middle:])
        values = np.frombuffer(b"".join(bodies), self._dtype)
        starts = splits_of(list(map(len, bodies)))[:-1] // values.itemsize
        ids, marks = (values["id"], values["mark"]) if self.has_marks else (values, None)
        return Batch(Tokens(ids, starts, marks), keyed.origins.with_kept(kept))


def _interleaved(firsts: list[Any], seconds: list[Any]) -> bytes:
    return b"".join(itertools.chain.from_iterable(zip(firsts, seconds, strict=True)))


def _pieces(data: Any, bounds: np.ndarray) -> list[Any]:
    return [data[start:stop] for start, stop in itertools.pairwise(bounds.tolist())]
