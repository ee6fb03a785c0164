"""`tfshards split`: a dataset's documents or rows in parts, without a copy."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import Unpack

from tfshards._base import log
from tfshards._base.errors import OptionError, as_names, by_name
from tfshards._build.options import RunOptions
from tfshards._build.signatures import takes
from tfshards._build.workspace import digest
from tfshards._commands.keywords import RunKeywords
from tfshards._commands.scanning import Scan
from tfshards._format.ranges import Ranges
from tfshards._format.selection import Key, Selection
from tfshards._sinks.selection_folders import folder_name, save_parts
from tfshards._sinks.selections import working_in
from tfshards._stages.selecting.draws import ALL, GroupBy, Split
from tfshards._storage import storage


class Parts(dict[Any, Selection]):
    """Selections, by their names or values."""

    def __str__(self) -> str:
        return "\n".join(f"{folder_name(label)}: {part}" for label, part in self.items())


@takes(RunOptions)
def split(
    dataset: storage.PathLike | Selection,
    out_dir: storage.PathLike | None = None,
    *,
    shares: Sequence[str] | Mapping[str, float] = (),
    key: Key = None,
    by: str | None = None,
    **options: Unpack[RunKeywords],
) -> Parts:
    """Divides a dataset's documents or rows into selections, by shares or by a field.

    Each one is in exactly one part, and gets the same part after the dataset has grown.

    Args:
        dataset: A dataset or a selection.
        out_dir: The folder in which each part is saved, as `OUT_DIR/NAME`. Without one, the parts
            are only counted.
        shares: Each part's name and weight, such as `train:98,validation:2`.
        key: With `shares`, the fields whose equal values must stay in one part. By default, equal
            documents or rows do, and so do conversations that are equal before their first answer,
            and rows whose first tokenized field is equal. With `all`, the whole content counts.
        by: A field. Each of its values gets a part.

    Returns:
        The selections, by their names or by the field's values.
    """
    scan, fields = Scan("split", dataset, out_dir, RunOptions(**options)), as_names("key", key)
    if bool(shares) == (by is not None) or (fields and not shares):
        raise OptionError("split needs either --shares, with any --key, or --by.")
    with working_in(scan.out_dir):
        parts = _by_shares(scan, _weights(shares), fields) if by is None else _by_field(scan, by)
        if scan.out_dir:
            name = storage.base_name(scan.source.path)
            family = digest((name, scan.source._description, by))
            save_parts(scan.out_dir, parts, family, scan.options.overwrite)
    return parts


def _weights(shares: Sequence[str] | Mapping[str, float]) -> dict[str, Any]:
    if isinstance(shares, Mapping):
        return dict(shares)
    listed = as_names("shares", shares)
    if not all(":" in each for each in listed):
        raise OptionError(
            f"shares needs a name for each part, as in train:98,test:2; got {','.join(listed)!r}."
        )
    weights = by_name("shares", listed)
    if len(weights) < len(listed):
        raise OptionError("shares names a part twice.")
    for name, text in weights.items():
        with contextlib.suppress(ValueError):
            weights[name] = float(text.removesuffix("%"))
    return weights


def _by_shares(scan: Scan, weights: dict[str, Any], fields: list[str]) -> Parts:
    source, parts = scan.source, Parts()
    stage = Split(weights, fields, source._draws.splits)
    scan.check_fields("key", [] if fields == [ALL] else fields)
    found = scan.gather(source, [stage], True)
    draws = source._draws._replace(splits=source._draws.splits + 1)
    listed = ",".join(f"{name}:{weight:g}" for name, weight in weights.items())
    by = f" by {','.join(fields)}" if fields else ""
    for name in weights:
        members = found.get(name, (Ranges.below(0), None))
        parts[name] = source._narrowed(*members, [f"in {name} of a split {listed}{by}"], draws)
        size, expected = len(parts[name]), stage.shares.get(name, 0) * len(source)
        if abs(size - expected) > max(expected / 2, 5 * math.sqrt(expected)):
            log.warning(
                f"The part {name} has {size:,} {source._stored.noun}s where its share is "
                f"{expected:,.0f}, since many have one key. For closer shares, name a finer --key."
            )
    return parts


def _by_field(scan: Scan, field: str) -> Parts:
    scan.check_fields("by", [field])
    source, parts = scan.source, Parts()
    found = scan.gather(source, [GroupBy(field)], True)
    for value in sorted(found, key=lambda v: (v is None, isinstance(v, str), v)):
        said = f"{field} IS NULL" if value is None else f"{field} = {value!r}"
        parts[value] = source._narrowed(*found[value], [said], source._draws)
    return parts
