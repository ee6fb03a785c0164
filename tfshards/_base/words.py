"""Phrases that messages share."""


def counted(count: int, noun: str) -> str:
    """Joins a number and a noun.

    >>> counted(1, "shard"), counted(1200, "token")
    ('1 shard', '1,200 tokens')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
