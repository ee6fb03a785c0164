"""What a source, a stage or a sink declares about itself."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from tfshards._format.shard import SummingFile

# A file's bytes, or what writes them.
FileContent = bytes | Callable[[SummingFile], None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """What decides a job's output. A rerun resumes only if all of it is as it was.

    Attributes:
        lasting: The options that an append must keep. They go into the recipe.
        options: The other options that decide the bytes. They go into the recipe too.
        division: What decides how the input is divided into tasks, and not the output.
        software: The versions of the packages that do the work.
        files: Files to keep beside the shards, by name.
    """

    lasting: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    division: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    software: Mapping[str, str] = dataclasses.field(default_factory=dict)
    files: Mapping[str, FileContent] = dataclasses.field(default_factory=dict)

    def __or__(self, other: "Settings") -> "Settings":
        return Settings(**{k: {**own, **getattr(other, k)} for k, own in vars(self).items()})
