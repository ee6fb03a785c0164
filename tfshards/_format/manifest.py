"""`manifest.json`: what a dataset holds, and how it was made."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from tfshards._base.errors import DatasetError, Error, check_choice, check_int
from tfshards._format import layout
from tfshards._format.marks import MARK_OF_KEY, PADDING_KEY, TARGETS_KEY
from tfshards._format.recipe import Recipe
from tfshards._format.schema import Field, Schema, parse_schema
from tfshards._storage import storage, stores
from tfshards._storage.outages import GaveUpError

FORMAT = "tfshards"
SELECTION_FORMAT = "tfshards-selection"
# The highest version. A dataset gets version 1 unless a reader of that version would misread it.
FORMAT_VERSION = 2

TOKEN_KEY = "text"
STARTS_KEY = "document_starts"
MAX_TOKEN_ID = 2**31 - 1
SHARD_TOKENS, RECORD_TOKENS = 1 << 24, 1 << 13  # The default sizes.

# A reader compares the bytes `MARK` of the manifest file to notice that a dataset was replaced.
# They lie within the checksum that the manifest had before any append, at `_MARK_IN_CHECKSUM`.
MARK, _MARK_IN_CHECKSUM = slice(64, 88), slice(3, 27)
HEAD_BYTES = 256  # An append changes these first bytes of the file, although it keeps `MARK`.

# The checksum covers these keys, which decide the values that are read. The other keys only say how
# the dataset was made.
_CHECKED = (
    *("kind", "schema", "shards", "token_key", "tokenizer", "vocab_size", "record_tokens"),
    *("adopted", "samples_per_record", "shared_fields", "index_fields", "files"),
)
# An append may change these keys, and then records their old values.
_SUMMARIES = (
    *("tokenizer", "vocab_size", "record_tokens", "class_names"),
    *("skipped", "noted", "warnings", "layouts", "mask_counts", "lengths", "splits"),
)
_COUNTS = ("records", "tokens", "documents", "targets", "padding")
_OPTIONAL = (
    *("index_fields", "warnings", "appends", "class_names"),
    *("layouts", "mask_counts", "lengths", "splits"),
)
EDITED = "fails its checksum, so it has been edited or damaged."
_REMEDY = "Give the out_dir of a tfshards command. `tfshards adopt` makes one of other TFRecords."


class IsSelectionError(DatasetError):
    """A folder holds a saved selection where a dataset was expected."""


@dataclasses.dataclass(frozen=True)
class Shard:
    """The manifest's entry for one TFRecord file. Counts that do not apply to the dataset are 0."""

    name: str
    size: int
    crc32c: str
    index: str
    records: int
    tokens: int = 0
    documents: int = 0
    targets: int = 0
    padding: int = 0

    def __post_init__(self) -> None:
        for name in ("size", *_COUNTS):
            if not 0 <= getattr(self, name) < 2**62:
                raise ValueError(f'"{name}" is {getattr(self, name)}')


@dataclasses.dataclass(frozen=True)
class Manifest:
    """A finished dataset. `docs/format.md` describes each attribute."""

    kind: str
    schema: Schema
    shards: list[Shard]
    token_key: str | None = None
    tokenizer: dict[str, Any] | None = None
    vocab_size: int | None = None
    record_tokens: int | None = None
    adopted: bool = False
    samples_per_record: int = 1
    shared_fields: list[str] = dataclasses.field(default_factory=list)
    index_fields: list[str] = dataclasses.field(default_factory=list)
    class_names: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    files: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    recipe: Recipe = dataclasses.field(default_factory=Recipe)
    skipped: dict[str, int] = dataclasses.field(default_factory=dict)
    noted: dict[str, int] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    layouts: dict[str, int] = dataclasses.field(default_factory=dict)
    mask_counts: dict[str, int] = dataclasses.field(default_factory=dict)
    lengths: dict[str, int] = dataclasses.field(default_factory=dict)
    splits: dict[str, int] = dataclasses.field(default_factory=dict)
    software: dict[str, str] = dataclasses.field(default_factory=dict)
    appends: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    checksum: str | None = None
    original: str | None = None
    # This has a key of its own, since readers of 0.2.0 work out `checksum` without it.
    names_checksum: str | None = None
    # The first `HEAD_BYTES` of the file that this manifest was read from.
    head: bytes = dataclasses.field(default=b"", compare=False)

    def __post_init__(self) -> None:
        _checked(vars(self))
        if self.kind == "tokens":
            check_choice("token_key", self.token_key, list(self.schema))
        encoded = (self.tokenizer or {}).get("fields") or ()
        for name in (*self.index_fields, *self.shared_fields, *encoded, *self.class_names):
            check_choice("An indexed, shared or tokenized field", name, list(self.schema))
        if self.kind == "tokens" and "int" not in self.schema[str(self.token_key)].dtype:
            raise ValueError("its tokens are no integers")
        if (firsts := self.first_shards) != sorted(firsts):
            raise ValueError("its appends are out of order")
        if self.kind == "rows" and self.token_key is not None:
            raise ValueError("it holds rows, and has a token_key")
        if self.is_packed and not (self.has_mask and self.record_tokens):
            raise ValueError("it holds packs, and has no record_tokens or no loss mask")

    @property
    def has_mask(self) -> bool:
        """Whether its records say which tokens are targets. A packed dataset's always do."""
        return self.kind == "tokens" and TARGETS_KEY in self.schema

    @property
    def is_packed(self) -> bool:
        """Whether each record is a pack: whole documents, padded to `record_tokens`."""
        return self.kind == "tokens" and PADDING_KEY in self.schema

    @property
    def pack_length(self) -> int | None:
        return self.record_tokens if self.is_packed else None

    def token_fields(self, key: str) -> Schema:
        """Returns the field `key` of the ids, and those of document starts, targets and padding."""
        names = (key, STARTS_KEY, *(MARK_OF_KEY if self.has_mask else ()))
        return {name: self.schema[name] for name in names if name in self.schema}

    @property
    def index_width(self) -> int:
        return 3 if self.kind == "tokens" else 1

    @property
    def first_shards(self) -> list[int]:
        """The number of the first shard of the first write, and of each append."""
        return [0, *(each["first_shard"] for each in self.appends)]

    @property
    def version(self) -> int:
        return len(self.appends) + 1

    def grown_from(self, old: "Manifest") -> "Manifest":
        """Returns a copy whose last append has what `at` needs to give `old` back."""
        before = {key: vars(old)[key] for key in _SUMMARIES if vars(old)[key] != vars(self)[key]}
        last = self.appends[-1] | {"before": before}
        return dataclasses.replace(self, appends=[*self.appends[:-1], last])

    def at(self, version: int) -> "Manifest":
        """Returns the manifest as it was at a version."""
        if version == self.version:
            return self
        stop, later = self.first_shards[version], range(version, self.version)
        added = {layout.origins_of(shard.index) for shard in self.shards[stop:]}
        added |= {*map(layout.field_index, later), *map(layout.input_list, later)}
        before: dict[str, Any] = {}
        for append in reversed(self.appends[version - 1 :]):
            before |= append.get("before") or {}
        earlier = dataclasses.replace(
            self,
            shards=self.shards[:stop],
            appends=self.appends[: version - 1],
            files={name: entry for name, entry in self.files.items() if name not in added},
            original=self.original if version > 1 else None,
            **{key: before[key] for key in _SUMMARIES if key in before},
        )
        return earlier._with_labels().sealed()

    def _with_labels(self) -> "Manifest":
        """Takes the `labels` of `import-files` as class names, which releases did not write."""
        options = self.appends[-1]["options"] if self.appends else self.recipe.get("options", {})
        if self.recipe.get("command") != "import-files" or not options.get("labels"):
            return self
        class_names = self.class_names | {"label": options["labels"]}
        return dataclasses.replace(self, class_names=class_names)

    @functools.cached_property
    def first_checksum(self) -> str:
        return str(self.original or self.checksum or self.sealed().checksum)

    @property
    def marks(self) -> tuple[bytes, bytes]:
        """The bytes at `MARK` in the file now, and after an append.

        The two are equal unless the manifest has no checksum yet.
        """
        return self.head[MARK], self.first_checksum[_MARK_IN_CHECKSUM].encode()

    def record_schema(self, schema: Schema) -> Schema:
        """Returns the fields as the records store them.

        If a record holds several rows, each field that they do not share gains a first axis.
        """
        if self.samples_per_record == 1:
            return schema
        packed = {
            name: dataclasses.replace(field, shape=(self.samples_per_record, *field.shape))
            for name, field in schema.items()
            if name not in self.shared_fields
        }
        return schema | packed

    @property
    def _counts(self) -> list[str]:
        """The counts of a `Shard` that apply to this dataset."""
        has_tokens = self.kind == "tokens"
        applies = {"records": True, "tokens": has_tokens, "documents": has_tokens}
        applies |= {"targets": self.has_mask, "padding": self.is_packed}
        return [name for name in applies if applies[name]]

    def totals(self) -> dict[str, int]:
        return {f"num_{name}": sum(getattr(s, name) for s in self.shards) for name in self._counts}

    def sealed(self) -> "Manifest":
        """Returns a copy whose checksum matches its content."""
        content = self.to_json()
        values = {key: content.get(key) for key in _CHECKED}
        values |= {"first_shards": self.first_shards} if self.appends else {}
        names = self._with_labels().class_names, [each.get("before") for each in self.appends]
        names_checksum = _sha256(names) if any(names) else None
        return dataclasses.replace(self, checksum=_sha256(values), names_checksum=names_checksum)

    @property
    def is_edited(self) -> bool:
        """Whether it fails a checksum that it has."""
        sealed = self.sealed()
        has_other_names = self.names_checksum not in (None, sealed.names_checksum)
        return has_other_names or self.checksum not in (None, sealed.checksum)

    def written_files(self) -> set[str]:
        """The files in the dataset's folder that tfshards wrote, besides the manifest."""
        names = {shard.index for shard in self.shards}
        if not self.adopted:
            names.update(shard.name for shard in self.shards)
        return {*filter(layout.is_data_file, names), *filter(layout.is_plain_name, self.files)}

    @property
    def format_version(self) -> int:
        """The lowest format version whose readers can read this dataset.

        Version 1 has no loss masks, no foreign encodings and only one file of the field index.
        """
        is_foreign = any(field._is_foreign for field in self.schema.values())
        return 2 if self.has_mask or is_foreign or (self.appends and self.index_fields) else 1

    def to_json(self) -> dict[str, Any]:
        shard_keys = ["name", "size", "crc32c", "index", *self._counts]
        left_out = ["checksum", "original", "head", "first_checksum", "kind", "schema", "shards"]
        left_out += [name for name in _OPTIONAL if not getattr(self, name)]
        if not self.adopted:
            left_out += ["adopted", "samples_per_record", "shared_fields"]
        rest = {k: v for k, v in vars(self).items() if v is not None and k not in left_out}
        return {
            "format": FORMAT,
            "format_version": self.format_version,
            **({"original": self.original} if self.original else {}),
            **({"checksum": self.checksum} if self.checksum else {}),
            "kind": self.kind,
            **self.totals(),
            "schema": {
                name: {**vars(field), "shape": list(field.shape)}
                for name, field in self.schema.items()
            },
            **rest,
            "shards": [{key: getattr(shard, key) for key in shard_keys} for shard in self.shards],
        }

    def to_bytes(self) -> bytes:
        return json.dumps(self.to_json(), indent=1).encode() + b"\n"

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Manifest":
        """Builds a manifest from parsed JSON, and ignores keys that this version does not know."""
        known = {f.name: content[f.name] for f in dataclasses.fields(cls) if f.name in content}
        known |= {"head": b"", "schema": parse_schema(content["schema"])}
        known["shards"] = _checked(known).shards
        manifest = cls(**known)._with_labels()
        for key, total in manifest.totals().items():
            if content[key] != total:
                raise ValueError(f'"{key}" is {content[key]}, but its shards add up to {total}')
        return manifest


def _sha256(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _checked(values: dict[str, Any]) -> Any:
    from tfshards._format import shapes  # Imported late, since msgspec would slow down `--help`.

    return shapes.checked(values, Manifest)


def token_schema(store_as: str, max_id: int, span_keys: Sequence[str] = ()) -> Schema:
    """The schema of a token dataset whose ids go up to `max_id`."""
    raw = "raw:uint16" if max_id < 2**16 else "raw:uint32"
    return {
        TOKEN_KEY: Field("int32", (-1,), raw if store_as == "bytes" else "int64_list"),
        **dict.fromkeys([STARTS_KEY, *span_keys], Field("int32", (-1,))),
    }


def find_manifest(folder: str) -> Manifest | None:
    """Returns a folder's manifest, or None if it has no `manifest.json`.

    It may fail its checksum. To read the data, use `load_manifest`.
    """
    if stores.is_web(folder) and "?" in folder:  # Such a link is to one file.
        return None
    url = storage.join(folder, layout.MANIFEST)
    data = storage.read_if_present(url)
    if data is None or (not data and is_unfinished(folder)):
        return None
    try:
        content = json.loads(data)
        if isinstance(content, dict) and content.get("format") == SELECTION_FORMAT:
            raise IsSelectionError(
                f"{folder} is a saved selection, and no dataset. Choose another folder, or make "
                "a dataset of it with `tfshards reshard`."
            )
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise DatasetError(f"{url} was not written by tfshards. Choose another folder.")
        if check_int("format_version", content["format_version"], 1) > FORMAT_VERSION:
            raise DatasetError(
                f"{url} has format version {content['format_version']}, and this tfshards reads "
                f"up to version {FORMAT_VERSION}. Upgrade tfshards."
            )
        return dataclasses.replace(Manifest.from_json(content), head=data[:HEAD_BYTES])
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise DatasetError(
            f"{url} is damaged, or was not written by tfshards: {reason}. "
            "Restore it from a copy, or write the dataset to another folder."
        ) from None


def has_manifest(folder: str) -> bool:
    """Whether a path has a readable manifest.

    An error counts as no, since the path may be a file, and a store may then deny the request.
    """
    try:
        return find_manifest(folder) is not None
    except IsSelectionError:
        return True
    except GaveUpError:
        raise
    except Error:
        return False


def load_manifest(folder: str) -> Manifest:
    """Returns a dataset's manifest, or says why the folder is not a sound dataset."""
    if manifest := find_manifest(folder):
        if manifest.is_edited:
            raise DatasetError(
                f"{storage.join(folder, layout.MANIFEST)} {EDITED} Restore it from a copy, or "
                "write the dataset again with --overwrite."
            )
        return manifest
    if is_unfinished(folder):
        raise DatasetError(
            f"{folder} is an unfinished dataset. Run the command that began it again to finish it."
        )
    details = storage.info(folder)
    if details is None or details["type"] != "directory":
        raise DatasetError(f"{folder} {'is no folder' if details else 'does not exist'}. {_REMEDY}")
    raise DatasetError(f"{folder} is not a dataset: it has no {layout.MANIFEST}. {_REMEDY}")


def is_unfinished(folder: str) -> bool:
    job = storage.info(storage.join(folder, layout.WORK, layout.JOB))
    return bool(job and job["size"])
