"""The words that say how a selection was made. They stay short however many steps led to it."""

from collections.abc import Iterable

EVERYTHING = "TRUE"
_AND = " AND "


def terms_of(description: str) -> list[str]:
    """Returns the conditions that must all hold, each in brackets.

    >>> terms_of("(a) AND NOT (b AND (c))"), terms_of("(a) AND (b) OR (c)")
    (['(a)', 'NOT (b AND (c))'], ['((a) AND (b) OR (c))'])
    """
    if description == EVERYTHING:
        return []
    terms, depth, start = [], 0, 0
    for stop, character in enumerate(description, 1):
        depth += {"(": 1, ")": -1}.get(character, 0)
        if character == ")" and not depth:
            terms.append(description[start:stop])
            start = stop + len(_AND)
    are_bracketed = all(term.startswith(("(", "NOT (")) for term in terms)
    return terms if are_bracketed and _AND.join(terms) == description else [f"({description})"]


def joined(terms: Iterable[str]) -> str:
    """The inverse of `terms_of`. A term that is repeated stands once."""
    distinct = list(dict.fromkeys(terms))
    if len(distinct) == 1 and distinct[0].startswith("("):
        return distinct[0][1:-1]
    return _AND.join(distinct) or EVERYTHING


def all_of(*descriptions: str) -> str:
    return joined(term for each in descriptions for term in terms_of(each))


def either(first: str, second: str) -> str:
    return f"({first}) OR ({second})"


def without(kept: str, removed: str) -> str:
    """
    >>> without("a", "(a) AND (b)")
    '(a) AND NOT (b)'
    """
    terms = terms_of(kept)
    return joined([*terms, f"NOT ({joined(t for t in terms_of(removed) if t not in terms)})"])
