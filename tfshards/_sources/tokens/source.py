"""The source of other projects' token files."""

import functools
from typing import Any

import numpy as np

from tfshards._base import log
from tfshards._base.errors import InputError, check_choice, check_int
from tfshards._build.build import Source
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow.flow import Content, Flow
from tfshards._flow.tokens import with_marks
from tfshards._format.manifest import MAX_TOKEN_ID, Manifest
from tfshards._format.marks import MARK_OF_KEY, TARGET
from tfshards._format.schema import dtype_name
from tfshards._inputs.files import Inputs
from tfshards._sources.tokens import dtypes, masks
from tfshards._sources.tokens import files as token_files
from tfshards._sources.tokens.formats import open_token_file
from tfshards._sources.tokens.ids import TokenFile
from tfshards._storage import storage
from tfshards._tokenizers.files import TokenizerFile

_DTYPES = ("uint16", "uint32", "uint8", "int16", "int32", "int64", "uint64")


class TokenFiles(Source):
    """`tfshards.import_tokens` describes the arguments."""

    def __init__(
        self,
        inputs: Inputs,
        dtype: str | None,
        eos_id: int | None,
        tokenizer: storage.PathLike | None,
        split: str | None,
    ) -> None:
        self._inputs, self._split = inputs, split
        self._eos_id = None if eos_id is None else check_int("eos_id", eos_id, 0, MAX_TOKEN_ID)
        if dtype is not None:
            check_choice("dtype", dtype := dtype_name(dtype), _DTYPES)
        self._dtype = np.dtype(dtype) if dtype else None
        self._tokenizer = file = None if tokenizer is None else TokenizerFile.find(tokenizer)
        lasting = {"eos_id": self._eos_id, "tokenizer_sha256": file and file.sha256}
        self.settings = Settings(lasting=lasting, files=file.kept if file else {})

    def open(self, job: Job) -> Flow:
        files, eos_id = self._opened(job), self._eos_id
        if eos_id is None and any(file.starts is None for file in files):
            log.warning(
                "A file with no index is taken as one document. Pass --eos_id to divide it."
            )
        widest = max((file.ids.dtype for file in files), key=lambda each: np.iinfo(each).max)
        job.declare(Settings(options={"dtype": widest.name}))
        max_id = np.iinfo(widest).max if widest.itemsize <= 2 else None
        about: dict[str, Any] | None = None
        if self._tokenizer:
            dtypes.check_vocabulary([file.ids for file in files], loaded := self._tokenizer.load())
            about = self._tokenizer.describe() | {"bos_id": None, "eos_id": eos_id}
            max_id = loaded.max_id
        if eos_id is not None:
            check_int("eos_id", eos_id, 0, MAX_TOKEN_ID if max_id is None else max_id)
            job.checks.append(self._warn_of_one_document)
        marks = {mark for file in files for mark, _ in file.marks}
        marks |= {TARGET for file in files if file.masks}
        content = Content(
            tokenizer=about,
            max_id=max_id,
            span_keys=tuple(key for key, mark in MARK_OF_KEY.items() if mark in marks),
            pack_length=token_files.pack_length(files),
            origins_root="" if any(file.origins for file in files) else None,
        )
        total = sum(file.ids.rows for file in files)
        read = functools.partial(token_files.read_task, MAX_TOKEN_ID if max_id is None else max_id)
        flow = Flow(token_files.tasks_of(files, eos_id, total), read, total, "token", content)
        return flow.mapped(with_marks) if marks else flow

    def _opened(self, job: Job) -> list[TokenFile]:
        found = token_files.find_token_files(self._inputs, job.out_dir, job.skipped, self._split)
        new = set(job.new_among([file for group in found for file in group]))
        found = {group: own for group, own in found.items() if new.intersection(group)}
        files = [masks.with_masks(open_token_file(g, self._dtype), own) for g, own in found.items()]
        masks.check_none_is_missing(files)
        ids = files[0].ids
        if self._dtype is not None and ids.dtype.name != self._dtype.name and len(files) == 1:
            raise InputError(
                f"--dtype is {self._dtype}, but {ids} records that it holds {ids.dtype}."
            )
        for file in files:
            token_files.check_index(file, job.skipped)
        groups = ((*group, *file.sidecars) for group, file in zip(found, files, strict=True))
        job.reads([file for group in groups for file in group])
        return files

    def _warn_of_one_document(self, manifest: Manifest) -> None:
        if manifest.totals()["num_documents"] == 1:
            problem = f"The id {self._eos_id} divides nothing: there is one document"
            log.warning(f"{problem}. Check --eos_id.")
