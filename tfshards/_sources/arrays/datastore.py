"""kNN-LM and kNN-MT datastores: pairs of key and value files, which have no headers."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfshards._base import log
from tfshards._base.errors import InputError, OptionError, as_names, check_choice, check_int
from tfshards._build.build import Source
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow.batch import Batch
from tfshards._flow.flow import Content, Flow, Task
from tfshards._format.manifest import MAX_TOKEN_ID
from tfshards._format.schema import Field, Schema
from tfshards._inputs.files import InputFile, find_files
from tfshards._inputs.skipped import Skipped
from tfshards._sources.arrays import files as arrays
from tfshards._sources.arrays import memmap
from tfshards._sources.arrays.files import ArrayFile
from tfshards._storage import storage

PRESETS = {"fp32": ("<f4", "<i8"), "fp16": ("<f2", "<i2"), "knn-transformers": ("<f2", "<i4")}
_SIZED_NAME = re.compile(r"dstore_.+_(\d+)_(\d+)")
_CHECKED_ROWS = 4096
_UNFILLED = "Their keys are all zero. --drop_unfilled leaves them out."
_WRAPPED = "Ids from 32,768 had wrapped in int16, and are now uint16. Any over 65,535 are lost."


class Store(NamedTuple):
    keys: ArrayFile
    vals: ArrayFile
    lang: str | None
    files: list[InputFile]


def subset_prefix(prefix: str, lang: str | None, number: int) -> str:
    return f"{prefix}.subset.{number}" if lang is None else f"{prefix}.subset.{lang}.{number}"


def find_prefixes(prefix: str, langs: Sequence[str]) -> list[tuple[str, str | None]]:
    """Returns the prefix and language of the one store, or of each subset in order."""
    base, names = storage.base_name(prefix), storage.sizes(storage.parent(prefix))
    if not langs and (f"{base}_keys.npy" in names or f"{base}_vals.npy" in names):
        return [(prefix, None)]
    pattern = re.compile(rf"{re.escape(base)}\.subset\.(?:(.+)\.)?(\d{{1,6}})_(?:keys|vals)\.npy")
    found = [(match[1], int(match[2])) for match in map(pattern.fullmatch, names) if match]
    if not found:
        raise InputError(
            f"There is no {prefix}_keys.npy, and no subset such as {prefix}.subset.0_keys.npy. "
            "Give the part of the name before those endings."
        )
    present = {lang for lang, _ in found}
    chosen: list[str | None] = [*langs] or ([None] if None in present else sorted(present))
    if not langs and (others := sorted(present.difference(chosen))):
        log.warning(f"The subsets in {', '.join(others)} are left out. --langs would take them.")
    count = 1 + max((number for lang, number in found if lang in chosen), default=0)
    return [(subset_prefix(prefix, lang, n), lang) for lang in chosen for n in range(count)]


def open_store(prefix: str, lang: str | None, preset: str | None, dimension: int | None) -> Store:
    files = []
    for url in (f"{prefix}_keys.npy", f"{prefix}_vals.npy"):
        if not storage.info(url):
            raise InputError(f"{url} is missing. Every subset needs its keys and its values.")
        files += find_files(url, Skipped())
    keys_file, vals_file = files
    headers = list(map(arrays.has_header, files))
    if headers[0] != headers[1]:
        raise InputError(
            f"{files[headers.index(True)].url} has an npy header, but "
            f"{files[headers.index(False)].url} has none. Use import-memmap, which takes each "
            "column by itself."
        )
    if headers[0]:
        keys, vals = arrays.npy_array(keys_file), arrays.npy_array(vals_file)
        keys_fit = len(keys.shape) == 2 and dimension in (None, keys.shape[1])
        if not keys_fit or vals.shape[1:] not in ((), (1,)):
            raise InputError(
                f"{keys} is {keys.shape} and {vals} is {vals.shape}, not (rows, "
                f"{dimension or 'dimension'}) and (rows, 1)."
            )
        vals = vals._replace(shape=(vals.rows, 1), fortran=False)
    else:
        key_dtype, val_dtype = map(np.dtype, PRESETS[_preset(preset, prefix, files)])
        vals = arrays.raw_array(vals_file, val_dtype, (1,), 'column "vals"')
        _check_ids(vals)
        width = dimension or _dimension(keys_file, key_dtype, vals)
        keys = arrays.raw_array(keys_file, key_dtype, (width,), 'column "keys"')
    if keys.rows != vals.rows:
        raise InputError(
            f'Column "keys" has {keys.rows:,} rows of {keys.field} in {keys}, but "vals" has '
            f"{vals.rows:,} in {vals}. A file is cut short, or --dimension or --preset is wrong."
        )
    return Store(keys, vals, lang, files)


def _check_ids(vals: ArrayFile) -> None:
    """Refuses values that are too large for token ids, as narrow ids read as wide ones are."""
    for ids in arrays.read_rows(vals, 0, min(vals.rows, _CHECKED_ROWS), _CHECKED_ROWS):
        if (largest := int(ids.max())) > MAX_TOKEN_ID:
            raise InputError(
                f'Column "vals" holds {largest} as {vals.dtype} in {vals}, which is no token id. '
                "--preset is wrong."
            )


def _preset(given: str | None, prefix: str, files: list[InputFile]) -> str:
    if match := _SIZED_NAME.fullmatch(storage.base_name(prefix)):
        rows, width = map(int, match.groups())
        if [file.size for file in files] == [rows * width * 2, rows * 4]:
            if given not in (None, "knn-transformers"):
                raise InputError(
                    f"--preset is {given}, but the name and size of {files[0].url} say "
                    "knn-transformers."
                )
            return "knn-transformers"
    if given:
        return given
    raise OptionError(
        f"{files[0].url} does not record its dtype, and sizes cannot tell. Pass --preset=fp32 (the "
        "default of knnlm and knnmt), --preset=fp16 or --preset=knn-transformers."
    )


def _dimension(file: InputFile, dtype: np.dtype, vals: ArrayFile) -> int:
    width, rest = divmod(file.size or 0, max(vals.rows, 1) * dtype.itemsize)
    if rest or not width:
        raise InputError(
            f'Column "keys" has {file.size:,} bytes in {file.url}, which is no whole number of '
            f'{dtype} for each of the {vals.rows:,} rows of "vals" in {vals}. A file is cut short, '
            "or --preset is wrong."
        )
    return width


def checked_schema(stores: Sequence[Store]) -> Schema:
    columns = {"keys": [s.keys for s in stores], "vals": [s.vals for s in stores]}
    schema = memmap.checked_schema(columns)
    if schema["vals"].dtype == "int16":
        schema["vals"] = Field("uint16", (1,))
    return schema if stores[0].lang is None else {**schema, "lang": Field("string")}


class Datastores(Source):
    """Some stores, end to end. With `drop_unfilled`, rows whose key is all zeros are left out."""

    def __init__(self, stores: Sequence[Store], drop_unfilled: bool) -> None:
        self._stores, self._drop_unfilled = stores, bool(drop_unfilled)

    def open(self, job: Job) -> Flow:
        new = set(job.new_among([file for store in self._stores for file in store.files]))
        stores = [store for store in self._stores if new.intersection(store.files)]
        job.reads([file for store in stores for file in store.files])
        schema, drops = checked_schema(stores), self._drop_unfilled
        job.declare(Settings(options={"keys": str(schema["keys"]), "drop_unfilled": drops}))
        content = Content(schema, origins_root=memmap.origins_root(s.keys.url for s in stores))
        rows, read = sum(store.keys.rows for store in stores), functools.partial(_read, drops)
        return Flow(_tasks(stores), read, rows, "row", content, num_rows=None if drops else rows)


def _tasks(stores: Sequence[Store]) -> Iterator[Task]:
    first = 0
    for keys, vals, lang, _ in stores:
        for task in memmap.column_tasks({"keys": [keys], "vals": [vals]}, first):
            yield task._replace(work=(task.work, lang))
        first += keys.rows


def _read(drops: bool, work: tuple[memmap.Work, str | None], skipped: Skipped) -> Iterator[Batch]:
    pieces, lang = work
    for batch in memmap.read_columns(pieces, skipped):
        unfilled = unfilled_rows(batch.columns["keys"])
        if drops and len(unfilled):
            skipped.add("unfilled_rows", len(unfilled))
            batch = batch.only(np.isin(np.arange(batch.count), unfilled, invert=True))
        else:
            skipped.note("unfilled_rows", len(unfilled), _UNFILLED)
        columns = dict(batch.columns)
        if (vals := columns["vals"]).dtype == np.int16:
            skipped.note("recovered_values", int((vals < 0).sum()), _WRAPPED)
            columns["vals"] = vals.view(np.uint16)
        if lang is not None:
            columns["lang"] = np.full(batch.count, lang.encode(), object)
        yield batch.with_columns(columns)


def unfilled_rows(keys: np.ndarray) -> np.ndarray:
    """Returns the indexes of the rows whose key is all zeros.

    A datastore's files are allocated in advance, so such a row was never written.
    """
    suspects = np.flatnonzero(keys[:, 0] == 0)
    return suspects[~keys[suspects].any(axis=1)]


def find_stores(
    prefix: storage.PathLike, langs: Sequence[str], preset: str | None, dimension: int | None
) -> list[Store]:
    """Opens the one store, or each subset. `tfshards.import_datastore` describes the arguments."""
    if preset is not None:
        check_choice("preset", preset, list(PRESETS))
    width = None if dimension is None else check_int("dimension", dimension, 1)
    url = re.sub(r"_(keys|vals)\.npy$", "", storage.to_url(prefix))
    found = find_prefixes(url, as_names("langs", langs))
    return [open_store(each, lang, preset, width) for each, lang in found]
