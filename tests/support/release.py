"""What a release promises to keep: its names, flags, shard bytes and training orders.

Only public names are used. To record a new release, run
`python -m tests.support.release > new.json` and move that file to `tests/fixtures/release-N.json`.
It leaves out the shards and orders that an earlier record has. `tests/order/test_pinned.py` has the
orders of plans.
"""

import functools
import hashlib
import inspect
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import tensorflow as tf

import tfshards
from tests.support import chat, tables
from tests.support.datasets import write_files

RECORDS = {
    path.stem: json.loads(path.read_text())
    for path in sorted(Path(__file__).parents[1].glob("fixtures/release-*.json"))
}


def scrambled(count, limit):
    """Numbers that look random, and depend on no library's generator."""
    data = hashlib.shake_128(str(count).encode()).digest(4 * count)
    return np.frombuffer(data, "<u4") % limit


def repeated(data, times):
    """Lists a dataset's shards many times over, which makes it large at no cost."""
    path = Path(data.path, "manifest.json")
    manifest = json.loads(path.read_text())
    manifest.pop("checksum", None)
    manifest["shards"] *= times
    manifest |= {key: value * times for key, value in manifest.items() if key.startswith("num_")}
    path.write_text(json.dumps(manifest))
    return data.path


class Datasets:
    """Each is written on first use. Their shards' sizes are prime, so no two blocks look alike."""

    def __init__(self, folder):
        self.folder = Path(folder)

    @functools.cache  # noqa: B019
    def __getitem__(self, name):
        return getattr(self, name)(self.folder / name) if hasattr(self, name) else f"/no/{name}"

    def _tokens(self, path, count, times, dtype, limit, **options):
        ids = scrambled(count, limit).astype(dtype)
        ids[::701] = 0
        ids.tofile(file := path.with_suffix(".bin"))
        data = tfshards.import_tokens(file, path, dtype=dtype, eos_id=0, workers=1, **options)
        return repeated(data, times)

    def web(self, path):
        return self._tokens(path, 1_000_003, 2000, "uint16", 50_000, store_as="bytes")

    def code(self, path):
        return self._tokens(path, 500_009, 300, "uint32", 200_000)

    def books(self, path):
        return self._tokens(path, 300_007, 11, "uint16", 50_000, store_as="bytes")

    def _rows(self, path, rows, times, **options):
        return repeated(tfshards.write(rows, path, workers=1, **options), times)

    def narrow(self, path):
        return self._rows(path, ({"n": n} for n in range(10_007)), 700)

    def other(self, path):
        return self._rows(path, ({"n": -n} for n in range(5003)), 30)

    def wide(self, path):
        rows = ({"x": np.full(5000, n, np.float32)} for n in range(101))
        return self._rows(path, rows, 2000, store_as="bytes")

    def huge(self, path):
        rows = ({"x": np.full(200_000, n, np.float32)} for n in range(13))
        return self._rows(path, rows, 2000, store_as="bytes")

    def ragged(self, path):
        rows = ({"ids": np.arange(n, n + n % 1999), "name": f"row {n}"} for n in range(1009))
        return self._rows(path, rows, 1000)

    def _packed(self, path, each, width, times):
        path.mkdir()
        with tf.io.TFRecordWriter(str(path / "part.tfrecord")) as writer:
            for record in np.arange(23 * each).repeat(width).reshape(23, -1):
                feature = {"x": tf.train.Feature(int64_list={"value": record})}
                writer.write(tf.train.Example(features={"feature": feature}).SerializeToString())
        return repeated(tfshards.adopt(path, samples_per_example=each, workers=1), times)

    def packed(self, path):
        return self._packed(path, 128, 8, 1000)

    def packed_wide(self, path):
        return self._packed(path, 128, 512, 100)


def with_seed(batch, seed):
    return {**batch, "seed": seed}


def case(source, batch_size, stride, *, steps=3, start_step=100_003, **options):
    sizes = {"global_batch_size": batch_size, "stride": stride, "offset": stride * 2 // 3}
    return source, steps, {"seed": 7, "start_step": start_step, **sizes, **options}


ORDERS = {
    "tokens, 64 x 2,048": case("web", 64, 16, seq_len=2048, start_step=500, steps=40),
    "tokens, 256 x 1,000": case("web", 256, 32, seq_len=1000, segments=True),
    "tokens, 264 x 1,000": case("web", 264, 33, seq_len=1000),
    "tokens, 512 x 8,192": case("web", 512, 64, seq_len=8192, start_step=470, steps=12),
    "tokens, 4,096 x 128": case("web", 4096, 512, seq_len=128),
    "tokens, 64 x 32,768": case("web", 64, 32, seq_len=32_768),
    "tokens, 64 x 262,144": case("web", 64, 64, seq_len=262_144),
    "tokens, less than a block each": case("books", 128, 8, seq_len=512, steps=60),
    "narrow rows, 64": case("narrow", 64, 16),
    "narrow rows, 4,096": case("narrow", 4096, 128),
    "wide rows": case("wide", 128, 32),
    "huge rows": case("huge", 64, 64),
    "ragged rows": case("ragged", 256, 32),
    "packed rows": case("packed", 64, 16),
    "wide packed rows": case("packed_wide", 32, 32),
    "two sources": case({"web": 0.7, "code": 0.3}, 64, 8, seq_len=2048, steps=20),
    "a weight of 0": case(
        {"code": 1, "absent": 0, "web": 10, "books": 0.25}, 512, 32, seq_len=1024, steps=10
    ),
    "the end of a mixture": case(
        {"books": 2, "code": 3, "web": 5}, 64, 16, seq_len=2048, start_step=230, steps=99, epochs=2
    ),
    "a mixture of rows": case({"narrow": 1e-3, "other": 1}, 1024, 16, steps=30),
    "collate seeds": case("narrow", 64, 4, collate=with_seed),
    "collate seeds in groups": case("narrow", 64, 4, collate=with_seed, collate_size=4),
}


def order_digest(datasets, name):
    source, steps, options = ORDERS[name]
    if isinstance(source, dict):
        source = {datasets[each]: weight for each, weight in source.items()}
    else:
        source = datasets[source]
    digest = hashlib.sha256()
    for batch in tfshards.train_batches(source, **options).take(steps):
        for tensor in tf.nest.flatten(batch, expand_composites=True):
            values = tensor.numpy()
            digest.update(f"{values.dtype}{values.shape}".encode())
            digest.update(b"\0".join(values) if values.dtype == object else values.tobytes())
    return digest.hexdigest()[:16]


def _shuffled_array(folder, **options):
    np.save(folder / "x.npy", scrambled(600_000, 1000).reshape(-1, 6).astype(np.int16))
    return tfshards.import_memmap(f"x={folder}/x.npy", folder / "out", **options)


def _task_rows(task):
    return ({"n": task * 1000 + n, "name": f"née {n}", "x": n / 4} for n in range(1000))


def _documents(folder, **options):
    scrambled(300_000, 300).astype(np.uint16).tofile(file := folder / "ids.bin")
    data = tfshards.import_tokens(file, folder / "ids", dtype="uint16", eos_id=0, workers=1)
    return tfshards.reshard(data, folder / "out", shard_tokens=100_000, **options)


def _text(folder):
    texts = (f"Document {n} says née, 你好 and {n * n}." for n in range(3000))
    return tfshards.tokenize(texts, folder / "out", tokenizer="gpt2", workers=1)


def _chat(folder):
    talks = [chat.talk(f"What is {n}?", "It is " + "née " * (n * n % 23)) for n in range(500)]
    return chat.chat_dataset(folder, talks)


def _table(folder):
    lines = "".join(f'{n},"née, {n * n}",{n / 8}\n' for n in range(3000))
    (file := folder / "a.csv").write_text(f"n,text,x\n{lines}", "utf-8")
    return tfshards.import_table(
        file, folder / "out", holdout=0.2, holdout_key="all", seed=3, workers=1
    )


def _large_tables(folder):
    """Each file is several tasks, or is a stream that ends one."""
    rows = [(n, f"née {n} " + "word " * (n % 80)) for n in range(45_000)]
    (folder / "a.jsonl").write_text(
        "".join(json.dumps({"n": n, "text": t}) + "\n" for n, t in rows)
    )
    (folder / "b.csv").write_text("n,text\n" + "".join(f"{n},{t}.\n" for n, t in rows), "utf-8")
    (folder / "c.csv").write_text("n,text\n1,last\n")
    return tfshards.import_table(folder / "*.*", folder / "out", seed=3, workers=1)


def _many_files(folder):
    for n in range(1100):
        (label := folder / "in" / f"label {n % 3}").mkdir(parents=True, exist_ok=True)
        (label / f"{n}.jpg").write_bytes(b"\xff%d" % n)
    return tfshards.import_files(folder / "in", folder / "out", holdout=0.2, seed=3, workers=1)


def _tars(folder):
    for name in "ab":
        members = {f"{name}{n}.bin": scrambled(50_000 + n, 2**31).tobytes() for n in range(25)}
        (folder / f"{name}.tar").write_bytes(tables.as_tar(members))
    return tfshards.import_files(folder / "*.tar", folder / "out", seed=3, workers=1)


def _hdf5_files(folder):
    for name, rows in [("a", 700), ("b", 301)]:
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file["x"] = scrambled(3 * rows, 1000).reshape(-1, 3)
    return tfshards.import_hdf5(folder, folder / "out", seed=3, num_shards=2, workers=1)


def _datastores(folder):
    for n in range(3):
        scrambled(400 + 2 * n, 3).astype("f4").tofile(folder / f"d.subset.{n}_keys.npy")
        np.arange(200 + n).tofile(folder / f"d.subset.{n}_vals.npy")
    options = {"preset": "fp32", "drop_unfilled": True, "seed": 3, "workers": 1}
    return tfshards.import_datastore(folder / "d", folder / "out", **options)


def _two_chats(folder):
    talks = [chat.talk(f"What is {n}?", "née " * (n * n % 23 + 1)) for n in range(300)]
    return [chat.chat_dataset(folder, talks[n::2], f"chat{n}") for n in range(2)]


def _two_row_datasets(folder):
    return [tfshards.write(_task_rows(n), folder / f"rows{n}", workers=1) for n in range(2)]


def _two_record_files(folder):
    write_files(folder / "in", [{"n": n} for n in range(500)], [300, 200])
    return folder / "in"


def _copied(command, inputs, **options):
    return lambda folder: command(inputs(folder), folder / "out", seed=3, workers=1, **options)


WRITERS = {
    "shuffled tables in several tasks": _large_tables,
    "shuffled labelled files in several tasks": _many_files,
    "shuffled tars": _tars,
    "shuffled HDF5 files": _hdf5_files,
    "shuffled datastores": _datastores,
    "shuffled conversations of two datasets": _copied(tfshards.reshard, _two_chats),
    "packs of two datasets": _copied(tfshards.pack, _two_chats, seq_len=100, too_long="split"),
    "shuffled rows of two datasets": _copied(tfshards.reshard, _two_row_datasets),
    "shuffled TFRecord files": _copied(tfshards.reshard, _two_record_files),
    "conversations": _chat,
    "packs": lambda folder: tfshards.pack(_chat(folder), folder / "out", seq_len=400, workers=1),
    "a shuffled split of a table": _table,
    "text": _text,
    "documents": functools.partial(_documents, store_as="bytes", workers=1),
    "shuffled documents": functools.partial(_documents, seed=3, workers=1),
    "shuffled rows": functools.partial(_shuffled_array, seed=3, num_shards=3, workers=1),
    "shuffled tasks": lambda folder: tfshards.write_tasks(
        _task_rows, range(5), folder / "out", seed=3, store_as="bytes", workers=1
    ),
}


def shards_digest(folder, name):
    data, digest = WRITERS[name](folder), hashlib.sha256()
    for shard in data.manifest["shards"]:
        for file in (shard["name"], shard["index"]):
            digest.update(file.encode() + Path(data.path, file).read_bytes())
    return digest.hexdigest()[:16]


def parameters(function):
    """Lists `[name, kind, default]`. A parameter that is required has no third item."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # An exception.
        return []
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [repr(each.default)])]
        for each in found
        if each.kind is not each.VAR_KEYWORD
    ]


def public_names():
    found = {}
    for module in (tfshards, tfshards.memory, tfshards.numpy):
        for name in module.__all__:
            members = {f"{module.__name__}.{name}": (value := getattr(module, name))}
            if isinstance(value, type) and not issubclass(value, Exception):
                public = (each for each in dir(value) if not each.startswith("_"))
                members |= {f"{name}.{each}": getattr(value, each) for each in public}
            found |= {key: parameters(v) if callable(v) else [] for key, v in members.items()}
    # Users get these two from tfshards, and never build them.
    return found | {"tfshards.Dataset": [], "tfshards.Selection": []}


def help_of(*command):
    arguments = [sys.executable, "-m", "tfshards", *command, "--help"]
    return subprocess.check_output(arguments, text=True, cwd=tempfile.gettempdir())


@functools.cache
def flags_of(command):
    """Lists each flag as the help shows it, with its default."""
    return re.findall(r"(?m)^  (--\S+)", help_of(command))


def record(folder):
    datasets, commands = Datasets(folder), re.findall(r"(?m)^  ([a-z][\w-]+) ", help_of())
    known = {name for each in RECORDS.values() for name in (*each["shards"], *each["orders"])}
    return {
        "names": public_names(),
        "flags": {command: flags_of(command) for command in commands},
        "shards": {
            name: shards_digest(Path(tempfile.mkdtemp(dir=folder)), name)
            for name in WRITERS
            if name not in known
        },
        "orders": {name: order_digest(datasets, name) for name in ORDERS if name not in known},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sections = (
            f' "{title}": {{\n'
            + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in part.items())
            + "\n }"
            for title, part in record(scratch).items()
        )
        print("{\n" + ",\n".join(sections) + "\n}")
