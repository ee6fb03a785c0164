"""The options that say how a table's columns become fields."""

import dataclasses
import shlex

from tfshards._base.errors import OptionError, check_choice
from tfshards._format.schema import NUMBERS, STRINGS, Schema, dtype_name
from tfshards._sources.samples.webdataset import KEY

JSON = "json"  # As a dtype, it keeps any value as its JSON text.
_DTYPES = (*(name for name in NUMBERS if not name.startswith("complex")), *STRINGS, JSON)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableOptions:
    """How columns become fields. `tfshards.import_table` describes the attributes."""

    columns: tuple[str, ...] = ()
    dtypes: dict[str, str] = dataclasses.field(default_factory=dict)
    tokenize: tuple[str, ...] = ()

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

    def remedy(self, name: str) -> str:
        """Says what to do about a field that some rows lack, or have in another form."""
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

    def remedy(self, name: str) -> str:
        return (
            f"Pass --optional={name}, or leave it out with --columns. A sample's members must lie "
            "next to each other, as `tar --sort=name` puts them."
        )

    def misfit_remedy(self, name: str) -> str:
        return "Leave it out with --columns."

    def whole_row(self, schema: Schema) -> Schema:
        return {name: field for name, field in schema.items() if name != KEY} or schema


def dtype_flag(name: str, dtype: str) -> str:
    return f"--dtype={shlex.quote(f'{name}:{dtype}')}"
