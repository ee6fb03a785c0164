"""Appending to a finished dataset: what must stay the same, and the manifest afterwards."""

import collections
import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from tfshards._base import log
from tfshards._base.errors import DatasetError, InputError
from tfshards._base.words import counted, in_words
from tfshards._build import commit
from tfshards._build.known_inputs import KnownInputs
from tfshards._build.lock import locked
from tfshards._build.options import WriteOptions
from tfshards._build.runner import Runner
from tfshards._format.classes import common_class_names
from tfshards._format.manifest import Manifest, find_manifest
from tfshards._format.schema import Schema
from tfshards._format.stored import Stored

_REMEDY = "Write the new data in the same way, or to another folder, and mix the two."


class Appending:
    """The dataset that a job adds to, with its `path`, its `manifest` and its `inputs`."""

    def __init__(self, data: Stored, runner: Runner) -> None:
        self.path, self.manifest = data.path, data.manifest
        self.inputs = KnownInputs(data, runner)

    @classmethod
    def of(cls, out_dir: str, options: WriteOptions, command: str) -> "Appending | None":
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

    def check_options(self, lasting: Mapping[str, Any]) -> None:
        """Refuses options that differ from those that the dataset was written with."""
        before = self.manifest.recipe["options"]
        for name, value in json.loads(json.dumps(lasting)).items():
            if before.get(name) == value:
                continue
            if name.endswith("_sha256"):
                self.refuse(f"it was made with another {in_words(name.removesuffix('_sha256'))}")
            self.refuse(f"its {name} is {before.get(name)!r}, and this run has {value!r}")

    def check_schema(self, schema: Schema) -> None:
        own = self.manifest.schema
        if name := next((n for n in {**own, **schema} if own.get(n) != schema.get(n)), None):
            there, here = (
                f"{each[name]}, as {each[name].stored_as}," if name in each else "missing"
                for each in (own, schema)
            )
            self.refuse(f'the field "{name}" is {there} in its schema, and {here} in the new data')

    def refuse(self, reason: str, remedy: str = _REMEDY) -> NoReturn:
        raise InputError(f"Nothing can be appended to {self.path}: {reason}. {remedy}")

    def grown_by(self, new: Manifest) -> Manifest:
        old = self.manifest
        self.check_schema(new.schema)
        if (old.tokenizer or {}).get("sha256") != (new.tokenizer or {}).get("sha256"):
            self.refuse("the new data has another tokenizer")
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
            mask_counts=_summed([old.mask_counts, new.mask_counts]),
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
