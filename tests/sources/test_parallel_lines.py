"""Parallel text files as rows."""

import gzip
import re
import uuid

import fsspec
import pytest

import tfshards
from tests.support.jobs import files_of
from tests.support.tables import as_parquet, plain_rows, save
from tests.support.text import one_shot

# Of all these, Python's `splitlines` would make more lines.
GERMAN = ["a\u2028b\x85c", "", "  ", '"x\ty', "1\r2", "\x0b\x0c\x1c", *("ü" * n for n in range(90))]
ENGLISH = [str(7 * n) for n in range(len(GERMAN))]
PAIRS = [{"source": de, "target": en} for de, en in zip(GERMAN, ENGLISH, strict=True)]


def text(lines, end="\n"):
    return "".join(line + end for line in lines)


@pytest.fixture
def lines(tmp_path, out):
    def lines(files, source="a.de", target="a.en", out=out, **options):
        folder = save(tmp_path / "in", files)
        paths = {"source": folder / source, "target": folder / target}
        return tfshards.import_table(None, out, lines=paths, **{"workers": 1, **options})

    return lines


def test_lines_end_only_at_line_feeds(lines, sizes, tmp_path):
    sizes(64, 300)
    german = gzip.compress(text(GERMAN, "\r\n").encode("utf-8-sig"))
    data = lines({"a.de.gz": german, "a.en": "\n".join(ENGLISH)}, "a.de.gz")
    assert plain_rows(data) == PAIRS
    assert data.origin(40) == {"file": str(tmp_path / "in/a.de.gz"), "row": 41}
    lines({}, "a.de.gz", out=tmp_path / "two", workers=2)
    assert files_of(tmp_path / "two") == files_of(data.path)


def test_empty_files_give_an_empty_dataset(lines):
    assert len(lines({"a.de": "", "a.en": ""})) == 0


def test_old_line_ends_and_other_encodings(lines):
    files = {"a.de": "ä\rb\r".encode("utf-16"), "a.en": "1\n2\n".encode("utf-16")}
    data = lines(files, text_encoding="utf-16", dtype="target:int32")
    assert plain_rows(data) == [{"source": "ä", "target": 1}, {"source": "b", "target": 2}]


def test_the_command_tokenizes(run, tmp_path, out):
    save(tmp_path, {"a.de": "Guten Tag\nDanke\n", "a.en": "Good day\n12\n"})
    flags = ["--tokenize=source,target", "--tokenizer=gpt2", f"--out_dir={out}"]
    run("import-table", "--lines=source=a.de,target=a.en", *flags)
    ids = [row["target"] for row in plain_rows(tfshards.open(out))]
    assert ids == [one_shot(each) for each in ("Good day", "12")]


def test_urls(out):
    folder = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").pipe({f"{folder}/a": b"x\n", f"{folder}/b": b"y\n"})
    data = tfshards.import_table([], out, lines=f"a={folder}/a,b={folder}/b", workers=1)
    assert plain_rows(data) == [{"a": "x", "b": "y"}]


@pytest.mark.parametrize(("german", "english"), [(96, 95), (3, 96), (0, 1), (1, 0)])
def test_unequal_files_are_refused(german, english, lines, sizes):
    sizes(64, 300)
    files = {"a.de": text(GERMAN[:german]), "a.en": text(ENGLISH[:english])}
    with pytest.raises(tfshards.InputError, match=rf"de has {german} line.*en has {english} line"):
        lines(files, bad_rows="skip")


def test_globs_are_paired_by_name(lines):
    files = {f"{stem}.{end}": f"{stem}\n" for stem in ("x", "x.e", "y") for end in ("de", "en")}
    data = lines(files, "*.de", "*.en")
    assert plain_rows(data) == [{"source": s, "target": s} for s in ("x", "x.e", "y")]
    with pytest.raises(tfshards.InputError, match='"source" has 4 files, and "target" has 3'):
        lines({"z1.de": "a\n"}, "*.de", "*.en")
    with pytest.raises(tfshards.InputError, match=r"z1\.de would be paired with .*z2\.en"):
        lines({"z2.en": "a\n"}, "*.de", "*.en")


def test_an_append_takes_each_pairing_once(lines):
    files = {"a.de": "eins\n", "a.en": "one\n", "a.fr": "un\n"}
    for pair in ["a.de a.en", "a.de a.en", "a.fr a.en", "a.en a.de", "a.en a.de", "a.fr a.en"]:
        data = lines(files, *pair.split(), append=True)
        files = {}
    expected = [["eins", "one"], ["un", "one"], ["one", "eins"]]
    assert [[row["source"], row["target"]] for row in data] == expected
    assert len(lines({"b.de": "eins\n", "b.en": "one\n"}, "b.de", "b.en", append=True)) == 3
    with pytest.raises(tfshards.InputError, match=r"a\.en has changed"):
        lines({"a.en": "another\n"}, append=True)


def test_a_rerun_sees_a_change_in_any_file(lines, sizes):
    sizes(64, 300)
    files = {"a.de": text(GERMAN), "a.en": text([*ENGLISH[:-1], "bad"])}
    with pytest.raises(tfshards.InputError, match="line 96"):
        lines(files, dtype="target:int32")
    data = lines({"a.en": text(["1"] * 96)}, dtype="target:int32")
    assert [row["target"] for row in data] == [1] * 96
    with pytest.raises(tfshards.DatasetError, match="lines was"):
        lines({}, "a.en", "a.de", dtype="target:int32")


@pytest.mark.parametrize(
    ("content", "message"),
    [("<!DOCTYPE html>\n", "web page"), (as_parquet(PAIRS), "Parquet"), (b"\xe4\n", "_encoding")],
    ids=["page", "parquet", "latin-1"],
)
def test_what_is_no_text(content, message, lines):
    with pytest.raises(tfshards.InputError, match=message):
        lines({"a.de": content, "a.en": content})


@pytest.mark.parametrize("flag", ["a.de,a.en", "x=a.de,x=a.en", "x="])
def test_a_wrong_flag(flag, out):
    with pytest.raises(tfshards.OptionError, match=re.escape("source=a.de,target=a.en")):
        tfshards.import_table(None, out, lines=flag)
