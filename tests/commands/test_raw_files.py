"""TFRecord files that are no dataset, and SequenceExample, as TensorFlow writes them."""

import numpy as np
import pytest
import tensorflow as tf

import tfshards
from tests.support.datasets import write_files
from tests.support.rows import assert_same_rows

ROWS = [{"ids": np.arange(n % 4) + 5, "label": np.int64(n)} for n in range(30)]


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_a_look_at_files(compression, tmp_path):
    folder = write_files(tmp_path / "gz", ROWS, [10, 20], compression)
    for source in (folder, folder / "*", sorted(folder.iterdir())):
        assert [row["label"] for row in tfshards.head(source, start=9, count=2)] == [9, 10]
        report = tfshards.inspect(source)
        assert (report["num_records"], list(report["schema"])) == (30, ["ids", "label"])
        assert "30 records in 2 files" in tfshards.verify(source)
    assert "ids: int64[-1], label: int64" in str(report)
    assert "<h2>" in report._repr_html_()
    first, second = sorted(folder.iterdir())
    first.write_bytes(b"\1" + first.read_bytes()[1:])
    second.write_bytes(second.read_bytes()[:-9])
    assert tfshards.head(second, count=1)[0]["label"] == 10  # It reads no further.
    with pytest.raises(tfshards.DatasetError, match=r"(?s)2 files.*part-000.*part-001"):
        tfshards.verify(folder)


def test_the_commands_need_no_tensorflow_and_take_a_shells_glob(run, tmp_path, monkeypatch):
    files = sorted(write_files(tmp_path / "gz", ROWS, [10, 20], "GZIP").iterdir())
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('It was imported.')")
    assert "ids: [5 6] int64[2]" in run("head", *files).stdout
    assert "matches no file" in run("verify", "gz/*.none", code=1).stderr


def test_records_of_another_kind_and_a_dataset_that_lost_its_manifest(tmp_path, out):
    with tf.io.TFRecordWriter(str(path := tmp_path / "a.tfrecord")) as writer:
        writer.write(b"\xff not a message")
    assert tfshards.head(path) == [{"record": b"\xff not a message"}]
    assert "1 record in 1 file" in tfshards.verify(path)
    assert tfshards.inspect(path)["schema"] == {}
    tfshards.write(ROWS, out, workers=1)
    (out / "manifest.json").unlink()
    with pytest.raises(tfshards.DatasetError, match="has no manifest"):
        tfshards.verify(out)


def test_head_shows_as_many_whole_values_as_fit(out):
    data = tfshards.write([{"a": np.arange(1000, 1256)}], out, workers=1)
    assert " ".join(map(str, range(1000, 1256))) in str(tfshards.head(data, max_length=5000))
    assert "a: [1000 1001 1002 ...] int64[256]" in str(tfshards.head(data, max_length=17))


def sequence(n):
    example = tf.train.SequenceExample()
    example.context.feature["speaker"].int64_list.value.append(n)
    lists = example.feature_lists.feature_list
    for step in range(n % 4):
        lists["frames"].feature.add().float_list.value.extend([step, 0.5, n])
        lists["words"].feature.add().bytes_list.value.append(b"w%d" % step)
        lists["phones"].feature.add().int64_list.value.extend([-n] * step)
    return example.SerializeToString()


def sequence_row(n):
    steps = range(n % 4)
    return {
        "speaker": np.int64(n),
        "frames": np.array([[step, 0.5, n] for step in steps], np.float32).reshape(-1, 3),
        "words": np.array([b"w%d" % step for step in steps], object),
        "phones": np.full(sum(steps), -n),
        "phones/step_lengths": np.array(steps, np.int64),
    }


def test_feature_lists_are_ragged_fields(tmp_path):
    with tf.io.TFRecordWriter(str(path := tmp_path / "speech.tfrecord")) as writer:
        for n in range(12):
            writer.write(sequence(n))
    wanted = list(map(sequence_row, range(12)))
    adopted = tfshards.adopt(path, tmp_path / "adopted", workers=1)
    assert_same_rows(adopted, wanted)
    assert_same_rows(tfshards.reshard(path, tmp_path / "copy", workers=1), wanted)
    assert_same_rows(tfshards.head(path, start=3, count=1), wanted[3:4])
    for source in (path, adopted):
        assert_same_rows(tfshards.read(source).as_numpy_iterator(), wanted)
    chosen = tfshards.read(path, schema={"frames": ("float32", [-1, 3])}).as_numpy_iterator()
    assert_same_rows(chosen, [{"frames": row["frames"]} for row in wanted])
    (batch,) = tfshards.eval_batches(adopted, global_batch_size=12)
    assert batch["frames"].to_list() == [row["frames"].tolist() for row in wanted]
    with pytest.raises(tfshards.OptionError, match="a step has 3 values"):
        tfshards.read(path, schema={"frames": ("float32", [-1, 1])})


def test_adopting_with_a_schema(tmp_path, out):
    rows = [{"x": np.arange(12) + n, "y": np.float16([n, 1]).tobytes(), "id": n} for n in range(5)]
    folder = write_files(tmp_path / "files", rows, [5])
    given = '{"x": ["int16", [2, 3]], "y": {"dtype": "float16"}}'
    data = tfshards.adopt(folder, out, schema=given, samples_per_example=2, workers=1)
    wanted = {"x": np.int16(np.arange(9, 15).reshape(2, 3)), "y": np.float16(1), "id": np.int64(3)}
    assert_same_rows([data[7]], [wanted])
    assert_same_rows(tfshards.read(data).skip(7).take(1).as_numpy_iterator(), [wanted])
    assert "10 rows in 5 records" in str(tfshards.inspect(data))
    for schema, problem in [({"x": ("bool", [12])}, "holds 2"), ({"z": ("int8", [-1])}, 'has "z"')]:
        with pytest.raises(tfshards.InputError, match=problem):
            tfshards.adopt(folder, tmp_path / "no", schema=schema, workers=1)


def test_a_document_for_each_record(tmp_path):
    folder, options = (
        write_files(tmp_path / "files", ROWS, [10, 20]),
        {"token_key": "ids", "workers": 1},
    )
    joined = tfshards.reshard(folder, tmp_path / "joined", **options)
    assert joined.manifest["skipped"] == {'field "label"': 30}
    assert "--document_per_record" in joined.manifest["warnings"][0]
    wanted, options = (
        [r["ids"].tolist() for r in ROWS if len(r["ids"])],
        options | {"document_per_record": True},
    )
    for name, source in [
        ("a", folder),
        ("b", tfshards.adopt(folder, tmp_path / "rows", workers=1)),
    ]:
        data = tfshards.reshard(source, tmp_path / name, **options)
        assert [data.document(n).tolist() for n in range(data.num_documents)] == wanted
        assert data.manifest["skipped"] == {"empty_documents": 8, 'field "label"': 30}
        assert data.origin(7)["row"] == (1 if name == "a" else 11)
    data = tfshards.reshard(folder, tmp_path / "shuffled", seed=0, **options)
    assert sorted(data.document(n).tolist() for n in range(22)) == sorted(wanted)
