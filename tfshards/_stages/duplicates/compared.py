"""What counts of a document or a row when it is compared, also with those of other datasets."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from tfshards._base import log
from tfshards._base.errors import OptionError
from tfshards._flow.facts import Facts, token_fields
from tfshards._flow.tokens import Tokens
from tfshards._format.columns import splits_of
from tfshards._format.same_tokenizer import check_same_tokenizer
from tfshards._format.stored import Stored
from tfshards._stages.selecting.draws import ALL

Fields = list[str | None]  # None stands for a document's own ids, and no field for a whole row.


@dataclasses.dataclass(frozen=True)
class Compared:
    """How the records of some datasets are compared.

    Attributes:
        fields: The fields of each dataset, by its path.
        dropped: The ids of BOS and EOS, if the datasets differ in them.
        has_masks: Whether all the datasets have a loss mask, so that it can be compared.
        has_packs: Whether any is packed. In a pack, a document's first token is never a target.
    """

    fields: dict[str, Fields]
    dropped: list[int]
    has_masks: bool
    has_packs: bool

    @classmethod
    def of(cls, data: Stored, others: Sequence[Stored], names: list[str]) -> "Compared":
        datasets = [data, *others]
        abouts = {each.path: each.manifest.tokenizer for each in datasets}
        check_same_tokenizer(abouts)
        fields = _own_fields(data, others, names)
        by_path = {each.path: _fields_like(each, data, fields, names) for each in others}
        if any(abouts.values()) and (unknown := [path for path in abouts if not abouts[path]]):
            log.warning(f"{unknown[0]} names no tokenizer, so its ids are taken to mean the same.")
        frames = {(each.get("bos_id"), each.get("eos_id")) for each in abouts.values() if each}
        ends = {end for frame in frames for end in frame if end is not None}
        return cls(
            by_path | {data.path: fields},
            sorted(ends) if len(frames) > 1 else [],
            all(each.manifest.has_mask for each in datasets),
            any(each.manifest.is_packed for each in datasets),
        )

    def within(self, data: Stored) -> "Compared":
        """Returns how one of the datasets would be compared with itself alone."""
        return Compared(self.fields, [], data.manifest.has_mask, data.manifest.is_packed)

    def stretches(self, facts: Facts, field: str | None) -> Iterator[Tokens]:
        """Yields the ids that count. They have marks only if those count too."""
        for tokens in facts.stretches(field):
            ids, starts, marks = tokens.ids, tokens.starts, tokens.marks if self.has_masks else None
            if self.dropped:
                is_kept = ~np.isin(ids, self.dropped)
                ids, starts = ids[is_kept], splits_of(is_kept)[starts]
                marks = None if marks is None else marks[is_kept]
            yield Tokens(ids, starts, marks)


def _tokenized(data: Stored) -> list[str]:
    return (data.manifest.tokenizer or {}).get("fields") or []


def _own_fields(data: Stored, others: Sequence[Stored], names: list[str]) -> Fields:
    if data.manifest.kind == "tokens":
        is_for_others = any(each.manifest.kind == "rows" for each in others)
        return token_fields(data, [] if is_for_others else names)
    return [] if names == [ALL] or not (names or _tokenized(data)) else token_fields(data, names)


def _fields_like(other: Stored, data: Stored, fields: Fields, names: list[str]) -> Fields:
    """Returns the fields of another dataset that correspond to the `fields` of `data`."""
    if not fields:
        if _columns(other) != _columns(data):
            raise OptionError(
                f"Whole rows are compared, and {other.path} has other fields than {data.path}. "
                "Import both alike, or name a tokenized --field."
            )
        return []
    wanted = names if fields == [None] else fields
    is_named = other.manifest.kind == "rows" and set(wanted) <= set(_tokenized(other))
    if is_named and fields != [None]:
        return fields
    found = token_fields(other, names if is_named else [])
    if len(found) > 1 or len(fields) > 1:
        raise OptionError(
            f"{data.path} has {_listed(fields)}, and {other.path} has {_listed(found)}. Name the "
            "one to compare with --field."
        )
    return found


def _columns(data: Stored) -> list[tuple[str, str, object]]:
    schema = data.manifest.schema if data.manifest.kind == "rows" else {}
    return [(name, field.dtype, field.shape) for name, field in schema.items()]


def _listed(fields: Fields) -> str:
    return "documents" if fields == [None] else f"the tokenized {', '.join(map(str, fields))}"
