"""The stage that keeps the documents or rows whose decoded text holds a string."""

import bisect
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfshards._base.errors import OptionError
from tfshards._build.build import Stage
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow.batch import Batch
from tfshards._flow.facts import Facts, column_of
from tfshards._flow.flow import Flow
from tfshards._stages.finding.sieve import Sieve
from tfshards._tokenizers.files import Tokenizer
from tfshards._tokenizers.streaming import StreamDecoder

_PART_TOKENS, _WINDOW_TOKENS = 1 << 16, 1 << 12
_CONTEXT_CHARACTERS = 40


class FindText(Stage):
    """Runs the tokenizer's own decoder over what the sieve passes, and counts the matches."""

    def __init__(
        self, text: str, ignore_case: bool, tokenizer: Tokenizer, fields: list[str | None]
    ) -> None:
        self._fold = str.casefold if ignore_case else str
        self._needle, self._tokenizer, self._fields = self._fold(text), tokenizer, fields
        self._sieve = Sieve(text, ignore_case, tokenizer)
        options = {"text": text, "ignore_case": ignore_case, "fields": fields}
        self.settings = Settings(options=options | {"tokenizer": tokenizer.name})

    @staticmethod
    def condense(table: np.ndarray) -> np.ndarray:
        return table.sum(axis=0, keepdims=True)

    def apply(self, flow: Flow, job: Job) -> Flow:
        return flow.mapped(self._matching)

    def _matching(self, batch: Batch[Facts]) -> Batch[Facts]:
        counts = sum(self._counts(batch.columns, field) for field in self._fields)
        found = batch.only(np.greater(counts, 0))
        findings = np.array([[np.sum(counts)]])
        return found.with_columns(dataclasses.replace(found.columns, findings=findings))

    def _counts(self, facts: Facts, field: str | None) -> np.ndarray:
        """Counts each record's matches as `str.count` would, so that none overlap."""
        needle, counts, last, tail = self._needle, [0] * len(facts.numbers), -1, ""
        for index, part in self._texts(facts, field):
            text = self._fold(part)
            if index == last:
                rest = tail.split(needle)[-1]
                text = rest[max(len(rest) - len(needle) + 1, 0) :] + text
            counts[index] += text.count(needle)
            last, tail = index, text
        return np.array(counts)

    def _texts(self, facts: Facts, field: str | None) -> Iterator[tuple[int, str]]:
        """Yields the index and the text of each record that may match. A text may come in parts."""
        first, stream = 0, StreamDecoder(self._tokenizer)

        def streamed(index: int, ids: np.ndarray) -> Iterator[tuple[int, str]]:
            for start in range(0, len(ids), _PART_TOKENS):
                yield index, stream.add(ids[start : start + _PART_TOKENS].tolist())

        for tokens in facts.stretches(field):
            ids, starts = tokens.ids, tokens.starts
            if (highest := ids.max(initial=0)) > self._tokenizer.max_id:
                raise OptionError(
                    f"{facts.data.path} has the id {highest:,}, which {self._tokenizer.name} "
                    "lacks. Name the tokenizer that made the ids."
                )
            yield from streamed(first - 1, ids[: tokens.bounds[0]])
            if not len(starts):
                continue
            if stream.is_open:
                yield first - 1, stream.finish()
            for index in self._sieve.candidates(ids, starts):
                if len(own := ids[starts[index] : starts[index + 1]]) <= _PART_TOKENS:
                    yield first + index, self._tokenizer.decode(own.tolist())
                else:
                    yield from streamed(first + index, own)
                    yield first + index, stream.finish()
            first += len(starts)
            yield from streamed(first - 1, ids[starts[-1] :])  # The last one may go on.
        if stream.is_open:
            yield first - 1, stream.finish()

    def first_match(self, facts: Facts) -> dict[str, Any]:
        """Returns the first match in a record that has one, with the text on either side."""
        for field in self._fields:
            text, parts = "", (part for _, part in self._texts(facts, field))
            for part in parts:
                text = text[-len(self._needle) - _CONTEXT_CHARACTERS :] + part
                if (place := self._fold(text).find(self._needle)) >= 0:
                    return {"field": column_of(field)} | self._excerpt(
                        text + next(parts, ""), place
                    )
        raise AssertionError("The record has no match.")

    def first_tokens(self, facts: Facts) -> range | None:
        """Returns which of a document's tokens make its first match."""
        # Windows overlap by more tokens than a match can have.
        done, held, overlap = 0, np.zeros(0, np.int32), 4 * len(self._needle) + 8
        for tokens in facts.stretches(None):
            ids = np.append(held, tokens.ids)
            for start in range(0, len(ids), _WINDOW_TOKENS):
                if found := self._narrowed(ids[start : start + _WINDOW_TOKENS + overlap].tolist()):
                    return range(done + start + found.start, done + start + found.stop)
            held = ids[-overlap:]
            done += len(ids) - len(held)
        return None

    def _narrowed(self, ids: list[int]) -> range | None:
        def holds(start: int, stop: int) -> bool:
            return self._needle in self._fold(self._tokenizer.decode(ids[start:stop]))

        if not holds(0, len(ids)):
            return None
        stop = bisect.bisect_left(range(len(ids)), True, key=lambda n: holds(0, n))
        return range(bisect.bisect(range(stop), False, key=lambda n: not holds(n, stop)) - 1, stop)

    def _excerpt(self, text: str, place: int) -> dict[str, str]:
        def folded_length(count: int) -> int:  # Folding makes some characters longer, such as ß.
            return len(self._fold(text[:count]))

        start = bisect.bisect_right(range(len(text)), place, key=folded_length) - 1
        stop = bisect.bisect_left(range(len(text)), place + len(self._needle), key=folded_length)
        return {
            "before": text[:start][-_CONTEXT_CHARACTERS:],
            "text": text[start:stop],
            "after": text[stop : stop + _CONTEXT_CHARACTERS],
        }
