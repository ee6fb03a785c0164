"""The loss masks beside other projects' token files, and the headers before their ids."""

import io
import json
import pickle
import struct

import fsspec
import numpy as np
import pytest

import tfshards
from tests.support.tables import save
from tests.support.text import documents_of

_RNG = np.random.default_rng(0)
IDS = _RNG.integers(3, 60_000, 1000)
IDS[[299, -1]] = 2
MASK = _RNG.random(1000) < 0.5
LABELS = np.where(MASK, IDS, -100)
DOCUMENTS = [IDS[:300].tolist(), IDS[300:].tolist()]
RAW = IDS.astype("<u2").tobytes()


def npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def megatron(prefix, values):
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, 2, 3)
    index = header + struct.pack("<2i2q3q", 300, 700, 0, 1200, 0, 1, 2)
    return {
        f"{prefix}_document.bin": values.astype("<i4").tobytes(),
        f"{prefix}_document.idx": index,
    }


def imported(inputs, out, **options):
    return tfshards.import_tokens(inputs, out, eos_id=2, workers=1, overwrite=True, **options)


def mask_of(data):
    return np.concatenate([data.loss_mask(n) for n in range(data.num_documents)]).tolist()


MASKED = {
    "datatrove": {"0.ds": RAW, "0.ds.loss": MASK.tobytes()},
    "open-instruct": {"token_ids_part_0000.npy": RAW, "labels_mask_part_0000.npy": MASK.tobytes()},
    "OLMo": {"input_ids.npy": RAW, "label_mask.npy": MASK.tobytes()},
    "GPT-NeoX": megatron("a_chat", IDS) | megatron("a_chat_label", LABELS),
    "FlagScale": megatron("a_text", IDS) | megatron("a_loss_mask", MASK),
    "MindSpeed": megatron("a_packed_input_ids", IDS)
    | megatron("a_packed_labels", LABELS)
    | megatron("a_packed_attention_mask", np.ones(1000)),
    "wrapped labels": {"train.bin": RAW, "train_labels.bin": LABELS.astype("<u2").tobytes()},
    "rows": {"ids.npy": npy(IDS.reshape(10, -1)), "loss_mask.npy": npy(MASK.reshape(10, -1) * 1.0)},
}


@pytest.mark.parametrize("files", MASKED.values(), ids=MASKED)
def test_a_loss_mask_comes_along(files, tmp_path, out, small_tasks):
    folder = save(tmp_path / "in", files)
    options = {"dtype": "uint16"} if RAW in files.values() else {}
    for inputs in folder, folder / next(iter(files)), sorted(folder.iterdir()):
        data = imported(inputs, out, **options)
        assert (documents_of(data), mask_of(data)) == (DOCUMENTS, MASK.tolist())


def test_positions_and_types_are_no_ids(tmp_path, out):
    others = dict.fromkeys(["token_type_ids.npy", "position_ids.npy"], npy(np.arange(1000)))
    data = imported(save(tmp_path / "in", {"input_ids.npy": npy(IDS)} | others), out)
    assert (documents_of(data), data.manifest["skipped"]) == (DOCUMENTS, {"other_files": 2})


def test_masks_in_a_store_and_prefixes_in_braces(tmp_path, out, bucket):
    folder = save(tmp_path / "in", MASKED["GPT-NeoX"] | megatron("b_chat", IDS))
    fsspec.filesystem("s3").put(str(folder), bucket, recursive=True)
    data = imported(f"{bucket}/{{b,a}}_chat_document", out)
    assert mask_of(data) == [True] * 1000 + MASK.tolist()


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"0.ds": RAW, "0.ds.loss": MASK[1:].tobytes()}, "999 values for 1,000 tokens"),
        ({"a.bin": RAW, "a_mask.npy": npy(MASK * 0.5)}, "can only have 0 or 1"),
        ({"a.bin": RAW, "a_labels.npy": npy(np.roll(LABELS, -1))}, "the token's own id"),
        ({"ids/0.bin": RAW, "masks/0.bin": MASK.tobytes()}, "no token file beside it"),
        (MASKED["datatrove"] | {"1.ds": RAW[2:]}, "1.ds has none"),
    ],
)
def test_a_loss_mask_that_cannot_come_along(files, problem, tmp_path, out):
    with pytest.raises(tfshards.InputError, match=problem):
        imported(save(tmp_path / "in", files), out, dtype="uint16")


def test_what_is_only_named_like_a_mask(tmp_path, out):
    files = {"ids.npy": npy(IDS), "labels.npy": npy(np.arange(10)), "record_labels.npy": npy(IDS)}
    data = imported(save(tmp_path / "in", files), out)
    assert (documents_of(data), "target_spans" in data.manifest["schema"]) == (2 * DOCUMENTS, False)


def litdata(dtype="<u2", format="no_header_numpy:5", **config):
    ends = 16 + np.array([0, 100, 1000]) * np.dtype(dtype).itemsize
    chunks = [{"filename": "chunk-0-0.bin", "chunk_size": 2, "dim": 1000}]
    return {
        "chunk-0-0.bin": struct.pack("<4I", 2, *ends) + IDS.astype(dtype).tobytes(),
        "index.json": json.dumps({"chunks": chunks, "config": {"data_format": [format], **config}}),
    }


@pytest.mark.parametrize("files", [litdata(), litdata("<i4", "no_header_tensor:16")])
def test_the_items_of_litdata_are_documents(files, tmp_path, out):
    data = imported(save(tmp_path / "in", files), out)
    assert documents_of(data) == [IDS[:100].tolist(), IDS[100:].tolist()]


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"a.bin": litdata()["chunk-0-0.bin"]}, "no index.json beside it"),
        (litdata(format="pickle"), "not bare token ids"),
        (litdata(compression="zstd"), "compressed"),
        (litdata() | {"chunk-0-0.bin": litdata()["chunk-0-0.bin"][:-2]}, "cut short"),
        ({"a.bin": struct.pack("<Q", 8) + b'{"a":{}}' + RAW}, "safetensors"),
        ({"a.bin": struct.pack("<3I", 1, 14, 2014) + b"{}" + RAW}, "MDS"),
        ({"shard.00000.mds": RAW, "index.json": "{}"}, "MDS"),
        ({"a.bin": pickle.dumps(IDS.tolist(), 4)}, "pickle"),
        ({"a.bin": struct.pack("<256I", 20251231, 1, 1000, *[0] * 253) + RAW}, "llm.c"),
    ],
)
def test_a_header_is_never_read_as_ids(files, problem, tmp_path, out):
    with pytest.raises(tfshards.InputError, match=problem):
        imported(save(tmp_path / "in", files), out, dtype="uint16")


@pytest.mark.parametrize("name", ["a.bin", "a.ds", "a.tokens"])
def test_an_npy_header_is_known_under_any_name(name, tmp_path, out):
    assert documents_of(imported(save(tmp_path, {name: npy(IDS)}) / name, out)) == DOCUMENTS
