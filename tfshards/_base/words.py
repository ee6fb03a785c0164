"""Phrases that messages share."""

import re

# `USER:PASSWORD@`. A password may be typed unescaped, so it ends only at an `@`.
_PASSWORD = re.compile(
    r"""(?<!github)://              # github://OWNER:REPOSITORY@COMMIT has no password.
    [^\s/:?\[]{0,500} :
    (?! [\s:] | \d+[/?] )           # Nor has a message's `URL: `, a chain's `::`, or a port.
    (?: [^\n/]{0,4000} | (?:(?!://)[^\s@]){0,4000} ) @""",
    re.VERBOSE | re.IGNORECASE,
)
# Only on the web is a lone `NAME@` a token. Elsewhere it is a user, a container or a repository.
_TOKEN = re.compile(r"(https?://)[^\s/?]{0,8000}@", re.IGNORECASE)
_QUERY = re.compile(
    r"""( https?:// [^\s?]{1,4000}
        | https?:// [^\n?]{1,4000} (?=\?[\w%.-]+=)  # A path with spaces.
        # In other stores, `?` is a wildcard or chooses a version, unless a key follows.
        | :// [^\s?]{1,4000} (?!\?[^\s=]{0,4000}/)
          (?=\?\S{0,4000}?(?:sig|signature|token|key|secret|password)=)
    ) \?
    (?: (?:(?!://).){0,4000} &[\w%.-]+= )?          # Values with spaces.
    \S*? (?= ['"):,.;]{0,3} (?:\s|$) )""",
    re.VERBOSE | re.IGNORECASE,
)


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
    """Takes the password, the token and the query out of each URL, since they may grant access.

    It is for paths and messages, and never for users' data. Apply it before cutting a text short.

    >>> without_secrets("https://me:pw@host/a.jsonl?sig=x/y, line 3: bad")
    'https://host/a.jsonl, line 3: bad'
    >>> without_secrets("s3://b/day-?/key=1/a.parquet")
    's3://b/day-?/key=1/a.parquet'
    """
    if "://" not in text:
        return text
    return _QUERY.sub(r"\1", _TOKEN.sub(r"\1", _PASSWORD.sub("://", text)))
