"""The NVIDIA and MLPerf BERT layouts, as the seven features that Google's trainer parses."""

import functools
from collections.abc import Sequence

import numpy as np

from tfshards._base.errors import InputError
from tfshards._flow.batch import Batch
from tfshards._flow.flow import Flow
from tfshards._format.columns import Column, Ragged
from tfshards._format.schema import Field, Schema
from tfshards._inputs.files import InputFile
from tfshards._inputs.skipped import Skipped
from tfshards._sources.arrays import hdf5
from tfshards._sources.arrays.hdf5 import Table

_BY_TOKEN = ("input_ids", "input_mask", "segment_ids")
_BY_PREDICTION = ("masked_lm_positions", "masked_lm_ids")
_LABEL = "next_sentence_labels"
_PACKED = ("packed_input_len", "packed_masked_lm_len")


def open_table(file: InputFile, skipped: Skipped) -> Table:
    names = hdf5.column_names(file.url)
    if packed := [name for name in _PACKED if name in names]:
        raise InputError(
            f"{file.url} has the packed MLPerf layout ({', '.join(packed)}): each row holds "
            "several examples, which BERT's trainer cannot parse. Use the unpacked files, or drop "
            "--preset."
        )
    every = (*_BY_TOKEN, *_BY_PREDICTION, _LABEL)
    wanted = [name for name in every if name in names or name != "input_mask"]
    table = hdf5.open_table(file, wanted, skipped)
    skipped.add("other_columns", len(names) - len(wanted))
    if "input_mask" not in wanted and not table.schema["input_ids"].is_ragged:
        raise InputError(f'{file.url} has padded "input_ids" but no column "input_mask".')
    for name, field in table.schema.items():
        shape_fits = field.shape in ((), (1,)) if name == _LABEL else len(field.shape) == 1
        if ("int" not in field.dtype and field.dtype != "bool") or not shape_fits:
            raise InputError(f'{file.url}: column "{name}" is {field}, which is no BERT layout.')
    return table


def checked_schema(tables: Sequence[Table], seq_len: int | None, predictions: int | None) -> Schema:
    """Returns the BERT schema, after checking that all fixed-width columns agree.

    Rows of variable length are padded to the given width, or else to the width in the other files,
    or else to MLPerf's.
    """
    schema: Schema = {}
    groups = [
        (_BY_TOKEN, seq_len, "--max_seq_length", 512),
        (_BY_PREDICTION, predictions, "--max_predictions", 76),
    ]
    for names, given, flag, mlperf in groups:
        width, origin = given, f"by {flag}"
        for table in tables:
            for name in names:
                if name in table.schema and not (field := table.schema[name]).is_ragged:
                    if width is None:
                        width, origin = field.size, f'for "{name}" in {table.url}'
                    if field.size != width:
                        raise InputError(
                            f'Column "{name}" is {field.size} wide in {table.url}, but the width '
                            f"is {width} {origin}."
                        )
        schema |= {name: Field("int64", (mlperf if width is None else width,)) for name in names}
    weights = Field("float32", schema["masked_lm_ids"].shape)
    return {**schema, "masked_lm_weights": weights, _LABEL: Field("int64", (1,))}


def flow_of(tables: Sequence[Table], schema: Schema) -> Flow:
    return hdf5.flow_of(tables).mapped(functools.partial(_features, schema), schema=schema)


def _features(schema: Schema, batch: Batch) -> Batch:
    columns, name_of_file = dict(batch.columns), batch.origins.names[0]
    if isinstance(ids := columns["input_ids"], Ragged):
        columns.setdefault("input_mask", Ragged(np.ones(len(ids.values), np.int8), ids.splits))
    padded = {n: _padded(each, n, schema[n].size, name_of_file) for n, each in columns.items()}
    # No layout stores the weights. Position 0 is [CLS], which is never predicted.
    weights = (padded["masked_lm_positions"] != 0).astype(np.float32)
    return batch.with_columns({**padded, "masked_lm_weights": weights})


def _padded(column: Column, name: str, width: int, url: str) -> np.ndarray:
    if not isinstance(column, Ragged):
        return column.reshape(len(column), width)
    lengths = np.diff(column.splits)
    if lengths.max() > width:
        flag = "--max_seq_length" if name in _BY_TOKEN else "--max_predictions"
        raise InputError(
            f'{url}: column "{name}" has a row of {lengths.max()} values, and the width is '
            f"{width}. Pass {flag}."
        )
    padded = np.zeros((len(lengths), width), column.values.dtype)
    padded[np.arange(width) < lengths[:, None]] = column.values
    return padded
