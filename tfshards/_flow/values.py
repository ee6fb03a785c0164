"""One value of a user's row, checked against its field and copied to bytes."""

import math
import os
import reprlib
import struct
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from tfshards._format.schema import STRINGS, Field, numpy_dtype

_TEXTS = (str, bytes, bytearray, memoryview, os.PathLike)
_EXACT_IN_ANY_FLOAT = 256


class MisfitError(Exception):
    """A value does not fit its field. The message continues a sentence that names the field."""


class Leniency(NamedTuple):
    """What may be done to make a value fit.

    Attributes:
        rounds: Whether a float may be rounded to a narrower dtype. That is allowed only if the user
            gave the schema.
        flattens: Whether a flat array may be folded into the field's shape, or an array flattened,
            as in MindRecord.
    """

    rounds: bool
    flattens: bool = False


def converter(field: Field, leniency: Leniency) -> Callable[[Any], Any]:
    """Returns a function that turns a value into bytes, or an array of strings into a list.

    The result shares nothing with the value, which a generator may go on to overwrite.
    """
    if field.dtype in STRINGS:
        each_one = _string if field.dtype == "string" else _bytes
        if not field.shape:
            return each_one
        return lambda value: [
            each_one(each) for each in _shaped(as_array(value), field, leniency).flat
        ]
    dtype, shape = numpy_dtype(field.dtype), field.shape
    exact = np.ndarray, dtype.type

    def general(value: Any) -> bytes:
        if type(value) in exact and value.dtype == dtype and value.shape == shape:
            return value.tobytes()
        return _shaped(as_numbers(value, dtype, leniency.rounds), field, leniency).tobytes()

    if dtype == np.float64 and not shape:
        return lambda value: struct.pack("d", value) if type(value) is float else general(value)
    if dtype.kind not in "iu" or len(shape) > 1:
        return general

    pack_one, wholes = struct.Struct(dtype.char).pack, (int, np.integer)

    # `struct` checks integers many times faster than numpy can, for one short list.
    def quick(value: Any) -> bytes:
        try:
            if not shape and isinstance(value, wholes):
                return pack_one(value)
            if shape and type(value) is list:
                count = len(value) if field.is_ragged else shape[0]
                return struct.pack(f"{count}{dtype.char}", *value)
        except (struct.error, TypeError):
            pass
        return general(value)

    return quick


def as_array(value: Any) -> np.ndarray:
    """Converts a value to an array. Strings stay objects, or numpy would drop trailing NULs."""
    if isinstance(value, _TEXTS):
        return np.array(
            bytes(value) if isinstance(value, bytearray | memoryview) else value, object
        )
    if np.ma.is_masked(value):
        raise MisfitError("has masked values, which have no number")
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.asarray(array.tolist()).reshape(array.shape)
        if _may_hide_integers(value, array) and array.max(initial=0) >= 2**63:
            exact = np.array(value, object)
            if all(isinstance(each, Integral) and int(each) >= 0 for each in exact.flat):
                return exact.astype(np.uint64)
        return np.array(value, object) if array.dtype.kind in "SUT" else array
    except ValueError:
        raise MisfitError("has nested lists of different lengths") from None
    except (TypeError, RuntimeError) as error:
        raise MisfitError(f"is a {type(value).__name__} that numpy cannot read ({error})") from None


def _may_hide_integers(value: Any, array: np.ndarray) -> bool:
    """Whether numpy may have turned a list's large integers into floats, and lost digits."""
    return array.dtype.kind == "f" and isinstance(value, list | tuple)


def as_numbers(value: Any, dtype: np.dtype, rounds: bool) -> np.ndarray:
    array = as_array(value)
    if not _may_hide_integers(value, array):
        return _cast(value, array, dtype, rounds)
    if dtype.kind in "biu":
        return _cast(value, np.array(value, object), dtype, rounds)
    converted = _cast(value, array, dtype, rounds)
    if (doubtful := np.abs(array) > _EXACT_IN_ANY_FLOAT).any():
        given = np.array(value, object)[doubtful]
        for before, after in zip(given, converted[doubtful].tolist(), strict=True):
            if isinstance(before, Integral) and int(before) != after:
                raise MisfitError(f"holds {before}")
    return converted


def _cast(value: Any, array: np.ndarray, dtype: np.dtype, rounds: bool) -> np.ndarray:
    if array.dtype == dtype:
        return array
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    to_whole = dtype.kind in "biu"
    if array.dtype.kind not in "biufO" and (array.dtype.kind, dtype.kind) != ("c", "c"):
        raise MisfitError(f"holds {array.dtype} values")
    with np.errstate(all="ignore"):
        try:
            converted = array.astype(dtype)
        except (TypeError, ValueError, OverflowError):
            raise MisfitError(f"holds {reprlib.repr(value)}") from None
        if rounds and not to_whole and array.dtype.kind in "fc":
            changed = np.isfinite(array) & ~np.isfinite(converted)
        else:
            back = converted.real if array.dtype.kind != "c" else converted
            changed = (back.astype(array.dtype) != array) | (converted != array)
            changed &= to_whole | (array == array)  # NaN equals nothing.
    if np.any(changed):
        raise MisfitError(f"holds {reprlib.repr(array[changed].tolist()[0])}")
    return converted


def _shaped(array: np.ndarray, field: Field, leniency: Leniency) -> np.ndarray:
    shape = field.shape
    if array.ndim == len(shape) and all(
        size in (-1, found) for size, found in zip(shape, array.shape, strict=True)
    ):
        return array
    divides = array.size % field.size == 0 if field.is_ragged else array.size == math.prod(shape)
    is_flat = min(array.squeeze().ndim, len(shape)) <= 1
    if divides and (array.shape == (0,) or (leniency.flattens and is_flat)):
        return array
    raise MisfitError(f"has the shape {list(array.shape)}")


def as_bytes(value: Any, *, must_be_text: bool) -> bytes:
    return _string(value) if must_be_text else _bytes(value)


def _bytes(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str):
        try:
            return value.encode()
        except UnicodeEncodeError:
            raise MisfitError(f"holds {reprlib.repr(value)}, which is no valid Unicode") from None
    if isinstance(value, os.PathLike):
        raise MisfitError(f"holds the path {value}. For its content, call read_bytes()")
    if (array := as_array(value)).shape == () and isinstance(array.item(), _TEXTS):
        return _bytes(array.item())
    raise MisfitError(f"holds {reprlib.repr(value)}")


def _string(value: Any) -> bytes:
    if type(value) is str and value.isascii():
        return value.encode()
    data = _bytes(os.fspath(value) if isinstance(value, os.PathLike) else value)
    if not isinstance(value, str):
        try:
            data.decode()
        except UnicodeDecodeError:
            raise MisfitError(f"holds {reprlib.repr(data)}, which is not UTF-8") from None
    return data
