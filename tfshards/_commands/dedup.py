"""`tfshards dedup`: the first of each group of equal or similar documents, without a copy."""

import contextlib
import json as json_module
import operator
import tempfile
from collections.abc import Iterator
from numbers import Real
from typing import Any

from typing_extensions import Unpack

from tfshards._base.errors import OptionError, as_names
from tfshards._base.words import without_secrets
from tfshards._build.build import build
from tfshards._build.options import RunOptions, WriteOptions
from tfshards._build.signatures import takes
from tfshards._commands.keywords import RunKeywords
from tfshards._commands.scanning import Found, Scan, Selections, as_selection, as_sources
from tfshards._flow.facts import column_of
from tfshards._format.nesting import read_type
from tfshards._format.ranges import Ranges
from tfshards._format.selection import Key, Selection
from tfshards._sinks.links import Links
from tfshards._sinks.selections import working_in
from tfshards._sources.datasets.lineup import Lineup
from tfshards._stages.duplicates.compared import Compared
from tfshards._stages.duplicates.equal import Equal
from tfshards._stages.duplicates.groups import Groups
from tfshards._stages.duplicates.similar import Similar
from tfshards._stages.duplicates.stage import Likeness, Link
from tfshards._storage import storage
from tfshards._view import duplicates
from tfshards._view.samples import decoder

_THRESHOLD, _LOWEST_THRESHOLD = 0.75, 0.4
_FEW_BYTES = 1 << 22  # Below this size, starting workers would take longer than the work.
_SHOWN_GROUPS, _SHOWN_REPEATS = 10, 3


@takes(RunOptions)
def dedup(
    dataset: storage.PathLike | Selection,
    out_dir: storage.PathLike | None = None,
    *,
    near: bool = False,
    threshold: float = _THRESHOLD,
    against: Selections = (),
    field: Key = None,
    json: bool = False,
    **options: Unpack[RunKeywords],
) -> Found:
    """Keeps the first of each group of equal or similar documents or rows, and copies no data.

    Documents are equal if their ids and any loss masks are. The selection can be used wherever a
    dataset can.

    Args:
        dataset: A dataset or a selection.
        out_dir: The folder to save the selection in. With one, an interrupted job resumes.
        near: Also remove documents that are similar to an earlier one, as estimated by MinHash.
        threshold: With `near`, the least Jaccard similarity of two documents' 5-grams of tokens at
            which they are similar, from 0.4 to 1.
        against: Datasets or selections of the same tokenizer. What they have is removed too.
        field: For rows, the tokenized fields to compare. By default, all of them are. With `all`,
            or if none is tokenized, whole rows are compared.
        json: Print the report as JSON.

    Returns:
        The selection to keep. It prints as a report of the counts and the largest groups, which
        its attribute `report` has as a dict.
    """
    if not (isinstance(threshold, Real) and _LOWEST_THRESHOLD <= threshold <= 1):
        raise OptionError(f"threshold must be from {_LOWEST_THRESHOLD} to 1; got {threshold!r}.")
    if threshold != _THRESHOLD and not near:
        raise OptionError("--threshold has no effect without --near.")
    scan = Scan("dedup", dataset, out_dir, run := RunOptions(**options))
    others = list(map(as_selection, as_sources("against", against)))
    data, names = scan.source._stored, as_names("field", field)
    compared = Compared.of(data, [each._stored for each in others], names)
    if near and not compared.fields[data.path]:
        raise OptionError(
            f"--near compares tokenized fields, and not whole rows of {data.path}. Import them "
            "with --tokenize=COLUMN, and name no --field but those."
        )
    least = float(threshold) if near else None
    said = f"not {least:g} similar to an earlier one" if near else "not equal to an earlier one"
    said += "".join(f", nor to one of {storage.base_name(each.path)}" for each in others)
    lineup = Lineup([*others, scan.source])
    with _work_folder(scan.out_dir) as folder:
        groups, similar = _grouped(lineup, compared, least, Links(folder), _options(lineup, run))
        kept = lineup.only(groups.firsts()).selections[-1]
        found = scan.gather(kept, [], True).get(None, (Ranges.below(0), None))
        kept = scan.source._narrowed(*found, [said], scan.source._draws)
        report = _report(lineup, groups, compared, kept, similar)
        if scan.out_dir:
            kept.save(scan.out_dir, bool(scan.options.overwrite))
    text = duplicates.as_text(report, str(kept), data.noun)
    return Found(kept, report, json_module.dumps(report, indent=1) if json else text)


def _grouped(
    lineup: Lineup, compared: Compared, threshold: float | None, sink: Links, options: WriteOptions
) -> tuple[Groups, int]:
    """Returns the groups, and how many of the last selection are only similar to one of its own."""
    start, stop = lineup.splits[-2:].tolist()
    groups, own = Groups(stop), compared.within(lineup.selections[-1]._stored)

    def link(likeness: Likeness, low: int, high: int) -> Ranges:
        """Links the positions from `low` on to those from `low` up to `high`."""
        among = groups.firsts().combined(Ranges.below(low), operator.gt)
        links = build("dedup", lineup.only(among), [Link(likeness)], sink, options)
        groups.link(pairs[pairs[:, 1] < high] for pairs in map(among.at, links))
        return among

    # What other datasets lack, such as a loss mask, must still tell its own documents apart.
    passes = [(own, 0, stop)] if own == compared else [(own, start, stop), (compared, 0, start)]
    unequal = list[Ranges]()
    for each, low, high in passes:
        link(Equal(each), low, high)  # Then only one of each needs a signature.
        if threshold:
            unequal.append(link(Similar(each, threshold), low, high))
    return groups, groups.count_repeats(start, unequal[0]) if unequal else 0


@contextlib.contextmanager
def _work_folder(out_dir: str) -> Iterator[str]:
    if out_dir:
        with working_in(out_dir):
            yield out_dir
    else:
        with tempfile.TemporaryDirectory(prefix="tfshards-") as folder:
            yield storage.to_url(folder)


def _options(lineup: Lineup, given: RunOptions) -> WriteOptions:
    datasets = [each._stored for each in lineup.selections]
    is_small = sum(each.size for each in datasets) < _FEW_BYTES
    return given._for_reading((each.path for each in datasets), is_small=is_small)


def _report(
    lineup: Lineup, groups: Groups, compared: Compared, kept: Selection, similar: int
) -> dict[str, Any]:
    data, (start, stop) = kept._stored, lineup.splits[-2:].tolist()
    largest, fields = groups.largest(start, _SHOWN_GROUPS), compared.fields[data.path]
    decode = decoder(data) if largest and fields else None

    def described(first: int, removed: int) -> dict[str, Any]:
        (selection, number), members = (
            lineup.at(first),
            groups.members(first, start, _SHOWN_REPEATS),
        )
        own = compared.fields[selection.path]
        return {
            "removed": removed,
            "is_against": first < start,
            "first": duplicates.place_of(selection._stored, number),
            "text": decode and duplicates.beginning_of(selection._stored, number, own[0], decode),
            "repeats": [duplicates.place_of(data, lineup.at(each)[1]) for each in members],
        }

    columns = read_type(data.path, data.manifest).members if data.manifest.kind == "rows" else {}
    used = [column_of(name) for name in fields if name] or list(columns)
    against = groups.count_linked_before(start)
    equal = stop - start - len(kept) - against - similar
    return {
        "dataset": without_secrets(data.path),
        "num_searched": stop - start,
        "num_kept": len(kept),
        "removed": {"equal": equal, "similar": similar, "against": against},
        "fields": used,
        "ignored_fields": [name for name in columns if name not in used],
        "groups": [described(*each) for each in largest],
    }
