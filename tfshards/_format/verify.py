"""Finding every damaged file of a dataset."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tfshards._base.errors import Error
from tfshards._format import framing, index
from tfshards._format.manifest import Manifest, Shard
from tfshards._format.shard import checksum_text
from tfshards._storage import storage
from tfshards._storage.outages import GaveUpError


def size_problems(
    folder: str, manifest: Manifest, infos: Callable[..., Any] = storage.infos
) -> dict[str, str]:
    """Returns a message for each file that is missing or has the wrong size, by URL."""
    expected = {name: entry["size"] for name, entry in manifest.files.items()}
    for shard in manifest.shards:
        expected[shard.name] = shard.size
        expected[shard.index] = index.file_bytes(shard.records, manifest.index_width)
    urls = {storage.resolve(folder, name): size for name, size in expected.items()}
    problems = {}
    for url, details in infos(urls).items():
        size = urls[url]
        found = details and (size if details["size"] is None else details["size"])
        if found is None:
            problems[url] = f"{url} is missing."
        elif found != size:
            what = "is cut short" if found < size else "is too long"
            problems[url] = f"{url} {what}: it has {found:,} bytes instead of {size:,}."
    return problems


def checksum_problem(url: str, expected: str) -> str | None:
    """Reads a whole file, and says so if its CRC-32C is not the expected one."""
    try:
        found = file_checksum(url)
    except GaveUpError:
        raise
    except Error as error:
        return str(error)
    if found == expected:
        return None
    return f"{url} is damaged: its checksum is {found} instead of {expected}."


def file_checksum(url: str) -> str:
    crc = 0
    with storage.reporting(url), storage.open_file(url) as file:
        while block := file.read(1 << 20):
            crc = framing.crc32c(block, crc)
    return checksum_text(crc)


def index_problem(url: str, shard: Shard, width: int) -> str | None:
    """Checks an index's own checksums, and that it belongs to `shard`."""
    try:
        entries = index.read(url, width, 0, shard.records)
    except GaveUpError:
        raise
    except Error as error:
        return str(error)
    totals = [shard.size, shard.tokens, shard.documents][:width]
    if entries[0].any() or entries[-1].tolist() != totals or (np.diff(entries, axis=0) < 0).any():
        return f"{url} is not the index of {shard.name}."
    return None
