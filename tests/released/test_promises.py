"""Today's code against what was recorded from a release. The record must never change."""

import json
import re
from pathlib import Path

import pytest

from tests.support import release

RECORD = json.loads((Path(__file__).parents[1] / "fixtures/release-0.1.0.json").read_text())
WRITE_OPTIONS = ["store_as", "workers", "overwrite", "runner", "beam_options"]
ROW_OPTIONS = ["num_shards", "seed", "index_fields"]
WRITES_ROWS = re.compile(r"convert|import_(datastore|hdf5|memmap)|reshard|write")


@pytest.fixture(scope="session")
def datasets(tmp_path_factory):
    return release.Datasets(tmp_path_factory.mktemp("released"))


@pytest.mark.parametrize("name", RECORD["orders"])
def test_the_training_order(name, datasets):
    """Users' checkpoints depend on it."""
    assert release.order_digest(datasets, name) == RECORD["orders"][name]


@pytest.mark.parametrize("name", RECORD["shards"])
def test_the_shards_bytes(name, tmp_path):
    assert release.shards_digest(tmp_path, name) == RECORD["shards"][name]


@pytest.mark.parametrize("command", RECORD["flags"])
def test_the_flags_and_their_defaults(command):
    assert set(RECORD["flags"][command]) <= set(release.flags_of(command))


def test_every_call_that_worked_still_does():
    today = release.public_names()
    for name, released in RECORD["names"].items():
        current = {parameter[0]: parameter for parameter in today[name]}
        for place, (parameter, kind, *default) in enumerate(released):
            if (parameter, kind) == ("options", "VAR_KEYWORD"):  # Today they are spelled out.
                assert set(WRITE_OPTIONS + ROW_OPTIONS * bool(WRITES_ROWS.search(name))) <= set(
                    current
                )
                continue
            assert current.pop(parameter)[: 2 + len(default)] == [parameter, kind, *default], name
            assert kind == "KEYWORD_ONLY" or today[name][place][0] == parameter, name
        is_optional = (len(new) == 3 or new[1].startswith("VAR_") for new in current.values())
        assert all(is_optional), f"{name} requires more"
