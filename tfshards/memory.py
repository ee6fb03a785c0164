"""Large tables of vectors, and the collaters that attach their rows to a batch by hash.

Arrays and passages need no TensorFlow. The other names import it on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tfshards._base import errors as _errors

if TYPE_CHECKING:
    from tfshards._memory.building import build_memory
    from tfshards._memory.collaters import make_collater_fn, mention_collater, retrieval_collater
    from tfshards._memory.components import load_memory
    from tfshards._memory.hashes import mention_hash, text_hash
    from tfshards._memory.making import check_passages, make_passages
    from tfshards._memory.sharded import load_sharded_array, save_sharded_array
    from tfshards._memory.table import MemoryTable

_MODULES = {
    "MemoryTable": "table",
    "build_memory": "building",
    "check_passages": "making",
    "load_memory": "components",
    "load_sharded_array": "sharded",
    "make_collater_fn": "collaters",
    "make_passages": "making",
    "mention_collater": "collaters",
    "mention_hash": "hashes",
    "retrieval_collater": "collaters",
    "save_sharded_array": "sharded",
    "text_hash": "hashes",
}

__all__ = [
    "MemoryTable",
    "build_memory",
    "check_passages",
    "load_memory",
    "load_sharded_array",
    "make_collater_fn",
    "make_passages",
    "mention_collater",
    "mention_hash",
    "retrieval_collater",
    "save_sharded_array",
    "text_hash",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tfshards.memory' has no attribute {name!r}")
    with _errors.may_need_tensorflow(f"tfshards.memory.{name}"):
        return getattr(importlib.import_module(f"tfshards._memory.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
