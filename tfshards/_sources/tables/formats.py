"""Which of the inputs are tables."""

from collections.abc import Collection

from tfshards._base.errors import InputError
from tfshards._inputs import kinds
from tfshards._inputs.files import Inputs, find_groups
from tfshards._inputs.skipped import Skipped
from tfshards._sources.records import readers
from tfshards._sources.records.options import RecordOptions
from tfshards._sources.records.streams import KnownFile
from tfshards._storage import storage


def find_tables(
    inputs: Inputs,
    out_dir: str,
    options: RecordOptions,
    skipped: Skipped,
    split: str | None,
    formats: Collection[str] = kinds.TABLES,
) -> list[KnownFile]:
    """Returns the inputs that are tables.

    Scripts, notes and images that lie beside tables in a folder are skipped and counted.

    A pipe has the format `auto`.
    """
    tables = []
    for _, files, _ in find_groups(inputs, skipped, out_dir=out_dir, split=split):
        found = readers.identified(files, options)
        own = [known for known in found if known.format in formats]
        for known in (known for known in found if known.format not in formats):
            if not own or known.format not in ("text", "unknown", "image", "pdf"):
                raise _no_table(known)
            if kinds.by_name(known.file.name).format in kinds.TABLES:
                raise _no_table(known)
            skipped.add("other_files", example=known.file.name)
        tables += own
    readers.require_libraries(tables)
    if all(known.kind for known in tables):
        readers.warn_of_unused_flags({known.format for known in tables}, options)
    return tables


def _no_table(known: KnownFile) -> InputError:
    file, kind = known
    if kind is None:
        return InputError(f"A table is read twice, and {file.name} cannot be. Save it to a file.")
    if kind.format == "text" or (kind.format == "unknown" and _is_text(known)):
        return InputError(
            f"{file.name} is not named as a table. If it is one, pass --input_format=csv, tsv or "
            "jsonl. If it is plain text, `tfshards tokenize` takes it."
        )
    return InputError(kinds.describe(file.name, kind))


def _is_text(known: KnownFile) -> bool:
    assert known.kind is not None
    return bool(known.kind.compression) or kinds.is_text(storage.read(known.file.url, 0, 1 << 12))
