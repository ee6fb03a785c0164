"""Runs of whole epochs, as the trainers read them."""

import collections
import json
import random

import pytest

import tfshards
from tests.support import chat
from tests.support.datasets import listed, numpy_listed, token_dataset
from tfshards import Plan
from tfshards._data import batches as graph
from tfshards._numpy.batches import Batches
from tfshards._order.host import Host
from tfshards._plan.epochs import Epochs


def write(path, numbers, **options):
    rows = ({"n": n, "ids": [0] * (1 + n % 7)} for n in numbers)
    return tfshards.write(rows, path, workers=1, **options)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """A dataset that has grown, so that a plan takes it in two parts."""
    write(path := tmp_path_factory.mktemp("epochs") / "rows", range(500))
    return write(path, range(500, 601), append=True)


def batches_of(epochs, start=0, stride=1, offset=0):
    runs = epochs.runs(start, Host(stride, offset), None)
    return [batch for run in runs for batch in Batches(run, None, None)]


def numbers_in(batches):
    kept = (each["n"][each["weights"] > 0] if "weights" in each else each["n"] for each in batches)
    return [int(n) for each in kept for n in each]


@pytest.mark.parametrize("seed", range(12))
def test_each_example_comes_once_for_each_epoch(seed, rows, tmp_path):
    rng = random.Random(seed)
    odd, few = rows.select(numbers=range(1, 601, 2)), rows.select(numbers=[0, 2, 504])
    sources = [(rows, range(601)), (few, [0, 2, 504]), ([odd, ~odd - few, few], range(601))]
    source, numbers = sources[seed % 3]
    plan = Plan(
        source,
        global_batch_size=rng.choice([16, 64, 128]),
        seed=seed,
        shuffle=rng.choice(["fine", "coarse", "full"]),
        group_by_length=rng.choice([None, 3]),
    ).change(3, global_batch_size=rng.choice([24, 64]))
    plan.save(tmp_path / "plan.json")
    plan, found, step, endings = Plan.load(tmp_path / "plan.json"), [], 0, ()
    seen, traced = [], plan
    for count in rng.choice([[1], [3], [1, 2, 5]]):  # A run that has ended goes on for more.
        epochs = Epochs(traced, None, count, endings)
        batches = batches_of(epochs, step)
        assert len(batches) == epochs.stop_step - step
        found += numbers_in(batches)
        assert collections.Counter(found) == dict.fromkeys(numbers, count)
        assert epochs.before(epochs.stop_step - 1) < epochs.before(epochs.stop_step) == count
        last = epochs.stop_step - 1
        resumed = Epochs(plan, None, count, epochs.endings(last))
        halves = [*batches_of(resumed, last, 2, 0), *batches_of(resumed, last, 2, 1)]
        assert numbers_in(halves) == numbers_in(batches[-1:])
        epochs.traced(range(step, epochs.stop_step), traced).save(tmp_path / "plan.json")
        traced, seen = Plan.load(tmp_path / "plan.json"), seen + [numbers_in([e]) for e in batches]
        step, endings = epochs.stop_step, epochs.endings(epochs.stop_step)
    assert [[each.start for each in traced.examples(n)] for n in range(step)] == seen
    assert traced.exposures(rows.select(numbers=range(601)), step) == {
        number: [n for n in range(step) if number in seen[n]] for number in range(601)
    }


def test_a_plan_that_knows_its_leftovers(tmp_path):
    documents = ("word " * (1 + n % 9) for n in range(100))
    tokenizer = chat.byte_tokenizer(tmp_path / "tokenizer")
    data = tfshards.tokenize(documents, tmp_path / "data", tokenizer=tokenizer, workers=1)
    some, path = data.select(numbers=range(0, 100, 3)), tmp_path / "plan.json"
    plan = Plan([some, ~some], global_batch_size=28, seq_len=16, seed=0)
    stop = (epochs := Epochs(plan, None, 1)).stop_step
    (traced := epochs.traced(range(stop), plan)).save(path)
    assert plan != traced == Plan.load(path)

    expected = {number: [] for number in range(100)}
    for step, batch in enumerate(batches_of(epochs)):
        rows = tfshards.trace(path, step)
        inputs = batch["inputs"][batch["weights"].any(axis=1)].tolist()
        assert [
            tfshards.open(e["dataset"]).tokens(e["start"], e["stop"]).tolist() for e in rows
        ] == inputs
        for number in {each["number"] for row in rows for each in row["documents"]}:
            expected[number].append(step)
    assert traced.exposures(some | ~some, stop) == expected
    number = next(n for n, steps in expected.items() if steps == [stop - 1])
    assert {row["step"] for row in tfshards.trace(path, document=number)} == {stop - 1}
    assert traced.exclude(stop - 1, data, [number]).exposures(some | ~some, stop)[number] == []
    assert traced.skip(2, 1) == plan.skip(2, 1)

    with pytest.raises(tfshards.OptionError, match=f"stop_step={epochs.leftover_step} or start_"):
        tfshards.numpy.train_batches(path)
    tfshards.numpy.train_batches(path, start_step=stop)
    with pytest.raises(tfshards.OptionError, match="the leftovers that a trainer took"):
        plan.save(path)
    content = json.loads(path.read_text())
    content["leftovers"][0]["examples"][0][0] = 2
    path.write_text(json.dumps(content))
    with pytest.raises(tfshards.InputError, match="a leftover's source"):
        Plan.load(path)


def test_windows_of_two_datasets_in_both_readers(tmp_path):
    token_dataset(tmp_path / "a", range(403))
    token_dataset(tmp_path / "b", range(1000, 1150), store_as="bytes")
    plan = Plan([tmp_path / "a", tmp_path / "b"], global_batch_size=8, seq_len=4, seed=0)
    epochs = Epochs(plan, None, 1)
    batches = batches_of(epochs)
    found = sorted(n for each in batches for n in each["targets"][each["weights"] > 0])
    assert found == [*range(1, 401), *range(1001, 1149)]
    planned = tfshards.numpy.train_batches(plan, stop_step=epochs.leftover_step)
    assert [e["inputs"].tolist() for e in planned] == [
        e["inputs"].tolist() for e in batches[: epochs.leftover_step]
    ]
    last = epochs.runs(0, Host(1, 0), None)[-1]
    in_graph = graph.batches_of(last, None)
    assert listed(in_graph) == numpy_listed(batches[epochs.leftover_step :])


def test_a_weighted_mixture_ends_with_its_first_source(rows):
    low = rows.select(numbers=range(40))
    plan = Plan({low: 1, ~low: 1}, global_batch_size=8, seed=0)
    counts = collections.Counter(numbers_in(batches_of(Epochs(plan, None, 2))))
    assert [counts[n] for n in range(40)] == [2] * 40
    assert counts.total() == 160
    with pytest.raises(tfshards.OptionError, match="would have no step"):
        Epochs(Plan({low: 1, ~low: 1}, global_batch_size=128, seed=0), None, 1)
