"""Classifies the text of CSV cells, to tell whether it can be read as numbers without loss."""

import collections
import decimal
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

_SHORT_INTEGERS = re.compile(r"(?:(?:[1-9][0-9]{0,14}|0|-[1-9][0-9]{0,14})\0)*")
_FRACTIONS = re.compile(r"(?:-?(?:[1-9][0-9]*|0)\.[0-9]+\0)*")
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_FRACTION = re.compile(r"-?(?:(?:[1-9][0-9]*|0)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")
_WITH_COMMA = re.compile(r"-?(?:[1-9][0-9]*|0),[0-9]+(?:[eE][-+]?[0-9]{1,3})?")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2},[0-9]{3}")
# Where commas mark decimals, this point may mark thousands.
_DOTTED = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_LIKE_A_NUMBER = re.compile(r"[-+]?[1-9][0-9.,' ]*(?:[eE][-+]?[0-9]+)?|-?0?[.,][0-9]+")
_CODE = re.compile(r"0[0-9][0-9.]*")
_NOT_FINITE = {"nan", "inf", "-inf", "infinity", "-infinity"}
_MISSING = {"na", "n/a", "#n/a", "null", "none", "-", "?", "\\n"}
_NO_NUMBER = {"", *_MISSING}
_LONGEST = 400
_LOOKED_AT = 16
_SAFE_DIGITS = 15

INTEGERS = ("int", "wide", "negative wide", "huge", "giant")
NUMERIC = (*INTEGERS, "float", "comma", "thousands", "dotted")


def integer_tag(number: int) -> str:
    """Classifies an integer by the dtypes that can hold it.

    `int` is exact in a float64. `wide` and `negative wide` need an int64, `huge` needs a uint64,
    and `giant` fits neither.
    """
    if abs(number) <= 2**53:
        return "int"
    if not -(2**63) <= number < 2**64:
        return "giant"
    return "negative wide" if number < 0 else "wide" if number < 2**63 else "huge"


def tags_of(cells: Sequence[str], delimiter: str) -> collections.Counter[str]:
    """Counts the cells of each kind. If most of the first cells are text, all count as text."""
    filled = list(filter(None, cells))
    tags, cells = collections.Counter(empty=len(cells) - len(filled)), filled
    first = [_tag(cell, delimiter) for cell in cells[:_LOOKED_AT]]
    for tag in ("code", "word"):
        if 2 * first.count(tag) > len(first):
            return tags + collections.Counter({tag: len(cells)})
    joined = "\0".join([*cells, ""])
    if cells and joined.count("\0") == len(cells):
        if _SHORT_INTEGERS.fullmatch(joined):
            return tags + collections.Counter(int=len(cells), negative=joined.count("-"))
        is_short = delimiter != ";" and max(map(len, cells)) <= _SAFE_DIGITS + 1
        if is_short and _FRACTIONS.fullmatch(joined):
            return tags + collections.Counter(float=len(cells))
    for cell, count in collections.Counter(cells).items():
        tags[tag := _tag(cell, delimiter)] += count
        tags["negative"] += tag == "int" and "-" in cell
    return tags


def nulls_among(cells: Sequence[str], *, are_numbers: bool) -> np.ndarray:
    """Finds the empty cells. Among numbers, a word such as `NA` is a null too."""
    texts: Iterator[str] = map(str.lower, map(str.strip, cells)) if are_numbers else iter(cells)
    nulls = _NO_NUMBER if are_numbers else {""}
    return np.fromiter(map(nulls.__contains__, texts), bool, len(cells))


def _tag(cell: str, delimiter: str) -> str:
    """Returns the kind of a cell, ignoring spaces around it.

    >>> [_tag(each, ",") for each in ("7", " 0.5", "00501", "+1", "0.12345678901234567890", "NA")]
    ['int', 'float', 'code', 'odd', 'odd', 'missing']
    """
    if len(cell) > _LONGEST:
        return "word"
    if not (cell := cell.strip(" ")):
        return "empty"
    if _INTEGER.fullmatch(cell):
        return integer_tag(int(cell))
    if delimiter == ";" and _DOTTED.fullmatch(cell):
        return "dotted"
    if _FRACTION.fullmatch(cell):
        return "float" if _is_kept(cell) else "odd"
    if _WITH_COMMA.fullmatch(cell) and _is_kept(cell.replace(",", ".")):
        return "thousands" if _THOUSANDS.fullmatch(cell) else "comma"
    if _CODE.fullmatch(cell):
        return "code"
    if cell.lower() in _NOT_FINITE:
        return "not finite"
    if cell.lower() in _MISSING:
        return "missing"
    return "odd" if _LIKE_A_NUMBER.fullmatch(cell) else "word"


def _is_kept(text: str) -> bool:
    """Whether the nearest float64, printed with as many digits, is that number again."""
    if repr(number := float(text)) == text:
        return True
    exact = decimal.Decimal(text)
    digits = len(exact.as_tuple().digits)
    printed = repr(number), f"{number:.{digits - 1}e}"
    return math.isfinite(number) and exact in map(decimal.Decimal, printed)


def number_of(cell: str, dtype: str, *, decimal_comma: bool = False) -> int | float | None:
    """Reads a cell of a column that is known to be numbers. A whole number stays exact."""
    text = cell.strip()
    if decimal_comma:
        if "float" not in dtype and (_THOUSANDS.fullmatch(text) or _DOTTED.fullmatch(text)):
            return None
        text = text.replace(",", ".")
    if dtype == "bool" and text.lower() in ("false", "true"):
        return text.lower() == "true"
    if len(text) > _LONGEST or "_" in text or not text.isascii():
        return None
    try:
        number = float(text)
        exact = decimal.Decimal(text)
    except (ValueError, decimal.InvalidOperation):
        return None
    if not math.isfinite(number):
        return None if exact.is_finite() else number
    if "float" in dtype:
        return int(text) if _INTEGER.fullmatch(text) else number
    return int(exact) if exact == exact.to_integral_value() else None
