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


@pytest.mark.parametrize("version", [None, 1])
def test_a_copy_goes_on_in_the_original_after_that_has_grown(version, out, tmp_path):
    def built():
        plan = Plan(tfshards.open(out, version=1), **SIZES)
        return plan.change(9, source=tfshards.open(copy, version=version))

    expected = starts(Plan(append(out, range(400)), **SIZES))
    copy = shutil.copytree(out, tmp_path / "copy")
    assert starts(built()) == expected
    append(out, range(400, 800))
    if version:
        append(copy, range(-400, 0))
    assert starts(built()) == expected
    (batch,) = tfshards.numpy.train_batches(built(), start_step=59, stop_step=60)
    assert batch["n"].tolist() == expected[-4:]
