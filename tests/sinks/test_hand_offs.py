"""What other trainers need, read with their own readers."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfshards
from tests.support.datasets import token_dataset, write_files
from tests.support.text import gpt2_documents

# The package declares TensorFlow's protos again, so the two cannot share a process.
THEIR_READER = """
import sys
from tfrecord.reader import tfrecord_loader
from tfrecord.tools.tfrecord2idx import create_index

shard, index, theirs = sys.argv[1:]
create_index(shard, theirs)
parts = [tfrecord_loader(shard, index, {"text": "int"}, shard=(n, 3)) for n in range(3)]
print([int(token) for part in parts for record in part for token in record["text"]])
"""


def records_of(files):
    examples = map(tf.train.Example.FromString, tf.data.TFRecordDataset(files).as_numpy_iterator())
    return [list(each.features.feature["text"].int64_list.value) for each in examples]


def test_the_tfrecord_package_reads_through_the_indexes(out, call, tmp_path):
    ids = np.random.default_rng(0).integers(0, 50_000, 2500)
    data = token_dataset(out, ids, record_tokens=10)
    indexes = call("export", out, "--to=dali", f"--out_dir={out}").stdout.splitlines()
    read = []
    for shard, index in zip(data.files, indexes, strict=True):
        command = [sys.executable, "-c", THEIR_READER, shard, index, tmp_path / "theirs"]
        read += json.loads(subprocess.check_output(command))
        assert Path(index).read_bytes() == (tmp_path / "theirs").read_bytes()
        assert Path(index) == Path(shard).with_suffix(".idx")
    assert read == ids.tolist()
    tfshards.verify(out)


def test_adopted_files_of_one_name_get_an_index_each(tmp_path):
    for name, count in [("a", 2), ("b", 3)]:
        write_files(tmp_path / "in" / name, [{"n": 1}] * count, [count])
    data = tfshards.adopt(tmp_path / "in/*/*.tfrecord", tmp_path / "both", workers=1)
    indexes = tfshards.export(data, tmp_path / "idx", to="dali")
    assert [len(Path(each).read_text().splitlines()) for each in indexes] == [2, 3]


def test_an_export_of_indexes_can_be_finished_and_spares_other_files(out, tmp_path):
    data, folder = token_dataset(out, range(2500)), tmp_path / "idx"
    first, second, _ = map(Path, tfshards.export(data, folder, to="dali"))
    expected = second.read_bytes()
    for lost in (second, folder / "export.json"):
        lost.unlink()
    tfshards.export(data, folder, to="dali")
    assert second.read_bytes() == expected
    first.write_text("mine")
    with pytest.raises(tfshards.DatasetError, match="did not write it"):
        tfshards.export(data, folder, to="dali", overwrite=True)
    assert first.read_text() == "mine"


@pytest.mark.parametrize("count", [5, 63, 64, 70, 139])
@pytest.mark.parametrize("command", ["reshard", "import_tokens"])
def test_drop_remainder_leaves_only_whole_records(command, count, tmp_path, out):
    ids, options = np.arange(count, dtype=np.uint32), {}
    if command == "reshard":
        source = token_dataset(tmp_path / "in", ids, range(0, count, 3))
    else:
        ids.tofile(source := tmp_path / "in.bin")
        options = {"dtype": "uint32"}
    data = getattr(tfshards, command)(
        source, out, shard_tokens=25, record_tokens=7, drop_remainder=True, workers=1, **options
    )
    kept = count // 7 * 7
    assert records_of(tf.constant(data.files, tf.string)) == ids[:kept].reshape(-1, 7).tolist()
    assert data.manifest["skipped"].get("remainder_tokens", 0) == count - kept
    assert len(data.files) == -(-kept // 21)
    if command == "reshard":
        assert data.num_documents == -(-kept // 3)
    tfshards.verify(data)


def test_drop_remainder_reports_what_it_drops(run, out):
    text = "A few words more. " * 9
    ids = [int(each) for each in gpt2_documents([text])[0]]
    flags = ["--drop_remainder", "--record_tokens=10", f"--out_dir={out}"]
    refusal = run("tokenize", "-", *flags, "--shard_tokens=9", code=2).stderr
    assert "at least --record_tokens" in refusal
    done = run("tokenize", "-", *flags, stdin=text.encode())
    assert f"remainder tokens: {len(ids) % 10}." in done.stdout
    assert records_of(tfshards.open(out).files) == [ids[n : n + 10] for n in range(0, 40, 10)]


def test_indexes_beside_the_shards_stay_out_of_a_glob(tmp_path):
    write_files(tmp_path, [{"n": 1}] * 2, [1, 1], name="c4.tfrecord-{:05}-of-00002")
    indexes = tfshards.export(tfshards.adopt(tmp_path, workers=1), tmp_path, to="dali")
    assert [Path(each).name for each in indexes] == [f"c4-0000{n}-of-00002.idx" for n in (0, 1)]


def test_an_emptied_dataset_and_an_outdated_export_get_warnings(run, out):
    flags = ["-", "--drop_remainder", "--overwrite", f"--out_dir={out}"]
    assert "Warning" not in run("tokenize", *flags, "--record_tokens=2", stdin=b"a b c").stderr
    tfshards.export(out, out, to="dali")
    warnings = run("tokenize", *flags, stdin=b"a b c").stderr
    assert "Lower --record_tokens" in warnings
    assert "Export again" in warnings
