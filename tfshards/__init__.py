"""Exact, fast and reproducible TFRecord shards for `tf.data`.

The names in `__all__`, here and in `tfshards.memory`, `tfshards.numpy` and `tfshards.torch`, are
the public interface.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tfshards._base import errors as _errors
from tfshards._base.errors import (
    DatasetError,
    Error,
    InputError,
    MissingExtraError,
    OptionError,
    RangeError,
    StorageError,
    UserCodeError,
    WorkerError,
)

__version__ = "0.1.0"

if TYPE_CHECKING:
    from tfshards import memory
    from tfshards import numpy as numpy
    from tfshards import torch as torch
    from tfshards._commands.adopt import adopt
    from tfshards._commands.convert import convert
    from tfshards._commands.export import export
    from tfshards._commands.head import head
    from tfshards._commands.import_datastore import import_datastore
    from tfshards._commands.import_files import import_files
    from tfshards._commands.import_hdf5 import import_hdf5
    from tfshards._commands.import_memmap import import_memmap
    from tfshards._commands.import_table import import_table
    from tfshards._commands.import_tokens import import_tokens
    from tfshards._commands.inspect import inspect
    from tfshards._commands.pack import pack
    from tfshards._commands.query import query
    from tfshards._commands.reshard import reshard
    from tfshards._commands.tokenize import tokenize
    from tfshards._commands.tokenize_chat import tokenize_chat
    from tfshards._commands.trace import trace
    from tfshards._commands.verify import verify
    from tfshards._commands.write import write, write_tasks
    from tfshards._data.batches import eval_batches, train_batches
    from tfshards._data.read import read
    from tfshards._format.dataset import Dataset, open
    from tfshards._format.schema import Field
    from tfshards._format.selection import Selection
    from tfshards._memory.masked_lm import masked_lm_collater
    from tfshards._plan.plan import Plan

# Each name is imported on first use, so that only the readers ever load TensorFlow.
_MODULES = {
    "Dataset": "_format.dataset",
    "Field": "_format.schema",
    "Plan": "_plan.plan",
    "Selection": "_format.selection",
    "adopt": "_commands.adopt",
    "convert": "_commands.convert",
    "eval_batches": "_data.batches",
    "export": "_commands.export",
    "head": "_commands.head",
    "import_datastore": "_commands.import_datastore",
    "import_files": "_commands.import_files",
    "import_hdf5": "_commands.import_hdf5",
    "import_memmap": "_commands.import_memmap",
    "import_table": "_commands.import_table",
    "import_tokens": "_commands.import_tokens",
    "inspect": "_commands.inspect",
    "masked_lm_collater": "_memory.masked_lm",
    "open": "_format.dataset",
    "pack": "_commands.pack",
    "query": "_commands.query",
    "read": "_data.read",
    "reshard": "_commands.reshard",
    "tokenize": "_commands.tokenize",
    "tokenize_chat": "_commands.tokenize_chat",
    "trace": "_commands.trace",
    "train_batches": "_data.batches",
    "verify": "_commands.verify",
    "write": "_commands.write",
    "write_tasks": "_commands.write",
}

__all__ = [
    "Dataset",
    "DatasetError",
    "Error",
    "Field",
    "InputError",
    "MissingExtraError",
    "OptionError",
    "Plan",
    "RangeError",
    "Selection",
    "StorageError",
    "UserCodeError",
    "WorkerError",
    "adopt",
    "convert",
    "eval_batches",
    "export",
    "head",
    "import_datastore",
    "import_files",
    "import_hdf5",
    "import_memmap",
    "import_table",
    "import_tokens",
    "inspect",
    "masked_lm_collater",
    "memory",
    "open",
    "pack",
    "query",
    "read",
    "reshard",
    "tokenize",
    "tokenize_chat",
    "trace",
    "train_batches",
    "verify",
    "write",
    "write_tasks",
]


def __getattr__(name: str) -> Any:
    if name in ("memory", "numpy", "torch"):
        return importlib.import_module(f"tfshards.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'tfshards' has no attribute {name!r}")
    with _errors.may_need_tensorflow(f"tfshards.{name}"):
        return getattr(importlib.import_module(f"tfshards.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
