"""Refuses the files that have a header of some other format, which must never be read as ids."""

import re
import struct

from tfshards._base.errors import InputError
from tfshards._inputs.files import InputFile
from tfshards._sources.tokens import litdata
from tfshards._storage import storage

_START_BYTES = 1024
_PICKLE = re.compile(rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80\x02\x8a\x0al\xfc\x9cF", re.DOTALL)


def check_has_none(file: InputFile) -> None:
    if format := _format_of(file):
        raise InputError(
            f"{file.name} begins with the header of {format}, and is no bare run of ids. Read it "
            "with the program that wrote it, and write the ids with `numpy.save`."
        )


def _format_of(file: InputFile) -> str | None:
    start, size = storage.read(file.url, 0, _START_BYTES).ljust(16, b"\0"), file.size or 0
    first, second, third = struct.unpack_from("<III", start)
    if not second and first + 8 <= size and start[8:10] == b'{"':
        return "a safetensors file"
    if _PICKLE.match(start):
        return "a pickle"
    if start.startswith((b"MMIDIDX\0", b"TNTIDX\0")):
        return "a Megatron index"
    if file.name.endswith(".pbin"):
        return "a packed file of Modalities"
    if 4 * (first + 2) < second < size and litdata.ends_its_offsets(file, first):
        has_settings = storage.read(file.url, 4 * first + 8, 4 * first + 9) == b"{"
        return "an MDS shard" if has_settings else None
    is_counted = third and size - _START_BYTES in (2 * third, 4 * third)
    return "a variant of llm.c's files" if is_counted and not any(start[64:]) else None
