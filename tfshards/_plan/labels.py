"""What a plan adds to a training batch: where its rows came from, and the weight of exclusions."""

from typing import Any

import numpy as np

from tfshards._order.blocks import Entry
from tfshards._order.ops import Array, Ops
from tfshards._plan import exclusions, parts
from tfshards._plan.groups import Arrangement
from tfshards._plan.reading import Training

_NEVER = 2**63 - 1


class Labels:
    """Adds `weights` for exclusions and for padding, and the fields of `with_ids`, to batches."""

    def __init__(self, ops: Ops, run: Training, arrangement: Arrangement) -> None:
        self._ops, self._run = ops, run
        self._has_tokens = arrangement.groups[0].has_tokens
        sources, entries = run.timeline.sources, parts.entries_of(run.timeline)
        placed = sorted(
            ((arrangement.bases[n], sources[n].stream, data) for n, data in run.datasets.items()),
            key=lambda each: each[0],
        )
        self._bases = ops.int64([base for base, _, _ in placed])
        self._shifts = ops.int64([stream.start - base for base, stream, _ in placed])
        self._ids = ops.int64([entries[stream.entry] for _, stream, _ in placed])
        if not run.exclusions:
            return
        # The tokens or rows from `edges[i]` up to `edges[i + 1]` have weight 0 from `steps[i]` on.
        edges, steps = [np.array([-1])], [np.array([_NEVER])]
        merged = dict[Entry, np.ndarray]()
        for base, stream, data in placed:
            if stream.entry not in merged:
                merged[stream.entry] = exclusions.merged(run.exclusions, data)
            *ends, since = merged[stream.entry]
            bounds = np.clip(np.stack(ends, 1) - stream.start, 0, stream.extent)
            is_inside = bounds[:, 0] < bounds[:, 1]
            edges.append(bounds[is_inside].ravel() + base)
            steps.append(np.stack([since, np.full_like(since, _NEVER)], 1)[is_inside].ravel())
        self._edges = ops.int64(np.concatenate([*edges, [_NEVER]]))
        self._steps = ops.int64(np.concatenate(steps))

    def added(
        self, batch: dict[str, Any], step: Any, starts: Array, seq_len: Any
    ) -> dict[str, Any]:
        """Returns the batch with the added fields. Its rows' pieces begin at `starts`."""
        ops = self._ops
        if self._run.exclusions:
            batch = _weighted(batch, self._weights(step, starts, seq_len))
        if left := self._run.leftovers:
            rows = ops.arange(ops.size(starts)) + self._run.host.rows(left.batch_size).start
            taken = (step - left.step) * left.batch_size + rows
            weights = ops.float32((taken < len(left.starts)) | (step < left.step))
            if self._has_tokens:
                weights = weights[:, None] * ops.float32(ops.arange(seq_len) >= 0)
            batch = _weighted(batch, weights)
        if not self._run.with_ids:
            return batch
        place = ops.count_to(self._bases, starts) - 1
        start = starts + ops.take(self._shifts, place)
        return {**batch, "source_id": ops.take(self._ids, place), "example_start": start}

    def _weights(self, step: Any, starts: Array, seq_len: Any) -> Array:
        ops, edges = self._ops, self._edges
        firsts = starts + int(self._has_tokens)  # A row's targets are one token further on.
        low = ops.count_to(edges, firsts) - 1
        if not self._has_tokens:
            return ops.float32(ops.take(self._steps, low) > step)
        row, number = ops.spread(ops.count_to(edges, firsts + seq_len - 1) - low)
        edge, first = ops.take(low, row) + number, ops.take(firsts, row)
        begins = ops.maximum(ops.take(edges, edge), first)
        lengths = ops.minimum(ops.take(edges, edge + 1), first + seq_len) - begins
        weights = ops.repeat(ops.float32(ops.take(self._steps, edge) > step), lengths)
        return ops.reshape(weights, [-1, seq_len])


def _weighted(batch: dict[str, Any], weights: Array) -> dict[str, Any]:
    return {**batch, "weights": batch["weights"] * weights if "weights" in batch else weights}
