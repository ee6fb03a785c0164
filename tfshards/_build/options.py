"""The options that every writing command shares."""

import dataclasses
import re
from collections.abc import Iterable, Sequence

from tfshards._base.choices import RunnerName, StoreAs
from tfshards._base.cores import usable_cores
from tfshards._base.errors import OptionError, as_names, check_choice, check_int, import_extra

MAX_SHARDS = 1_000_000
_NO = ("0", "f", "false", "n", "no", "none", "null", "off")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How a job runs.

    Attributes:
        workers: The number of worker processes. By default, one for each CPU that this process may
            use.
        overwrite: Replace what `out_dir` holds. Only files that tfshards wrote are removed.
        runner: Where the work runs: `local` on this machine's cores, or `beam` as Apache Beam
            pipelines.
        beam_options: Beam's own flags, such as `--runner=DataflowRunner`. Can be given more than
            once.
    """

    workers: int | None = None
    overwrite: bool = False
    runner: RunnerName = "local"
    beam_options: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check_is_bool("overwrite", self.overwrite)
        if self.workers is not None:
            check_int("workers", self.workers, 1)
        check_choice("runner", self.runner, RunnerName)
        object.__setattr__(self, "beam_options", _beam_flags(self.beam_options))
        if self.runner == "beam":
            import_extra("apache_beam", "beam", "--runner=beam")
        elif self.beam_options:
            raise OptionError("--beam_options has no effect without --runner=beam.")

    def _for_reading(self, paths: Iterable[str], *, is_small: bool = False) -> "WriteOptions":
        """Returns the options of a job that reads some datasets, which may get one worker.

        No other process sees memory://, and for a small job starting workers takes the most time.
        """
        is_alone = any(path.startswith("memory://") for path in paths)
        is_alone |= is_small and self.workers is None
        options = WriteOptions(**vars(self))
        return dataclasses.replace(options, workers=1) if is_alone else options

    @property
    def _processes(self) -> int:
        if self.workers is not None:
            return int(self.workers)
        return usable_cores()


def _check_is_bool(name: str, value: object) -> None:
    # Text from a configuration file would count as true, and a dataset would be replaced.
    if isinstance(value, str) and value.strip().lower() in _NO:
        raise OptionError(f"{name} must be True or False; got the text {value!r}.")


def _beam_flags(given: Sequence[str]) -> tuple[str, ...]:
    """Returns a flat tuple of flags. Each given string may hold one flag or several.

    >>> _beam_flags(["--project=p --region r", '--labels={"a": "b c"}'])
    ('--project=p', '--region', 'r', '--labels={"a": "b c"}')
    """
    listed = [given] if isinstance(given, str) else given
    if not (isinstance(listed, Sequence) and all(isinstance(each, str) for each in listed)):
        raise OptionError(f"beam_options must be a list of flags; got {given!r}.")
    flags = (flag for each in listed for flag in re.split(r"\s+(?=--)", each.strip()))
    return tuple(part for flag in flags for part in ([flag] if "=" in flag else flag.split()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class WriteOptions(RunOptions):
    """How a dataset is written. It has all of `RunOptions`, and the attributes below.

    Attributes:
        store_as: How numbers are stored. `list` stores them as Int64List and FloatList, which any
            TFRecord reader expects. `bytes` stores arrays as raw bytes, which is faster to write
            and to read.
        append: Add to the dataset in `out_dir`. Only the inputs that are not yet in it are read.
    """

    store_as: StoreAs = "list"
    append: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("store_as", self.store_as, StoreAs)
        _check_is_bool("append", self.append)
        if self.append and self.overwrite:
            raise OptionError("--append keeps a dataset, and --overwrite replaces it. Pass one.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowOptions(WriteOptions):
    """How a row dataset is written. It has all of `WriteOptions`, and the attributes below.

    Attributes:
        num_shards: The number of shards. Their sizes differ by at most one row. By default, there
            is one shard for about every 256 MB.
        seed: The seed for shuffling the rows across all inputs. Without one, the rows keep their
            order.
        index_fields: The fields to index for `query`, such as `label,name`. Each must hold one
            number, string or bytes value. By default, `convert` and `reshard` index the same fields
            as their input does.
    """

    num_shards: int | None = None
    seed: int | None = None
    index_fields: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, low, high in [("num_shards", 1, MAX_SHARDS), ("seed", 0, 2**63 - 1)]:
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_int(name, getattr(self, name), low, high))
        if self.index_fields is not None:
            object.__setattr__(self, "index_fields", as_names("index_fields", self.index_fields))
