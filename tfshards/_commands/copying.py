"""What `reshard` and `pack` share: their inputs are datasets, and one of those may be `out_dir`."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

from tfshards._base.errors import OptionError
from tfshards._build import commit
from tfshards._build.growth import Base
from tfshards._build.job import Content, Job
from tfshards._build.lock import locked
from tfshards._build.options import WriteOptions
from tfshards._build.recipe import make_recipe
from tfshards._format import layout
from tfshards._format.classes import common_class_names
from tfshards._format.manifest import find_manifest
from tfshards._format.recipe import Recipe
from tfshards._format.redaction import redacted
from tfshards._format.same_tokenizer import check_same_tokenizer
from tfshards._format.stored import Stored
from tfshards._inputs.files import InputFile, Inputs, as_list, as_they_are, find_folders
from tfshards._inputs.repeats import Seen
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.splits import ALL
from tfshards._inputs.tfrecords import (
    RecordFile,
    check_finished,
    declared,
    find_record_files,
    is_dataset,
)
from tfshards._sources.datasets import Input
from tfshards._storage import storage

_APPEND = "#append-"


@dataclasses.dataclass
class Copying:
    """A command's inputs, opened.

    Attributes:
        opened: The inputs. For an append, only those that are new.
        files: The recipe's entry for each of those inputs.
        taken: What a later append compares its inputs with: the files, and the datasets' parts.
        base: The dataset that is appended to, if any.
        completed: If an interrupted commit was completed while the inputs were opened, the `_call`
            of its recipe. Otherwise None.
    """

    command: str
    out_dir: str
    opened: list[Input]
    files: list[InputFile]
    taken: list[InputFile]
    base: Base | None
    completed: Any

    @classmethod
    def of(
        cls,
        command: str,
        inputs: Inputs,
        out_dir: str,
        write: WriteOptions,
        skipped: Skipped,
        split: str | None = None,
    ) -> "Copying":
        completed = _complete_in_place(command, out_dir)
        opened = _opened(command, as_list(inputs), out_dir, skipped, split)
        base, parts = Base.of(out_dir, write, command), [p for e in opened for p in _parts(e)]
        if base:
            if any(_is_in(file.url, out_dir) for _, file in parts):
                raise OptionError(
                    f"{out_dir} cannot be appended to itself. Leave it out of the inputs."
                )
            parts = _new_parts(base, opened)
        taken = [file for _, file in parts]
        # The order of a shuffle depends on where its inputs begin.
        if base or command == "pack":
            return cls(command, out_dir, [part for part, _ in parts], taken, taken, base, completed)
        return cls(
            command, out_dir, opened, list(map(_fingerprint, opened)), taken, base, completed
        )

    @property
    def stored(self) -> list[Stored]:
        return [each for each in self.opened if isinstance(each, Stored)]

    @property
    def loose(self) -> list[RecordFile]:
        return [each for each in self.opened if isinstance(each, RecordFile)]

    @property
    def max_id(self) -> int | None:
        sizes = [each.manifest.vocab_size or 0 for each in self.stored]
        return max(sizes) - 1 if all(sizes) and not self.loose else None

    def tokenizer(self) -> tuple[dict[str, Any] | None, dict[str, Content]]:
        """Returns the manifest's entry for the tokenizer, and its file as `{name: content}`."""
        check_same_tokenizer({each.path: each.manifest.tokenizer for each in self.stored})
        abouts = [each.manifest.tokenizer or {} for each in self.stored]
        if self.loose or not all(abouts):
            return None, {}
        # An id is recorded as the BOS or EOS only if it frames the documents of all the datasets.
        ends = (end for end in ("bos_id", "eos_id") if len({each.get(end) for each in abouts}) > 1)
        name = abouts[0]["file"]
        return redacted(abouts[0]) | dict.fromkeys(ends), {
            name: storage.read(self.stored[0].url(name))
        }

    def class_names(self) -> dict[str, list[str]]:
        """Returns the inputs' class names, and refuses inputs that disagree about them."""
        named = {each.path: each.manifest.class_names for each in self.stored}
        return common_class_names(
            named | {f.file.name: declared(self.loose)[1] for f in self.loose[:1]}
        )

    def job(
        self, write: WriteOptions, settings: dict[str, Any], kept: dict[str, Content]
    ) -> Job | None:
        """Returns the job, or None if it is the one whose interrupted commit was just completed."""
        recipe = make_recipe(self.command, settings | write._recipe(), self.files)
        if self.completed == _call(recipe, self.out_dir):
            return None
        # An adopted shard can change while its manifest stays the same, so it is watched too.
        adopted = as_they_are([url for each in self.stored for url in each.places[1:]])
        watched = [each.file for each in self.loose] + adopted
        return Job(
            self.out_dir,
            write,
            recipe,
            files=kept,
            inputs=watched,
            base=self.base,
            taken=self.taken,
        )


def _complete_in_place(command: str, out_dir: str) -> Any:
    """Completes the interrupted commit of a job that read `out_dir`, and returns its `_call`.

    Such a job replaces its own input. The input cannot be opened until the commit is complete, and
    by then it is the job's result, so the job must not run on it again.
    """
    plan = commit.interrupted_commit(out_dir)
    recipe: Recipe = plan["manifest"]["recipe"] if plan else {}
    if recipe.get("command") != command:
        return None
    if not any(_is_in(file["url"], out_dir) for file in recipe["inputs"]["files"]):
        return None
    with locked(out_dir):
        commit.complete_commit(out_dir)
    return _call(recipe, out_dir)


def _call(recipe: Recipe, out_dir: str) -> Any:
    """Returns a recipe's options and its inputs outside `out_dir`.

    They identify a call both before and after the job has replaced its own input.
    """
    files = recipe["inputs"]["files"]
    return recipe["options"], [file for file in files if not _is_in(file["url"], out_dir)]


def _is_in(url: str, folder: str) -> bool:
    url = url.partition(_APPEND)[0]
    return storage.real_url(folder) in map(storage.real_url, (url, storage.parent(url)))


def _opened(
    command: str, paths: list[storage.PathLike], out_dir: str, skipped: Skipped, split: str | None
) -> list[Input]:
    """Opens the inputs, in order. One that is named again is left out."""
    opened, folders, files = list[Input](), set[tuple[str, int]](), Seen(skipped)
    found = [(path, _datasets_at(command, path, out_dir)) for path in paths]
    for is_files, group in itertools.groupby(found, lambda each: not each[1]):
        if is_files:
            loose = _files_at([path for path, _ in group], out_dir, skipped, split)
            opened += (each for each in loose if files.is_new(each.file))
            continue
        for data in (data for _, datasets in group for data in datasets):
            if split not in (None, ALL):
                raise OptionError(f"split is for files, and {data.path} is a dataset. Drop it.")
            if (data.real_path, data.version) in folders:
                skipped.add("repeated_datasets", example=data.path)
                continue
            data.check_sizes()
            folders.add((data.real_path, data.version))
            opened.append(data)
    return opened


def _datasets_at(command: str, path: storage.PathLike, out_dir: str) -> list[Stored]:
    """Returns the datasets that a path or a glob stands for, unless it stands for files."""
    if is_dataset(path):
        return [Stored(path)]
    if out_dir in (folders := find_folders(path)) and out_dir != storage.to_url(path):
        folders.remove(out_dir)
        _check_is_earlier_result(command, out_dir, path)
    return list(map(Stored, folders)) if all(map(is_dataset, folders)) else []


def _files_at(
    paths: list[storage.PathLike], out_dir: str, skipped: Skipped, split: str | None
) -> list[RecordFile]:
    # A glob may name the shards of another dataset, and then those are wanted.
    files = find_record_files(paths, skipped, out_dir, split)
    named = set(map(storage.to_url, paths))
    files = [e for e in files if e.file.url in named or not _is_output(e, out_dir)] or files
    check_finished([each.file.url for each in files])
    return files


def _new_parts(base: Base, opened: list[Input]) -> list[tuple[Input, InputFile]]:
    # Version 0.2.0 of `reshard` recorded whole datasets.
    stamps = {each.file.stamp for each in base.inputs.listed}
    unknown = (
        e for e in opened if isinstance(e, RecordFile) or _fingerprint(e).stamp not in stamps
    )
    parts = [part for each in unknown for part in _parts(each)]
    new = {
        *base.new_among([file for each, file in parts if isinstance(each, RecordFile)]),
        *base.inputs.new_by_stamp([file for each, file in parts if isinstance(each, Stored)]),
    }
    return [(each, file) for each, file in parts if file in new]


def _check_is_earlier_result(command: str, out_dir: str, pattern: storage.PathLike) -> None:
    """Refuses a glob that matches `out_dir`, unless that was made from the other matches."""
    if not (old := find_manifest(out_dir)):
        return
    sources = {file["url"] for file in old.recipe.get("inputs", {}).get("files", ())}
    if old.recipe.get("command") != command or not sources <= {*find_folders(pattern)} - {out_dir}:
        raise OptionError(
            f"{pattern} matches out_dir, {out_dir}, whose data would be lost. Name the inputs "
            "one by one, or choose another out_dir."
        )


def _is_output(each: RecordFile, out_dir: str) -> bool:
    url = each.file.url
    return storage.parent(url) == out_dir and layout.is_data_file(storage.base_name(url))


def _fingerprint(each: Input) -> InputFile:
    """Returns the recipe's entry for an input.

    A dataset is identified by a digest of its manifest, which has the checksums of all its data.
    """
    if isinstance(each, RecordFile):
        return each.file
    return InputFile(each.path, each.size, hashlib.sha256(each.manifest.to_bytes()).hexdigest())


def _parts(each: Input) -> Iterator[tuple[Input, InputFile]]:
    """Yields a dataset's first write and each of its appends as separate inputs.

    When the dataset grows, an append to its copy can then read only the new part.
    """
    if isinstance(each, RecordFile):
        yield each, each.file
        return
    bounds = [*each.manifest.first_shards, len(each.manifest.shards)]
    for number, shards in enumerate(map(range, bounds, bounds[1:])):
        part, name = each.part(shards), f"{each.path}{_APPEND}{number}" if number else each.path
        content = [(shard.size, shard.crc32c) for shard in part.manifest.shards]
        yield part, InputFile(name, part.size, hashlib.sha256(repr(content).encode()).hexdigest())
