"""What goes on the page about a dataset, a plan or some files."""

from typing import Any

from tfshards._format.dataset import Dataset
from tfshards._format.field_index import FieldIndex
from tfshards._storage import storage
from tfshards._view import kept, plans, samples
from tfshards._view.facts import facts
from tfshards._view.files import file_facts
from tfshards._view.page import Page

_TOP_TOKENS = _INDEXED_VALUES = 20
_SAMPLES, _SAMPLE_TOKENS = 5, 300


def overview(report: dict[str, Any], data: Dataset | None) -> Page:
    """Returns the page of a report. `data` is its dataset, if it is about a finished one."""
    title = storage.base_name(report["path"] or "Plan")
    if report.get("kind") == "plan":
        return Page("plan.html", title, summary=plans.summary(report), tables=plans.tables(report))
    if report.get("kind") == "files":
        return Page("facts.html", title, summary="", facts=file_facts(report))
    known = facts(report)
    if data is None:
        return Page("facts.html", title, summary=known.pop("State"), facts=known)
    del known["Schema"]  # It has a table of its own.
    common: dict[str, Any] = {"summary": known.pop("Holds"), "facts": known, "data": data}
    common["shards"] = report.get("shards")  # The report's names have no secrets.
    if report.get("token_key") and data.num_tokens:
        fields = report.get("kept", {}).get("fields", {})
        common["kept"] = {f"{n} ({e['type']:.200})": kept.rows_of(e) for n, e in fields.items()}
        common["kept_scope"] = fields and kept.scope(report)
        return Page("tokens.html", title, **common, **_token_samples(data))
    if not report.get("token_key") and len(data):
        return Page("rows.html", title, **common, **_row_samples(data))
    return Page("dataset.html", title, **common)


def _token_samples(data: Dataset) -> dict[str, Any]:
    decode, by_document = samples.decoder(data._stored), data.num_documents > 0
    lengths, (ids, counts) = samples.document_lengths(data), samples.token_counts(data)
    top = range(min(len(ids), _TOP_TOKENS))
    picked = samples.pick(data.num_documents or len(data), _SAMPLES)
    return {
        "lengths": lengths,
        "histogram": _histogram(lengths) if lengths else {},
        "counts": counts,
        "frequent": [(ids[n], decode(ids[n : n + 1]), counts[n]) for n in top],
        "has_mask": data._stored.manifest.has_mask,
        "excerpts": samples.excerpts(data, picked, by_document, _SAMPLE_TOKENS, decode),
    }


def _histogram(lengths: list[int]) -> dict[str, int]:
    """Counts the lengths from each power of two to the next.

    >>> _histogram([1, 4, 7])
    {'1': 1, '2 to 3': 0, '4 to 7': 2}
    """
    bits = [length.bit_length() for length in lengths]
    bins = range(min(bits), max(bits) + 1)
    return {f"{2 ** (n - 1):,} to {2**n - 1:,}" if n > 1 else str(n): bits.count(n) for n in bins}


def _row_samples(data: Dataset) -> dict[str, Any]:
    index = FieldIndex(data._stored)
    indexed = [] if data._stored.choice else data.index_fields  # The index counts all rows.
    picked = samples.pick(len(data), _SAMPLES)
    return {
        "max_values": _INDEXED_VALUES,
        "indexed": {name: index.counts(name, 0, _INDEXED_VALUES + 1) for name in indexed},
        "rows": samples.rows_by_number(data, picked),
    }
