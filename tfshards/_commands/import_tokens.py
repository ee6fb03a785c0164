"""`tfshards import-tokens`: other projects' token files to a token dataset."""

import numpy as np
from typing_extensions import Unpack

from tfshards._base import log
from tfshards._base.errors import InputError, OptionError, check_choice, check_int
from tfshards._build.growth import Base
from tfshards._build.job import Job
from tfshards._build.options import WriteKeywords, WriteOptions, takes
from tfshards._build.recipe import make_recipe
from tfshards._build.token_writer import RECORD_TOKENS, SHARD_TOKENS, TokenSizes, write_tokens
from tfshards._format.dataset import Dataset
from tfshards._format.manifest import MAX_TOKEN_ID
from tfshards._format.schema import dtype_name
from tfshards._inputs.files import Inputs
from tfshards._inputs.skipped import Skipped
from tfshards._sources.tokens import dtypes
from tfshards._sources.tokens import files as token_files
from tfshards._sources.tokens.formats import open_token_file
from tfshards._storage import storage
from tfshards._tokenizers.files import TokenizerFile

_DTYPES = ("uint16", "uint32", "uint8", "int16", "int32", "int64", "uint64")


@takes(WriteOptions)
def import_tokens(
    inputs: Inputs,
    out_dir: storage.PathLike,
    *,
    dtype: str | None = None,
    eos_id: int | None = None,
    tokenizer: storage.PathLike | None = None,
    shard_tokens: int = SHARD_TOKENS,
    record_tokens: int = RECORD_TOKENS,
    drop_remainder: bool = False,
    split: str | None = None,
    **options: Unpack[WriteKeywords],
) -> Dataset:
    """Imports the token files of nanoGPT, llm.c, lit-gpt, Megatron, fairseq, datatrove or Dolma.

    A file's index says where its documents start. Without an index, `eos_id` divides the documents,
    and without either, each file is one document. The arrays that `export` wrote come back with
    their documents, loss mask and packs.

    Args:
        inputs: A file, folder or glob, or a list of them. Indexes are found beside the files.
        out_dir: The dataset's folder.
        dtype: The dtype of the ids, such as `uint16` or `uint32`, for files that do not record it.
        eos_id: The id that ends each document, or in llm.c files begins it.
        tokenizer: The tokenizer that made the ids. It is kept, for decoding and for mixtures.
        shard_tokens: The number of tokens in every shard but the last.
        record_tokens: The number of tokens in every record but a shard's last.
        drop_remainder: Leave no short record: round `shard_tokens` down to whole records, and drop
            the tokens after the last whole one. They are counted as skipped.
        split: The split to take from inputs that are named by split, such as `train`, or `all`.

    Returns:
        The dataset, opened.
    """
    out_dir, write, skipped = storage.to_url(out_dir), WriteOptions(**options), Skipped()
    sizes = TokenSizes(shard_tokens, record_tokens, drop_remainder)
    eos_id = None if eos_id is None else check_int("eos_id", eos_id, 0, MAX_TOKEN_ID)
    if dtype is not None:
        check_choice("dtype", dtype := dtype_name(dtype), _DTYPES)
    found = token_files.find_token_files(inputs, out_dir, skipped, split)
    if base := Base.of(out_dir, write, "import-tokens"):
        new = set(base.new_among([file for group in found for file in group]))
        if not (found := [group for group in found if new.intersection(group)]):
            return base.as_it_is()
    files = [open_token_file(file, np.dtype(dtype) if dtype else None) for file in found]
    for file in files:
        if dtype and file.ids.dtype.name != dtype and len(files) == 1:
            raise InputError(
                f"--dtype is {dtype}, but {file.ids} records that it holds {file.ids.dtype}."
            )
        token_files.check_index(file, skipped)
    if length := token_files.pack_length(files):
        if record_tokens not in (RECORD_TOKENS, length):
            raise OptionError(f"record_tokens must be {length:,}, the packs' length. Leave it out.")
        sizes = TokenSizes.of_packs(shard_tokens, length)
    if eos_id is None and any(file.starts is None for file in files):
        log.warning(
            "A file with no index is taken as one document. Pass --eos_id to find the real ones."
        )
    widest = max((file.ids.dtype for file in files), key=lambda each: np.iinfo(each).max)
    max_id, about, kept = np.iinfo(widest).max if widest.itemsize <= 2 else None, None, {}
    if tokenizer is not None:
        made_by = TokenizerFile.find(tokenizer)
        loaded = made_by.load()
        dtypes.check_vocabulary([file.ids for file in files], loaded)
        about = made_by.describe() | {"bos_id": None, "eos_id": eos_id}
        max_id, kept = loaded.max_id, made_by.kept
    if eos_id is not None and max_id is not None:
        check_int("eos_id", eos_id, 0, max_id)
    settings = {
        "dtype": widest.name,
        "eos_id": eos_id,
        "tokenizer_sha256": about and about["sha256"],
    }
    all_files = [
        each for file, opened in zip(found, files, strict=True) for each in (*file, *opened.sides)
    ]
    recipe = make_recipe("import-tokens", {**settings, **vars(sizes), **write._recipe()}, all_files)
    source = token_files.token_source(
        files, eos_id, MAX_TOKEN_ID if max_id is None else max_id, skipped
    )
    data = write_tokens(
        Job(out_dir, write, recipe, files=dict(kept), inputs=all_files, base=base),
        source,
        sizes,
        max_id=max_id,
        tokenizer=about,
    )
    if eos_id is not None and data.num_documents == 1:
        log.warning(f"The id {eos_id} divides nothing: there is one document. Check --eos_id.")
    return data
