"""`tfshards query`: counts per value, and pages of the rows that have one."""

import ast
import contextlib
from typing import Any

from tfshards._base.errors import OptionError, check_int
from tfshards._base.words import counted
from tfshards._format.dataset import Dataset
from tfshards._format.field_index import FieldIndex
from tfshards._format.stored import Stored
from tfshards._storage import storage
from tfshards._view.display import Listing, field_texts, row_text

_SHOWN_LENGTH = 200
_MAX_PAGE = 2**31


def query(
    dataset: storage.PathLike,
    *,
    field: str | None = None,
    value: Any = None,
    page: int = 0,
    page_size: int = 20,
) -> Listing:
    """Counts or finds rows by value, in the index that `index_fields` made. No shard is scanned.

    Args:
        dataset: The dataset's folder.
        field: Count the rows of each value of this field. Without it, list the indexed fields.
        value: Show the rows that have this value in the field.
        page: The page of counts or rows to show, counted from 0.
        page_size: The number of counts or rows on a page.

    Returns:
        A list of the indexed fields' names. With `field`, a list of `(value, count)` pairs, and
        with `value` too, a list of rows.
    """
    data, size = Dataset(dataset), check_int("page_size", page_size, 1, _MAX_PAGE)
    start = check_int("page", page, 0, _MAX_PAGE) * size
    if field is None:
        if value is not None:
            raise OptionError("--value needs a --field to look in.")
        lines = [f"{name}: {data.schema[name]}" for name in data.index_fields]
        return Listing(data.index_fields, lines or ["No field is indexed."])
    if value is None:
        counts = list(FieldIndex(Stored(data)).counts(field, start, size + 1).items())
        lines = [f"{count:>12,}  {key!r:.{_SHOWN_LENGTH}}" for key, count in counts[:size]]
        if not counts:
            lines.append(f"Page {page:,} has no values.")
        elif len(counts) > size:
            lines.append(f"There are more values: pass --page={page + 1}.")
        return Listing(counts[:size], [f"{'Rows':>12}  {field}", *lines])
    if isinstance(value, str) and field in data.schema and data.schema[field].dtype != "string":
        is_bytes = data.schema[field].dtype == "bytes"
        value = _parse_bytes(value) if is_bytes else _parse_number(value, field)
    found = data.where(field, value)
    rows, numbers = found[start : start + size], found.row_numbers(start, start + size)
    texts = (field_texts(row, _SHOWN_LENGTH, data.class_names) for row in rows)
    lines = list(map(row_text, numbers, texts))
    last = max(len(found) - 1, 0) // size
    summary = f"{counted(len(found), 'row')} with {field} = {value!r}."
    return Listing(rows, [*lines, f"{summary} This is page {page:,} of pages 0 to {last:,}."])


def _parse_bytes(text: str) -> bytes | str:
    """Parses a bytes literal such as b'\\xff', as the counts print it. Other text stays text."""
    with contextlib.suppress(SyntaxError, ValueError):
        if text[:2] in ("b'", 'b"') and isinstance(found := ast.literal_eval(text), bytes):
            return found
    return text


def _parse_number(text: str, field: str) -> float:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return int(text) if text.strip().lstrip("+-").isdigit() else float(text)
    except ValueError:
        raise OptionError(f'Field "{field}" holds numbers; got --value={text!r}.') from None
