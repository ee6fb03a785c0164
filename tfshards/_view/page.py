"""The page about a dataset or a plan."""

import base64
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tfshards._base.words import counted
from tfshards._format.dataset import Dataset
from tfshards._format.field_index import FieldIndex
from tfshards._format.stored import Stored
from tfshards._storage import storage
from tfshards._view import plans, samples
from tfshards._view.display import byte_size, short
from tfshards._view.facts import facts
from tfshards._view.files import file_facts
from tfshards._view.markup import Markup, bar_table, columns, styled, table, tag

_COLUMNS = 120
_TOP_TOKENS = _INDEXED_VALUES = 20
_SAMPLES, _SAMPLE_LENGTH = 5, 300
_IMAGES = {b"\x89PNG\r\n\x1a\n": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif"}
_IMAGE_BYTES = 500_000


def fragment(report: dict[str, Any], data: Dataset | None) -> Markup:
    """Returns the page of a report. `data` is its dataset, if it is about a finished one."""
    sections = {"plan": _plan_sections, "files": _file_sections}.get(report.get("kind", ""))
    return styled(sections(report) if sections else _sections(report, data))


def _file_sections(report: dict[str, Any]) -> Iterator[Markup]:
    yield tag("h2", storage.base_name(report["path"]))
    yield _facts_table(file_facts(report))


def _facts_table(known: dict[str, str]) -> Markup:
    return tag("table", *(tag("tr", tag("th", k), tag("td", v)) for k, v in known.items() if v))


def _plan_sections(report: dict[str, Any]) -> Iterator[Markup]:
    yield tag("h2", storage.base_name(report["path"] or "Plan"))
    yield tag("p", plans.summary(report))
    for title, content in plans.tables(report).items():
        yield tag("h3", title)
        yield table(*content)


def _sections(report: dict[str, Any], data: Dataset | None) -> Iterator[Markup]:
    known = facts(report)
    yield tag("h2", storage.base_name(report["path"]))
    yield tag("p", known.pop("Holds" if report["finished"] else "State"))
    yield _facts_table(known | {"Schema": ""})
    if data is None:
        return
    yield tag("h3", "Schema")
    yield table(
        ["Field", "Dtype", "Shape", "Stored as"],
        ([name, f.dtype, list(f.shape), f.stored_as] for name, f in data.schema.items()),
    )
    if not len(data):
        return
    yield from _shard_sizes(report["shards"])
    if not report.get("token_key"):
        yield from _indexed_values(data)
        yield from _rows(data)
    elif data.num_tokens:
        decode = samples.decoder(data._stored)
        yield from _document_lengths(data)
        yield from _frequent_tokens(data, decode)
        yield from _texts(data, decode)


def _section(title: str, remark: str, *content: Markup) -> list[Markup]:
    return [tag("h3", title), tag("p", remark), *content]


def _shard_sizes(shards: list[dict[str, Any]]) -> list[Markup]:
    every = -(-len(shards) // _COLUMNS)
    groups = (shards[start : start + every] for start in range(0, len(shards), every))
    shown = [max(group, key=lambda shard: shard["size"]) for group in groups]
    labels = [f"{each['name']}: {byte_size(each['size'])}" for each in shown]
    sizes = [shard["size"] for shard in shards]
    remark = (
        f"{counted(len(sizes), 'shard')}, of {byte_size(min(sizes))} to {byte_size(max(sizes))}."
    )
    if every > 1:
        remark += f" Each column is the largest of {every:,}."
    ends = "shard 0", f"shard {len(shards) - 1:,}" if len(shards) > 1 else ""
    return _section("Shard sizes", remark, columns([each["size"] for each in shown], labels, ends))


def _document_lengths(data: Dataset) -> list[Markup]:
    if not data.num_documents:
        return []
    lengths = samples.document_lengths(data)
    bits = [length.bit_length() for length in lengths.tolist()]
    bins = range(min(bits), max(bits) + 1)
    rows = [
        (f"{2 ** (n - 1):,} to {2**n - 1:,}" if n > 1 else n, f"{bits.count(n):,}") for n in bins
    ]
    remark = (
        f"{_extent(len(lengths), data.num_documents, 'document')}: the shortest has "
        f"{counted(lengths.min(), 'token')}, the median {np.median(lengths):,.0f} and the longest "
        f"{lengths.max():,}."
    )
    chart = bar_table(["Tokens", "Documents"], rows, [bits.count(n) for n in bins])
    return _section("Document lengths", remark, chart)


def _frequent_tokens(data: Dataset, decode: Callable[[np.ndarray], str]) -> list[Markup]:
    ids, counts = samples.token_counts(data)
    total, top = int(counts.sum()), counts[:_TOP_TOKENS].tolist()
    rows = [
        (ids[n], tag("code", repr(decode(ids[n : n + 1]))), f"{count / total:.2%}")
        for n, count in enumerate(top)
    ]
    remark = f"{_extent(total, data.num_tokens, 'token')}: {counted(len(ids), 'different id')}."
    return _section("Most frequent tokens", remark, bar_table(["Id", "Text", "Share"], rows, top))


def _extent(count: int, total: int, noun: str) -> str:
    return f"Among {'all' if count == total else 'a sample of'} {counted(count, noun)}"


def _texts(data: Dataset, decode: Callable[[np.ndarray], str]) -> Iterator[Markup]:
    yield tag("h3", "Samples")
    if data._stored.manifest.has_mask:
        yield tag("p", "The targets of the loss are ", tag("mark", "marked"), ".")
    for number in samples.pick(data.num_documents or len(data), _SAMPLES):
        label, _, runs = samples.opening(
            data, number, bool(data.num_documents), _SAMPLE_LENGTH, decode
        )
        yield tag("p", label.capitalize())
        text = (tag("mark", run) if is_target else run for run, is_target in runs)
        yield tag("pre", "\n", *text)  # A browser drops the first newline of a `pre`.


def _indexed_values(data: Dataset) -> Iterator[Markup]:
    for name in data.index_fields:
        found = FieldIndex(Stored(data)).counts(name, 0, _INDEXED_VALUES + 1)
        shown = list(found.items())[:_INDEXED_VALUES]
        remark = (
            f"{'The first' if len(found) > len(shown) else 'All'} {counted(len(shown), 'value')}."
        )
        rows = [(tag("code", short(value, 60)), f"{count:,}") for value, count in shown]
        chart = bar_table(["Value", "Rows"], rows, [count for _, count in shown])
        yield from _section(f"Rows by {name}", remark, chart)


def _rows(data: Dataset) -> list[Markup]:
    numbers = samples.pick(len(data), _SAMPLES)
    rows = (
        [
            f"{n:,}",
            *(cell(value, data.class_names.get(name, ())) for name, value in data[n].items()),
        ]
        for n in numbers
    )
    return [tag("h3", "Samples"), tag("div", table(["Row", *data.schema], rows), class_="wide")]


def cell(value: Any, class_names: Sequence[str] = ()) -> Markup:
    if isinstance(value, bytes) and len(value) <= _IMAGE_BYTES:
        for magic, kind in _IMAGES.items():
            if value.startswith(magic):
                source = f"data:image/{kind};base64,{base64.b64encode(value).decode()}"
                return tag("img", src=source, alt=f"{kind.upper()}, {byte_size(len(value))}")
    return tag("code", short(value, _SAMPLE_LENGTH, class_names))
