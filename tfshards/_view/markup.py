"""Self-contained pages, which have no script and load nothing.

Whatever is not `Markup` is text, and is escaped.
"""

import html
from collections.abc import Iterable, Sequence

from tfshards._base import log
from tfshards._base.errors import OptionError
from tfshards._storage import storage
from tfshards._view.display import printable

_START = '<!doctype html>\n<html lang="en" data-generator="tfshards">'
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"

# Every rule is scoped, and takes its colours from the host, which may have a dark theme.
STYLE = """
.tfshards{font:14px/1.45 system-ui,sans-serif;max-width:60em;overflow-wrap:anywhere}
.tfshards h2{font-size:1.5em;margin:.6em 0 .1em}
.tfshards h3{font-size:1.1em;margin:1.6em 0 .3em}
.tfshards p{margin:.2em 0 .5em;opacity:.8}
.tfshards table{border-collapse:collapse;table-layout:auto;margin:0;font-size:1em}
.tfshards th,.tfshards td{text-align:left;vertical-align:top;padding:.2em 1.2em .2em 0;
 border-bottom:1px solid #8883}
.tfshards th{white-space:nowrap}
.tfshards pre{white-space:pre-wrap;max-height:14em;overflow:auto;margin:0 0 1em;padding:.6em;
 background:#8882;color:inherit;font-size:12px;unicode-bidi:plaintext}
.tfshards code{white-space:pre-wrap;background:none;color:inherit;font-size:12px}
.tfshards mark{background:#f5c04266;color:inherit}
.tfshards img{max-height:96px;min-height:48px;max-width:192px;object-fit:contain}
.tfshards .document{margin-left:1em;padding-left:.8em;border-left:3px solid #3b82c4}
.tfshards .excluded{border-color:#c4503b}
.tfshards .excluded pre{opacity:.55}
.tfshards .wide{overflow-x:auto}
.tfshards .wide td{min-width:5em}
.tfshards .bar{background:#3b82c4;min-height:1px;min-width:1px}
.tfshards .track{width:min(18em,30vw);padding-top:.3em}
.tfshards .columns{display:flex;align-items:flex-end;gap:1px;height:90px}
.tfshards .columns .bar{flex:1}
.tfshards .axis{display:flex;justify-content:space-between;gap:1em;font-size:12px;opacity:.8}
"""


class Markup(str):
    """HTML that `tag` made."""

    __slots__ = ()


def tag(name: str, /, *children: object, **attributes: str) -> Markup:
    """Returns an element. A trailing `_` is dropped from an attribute's name.

    >>> tag("p", "a < b", tag("img", alt='"'), class_="note")
    '<p class="note">a &lt; b<img alt="&quot;"></p>'
    """
    given = "".join(f' {key.rstrip("_")}="{_text(value)}"' for key, value in attributes.items())
    inner = "".join(each if isinstance(each, Markup) else _text(each) for each in children)
    return Markup(f"<{name}{given}>" + ("" if name in ("img", "meta") else f"{inner}</{name}>"))


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def styled(sections: Iterable[Markup]) -> Markup:
    """Wraps sections with the style sheet, for a notebook or a page.

    The two `ignore` classes stop MathJax from treating `$` signs in users' text as formulas.
    """
    parts = tag("style", Markup(STYLE)), *sections
    return tag("div", *parts, class_="tfshards tex2jax_ignore mathjax_ignore")


def write_page(url: str, title: str, content: Markup) -> None:
    if storage.info(url) and not storage.read(url, 0, 200).startswith(_START.encode()):
        raise OptionError(f"{url} exists, and is no page of tfshards. Choose another name.")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", content=_POLICY, **{"http-equiv": "Content-Security-Policy"}),
        tag("meta", name="viewport", content="width=device-width"),
        tag("meta", name="color-scheme", content="light dark"),
        tag("title", title),
    )
    body = tag("body", content, style="margin:1em 2em")
    storage.make_folder(storage.parent(url))
    storage.write(url, f"{_START}{head}{body}</html>\n".encode())
    log.info(f"Wrote {url}.")


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("tr", *(tag("th", head) for head in heads)), *body)


def bar_table(heads: Sequence[str], rows: Sequence[Sequence[object]], sizes: list[int]) -> Markup:
    """A table with a bar after each row."""
    bars = (
        tag("div", class_="bar", style=f"height:.9em;width:{share}") if size else ""
        for size, share in zip(sizes, _shares(sizes), strict=True)
    )
    tracks = (tag("div", bar, class_="track") for bar in bars)
    return table([*heads, ""], ([*row, track] for row, track in zip(rows, tracks, strict=True)))


def columns(sizes: list[int], labels: list[str], ends: tuple[str, str]) -> Markup:
    """Returns a column chart. `labels` show on hovering, and `ends` go under its two ends."""
    bars = (
        tag("div", class_="bar", style=f"height:{share}", title=label)
        for share, label in zip(_shares(sizes), labels, strict=True)
    )
    axis = tag("div", *(tag("span", end) for end in ends), class_="axis")
    width = f"max-width:{max(len(sizes) * 40, 240)}px"
    return tag("div", tag("div", *bars, class_="columns"), axis, style=width)


def _shares(sizes: list[int]) -> list[str]:
    largest = max([1, *sizes])
    return [f"{size / largest:.1%}" for size in sizes]
