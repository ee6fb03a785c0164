"""Checking a manifest that has no checksum against the records that it describes."""

import itertools

import numpy as np

from tfshards._base.errors import DatasetError
from tfshards._format import index, layout
from tfshards._format.columns import flatten
from tfshards._format.decode import decode_rows, parse_features
from tfshards._format.manifest import Shard
from tfshards._format.stored import Stored


def contradiction(data: Stored) -> str | None:
    """Says how the manifest differs from the files, which must have passed their checksums."""
    manifest = data.manifest
    if [each.index for each in manifest.shards] != [
        layout.shard_index(number) for number in range(len(manifest.shards))
    ]:
        return "its shards are not all there, in their order"
    bounds = itertools.pairwise(data.record_splits.tolist())
    try:
        for shard, (start, stop) in zip(manifest.shards, bounds, strict=True):
            if start < stop and (problem := _in_shard(data, shard, start, stop)):
                return f"{shard.name} {problem}"
    except (DatasetError, ValueError) as error:
        return str(error).rstrip(".")
    return None


def _in_shard(data: Stored, shard: Shard, start: int, stop: int) -> str | None:
    manifest, key = data.manifest, str(data.manifest.token_key)
    _, payloads, url = next(data.records(start, start + 1))
    for name, (kind, _) in parse_features(payloads[0], url).items():
        if kind and name not in manifest.schema:
            return f'has a feature "{name}" that the schema lacks'
    columns = decode_rows(payloads, manifest, manifest.schema, url)
    if manifest.kind == "rows":
        return None
    lengths = np.diff(data.entries(shard, 0, shard.records)[:, index.TOKENS])
    size = manifest.record_tokens
    if len(flatten(columns[key]).values) != lengths[0]:
        return "holds another number of tokens than its index says"
    if size and ((lengths[:-1] != size).any() or lengths[-1] > size):
        return f"does not have records of {size:,} tokens"
    # Readers keep the ids of such a vocabulary in 16 bits.
    if (manifest.vocab_size or 2**31) <= 2**16 and not manifest.schema[key].raw_dtype:
        for batch in data.rows(start, stop, {key: manifest.schema[key]}):
            if (largest := flatten(batch[key]).values.max(initial=0)) >= (manifest.vocab_size or 0):
                return f"holds the id {largest}, and vocab_size is {manifest.vocab_size}"
    return None
