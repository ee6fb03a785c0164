"""What `find` and `overlap` share: the datasets to search, their tokenizer, and the result."""

import collections
import functools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfshards._base.errors import OptionError, check_int
from tfshards._base.words import without_secrets
from tfshards._build.options import RunOptions
from tfshards._commands.scanning import Found, Scan, as_selection
from tfshards._flow.facts import token_fields
from tfshards._format import origins_file
from tfshards._format.ranges import Ranges
from tfshards._format.selection import Key, Selection
from tfshards._format.stored import Stored
from tfshards._plan import saved, tracing
from tfshards._plan.by_dataset import ByDataset
from tfshards._plan.plan import Plan
from tfshards._sinks.selection_folders import folder_name
from tfshards._sinks.selections import working_in
from tfshards._stages.finding.overlap import Overlap
from tfshards._stages.finding.text import FindText
from tfshards._storage import storage
from tfshards._tokenizers import files
from tfshards._view.found import Report


class FoundByDataset(ByDataset):
    """What was found in each of a plan's datasets."""

    _text = ""

    def __repr__(self) -> str:
        return self._text


class Search:
    """A search through a dataset, a selection, or all that a plan reads.

    Attributes:
        fields: The fields whose ids are searched.
        tokenizer_url: The file of the datasets' tokenizer, if they have one.
    """

    def __init__(
        self, command: str, source: Any, field: Key, steps: int | None, options: RunOptions
    ) -> None:
        self._command, self._options, self._steps = command, options, 0
        if isinstance(source, str | os.PathLike) and saved.is_plan(storage.to_url(source)):
            source = Plan.load(source)
        self._plan = source if isinstance(source, Plan) else None
        if self._plan:
            self._steps = check_int("steps", steps or 0, 0, self._plan._timeline.last_step())
        elif steps is not None:
            raise OptionError("steps is for a plan. Give the plan in place of the dataset.")
        self._sources = tracing.members_of(self._plan) if self._plan else [as_selection(source)]
        self.first = self._sources[0]._stored
        self.fields = token_fields(self.first, field)
        urls = (tokenizer_url(each._stored) for each in self._sources)
        self.tokenizer_url = next(filter(None, urls), None)

    def use_tokenizer(self, tokenizer: storage.PathLike | None) -> None:
        """Takes the tokenizer that the user has named, for ids that came without one."""
        if tokenizer is None:
            return
        if self.tokenizer_url:
            raise OptionError(f"tokenizer is not needed, since {self.first.path} has its own.")
        self.tokenizer_url = os.fspath(tokenizer)

    @functools.cached_property
    def tokenizer(self) -> files.TokenizerFile:
        if not self.tokenizer_url:
            raise OptionError(
                f"{self.first.path} has no tokenizer, so its text is not known. Name the one that "
                "made its ids, as in --tokenizer=gpt2."
            )
        return files.TokenizerFile.find(self.tokenizer_url)

    @functools.cached_property
    def engine(self) -> files.Tokenizer:
        return self.tokenizer.load()

    def run(
        self,
        stage: FindText | Overlap,
        condition: str,
        out_dir: storage.PathLike | None,
        details: Callable[[Selection, np.ndarray], Report],
        as_text: Callable[[Report, str], str] | None,
    ) -> Any:
        """Returns a `Found`, or one for each dataset. `details` reports the stage's findings."""
        results = FoundByDataset()
        for source, folder in zip(self._sources, self._folders(out_dir), strict=True):
            scan = Scan(self._command, source, folder, self._options)
            with working_in(scan.out_dir):
                found, findings = scan.search(stage, stage.condense, condition)
                if scan.out_dir:
                    found.save(scan.out_dir, bool(scan.options.overwrite))
            report = self._counts(source, found) | details(found, findings)
            text = as_text(report, source._stored.noun) if as_text else _as_json(report)
            results[report["dataset"]] = Found(found, report, text)
        if len(self._sources) == 1:
            return next(iter(results.values()))
        reports = [each.report for each in results.values()]
        results._text = "\n\n".join(map(str, results.values())) if as_text else _as_json(reports)
        return results

    def _folders(self, out_dir: storage.PathLike | None) -> Iterator[storage.PathLike | None]:
        seen = collections.Counter[str]()
        for source in self._sources:
            if out_dir is None or len(self._sources) == 1:
                yield out_dir
                continue
            seen[name := folder_name(storage.base_name(without_secrets(source.path)))] += 1
            name += f"({seen[name]})" if seen[name] > 1 else ""
            yield storage.join(storage.to_url(out_dir), name)

    def _counts(self, source: Selection, found: Selection) -> Report:
        path = without_secrets(source.path)
        counts: Report = {"dataset": path, "num_searched": len(source), "num_found": len(found)}
        if self._plan:
            firsts = self._plan._schedule(found).next_steps(0)
            counts |= {"steps": self._steps, "num_trained": int((firsts < self._steps).sum())}
        return counts

    def records(self, data: Stored, numbers: np.ndarray) -> dict[int, Report]:
        """Describes some documents or rows, whose numbers ascend: their origins, and any steps."""
        origins = origins_file.origins_at(data, numbers)
        found: dict[int, Report] = {
            number: {"number": number, "origin": origins.origin(index)}
            for index, number in enumerate(numbers.tolist())
        }
        if self._plan:
            exposures = self._plan.exposures(Selection(data, Ranges.of(numbers), ""), self._steps)
            for number, steps in exposures.items():
                found[number] |= {"steps": steps, "next_step": exposures.next_steps[number]}
        return found

    def steps_with(self, data: Stored, number: int, tokens: range | None) -> list[int]:
        """Returns the steps that have trained on a document or row, or on some of its `tokens`."""
        assert self._plan
        one = Selection(data, Ranges.of(np.array([number])), "")
        return self._plan._schedule(one, tokens).steps_before(self._steps)[0]


def tokenizer_url(data: Stored) -> str | None:
    return data.url(about["file"]) if (about := data.manifest.tokenizer) else None


def _as_json(report: Any) -> str:
    return json.dumps(report, indent=1)
