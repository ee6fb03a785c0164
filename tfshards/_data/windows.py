"""The windows of token datasets, in the graph."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfshards._data.graph import Batch, Runs, int64
from tfshards._data.ops import GRAPH
from tfshards._data.parse import parse_flat
from tfshards._data.pipeline import Compact
from tfshards._data.shards import Reader, split_at_shards
from tfshards._data.stretches import ChosenTokens, moved
from tfshards._format import index
from tfshards._format.manifest import STARTS_KEY
from tfshards._format.marks import PADDING_KEY, TARGETS_KEY
from tfshards._format.schema import Field
from tfshards._plan.groups import Group


class Windows:
    """Reads windows of tokens. The piece at `start` is `stream[start : start + seq_len + 1]`.

    A piece's compact form is those ids in the narrowest dtype, viewed as int64 words, which
    TensorFlow copies faster. After them comes a byte string of int64 positions for each of
    `Group.notes`: where documents start, or the spans of targets or of padding. A piece that passes
    the end of the stream, or of its pack, is filled with zeros.
    """

    def __init__(self, group: Group, reader: Reader, *, segments: bool, weights: bool) -> None:
        self.group, self.reader = group, reader
        self._segments, self._weights, self._notes = segments, weights, group.notes(segments)
        self._splits, self._manifest = int64(group.splits), group.manifest
        self._chosen = ChosenTokens(group.chosen) if group.chosen else None
        self._key = str(self._manifest.token_key)
        self._id_dtype = tf.as_dtype(group.id_dtype)
        self.dtypes: Sequence[tf.DType] = [tf.int64, *[tf.string] * len(self._notes)]

    def shapes(self, seq_len: Any) -> Sequence[Sequence[Any]]:
        return [(self._words(seq_len),), *[()] * len(self._notes)]

    def _words(self, seq_len: Any) -> Any:
        return seq_len * self._id_dtype.size // 8 + 1

    def find(self, starts: tf.Tensor, firsts: tf.Tensor, seq_len: Any) -> tuple[Runs, Any]:
        lows, highs = GRAPH.take(starts, firsts[:-1]), GRAPH.take(starts, firsts[1:] - 1) + seq_len
        stops = tf.minimum(highs + self.group.overlap, self.group.size)
        cuts: tuple[tf.Tensor, ...] = ()
        if self._chosen:
            # A run's last target may be the next run's first token, and is then read with that.
            stops = tf.minimum(stops, tf.concat([lows[1:], stops[-1:]], 0))
            own = GRAPH.count_to(lows, starts) - 1
            pieces = starts + GRAPH.take(GRAPH.before(stops - lows) - lows, own)
            starts, lengths, lows, stops = self._chosen.stretches(lows, stops)
            cuts = pieces, lengths
        runs = split_at_shards(self._splits, lows, stops)
        first, before = self._find(runs.shard, runs.start)
        after = self._find(runs.shard, runs.stop - 1)[0] + 1
        base = GRAPH.take(self._splits, runs.shard)
        run = GRAPH.count_to(base + runs.start, starts) - 1
        # Each piece begins `behind` tokens after the start of `record`, the first record of its
        # run.
        record = GRAPH.take(GRAPH.before(after - first), run)
        behind = starts - GRAPH.take(base + before, run)
        return Runs(runs.shard, first, after), (record, behind, runs, cuts)

    def decode(self, records: tf.Tensor, places: Any, seq_len: Any) -> Compact:
        (record, behind, runs, cuts), dtype = places, self._id_dtype
        (ids, lengths), *notes = self._parse(records, runs)
        offsets = GRAPH.before(lengths)
        places = GRAPH.take(offsets, record) + behind
        found = {
            key: tf.cast(within, tf.int64) + GRAPH.take(offsets, GRAPH.owners(counts))
            for key, (within, counts) in zip(self._notes, notes, strict=True)
        }
        if cuts:  # The places are those of stretches, and the pieces lie in their concatenation.
            ids = tf.strings.reduce_join(_slices(ids, dtype, places, cuts[1]))
            for key in found:
                found[key] = moved(found[key], places, cuts[1], as_spans=key != STARTS_KEY)
            places = cuts[0]
        cut = _slices(ids, dtype, places, tf.zeros_like(places) + seq_len + self.group.overlap)
        size = tf.cast(self._words(seq_len) * 8, tf.int32)
        windows = tf.io.decode_raw(cut, tf.int64, fixed_length=size)
        listed = []
        for key, own in found.items():
            # A piece's targets begin one token after its inputs.
            firsts = places + 1 if key == TARGETS_KEY else places
            listed.append(_places_inside(own, firsts, seq_len, as_spans=key != STARTS_KEY))
        return windows, *listed

    def _parse(self, records: tf.Tensor, runs: Runs) -> list[Any]:
        """Returns the ids end to end with each record's count, and likewise each note.

        Ids that are stored raw come as one byte string.
        """
        schema, key = self._manifest.schema, self._key
        fields = {key: schema[key], **self._notes}
        if schema[key].raw_dtype:
            # Parsing the ids as a string saves one copy.
            parsed = parse_flat(records, {**fields, key: Field("bytes", ())})
            lengths = tf.cast(tf.strings.length(raw := parsed[key][0]), tf.int64)
            parsed[key] = tf.strings.reduce_join(raw), lengths // self._id_dtype.size
        elif size := self._manifest.record_tokens:
            # Records of known length parse faster. Only a shard's last one can be shorter.
            full = {**fields, key: dataclasses.replace(schema[key], shape=(size,))}
            in_full = GRAPH.take(np.diff(self.group.splits) // size * size, runs.shard)
            parsed = tf.cond(
                tf.reduce_all(runs.stop <= in_full),
                lambda: parse_flat(records, full),
                lambda: parse_flat(records, fields),
            )
        else:
            parsed = parse_flat(records, fields)
        return [parsed[name] for name in fields]

    def _find(self, shards: tf.Tensor, tokens: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the record that holds each token of a shard, and how many tokens precede it."""
        if size := self._manifest.record_tokens:
            return tokens // size, tokens // size * size
        pages = int64([shard.records // index.PAGE_ENTRIES for shard in self.group.shards])
        return tf.map_fn(
            lambda each: self._search(*each),
            (shards, tokens, GRAPH.take(pages, shards)),
            fn_output_signature=(tf.int64, tf.int64),
        )

    def _search(self, shard: tf.Tensor, token: tf.Tensor, last_page: tf.Tensor) -> Any:
        def halve(low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            middle = (low + high + 1) // 2
            reached = self.reader.page(shard, middle)[0, index.TOKENS] <= token
            return tf.where(reached, middle, low), tf.where(reached, high, middle - 1)

        page, _ = tf.while_loop(tf.less, halve, (int64(0), last_page))
        befores = self.reader.page(shard, page)[:, index.TOKENS]
        entry = GRAPH.count_to(befores, token[None])[0] - 1
        return page * index.PAGE_ENTRIES + entry, befores[entry]

    def unpack(self, compact: Compact, seq_len: Any) -> Batch:
        words, notes = compact[0], dict(zip(self._notes, compact[1:], strict=True))
        width = self._words(seq_len) * (8 // self._id_dtype.size)
        ids = GRAPH.reshape(tf.bitcast(words, self._id_dtype), [-1, width])
        inputs, targets = (tf.cast(ids[:, n : n + seq_len], tf.int32) for n in (0, 1))
        batch = {"inputs": inputs, "targets": targets}
        if self._segments:
            batch |= _segments(notes.get(STARTS_KEY, tf.fill(tf.shape(words)[:1], b"")), seq_len)
        if PADDING_KEY in notes:
            is_real = 1 - _inside(notes[PADDING_KEY], seq_len, tf.int32)
            batch |= {name: batch[name] * is_real for name in ("segment_ids", "positions")}
        if TARGETS_KEY in notes:
            batch["weights"] = _inside(notes[TARGETS_KEY], seq_len, tf.float32)
        elif self._weights:
            batch["weights"] = tf.ones_like(inputs, tf.float32)
        return batch


def _places_inside(
    found: tf.Tensor, firsts: tf.Tensor, seq_len: Any, *, as_spans: bool
) -> tf.Tensor:
    """Returns, for each piece, the ascending places that lie after its first token and inside it.

    With `as_spans` the places come in pairs, and a pair that reaches outside is cut to fit.
    """
    low, high = GRAPH.count_to(found, firsts), GRAPH.count_to(found, firsts + seq_len - 1)
    if as_spans:
        low, high = low - low % 2, high + high % 2
    piece, number = GRAPH.spread(high - low)
    inside = GRAPH.take(found, GRAPH.take(low, piece) + number) - GRAPH.take(firsts, piece)
    if as_spans:
        inside = tf.minimum(tf.maximum(inside, 0), seq_len)
    return _slices(inside, tf.int64, GRAPH.before(high - low), high - low)


def _inside(spans: tf.Tensor, seq_len: Any, dtype: tf.DType) -> tf.Tensor:
    """Returns `[rows, seq_len]`, which is 1 inside each row's spans and 0 elsewhere."""
    rows = GRAPH.owners(tf.cast(tf.strings.length(spans), tf.int64) // 8)
    edges = tf.io.decode_raw(tf.strings.reduce_join(spans), tf.int64) + rows * seq_len
    lengths = tf.concat([edges, [GRAPH.size(spans) * seq_len]], 0) - tf.pad(edges, [[1, 0]])
    values = GRAPH.repeat(tf.cast(GRAPH.arange(GRAPH.size(lengths)) % 2, dtype), lengths)
    return GRAPH.reshape(values, [-1, seq_len])


def _slices(values: tf.Tensor, dtype: tf.DType, starts: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Returns slices of a vector, or of its bytes, as byte strings of values of `dtype`.

    This works on bytes because `substr` is the only op that cuts many slices at once.
    """
    starts *= dtype.size
    if values.dtype != tf.string:
        size, values = GRAPH.size(values), tf.io.serialize_tensor(tf.cast(values, dtype))
        # A serialized tensor ends in its values' bytes.
        starts += tf.cast(tf.strings.length(values), tf.int64) - size * dtype.size
    return tf.strings.substr(values, starts, lengths * dtype.size)


def _segments(documents: tf.Tensor, seq_len: Any) -> Batch:
    """Numbers the documents of each row, and the tokens of each document.

    documents        2     5
    segment_ids  1 1 2 2 2 3
    positions    0 1 0 1 2 0
    """
    inside = tf.io.decode_raw(tf.strings.reduce_join(documents), tf.int64)
    row, number = GRAPH.spread(tf.cast(tf.strings.length(documents), tf.int64) // 8 + 1)
    earlier = GRAPH.arange(GRAPH.size(row)) - row
    begins = tf.where(number > 0, GRAPH.take(tf.pad(inside, [[1, 0]]), earlier), 0) + row * seq_len
    lengths = tf.concat([begins[1:], [GRAPH.size(documents) * seq_len]], 0)[: tf.size(row)] - begins
    # One range for each segment holds its id in the high bits, and the positions in the low ones.
    is_short = isinstance(seq_len, int) and seq_len <= 2**15
    dtype, bits = (tf.int32, 15) if is_short else (tf.int64, 32)
    firsts, lengths = tf.cast((number + 1) * 2**bits, dtype), tf.cast(lengths, dtype)
    both = tf.raw_ops.RaggedRange(starts=firsts, limits=firsts + lengths, deltas=tf.ones([], dtype))
    both = GRAPH.reshape(both[1], [-1, seq_len])
    return {
        "segment_ids": tf.cast(tf.bitwise.right_shift(both, bits), tf.int32),
        "positions": tf.cast(both & (2**bits - 1), tf.int32),
    }
