"""Some of a dataset's documents or rows."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfshards._base.errors import DatasetError, OptionError, RangeError, StorageError
from tfshards._base.words import counted, without_secrets
from tfshards._format import descriptions, documents, origins_file, saved_selection, taking
from tfshards._format.batched import objects
from tfshards._format.choice import Choice, Draws
from tfshards._format.chosen import Chosen
from tfshards._format.field_index import Matches
from tfshards._format.manifest import IsSelectionError
from tfshards._format.ranges import Ranges
from tfshards._format.references import is_same_dataset
from tfshards._format.stored import Stored
from tfshards._format.where import Where
from tfshards._storage import storage

MAX_RANGES = 50_000_000  # Each takes 32 bytes of memory, and a graph may have 2 GB.
_PAGE_ROWS = 1 << 12
_PAGE_TOKENS = 1 << 20
_DESCRIPTION_CHARACTERS = 1000

Key = str | Sequence[str] | None


class Selectable:
    """What a dataset and a selection can both do.

    The commands that do the work lie in a higher layer, so they are imported when they are called.
    """

    _stored: Stored

    @property
    def _as_source(self) -> Any:
        return self

    def select(
        self, where: "str | Selection | None" = None, *, numbers: Iterable[int] | None = None
    ) -> "Selection":
        """Returns the documents or rows that meet a condition, or that have some numbers.

        Args:
            where: An SQL condition, such as `lang = 'en' AND num_tokens >= 64`. It sees a row's
                fields, or a document's kept fields with `number`, `file`, `row`, `num_tokens` and
                `num_targets`. It can also be a selection of the dataset that this one was packed
                or resharded from, and then stands for the same documents or rows.
            numbers: Their numbers in the dataset, in any order.
        """
        from tfshards import select

        if where is None and numbers is None:
            raise OptionError("select needs a condition, or numbers.")
        source = self._as_source
        if numbers is not None:
            listed = Ranges.of(checked_numbers(self._stored, numbers))
            source = Selection(self._stored, listed, f"number IN ({listed.count:,} listed)")
            source = self & source if isinstance(self, Selection) else source
        if isinstance(where, Selection):
            return select(source, within=[where])
        return source if where is None else select(source, where=where)

    def sample(self, share: float, seed: int = 0, key: Key = None) -> "Selection":
        """Returns a random share of the documents or rows.

        Samples with different seeds are independent of each other, and of any split.

        Args:
            share: The chance that each one is taken, from 0 to 1.
            seed: The seed that decides which are taken.
            key: The fields whose equal values are taken or left together. By default, equal
                documents or rows are.
        """
        from tfshards import select

        return select(self._as_source, sample=share, seed=seed, key=key)

    def split(self, shares: Mapping[str, float], key: Key = None) -> dict[str, "Selection"]:
        """Divides the documents or rows into parts. Each keeps its part when the dataset grows.

        Args:
            shares: Each part's name and weight, such as `{"train": 98, "validation": 2}`.
            key: The fields whose equal values must stay in one part. By default, equal documents
                or rows do, and so do conversations that are equal before their first answer.
        """
        from tfshards import split

        return split(self._as_source, shares=shares, key=key)

    def group_by(self, field: str) -> dict[Any, "Selection"]:
        """Returns a selection for each value of a field. Those that lack it are under None.

        Args:
            field: Any field that a condition can see.
        """
        from tfshards import split

        return split(self._as_source, by=field)

    def documents(self, numbers: Iterable[int]) -> list[np.ndarray]:
        """Returns the ids of many documents, in the order asked for. It is far quicker than a loop.

        Args:
            numbers: Their numbers in the dataset.
        """
        data = self._stored
        if data.manifest.kind != "tokens":
            raise OptionError(f"{data.path} holds rows, so it has no documents. Use take().")
        return documents.read_documents(data, self._listed(numbers, "document", data.count))

    def origins(self, numbers: Iterable[int]) -> list[dict[str, Any]]:
        """Returns the `origin` of many documents or rows, in the order asked for.

        Args:
            numbers: Their numbers in the dataset.
        """
        data = self._stored
        wanted = self._listed(numbers, data.noun, data.count)
        found = origins_file.origins_at(data, wanted)
        if not found.rows.all():
            number = wanted[found.rows == 0][0]
            which = f" for {data.noun} {number:,}" if origins_file.roots_of(data) else ""
            raise DatasetError(
                f"{data.path} has no origins{which}. It was written without them, or by an earlier "
                "release. To record them, write it again from its files."
            )
        return [found.origin(index) or {} for index in range(found.size)]

    def _listed(self, given: Any, noun: str, count: int, *, is_flat: bool = True) -> np.ndarray:
        """Checks the numbers that a user has asked for."""
        numbers = taking.as_numbers(given, noun, is_flat=is_flat)
        return taking.within(self._stored, numbers, noun, count, -count)

    def _repr_html_(self) -> str | None:
        from tfshards import inspect

        return inspect(self._as_source)._repr_html_()


class Selection(Selectable, Sequence[Any]):
    """Some of a dataset's documents or rows, in stored order. It copies no data.

    Pass it wherever tfshards wants a dataset. `&`, `|`, `-` and `~` combine selections of one
    dataset. It is a sequence, which reads an item only when you ask for it: a row as a dict, or a
    document as its ids. A slice of it is a list.

    Attributes:
        path: The dataset's folder.
        version: The version of the dataset that it was made from.
        field: If `Dataset.where` made it, the field that the rows were chosen by.
        value: If `Dataset.where` made it, the value that the rows have in that field.
    """

    field: str | None = None
    value: Any = None

    def __init__(
        self,
        stored: Stored,
        members: Ranges | Matches,
        description: str,
        *,
        tokens: Ranges | None = None,
        draws: Draws = Draws(),  # noqa: B008
    ) -> None:
        if stored.manifest.kind == "tokens" and stored.num_tokens and not stored.count:
            raise OptionError(
                f"{stored.path} records no documents, so there are none to select. If each record "
                "is one, run `tfshards reshard` with --document_per_record."
            )
        if isinstance(members, Ranges):
            check_size(len(members.starts), stored)
        self.path, self.version = stored.path, stored.version
        self._stored, self._members, self._tokens = stored, members, tokens
        self._draws = Draws.most([draws, Draws.of(stored)])
        self._description = description[:_DESCRIPTION_CHARACTERS]

    @functools.cached_property
    def _numbers(self) -> Ranges:
        members = self._members
        return members if isinstance(members, Ranges) else Ranges.of(members.rows(range(len(self))))

    @functools.cached_property
    def _chosen(self) -> Chosen:
        """Its data. Finding where documents lie takes reading, so it waits until it is needed."""
        data = self._stored
        if data.manifest.kind == "tokens" and self._tokens is None:
            self._tokens = Ranges(documents.starts_of(data, self._numbers.edges))
        about = len(data.manifest.shards), self._description, self._draws
        return Chosen(data, Choice(self._numbers, self._tokens, *about))

    @property
    def _where(self) -> Where | Choice:
        """What a plan records. A condition on an indexed field also covers later appends."""
        if self.field is None:
            return self._chosen.choice
        return Where.of(self._stored, self.field, self.value)

    def __repr__(self) -> str:
        size = counted(len(self), self._stored.noun)
        return f"<tfshards.Selection of {size} of {without_secrets(self.path)!r}>"

    def __str__(self) -> str:
        data = self._stored
        size = f"{len(self):,} of {counted(data.count, data.noun)}"
        if data.manifest.kind == "tokens":
            size += f", with {self.num_tokens:,} of {counted(data.num_tokens, 'token')}"
        return size

    def __len__(self) -> int:
        return self._members.count

    def __contains__(self, item: object) -> bool:
        """A whole number is in a selection if the document or row with that number is."""
        if isinstance(item, int | np.integer):
            return bool(self._numbers.has(np.array(item)))
        return super().__contains__(item)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            indexes = range(len(self))[index]
            order = 1 if indexes.step > 0 else -1
            return list(self._items(indexes[::order]))[::order]
        if not -len(self) <= index < len(self):
            noun = self._stored.noun
            raise RangeError(f"{len(self):,} {noun}s were selected; asked for number {index:,}.")
        return self[index : index + 1 or None][0]

    def __iter__(self) -> Iterator[Any]:
        return self._items(range(len(self)))

    def _items(self, indexes: range) -> Iterator[Any]:
        data, schema, step = self._stored, self._stored.manifest.schema, _PAGE_ROWS
        if data.manifest.kind == "tokens":
            step = max(min(_PAGE_TOKENS * data.count // max(data.num_tokens, 1), step), 1)
        for start in range(0, len(indexes), step):
            numbers = self._members.rows(indexes[start : start + step])
            if data.manifest.kind == "tokens":
                yield from documents.read_documents(data, numbers)
            else:
                yield from taking.each_row(data, numbers, schema)

    def take(
        self, numbers: Iterable[int], fields: str | Sequence[str] | None = None
    ) -> dict[str, np.ndarray]:
        """Returns some of the selected rows or documents as one batch, as `Dataset.take` does.

        A document has one field, which holds its ids.

        Args:
            numbers: Their numbers in the dataset, and not their indexes in the selection.
            fields: The fields to give. By default it is all of them.
        """
        data, manifest = self._stored, self._stored.manifest
        wanted = self._listed(numbers, data.noun, data.count, is_flat=False)
        if (key := manifest.token_key) is None:
            return taking.take(data, wanted, taking.fields_of(data, manifest.schema, fields))
        names = taking.fields_of(data, {key: manifest.schema[key]}, fields)
        found = objects(documents.read_documents(data, wanted.ravel()))
        return dict.fromkeys(names, found.reshape(wanted.shape))

    def _listed(self, given: Any, noun: str, count: int, *, is_flat: bool = True) -> np.ndarray:
        numbers = taking.as_numbers(given, noun, is_flat=is_flat)
        numbers = taking.within(self._stored, numbers, noun, count, 0)
        if not (is_member := self._numbers.has(numbers)).all():
            raise RangeError(
                f"The selection does not have {noun} {numbers[~is_member][0]:,} of {self.path}. "
                f"{noun.title()}s keep the numbers that they have in the dataset, which "
                f"{noun}_numbers() lists."
            )
        return numbers

    def row_numbers(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Returns the selected rows' numbers in the dataset.

        Args:
            start: The index in the selection of the first row to list.
            stop: The index at which to stop. By default it is the end of the selection.
        """
        self._check_kind("rows", "document_numbers")
        return self._members.rows(range(len(self))[start:stop])

    def document_numbers(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Returns the selected documents' numbers in the dataset.

        Args:
            start: The index in the selection of the first document to list.
            stop: The index at which to stop. By default it is the end of the selection.
        """
        self._check_kind("tokens", "row_numbers")
        return self._members.rows(range(len(self))[start:stop])

    @property
    def num_documents(self) -> int:
        """The number of selected documents."""
        self._check_kind("tokens", "len")
        return len(self)

    @property
    def num_tokens(self) -> int:
        """The number of tokens in the selected documents, including any padding after them."""
        self._check_kind("tokens", "len")
        return self._chosen.num_tokens

    def tokens(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Returns a range of the ids of the selected documents, laid end to end, as int32.

        Args:
            start: The position of the first token.
            stop: The position after the last token. By default it is the end.
        """
        self._check_kind("tokens", "row_numbers")
        return documents.ids_between(self._chosen, start, stop)

    def _check_kind(self, kind: str, instead: str) -> None:
        if self._stored.manifest.kind != kind:
            raise OptionError(f"This is a selection of {self._stored.noun}s. Use {instead}().")

    def save(self, path: storage.PathLike, overwrite: bool = False) -> None:
        """Writes the selection as a small folder, which `tfshards.open` reads.

        The folder names the dataset by its content, and by a path relative to itself.

        Args:
            path: The folder, or its URL.
            overwrite: Replace another selection that is there. A dataset is never replaced.
        """
        self._writer(storage.to_url(path), overwrite is True)()

    def _writer(self, url: str, overwrite: bool, family: str | None = None) -> Callable[[], None]:
        return saved_selection.writer(url, self._stored, self._chosen.choice, overwrite, family)

    def _narrowed(
        self, numbers: Ranges, tokens: Ranges | None, conditions: list[str], draws: Draws
    ) -> "Selection":
        """Returns those of its members that were found to meet some more conditions."""
        description = descriptions.all_of(self._description, *conditions)
        return Selection(self._stored, numbers, description, tokens=tokens, draws=draws)

    def _at(self, data: Stored) -> "Selection":
        """Returns those of its members that another version of the dataset has."""
        numbers = self._numbers.combined(Ranges.below(data.count), operator.and_)
        return Selection(data, numbers, self._description, draws=self._draws)

    def __and__(self, other: "Selection") -> "Selection":
        return self._combined(other, descriptions.all_of, operator.and_)

    def __or__(self, other: "Selection") -> "Selection":
        return self._combined(other, descriptions.either, operator.or_)

    def __sub__(self, other: "Selection") -> "Selection":
        return self._combined(other, descriptions.without, operator.gt)

    def __invert__(self) -> "Selection":
        return everything_in(self._stored) - self

    def _combined(
        self, other: "Selection", describe: Callable[[str, str], str], keep: Callable[..., Any]
    ) -> "Selection":
        if not isinstance(other, Selection):
            return NotImplemented
        if not is_same_dataset(self._stored, other._stored):
            raise OptionError(
                f"These are selections of different datasets, {self.path} and {other.path}. If "
                "one was packed or resharded from the other, data.select(selection) takes it there."
            )
        numbers, tokens = self._numbers.combined(other._numbers, keep), None
        if self._tokens and other._tokens:  # Each new edge is an edge of one of the two.
            known = np.concatenate([self._numbers.edges, other._numbers.edges])
            order = np.argsort(known, kind="stable")
            places = order[np.searchsorted(known[order], numbers.edges)]
            tokens = Ranges(np.concatenate([self._tokens.edges, other._tokens.edges])[places])

        def rank(each: Stored) -> tuple[int, bool, int, bool]:
            # Another folder may keep other fields with the same tokens. Of two equal versions, one
            # that was not named may be another when the code runs again.
            return each.count, each.path == self.path, each.version, not each.is_pinned

        data = max(self._stored, other._stored, key=rank)
        description = describe(self._description, other._description)
        draws = Draws.most([self._draws, other._draws])
        return Selection(data, numbers, description, tokens=tokens, draws=draws)


def everything_in(data: Stored) -> Selection:
    numbers, tokens = Ranges.below(data.count), None
    if data.manifest.kind == "tokens" and not data.manifest.adopted:
        tokens = Ranges.below(data.num_tokens)
    return Selection(data, numbers, descriptions.EVERYTHING, tokens=tokens)


def check_size(ranges: int, data: Stored) -> None:
    if ranges > MAX_RANGES:
        raise OptionError(
            f"A selection may have {MAX_RANGES:,} runs of neighbouring {data.noun}s, and this one "
            f"of {data.path} has more. Divide the dataset by `number`, and select from each part."
        )


def checked_numbers(data: Stored, given: Any) -> np.ndarray:
    """Returns the numbers of some documents or rows in ascending order, with none repeated."""
    numbers = taking.as_numbers(given, data.noun)
    numbers = np.sort(taking.within(data, numbers, data.noun, data.count, 0))
    return numbers[np.diff(numbers, prepend=-1) > 0]


class SelectionName(str):
    """The name of a plan's selection of documents. `tfshards.open` takes it, like a path."""

    data: Chosen


def unnamed(source: Any) -> Any:
    """Returns the selection that a `SelectionName` stands for, and anything else as it is."""
    return selection_of(source.data) if isinstance(source, SelectionName) else source


def selection_of(data: Stored) -> Selection:
    """Returns all that some data holds, as a selection of its whole dataset."""
    return _selection_of(data.whole, data.choice) if data.choice else everything_in(data)


def _selection_of(data: Stored, choice: Choice) -> Selection:
    return Selection(
        data, choice.numbers, choice.description, tokens=choice.tokens, draws=choice.draws
    )


def is_selection(source: storage.PathLike | Selection) -> bool:
    """Whether something is a selection, or the folder of a saved one."""
    if isinstance(source, Selection | SelectionName):
        return True
    with contextlib.suppress(DatasetError, StorageError):
        return saved_selection.found_in(storage.to_url(source)) is not None
    return False


def resolved(source: Any, version: int | None = None) -> Stored | Selection:
    """Opens a dataset or a saved selection. A `Selection` stands for itself."""
    if not isinstance(source := unnamed(source), Selection):
        try:
            return Stored(source, version)
        except IsSelectionError:
            source = _selection_of(*saved_selection.read(storage.to_url(source)))
    if version is not None:
        raise OptionError("version is for datasets. A selection has the one that it was made from.")
    return source


def opened(source: Any) -> Stored:
    """Returns the data of a dataset or a selection, which may be given by its path."""
    if isinstance(found := resolved(source), Stored):
        return found
    found._stored.check_unchanged()
    return found._chosen
