"""Telling from their names which split some files belong to, and taking the files of one."""

import collections
import os
import re
from collections.abc import Sequence
from typing import NoReturn

from tfshards._base.errors import InputError, OptionError
from tfshards._inputs.input_file import InputFile
from tfshards._inputs.skipped import Skipped

ALL = "all"
_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?)(?![a-z])", re.IGNORECASE
)
_SPELLINGS = {"training": "train", "val": "validation", "valid": "validation", "testing": "test"}
# In `train.py` and `test/test_io.c`, those words name no split.
_CODE = re.compile(
    r"\.(py|pyi|ipynb|[jt]sx?|[ch](pp)?|cc|cu|go|rs|java|kt|rb|sh|ya?ml|toml|cfg|ini|rst)$", re.I
)


def split_named(name: str) -> str | None:
    """Returns the split that a relative path names first.

    >>> split_named("data/wiki.Valid.txt"), split_named("latest/a.txt")
    ('validation', None)
    """
    match = _SPLIT.search(name)
    return match and _SPELLINGS.get(match[1].lower(), match[1].lower())


def is_split(name: str) -> bool:
    return bool(_SPLIT.fullmatch(name))


def by_split(files: Sequence[InputFile]) -> dict[str, list[InputFile]]:
    """Returns the files of each split, or nothing unless most files or most bytes are in one."""
    names = [file.name for file in files]
    shared = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071  URLs are no paths.
    paths = [name[shared:] for name in names]
    is_divided = all(is_split(path.partition("/")[0]) for path in paths)
    found = collections.defaultdict(list)
    for file, path in zip(files, paths, strict=True):
        if (split := split_named(path)) and (is_divided or not _CODE.search(path)):
            found[split].append(file)
    named = [file for own in found.values() for file in own]
    is_most = 2 * len(named) > len(files) or 2 * _size(named) > _size(files)
    return dict(sorted(found.items())) if is_most else {}


def _size(files: Sequence[InputFile]) -> int:
    return sum(file.size or 0 for file in files)


def refuse_merging(folder: str, splits: Sequence[str]) -> NoReturn:
    one = "train" if "train" in splits else splits[0]
    raise InputError(
        f"{folder} holds the splits {', '.join(splits)}, which would be merged. Take one, as with "
        f"--split={one}, or merge them with --split=all. With --holdout, name the files instead."
    )


class Choice:
    """Takes the files of one split, or of `ALL`. With None, no folder may hold several."""

    def __init__(self, split: str | None, skipped: Skipped) -> None:
        if not isinstance(split, str | None):
            raise OptionError(f"split must be the name of a split, or all; got {split!r}.")
        self._split = split and _SPELLINGS.get(split.lower(), split.lower())
        self._skipped, self._seen = skipped, set[str]()

    def among(self, files: list[InputFile], folder: str | None) -> list[InputFile]:
        """Returns the wanted files of one input. `folder` is its URL, if it is a folder."""
        found = {} if self._split == ALL else by_split(files)
        self._seen.update(found)
        if self._split is None and folder and "train" in found and len(found) > 1:
            refuse_merging(folder, list(found))
        if self._split is None or not found:
            return files
        own = found.get(self._split, [])
        self._skipped.add("files_of_other_splits", len(files) - len(own))
        return own

    def check(self, taken: Sequence[InputFile]) -> None:
        """Checks the files that were taken from all the inputs."""
        if self._split is None and len(found := by_split(taken)) > 1:
            advice = f"The inputs hold {', '.join(found)}, which go into one dataset."
            self._skipped.note("merged_splits", len(found), f"{advice} --split takes one.")
        self.check_named(is_empty=not taken)

    def check_named(self, *, is_empty: bool = False) -> None:
        """Refuses a split that no input has. Inputs that name no split are training data."""
        if is_empty or self._split not in (None, ALL, "train", *self._seen):
            raise OptionError(
                f"split is {self._split}, and the inputs' names show "
                f"{', '.join(sorted(self._seen)) or 'no split'}. To make a validation split of "
                "them, pass --holdout too, such as --holdout=0.01."
            )
