"""`tfshards adopt`: a dataset made of TFRecord files that stay where they are."""

import json
import os
from collections.abc import Mapping
from typing import Any

from typing_extensions import Unpack

from tfshards._base.errors import InputError, OptionError, check_int
from tfshards._build.adoption import Adoption
from tfshards._build.adoption_steps import RESHARD
from tfshards._build.growth import Base
from tfshards._build.job import Job
from tfshards._build.options import WriteKeywords, WriteOptions, takes
from tfshards._build.recipe import make_recipe
from tfshards._format.dataset import Dataset
from tfshards._format.manifest import find_manifest
from tfshards._format.schema import Schema, parse_schema
from tfshards._inputs.files import InputFile, Inputs
from tfshards._inputs.skipped import Skipped
from tfshards._inputs.tfrecords import check_finished, declared, find_record_files
from tfshards._storage import storage


@takes(WriteOptions)
def adopt(
    inputs: Inputs,
    out_dir: storage.PathLike | None = None,
    *,
    token_key: str | None = None,
    samples_per_example: int = 1,
    schema: str | Mapping[str, Any] | None = None,
    split: str | None = None,
    **options: Unpack[WriteKeywords],
) -> Dataset:
    """Writes a manifest and an index for existing TFRecord files, without changing the files.

    Every record is read once, to check it and to find the schema.

    Args:
        inputs: A file, folder or glob of uncompressed TFRecord files, or a list of them.
        out_dir: Where the manifest and the index go. By default, the folder that holds the files.
        token_key: The int64 feature that holds token ids, if the files are one stream of tokens.
            Without it, each record is a row.
        samples_per_example: The number of rows that each record holds, laid end to end.
        schema: The dtypes and shapes of some fields of a row, such as `{"ids": ["int32", [128]]}`.
            It may be JSON text, or a file that holds it. Other fields are found from the records.
        split: The split to take from inputs that are named by split, such as `train`, or `all`.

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
    recipe = make_recipe("adopt", settings, files)
    job = Job(out_dir, write, recipe, inputs=files, writes_shards=False, base=base)
    adoption = Adoption(
        job, [found[file] for file in files], token_key, samples, given, known, class_names, skipped
    )
    return job.run(adoption, recipe["inputs"]["size"])


def _given_schema(schema: str | Mapping[str, Any]) -> Schema:
    if isinstance(schema, Mapping):
        return parse_schema(schema)
    is_text = not isinstance(schema, str | os.PathLike) or str(schema).lstrip().startswith("{")
    try:
        return parse_schema(json.loads(schema if is_text else storage.read(storage.to_url(schema))))
    except (json.JSONDecodeError, UnicodeDecodeError, TypeError, RecursionError) as error:
        raise OptionError(f"schema must be a JSON object, or a file of one: {error}.") from None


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
