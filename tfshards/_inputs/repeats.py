"""Leaving out a file that one run would otherwise read twice."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Collection, Sequence

from tfshards._base.errors import InputError
from tfshards._inputs import compression, content, kinds
from tfshards._inputs.content import Scan
from tfshards._inputs.input_file import InputFile
from tfshards._inputs.matching import data_members
from tfshards._inputs.skipped import Skipped
from tfshards._storage import storage

_Scanned = Callable[[Sequence[InputFile]], dict[InputFile, Scan]]


class Seen:
    """The files that a run has met. `skipped` counts those that it meets again.

    `no_links` has the URLs that are already known not to be symbolic links.
    """

    def __init__(self, skipped: Skipped, no_links: Collection[str] = ()) -> None:
        self._no_links = no_links
        self._skipped, self._real_folder = skipped, functools.cache(storage.real_url)
        self._by_place = dict[str, list[InputFile]]()

    def is_new(self, file: InputFile) -> bool:
        """Whether a file is not one that was met before, nor a compressed copy of one."""
        folder, _, name = file.url.rpartition("/")
        place = storage.join(self._real_folder(folder or "/"), name)
        if file.size is not None and file.url not in self._no_links and os.path.islink(place):
            place = storage.real_url(place)
        namesakes = self._by_place.setdefault(compression.without_ending(place), [])
        if namesakes and (first := next((e for e in namesakes if _is_same(e, file)), None)):
            self._skipped.add("repeated_files", example=f"{file.name} is {first.name} again.")
            return False
        namesakes.append(file)
        return True


def _is_same(one: InputFile, other: InputFile) -> bool:
    if storage.real_url(one.url) == storage.real_url(other.url):
        return True
    if one.size is None or other.size is None:
        return False
    first, second = (content.scan(each, {}, in_full=True).identity for each in (one, other))
    if first.whole == second.whole:
        return True
    for short, long in [(first, other), (second, one)]:
        if short.start in content.starts_of(content.head_of(long)[0]):
            raise _differ(one.name, other.name)
    return False


def _differ(one: str, other: str) -> InputError:
    return InputError(
        f"{one} and {other} begin alike, and then differ. One may be cut short or out of date. "
        "Remove that one, or name the files to read."
    )


def _is_archive(file: InputFile) -> bool:
    return bool(file.size) and kinds.by_name(file.name).format in kinds.ARCHIVES


def _without_repacked(
    files: Sequence[InputFile], scanned: _Scanned, skipped: Skipped
) -> list[InputFile]:
    """Leaves out an archive that is another in a second format, as `x.zip` is `x.tar.gz`."""
    namesakes, repeated = collections.defaultdict(list), set()
    for file in filter(_is_archive, files):
        namesakes[compression.without_ending(file.name).rpartition(".")[0]].append(file)
    scans = scanned([file for own in namesakes.values() if own[1:] for file in own])
    held = {f: {e.identity.whole for e in data_members(scan).values()} for f, scan in scans.items()}
    for own in namesakes.values():
        for first, second in itertools.combinations(own, 2):
            if held[first] and held[first] == held[second]:
                repeated.add(second)
                skipped.add("repeated_files", example=f"{second.name} is {first.name} again.")
            elif held[first] & held[second]:
                raise InputError(
                    f"{first.name} and {second.name} share some of their files. One may be out of "
                    "date. Remove that one, or unpack both into one folder."
                )
    return [file for file in files if file not in repeated]


def without_unpacked(
    files: Sequence[InputFile], scanned: _Scanned, skipped: Skipped
) -> list[InputFile]:
    """Leaves out an archive that lies unpacked among the files, or else its members that do."""
    if not any(map(_is_archive, files)):
        return list(files)
    files = _without_repacked(files, scanned, skipped)
    packed = set(filter(_is_archive, files))
    loose = {file.name: file for file in files if file.size and file not in packed}
    if not (packed and loose):
        return list(files)
    members = {file: data_members(scan) for file, scan in scanned(sorted(packed)).items()}
    names = {_plain_name(name) for own in members.values() for name in own}
    copies = collections.defaultdict(list)
    for file, scan in scanned([f for f in loose.values() if _plain_name(f.name) in names]).items():
        copies[_plain_name(file.name), scan.identity.whole].append(file)
    repeated = {}
    for archive, own in members.items():
        found = {name: copies[_plain_name(name), each.identity.whole] for name, each in own.items()}
        roots = {file.name.removesuffix(name) for name in found for file in found[name]}
        roots = {root for root in roots if root.endswith("/")}
        lacking = [name for name in found if not found[name]]
        # A file that equals a member by chance does not show where the archive was unpacked.
        if len(found) >= 2 * len(lacking):
            for root, name in itertools.product(roots, lacking):
                if root + name in loose:
                    raise _differ(f"{archive.name}:{name}", root + name)
        if own and not lacking:
            repeated[archive] = f"{archive.name} lies unpacked among the inputs."
        else:
            unpacked = (file for equal in found.values() for file in equal)
            repeated |= {file: f"{file.name} is in {archive.name} too." for file in unpacked}
    skipped.add("repeated_files", len(repeated), next(iter(repeated.values()), None))
    return [file for file in files if file not in repeated]


def _plain_name(path: str) -> str:
    return compression.without_ending(storage.base_name(path))
