"""The stage that turns conversations into documents with a loss mask, or into rows of ids."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfshards._base.errors import InputError, OptionError
from tfshards._build.appending import Appending
from tfshards._build.build import Stage
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow.bad_rows import BadRowError, reject
from tfshards._flow.batch import Batch
from tfshards._flow.flow import Flow
from tfshards._flow.tokens import Tokens
from tfshards._format.columns import Column, Ragged, splits_of, take_rows
from tfshards._format.marks import TARGETS_KEY
from tfshards._format.origins import Origins
from tfshards._format.schema import Field
from tfshards._inputs.skipped import Skipped
from tfshards._sources.records.conversations import Conversation
from tfshards._stages.chat.encoding import ChatEncoder
from tfshards._stages.chat.keys import question_hash
from tfshards._stages.chat.limit import Limit, Side
from tfshards._stages.chat.tasks import SCHEMAS, Example, Task
from tfshards._stages.columns.stage import RECORDS
from tfshards._stages.text.engine import prepare


class _Made(NamedTuple):
    """A batch's examples: a column for each field of the task, and each one's record and origin."""

    columns: dict[str, Any]
    owners: np.ndarray
    origins: Origins


class Chat(Stage):
    """Makes each record's examples.

    Attributes:
        schema: The fields that it gives to rows, or None if it makes documents.
    """

    def __init__(self, encoder: ChatEncoder, task: Task, limit: Limit, *, as_rows: bool) -> None:
        if task.name == "prompts" and limit.too_long == "truncate":
            raise OptionError("too_long cannot truncate a prompt, whose end asks. Use skip.")
        self._encoder, self._task, self._limit, self._bad_rows = encoder, task, limit, "fail"
        self.schema = SCHEMAS[task.name] if as_rows or task.name != "sft" else None
        self._kind = {"task": self.schema and task.name, "each_turn": task.each_turn or None}
        bound = {"max_length": limit.max_length, "too_long": limit.max_length and limit.too_long}
        self.settings = encoder.settings | Settings(lasting=self._kind | bound)
        self.needs = task.needs

    def check_append(self, appending: Appending) -> None:
        before, now = appending.manifest.recipe["options"], self.settings.lasting
        if (task := before.get("task")) != self._kind["task"]:
            flags = f"--task={task} --as_rows" if task == "sft" else f"--task={task or 'sft'}"
            appending.refuse(f"it holds other examples, made as by {flags}")
        appending.check_options({name: now[name] for name in now if name != "corrections"})
        if before.get("corrections") != now["corrections"]:
            appending.refuse(
                f"its ids or targets have corrections for {before.get('corrections') or 'nothing'}"
                f", and this run's for {now['corrections'] or 'nothing'}",
                "Write it again from all of its inputs, with --overwrite.",
            )

    def apply(self, flow: Flow, job: Job) -> Flow:
        prepare(self._encoder.engine, job)
        self._bad_rows, about = flow.bad_rows, self._encoder.about
        if not self.schema:
            content = {"max_id": self._encoder.max_id, "span_keys": (TARGETS_KEY,)}
            return flow.then(self._documents, noun="conversation", tokenizer=about, **content)
        fields = [name for name in self.schema if name.endswith("_ids")]
        about = about | {"eos_id": self._encoder.eos_id, "task": self._task.name, "fields": fields}
        schema = self.schema | (flow.content.schema or {})
        return flow.then(self._rows, noun="example", tokenizer=about, schema=schema)

    def _documents(self, batches: Iterator[Batch], skipped: Skipped) -> Iterator[Batch[Tokens]]:
        for batch in batches:
            columns, _, origins = self._made(batch, batch.columns.records(), skipped)
            (ids, splits), marks = columns["input_ids"], columns["loss_mask"].values.view("u1")
            yield Batch(Tokens(ids.view(np.uint32), splits[:-1], marks), origins)

    def _rows(self, batches: Iterator[Batch], skipped: Skipped) -> Iterator[Batch]:
        for batch in batches:
            kept = dict(batch.columns) if isinstance(batch.columns, dict) else {}
            records = kept.pop(RECORDS) if kept else batch.columns.records()
            columns, owners, origins = self._made(batch, records, skipped)
            columns |= {name: take_rows(column, owners) for name, column in kept.items()}
            if len(owners):
                yield Batch(columns, origins)

    def _made(self, batch: Batch, records: list[dict[str, Any]], skipped: Skipped) -> _Made:
        rows, owners, questions = [], [], []
        # The ids of such examples do not show where their conversation's first question ends.
        needs_questions = self.schema or self._task.each_turn
        for index, record in enumerate(records):
            try:
                own = self._rows_of(examples := self._task.examples_of(record), skipped)
            except BadRowError as error:
                reject(error, batch.place(index), self._bad_rows, skipped)
                continue
            except InputError as error:
                raise InputError(f"{batch.place(index)}: {error}") from None
            rows += own
            owners += [index] * len(own)
            if needs_questions:
                questions += [question_hash(examples)] * len(own)
        fields = enumerate(SCHEMAS[self._task.name].items())
        columns = {name: _column([row[n] for row in rows], field) for n, (name, field) in fields}
        origins = batch.origins.at(taken := np.array(owners, np.int64))
        return _Made(columns, taken, origins.with_questions(questions) if questions else origins)

    def _rows_of(self, examples: list[Example], skipped: Skipped) -> list[tuple[Any, ...]]:
        """Returns the values of the task's fields, for each example of one record."""
        encoded = [[self._side(side, skipped) for side in each.sides] for each in examples]
        rows = []
        for example, whole in zip(examples, encoded, strict=True):
            if sides := self._limit.applied(whole, skipped):
                rows.append(self._values(example, sides, skipped))
                skipped.layouts[example.sides[0].layout] += 1
                skipped.lengths[str(max(len(side.ids) for side in sides))] += 1
                if self.schema and self._task.name == "sft":  # Shards of documents count their own.
                    ids, mask = sides[0]
                    skipped.mask_counts.update(tokens=len(ids), targets=int(mask.sum()))
        return rows

    def _side(self, conversation: Conversation, skipped: Skipped) -> Side:
        if self._task.name == "prompts":
            ids = self._encoder.prompt(conversation, skipped)
            return Side(ids, np.zeros(len(ids), bool))
        ids, mask = self._encoder.masked(conversation, skipped)
        if self._task.name == "sft":
            return Side(ids, mask)
        if mask[0]:
            raise BadRowError("the prompt has no token of its own")
        # With no mask, a trainer would count what a template writes after the answer.
        stop = len(mask) - int(mask[::-1].argmax())
        return Side(ids[:stop], mask[:stop])

    def _values(self, example: Example, sides: list[Side], skipped: Skipped) -> tuple[Any, ...]:
        if self._task.name == "sft":
            return sides[0]
        if self._task.name == "prompts":
            return (sides[0].ids,)
        start = min(int(side.mask.argmax()) for side in sides)
        if len(differing := np.flatnonzero(sides[0].ids[:start] != sides[-1].ids[:start])):
            start = int(differing[0])
        prompt, answers = sides[0].ids[:start], [side.ids[start:] for side in sides]
        if any(len(each.messages) > each.first_answer + 1 for each in example.sides):
            skipped.note("answers_of_several_messages", 1, "All of their tokens count in the loss.")
        if self._task.name == "rated":
            return prompt, *answers, example.label
        if np.array_equal(answers[0], answers[1]):
            skipped.note("pairs_with_equal_answers", 1, "They teach nothing.")
        return prompt, *answers


def _column(values: list[Any], field: Field) -> Column:
    if not field.shape:
        return np.array(values, field.dtype)
    joined = np.concatenate(values or [[]], dtype=field.dtype, casting="unsafe")
    return Ragged(joined, splits_of(list(map(len, values))))
