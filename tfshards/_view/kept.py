"""What a token dataset's kept fields hold."""

import collections
import json
from typing import Any

import numpy as np

from tfshards._base.words import counted
from tfshards._flow.facts import Facts
from tfshards._format import origins_file
from tfshards._format.origins import QUESTION
from tfshards._format.stored import Stored
from tfshards._stages.selecting.field_types import NUMBERS, Present, in_sql, type_of
from tfshards._storage import storage
from tfshards._view.display import short

# A larger dataset is sampled, in stretches of neighbouring documents.
_MOST_DOCUMENTS, _MOST_BYTES = 1 << 17, 1 << 27
_STRETCHES = 256
_REMOTE_DIVISOR = 16
_VALUES, _BINS = 10, 5


def looked_at(data: Stored) -> Facts:
    """Returns all the documents or, if they are many, an evenly spread sample of them."""
    whole, divisor = data.whole, 1 if storage.is_local(data.path) else _REMOTE_DIVISOR
    origins = (each for name, each in whole.manifest.files.items() if name.startswith("origins"))
    size = whole.size + 8 * sum(each["size"] for each in origins)
    most = max(min(_MOST_DOCUMENTS, _MOST_BYTES * whole.count // max(size, 1)) // divisor, 1)
    if data.count <= most:
        return Facts(whole, data.numbers_at(np.arange(data.count)))
    stretches = min(_STRETCHES // divisor, most)
    firsts = np.arange(stretches) * data.count // stretches
    return Facts(whole, data.numbers_at((firsts[:, None] + np.arange(most // stretches)).ravel()))


def may_keep_fields(data: Stored) -> bool:
    writes: list[Any] = [data.manifest.recipe, *data.manifest.appends]
    if data.manifest.kind != "tokens" or not data.count or not origins_file.roots_of(data):
        return False
    is_copy = data.manifest.recipe.get("command") in ("pack", "reshard")
    return is_copy or any(each["options"].get("keep") for each in writes)


def kept_facts(facts: Facts) -> dict[str, Any]:
    """Returns each kept field's type, and its commonest values or its range, with their counts."""
    names = dict.fromkeys(name for each in facts.kept for name in each if name != QUESTION)
    fields = {name: _summary(facts.column(name), facts.lengths) for name in names}
    return {"documents": len(facts.numbers), "fields": fields} if fields else {}


def _summary(values: list[Any], lengths: np.ndarray) -> dict[str, Any]:
    is_missing = ~Present.among(values, kind := type_of(values)).has
    values = [None if lacks else value for value, lacks in zip(values, is_missing, strict=True)]
    found: dict[str, Any] = {"type": in_sql(kind)}
    texts = [json.dumps(value) for value in values]
    numbers = np.array(values if kind in NUMBERS else [], float)
    has = np.isfinite(numbers)

    def counts(is_in: np.ndarray) -> dict[str, int]:
        return {"documents": int(is_in.sum()), "tokens": int(lengths[is_in].sum())}

    if len(distinct := np.unique(numbers[has])) > _VALUES:
        ends = np.unique(
            np.quantile(numbers[has], np.linspace(0, 1, _BINS + 1)[1:], method="lower")
        )
        bins = [has & (np.searchsorted(ends, numbers) == n) for n in range(len(ends))]
        found |= {"min": _plain(distinct[0]), "max": _plain(distinct[-1])}
        found["ranges"] = [
            {"min": _plain(numbers[each].min()), "max": _plain(numbers[each].max()), **counts(each)}
            for each in bins
        ]
        rest = ~has
    else:
        ranks = {text: n for n, (text, _) in enumerate(collections.Counter(texts).most_common())}
        own = np.array([ranks[text] for text in texts])
        shown = [text for text in ranks if text != "null"][:_VALUES]
        found["values"] = [{"value": json.loads(t), **counts(own == ranks[t])} for t in shown]
        rest = ~np.isin(own, [ranks[text] for text in shown])
    return found | {"other": counts(rest & ~is_missing), "missing": counts(is_missing)}


def _plain(number: float) -> int | float:
    return int(number) if float(number).is_integer() and abs(number) < 2**53 else float(number)


def rows_of(field: dict[str, Any]) -> list[tuple[str, int, int]]:
    """Returns a label, the documents and the tokens for each line of a field's table."""
    lines = [(short(each["value"], 60), each) for each in field.get("values", ())]
    lines += [(f"{each['min']:g} to {each['max']:g}", each) for each in field.get("ranges", ())]
    lines += [("(other values)", field["other"]), ("(missing)", field["missing"])]
    return [
        (label, each["documents"], each["tokens"]) for label, each in lines if each["documents"]
    ]


def scope(report: dict[str, Any]) -> str:
    count = report["kept"]["documents"]
    share = "all" if count == report["num_documents"] else "a sample of"
    return f"Among {share} {counted(count, 'document')}"


def as_text(report: dict[str, Any]) -> str:
    lines = [f"Kept fields. {scope(report)}:"]
    for name, field in report["kept"]["fields"].items():
        rows = rows_of(field)
        width = max(len(label) for label, _, _ in rows)
        lines.append(f"  {name} ({field['type']:.200})")
        lines += (
            f"    {label:<{width}}  {counted(count, 'document')}, {counted(tokens, 'token')}"
            for label, count, tokens in rows
        )
    return "\n".join(lines)
