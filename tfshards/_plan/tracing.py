"""Finds the documents in a plan's steps, and the steps that hold a document."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from tfshards._base.errors import check_int
from tfshards._base.words import without_secrets
from tfshards._format import documents, origins_file
from tfshards._format.columns import rows_of
from tfshards._format.marks import PADDING
from tfshards._format.stored import Stored
from tfshards._order.search import Search
from tfshards._plan import exclusions
from tfshards._plan.plan import Example, Plan
from tfshards._storage import storage

Decode = Callable[[np.ndarray], str]
Place = tuple[int, int, Example]  # A step, a row of its batch, and what that row holds.


def places_at(plan: Plan, step: int) -> list[Place]:
    return [(int(step), row, example) for row, example in enumerate(plan.examples(step))]


def places_of(plan: Plan, data: Stored, number: int, first_step: int) -> list[Place]:
    """Returns the batch rows that next hold a document or dataset row, from `first_step` on."""
    has_tokens, timeline = data.manifest.kind == "tokens", plan._timeline
    count = int(data.document_splits[-1]) if has_tokens else data.num_rows
    bounds = check_int("document", number, 0, count - 1) + np.arange(2)
    start, stop = (documents.starts_of(data, bounds) if has_tokens else bounds).tolist()
    first_step, steps = check_int("step", first_step, 0, timeline.last_step()), set[int]()
    for source in (each for each in timeline.sources if each.stream.name == data.path):
        low, high = max(start - source.stream.start, 0), stop - source.stream.start
        if low < min(high, source.stream.extent):
            steps.update(Search(timeline, source.number, first_step).steps(low, high))
    places = (place for step in sorted(steps) for place in places_at(plan, step))
    path = without_secrets(data.path)
    return [
        (step, row, example)
        for step, row, example in places
        if example.dataset == path and example.start < stop and start < example.stop
    ]


def read_places(
    plan: Plan, places: list[Place], decoder_of: Callable[[Stored], Decode]
) -> list[dict[str, Any]]:
    """Returns what each place holds. `decoder_of` gives the function that decodes a dataset."""
    readers, decoders = dict[str, _Reader](), dict[str | None, Decode]()
    known = {without_secrets(path): data for path, data in plan._datasets.items()}
    for path in {example.dataset for _, _, example in places}:
        data = known[path]
        # Loading a tokenizer is slow, so each distinct one is loaded once.
        if (digest := (data.manifest.tokenizer or {}).get("sha256")) not in decoders:
            decoders[digest] = decoder_of(data)
        readers[path] = _Reader(data, decoders[digest], plan)

    def read(place: Place) -> dict[str, Any]:
        step, row, (path, start, stop) = place
        about = {"step": step, "row": row, "dataset": path, "start": start, "stop": stop}
        if plan._has_tokens:
            return about | readers[path].tokens(step, start, stop)
        return about | readers[path].row(step, start)

    remote = next((path for path in readers if not storage.is_local(path)), "")
    return storage.for_each(read, places, remote)


class _Reader:
    """Reads a dataset's rows or tokens, with their origins and whether a step excludes them."""

    def __init__(self, data: Stored, decode: Decode, plan: Plan) -> None:
        self._data, self._decode = data, decode
        self._excluded = exclusions.merged(plan._exclusions, data.path)

    def row(self, step: int, number: int) -> dict[str, Any]:
        data, schema = self._data, self._data.manifest.schema
        values = next(rows_of(next(data.rows(number, number + 1, schema)), schema))
        encoded = (data.manifest.tokenizer or {}).get("fields") or ()
        return {
            "excluded": self._are_excluded([number], step)[0],
            "origin": origins_file.read_origins(data, number, number + 1).origin(0),
            "values": values,
            "texts": {key: self._decode(values[key]) for key in encoded},
        }

    def tokens(self, step: int, start: int, stop: int) -> dict[str, Any]:
        stretch = documents.read_tokens(self._data, start, stop)
        # Padding comes last, so dropping it moves no other token.
        ids, first = stretch.ids[stretch.marks != PADDING], max(stretch.first_document, 0)
        starts = stretch.starts[first - stretch.first_document :].tolist()
        origins = origins_file.read_origins(self._data, first, first + len(starts))
        are_excluded = self._are_excluded(np.add(starts, stretch.start), step)
        found = [
            {
                "number": first + index,
                "start": stretch.start + low,
                "stop": stretch.start + high,
                "excluded": are_excluded[index],
                "origin": origins.origin(index),
                "text": self._decode(ids[low:high]),
            }
            for index, (low, high) in enumerate(itertools.pairwise([*starts, len(ids)]))
        ]
        return {"documents": found, "text": self._decode(ids)}

    def _are_excluded(self, positions: Any, step: int) -> list[bool]:
        starts, stops, steps = self._excluded
        if not len(starts):
            return [False] * len(positions)
        before = np.searchsorted(starts, positions, "right") - 1
        return ((before >= 0) & (positions < stops[before]) & (steps[before] <= step)).tolist()
