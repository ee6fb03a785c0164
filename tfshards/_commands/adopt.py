"""`tfshards adopt`: a dataset made of TFRecord files that stay where they are."""

import json
import os
from collections.abc import Mapping
from typing import Any

from typing_extensions import Unpack

from tfshards._base.errors import OptionError, check_int
from tfshards._build.build import build
from tfshards._build.options import WriteOptions
from tfshards._build.signatures import takes
from tfshards._commands.keywords import WriteKeywords
from tfshards._format.dataset import Dataset
from tfshards._format.schema import Schema, parse_schema
from tfshards._inputs.files import Inputs
from tfshards._sinks.adoption import Adoption
from tfshards._sources.datasets.loose import LooseFiles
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
    """
    write = WriteOptions(**options)
    samples = check_int("samples_per_example", samples_per_example, 1)
    if token_key and samples > 1:
        raise OptionError("A token stream has no samples. Drop token_key or samples_per_example.")
    if write.store_as != "list":
        raise OptionError("store_as cannot change files that are adopted. Use reshard.")
    given = {} if schema is None else _given_schema(schema)
    if given and token_key:
        raise OptionError("A token stream has its own schema. Drop token_key or schema.")
    source = LooseFiles(inputs, split)
    sink = Adoption(source.folder(out_dir), token_key, samples, given)
    return build("adopt", source, [], sink, write)


def _given_schema(schema: str | Mapping[str, Any]) -> Schema:
    if isinstance(schema, Mapping):
        return parse_schema(schema)
    is_text = not isinstance(schema, str | os.PathLike) or str(schema).lstrip().startswith("{")
    try:
        return parse_schema(json.loads(schema if is_text else storage.read(storage.to_url(schema))))
    except (json.JSONDecodeError, UnicodeDecodeError, TypeError, RecursionError) as error:
        raise OptionError(f"schema must be a JSON object, or a file of one: {error}.") from None
