"""Google Cloud Storage, the hub and plain HTTP, as a server on loopback gives them."""

import gzip
import json
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

import tfshards
from tests.support import jobs
from tests.support.cloud import GS, HF
from tests.support.datasets import listed, token_dataset
from tests.support.jobs import complete, files_of
from tests.support.text import documents_of, gpt2_documents

pytestmark = pytest.mark.slow
SIZES = {"global_batch_size": 16, "seq_len": 2048, "seed": 0}
GCS = "gcs://bucket"
LINES = b'{"text": "one"}\n{"text": "two"}\n'


def root(cloud, store):
    return {"gs": GS, "gcs": GCS, "hf": HF, "http": cloud.web}[store]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """The folder and the files of 32 MB of tokens."""
    ids, folder = np.arange(2**24 + 1, dtype=np.int32) % 50_000, tmp_path_factory.mktemp("large")
    token_dataset(folder, ids, shard_tokens=2**22, record_tokens=8192, store_as="bytes")
    return folder, files_of(folder)


@pytest.fixture
def rows(cloud, tmp_path):
    """A small dataset, which the server has as `rows`."""
    values = [{"n": n, "label": n % 3} for n in range(90)]
    data = tfshards.write(values, tmp_path / "rows", num_shards=3, index_fields="label", workers=1)
    cloud.put(files_of(data.path), "rows")
    return data


def plain(batches):
    return [{name: np.asarray(values).tolist() for name, values in b.items()} for b in batches]


def test_workers_write_to_gs_and_a_killed_job_resumes(cloud, tmp_path):
    command, inputs, *flags = jobs.job("tokenize", tmp_path)
    cloud.put(files_of(inputs), "in")
    remote, out = [command, f"{GS}/in/*.txt", *flags], f"{GS}/out"
    with jobs.Running(remote, out) as running:
        running.wait_for("receipts", 8)
    assert "Resuming" in complete(remote, out)
    complete([command, inputs, *flags], tmp_path / "local")
    local, found = files_of(tmp_path / "local"), cloud.files_of("out")
    assert found == local | {"manifest.json": found["manifest.json"]}
    assert "nothing to do" in complete(remote, out)
    complete(remote, out, "--overwrite", "--store_as=bytes")
    tfshards.verify(out)
    assert not cloud.requests["grpc"]


def test_a_process_that_has_read_gs_can_fork_a_reader(cloud, rows):
    program = f"""
import gc, multiprocessing, tfshards
batches = tfshards.numpy.train_batches("{GS}/rows", global_batch_size=9, seed=0, epochs=1)
def total():
    gc.collect()
    print(sum(batch["n"].sum() for batch in batches), flush=True)
total()
(child := multiprocessing.get_context("fork").Process(target=total)).start()
child.join()
total()
assert child.exitcode == 0
"""
    output = subprocess.check_output([sys.executable, "-c", program], timeout=120)
    assert output.split() == [b"4005"] * 3
    assert not cloud.requests["grpc"]


@pytest.mark.parametrize("store", ["gs", "hf", "http"])
def test_every_reader_gives_what_it_gives_locally(store, cloud, rows):
    path, size = f"{root(cloud, store)}/rows", {"global_batch_size": 8}
    training = plain(tfshards.numpy.train_batches(rows, seed=1, epochs=1, **size))
    for module in (tfshards, tfshards.numpy):
        assert plain(module.train_batches(path, seed=1, epochs=1, **size)) == training
    evaluation = plain(tfshards.numpy.eval_batches(rows, **size))
    assert listed(tfshards.eval_batches(path, **size)) == evaluation
    assert listed(tfshards.read(path, stride=2, offset=1)) == rows[45:]
    assert listed(tfshards.read(f"{path}/*.tfrecord")) == list(rows)
    assert list(tfshards.open(path).where("label", 2)) == rows[2::3]
    assert tfshards.verify(path) == tfshards.verify(rows).replace(rows.path, path)


@pytest.mark.parametrize(
    ("store", "module"), [("gs", tfshards), ("gs", tfshards.numpy), ("hf", tfshards)]
)
def test_a_plan_fetches_little_more_than_its_share(store, module, cloud, large):
    folder, files = large
    cloud.put(files, "large")

    def batches(reader, path):
        return reader.train_batches(tfshards.Plan(path, **SIZES), stride=8, offset=3, epochs=1)

    found = [np.array(batch["inputs"]) for batch in batches(module, f"{root(cloud, store)}/large")]
    assert np.array_equal(found, [batch["inputs"] for batch in batches(tfshards.numpy, folder)])
    assert 0.99 < cloud.sent / (sum(map(len, files.values())) / 8) < 1.3
    assert cloud.requests.total() < 50


@pytest.mark.parametrize("store", ["gs", "hf", "http"])
def test_inputs_come_from_files_folders_and_globs(store, cloud, tmp_path):
    cloud.put({"a.jsonl": LINES, "b.jsonl.gz": gzip.compress(LINES)}, "in")
    for number, (name, copies) in enumerate([("in/a.jsonl", 1), ("in/*.jsonl*", 2)]):
        data = tfshards.tokenize(f"{root(cloud, store)}/{name}", tmp_path / str(number), workers=1)
        assert documents_of(data) == gpt2_documents(["one", "two"] * copies)


@pytest.mark.parametrize("store", ["gs", "hf", "http"])
@pytest.mark.parametrize("name", ["in/a.jsonl", "in/*.jsonl"])
def test_a_changed_input_is_not_taken_for_finished(store, name, cloud, messages, out):
    cloud.objects["in/a.jsonl"], url = LINES, f"{root(cloud, store)}/{name}"
    for _ in range(2):
        tfshards.tokenize(url, out, workers=1)
    assert "nothing to do" in messages[-1]
    cloud.objects["in/a.jsonl"] = LINES.replace(b"one", b"six")
    with pytest.raises(tfshards.DatasetError, match=r"a\.jsonl was modified"):
        tfshards.tokenize(url, out, workers=1)


def test_an_input_with_no_stamp_is_read_again(cloud, out):
    cloud.has_etags = False
    for word in ("one", "six"):
        cloud.objects["a.txt"] = word.encode()
        data = tfshards.tokenize(f"{cloud.web}/a.txt", out, workers=1)
        assert documents_of(data) == gpt2_documents([word])


@pytest.mark.parametrize("name", ["in/a.jsonl", "in"])
def test_an_object_that_the_store_decompresses_is_refused(name, cloud, out):
    cloud.objects["in/a.jsonl"], cloud.gzipped = gzip.compress(LINES * 99), {"in/a.jsonl"}
    with pytest.raises(tfshards.InputError, match=r"a\.jsonl has Content-Encoding: gzip"):
        tfshards.tokenize(f"{GS}/{name}", out)


def test_a_signed_link_has_its_files_format_and_keeps_its_secret(cloud, run, tmp_path, out):
    cloud.objects["a.jsonl"], link = LINES, f"{cloud.web}/a.jsonl?download=true&sig=s3cr%2Ft/"
    outputs = [run("tokenize", link, f"--out_dir={out}")]
    assert documents_of(tfshards.open(out)) == gpt2_documents(["one", "two"])
    outputs.append(run("tokenize", link.replace("s3cr", "s3cr2"), f"--out_dir={out}"))
    assert "nothing to do" in outputs[-1].stderr
    cloud.objects["a.jsonl"] += b"{"
    outputs.append(run("tokenize", link, "--out_dir=skipped", "--bad_rows=skip"))
    outputs.append(run("tokenize", link, "--out_dir=failed", code=1))
    assert "a.jsonl, line 3" in outputs[-1].stderr
    cloud.refuse = lambda *_: (403, "Expired.")
    outputs.append(run("tokenize", link, "--out_dir=denied", code=1))
    assert "access is denied (HTTP 403)" in outputs[-1].stderr
    assert not any("s3cr" in each.stdout + each.stderr for each in outputs)
    assert not any(b"s3cr" in content for content in files_of(tmp_path).values())


@pytest.mark.parametrize("store", ["gs", "http"])
def test_a_dataset_that_cannot_be_listed_is_whole(store, cloud, rows, tmp_path):
    cloud.refuse = lambda kind, _: kind == "list" and (403, "No storage.objects.list access.")
    path = f"{root(cloud, store)}/rows"
    tfshards.verify(path)
    assert len(list(tfshards.numpy.eval_batches(path, global_batch_size=9))) == 10
    assert list(tfshards.reshard(path, tmp_path / "copy", workers=1)) == list(rows)


@pytest.mark.parametrize(
    ("store", "refusal", "message"),
    [
        ("http", (403, "No."), r"access is denied \(HTTP 403\)"),
        ("hf", (403, "No."), r"access is denied \(HTTP 403"),
        ("gs", (403, "No storage.objects.get access."), r"No storage\.objects\.get access"),
        ("gs", (400, "It is a requester pays bucket."), "FSSPEC_GS=.*requester_pays"),
    ],
)
def test_a_refusal_is_named_and_not_waited_for(store, refusal, message, cloud, rows, messages, out):
    cloud.refuse, path = lambda *_: refusal, f"{root(cloud, store)}/rows"
    for call in (lambda: tfshards.verify(path), lambda: tfshards.tokenize(f"{path}/a.txt", out)):
        with pytest.raises(tfshards.StorageError, match=message):
            call()
    assert not any("Trying again" in each for each in messages)


@pytest.fixture
def short_sleeps(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.02)))


def test_readers_and_writers_ride_out_an_outage(cloud, rows, messages, short_sleeps, out):
    cloud.objects["a.jsonl"], failures, lock = LINES, {}, threading.Lock()

    def refuse(*request):
        with lock:
            failures[request] = failures.get(request, 0) + 1
            return failures[request] % 4 and (503, "Try later.")

    cloud.refuse, options = refuse, {"global_batch_size": 9, "seed": 0, "epochs": 1}
    expected = plain(tfshards.numpy.train_batches(rows, **options))
    for module in (tfshards, tfshards.numpy):
        assert plain(module.train_batches(f"{cloud.web}/rows", **options)) == expected
    data = tfshards.tokenize(f"{cloud.web}/a.jsonl", out, workers=1)
    assert documents_of(data) == gpt2_documents(["one", "two"])
    assert any("Trying again for up to 330 s" in each for each in messages)


def test_a_long_outage_ends_in_one_sentence(cloud, rows, short_sleeps, monkeypatch):
    monkeypatch.setenv("TFSHARDS_RETRY_SECONDS", "0.2")
    options = {"global_batch_size": 9, "seed": 0, "epochs": 1}
    readers = [m.train_batches(f"{cloud.web}/rows", **options) for m in (tfshards, tfshards.numpy)]
    cloud.refuse, start = lambda *_: (503, "Try later."), time.monotonic()
    for reader in readers:
        with pytest.raises((tfshards.StorageError, tf.errors.OpError), match="503") as caught:
            list(reader)
        assert len(str(caught.value)) < 900
        assert "Traceback" not in str(caught.value)
    assert time.monotonic() - start > 0.2


def test_the_manifest_of_a_hub_input_names_no_server(cloud, out):
    cloud.objects["a.jsonl"] = LINES
    tfshards.tokenize(f"{HF}/a.jsonl", out, workers=2)
    (file,) = json.loads((out / "manifest.json").read_text())["recipe"]["inputs"]["files"]
    assert (file["url"], file["size"], len(file["stamp"])) == (f"{HF}/a.jsonl", len(LINES), 40)


def test_a_web_folder_is_not_its_index_page(cloud, out):
    cloud.put({"a.jsonl": LINES, "b.jsonl": LINES}, "site")
    data = tfshards.tokenize(f"{cloud.web}/site/", out, workers=1)
    assert documents_of(data) == gpt2_documents(["one", "two"] * 2)


def test_a_link_to_token_ids_keeps_its_query(cloud, out):
    cloud.put({"ids.bin": bytes([1, 0, 2, 0])}, "site")
    cloud.refuse = lambda kind, name: None if name.endswith(".bin") else (403, "Not signed")
    data = tfshards.import_tokens(f"{cloud.web}/site/ids.bin?sig=1", out, dtype="uint16", workers=1)
    assert data.tokens().tolist() == [1, 2]


def test_a_password_stays_out_of_results_and_plans(cloud, rows, tmp_path):
    url = f"{cloud.web}/rows".replace("://", "://me:secret@")
    tfshards.Plan(url, global_batch_size=2, seed=0).save(tmp_path / "plan.json")
    assert "secret" not in (tmp_path / "plan.json").read_text() + tfshards.verify(url)
    some = tfshards.select(url, tmp_path / "some", where="number < 9")
    tfshards.Plan(some, global_batch_size=2, seed=0).save(tmp_path / "some.json")
    tfshards.reshard(some, tmp_path / "copy", workers=1)
    names = ["some/manifest.json", "some.json", "copy/manifest.json"]
    shown = [repr(some), repr(tfshards.inspect(some, json=True)), tfshards.verify(some)]
    assert "secret" not in "".join([*shown, *((tmp_path / name).read_text() for name in names)])


def test_a_manifest_that_the_store_keeps_compressed(cloud, rows):
    cloud.objects["rows/manifest.json"] = gzip.compress(cloud.objects["rows/manifest.json"])
    cloud.gzipped.add("rows/manifest.json")
    assert list(tfshards.open(f"{GS}/rows")) == list(rows)


def test_a_chain_of_urls_works_or_is_refused(cloud, rows, messages, tmp_path):
    for prefix in ("simplecache::", "filecache://::blockcache::"):
        assert list(tfshards.open(f"{prefix}{GS}/rows")) == list(rows)
        assert "set TFSHARDS_CACHE_DIR" in messages[-1]
    tfshards.Plan(f"{GS}/rows", global_batch_size=9, seed=0).save(saved := tmp_path / "plan.json")
    expected = plain(tfshards.numpy.train_batches(tfshards.Plan.load(saved), epochs=1))
    saved.write_text(saved.read_text().replace(GS, f"simplecache::{GS}"))
    assert plain(tfshards.numpy.train_batches(tfshards.Plan.load(saved), epochs=1)) == expected
    for url in (f"zip://rows::{GS}/a.zip", "tar://rows::/data/a.tar"):
        with pytest.raises(tfshards.OptionError, match=r"is a chain of URLs.*TFSHARDS_CACHE_DIR"):
            tfshards.open(url)
