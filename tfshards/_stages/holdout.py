"""The stage that divides records between a training and a validation split, by their keys."""

import dataclasses
import hashlib
import math
import numbers
import shlex
from collections.abc import Iterator, Sequence

from tfshards._base.errors import Error, InputError, OptionError, as_names, check_choice
from tfshards._build.appending import Appending
from tfshards._build.build import Stage
from tfshards._build.job import Job
from tfshards._build.recipe import inputs_digest
from tfshards._build.settings import Settings
from tfshards._flow.bad_rows import BadRowError, reject
from tfshards._flow.batch import Absent, Batch
from tfshards._flow.flow import Flow
from tfshards._flow.needs import Needs, holding
from tfshards._format.manifest import Manifest, find_manifest
from tfshards._format.recipe import Recipe
from tfshards._inputs.skipped import Skipped
from tfshards._stages.keys import NEEDS_KEY, Keys, by_fields
from tfshards._storage import storage

# A split is refused if it has under half of its share or over twice as much, unless distinct keys
# could well have done that by chance.
_FAR, _DEVIATIONS = 2, 6
_SIBLINGS = 200  # The other split is looked for among this many folders beside the dataset.
_RETYPING = {
    "columns": "--columns",
    "dtypes": "--dtype",
    "fill": "--fill",
    "optional": "--optional",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitOptions:
    """Which split a run writes.

    Attributes:
        holdout: The fraction of the records that belongs to the validation split.
        holdout_key: The fields that decide a record's split, such as `url`, or `all`. By default, a
            document's text, a conversation's first question, a table's first tokenized column or a
            file's content.
        split: With `holdout`, the split to write: `train`, which is the default, or `validation`.
            Otherwise, the split to take from inputs that are named by split, or `all`.
    """

    holdout: float | None = None
    holdout_key: Sequence[str] = ()
    split: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "holdout_key", as_names("holdout_key", self.holdout_key))
        if self.holdout is None:
            if self.holdout_key:
                raise OptionError("holdout_key needs --holdout, such as --holdout=0.01.")
            return
        if not isinstance(self.holdout, numbers.Real) or not 0 <= float(self.holdout) < 1:
            raise OptionError(f"holdout must be a fraction in [0, 1); got {self.holdout!r}.")
        check_choice("split", self.split or "train", ("train", "validation"))

    @property
    def of_files(self) -> str | None:
        """The split to take from inputs that are named by split."""
        return self.split if self.holdout is None else None

    @property
    def is_by_all(self) -> bool:
        return self.holdout_key == ["all"]


class Holdout(Stage):
    """Keeps the records of one split. With no fraction, it keeps all.

    Args:
        options: The user's choices.
        noun: What to call a record.
        default: The keys to use if the user names none. With None, the user must.
        whole: The keys for `all`.
    """

    def __init__(self, options: SplitOptions, noun: str, default: Keys | None, whole: Keys) -> None:
        self.settings, self._options = Settings(lasting={"holdout": None}), options
        self._fraction = None if options.holdout is None else float(options.holdout)
        if self._fraction is None:
            return
        fields = options.holdout_key
        if options.is_by_all:
            keys, fields = whole, ()
        elif default and fields in ([], [default.name]):
            keys, fields = default, ()
        elif fields:
            keys = by_fields(fields)
        else:
            raise OptionError(NEEDS_KEY)
        self._keys, self._noun, self._split = keys, noun, options.split or "train"
        rule = {"holdout": self._fraction, "split": self._split, "holdout_key": keys.name}
        self.settings = Settings(lasting=rule)
        self.needs = Needs(
            (holding(*keys.fields),), exact_numbers=bool(fields), whole_documents=True
        )

    def check_append(self, appending: Appending) -> None:
        earlier = appending.manifest.recipe["options"]
        if earlier.get("holdout") is not None and "holdout_key" not in earlier:
            reason = "its holdout follows the rule of an earlier release, and would mix the splits"
            appending.refuse(reason, "Write both splits again.")

    def apply(self, flow: Flow, job: Job) -> Flow:
        if self._fraction is None:
            return flow
        flags = [flag for name, flag in _RETYPING.items() if job.settings.options.get(name)]
        if flags and self._options.is_by_all:
            raise InputError(
                f"--holdout_key=all is the row as it is written, so with {flags[0]} the two splits "
                "could get other keys, and overlap. Name the key's columns in both runs, as in "
                "--holdout_key=text,label."
            )
        if not self._options.holdout_key:
            self._check_other_split(job)
        job.checks.append(self._check_shares)
        self._bad_rows = flow.bad_rows
        return flow.then(self._of_split)

    def _check_other_split(self, job: Job) -> None:
        """Refuses the default key if these inputs' other split lies nearby, and has another key."""
        parent, keys = storage.parent(job.out_dir), {}
        inputs = inputs_digest(job.inputs or ())
        entries = storage.listing_if_allowed(parent) or {}
        names = sorted(name for name in entries if entries[name]["type"] == "directory")
        folders = [storage.join(parent, name) for name in names[:_SIBLINGS]]
        recipes = storage.for_each(_recipe_of, folders, parent)
        for folder, recipe in zip(folders, recipes, strict=True):
            options = recipe.get("options", {})
            is_other = options.get("split") != self._split and folder != job.out_dir
            if is_other and "holdout_key" in options and recipe["inputs"].get("sha256") == inputs:
                keys[options["holdout_key"]] = folder
        if keys and self._keys.name not in keys:
            key, folder = keys.popitem()
            raise InputError(
                f"{folder} is the other split of these inputs by {key}, and this run would go by "
                f"{self._keys.name}, so the two would overlap. Pass "
                f"--holdout_key={shlex.quote(key)}, or --holdout_key="
                f"{shlex.quote(self._keys.name)} if they are not meant as a pair."
            )

    def _of_split(self, batches: Iterator[Batch], skipped: Skipped) -> Iterator[Batch]:
        for batch in batches:
            for name in self._keys.fields:
                has = [value is not Absent for value in batch.column(name)]
                if lacking := has.count(False):
                    remedy = "Check --holdout_key, or mend the row."
                    error = BadRowError(f'no "{name}" to decide its split', remedy)
                    reject(error, batch.place(has.index(False)), self._bad_rows, skipped, lacking)
                    batch = batch.only(has)
            splits = list(map(self._split_of, self._keys.of(batch)))
            skipped.splits.update(filter(None, splits))
            is_kept = [split in (None, self._split) for split in splits]
            skipped.add(f"{self._noun}s_of_the_other_split", is_kept.count(False))
            yield batch.only(is_kept)

    def _split_of(self, key: bytes | memoryview | None) -> str | None:
        if key is None:
            return None
        place = int.from_bytes(hashlib.sha256(key).digest()[:8], "big")
        return "validation" if place < (self._fraction or 0) * 2**64 else "train"

    def _check_shares(self, manifest: Manifest) -> None:
        """Refuses splits whose sizes show that some keys are very common."""
        total, fraction = sum(manifest.splits.values()), self._fraction or 0
        for split, share in [("validation", fraction), ("train", 1 - fraction)]:
            count, expected = manifest.splits.get(split, 0), share * total
            by_chance = _DEVIATIONS * math.sqrt(expected * (1 - share)) + 3
            if (
                not expected / _FAR <= count <= expected * _FAR
                and abs(count - expected) > by_chance
            ):
                raise InputError(
                    f"The {split} split would get {count:,} of {total:,} records, and its share is "
                    f"{expected:,.0f}. Records with equal keys stay together, and too many have "
                    f"the same {self._keys.name}. Name other fields with --holdout_key, or `all`."
                )


def _recipe_of(folder: str) -> Recipe:
    try:
        return manifest.recipe if (manifest := find_manifest(folder)) else {}
    except Error:  # The folder is no part of this job.
        return {}
