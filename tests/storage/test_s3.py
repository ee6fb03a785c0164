"""Every part of tfshards against a real S3 server."""

import concurrent.futures
import gzip
import shutil
import signal
import struct
import subprocess
import sys
import time

import fsspec
import numpy as np
import pytest
import tensorflow as tf

import tfshards
from tests.support import jobs, s3
from tests.support.crawl import crawl, numbers, pages
from tests.support.datasets import listed, numpy_listed, token_dataset, write_files
from tests.support.jobs import Running, complete, files_of
from tfshards import memory

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS"),
]


def upload(files, folder):
    fsspec.filesystem("s3").pipe({f"{folder}/{name}": data for name, data in files.items()})
    return folder


def data_of(folder):
    return {name: data for name, data in files_of(folder).items() if name != "manifest.json"}


@pytest.mark.parametrize("kind", ["tokenize", "import-hdf5"])
def test_write_kill_resume_and_verify(kind, bucket, tmp_path):
    command, inputs, *flags = jobs.job(kind, tmp_path)
    remote = [command, upload(files_of(inputs), f"{bucket}/in"), *flags]
    complete([command, inputs, *flags], tmp_path / "local")
    clean, seconds = jobs.clean_run(remote, f"{bucket}/clean")
    assert data_of(f"{bucket}/clean") == data_of(tmp_path / "local")
    rng, out = np.random.default_rng(1), f"{bucket}/out"
    assert jobs.kill_and_resume(remote, out, clean, seconds / 2, rng, overwrite=kind == "tokenize")
    tfshards.verify(out)
    name = min(name for name in clean if ".tfrecord" in name)
    upload({name: clean[name][:-9] + bytes(9)}, out)
    with pytest.raises(tfshards.DatasetError, match=name):
        tfshards.verify(out)


def test_workers_reach_the_store(bucket, tmp_path):
    (tmp_path / "a.txt").write_text("some words\n" * 40_000)
    arguments = ["tokenize", tmp_path / "a.txt"]
    complete(arguments, bucket)
    assert files_of(bucket) == jobs.clean_run(arguments, tmp_path / "clean")[0]


def test_a_writer_rides_out_an_outage_and_a_longer_one_ends_it(
    server, bucket, tmp_path, monkeypatch
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    arguments = jobs.job("tokenize", tmp_path)
    with Running(arguments, f"{bucket}/patient") as patient:
        monkeypatch.setenv("TFSHARDS_RETRY_SECONDS", "0")
        with Running(arguments, f"{bucket}/hasty") as hasty:
            patient.wait_for("receipts", 2)
            patient.signal_group(signal.SIGSTOP)
            hasty.wait_for("receipts", 8)
            server.kill()
            try:
                patient.signal_group(signal.SIGCONT)
                output = hasty.finish(1)
            finally:
                server.start()
        assert "Trying again for up to 330 s" in patient.finish()
    assert f"Error: {bucket}/hasty" in output
    assert "run the same command again" in output
    assert "Traceback" not in output
    s3.wait_for_bucket("s3://data")
    assert "Resuming" in complete(arguments, f"{bucket}/hasty")
    clean = jobs.clean_run(arguments, tmp_path / "clean")[0]
    for name in ("hasty", "patient"):
        # A store that was killed may list a temporary file again later.
        found = files_of(f"{bucket}/{name}").items()
        assert {file: data for file, data in found if not file.startswith(jobs.WORK)} == clean


def test_readers_give_what_they_give_locally(bucket, tmp_path):
    ids = np.arange(9000) % 256  # Records that end in zero bytes are among these.
    token_dataset(tmp_path / "tokens", ids, range(0, 9000, 77), 2000, 16, "bytes")
    rows = [{"n": n, "label": n % 3, "data": bytes(n % 5)} for n in range(300)]
    tfshards.write(rows, tmp_path / "rows", num_shards=4, index_fields="label")
    uneven = ({"ids": np.arange(n, 2 * n + 1)} for n in range(200))
    tfshards.adopt(write_files(tmp_path / "uneven", uneven, [150, 50]), token_key="ids")
    upload(files_of(tmp_path), bucket)

    def batches(module, root):
        both, size = {f"{root}/tokens": 1, f"{root}/uneven": 2}, {"global_batch_size": 4}
        part = {"start_step": 70, "stop_step": 79, "stride": 2, "offset": 1}
        return [
            module.train_batches(both, seed=1, seq_len=50, **part, **size),
            module.eval_batches(f"{root}/tokens", seq_len=999, segments=True, **size),
            module.train_batches(f"{root}/rows", seed=1, epochs=1, **size),
        ]

    def everything(root):
        return [
            listed(tfshards.read(f"{root}/rows", stride=2, offset=1, cycle_length=2)),
            listed(tfshards.read(tfshards.open(f"{root}/rows").where("label", 2))),
            listed(tfshards.read(f"{root}/uneven/*.tfrecord", cycle_length=2)),
            numpy_listed(tfshards.numpy.eval_batches(f"{root}/rows", global_batch_size=4)),
            tfshards.open(f"{root}/tokens").document(30).tolist(),
            tfshards.open(f"{root}/rows").counts("label"),
        ]

    expected = list(map(numpy_listed, batches(tfshards.numpy, tmp_path)))
    assert list(map(listed, batches(tfshards, bucket))) == expected
    assert list(map(numpy_listed, batches(tfshards.numpy, bucket))) == expected
    assert everything(bucket) == everything(tmp_path)


def test_a_reader_names_a_damaged_shard_and_a_script_can_end_midway(bucket, tmp_path):
    token_dataset(tmp_path, np.arange(3_000_000) % 999, shard_tokens=2**20, record_tokens=1024)
    files = files_of(tmp_path)
    program = f"""
import tfshards
batches = iter(tfshards.train_batches({bucket!r}, global_batch_size=2, seq_len=64, seed=0))
records = iter(tfshards.read({bucket!r}))
others = iter(tfshards.read({bucket!r} + "/*.tfrecord"))
next(batches), next(records), next(others)
"""
    upload(files, bucket)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
    name = "tokens-00001.tfrecord"
    upload({name: files[name][:5000] + b"wrong" + files[name][5005:]}, bucket)
    with pytest.raises(tf.errors.OpError, match=name):
        listed(tfshards.eval_batches(bucket, global_batch_size=500, seq_len=2048))


def test_one_host_of_eight_fetches_an_eighth(server, bucket, tmp_path, monkeypatch):
    ids = np.arange(2**24 + 1, dtype=np.int32) % 50_000
    token_dataset(tmp_path, ids, shard_tokens=2**22, record_tokens=8192, store_as="bytes")
    files = files_of(tmp_path)
    upload(files, bucket)
    with s3.relay(server.port) as (port, requests, sent):
        s3.aim_at(port, monkeypatch)
        batches = tfshards.train_batches(
            bucket, global_batch_size=16, seq_len=2048, seed=0, stride=8, offset=3, epochs=1
        )
        assert sum(1 for _ in batches) == 512
    eighth, blocks = sum(map(len, files.values())) / 8, 2**24 // 2**17 // 8
    assert eighth * 0.99 < sent.total() < eighth * 1.15
    assert blocks <= requests[".tfrecord"] <= blocks * 1.5
    assert requests.total() <= requests[".tfrecord"] + 12


def test_a_selection_costs_few_requests(server, bucket, tmp_path, monkeypatch):
    local = crawl(tmp_path, pages(3000), shard_tokens=50_000, record_tokens=1024)
    data = upload(files_of(local.path), f"{bucket}/data")
    parts = tfshards.split(tfshards.select(data, where="lang = 'en'"), bucket, shares="a:1,b:1")
    own, sizes = (
        local.select("lang = 'en'").split({"a": 1, "b": 1})["a"],
        {"seed": 0, "seq_len": 64},
    )
    assert numbers(parts["a"]) == numbers(own)
    with s3.relay(server.port) as (port, requests, _):
        s3.aim_at(port, monkeypatch)
        plans = [tfshards.Plan(each, global_batch_size=4, **sizes) for each in (f"{bucket}/a", own)]
        assert not requests[".tfrecord"]
        found, expected = (numpy_listed(tfshards.numpy.train_batches(e, epochs=1)) for e in plans)
        assert found == expected
        assert tfshards.trace(plans[0], 3)[0]["text"] == tfshards.trace(plans[1], 3)[0]["text"]
        assert tfshards.inspect(f"{bucket}/a")["kept"] == tfshards.inspect(own)["kept"]
        assert len(tfshards.select(data, where="num_tokens > 0")) == 3000
    assert requests.total() < 150


def test_listings_of_over_a_thousand_objects(bucket):
    upload({f"{n:04}.txt": b"word %d" % n for n in range(1100)}, f"{bucket}/in")
    data = tfshards.tokenize(f"{bucket}/in/*.txt", f"{bucket}/out", shard_tokens=10)
    assert data.num_documents == 1100
    assert len(fsspec.filesystem("s3").find(f"{bucket}/out")) > 1000
    tfshards.verify(data.path, quick=True)
    tfshards.tokenize(f"{bucket}/in", f"{bucket}/out", overwrite=True)
    assert len(files_of(f"{bucket}/out")) == 6


def test_importers_and_exports(bucket, tmp_path):
    values = np.arange(4000, dtype=np.float32).reshape(1000, 4)
    np.save(tmp_path / "x.npy", values)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "Hello world"}\n'))
    np.arange(99, dtype=np.uint16).tofile(tmp_path / "t.bin")
    upload(files_of(tmp_path), bucket)
    text = tfshards.tokenize(f"{bucket}/a.jsonl.gz", f"{bucket}/text")
    assert text.document(0).tolist() == [15496, 995, 50256]
    tokens = tfshards.import_tokens(f"{bucket}/t.bin", f"{bucket}/tokens", dtype="uint16")
    assert tokens.tokens(0, 99).tolist() == list(range(99))
    # This process reads a range, and then forks workers that do.
    assert tfshards.import_memmap(f"x={bucket}/x.npy", f"{bucket}/rows")[1]["x"][0] == 4
    tfshards.reshard(f"{bucket}/rows", f"{bucket}/three", num_shards=3, workers=2)
    tfshards.adopt(f"{bucket}/three/*.tfrecord", f"{bucket}/adopted")
    tfshards.export(f"{bucket}/adopted", f"{bucket}/npy", to="npy")
    with fsspec.open(f"{bucket}/npy/x.npy") as file:
        assert np.load(file).tolist() == values.tolist()
    tfshards.export(f"{bucket}/rows", f"{bucket}/hdf5", to="hdf5")
    again = tfshards.import_hdf5(f"{bucket}/hdf5", f"{bucket}/again")
    assert again[999]["x"].tolist() == values[999].tolist()


@pytest.mark.parametrize("format", ["tfrecord", "npy"])
def test_sharded_arrays(format, bucket):
    array = np.arange(576).reshape(192, 3)

    def save(offset):
        memory.save_sharded_array(array[offset::2], f"{bucket}/a", 4, 2, offset, 8, format=format)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(save, range(2)))
    loaded = memory.load_sharded_array(f"{bucket}/a-*", 2, 1)
    assert loaded.tolist() == array[1::2].tolist()


def test_a_key_may_hold_two_colons(bucket):
    upload({"std::vector.txt": b"Hello world"}, f"{bucket}/a::b")
    data = tfshards.tokenize(f"{bucket}/a::b/*.txt", f"{bucket}/c::d", workers=1)
    assert data.document(0).tolist() == [15496, 995, 50256]


def test_a_missing_bucket_and_a_wrong_key(bucket, server, monkeypatch):
    with pytest.raises(tfshards.Error, match="s3://absent/data"):
        tfshards.open("s3://absent/data")
    s3.aim_at(server.port, monkeypatch)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(tfshards.StorageError, match=bucket):
        tfshards.write([{"n": 1}], bucket)


@pytest.fixture
def ids(bucket, tmp_path):
    """A small dataset in the bucket."""
    token_dataset(tmp_path / "ids", range(999), record_tokens=50)
    return upload(files_of(tmp_path / "ids"), f"{bucket}/ids")


@pytest.mark.parametrize(
    "name", ["ENDPOINT_URL_S3", "ENDPOINT", "SKIP_SIGNATURE", "VIRTUAL_HOSTED_STYLE_REQUEST"]
)
def test_both_clients_use_one_endpoint_and_one_key(name, server, ids, monkeypatch):
    seen = []
    with (
        s3.relay(server.port, refuse=lambda request, _: seen.append(request.headers)) as (port, *_),
        s3.relay(server.port) as (other, strays, _),
    ):
        s3.aim_at(other, monkeypatch)
        monkeypatch.setenv(f"AWS_{name}", f"http://{s3.HOST}:{other}" if "END" in name else "true")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
        settings = {"endpoint_url": f"http://{s3.HOST}:{port}", "key": s3.KEY, "secret": s3.SECRET}
        monkeypatch.setitem(fsspec.config.conf, "s3", settings)
        assert tfshards.open(ids).tokens().tolist() == list(range(999))
    assert not strays
    assert all(s3.KEY in headers.get("Authorization", "") for headers in seen)
    has_obstore = any("object_store" in headers["User-Agent"] for headers in seen)
    assert has_obstore != name.startswith("VIRTUAL")


def test_what_training_has_cached_serves_random_access(server, ids, tmp_path, monkeypatch):
    monkeypatch.setenv("TFSHARDS_CACHE_DIR", str(tmp_path / "cache"))
    with s3.relay(server.port) as (port, _, sent):
        s3.aim_at(port, monkeypatch)
        list(tfshards.numpy.eval_batches(ids, global_batch_size=2, seq_len=64))
        assert sent.pop(".tfrecord")
        assert tfshards.open(ids).tokens().tolist() == list(range(999))
    assert not sent[".tfrecord"]


def test_a_client_that_keeps_failing_is_dropped(server, ids, monkeypatch):
    refused = []

    def refuse(request, _):
        if "object_store" in request.headers["User-Agent"]:
            refused.append(request.path)
            return 403, "AccessDenied"

    with s3.relay(server.port, refuse=refuse) as (port, *_):
        s3.aim_at(port, monkeypatch)
        data = tfshards.open(ids)
        assert [data.tokens(n, n + 1)[0] for n in range(0, 999, 99)] == list(range(0, 999, 99))
    assert len(refused) == 3


def test_a_request_timeout_is_waited_out(server, bucket, monkeypatch, messages):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.02)))
    seen = set()

    def refuse(request, _):
        if ".tfrecord" in request.path and (kind := request.command) not in {*seen, "HEAD"}:
            if "object_store" not in request.headers["User-Agent"]:
                seen.add(kind)
            return 400, "RequestTimeout"

    with s3.relay(server.port, refuse=refuse) as (port, *_):
        s3.aim_at(port, monkeypatch)
        assert list(tfshards.write([{"n": 1}], bucket, workers=1)) == [{"n": 1}]
    assert seen >= {"PUT", "GET"}
    assert any("Trying again" in each for each in messages)


def test_an_upload_has_parts_of_one_size(server, bucket, monkeypatch):
    parts, values = [], np.arange(2**21 + 9).reshape(-1, 1)

    def note(request, _):
        if "partNumber" in request.path and not request.headers["x-amz-copy-source"]:
            parts.append(int(request.headers["Content-Length"]))

    with s3.relay(server.port, refuse=note) as (port, *_):
        s3.aim_at(port, monkeypatch)
        monkeypatch.setitem(fsspec.config.conf, "s3", {"default_block_size": 5 << 20})
        memory.save_sharded_array(values, f"{bucket}/a", 1, 1, 0, 1, format="npy")
        assert np.array_equal(memory.load_sharded_array(f"{bucket}/a-*", 1, 0), values)
    assert parts[:-1] == [5 << 20] * 3


def test_optional_files_in_a_bucket_that_may_not_be_listed(
    server, bucket, ids, tmp_path, built, monkeypatch, messages
):
    content = np.arange(9, dtype=np.uint16).tobytes()
    index = struct.pack("<9sQBQQ2i5q", b"MMIDIDX\0\0", 1, 8, 2, 3, 4, 5, 0, 8, 0, 1, 2)
    files = {"a.bin": content, "b.ds": content, "c.bin": content, "c.idx": index, "a.txt": b"a"}
    upload(files | {"tokenizer.json": min(built.values()).read_bytes()}, bucket)
    tfshards.open(ids).select(numbers=[0]).save(f"{bucket}/chosen")
    forbidden, options = ["list-type"], {"dtype": "uint16", "workers": 1}

    def refuse(request, status):
        is_hidden = status == 404 and "list-type" in forbidden
        return (is_hidden or forbidden[0] in request.path) and (403, "AccessDenied")

    with s3.relay(server.port, refuse=refuse) as (port, *_):
        s3.aim_at(port, monkeypatch)
        for name, documents in {"a.bin": 1, "b.ds": 1, "c": 2}.items():
            data = tfshards.import_tokens(f"{bucket}/{name}", tmp_path / name, **options)
            assert (data.tokens().tolist(), data.num_documents) == (list(range(9)), documents)
        assert sum("may not be listed" in each for each in messages) == 1
        tfshards.verify(f"{ids}/tokens-00000.tfrecord")
        assert tfshards.verify(f"{bucket}/chosen").startswith("The selection is whole")
        text = {"tokenizer": f"{bucket}/tokenizer.json", "eos": "none", "workers": 1}
        tfshards.tokenize(f"{bucket}/a.txt", tmp_path / "text", **text)
        forbidden[0] = "c.idx"  # It is listed, so it is known to be there.
        with pytest.raises(tfshards.StorageError, match=r"c\.idx: access is denied"):
            tfshards.import_tokens(f"{bucket}/c.bin", tmp_path / "denied", **options)
