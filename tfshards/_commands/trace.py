"""`tfshards trace`: what a step of a run gets, and at which step a document comes."""

import os
from typing import Any

from tfshards._base.errors import OptionError, check_int
from tfshards._base.words import counted, without_secrets
from tfshards._format.manifest import has_manifest
from tfshards._format.selection import Selection
from tfshards._format.stored import Stored
from tfshards._plan import tracing
from tfshards._plan.parts import shards_known
from tfshards._plan.plan import Plan
from tfshards._storage import storage
from tfshards._view import samples, traces


class Trace(list[dict[str, Any]]):
    """Rows of a run's batches. It prints as the command does, and is a page in a notebook."""

    _title, _as_json = "", False
    _limit: int | None = None

    def __repr__(self) -> str:
        if self._as_json:
            return traces.as_json(self)
        return traces.as_text(self._title, self, self._limit)

    def _repr_html_(self) -> str | None:
        return None if self._as_json else traces.as_page(self._title, self, self._limit).html()


def trace(
    plan: storage.PathLike | Plan,
    step: int | None = None,
    *,
    document: int | None = None,
    dataset: storage.PathLike | Selection | None = None,
    json: bool = False,
    html: storage.PathLike | None = None,
    max_length: int | None = None,
) -> Trace:
    """Shows each row of a step: its source, its documents with their origins, and its text.

    With `document`, it shows instead the rows in which that document next appears.

    Args:
        plan: A plan, or the file that it was saved in.
        step: The step to show. With `document`, the step from which to look, by default 0.
        document: The number of a document to look for, or of a row in a row dataset.
        dataset: The dataset that has that document, if the plan has several.
        json: Print the rows as JSON.
        html: The path of an HTML file to write as well. It is one self-contained page.
        max_length: The most characters to show of each document. By default, all that the row has.

    Returns:
        A list with a dict for each row. That has the `step`, the `row` of the global batch, the
        `dataset` as `plan.datasets` names it, and the `start` and `stop` of the inputs in its
        token stream. For a row dataset, `start` is the row's number and `stop` is one more.

        Tokens also have their `text`, and their `documents`. Each of those has its `number` and
        `origin`, whether it is `excluded`, and the `start`, `stop` and `text` of its part in this
        row. Rows have their `values` (with bytes in base64, in JSON), their `origin` or None, the
        decoded `texts` of the fields that hold token ids, and whether they are `excluded`.
    """
    if step is None and document is None:
        raise OptionError("step or a document is needed. For example, pass --step=1000.")
    limit = None if max_length is None else check_int("max_length", max_length, 1)
    plan = _load_plan(plan)
    if document is not None:
        data = _dataset_to_search(plan, dataset)
        places = tracing.places_of(plan, data, document, step or 0)
        title = _search_title(data, document, sorted({each[0] for each in places}), step)
    elif step is not None and dataset is None:
        places = tracing.places_at(plan, step)
        title = f"Step {step} has {counted(len(places), 'row')}."
    else:
        raise OptionError("dataset says where a document lies. Pass --document too, or drop it.")
    result = Trace(tracing.read_places(plan, places, samples.decoder))
    result._title, result._as_json, result._limit = title, json, limit
    if html is not None:
        traces.as_page(title, result, limit).write(html)
    return result


def _load_plan(plan: storage.PathLike | Plan) -> Plan:
    if isinstance(plan, Plan):
        return plan
    if not isinstance(plan, str | os.PathLike) or has_manifest(storage.to_url(plan)):
        given = without_secrets(repr(plan))
        raise OptionError(
            f"trace needs a plan; got {given:.200}. For a run that had none, make one with its "
            'settings: tfshards.Plan(source, global_batch_size=..., seed=..., shuffle="coarse").'
        )
    return Plan.load(plan)


def _dataset_to_search(plan: Plan, dataset: storage.PathLike | Selection | None) -> Stored:
    paths = list(map(without_secrets, shards_known(plan._timeline)))
    if dataset is None and len(paths) > 1:
        names = ", ".join(paths)
        raise OptionError(f"dataset is needed, since the plan has several: {names:.500}.")
    return plan._dataset(paths[0] if dataset is None else dataset)


def _search_title(data: Stored, number: int, steps: list[int], first: int | None) -> str:
    noun = "Document" if data.manifest.kind == "tokens" else "Row"
    name = f"{noun} {number} of {without_secrets(data.path)}"
    if not steps:
        return f"{name} comes at no step{f' from {first} on' if first else ''}."
    plural = "s" if len(steps) > 1 else ""
    return f"{name} next comes at step{plural} {', '.join(map(str, steps))}."
