"""Kills jobs at random moments, and checks that each ends with the bytes of a clean run.

From the checkout, with SeaweedFS's `weed` on the path: python -m tools.soak [--kills=1000]
"""

import collections
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import fsspec
import numpy as np
from absl import app, flags

from tests.support import jobs, s3

KILLS = flags.DEFINE_integer("kills", 1000, "How many running jobs to kill.")
SEED = flags.DEFINE_integer("seed", 0, "Decides the moments.")
SHARES = {"local disk": 0.7, "S3": 0.2, "Beam": 0.1}
KILLS_OF_A_JOB = 8


def kills(place: str, folder: Path, rng: np.random.Generator) -> Iterator[tuple[str, str]]:
    """Yields, for each kill, the job and what its folder then opened as."""
    root = "s3://data" if place == "S3" else folder
    options = ["--runner=beam"] if place == "Beam" else []
    commands = {kind: jobs.job(kind, folder) for kind in jobs.KINDS}
    clean = {kind: jobs.clean_run(commands[kind], f"{root}/{kind}", *options) for kind in commands}
    for kind, overwrite in itertools.cycle(itertools.product(commands, (False, True))):
        (files, seconds), out = clean[kind], f"{root}/out"
        how = {"overwrite": overwrite, "flags": options, "most": KILLS_OF_A_JOB}
        # Shorter lives leave work for several kills, and longer ones reach the commit.
        life = seconds * rng.choice([0.3, 1])
        for state in jobs.kill_and_resume(commands[kind], out, files, life, rng, **how):
            yield kind + " --overwrite" * overwrite, state
        fsspec.core.url_to_fs(out)[0].rm(out, recursive=True)


def main(_: list[str]) -> None:
    rng = np.random.default_rng(SEED.value)
    with tempfile.TemporaryDirectory() as name:
        (server := s3.Server(Path(name))).start()
        try:
            os.environ.update(s3.environment(server.port))
            s3.wait_for_bucket("s3://data")
            print("| Where | Job | Opened as, after the kill | Kills |\n|---|---|---|---|")
            for place, share in SHARES.items():
                (folder := Path(name, place)).mkdir()
                some = itertools.islice(kills(place, folder, rng), round(share * KILLS.value))
                for (job, state), count in sorted(collections.Counter(some).items()):
                    print(f"| {place} | {job} | {state} | {count} |", flush=True)
        finally:
            server.kill()
    print("Every job then finished with the bytes of a clean run.")


if __name__ == "__main__":
    app.run(main)
