"""Telling from their names which split some files belong to, and taking the files of one."""

import collections
import itertools
import os
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple, NoReturn

from tfshards._base.errors import InputError, OptionError
from tfshards._inputs import hive, kinds
from tfshards._inputs.input_file import InputFile
from tfshards._inputs.skipped import Skipped

ALL = "all"
_NO_SPLIT = "files_of_no_split"
_EDGE = r"(?:(?<![A-Za-z])|(?![A-Za-z])|(?<=[a-z])(?=[A-Z]))"  # Of a word, in CamelCase too.
_WORDS = r"(train(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?|test(?:ing)?)(?:set|data)?"
_SPLIT = re.compile(f"(?=[tvdeTVDE]){_EDGE}(?i:{_WORDS}){_EDGE}")  # The first part is for speed.
_SPELLINGS = {"training": "train", "evaluation": "eval", "testing": "test"}
_SPELLINGS |= {"val": "validation", "valid": "validation"}
_CODE = re.compile(r"\.(pyi?|ipynb|[jt]sx?|[ch](pp)?|cc|cs|cu|go|rs|java|kt|rb|php|sh)$", re.I)
_ABOUT_CODE = re.compile(r"\.(md|rst|html?|ya?ml|toml|cfg|ini)$|requirements[^/]*\.txt$", re.I)
_TEXT = re.compile(r"\.(txt|text|raw|tokens)(\.\w+)?$", re.I)
_TESTS = ("test", "tests", "testing", "testdata")


class _Word(NamedTuple):
    """The split that the name of a file or a folder speaks of, and the letters around that word.

    A text's name that begins or ends with the word counts as having no other letters.
    """

    folder: str
    split: str
    rest: str


def _word_in(name: str, folder: str = "") -> _Word | None:
    """Finds the last word for a split in a name.

    >>> _word_in("pre-training.Valid-01.jpg"), _word_in("latest.txt")
    (_Word(folder='', split='validation', rest='pretraining'), None)
    """
    if not (matches := list(_SPLIT.finditer(name))):
        return None
    last = matches[-1]
    sides = name[: last.start()], name[last.end() :].partition(".")[0]
    before, after = ("".join(filter(str.isalpha, side)).lower() for side in sides)
    is_outer = _TEXT.search(name) and not (before and after)
    return _Word(folder, _spelled(last[1]), "" if is_outer else before + after)


def _spelled(split: str) -> str:
    return _SPELLINGS.get(split.lower(), split.lower())


def is_split(name: str) -> bool:
    return bool(_SPLIT.fullmatch(name))


def _steps(path: str) -> list[tuple[str, str]]:
    """Returns each name in a path, with the folder that it lies in."""
    names = path.split("/")
    return [(name, "/".join(names[:number])) for number, name in enumerate(names)]


def _words_in(path: str) -> list[_Word]:
    return list(filter(None, itertools.starmap(_word_in, _steps(path))))


def _is_source(path: str) -> bool:
    return bool(_CODE.search(path) or _ABOUT_CODE.search(path))


def _is_among_tests(path: str, trained: Collection[str]) -> bool:
    """Whether a file is in a `test/` folder that has no training split beside it."""
    return any(name.lower() in _TESTS and folder not in trained for name, folder in _steps(path))


class _Tree:
    """The paths within one input, by which each word is judged. The manual has the rule."""

    def __init__(self, paths: Collection[str]) -> None:
        named = list(filter(_SPLIT.search, paths))
        self._has_code = bool(named) and any(map(_CODE.search, paths))
        is_divided = all("/" in path and is_split(path.split("/")[0]) for path in paths)
        words = {path: _words_in(path) for path in named if is_divided or not _is_source(path)}
        trained = {word.folder for own in words.values() for word in own if word.split == "train"}
        self._words = {
            path: own
            for path, own in words.items()
            if not (self._has_code and _is_among_tests(path, trained))
        }
        self._all_have_words = len(self._words) == len(set(paths))
        self._alike = collections.defaultdict(set)
        for folder, split, rest in itertools.chain(*self._words.values()):
            self._alike[folder, rest].add(split)

    def word_of(self, path: str) -> _Word | None:
        """Returns the word that decides a file's split, if one does."""
        if not (words := self._words.get(path)):
            return None
        if paired := [word for word in words if len(self._alike[word.folder, word.rest]) > 1]:
            return next((word for word in paired if word.split != "train"), paired[0])
        if self._all_have_words:
            return words[-1]
        folder, _, name = path.rpartition("/")
        is_data = kinds.is_data(path) or (not self._has_code and is_split(_TEXT.sub("", name)))
        is_setting = self._has_code and path.endswith(".json")
        # A lone `train/` may be a class. Its files are training data either way.
        is_class = words[-1].split == "train" and words[-1].folder != folder
        # A lone `env=dev/` beside `env=prod/` is a column's value.
        own = path[len(words[-1].folder) :].lstrip("/").partition("/")[0]
        is_value = own != name and hive.is_partition(own) and "split" not in own.lower()
        return words[-1] if is_data and not (is_setting or is_class or is_value) else None


def splits_of(names: Sequence[str]) -> list[str]:
    """Returns the split of each file of one input, or nothing if the names show no split.

    >>> splits_of(["web/a.csv", "books/train.csv", "books/test.csv", "books/authors.csv"])
    ['train', 'train', 'test', 'files_of_no_split']
    """
    shared = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071  URLs are no paths.
    paths = [name[shared:] for name in names]
    words = list(map(_Tree(paths).word_of, paths))
    if not any(words):
        folder = _SPLIT.fullmatch(names[0][: shared - 1].rpartition("/")[2]) if shared else None
        return [_spelled(folder[1])] * len(names) if folder else []
    trained = {word.folder for word in words if word and word.split == "train"}

    def unnamed(path: str) -> str:
        return _NO_SPLIT if any(folder in trained for _, folder in _steps(path)) else "train"

    return [word.split if word else unnamed(path) for path, word in zip(paths, words, strict=True)]


def _held(splits: Collection[str]) -> list[str]:
    return sorted(set(splits) - {_NO_SPLIT})


def refuse_merging(place: str, splits: Sequence[str]) -> NoReturn:
    one = "train" if "train" in splits else splits[0]
    raise InputError(
        f"{place} holds the splits {', '.join(splits)}, which would be merged. Take one, as with "
        f"--split={one}, or merge them with --split=all. With --holdout, name the files instead."
    )


class Choice:
    """Takes the files of one split, or of `ALL`. With None, no folder may hold several.

    With `opens_archives`, the caller chooses among each archive's members with `in_archive`.
    """

    def __init__(
        self, split: str | None, skipped: Skipped, *, opens_archives: bool = False
    ) -> None:
        if not isinstance(split, str | None):
            raise OptionError(f"split must be the name of a split, or all; got {split!r}.")
        self._split = split and _spelled(split)
        self._skipped, self._opens_archives = skipped, opens_archives
        self._seen = set[str]()

    def among(self, files: list[InputFile], folder: str | None) -> list[InputFile]:
        """Returns the wanted files of one input. `folder` is its URL, if it is a folder."""
        if self._split == ALL:
            return files
        names = [file.name for file in files]
        splits = splits_of(names) or list(map(self._presumed, names))
        wanted = self._wanted(names, splits, folder)
        return [file for file, is_wanted in zip(files, wanted, strict=True) if is_wanted]

    def _presumed(self, name: str) -> str:
        if self._split and self._opens_archives and kinds.by_name(name).format in kinds.ARCHIVES:
            return self._split
        return "train"

    def in_archive(self, archive: str, names: Sequence[str]) -> set[str]:
        """Returns the wanted members of an archive, by the rule for a folder."""
        if self._split == ALL:
            return set(names)
        # The members of `val.zip` or `val/0.zip` need not name their split again.
        outer = {word.split for word in map(_word_in, archive.split("/")) if word}
        default = self._named_in(outer) or "train"
        wanted = self._wanted(names, splits_of(names) or [default] * len(names), archive)
        if names and not any(wanted):
            self._refuse_name(f"the names in {archive}")
        return {name for name, is_wanted in zip(names, wanted, strict=True) if is_wanted}

    def _wanted(self, names: Sequence[str], splits: list[str], place: str | None) -> list[bool]:
        self._seen.update(held := _held(splits))
        if self._split is None:
            if place and len(held) > 1:
                refuse_merging(place, held)
            return [True] * len(names)
        chosen = self._named_in(held)
        for name, split in zip(names, splits, strict=True):
            if split == _NO_SPLIT:
                self._skipped.add(_NO_SPLIT, example=name)
            elif split != chosen:
                self._skipped.add("files_of_other_splits")
        return [split == chosen for split in splits]

    def _named_in(self, splits: Collection[str]) -> str | None:
        """Returns what the wanted split is called among these, if it is there."""
        names = ("validation", "dev", "eval") if self._split == "validation" else (self._split,)
        return next((name for name in names if name in splits), None)

    def check(self, taken: Sequence[InputFile]) -> None:
        """Checks the files that were taken from all the inputs."""
        if self._split is None and len(held := _held(splits_of([f.name for f in taken]))) > 1:
            advice = f"The inputs hold {', '.join(held)}, which go into one dataset."
            self._skipped.note("merged_splits", len(held), f"{advice} --split takes one.")
        self.check_named(is_empty=not taken)

    def check_named(self, *, is_empty: bool = False) -> None:
        """Refuses a split that no input has. Inputs that name no split are training data."""
        if is_empty or not (self._split in (None, ALL, "train") or self._named_in(self._seen)):
            self._refuse_name("the inputs' names")

    def _refuse_name(self, names: str) -> NoReturn:
        if self._seen - {"train"}:
            shown = f"{', '.join(sorted(self._seen))}. Name one of those, or pass --split=all."
        else:
            shown = (
                "no such split. To make a validation split of them, pass --holdout too, such as "
                "--holdout=0.01."
            )
        raise OptionError(f"split is {self._split}, and {names} show {shown}")
