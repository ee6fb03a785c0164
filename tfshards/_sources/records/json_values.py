"""What the two JSON readers share: exact parsing, and the limit on one record."""

import json
from typing import Any

import numpy as np

from tfshards._sources.records import options
from tfshards._sources.records.options import BadRowError

_LONGEST_INTEGER = 4000  # Python refuses to convert much longer ones.

# Python's own `json` writes NaN and reads it too, and it keeps integers of any size.
DECODER = json.JSONDecoder(parse_int=lambda s: int(s) if len(s) < _LONGEST_INTEGER else float(s))
TOO_DEEP = "JSON nested more than 1,024 deep"


def broken(error: json.JSONDecodeError) -> str:
    return f"broken JSON ({error.msg.removesuffix(' at')} at column {error.colno})"


def no_object(value: Any) -> BadRowError:
    kind = "array" if isinstance(value, list) else "value"
    return BadRowError(f"a JSON {kind}, not an object", "Each record must be an object with keys.")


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
