"""Arrays that are saved in shards, by several processes, and loaded by `(stride, offset)`."""

import collections
import concurrent.futures
import itertools
import re
from typing import Any

import numpy as np

from tfshards._base.choices import ArrayFormat
from tfshards._base.errors import DatasetError, InputError, OptionError, check_choice, check_int
from tfshards._build.options import MAX_SHARDS
from tfshards._format.columns import splits_of
from tfshards._format.schema import NUMBERS, Field, numpy_dtype
from tfshards._inputs.braces import is_pattern
from tfshards._inputs.files import InputFile, find_files
from tfshards._inputs.skipped import Skipped
from tfshards._memory import array_file
from tfshards._memory.array_file import ArrayShard
from tfshards._sinks.row_shards import shard_sizes
from tfshards._storage import storage

_NAME = re.compile(r"(.*)-(\d{5,7})-of-(\d{5,7})(?:\.npy)?")
_WRITERS = {"tfrecord": array_file.write_tfrecord, "npy": array_file.write_npy}
_THREADS = 8


def save_sharded_array(
    array: Any,
    prefix: storage.PathLike,
    num_shards: int,
    stride: int,
    offset: int,
    shard_size_divisible: int,
    *,
    format: ArrayFormat = "tfrecord",
) -> list[str]:
    """Saves this process's rows of an array, divided among its share of the files.

    The files are named `PREFIX-<i>-of-<num_shards>`. This process writes every `stride`-th one,
    from number `offset` on.

    Args:
        array: This process's rows.
        prefix: The start of the files' names.
        num_shards: The number of files, over all processes. `stride` must divide it.
        stride: The number of processes that save.
        offset: This process's number, from 0.
        shard_size_divisible: This process's files are padded with rows of zeros to one size: that
            of the largest, rounded up to a multiple of this number.
        format: `tfrecord` or `npy`. An npy file does not record where its padding begins.

    Returns:
        The paths of the files.
    """
    check_choice("format", format, list(_WRITERS))
    count = check_int("num_shards", num_shards, 1, MAX_SHARDS)
    stride = check_int("stride", stride, 1)
    if count % stride:
        raise OptionError(f"num_shards is {count:,}, which stride {stride:,} does not divide.")
    numbers = range(check_int("offset", offset, 0, stride - 1), count, stride)
    multiple = check_int("shard_size_divisible", shard_size_divisible, 1)
    array = np.asarray(array)
    field = row_field(array, "array")
    urls = [f"{storage.to_url(prefix)}-{n:05d}-of-{count:05d}" for n in numbers]
    for url in urls:
        if storage.info(url) and not array_file.is_ours(url):
            raise DatasetError(
                f"{url} is in the way, and tfshards did not write it. Move it, or choose another "
                "prefix."
            )
    sizes = shard_sizes(len(array), len(urls))
    padded = -(-sizes[0] // multiple) * multiple
    storage.make_folder(storage.parent(urls[0]))
    for url, (start, stop) in zip(urls, itertools.pairwise(splits_of(sizes)), strict=True):
        with storage.create(url) as file:
            _WRITERS[format](file, array[start:stop], field, padded)
    return urls


def row_field(array: np.ndarray, name: str) -> Field:
    if not array.ndim or array.dtype.name not in NUMBERS:
        raise OptionError(f"{name} must be rows of numbers; got {array.dtype}{list(array.shape)}.")
    return Field(array.dtype.name, array.shape[1:])


def load_sharded_array(
    pattern: storage.PathLike, stride: int, offset: int, *, drop_padding: bool = False
) -> np.ndarray:
    """Loads some files of a sharded array, and joins them along the first axis.

    The files are sorted by name, and those at `[offset::stride]` are taken.

    Args:
        pattern: A glob of TFRecord or npy shards, or the prefix that they were saved with.
        stride: Take every `stride`-th file.
        offset: The number of the first file to take, from 0. It may exceed `stride`.
        drop_padding: Leave out the rows that were added as padding. This is an error for npy files,
            which do not record where their padding begins.
    """
    return load_shards(open_shards(pattern, stride, offset), drop_padding=drop_padding)


def open_shards(pattern: storage.PathLike, stride: int, offset: int) -> list[ArrayShard]:
    stride, offset = check_int("stride", stride, 1), check_int("offset", offset, 0)
    url = storage.to_url(pattern)
    is_prefix = not is_pattern(storage.base_name(url)) and not storage.info(url)
    files = find_files(f"{url}-[0-9]*-of-[0-9]*" if is_prefix else url, Skipped())
    _check_complete(files)
    if offset >= len(files):
        raise InputError(f"{url} matches {len(files):,} files, so offset {offset:,} gets none.")
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        first, *others = pool.map(array_file.open_shard, files[offset::stride])
    for other in others:
        if other.field != first.field:
            raise InputError(
                f"A row is {first.field} in {first.url}, but {other.field} in {other.url}. "
                "Check the pattern."
            )
    return [first, *others]


def _check_complete(files: list[InputFile]) -> None:
    found: dict[str, dict[int, set[int]]] = collections.defaultdict(dict)
    for match in filter(None, (_NAME.fullmatch(file.url) for file in files)):
        found[match[1]].setdefault(int(match[3]), set()).add(int(match[2]))
    for prefix, saves in found.items():
        (count, numbers), *others = saves.items()
        if others:
            raise InputError(
                f"{prefix} was saved in {count:,} shards and also in {others[0][0]:,}. Name one "
                f"of the two, as in {prefix}-*-of-{count:05d}."
            )
        if missing := set(range(count)) - numbers:
            raise InputError(
                f"{prefix}-{min(missing):05d}-of-{count:05d} is missing ({len(missing):,} of "
                f"{count:,} are). Wait for every process to save, or check the pattern."
            )


def check_aligned(arrays: list[list[ArrayShard]]) -> None:
    """Checks that the arrays' shards have the same sizes, so that their rows pair up correctly."""
    is_exact = all(shard.rows is not None for shards in arrays for shard in shards)
    sizes = [[s.rows if is_exact else s.padded_rows for s in shards] for shards in arrays]
    for shards, each in zip(arrays, sizes, strict=True):
        if each != sizes[0]:
            raise InputError(
                f"{arrays[0][0].url} and its like have {sizes[0]!r:.80} rows, but {shards[0].url} "
                f"and its like have {each!r:.80}. Save them all with the same arguments."
            )


def load_shards(shards: list[ArrayShard], *, drop_padding: bool = False) -> np.ndarray:
    for shard in shards:
        if drop_padding and shard.rows is None:
            raise OptionError(
                f"{shard.url} is an npy file, which does not say where its padding begins, so "
                "drop_padding could lose real rows of zeros."
            )
    splits = splits_of([each.stored_rows if drop_padding else each.padded_rows for each in shards])
    field = shards[0].field
    array = np.zeros((splits[-1], *field.shape), numpy_dtype(field.dtype))

    def fill(shard: ArrayShard, start: int) -> None:
        collections.deque(array_file.read_shard(shard, array[start:]), 0)

    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(fill, shards, splits))
    return array
