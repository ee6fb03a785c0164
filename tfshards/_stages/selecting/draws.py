"""The stages that sample and divide documents or rows, by the hash of a key or by a field."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from tfshards._base.errors import OptionError, check_fraction, check_int
from tfshards._build.build import Stage
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow.batch import Absent, Batch
from tfshards._flow.facts import Facts, hashes
from tfshards._flow.flow import Flow
from tfshards._format.marks import TARGET
from tfshards._format.origins import QUESTION
from tfshards._inputs.skipped import Skipped
from tfshards._stages.keys import by_fields, row_keys

ALL = "all"
_BY_CONTENT = "They went by their content."

Key = bytes | memoryview


def _contents(facts: Facts, of_prompts: bool) -> Sequence[Key]:
    """Returns what each document or row holds. In a row's text, white space does not count.

    With `of_prompts`, it is only what a holdout would go by: the tokens before a conversation's
    first answer, or a row's first tokenized field.
    """
    manifest = facts.data.manifest
    if manifest.kind == "rows":
        names = ((manifest.tokenizer or {}).get("fields") or [])[:1] if of_prompts else []
        schema = {name: manifest.schema[name] for name in names or manifest.schema}
        return row_keys(facts.stored(schema), schema)
    if not (of_prompts and manifest.has_mask):
        return facts.contents()
    tokens = facts.tokens
    targets = np.append(np.flatnonzero(tokens.marks == TARGET), len(tokens.ids))
    lengths = (targets[np.searchsorted(targets, tokens.starts)] - tokens.starts).tolist()
    # In a pack, even a plain document's first token is no target.
    return [ids[:n] if n > 1 else ids for ids, n in zip(facts.contents(), lengths, strict=True)]


def _keys(facts: Facts, of_prompts: bool) -> list[Key]:
    """Returns the contents. With `of_prompts`, a recorded first question takes their place."""
    keys, manifest = list(_contents(facts, of_prompts)), facts.data.manifest
    is_chat = manifest.has_mask or "task" in (manifest.tokenizer or {})
    if not (of_prompts and is_chat and QUESTION.encode() in facts.kept_json):
        return keys
    questions = (str(each.get(QUESTION, "")).encode() for each in facts.kept)
    return [question or key for question, key in zip(questions, keys, strict=True)]


def _values(batch: Batch[Facts], field: str) -> list[Any]:
    """Returns a field, with None where it is missing or NaN."""
    return [None if each is Absent or each != each else each for each in batch.column(field)]


@dataclasses.dataclass(frozen=True)
class _Draw:
    """Gives each record a number from 0 up to 1, from the `fields` or else from its content."""

    fields: list[str]
    salt: str
    of_prompts: bool = False

    def of(self, batch: Batch[Facts], skipped: Skipped) -> np.ndarray:
        facts, keys = batch.columns, list[Any]()
        if self.fields in ([], [ALL]):
            keys = _keys(facts, self.of_prompts and not self.fields)
        else:
            columns = {name: _values(batch, name) for name in self.fields}
            keys = list(by_fields(self.fields).of(batch.with_columns(columns)))
            if lacking := [n for n, key in enumerate(keys) if not key.strip(b"\0")]:
                reason = f'{facts.data.noun}s that lack "{",".join(self.fields)}"'
                skipped.note(reason, len(lacking), _BY_CONTENT)
                own = _keys(facts.take(lacking), self.of_prompts)
                for number, key in zip(lacking, own, strict=True):
                    keys[number] = key
        return (hashes(keys, self.salt) >> np.uint64(11)) / 2**53


class Sample(Stage):
    """Keeps a random share. `earlier` counts the samples that its input has been through."""

    def __init__(self, share: float, seed: int, key: list[str], earlier: int) -> None:
        self._share, seed = check_fraction("sample", share), check_int("seed", seed, 0, 2**63 - 1)
        self._draw = _Draw(key, f"sample {seed} {earlier}")
        self.settings = Settings(options={"sample": self._share, **vars(self._draw)})

    def apply(self, flow: Flow, job: Job) -> Flow:
        return flow.then(self._sampled)

    def _sampled(self, batches: Iterator[Batch[Facts]], skipped: Skipped) -> Iterator[Batch]:
        for batch in (each for each in batches if each.count):
            yield batch.only(self._draw.of(batch, skipped) < self._share)


class Split(Stage):
    """Labels each record with a part's name. The order of the `shares` has no effect."""

    def __init__(self, shares: Mapping[str, Any], key: list[str], earlier: int) -> None:
        for name, share in shares.items():
            if not (
                isinstance(name, str) and isinstance(share, Real) and 0 <= float(share) < math.inf
            ):
                raise OptionError(
                    f"shares needs names, and numbers from 0 up; got {name!r}: {share!r}."
                )
        if not 0 < (total := math.fsum(shares.values())) < math.inf:
            raise OptionError("shares needs a part with a share above 0, as in train:98,test:2.")
        self.shares = {name: float(shares[name]) / total for name in sorted(shares) if shares[name]}
        self._draw = _Draw(key, f"split {earlier}", of_prompts=True)
        self.settings = Settings(options={"shares": self.shares, **vars(self._draw)})

    def apply(self, flow: Flow, job: Job) -> Flow:
        return flow.then(self._labelled)

    def _labelled(self, batches: Iterator[Batch[Facts]], skipped: Skipped) -> Iterator[Batch]:
        names, cuts = list(self.shares), list(itertools.accumulate(self.shares.values()))[:-1]
        for batch in batches:
            parts = np.searchsorted(cuts, self._draw.of(batch, skipped), "right")
            yield _with_labels(batch, [names[part] for part in parts.tolist()])


class GroupBy(Stage):
    """Labels each record with its value of a field."""

    def __init__(self, field: str) -> None:
        self._field, self.settings = field, Settings(options={"by": field})

    def apply(self, flow: Flow, job: Job) -> Flow:
        return flow.then(self._labelled)

    def _labelled(self, batches: Iterator[Batch[Facts]], skipped: Skipped) -> Iterator[Batch]:
        for batch in batches:
            values = _values(batch, self._field)
            if not {list, dict, complex}.isdisjoint(map(type, values)):
                raise OptionError(
                    f'"{self._field}" must have a single number or text for each, to group by. '
                    "Select by a condition instead."
                )
            reason = f'{batch.columns.data.noun}s that lack "{self._field}"'
            skipped.note(reason, values.count(None), "They are a group of their own.")
            yield _with_labels(batch, values)


def _with_labels(batch: Batch[Facts], labels: list[Any]) -> Batch[Facts]:
    return batch.with_columns(dataclasses.replace(batch.columns, labels=labels))
