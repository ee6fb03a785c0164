"""Dividing documents or rows between a training and a validation split, by their content."""

import dataclasses
import hashlib
import itertools
import numbers

import numpy as np

from tfshards._base.errors import OptionError, check_choice
from tfshards._format.columns import Columns, splits_of
from tfshards._format.encode import encode_records
from tfshards._format.schema import Field, Schema


@dataclasses.dataclass(frozen=True)
class Holdout:
    """The `fraction` that belongs to the validation split, if any, and the `split` to write."""

    fraction: float | None
    split: str | None

    def __post_init__(self) -> None:
        if self.fraction is None:
            if self.split not in (None, "train"):
                check_choice("split", self.split, ("train", "validation"))
                raise OptionError("--split=validation needs --holdout, such as --holdout=0.01.")
            object.__setattr__(self, "split", None)
            return
        if not isinstance(self.fraction, numbers.Real) or not 0 <= self.fraction < 1:
            raise OptionError(f"holdout must be a fraction in [0, 1); got {self.fraction!r}.")
        object.__setattr__(self, "fraction", float(self.fraction))
        check_choice("split", self.split, ("train", "validation"))

    def __bool__(self) -> bool:
        return self.fraction is not None

    def recipe(self) -> dict[str, object]:
        return {"holdout": self.fraction, "split": self.split}

    def wants(self, content: bytes | memoryview) -> bool:
        """Whether something belongs to the split that is being written.

        >>> [Holdout(0.5, "validation").wants(each) for each in (b"a", b"b", b"c")]
        [False, True, True]
        """
        place = int.from_bytes(hashlib.sha256(content).digest()[:8], "big")
        return (place < (self.fraction or 0) * 2**64) == (self.split == "validation")

    def wanted_rows(self, columns: Columns, schema: Schema) -> np.ndarray:
        """Goes by the record that each row would be under `store_as=list`."""
        as_lists = {name: Field(field.dtype, field.shape) for name, field in schema.items()}
        data, sizes = encode_records(columns, as_lists)
        view, bounds = memoryview(data), itertools.pairwise(splits_of(sizes).tolist())
        return np.array([self.wants(view[start + 12 : stop - 4]) for start, stop in bounds], bool)
