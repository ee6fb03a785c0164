"""The attributes of the classes of options, as the keywords that editors and type checkers see."""

from collections.abc import Sequence
from typing import TypedDict

from tfshards._base.choices import BadRows, Quoting, RunnerName, StoreAs


class RunKeywords(TypedDict, total=False):
    workers: int | None
    overwrite: bool
    runner: RunnerName
    beam_options: Sequence[str]


class WriteKeywords(RunKeywords, total=False):
    store_as: StoreAs
    append: bool


class RowKeywords(WriteKeywords, total=False):
    num_shards: int | None
    seed: int | None
    index_fields: Sequence[str] | None


class SplitKeywords(TypedDict, total=False):
    holdout: float | None
    holdout_key: Sequence[str]
    split: str | None


class RecordKeywords(TypedDict, total=False):
    input_format: str
    text_encoding: str
    bad_rows: BadRows
    delimiter: str | None
    quoting: Quoting
    header_line: int | None
    header_rows: int | None
    json_rows: str | None


class DocumentKeywords(RecordKeywords, SplitKeywords, WriteKeywords): ...


class OverlapKeywords(RecordKeywords, RunKeywords): ...


class TableKeywords(RecordKeywords, SplitKeywords, RowKeywords): ...


class SampleKeywords(SplitKeywords, RowKeywords): ...
