"""What the two JSON readers share: exact parsing, and the limits on one record."""

import contextlib
import gc
import json
import math
from typing import Any

import numpy as np

from tfshards._flow.bad_rows import BadRowError
from tfshards._sources.records import options
from tfshards._sources.records.reading import Reading

# Python's `json`, `pickle` and `repr` take up to two of its 1,000 frames for each level.
MAX_DEPTH = 256
MAX_DIGITS = 4000  # Python refuses to convert much longer integers.
_TOO_DEEP = f"JSON nested more than {MAX_DEPTH} deep"


def _integer(digits: str) -> int:
    if len(digits) > MAX_DIGITS:
        raise BadRowError(f"an integer of over {MAX_DIGITS:,} digits", "Put it in quotes.")
    return int(digits)


def _float(digits: str) -> float:
    if math.isinf(value := float(digits)):
        raise BadRowError(f"{digits:.40} is too large for a float64", "Put it in quotes.")
    return value


# Python's own `json` writes NaN and reads it too, and it keeps long integers exact.
_EXACT = json.JSONDecoder(parse_int=_integer, parse_float=_float)
_ROUNDING = json.JSONDecoder(parse_int=float)


def decoder(reading: Reading) -> json.JSONDecoder:
    return _EXACT if reading.needs.exact_numbers else _ROUNDING


def is_too_deep(values: list[Any]) -> bool:
    """Whether any of the parsed values has more than `MAX_DEPTH` levels of lists and objects."""
    for _ in range(MAX_DEPTH):
        # This gives the members of all the lists and dicts, far more quickly than a loop could.
        if not (values := gc.get_referents(*values)):
            return False
    return any(isinstance(value, list | dict) for value in values)


def loads(text: str) -> Any:
    """Like `json.loads`, but JSON that is nested too deeply is a `ValueError` too."""
    with contextlib.suppress(RecursionError):
        if not is_too_deep([value := json.loads(text)]):
            return value
    raise ValueError(_TOO_DEEP)


def broken(error: json.JSONDecodeError) -> str:
    return f"broken JSON ({error.msg.removesuffix(' at')} at column {error.colno})"


def checked_record(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        kind = "array" if isinstance(value, list) else "value"
        remedy = "Each record must be an object with keys."
        raise BadRowError(f"a JSON {kind}, not an object", remedy)
    if is_too_deep([value]):
        raise too_deep()
    return value


def too_deep() -> BadRowError:
    return BadRowError(_TOO_DEEP, "Drop the deep value, or store it as a string.")


def check_size(record: bytes) -> None:
    """Refuses a record with too many values, without parsing it.

    It counts the commas and opening brackets outside strings, which takes little memory.
    """
    plain = np.frombuffer(record.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    count, in_string = 0, False
    for start in range(0, len(plain), 1 << 20):
        piece = plain[start : start + (1 << 20)]
        inside = np.logical_xor.accumulate(piece == ord('"')) ^ in_string
        marks = (piece == ord(",")) | (piece == ord("[")) | (piece == ord("{"))
        count, in_string = count + int(np.count_nonzero(marks & ~inside)), bool(inside[-1])
        if count > options.MAX_JSON_VALUES:
            raise BadRowError(
                f"a record of over {options.MAX_JSON_VALUES:,} JSON values",
                "They would not fit in memory. Drop the unused keys.",
            )
