"""The arrays that `export --to=npy` and `--to=memmap` write, read back as one token file."""

import collections
import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfshards._base.errors import InputError
from tfshards._format import layout
from tfshards._format.manifest import STARTS_KEY, TOKEN_KEY
from tfshards._format.token_columns import MARK_OF_COLUMN, MASK_COLUMN, PADDING_COLUMN
from tfshards._inputs.files import InputFile
from tfshards._sources.arrays import files as arrays
from tfshards._sources.arrays.files import ArrayFile
from tfshards._sources.tokens import ids
from tfshards._sources.tokens.ids import TokenFile, beside
from tfshards._storage import storage

_DTYPES = {STARTS_KEY: "int64", **dict.fromkeys(MARK_OF_COLUMN, "bool")}
_NAME = re.compile(rf"({'|'.join([TOKEN_KEY, *_DTYPES])})(\.npy|\.bin)")


def ids_of(file: InputFile) -> InputFile:
    """Returns the file of ids that an exported array belongs to. Any other file is its own."""
    if not (match := _NAME.fullmatch(storage.base_name(file.name))) or match[1] == TOKEN_KEY:
        return file
    main = beside(file, TOKEN_KEY + match[2])
    if not main and match[1] != MASK_COLUMN:  # Other projects call their masks so too.
        raise InputError(f"{file.name} holds no ids, and {TOKEN_KEY}{match[2]} is not beside it.")
    return main or file


def check_no_rows(files: Sequence[InputFile]) -> None:
    """Refuses the columns of exported rows, unless one column's values are named alone."""
    by_folder = collections.defaultdict(list)
    for file in files:
        by_folder[storage.parent(file.name)].append(file)
    for folder, own in by_folder.items():
        names = [storage.base_name(file.name) for file in own]
        if len(names) > 1 or ".offsets." in names[0]:
            listed = _listed(beside(own[0], layout.EXPORT))
            columns = [name for name in names if name in listed]
            if columns[1:] or any(".offsets." in name for name in columns):
                raise InputError(
                    f"{folder} is an export of rows, whose arrays are no token stream. Name only "
                    "the file of the ids, or use import-memmap."
                )


def open_export(file: InputFile, dtype: np.dtype | None) -> TokenFile | None:
    """Opens the ids of an exported token dataset, or returns None if the file is not those."""
    if not (match := _NAME.fullmatch(storage.base_name(file.name))):
        return None
    suffix, listed = match[2], _listed(listing := beside(file, layout.EXPORT))
    found = {column: side for column in _DTYPES if (side := beside(file, column + suffix))}
    is_listed = STARTS_KEY + suffix in listed
    if not (is_listed or STARTS_KEY in found) or not all(map(_NAME.fullmatch, listed)):
        return None
    if missing := [name for name in _DTYPES if name + suffix in listed and name not in found]:
        raise InputError(f"{missing[0]}{suffix} is missing from beside {file.name}. Put it back.")
    text = _array(file, listed, dtype)
    columns = {name: _array(side, listed, np.dtype(_DTYPES[name])) for name, side in found.items()}
    marks = tuple((mark, columns[name]) for name, mark in MARK_OF_COLUMN.items() if name in columns)
    for _, flags in marks:
        if flags.rows != text.rows:
            raise InputError(f"{flags} has {flags.rows:,} values, and {text} has {text.rows:,}.")
    length = listed.get(PADDING_COLUMN + suffix, {}).get("pack_length")
    if PADDING_COLUMN in columns and not (type(length) is int and length > 0):
        raise InputError(
            f"{text} holds packs, and no {layout.EXPORT} beside it gives their length. Export the "
            "dataset again, with this version of tfshards."
        )
    starts = columns[STARTS_KEY]

    def bounds() -> Iterator[np.ndarray]:
        if next(arrays.read_rows(starts, 0, 1, 1))[0]:  # Adopted tokens may begin in no document.
            yield np.zeros(1, np.int64)
        yield from arrays.read_rows(starts, 0, starts.rows, ids.CHUNK)
        yield np.array([text.rows])

    sidecars = tuple(filter(None, [listing, *reversed(found.values())]))  # The index comes last.
    documents = bounds if starts.rows else None
    return TokenFile(text, sidecars, documents, marks=marks, pack_length=length)


def _listed(listing: InputFile | None) -> dict[str, dict[str, Any]]:
    """Returns the entries of an `export.json`, by file name. Another program's has none."""
    if listing:
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            entries = json.loads(storage.read(listing.url))["files"].items()
            return {name: dict(entry) for name, entry in entries if "column" in entry}
    return {}


def _array(file: InputFile, listed: dict[str, dict[str, Any]], dtype: np.dtype | None) -> ArrayFile:
    entry = listed.get(storage.base_name(file.name), {})
    if arrays.has_header(file):
        array = arrays.npy_array(file)
    elif (known := entry.get("dtype", dtype)) is not None:
        array = arrays.raw_array(file, np.dtype(known), (), "the array")
    else:
        raise InputError(f"{file.name} has no {layout.EXPORT} beside it. Pass its --dtype.")
    shape = entry.get("shape", [array.rows])
    if array.dtype.kind not in "iub" or list(array.shape) != shape:
        raise InputError(
            f"{array} holds {array.dtype}{list(array.shape)}, and should hold {shape[0]:,} whole "
            "numbers. It is cut short or changed, so export the dataset again."
        )
    return array
