"""The text indexes that NVIDIA DALI and the `tfrecord` package read beside TFRecord files."""

import itertools
import re
from collections.abc import Callable

from tfshards._base.words import without_secrets
from tfshards._build.job import Job
from tfshards._build.progress import progress_bar
from tfshards._flow.flow import Flow
from tfshards._format import index
from tfshards._format.manifest import Shard
from tfshards._format.stored import Stored
from tfshards._sinks.exports.export import Export, claimed
from tfshards._storage import storage


def _index_names(data: Stored) -> dict[str, Shard]:
    shards = data.manifest.shards
    # Users' globs, such as `*.tfrecord*`, must not find an index.
    stems = [re.sub(r"(?i)\.tfrecords?", "", storage.base_name(each.name)) for each in shards]
    # Shards that were adopted from several folders may share a name.
    if len(set(map(str.casefold, stems))) < len(stems):
        stems = [f"{number:06d}-{stem}" for number, stem in enumerate(stems)]
    return {f"{stem}.idx": shard for stem, shard in zip(stems, shards, strict=True)}


def _index_text(data: Stored, shard: Shard) -> bytes:
    """Returns a line of `offset size` for each record. The size includes the framing."""
    offsets = data.entries(shard, 0, shard.records)[:, index.OFFSET].tolist()
    return b"".join(b"%d %d\n" % (a, b - a) for a, b in itertools.pairwise(offsets))


class Dali(Export):
    def run(self, job: Job, flow: Callable[[], Flow]) -> list[str]:
        data, out_dir = self.data, self.out_dir
        shards = _index_names(data)
        described = {n: {"shard": without_secrets(data.url(s.name))} for n, s in shards.items()}

        def is_written(name: str) -> bool:  # Whether an interrupted export wrote this file.
            url = storage.join(out_dir, name)
            return name in shards and storage.read(url) == _index_text(data, shards[name])

        with (
            claimed(out_dir, described, job.options.overwrite, is_written),
            progress_bar("export", len(shards), "file") as bar,
        ):
            for name, shard in shards.items():
                storage.write(storage.join(out_dir, name), _index_text(data, shard))
                bar.update()
            data.check_unchanged()
        return list(shards)
