"""The stage that stores some of a record's fields with its origin."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

from tfshards._base.errors import OptionError, as_names
from tfshards._build.appending import Appending
from tfshards._build.build import Stage
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow.batch import Absent, Batch
from tfshards._flow.flow import Flow
from tfshards._flow.needs import Needs, holding
from tfshards._inputs.skipped import Skipped
from tfshards._sources.records.tables import Texts


class Keep(Stage):
    """Keeps the named fields as JSON. A field that a record lacks is left out, and counted."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = as_names("keep", names)
        if reserved := {"file", "row"}.intersection(self._names):
            raise OptionError(f'keep cannot name "{min(reserved)}", which every origin has.')
        self.settings = Settings(options={"keep": ",".join(self._names) or None})
        self.needs = Needs(columns=(holding(*self._names),), exact_numbers=bool(self._names))

    def check_append(self, appending: Appending) -> None:
        writes = [appending.manifest.recipe, *appending.manifest.appends]
        earlier = as_names("keep", [each["options"].get("keep") or "" for each in writes])
        if not set(earlier) <= set(self._names):
            appending.refuse("its documents keep more fields", f"Pass --keep={','.join(earlier)}.")

    def apply(self, flow: Flow, job: Job) -> Flow:
        return flow.then(self._with_fields) if self._names else flow

    def _with_fields(self, batches: Iterator[Batch], skipped: Skipped) -> Iterator[Batch]:
        for batch in batches:
            if isinstance(batch.columns, Texts):  # Plain text has no fields.
                yield batch
                continue
            columns = [batch.column(name) for name in self._names]
            for name, column in zip(self._names, columns, strict=True):
                if count := sum(value is Absent for value in column):
                    skipped.note("missing_fields_to_keep", count, _advice(batch, name))
            rows = (zip(self._names, values, strict=True) for values in zip(*columns, strict=True))
            kept = [_JSON({k: v for k, v in row if v is not Absent}).encode() for row in rows]
            yield dataclasses.replace(batch, origins=batch.origins.with_kept(kept))


def _advice(batch: Batch, name: str) -> str:
    advice = f'The first: {batch.origins.names[0]} has a row with no "{name}". Check --keep.'
    if "." in name:
        return f"{advice} A nested field is written {name.replace('.', '/')}."
    return advice


def _as_text(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


_JSON = json.JSONEncoder(separators=(",", ":"), default=_as_text).encode
