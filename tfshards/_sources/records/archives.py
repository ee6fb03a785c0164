"""The members of tar and zip archives, as streams. Nothing is extracted to disk."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from tfshards._base.errors import InputError
from tfshards._sources.records.reading import Reading
from tfshards._sources.records.streams import Stream

_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError)
_ZIP_ERRORS = (NotImplementedError, RuntimeError, UnicodeError)  # Such as a missing password.


class Member(NamedTuple):
    """A regular file in an archive. Its stream is good until the next member is asked for."""

    name: str
    size: int
    stream: Stream


class _Checked:
    """Wraps a member's file, so that an error in reading it becomes an `InputError`."""

    def __init__(self, file: Any, reading: Reading) -> None:
        self._file, self._reading = file, reading

    def read(self, size: int) -> bytes:
        try:
            return self._file.read(size)
        except _ERRORS as error:
            raise _damaged(self._reading, error) from None


def _damaged(reading: Reading, reason: object) -> InputError:
    return InputError(f"{reading.name} is cut short, or cannot be read: {reason}.")


def _is_shown(name: str, reading: Reading) -> bool:
    parts = [part for part in name.split("/") if part not in (".", "..")]
    is_hidden = any(part.startswith(".") or part == "__MACOSX" for part in parts)
    reading.skipped.add("hidden_files", is_hidden)
    return not is_hidden


class _StrictInfo(tarfile.TarInfo):
    """Raises an error for a damaged or missing header, which `tarfile` takes for the end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # The zeros that end every archive.
                raise
            raise EOFError(error) from None


def tar_members(stream: Stream, reading: Reading) -> Iterator[Member]:
    try:
        options: Any = {"tarinfo": _StrictInfo, "bufsize": 1 << 16, "errors": "backslashreplace"}
        with tarfile.open(fileobj=stream, mode="r|", **options) as archive:
            while entry := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                if entry.isdir() or not _is_shown(entry.name, reading):
                    continue
                if not entry.isfile():
                    reading.skipped.add("links_in_archives", example=f"{reading.name}:{entry.name}")
                    continue
                file = _Checked(archive.extractfile(entry), reading)
                yield Member(entry.name.removeprefix("./"), entry.size, Stream(file))
            for chunk in iter(lambda: archive.fileobj.read(1 << 16), b""):
                if chunk.strip(b"\0"):
                    raise EOFError("more data follows its end")
    except _ERRORS as error:
        raise _damaged(reading, error) from None


def zip_members(raw: BinaryIO, reading: Reading) -> Iterator[Member]:
    try:
        with zipfile.ZipFile(raw) as archive:
            for entry in archive.infolist():
                if entry.is_dir() or not _is_shown(entry.filename, reading):
                    continue
                if entry.external_attr >> 28 == 0o12:
                    place = f"{reading.name}:{entry.filename}"
                    reading.skipped.add("links_in_archives", example=place)
                    continue
                with archive.open(entry) as file:
                    yield Member(entry.filename, entry.file_size, Stream(_Checked(file, reading)))
    except (*_ERRORS, *_ZIP_ERRORS) as error:
        raise _damaged(reading, error) from None
