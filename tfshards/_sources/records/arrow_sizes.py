"""How many bytes the rows of Arrow and Parquet take once they are unpacked.

A file may store a repeated value only once, so its own sizes can be far too small.
"""

from typing import Any

import numpy as np

_VALUE_BYTES = 8
_MAX_ROWS = 1 << 12
_LONG_ROW = 1 << 15
# The most that one read from Parquet may take, if each of its values is as long as the longest.
_WORST_BYTES = 1 << 25
# A value in this encoding may repeat the one before it, and only reading it shows its length.
_DELTA, _ASSUMED_DELTA_BYTES = "DELTA_BYTE_ARRAY", 1 << 17


def row_sizes(array: Any, pyarrow: Any) -> np.ndarray:
    """Returns the approximate size of each value of an array."""
    kind, types = array.type, pyarrow.types
    if isinstance(kind, pyarrow.BaseExtensionType):
        return row_sizes(array.storage, pyarrow)
    sizes = np.full(len(array), _VALUE_BYTES, np.int64)
    if not len(array):
        return sizes
    if types.is_fixed_size_binary(kind):
        sizes += kind.byte_width
    elif str(kind) in ("string", "large_string", "binary", "large_binary"):
        sizes += _numbers(pyarrow.compute.binary_length(array))
    elif str(kind) in ("string_view", "binary_view"):
        # A view is four int32s, of which the first is the length.
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)
        sizes += views[::4].clip(0)
    elif types.is_dictionary(kind) and len(array.dictionary):
        sizes = row_sizes(array.dictionary, pyarrow)[_numbers(array.indices)]
    elif types.is_run_end_encoded(kind):
        runs = np.searchsorted(array.run_ends, array.offset + np.arange(len(array)), "right")
        sizes = row_sizes(array.values, pyarrow)[runs]
    elif types.is_struct(kind):
        for member in array.flatten():
            sizes += row_sizes(member, pyarrow)
    elif types.is_nested(kind) and hasattr(array, "values"):
        sizes += _list_sizes(array, pyarrow)
    return sizes


def _list_sizes(array: Any, pyarrow: Any) -> np.ndarray:
    if hasattr(array, "sizes"):  # Views of lists, which may overlap.
        starts = _numbers(array.offsets)
        stops = starts + _numbers(array.sizes)
    elif hasattr(array, "offsets"):
        offsets = _numbers(array.offsets)
        starts, stops = offsets[:-1], offsets[1:]
    else:
        starts = (array.offset + np.arange(len(array))) * array.type.list_size
        stops = starts + array.type.list_size
    if pyarrow.types.is_primitive(array.values.type):
        return (stops - starts) * _VALUE_BYTES
    first = starts.min()
    ends = np.append(0, row_sizes(array.values[first : stops.max()], pyarrow).cumsum())
    return ends[stops - first] - ends[starts - first]


def _numbers(array: Any) -> np.ndarray:
    return (array.fill_null(0) if array.null_count else array).to_numpy().astype(np.int64)


def rows_at_once(
    raw: Any, file: Any, number: int, columns: list[int], block_size: int, pyarrow: Any
) -> int:
    """Returns how many rows of a Parquet row group can be read at once in little memory."""
    group, worst = file.metadata.row_group(number), 1
    chunks = {index: group.column(index) for index in columns}
    size = sum(chunk.total_uncompressed_size for chunk in chunks.values())
    rows = min(group.num_rows * block_size // max(size, 1), _MAX_ROWS)
    if size > group.num_rows * _LONG_ROW:
        # So few rows are safe to read, and a look at their dictionary would take much memory.
        return max(rows, 1)
    for index, chunk in chunks.items():
        stored, count = chunk.total_uncompressed_size, chunk.num_values
        longest = _VALUE_BYTES + max(file.schema.column(index).length, 0)
        if chunk.physical_type == "BYTE_ARRAY" and stored * count > _WORST_BYTES // len(columns):
            if _DELTA in chunk.encodings:
                longest = min(stored, _ASSUMED_DELTA_BYTES)
            if any("DICTIONARY" in encoding for encoding in chunk.encodings):
                longest = max(longest, _longest_entry(raw, file, number, index, pyarrow))
        worst += longest * count
    return max(min(rows, group.num_rows * _WORST_BYTES // worst), 1)


def _longest_entry(raw: Any, file: Any, number: int, index: int, pyarrow: Any) -> int:
    """Returns the size of the longest value in a column's dictionary."""
    packed = pyarrow.parquet.ParquetFile(
        raw, metadata=file.metadata, read_dictionary=[index], buffer_size=1 << 20, pre_buffer=False
    )
    # The dictionary comes whole with the first value that is not null.
    for table in packed.reader.iter_batches(16, [number], [index], use_threads=False):
        array = table.column(0)
        while array.type.num_fields:
            array = array.field(0) if pyarrow.types.is_struct(array.type) else array.values
        entries = getattr(array, "dictionary", array)
        if len(entries):
            return int(row_sizes(entries, pyarrow).max())
    return 0
