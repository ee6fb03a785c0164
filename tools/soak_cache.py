"""Kills readers that share a disk cache of a tenth of their data, and checks all their batches.

From the checkout, with SeaweedFS's `weed` on the path: python -m tools.soak_cache [--kills=100]
"""

import os
import tempfile
from pathlib import Path

import fsspec
import numpy as np
from absl import app, flags
from loguru import logger

import tfshards
from tests.support import s3
from tests.support.jobs import files_of
from tests.support.killed_readers import kill_readers

KILLS = flags.DEFINE_integer("kills", 100, "How many running readers to kill.")
SEED = flags.DEFINE_integer("seed", 0, "Decides the moments.")
URL, PROCESSES, SECONDS_BETWEEN_KILLS = "s3://data/tokens", 8, 0.5


def main(_: list[str]) -> None:
    logger.remove()
    flags.FLAGS.verbosity = -1  # Only warnings.
    with tempfile.TemporaryDirectory() as name:
        np.save(ids := f"{name}/ids.npy", np.random.default_rng(0).integers(50_000, size=2**24))
        local = Path(name, "tokens")
        tfshards.import_tokens(ids, local, shard_tokens=2**21, store_as="bytes", workers=1)
        gigabytes = sum(map(len, files_of(local).values())) / 10 / 1e9
        os.environ.update(TFSHARDS_CACHE_DIR=f"{name}/cache", TFSHARDS_CACHE_GB=str(gigabytes))
        (server := s3.Server(Path(name))).start()
        try:
            os.environ.update(s3.environment(server.port))
            s3.wait_for_bucket("s3://data")
            fsspec.filesystem("s3").put(str(local), URL, recursive=True)
            how = PROCESSES, KILLS.value, SECONDS_BETWEEN_KILLS, SEED.value
            batches = kill_readers(URL, local, *how)
        finally:
            server.kill()
    print(f"Through {KILLS.value} kills, all {batches:,} batches were right.")
    print("The cache stayed within its size, and no reader warned of it.")


if __name__ == "__main__":
    app.run(main)
