"""MindRecord plug-ins."""

import concurrent.futures
import multiprocessing
import os
import random

import pytest

import tfshards

PLUGIN = """
import argparse, os, pickle
import numpy as np
from . import helper

mindrecord_schema = {
    "label": {"type": "int32"}, "name": {"type": "string"}, "data": {"type": "bytes"},
    "box": {"type": "float32", "shape": [2, 2]},
}
mindrecord_header_size, mindrecord_page_size = 1 << 24, 1 << 25
assert os.path.exists("mr_argument.pickle")
with open("mr_argument.pickle", "rb") as file:
    parser = argparse.ArgumentParser()
    parser.add_argument("--labels", required=True)
    parser.add_argument("--v", type=int, default=0)
    ARGS = parser.parse_args(pickle.load(file))
LABELS = open(ARGS.labels).read().split()
print("A plug-in talks.")

def mindrecord_task_number():
    return len(LABELS)

def mindrecord_dict_data(task_id):
    for n in range(2):
        with open(f"raw/{LABELS[task_id]}", "rb") as file:
            label, box = task_id + ARGS.v, np.arange(4) * helper.SCALE
            yield {"label": label, "name": LABELS[task_id], "data": file.read(), "box": box, "n": n}
"""
SIMPLE = """
mindrecord_schema = {"x": {"type": "int32"}}
def mindrecord_task_number():
    return 2
def mindrecord_dict_data(task_id):
    yield {"x": task_id}
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    for name, text in {
        "pets/mr_api.py": PLUGIN,
        "pets/helper.py": "SCALE = 0.5",
        "raw/labels.txt": "cat dog",
        "raw/cat": "meow",
        "raw/dog": "woof",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


def check(path, first=0):
    data = tfshards.open(path)
    expected = [(first, "cat", b"meow")] * 2 + [(first + 1, "dog", b"woof")] * 2
    assert [(row["label"], row["name"], row["data"]) for row in data] == expected
    assert data[0]["box"].tolist() == [[0, 0.5], [1, 1.5]]
    assert data.index_fields == ["label", "name"]
    return data


@pytest.mark.parametrize("name", ["pets", "./pets/", "pets/mr_api.py", "pets.mr_api"])
def test_a_plugin_runs_unchanged(name, plugin, run, tmp_path):
    before = set(tmp_path.rglob("*"))
    done = run("convert", name, "--out_dir=out", "--", "--labels", "raw/labels.txt")
    assert "A plug-in talks." in done.stderr and "talks" not in done.stdout
    assert "values outside the schema: 4" in done.stdout
    check("out")
    assert set(tmp_path.rglob("*")) - before == {tmp_path / "out", *tmp_path.glob("out/*")}


def test_two_scripts_at_once_with_their_own_arguments(plugin, run):
    def write(number):
        own = [f"--mindrecord_file=out{number}", "--mindrecord_partitions", "3"]
        others = ["--labels=raw/labels.txt", "--v", number]
        run("write_records.py", "--mindrecord_script=pets", *others, *own)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(write, [5, 9]))
    assert len(check("out5", 5).files) == len(check("out9", 9).files) == 3


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_installed_package_from_python(method, plugin, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    os.rename("pets", "site/pets")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda **_: method)
    for n in (1, 2):
        arguments = ["--labels=raw/labels.txt", f"--v={n}"]
        check(tfshards.convert("pets", f"out{n}", args=arguments, workers=n), n)


def test_changed_lists_and_helpers_are_noticed(plugin, tmp_path, messages):
    def convert():
        return tfshards.convert("pets", "out", args=["--labels", "raw/labels.txt"], version="1")

    assert convert().files == convert().files and str(messages).count("already finished") == 1
    (tmp_path / "pets/helper.py").write_text("SCALE = 0.7")
    (tmp_path / "raw/labels.txt").write_text("dog cat")
    with pytest.raises(tfshards.DatasetError, match=r"LABELS changed.*helper\.py was modified"):
        convert()


def test_without_a_version_data_that_changed_unseen_is_read_again(plugin, tmp_path):
    for sound in (b"purr", b"hiss"):
        (tmp_path / "raw/cat").write_bytes(sound)
        assert tfshards.convert("pets", "out", args=["--labels=raw/labels.txt"])[0]["data"] == sound


def test_a_changed_helper_in_a_subfolder_is_noticed(tmp_path, out):
    (tmp_path / "plugin/lib").mkdir(parents=True)
    (tmp_path / "plugin/mr_api.py").write_text(f"import lib.util{SIMPLE}")
    (tmp_path / "plugin/lib/util.py").write_text("A = 1")
    tfshards.convert(tmp_path / "plugin", out)
    (tmp_path / "plugin/lib/util.py").write_text("A = 2")
    with pytest.raises(tfshards.DatasetError, match=r"util\.py was modified"):
        tfshards.convert(tmp_path / "plugin", out)


def test_no_tasks_means_one_and_the_index_can_be_chosen(tmp_path, out):
    text = SIMPLE.replace("return 2", "return 0") + "mindrecord_index_fields = []"
    (tmp_path / "a.b-c.py").write_text(text)
    data = tfshards.convert(tmp_path / "a.b-c.py", out)
    assert (list(data), data.index_fields) == ([{"x": 0}], [])
    data = tfshards.convert(tmp_path / "a.b-c.py", out, index_fields="x", overwrite=True)
    assert data.counts("x") == {0: 1}


def test_an_exception_shows_the_plugins_traceback_and_a_mended_one_runs(run, tmp_path):
    (tmp_path / "mr_api.py").write_text(SIMPLE + "    yield {'x': 1 // (1 - task_id)}")
    error = run("convert", ".", "--out_dir=out", code=1).stderr
    assert "task 1 failed" in error and "line 7, in mindrecord_dict_data" in error
    assert "ZeroDivisionError" in error and error.count('File "') == 1
    (tmp_path / "mr_api.py").write_text(SIMPLE + "    yield {'x': task_id / 2}")
    assert 'task 1, row 1: field "x"' in run("convert", ".", "--out_dir=out", code=1).stderr
    assert "bad rows: 1" in run("convert", ".", "--out_dir=out", "--bad_rows=skip").stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mindrecord_schema = {}", "does not define mindrecord_task_number or mindrecord_dict"),
        ("import no_such_thing", "(?s)Importing .* failed.*No module named 'no_such_thing'"),
        ("def broken(", "SyntaxError"),
        ("raise SystemExit(2)", r"Importing .* called sys\.exit\(2\)\.$"),
        ("import os; os._exit(3)", "exited with 3 while it worked on the import"),
        (SIMPLE.replace("int32", "int33"), 'Field "x" of the schema'),
        (SIMPLE.replace("return 2", "return '2'"), "task_number.. must be a whole number"),
        (SIMPLE + "mindrecord_index_fields = ['y']", 'no field "y" to index'),
        (SIMPLE + "import os; FILES = [os.getpid()]", "FILES differs between two imports"),
    ],
)
@pytest.mark.parametrize("name", ["broken", "broken.mr_api"])
def test_a_broken_plugin(name, text, message, tmp_path, monkeypatch, out):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/mr_api.py").write_text(text)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tfshards.Error, match=message):
        tfshards.convert(name, out)


@pytest.mark.parametrize(
    ("name", "message"),
    [("raw", r"raw has no mr_api\.py"), ("no.such", "is no Python file"), ("a/b.py", "is no Py")],
)
def test_a_missing_plugin(name, message, plugin, out):
    with pytest.raises(tfshards.InputError, match=message):
        tfshards.convert(name, out)


def test_random_is_seeded_with_the_task_even_in_the_task_that_imports(tmp_path, out):
    (tmp_path / "mr_api.py").write_text(
        "import random\n"
        "mindrecord_schema = {'x': {'type': 'int32'}}\n"
        "mindrecord_task_number = lambda: 4\n"
        "mindrecord_dict_data = lambda task: [{'x': random.randrange(10**6)}]\n"
    )
    data = tfshards.convert(tmp_path / "mr_api.py", out, workers=2)
    assert [row["x"] for row in data] == [random.Random(n).randrange(10**6) for n in range(4)]
