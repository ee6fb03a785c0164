import time

import pytest

import tfshards
from tests.support.text import documents_of, gpt2_documents
from tfshards._build import runner
from tfshards._inputs import kinds
from tfshards._inputs.files import find_files
from tfshards._inputs.skipped import Skipped


@pytest.fixture
def tree(tmp_path):
    for name in [
        "in/b.txt",
        "in/a.txt",
        "in/sub/c.txt",
        "in/.hidden",
        "in/.git/d.txt",
        "x[1]/e.txt",
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    return tmp_path


def names(root, *inputs):
    files = find_files([root / each for each in inputs], Skipped())
    return [file.url.removeprefix(f"{root}/") for file in files]


def test_inputs_keep_their_order_and_expand_sorted(tree):
    assert names(tree, "x[1]", "in") == ["x[1]/e.txt", "in/a.txt", "in/b.txt", "in/sub/c.txt"]
    assert names(tree, "in/*.txt", "in/a.txt") == ["in/a.txt", "in/b.txt"]
    assert (
        names(tree, "in/**")
        == names(tree, "in/*")
        == names(tree, "in/**/*.txt")
        == names(tree, "in")
    )
    assert names(tree, "in/.h*") == ["in/.hidden"]


def test_globs_go_through_links_and_literal_brackets(tree):
    (tree / "in/link").symlink_to(tree / "x[1]")
    (tree / "in/sub/up").symlink_to(tree / "in")
    assert names(tree, "in/*/?.txt") == ["in/link/e.txt", "in/sub/c.txt"]
    assert names(tree, "in/**/[ce].txt") == ["in/link/e.txt", "in/sub/c.txt"]
    assert names(tree, "x[1]/*.txt") == ["x[1]/e.txt"]
    (tree / "alias").symlink_to(tree / "in")
    files = find_files(tree / "alias/*/*.txt", Skipped(), out_dir=str(tree / "in/sub"))
    assert [file.url for file in files] == [f"{tree}/alias/link/e.txt"]


def test_links_are_followed_but_not_in_circles(tree):
    (tree / "in/sub/up").symlink_to(tree / "in")
    (tree / "in/z.txt").symlink_to(tree / "x[1]/e.txt")
    assert names(tree, "in") == ["in/a.txt", "in/b.txt", "in/sub/c.txt", "in/z.txt"]
    (tree / "in/broken").symlink_to(tree / "nothing")
    with pytest.raises(tfshards.InputError, match="broken is a link to nothing"):
        names(tree, "in")


@pytest.mark.parametrize(
    ("name", "message"),
    [("in/*.jsonl", "matches no file"), ("typo", "does not exist"), ("empty", "no input files")],
)
def test_an_input_with_nothing_in_it_is_an_error(name, message, tree):
    (tree / "empty").mkdir()
    with pytest.raises(tfshards.InputError, match=message):
        names(tree, "in", name)


@pytest.mark.parametrize("pattern", ["in", "in/**", "in/*"])
@pytest.mark.parametrize("out_dir", ["in/out", "in"])
def test_datasets_inside_an_input_folder_are_not_input(pattern, out_dir, tree):
    tfshards.tokenize(iter(["other"]), tree / "in/sub/validation")
    for _ in range(2):
        data = tfshards.tokenize(tree / pattern, tree / out_dir, overwrite=True)
        assert documents_of(data) == gpt2_documents(["in/a.txt", "in/b.txt", "in/sub/c.txt"])
        assert data.manifest["skipped"]["hidden_files"] >= 2


def test_many_small_files_are_spread_over_tasks(tmp_path, out):
    (tmp_path / "in").mkdir()
    texts = [f"file {number}" for number in range(700)]
    for number, text in enumerate(texts):
        (tmp_path / f"in/{number:04}.txt").write_text(text)
    data = tfshards.tokenize(tmp_path / "in", out, workers=3, record_tokens=50)
    assert documents_of(data) == gpt2_documents(texts)


def test_workers_that_look_at_many_files_find_what_the_driver_would(tree, monkeypatch):
    (tree / "in/d.txt").write_text('{"text": "a"}\n{"text": "b"}\n')
    tfshards.tokenize(tree / "in", tree / "alone", workers=1)
    monkeypatch.setattr(runner, "_MANY_FILES", 2)
    monkeypatch.setattr(runner, "_FILES_PER_STEP", 1)
    data = tfshards.tokenize(tree / "in", tree / "shared", workers=2)
    assert documents_of(data) == gpt2_documents(["in/a.txt", "in/b.txt", "a", "b", "in/sub/c.txt"])
    assert data.manifest == tfshards.open(tree / "alone").manifest

    def peek_at(url):
        time.sleep(0.1 if url.endswith("a.txt") else 0)
        raise tfshards.StorageError(f"{url}: Permission denied.")

    monkeypatch.setattr(kinds, "peek_at", peek_at)
    with pytest.raises(tfshards.StorageError, match=r"a\.txt: Permission denied"):
        tfshards.tokenize(tree / "in", tree / "out", workers=2)
