"""The options that every writing command shares."""

import dataclasses
import os

from tfshards.errors import check_choice, check_int
from tfshards.format.schema import STORE_AS


@dataclasses.dataclass(frozen=True, kw_only=True)
class WriteOptions:
    """How a dataset is written.

    Attributes:
        store_as: `list` stores numbers as Int64List and FloatList, which any TFRecord reader
            expects. `bytes` stores arrays as raw bytes, which is faster to write and to read.
        workers: The number of processes. By default, the CPUs that this process may use.
        overwrite: Replace the dataset in `out_dir`. Only files that tfshards wrote are removed.
    """

    store_as: str = "list"
    workers: int | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        check_choice("store_as", self.store_as, STORE_AS)
        if self.workers is not None:
            check_int("workers", self.workers, 1)

    @property
    def processes(self) -> int:
        if self.workers is not None:
            return int(self.workers)
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1
