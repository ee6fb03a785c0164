"""What a record holds: each field's dtype, shape and encoding."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfshards._base.errors import OptionError, check_choice, check_int

MAX_RANK = 16

STRINGS = ("string", "bytes")
_INT64_LIST = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")
_ALWAYS_RAW = ("uint64", "float16", "bfloat16", "float64", "complex64", "complex128")
NUMBERS = (*_INT64_LIST, "float32", *_ALWAYS_RAW)
_RAW_FORMS = ("raw", "chunks", "zlib")
# The steps of the feature list `NAME` have their lengths in the field `NAME/step_lengths`.
STEP_LENGTHS = "step_lengths"


def numpy_dtype(name: str) -> np.dtype:
    """Returns the numpy dtype of a field's values. Strings and bytes are Python objects."""
    if name == "bfloat16":
        import ml_dtypes  # Slow to import, and seldom needed.

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(object if name in STRINGS else name)


def dtype_name(dtype: Any) -> str:
    """Returns the schema's name for a dtype of numpy, TensorFlow or Python.

    >>> dtype_name(np.int32), dtype_name(">f4"), dtype_name(str)
    ('int32', 'float32', 'string')
    """
    name = getattr(dtype, "name", dtype)
    if name not in (*NUMBERS, *STRINGS) and dtype is not None:
        try:
            name = np.dtype(dtype).name
        except (TypeError, ValueError, SyntaxError):
            name = dtype
    name = {"str": "string"}.get(name, name) if isinstance(name, str) else name
    check_choice("dtype", name, (*NUMBERS, *STRINGS))
    return name


@dataclasses.dataclass(frozen=True)
class Field:
    """Describes one feature that every record has: its dtype, shape and encoding.

    Args:
        dtype: The name of a numpy number type, `bool`, `bfloat16`, `string` or `bytes`.
        shape: The shape in one record. One axis may be -1, the free axis, whose size varies between
            records.
        stored_as: The encoding: `int64_list`, `float_list`, `bytes_list`, or `raw:DTYPE` for
            little-endian values in one byte string. The default is the encoding that
            `store_as=list` gives, and writers set it themselves. Files from other programs have
            more encodings, which `docs/format.md` lists.
    """

    dtype: str
    shape: tuple[int, ...] = ()
    stored_as: str = ""

    def __post_init__(self) -> None:
        dtype = dtype_name(self.dtype)
        if not isinstance(self.shape, list | tuple) or len(self.shape) > MAX_RANK:
            raise OptionError(f"shape must list at most {MAX_RANK} sizes; got {self.shape!r}.")
        shape = tuple(-1 if n is None else check_int("An axis", n, -1) for n in self.shape)
        if shape.count(-1) > 1 or (-1 in shape and 0 in shape):
            raise OptionError(f"shape may have one free axis (-1), and then no 0; got {shape}.")
        stored_as = self.stored_as or _list_encoding(dtype)
        check_choice(f"stored_as of {dtype}", stored_as, _encodings(dtype))
        if stored_as.startswith(("steps:", "joined:", STEP_LENGTHS)) and shape[:1] != (-1,):
            raise OptionError(f"shape must begin with -1 in a feature list; got {shape}.")
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "stored_as", stored_as)

    @property
    def is_ragged(self) -> bool:
        """Whether the field has a free axis, whose size varies between records."""
        return -1 in self.shape

    @property
    def size(self) -> int:
        """The number of values in one record, or in one step along the free axis."""
        return abs(math.prod(self.shape))

    @property
    def raw_dtype(self) -> str | None:
        """The dtype of the stored bytes if the field is stored raw, and otherwise None."""
        form, _, dtype = self.stored_as.partition(":")
        return dtype if form in _RAW_FORMS else None

    @property
    def _kind(self) -> str:
        """The list of a `tf.train.Feature` that holds its values."""
        if self.stored_as == STEP_LENGTHS:
            return "int64_list"
        return "bytes_list" if self.raw_dtype else self.stored_as.rpartition(":")[2]

    @property
    def _is_listed(self) -> bool:
        """Whether it comes from a feature list of a `tf.train.SequenceExample`."""
        return self.stored_as.startswith(("steps:", "joined:", STEP_LENGTHS))

    @property
    def _is_foreign(self) -> bool:
        """Whether it is stored in a way in which tfshards itself never writes."""
        return self.stored_as not in _own_encodings(self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape) if self.shape else ''}"


Schema = dict[str, Field]


def as_stored(field: Field, store_as: str) -> Field:
    """Returns a field as a writer stores it. Scalars stay in lists where they fit.

    >>> [as_stored(Field("int16", shape), "bytes").stored_as for shape in [(4,), ()]]
    ['raw:int16', 'int64_list']
    """
    raw = store_as == "bytes" and field.shape and field.dtype not in STRINGS
    return Field(field.dtype, field.shape, f"raw:{field.dtype}" if raw else "")


def _list_encoding(dtype: str) -> str:
    return f"raw:{dtype}" if dtype in _ALWAYS_RAW else list_kind(dtype)


def list_kind(dtype: str) -> str:
    """Returns the kind of list in which other programs store a dtype, even if that rounds it."""
    return "bytes_list" if dtype in STRINGS else "float_list" if "float" in dtype else "int64_list"


def _encodings(dtype: str) -> list[str]:
    own, kind = _own_encodings(dtype), list_kind(dtype)
    raw = [] if dtype in STRINGS else [f"{form}:{dtype}" for form in _RAW_FORMS]
    lists = [] if "complex" in dtype else [kind, f"steps:{kind}", f"joined:{kind}"]
    lengths = [STEP_LENGTHS] if dtype == "int64" else []
    return list(dict.fromkeys([*own, *raw, *lists, *lengths]))


def _own_encodings(dtype: str) -> list[str]:
    if dtype in STRINGS:
        return ["bytes_list"]
    narrower = ["raw:uint16", "raw:uint32"] if dtype == "int32" else []  # For token ids.
    return [_list_encoding(dtype), f"raw:{dtype}", *narrower]


def parse_schema(schema: Mapping[str, Any]) -> Schema:
    """Reads a schema as users write it.

    >>> schema = {"a": "int32", "b": ("float16", [3]), "c": {"type": "uint8", "shape": [-1, 2]}}
    >>> [str(field) for field in parse_schema(schema).values()]
    ['int32', 'float16[3]', 'uint8[-1, 2]']
    """
    if not isinstance(schema, Mapping) or not schema:
        raise OptionError(f"A schema maps one or more field names to their types; got {schema!r}.")
    fields = {}
    for name, spec in schema.items():
        if not isinstance(name, str) or not name or not name.isprintable():
            raise OptionError(f"A field's name must be printable text; got {name!r}.")
        try:
            fields[name] = _parse_field(spec)
        except OptionError as error:
            raise OptionError(f'Field "{name}" of the schema: {error}') from None
    return fields


def _parse_field(spec: Any) -> Field:
    if isinstance(spec, Field):
        return spec
    if isinstance(spec, Mapping):
        for key in spec:
            check_choice("A key", key, ("dtype", "type", "shape", "stored_as"))
        dtype = spec.get("dtype", spec.get("type"))
        return Field(dtype, spec.get("shape", ()), spec.get("stored_as", ""))
    if isinstance(spec, tuple | list) and len(spec) == 2:
        return Field(*spec)
    return Field(spec)


def describe(schema: Schema) -> str:
    return ", ".join(f"{name}: {field}" for name, field in schema.items())
