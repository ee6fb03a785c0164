"""`tfshards.Plan` as users hold it: on real datasets, saved, inspected and refused."""

import json
import os
import pickle
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tfshards
from tests.support.datasets import numbered_rows, token_dataset
from tfshards import Plan

SIZES = {"global_batch_size": 4, "seed": 3, "seq_len": 4}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    for name, size in [("web", 4001), ("code", 1601), ("tiny", 20)]:
        token_dataset(folder / "data" / name, range(size))
    numbered_rows(folder / "data/rows", [300])
    return folder


@pytest.fixture
def data(made, tmp_path):
    return shutil.copytree(made, tmp_path / "run") / "data"


@pytest.fixture
def plan(data):
    plan = Plan(data / "web", max_seq_len=8, **SIZES).change(5, global_batch_size=6).skip(8, 2)
    return plan.change(11, source={data / "web": 0.7, data / "code": 0.3}, seq_len=8)


def examples(plan):
    return [[(Path(d).name, *rest) for d, *rest in plan.examples(step)] for step in range(20)]


def test_a_plan_is_a_value(plan, data):
    before = examples(plan)
    changed = plan.change(7, source=[data / "tiny", data / "code"])
    assert examples(plan) == before != examples(changed)
    assert examples(changed)[:7] == before[:7]
    assert [Path(path).name for path in plan.datasets] == ["web", "code"]
    assert [Path(path).name for path in changed.datasets] == ["web", "tiny", "code"]
    assert pickle.loads(pickle.dumps(plan)) == plan != changed
    assert len({plan, plan.skip(8, 0), changed}) == 2
    assert examples(plan.change(15, source={data / "web": 0.7, data / "code": 0.3})) == before


def test_a_list_is_weighted_by_size_and_epochs_are_counted(data):
    plan = Plan([data / "web", tfshards.open(data / "code")], **SIZES)
    assert plan.epochs(0) == {str(data / "web"): 0, str(data / "code"): 0}
    assert list(plan.epochs(700).values()) == pytest.approx([2, 2], abs=0.01)
    alone = Plan(data / "code", **SIZES).skip(10, 40).change(99, source=data / "web")
    assert alone.epochs(60)[data / "code"] == alone.epochs(60).get(data / "code") == 1
    assert data / "web" in alone.epochs(0)
    assert alone.epochs(99)[tfshards.open(data / "web")] == 0


@pytest.mark.parametrize("make", [os.symlink, shutil.copytree])
def test_another_name_of_a_dataset_goes_on_where_it_was(make, data):
    make(data / "web", data / "link")
    plan = Plan(data / "web", **SIZES)
    back = plan.change(3, source=data / "code").change(9, source=data / "link")
    assert [back.examples(9 + n) for n in range(9)] == [plan.examples(3 + n) for n in range(9)]


def test_a_later_source_may_be_longer(data):
    plan = Plan(data / "web", **SIZES).change(5, source=data / "code", seq_len=16)
    assert {each.stop - each.start for each in plan.examples(5)} == {16}
    with pytest.raises(tfshards.OptionError, match=r"does not divide 4, .*web.*max_seq_len=16"):
        plan.change(9, source=[data / "web", data / "code"])


def test_what_is_logged(data, messages):
    plan = Plan(data / "code", max_seq_len=8, **SIZES)
    assert messages == [f"{data}/code: 1,601 tokens in 200 windows, 100 steps per epoch."]
    plan = plan.change(3, seq_len=8)
    assert "step 3, 16 tokens in partly used windows will be passed over" in messages[-1]
    tfshards.train_batches(plan, stop_step=76)
    assert messages[-1].endswith(
        "code: 1.50 epochs of 1,601 tokens by step 76. Changes of length pass over 16 tokens."
    )


def test_a_weak_coarse_shuffle_gets_advice(data, messages):
    Plan(data / "rows", global_batch_size=8, seed=0)
    assert len(messages) == 1
    Plan(data / "rows", global_batch_size=8, seed=0, shuffle="coarse")
    assert 'shuffle="fine"' in messages[-1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d: Plan(d / "web", **SIZES, shuffle="Fine"), "one of coarse, fine, full"),
        (lambda d: Plan(d / "web", **SIZES, lanes=0), "lanes must"),
        (lambda d: Plan(d / "web", **SIZES, max_seq_len=6), "does not divide max_seq_len"),
        (lambda d: Plan(d / "web", global_batch_size=2, seed=0, max_seq_len=4), "needs seq_len"),
        (lambda d: Plan(d / "rows", global_batch_size=2, seed=0, max_seq_len=4), "holds rows"),
        (lambda d: Plan(d / "tiny", **SIZES, max_seq_len=32), "20 tokens.*smaller max_seq_len"),
        (lambda d: Plan([d / "web", f"{d}/web/"], **SIZES), "web twice"),
        (lambda d: Plan(7, **SIZES), "source must be"),
        (lambda d: Plan({d / "web": 1, d / "code": 1e-9}, **SIZES), "a millionth"),
        (lambda d: Plan(d / "web", **SIZES).change(1), "change needs"),
        (lambda d: Plan(d / "web", **SIZES).change(-1, seq_len=2), "step must"),
        (lambda d: Plan(d / "web", **SIZES).change(1, seq_len=3), "step 1: .*max_seq_len=12"),
        (lambda d: Plan(d / "plan.json", **SIZES), "Plan.load"),
        (
            lambda d: tfshards.train_batches(Plan(d / "tiny", **SIZES | {"seq_len": 8}), epochs=1),
            "no batch",
        ),
        (lambda d: Plan(d / "web", **SIZES).change(1, source=d / "rows"), "one schema"),
        (lambda d: Plan(d / "web", **SIZES).change(1, source={}), "needs 1 to"),
        (lambda d: Plan(d / "web", **SIZES).skip(1, -1), "steps must"),
        (lambda d: Plan(d / "web", **SIZES).examples(2**41), "step must"),
        (
            lambda d: Plan(d / "web", **SIZES | {"global_batch_size": 64}, lanes=1).skip(2**40, 1),
            "its limit",
        ),
        (lambda d: tfshards.inspect(d / "web", steps=3), "steps is for a plan"),
        (lambda d: tfshards.inspect(d / "absent.json"), "absent.json does not exist"),
    ],
)
def test_refusals(make, message, made):
    with pytest.raises(tfshards.Error, match=message):
        make(made / "data")


def test_a_saved_plan_moves_with_its_datasets_or_without(plan, data, tmp_path):
    plan.save(path := data.parent / "plans/plan.json")
    plan.save(path)
    saved = json.loads(path.read_text())
    assert saved["stages"] == [
        {"step": 0, "source": [["web", 1]], "global_batch_size": 4, "seq_len": 4},
        {"step": 5, "global_batch_size": 6},
        {"step": 8, "skip": 2},
        {"step": 11, "source": [["web", 0.7], ["code", 0.3]], "seq_len": 8},
    ]
    assert saved["datasets"]["code"]["path"] == "../data/code"
    assert Plan.load(path) == Plan.load(shutil.copy(path, tmp_path)) == plan
    assert len(tfshards.numpy.train_batches(path, stop_step=3)) == 3
    token_dataset(tmp_path / "other/data/web", range(99))
    (tmp_path / "other/plans").mkdir()
    assert Plan.load(shutil.copy(path, tmp_path / "other/plans")) == plan
    moved = Plan.load(data.parent.rename(tmp_path / "moved") / "plans/plan.json")
    assert moved.datasets[0] == str(tmp_path / "moved/data/web")
    assert examples(moved) == examples(plan)
    with pytest.raises(tfshards.DatasetError, match=r"not at .*data/web"):
        Plan.load(tmp_path / "plan.json")


def test_a_plan_knows_its_datasets_by_content(plan, data):
    plan.save(path := data.parent / "plan.json")
    shutil.rmtree(data / "code")
    token_dataset(data / "code", range(1601))
    assert Plan.load(path) == plan
    shutil.rmtree(data / "code")
    token_dataset(data / "code", [1, 0, *range(2, 1601)])
    for use in (lambda: Plan.load(path), lambda: tfshards.train_batches(plan)):
        with pytest.raises(tfshards.DatasetError, match="data/code is not the dataset"):
            use()


def test_only_a_plan_is_overwritten(plan, data):
    with pytest.raises(tfshards.OptionError, match="is no plan"):
        plan.save(data / "web/manifest.json")
    assert len(tfshards.open(data / "web"))


def test_a_plan_as_an_editor_saves_it(plan, data):
    plan.save(path := data / "plan.json")
    text = json.dumps(json.loads(path.read_text()), sort_keys=True, indent=2).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        assert Plan.load(path) == plan
        assert tfshards.inspect(path)["kind"] == "plan"


def places(value):
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def test_an_edited_plan_loads_or_gets_a_message(plan, data):
    plan.save(path := data / "plan.json")
    text, rng, loaded = path.read_text(), random.Random(0), 0
    odd = [None, True, -1, 0, 3, 2**70, 1e999, 0.5, "", "web", "\0", [], [[]], {}, {"web": "1"}]
    for _ in range(600):
        content = json.loads(text)
        holder, key = rng.choice(list(places(content)))
        if rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = rng.choice(odd)
        path.write_text(json.dumps(content))
        try:
            loaded += bool(Plan.load(path).examples(30))
        except tfshards.Error as error:
            assert str(data.parent) in str(error)
    assert 0 < loaded < 200
    for edit, message in [
        (lambda t: t.replace('"skip"', '"skips"'), "skips"),
        (lambda t: t.replace('"format_version": 1', '"format_version": 4'), "Upgrade"),
        (lambda t: t.replace('"block_size": ', '"block_size": 1'), "block_size of web"),
        (lambda t: t.replace('"skip": 2', '"skip": true'), r"json is.*stages\[2\]\.skip.*Mend"),
        (lambda t: t[:-9], "damaged"),
        (lambda t: "[" * 10**5, "damaged"),
    ]:
        path.write_text(edit(text))
        with pytest.raises(tfshards.InputError, match=message):
            Plan.load(path)
    path.write_text(text.replace('"absolute_path"', '"note": 1, "absolute_path"'))
    assert Plan.load(path) == plan


def test_inspect_shows_the_stages_and_needs_no_tensorflow(plan, data, run):
    plan.save(path := data / "plan.json")
    shown = run("inspect", path, "--steps=111", "--html=plan.html").stdout
    assert [line.split() for line in shown.replace(f"{data}/", "").splitlines()] == [
        line.split()
        for line in """Seed 3, fine shuffle, 4 lanes, max_seq_len 8.

        Stages:
          From step  Batch  Length  Skips    Weights
          0          4      4                web 100%
          5          6      4                web 100%
          8          6      4       2 steps  web 100%
          11         6      8                web 70%, code 30%

        Sources after 111 steps:
          Source  Tokens in all  Tokens used  Epochs  Tokens passed over
          web     4,001          3,584        0.91    16
          code    1,601          1,440        0.90""".splitlines()
    ]
    assert "web 70%, code 30%" in (data.parents[1] / "plan.html").read_text()
    assert json.loads(run("inspect", path, "--json").stdout)["stages"][2]["skip"] == 2
    program = f"""
import sys, tfshards
plan = tfshards.Plan.load({str(path)!r})
plan.examples(9), tfshards.inspect(plan, steps=9)
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
