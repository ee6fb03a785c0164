"""The columns that Hive's `key=value` folders stand for."""

import collections
import contextlib
import math
import re
import urllib.parse
from collections.abc import Collection, Mapping

from tfshards._base.words import without_secrets
from tfshards._inputs.input_file import Constant, InputFile, TablePart
from tfshards._storage import storage, stores

# The value of each key, as text. None is a null.
Partition = dict[str, str | None]

_NULL = "__HIVE_DEFAULT_PARTITION__"
_FOLDER = re.compile(r"([\w%][^=]*)=([^=]*)")  # Writers escape an `=` in a value.
_PARSERS = {"int64": int, "float64": float, "string": str}


def plain_path(url: str) -> str:
    """Returns a URL with its names as they are on the disk, without the escapes of a link."""
    return urllib.parse.unquote(without_secrets(url)) if stores.is_web(url) else url


def is_partition(folder: str) -> bool:
    return bool(_FOLDER.fullmatch(storage.base_name(plain_path(folder))))


def top_of(folder: str) -> str:
    """Returns a folder or, if it is a partition, the folder of its whole table."""
    while is_partition(folder):
        folder = storage.parent(folder)
    return folder


def partition_of(url: str, top: str = "") -> Partition:
    """Returns what the folders between `top` and a file say of its rows.

    >>> partition_of("/run=1/t/city=a%2Fb/day=__HIVE_DEFAULT_PARTITION__/x=1.csv", "/run=1/t")
    {'city': 'a/b', 'day': None}
    """
    folders = plain_path(url)[len(plain_path(top)) :].split("/")[:-1]
    pairs = (map(urllib.parse.unquote, m.groups()) for m in map(_FOLDER.fullmatch, folders) if m)
    return {key: None if text == _NULL else text for key, text in pairs}


def surrounding_keys(inputs: Collection[str], files: Collection[InputFile]) -> set[str]:
    """Returns the keys of folders that files or patterns merely lie in, as `lr=0.1/a.csv` does.

    A table's folders differ from file to file, or hold numbered parts such as `part-0.parquet`.
    """
    if any(re.match(r"[^.]*\d", storage.base_name(file.name)) for file in files):
        return set()
    first, *others = (partition_of(url).items() for url in {*inputs, *(f.url for f in files)})
    return {key for key, _ in set(first).intersection(*others)}


def with_constants(partitions: Mapping[InputFile, Partition]) -> dict[InputFile, TablePart]:
    """Gives each file its folders' columns. A column has one type in all the files."""
    texts = collections.defaultdict(set)
    for partition in partitions.values():
        for key, text in partition.items():
            texts[key].add(text)
    types = {
        key: _type_of([text for text in own if text is not None]) for key, own in texts.items()
    }
    return {
        file: TablePart.of(file, (constant(key, text, types[key]) for key, text in own.items()))
        for file, own in partitions.items()
    }


def _type_of(texts: Collection[str]) -> str:
    """Chooses numbers only where they give back the same text, and so lose nothing.

    >>> _type_of(["7", "-1"]), _type_of(["0.5", "1"]), _type_of(["1.10"]), _type_of(["09", "10"])
    ('int64', 'float64', 'string', 'string')
    """
    with contextlib.suppress(ValueError):
        if all(str(int(text)) == text and abs(int(text)) < 2**63 for text in texts):
            return "int64" if texts else "string"
    with contextlib.suppress(ValueError):
        if all(math.isfinite(n := float(t)) and repr(n) in (t, f"{t}.0") for t in texts):
            return "float64"
    return "string"


def constant(key: str, text: str | None, type: str) -> Constant:
    """Reads a folder's value as `int64`, `float64` or `string`. What is no number stays text."""
    try:
        return Constant(key, None if text is None else _PARSERS[type](text), type, text)
    except ValueError:
        return Constant(key, text, "string", text)
