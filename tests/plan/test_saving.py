"""What a plan's file may replace, and what it must not hold."""

import base64
import concurrent.futures
import http.server
import shutil
import threading

import fsspec
import pytest

import tfshards
from tfshards import Plan

SIZES = {"global_batch_size": 4, "seed": 1}


def append(path, numbers):
    rows = ({"n": n} for n in numbers)
    return tfshards.write(rows, path, append=True, index_fields="n", workers=1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plan.json"


def test_a_plan_replaces_only_one_that_it_extends(out, path):
    plan = Plan(append(out, range(100)), **SIZES)
    with concurrent.futures.ThreadPoolExecutor(4) as hosts:
        list(hosts.map(plan.save, [path] * 8))
    later = plan.change(50, global_batch_size=8)
    later.save(path)
    later.skip(50, 2).exclude(9, out, [1, 2]).skip(20, 1).save(path)
    kept = Plan.load(path).exclude(9, out, [3])
    kept.save(path)
    for other, lost in [
        (plan, "a change that this plan lacks at step 20"),
        (later.skip(50, 1).skip(20, 1), "a change that this plan lacks at step 50"),
        (later.skip(50, 2).skip(20, 1).exclude(9, out, [1, 3]), "an exclusion .* at step 9"),
        (kept.change(50, global_batch_size=16), "a change that this plan lacks at step 50"),
        (Plan(out, global_batch_size=4, seed=2), "another seed"),
    ]:
        with pytest.raises(tfshards.OptionError, match=f"{lost}.*Plan.load.*overwrite=True"):
            other.save(path)
    assert Plan.load(path) == kept
    plan.save(path, overwrite=True)
    assert Plan.load(path) == plan
    with pytest.raises(tfshards.OptionError, match="is no plan"):
        plan.save(out / "manifest.json", overwrite=True)


def test_a_script_that_is_run_again_does_not_save_another_order(out, path):
    Plan(append(out, range(100)), **SIZES).save(path)
    append(out, range(100, 200))
    with pytest.raises(tfshards.OptionError, match="other data or sizes at step 0"):
        Plan(out, **SIZES).save(path)
    for _ in range(2):
        Plan.load(path).change(5, source=out).save(path)
    append(out, range(200, 300))
    with pytest.raises(tfshards.OptionError, match="at step 5"):
        Plan.load(path).change(5, source=out).save(path)
    shutil.rmtree(out)
    plan = Plan(append(out, range(7, 107)), **SIZES)
    with pytest.raises(tfshards.OptionError, match=r"not the dataset.*overwrite=True"):
        plan.save(path)
    plan.save(path, overwrite=True)


@pytest.fixture(params=["me:SECRET", "SECRET"])
def guarded(request, tmp_path):
    """Serves `tmp_path` to those who log in. Gives the URL, and the login for a netrc file."""
    user, _, password = request.param.partition(":")
    header = "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
    login = f"login {user} password " + (password or '""')

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            file, wanted = tmp_path / self.path.lstrip("/"), self.headers["Range"]
            if self.headers["Authorization"] != header:
                return self.send_error(401)
            if not file.is_file():
                return self.send_error(404)
            body = file.read_bytes()
            if wanted:
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                body = body[first : last + 1]
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://{request.param}@127.0.0.1:{server.server_port}", login
        server.shutdown()


def test_credentials_are_neither_shown_nor_saved(guarded, out, path, monkeypatch):
    (root, login), _ = guarded, append(out, range(100))
    data = tfshards.open(url := f"{root}/{out.name}")
    plan = Plan({data: 9, data.where("n", 3): 1}, **SIZES).exclude(2, data, [1])
    plan.save(path)
    (plan := plan.skip(3, 1)).save(path)
    report = tfshards.inspect(plan, steps=5)
    shown = data, data.where("n", 3), plan, list(map(tuple, plan.examples(0))), report, dict(report)
    shown += plan.datasets, list(plan.epochs(5)), list(tfshards.trace(plan, step=1))
    assert tfshards.trace(plan, dataset=url, document=5)
    for source in (data, data.where("n", 3), url, *plan.datasets):
        assert source in plan.epochs(5)
    assert plan.exclude(4, plan.datasets[0], [2]) == plan.exclude(4, url, [2])
    assert "SECRET" not in repr(shown) + report._repr_html_() + path.read_text()

    with pytest.raises(tfshards.StorageError, match=r"401.*fsspec's configuration"):
        Plan.load(path)
    (netrc := path.with_name("netrc")).write_text(f"machine 127.0.0.1 {login}\n")
    monkeypatch.setenv("NETRC", str(netrc))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setitem(fsspec.config.conf, "https", {"client_kwargs": {"trust_env": True}})
    loaded = Plan.load(path)
    assert [each[1:] for each in loaded.examples(4)] == [each[1:] for each in plan.examples(4)]
    assert len(list(tfshards.numpy.train_batches(loaded, stop_step=2))) == 2
    assert loaded.change(9, source=url).exclude(9, url, [5]).datasets == loaded.datasets
