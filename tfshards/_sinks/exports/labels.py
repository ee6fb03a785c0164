"""The `labels` column, which trainers such as TRL's read in place of a loss mask."""

from typing import Any

import numpy as np

from tfshards._format.interchange import ARROW_DERIVED_KEY, nested_array
from tfshards._format.token_columns import IGNORED_LABEL, MASK_COLUMN

LABELS_COLUMN = "labels"


def with_labels(batch: Any) -> Any:
    """Adds labels to an Arrow batch that has `input_ids` and a loss mask, and none of its own.

    A row whose mask is not as long as its ids gets a null.
    """
    import pyarrow
    import pyarrow.compute as pc

    names = batch.schema.names
    if LABELS_COLUMN in names or not {"input_ids", MASK_COLUMN} <= set(names):
        return batch
    ids, mask = batch["input_ids"], batch[MASK_COLUMN]
    if not (_has_whole_numbers(ids.type) and _has_whole_numbers(mask.type)):
        return batch
    lengths = pc.list_value_length(ids)
    fits = pc.equal(lengths, pc.list_value_length(mask)).fill_null(False)
    kind = pyarrow.int32() if ids.type.value_type == pyarrow.int32() else pyarrow.int64()
    values = pc.if_else(
        mask.filter(fits).flatten().cast("bool"),
        ids.filter(fits).flatten().cast(kind, safe=False),
        pyarrow.scalar(IGNORED_LABEL, kind),
    )
    is_valid = fits.to_numpy(zero_copy_only=False)
    sizes = np.where(is_valid, lengths.fill_null(0).to_numpy(), 0)
    labels = nested_array(pyarrow.list_(kind), is_valid, [values], sizes)
    field = pyarrow.field(LABELS_COLUMN, labels.type, metadata={ARROW_DERIVED_KEY: "true"})
    return pyarrow.RecordBatch.from_arrays(
        [*batch.columns, labels], schema=batch.schema.append(field)
    )


def _has_whole_numbers(kind: Any) -> bool:
    """Whether a type is a list of integers or bools."""
    from pyarrow import types

    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    return is_list and (types.is_integer(kind.value_type) or types.is_boolean(kind.value_type))
