"""A dataset's versions, on their own and in plans."""

import pickle
import re
import shutil

import pytest

import tfshards
from tests.support.corpus import word_tokenizer, write_lines
from tfshards import Plan

SIZES = {"global_batch_size": 4, "seed": 1}


def append(path, numbers):
    rows = ({"n": n, "odd": n % 2} for n in numbers)
    return tfshards.write(rows, path, append=True, index_fields=["odd"], workers=1)


def starts(plan, steps=range(60)):
    return [example.start for step in steps for example in plan.examples(step)]


def test_a_version_is_the_dataset_as_it_was(out):
    then = [append(out, range(n, n + 10)) for n in (0, 10, 20)]
    assert [data.version for data in then] == [1, 2, 3]
    for old in then:
        data = pickle.loads(pickle.dumps(tfshards.open(out, version=old.version)))
        assert (data.manifest, data.files, list(data)) == (old.manifest, old.files, list(old))
        assert data.counts("odd") == {0: 5 * old.version, 1: 5 * old.version}
        assert data.where("odd", 1).row_numbers().tolist() == list(range(1, len(old), 2))
        assert len(tfshards.open(data)) == len(old)
        assert f"{len(old)} records" in tfshards.verify(data)
        batches = tfshards.numpy.eval_batches(data, global_batch_size=5)
        assert [n for batch in batches for n in batch["n"]] == list(range(len(old)))
    with pytest.raises(tfshards.RangeError, match="is at version 3; asked for version 4"):
        tfshards.open(out, version=4)
    with pytest.raises(tfshards.OptionError, match="version must"):
        tfshards.open(out, version=0)
    shutil.rmtree(out)
    append(out, range(5))
    with pytest.raises(tfshards.DatasetError, match="was replaced"):
        Plan(data, **SIZES)


def test_a_version_of_tokens(tmp_path, out):
    then, options = [], word_tokenizer(tmp_path)
    for name in "ab":
        write_lines(tmp_path / f"in/{name}.jsonl", 20, 9)
        then.append(tfshards.tokenize(tmp_path / "in", out, append=True, **options))
    old, data = then[0], tfshards.open(out, version=1)
    assert (data.manifest, data.tokens().tolist()) == (old.manifest, old.tokens().tolist())
    assert (data.num_documents, data.origin(-1)) == (old.num_documents, old.origin(-1))


@pytest.mark.parametrize("pick", [lambda data: data, lambda data: data.where("odd", 1)])
def test_versions_build_a_plan_again_after_appends(pick, out):
    first = Plan({pick(append(out, range(200))): 1}, **SIZES)
    second = first.change(9, source=pick(append(out, range(200, 400))))
    append(out, range(400, 600))
    one, two = (pick(tfshards.open(out, version=n)) for n in (1, 2))
    assert Plan({one: 1}, **SIZES) == first
    assert Plan(one, **SIZES).change(9, source=two) == second
    assert max(starts(second.change(20, source=one), range(20, 60))) < 200
    with pytest.raises(tfshards.OptionError, match="together with a later one"):
        Plan(two, **SIZES).change(9, source=one)


def test_a_version_or_a_file_pins_a_dataset(out, tmp_path, messages):
    def unpinned(plan):
        """The versions that a run of this plan is told to name."""
        messages.clear()
        tfshards.numpy.train_batches(plan)
        named = re.findall(r"tfshards\.open\('(.*?)', version=(\d+)\)", " ".join(messages))
        return [(path, int(version)) for path, version in named]

    append(out, range(100))
    append(out, range(100, 200))
    assert not unpinned(Plan(tfshards.open(out, version=1), **SIZES))
    plan = Plan(out, **SIZES)
    assert unpinned(plan) == [(str(out), 2)]
    plan.save(tmp_path / "plan.json")
    loaded = Plan.load(tmp_path / "plan.json")
    assert unpinned(plan) == unpinned(loaded.change(5, source=out)) == []
    other = append(tmp_path / "other", range(50))
    assert unpinned(loaded.change(5, source=[out, other])) == [(other.path, 1)]
    append(out, range(200, 300))
    assert not unpinned(loaded.exclude(5, out, [1]).change(5, global_batch_size=8))
    assert unpinned(loaded.change(5, source=out).skip(9, 1)) == [(str(out), 3)]


def resumed(plan, step):
    (batch,) = tfshards.numpy.train_batches(plan, start_step=step, stop_step=step + 1)
    return batch["n"].tolist()


@pytest.mark.parametrize("name", ["run2/plan.json", "run1/plan.json"])
def test_saving_a_plan_anew_does_not_let_it_resume(name, out, tmp_path):
    (begun := Plan(append(out, range(100)), **SIZES)).save(tmp_path / "run1/plan.json")
    again = Plan.load(tmp_path / "run1/plan.json")
    plan = Plan(append(out, range(100, 200)), **SIZES)
    # A job that is restarted builds its plan again, and finds the file of its last attempt.
    for each in (plan, plan.change(7, global_batch_size=8), Plan(out, **SIZES), Plan(out, **SIZES)):
        each.save(tmp_path / name, overwrite=True)
        with pytest.raises(tfshards.OptionError, match=r"step 7.*when it began.*version=N"):
            resumed(each, 7)
    for each in (again, Plan(tfshards.open(out, version=1), **SIZES)):
        each.save(tmp_path / name, overwrite=True)
        assert resumed(each, 7) == starts(begun, [7])


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_script_that_saves_its_plan_resumes_on_a_grown_dataset(overwrite, out, tmp_path):
    def saved(plan):
        plan.save(tmp_path / "plan.json", overwrite=overwrite)
        return plan

    append(out, range(100))
    first = saved(Plan(append(out, range(100, 200)), **SIZES))
    assert resumed(first, 0) + resumed(first, 7) == starts(first, [0, 7])
    assert resumed(saved(Plan(out, **SIZES)), 7) == starts(first, [7])
    assert resumed(saved(Plan(out, **SIZES).skip(7, 1)), 7) == starts(first, [8])


def test_a_run_resumes_up_to_the_change_that_takes_in_growth(out, tmp_path):
    Plan(append(out, range(100)), **SIZES).save(path := tmp_path / "plan.json")
    plan = Plan.load(path).change(7, source=append(out, range(100, 200)))
    plan.save(tmp_path / "next.json")
    for each, step in [(plan, 8), (plan.change(3, source=out), 7)]:
        with pytest.raises(tfshards.OptionError, match="appended to"):
            resumed(each, step)
    assert resumed(plan, 7) + resumed(plan, 8) == starts(plan, [7, 8])


def test_a_copy_of_a_dataset_that_has_grown_needs_its_version(out, tmp_path):
    expected = starts(Plan(append(out, range(400)), **SIZES))
    copy = shutil.copytree(out, tmp_path / "copy")
    append(out, range(400, 800))
    plan = Plan(tfshards.open(out, version=1), **SIZES)
    with pytest.raises(tfshards.OptionError, match=r"has grown.*open\('.*copy', version=1\)"):
        plan.change(9, source=copy)
    assert max(starts(plan.change(9, source=out))) >= 400
    append(copy, range(-400, 0))
    plan = plan.change(9, source=tfshards.open(copy, version=1))
    assert starts(plan) == expected
    assert resumed(plan, 59) == expected[-4:]
