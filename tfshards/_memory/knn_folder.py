"""A kNN index as a folder. `docs/format.md` describes it."""

import dataclasses
import json
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tfshards._base.choices import Metric
from tfshards._base.errors import DatasetError, import_extra
from tfshards._format import verify
from tfshards._format.framing import crc32c
from tfshards._format.ranges import Ranges
from tfshards._format.references import Reference
from tfshards._format.schema import STRINGS, Schema, numpy_dtype
from tfshards._format.shard import SummingFile, checksum_text
from tfshards._storage import storage

ABOUT, _INDEX, _FIELDS = "knn.json", "index.faiss", "fields.bin"
_FORMAT, _FORMAT_VERSION = "tfshards-knn", 1
_COPIED_BYTES = 64
_REMEDY = "Restore the folder from a copy, or run build_knn with overwrite=True."


@dataclasses.dataclass(frozen=True)
class About(Reference):
    """What an index was built from, and how. `error` is how well its codes fitted when trained."""

    field: str
    factory: str
    is_auto: bool
    metric: Metric
    seed: int
    copied: list[str]
    runs: int
    error: float = 0.0
    crc32c: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def checksum(self) -> str:
        """It leaves out the paths, which a user may correct."""
        content = vars(self) | {"path": "", "absolute_path": ""}
        return checksum_text(crc32c(json.dumps(content, sort_keys=True).encode()))


class Content(NamedTuple):
    """A FAISS index, the rows that it was offered, and the copied fields of each of those rows."""

    faiss_index: Any
    members: Ranges
    copies: bytes | bytearray | memoryview


def import_faiss() -> Any:
    return import_extra("faiss", "knn", "A kNN index")


def small_fields(schema: Schema, key: str) -> list[str]:
    """Returns the fields to copy, since a search may want them for a million rows at once."""
    names, room = [], _COPIED_BYTES
    for name, field in schema.items():
        size = field.size * numpy_dtype(field.dtype).itemsize
        if name != key and not field.is_ragged and field.dtype not in STRINGS and 0 < size <= room:
            names.append(name)
            room -= size
    return names


def row_dtype(schema: Schema, names: list[str]) -> np.dtype:
    return np.dtype([(name, numpy_dtype(schema[name].dtype), schema[name].shape) for name in names])


def found_in(folder: str) -> About | None:
    """Returns what the index in a folder says of itself, or None if there is none."""
    if (text := storage.read_if_present(url := storage.join(folder, ABOUT))) is None:
        return None
    try:
        content = msgspec.json.decode(text, type=dict)
        if (content.get("format"), content.get("format_version")) != (_FORMAT, _FORMAT_VERSION):
            problem = "its format is not known"
        elif (about := msgspec.convert(content, About)).checksum != content.get("checksum"):
            problem = "it fails its checksum"
        else:
            return about
    except (msgspec.DecodeError, RecursionError) as error:
        problem = str(error)
    raise DatasetError(
        f"{url} does not describe an index that this release can read: {problem}. Restore it "
        "from a copy, upgrade tfshards, or build the index in another folder."
    )


def check_free(folder: str) -> None:
    """Refuses a folder that has no index, but has a file that writing one would replace."""
    for name in (_INDEX, _FIELDS):
        if storage.info(url := storage.join(folder, name)):
            raise DatasetError(f"{url} is in the way: no {ABOUT} lists it. Choose another folder.")


def write(folder: str, about: About, content: Content) -> None:
    faiss = import_faiss()
    # Neither file takes an older one's place until both have been written.
    with (
        storage.create(storage.join(folder, _FIELDS)) as fields_file,
        storage.create(storage.join(folder, _INDEX)) as index_file,
    ):
        fields, index = SummingFile(fields_file), SummingFile(index_file)
        fields.write(content.members.edges.astype("<i8").tobytes())
        fields.write(content.copies)
        faiss.write_index(content.faiss_index, faiss.PyCallbackIOWriter(index.write))
    checksums = {_INDEX: index.checksum, _FIELDS: fields.checksum}
    describe(folder, dataclasses.replace(about, crc32c=checksums))


def describe(folder: str, about: About) -> None:
    described = {"format": _FORMAT, "format_version": _FORMAT_VERSION, **vars(about)}
    described["checksum"] = about.checksum
    storage.write(storage.join(folder, ABOUT), (json.dumps(described, indent=1) + "\n").encode())


def read(folder: str, about: About) -> Content:
    faiss = import_faiss()
    # This comes first, since FAISS trusts every size that a file states.
    for name in (_INDEX, _FIELDS):
        url = storage.join(folder, name)
        if problem := verify.checksum_problem(url, about.crc32c[name]):
            raise DatasetError(f"{problem} {_REMEDY}")
    url = storage.join(folder, _INDEX)
    with storage.reporting(url), storage.open_file(url) as file:
        index = faiss.read_index(faiss.PyCallbackIOReader(file.read))
    fields, middle = memoryview(storage.read(storage.join(folder, _FIELDS))), 16 * about.runs
    return Content(index, Ranges(np.frombuffer(fields[:middle], "<i8")), fields[middle:])
