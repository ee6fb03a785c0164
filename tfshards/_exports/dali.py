"""The text indexes that NVIDIA DALI and the `tfrecord` package read beside TFRecord files."""

import itertools
import re

from tfshards._format import index
from tfshards._format.manifest import Shard
from tfshards._format.stored import Stored
from tfshards._storage import storage


def index_names(data: Stored) -> dict[str, Shard]:
    """Names each shard's index, in the shards' order."""
    shards = data.manifest.shards
    # Users' globs, such as `*.tfrecord*`, must not find an index.
    stems = [re.sub(r"(?i)\.tfrecords?", "", storage.base_name(each.name)) for each in shards]
    # Shards that were adopted from several folders may share a name.
    if len(set(map(str.casefold, stems))) < len(stems):
        stems = [f"{number:06d}-{stem}" for number, stem in enumerate(stems)]
    return {f"{stem}.idx": shard for stem, shard in zip(stems, shards, strict=True)}


def index_text(data: Stored, shard: Shard) -> bytes:
    """Returns a line of `offset size` for each record. The size includes the framing."""
    offsets = data.entries(shard, 0, shard.records)[:, index.OFFSET].tolist()
    return b"".join(b"%d %d\n" % (a, b - a) for a, b in itertools.pairwise(offsets))
