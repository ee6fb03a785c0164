"""A selection as a folder. `docs/format.md` describes it."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable

from tfshards._base.errors import DatasetError
from tfshards._base.words import without_secrets
from tfshards._format import layout, references
from tfshards._format.choice import Choice, Draws
from tfshards._format.manifest import (
    SELECTION_FORMAT,
    IsSelectionError,
    find_manifest,
    is_unfinished,
)
from tfshards._format.stored import Stored
from tfshards._storage import storage
from tfshards._storage.outages import ForbiddenError

_FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class _Saved:
    """The content of a selection's `manifest.json`. The parts of one split share a `family`."""

    format: str
    format_version: int
    description: str
    count: int
    path: str
    absolute_path: str
    version: int
    shards: int
    sha256: str
    samples: int
    splits: int
    members_sha256: str
    family: str | None = None

    @property
    def members(self) -> str:
        """The name of the file of ranges. A new one never replaces the one that is in use."""
        return f"selection-{self.members_sha256[:16]}.bin"

    @property
    def content(self) -> tuple[object, ...]:
        return self.sha256, self.members_sha256, self.samples, self.splits


def found_in(folder: str) -> _Saved | None:
    """Returns what the selection in a folder says, and refuses a folder in other use."""
    with contextlib.suppress(ForbiddenError):  # A folder shows only where it may be listed.
        if (details := storage.info(folder)) and details["type"] != "directory":
            raise DatasetError(f"{folder} is a file. A selection is saved as a folder.")
    try:
        if find_manifest(folder) or is_unfinished(folder):
            raise DatasetError(f"{folder} holds a dataset. Give the selection a folder of its own.")
    except IsSelectionError:
        return _described(folder)
    return None


def _described(folder: str) -> _Saved:
    import msgspec  # Imported late, since it would slow down `--help`.

    content = json.loads(storage.read(url := storage.join(folder, layout.MANIFEST)))
    if content.get("format_version") != _FORMAT_VERSION:
        raise DatasetError(f"{url} has a format version that is not known. Upgrade tfshards.")
    try:
        saved = msgspec.convert(content, _Saved)
    except msgspec.ValidationError as error:
        raise _damaged(url, error) from None
    if not saved.members_sha256.isalnum() or min(saved.shards, saved.samples, saved.splits) < 0:
        raise _damaged(url, "a value is impossible")
    return saved


def _damaged(url: str, reason: object) -> DatasetError:
    return DatasetError(
        f"{url} is damaged: {reason}. Restore it from a copy, or remove the selection's folder and "
        "make it again."
    )


def writer(
    folder: str, data: Stored, choice: Choice, overwrite: bool, family: str | None
) -> Callable[[], None]:
    """Checks that a selection may be saved in a folder, and returns the function that does it."""
    members, old = choice.to_bytes(), found_in(folder)
    saved = _Saved(
        SELECTION_FORMAT,
        _FORMAT_VERSION,
        choice.description,
        choice.numbers.count,
        references.relative_path(data.path, folder),
        without_secrets(data.path),
        data.version,
        choice.shards,
        references.content_digest(data.manifest, choice.shards),
        *choice.draws,
        hashlib.sha256(members).hexdigest(),
        family,
    )
    if old and old.content != saved.content and not overwrite:
        raise DatasetError(
            f"{folder} holds a different selection: {old.description:.200}. Choose another folder, "
            "or replace it with --overwrite (overwrite=True in Python)."
        )

    def write() -> None:
        storage.make_folder(folder)
        storage.write(storage.join(folder, saved.members), members)
        # The manifest goes last, so a folder always holds the old selection or the new one.
        text = json.dumps(vars(saved), indent=1) + "\n"
        storage.write(storage.join(folder, layout.MANIFEST), text.encode())
        if old and old.members != saved.members:
            storage.remove(storage.join(folder, old.members))

    return write


def family_in(folder: str) -> str | None:
    """Returns the family of the selection in a folder, or None if it holds anything else."""
    with contextlib.suppress(DatasetError):
        return saved.family if (saved := found_in(folder)) else None
    return None


def remove(folder: str) -> None:
    for name in (layout.MANIFEST, _described(folder).members):
        storage.remove(storage.join(folder, name))
    storage.remove_empty_folder(folder)


def read(folder: str) -> tuple[Stored, Choice]:
    """Reads a selection, and opens its dataset at the version that it was made from."""
    saved = _described(folder)
    reference = references.Reference(saved.path, saved.absolute_path, saved.shards, saved.sha256)
    data = reference.find(folder, "selection", layout.MANIFEST).first_version_with(saved.shards)
    data.is_pinned = True
    members = storage.read_if_present(url := storage.join(folder, saved.members))
    if members is None or hashlib.sha256(members).hexdigest() != saved.members_sha256:
        raise _damaged(url, "it is missing, or fails its checksum")
    draws = Draws(saved.samples, saved.splits)
    try:
        return data, Choice.from_bytes(members, data, saved.description, draws)
    except ValueError as error:
        raise _damaged(url, error) from None
