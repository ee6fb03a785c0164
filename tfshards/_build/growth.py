"""Appending to a finished dataset: which inputs are new, and the manifest afterwards."""

import collections
import dataclasses
import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any

from tfshards._base import log
from tfshards._base.errors import DatasetError, InputError, as_names
from tfshards._base.words import counted
from tfshards._build import commit
from tfshards._build.lock import locked
from tfshards._build.options import WriteOptions
from tfshards._build.recipe import inputs_digest
from tfshards._format import layout
from tfshards._format.dataset import Dataset
from tfshards._format.manifest import Manifest, find_manifest
from tfshards._format.recipe import Recipe
from tfshards._format.schema import Schema
from tfshards._format.stored import REMEDY, Stored
from tfshards._inputs.files import InputFile
from tfshards._inputs.skipped import Skipped
from tfshards._storage import storage

# An append must give these options the values that the dataset was written with.
_BINDING = (
    *("tokenizer_sha256", "bos_id", "eos_id", "special_tokens", "record_tokens", "store_as"),
    *("holdout", "split", "token_key", "samples_per_example", "preset", "tokenize"),
    *("chat_template_sha256", "template_vars", "train_on", "date", "seq_len"),
    "document_per_record",
)


class Base:
    """The dataset that a job adds to."""

    def __init__(self, data: Stored) -> None:
        self.path, self.manifest = data.path, data.manifest
        self._data, self._doubts = data, Skipped()

    @classmethod
    def of(cls, out_dir: str, options: WriteOptions, command: str) -> "Base | None":
        """Returns the dataset to append to, or None if there is none or `append` is off."""
        if not options.append:
            return None
        if commit.interrupted_commit(out_dir):
            with locked(out_dir):
                commit.complete_commit(out_dir)
        if not (manifest := find_manifest(out_dir)):
            return None
        if (made_by := manifest.recipe.get("command")) != command:
            raise DatasetError(
                f"{out_dir} was made by {made_by}, so {command} cannot tell which inputs it has. "
                "Write the new ones to another folder, and mix the two, or merge them with reshard."
            )
        (data := Stored(out_dir)).check_copyable()
        return cls(data)

    @functools.cached_property
    def known(self) -> list[InputFile] | None:
        """All the inputs of the dataset so far, or None if its manifest does not list them all."""
        found, first = list[InputFile](), self.manifest.recipe["inputs"]
        for part in range(len(self.manifest.first_shards)):
            if (name := layout.input_list(part)) in self.manifest.files:
                try:
                    found += (
                        InputFile(*each) for each in json.loads(storage.read(self._data.url(name)))
                    )
                except (ValueError, TypeError):
                    raise DatasetError(f"{self._data.url(name)} is damaged. {REMEDY}") from None
            elif not part and first.get("count", 0) > len(first.get("files", ())):
                return None
            elif not part:
                found += (InputFile(**each) for each in first.get("files", ()))
        return found

    def new_among(self, files: Sequence[InputFile]) -> list[InputFile]:
        """Returns the files that are not yet in the dataset. A pipe always counts as new."""
        if self.known is None:
            if inputs_digest(files) == self.manifest.recipe["inputs"].get("sha256"):
                return []
            raise DatasetError(
                f"{self.path} was written by version 0.1.0 from over 1,000 files, and lists only "
                "the first 1,000, so nothing shows which inputs are new. Write them to another "
                "folder and mix the two, or write it all again with --overwrite."
            )
        known = {file.url: file for file in self.known if file.size is not None}
        others = [file for file in files if not self._is_had(file, known.get(file.recorded().url))]
        named = {file.recorded().url for file in files}
        # Earlier inputs that were not named this time, by base name. They may have been moved.
        absent = collections.defaultdict(list)
        for file in (file for url, file in known.items() if others and url not in named):
            absent[storage.base_name(file.url)].append(file)
        return [f for f in others if not self._has_moved(f, absent[storage.base_name(f.url)])]

    def _is_had(self, file: InputFile, earlier: InputFile | None) -> bool:
        if earlier and (earlier.size, earlier.stamp) != (file.size, file.stamp):
            raise InputError(
                f"{file.name} has changed since it went into {self.path}, and an append only adds. "
                "Give new data a new name, or write the whole dataset again with --overwrite."
            )
        return earlier is not None

    def _has_moved(self, file: InputFile, namesakes: list[InputFile]) -> bool:
        for other in namesakes:
            if storage.real_url(other.url) == storage.real_url(file.url):
                return self._is_had(file, other)
        alike = [other for other in namesakes if other.size == file.size]
        if any(file.stamp == other.stamp != "" and not storage.info(other.url) for other in alike):
            return True
        for other in alike[:1]:
            advice = f"{file.name} has the name and size of {other.url}, which was read earlier."
            self._doubts.note("inputs_that_may_be_copies", 1, advice)
        return False

    def as_it_is(self) -> Dataset:
        log.info(
            f"{self.path} already has all these inputs, so there is nothing to do.", reuses=True
        )
        return Dataset(self.path)

    def check_options(self, recipe: Recipe) -> None:
        before, after = self.manifest.recipe["options"], recipe["options"]
        for name in (name for name in _BINDING if before.get(name) != after.get(name)):
            if name == "tokenizer_sha256":
                made_with = (self.manifest.tokenizer or {}).get("name", "no tokenizer")
                self._refuse(f"it was made with {made_with}, and this is another tokenizer")
            if name == "chat_template_sha256":
                self._refuse("it was made with another chat template")
            self._refuse(
                f"its {name} is {before.get(name)!r}, and this run has {after.get(name)!r}"
            )
        if (indexed := after.get("index_fields")) and set(indexed) != {*self.manifest.index_fields}:
            self._refuse(f"its index_fields are {self.manifest.index_fields}, and not {indexed}")

    def check_schema(self, schema: Schema) -> None:
        own = self.manifest.schema
        for name in (name for name in {**own, **schema} if own.get(name) != schema.get(name)):
            there, here = (
                f"{each[name]}, as {each[name].stored_as}," if name in each else "missing"
                for each in (own, schema)
            )
            self._refuse(f'the field "{name}" is {there} in its schema, and {here} in the new data')

    def _refuse(self, reason: str) -> None:
        raise InputError(f"Nothing can be appended to {self.path}: {reason}.")

    def grown_by(self, new: Manifest) -> Manifest:
        old = self.manifest
        kept, keeping = (as_names("keep", e.recipe["options"].get("keep")) for e in (old, new))
        dropped = [name for name in kept if name not in keeping]
        advice = f"The new origins lack {', '.join(dropped)}. Give each append the same --keep."
        self._doubts.note("fields_no_longer_kept", len(dropped), advice)
        doubts = self._doubts.report()
        self.check_schema(new.schema)
        if (old.tokenizer or {}).get("sha256") != (new.tokenizer or {}).get("sha256"):
            self._refuse("the new data has another tokenizer")
        for name, classes in old.class_names.items():
            if new.class_names.get(name) not in (None, classes):
                self._refuse(f'the field "{name}" has other classes in the new data')
        inputs = new.recipe["inputs"]
        about = {"first_shard": len(old.shards), "options": new.recipe["options"]}
        about |= {"count": inputs.get("count", 0), "size": inputs.get("size", 0)}
        noun = "token" if old.kind == "tokens" else "record"
        log.info(
            f"Appending {counted(new.totals()[f'num_{noun}s'], noun)} to {self.path}.", reuses=True
        )
        return dataclasses.replace(
            old,
            shards=old.shards + new.shards,
            # The BOS or EOS id stays in the manifest only if the old and new data agree on it.
            tokenizer=old.tokenizer and _shared(old.tokenizer, new.tokenizer or {}),
            vocab_size=old.vocab_size and max(old.vocab_size, new.vocab_size or 0),
            record_tokens=old.record_tokens if old.record_tokens == new.record_tokens else None,
            files=old.files | new.files,
            skipped=_summed([old.skipped, new.skipped]),
            noted=_summed([old.noted, new.noted, doubts["noted"]]),
            layouts=_summed([old.layouts, new.layouts]),
            lengths=new.lengths,
            warnings=list(dict.fromkeys(old.warnings + new.warnings + doubts["warnings"])),
            appends=[*old.appends, about | {"software": new.software}],
            original=old.first_checksum,
        )


def _shared(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return old | {end: None for end in ("bos_id", "eos_id") if old.get(end) != new.get(end)}


def _summed(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    return dict(sorted(sum(map(collections.Counter, counts), collections.Counter[str]()).items()))
