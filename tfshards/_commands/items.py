"""The test items of `overlap`, in the ids of the data that is searched."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfshards._base import log
from tfshards._base.errors import InputError, OptionError
from tfshards._base.words import counted
from tfshards._commands.scanning import as_selection
from tfshards._commands.searching import Search, tokenizer_url
from tfshards._flow.facts import Facts, column_of, token_fields
from tfshards._format import origins_file
from tfshards._format.columns import Ragged, splits_of
from tfshards._format.manifest import has_manifest
from tfshards._format.selection import Selection, SelectionName
from tfshards._format.stored import Stored
from tfshards._inputs.skipped import Skipped
from tfshards._sources.datasets.members import Members
from tfshards._stages.finding.forms import Forms
from tfshards._stages.finding.ngrams import in_repeats, in_template
from tfshards._storage import storage
from tfshards._tokenizers.files import Tokenizer, TokenizerFile
from tfshards._tokenizers.frames import frame_of
from tfshards._view.found import Report

MAX_ITEM_TOKENS = 50_000_000
_SAMPLED_CONVERSATIONS = 500


def is_dataset(items: Any) -> bool:
    if isinstance(items, Selection | SelectionName):
        return True
    return isinstance(items, str | os.PathLike) and has_manifest(storage.to_url(items))


class Items:
    """The documents of a dataset, or each tokenized field of its rows, without BOS and EOS.

    Attributes:
        forms: The sequences of ids to look for.
        owners: The index of the item that each form belongs to.
        ignored: Which of the forms' ids are repeats, a chat template or a shared prompt.
    """

    def __init__(self, source: Any, field: str | None, search: Search, ngram: int) -> None:
        self._source = as_selection(source)
        self._data = data = self._source._stored
        self._fields, self._items = token_fields(data, field), list[tuple[int, Any, np.ndarray]]()
        self.tokenizer = ours = search.engine if search.tokenizer_url else None
        is_alike = True
        if url := tokenizer_url(data):
            file = TokenizerFile.find(url)
            is_alike = file.sha256 == search.tokenizer.sha256
            self.tokenizer = ours if is_alike else file.load()
        listing, forms = ours and Forms(ours, short=4 * ngram), list[list[bytes]]()
        for number, name, ids in self._read():
            own = [ids.astype("<i4").tobytes()] if len(ids) else []
            if listing:
                own = listing.of(self._text(ids), ids if is_alike else None)
            if own:
                self._items.append((number, name, ids))
                forms.append(own)
        self._check_count(len(self._source) * len(self._fields))
        listed = list(itertools.chain.from_iterable(forms))
        values = np.frombuffer(b"".join(listed), "<i4")
        self.forms = Ragged(values, splits_of(list(map(len, listed))) // values.itemsize)
        self.owners = np.repeat(np.arange(len(forms)), list(map(len, forms)))
        self.ignored = in_repeats(self.forms)
        if data.manifest.has_mask:
            sample = _sample(data)
            if ours and not is_alike:
                sample = [ours.encode(self._text(ids)) for ids in sample]
            self.ignored |= in_template(values, sample)

    def __len__(self) -> int:
        return len(self._items)

    def _check_count(self, expected: int) -> None:
        if not self._items:
            raise InputError("There is no item with any text, so nothing can be checked.")
        if empty := expected - len(self._items):
            log.info(f"Skipped {counted(empty, 'item')} with no text.")

    def _read(self) -> Iterator[tuple[int, str | None, np.ndarray]]:
        flow, total = Members(self._source).flow(), 0
        before, after = _frame(self._data, self.tokenizer)
        if self._data.manifest.kind == "tokens":
            _check_size(self._source.num_tokens)
        batches = (batch for task in flow.tasks for batch in flow.read(task.work, Skipped()))
        for facts in (batch.columns for batch in batches):
            columns = {field: facts.token_ids(field) for field in self._fields}
            if self._data.manifest.kind == "rows":
                _check_size(total := total + sum(len(each.ids) for each in columns.values()))
            bounds = {field: tokens.bounds.tolist() for field, tokens in columns.items()}
            for (index, number), field in itertools.product(
                enumerate(facts.numbers.tolist()), self._fields
            ):
                ids = columns[field].ids[bounds[field][index] : bounds[field][index + 1]]
                if before and ids[: len(before)].tolist() == before:
                    ids = ids[len(before) :]
                if after and ids[-len(after) :].tolist() == after:
                    ids = ids[: -len(after)]
                yield number, column_of(field), ids

    def _text(self, ids: np.ndarray) -> str:
        if self.tokenizer:
            return self.tokenizer.decode(ids.tolist())
        return " ".join(map(str, ids.tolist()))

    def described(self, indexes: list[int]) -> list[Report]:
        """Describes the items at some ascending indexes."""
        items = [self._items[index] for index in indexes]
        origins = origins_file.origins_at(self._data, np.array([each[0] for each in items], int))
        return [
            {
                "number": number,
                "field": field,
                "origin": origins.origin(at),
                "text": self._text(ids),
            }
            for at, (number, field, ids) in enumerate(items)
        ]


def _sample(data: Stored) -> list[np.ndarray]:
    """Returns the ids of some documents from all over a dataset."""
    step = -(-data.count // _SAMPLED_CONVERSATIONS)
    tokens = Facts(data, np.arange(0, data.count, step)).tokens
    return np.split(tokens.ids, tokens.starts[1:])


def _frame(data: Stored, tokenizer: Tokenizer | None) -> tuple[list[int], list[int]]:
    """Returns the ids that were put before and after each text."""
    if data.manifest.kind == "rows" and tokenizer:
        return frame_of(tokenizer)
    about = data.manifest.recipe.get("options", {}) | (data.manifest.tokenizer or {})
    bos, eos = about.get("bos_id"), about.get("eos_id")
    return [] if bos is None else [bos], [] if eos is None else [eos]


def _check_size(tokens: int) -> None:
    if tokens > MAX_ITEM_TOKENS:
        raise OptionError(
            f"The items have over {MAX_ITEM_TOKENS:,} tokens, which is the most that overlap holds "
            "in memory. Check them in parts, or use `tfshards dedup --against`."
        )
