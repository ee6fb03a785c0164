"""`tfshards reshard`: datasets and TFRecord files to one new dataset."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tfshards._base.errors import InputError, OptionError
from tfshards._build import commit
from tfshards._build.growth import Base
from tfshards._build.job import Content, Job
from tfshards._build.lock import locked
from tfshards._build.options import RowOptions
from tfshards._build.recipe import Recipe, make_recipe
from tfshards._build.rows import write_rows
from tfshards._build.runner import Runner
from tfshards._build.survey import surveyed
from tfshards._build.tokens import RECORD_TOKENS, SHARD_TOKENS, TokenSizes, write_tokens
from tfshards._format import foreign, layout, storage
from tfshards._format.dataset import Dataset
from tfshards._format.manifest import find_manifest
from tfshards._format.same_tokenizer import check_same_tokenizer
from tfshards._format.schema import Field, Schema, as_stored, describe
from tfshards._format.stored import Stored
from tfshards._inputs.files import InputFile, Inputs, as_list, as_they_are, find_folders
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.tfrecords import RecordFile, check_finished, find_record_files, is_dataset
from tfshards._sources import datasets
from tfshards._sources.datasets import Input
from tfshards._sources.source import Source, Task


def reshard(
    inputs: Inputs,
    out_dir: storage.PathLike,
    *,
    shard_tokens: int | None = None,
    record_tokens: int | None = None,
    drop_remainder: bool = False,
    token_key: str | None = None,
    **options: Any,
) -> Dataset:
    """Merges, splits, shuffles or re-encodes datasets, or anybody's TFRecord files.

    With a seed, rows are shuffled, or a token dataset's whole documents.

    Args:
        inputs: Datasets, or files, folders or globs of TFRecord files, compressed or not.
        out_dir: The new dataset's folder.
        shard_tokens: For tokens, those in every shard but the last; by default 16,777,216.
        record_tokens: For tokens, those in every record but a shard's last; by default 8,192.
        drop_remainder: Leave no short record: round `shard_tokens` down to whole records, and drop
            the tokens after the last whole one. They are counted as skipped.
        token_key: The int64 feature in which files or rows are one stream of tokens. Their other
            features are left out.
        **options: `num_shards`, `seed`, `index_fields`, `store_as`, `workers`, `overwrite`,
            `append`, `runner` and `beam_options`.

    Returns:
        The dataset, opened.
    """
    out_dir, write, skipped = storage.to_url(out_dir), RowOptions(**options), Skipped()
    completed = _complete_in_place(out_dir)
    opened = [each for path in as_list(inputs) for each in _open(path, out_dir, skipped)]
    files = [_fingerprint(each) if isinstance(each, Stored) else each.file for each in opened]
    if base := Base.of(out_dir, write, "reshard"):
        if any(_is_in(file.url, out_dir) for file in files):
            raise OptionError(
                f"{out_dir} cannot be appended to itself. Leave it out of the inputs."
            )
        new = set(base.new_among(files))
        opened = [each for each, file in zip(opened, files, strict=True) if file in new]
        if not (files := [file for file in files if file in new]):
            return base.as_it_is()
    stored = [each for each in opened if isinstance(each, Stored)]
    loose = [each.file for each in opened if isinstance(each, RecordFile)]
    # An adopted shard can be replaced while its manifest stays.
    watched = loose + as_they_are([url for each in stored for url in each.places[1:]])
    if token_key is None and not any(each.manifest.kind == "tokens" for each in stored):
        if shard_tokens or record_tokens or drop_remainder:
            raise OptionError(
                "These are rows. Use --num_shards, or name their tokens with --token_key."
            )
        fields = _row_schema(opened, Runner(write, out_dir))
        schema = {name: as_stored(field, write.store_as) for name, field in fields.items()}
        if write.index_fields is None and not base:
            indexed = [name for each in stored for name in each.manifest.index_fields]
            write = dataclasses.replace(write, index_fields=indexed)
        about, kept = _common_tokenizer(stored, loose)
        recipe = make_recipe("reshard", write._recipe(), files)
        job = Job(out_dir, write, recipe, files=kept, inputs=watched, base=base, taken=files)
        if completed == _call(job.recipe, out_dir):
            return Dataset(out_dir)
        return write_rows(
            job, datasets.row_source(opened, schema, skipped), schema, tokenizer=about
        )

    if write.index_fields:
        raise OptionError("These are tokens, which have no fields to index. Drop --index_fields.")
    if write.num_shards:
        raise OptionError("These are tokens. Use --shard_tokens instead of --num_shards.")
    for each in opened:
        _check_tokens(each, token_key, write.seed is not None)
    sizes = TokenSizes(
        SHARD_TOKENS if shard_tokens is None else shard_tokens,
        RECORD_TOKENS if record_tokens is None else record_tokens,
        drop_remainder,
    )
    about, kept = _common_tokenizer(stored, loose)
    if about and (encoded := about.pop("fields", None)) and token_key not in encoded:
        about, kept = None, {}
    bounds = [each.manifest.vocab_size if isinstance(each, Stored) else None for each in opened]
    recipe = make_recipe(
        "reshard", {"token_key": token_key, **vars(sizes), **write._recipe()}, files
    )
    if completed == _call(recipe, out_dir):
        return Dataset(out_dir)
    return write_tokens(
        Job(out_dir, write, recipe, files=kept, inputs=watched, base=base, taken=files),
        datasets.token_source(opened, token_key, write.seed is not None, skipped),
        sizes,
        max_id=max(filter(None, bounds)) - 1 if all(bounds) else None,
        tokenizer=about,
        seed=write.seed,
    )


def _common_tokenizer(
    stored: Sequence[Stored], loose: Sequence[InputFile]
) -> tuple[dict[str, Any] | None, dict[str, Content]]:
    """Returns what the manifest says of the tokenizer, and the file to keep."""
    check_same_tokenizer({each.path: each.manifest.tokenizer for each in stored})
    abouts = [each.manifest.tokenizer or {} for each in stored]
    if loose or not all(abouts):
        return None, {}
    # An id is recorded as the BOS or EOS only if it frames the documents of all the datasets.
    ends = (end for end in ("bos_id", "eos_id") if len({each.get(end) for each in abouts}) > 1)
    name = abouts[0]["file"]
    return abouts[0] | dict.fromkeys(ends), {name: storage.read(stored[0].url(name))}


def _complete_in_place(out_dir: str) -> Any:
    """Completes the interrupted commit of a job that read `out_dir`, and returns its `_call`.

    Until then that input does not open, and afterwards it is the job's result.
    """
    plan = commit.interrupted_commit(out_dir)
    recipe = plan["manifest"]["recipe"] if plan else {}
    if recipe.get("command") != "reshard":
        return None
    if not any(_is_in(file["url"], out_dir) for file in recipe["inputs"]["files"]):
        return None
    with locked(out_dir):
        commit.complete_commit(out_dir)
    return _call(recipe, out_dir)


def _call(recipe: Recipe, out_dir: str) -> Any:
    """What is the same in a recipe before and after the job has replaced its own input."""
    files = recipe["inputs"]["files"]
    return recipe["options"], [file for file in files if not _is_in(file["url"], out_dir)]


def _is_in(url: str, folder: str) -> bool:
    return storage.real_url(folder) in map(storage.real_url, (url, storage.parent(url)))


def _open(path: storage.PathLike, out_dir: str, skipped: Skipped) -> Sequence[Input]:
    folders = [storage.to_url(path)] if is_dataset(path) else find_folders(path)
    if out_dir in folders and out_dir != storage.to_url(path):
        folders.remove(out_dir)
        _check_is_earlier_result(out_dir, path)
    if not folders or not all(map(is_dataset, folders)):
        # A glob may name the shards of another dataset, and then those are wanted.
        files = find_record_files(path, skipped, out_dir)
        files = [each for each in files if not _is_output(each, out_dir)] or files
        check_finished([each.file.url for each in files])
        return files
    opened = [Stored(folder) for folder in folders]
    for each in opened:
        each.check_copyable()
    return opened


def _check_is_earlier_result(out_dir: str, pattern: storage.PathLike) -> None:
    """A glob's match of `out_dir` is passed over only if it has no data of its own."""
    if not (old := find_manifest(out_dir)):
        return
    sources = {file["url"] for file in old.recipe.get("inputs", {}).get("files", ())}
    if old.recipe.get("command") != "reshard" or not sources <= {*find_folders(pattern)} - {
        out_dir
    }:
        raise OptionError(
            f"{pattern} matches out_dir, {out_dir}, whose data would be lost. Name the inputs "
            "one by one, or choose another out_dir."
        )


def _is_output(each: RecordFile, out_dir: str) -> bool:
    url = each.file.url
    return storage.parent(url) == out_dir and layout.is_data_file(storage.base_name(url))


def _fingerprint(data: Stored) -> InputFile:
    """A dataset's manifest has the checksum of all its data."""
    return InputFile(data.path, data.size, hashlib.sha256(data.manifest.to_bytes()).hexdigest())


def _check_tokens(each: Input, token_key: str | None, shuffling: bool) -> None:
    name = each.path if isinstance(each, Stored) else each.file.url
    if not (isinstance(each, Stored) and each.manifest.kind == "tokens"):
        if token_key is None:
            raise OptionError(
                f"{name} is no token dataset, unlike another input. Name its tokens with "
                "--token_key."
            )
        if isinstance(each, Stored) and "int" not in getattr(
            each.manifest.schema.get(token_key), "dtype", ""
        ):
            raise InputError(
                f'{name} has no integer field "{token_key}" (found: '
                f"{', '.join(each.manifest.schema)})."
            )
    totals = each.manifest.totals() if isinstance(each, Stored) else {}
    if shuffling and not totals.get("num_documents") and totals.get("num_records") != 0:
        raise OptionError(
            f"{name} records no documents, so there are none to shuffle. Drop --seed."
        )


def _row_schema(opened: Sequence[Input], runner: Runner) -> Schema:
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
    return {name: Field(field.dtype, field.shape) for name, field in first.items()}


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
    survey, url = foreign.Survey(), each.file.url
    for batch in foreign.in_batches(foreign.payloads(url, each.compression)):
        survey.see(foreign.parse_all(batch, url), url)
    yield vars(survey)


def _merged(surveys: Iterable[dict[str, Any]]) -> dict[str, Any]:
    whole = foreign.Survey()
    for each in surveys:
        whole.merge(foreign.Survey(**each))
    return vars(whole)


def _survey(files: Sequence[RecordFile], runner: Runner) -> Schema:
    """Reads every record, since a feature that a sample missed would be lost."""
    tasks = [Task(each.file.name, each, 1) for each in files]
    source = Source(tasks, _survey_file, len(files), "file")
    survey = foreign.Survey(**surveyed(runner, source, _merged))
    if not survey.features:
        raise InputError(f"{files[0].file.url} holds no records with features. Check the path.")
    return survey.schema()
