"""The objects in a plan's file. Keys are written in this order, and defaults are left out.

Unknown keys are refused wherever ignoring one might give another order than was meant.
"""

import sys
from typing import Annotated, Any

from msgspec import Meta, Struct

from tfshards._order.lanes import MAX_LANES
from tfshards._order.timeline import MAX_SEQ_LEN, MAX_STEPS

_Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Count = Annotated[int, Meta(ge=1, le=2**63 - 1)]
_Step = Annotated[int, Meta(ge=0, le=MAX_STEPS)]
_Rows = Annotated[int, Meta(ge=1, le=MAX_LANES)]
_Length = Annotated[int, Meta(ge=1, le=MAX_SEQ_LEN)]


class _Strict(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Condition(_Strict):
    field: str
    value: Any


class Selection(_Strict):
    description: str
    members: bytes
    draws: tuple[_Number, _Number]


class Part(Struct, kw_only=True, omit_defaults=True):
    """A dataset, or what was appended to one between two changes."""

    path: str
    absolute_path: str
    sha256: str | None = None
    copy: _Number = 0
    where: Condition | None = None
    selection: Selection | None = None
    first_shard: _Number = 0
    shards: _Count
    examples: int
    window: int | None
    block_size: int | None
    mixed_blocks: int | None

    @property
    def place(self) -> tuple[str, str]:
        return self.path, self.absolute_path

    @property
    def stop(self) -> int:
        return self.first_shard + self.shards


class Weight(_Strict, array_like=True):
    """The weight that the part `label` shares with the next ones, `parts` in all."""

    label: str
    weight: Annotated[float, Meta(ge=0, le=sys.float_info.max)]
    parts: _Count = 1


class Stage(_Strict):
    step: _Step
    # A list, since the order matters and programs may sort an object's keys.
    source: list[Weight] | None = None
    global_batch_size: _Rows | None = None
    seq_len: _Length | None = None
    skip: _Step = 0


class Exclusion(_Strict):
    step: _Step
    dataset: str
    numbers: Any
    cache: Any = None


class LeftoverStep(Struct, forbid_unknown_fields=True, frozen=True):
    """What a step had. An example is its source's number, and its first token or row there."""

    step: _Step
    examples: tuple[tuple[_Number, _Number], ...]


class Plan(_Strict):
    format: str
    format_version: _Count
    seed: _Number
    lanes: _Rows
    shuffle: str
    max_seq_len: _Length | None
    datasets: dict[str, Part]
    stages: Annotated[list[Stage], Meta(min_length=1)]
    group_by_length: _Rows | None = None
    cache: Any = None
    exclusions: tuple[Exclusion, ...] = ()
    leftovers: tuple[LeftoverStep, ...] = ()
