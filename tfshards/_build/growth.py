"""Appending to a finished dataset: what must stay the same, and the manifest afterwards."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from tfshards._base import log
from tfshards._base.errors import DatasetError, InputError, as_names
from tfshards._base.words import counted
from tfshards._build import commit
from tfshards._build.known_inputs import KnownInputs
from tfshards._build.lock import locked
from tfshards._build.options import WriteOptions
from tfshards._build.runner import Runner
from tfshards._format.classes import common_class_names
from tfshards._format.dataset import Dataset
from tfshards._format.manifest import Manifest, find_manifest
from tfshards._format.recipe import Recipe
from tfshards._format.schema import Schema
from tfshards._format.stored import Stored
from tfshards._inputs.files import InputFile

# An append must give these options the values that the dataset was written with.
_BINDING = (
    *("tokenizer_sha256", "bos_id", "eos_id", "special_tokens", "record_tokens", "store_as"),
    *("holdout", "split", "token_key", "samples_per_example", "preset", "tokenize"),
    *("chat_template_sha256", "template_vars", "train_on", "date", "seq_len"),
    *("document_per_record", "holdout_key", "text_key", "separator"),
)


class Base:
    """The dataset that a job adds to."""

    def __init__(self, data: Stored, runner: Runner) -> None:
        self.path, self.manifest = data.path, data.manifest
        self.inputs = KnownInputs(data, runner)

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
        (data := Stored(out_dir)).check_sizes()
        return cls(data, Runner(options, out_dir))

    def new_among(self, files: Sequence[InputFile]) -> list[InputFile]:
        return self.inputs.new_among(files)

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
            if name == "holdout_key" and name not in before:
                self._refuse(
                    "its holdout follows the rule of version 0.2.0, so new data could land in the "
                    "wrong split. Write both splits again"
                )
            self._refuse(
                f"its {name} is {before.get(name)!r}, and this run has {after.get(name)!r}"
            )
        writes = [self.manifest.recipe, *self.manifest.appends]
        kept = as_names("keep", [each["options"].get("keep", "") for each in writes])
        if not set(kept) <= set(as_names("keep", after.get("keep"))):
            self._refuse(f"its documents keep more fields. Pass --keep={','.join(kept)}")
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
        self.check_schema(new.schema)
        if (old.tokenizer or {}).get("sha256") != (new.tokenizer or {}).get("sha256"):
            self._refuse("the new data has another tokenizer")
        classes = common_class_names({self.path: old.class_names, "the new data": new.class_names})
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
            noted=_summed([old.noted, new.noted]),
            layouts=_summed([old.layouts, new.layouts]),
            splits=_summed([old.splits, new.splits]),
            class_names=classes,
            lengths=new.lengths,
            warnings=list(dict.fromkeys(old.warnings + new.warnings)),
            appends=[*old.appends, about | {"software": new.software}],
            original=old.first_checksum,
        ).grown_from(old)


def _shared(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return old | {end: None for end in ("bos_id", "eos_id") if old.get(end) != new.get(end)}


def _summed(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    return dict(sorted(sum(map(collections.Counter, counts), collections.Counter[str]()).items()))
