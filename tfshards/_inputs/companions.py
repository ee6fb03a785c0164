"""Recognizes companions: the READMEs, licences and markers that come with data."""

import re
from collections.abc import Callable, Sequence

from tfshards._inputs import kinds
from tfshards._storage import storage

_MARKER = re.compile(r"_(SUCCESS|(committed|started)_\w+|(common_)?metadata)")
_CARD = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation)([-_][a-z0-9.-]+)?(\.(md|txt|rst|cff))?"
    r"|(dataset_(infos?|dict)|state|features|croissant)\.json|(md5|sha\d+)sums(\.txt)?",
    re.IGNORECASE,
)
_HUB_CARD = re.compile(
    rb"(\xef\xbb\xbf)?---\r?\n(.*\n)*?(dataset_info|configs|task_categories|size_categories):"
)


def _is_card(name: str) -> bool:
    """Whether a name is that of a README, a licence or a file of metadata.

    Numbered names such as `license_000123.jpg` and `notice_17.txt` are data.
    """
    match = _CARD.fullmatch(name)
    return bool(match and (not match[2] or match[1].isupper()))


def may_be_companion(url: str) -> bool:
    name = storage.base_name(url)
    return _is_card(name) or bool(_MARKER.fullmatch(name))


def find_companions(
    files: Sequence[tuple[str, int]], read_start: Callable[[str], bytes] | None
) -> set[str]:
    """Returns the companions among the files of a folder, glob or archive, given names and sizes.

    `read_start` is given if plain text counts as data. If most of the other files are plain text,
    such as source code, then READMEs and licences are data too, except for a Hugging Face dataset
    card.
    """
    names = {url: storage.base_name(url) for url, _ in files}
    markers = {url for url, name in names.items() if name[:1] == "_" and _MARKER.fullmatch(name)}
    cards = {url for url, name in names.items() if _is_card(name)}
    if cards and read_start:
        rest = [(url, size) for url, size in files if url not in cards and url not in markers]
        text = sum(size for url, size in rest if _may_be_text(url))
        if 2 * text > sum(size for _, size in rest):
            readmes = (url for url in cards if names[url] == "README.md")
            cards = {url for url in readmes if _HUB_CARD.match(read_start(url))}
    return set() if len(cards | markers) == len(names) else cards | markers


def _may_be_text(url: str) -> bool:
    is_known = kinds.by_name(url).format not in ("text", "unknown")
    return not is_known and not re.search(r"\.(tfrec|wet|warc)", storage.base_name(url).lower())
