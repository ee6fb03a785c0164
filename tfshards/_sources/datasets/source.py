"""The sources that read datasets and other TFRecord files, as rows or as tokens."""

import functools
from collections.abc import Sequence
from typing import Any

from tfshards._base.errors import InputError, OptionError
from tfshards._build.build import Source
from tfshards._build.job import Job
from tfshards._build.settings import Settings
from tfshards._flow.flow import Content, Flow
from tfshards._format.choice import Draws
from tfshards._format.classes import common_class_names
from tfshards._format.redaction import redacted
from tfshards._format.same_tokenizer import check_same_tokenizer
from tfshards._format.selection import selection_of
from tfshards._format.stored import Stored
from tfshards._inputs.files import InputFile, existing_files
from tfshards._inputs.matching import Known
from tfshards._inputs.tfrecords import RecordFile, declared
from tfshards._plan.mixing import check_vocabularies
from tfshards._sources.datasets import lineage, rows, tokens
from tfshards._sources.datasets.matching import matched
from tfshards._sources.datasets.opening import Opened, is_in
from tfshards._sources.datasets.rows import Input
from tfshards._sources.datasets.schemas import common_schema
from tfshards._storage import storage
from tfshards._tokenizers.files import load


class _Datasets(Source):
    def __init__(self, opened: Opened) -> None:
        self._opened, self.skipped = opened, opened.skipped

    def has_run(self, job: Job) -> bool:
        return self._opened.has_run(job)

    def _taken(self, job: Job, *, in_parts: bool = False) -> list[Input]:
        """Tells the job of its inputs, and returns those to read."""
        inputs = _without_known(job, self._opened.inputs) if job.appending else self._opened.inputs
        if any(draws := Draws.most(map(Draws.of, _stored(inputs)))):
            job.declare(Settings(options={"draws": list(draws)}))
        parts = _new_parts(job, inputs)
        job.inputs = [part.file for part in parts]
        job.taken = [p.file._replace(stamp=each) for p in parts for each in sorted(p.sources)]
        if job.appending or in_parts:
            inputs = [part.data for part in parts]
        else:  # The order of a shuffle depends on where its inputs begin.
            job.inputs = list(map(_fingerprint, inputs))
        # An adopted shard can change while its manifest stays the same, so it is watched too.
        adopted = existing_files([url for each in _stored(inputs) for url in each.places[1:]])
        job.watched = [each.file for each in inputs if isinstance(each, RecordFile)] + adopted
        return inputs


class DatasetRows(_Datasets):
    """The inputs' rows, which must have one schema."""

    def open(self, job: Job) -> Flow:
        stored = _stored(inputs := self._taken(job))
        schema, in_files = common_schema(inputs, job.runner)
        about, files = _tokenizer(inputs)
        job.declare(Settings(files=files))
        named = {each.path: each.manifest.class_names for each in stored}
        if loose := [each for each in inputs if isinstance(each, RecordFile)]:
            named[loose[0].file.name] = declared(loose)[1]
        indexed = [name for each in stored for name in each.manifest.index_fields]
        content = Content(schema, common_class_names(named), indexed, about)
        return rows.flow_of(inputs, content, in_files)


class DatasetTokens(_Datasets):
    """The inputs' tokens. `tfshards.reshard` describes the arguments."""

    def __init__(self, opened: Opened, token_key: str | None, document_per_record: bool) -> None:
        super().__init__(opened)
        self._ids = tokens.Ids(token_key, bool(document_per_record))
        lasting = {"token_key": token_key, "document_per_record": bool(document_per_record) or None}
        self.settings = Settings(lasting=lasting)

    def open(self, job: Job) -> Flow:
        inputs, ids, is_shuffled = self._taken(job), self._ids, job.needs.whole_documents
        for each in inputs:
            _check_tokens(each, ids.key, is_shuffled and not ids.document_per_record)
        for data in _stored(inputs):
            data.check_has_copy()
        lengths = {e.manifest.pack_length if isinstance(e, Stored) else None for e in inputs}
        if any(lengths) and (len(lengths) > 1 or is_shuffled):
            raise OptionError(
                "reshard can only copy packs, and merge them with packs of the same length. To "
                "shuffle them, change their length or add other documents, use `tfshards pack`."
            )
        return _token_flow(job, inputs, ids, lengths.pop())


class Documents(_Datasets):
    """The documents of token datasets, with no regard for any packs that they are in."""

    def open(self, job: Job) -> Flow:
        remedy = "pack takes what `tokenize`, `tokenize-chat` or `reshard --token_key` wrote."
        for data in (inputs := self._taken(job, in_parts=True)):
            if isinstance(data, RecordFile):
                raise InputError(f"{data.file.name} is a file, and no dataset. {remedy}")
            if data.manifest.kind == "rows" and "task" in (data.manifest.tokenizer or {}):
                remedy = "Of what `tokenize-chat` writes, pack takes --task=sft without --as_rows."
            if data.manifest.kind == "rows":
                raise InputError(f"{data.path} holds rows, and no documents. {remedy}")
            if data.num_tokens and not data.document_splits[-1]:
                raise InputError(f"{data.path} records no documents, so it has none to keep whole.")
        return _token_flow(job, inputs, tokens.Ids(), None)


class AsStored(Source):
    """One dataset, with nothing added. Its tasks are small enough for the driver to hold."""

    def __init__(self, data: Stored) -> None:
        self._data = data

    def open(self, job: Job) -> Flow:
        (data := self._data).check_sizes()
        is_small, read = not job.needs.whole_documents, functools.partial(tokens.as_stored, data)
        if data.manifest.kind == "rows":
            read = functools.partial(rows.read_rows, [data], {}, False)
        elif job.needs.whole_documents:
            return tokens.flow_of([data], tokens.Ids(None, True), whole_documents=True)
        return Flow(rows.tasks_of([data], small=is_small), read, data.size)


def _stored(inputs: Sequence[Input]) -> list[Stored]:
    return [each for each in inputs if isinstance(each, Stored)]


def _token_flow(job: Job, inputs: list[Input], ids: tokens.Ids, pack_length: int | None) -> Flow:
    about, files = _tokenizer(inputs)
    of_tokens = [each for each in _stored(inputs) if each.manifest.kind == "tokens"]
    if any(each.manifest.tokenizer for each in of_tokens):
        check_vocabularies(of_tokens)
    if about and (encoded := about.pop("fields", None)) and ids.key not in encoded:
        about, files = None, {}
    job.declare(Settings(files=files))
    if ids.document_per_record:
        ids = ids._replace(eos_id=_as_eos(tokens.common_end(inputs, ids), files))
    sizes = [(e.manifest.vocab_size or 0) if isinstance(e, Stored) else 0 for e in inputs]
    return tokens.flow_of(
        inputs,
        ids,
        whole_documents=job.needs.whole_documents,
        tokenizer=about,
        max_id=max(sizes) - 1 if all(sizes) else None,
        pack_length=pack_length,
    )


def _tokenizer(inputs: Sequence[Input]) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """Returns the manifest's entry for the tokenizer, and its file as `{name: content}`."""
    stored = _stored(inputs)
    check_same_tokenizer({each.path: each.manifest.tokenizer for each in stored})
    abouts = [each.manifest.tokenizer or {} for each in stored]
    if len(stored) < len(inputs) or not all(abouts):
        return None, {}
    # An id is recorded as the BOS or EOS only if it frames the documents of all the datasets.
    ends = (end for end in ("bos_id", "eos_id") if len({each.get(end) for each in abouts}) > 1)
    name = abouts[0]["file"]
    return redacted(abouts[0]) | dict.fromkeys(ends), {name: storage.read(stored[0].url(name))}


def _as_eos(end: int | None, tokenizer_files: dict[str, Any]) -> int | None:
    """Returns `end`, unless a tokenizer shows it to be ordinary text, such as a full stop."""
    if end is None or end == tokens.NO_EOS or not tokenizer_files:
        return end
    ((name, content),) = tokenizer_files.items()
    tokenizer = load(content, name)
    return end if tokenizer.id_to_token(end) in tokenizer.special_tokens() else tokens.NO_EOS


def _check_tokens(each: Input, token_key: str | None, shuffling: bool) -> None:
    name = each.path if isinstance(each, Stored) else each.file.url
    if not (isinstance(each, Stored) and each.manifest.kind == "tokens"):
        if token_key is None:
            raise OptionError(
                f"{name} is no token dataset, unlike another input. Name its tokens with "
                "--token_key."
            )
        field = each.manifest.schema.get(token_key) if isinstance(each, Stored) else None
        if isinstance(each, Stored) and "int" not in getattr(field, "dtype", ""):
            raise InputError(
                f'{name} has no integer field "{token_key}" (found: '
                f"{', '.join(each.manifest.schema)})."
            )
    totals = each.manifest.totals() if isinstance(each, Stored) else {}
    if shuffling and not totals.get("num_documents") and totals.get("num_records") != 0:
        raise OptionError(
            f"{name} records no documents, so there are none to shuffle. Drop --seed, or pass "
            "--document_per_record."
        )


def _without_known(job: Job, inputs: list[Input]) -> list[Input]:
    """Where an append involves selections, takes out what the dataset already has.

    A selection may overlap the earlier inputs in any way, so each member is looked up.
    """
    assert job.appending
    listed, target, result = job.appending.inputs.listed, Stored(job.out_dir), list[Input]()
    had_selections = any(lineage.SELECTION in each.file.url for each in listed)
    for each in inputs:
        is_alike = isinstance(each, Stored) and each.manifest.kind == target.manifest.kind
        if isinstance(each, Stored) and is_alike and each.count and (each.choice or had_selections):
            known = matched(job.runner, members := selection_of(each), target).sources
            if len(known):
                job.skipped.add(f"{each.noun}s_that_were_there_already", len(known))
                each = (members - members.select(numbers=known))._chosen
        result.append(each)
    return result


def _new_parts(job: Job, opened: list[Input]) -> list[lineage.Part]:
    """Returns the parts of the inputs: all, or those that an append lacks."""
    parts = [part for each in opened for part in lineage.parts_of(each)]
    if not job.appending:
        return parts
    if any(is_in(part.file.url, job.out_dir) for part in parts):
        raise OptionError(
            f"{job.out_dir} cannot be appended to itself. Leave it out of the inputs."
        )
    known = job.appending.inputs
    had, new = lineage.sources_of(known.listed, _stored(opened)), []
    files = set(known.new_among([part.file for part in parts if isinstance(part.data, RecordFile)]))
    for part in parts:
        each, file, sources = part
        if isinstance(each, RecordFile):
            if (
                file in files
                and lineage.source_of(Known(file, known.identities.get(file))) not in had
            ):
                new.append(part)
        elif file.size and file.stamp not in had and not sources <= had:
            if sources & had:
                job.appending.refuse(
                    f"it has some of the data that {file.name} was copied from",
                    "Give the datasets that the copy was made of, and only the new ones are added.",
                )
            known.check_names([file])
            new.append(part)
    return new or job.end_early()


def _fingerprint(each: Input) -> InputFile:
    """Returns the recipe's entry for an input."""
    if isinstance(each, RecordFile):
        return each.file
    if each.choice:
        return next(lineage.parts_of(each)).file
    return InputFile(each.path, each.size, lineage.digest(each.manifest))
