"""`inspect --html` and the notebook view, as Python's own HTML parser reads them."""

import base64
import collections
import html.parser
import json

import numpy as np
import pytest

import tfshards
from tests.support.datasets import token_dataset, write_files
from tests.support.text import gpt2_documents

HOSTILE = "</pre></td><script>alert(1)</script><img src=x onerror='a'> &amp; \" \x1b[2J \u202e"
TAGS = "html head meta title body style div h2 h3 p table tr th td pre code span"


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.rows, self._heading = collections.defaultdict(list), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        if tag == "tr":
            self.rows[self._heading].append([])

    def handle_data(self, text):
        if text.isspace():  # It lays out the HTML, and is not shown.
            return
        self.texts.append(" ".join(text.split()) if self.lasttag == "p" else text)
        if self.lasttag == "h3":
            self._heading = text
        elif self.lasttag in ("td", "th", "code"):
            self.rows[self._heading][-1].append(text)


def test_the_figures_of_a_small_dataset_are_exact(out, call, tmp_path):
    texts = ["one two " * n + "three" for n in range(40)]
    tfshards.tokenize(iter(texts), out, shard_tokens=500, record_tokens=64, workers=1)
    assert "Made by" in call("inspect", out, "--html=pages/a.html").stdout
    page = Page((tmp_path / "pages/a.html").read_text())
    documents = gpt2_documents(texts)
    counts = collections.Counter(int(each) for ids in documents for each in ids)
    expected = sorted(counts.items(), key=lambda each: (-each[1], each[0]))
    shown = page.rows["Most frequent tokens"][1:]
    assert [(int(row[0]), row[2]) for row in shown] == [
        (token, f"{count / counts.total():.2%}") for token, count in expected
    ]
    assert shown[0][1] == "' two'"
    for label, count in page.rows["Document lengths"][1:]:
        low, high = map(int, label.split(" to "))
        assert int(count) == sum(low <= len(ids) <= high for ids in documents)
    assert sum(int(count) for _, count in page.rows["Document lengths"][1:]) == 40
    assert sum(text.removesuffix("<|endoftext|>").lstrip() in texts for text in page.texts) == 5
    assert sum(name == "title" for name, _ in page.attributes) == -(-counts.total() // 500)
    assert ["Made by", "tokenize"] in page.rows[""]
    assert ["text", "int32", "[-1]", "int64_list"] in page.rows["Schema"]


@pytest.mark.parametrize("kind", ["tokens", "rows"])
def test_users_text_stays_text(kind, tmp_path, call):
    out = tmp_path / "<b onclick='x'>&"
    if kind == "tokens":
        data = tfshards.tokenize(iter([HOSTILE]), out, workers=1)
    else:
        rows = [{"<i>": HOSTILE, "raw": HOSTILE.encode()}]
        data = tfshards.write(rows, out, index_fields=["<i>"], workers=1)
    tfshards.inspect(data, html=tmp_path / "a.html")
    for text in (data._repr_html_(), (tmp_path / "a.html").read_text()):
        page = Page(text)
        assert page.tags <= set(TAGS.split())
        assert not {name for name, _ in page.attributes} & {"src", "href", "onerror", "onclick"}
        assert out.name in page.texts
        assert any("<script>alert(1)</script>" in each and "&amp;" in each for each in page.texts)
        assert not {"\x1b", "\u202e"} & set(text)
    assert not {"\x1b", "\u202e"} & set(call("head", out).stdout)


def test_images_and_indexed_values(out):
    png = b"\x89PNG\r\n\x1a\n" + bytes(9)
    rows = ({"few": n % 3, "many": n, "image": png} for n in range(100))
    page = Page(tfshards.write(rows, out, index_fields=["few", "many"], workers=1)._repr_html_())
    assert page.rows["Rows by few"][1:] == [["0", "34"], ["1", "33"], ["2", "33"]]
    assert len(page.rows["Rows by many"][1:]) == 20
    assert "The first 20 values." in page.texts
    assert ("src", f"data:image/png;base64,{base64.b64encode(png).decode()}") in page.attributes


def test_a_large_dataset_is_sampled_and_says_so(out):
    ids = np.arange(2**21 + 2**15) % 7
    data = token_dataset(out, ids, range(0, len(ids), 1000), 2**14, 2**10)
    text = data._repr_html_()
    shown = "\n".join(Page(text).texts)
    assert "a sample of 1,000 documents" in shown
    assert "a sample of 2,097,152 tokens: 7 different ids" in shown
    assert "Each column is the largest of 2." in shown
    assert text == tfshards.inspect(out)._repr_html_()


def test_empty_adopted_and_unfinished_datasets(tmp_path):
    empty = tfshards.tokenize(iter([]), tmp_path / "empty", workers=1)
    assert "0 documents" in empty._repr_html_()
    files = write_files(tmp_path / "neo", [{"text": [7, 8, 9]}] * 2, [2])
    assert "7 8 9" in tfshards.adopt(files, token_key="text", workers=1)._repr_html_()

    def rows():
        yield from ({"n": n} for n in range(5000))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tfshards.write(rows(), tmp_path / "half", schema={"n": "int64"}, workers=1)
    assert "unfinished" in tfshards.inspect(tmp_path / "half")._repr_html_()


def test_only_an_earlier_page_is_replaced(out, tmp_path):
    data = token_dataset(out, [1, 2, 3])
    for _ in range(2):
        tfshards.inspect(data, html=tmp_path / "a.html")
    for target in (out / "manifest.json", out):
        with pytest.raises(tfshards.Error, match=target.name):
            tfshards.inspect(data, html=target)
    assert json.loads((out / "manifest.json").read_text()) == data.manifest
