"""The pipeline behind both batch readers: it reads each span's pieces, and gathers its batches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tfshards._data.graph import Batch, Runs, calls_for, int64, traced, unless
from tfshards._data.ops import GRAPH
from tfshards._data.shards import Reader
from tfshards._data.stages import flat_mapped, mapped, scanned
from tfshards._order.pool import Loads, Pool, empty_pool, refill
from tfshards._order.spans import Span, Spans
from tfshards._plan.datasets import fingerprint
from tfshards._plan.groups import Arrangement, Group

# Some pieces in the compact form that the pool holds: dense tensors with one row for each piece.
Compact = tuple[tf.Tensor, ...]

_LOAD_BYTES = 1 << 21  # The size of a load, which is some runs that are decoded together.
# Loads are stored this many at a time, since each store copies the pool's list of entries.
_STORED_AT_ONCE = 32
_LEFT_OUT = "is left out, since it needs data that could not be read. Run `tfshards verify`."
_OTHER_DATA = (
    "This iterator was saved when the reader had other data. Give it the dataset as it was, with "
    "tfshards.open(path, version=N), or resume with start_step."
)


class Examples(Protocol):
    """Reads the rows or windows of a group of datasets. Positions count from the group's start.

    Attributes:
        dtypes: The dtypes of the tensors in the compact form.
    """

    group: Group
    reader: Reader
    dtypes: Sequence[tf.DType]

    def shapes(self, seq_len: Any) -> Sequence[Sequence[Any]]:
        """Returns the shapes of one piece in the compact form."""

    def find(self, starts: tf.Tensor, firsts: tf.Tensor, seq_len: Any) -> tuple[Runs, Any]:
        """Returns the records that hold the pieces at `starts`, and the pieces' places in them.

        Runs of neighbours begin at the indices `firsts[:-1]`.
        """

    def decode(self, records: tf.Tensor, places: Any, seq_len: Any) -> Compact:
        """Cuts the pieces out of their records."""

    def unpack(self, compact: Compact, seq_len: Any) -> Batch:
        """Returns the pieces as users get them."""


class Step(NamedTuple):
    """One batch of a host: its step, where its pieces begin, and their length."""

    number: tf.Tensor
    starts: tf.Tensor
    seq_len: Any


class Pipeline:
    """Reads spans through a pool, whose slots are the entries of tensor lists.

    A tensor list is immutable, and a changed copy shares its other entries with the original. So
    the next span can be read while this span's batches are still being gathered, and keeping a
    piece does not copy it.

    A user's `ignore_errors` goes on after a failed read, when some slots still have old pieces. So
    the pipeline notes which piece each slot really **holds**, and logs and leaves out each step
    that lacks one.

    Args:
        arrangement: The sources, laid end to end.
        decoders: One decoder for each group of the arrangement.
        seq_len: The length of every piece, if that never changes.
    """

    def __init__(
        self, arrangement: Arrangement, decoders: Sequence[Examples], seq_len: int | None
    ) -> None:
        self._arrangement, self._decoders, self._seq_len = arrangement, decoders, seq_len
        self._content = fingerprint([group.datasets for group in arrangement.groups])

    def batches(
        self, spans: Spans, count: int, finish: Callable[[Step, Batch], Any], batch_bytes: int
    ) -> tf.data.Dataset:
        """Yields `finish(step, batch)` for each step of the first `count` spans."""

        def emit(lists: Any, held: Any, _: Any, seq_len: tf.Tensor, steps: Any) -> tf.data.Dataset:
            def gather(number: tf.Tensor, starts: tf.Tensor, slots: tf.Tensor) -> Any:
                step = Step(number, starts, self._seq_len or seq_len)
                return finish(step, self._batch(lists, step, slots))

            return mapped(_whole_steps(held, *steps), gather, calls_for(batch_bytes))

        # A tf.data service may give a worker any subset of this range. The pool works for any
        # subset, since it is only a cache.
        wanted = mapped(tf.data.Dataset.range(count), lambda number: spans[number])
        work = scanned(wanted, _box(empty_pool(GRAPH)), self._schedule)
        # Storing uses one core, so reading goes on meanwhile, past a span's end to the next loads.
        loads = flat_mapped(work.prefetch(1), self._read).prefetch(2)
        lists = tuple(tuple(map(_empty_list, each.dtypes)) for each in self._decoders)
        stored = loads.scan((lists, _box([int64([]), int64(self._content)])), self._store)
        filled = stored.filter(traced(lambda lists, held, is_last, *rest: is_last))
        options = tf.data.Options()
        if any(g.has_tokens and not g.manifest.record_tokens for g in self._arrangement.groups):
            # Searching an index takes an op that keeps nothing, but that TensorFlow calls stateful.
            policy = tf.data.experimental.ExternalStatePolicy.IGNORE
            options.experimental_external_state_policy = policy
        return flat_mapped(filled.prefetch(1), emit).with_options(options)

    @traced
    def _schedule(self, box: tf.Tensor, span: Span) -> Any:
        before = Pool(*_unbox(box, [tf.int64] * 3, [[], [None], [None]]))
        pool, missing, slots = refill(GRAPH, before, span)
        work = []
        for number, decoder in enumerate(self._decoders):
            own = self._arrangement.part(GRAPH, missing, number)
            runs = decoder.group.runs(GRAPH, own, span.seq_len, _LOAD_BYTES)
            work.append((own.starts, tf.cast(own.slots, tf.int32), runs))
        numbers = span.first_step + GRAPH.arange(GRAPH.size(slots))
        steps = numbers, GRAPH.take(pool.starts, slots), tf.cast(slots, tf.int32)
        return _box(pool), (tuple(work), GRAPH.size(pool.starts), span.seq_len, steps)

    @traced
    def _read(self, work: Any, num_slots: Any, seq_len: Any, steps: Any) -> tf.data.Dataset:
        """Yields a span's loads, a few at a time and for each group, and then its steps.

        The steps come only if no dataset that was read has been replaced meanwhile.
        """
        nothing, parts, checks = tf.broadcast_to(_box([])[None], [0]), [], []

        def element(boxes: Any, group: int | None) -> Any:
            # TensorFlow 2.22 can save an empty vector of boxes only if that is in a box itself.
            own = _box([boxes if number == group else nothing for number in range(len(work))])
            return own, num_slots, (tf.constant(group is None), seq_len, steps)

        for group, (decoder, own) in enumerate(zip(self._decoders, work, strict=True)):
            loads = _loads(decoder, self._seq_len or seq_len, *own).batch(_STORED_AT_ONCE)
            parts.append(mapped(loads, lambda boxes, group=group: element(boxes, group)))
            used = tf.data.Dataset.from_tensors(decoder.group.holding(GRAPH, own[0]))
            checks.append(decoder.reader.unchanged(used))
        checked = tf.data.Dataset.zip(tuple(checks))
        parts.append(mapped(checked, lambda *_: element(nothing, None)))
        return functools.reduce(tf.data.Dataset.concatenate, parts)

    @traced
    def _store(self, state: Any, element: Any) -> Any:
        (lists, box), (loads, num_slots, rest), filled = state, element, []
        held, content = _unbox(box, [tf.int64] * 2, [[None], []])
        # A checkpoint brings back the state, but not the data that the graph was built for.
        held = unless(tf.not_equal(content, self._content), [_OTHER_DATA], held)
        held = tf.pad(held, [[0, num_slots - GRAPH.size(held)]], constant_values=-1)
        loads = _unbox(loads, [tf.variant] * len(lists), [[None]] * len(lists))
        for group, decoder in enumerate(self._decoders):
            base = int(self._arrangement.splits[group])
            own, held = _stored(decoder, lists[group], loads[group], held, base)
            filled.append(own)
        return (tuple(filled), _box([held, content])), (tuple(filled), held, *rest)

    def _batch(self, lists: Any, step: Step, slots: tf.Tensor) -> Batch:
        if len(lists) == 1:
            return _unpacked(self._decoders[0], lists[0], slots, step.seq_len)
        splits, parts, places = self._arrangement.splits.tolist(), [], []
        for number, decoder in enumerate(self._decoders):
            is_own = (splits[number] <= step.starts) & (step.starts < splits[number + 1])
            rows = GRAPH.nonzero(is_own)
            parts.append(_unpacked(decoder, lists[number], GRAPH.take(slots, rows), step.seq_len))
            places.append(rows)
        order = tf.math.invert_permutation(tf.concat(places, 0))
        return {name: _stitch([part[name] for part in parts], order) for name in parts[0]}


def _box(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Wraps tensors of any shapes in one scalar, a **box**, without copying them."""
    if not tensors:
        return tf.raw_ops.OptionalNone()
    return tf.raw_ops.OptionalFromValue(components=list(tensors))


def _unbox(box: tf.Tensor, dtypes: Sequence[tf.DType], shapes: Sequence[Any]) -> list[tf.Tensor]:
    return tf.raw_ops.OptionalGetValue(optional=box, output_types=dtypes, output_shapes=shapes)


def _loads(
    decoder: Examples, seq_len: Any, starts: tf.Tensor, slots: tf.Tensor, runs: Loads
) -> tf.data.Dataset:
    """Reads a group's missing pieces in parallel. Yields boxes of slots, starts and pieces."""

    def find(first_run: tf.Tensor, after: tf.Tensor) -> tuple[Runs, Any]:
        firsts = GRAPH.take(runs.firsts, tf.range(first_run, after + 1))
        own = tf.range(firsts[0], firsts[-1])
        records, places = decoder.find(GRAPH.take(starts, own), firsts - firsts[0], seq_len)
        return records, (GRAPH.take(slots, own), GRAPH.take(starts, own), places)

    def decode(records: tf.Tensor, found: Any) -> tf.Tensor:
        return _box([*found[:2], *decoder.decode(records, found[2], seq_len)])

    loads = tf.data.Dataset.from_tensor_slices((runs.loads[:-1], runs.loads[1:]))
    return decoder.reader.read(loads, find, decode)


def _stored(decoder: Examples, lists: Any, boxes: tf.Tensor, held: tf.Tensor, base: int) -> Any:
    """Puts loads of the group that begins at `base` in their slots. Returns `lists` and `held`."""

    def store(number: tf.Tensor, lists: Any, held: tf.Tensor) -> Any:
        dtypes = [tf.int32, tf.int64, *decoder.dtypes]
        slots, starts, *compact = _unbox(GRAPH.take(boxes, number), dtypes, [None] * len(dtypes))
        lists = tuple(
            tf.raw_ops.TensorListScatterIntoExistingList(
                input_handle=handle, tensor=values, indices=slots
            )
            for handle, values in zip(lists, compact, strict=True)
        )
        return number + 1, lists, GRAPH.put(held, slots, starts + base)

    return tf.while_loop(lambda number, *_: number < tf.size(boxes), store, (0, lists, held))[1:]


def _whole_steps(held: tf.Tensor, numbers: Any, starts: Any, slots: Any) -> tf.data.Dataset:
    """Yields the steps whose slots hold their pieces, and has TensorFlow log each of the others."""

    def where(flags: tf.Tensor) -> tf.data.Dataset:
        steps = (GRAPH.take(each, GRAPH.nonzero(flags)) for each in (numbers, starts, slots))
        return tf.data.Dataset.from_tensor_slices(tuple(steps))

    def fail(number: tf.Tensor, *rest: Any) -> Any:
        return unless(tf.constant(True), ["Step", number, _LEFT_OUT], number), *rest

    is_whole = tf.reduce_all(tf.equal(GRAPH.take(held, slots), starts), 1)
    failed = mapped(where(~is_whole), fail).ignore_errors(log_warning=True)
    return failed.concatenate(where(is_whole))


def _empty_list(dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=dtype)


def _unpacked(decoder: Examples, lists: Any, slots: tf.Tensor, seq_len: Any) -> Batch:
    compact = []
    for handle, dtype, shape in zip(lists, decoder.dtypes, decoder.shapes(seq_len), strict=True):
        sizes = tf.cast(int64(list(shape)), tf.int32)
        values = tf.raw_ops.TensorListGather(
            input_handle=handle, indices=slots, element_shape=sizes, element_dtype=dtype
        )
        values.set_shape([None, *(None if tf.is_tensor(size) else size for size in shape)])
        compact.append(values)
    return decoder.unpack(tuple(compact), seq_len)


def _stitch(parts: list[Any], rows: tf.Tensor) -> Any:
    if not isinstance(parts[0], tf.RaggedTensor) or parts[0].shape[1] is None:
        return tf.gather(tf.concat(parts, 0), rows)
    # Concatenating would forget that the axes before the free one have a fixed size.
    length = parts[0].uniform_row_length
    inner_rows = tf.reshape(rows[:, None] * length + tf.range(length), [-1])
    inner = _stitch([part.values for part in parts], inner_rows)
    return tf.RaggedTensor.from_uniform_row_length(inner, length, validate=False)
