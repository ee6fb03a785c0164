"""What `reshard` and `pack` share: their inputs are datasets, and one of those may be `out_dir`."""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

from tfshards._base.errors import InputError, OptionError
from tfshards._build import commit
from tfshards._build.growth import Base
from tfshards._build.job import Content, Job
from tfshards._build.lock import locked
from tfshards._build.options import WriteOptions
from tfshards._build.recipe import make_recipe
from tfshards._format import layout
from tfshards._format.manifest import find_manifest
from tfshards._format.recipe import Recipe
from tfshards._format.same_tokenizer import check_same_tokenizer
from tfshards._format.stored import Stored
from tfshards._inputs.files import InputFile, Inputs, as_list, as_they_are, find_folders
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.tfrecords import (
    RecordFile,
    check_finished,
    declared,
    find_record_files,
    is_dataset,
    tfds_splits,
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
        base: The dataset that is appended to, if any.
        completed: If an interrupted commit was completed while the inputs were opened, the `_call`
            of its recipe. Otherwise None.
    """

    command: str
    out_dir: str
    opened: list[Input]
    files: list[InputFile]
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
        opened = [
            e for path in as_list(inputs) for e in _open(command, path, out_dir, skipped, split)
        ]
        files = list(map(_fingerprint, opened))
        if command == "pack":  # The recipes of `reshard` have always listed whole datasets.
            parts = [part for each in opened for part in _parts(each)]
            opened, files = [part for part, _ in parts], [file for _, file in parts]
        if base := Base.of(out_dir, write, command):
            if any(_is_in(file.url, out_dir) for file in files):
                raise OptionError(
                    f"{out_dir} cannot be appended to itself. Leave it out of the inputs."
                )
            new = set(base.new_among(files))
            opened = [each for each, file in zip(opened, files, strict=True) if file in new]
            files = [file for file in files if file in new]
        return cls(command, out_dir, opened, files, base, completed)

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
        return abouts[0] | dict.fromkeys(ends), {name: storage.read(self.stored[0].url(name))}

    def class_names(self) -> dict[str, list[str]]:
        """Returns the inputs' class names, and refuses inputs that disagree about them."""
        found = declared(self.loose)[1].copy()
        for data in self.stored:
            for name, names in data.manifest.class_names.items():
                if found.setdefault(name, names) != names:
                    raise InputError(
                        f'{data.path} has other classes in "{name}" than another input.'
                    )
        return found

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
            taken=self.files,
            tfds_splits=tfds_splits(self.loose),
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


def _open(
    command: str, path: storage.PathLike, out_dir: str, skipped: Skipped, split: str | None
) -> Sequence[Input]:
    if split is not None:
        return find_record_files(path, skipped, out_dir, split)
    folders = [storage.to_url(path)] if is_dataset(path) else find_folders(path)
    if out_dir in folders and out_dir != storage.to_url(path):
        folders.remove(out_dir)
        _check_is_earlier_result(command, out_dir, path)
    if not folders or not all(map(is_dataset, folders)):
        # A glob may name the shards of another dataset, and then those are wanted.
        files = find_record_files(path, skipped, out_dir)
        files = [each for each in files if not _is_output(each, out_dir)] or files
        check_finished([each.file.url for each in files])
        return files
    opened = [Stored(folder) for folder in folders]
    for each in opened:
        each.check_copyable()
    return opened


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
        part, name = each.part(shards), each.path + f"{_APPEND}{number}" * bool(number)
        content = [(shard.size, shard.crc32c) for shard in part.manifest.shards]
        yield part, InputFile(name, part.size, hashlib.sha256(repr(content).encode()).hexdigest())
