"""Selections as the sources of a plan."""

import collections

import numpy as np
import pytest

import tfshards


def rows(numbers):
    return ({"n": n, "label": int(n % 7 == 0), "tag": b"\xff" * (n % 2)} for n in numbers)


@pytest.fixture
def data(out):
    return tfshards.write(rows(range(700)), out, index_fields="label,tag", num_shards=3, workers=1)


def read(plan, reader=tfshards.numpy, **options):
    return [{k: np.asarray(v) for k, v in b.items()} for b in reader.train_batches(plan, **options)]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("shuffle", ["fine", "full"])
def test_classes_are_balanced_with_no_copy(shuffle, data, tmp_path):
    common, rare = data.where("label", 0), data.where("label", np.int8(1))
    plan = tfshards.Plan({common: 1, rare: 1}, global_batch_size=4, seed=0, shuffle=shuffle)
    plan = plan.exclude(0, data, [7]).change(300, source=[data.where("tag", b"\xff"), data])
    plan.save(tmp_path / "plan.json")
    assert tfshards.Plan.load(tmp_path / "plan.json") == plan
    batches = read(tmp_path / "plan.json", stop_step=320, with_ids=True)
    for step, batch in enumerate(batches):
        starts = [each.start for each in plan.examples(step)]
        assert batch["n"].tolist() == batch["example_start"].tolist() == starts
        assert batch["weights"].tolist() == [n != 7 for n in starts]
    counts = collections.Counter(np.concatenate([each["n"] for each in batches[:300]]).tolist())
    assert counts == {n: 6 if n % 7 == 0 else 1 for n in range(700)}
    assert (plan.epochs(300)[common], plan.epochs(300)[rare]) == (1, 6)
    assert "where label=1 50%" in str(tfshards.inspect(plan))
    first = next(step for step, batch in enumerate(batches) if 14 in batch["n"])
    assert tfshards.trace(plan, document=14)[0]["step"] == first
    if shuffle == "fine":
        options = {"start_step": 290, "stop_step": 320, "stride": 2, "offset": 1}
        found = [batch["n"].tolist() for batch in read(plan, tfshards, **options)]
        assert found == [batch["n"][2:].tolist() for batch in batches[290:]]


def test_a_selection_alone_grown_or_empty(data):
    options = {"global_batch_size": 10, "seed": 0}
    found = np.concatenate([b["n"] for b in read(data.where("label", 1), epochs=1, **options)])
    assert sorted(found) == list(range(0, 700, 7))
    plan = tfshards.Plan(data.where("label", 1), **options)
    grown = tfshards.write(rows(range(700, 1400)), data, append=True, workers=1)
    plan = plan.change(10, source=grown.where("label", 1))
    found = np.concatenate([batch["n"] for batch in read(plan, stop_step=30)[10:]])
    assert sorted(found) == list(range(0, 1400, 7))
    with pytest.raises(tfshards.DatasetError, match="where label=5 has no rows"):
        tfshards.Plan(grown.where("label", 5), **options)
