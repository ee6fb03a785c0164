"""An append knows its inputs by their content."""

import contextlib
import gzip
import http.server
import json
import lzma
import os
import re
import shutil
import threading

import numpy as np
import pytest

import tfshards
from tests.support.corpus import ids_of, word_tokenizer, write_lines
from tests.support.jobs import files_of
from tests.support.text import documents_of


class Corpus:
    """A folder of text, and the dataset that is kept up with it."""

    def __init__(self, root, count):
        self.root, self.folder, self.count = root, root / "in", count
        self.options, self.texts = word_tokenizer(root), []

    def add(self, name):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        self.texts += [each["text"] for each in write_lines(path, self.count)]
        return path

    def append(self, inputs=None, **options):
        options = self.options | options
        return tfshards.tokenize(inputs or self.folder, self.root / "out", append=True, **options)

    def check(self, inputs=None):
        assert documents_of(self.append(inputs)) == list(map(ids_of, self.texts))

    def check_refused(self, message, inputs=None, **options):
        before = files_of(self.root / "out")
        with pytest.raises(tfshards.InputError, match=message):
            self.append(inputs, **options)
        assert files_of(self.root / "out") == before


@pytest.fixture(params=[3, 1200], ids=["small files", "large files"])
def corpus(request, tmp_path):
    return Corpus(tmp_path, request.param)


def compress(path, module, ending):
    packed = path.with_name(path.name + ending)
    packed.write_bytes(module.compress(path.read_bytes()))
    return packed


def test_a_file_that_is_renamed_copied_touched_or_compressed(corpus):
    path = corpus.add("in/new.jsonl")
    corpus.check()
    path = path.rename(corpus.folder / "monday.jsonl")
    corpus.check()
    os.utime(path, (5, 5))
    shutil.copy(path, corpus.folder / "copy.jsonl")
    compress(path, gzip, ".gz")
    corpus.check()
    path.unlink()
    corpus.check()
    # The first name is free again.
    corpus.add("tuesday.jsonl").rename(corpus.folder / "new.jsonl")
    corpus.check()
    corpus.check()


def test_a_file_that_is_compressed_in_another_way(corpus):
    path = corpus.add("in/a.jsonl")
    corpus.check(first := compress(path, gzip, ".gz"))
    first.unlink()
    corpus.check(path)
    corpus.check(compress(path, lzma, ".xz"))


def test_a_new_file_with_the_name_size_and_time_of_one_that_is_gone(corpus):
    first = corpus.add("in/day1/part.jsonl")
    corpus.check()
    (second := corpus.folder / "day2/part.jsonl").parent.mkdir()
    second.write_text("".join(first.read_text().splitlines(True)[::-1]))
    shutil.copystat(first, second)
    first.unlink()
    corpus.texts += corpus.texts[::-1]
    corpus.check()


@pytest.mark.parametrize("name", ["b.jsonl", "renamed.jsonl"])
def test_a_file_that_grew_in_a_folder_that_moved(name, corpus):
    corpus.add("in/a.jsonl")
    size = corpus.add("in/b.jsonl").stat().st_size
    corpus.check()
    moved = corpus.folder.rename(corpus.root / "moved")
    with (grown := (moved / "b.jsonl").rename(moved / name)).open("a") as file:
        file.write('{"text": "w1"}\n')
    corpus.check_refused(rf"{name} (has changed|begins with all.* first {size:,} bytes)", moved)
    grown.write_bytes(grown.read_bytes()[size:])
    grown.rename(moved / "rest.jsonl")
    corpus.texts.append("w1")
    corpus.check(moved)


def test_a_file_that_was_edited_in_a_folder_that_moved(corpus):
    corpus.add("in/a.jsonl"), corpus.add("in/b.jsonl")
    corpus.check()
    moved = corpus.folder.rename(corpus.root / "moved")
    (path := moved / "b.jsonl").write_text(path.read_text().replace(":2", ":9"))
    corpus.check_refused(r"moved/b\.jsonl has changed since .* as .*in/b\.jsonl", moved)


@contextlib.contextmanager
def serving(files):
    """Serves the file that a link's `id` names, always with the same ETag."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            data = files[re.search(r"id=(\w)", self.path)[1]]
            start, last = re.findall(r"\d+", self.headers.get("Range", f"0-{len(data)}"))
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Length", len(data := data[int(start) : int(last) + 1]))
            self.send_header("ETag", '"1"')
            self.end_headers()
            self.wfile.write(data if self.command == "GET" else b"")

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_links_that_differ_only_in_their_query(tmp_path):
    corpus = Corpus(tmp_path, 3)
    with serving({key: corpus.add(f"{key}.jsonl").read_bytes() for key in "ab"}) as url:
        assert corpus.append(f"{url}/dl.jsonl?id=a").num_documents == 3
        for query in ("id=b", "id=a&signature=later", "id=b"):
            corpus.check(f"{url}/dl.jsonl?{query}")


def test_a_dataset_that_has_not_recorded_contents(corpus):
    path = corpus.add("in/a.jsonl")
    manifest = corpus.append().manifest
    del manifest["recipe"]["inputs"]["taken"]  # As the first two releases wrote it.
    (corpus.root / "out/manifest.json").write_text(json.dumps(manifest))
    corpus.check(compress(path, gzip, ".gz"))
    moved = path.rename(corpus.folder / "b.jsonl")
    corpus.check_refused(r"b\.jsonl may be .*a\.jsonl, which went into", moved)
    moved.rename(path)
    corpus.add("in/c.jsonl")
    corpus.check()
    corpus.check(corpus.folder.rename(corpus.root / "moved"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "id", "text_key": "id"}, "its text_key is 'text', and this run has 'id'"),
        ({"keep": "id", "separator": "\n"}, "its separator is None"),
        ({}, "Pass --keep=id"),
    ],
)
def test_options_that_change_what_a_document_is(options, message, tmp_path):
    corpus = Corpus(tmp_path, 3)
    corpus.add("in/a.jsonl")
    corpus.append(keep="id")
    corpus.add("in/b.jsonl")
    corpus.check_refused(message, **options)
    assert corpus.append(keep="text,id").origin(5)["text"] == corpus.texts[5]


def test_a_table_with_only_a_header(tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    for name, rows, total in [
        ("a", "1,x\n", 1),
        ("b", "", 1),
        ("c", "2,y\n", 2),
        ("b", "3,z\n", 3),
    ]:
        (folder / f"{name}.csv").write_text(f"n,name\n{rows}")
        data = tfshards.import_table(folder, out, append=True, workers=1)
        assert [row["n"] for row in data] == list(range(1, total + 1))


@pytest.mark.parametrize(("command", "options"), [("reshard", {}), ("pack", {"seq_len": 64})])
def test_a_dataset_that_moves_and_grows(command, options, tmp_path):
    def copy(source):
        data = getattr(tfshards, command)(source, tmp_path / "copy", append=True, **options)
        assert sorted(documents_of(data)) == sorted(map(ids_of, corpus.texts))

    corpus, options = Corpus(tmp_path, 3), options | {"workers": 1}
    for name in "ab":
        corpus.add(f"in/{name}.jsonl")
        copy(corpus.append())
    copy([moved := (tmp_path / "out").rename(tmp_path / "moved"), moved])
    first = tfshards.reshard(tfshards.open(moved, version=1), tmp_path / "first", workers=1)
    assert documents_of(first) == list(map(ids_of, corpus.texts[:3]))


def test_equal_samples_and_equal_columns_are_not_repeats(tmp_path):
    for count, label in enumerate(["cat", "dog"], 1):
        (tmp_path / "pets" / label).mkdir(parents=True)
        (tmp_path / "pets" / label / "1.jpg").write_bytes(b"\xff\xd8 both")
        pets = tfshards.import_files(tmp_path / "pets", tmp_path / "a", append=True, workers=1)
        np.save(tmp_path / f"x{count}.npy", np.full(3, count))
        np.save(tmp_path / f"y{count}.npy", np.zeros(3))
        columns = {name: tmp_path / f"{name}{count}.npy" for name in "xy"}
        rows = tfshards.import_memmap(columns, tmp_path / "b", append=True, workers=1)
    assert [pets.class_names["label"][row["label"]] for row in pets] == ["cat", "dog"]
    assert [row["x"] for row in rows] == [1, 1, 1, 2, 2, 2]
    moved = (tmp_path / "pets").rename(tmp_path / "moved")
    assert len(tfshards.import_files(moved, tmp_path / "a", append=True, workers=1)) == 2


def test_one_run_reads_no_file_twice(corpus):
    path = corpus.add("in/a.jsonl")
    corpus.add("in/b.jsonl")
    packed = compress(path, gzip, ".gz")
    (corpus.folder / "latest.jsonl").symlink_to(path)
    corpus.check([path, corpus.folder, corpus.folder / "*.jsonl"])
    assert tfshards.open(corpus.root / "out").manifest["skipped"] == {"repeated_files": 6}
    packed.write_bytes(gzip.compress(path.read_bytes()[:-9]))
    corpus.check_refused("begin alike, and then differ")
