"""Looking up a plan's source by whatever the user calls it."""

import os
from typing import Any, cast

from tfshards._base.words import without_secrets
from tfshards._format.choice import Choice
from tfshards._format.selection import Selection, is_selection, resolved
from tfshards._order.blocks import Entry
from tfshards._storage import storage


def key_of(entry: Entry) -> str:
    return str(entry._replace(name=without_secrets(entry.name)))


def as_selection(given: Any) -> Selection | None:
    """Returns a selection, or opens a saved one. For anything else it returns None."""
    if isinstance(given, str | os.PathLike | Selection) and is_selection(given):
        return cast(Selection, resolved(given))
    return None


class ByDataset(dict[str, Any]):
    """A dict keyed by `key_of`. Any spelling of a path, or the selection, finds the same entry."""

    def at(self, path: Any) -> Any:
        if not isinstance(path, str | os.PathLike):
            return None
        return next((value for key, value in self.items() if _is_same(key, path)), None)

    def __missing__(self, dataset: Any) -> Any:
        if (value := self.at(dataset)) is not None:
            return value
        if (selection := as_selection(dataset)) is not None:
            where = selection._where
            # Equal selections may have been described in other words.
            end = where.mark if isinstance(where, Choice) else f" where {where}"
            for key, value in self.items():
                if key.endswith(end) and _is_same(key.partition(" where ")[0], selection.path):
                    return value
        raise KeyError(dataset)

    def __contains__(self, dataset: object) -> bool:
        return self.get(dataset) is not None

    def get(self, dataset: Any, default: Any = None) -> Any:
        try:
            return self[dataset]
        except KeyError:
            return default


def _is_same(key: str, path: storage.PathLike) -> bool:
    return storage.real_url(key) == without_secrets(storage.real_url(storage.to_url(path)))
