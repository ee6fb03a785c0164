"""The disk cache, against a server on loopback that counts what it sends."""

import contextlib
import errno
import os
import pickle
import shutil
import sqlite3

import numpy as np
import pytest

import tfshards
from tests.support.cloud import GS, HF
from tests.support.crawl import crawl, pages
from tests.support.datasets import token_dataset, write_files
from tests.support.jobs import files_of
from tests.support.killed_readers import kill_readers, size_of

pytestmark = pytest.mark.slow
IDS = np.arange(2**20 + 1) % 50_000
SHARD = "tokens-00000.tfrecord"


def tokens(folder, ids):
    token_dataset(folder, ids, shard_tokens=2**18, record_tokens=2048, store_as="bytes")
    return files_of(folder)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    tokens(folder := tmp_path_factory.mktemp("local"), IDS)
    return folder


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TFSHARDS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def url(cloud, local, cache):
    cloud.put(files_of(local), "data")
    return f"{cloud.web}/data"


def epoch(path, reader=tfshards.numpy, **options):
    sizes = {"global_batch_size": 16, "seq_len": 512, "seed": 0, "epochs": 1}
    batches = reader.train_batches(path, **sizes | options)
    return np.array([batch["inputs"] for batch in batches]).tobytes()


def fetched(cloud, call, *arguments, **options):
    """Returns a call's result, and the share of the server's bytes that it fetched."""
    cloud.count_afresh()
    return call(*arguments, **options), cloud.sent / sum(map(len, cloud.objects.values()))


def is_served(cloud, url, local, **options):
    found, share = fetched(cloud, epoch, url, **options)
    assert found == epoch(local, **options)
    return share < 0.01


def first_ids(url, start=0):
    return tfshards.open(url).tokens(start, start + 100_000).tolist()


@pytest.mark.parametrize("store", ["gs", "hf", "http"])
def test_each_byte_is_fetched_once(store, cloud, url, local):
    url = {"gs": f"{GS}/data", "hf": f"{HF}/data", "http": url}[store]
    assert 0.24 < fetched(cloud, epoch, url, stride=4, offset=1)[1] < 0.35
    assert fetched(cloud, epoch, url, epochs=3)[1] < 0.9
    assert is_served(cloud, url, local, seed=1, global_batch_size=5, seq_len=300)
    found, share = fetched(cloud, first_ids, url, 250_000)
    assert found == IDS[250_000:350_000].tolist()
    assert share < 0.01


def test_any_range_comes_out_of_any_others(cloud, url, local):
    data, rng = tfshards.open(url), np.random.default_rng(0)
    starts, sizes = rng.integers(len(IDS), size=60), 2 ** rng.uniform(0, 18, 60)
    for _ in range(2):
        cloud.count_afresh()
        for start, size in zip(starts.tolist(), sizes.astype(int).tolist(), strict=True):
            stop = min(start + size, len(IDS))
            assert np.array_equal(data.tokens(start, stop), IDS[start:stop])
    assert not cloud.sent


def test_the_graph_uses_it_even_with_tensorflows_client(cloud, url, local, monkeypatch):
    monkeypatch.setattr("tfshards._data.shards.NativeReader", None)  # It would leave loopback.
    assert epoch(f"{GS}/data", tfshards, gcs_client="tensorflow") == epoch(local)
    assert is_served(cloud, f"{GS}/data", local)


def test_selections_origins_and_indexes_of_fields(cloud, cache, tmp_path):
    documents = crawl(tmp_path, pages(300), shard_tokens=5000, record_tokens=256)
    rows = [{"n": n, "label": n % 3} for n in range(90)]
    tfshards.write(rows, tmp_path / "rows", index_fields="label", workers=1)
    cloud.put(files_of(documents.path), "documents")
    cloud.put(files_of(tmp_path / "rows"), "rows")

    def answers(documents, rows):
        some = (data := tfshards.open(documents)).select("lang = 'en'")
        return epoch(some, seq_len=8), data.origin(77), list(tfshards.open(rows).where("label", 2))

    expected = answers(documents.path, tmp_path / "rows")
    for _ in range(2):
        assert answers(f"{cloud.web}/documents", f"{cloud.web}/rows") == expected
        cloud.refuse = lambda kind, name: kind == "read" and "manifest" not in name and (403, "No")


def test_selections_that_share_records_are_served_after_one_run(cloud, cache, tmp_path):
    cloud.put(files_of(crawl(tmp_path, pages(600), record_tokens=64).path), "data")
    parts = tfshards.open(f"{cloud.web}/data").split({"a": 8, "b": 2, "c": 1})
    plan = tfshards.Plan(list(parts.values()), global_batch_size=4, seq_len=16, seed=0)
    for _ in range(2):
        assert len(list(tfshards.numpy.train_batches(plan, stop_step=100))) == 100
        cloud.refuse = lambda kind, name: kind == "read" and "manifest" not in name and (403, "No")


@pytest.mark.parametrize("has_etags", [True, False])
def test_a_replacement_is_not_kept_as_the_old_content(has_etags, cloud, url, local, tmp_path):
    cloud.has_etags, data = has_etags, tfshards.open(url)
    data.tokens(0, 5)
    cloud.put(tokens(tmp_path / "other", IDS + 1), "data")
    with pytest.raises(tfshards.DatasetError, match="was replaced"):
        data.tokens(0, 100_000)
    assert first_ids(url) == (IDS[:100_000] + 1).tolist()
    cloud.put(files_of(local), "data")
    assert data.tokens(0, 100_000).tolist() == first_ids(url) == IDS[:100_000].tolist()


def test_a_manifest_that_is_uploaded_before_its_shards(cloud, url, tmp_path):
    other = tokens(tmp_path / "other", IDS + 1)
    cloud.objects["data/manifest.json"] = other["manifest.json"]
    first_ids(url)
    cloud.put(other, "data")
    assert first_ids(url) == (IDS[:100_000] + 1).tolist()


@pytest.mark.parametrize("has_etags", [True, False])
def test_an_adopted_file_that_is_replaced_and_put_back(has_etags, cloud, cache, tmp_path):
    for name, first in ("old", 1), ("new", 51):
        write_files(tmp_path / name, ({"n": np.array([first + n])} for n in range(50)), [50])
    tfshards.adopt(tmp_path / "old")
    cloud.has_etags, url = has_etags, f"{cloud.web}/data"
    cloud.put(files_of(tmp_path / "old"), "data")
    (data := tfshards.open(url))[0]
    cloud.put(files_of(tmp_path / "new"), "data")
    data[30]
    cloud.put(files_of(tmp_path / "old"), "data")
    assert list(tfshards.open(url)) == list(tfshards.open(tmp_path / "old"))
    assert bool(list(cache.rglob("*.pack"))) == has_etags


@pytest.mark.parametrize("fault", ["changed", "cut", "another index"])
def test_a_wrong_answer_is_not_kept(fault, cloud, url, local, tmp_path):
    cloud.has_etags, shard = False, cloud.objects[f"data/{SHARD}"]
    (data := tfshards.open(url)).tokens(2**18, 2**18 + 5)
    if fault == "another index":
        token_dataset(tmp_path / "other", IDS, shard_tokens=2**18, record_tokens=2048)
        cloud.put({"index-00000.bin": files_of(tmp_path / "other")["index-00000.bin"]}, "data")
    else:
        data.tokens(0, 5)
        rest = b"wrong" + shard[9005:] if fault == "changed" else b""
        cloud.put({SHARD: shard[:9000] + rest}, "data")
    with pytest.raises(tfshards.DatasetError, match=SHARD):
        data.tokens(0, 100_000)
    cloud.put(files_of(local), "data")
    assert data.tokens(0, 100_000).tolist() == first_ids(url) == IDS[:100_000].tolist()


def test_verify_reads_the_store(cloud, url):
    epoch(url)
    shard = cloud.objects[f"data/{SHARD}"]
    cloud.put({SHARD: shard[:9000] + b"wrong" + shard[9005:]}, "data")
    with pytest.raises(tfshards.DatasetError, match=SHARD):
        tfshards.verify(url)


@pytest.mark.parametrize("damage", ["packs", "cut", "index", "rows", "no index", "nothing left"])
def test_a_damaged_cache_mends_itself(damage, cloud, url, local, cache):
    epoch(url)
    (index,), packs = cache.rglob("*.sqlite"), list(cache.rglob("*.pack"))
    match damage:
        case "packs":
            for pack in packs:  # Every record is still sound, in the place of its neighbour.
                size = len(cloud.objects[f"data/{SHARD}"]) // 128
                pack.write_bytes(pack.read_bytes()[size:] + bytes(size))
        case "cut":
            for path in [index, *packs]:
                os.truncate(path, path.stat().st_size // 2)
        case "index":
            index.write_bytes(b"wrong" * 9999)
        case "rows":
            with contextlib.closing(sqlite3.connect(index)) as connection, connection:
                connection.execute("UPDATE pieces SET position = 'x', stop = 1e30")
        case "no index":
            index.unlink()
        case _:
            shutil.rmtree(cache)
    for seed in range(3):
        is_served(cloud, url, local, seed=seed)
    assert is_served(cloud, url, local)


def test_it_evicts_what_was_used_longest_ago_and_only_its_own(cloud, url, cache, monkeypatch):
    monkeypatch.setenv("TFSHARDS_CACHE_GB", "0.001")
    first_ids(url)
    (folder,) = cache.iterdir()
    own = [cache / "tfshards-1.pack", folder / "1.pack", folder / "notes.txt"]
    for path in own:
        path.write_text("mine")
    (folder / "tfshards.sqlite").write_text("wrong" * 99)
    for start in range(100_000, 1_000_000, 100_000):
        first_ids(url)
        first_ids(url, start)
        assert size_of(cache) <= 1e6
    shares = [fetched(cloud, first_ids, url, start)[1] for start in (0, 900_000, 300_000)]
    assert [share < 0.01 for share in shares] == [True, True, False]
    assert [path.read_text() for path in own] == ["mine"] * 3


def test_it_is_private_and_holds_no_secret(cloud, url, local, cache):
    (folder := cache / f"tfshards-cache-{os.getuid()}").mkdir(0o755, parents=True)
    epoch(url.replace("://", "://me:s3cret@"))
    assert not any(path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()])
    assert not any(b"s3cret" in content for content in files_of(cache).values())
    assert is_served(cloud, url, local)


@pytest.mark.parametrize("fault", ["link", "no folder", "locked"])
def test_an_unusable_cache_is_named_once(fault, url, local, cache, tmp_path, messages, monkeypatch):
    (folder := cache / f"tfshards-cache-{os.getuid()}").parent.mkdir()
    with contextlib.ExitStack() as stack:
        if fault == "link":
            (elsewhere := tmp_path / "elsewhere").mkdir()
            folder.symlink_to(elsewhere)
            stack.callback(elsewhere.rmdir)  # It stays empty.
        elif fault == "no folder":
            monkeypatch.setenv("TFSHARDS_CACHE_DIR", str(local / "manifest.json" / "cache"))
        else:
            monkeypatch.setattr("tfshards._storage.cache_folder._WAIT_SECONDS", 0.01)
            folder.mkdir()
            other = sqlite3.connect(folder / "tfshards.sqlite")
            stack.enter_context(contextlib.closing(other)).execute("BEGIN EXCLUSIVE")
        assert epoch(url) == epoch(local)
    assert sum("What it lacks is fetched" in each for each in messages) == 1


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_more_still_serves(code, cloud, url, local, monkeypatch):
    def refuse(path, _):
        found = errno.EEXIST if os.path.exists(path) else code
        raise OSError(found, os.strerror(found))

    epoch(url, stride=2, offset=0)
    monkeypatch.setattr("tfshards._storage.cache_folder._private", refuse)
    assert not is_served(cloud, url, local)
    assert is_served(cloud, url, local, stride=2, offset=0)


def test_a_forked_and_a_pickled_reader_share_it(cloud, url, local):
    (data := tfshards.open(url)).tokens(0, 5)
    if not (child := os.fork()):
        try:
            os._exit(data.tokens().tolist() != IDS.tolist())
        finally:
            os._exit(1)
    assert not os.waitpid(child, 0)[1]
    assert is_served(cloud, pickle.loads(pickle.dumps(data)), local)


def test_killed_readers_leave_it_sound(url, local, monkeypatch):
    monkeypatch.setenv("TFSHARDS_CACHE_GB", "0.001")
    assert kill_readers(url, local, processes=3, kills=10, seconds=0.1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("TFSHARDS_CACHE_GB", each) for each in ("10GB", "0", "-1", "nan", "inf", "1,5")),
        *(("TFSHARDS_CACHE_DIR", each) for each in ("s3://bucket/cache", __file__)),
    ],
    ids=lambda value: value[-9:],
)
def test_a_bad_value_is_refused(name, value, url, local, monkeypatch):
    monkeypatch.setenv(name, value)
    for call in (epoch, first_ids):
        with pytest.raises(tfshards.OptionError, match=f"{name} must .*; got '{value}'"):
            call(url)
        call(local)


def test_a_size_with_no_folder_is_reported_once(url, local, monkeypatch, messages):
    monkeypatch.delenv("TFSHARDS_CACHE_DIR")
    monkeypatch.setenv("TFSHARDS_CACHE_GB", "7")
    expected = epoch(local)
    assert not any("TFSHARDS_CACHE" in each for each in messages)
    assert epoch(url) == expected
    assert sum("TFSHARDS_CACHE_DIR is not set" in each for each in messages) == 1
