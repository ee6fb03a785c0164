"""Datasets that are replaced under a reader, and manifests, indexes and plans that are damaged."""

import contextlib
import copy
import functools
import json
import random
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import tensorflow as tf
from fsspec.implementations.memory import MemoryFileSystem

import tfshards
from tests.support.datasets import token_dataset

RELEASED = Path(__file__).parents[1] / "fixtures/format-1"
SIZES = {"global_batch_size": 2, "seq_len": 8}
VALUES = [None, True, -1, 0, 1, 3, 2**16, 2**70, 1.5, "", "text", "../x", [], [1], {}, {"a": 1}]


def numbers(path, first):
    """Whatever `first` is, the files have the same names and sizes."""
    shutil.rmtree(path, ignore_errors=True)
    return token_dataset(path, first + np.arange(9000) % 100, [0], 1000, 64, "bytes")


READERS = {
    "graph": lambda path: (b["inputs"] for b in tfshards.train_batches(path, seed=0, **SIZES)),
    "numpy": lambda path: (b["inputs"] for b in tfshards.numpy.eval_batches(path, **SIZES)),
    "read": lambda path: (row["text"] for row in tfshards.read(path).repeat()),
    "open": lambda path: (data.tokens(0, 9) for data in [tfshards.open(path)] * 9),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_dataset_that_is_replaced_under_a_reader(reader, small_blocks, monkeypatch, out):
    monkeypatch.setattr("tfshards._order.spans._SPAN_BYTES", 256)
    batches = READERS[reader](numbers(out, 0).path)
    seen = [next(batches)]
    numbers(out, 1000)
    with pytest.raises((tfshards.DatasetError, tf.errors.OpError), match="replaced"):
        for _ in range(5000):
            seen.append(next(batches))
    assert max(np.max(each) for each in seen) < 100


def edits(content, place=()):
    """Yields the place of every value in some JSON."""
    keys = content if isinstance(content, dict) else range(len(content))
    for key in keys:
        yield (*place, key)
        if isinstance(content[key], dict | list):
            yield from edits(content[key], (*place, key))


def edited(content, place, value):
    inner = changed = copy.deepcopy(content)
    for key in place[:-1]:
        inner = inner[key]
    if value is ...:
        del inner[place[-1]]
    else:
        inner[place[-1]] = value
    return changed


def everything_read(path):
    data = tfshards.open(path)
    sizes = SIZES if data.manifest["kind"] == "tokens" else {"global_batch_size": 7}
    batches = tfshards.numpy.eval_batches(path, **sizes)
    with np.printoptions(threshold=10**6):
        return repr([list(data), list(batches)])


@pytest.fixture(params=["tokens", "rows", "released tokens", "released rows"])
def manifest(request, out):
    """The manifest's file. The released ones have no checksum."""
    if request.param == "rows":
        rows = [{"n": n, "ids": np.arange(n % 4, dtype="u2"), "x": "é"} for n in range(20)]
        tfshards.write(rows, out, num_shards=2, store_as="bytes", index_fields="n", workers=1)
    else:
        token_dataset(out, 99_950 + np.arange(100), [0, 9], 60, 16)
        if request.param == "released rows":
            rows = [{"n": n, "pair": [n, n], "x": "é"} for n in range(20)]
            tfshards.write(rows, out, num_shards=2, overwrite=True, workers=1)
    if "released" in request.param:
        content = json.loads((out / "manifest.json").read_text())
        (out / "manifest.json").write_text(json.dumps(edited(content, ["checksum"], ...)))
    return out / "manifest.json"


def test_an_edited_manifest_gives_the_same_values_or_is_refused(manifest, out):
    content, expected = json.loads(manifest.read_text()), everything_read(out)
    rng = random.Random(0)
    for place in edits(content):
        for value in [..., *rng.sample(VALUES, 5)]:
            manifest.write_text(json.dumps(edited(content, place, value)))
            with contextlib.suppress(tfshards.Error):
                str(tfshards.inspect(out)), str(tfshards.head(out))
            with contextlib.suppress(tfshards.Error):
                found = everything_read(out)
                # Without a checksum, nothing shows an edit that fits the data.
                assert found == expected or "checksum" not in content, f"{place} = {value}"


def test_a_manifest_that_fails_its_checksum_is_refused_until_it_is_replaced(out, tmp_path):
    def write(**options):
        return tfshards.import_tokens(file, out, dtype="uint32", workers=1, **options)

    np.array([5, 100_000, 7], "<u4").tofile(file := tmp_path / "ids.bin")
    (out / "manifest.json").write_text(json.dumps(write().manifest | {"vocab_size": 50_000}))
    for use in (
        tfshards.open,
        tfshards.head,
        tfshards.read,
        functools.partial(tfshards.numpy.eval_batches, **SIZES),
        functools.partial(tfshards.Plan, seed=0, **SIZES),
        functools.partial(tfshards.reshard, out_dir=tmp_path / "copy"),
        functools.partial(tfshards.export, out_dir=tmp_path / "copy", to="npy"),
        lambda _: write(),
        lambda _: write(append=True),
    ):
        with pytest.raises(tfshards.DatasetError, match=r"fails its checksum.*--overwrite"):
            use(out)
    with pytest.raises(tfshards.DatasetError, match=r"(?s)1 damaged file.*fails its checksum"):
        tfshards.verify(out)
    assert write(overwrite=True).tokens().tolist() == [5, 100_000, 7]


@pytest.mark.parametrize("name", ["tokens-list", "rows-bytes", "adopted"])
def test_an_edited_recipe_stops_no_command(name, tmp_path, out):
    shutil.copytree(RELEASED / name, out)
    content, rng = json.loads((out / "manifest.json").read_text()), random.Random(1)
    places = [place for place in edits(content) if place[0] in ("recipe", "files", "tokenizer")]
    for place in places:
        for value in [..., *rng.sample(VALUES, 3)]:
            (out / "manifest.json").write_text(json.dumps(edited(content, place, value)))
            with pytest.raises(tfshards.DatasetError):
                tfshards.import_tokens(__file__, out, dtype="uint8")
            with contextlib.suppress(tfshards.Error):
                tfshards.inspect(out, html=tmp_path / "page.html"), tfshards.verify(out, quick=True)


def test_a_damaged_index_is_noticed_or_harmless(out):
    token_dataset(out, np.arange(300), [0, 50, 170], 200, 16)
    expected, path, rng = everything_read(out), out / "index-00000.bin", random.Random(0)
    whole = path.read_bytes()
    for _ in range(150):
        start, changed = rng.randrange(len(whole)), bytearray(whole)
        changed[start : start + rng.choice([1, 1, 8, 99])] = rng.randbytes(rng.choice([0, 1, 1, 8]))
        path.write_bytes(changed)
        with contextlib.suppress(tfshards.DatasetError):
            assert everything_read(out) == expected
        if changed != whole:
            with pytest.raises(tfshards.DatasetError, match="index-00000"):
                tfshards.verify(out)


def test_an_edited_plan_loads_or_is_refused(tmp_path):
    a, b = (token_dataset(tmp_path / name, np.arange(400 + len(name))) for name in ("a", "bb"))
    plan = tfshards.Plan(a, global_batch_size=4, seq_len=4, max_seq_len=8, seed=0)
    plan.change(5, source={a: 1, b: 2}, seq_len=8).skip(7, 2).save(path := tmp_path / "plan.json")
    content, rng, loaded = json.loads(path.read_text()), random.Random(0), 0
    for place in edits(content):
        for value in [..., *rng.sample(VALUES, 6)]:
            path.write_text(json.dumps(edited(content, place, value)))
            with contextlib.suppress(tfshards.Error):
                examples = tfshards.Plan.load(path).examples(9)
                assert all(0 <= each.start < each.stop <= 402 for each in examples)
                loaded += 1
    assert loaded


def test_an_adopted_shard_that_is_replaced_under_reshard(tmp_path):
    class Replacing(MemoryFileSystem):
        """A store that replaces the shard when the job opens its first part there."""

        protocol, cachable = "replacing", False

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("replacing://"))

        def _open(self, path, mode="rb", **options):
            if "w" in mode and not path.endswith(".json") and new.exists():
                new.replace(shard)
            return super()._open(path, mode, **options)

    fsspec.register_implementation("replacing", Replacing, clobber=True)
    first, other = (tfshards.write([{"n": n}], tmp_path / str(n)) for n in (1, 2))
    shard = shutil.copy(first.files[0], tmp_path / "a.tfrecord")
    adopted = tfshards.adopt(shard, tmp_path / "adopted")
    new = shutil.copy(other.files[0], tmp_path / "new")
    with pytest.raises(tfshards.InputError, match=r"a\.tfrecord changed"):
        tfshards.reshard(adopted, "replacing://copy", workers=1)


def test_other_tasks_do_not_replace_a_released_dataset(out):
    def write(first):
        return tfshards.write_tasks(lambda n: [{"n": first + n}], range(2), out, workers=1)

    write(0)
    content = json.loads((out / "manifest.json").read_text())
    options = content["recipe"]["options"]
    content["recipe"]["options"] = {k.replace("_hint", "_sha256"): options[k] for k in options}
    (out / "manifest.json").write_text(json.dumps(content))
    with pytest.raises(tfshards.DatasetError, match="--overwrite"):
        write(5)
    assert list(tfshards.open(out)) == [{"n": 0}, {"n": 1}]


def test_inputs_in_memory_are_not_taken_for_changed(out):
    fsspec.filesystem("memory").pipe("/unchanged/ids.bin", bytes([1, 2, 3]))
    data = tfshards.import_tokens("memory://unchanged", out, dtype="uint8", workers=1)
    assert data.tokens().tolist() == [1, 2, 3]
