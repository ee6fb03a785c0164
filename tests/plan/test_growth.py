"""Plans over datasets that are appended to."""

import collections
import hashlib
import json
import shutil
from pathlib import Path

import pytest

import tfshards
from tests.support.corpus import word_tokenizer, write_lines
from tests.support.datasets import listed
from tfshards import Plan

FIXTURES = Path(__file__).parents[1] / "fixtures"
SIZES = {"global_batch_size": 4, "seed": 1, "seq_len": 8}


@pytest.fixture
def grow(tmp_path, out):
    options = word_tokenizer(tmp_path) | {"shard_tokens": 3000, "record_tokens": 64}

    def grow(name, documents, longest=30):
        write_lines(tmp_path / f"in/{name}.jsonl", documents, longest)
        return tfshards.tokenize(tmp_path / "in", out, append=True, **options)

    return grow


def starts(plan, steps):
    return [example.start for step in steps for example in plan.examples(step)]


@pytest.mark.parametrize("shuffle", ["fine", "coarse", "full"])
def test_a_plan_reads_what_it_knew_until_a_change_takes_in_the_growth(shuffle, grow, tmp_path):
    old = grow("m", 600)
    plan = Plan(old, shuffle=shuffle, **SIZES)
    plan.save(tmp_path / "plan.json")
    before = starts(plan, range(30))
    data = grow("a", 300)
    loaded = Plan.load(tmp_path / "plan.json")
    assert loaded == plan
    assert starts(loaded.change(9, global_batch_size=4), range(30)) == before

    later = plan.change(20, source=data)
    assert later == loaded.change(20, source=data)
    assert later.datasets == [data.path]
    found = starts(later, range(220))
    assert found[:80] == before[:80]
    assert len(set(found)) == len(found)
    share = sum(start >= old.num_tokens for start in found) / 800
    assert share == pytest.approx(1 - old.num_tokens / data.num_tokens, abs=0.01)
    assert later.epochs(220)[data] == pytest.approx(220 * 32 / data.num_tokens, rel=0.02)

    later.save(tmp_path / "plan.json")
    grow("z", 100)
    loaded = Plan.load(tmp_path / "plan.json")
    assert loaded == later
    stream, options = data.tokens().tolist(), {"stop_step": 40, "with_ids": True}
    graph = listed(tfshards.train_batches(loaded, **options))
    plain = tfshards.numpy.train_batches(loaded, **options)
    assert graph == [{name: each.tolist() for name, each in batch.items()} for batch in plain]
    assert [start for batch in graph for start in batch["example_start"]] == found[:160]
    assert [row for batch in graph for row in batch["targets"]] == [
        stream[start + 1 : start + 9] for start in found[:160]
    ]
    assert {number for batch in graph for number in batch["source_id"]} == {0}
    (source,) = tfshards.inspect(later, steps=40)["sources"]
    assert (source["size"], source["tokens"]) == (data.num_tokens, 40 * 32)


def test_rows_that_grow_twice_keep_their_share_of_a_mixture(tmp_path, out):
    def write(numbers, path):
        return tfshards.write(({"n": n} for n in numbers), path, append=True, workers=1)

    weights = {write(range(400), out): 3, write(range(-500, 0), tmp_path / "other"): 1}
    plan = Plan(weights, global_batch_size=8, seed=0)
    for step, numbers in [(5, range(400, 600)), (10, range(600, 1200))]:
        write(numbers, out)
        plan = plan.change(step, source=weights)
    batches = list(tfshards.numpy.train_batches(plan, stop_step=110, with_ids=True))
    rows = [n for batch in batches for n in batch["n"].tolist()]
    assert len(set(rows)) == len(rows)
    counts = collections.Counter((n >= 0) + (n >= 400) + (n >= 600) for n in rows[80:])
    assert [counts[n] for n in range(4)] == pytest.approx([200, 200, 100, 300], abs=8)
    assert all((b["n"] == b["example_start"] - 500 * b["source_id"]).all() for b in batches)


def test_growth_that_is_too_small_waits(grow, messages):
    plan = Plan(old := grow("m", 100), **SIZES)
    changed = plan.change(5, source=grow("a", 1, 2))
    assert any("too little to mix in" in each for each in messages)
    assert starts(changed, range(20)) == starts(plan, range(20))
    assert old.num_tokens in starts(changed.change(9, source=grow("b", 20)), range(120))


def test_parts_that_overlap_and_a_replaced_dataset_are_refused(grow, tmp_path, out):
    plan = Plan(grow("m", 300), **SIZES).change(5, source=grow("a", 100))
    plan.save(path := tmp_path / "plan.json")
    content = json.loads(path.read_text())
    growth = list(content["datasets"].values())[1]
    growth["first_shard"], growth["shards"] = growth["first_shard"] - 1, growth["shards"] + 1
    path.write_text(json.dumps(content))
    with pytest.raises(tfshards.InputError, match="are not the next ones"):
        Plan.load(path)
    tfshards.reshard(out, out, seed=0, overwrite=True, workers=1)
    with pytest.raises(tfshards.DatasetError, match="its content differs"):
        plan.change(9, source=out)


def append(path, numbers):
    return tfshards.write(({"n": n} for n in numbers), path, append=True, workers=1)


def rows(plan, start, stop):
    batches = tfshards.numpy.train_batches(plan, start_step=start, stop_step=stop)
    return [n for batch in batches for n in batch["n"].tolist()]


def test_growth_stays_through_later_stages(tmp_path, messages):
    d, e = append(tmp_path / "d", range(400)), append(tmp_path / "e", range(-300, 0))
    plan = Plan(d, global_batch_size=4, seed=1).change(100, source={d: 1, e: 1})
    plan.save(path := tmp_path / "plan.json")
    append(d, range(400, 800))
    assert [each["not_taken_in"] for each in tfshards.inspect(plan)["sources"]] == [400, 0]
    assert "Rows not taken in" in str(tfshards.inspect(path))

    Plan.load(path).change(10, source=d).save(path)
    assert any("stays in the later stages, whose batches from step 100" in m for m in messages)
    found = rows(Plan.load(path), 0, 200)
    assert len(set(found)) == len(found)
    counts = collections.Counter((n >= 0) + (n >= 400) for n in found[400:])
    assert [counts[n] for n in range(3)] == pytest.approx([200, 100, 100], abs=4)
    shown = str(tfshards.inspect(path))
    assert "not taken in" not in shown
    assert "left out" not in shown


def test_a_released_plan_that_drops_growth_keeps_its_batches(tmp_path):
    d, e = append(tmp_path / "d", range(400)), append(tmp_path / "e", range(-300, 0))
    append(d, range(400, 610))
    path = shutil.copy(FIXTURES / "format-2/plan-with-growth.json", tmp_path)
    for _ in range(2):
        plan = Plan.load(path)
        digest = hashlib.sha256(repr(starts(plan, range(150))).encode()).hexdigest()
        assert digest.startswith("911fbacced0f")
        plan.save(path)
    assert [each["left_out"] for each in tfshards.inspect(plan)["stages"]] == [
        {},
        {},
        {d.path: 210},
    ]
    mended = plan.change(100, source={d: 1, e: 1})
    assert max(starts(plan, range(100, 150))) < 400 <= max(starts(mended, range(100, 150)))
    with pytest.raises(tfshards.OptionError, match="at step 100"):
        mended.save(path)


@pytest.mark.parametrize("source", [[["d (1)", 1]], [["d", 1], ["d (1)", 3]]])
def test_parts_that_were_weighted_by_hand_grow_and_are_saved(source, tmp_path):
    plan = Plan(d := append(tmp_path / "d", range(400)), global_batch_size=4, seed=1)
    plan.change(5, source=append(d, range(400, 800))).save(path := tmp_path / "plan.json")
    content = json.loads(path.read_text())
    content["stages"].append({"step": 50, "source": source})
    path.write_text(json.dumps(content))
    plan = Plan.load(path).change(20, source=append(d, range(800, 1200)))
    plan.save(path)
    assert max(rows(plan, 50, 90)) >= 800
    assert rows(Plan.load(path), 0, 90) == rows(plan, 0, 90)


def test_a_part_is_saved_beside_a_dataset_of_its_short_name(tmp_path):
    d, e = append(tmp_path / "d", range(400)), append(tmp_path / "d (2)", range(-300, 0))
    plan = Plan([d, e], global_batch_size=4, seed=1)
    plan = plan.change(5, source=[append(d, range(400, 800)), e])
    plan.save(path := tmp_path / "plan.json")
    assert Plan.load(path) == plan


def test_a_grown_dataset_that_is_moved_is_named_for_each_part(tmp_path):
    plan = Plan(d := append(tmp_path / "d", range(400)), global_batch_size=4, seed=1)
    plan = plan.change(5, source=append(d, range(400, 800)))
    plan.save(path := tmp_path / "plan.json")
    shutil.move(d, tmp_path / "moved")
    with pytest.raises(tfshards.DatasetError, match="for each of its parts"):
        Plan.load(path)
    path.write_text(path.read_text().replace('"path": "d"', '"path": "moved"', 1))
    with pytest.raises(tfshards.InputError, match='differ in "path"'):
        Plan.load(path)
    path.write_text(path.read_text().replace('"path": "d"', '"path": "moved"'))
    assert starts(Plan.load(path), range(30)) == starts(plan, range(30))


def test_a_plan_of_many_appends_is_small_and_loads_as_it_was(grow, tmp_path):
    plan, sizes = Plan(grow("00", 200), max_seq_len=16, **SIZES), []
    for n in range(1, 13):
        plan = plan.change(7 * n, source=grow(f"{n:02}", 20 + 9 * n), seq_len=8 << n % 2)
        plan.skip(7 * n, 1).save(path := tmp_path / f"{n}.json")
        sizes.append(path.stat().st_size)
    assert sizes[11] < 2 * sizes[5]
    plan, loaded = plan.skip(84, 1), Plan.load(path)
    assert any(each.borrowed for each in plan._timeline.stages[-1].mixture.progress)
    later = [each.change(90, seq_len=16) for each in (plan, loaded)]
    assert starts(later[0], range(84, 130)) == starts(later[1], range(84, 130))
    assert starts(plan, range(0, 130, 3)) == starts(loaded, range(0, 130, 3))
    # After an edit, the file's snapshot of the last stage no longer holds.
    content = json.loads(path.read_text())
    content["stages"][1]["skip"] = 3
    path.write_text(json.dumps(content, sort_keys=True))
    assert starts(Plan.load(path), range(84, 99)) == starts(plan.skip(7, 3), range(84, 99))
