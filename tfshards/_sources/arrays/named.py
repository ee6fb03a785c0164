"""The source of columns that the user names, each in `.npy`, `.npz` or headerless files."""

import collections
import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfshards._base.errors import InputError, OptionError, by_name, check_choice
from tfshards._base.words import without_secrets
from tfshards._build.build import Source
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow.flow import Flow
from tfshards._format.schema import NUMBERS, Field, numpy_dtype, parse_schema
from tfshards._inputs import kinds
from tfshards._inputs.files import InputFile, Inputs, as_list, find_files, find_folders
from tfshards._sources.arrays import files as arrays
from tfshards._sources.arrays import memmap
from tfshards._sources.arrays.files import ArrayFile
from tfshards._storage import storage

_MEMBER = re.compile(r"(.*\.npz):([^/]+)", re.IGNORECASE)
# A column's name, the array to take from an `.npz` file, and the files.
_Named = tuple[str | None, str | None, list[InputFile]]


class NamedArrays(Source):
    """`tfshards.import_memmap` describes the arguments."""

    def __init__(
        self,
        inputs: Inputs | Mapping[str, Inputs],
        dtype: Sequence[str] | Mapping[str, Any],
        shape: Sequence[str] | Mapping[str, Any],
        split: str | None,
    ) -> None:
        self._inputs, self._split = inputs, split
        self._dtypes = {name: _dtype(value) for name, value in by_name("dtype", dtype).items()}
        self._shapes = {name: _shape(name, each) for name, each in by_name("shape", shape).items()}

    def open(self, job: Job) -> Flow:
        named = self._find(job)
        new, columns = _new_files(job, named), dict[str, list[ArrayFile]]()
        job.reads([file for _, _, found in named for file in found if file in new])
        for name, member, found in named:
            for file in filter(new.__contains__, found):
                for column, array in self._arrays(name, file, member).items():
                    self._check_declared(column, array)
                    columns.setdefault(column, []).append(array)
        for name in (*self._dtypes, *self._shapes):
            check_choice("The column of a --dtype or --shape", name, list(columns))
        schema = parse_schema(memmap.checked_schema(columns))
        described = {
            name: [str(schema[name]), own[0].dtype.str, without_secrets(str(own[0])), len(own)]
            for name, own in columns.items()
        }
        digest = hashlib.sha256(without_secrets(ascii(columns)).encode()).hexdigest()
        job.declare(Settings(options={"columns": described, "arrays_sha256": digest}))
        return memmap.flow_of(columns, schema)

    def _find(self, job: Job) -> list[_Named]:
        named, seen = list[_Named](), collections.defaultdict[Any, set[InputFile]](set)
        for name, path in _named_paths(self._inputs):
            match = _MEMBER.fullmatch(os.fspath(path))
            place, member = match.groups() if match else (path, None)
            found = find_files(place, job.skipped, out_dir=job.out_dir, split=self._split)
            if name in self._dtypes and find_folders(path):
                _check_one_kind(found)
            named.append((name, member, [file for file in found if file not in seen[name, member]]))
            job.skipped.add("repeated_files", len(seen[name, member].intersection(found)))
            seen[name, member].update(found)
        return named

    def _arrays(self, name: str | None, file: InputFile, key: str | None) -> dict[str, ArrayFile]:
        if arrays.is_npz(file):
            members = arrays.npz_names(file)
            if name is None and key is None:
                return {each: arrays.npz_array(file, each) for each in members}
            chosen = key or (next(iter(members)) if len(members) == 1 else str(name))
            if chosen not in members:
                raise InputError(
                    f'{file.url} has no array "{chosen}" (found: {", ".join(members)}). Write '
                    f"NAME={file.url}:ARRAY."
                )
            return {name or chosen: arrays.npz_array(file, chosen)}
        if name not in self._dtypes:
            kinds.require(file.name, file.url, ["npy"])
        if name is None:
            raise OptionError(f"Name the column that {file.url} holds, as in NAME={file.url}.")
        if arrays.has_header(file):
            return {name: arrays.npy_array(file, self._dtypes.get(name))}
        if name not in self._dtypes:
            raise OptionError(
                f'{file.url} has no header, so the dtype of column "{name}" cannot be known. '
                f"Pass it, as in --dtype={name}:float32, and a row's shape, as in "
                f"--shape={name}:1024."
            )
        dtype, shape = self._dtypes[name], self._shapes.get(name, ())
        return {name: arrays.raw_array(file, dtype, shape, f'column "{name}"')}

    def _check_declared(self, name: str, array: ArrayFile) -> None:
        found = array.field
        dtype = self._dtypes[name].name if name in self._dtypes else found.dtype
        if (declared := Field(dtype, self._shapes.get(name, found.shape))) != found:
            raise InputError(
                f'Column "{name}" was declared {declared}, but the header of {array} says {found}.'
            )


def _new_files(job: Job, named: list[_Named]) -> set[InputFile]:
    """Returns the files to append. A column may repeat an earlier file while the others are new."""
    columns = collections.defaultdict[str | None, list[InputFile]](list)
    for name, _, found in named:
        columns[name] += found
    new = set(job.new_among(list(dict.fromkeys(itertools.chain(*columns.values())))))
    if len(set(map(len, columns.values()))) > 1:
        return new
    groups = zip(*columns.values(), strict=True)
    return {file for group in groups if new.intersection(group) for file in group}


def _check_one_kind(files: list[InputFile]) -> None:
    """Refuses files whose endings differ, or a folder's notes could be read as rows."""
    by_ending = {os.path.splitext(file.url)[1].lower().rstrip("0123456789"): file for file in files}
    if len(by_ending) > 1:
        one, other, *_ = by_ending.values()
        raise InputError(
            f"{one.url} and {other.url} would be one column, though their endings differ. "
            "Name the files with a glob."
        )


def _named_paths(
    inputs: Inputs | Mapping[str, Inputs],
) -> Iterator[tuple[str | None, storage.PathLike]]:
    if isinstance(inputs, Mapping):
        as_list(list(inputs))
        yield from ((name, path) for name, paths in inputs.items() for path in as_list(paths))
        return
    for each in as_list(inputs):
        name, equals, path = os.fspath(each).partition("=")
        is_named = equals and isinstance(each, str) and "://" not in name
        yield (name, path) if is_named else (None, each)


def _dtype(value: Any) -> np.dtype:
    """Parses a dtype. It is little-endian, unless it is written like `>f4`."""
    name = Field(value).dtype
    check_choice("dtype", name, NUMBERS)
    if name == "bfloat16":
        return numpy_dtype(name)
    return np.dtype(getattr(value, "as_numpy_dtype", value))


def _shape(name: str, value: Any) -> tuple[int, ...]:
    text = str(value) if not isinstance(value, list | tuple) else ",".join(map(str, value))
    sizes = [size for size in re.split(r"[,x ]+", text.strip("[]()")) if size]
    if not all(re.fullmatch("[0-9]{1,11}", size) and int(size) for size in sizes):
        raise OptionError(
            f'The shape of "{name}" must be sizes such as 1024 or 3,32,32; got {value!r}.'
        )
    return tuple(map(int, sizes))
