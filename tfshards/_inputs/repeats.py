"""Leaving out a file that one run would otherwise read twice."""

import functools
import os

from tfshards._base.errors import InputError
from tfshards._inputs import compression, content
from tfshards._inputs.input_file import InputFile
from tfshards._inputs.skipped import Skipped
from tfshards._storage import storage


class Seen:
    """The files that a run has met. `skipped` counts those that it meets again."""

    def __init__(self, skipped: Skipped) -> None:
        self._skipped, self._real_folder = skipped, functools.cache(storage.real_url)
        self._by_place = dict[str, list[InputFile]]()

    def is_new(self, file: InputFile) -> bool:
        """Whether a file is not one that was met before, nor a compressed copy of one."""
        folder = self._real_folder(storage.parent(file.url))
        place = storage.join(folder, storage.base_name(file.url))
        if file.size is not None and os.path.islink(place):
            place = storage.real_url(place)
        namesakes = self._by_place.setdefault(compression.without_ending(place), [])
        if first := next((each for each in namesakes if _is_same(each, file)), None):
            self._skipped.add("repeated_files", example=f"{file.name} is {first.name} again.")
            return False
        namesakes.append(file)
        return True


def _is_same(one: InputFile, other: InputFile) -> bool:
    if storage.real_url(one.url) == storage.real_url(other.url):
        return True
    if one.size is None or other.size is None:
        return False
    first, second = (content.scan(each, {}, in_full=True) for each in (one, other))
    is_alike = first.identity.start in second.starts or second.identity.start in first.starts
    if is_alike and first.identity != second.identity:
        raise InputError(
            f"{one.name} and {other.name} begin alike, and then differ. One may be cut short or "
            "out of date. Remove that one, or name the files to read."
        )
    return first.identity == second.identity
