"""The options that say how a table's columns become fields."""

import dataclasses
import shlex

from tfshards._base.errors import OptionError, check_choice
from tfshards._format.schema import NUMBERS, STRINGS, Schema, dtype_name
from tfshards._inputs import kinds
from tfshards._sources.holdout import Holdout
from tfshards._sources.records.options import RecordOptions

JSON = "json"  # As a dtype, it keeps any value as its JSON text.
_DTYPES = (*(name for name in NUMBERS if not name.startswith("complex")), *STRINGS, JSON)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableOptions(RecordOptions):
    """The options for reading tables. `tfshards.import_table` describes the attributes."""

    holdout: Holdout
    columns: tuple[str, ...] = ()
    dtypes: dict[str, str] = dataclasses.field(default_factory=dict)
    tokenize: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_choice("input_format", self.input_format, ("auto", *kinds.TABLES))
        super().__post_init__()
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

    def recipe(self) -> dict[str, object]:
        own = {"columns": self.columns, "dtypes": self.dtypes, "tokenize": self.tokenize}
        return super().recipe() | {k: v or None for k, v in own.items()} | self.holdout.recipe()

    def remedy(self, name: str) -> str:
        """Says what to do about a field that some rows lack, or have in another form."""
        flag = dtype_flag(name.partition("/")[0], JSON)
        return f"Leave it out with --columns, or keep it as JSON text with {flag}."

    def misfit_remedy(self, name: str) -> str:
        """Says what to do about a value that is not of its column's dtype."""
        return f"Leave it out with --columns, or keep it as text with {dtype_flag(name, 'string')}."

    def default_key(self, schema: Schema) -> str | None:
        """Returns the field that decides a row's split, if the user names none."""
        return next(iter(self.tokenize), None)

    def keyed(self, schema: Schema) -> "TableOptions":
        """Returns the options with a key for any holdout."""
        if not self.holdout or self.holdout.key:
            return self
        if (key := self.default_key(schema)) is None:
            raise OptionError(
                "holdout needs --holdout_key, to name the columns whose equal values must stay in "
                f"one split (found: {', '.join(schema):.300}). If every row stands alone, pass "
                "--holdout_key=all."
            )
        return dataclasses.replace(self, holdout=self.holdout.or_key(key))

    def whole_row(self, schema: Schema) -> Schema:
        """Returns the fields that `--holdout_key=all` stands for."""
        return schema


def dtype_flag(name: str, dtype: str) -> str:
    return f"--dtype={shlex.quote(f'{name}:{dtype}')}"
