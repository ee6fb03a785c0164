"""The stage that keeps the documents or rows that meet an SQL condition."""

from collections.abc import Iterator

from tfshards._base.errors import OptionError
from tfshards._build.build import Stage
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow.batch import Batch
from tfshards._flow.facts import Facts
from tfshards._flow.flow import Flow
from tfshards._inputs.skipped import Skipped
from tfshards._stages.selecting import sql
from tfshards._stages.selecting.field_types import (
    Present,
    Types,
    joined,
    listed,
    plain_columns,
    type_of,
    with_members,
)

_NO_MATCH = "In SQL no comparison holds for them. IS NULL finds them."


class Condition(Stage):
    """Evaluates a condition that mentions some `names`.

    The `types` may be those of only the first documents. A batch that does not fit them is an
    error, and the caller then tries again with the types of all.
    """

    def __init__(self, where: str, names: set[str], types: Types) -> None:
        self._where, self._types, fields = where, types, with_members(types)
        # As in SQL, a name may be written in another letter case.
        loose = {name.lower() for name in names - fields.keys()}
        self._used = {n: kind for n, kind in fields.items() if n in names or n.lower() in loose}
        self.settings = Settings(options={"where": where, "types": self._used})
        if len({name.lower() for name in self._used}) < len(self._used):
            raise self._error("SQL cannot tell apart names that differ only in their letter case")
        self._matches({name: Present.among([], kind) for name, kind in self._used.items()})

    def apply(self, flow: Flow, job: Job) -> Flow:
        return flow.then(self._filtered)

    def _filtered(self, batches: Iterator[Batch[Facts]], skipped: Skipped) -> Iterator[Batch]:
        for batch in batches:
            facts = batch.columns
            columns = {} if facts.row_type else plain_columns(facts, self._used)
            for name, kind in self._used.items():
                if name not in columns:
                    columns[name] = Present.among(batch.column(name), kind)
                    if not facts.row_type and joined(kind, type_of(columns[name].values)) != kind:
                        raise self._error(f"{name} has values of another type")
                reason = f'{facts.data.noun}s that lack "{name}"'
                skipped.note(reason, batch.count - len(columns[name].values), _NO_MATCH)
            yield batch.only(self._matches(columns, batch.count))

    def _matches(self, columns: dict[str, Present], count: int = 0) -> sql.Flags:
        try:
            return sql.evaluate(self._where, columns, self._used, count)
        except sql.SqlError as error:
            raise self._error(str(error)) from None

    def _error(self, problem: str) -> OptionError:
        return bad_condition(self._where, problem, self._types)


def bad_condition(where: str, problem: str, types: Types) -> OptionError:
    return OptionError(f"The condition {where!r:.200} cannot be used: {problem}. {listed(types)}")
