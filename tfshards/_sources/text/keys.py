"""Saying what to do about a record that lacks the key of its text."""

import shlex
from collections.abc import Iterator
from typing import Any

from tfshards._flow.bad_rows import BadRowError
from tfshards._sources.records.conversations import has_layout

_USUAL_KEYS = ("text", "content", "body", "document", "raw_content", "code")


class OtherCommandError(BadRowError):
    """A row is for another command. Skipping it is not advised, since the others will be too."""

    advises_skipping = False


def missing_key(key: str, kind: str, holds_text: dict[str, bool]) -> BadRowError:
    """Returns the error for a record or table that lacks the text key, with a likely remedy.

    `holds_text` maps each name that was found to whether its value is text.
    """
    found = ", ".join(ascii(name[:40])[1:-1] for name in sorted(holds_text)[:12]) or "none"
    problem = f'no "{key}" {kind} (found: {found})'
    if has_layout(holds_text) and key.lower() not in map(str.lower, holds_text):
        remedy = "This looks like a conversation, which `tfshards tokenize-chat` takes."
        return OtherCommandError(problem, remedy)
    if texts := list(filter(holds_text.get, holds_text)):
        meant = [name for name in texts if name.lower() == key.lower().replace(".", "/")]
        usual = [name for name in texts if name.lower().split("/")[-1] in _USUAL_KEYS]
        best = (meant or usual or texts)[0]
        if (meant or usual or len(texts) == 1) and len(best) <= 100 and best.isprintable():
            return BadRowError(problem, f"Pass --text_key={shlex.quote(best)}.")
    return BadRowError(
        problem,
        "Name the one that holds the text with --text_key. Write a nested one as in meta/text.",
    )


def already_ids(key: str) -> BadRowError:
    return OtherCommandError(
        f'"{key}" is a list of integers, which may be token ids already',
        f"`tfshards reshard --token_key={shlex.quote(key)}` makes a token dataset of such "
        "TFRecords or rows, and `tfshards import-table` makes rows of a table.",
    )


def _leaves(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def missing_from(record: dict[str, Any], key: str) -> BadRowError:
    error = missing_key(key, "key", {k: isinstance(v, str | bytes) for k, v in _leaves(record)})
    lists = {name: value[0] for name, value in record.items() if isinstance(value, list) and value}
    holders = [name for name, item in lists.items() if isinstance(item, dict) and key in item]
    if not (holders and error.advises_skipping):
        return error
    problem = f'no "{key}" key, but the items under "{holders[0][:40]}" have one'
    return BadRowError(
        problem, f"To make them the rows, pass --json_rows={shlex.quote(holders[0])}."
    )
