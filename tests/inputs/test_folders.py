"""Folders that hold several splits, or lack some shards."""

import zipfile

import h5py
import numpy as np
import pytest

import tfshards
from tests.support.corpus import word_tokenizer
from tests.support.datasets import write_files

LAYOUTS = {
    "the hub": ("data/train-00000-of-00001", "data/test-00000-of-00001", "test"),
    "a DatasetDict": ("train/data-00000-of-00001", "validation/data-00000-of-00001", "validation"),
    "nanoGPT": ("train", "val", "validation"),
}
COMMANDS = (
    *("tokenize", "tokenize_chat", "import_table", "import_tokens", "import_hdf5"),
    *("import_memmap", "reshard", "adopt"),
)


def add_file(command, stem, count):
    stem.parent.mkdir(parents=True, exist_ok=True)
    if command == "import_tokens":
        np.arange(count, dtype="u2").tofile(f"{stem}.bin")
    elif command == "import_memmap":
        np.save(f"{stem}.npy", np.arange(count))
    elif command == "import_hdf5":
        with h5py.File(f"{stem}.h5", "w") as file:
            file["n"] = np.arange(count)
    elif command in ("reshard", "adopt"):
        write_files(stem.parent, [{"n": 1}] * count, [count], name=f"{stem.name}.tfrecord")
    else:
        line = '{"text": "w1", "prompt": "w1", "completion": " w2"}\n'
        stem.with_name(f"{stem.name}.jsonl").write_text(line * count)


@pytest.fixture
def count(tmp_path):
    def run(command, inputs, **options):
        if command.startswith("tokenize"):
            options |= word_tokenizer(tmp_path)
        if command == "import_tokens":
            options |= {"dtype": "uint16", "eos_id": 0}
        inputs = {"n": inputs} if command == "import_memmap" else inputs
        options |= {"workers": 1, "overwrite": True}
        data = getattr(tfshards, command)(inputs, tmp_path / "out", **options)
        if data.manifest["kind"] == "rows":
            return len(data)
        return data.num_tokens if command == "import_tokens" else data.num_documents

    return run


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("command", COMMANDS)
def test_splits_are_not_merged_unasked(command, layout, count, tmp_path):
    folder, (train, other, name) = tmp_path / "in", LAYOUTS[layout]
    add_file(command, folder / train, 5)
    add_file(command, folder / other, 2)
    (folder / "README.md").write_text("# A dataset")
    with pytest.raises(tfshards.InputError, match=f"{name}.*--split=train.*--split=all"):
        count(command, folder)
    assert [count(command, folder, split=each) for each in ("train", name, "all")] == [5, 2, 7]
    with pytest.raises(tfshards.OptionError, match="split is dev, and the inputs' names show"):
        count(command, folder, split="dev")


def test_labelled_folders_in_splits(count, tmp_path):
    for name in ("train/cat/1.jpg", "train/dog/2.jpg", "val/cat/3.jpg"):
        (tmp_path / "in" / name).parent.mkdir(parents=True)
        (tmp_path / "in" / name).write_text(name)
    with pytest.raises(tfshards.InputError, match="the splits train, validation"):
        count("import_files", tmp_path / "in")
    assert [count("import_files", tmp_path / "in", split=s) for s in ("train", "val")] == [2, 1]


def test_a_class_called_train(count, tmp_path):
    for name in ("car/1.jpg", "train/2.jpg", "train/3.jpg"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(name)
    assert [count("import_files", tmp_path / "in", split=s) for s in (None, "train")] == [3, 3]


@pytest.fixture
def taken(tmp_path):
    """Returns the names of the files that `tokenize` reads. Their lengths tell them apart."""
    options = word_tokenizer(tmp_path) | {"input_format": "text", "workers": 1, "overwrite": True}

    def run(names, split=None, inputs=("",)):
        for number, name in enumerate(names.split()):
            (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "in" / name).write_text("w1" + " w1" * number)
        paths = [tmp_path / "in" / each for each in inputs]
        data = tfshards.tokenize(paths, tmp_path / "out", split=split, **options)
        return {names.split()[len(data.document(n)) - 2] for n in range(data.num_documents)}

    return run


@pytest.mark.parametrize(
    ("train", "validation", "neither"),
    [
        ("pre-training/train.jsonl sft/train.jsonl", "pre-training/val.jsonl", ""),
        ("training/train.jsonl notes.txt", "training/val.jsonl", ""),
        ("books/train.txt web/a.txt web/b.txt web/c.txt", "books/val.txt", ""),
        ("00.jsonl 01.jsonl 02.jsonl", "val.jsonl", "test.jsonl"),
        ("00.txt 01.txt 02.txt", "val.txt", "test.txt"),
        ("train/00.jsonl", "val.jsonl", "test.jsonl"),
        ("train.jsonl", "eval.jsonl", ""),
        ("split=fit/0.jsonl", "split=val/0.jsonl", ""),
        ("train.jsonl", "dev.jsonl", "eval.jsonl"),
        ("train.csv", "val.csv", "dev.csv sample_submission.csv"),
        ("myTrainData/a.txt", "myValData/a.txt", "notes.txt"),
        ("trainset.txt", "devset.txt", "testset.txt"),
        ("train_large.txt", "valid.txt", ""),
        ("train_large.txt", "wiki-valid.txt", "notes.txt"),
        ("corpus.txt more.txt", "valid.txt", ""),
        ("train.json", "dev.json", "test/a.json a.py b.py c.py"),
        ("train/a.py", "val/train.py", "test/c.py"),
        ("train/test_tube/1.txt train/train/2.txt", "val/test_tube/3.txt val/train/4.txt", ""),
    ],
)
def test_which_files_a_split_has(train, validation, neither, taken):
    names = f"{train} {validation} {neither}"
    with pytest.raises(tfshards.InputError, match="holds the splits"):
        taken(names)
    assert taken(names, "train") == set(train.split())
    assert taken(names, "validation") == set(validation.split())


@pytest.mark.parametrize(
    "names",
    [
        "train.py model.py test/test_model.py test/test_train.py test/input.txt",
        "a.c docs/training.md dev/notes.txt test/big.txt test/train.csv test/test.csv",
        "a.js package.json tsconfig.test.json requirements-dev.txt requirements-test.txt",
        "index.md training.md testing.md",
        "emma.txt the-great-train-robbery.txt a-test-of-courage.txt",
        "car/1.npy train/2.npy",
        "env=dev/0.jsonl env=prod/0.jsonl",
        "war-and-peace-1-of-3.txt emma.txt",
    ],
)
def test_names_that_are_no_splits_or_shards(names, taken):
    assert taken(names) == taken(names, "train") == set(names.split())


def test_a_split_of_several_inputs(taken):
    names, inputs = "web/a.txt val/b.txt test.txt", ["web", "val", "test.txt"]
    assert taken(names, "train", inputs) == {"web/a.txt"}
    assert taken(names, "validation", inputs) == {"val/b.txt"}
    with pytest.raises(tfshards.OptionError, match=r"show test, train, validation\. Name one"):
        taken(names, "dev", inputs)
    with pytest.raises(tfshards.OptionError, match="pass --holdout too"):
        taken(names, "validation", ["web"])


def test_a_series_that_counts_from_one(taken):
    with pytest.raises(tfshards.InputError, match=r"lacks number 2, 3\."):
        taken("part-1-of-3.jsonl")


@pytest.mark.parametrize("command", COMMANDS)
def test_missing_shards(command, count, tmp_path):
    for number in (0, 2):
        add_file(command, tmp_path / f"in/part-0000{number}-of-00003", 2 + number)
    with pytest.raises(tfshards.InputError, match=r"lacks number 1\..*glob"):
        count(command, tmp_path / "in")
    assert count(command, tmp_path / "in/*") == 6
    assert tfshards.open(tmp_path / "out").manifest["noted"]["missing_shards"] == 1


def test_an_archive_with_splits(tmp_path, out):
    with zipfile.ZipFile(path := tmp_path / "wiki.zip", "w") as archive:
        for number, split in enumerate(["train", "valid", "test"]):
            archive.writestr(f"wiki.{split}.tokens", f"w{number}")
    words = word_tokenizer(tmp_path)
    with pytest.raises(tfshards.InputError, match="--split=train"):
        tfshards.tokenize(path, out, **words)
    for split, ids in [("train", [2, 0]), ("validation", [3, 0]), ("all", [2, 0, 3, 0, 4, 0])]:
        data = tfshards.tokenize(path, out, split=split, overwrite=True, **words)
        assert data.tokens().tolist() == ids
    with pytest.raises(tfshards.DatasetError, match="different dataset"):
        tfshards.tokenize(path, out, split="train", **words)
