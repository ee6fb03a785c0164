"""The fields that `--keep` gives to rows, typed as a table's columns are."""

from tfshards._base.errors import OptionError
from tfshards._build.build import Stage
from tfshards._format.schema import Schema
from tfshards._stages.columns.options import JSON, TableOptions, dtype_flag
from tfshards._stages.columns.stage import CountNulls, TypedColumns


class KeptOptions(TableOptions):
    def stages(self, made: Schema) -> list[Stage]:
        """Returns the stages that type the kept fields, for rows that also get the `made` ones."""
        if taken := [name for name in self.columns if name.partition("/")[0] in made]:
            raise OptionError(f'keep cannot name "{taken[0]}", which the rows get anyway.')
        if not self.columns and (self.dtypes or self.optional):
            raise OptionError("--dtype and --optional are for kept fields. Name those in --keep.")
        return [TypedColumns(self, made), CountNulls()] if self.columns else []

    def missing_remedy(self, name: str) -> str:
        return f"If its rows should have nulls there, pass --optional={name}. Or do not --keep it."

    def remedy(self, name: str) -> str:
        return f"Keep it as JSON text with {dtype_flag(name.partition('/')[0], JSON)}."

    def misfit_remedy(self, name: str) -> str:
        return f"Keep it as text with {dtype_flag(name, 'string')}."
