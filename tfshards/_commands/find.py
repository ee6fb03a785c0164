"""`tfshards find`: the documents or rows whose text holds a string."""

import contextlib
from typing import Any

import numpy as np
from typing_extensions import Unpack

from tfshards._base import log
from tfshards._base.errors import OptionError, check_int
from tfshards._build.options import RunOptions
from tfshards._build.signatures import takes
from tfshards._commands.keywords import RunKeywords
from tfshards._commands.searching import Search
from tfshards._flow.facts import Facts
from tfshards._format.selection import Key, Selection
from tfshards._plan.plan import Plan
from tfshards._stages.finding.text import FindText
from tfshards._storage import storage
from tfshards._tokenizers import library
from tfshards._tokenizers.files import Tokenizer
from tfshards._view.found import Report, matches_text


@takes(RunOptions)
def find(
    dataset: storage.PathLike | Selection | Plan,
    text: str,
    out_dir: storage.PathLike | None = None,
    *,
    ignore_case: bool = False,
    field: Key = None,
    steps: int | None = None,
    count: int = 10,
    json: bool = False,
    tokenizer: storage.PathLike | None = None,
    **options: Unpack[RunKeywords],
) -> Any:
    """Finds the documents or rows whose decoded text holds a string, however it was tokenized.

    Given a plan, it also says at which steps they were trained on.

    Args:
        dataset: A dataset, a selection, or a plan whose datasets to search.
        text: The string. It is no pattern, and may stand inside a word.
        out_dir: The folder to save the selection in. For a plan with several datasets, each gets
            `OUT_DIR/NAME`.
        ignore_case: Take upper and lower case as equal, in any script.
        field: For rows, the tokenized fields to search. By default, all are searched.
        steps: For a plan, the number of steps that the run has done. By default it is 0.
        count: The number of documents to show, each with its first match.
        json: Print the report as JSON.
        tokenizer: For a dataset that has no tokenizer, the one that made its ids.

    Returns:
        The selection, whose `report` is a dict of what was found. For a plan with several datasets,
        it is a dict with a selection for each.

        The report has the `dataset`, the numbers of documents `num_searched` and `num_found`, and
        the `num_matches` of the string. `matches` has the first in each of `count` documents: the
        `number` and `origin`, a row's `field`, the matching `text`, and what is `before` and
        `after` it. With a plan, the report has the `steps` done and the `num_trained` of the
        documents, and each listed document has its own `steps` and `next_step`. Its `match_steps`
        are the steps whose inputs had some of that first match.
    """
    if not isinstance(text, str) or not text:
        raise OptionError(f"find needs a string that is not empty; got {text!r:.80}.")
    count = check_int("count", count, 0)
    search = Search("find", dataset, field, steps, RunOptions(**options))
    search.use_tokenizer(tokenizer)

    def details(found: Selection, findings: np.ndarray) -> Report:
        data, numbers = found._stored, found._numbers.rows(range(min(count, len(found))))
        matches = []
        for number, record in search.records(data, numbers).items():
            facts = Facts(data, np.array([number]))
            matches.append(match := record | stage.first_match(facts))
            if "steps" in record:
                tokens = stage.first_tokens(facts) if data.manifest.kind == "tokens" else None
                match["match_steps"] = search.steps_with(data, number, tokens)
        return {"num_matches": int(findings.sum()), "matches": matches}

    with library.one_thread():
        stage = FindText(text, ignore_case, search.engine, search.fields)
        _warn_if_changed(text, ignore_case, search.engine)
        condition = f"holds {text!r}{' in any case' if ignore_case else ''}"
        return search.run(stage, condition, out_dir, details, None if json else matches_text)


def _warn_if_changed(text: str, ignore_case: bool, tokenizer: Tokenizer) -> None:
    """Some tokenizers lose case, accents or spaces, and no match would then be misleading."""
    with contextlib.suppress(library.UnencodableError, UnicodeError, TypeError):
        stored = tokenizer.decode(tokenizer.encode(text).tolist())
        fold = str.casefold if ignore_case else str
        if fold(text.strip()) not in fold(stored):
            log.warning(
                f"The tokenizer does not keep {text!r:.200} as it is. To find where it stood in "
                f"the input, search for {stored.strip()!r:.200}."
            )
