"""`Plan.exclude`: weight 0 for some documents, and no other change."""

import json
import random

import numpy as np
import pytest

import tfshards
from tests.support.datasets import listed, numbered_rows, token_dataset
from tfshards import Plan

SIZES = {"global_batch_size": 6, "seed": 1}
STARTS = sorted({0, *random.Random(0).sample(range(1500), 200)})
OWNERS = np.searchsorted(STARTS, range(1500), "right") - 1


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return [
        token_dataset(folder / store_as, range(first, first + 1500), STARTS, store_as=store_as)
        for first, store_as in [(0, "list"), (2000, "bytes")]
    ]


def plain(batches):
    return [{name: each.tolist() for name, each in batch.items()} for batch in batches]


def test_only_the_weights_of_their_targets_change(data, tmp_path):
    plan = Plan(data, seq_len=8, max_seq_len=16, **SIZES).change(30, seq_len=16)
    given = [(10, 0, range(0, 200, 3)), (40, 0, [200, 1, 4, 3]), (0, 1, {5, 6, 7, 150})]
    excluding = plan
    for step, source, numbers in given:
        excluding = excluding.exclude(step, data[source], numbers)
    excluding.save(tmp_path / "plan.json")
    assert plan != excluding == Plan.load(tmp_path / "plan.json")
    options = {"stop_step": 90, "segments": True, "stride": 2, "offset": 1}
    found = plain(tfshards.numpy.train_batches(tmp_path / "plan.json", **options))
    assert listed(batches := tfshards.train_batches(excluding, **options)) == found
    assert batches.element_spec["weights"].dtype == "float32"
    for step, batch in enumerate(found):
        zeroed = {(s, n) for since, s, numbers in given if since <= step for n in numbers}
        assert batch.pop("weights") == [
            [(target // 2000, OWNERS[target % 2000]) not in zeroed for target in row]
            for row in batch["targets"]
        ]
    assert found == plain(tfshards.numpy.train_batches(plan, **options))
    assert "Exclusions:" in str(tfshards.inspect(excluding))


def test_rows(tmp_path):
    rows = numbered_rows(tmp_path / "rows", [40, 20])
    Plan(rows, **SIZES).exclude(4, rows, np.arange(0, 60, 2)).save(path := tmp_path / "plan.json")
    plain_batches = list(tfshards.numpy.train_batches(path, epochs=2))
    assert plain_batches[0]["weights"].dtype == np.float32
    for batches in (listed(tfshards.train_batches(path, epochs=2)), plain_batches):
        for step, batch in enumerate(batches):
            assert list(batch["weights"]) == [step < 4 or n % 2 for n in batch["n"]]
    own = tfshards.write([{"weights": 1.0}] * 9, tmp_path / "own", workers=1)
    with pytest.raises(tfshards.OptionError, match="which exclude would replace"):
        tfshards.numpy.train_batches(Plan(own, **SIZES).exclude(0, own, [1]))


def test_a_million_documents(tmp_path):
    ids = np.arange(4_000_000) // 2 % 2
    data = token_dataset(tmp_path / "data", ids, range(0, len(ids), 2), 2**20, 8192)
    plan = Plan(data, seq_len=64, **SIZES).exclude(0, data, range(0, 2_000_000, 2))
    plan.save(tmp_path / "plan.json")
    for index in (indexes := list((tmp_path / "data").glob("index-*"))):
        index.rename(tmp_path / index.name)
    loaded = Plan.load(tmp_path / "plan.json")  # The file has where they lie, so it reads no index.
    for index in indexes:
        (tmp_path / index.name).rename(index)
    assert indexes
    for batch in listed(tfshards.train_batches(loaded, stop_step=3)):
        assert batch["weights"] == batch["targets"]


def test_numbers_that_are_edited_by_hand_count(data, tmp_path):
    plan = Plan(data[0], seq_len=8, **SIZES)
    plan.exclude(0, data[0], [3, 9]).save(path := tmp_path / "plan.json")
    path.write_text(path.read_text().replace("[3, 9]", "[80, 4]"))
    found, expected = (
        plain(tfshards.numpy.train_batches(each, epochs=1))
        for each in (path, plan.exclude(0, data[0], [4, 80]))
    )
    assert found == expected
    for key, value in [("numbers", [999]), ("numbers", "3"), ("dataset", "x"), ("stop", 1)]:
        content = json.loads(path.read_text())
        content["exclusions"][0][key] = value
        (tmp_path / "bad.json").write_text(json.dumps(content))
        with pytest.raises(tfshards.InputError, match="is damaged"):
            Plan.load(tmp_path / "bad.json")


@pytest.mark.parametrize(
    "numbers", [[-1], [201], [1.5], "12", [[1]], [True], None, [1, [2]], [2**70]]
)
def test_wrong_numbers(numbers, data):
    with pytest.raises((tfshards.OptionError, tfshards.RangeError), match="document"):
        Plan(data[0], seq_len=8, **SIZES).exclude(0, data[0], numbers)


def test_another_dataset(data):
    with pytest.raises(tfshards.OptionError, match="one of the plan's"):
        Plan(data[0], seq_len=8, **SIZES).exclude(0, data[1], [1])
