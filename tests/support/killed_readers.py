"""Readers that share a small disk cache, and are killed at random."""

import contextlib
import mmap
import os
import signal
import time
import traceback
from pathlib import Path

import numpy as np
from loguru import logger

import tfshards

# Each share is a fiftieth of the data. Together they overflow a cache of a tenth, and yet hit it.
SHARES = [{"seed": seed, "offset": offset} for seed in range(2) for offset in range(5)]


def _batches(path, share):
    sizes = {"global_batch_size": 50, "seq_len": 512, "stride": 50, "epochs": 1}
    return [b["inputs"].tobytes() for b in tfshards.numpy.train_batches(path, **sizes, **share)]


def _read_for_ever(url, expected, rng, checked):
    def fail(message):
        os.write(2, message.encode())
        os._exit(1)

    logger.remove()
    logger.add(fail, filter="tfshards._storage")  # The cache must never give up.
    while True:
        number = rng.integers(len(SHARES))
        assert _batches(url, SHARES[number]) == expected[number]
        checked += len(expected[number])


def size_of(folder):
    """The bytes that a folder takes on its disk."""
    total = 0
    for path in list(Path(folder).rglob("*")):
        with contextlib.suppress(FileNotFoundError):
            total += path.lstat().st_blocks * 512
    return total


def kill_readers(url, local, processes, kills, seconds, seed=0):
    """Kills a reader about every `seconds`, and returns how many batches were found right.

    The environment says where the cache is, and how large.
    """
    rng, expected = np.random.default_rng(seed), [_batches(local, share) for share in SHARES]
    checked = np.frombuffer(mmap.mmap(-1, 8 * processes), np.int64)
    folder, limit = os.environ["TFSHARDS_CACHE_DIR"], float(os.environ["TFSHARDS_CACHE_GB"]) * 1e9

    def start(place):
        own = np.random.default_rng(rng.integers(2**63))
        if pid := os.fork():
            return pid
        try:
            _read_for_ever(url, expected, own, checked[place : place + 1])
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def kill(place):
        os.kill(pid := running.pop(place), signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    running, codes = {}, []
    try:
        for place in range(processes):
            running[place] = start(place)
        # On a busy machine it goes on, since kills before any reading would prove nothing.
        while len(codes) < kills or not checked.any():
            time.sleep(rng.exponential(seconds) * max(len(codes) / kills, 1) ** 2)
            codes.append(kill(place := rng.integers(processes)))
            assert codes[-1] == -signal.SIGKILL
            assert size_of(folder) <= limit
            running[place] = start(place)
    finally:
        codes += map(kill, list(running))
    assert set(codes) == {-signal.SIGKILL}
    assert [_batches(url, share) for share in SHARES] == expected
    return int(checked.sum())
