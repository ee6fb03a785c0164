"""Indexing TFRecord files where they lie."""

import dataclasses
import os
from typing import Any, NamedTuple

import numpy as np

from tfshards._base.errors import InputError
from tfshards._build.workspace import Receipt, Workspace, shard_key
from tfshards._format import foreign, framing, index, layout, storage
from tfshards._format.decode import Feature
from tfshards._format.manifest import Shard
from tfshards._format.shard import checksum_text

MAX_RECORD_TOKENS = 1 << 16
RESHARD = "Use `tfshards reshard`, which writes a copy that can be."


class Context(NamedTuple):
    workspace: Workspace
    token_key: str | None


@dataclasses.dataclass(frozen=True)
class IndexFile:
    number: int
    name: str  # The file's URL.
    weight: int
    identity: str

    def run(self, context: Context) -> Receipt:
        survey, crc, max_id = foreign.Survey(), 0, 0
        counts = [np.empty((0, 3 if context.token_key else 1), np.int64)]
        for batch in foreign.in_batches(foreign.payloads(self.name, "")):
            records, framed = foreign.parse_all(batch, self.name), framing.frame(batch)
            survey.see(records, self.name)
            crc = framing.crc32c(framed.data, crc)
            columns = [framed.sizes]
            if context.token_key:
                lengths, starts, largest = self._count_tokens(records, context.token_key)
                columns, max_id = [*columns, lengths, starts], max(max_id, largest)
            counts.append(np.column_stack(columns))
        table, index_name = np.concatenate(counts), layout.shard_index(self.number)
        size, *totals = table.sum(axis=0).tolist()
        name = _relative(self.name, context.workspace.out_dir)
        receipt: dict[str, Any] = {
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
        context.workspace.retire(shard_key(self.number), self.identity)
        with context.workspace.create_output(index_name) as file:
            file.write(content)
            context.workspace.save_receipt(
                shard_key(self.number), receipt, {index_name: len(content)}
            )
        return receipt

    def _count_tokens(
        self, records: list[dict[str, Feature]], key: str
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """Returns each record's tokens and document starts, and the largest id."""
        ids, splits = foreign.token_ids(records, key, self.name)
        lengths = np.diff(splits)
        if lengths.max() > MAX_RECORD_TOKENS:
            raise InputError(
                f"{self.name} has a record of {lengths.max():,} tokens, so it cannot be sought "
                f"in. {RESHARD}"
            )
        starts = foreign.document_starts(records, self.name)
        return lengths, np.diff(starts.splits), int(ids.max(initial=0))


def _relative(url: str, folder: str) -> str:
    """Names a file from the dataset's folder, so that the two can be moved together."""
    if url.startswith(f"{folder}/"):
        return url.removeprefix(f"{folder}/")
    if storage.is_local(url) and storage.is_local(folder):
        real = storage.join(os.path.realpath(storage.parent(url)), storage.base_name(url))
        return os.path.relpath(real, os.path.realpath(folder))
    return url
