"""Finds the documents in a plan's steps, and the steps that hold a document."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfshards._base.errors import check_int
from tfshards._base.words import without_secrets
from tfshards._format import documents, origins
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
    return [
        (step, row, example)
        for step, row, example in places
        if example.dataset == data.path and example.start < stop and start < example.stop
    ]


class Describer:
    """Reads what the rows of a plan's batches hold.

    `decoder_of` returns the function that turns a dataset's ids into text.
    """

    def __init__(self, plan: Plan, decoder_of: Callable[[Stored], Decode]) -> None:
        self._plan, self._decoder_of = plan, decoder_of

    def rows(self, places: list[Place]) -> list[dict[str, Any]]:
        paths = {example.dataset for _, _, example in places}
        opened = {path: self._plan._datasets[path] for path in paths}
        digests = {path: (opened[path].manifest.tokenizer or {}).get("sha256") for path in paths}
        # Loading a tokenizer is slow, so each distinct one is loaded once.
        one_each = {digest: opened[path] for path, digest in digests.items()}
        decoders = {digest: self._decoder_of(data) for digest, data in one_each.items()}
        self._decoders = {path: decoders[digest] for path, digest in digests.items()}
        self._excluded = {path: exclusions.merged(self._plan._exclusions, path) for path in paths}
        remote = next((path for path in paths if not storage.is_local(path)), "")
        return storage.for_each(self._row, places, remote)

    def _row(self, place: Place) -> dict[str, Any]:
        step, row, (path, start, stop) = place
        data, decode = self._plan._datasets[path], self._decoders[path]
        name = without_secrets(path)
        about = {"step": step, "row": row, "dataset": name, "start": start, "stop": stop}
        if data.manifest.kind == "rows":
            schema = data.manifest.schema
            values = next(rows_of(next(data.rows(start, stop, schema)), schema))
            encoded = (data.manifest.tokenizer or {}).get("fields") or ()
            about |= {"excluded": self._are_excluded(path, [start], step)[0], "values": values}
            return about | {"texts": {key: decode(values[key]) for key in encoded}}
        stretch = documents.read_stretch(data, start, stop)
        # Padding comes last, so dropping it moves no other token.
        stretch = stretch._replace(ids=stretch.ids[stretch.marks != PADDING])
        found = list(self._documents(data, step, stretch))
        return about | {"documents": found, "text": decode(stretch.ids)}

    def _documents(
        self, data: Stored, step: int, stretch: documents.Stretch
    ) -> Iterator[dict[str, Any]]:
        first = max(stretch.first_document, 0)
        starts = stretch.starts[first - stretch.first_document :].tolist()
        sides = origins.read_sides(data, first, first + len(starts))
        stops = [*starts[1:], len(stretch.ids)]
        are_excluded = self._are_excluded(data.path, np.add(starts, stretch.start), step)
        for index, (start, stop) in enumerate(zip(starts, stops, strict=False)):
            yield {
                "number": first + index,
                "start": stretch.start + start,
                "stop": stretch.start + stop,
                "excluded": are_excluded[index],
                "origin": origins.origin_of(sides, index),
                "text": self._decoders[data.path](stretch.ids[start:stop]),
            }

    def _are_excluded(self, path: str, positions: Any, step: int) -> list[bool]:
        starts, stops, steps = self._excluded[path]
        if not len(starts):
            return [False] * len(positions)
        before = np.searchsorted(starts, positions, "right") - 1
        return ((before >= 0) & (positions < stops[before]) & (steps[before] <= step)).tolist()
