"""The stage that turns a file's records into typed columns, after a survey of all of them."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from tfshards._base import log
from tfshards._base.errors import OptionError
from tfshards._build.build import Stage
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._build.survey import surveyed
from tfshards._flow.bad_rows import reject
from tfshards._flow.batch import Batch
from tfshards._flow.flow import Flow
from tfshards._flow.needs import Needs
from tfshards._format import layout, nesting
from tfshards._format.columns import Columns, flatten, take_rows
from tfshards._format.nesting import ColumnType, Leaf
from tfshards._format.schema import Field, Schema, describe
from tfshards._inputs.skipped import Skipped
from tfshards._sources.records.tables import Arrow
from tfshards._stages.columns import arrow_nodes, nodes, survey
from tfshards._stages.columns.choosing import Choice, schema_of
from tfshards._stages.columns.converting import Conversion, fill_value
from tfshards._stages.columns.options import JSON, SampleOptions, TableOptions
from tfshards._stages.holdout import Holdout, SplitOptions
from tfshards._stages.keys import NEEDS_KEY, Keys, by_fields, key_of, row_keys

# These begin the names of columns that only go from one stage to another, since no field's name has
# a NUL. The first has each row's count of some nulls. The second is for a text to tokenize, and
# says how many of the optional axes around it have a value.
_COUNT, _DEPTH = "\0count ", "\0depth "
RECORDS = "\0records"  # The records themselves, for a stage that makes more fields from them.


class TypedColumns(Stage):
    """Gives each column a dtype and a shape. A row whose values do not fit them is a bad row.

    If a later stage makes the fields `added`, the batches also get the column `RECORDS`.

    Attributes:
        row: Once the stage is applied, the type of the dataset's rows, with ids in place of texts.
    """

    row: ColumnType
    _choice: Choice

    def __init__(self, options: TableOptions, added: Schema | None = None) -> None:
        self._added = nesting.plain_type(added or {}).members
        self._options, self._schema, self._bad_rows = options, Schema(), "fail"
        nulls = {"fill": options.fill, "optional": options.optional}
        self.settings = Settings(
            lasting={"tokenize": options.tokenize or None},
            options={"columns": options.columns or None, "dtypes": options.dtypes or None}
            | {name: value for name, value in nulls.items() if value},
        )
        self.needs = Needs((options.wants,), exact_numbers=True, reads_twice=True)

    def with_holdout(self, options: SplitOptions) -> list[Stage]:
        """Returns this stage and a holdout, in the order that the holdout's key needs.

        A named key need not be among the columns. The key `all` and the default keys are made of
        the typed ones, so that bad rows do not count towards a split.
        """
        texts, default = self._options.tokenize, None
        if is_sample := isinstance(self._options, SampleOptions):
            default = Keys("first binary member", self._binary_keys)
        elif texts:
            default = by_fields(texts[:1])
        holdout = Holdout(options, "row", default, Keys("all", self._row_keys))
        is_text = bool(texts) and self._options.dtypes.get(texts[0]) != JSON
        is_default = options.holdout_key in ([], list(texts[:1]))
        is_typed = options.is_by_all or (is_default and (is_sample or is_text))
        return [self, holdout, CountNulls()] if is_typed else [holdout, self, CountNulls()]

    def _binary_keys(self, batch: Batch) -> list[bytes]:
        for name, field in self._schema.items():
            if field.dtype == "bytes" and not field.shape:
                return list(map(key_of, batch.columns[name]))
        raise OptionError(NEEDS_KEY)

    def _row_keys(self, batch: Batch) -> list[memoryview]:
        return row_keys(batch.columns, self._options.whole_row(self._schema))

    def apply(self, flow: Flow, job: Job) -> Flow:
        assert flow.per_file is not None
        # The survey sees the rows of both splits, so that they get one schema.
        tags = flow.per_file([self._telling]).mapped(self._tags)
        found = surveyed(job.runner, tags, survey.merged)
        options, texts, earlier = self._options, self._options.tokenize, None
        if job.earlier:
            earlier = nesting.changed(nesting.read_type(job.out_dir, job.earlier), texts, _as_text)
            own = {name: kind for name, kind in earlier.members.items() if name not in self._added}
            earlier = dataclasses.replace(earlier, members=own)
        self._choice = choice = Choice(found, options, job.skipped, earlier)
        self.row, self._bad_rows = nesting.changed(choice.row, texts, _as_ids), flow.bad_rows
        self.row = dataclasses.replace(self.row, members=self._added | self.row.members)
        stored = schema_of(self.row)
        for leaf in choice.leaves:
            if options.fills(leaf.name, "value"):
                fill_value(leaf.name, leaf.type.dtype, options)
            fields = {leaf.name: Field("string")} if leaf.name in texts else leaf.fields()
            self._schema |= fields
        if self.row != nesting.plain_type(stored):
            job.declare(Settings(files={layout.COLUMNS: self.row.to_bytes()}))
        log.info(f"The columns are {describe(stored):.2000}.")
        named = (leaf for leaf in choice.leaves if leaf.name in choice.classes)
        classes = {leaf.field_name: choice.classes[leaf.name] for leaf in named}
        return flow.then(self._typed, schema=self._schema, class_names=classes, noun="row")

    def _telling(self, batches: Iterator[Batch], _: Skipped) -> Iterator[Batch]:
        """Yields the batches of a file that the survey needs to see."""
        for batch in batches:
            yield batch
            if isinstance(batch.columns, Arrow) and not batch.count:
                more = arrow_nodes.batches_to_survey(batch.columns.table, self._node(batch))
                yield from itertools.islice(batches, more)
                return

    def _tags(self, batch: Batch) -> survey.Survey:
        return survey.survey_of(self._node(batch), self._options)

    def _node(self, batch: Batch) -> nodes.Node:
        if isinstance(batch.columns, Arrow):
            return arrow_nodes.rows_node(batch.columns.table, batch.origins.names[0], self._options)
        return nodes.rows_node(batch.columns, batch.count, self._options)

    def _typed(self, batches: Iterator[Batch], skipped: Skipped) -> Iterator[Batch]:
        for batch in batches:
            while batch.count:
                converted = Conversion(self._node(batch), self._choice, self._options)
                if not (bad := converted.bad_rows):
                    records = {RECORDS: batch.columns.records()} if self._added else {}
                    yield batch.with_columns(self._columns(converted, batch.count) | records)
                    break
                reject(bad[min(bad)], batch.place(min(bad)), self._bad_rows, skipped, len(bad))
                batch = batch.only([index not in bad for index in range(batch.count)])

    def _columns(self, converted: Conversion, count: int) -> Columns:
        columns: Columns = {}
        for leaf in self._choice.leaves:
            values, lengths = converted.leaves[leaf.name]
            if leaf.name not in self._options.tokenize or not lengths:
                columns |= leaf.to_columns(values, lengths, count)
                continue
            depths, texts = np.zeros(count, np.int64), np.full(count, b"", object)
            for depth, each in enumerate(lengths):
                depths[depths == depth] += each
            texts[depths == len(lengths)] = values
            columns |= {leaf.name: texts, _DEPTH + leaf.name: depths}
        for (name, is_filled), counts in converted.nulls.items():
            columns[f'{_COUNT}{"filled nulls" if is_filled else "nulls"} in "{name}"'] = counts
        return columns


def _as_ids(kind: ColumnType) -> ColumnType:
    return ColumnType("list", kind.optional, items=ColumnType(dtype="int32"))


def _as_text(kind: ColumnType) -> ColumnType:
    return ColumnType("value", kind.optional, "string")


class CountNulls(Stage):
    """Notes each column's nulls, in the rows that a holdout has left."""

    def apply(self, flow: Flow, job: Job) -> Flow:
        return flow.then(self._counted)

    def _counted(self, batches: Iterator[Batch], skipped: Skipped) -> Iterator[Batch]:
        for batch in batches:
            columns = dict(batch.columns)
            for name in [name for name in columns if name.startswith(_COUNT)]:
                skipped.note(name.removeprefix(_COUNT), int(columns.pop(name).sum()), "")
            yield batch.with_columns(columns)


class OptionalIds(Stage):
    """Makes the ids of a null text a null list. They were tokenized as if the text were empty."""

    def __init__(self, typed: TypedColumns) -> None:
        self._typed, self._leaves = typed, list[Leaf]()

    def apply(self, flow: Flow, job: Job) -> Flow:
        if not (about := flow.content.tokenizer):
            return flow
        leaves = {leaf.name: leaf for leaf in nesting.leaves_of(self._typed.row)}
        texts = [leaves[name] for name in about["fields"]]
        self._leaves = [leaf for leaf in texts if leaf.has_lengths]
        about = about | {"fields": [leaf.field_name for leaf in texts]}
        return flow.mapped(self._with_nulls, schema=schema_of(self._typed.row), tokenizer=about)

    def _with_nulls(self, batch: Batch) -> Batch:
        columns = dict(batch.columns)
        for leaf in self._leaves:
            depths, most = columns.pop(_DEPTH + leaf.name), len(leaf.axes) - 1
            ids = flatten(take_rows(columns.pop(leaf.name), np.flatnonzero(depths == most)))
            lengths = [(depths[depths >= n] > n).astype(np.int64) for n in range(most)]
            columns |= leaf.to_columns(ids.values, [*lengths, np.diff(ids.splits)], batch.count)
        return batch.with_columns(columns)
