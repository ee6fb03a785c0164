"""A folder that TensorFlow Datasets wrote: its splits, its shards and its features."""

import dataclasses
import json
from typing import Any, NamedTuple

from tfshards._base.errors import InputError
from tfshards._format.schema import Schema
from tfshards._inputs.probing import optional
from tfshards._inputs.tfds_features import leaves_of
from tfshards._storage import storage

INFO, FEATURES = "dataset_info.json", "features.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_VARIABLES = ("DATASET", "SPLIT", "FILEFORMAT", "SHARD_INDEX", "NUM_SHARDS", "SHARD_X_OF_Y")


class Split(NamedTuple):
    """One split. `shards` maps each shard's URL to its number of records, and `size` is bytes."""

    shards: dict[str, int]
    size: int


@dataclasses.dataclass(frozen=True, eq=False)
class Folder:
    url: str
    splits: dict[str, Split]
    schema: Schema
    class_names: dict[str, list[str]]

    @classmethod
    def at(cls, url: str) -> "Folder | None":
        """Reads a TFDS folder's metadata, or returns None for any other folder.

        Hugging Face's folders have a `dataset_info.json` too, but its `splits` are not a list.
        """
        if (content := optional(storage.read_if_present, file := storage.join(url, INFO))) is None:
            return None
        try:
            info = json.loads(content)
            if not isinstance(info.get("splits"), list):
                return None
            if (kind := info.get("fileFormat", "tfrecord")) != "tfrecord":
                raise InputError(
                    f"{url} holds {kind} files. Have TFDS prepare it with file_format='tfrecord'."
                )
            splits = {each["name"]: _split(url, info["name"], each) for each in info["splits"]}
            content = optional(storage.read_if_present, file := storage.join(url, FEATURES))
            leaves = list(leaves_of(json.loads(content))) if content is not None else []
            class_names = {each.name: _names(url, each.labels) for each in leaves if each.labels}
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise InputError(f"{file} is damaged: {reason}. Restore it, or move it away.") from None
        schema = {leaf.name: leaf.field for leaf in sorted(leaves)}
        return cls(url, splits, schema, {k: names for k, names in class_names.items() if names})


def shard_name(template: str, dataset: str, split: str, number: int, count: int) -> str:
    """Fills in a template of TFDS.

    >>> shard_name(_TEMPLATE, "mnist", "test", 1, 2)
    'mnist-test.tfrecord-00001-of-00002'
    """
    index, total = (f"{each:0{max(len(str(count)), 5)}d}" for each in (number, count))
    values = (dataset, split, "tfrecord", index, total, f"{index}-of-{total}")
    return template.format_map(dict(zip(_VARIABLES, values, strict=True)))


def _split(url: str, dataset: str, about: dict[str, Any]) -> Split:
    lengths, template = about.get("shardLengths", []), about.get("filepathTemplate") or _TEMPLATE
    names = (
        shard_name(template, dataset, about["name"], n, len(lengths)) for n in range(len(lengths))
    )
    shards = {storage.resolve(url, name): int(n) for name, n in zip(names, lengths, strict=True)}
    return Split(shards, int(about.get("numBytes", 0)))


def _names(url: str, file: str) -> list[str]:
    content = storage.read_if_present(storage.join(url, file)) or b""
    lines = content.decode("utf-8-sig").removesuffix("\n").split("\n")
    return list(map(str.strip, lines)) if content.strip() else []
