"""Plans that group by length, against the same plans without grouping."""

import collections
import itertools
import json
import random

import numpy as np
import pytest

import tfshards
from tests.support.timelines import BASE, Reader
from tfshards import Plan

SCHEMA = {"n": "int64", "ids": ("int32", [-1]), "reply": ("int32", [-1]), "note": "string"}
LENGTHS = np.random.default_rng(0).lognormal(4, 0.8, 20_000).astype(int) + 1


def write(path, numbers, **options):
    """Writes rows whose sizes in bytes say little about their lengths."""
    rows = (
        {
            "n": n,
            "ids": np.full(LENGTHS[n], 100_000 if n % 2 else 1),
            "reply": np.zeros(LENGTHS[n] * (n % 3) // 3, int),
            "note": "x" * (n * n % 701),
        }
        for n in numbers
    )
    return tfshards.write(rows, path, schema=SCHEMA, workers=1, **options)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grouped")
    large = write(folder / "large", range(6400), num_shards=3)
    medium = write(folder / "medium", range(7000, 7601), store_as="bytes")
    return large, medium, write(folder / "small", range(8000, 8037))


def read(plan, library=tfshards.numpy, **options):
    return [np.asarray(batch["n"]).tolist() for batch in library.train_batches(plan, **options)]


def ordered(plan, data, steps):
    """Like `read`, from the order alone, which is much quicker."""
    firsts, sources = {each.path: each[0]["n"] for each in data}, plan._timeline.sources
    reader = Reader(plan._timeline, steps, lengths=plan._lengths(range(len(sources))))
    shifts = np.array([firsts[each.stream.name] - each.number * BASE for each in sources])
    return [(starts + shifts[starts // BASE]).tolist() for starts in reader.batches]


def joined(batches):
    return sorted(itertools.chain.from_iterable(batches))


def test_groups_have_the_examples_of_their_steps_and_little_padding(data):
    plan, plain = (
        Plan(data[0], global_batch_size=32, seed=0, group_by_length=n) for n in (50, None)
    )
    grouped, ungrouped = read(plan, epochs=1), read(plain, epochs=1)
    assert joined(grouped) == list(range(6400))
    for step in range(0, 200, 50):
        lengths = LENGTHS[grouped[step : step + 50]]
        assert joined(grouped[step : step + 50]) == joined(ungrouped[step : step + 50])
        assert np.array_equal(sorted(lengths.tolist()), np.sort(lengths, None).reshape(50, 32))
    widths = LENGTHS[grouped].max(axis=1)
    assert 1 - LENGTHS[grouped].mean() / widths.mean() < 0.2
    assert abs(np.corrcoef(np.log(widths), np.arange(200) % 50)[0, 1]) < 0.2


@pytest.mark.parametrize("shuffle", ["fine", "coarse", "full"])
def test_a_finite_run_has_whole_epochs(data, shuffle):
    options = {"global_batch_size": 8, "seed": 1, "shuffle": shuffle}
    plan, plain = Plan(data[1], group_by_length=50, **options), Plan(data[1], **options)
    for epochs in (1, 2, 3):
        assert joined(read(plan, epochs=epochs)) == joined(read(plain, epochs=epochs))


def changed_at_random(data, seed):
    """Yields a plan after each change, with the step of that change."""
    rng, (large, medium, small) = random.Random(seed), data
    few = large.select(numbers=range(0, 6400, 9))
    sources = [medium, {~few: 3, medium: 1}, {few: 5, medium: 5, small: 1}, [medium, small]]
    options = {"shuffle": rng.choice(["fine", "coarse", "full"]), "lanes": rng.choice([4, 6, 8])}
    plan = Plan(sources[seed % 4], global_batch_size=8, seed=seed, group_by_length=10, **options)
    step = 0
    yield plan, step
    for _ in range(6):
        step, kind = step + rng.choice([1, 3, 10, 27]), rng.random()
        if kind < 0.5:
            plan = plan.change(step, global_batch_size=rng.choice([2, 6, 8, 20]))
        elif kind < 0.7 and seed % 2:
            plan = plan.skip(step, rng.choice([1, 4, 30]))
        else:
            plan = plan.change(step, source=rng.choice(sources))
            step = plan._timeline.stages[-1].step
        yield plan, step


def without_grouping(plan, folder):
    plan.save(path := folder / "plan.json", overwrite=True)
    assert Plan.load(path) == plan
    content = json.loads(path.read_text())
    assert (content["format_version"], content.pop("group_by_length")) == (3, 10)
    path.write_text(json.dumps(content))
    return Plan.load(path)


@pytest.mark.parametrize("seed", range(4))
def test_changes_keep_every_promise(data, tmp_path, seed):
    earlier = []
    for plan, step in changed_at_random(data, seed):
        batches = ordered(plan, data, range(300))
        assert batches[:step] == earlier[:step]
        earlier = batches
    plain = without_grouping(plan, tmp_path)
    if not seed % 2:  # These have no skip, which passes over other examples with grouping.
        assert joined(batches) == joined(ordered(plain, data, range(300)))
        steps, fewest = (len(tfshards.numpy.train_batches(e, epochs=1)) for e in (plan, plain))
        once = joined(ordered(plan, data, range(steps)))
        assert (len(once), steps >= fewest) == (len(set(once)), True)
    second = read(plan, stride=2, offset=1, start_step=step + 1, stop_step=step + 60)
    assert second == [batch[len(batch) // 2 :] for batch in batches[step + 1 : step + 60]]
    firsts = {each.path: each[0]["n"] for each in data}
    for each in (0, step - 1, step, step + 1, 299):
        assert [firsts[e.dataset] + e.start for e in plan.examples(each)] == batches[each]

    steps = collections.defaultdict(list)
    for each, batch in enumerate(batches):
        for n in set(batch):
            steps[n - 7000].append(each)
    for numbers in (range(601), [5, 300]):
        found = plan.exposures(data[1].select(numbers=numbers), 155)
        assert found == {n: [each for each in steps[n] if each < 155] for n in numbers}
        for n, coming in found.next_steps.items():
            later = [each for each in steps[n] if each >= 155]
            assert coming == later[0] if later else coming is None or coming >= 300


@pytest.mark.parametrize(("step", "skip"), [(0, 3), (13, 2), (20, 4), (18, 5), (20, 10), (17, 36)])
def test_a_skip_passes_over_the_batches_that_its_steps_had(data, step, skip):
    plan = Plan(data[1], global_batch_size=4, seed=0, group_by_length=10, lanes=1)
    plan = plan.change(12, global_batch_size=6)
    before, after = (ordered(each, data, range(104)) for each in (plan, plan.skip(step, skip)))
    steps = len(tfshards.numpy.train_batches(plan.skip(step, skip), epochs=1))
    used = joined(after[:steps] + before[step : step + skip])
    assert len(used) == len(set(used)) > 601 - 6
    assert after[:step] == before[:step]


def test_the_graph_gives_the_same_batches(data):
    large, medium, small = data
    source = {large.select(numbers=range(0, 6400, 9)): 5, medium: 5, small: 1}
    plan = Plan(source, global_batch_size=8, seed=0, group_by_length=20)
    plan = plan.change(13, global_batch_size=6).skip(50, 2).change(65, source=[small, medium])
    options = {"stride": 2, "offset": 1, "start_step": 3, "stop_step": 200}
    assert read(plan, tfshards, **options) == read(plan, **options)


def test_a_new_source_waits_for_the_end_of_the_group(data, messages, tmp_path):
    plan = Plan(data[0], global_batch_size=8, seed=0, group_by_length=10)
    changed = plan.change(13, source=data[1], global_batch_size=4)
    assert "step 13 takes effect at step 27" in " ".join(messages)
    assert [max(batch) >= 7000 for batch in read(changed, stop_step=30)].index(True) == 27
    assert changed.change(13, source=data[1]) == changed
    with pytest.raises(tfshards.OptionError, match="or at step 27 to replace"):
        changed.change(15, source=data[2])
    assert min(read(changed.change(27, source=data[2]), stop_step=28)[27]) >= 8000
    # An earlier change can make a later source wait too.
    plan.change(20, source=data[1]).save(path := tmp_path / "plan.json")
    later = Plan.load(path).change(13, global_batch_size=4)
    assert later == changed
    later.save(path)
    with pytest.raises(tfshards.OptionError, match="a change that this plan lacks at step 27"):
        plan.change(13, global_batch_size=4).change(30, source=data[1]).save(path)
    path.write_text(path.read_text().replace('"step": 27', '"step": 26'))
    with pytest.raises(tfshards.InputError, match="step 26, which is inside a group"):
        Plan.load(path)


def test_growth_exclusions_and_traces(tmp_path):
    data = write(tmp_path / "data", range(400))
    plan = Plan(data, global_batch_size=8, seed=0, group_by_length=10).exclude(0, data, [7])
    plan.save(path := tmp_path / "plan.json")
    before = read(plan, stop_step=20)
    write(tmp_path / "data", range(400, 1000), append=True)
    Plan.load(path).change(15, source=data.path).save(path)
    batches = list(tfshards.numpy.train_batches(path, stop_step=200))
    numbers = [batch["n"].tolist() for batch in batches]
    assert numbers[:20] == before
    assert set(joined(numbers)) == set(range(1000))
    assert all(np.array_equal(batch["weights"], batch["n"] != 7) for batch in batches)
    assert all(np.all(np.diff(LENGTHS[batch]) >= 0) for batch in numbers[20:40])
    (found,) = tfshards.trace(path, document=777)
    assert numbers[found["step"]][found["row"]] == found["values"]["n"] == 777
    assert "grouped by length within 10 steps" in repr(tfshards.inspect(path))


def test_lengths_come_from_the_free_axis_in_a_remote_store(monkeypatch):
    monkeypatch.setattr("tfshards._plan.lengths._PIECE_BYTES", 500)
    sizes = np.random.default_rng(0).permutation(np.arange(96)).reshape(48, 2)
    rows = ({"ids": np.ones(a, int), "frames": np.zeros((2, b, 3))} for a, b in sizes)
    schema = {"ids": ("int32", [-1]), "frames": ("float32", [2, -1, 3])}
    data = tfshards.write(rows, "memory://grouped", schema=schema, num_shards=3, workers=1)
    plan = Plan(data, global_batch_size=4, seed=0, group_by_length=12)
    batches = [[max(sizes[each.start]) for each in plan.examples(step)] for step in range(12)]
    assert np.array_equal(np.ravel(sorted(batches)), np.sort(sizes.max(axis=1)))


def test_refusals(data, tmp_path):
    options = {"global_batch_size": 8, "seed": 0}
    texts = tfshards.write([{"text": "a"}], tmp_path / "texts", workers=1)
    with pytest.raises(tfshards.OptionError, match="rows have no length"):
        Plan(texts, group_by_length=50, **options)
    np.arange(99, dtype=np.uint16).tofile(file := tmp_path / "ids.bin")
    tokens = tfshards.import_tokens(file, tmp_path / "tokens", dtype="uint16", workers=1)
    with pytest.raises(tfshards.OptionError, match="--as_rows"):
        Plan(tokens, seq_len=4, group_by_length=50, **options)
    for bad in (True, 0, 10**6):
        with pytest.raises(tfshards.OptionError, match="group_by_length"):
            Plan(data[0], group_by_length=bad, **options)
