"""Finds the documents in a plan's steps, and the steps that hold a document."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfshards._base.errors import check_int
from tfshards._base.words import without_secrets
from tfshards._format import documents, origins_file, taking
from tfshards._format.marks import PADDING
from tfshards._format.ranges import Ranges
from tfshards._format.selection import Selection, SelectionName
from tfshards._format.stored import Stored
from tfshards._order.blocks import Entry
from tfshards._order.search import NEVER
from tfshards._plan import exclusions, parts
from tfshards._plan.exposures import bounds_of, sources_with
from tfshards._plan.plan import Example, Plan
from tfshards._storage import storage

Decode = Callable[[np.ndarray], str]
Place = tuple[int, int, Example]  # A step, a row of its batch, and what that row holds.


def places_at(plan: Plan, step: int) -> list[Place]:
    return [(int(step), row, example) for row, example in enumerate(plan.examples(step))]


def places_of(plan: Plan, data: Stored, number: int, first_step: int) -> list[Place]:
    """Returns the batch rows that next hold a document or dataset row, from `first_step` on."""
    number, timeline = check_int("document", number, 0, data.count - 1), plan._timeline
    first_step, steps = check_int("step", first_step, 0, timeline.last_step()), set[int]()
    wanted = dict[Entry, list[int]]()  # Where it lies in the stream of each entry that has it.
    # The tokens between two multiples of this always come together.
    grain = math.gcd(*(stage.seq_len for stage in timeline.stages))
    for source, bounds in sources_with(timeline, data, bounds_of(data, np.array([number]))):
        stream = source.stream
        low, high = np.clip(bounds[:, 0] - stream.start, 0, stream.extent).tolist()
        if low < high:
            starts = np.arange(low - low % grain, high, grain)
            found = plan._search(source.number).next_steps(starts, starts + grain, first_step)
            steps.update(found[found != NEVER].tolist())
            wanted[stream.entry] = bounds[:, 0].tolist()
    return [
        (step, row, Example(plan._name_of(entry), start, stop))
        for step in sorted(steps)
        for row, (entry, start, stop) in enumerate(plan._places(step))
        if entry in wanted and start < wanted[entry][1] and wanted[entry][0] < stop
    ]


def members_of(plan: Plan) -> list[Selection]:
    """Returns, for each of a plan's datasets, the documents or rows that the plan reads."""
    found = []
    for path, shards in parts.shards_known(plan._timeline).items():
        data, numbers = plan._datasets[path].first_version_with(shards), Ranges.below(0)
        for stream in (each.stream for each in plan._timeline.sources if each.stream.name == path):
            if stream.choice:
                own = Ranges.of(stream.choice.rows + stream.start)
            elif stream.where:
                own = stream.where.numbers
            else:
                own = Ranges.below(data.first_version_with(stream.shards.stop).count)
            numbers = numbers.combined(own, operator.or_)
        found.append(Selection(data, numbers, "in the plan"))
    return found


def read_places(
    plan: Plan, places: list[Place], decoder_of: Callable[[Stored], Decode]
) -> list[dict[str, Any]]:
    """Returns what each place holds. `decoder_of` gives the function that decodes a dataset."""
    readers, decoders = dict[str, _Reader](), dict[str | None, Decode]()
    known = {without_secrets(path): data for path, data in plan._datasets.items()}
    for path in {example.dataset for _, _, example in places}:
        data = path.data if isinstance(path, SelectionName) else known[path]
        # Loading a tokenizer is slow, so each distinct one is loaded once.
        if (digest := (data.manifest.tokenizer or {}).get("sha256")) not in decoders:
            decoders[digest] = decoder_of(data)
        readers[path] = _Reader(data, decoders[digest], plan)

    found: list[dict[str, Any]] = [
        {"step": step, "row": row, "dataset": path, "start": start, "stop": stop}
        for step, row, (path, start, stop) in places
    ]

    def read(path: str) -> None:
        own, reader = [about for about in found if about["dataset"] == path], readers[path]
        steps, starts, stops = (
            np.array([a[key] for a in own]) for key in ("step", "start", "stop")
        )
        held = (
            reader.tokens(steps, starts, stops) if plan._has_tokens else reader.rows(steps, starts)
        )
        for about, content in zip(own, held, strict=True):
            about |= content

    storage.for_each(read, readers, next((p for p in readers if not storage.is_local(p)), ""))
    return found


class _Reader:
    """Reads a dataset's rows or tokens, with their origins and whether a step excludes them."""

    def __init__(self, data: Stored, decode: Decode, plan: Plan) -> None:
        self._data, self._decode = data, decode
        self._excluded = exclusions.merged(plan._exclusions, data)

    def rows(self, steps: np.ndarray, numbers: np.ndarray) -> Iterator[dict[str, Any]]:
        data, schema = self._data, self._data.manifest.schema
        distinct, places = np.unique(numbers, return_inverse=True)
        rows = list(taking.each_row(data, distinct, schema))
        origins = origins_file.origins_at(data, distinct)
        encoded = (data.manifest.tokenizer or {}).get("fields") or ()
        for place, is_excluded in zip(places, self._are_excluded(numbers, steps), strict=True):
            yield {
                "excluded": is_excluded,
                "origin": origins.origin(place),
                "values": dict(rows[place]),
                "texts": {key: self._decode(rows[place][key]) for key in encoded},
            }

    def tokens(
        self, steps: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> Iterator[dict[str, Any]]:
        stretches = documents.read_each(self._data, starts, stops)
        numbers = np.concatenate([stretch.numbers for stretch in stretches])
        origins = origins_file.origins_at(self._data, numbers[numbers >= 0])
        in_turn = map(origins.origin, range(origins.size))
        for step, start, stretch in zip(steps.tolist(), starts.tolist(), stretches, strict=True):
            # Padding comes last, so dropping it moves no other token.
            ids, is_document = stretch.ids[stretch.marks != PADDING], stretch.numbers >= 0
            lows = stretch.starts[is_document]
            are_excluded = self._are_excluded(lows + start, step)
            own = self._data.numbers_at(stretch.numbers[is_document]).tolist()
            found = [
                {
                    "number": own[index],
                    "start": start + low,
                    "stop": start + high,
                    "excluded": are_excluded[index],
                    "origin": next(in_turn),
                    "text": self._decode(ids[low:high]),
                }
                for index, (low, high) in enumerate(itertools.pairwise([*lows.tolist(), len(ids)]))
            ]
            yield {"documents": found, "text": self._decode(ids)}

    def _are_excluded(self, positions: np.ndarray, step: int | np.ndarray) -> list[bool]:
        starts, stops, steps = self._excluded
        if not len(starts):
            return [False] * len(positions)
        before = np.searchsorted(starts, positions, "right") - 1
        return ((before >= 0) & (positions < stops[before]) & (steps[before] <= step)).tolist()
