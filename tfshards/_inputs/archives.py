"""The members of tar and zip archives. Nothing is extracted to disk."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from tfshards._base.errors import InputError
from tfshards._inputs.skipped import Skipped

_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError)
_ZIP_ERRORS = (NotImplementedError, RuntimeError, UnicodeError)  # Such as a missing password.

# A member's name, its size and its open file, which is None for a link.
_Entry = tuple[str, int, Any]


def members(format: str, raw: Any, archive: str, skipped: Skipped) -> Iterator[_Entry]:
    """Yields the regular files. Each can be read until the next one is asked for."""
    try:
        for name, size, file in _in_tar(raw) if format == "tar" else _in_zip(raw):
            parts = [part for part in name.split("/") if part not in (".", "..")]
            if any(part.startswith(".") or part == "__MACOSX" for part in parts):
                skipped.add("hidden_files")
            elif file is None:
                skipped.add("links_in_archives", example=f"{archive}:{name}")
            else:
                yield name, size, _Checked(file, archive)
    except (*_ERRORS, *_ZIP_ERRORS) as error:
        raise _damaged(archive, error) from None


class _Checked:
    """Wraps a member's file, so that an error in reading it becomes an `InputError`."""

    def __init__(self, file: Any, archive: str) -> None:
        self._file, self._archive = file, archive

    def read(self, size: int) -> bytes:
        try:
            return self._file.read(size)
        except _ERRORS as error:
            raise _damaged(self._archive, error) from None


def _damaged(archive: str, reason: object) -> InputError:
    return InputError(f"{archive} is cut short, or cannot be read: {reason}.")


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


def _in_tar(stream: Any) -> Iterator[_Entry]:
    options: Any = {"tarinfo": _StrictInfo, "bufsize": 1 << 16, "errors": "backslashreplace"}
    with tarfile.open(fileobj=stream, mode="r|", **options) as archive:
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if not entry.isdir():
                file = archive.extractfile(entry) if entry.isfile() else None
                yield entry.name.removeprefix("./"), entry.size, file
        for chunk in iter(lambda: archive.fileobj.read(1 << 16), b""):
            if chunk.strip(b"\0"):
                raise EOFError("more data follows its end")


def _in_zip(raw: BinaryIO) -> Iterator[_Entry]:
    with zipfile.ZipFile(raw) as archive:
        for entry in (entry for entry in archive.infolist() if not entry.is_dir()):
            with archive.open(entry) as file:
                is_link = entry.external_attr >> 28 == 0o12
                yield entry.filename, entry.file_size, None if is_link else file
