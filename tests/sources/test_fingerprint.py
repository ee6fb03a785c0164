import datetime
import decimal
import os
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from tfshards._sources.user.fingerprint import fingerprint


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


def test_processes_agree():
    program = """
import logging, threading, numpy as np
from tfshards._sources.user.fingerprint import fingerprint
print(fingerprint([logging.getLogger(), threading.Lock(), np.random.default_rng(0), {*"abc"}]))
"""
    command = [sys.executable, "-c", program]
    seeds = ({**os.environ, "PYTHONHASHSEED": seed} for seed in "12")
    assert len({subprocess.check_output(command, env=each) for each in seeds}) == 1
