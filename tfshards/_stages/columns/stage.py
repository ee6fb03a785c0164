"""The stage that turns a file's records into typed columns, after a survey of all of them."""

from collections.abc import Iterator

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
from tfshards._format.schema import Schema, describe
from tfshards._inputs.skipped import Skipped
from tfshards._sources.records.tables import Arrow
from tfshards._stages.columns import arrow_leaves, survey
from tfshards._stages.columns.converting import columns_of
from tfshards._stages.columns.leaves import Leaves
from tfshards._stages.columns.options import JSON, SampleOptions, TableOptions
from tfshards._stages.holdout import Holdout, SplitOptions
from tfshards._stages.keys import NEEDS_KEY, Keys, by_fields, key_of, row_keys


class TypedColumns(Stage):
    """Gives each column a dtype and a shape. A row whose values do not fit them is a bad row."""

    def __init__(self, options: TableOptions) -> None:
        self._options, self._schema, self._bad_rows = options, Schema(), "fail"
        self.settings = Settings(
            lasting={"tokenize": options.tokenize or None},
            options={"columns": options.columns or None, "dtypes": options.dtypes or None},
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
        return [self, holdout] if is_typed else [holdout, self]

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
        earlier = job.earlier.schema if job.earlier else {}
        self._schema = schema = survey.schema_of(found, self._options, job.skipped, earlier)
        self._bad_rows = flow.bad_rows
        log.info(f"The columns are {describe(schema):.2000}.")
        classes = survey.class_names(found, schema)
        return flow.then(self._typed, schema=schema, class_names=classes, noun="row")

    def _telling(self, batches: Iterator[Batch], _: Skipped) -> Iterator[Batch]:
        """Yields the batches of a file that the survey needs to see.

        For Arrow and Parquet, the first, empty batch is enough, since it has the types. The rows
        are needed only to find the lengths of lists within lists.
        """
        for batch in batches:
            yield batch
            if isinstance(batch.columns, Arrow) and not batch.count:
                leaves = self._leaves(batch).found.values()
                if all(axis.fixed is not None for leaf in leaves for axis in leaf.place.axes[1:]):
                    return

    def _tags(self, batch: Batch) -> survey.Survey:
        return {name: survey.tags_of(leaf) for name, leaf in self._leaves(batch).found.items()}

    def _leaves(self, batch: Batch) -> Leaves:
        leaves = Leaves(self._options)
        if isinstance(batch.columns, Arrow):
            arrow_leaves.add_table(leaves, batch.columns.table, batch.origins.names[0])
        else:
            leaves.add_table(batch.columns, batch.count)
        return leaves

    def _typed(self, batches: Iterator[Batch], skipped: Skipped) -> Iterator[Batch]:
        for batch in batches:
            while batch.count:
                columns = columns_of(leaves := self._leaves(batch), self._schema, batch.count)
                if not (bad := leaves.bad_rows):
                    yield batch.with_columns(columns)
                    break
                reject(bad[min(bad)], batch.place(min(bad)), self._bad_rows, skipped, len(bad))
                batch = batch.only([index not in bad for index in range(batch.count)])
