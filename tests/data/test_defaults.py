"""What the graph and numpy readers do with no options: give the right result, or refuse."""

import copy
import dataclasses
import gzip
import itertools
import os
import signal
from pathlib import Path

import fsspec
import numpy as np
import pytest
import tensorflow as tf

import tfshards
from tests.support import chat
from tests.support.datasets import example, token_dataset, write_files
from tfshards import OptionError, Plan

each_reader = pytest.mark.parametrize("module", [tfshards, tfshards.numpy], ids=["graph", "numpy"])


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return tfshards.write(({"n": n} for n in range(1200)), tmp_path_factory.mktemp("r"), workers=1)


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs")
    talks = chat.chat_dataset(folder, [chat.talk("a", "b" * n) for n in range(1, 9)])
    return tfshards.pack(talks, folder / "packs", seq_len=200, workers=1)


def first(batches):
    return next(iter(batches))


def test_a_stride_needs_an_offset(rows, tmp_path):
    plan, memory = Plan(rows, global_batch_size=8, seed=0), tfshards.memory
    calls = [(tfshards.read, [rows], {}), (memory.MemoryTable.load, [tmp_path] * 2, {})]
    for module in (tfshards, tfshards.numpy):
        calls.append((module.train_batches, [plan], {}))
        calls.append((module.eval_batches, [rows], {"global_batch_size": 8}))
    for function, arguments, options in calls:
        with pytest.raises(OptionError, match=r"stride is 8 and there is no offset.*0 to 7"):
            function(*arguments, stride=8, **options)


@each_reader
def test_packs_come_with_their_segments(module, packs):
    plan = Plan(packs, global_batch_size=2, seed=0)
    batch = first(module.train_batches(plan))
    assert np.max(batch["segment_ids"]) > 1 and "positions" in batch
    assert "segment_ids" in first(module.eval_batches(packs, global_batch_size=1))
    assert "segment_ids" not in first(tfshards.numpy.train_batches(plan, segments=False))


@each_reader
def test_a_collate_must_look_at_weights_that_can_be_0(module, rows, packs):
    def ignoring(batch, seed):
        if seed[0] > 0:
            seed += 1
        return dict(batch).get("inputs", seed), {"weights": 1.0}

    excluding = Plan(rows, global_batch_size=8, seed=0).exclude(5, rows, [3])
    for reader, source, options, problem in [
        (module.train_batches, Plan(packs, global_batch_size=1, seed=0), {}, "no targets"),
        (module.train_batches, excluding, {"collate_size": 2}, "excludes"),
        (module.eval_batches, rows, {"global_batch_size": 7}, "padding"),
    ]:
        with pytest.raises(OptionError, match=f"never looks at .* {problem}"):
            first(reader(source, collate=ignoring, **options))


def test_a_collate_may_ignore_weights_that_are_all_1(rows, out):
    options = {"collate": lambda batch, seed: 0}
    excluding = Plan(rows, global_batch_size=8, seed=0).exclude(5, rows, [3])
    first(tfshards.numpy.train_batches(excluding, stop_step=5, **options))
    first(tfshards.numpy.eval_batches(rows, global_batch_size=8, **options))
    options |= {"global_batch_size": 7, "padding": "none"}
    first(tfshards.numpy.eval_batches(rows, **options))
    tokens = token_dataset(out, range(101))
    first(tfshards.numpy.eval_batches(tokens, seq_len=10, **options))
    with pytest.raises(OptionError, match="padding"):
        first(tfshards.numpy.eval_batches(tokens, seq_len=11, **options))


@dataclasses.dataclass
class Holder:
    batch: dict


@pytest.mark.parametrize(
    "use",
    [
        lambda batch: batch,
        lambda batch: ({**batch, "more": 1}, 2),
        lambda batch: batch["weights"] * 2,
        lambda batch: batch.get("weights") * 2,
        lambda batch: list(batch.values()),
        lambda batch: {name: values * 2 for name, values in batch.items()},
        lambda batch: {name: values for name, values in batch.items() if name != "weights"},
        lambda batch: (lambda n, weights: n * weights)(**batch),
        lambda batch: tf.nest.map_structure(np.negative, batch),
        lambda batch: (batch.pop("weights", None) is None, batch["n"]),
        lambda batch: tuple(values * 2 for values in batch.values()),
        lambda batch: [{f"x_{name}": values * 2 for name, values in batch.items()}],
        lambda batch: copy.deepcopy(batch)["weights"],
        copy.deepcopy,
        Holder,
    ],
)
def test_every_way_to_use_weights_counts(use, rows):
    def collate(batch, seed):
        assert type(batch) is dict
        return use(batch)

    result = first(tfshards.numpy.eval_batches(rows, global_batch_size=7, collate=collate))
    if isinstance(result, dict):
        assert [(type(name), name) for name in result] == [(str, "n"), (str, "weights")][
            : len(result)
        ]


def test_the_check_of_a_collate_leaves_its_first_batch_alone(rows):
    def collate(batch, seed):
        batch["n"] += 1
        return tuple(batch.values())

    batches = tfshards.numpy.eval_batches(rows, global_batch_size=7, collate=collate)
    assert first(batches)[0].tolist() == list(range(1, 8))


def test_a_compiled_collate_must_look_at_weights_too(rows):
    ignoring = tf.function(lambda batch, seed: batch["n"], autograph=False)
    with pytest.raises(OptionError, match="never looks at"):
        first(tfshards.numpy.eval_batches(rows, global_batch_size=7, collate=ignoring))
    using = tf.function(lambda batch, seed: batch.get("weights", 1.0), autograph=False)
    for _ in range(2):
        first(tfshards.numpy.eval_batches(rows, global_batch_size=7, collate=using))


def test_a_watched_collate_may_still_branch_on_a_tensor(rows):
    def collate(batch, seed):
        if batch["n"][0] == 0:
            batch["n"] += 100
        return batch

    batches = tfshards.eval_batches(rows, global_batch_size=7, collate=collate)
    assert [int(batch["n"][0]) for batch in batches.take(2)] == [100, 7]


def test_a_large_batch_of_unshuffled_rows_needs_a_plan(rows, out):
    sizes, read = {"global_batch_size": 32, "seed": 3}, tfshards.numpy.train_batches
    remedies = r'Plan\(source, global_batch_size=32, seed=3\).*seed=3, shuffle="coarse"\)'
    for module in (tfshards, tfshards.numpy):
        with pytest.raises(OptionError, match=f"not shuffled.*{remedies}"):
            module.train_batches(rows, **sizes)
    first(read(Plan(rows, **sizes, shuffle="coarse")))
    first(read(rows, global_batch_size=8, seed=3))
    shuffled = tfshards.reshard(rows, out, seed=0, workers=1)
    first(read(shuffled, **sizes))
    with pytest.raises(OptionError, match=f"{rows.path} were not shuffled"):
        read({shuffled: 1, rows: 1}, **sizes)


def test_a_run_resumes_after_an_append_only_with_its_version_or_file(out, tmp_path, messages):
    def numbers(source, **options):
        batches = tfshards.numpy.train_batches(source, stop_step=10, **options)
        return [batch["n"].tolist() for batch in batches]

    sizes = {"global_batch_size": 4, "seed": 0}
    tfshards.write(
        ({"n": n, "even": n % 2} for n in range(40)), out, index_fields="even", workers=1
    )
    bare, planned = numbers(out, **sizes), numbers(Plan(out, **sizes))
    assert any(f"tfshards.open({str(out)!r}, version=1)" in each for each in messages)
    assert numbers(out, start_step=3, **sizes) == bare[3:]
    Plan(out, **sizes).save(tmp_path / "plan.json")
    more = ({"n": n, "even": n % 2} for n in range(40, 80))
    tfshards.write(more, out, index_fields="even", append=True, workers=1)

    for module in (tfshards, tfshards.numpy):
        for source, options in [(out, sizes), (Plan(out, **sizes), {})]:
            with pytest.raises(OptionError, match=r"appended to.*step 3.*version=N"):
                module.train_batches(source, start_step=3, **options)
    old = tfshards.open(out, version=1)
    assert numbers(old, start_step=3, **sizes) == bare[3:]
    assert numbers(Plan(old, **sizes), start_step=3) == planned[3:]
    assert numbers(tmp_path / "plan.json", start_step=3) == planned[3:]
    assert (
        numbers(tfshards.open(out, version=2), start_step=3, **sizes) == numbers(out, **sizes)[3:]
    )
    assert len(tfshards.numpy.eval_batches(old, global_batch_size=4)) == 10
    assert len(tfshards.read(old)) == len(tfshards.memory.MemoryTable.from_dataset(old, "n")) == 40
    assert [int(row["n"]) for row in tfshards.read(old.where("even", 0))] == list(range(0, 40, 2))


@pytest.mark.parametrize("is_listed", [False, True])
def test_read_raises_at_a_feature_that_its_sample_lacked(is_listed, tmp_path):
    late = tf.train.SequenceExample.FromString(example({"n": 1}))
    own = (
        late.feature_lists.feature_list["z"].feature.add()
        if is_listed
        else late.context.feature["z"]
    )
    own.float_list.value.append(0)
    empty = tf.train.Example.FromString(example({"n": 1}))
    empty.features.feature["nothing"].SetInParent()
    with tf.io.TFRecordWriter(str(file := tmp_path / "a.tfrecord")) as writer:
        for record in [empty] * 1100 + [late, empty]:
            writer.write(record.SerializeToString())
    with pytest.raises(tf.errors.OpError, match=r"a\.tfrecord.*feature\] \[z\].*Pass a schema"):
        list(tfshards.read(file).batch(500))
    assert len(first(tfshards.read(file, schema={"n": "int64"}).batch(5000))["n"]) == 1102


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_read_notices_a_file_that_is_cut_where_tensorflow_does_not(compression, out):
    file = write_files(out, ({"n": n} for n in range(64)), [64], compression) / "part-000.tfrecord"
    whole = file.read_bytes()
    # Either 5 bytes of a header follow the last record, or the stream lacks its last block's end.
    file.write_bytes(whole[:-5] if compression else whole + whole[:5])
    with pytest.raises((tf.errors.OpError, tfshards.InputError), match=r"part-000\.tfrecord"):
        list(tfshards.read(file, schema={"n": "int64"}).batch(99))


def test_read_tells_a_gzip_file_of_several_members_from_a_cut_one(out):
    file = write_files(out, ({"n": n} for n in range(64)), [64]) / "part-000.tfrecord"
    whole = file.read_bytes()
    file.write_bytes(gzip.compress(whole) + gzip.compress(whole[:99]) + gzip.compress(whole[99:]))
    batches = tfshards.read(file, schema={"n": "int64"}).batch(999)
    assert first(batches)["n"].numpy().tolist() == [*range(64)] * 2
    # This ends in the zeros of a record's length, which pass for a GZIP file's own size.
    file.write_bytes(gzip.compress(whole * 80 + whole[:8], 0)[:-8])
    with pytest.raises(tf.errors.OpError, match=r"part-000\.tfrecord.*cut short"):
        list(tfshards.read(file, schema={"n": "int64"}).batch(999))


def test_an_error_of_tensorflow_shows_no_password(out):
    file = write_files(out, [{"n": 1}] * 1100 + [{"n": [1, 2]}, {"n": 1}], [1102])
    with fsspec.open(url := "memory://me:SECRET@host/a.tfrecord", "wb") as remote:
        remote.write((file / "part-000.tfrecord").read_bytes())
    with pytest.raises(tf.errors.OpError, match=r"host/a\.tfrecord") as caught:
        list(tfshards.read(url).batch(999))
    assert "SECRET" not in str(caught.value)


def test_ignore_errors_gives_no_wrong_batch_and_logs_each_lost_one(small_blocks, out, capfd):
    data = token_dataset(out, np.arange(1, 20_001))
    plan = Plan(data, global_batch_size=4, seq_len=4, seed=0)
    expected = [batch["inputs"].tolist() for batch in tfshards.numpy.train_batches(plan, epochs=1)]
    content = bytearray((shard := Path(data.files[1])).read_bytes())
    content[-10] ^= 1
    shard.write_bytes(content)
    batches = tfshards.train_batches(plan, epochs=1).ignore_errors()
    found = [batch["inputs"].tolist() for batch in batches.as_numpy_iterator()]
    assert found == [batch for batch in expected if batch in found]
    assert 0 < len(found) < len(expected)
    assert capfd.readouterr().err.count("is left out") == len(expected) - len(found)


@pytest.mark.parametrize("change", ["append", "overwrite"])
def test_a_saved_iterator_goes_on_only_with_its_own_version(change, out, tmp_path):
    def iterator(source):
        plan = Plan(source, global_batch_size=4, seed=0)
        return iter(tfshards.train_batches(plan, stop_step=999))

    tfshards.write(({"n": n} for n in range(40)), out, workers=1)
    next(begun := iterator(out))
    saved = tf.train.Checkpoint(batches=begun).write(str(tmp_path / "saved"))
    tfshards.write(({"n": n} for n in range(40, 80)), out, **{change: True}, workers=1)
    tf.train.Checkpoint(batches=(resumed := iterator(out))).read(saved)
    with pytest.raises(tf.errors.OpError, match=r"other data.*version=N"):
        for batch in resumed:
            assert batch["n"].numpy().tolist() == next(begun)["n"].numpy().tolist()


def test_ignore_errors_ends_after_a_collate_has_failed(rows):
    def collate(batch, seed):
        with tf.control_dependencies([tf.Assert(tf.reduce_all(batch["n"] != 5), ["bad"])]):
            return tf.identity(batch["n"])

    plan = Plan(rows, global_batch_size=100, seed=0)
    batches = tfshards.train_batches(plan, epochs=1, collate=collate)
    assert len(batches) == 12
    numbers = np.concatenate(list(batches.ignore_errors()))
    assert len(set(numbers) - {5}) == 1100


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_told_to_begin_its_own_loop(rows, small_blocks):
    batches = tfshards.numpy.train_batches(Plan(rows, global_batch_size=100, seed=0), epochs=3)
    expected, begun = [batch["n"].tolist() for batch in batches], iter(batches)
    next(begun)
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            with pytest.raises(OptionError, match=r"forked.*new loop"):
                list(begun)
            assert [batch["n"].tolist() for batch in batches] == expected
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert [batch["n"].tolist() for batch in itertools.islice(begun, 35)] == expected[1:]
