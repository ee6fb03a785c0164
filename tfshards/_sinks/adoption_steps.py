"""The step that checks and indexes one existing TFRecord file."""

import dataclasses
from typing import NamedTuple

import numpy as np

from tfshards._base.errors import DatasetError, InputError
from tfshards._build.receipts import Receipt
from tfshards._build.workspace import Workspace, shard_key
from tfshards._format import foreign, framing, index, layout
from tfshards._format.decode import Feature, decode_features
from tfshards._format.features import Survey
from tfshards._format.manifest import Shard
from tfshards._format.schema import Field, Schema
from tfshards._format.shard import checksum_text
from tfshards._inputs.tfrecords import RESHARD, RecordFile
from tfshards._storage import storage

_MAX_SEEKABLE_TOKENS = 1 << 16


class AdoptionContext(NamedTuple):
    workspace: Workspace
    token_key: str | None
    schema: Schema  # The fields that the user or TFDS has given, which every record must fit.
    samples: int


@dataclasses.dataclass(frozen=True)
class IndexFile:
    number: int
    file: RecordFile
    identity: str

    @property
    def name(self) -> str:
        return self.file.file.url

    @property
    def weight(self) -> int:
        return self.file.file.size or 0

    def run(self, context: AdoptionContext) -> Receipt:
        survey, crc, max_id = Survey(), 0, 0
        counts = [np.empty((0, 3 if context.token_key else 1), np.int64)]
        for batch in self.file.batches():
            records, framed = foreign.parse_all(batch, self.name), framing.frame(batch)
            survey.see(records, self.name)
            self._check_schema(records, survey, context)
            crc = framing.crc32c(framed.data, crc)
            columns = [framed.sizes]
            if context.token_key:
                lengths, starts, largest = self._count_tokens(records, context.token_key)
                columns, max_id = [*columns, lengths, starts], max(max_id, largest)
            counts.append(np.column_stack(columns))
        table, index_name = np.concatenate(counts), layout.shard_index(self.number)
        size, *totals = table.sum(axis=0).tolist()
        # The name is relative, so that the dataset and its files can be moved together.
        workspace, key = context.workspace, shard_key(self.number)
        if (name := self.name.removeprefix(f"{workspace.out_dir}/")) == self.name:
            name = storage.relative(self.name, workspace.out_dir)
        receipt: Receipt = {
            "shard": vars(Shard(name, size, checksum_text(crc), index_name, len(table), *totals)),
            "survey": vars(survey),
            "weight": self.weight,
            "identity": self.identity,
        }
        if context.token_key:
            lengths = table[:, index.TOKENS]
            receipt |= {
                "max_id": max_id,
                "full": np.unique(lengths[:-1])[:2].tolist(),
                "last": lengths[-1:].tolist(),
            }
        content = index.encode(table)
        workspace.retire(key, self.identity)
        with workspace.create_output(index_name) as file:
            file.write(content)
            workspace.save_receipt(key, receipt, {index_name: len(content)})
        return receipt

    def _check_schema(
        self, records: list[dict[str, Feature]], survey: Survey, context: AdoptionContext
    ) -> None:
        fields = survey.as_stored(context.schema)
        for name, field in fields.items():
            if context.samples > 1 and not (field.is_ragged or is_shared(name, field, survey)):
                fields[name] = dataclasses.replace(field, shape=(context.samples, *field.shape))
        try:
            decode_features(records, fields, self.name)
        except DatasetError as error:
            raise InputError(f"{error} Check the schema.") from None

    def _count_tokens(
        self, records: list[dict[str, Feature]], key: str
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """Returns each record's numbers of tokens and of document starts, and the largest id."""
        ids, splits = foreign.token_ids(records, key, self.name)
        lengths = np.diff(splits)
        if lengths.max() > _MAX_SEEKABLE_TOKENS:
            raise InputError(
                f"{self.name} has a record of {lengths.max():,} tokens, so it cannot be sought "
                f"in. {RESHARD}"
            )
        starts = foreign.document_starts(records, self.name)
        return lengths, np.diff(starts.splits), int(ids.max(initial=0))


def is_shared(name: str, field: Field, survey: Survey) -> bool:
    """Whether a record that holds several rows has one value of a field for them all."""
    return not field.shape and not field.raw_dtype and survey.features.get(name, [1] * 4)[3] == 1
