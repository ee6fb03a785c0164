"""`MemoryTable`, which looks rows up by their hashes with graph ops."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfshards._base import log
from tfshards._base.choices import OnCollision
from tfshards._base.errors import OptionError, check_choice
from tfshards._base.words import counted
from tfshards._format.schema import NUMBERS, Field, describe
from tfshards._format.selection import Selection, opened
from tfshards._format.stored import Stored
from tfshards._memory import array_file
from tfshards._memory.array_file import ArrayShard
from tfshards._memory.hashes import as_int64, integers
from tfshards._memory.sharded import check_aligned, load_shards, open_shards, row_field
from tfshards._order.host import checked_offset
from tfshards._storage import storage

_PIECE_BYTES = 1 << 22


class _Rows(NamedTuple):
    """The values for a table, in pieces, so that no second whole copy is ever in memory."""

    field: Field
    length: int
    pieces: Iterable[np.ndarray]


class MemoryTable:
    """Finds rows by hash, in eager code and inside `Dataset.map`.

    The rows are stored once, in a TensorFlow resource on the CPU, however many pipelines use them.
    Build a table outside any `tf.distribute` scope.

    Args:
        values: The rows, as an array of numbers with the shape `[rows, ...]`.
        hashes: Each row's integer hash, of 32 or 64 bits.
        entity_ids: Each row's entity id, which `retrieval_collater` checks against the mention's.
        on_collision: What a lookup gives for a hash that several rows share. With `miss` the hash
            is not found, and with `first` it gives the first of those rows.
        has_padding: Whether rows whose hash and value are both zero are padding, which is never
            found.

    Attributes:
        colliding_hashes: The hashes that several rows share.
        hash_dtype: The dtype to which a mention's hash is cast for this table: `int32`, `uint32` or
            `int64`.
    """

    def __init__(
        self,
        values: Any,
        hashes: Any,
        entity_ids: Any = None,
        *,
        on_collision: OnCollision = "miss",
        has_padding: bool = True,
    ) -> None:
        check_choice("on_collision", on_collision, OnCollision)
        rows = values if isinstance(values, _Rows) else _array_rows(np.asarray(values))
        hashes = _column(hashes, "hashes", rows.length)
        entities = None if entity_ids is None else _column(entity_ids, "entity_ids", rows.length)
        keys = hashes.astype(np.int64, copy=False)
        is_narrow = keys.min(initial=0) >= -(2**31) and keys.max(initial=0) < 2**31
        signed = "int32" if is_narrow else "int64"
        self.hash_dtype = "uint32" if hashes.dtype == np.uint32 else signed
        is_padding = (keys == 0) & bool(has_padding)
        self._field = rows.field
        self._values = _variable(rows._replace(pieces=_confirming_padding(rows.pieces, is_padding)))
        self._entities = None if entities is None else _variable(_array_rows(entities.astype("i8")))
        if padding := np.count_nonzero(is_padding):
            log.info(f"Left out {padding:,} rows of padding, whose hash and value are zero.")
        self._count = rows.length - int(padding)
        self._index = self._build_index(keys, np.flatnonzero(~is_padding), on_collision)

    @classmethod
    def load(
        cls,
        values: storage.PathLike,
        hashes: storage.PathLike,
        entity_ids: storage.PathLike | None = None,
        *,
        stride: int = 1,
        offset: int | None = None,
        on_collision: OnCollision = "miss",
    ) -> "MemoryTable":
        """Builds a table from sharded arrays.

        Args:
            values: The pattern of the rows' files, as `load_sharded_array` takes it.
            hashes: The pattern of the hashes' files.
            entity_ids: The pattern of the entity ids' files, if there are any.
            stride: Take every `stride`-th file of each array.
            offset: The number of the first file to take, from 0. It is required if `stride` is
                above 1.
            on_collision: As for `MemoryTable`.
        """
        patterns = [values, hashes, entity_ids] if entity_ids else [values, hashes]
        arrays = [open_shards(each, stride, checked_offset(stride, offset)) for each in patterns]
        is_exact = all(shard.rows is not None for shards in arrays for shard in shards)
        check_aligned(arrays)
        count = sum(each.stored_rows if is_exact else each.padded_rows for each in arrays[0])
        rows = _Rows(arrays[0][0].field, count, _shard_pieces(arrays[0], is_exact))
        columns = [load_shards(shards, drop_padding=is_exact) for shards in arrays[1:]]
        return cls(rows, *columns, on_collision=on_collision, has_padding=not is_exact)

    @classmethod
    def from_dataset(
        cls,
        dataset: storage.PathLike | Selection,
        values: str,
        hashes: Any = None,
        entity_ids: Any = None,
        *,
        on_collision: OnCollision = "miss",
    ) -> "MemoryTable":
        """Builds a table from a row dataset.

        Args:
            dataset: The dataset, or a selection of it.
            values: The name of the field that holds the table's rows.
            hashes: The name of the field that holds the hashes, or an array of them. By default, a
                row's hash is its row number in the dataset.
            entity_ids: The name of the field that holds the entity ids, or an array of them.
            on_collision: As for `MemoryTable`.
        """
        data = opened(dataset)

        def column(given: Any) -> Any:
            if not isinstance(given, str):
                return given
            return np.concatenate([*_dataset_rows(data, given).pieces] or [np.zeros(0, np.int64)])

        keys = data.numbers_at(np.arange(data.num_rows)) if hashes is None else column(hashes)
        rows = _dataset_rows(data, values)
        return cls(rows, keys, column(entity_ids), on_collision=on_collision, has_padding=False)

    def __len__(self) -> int:
        """Returns the number of rows, not counting padding."""
        return self._count

    def __repr__(self) -> str:
        return f"<tfshards.memory.MemoryTable of {counted(len(self), 'row')} of {self._field}>"

    @property
    def has_entity_ids(self) -> bool:
        """Whether the table was built with `entity_ids`."""
        return self._entities is not None

    def lookup(self, hashes: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Looks up the row of each hash.

        Args:
            hashes: Integer hashes, in any shape.

        Returns:
            The rows, and a bool for each hash that says whether it was found. A hash that is not
            found gets the table's row 0.
        """
        return self._gather(self._values, self._field.shape, hashes)

    def lookup_entity_ids(self, hashes: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Looks up the entity id of each hash. The table must have been built with `entity_ids`.

        Args:
            hashes: Integer hashes, in any shape.

        Returns:
            The int64 entity ids, and a bool for each hash that says whether it was found. A hash
            that is not found gets the entity id of row 0.
        """
        if self._entities is None:
            raise OptionError("This table was built without entity_ids.")
        return self._gather(self._entities, (), hashes)

    def _gather(self, variable: tf.Variable, row: tuple[int, ...], hashes: Any) -> Any:
        numbers = self._index.lookup(as_int64(hashes, "hashes"))
        values = variable.sparse_read(tf.maximum(numbers, 0))
        values.set_shape(numbers.shape.concatenate(row))
        return values, numbers >= 0

    def _build_index(self, keys: np.ndarray, rows: np.ndarray, on_collision: OnCollision) -> Any:
        keys, firsts, counts = np.unique(keys[rows], return_index=True, return_counts=True)
        shared = counts > 1
        self.colliding_hashes = keys[shared]
        if shared.any():
            outcome = "are never found" if on_collision == "miss" else "give the first of them"
            remedy = "" if self.hash_dtype == "int64" else " Hashes of 64 bits seldom collide."
            log.warning(
                f"{counts[shared].sum():,} of {len(rows):,} rows share {shared.sum():,} hashes, "
                f"such as {keys[shared][0]}, which {outcome}.{remedy}"
            )
        numbers = np.where(shared & (on_collision == "miss"), -1, rows[firsts])
        del rows, firsts, counts
        if not len(keys):  # TensorFlow refuses an empty table.
            keys, numbers = np.zeros(1, np.int64), np.full(1, -1)
        with tf.device("CPU"):
            content = tf.lookup.KeyValueTensorInitializer(keys, numbers, tf.int64, tf.int64)
            return tf.lookup.StaticHashTable(content, -1, experimental_is_anonymous=True)


def _column(given: Any, name: str, count: int) -> np.ndarray:
    array = integers(given)
    if (array.dtype.kind not in "iu" and array.size) or array.shape not in ((count,), (count, 1)):
        raise OptionError(
            f"{name} must be one integer for each of the {count:,} rows of values; got "
            f"{array.dtype}{list(array.shape)}."
        )
    return array.reshape(-1)


def _array_rows(array: np.ndarray) -> _Rows:
    field = row_field(array, "values")
    step = max(_PIECE_BYTES // max(array_file.row_bytes(field), 1), 1)
    return _Rows(field, len(array), (array[n : n + step] for n in range(0, len(array), step)))


def _dataset_rows(data: Stored, name: str) -> _Rows:
    field = data.manifest.schema.get(name)
    if field is None or field.is_ragged or field.dtype not in NUMBERS:
        raise OptionError(
            f'{data.path} has no field "{name}" of numbers in a fixed shape. It has '
            f"{describe(data.manifest.schema)}."
        )
    pieces = (np.asarray(columns[name]) for columns in data.rows(0, data.num_rows, {name: field}))
    return _Rows(field, data.num_rows, pieces)


def _shard_pieces(shards: list[ArrayShard], is_exact: bool) -> Iterator[np.ndarray]:
    for shard in shards:
        yield from array_file.read_shard(shard)
        if not is_exact:
            yield np.zeros((shard.padded_rows - shard.stored_rows, *shard.field.shape), bool)


def _confirming_padding(
    pieces: Iterable[np.ndarray], is_padding: np.ndarray
) -> Iterator[np.ndarray]:
    """Passes the pieces on, and clears `is_padding` for each row that is not all zeros."""
    start = 0
    for piece in pieces:
        suspects = np.flatnonzero(is_padding[start : start + len(piece)])
        is_padding[start + suspects] = ~piece[suspects].any(axis=tuple(range(1, piece.ndim)))
        start += len(piece)
        yield piece


def _variable(rows: _Rows) -> tf.Variable:
    """Returns a variable that holds the rows, which it fills piece by piece.

    The zeros are made inside a `tf.function`, since they then become the variable's own memory
    without being copied.
    """
    dtype = tf.as_dtype(rows.field.dtype)
    with tf.device("CPU"):
        variable = tf.Variable(tf.zeros([0], dtype), trainable=False, shape=tf.TensorShape(None))

        def allocate(shape: tf.Tensor) -> None:
            variable.assign(tf.zeros(shape, dtype), read_value=False)

        # Even an empty table needs a row 0, which a failed lookup reads.
        shape = tf.constant([max(rows.length, 1), *rows.field.shape], tf.int64)
        tf.function(allocate, autograph=False).get_concrete_function(shape)(shape)
        start = 0
        for piece in rows.pieces:
            values = np.ascontiguousarray(piece, dtype.as_numpy_dtype)
            numbers = np.arange(start, start := start + len(piece))
            tf.raw_ops.ResourceScatterUpdate(
                resource=variable.handle, indices=numbers, updates=values
            )
    return variable
