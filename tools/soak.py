"""Kills jobs at random moments, and checks that each ends with the bytes of a clean run.

From the checkout: python -m tools.soak [--kills=200] [--seed=0]
"""

import collections
import itertools
import shutil
import tempfile
from pathlib import Path

import numpy as np
from absl import app, flags

from tests.support import jobs

KILLS = flags.DEFINE_integer("kills", 200, "How many running jobs to kill.")
SEED = flags.DEFINE_integer("seed", 0, "Decides the moments.")


def main(_: list[str]) -> None:
    rng, counts = np.random.default_rng(SEED.value), collections.Counter[tuple[str, ...]]()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        commands = {kind: jobs.job(kind, folder) for kind in jobs.KINDS}
        clean = {kind: jobs.clean_run(commands[kind], folder / kind) for kind in commands}
        for kind, overwrite in itertools.cycle(itertools.product(commands, (False, True))):
            if counts.total() >= KILLS.value:
                break
            out = folder / "out"
            states = jobs.kill_and_resume(
                commands[kind], out, *clean[kind], rng, overwrite=overwrite
            )
            counts.update((kind + " --overwrite" * overwrite, state) for state in states)
            shutil.rmtree(out)
    print("| Job | Opened as, after the kill | Kills |\n|---|---|---|")
    for (job, state), count in sorted(counts.items()):
        print(f"| {job} | {state} | {count} |")
    print(f"{counts.total()} kills. Every job then finished with the bytes of a clean run.")


if __name__ == "__main__":
    app.run(main)
