"""Reads Dolma's index, which has each document's start, end, id, source file and line."""

import csv
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Iterator

import numpy as np

from tfshards._base.errors import InputError
from tfshards._base.words import without_secrets
from tfshards._format.origins import Origins
from tfshards._sources.tokens import ids
from tfshards._storage import storage

_ERRORS = (ValueError, IndexError, OverflowError, EOFError, csv.Error, zlib.error, gzip.BadGzipFile)


def starts(url: str) -> Iterator[np.ndarray]:
    yield np.zeros(1, np.int64)
    yield from (ends for ends, _ in _chunks(url))


def origins(url: str) -> Iterator[Origins]:
    """Yields the documents' origins. Where the index gives none, its own line is the origin."""
    done = 0
    for _, rows in _chunks(url):
        names, lines, kept = [], [], []
        padded = (row + [""] * 3 for row in rows)
        for number, (_, _, key, source, line, *_) in enumerate(padded, done + 1):
            is_placed = source and line.isascii() and line.isdigit() and 0 < int(line[:19]) < 10**18
            names.append(without_secrets(source if is_placed else url))
            lines.append(int(line) if is_placed else number)
            kept.append(json.dumps({"id": key}).encode())
        done += len(rows)
        yield Origins.listed(names, lines, kept)


def _chunks(url: str) -> Iterator[tuple[np.ndarray, list[list[str]]]]:
    """Yields the index in chunks: the documents' end positions, and their CSV rows."""
    with storage.reporting(url), storage.open_file(url) as raw:
        text = io.TextIOWrapper(gzip.GzipFile(fileobj=raw), "utf-8-sig", "surrogateescape", "")
        reader, end = csv.reader(text), 0
        try:
            while rows := list(itertools.islice(filter(None, reader), ids.CHUNK >> 4)):
                begins, ends = np.array([(int(row[0]), int(row[1])) for row in rows], np.int64).T
                if len(wrong := np.flatnonzero(begins != np.append(end, ends[:-1]))):
                    raise ValueError(
                        f"a document starts at {begins[wrong[0]]:,}, not where the last one ends"
                    )
                end = int(ends[-1])
                yield ends, rows
        except _ERRORS as error:
            raise InputError(
                f"{url}, near line {reader.line_num}, is no Dolma index of start and end: {error}."
            ) from None
