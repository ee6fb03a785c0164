"""Phrases that messages share."""

import re

_QUERY = re.compile(r"(https?://[^\s?]{1,4000})\?\S*?(?=['\"):,.;]{0,3}(\s|$))")
_PASSWORD = re.compile(r"://[^\s/:@]*:[^\s/@]*@")


def counted(count: int, noun: str) -> str:
    """Joins a number and a noun.

    >>> counted(1, "shard"), counted(1200, "token")
    ('1 shard', '1,200 tokens')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_words(reason: str) -> str:
    """Turns a reason's name into words. A reason that quotes a user's field is left as it is."""
    return reason if '"' in reason else reason.replace("_", " ")


def without_secrets(text: str) -> str:
    """Takes the query and the password out of each URL, since they may grant access.

    >>> without_secrets("https://me:pw@host/a.jsonl?sig=x/y, line 3: bad")
    'https://host/a.jsonl, line 3: bad'
    """
    if "://" not in text:
        return text
    return _QUERY.sub(r"\1", _PASSWORD.sub("://", text))
