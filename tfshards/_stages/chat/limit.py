"""The bound on an example's length."""

import dataclasses
from typing import NamedTuple

import numpy as np

from tfshards._base.choices import TooLong
from tfshards._base.errors import InputError, OptionError, check_choice, check_int
from tfshards._inputs.skipped import Skipped


class Side(NamedTuple):
    """The ids of a prompt with one answer, and which of them are targets."""

    ids: np.ndarray
    mask: np.ndarray


@dataclasses.dataclass(frozen=True)
class Limit:
    """`tfshards.tokenize_chat` describes the attributes."""

    max_length: int | None
    too_long: TooLong

    def __post_init__(self) -> None:
        check_choice("too_long", self.too_long, TooLong)
        if self.max_length is not None:
            object.__setattr__(self, "max_length", check_int("max_length", self.max_length, 1))
        elif self.too_long != "fail":
            raise OptionError("too_long needs --max_length, such as --max_length=4096.")

    def applied(self, sides: list[Side], skipped: Skipped) -> list[Side]:
        """Returns an example's sides within the limit, or none if it is left out."""
        length, most = max(len(side.ids) for side in sides), self.max_length
        if most is None or length <= most:
            return sides
        if self.too_long == "fail":
            others = "truncate or skip" if sides[0].mask.any() else "skip"
            raise InputError(
                f"an example has {length:,} tokens, and --max_length is {most:,}. Raise that, or "
                f"set --too_long to {others}."
            )
        if self.too_long == "skip":
            skipped.add("long_examples")
            return []
        if not all(side.mask[1:most].any() for side in sides):
            skipped.add("examples_left_with_no_target")
            return []
        skipped.note("truncated_examples", 1, "")
        skipped.add("targets", sum(int(side.mask[most:].sum()) for side in sides))
        return [Side(side.ids[:most], side.mask[:most]) for side in sides]
