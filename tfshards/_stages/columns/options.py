"""The options that say how a table's columns become fields."""

import dataclasses
import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from tfshards._base.errors import OptionError, check_choice
from tfshards._format.schema import NUMBERS, STRINGS, Schema, dtype_name
from tfshards._sources.samples.webdataset import KEY

JSON = "json"  # As a dtype, it keeps any value as its JSON text.
NO_ITEMS = "[]"  # As the value to fill in, it is for null lists alone.
_DTYPES = (*(name for name in NUMBERS if not name.startswith("complex")), *STRINGS, JSON)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableOptions:
    """How columns become fields. `tfshards.import_table` describes the attributes."""

    columns: tuple[str, ...] = ()
    dtypes: dict[str, str] = dataclasses.field(default_factory=dict)
    tokenize: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    fill: dict[str, str] = dataclasses.field(default_factory=dict)
    # Whether a key that a record lacks is a null, as in JSON.
    may_lack_keys: ClassVar[bool] = True

    def __post_init__(self) -> None:
        dtypes = {n: d if d in _DTYPES else dtype_name(d) for n, d in self.dtypes.items()}
        for name, dtype in dtypes.items():
            check_choice(f'The dtype of "{name}"', dtype, _DTYPES)
            if name in self.tokenize and dtype not in ("string", JSON):
                raise OptionError(
                    f'"{name}" cannot be both tokenized and {dtype}. Drop its --dtype.'
                )
        object.__setattr__(self, "dtypes", dtypes)

    def wants(self, column: str) -> bool:
        """Whether a column is named in `columns`, lies within a named one, or contains one."""
        path = f"{column}/"
        return not self.columns or any(
            path.startswith(f"{each}/") or each.startswith(path) for each in self.columns
        )

    def fills(self, name: str, form: str) -> bool:
        """Whether something takes the place of a column's null values, lists or structs."""
        if form != "value":
            return any(f"{each}/".startswith(f"{name}/") for each in self.fill)
        if self.dtypes.get(name) == JSON:
            return name in self.fill or name not in self.optional
        return self.fill.get(name, NO_ITEMS) != NO_ITEMS

    def missing_remedy(self, name: str) -> str:
        """Says what to do about a column that a whole file lacks."""
        return (
            "Check the names of that file's columns. If its rows should have nulls there, pass "
            f"--optional={shlex.quote(name)}. Or leave it out with --columns."
        )

    def remedy(self, name: str) -> str:
        """Says what to do about a field that some rows have in another form."""
        flag = dtype_flag(name.partition("/")[0], JSON)
        return f"Leave it out with --columns, or keep it as JSON text with {flag}."

    def misfit_remedy(self, name: str) -> str:
        """Says what to do about a value that is not of its column's dtype."""
        return f"Leave it out with --columns, or keep it as text with {dtype_flag(name, 'string')}."

    def whole_row(self, schema: Schema) -> Schema:
        """Returns the fields that `--holdout_key=all` stands for."""
        return schema


class SampleOptions(TableOptions):
    """The same for the members of WebDataset's samples, which have no `--dtype`."""

    may_lack_keys = False

    def missing_remedy(self, name: str) -> str:
        return (
            f"Pass --optional={name}, or leave it out with --columns. A sample's members must lie "
            "next to each other, as `tar --sort=name` puts them."
        )

    def remedy(self, name: str) -> str:
        return self.misfit_remedy(name)

    def misfit_remedy(self, name: str) -> str:
        return "Leave it out with --columns."

    def whole_row(self, schema: Schema) -> Schema:
        return {name: field for name, field in schema.items() if name != KEY} or schema


def dtype_flag(name: str, dtype: str) -> str:
    return f"--dtype={shlex.quote(f'{name}:{dtype}')}"


def fill_texts(fill: Sequence[str] | Mapping[str, Any]) -> dict[str, str]:
    """Reads the values of `--fill`, each as the text that a CSV cell would have.

    >>> fill_texts("at:12:00"), fill_texts({"age": -1, "ok": False})
    ({'at': '12:00'}, {'age': '-1', 'ok': 'false'})
    """
    if not isinstance(fill, Mapping):
        parts = [each.partition(":") for each in ([fill] if isinstance(fill, str) else fill)]
        if not all(colon for _, colon, _ in parts):
            raise OptionError("--fill needs a column's name and a value, as in --fill=age:-1.")
        return {name: text for name, _, text in parts}
    return {name: _fill_text(name, value) for name, value in fill.items()}


def _fill_text(name: str, value: Any) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str | bytes):
        return value if isinstance(value, str) else value.decode(errors="surrogateescape")
    if isinstance(value, int | float) or value == []:
        return json.dumps(value)
    raise OptionError(f'fill needs a number, a string or [] for "{name}"; got {value!r}.')
