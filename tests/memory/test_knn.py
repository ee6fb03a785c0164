"""`build_knn` and `load_knn`, against a search by brute force in numpy."""

import json
import shutil
import subprocess
import sys

import faiss
import numpy as np
import pytest

import tfshards
from tfshards import memory

ROWS, WIDTH, UNUSABLE = 900, 8, [0, 17, 450, 899]
RNG = np.random.default_rng(0)
KEYS, QUERIES = (RNG.standard_normal((n, WIDTH), np.float32) for n in (ROWS, 25))
KEYS[[0, 17, 899]], KEYS[450, 3] = 0, np.inf
USABLE = np.setdiff1d(np.arange(ROWS), UNUSABLE)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("tfshards._memory.knn_keys._BLOCK_ROWS", 200)
    faiss.omp_set_num_threads(1)


def write(path, numbers=range(ROWS), keys=KEYS, **options):
    rows = (
        {
            "keys": keys[n],
            "vals": [7 * n],
            "odd": n % 2 == 1,
            "name": f"row {n}",
            "ids": np.arange(n % 3),
        }
        for n in numbers
    )
    return tfshards.write(rows, path, workers=1, **options)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write(tmp_path_factory.mktemp("store"), num_shards=3)


def assert_exact(knn, among=USABLE, metric="l2", keys=KEYS):
    near = keys[among].astype(float)
    scores = ((QUERIES[:, None] - near) ** 2).sum(2) if metric == "l2" else QUERIES @ near.T
    order = np.argsort(scores if metric == "l2" else -scores, 1)[:, :5]
    found = knn.search(QUERIES, 5, ["vals", "name", "odd"])
    assert list(found) == ["distances", "numbers", "vals", "name", "odd"]
    assert knn.index.ntotal == len(among)
    assert found["numbers"].tolist() == (numbers := among[order]).tolist()
    np.testing.assert_allclose(found["distances"], np.take_along_axis(scores, order, 1), 1e-4)
    assert found["vals"].tolist() == (7 * numbers[..., None]).tolist()
    assert found["odd"].tolist() == (numbers % 2 == 1).tolist()
    assert found["name"].tolist() == [[b"row %d" % n for n in each] for each in numbers]


@pytest.mark.parametrize("metric", ["l2", "ip"])
@pytest.mark.parametrize("factory", ["auto", "IVF4,Flat", "Pad16,IVF4,Flat", "IVF4,Flat,RFlat"])
def test_it_finds_what_brute_force_finds(store, out, factory, metric):
    assert_exact(memory.build_knn(store, out, factory=factory, metric=metric), metric=metric)
    assert_exact(knn := memory.load_knn(out), metric=metric)
    plain = faiss.read_index(f"{out}/index.faiss").search(QUERIES, 5)[1]
    assert plain.tolist() == knn.search(QUERIES, 5)["numbers"].tolist()


def test_rows_that_are_left_out_are_counted(store, out, messages):
    memory.build_knn(store, out, factory="IVF4,Flat")
    assert 'leaves out 3 rows whose "keys" is empty or all zeros' in "".join(messages)
    assert 'leaves out 1 row whose "keys" holds NaN or infinity' in "".join(messages)


@pytest.mark.parametrize(("metric", "far"), [("l2", np.inf), ("ip", -np.inf)])
def test_missing_neighbours_are_padding(store, out, metric, far):
    knn = memory.build_knn(store.select(numbers=[0, 5, 898]), out, metric=metric)
    found = knn.search(KEYS[5].tolist(), 4, ["vals", "name", "ids"])
    assert found["numbers"].tolist() == [5, 898, -1, -1]
    assert found["distances"][2:].tolist() == [far, far]
    assert found["vals"].tolist() == [[35], [6286], [0], [0]]
    assert found["name"].tolist() == [b"row 5", b"row 898", b"", b""]
    assert [each.tolist() for each in found["ids"]] == [[0, 1], [0], [], []]


def test_no_queries_give_empty_results(tmp_path, out):
    rows = ({"keys": key} for key in KEYS[USABLE].repeat(12, 0))
    knn = memory.build_knn(tfshards.write(rows, tmp_path / "a", workers=1), out)
    faiss.omp_set_num_threads(2)  # With many keys, FAISS then divides by the number of queries.
    found = knn.search(np.zeros((0, 2, WIDTH)), 3, "keys")
    assert [each.shape for each in found.values()] == [(0, 2, 3), (0, 2, 3), (0, 2, 3, WIDTH)]


@pytest.mark.parametrize("factory", ["auto", "IVF4,Flat"])
@pytest.mark.parametrize("step", [1, 3])
def test_it_goes_on_after_an_append(tmp_path, out, factory, step, messages):
    def build(data):
        some = data.select(numbers=range(1, len(data), step))
        return memory.build_knn(some if step > 1 else data, out, factory=factory)

    among = USABLE[USABLE % step == 1 % step]
    build(first := write(tmp_path / "a", range(500)))
    grown = write(tmp_path / "a", range(500, ROWS), append=True)
    assert_exact(memory.load_knn(out), among[among < 500])
    assert "has gained 400 rows" in "".join(messages)
    with open(first.files[0], "r+b") as file:  # Reading the old rows again would now fail.
        content = file.read()
        file.seek(0)
        file.write(bytes(len(content)))
        file.flush()
        build(grown)
        file.seek(0)
        file.write(content)
    assert_exact(memory.load_knn(out), among)
    assert_exact(build(grown), among)


def test_auto_trains_on_a_seeded_sample_once_the_store_is_large(tmp_path, monkeypatch):
    for name, size in {"_EXACT_ROWS": 500, "_LEAST_SAMPLE": 300, "_SAMPLE_PER_LIST": 1}.items():
        monkeypatch.setattr(f"tfshards._memory.knn_building.{name}", size)
    assert memory.build_knn(write(tmp_path / "a", range(500)), tmp_path / "0").factory == "Flat"
    data, files = write(tmp_path / "a", range(500, ROWS), append=True), []
    for folder, seed in enumerate([0, 0, 1]):
        knn = memory.build_knn(data, tmp_path / str(folder), seed=seed)
        assert knn.factory == "IVF32,SQ8"
        found = knn.search(KEYS[USABLE], 1, "vals")["vals"]
        assert found.ravel().tolist() == (7 * USABLE).tolist()
        files.append((tmp_path / f"{folder}/index.faiss").read_bytes())
    assert files[0] == files[1] != files[2]
    mostly_unfilled = write(tmp_path / "b", keys=np.where(np.arange(ROWS)[:, None] < 20, KEYS, 0))
    assert_exact(memory.build_knn(mostly_unfilled, tmp_path / "3"), USABLE[USABLE < 20])


@pytest.mark.parametrize("shift", [0, 20])
def test_auto_trains_again_only_for_keys_of_a_new_kind(tmp_path, out, monkeypatch, messages, shift):
    monkeypatch.setattr("tfshards._memory.knn_building._EXACT_ROWS", 500)
    monkeypatch.setattr("tfshards._memory.knn_building._LEAST_SAMPLE", 900)
    keys = KEYS + np.float32(shift) * (np.arange(ROWS)[:, None] >= 850)
    memory.build_knn(write(tmp_path / "a", range(850), keys), out)
    knn = memory.build_knn(write(tmp_path / "a", range(850, ROWS), keys, append=True), out)
    assert knn.search(keys[850:899], 1)["numbers"].ravel().tolist() == list(range(850, 899))
    assert ("built afresh" in "".join(messages)) == bool(shift)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_keys_of_other_dtypes_and_with_a_free_axis(tmp_path, out, dtype):
    keys = [each if each.any() else each[:0] for each in KEYS[:100]]
    schema = {"keys": (dtype, [-1]), "vals": ("int32", [1]), "odd": "bool", "name": "string"}
    data = write(tmp_path / "a", range(100), keys, schema=schema)
    stored = [row["keys"].astype(float) if len(row["keys"]) else np.zeros(WIDTH) for row in data]
    assert_exact(memory.build_knn(data, out), USABLE[USABLE < 100], keys=np.array(stored))


def test_it_is_refused_for_another_dataset(tmp_path, store):
    memory.build_knn(write(tmp_path / "a/data", range(50)), tmp_path / "a/knn")
    out = (tmp_path / "a").rename(tmp_path / "b") / "knn"
    assert_exact(memory.load_knn(out), USABLE[USABLE < 50])
    moved = (tmp_path / "b/data").rename(tmp_path / "moved")
    with pytest.raises(tfshards.DatasetError, match=r"The dataset of the index .* is not at"):
        memory.load_knn(out)
    assert_exact(memory.load_knn(out, moved), USABLE[USABLE < 50])
    other = write(tmp_path / "b/data", range(50), KEYS + 1)
    with pytest.raises(tfshards.DatasetError, match="has been replaced since the index"):
        memory.load_knn(out)
    with pytest.raises(tfshards.DatasetError, match="has other content"):
        memory.load_knn(out, other)
    for data, options, message in [
        (other, {}, "of another dataset"),
        (moved, {"metric": "ip"}, "with metric='l2', and not 'ip'"),
        (moved, {"factory": "SQ8"}, "with factory='Flat'"),
        (tfshards.open(moved).select(numbers=range(1, 50)), {}, "of other rows"),
    ]:
        with pytest.raises(tfshards.DatasetError, match=f"{message}.* overwrite=True"):
            memory.build_knn(data, out, **options)
    memory.build_knn(store, out, overwrite=True)
    assert_exact(memory.load_knn(out))


def test_damaged_and_foreign_files(store, out, tmp_path):
    memory.build_knn(store, out)
    for name in ("index.faiss", "fields.bin", "knn.json"):
        path = shutil.copytree(out, tmp_path / name) / name
        path.write_bytes(path.read_bytes()[:-9])
        with pytest.raises(tfshards.DatasetError, match=f"{name} (is damaged|does not describe)"):
            memory.load_knn(path.parent)
    path.write_text(json.dumps(json.loads((out / "knn.json").read_text()) | {"runs": 2}))
    with pytest.raises(tfshards.DatasetError, match="fails its checksum"):
        memory.load_knn(path.parent)
    path.unlink()
    with pytest.raises(tfshards.DatasetError, match=r"has no knn\.json"):
        memory.load_knn(path.parent)
    with pytest.raises(tfshards.DatasetError, match=r"index\.faiss is in the way"):
        memory.build_knn(store, path.parent, overwrite=True)


@pytest.mark.parametrize(
    ("numbers", "options", "message"),
    [
        ([1], {"field": "key"}, "has no field 'key'. It has keys, "),
        ([1], {"field": "name"}, "is string. Name a field of real vectors"),
        ([3, 4, 5], {"field": "ids"}, 'row 5: "ids" has 2 values, but the first key has 1'),
        ([1], {"metric": "L1"}, "metric must be one of l2, ip"),
        ([1], {"factory": "IVF"}, "factory='IVF' from these keys: could not parse"),
        ([1], {"factory": "IVF4,Flat"}, r"keys: Number of training points \(1\)"),
        (UNUSABLE, {}, "has no key to index"),
        ([], {"factory": "IVF4,Flat"}, "has no key to index"),
    ],
)
def test_building_refuses(store, out, numbers, options, message):
    with pytest.raises(tfshards.Error, match=message):
        memory.build_knn(store.select(numbers=numbers), out, **options)
    assert not list(out.glob("*"))


def test_searching_refuses(store, out):
    knn = memory.build_knn(store, out)
    for arguments, message in [
        ((QUERIES.T, 1), r"must be 8, like the keys; got the shape \[8, 25\]"),
        ((KEYS, 1), r"must be finite; got inf at \[450, 3\]"),
        (("a text", 1), "must be an array of real numbers"),
        ((QUERIES, 0), "k must be a whole number"),
        ((QUERIES, 1, ["values"]), "has no field 'values'"),
    ]:
        with pytest.raises(tfshards.OptionError, match=message):
            knn.search(*arguments)


def test_an_index_in_a_store(store, cloud):
    memory.build_knn(store, "gs://bucket/knn", factory="IVF4,Flat")
    assert_exact(memory.load_knn("gs://bucket/knn"))


def test_it_needs_no_tensorflow_and_names_its_extra(store, out):
    script = """import sys; sys.modules.update(tensorflow=None, faiss=None)
from tfshards import memory; memory.build_knn(*sys.argv[1:])"""
    done = subprocess.run([sys.executable, "-c", script, store.path, out], capture_output=True)
    assert b"tfshards[knn]" in done.stderr
