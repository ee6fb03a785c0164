"""Other people's TFRecords: `read` on a glob, and `adopt`."""

import itertools
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfshards
from tests.support.datasets import listed, numpy_listed, share_of, token_dataset, write_files

ROWS = [
    {"id": n, "ids": [n, -n, 2**40], "score": n / 4, "name": b"row %d" % n, "tags": [7] * (n % 3)}
    for n in range(50)
]
REAL = Path(__file__).parents[3] / "shared/data/eae_paper-00000-of-00001"


def plain(rows):
    return [
        {name: v if isinstance(v, bytes) else v.tolist() for name, v in row.items()} for row in rows
    ]


def read(source, **options):
    return plain(tfshards.read(source, **options).as_numpy_iterator())


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_read_takes_any_glob(compression, tmp_path):
    pattern = write_files(tmp_path, ROWS, [20, 0, 29, 1], compression) / "part-*"
    assert read(pattern) == ROWS
    assert [read(pattern, stride=2, offset=n) for n in range(2)] == [ROWS[:49], ROWS[49:]]
    assert read(pattern, stride=7, offset=2) == ROWS[2::7]
    assert read(pattern, cycle_length=4)[:4] == [ROWS[0], ROWS[20], ROWS[49], ROWS[1]]


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_a_damaged_foreign_file_is_named(compression, tmp_path):
    path = write_files(tmp_path, ROWS, [20, 30], compression) / "part-001.tfrecord"
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(tfshards.InputError, match="part-001"):
        tfshards.read(tmp_path)
    records = tfshards.read(tmp_path, schema={"id": "int8"})
    with pytest.raises(tf.errors.OpError, match=r"part-001\.tfrecord.*corrupt"):
        list(records)
    path.unlink()
    with pytest.raises(tf.errors.OpError, match="part-001"):
        list(records)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"idd": "int64"}, r'no feature "idd" \(found: id, ids'),
        ({"ids": ("int32", [3])}, "holds 1099511627776"),
        ({"ids": ("int64", [4])}, "has 3 values"),
        ({"score": "int64"}, "float_list instead of int64_list"),
    ],
)
def test_a_schema_is_tried_on_the_files(schema, message, tmp_path):
    with pytest.raises(tfshards.OptionError, match=message):
        tfshards.read(write_files(tmp_path, ROWS, [50]), schema=schema)


@pytest.mark.parametrize("later", [300, [1, 2]])
@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_later_record_that_does_not_fit_names_its_file(later, shape, tmp_path):
    files = write_files(tmp_path, [{"x": 1}, {"x": later}], [1, 1])
    with pytest.raises(tf.errors.OpError, match="part-001"):
        list(tfshards.read(files, schema={"x": ("int8", shape)}))


def test_read_takes_one_dataset_at_a_time(tmp_path):
    data = token_dataset(tmp_path / "data", [1, 2], store_as="bytes")
    assert read([data])[0]["text"] == [1, 2]
    with pytest.raises(tfshards.OptionError, match="one at a time"):
        tfshards.read([data, data])


def test_a_short_last_record_is_seen_by_the_inference(tmp_path):
    rows = [{"text": [1, 2]}] * 2500 + [{"text": [3]}]
    assert read(write_files(tmp_path, rows, [2501]))[-2:] == rows[-2:]


def test_adopted_rows_stay_untouched_and_move_with_their_manifest(call, tmp_path):
    folder = write_files(tmp_path / "old/files", ROWS, [20, 0, 30], name="tokens-{:05}.tfrecord")
    (folder / "README.md").write_text("x^2 begins as zlib does.")
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}
    assert "50 records in 3 shards" in call("adopt", "old/files", "--out_dir=old/data").stdout
    for _ in range(2):
        assert plain(tfshards.adopt(folder, overwrite=True)) == ROWS
    with pytest.raises(tfshards.DatasetError, match="is in the way"):
        tfshards.tokenize(iter(["a"]), folder, overwrite=True)
    assert all((path.read_bytes(), path.stat().st_mtime_ns) == before[path] for path in before)
    data = tfshards.open(shutil.move(tmp_path / "old", tmp_path / "new") / "data")
    assert plain(data) == read(data) == ROWS
    assert data.manifest["skipped"] == {"other_files": 1}
    assert [str(field) for field in data.schema.values()] == [
        "int64",
        "int64[3]",
        "bytes",
        "float32",
        "int64[-1]",
    ]
    assert "is whole" in tfshards.verify(data)


@pytest.mark.parametrize("regular", [True, False])
def test_an_adopted_token_stream_gives_the_batches_of_a_written_one(regular, tmp_path):
    rng = random.Random(0)
    lengths = [2049] * 29 + [77] if regular else [rng.choice([0, 1, 9, 300]) for _ in range(700)]
    stream = np.arange(sum(lengths))
    rows = [{"ids": part, "url": b"x"} for part in np.split(stream, np.cumsum(lengths)[:-1])]
    files = write_files(tmp_path / "files", rows, [7, len(rows) - 7])
    data = tfshards.adopt(files, tmp_path / "data", token_key="ids")
    assert data.manifest.get("record_tokens") == (2049 if regular else None)
    assert data.tokens(5, len(stream) - 3).tolist() == stream[5:-3].tolist()
    written = token_dataset(tmp_path / "written", stream)
    options = {"global_batch_size": 32, "seq_len": 100, "seed": 1, "epochs": 1, "segments": True}
    expected = numpy_listed(tfshards.numpy.train_batches(written, **options))
    assert listed(tfshards.train_batches(data, **options)) == expected


def test_adopting_our_own_shards_keeps_their_documents(tmp_path):
    ours = tfshards.tokenize(
        iter(["one two", "three", "four five six"]), tmp_path / "a", record_tokens=2
    )
    data = tfshards.adopt(tmp_path / "a", tmp_path / "b", token_key="text")
    assert data.document(2).tolist() == ours.document(2).tolist()
    with pytest.raises(tfshards.OptionError, match="is a dataset already"):
        tfshards.adopt(tmp_path / "a", overwrite=True)


@pytest.mark.usefixtures("no_refcount_errors")
def test_records_that_pack_several_samples(tmp_path):
    samples = [{"ids": [n, n + 100], "label": n, "guid": b"%d" % (n // 3)} for n in range(33)]
    records = [
        {
            "ids": [s["ids"] for s in three],
            "label": [s["label"] for s in three],
            "guid": three[0]["guid"],
        }
        for three in (samples[n : n + 3] for n in range(0, 33, 3))
    ]
    files = write_files(tmp_path / "files", records, [4, 7])
    data = tfshards.adopt(files, tmp_path / "data", samples_per_example=3)
    assert plain(data) == read(data) == samples
    assert plain([data[4], *data[10:14]]) == [samples[4], *samples[10:14]]
    single = tfshards.adopt(write_files(tmp_path / "single", samples, [33]))
    for reader, offset, options in [
        ("train_batches", 1, {"seed": 0, "epochs": 2}),
        ("eval_batches", 0, {}),
    ]:
        options["global_batch_size"] = 4
        expected = numpy_listed(getattr(tfshards.numpy, reader)(single, **options))
        found = listed(getattr(tfshards, reader)(data, stride=2, offset=offset, **options))
        assert found == share_of(expected, 2, offset)
    with pytest.raises(
        tfshards.InputError, match=r'"ids" is int64\[6\], which does not divide into 4'
    ):
        tfshards.adopt(files, tmp_path / "four", samples_per_example=4)


@pytest.mark.parametrize(
    ("rows", "counts", "compression", "options", "message"),
    [
        (ROWS, [50], "GZIP", {}, "GZIP-compressed.*reshard"),
        ([{"text": range(99)}] * 2, [1, 1], "", {}, "one long record.*reshard"),
        ([{"text": range(99)}] * 2, [1, 1], "", {"token_key": "text"}, "one long record.*reshard"),
        ([{"text": range(70_000)}] * 2, [2], "", {"token_key": "text"}, "70,000 tokens.*reshard"),
        (ROWS, [50], "", {"token_key": "text"}, r'no int64 feature "text" \(found: id'),
        (ROWS, [50], "", {"token_key": "ids"}, "which is no token id"),
        ([{"x": 1}, {"x": 1.5}], [1, 1], "", {}, '"x" is int64_list in .*000.*float_list in .*001'),
        ([], [0], "", {}, "no records"),
        ([{"": 1}], [1], "", {}, "a feature called ''"),
    ],
)
def test_what_cannot_be_adopted(rows, counts, compression, options, message, tmp_path, out):
    with pytest.raises(tfshards.InputError, match=message):
        tfshards.adopt(write_files(tmp_path / "files", rows, counts, compression), out, **options)
    assert not out.exists()


def test_a_file_that_is_no_tfrecord(tmp_path, out):
    (tmp_path / "a.tfrecord").write_text("This is text, and no record.")
    with pytest.raises(tfshards.InputError, match=r"a\.tfrecord is not a TFRecord file"):
        tfshards.adopt(tmp_path / "a.tfrecord", out)


@pytest.mark.skipif(not REAL.exists(), reason="needs the Mention Memory test file")
def test_a_real_file(out):
    data = tfshards.adopt(REAL, out)
    examples = map(
        tf.train.Example.FromString, tf.data.TFRecordDataset(str(REAL)).as_numpy_iterator()
    )
    expected = [example.features.feature["text_ids"].int64_list.value for example in examples]
    batches = listed(tfshards.eval_batches(data, global_batch_size=20))
    assert list(itertools.chain(*(batch["text_ids"] for batch in batches))) == expected
    assert [row["text_ids"].tolist() for row in data] == expected
