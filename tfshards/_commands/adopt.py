"""`tfshards adopt`: a dataset made of TFRecord files that stay where they are."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from tfshards._base.errors import InputError, OptionError, check_int
from tfshards._build.adoption import RESHARD, Context, IndexFile, is_shared
from tfshards._build.growth import Base
from tfshards._build.job import Job
from tfshards._build.options import WriteOptions
from tfshards._build.progress import progress_bar
from tfshards._build.recipe import make_recipe
from tfshards._build.steps import Step
from tfshards._build.workspace import Receipt, Workspace, digest, shard_key
from tfshards._format import storage
from tfshards._format.dataset import Dataset
from tfshards._format.features import Survey
from tfshards._format.manifest import STARTS_KEY, TOKEN_KEY, Manifest, Shard, find_manifest
from tfshards._format.schema import Field, Schema, describe, parse_schema
from tfshards._inputs.files import InputFile, Inputs
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.tfrecords import check_finished, declared, find_record_files, tfds_splits


def adopt(
    inputs: Inputs,
    out_dir: storage.PathLike | None = None,
    *,
    token_key: str | None = None,
    samples_per_example: int = 1,
    schema: str | Mapping[str, Any] | None = None,
    split: str | None = None,
    **options: Any,
) -> Dataset:
    """Writes a manifest and an index for existing TFRecord files, and leaves those untouched.

    Every record is read once, to check it and to find the schema.

    Args:
        inputs: A file, folder or glob of uncompressed TFRecord files, or a list of them.
        out_dir: Where the manifest and the index go. By default, the folder that holds the files.
        token_key: The int64 feature in which the files are one stream of tokens. Without it, each
            record is a row.
        samples_per_example: How many rows each record packs end to end.
        schema: The dtypes and shapes of some fields of a row, such as `{"ids": ["int32", [128]]}`.
            It may be JSON text, or a file that holds it. Other fields are found from the records.
        split: In a folder of TensorFlow Datasets, the split to take, such as `train`.
        **options: `workers`, `overwrite`, `append`, `runner` and `beam_options`.

    Returns:
        The dataset, opened.
    """
    write, skipped = WriteOptions(**options), Skipped()
    samples = check_int("samples_per_example", samples_per_example, 1)
    if token_key and samples > 1:
        raise OptionError("A token stream has no samples. Drop token_key or samples_per_example.")
    if write.store_as != "list":
        raise OptionError("store_as cannot change files that are adopted. Use reshard.")
    given = {} if schema is None else _given_schema(schema)
    if given and token_key:
        raise OptionError("A token stream has its own schema. Drop token_key or schema.")
    found = {each.file: each for each in find_record_files(inputs, skipped, split=split)}
    files, (known, class_names) = [], declared(list(found.values()))
    for file, compression, *_ in found.values():
        if compression:
            raise InputError(
                f"{file.url} is {compression}-compressed, so it cannot be sought in. {RESHARD}"
            )
        if file.name != file.url:
            raise InputError(
                f"{file.name} is a signed link, which a manifest must not hold. "
                "Use `tfshards reshard`."
            )
        files.append(file)
    out_dir = _out_dir(out_dir, files)
    if (base := Base.of(out_dir, write, "adopt")) and not (files := base.new_among(files)):
        return base.as_it_is()
    # TFDS describes whole records, and a schema that is given wins where it says something else.
    known = {} if token_key or samples > 1 else known
    given = known | {n: field for n, field in given.items() if str(field) != str(known.get(n))}
    settings: dict[str, Any] = {"token_key": token_key, "samples_per_example": samples}
    settings |= {"split": split} if split else {}
    settings |= {"schema": {name: vars(field) for name, field in given.items()}} if given else {}
    recipe, splits = make_recipe("adopt", settings, files), tfds_splits(list(found.values()))
    job = Job(
        out_dir, write, recipe, inputs=files, writes_shards=False, base=base, tfds_splits=splits
    )

    def writer(workspace: Workspace, receipts: dict[str, Receipt]) -> Manifest:
        steps = [
            IndexFile(n, found[file], digest(file)) for n, file in enumerate(files, job.first_shard)
        ]
        done = {(key, receipt.get("identity")) for key, receipt in receipts.items()}
        todo = [step for step in steps if (shard_key(step.number), step.identity) not in done]
        with progress_bar("adopt", sum(step.weight for step in todo), "B") as bar:

            def on_done(step: IndexFile, receipt: Receipt) -> list[Step]:
                receipts[shard_key(step.number)] = receipt
                bar.update(step.weight)
                return []

            job.runner.run(todo, Context(workspace, token_key, given, samples), on_done)
        manifest = _manifest(
            [receipts[shard_key(step.number)] for step in steps], token_key, samples, given, known
        )
        if base:
            manifest = dataclasses.replace(manifest, schema=_widened(manifest.schema, base))
        named = {name: names for name, names in class_names.items() if name in manifest.schema}
        return dataclasses.replace(manifest, class_names=named, **skipped.report())

    return job.run(writer, recipe["inputs"]["size"])


def _given_schema(schema: str | Mapping[str, Any]) -> Schema:
    if isinstance(schema, Mapping):
        return parse_schema(schema)
    is_text = not isinstance(schema, str | os.PathLike) or str(schema).lstrip().startswith("{")
    try:
        return parse_schema(json.loads(schema if is_text else storage.read(storage.to_url(schema))))
    except (json.JSONDecodeError, UnicodeDecodeError, TypeError, RecursionError) as error:
        raise OptionError(f"schema must be a JSON object, or a file of one: {error}.") from None


def _widened(schema: Schema, base: Base) -> Schema:
    """A feature of any length may happen to have one length in the new files."""
    free = {name: field for name, field in base.manifest.schema.items() if field.is_ragged}
    return schema | {n: f for n, f in free.items() if schema.get(n, f).dtype == f.dtype}


def _out_dir(out_dir: storage.PathLike | None, files: list[InputFile]) -> str:
    folders = {storage.parent(file.url) for file in files}
    if out_dir is None and len(folders) > 1:
        raise OptionError(
            "The files lie in several folders. Say where the manifest goes, with --out_dir."
        )
    folder = storage.to_url(out_dir or min(folders))
    old, targets = find_manifest(folder), [storage.real_url(file.url) for file in files]
    check_finished(targets)
    # Replacing that dataset would remove the very files to adopt.
    if old and not old.adopted and storage.real_url(folder) in map(storage.parent, targets):
        raise OptionError(
            f"{folder} is a dataset already. Use it as it is, or give another out_dir."
        )
    return folder


def _manifest(
    receipts: list[Receipt], token_key: str | None, samples: int, given: Schema, known: Schema
) -> Manifest:
    survey = Survey()
    for receipt in receipts:
        survey.merge(Survey(**receipt["survey"]))
    schema, shards = survey.schema(), [Shard(**receipt["shard"]) for receipt in receipts]
    if not schema:
        raise InputError("The files hold no records with features. Check the path.")
    for name in (name for name in given if name not in schema and name not in known):
        raise InputError(f'No record has "{name}" (found: {", ".join(schema)}). Check the schema.')
    given = survey.as_stored(given)
    is_stream = token_key or (
        set(schema) <= {TOKEN_KEY, STARTS_KEY}
        and all(f.shape for f in schema.values())
        and not given
    )
    if is_stream and all(shard.records <= 1 for shard in shards):
        raise InputError(f"Each file is one long record, so it cannot be sought in. {RESHARD}")
    if not token_key:
        return (
            _of_samples(survey, given, shards, samples)
            if samples > 1
            else Manifest("rows", schema | given, shards, adopted=True)
        )
    schema |= {name: Field("int32", (-1,)) for name in (token_key, STARTS_KEY) if name in schema}
    full = {length for receipt in receipts for length in receipt["full"]}
    longest = max([*full, *(length for receipt in receipts for length in receipt["last"])])
    return Manifest(
        "tokens",
        schema,
        shards,
        token_key,
        vocab_size=max(receipt["max_id"] for receipt in receipts) + 1,
        record_tokens=longest if longest and full <= {longest} else None,
        adopted=True,
    )


def _of_samples(survey: Survey, given: Schema, shards: list[Shard], samples: int) -> Manifest:
    """A feature with one value for a whole record, such as an id, goes to each of its rows."""
    schema = survey.schema()
    shared = [name for name, field in (schema | given).items() if is_shared(name, field, survey)]
    for name, field in (schema | given).items():
        if field.is_ragged or (name not in given and field.shape and field.size % samples):
            raise InputError(
                f'Feature "{name}" is {field}, which does not divide into {samples} samples. '
                "Check --samples_per_example."
            )
    if len(shared) == len(schema):
        raise InputError(
            f"The records hold only {describe(schema)}, so they pack no {samples} samples."
        )
    rows = {
        name: Field(field.dtype, (field.size // samples,) if field.size > samples else ())
        for name, field in schema.items()
    }
    return Manifest(
        "rows", rows | given, shards, adopted=True, samples_per_record=samples, shared_fields=shared
    )
