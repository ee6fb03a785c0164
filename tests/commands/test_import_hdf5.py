"""`import-hdf5`, and the script that mixes BERT shards."""

import collections
import pickle
import subprocess
import sys

import h5py
import numpy as np
import pytest
import tensorflow as tf

import tfshards
from tests.support.rows import assert_same_rows
from tfshards._storage import storage

BERT_SPEC = {
    **{
        name: tf.io.FixedLenFeature([16], tf.int64)
        for name in ("input_ids", "input_mask", "segment_ids")
    },
    **{
        name: tf.io.FixedLenFeature([4], tf.int64)
        for name in ("masked_lm_positions", "masked_lm_ids")
    },
    "masked_lm_weights": tf.io.FixedLenFeature([4], tf.float32),
    "next_sentence_labels": tf.io.FixedLenFeature([1], tf.int64),
}


def save(path, columns, **options):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in columns.items():
            file.create_dataset(name, data=values, **options)
    return path


def ragged(rows, dtype):
    return np.fromiter((np.array(row, dtype) for row in rows), object).astype(
        h5py.vlen_dtype(np.dtype(dtype))
    )


def bert_columns(first, count, width=16):
    numbers = np.arange(first, first + count)
    mask = np.arange(width) < 3 + numbers[:, None] % 14
    predicted = np.arange(4) < numbers[:, None] % 5
    return {
        "input_ids": (mask * (numbers[:, None] + 1)).astype("i4"),
        "input_mask": mask.astype("i1"),
        "segment_ids": (mask & (np.arange(width) > 1)).astype("i1"),
        "masked_lm_positions": (predicted * np.arange(1, 5)).astype("i4"),
        "masked_lm_ids": (predicted * 30_000).astype("i4"),
        "next_sentence_labels": (numbers % 2).astype("i1"),
    }


def stock_rows(files):
    records = tf.data.TFRecordDataset([str(file) for file in files])
    return list(
        records.map(lambda each: tf.io.parse_single_example(each, BERT_SPEC)).as_numpy_iterator()
    )


def test_every_kind_of_column(small_tasks, tmp_path, out):
    count = 40
    columns = {
        "big/endian": np.arange(count * 6, dtype=">f8").reshape(count, 2, 3),
        "big/lengths": ragged([[300 + n] * (n % 4) for n in range(count)], ">i2"),
        "flag": np.arange(count) % 3 == 0,
        "fixed": np.array([b"b%d" % n for n in range(count)]),
        "text": np.array([f"é{n}" for n in range(count)], h5py.string_dtype()),
        "wave": np.arange(count) * 1j,
    }
    path = save(tmp_path / "in/A.H5", columns, chunks=True)
    with h5py.File(path, "a") as file:
        file["version"], file["link"], file["big/up"] = 3, h5py.SoftLink("/flag"), file["big"]
    (tmp_path / "in/notes.txt").write_text("Not data.")
    expected = [
        {
            "big/endian": columns["big/endian"][n].astype("<f8"),
            "big/lengths": np.array([300 + n] * (n % 4), "<i2"),
            "flag": np.bool_(n % 3 == 0),
            "fixed": b"b%d" % n,
            "text": f"é{n}",
            "wave": np.complex128(n * 1j),
        }
        for n in range(count)
    ]
    data = tfshards.import_hdf5(tmp_path / "in", out, num_shards=3)
    assert_same_rows(data, expected)
    assert data.manifest["skipped"] == {"hdf5_links": 1, "hdf5_scalars": 1, "other_files": 1}
    assert list(
        tfshards.import_hdf5(path, out, columns="text,/big/endian", overwrite=True).schema
    ) == ["text", "big/endian"]


def test_the_three_bert_layouts_parse_on_stock_tensorflow(tmp_path, out):
    save(tmp_path / "in/a.hdf5", bert_columns(0, 20), compression="gzip")
    save(tmp_path / "in/b.hdf5", {name: v.astype("i2") for name, v in bert_columns(20, 20).items()})
    last = bert_columns(40, 20)
    lengths = {
        name: (last["masked_lm_ids" if "masked" in name else "input_mask"] > 0).sum(1)
        for name in last
    }
    variable = {
        name: ragged([row[:n] for row, n in zip(values, lengths[name], strict=True)], "i2")
        if values.ndim > 1
        else values
        for name, values in last.items()
        if name != "input_mask"
    }
    save(tmp_path / "in/c.hdf5", variable)
    rows, expected = (
        stock_rows(tfshards.import_hdf5(tmp_path / "in", out, preset="bert").files),
        bert_columns(0, 60),
    )
    expected["masked_lm_weights"] = expected["masked_lm_positions"] != 0
    for name, values in expected.items():
        assert np.array_equal([row[name] for row in rows], values.reshape(60, -1)), name
    alone = tfshards.import_hdf5(tmp_path / "in/c.hdf5", out, preset="bert", overwrite=True)
    assert (alone.schema["input_mask"].shape, alone.schema["masked_lm_ids"].shape) == (
        (512,),
        (76,),
    )
    with pytest.raises(tfshards.InputError, match=r"row of 16 values.*--max_seq_length"):
        tfshards.import_hdf5(
            tmp_path / "in/c.hdf5", tmp_path / "narrow", preset="bert", max_seq_length=9
        )


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        (
            bert_columns(0, 5, 12),
            {},
            r'"input_ids" is int32\[16\] in .*a.hdf5, but int32\[12\] in .*b.hdf5',
        ),
        (
            bert_columns(0, 5, 12),
            {"preset": "bert"},
            r'"input_ids" is 12 wide in .*b.hdf5.* 16 .*a.hdf5',
        ),
        (
            {**bert_columns(0, 5), "more": np.zeros(5)},
            {},
            r'"more" is missing in .*a.hdf5, but float64',
        ),
        (
            {**bert_columns(0, 5), "input_mask": np.zeros(4)},
            {},
            r'b.hdf5: column "input_ids" has 5 rows.*"input_mask" has 4',
        ),
        (
            {**bert_columns(0, 5), "packed_input_len": np.zeros(5)},
            {"preset": "bert"},
            "packed MLPerf layout",
        ),
        ({"x": np.zeros(5, "i2,f4")}, {}, 'column "x".*cannot be imported'),
        ({"x": np.zeros(5)}, {"columns": ["input_ids"]}, r'no column "input_ids".*found: x'),
        (None, {}, "b.hdf5 is cut short"),
    ],
)
def test_bad_input_is_found_before_anything_is_written(second, options, message, tmp_path, out):
    first = save(tmp_path / "in/a.hdf5", bert_columns(0, 5))
    if second is None:
        (tmp_path / "in/b.hdf5").write_bytes(first.read_bytes()[:-100])
    else:
        save(tmp_path / "in/b.hdf5", second)
    with pytest.raises(tfshards.InputError, match=message):
        tfshards.import_hdf5(tmp_path / "in", out, **options)
    assert not out.exists()


def test_compressed_chunks_are_read_once(small_tasks, monkeypatch, tmp_path, out):
    path, rng = tmp_path / "a.h5", np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for name, chunks in {"a": (300, 16), "b": (200, 64)}.items():
            file.create_dataset(
                name, data=rng.random((3000, 64)), chunks=chunks, compression="gzip"
            )
    reads, open_file = [], storage.open_file

    def counting(url, **options):
        file = open_file(url, **options)
        if url == str(path):
            read = file.readinto
            file.readinto = lambda buffer: reads.append(len(buffer)) or read(buffer)
        return file

    monkeypatch.setattr(storage, "open_file", counting)
    assert len(tfshards.import_hdf5(path, out, seed=0, workers=1)) == 3000
    assert 0.9 < sum(reads) / path.stat().st_size < 1.05


@pytest.mark.parametrize(("counts", "shards"), [([30, 0, 45], 4), ([2, 3], 4)])
def test_mix_hdf5_carries_out_the_original_plan(counts, shards, run, tmp_path, out):
    names, total = ["in/part10.hdf5", "in/part2.hdf5", "z.hdf5"][-len(counts) :], sum(counts)
    for number, name in enumerate(names):
        save(tmp_path / name, bert_columns(sum(counts[:number]), counts[number]))
    flags = [
        "--input_files=z.hdf5,in",
        f"--num_output_shards={shards}",
        "--output_dir=out",
        "--write_plan",
    ]
    run("mix_hdf5.py", *flags)
    order, size = np.random.RandomState(12345).permutation(total), -(-total // shards)
    for number in range(shards):
        expected = order[number * size : (number + 1) * size]
        rows = stock_rows([out / f"rows-{number:05}-of-{shards:05}.tfrecord"])
        assert [row["input_ids"][0] - 1 for row in rows] == expected.tolist()
        np.testing.assert_array_equal(np.load(out / f"indices_{number}.npy"), expected, strict=True)
    places = [(file, row) for file, count in enumerate(counts) for row in range(count)]
    assert pickle.loads((out / "lookup_table.pkl").read_bytes()) == dict(enumerate(places))
    assert pickle.loads((out / "meta_data.pkl").read_bytes()) == {"seq_len": 16, "pred_len": 4}
    assert "is whole" in tfshards.verify(out)
    assert collections.Counter(path.suffix for path in out.iterdir())[".tfrecord"] == shards


def test_spawned_workers_have_the_filters_of_hdf5plugin(tmp_path, out):
    import hdf5plugin

    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(5000) % 9, **hdf5plugin.Zstd())
    program = f"""
import multiprocessing, tfshards
multiprocessing.set_start_method("spawn")
assert tfshards.import_hdf5({str(path)!r}, {str(out)!r}, workers=2)[4999]["x"] == 4
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_odd_names_and_unknown_filters(tmp_path, out):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["x"] = file[b"caf\xe9"] = [1, 2]
        file.create_dataset("y", (2,), "i4", compression=40404, allow_unknown_filter=True)
    with pytest.raises(tfshards.InputError, match="needs the filter 40404"):
        tfshards.import_hdf5(path, out)
    assert len(tfshards.import_hdf5(path, out, columns=["x"])) == 2
