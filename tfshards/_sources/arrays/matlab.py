"""The arrays in MATLAB's version 7.3 files, which are HDF5 with the axes in reverse order."""

from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from tfshards._base.errors import InputError
from tfshards._inputs.skipped import Skipped

OWN_GROUPS = ("#refs#", "#subsystem#")  # They have the content of cells and objects.
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NUMBERS = ("double", "single", "logical", *_INTEGERS)


class Array:
    """A MATLAB array, with the attributes of a dataset of h5py. Its rows are on the first axis.

    A single number and an empty array have no shape.
    """

    def __init__(self, dataset: h5py.Dataset, matlab_class: str, rows: str) -> None:
        self._dataset, self.matlab_class, self.is_turned = dataset, matlab_class, rows == "first"
        step = -1 if self.is_turned else 1
        has_rows = dataset.shape != (1, 1) and "MATLAB_empty" not in dataset.attrs
        self.shape: Any = dataset.shape[::step] if has_rows else ()
        self.chunks = dataset.chunks and dataset.chunks[::step]
        self.dtype = np.dtype(bool) if matlab_class == "logical" else dataset.dtype

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        values = self._dataset[..., rows].T if self.is_turned else self._dataset[rows]
        return np.ascontiguousarray(values)


def as_saved(dataset: h5py.Dataset, rows: str) -> Any:
    """Returns an `Array` if MATLAB saved the dataset, and otherwise the dataset."""
    if "MATLAB_sparse" in dataset.parent.attrs:
        return Array(dataset, "sparse", rows)
    if (found := dataset.attrs.get("MATLAB_class")) is None or not dataset.shape:
        return dataset
    return Array(dataset, found.decode() if isinstance(found, bytes) else str(found), rows)


def check(datasets: Mapping[str, Any], url: str, skipped: Skipped) -> None:
    """Refuses arrays that are not plain numbers, and notes any that may lie sideways."""
    for name, array in datasets.items():
        if not isinstance(array, Array):
            continue
        if array.matlab_class not in _NUMBERS:
            raise InputError(
                f'{url}: "{name}" is a MATLAB {array.matlab_class}, and only arrays of numbers '
                "can be imported. To leave it out, name the others with --columns."
            )
        if array.is_turned and array.shape[-1] > array.shape[0]:
            size = " x ".join(map(str, array.shape))
            advice = f'"{name}" is {size} in MATLAB. If its last axis counts the rows, pass '
            skipped.note("matlab_arrays_with_a_longer_last_axis", 1, f"{advice}--matlab_rows=last.")


def hint(datasets: Mapping[str, Any]) -> str:
    """Returns a remedy for arrays that differ in length, if they agree in their last axis."""
    lasts = {a.shape[-1] if isinstance(a, Array) and a.is_turned else 0 for a in datasets.values()}
    is_alike = len(lasts) == 1 and 0 not in lasts
    return " If MATLAB's last axis counts the rows, pass --matlab_rows=last." if is_alike else ""
