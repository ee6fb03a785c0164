"""Folders with a subfolder for each label, and WebDataset's tars."""

import pytest

import tfshards
from tests.support.jobs import files_of
from tests.support.tables import as_tar, plain_rows, save

IMAGES = {
    f"{label}/{n}.JPG": f"{label}{n}".encode() * 9 for label in ("cat", "dög") for n in range(9)
}
SAMPLES = [
    {"__key__": f"a.b/{n}", "seg.png": bytes([255, n]), "cls": n % 3, "txt": f"é {n}\n"}
    for n in range(30)
]


def members(samples):
    return [
        (
            f"{sample['__key__']}.{ending}",
            value if isinstance(value, bytes) else str(value).encode(),
        )
        for sample in samples
        for ending, value in sample.items()
        if ending != "__key__"
    ]


def test_a_folder_for_each_label(tmp_path, out, small_tasks):
    strays = {"README.md": "# A", "cat/Thumbs.db": "x", "cat/notes.txt": "x", "cat/.DS_Store": "x"}
    folder = save(tmp_path / "in", IMAGES | strays | {"cat/empty.png": b""})
    data = tfshards.import_files(folder, out, workers=2)
    assert {row["file"]: row["image"] for row in data} == IMAGES
    assert {(row["label"], row["label_name"]) for row in data} == {(0, "cat"), (1, "dög")}
    assert data.counts("label") == {0: 9, 1: 9}
    assert data.manifest["skipped"] == {"empty_files": 1, "hidden_files": 1, "other_files": 3}
    by_glob = tfshards.import_files(f"{folder}/*/*.JPG", tmp_path / "glob", workers=1)
    assert plain_rows(by_glob) == plain_rows(data)


def test_splits_are_no_labels_and_labels_can_be_fixed(tmp_path, out):
    folder = save(
        tmp_path / "in", {"train/no/1.wav": "a", "train/yes/1.wav": "b", "val/yes/1.wav": "c"}
    )
    data = tfshards.import_files(folder, tmp_path / "all", split="all", workers=1)
    assert [(row["data"], row["label"]) for row in data] == [(b"a", 0), (b"b", 1), (b"c", 1)]
    assert tfshards.import_files(folder / "val", out, labels="no,yes", workers=1)[0]["label"] == 1
    with pytest.raises(tfshards.OptionError, match='lacks "yes"'):
        tfshards.import_files(folder / "val", out, labels="no")
    with pytest.raises(tfshards.InputError, match="one subfolder for each label"):
        tfshards.import_files(folder / "val/yes", out)


def test_webdataset(tmp_path, out, sizes):
    sizes(100, 300)
    tars = {"0.tar": as_tar(members(SAMPLES[:20])), "1.tgz": as_tar(members(SAMPLES[20:]), "w:gz")}
    before = files_of(folder := save(tmp_path / "in", tars | {"0_stats.json": "{}"}))
    data = tfshards.import_files(folder, out, workers=2)
    assert (plain_rows(data), data.manifest["skipped"]) == (SAMPLES, {"other_files": 1})
    assert files_of(folder) == before


def test_a_sample_that_lacks_a_member(tmp_path, out):
    def load(listed, **options):
        path = save(tmp_path, {"a.tar": as_tar(listed)}) / "a.tar"
        return plain_rows(tfshards.import_files(path, out, workers=1, overwrite=True, **options))

    listed = members(SAMPLES[:3])
    with pytest.raises(
        tfshards.InputError, match=r'sample a\.b/2: "txt" is missing.*--optional=txt'
    ):
        load(listed[:-1])
    assert [row["txt"] for row in load(listed[:-1], optional="txt")] == [["é 0\n"], ["é 1\n"], []]
    assert load(listed[:-1], bad_rows="skip") == SAMPLES[:2]
    assert load(listed[:-1], columns="cls") == [{"cls": n} for n in range(3)]
    with pytest.raises(tfshards.InputError, match='two members "txt"'):
        load([*listed, listed[-1]])
    (tmp_path / "a.tar").write_bytes(as_tar(listed)[:2048])
    with pytest.raises(tfshards.InputError, match="cut short"):
        tfshards.import_files(tmp_path / "a.tar", out, overwrite=True)


@pytest.mark.parametrize(
    "files", [IMAGES, {"a.tar": as_tar(members(SAMPLES))}], ids=["folders", "tar"]
)
def test_holdout_divides_the_rows(files, tmp_path):
    def rows(**options):
        data = tfshards.import_files(folder, tmp_path / "out", workers=1, overwrite=True, **options)
        return list(map(repr, plain_rows(data)))

    folder = save(tmp_path / "in", files)
    train, held = (rows(holdout=0.4, split=split) for split in ("train", "validation"))
    assert train and held and sorted(train + held) == sorted(rows())


def test_a_split_numbers_its_classes_as_the_training_split_does(tmp_path, out):
    names = ["train/ant", "train/bee", "train/cat", "val/bee", "val/cat", "val/bat"]
    folder = save(tmp_path / "in", {f"{name}/1.jpg": name for name in names})
    for split, labels in [("train", ["ant", "bee", "cat"]), ("validation", ["bee", "cat", "bat"])]:
        data = tfshards.import_files(folder, out, split=split, workers=1, overwrite=True)
        numbers = {row["label_name"]: row["label"] for row in data}
        assert numbers == {name: ["ant", "bee", "cat", "bat"].index(name) for name in labels}
