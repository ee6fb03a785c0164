"""The sink that makes a dataset of existing TFRecord files, which stay as they are."""

import dataclasses

from tfshards._base.errors import InputError
from tfshards._build.dataset_sink import DatasetSink
from tfshards._build.job import Job
from tfshards._build.progress import progress_bar
from tfshards._build.receipts import Receipt
from tfshards._build.settings import Settings
from tfshards._build.workspace import digest, shard_key
from tfshards._flow.flow import Flow
from tfshards._format.features import Survey
from tfshards._format.manifest import STARTS_KEY, TOKEN_KEY, Manifest, Shard
from tfshards._format.schema import Field, Schema, describe
from tfshards._inputs.tfrecords import RESHARD
from tfshards._sinks.adoption_steps import AdoptionContext, IndexFile, is_shared
from tfshards._storage import storage


class Adoption(DatasetSink):
    """Writes an index for each file of a flow of `LooseFiles`, and finds the schema they share.

    Args:
        out_dir: Where the manifest and the indexes go.
        token_key: The feature that holds the ids, if the records form one stream of tokens.
        samples: The number of rows in each record.
        given: The fields that the user has given, which every record must fit.
    """

    writes_shards = False

    def __init__(
        self, out_dir: storage.PathLike, token_key: str | None, samples: int, given: Schema
    ) -> None:
        super().__init__(out_dir)
        self._token_key, self._samples = token_key, samples
        self._given, self._known = given, Schema()
        self.settings = Settings(lasting={"token_key": token_key, "samples_per_example": samples})

    def prepare(self, flow: Flow, job: Job) -> None:
        # TFDS describes whole records, and a schema that is given wins where the two differ.
        # Unlike a field that the user gave, one of TFDS's may be absent from every record.
        if not self._token_key and self._samples == 1:
            self._known = flow.content.schema or {}
        own = {n: f for n, f in self._given.items() if str(f) != str(self._known.get(n))}
        self._given = self._known | own
        schema = {name: vars(field) for name, field in self._given.items()}
        job.declare(Settings(options={"schema": schema or None}))

    def write(self, flow: Flow, job: Job) -> Manifest:
        numbered, receipts = enumerate(flow.tasks, job.first_shard), job.receipts
        steps = [IndexFile(number, task.work, digest(task.work.file)) for number, task in numbered]
        done = {(key, receipt.get("identity")) for key, receipt in receipts.items()}
        todo = [step for step in steps if (shard_key(step.number), step.identity) not in done]
        context = AdoptionContext(job.workspace, self._token_key, self._given, self._samples)
        with progress_bar("adopt", sum(step.weight for step in todo), "B") as bar:

            def on_done(step: IndexFile, receipt: Receipt) -> None:
                receipts[shard_key(step.number)] = receipt
                bar.update(step.weight)

            job.runner.run(todo, context, on_done)
        own = [receipts[shard_key(step.number)] for step in steps]
        manifest = _manifest(own, self._token_key, self._samples, self._given, self._known)
        schema = _widened(manifest.schema, job.earlier) if job.earlier else manifest.schema
        named = {name: names for name, names in flow.content.class_names.items() if name in schema}
        return dataclasses.replace(manifest, schema=schema, class_names=named)


def _widened(schema: Schema, earlier: Manifest) -> Schema:
    """Returns the schema of appended files, with the dataset's ragged fields kept ragged.

    A feature of varying length may happen to have a single length in the new files.
    """
    free = {name: field for name, field in earlier.schema.items() if field.is_ragged}
    return schema | {n: f for n, f in free.items() if schema.get(n, f).dtype == f.dtype}


def _manifest(
    receipts: list[Receipt], token_key: str | None, samples: int, given: Schema, known: Schema
) -> Manifest:
    survey = Survey()
    for receipt in receipts:
        survey.merge(Survey(**receipt["survey"]))
    schema, shards = survey.schema(), [Shard(**receipt["shard"]) for receipt in receipts]
    if not schema:
        raise InputError("The files hold no records with features. Check the path.")
    if name := next((name for name in given if name not in schema and name not in known), None):
        raise InputError(f'No record has "{name}" (found: {", ".join(schema)}). Check the schema.')
    given = survey.as_stored(given)
    is_like_ours = set(schema) <= {TOKEN_KEY, STARTS_KEY} and all(f.shape for f in schema.values())
    is_stream = token_key or (is_like_ours and not given)
    if is_stream and all(shard.records <= 1 for shard in shards):
        raise InputError(f"Each file is one long record, so it cannot be sought in. {RESHARD}")
    if samples > 1:
        return _of_samples(survey, given, shards, samples)
    if not token_key:
        return Manifest("rows", schema | given, shards, adopted=True)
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
    """Returns the manifest for records that each hold `samples` rows.

    A feature with one value for a whole record, such as an id, is shared by the record's rows.
    """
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
