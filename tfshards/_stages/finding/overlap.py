"""The stage that keeps the documents or rows that hold a test item."""

import dataclasses
import hashlib
from collections.abc import Iterator

import numpy as np

from tfshards._build.build import Stage
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow.batch import Batch
from tfshards._flow.facts import Facts
from tfshards._flow.findings import Findings
from tfshards._flow.flow import Flow
from tfshards._format.columns import Ragged
from tfshards._stages.finding.ngrams import NgramIndex, distinct

LISTED_DOCUMENTS = 100
WHOLE = 10**6  # A share is counted in millionths.
# The columns of the findings. A row's count includes the item's documents that are not listed.
ITEM, NUMBER, SHARE, COUNT = range(4)


class Overlap(Stage):
    """Looks for the `forms` of some items. `owners` has the item that each form belongs to.

    `ignored` tells which of the forms' ids count towards no share.
    """

    def __init__(
        self,
        forms: Ragged,
        owners: np.ndarray,
        ignored: np.ndarray,
        ngram: int,
        share: float,
        fields: list[str | None],
    ) -> None:
        self._index, self._owners = NgramIndex(forms, ignored, ngram, share), owners
        self._ngram, self._fields = ngram, fields
        items = hashlib.sha256()
        for array in (*forms, owners, ignored):
            items.update(array.data)
        options = {"items": items.hexdigest(), "ngram": ngram, "share": share, "fields": fields}
        self.settings = Settings(options=options)

    @staticmethod
    def condense(table: np.ndarray) -> np.ndarray:
        """Sorts by item, and keeps the documents that hold the most of each."""
        table = table[np.lexsort([table[:, NUMBER], -table[:, SHARE], table[:, ITEM]])]
        _, firsts, sizes = np.unique(table[:, ITEM], return_index=True, return_counts=True)
        totals = np.add.reduceat(table[:, COUNT], firsts)
        table[:, COUNT] = 0
        table[firsts, COUNT] = totals
        return table[np.arange(len(table)) - np.repeat(firsts, sizes) < LISTED_DOCUMENTS]

    def apply(self, flow: Flow, job: Job) -> Flow:
        return flow.mapped(self._matching)

    def _matching(self, batch: Batch[Facts]) -> Batch[Facts]:
        facts, index = batch.columns, self._index
        findings, is_found = Findings(self.condense), np.zeros(batch.count, bool)
        for keys in self._keys(facts):
            for records, forms, covered in index.matches(keys):
                items, shares = self._owners[forms], covered * WHOLE // index.totals[forms]
                is_new = (np.diff(records, prepend=-1) != 0) | (np.diff(items, prepend=-1) != 0)
                firsts = np.flatnonzero(is_new)
                best, numbers = np.maximum.reduceat(shares, firsts), facts.numbers[records[firsts]]
                findings.add(np.stack([items[firsts], numbers, best, np.ones_like(best)], 1))
                is_found[records] = True
        found = batch.only(is_found)
        return found.with_columns(dataclasses.replace(found.columns, findings=findings.table()))

    def _keys(self, facts: Facts) -> Iterator[np.ndarray]:
        """Yields the index's keys for whole records. A row has those of all its fields."""
        index = self._index
        if self._fields != [None]:
            columns = map(facts.token_ids, self._fields)
            yield distinct(np.concatenate([index.keys_in(e.ids, e.bounds) for e in columns]))
            return
        # The last document of a stretch may go on, so its keys and its last ids are held back.
        last, held, tail = -1, np.zeros(0, np.int64), np.zeros(0, np.int32)
        for tokens in facts.stretches(None):
            ids, bounds = np.append(tail, tokens.ids), np.append(0, tokens.bounds + len(tail))
            keys = distinct(np.append(held, index.keys_in(ids, bounds) + last * index.count))
            last += len(tokens.starts)
            finished, held = np.split(keys, [np.searchsorted(keys, last * index.count)])
            tail = ids[bounds[-2] :][-self._ngram :]
            yield finished
        yield held
