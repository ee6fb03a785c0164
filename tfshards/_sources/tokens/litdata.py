"""litdata's chunks: a count of items, the byte at which each starts, and then the items."""

import functools
import json
import re
import struct
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from tfshards._base.errors import InputError
from tfshards._inputs.files import InputFile
from tfshards._sources.arrays import files as arrays
from tfshards._sources.arrays.files import ArrayFile
from tfshards._sources.tokens import ids
from tfshards._sources.tokens.ids import TokenFile, beside, check_size
from tfshards._storage import storage

_INDEX = "index.json"
_NAME = re.compile(r"chunk-\d+-\d+(\..+)?\.bin")
_NUMPY = dict(enumerate(["i1", "<i2", "<i4", "<i8", "u1", "<u2", "<u4", "<u8"]))
_TORCH = {11: "u1", 12: "i1", 13: "<i2", 14: "<i2", 15: "<i4", 16: "<i4", 17: "<i8", 18: "<i8"}
_DTYPES = {f"no_header_numpy:{code}": dtype for code, dtype in _NUMPY.items()}
_DTYPES |= {f"no_header_tensor:{code}": dtype for code, dtype in (_TORCH | {20: "<u2"}).items()}


def open_chunk(file: InputFile) -> TokenFile | None:
    """Opens a chunk, whose items are the documents. Returns None if the file is no chunk."""
    name = storage.base_name(file.name)
    count, first = struct.unpack("<II", storage.read(file.url, 0, 8).ljust(8, b"\0"))
    header_bytes = 4 * (count + 2)
    is_named = bool(_NAME.fullmatch(name))
    has_header = first == header_bytes and (is_named or ends_its_offsets(file, count))
    index = beside(file, _INDEX) if is_named or has_header else None
    config, tokens_in = _read_index(index) if index else ({}, {})
    if name not in tokens_in:
        if has_header:
            _refuse(file, f"no {_INDEX} beside it lists it, to say what it holds")
        return None
    if config.get("compression") or config.get("encryption"):
        _refuse(file, "it is compressed or encrypted")
    formats = config.get("data_format") or []
    if not (has_header and tokens_in[name] and len(formats) == 1 and formats[0] in _DTYPES):
        _refuse(file, "its items are not bare token ids, as `TokensLoader` writes them")
    dtype, tokens = np.dtype(_DTYPES[formats[0]]), tokens_in[name]
    reason = f"its header and the {tokens:,} tokens that {_INDEX} gives it"
    check_size(file.name, file.size, header_bytes + tokens * dtype.itemsize, reason)
    offsets = ArrayFile(file.url, np.dtype("<u4"), (count + 1,), 4)

    def starts() -> Iterator[np.ndarray]:
        for chunk in arrays.read_rows(offsets, 0, offsets.rows, ids.CHUNK):
            yield (chunk.astype(np.int64) - header_bytes) // dtype.itemsize

    return TokenFile(ArrayFile(file.url, dtype, (tokens,), header_bytes), (), starts)


def ends_its_offsets(file: InputFile, count: int) -> bool:
    """Whether the last of a chunk's offsets is its size. MDS's shards begin in the same way."""
    last = storage.read(file.url, 4 * (count + 1), 4 * (count + 2))
    return bool(count) and len(last) == 4 and int.from_bytes(last, "little") == file.size


@functools.lru_cache(1)
def _read_index(index: InputFile) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the writer's settings, and each chunk's number of tokens."""
    try:
        content = json.loads(storage.read(index.url))
        return dict(content["config"]), {e["filename"]: e.get("dim") for e in content["chunks"]}
    except (ValueError, LookupError, TypeError):  # Another program's file.
        return {}, {}


def _refuse(file: InputFile, reason: str) -> NoReturn:
    raise InputError(
        f"{file.name} is a chunk of litdata's, and {reason}. Read its dataset with "
        "`litdata.StreamingDataset`, and write the ids with `numpy.save`."
    )
