"""The PyTorch readers, against the numpy ones and in PyTorch's own loaders."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import tfshards
from tests.support.rows import DTYPES, assert_same_value, random_rows
from tfshards import Field, Plan

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def with_seed(batch, seed):
    return {**batch, "seed": seed}


def plain(batches):
    def listed(values):
        return list(map(listed, values)) if isinstance(values, list) else values.tolist()

    return [{name: listed(values) for name, values in batch.items()} for batch in batches]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    rows = ({"n": n, "some": [n] * (1 + n % 3)} for n in range(99))
    return tfshards.write(rows, tmp_path_factory.mktemp("rows") / "data", workers=1)


@pytest.fixture(params=["windows", "collated", "rows", "evaluation"])
def make(request, text, rows):
    """Returns a function that makes 13 batches."""
    if request.param == "evaluation":
        return lambda: tfshards.torch.eval_batches(rows, global_batch_size=8)
    source = {"source": rows} if request.param == "rows" else {"source": text, "seq_len": 8}
    plan = Plan(**source, global_batch_size=4, seed=0).change(9, global_batch_size=6)
    collate = with_seed if request.param == "collated" else None
    return lambda: tfshards.torch.train_batches(plan, start_step=4, stop_step=17, collate=collate)


def test_windows_are_those_of_numpy(text):
    plan = Plan(text, global_batch_size=8, seq_len=16, seed=3)
    options = {"stride": 2, "offset": 1, "stop_step": 9, "segments": True, "with_ids": True}
    options |= {"collate": with_seed, "collate_size": 2}
    readers = (each.train_batches(plan, **options) for each in (tfshards.torch, tfshards.numpy))
    for tensors, arrays in zip(*readers, strict=True):
        assert tensors.keys() == arrays.keys()
        for name, values in arrays.items():
            assert_same_value(tensors[name].numpy(), values)


def test_workers_read_only_a_selection(text, rows, out):
    some = text.select(numbers=range(1, 2000, 3))
    plans = (
        Plan(each, global_batch_size=4, seq_len=8, seed=0)
        for each in (some, tfshards.reshard(some, out, workers=1))
    )
    found, expected = (tfshards.torch.train_batches(plan, stop_step=9) for plan in plans)
    found = pickle.loads(pickle.dumps(found))
    assert plain(DataLoader(found, batch_size=None, num_workers=2)) == plain(expected)
    batches = tfshards.torch.eval_batches(
        rows.select(numbers=range(0, 99, 9)), global_batch_size=11
    )
    assert [batch["n"] for batch in plain(batches)] == [list(range(0, 99, 9))]


@pytest.mark.parametrize("shape", [(), (2, 3), (2, -1)])
def test_every_dtype_keeps_its_bits(shape, out):
    schema = {dtype: Field(dtype, shape) for dtype in DTYPES}
    rows = random_rows(np.random.default_rng(0), schema, 5)
    data = tfshards.write(rows, out, schema=schema, workers=1)
    batches = tfshards.torch.eval_batches(data, global_batch_size=5)
    (batch,) = DataLoader(batches, batch_size=None, num_workers=1)
    for (number, row), name in itertools.product(enumerate(rows), DTYPES):
        got = batch[name][number]
        if name in ("string", "bytes"):
            assert_same_value(np.array(got, object).reshape(np.shape(row[name]))[()], row[name])
            continue
        assert (str(got.dtype), got.shape) == (f"torch.{name}", row[name].shape)
        if got.numel():
            assert got.reshape(-1).view(torch.uint8).numpy().tobytes() == row[name].tobytes()


def test_any_number_of_workers_gives_one_order(make):
    expected = plain(make())
    assert len(expected) == len(make()) == 13
    for workers in (0, 1, 3):
        loader = DataLoader(make(), None, num_workers=workers, persistent_workers=workers > 1)
        assert plain(loader) == plain(loader) == expected


def test_workers_that_are_spawned(rows):
    batches = tfshards.torch.train_batches(rows, global_batch_size=4, seed=0, epochs=1)
    loader = DataLoader(batches, None, num_workers=2, multiprocessing_context="spawn")
    assert plain(loader) == plain(batches)


@pytest.mark.parametrize("workers", [0, 3])
def test_a_stateful_loader_stops_and_goes_on(workers, make):
    expected, found, state = plain(make()), [], {}
    for count in (1, 4, 0, 2, 99):
        loader = StatefulDataLoader(make(), None, num_workers=workers)
        loader.load_state_dict(state)
        found += plain(itertools.islice(iter(loader), count))
        state = loader.state_dict()
    assert found == expected
    assert plain(loader) == expected


def test_the_state_is_a_step_to_seek_to(text):
    plan = Plan(text, global_batch_size=2, seq_len=8, seed=0)
    batches = tfshards.torch.train_batches(plan, with_ids=True)
    batches.load_state_dict({"step": 10**9})
    starts = next(iter(batches))["example_start"].tolist()
    assert starts == [each.start for each in plan.examples(10**9)]
    assert batches.state_dict() == {"step": 10**9 + 1}
    with pytest.raises(tfshards.OptionError, match="state's step"):
        batches.load_state_dict({})


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loaded_state_serves_one_pass_of_a_plain_loader(workers, make):
    expected, batches = plain(make()), make()
    batches.load_state_dict({"step": 7})
    passes = [plain(DataLoader(batches, None, num_workers=n)) for n in (workers, workers, 3)]
    assert len(passes[0]) < len(expected) and passes[0] == expected[-len(passes[0]) :]
    assert passes[1:] == [expected, expected]


def test_a_loaders_state_with_other_arguments(text):
    def loader(**options):
        batches = tfshards.torch.train_batches(plan, **options)
        return StatefulDataLoader(batches, None, num_workers=2)

    plan = Plan(text, global_batch_size=2, seq_len=8, seed=0)
    first, later, other = loader(), loader(start_step=3), loader(collate=with_seed)
    plain(itertools.islice(first, 3))
    for each in (later, other):
        each.load_state_dict(first.state_dict())
    assert plain(itertools.islice(later, 2)) == plain(itertools.islice(loader(), 3, 5))
    with pytest.raises(tfshards.OptionError, match="another collate"):
        next(iter(other))


def test_no_process_takes_the_first_share_by_default(rows, monkeypatch):
    with pytest.raises(tfshards.OptionError, match="Pass offset too"):
        tfshards.torch.eval_batches(rows, global_batch_size=4, stride=2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    for use in (iter, pickle.dumps):
        with pytest.raises(tfshards.OptionError, match=r"before torch\.distributed"):
            use(tfshards.torch.eval_batches(rows, global_batch_size=4))


def test_a_collate_may_return_a_list_and_seed_numpy(rows):
    def collate(batch, seed):
        del batch["weights"]
        return [batch["n"], torch.tensor(np.random.default_rng(seed).random(5))]

    options = {"global_batch_size": 6, "collate": collate, "collate_size": 2}
    numbers, noise = next(iter(tfshards.torch.eval_batches(rows, **options)))
    assert (numbers.tolist(), noise.shape) == ([[0, 1], [2, 3], [4, 5]], (3, 5))


def test_a_collate_must_look_at_the_weights_of_padding(rows):
    def batches(collate):
        return tfshards.torch.eval_batches(rows, global_batch_size=8, collate=collate)

    with pytest.raises(tfshards.OptionError, match="never looks at"):
        next(iter(batches(lambda batch, seed: batch["n"])))
    loader = DataLoader(batches(with_seed), None, num_workers=1)
    assert sum(batch["weights"].sum() for batch in loader) == 99


def test_a_state_is_loaded_after_an_append_only_with_a_version(out):
    def batches(source):
        return tfshards.torch.train_batches(source, global_batch_size=4, seed=0, epochs=1)

    tfshards.write(({"n": n} for n in range(40)), out, workers=1)
    expected = plain(batches(out))
    tfshards.write(({"n": n} for n in range(40, 80)), out, append=True, workers=1)
    with pytest.raises(tfshards.OptionError, match="version=N"):
        batches(out).load_state_dict({"step": 3})
    (pinned := batches(tfshards.open(out, version=1))).load_state_dict({"step": 3})
    assert plain(DataLoader(pinned, None, num_workers=2)) == expected[3:]
    assert plain(pickle.loads(pickle.dumps(batches(tfshards.open(out, version=1))))) == expected
