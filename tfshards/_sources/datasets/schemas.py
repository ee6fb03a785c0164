"""The schema that several datasets and TFRecord files have in common."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tfshards._base.errors import InputError, OptionError
from tfshards._build.runner import Runner
from tfshards._build.survey import surveyed
from tfshards._flow.flow import Flow, Task
from tfshards._format import foreign, layout
from tfshards._format.features import Survey
from tfshards._format.manifest import find_manifest
from tfshards._format.schema import Field, Schema, describe
from tfshards._format.stored import Stored
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.tfrecords import RecordFile, declared
from tfshards._sources.datasets.rows import Input
from tfshards._storage import storage


def common_schema(opened: Sequence[Input], runner: Runner) -> tuple[Schema, Schema]:
    """Returns the common schema, and the same fields as the bare TFRecord files store them."""
    found: Schema = {}
    schemas = {each.path: each.manifest.schema for each in opened if isinstance(each, Stored)}
    if files := [each for each in opened if isinstance(each, RecordFile)]:
        schemas[files[0].file.url] = found = _survey(files, runner)
        _check_no_manifest_knows_better(files, found)
    (first_name, first), *others = schemas.items()
    for other_name, other in others:
        for name in {**first, **other}:
            one, another = (str(schema.get(name, "missing")) for schema in (first, other))
            if one != another:
                raise InputError(
                    f'Column "{name}" is {one} in {first_name}, but {another} in {other_name}.'
                )
    return {name: Field(field.dtype, field.shape) for name, field in first.items()}, found


def _check_no_manifest_knows_better(files: Sequence[RecordFile], found: Schema) -> None:
    shards = (
        each.file.url for each in files if layout.SHARD.fullmatch(storage.base_name(each.file.url))
    )
    for folder in sorted(set(map(storage.parent, shards))):
        known = find_manifest(folder)
        if known and not known.adopted and known.schema != found:
            raise OptionError(
                f"{folder} is a dataset of {describe(known.schema)}, and its shards alone read as "
                f"{describe(found)}. Name the folder."
            )


def _survey_file(each: RecordFile, _: Skipped) -> Iterator[dict[str, Any]]:
    survey, url = Survey(), each.file.url
    for batch in each.batches():
        survey.see(foreign.parse_all(batch, url), url)
    yield vars(survey)


def _merged(surveys: Iterable[dict[str, Any]]) -> dict[str, Any]:
    whole = Survey()
    for each in surveys:
        whole.merge(Survey(**each))
    return vars(whole)


def _survey(files: Sequence[RecordFile], runner: Runner) -> Schema:
    """Finds the schema from every record, since a feature that a sample missed would be lost."""
    tasks = [Task(each.file.name, each, 1) for each in files]
    flow = Flow(tasks, _survey_file, len(files), "file")
    survey = Survey(**surveyed(runner, flow, _merged))
    if not survey.features:
        raise InputError(f"{files[0].file.url} holds no records with features. Check the path.")
    return survey.schema() | declared(files)[0]
