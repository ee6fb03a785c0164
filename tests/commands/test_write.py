"""`write` and `write_tasks`."""

import html
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import tfshards
from tests.support.rows import DTYPES, SHAPES, assert_same_rows, assert_same_value, random_rows
from tfshards import Field


def files_of(data):
    return {path.name: path.read_bytes() for path in Path(data.path).iterdir()}


@pytest.mark.parametrize("store_as", ["list", "bytes"])
def test_every_dtype_and_shape_comes_back(store_as, out, small_tasks):
    schema = {f"{dtype}{shape}": Field(dtype, shape) for dtype in DTYPES for shape in SHAPES}
    rows = random_rows(np.random.default_rng(0), schema, 9)
    data = tfshards.write(iter(rows), out, schema=schema, num_shards=2, store_as=store_as)
    assert_same_rows(data, rows)


def test_every_dtype_is_inferred(out):
    shapes = [(), (2, 3), (2, -1, 3)]
    schema = {f"{dtype}{shape}": Field(dtype, shape) for dtype in DTYPES for shape in shapes}
    rows = random_rows(np.random.default_rng(1), schema, 30)
    data = tfshards.write(rows, out)
    assert data.schema == schema
    assert_same_rows(data, rows)


def test_python_values_are_inferred_without_loss(out):
    rows = [
        {"a": 1, "b": 1, "c": [], "d": "x\0", "e": ["p\0"], "f": True, "g": Path("a/b")},
        {"a": 2**62, "b": 0.1, "c": [1, 2], "d": "", "e": [], "f": False, "g": "c"},
    ]
    data = tfshards.write(rows, out)
    expected = ["int64", "float64", "int64[-1]", "string", "string[-1]", "bool", "string"]
    assert list(map(str, data.schema.values())) == expected
    assert (data[1]["b"], data[0]["d"], data[0]["e"].tolist()) == (0.1, "x\0", ["p\0"])


def test_large_integers_are_inferred_as_integers(out):
    rows = [{"a": 2**63 + 1, "b": [2**63 + 1, 1]}, {"a": 5, "b": [1, 2]}]
    data = tfshards.write(rows, out)
    assert [{name: value.tolist() for name, value in row.items()} for row in data] == rows


def test_stock_tensorflow_parses_what_was_written(out):
    rows = [{"n": n, "x": np.float32([n, 0.5]), "s": "é" * n} for n in range(5)]
    spec = {
        "n": tf.io.FixedLenFeature([], tf.int64),
        "x": tf.io.FixedLenFeature([2], tf.float32),
        "s": tf.io.FixedLenFeature([], tf.string),
    }
    records = tf.data.TFRecordDataset(tfshards.write(rows, out, num_shards=2).files).batch(9)
    parsed = tf.io.parse_example(next(iter(records)), spec)
    assert parsed["x"].numpy().tolist() == [[n, 0.5] for n in range(5)]
    assert parsed["s"][4].numpy().decode() == "éééé"


@pytest.mark.parametrize("schema", [None, {"x": ("int32", [2]), "b": "bytes"}])
def test_a_generator_may_reuse_its_buffers(schema, out):
    def rows():
        row = {"x": np.zeros(2, np.int32), "b": bytearray(1)}
        for n in range(1100):
            row["x"][:], row["b"][0] = n, n % 256
            yield row

    data = tfshards.write(rows(), out, schema=schema)
    assert [(row["x"][1], row["b"][0]) for row in data] == [(n, n % 256) for n in range(1100)]


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        (("int32", [2]), (1, 2.0), np.int32([1, 2])),
        (("int64", [2]), [2**53 + 1, 2.0], np.int64([2**53 + 1, 2])),
        (("uint64", [-1]), [2**64 - 1, 0], np.uint64([2**64 - 1, 0])),
        (("int16", [2]), np.array([1, 2], ">i8"), np.int16([1, 2])),
        (("int8", [2, 2]), np.arange(4).reshape(2, 2).T, np.int8([[0, 2], [1, 3]])),
        (("int8", [-1, 2]), [], np.zeros((0, 2), np.int8)),
        (("int8", [3]), range(3), np.int8([0, 1, 2])),
        ("int8", np.bool_(True), np.int8(1)),
        ("bool", 1, np.bool_(True)),
        (("float32", [3]), [1000, 1e20, 300.1], np.float32([1000, 1e20, 300.1])),
        ("float32", 0.1, np.float32(0.1)),
        ("float32", -np.inf, np.float32(-np.inf)),
        ("bfloat16", 3, ml_dtypes.bfloat16(3)),
        ("int32", ml_dtypes.bfloat16(3), np.int32(3)),
        ("complex64", 2, np.complex64(2)),
        (("float32", [1]), tf.constant([2.5]), np.float32([2.5])),
        ("string", "é".encode(), "é"),
        ("bytes", tf.constant("a"), b"a"),
        ("bytes", memoryview(b"\0"), b"\0"),
    ],
)
def test_lossless_conversions(field, value, expected, out):
    data = tfshards.write([{"x": value}], out, schema={"x": field}, workers=1)
    assert_same_value(data[0]["x"], expected)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("int8", 128, "is int8, but holds 128"),
        ("uint64", -1, "holds -1"),
        ("int64", 2**63, "holds 9223372036854775808"),
        ("int64", 2.0**63, "holds 9.2"),
        ("int64", 10**30, "holds 1000"),
        ("int32", 1.5, "holds 1.5"),
        ("int32", np.nan, "holds nan"),
        ("int32", "3", "holds '3'"),
        ("float32", "3", "holds '3'"),
        ("float32", None, "holds None"),
        ("float16", 1e6, "holds 1000000.0"),
        ("float32", 2**24 + 1, "holds 16777217"),
        (("float32", [2]), [2**24 + 1, 0.5], "holds 16777217"),
        (("float64", [2]), [2**60 + 1, 0.5], "holds 1152921504606846977"),
        ("int8", np.ma.array(5, mask=True), "masked"),
        ("bytes", Path("a.png"), "read_bytes"),
        ("float32", 1j, "holds complex128"),
        ("bool", 2, "holds 2"),
        (("uint8", [2]), np.int8([1, -1]), "holds -1"),
        (("int8", [2]), [1, 2, 3], r"is int8\[2\], but has the shape \[3\]"),
        (("int8", [2, 3]), np.zeros((3, 2)), r"has the shape \[3, 2\]"),
        (("int8", [-1]), 1, r"has the shape \[\]"),
        (("int8", [2, -1]), [[1], [1, 2]], "different lengths"),
        (("int8", [2]), np.ma.array([1, 2], mask=[0, 1]), "masked"),
        ("string", b"\xff", "not UTF-8"),
        ("string", "\ud800", "no valid Unicode"),
        ("string", 3, "holds 3"),
        (("string", [2]), ["a", 1], "holds 1"),
        ("bytes", None, "holds None"),
    ],
)
def test_a_value_that_does_not_fit(field, value, message, out):
    with pytest.raises(tfshards.InputError, match=f'row 0: field "x" .*{message}'):
        tfshards.write([{"x": value}], out, schema={"x": field}, workers=1)
    assert not out.exists()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no row to infer"),
        ([(1, 2)], "must be a dict"),
        ([{"x": None}], '"x" cannot be told'),
        ([{"x": threading.Lock()}], '"x" cannot be told'),
        ([{1: 2}], "name must be"),
        ([{"x": np.zeros((1, 2))}, {"x": np.zeros((2, 3))}], "only one axis"),
        ([{"x": 1}, {"x": 1, "y": 2}], 'row 1: it has a field "y"'),
        ([{"x": 1}, {"y": 2}], r'row 1: no field "x" \(found: y\)'),
        ([{"x": np.float32(1)}] * 1000 + [{"x": 0.1}], "row 1,000: .*holds 0.1.*inferred"),
    ],
)
def test_inference_loses_nothing(rows, message, out):
    with pytest.raises(tfshards.InputError, match=message):
        tfshards.write(rows, out, workers=1)


def test_bad_rows_and_other_values_are_counted(out):
    rows = [{"x": 1, "y": 0}, {}, None, {"x": 0.5}, {"x": 2}]
    data = tfshards.write(rows, out, schema={"x": "int8"}, bad_rows="skip")
    assert list(data) == [{"x": 1}, {"x": 2}]
    assert data.manifest["skipped"] == {"bad_rows": 3, "values_outside_the_schema": 1}


def test_empty_input(tmp_path):
    options = {"schema": {"x": "int8"}, "index_fields": ["x"], "seed": 0}
    for data in (
        tfshards.write([], tmp_path / "a", **options),
        tfshards.write_tasks(list, [], tmp_path / "b", **options),
    ):
        assert (len(data), data.counts("x"), list(tfshards.read(data))) == (0, {}, [])
        assert "is whole" in tfshards.verify(data)


@pytest.mark.parametrize("seed", [None, 3])
def test_the_bytes_do_not_depend_on_workers_or_timing(seed, tmp_path, small_tasks):
    def read_task(task):
        time.sleep(0.2 * (task == 0))
        for n in range(task * 7 % 40):
            yield {"task": task, "n": n, "noise": np.random.rand(n % 3)}

    options = {"seed": seed, "num_shards": 3, "index_fields": ["n"]}
    one, many = (
        tfshards.write_tasks(read_task, range(12), tmp_path / str(n), workers=n, **options)
        for n in (1, 3)
    )
    assert files_of(one) == files_of(many)
    found = [(row["task"], row["n"]) for row in one]
    assert sorted(found) == [(task, n) for task in range(12) for n in range(task * 7 % 40)]
    assert (found == sorted(found)) == (seed is None)
    streams = [tfshards.write(one, tmp_path / f"s{n}", workers=n, **options) for n in (1, 3)]
    assert files_of(streams[0]) == files_of(streams[1])


def test_spawned_workers_get_a_function_that_has_no_file(tmp_path):
    """As from a notebook cell."""
    program = """
import multiprocessing, sys, tfshards
multiprocessing.set_start_method("spawn")
scale = 3
data = tfshards.write_tasks(lambda task: [{"x": task * scale}], range(4), sys.argv[1], workers=2)
print([int(row["x"]) for row in data], "tensorflow" in sys.modules)
"""
    command = [sys.executable, "-c", program, tmp_path / "out"]
    for _ in range(2):  # The second process must know it for the same job.
        assert subprocess.check_output(command, timeout=120) == b"[0, 3, 6, 9] False\n"


def test_workers_do_not_share_the_position_in_an_open_file(tmp_path, out):
    (tmp_path / "a").write_bytes(bytes(range(8)))
    with open(tmp_path / "a", "rb", buffering=0) as file:

        def read_task(task):
            file.seek(task)
            time.sleep(0.05)
            yield {"x": file.read(1)[0]}

        data = tfshards.write_tasks(read_task, range(8), out, workers=3)
    assert [row["x"] for row in data] == list(range(8))


def test_tasks_run_again_unless_a_version_vouches_for_them(out):
    def write(escape, **options):
        globals()["_escape"] = escape  # No digest of the function can see this.
        read_task = lambda text: [{"x": globals()["_escape"](text)}]  # noqa: E731
        return tfshards.write_tasks(read_task, ["a<b."], out, **options)[0]["x"]

    assert [write(html.escape), write(re.escape)] == ["a&lt;b.", r"a<b\."]
    assert write(html.escape, version=1, overwrite=True) == "a&lt;b."
    assert write(re.escape, version=1) == "a&lt;b."
    with pytest.raises(tfshards.DatasetError, match="version was 1 and is now 2"):
        write(re.escape, version=2)


def test_a_visible_change_is_refused_even_under_one_version(tmp_path, out, messages):
    (path := tmp_path / "a.txt").write_text("a")

    def write(scale):
        read_task = lambda file: [{"x": file.read_text() * scale}]  # noqa: E731
        return tfshards.write_tasks(read_task, [path], out, version="1")

    assert write(2).files == write(2).files and str(messages).count("already finished") == 1
    with pytest.raises(tfshards.DatasetError, match="read_task changed"):
        write(3)
    path.write_text("bb")
    with pytest.raises(tfshards.DatasetError, match="tasks changed"):
        write(2)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("has_child", [False, True])
def test_a_killed_worker_ends_the_run(workers, has_child, out):
    def read_task(task):
        if task == "b":
            if has_child and not os.fork():
                time.sleep(3)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        yield {"x": 1}

    with pytest.raises(tfshards.Error, match=r"killed by SIGKILL.*task 1 \('b'\)"):
        tfshards.write_tasks(read_task, ["a", "b"], out, schema={"x": "int8"}, workers=workers)


@pytest.mark.parametrize(
    ("read_task", "tasks", "message"),
    [
        (lambda task: {"x": 1}, [0], "task 0 gave a dict"),
        (lambda task: None, [0], "task 0 gave a NoneType"),
        (lambda task: [{"x": 1}, {"x": task}], [1, 0.5], r'task 1 \(0.5\), row 1: field "x"'),
        (list, 5, "tasks must be an iterable"),
        (list, [threading.Lock()], "cannot be sent to a worker"),
        ([0], list, "read_task must be a function"),
    ],
)
def test_mistakes_with_tasks(read_task, tasks, message, out):
    with pytest.raises(tfshards.Error, match=message):
        tfshards.write_tasks(read_task, tasks, out, schema={"x": "int8"})


def test_the_image_example(run, tmp_path):
    images = {}
    for number, name in enumerate(["cat/a.png", "cat/deep/b.PNG", "dog/c.png"]):
        images[name] = tf.io.encode_png(tf.fill([4, 4, 3], np.uint8(number))).numpy()
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "images" / name).write_bytes(images[name])
    (tmp_path / "images/dog/notes.txt").write_text("No image.")
    (tmp_path / "images/.thumbnails").mkdir()
    (tmp_path / "images/.thumbnails/a.png").write_text("Hidden.")
    (tmp_path / "images/cat/deep").rename(tmp_path / "elsewhere")
    (tmp_path / "images/cat/deep").symlink_to(tmp_path / "elsewhere")
    assert run("write_images.py", "images", "out").stdout == "{'cat': 2, 'dog': 1}\n"
    data = tfshards.open(tmp_path / "out")
    assert {row["file"]: row["image"] for row in data} == images
    (dog,) = tfshards.read(data.where("label", 1))
    assert tf.io.decode_image(dog["image"]).numpy().mean() == 2
