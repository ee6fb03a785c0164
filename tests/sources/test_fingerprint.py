import datetime
import decimal
import os
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from tfshards._sources.fingerprint import fingerprint


@pytest.mark.parametrize(
    "make",
    [
        lambda n: datetime.date(2020, 1, n),
        lambda n: slice(0, n),
        lambda n: decimal.Decimal(n),
        lambda n: re.compile("a" * n),
        lambda n: pa.table({"x": [n]}),
        lambda n: np.array([(n, "a")], [("n", int), ("o", object)]),
        lambda n: np.array(["a" * 40 * n], "T"),
    ],
)
def test_objects_of_libraries_count_by_their_value(make):
    assert fingerprint([make(1)]) == fingerprint([make(1)]) != fingerprint([make(2)])


def test_shared_and_circular_references_end():
    value = []
    value.append(value)
    for _ in range(30):
        value = [value, value]
    assert fingerprint(value) != fingerprint([value])


def test_own_modules_are_followed_and_processes_agree(tmp_path):
    program = """
import logging, threading, util, numpy as np
from tfshards._sources.fingerprint import fingerprint
log, lock, rng, names = logging.getLogger(), threading.Lock(), np.random.default_rng(0), {*"abc"}
print(fingerprint(lambda: (util.Reader().scale(), log, lock, rng, names)))
"""

    def digest(scale, hash_seed):
        (tmp_path / "util.py").write_text(f"class Reader:\n  def scale(self): return {scale}")
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-B", "-c", program]
        return subprocess.check_output(command, cwd=tmp_path, env=environment)

    assert digest(1, "1") == digest(1, "2") != digest(2, "1")
