"""The stage that puts whole documents into packs of one length, with no list of all of them.

A first pass takes a **census** of each task: a histogram of its documents' lengths. From their sum,
each document gets a slot. The pack and the position in it form the document's key, and the
shuffle's sort then puts the documents in order.
"""

import base64
import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tfshards._base.choices import TooLongToPack
from tfshards._base.errors import InputError, check_choice, check_int
from tfshards._base.words import counted
from tfshards._build.build import Stage
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._build.survey import run_in_order
from tfshards._flow.batch import Batch
from tfshards._flow.flow import Flow, Task
from tfshards._flow.needs import Needs
from tfshards._flow.tokens import Tokens, with_marks
from tfshards._format.marks import MARK_OF_KEY
from tfshards._inputs.skipped import Skipped
from tfshards._order.ops import NUMPY
from tfshards._stages.packing.fitting import fit
from tfshards._stages.packing.pieces import Pieces
from tfshards._stages.packing.slots import Slots
from tfshards._stages.shuffle import in_order_of_keys

MAX_PACK_LENGTH = 1 << 22

# One task's histogram of lengths in base64, and the origin of its first document that is too long.
Census = tuple[str, str]
InPieces = tuple[Batch[Tokens], Pieces]


class Pack(Stage):
    """Arranges documents into packs. `tfshards.pack` describes the arguments."""

    needs = Needs(whole_documents=True)

    def __init__(self, seq_len: int, too_long: str, seed: int) -> None:
        check_choice("too_long", too_long, TooLongToPack)
        self.seq_len = check_int("seq_len", seq_len, 2, MAX_PACK_LENGTH)
        self._too_long, self._seed = too_long, check_int("seed", seed, 0, 2**63 - 1)
        own = {"too_long": too_long, "seed": self._seed}
        self.settings = Settings(lasting={"seq_len": self.seq_len}, options=own)

    def apply(self, flow: Flow, job: Job) -> Flow:
        packs = {"span_keys": tuple(MARK_OF_KEY), "pack_length": self.seq_len, "noun": "pack"}
        cut = dataclasses.replace(flow, tasks=list(flow.tasks)).then(self._in_pieces, **packs)
        censuses: list[Census] = []
        counting = dataclasses.replace(cut, label="lengths")
        run_in_order(job.runner, counting, self._census, censuses.append)
        read = functools.partial(_placed, cut.read, self._slots(censuses))
        tasks = self._tasks(cut, censuses)
        return in_order_of_keys(dataclasses.replace(cut, tasks=tasks, read=read), job)

    def _in_pieces(self, batches: Iterator[Batch[Tokens]], skipped: Skipped) -> Iterator[InPieces]:
        for batch in map(with_marks, batches):
            pieces = Pieces.of(batch.columns, self.seq_len, self._too_long, skipped)
            if len(pieces.lengths):
                yield batch, pieces

    def _census(self, batches: Iterable[InPieces]) -> Census:
        lengths, first = [np.zeros(0, np.int64)], ""
        for batch, pieces in batches:
            lengths.append(pieces.lengths)
            if not first and len(long := pieces.documents[pieces.lengths > self.seq_len]):
                origin = batch.origins.origin(long[0])
                first = f"{origin['file']}:{origin['row']}" if origin and origin["file"] else ""
        histogram = np.array(np.unique(np.concatenate(lengths), return_counts=True), "<i4")
        return base64.b64encode(histogram.tobytes()).decode(), first

    def _slots(self, censuses: Sequence[Census]) -> Slots:
        counts, seq_len = collections.Counter[int](), self.seq_len
        for census in censuses:
            counts.update(dict(_histogram(census).T.tolist()))
        if long := sum(count for length, count in counts.items() if length > seq_len):
            first = next((f" The first is {origin}." for _, origin in censuses if origin), "")
            raise InputError(
                f"{counted(long, 'document')} of {counts.total():,} will not fit into "
                f"{seq_len:,} tokens, and the longest has {max(counts):,}.{first} Raise --seq_len, "
                "or pass --too_long=split, truncate or skip."
            )
        return Slots(fit(counts, seq_len, self._seed), seq_len, self._seed)

    def _tasks(self, flow: Flow, censuses: Sequence[Census]) -> Iterator[Task]:
        """Adds to each task its distinct lengths, and each one's count in the earlier tasks."""
        earlier = np.zeros(self.seq_len + 1, np.int64)
        for task, census in zip(flow.tasks, censuses, strict=True):
            lengths, counts = _histogram(census)
            yield task._replace(work=(task.work, lengths, earlier[lengths]))
            earlier[lengths] += counts


def _histogram(census: Census) -> np.ndarray:
    return np.frombuffer(base64.b64decode(census[0]), "<i4").reshape(2, -1).astype(np.int64)


def _placed(
    read: Callable[..., Iterator[InPieces]], slots: Slots, work: Any, skipped: Skipped
) -> Iterator[tuple[Batch[Tokens], np.ndarray]]:
    """Yields documents with their keys. A pack's padding follows its last document."""
    inner, lengths, earlier = work
    earlier = earlier.copy()
    for batch, pieces in read(inner, skipped):
        kinds = np.searchsorted(lengths, pieces.lengths)
        ranks = earlier[kinds] + NUMPY.repeats_before(kinds)
        earlier += np.bincount(kinds, minlength=len(earlier))
        keys, padding = slots.find(pieces.lengths, ranks)
        yield pieces.padded(batch, padding), keys
