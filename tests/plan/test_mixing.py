"""Datasets whose values mean different things do not share batches."""

import json

import numpy as np
import pyarrow.parquet
import pytest

import tfshards
from tests.support.corpus import WORDS, word_tokenizer, write_lines
from tfshards import Plan

SIZES = {"global_batch_size": 2, "seed": 0}


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_ids_must_lie_in_the_vocabulary(dtype, tmp_path, out):
    def imported(name, last):
        np.array([*[1] * 70_000, last], dtype).tofile(file := tmp_path / f"{name}.bin")
        return tfshards.import_tokens(file, out, dtype=dtype, append=True, workers=1)

    write_lines(tmp_path / "a.jsonl", 20, 9)
    text = tfshards.tokenize(tmp_path / "a.jsonl", tmp_path / "text", **word_tokenizer(tmp_path))
    size = text.manifest["vocab_size"]
    plan = Plan([text, imported("fits", size - 1)], seq_len=4, **SIZES)
    ids = imported("passes", size)
    for make in (
        lambda: plan.change(5, source=ids),
        lambda: Plan([ids, text], seq_len=4, **SIZES),
        lambda: Plan(ids, seq_len=4, **SIZES).change(5, source=text),
    ):
        with pytest.raises(tfshards.DatasetError, match=f"ids up to {size:,}.*end at {size - 1:,}"):
            make()


def test_ids_in_rows_must_lie_in_the_vocabulary(tmp_path):
    def written(last):
        rows = [{"text": np.array(ids, np.int32)} for ids in [[1, 2]] * 500 + [[], [last]]]
        return tfshards.write(rows, tmp_path / str(last), schema=text.schema, workers=1)

    write_lines(file := tmp_path / "a.jsonl", 20, 9)
    options = {"tokenizer": word_tokenizer(tmp_path)["tokenizer"], "workers": 1}
    text = tfshards.import_table(file, tmp_path / "t", columns="text", tokenize="text", **options)
    size = len(WORDS)
    Plan([text, written(size - 1)], **SIZES)
    with pytest.raises(tfshards.DatasetError, match=f"ids up to {size:,}.*end at {size - 1:,}"):
        Plan([written(size), text], **SIZES)


def labelled(folder, names):
    """A dataset of `import-files` as the releases wrote it, with no `class_names`."""
    for name in names:
        (folder / "in" / name).mkdir(parents=True, exist_ok=True)
        (folder / "in" / name / "a.txt").write_text(f"{folder} {name}")
    data = tfshards.import_files(folder / "in", folder / "out", append=True, workers=1)
    content = {key: value for key, value in data.manifest.items() if key != "class_names"}
    (folder / "out/manifest.json").write_text(json.dumps(content, indent=1))
    return tfshards.open(data.path)


@pytest.mark.parametrize("key", ["class_names", "before"])
def test_class_names_cannot_be_edited(key, tmp_path, out):
    for name in "ab":
        features = {
            "n": {"_type": "ClassLabel", "names": ["cat", "dog", name][: 2 + (name == "b")]}
        }
        about = {"huggingface": json.dumps({"info": {"features": features}})}
        table = pyarrow.table({"n": [ord(name) % 2]}, metadata=about)
        pyarrow.parquet.write_table(table, file := tmp_path / f"{name}.parquet")
        content = tfshards.import_table(file, out, append=True, workers=1).manifest
    names = (
        content["class_names"]
        if key == "class_names"
        else content["appends"][0][key]["class_names"]
    )
    names["n"].reverse()
    (out / "manifest.json").write_text(json.dumps(content))
    with pytest.raises(tfshards.DatasetError, match="fails its checksum"):
        tfshards.open(out)


def test_class_names_must_agree(tmp_path):
    pets = labelled(tmp_path / "pets", ["cat", "dog"])
    more = labelled(tmp_path / "more", ["cat", "dog", "emu"])
    assert pets.class_names == {"label": ["cat", "dog"]}
    plan = Plan([pets, more], **SIZES)
    plan.save(tmp_path / "plan.json")
    assert labelled(tmp_path / "pets", ["ant"]).class_names == {"label": ["cat", "dog", "ant"]}
    with pytest.raises(tfshards.InputError, match='number 2 is "emu" in the one and "ant"'):
        plan.change(5, source=[pets, more])
    assert Plan.load(tmp_path / "plan.json") == plan
    assert Plan([tfshards.open(pets, version=1), more], **SIZES) == plan
