"""`tfshards select`: some of a dataset's documents or rows, without a copy."""

from typing_extensions import Unpack

from tfshards._base.errors import OptionError, as_names
from tfshards._build.build import Stage
from tfshards._build.options import RunOptions
from tfshards._build.signatures import takes
from tfshards._commands.keywords import RunKeywords
from tfshards._commands.scanning import Scan, Selections, as_sources
from tfshards._format.ranges import Ranges
from tfshards._format.selection import Key, Selection
from tfshards._sinks.selections import Gathered, working_in
from tfshards._stages.selecting import sql
from tfshards._stages.selecting.condition import Condition, bad_condition
from tfshards._stages.selecting.draws import ALL, Sample
from tfshards._stages.selecting.field_types import Types
from tfshards._storage import storage


@takes(RunOptions)
def select(
    dataset: storage.PathLike | Selection,
    out_dir: storage.PathLike | None = None,
    *,
    where: str | None = None,
    sample: float | None = None,
    seed: int = 0,
    key: Key = None,
    within: Selections = (),
    without: Selections = (),
    **options: Unpack[RunKeywords],
) -> Selection:
    """Filters or samples a dataset's documents or rows, and copies no data.

    The selection can be used wherever a dataset can. `reshard` makes a copy of it.

    Args:
        dataset: A dataset, or a selection to narrow.
        out_dir: The folder to save the selection in. Without one, it is only counted.
        where: An SQL condition, such as "lang = 'en' AND num_tokens >= 64". It sees a row's fields,
            or a document's kept fields with `number`, `file`, `row`, `num_tokens` and
            `num_targets`.
        sample: The share to take at random, from 0 to 1.
        seed: The seed that decides the sample.
        key: The fields whose equal values are sampled together. By default, equal documents or rows
            are.
        within: Take only what is also in each of these selections. They may be of a dataset that
            this one was packed or resharded from.
        without: Leave out what is in any of these selections, which may be as for `within`.

    Returns:
        The selection.
    """
    scan, fields = Scan("select", dataset, out_dir, RunOptions(**options)), as_names("key", key)
    if sample is None and (fields or seed):
        raise OptionError("--seed and --key have no effect without --sample.")
    if where is not None and not isinstance(where, str):
        raise OptionError(f"where must be an SQL condition, as text; got {where!r:.80}.")
    with working_in(scan.out_dir):
        result = scan.source
        for other in as_sources("within", within):
            result &= scan.carried(other)
        for other in as_sources("without", without):
            result -= scan.carried(other)
        stages, said, draws = list[Stage](), [] if where is None else [where], result._draws
        if sample is not None:
            scan.check_fields("key", [] if fields == [ALL] else fields)
            stages.append(Sample(sample, seed, fields, draws.samples))
            by = f" by {','.join(fields)}" if fields else ""
            said.append(f"in a sample of {sample:g} with seed {seed}{by}")
            draws = draws._replace(samples=draws.samples + 1)
        if said:
            found = _gathered(scan, result, where, stages).get(None, (Ranges.below(0), None))
            result = result._narrowed(*found, said, draws)
        if scan.out_dir:
            result.save(scan.out_dir, bool(scan.options.overwrite))
    return result


def _gathered(scan: Scan, members: Selection, where: str | None, stages: list[Stage]) -> Gathered:
    def attempt(types: Types) -> Gathered:
        try:
            condition = Condition(str(where), sql.names_in(str(where)), types)
        except sql.SqlError as error:
            raise bad_condition(str(where), str(error), types) from None
        return scan.gather(members, [condition, *stages], bool(scan.out_dir))

    if not len(members):
        return {}
    return scan.gather(members, stages, True) if where is None else scan.with_types(attempt)
