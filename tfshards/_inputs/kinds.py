"""What a file is, from its name and its first bytes, and which command takes it."""

import codecs
import functools
import json
import re
from collections.abc import Collection
from typing import NamedTuple

from tfshards._base.errors import InputError
from tfshards._format import framing
from tfshards._inputs import compression
from tfshards._inputs.compression import Peek
from tfshards._storage import storage

START_BYTES = 1 << 12
_FIRST_LINE_BYTES = 1 << 20
LFS_MAGIC = b"version https://git-lfs.github.com/spec/v1"

TEXT_TABLES = ("jsonl", "json", "csv", "tsv")
TABLES = (*TEXT_TABLES, "parquet", "arrow")
TEXTS = ("text", *TEXT_TABLES)
ARCHIVES = ("tar", "zip")


class Kind(NamedTuple):
    """A file's format and compression.

    Attributes:
        format: A key of `_FORMATS`. Anything that is not recognized is `unknown`, whether it is
            text or bare numbers.
        is_guess: Whether the format was guessed from the text, although the name does not say so.
    """

    format: str
    compression: str | None = None
    is_guess: bool = False


class _Format(NamedTuple):
    what: str
    remedy: str
    suffixes: str = ""
    magic: tuple[bytes, ...] = ()


_TABLE = "`tfshards import-table` imports its rows, and `tfshards tokenize` its text."
_UNPACK = "Unpack it, and give the folder."
_OWN_READER = "Read it with its own library, and pass the rows to `tfshards.write`."
_FILES = "`tfshards import-files` imports folders of such files as they are."
_FORMATS = {
    "unknown": _Format("of no format that tfshards knows", _OWN_READER),
    "text": _Format("plain text", "`tfshards tokenize` takes it.", "txt md"),
    "jsonl": _Format("JSON Lines", _TABLE, "jsonl ndjson json"),
    "json": _Format("JSON", _TABLE),
    "csv": _Format("a CSV file", _TABLE, "csv"),
    "tsv": _Format("a TSV file", _TABLE, "tsv tab"),
    "parquet": _Format("a Parquet file", _TABLE, "parquet pq", (b"PAR1\x15",)),
    "arrow": _Format("an Arrow file", _TABLE, "arrow arrows feather", (b"ARROW1\0\0",)),
    "tfrecord": _Format(
        "a TFRecord file",
        "`tfshards reshard` makes a dataset of it, and `tfshards tokenize` takes a text feature.",
        "tfrecord tfrecords",
    ),
    "warc": _Format(
        "a WARC file", "`tfshards tokenize` takes those of text, called WET.", magic=(b"WARC/1.",)
    ),
    "tar": _Format(
        "a tar archive",
        "`tfshards tokenize` takes one of text, and `tfshards import-files` one of WebDataset. "
        "Unpack any other.",
        "tar tgz txz",
    ),
    "zip": _Format(
        "a zip archive",
        "`tfshards tokenize` takes one of text. Unpack any other.",
        "zip",
        (b"PK\x03\x04", b"PK\x05\x06"),
    ),
    "hdf5": _Format(
        "an HDF5 file", "`tfshards import-hdf5` takes it.", magic=(b"\x89HDF\r\n\x1a\n",)
    ),
    "npy": _Format(
        "a numpy array",
        "`tfshards import-memmap` imports its rows, and `tfshards import-tokens` its token ids.",
        magic=(b"\x93NUMPY",),
    ),
    "npz": _Format("an .npz file", "`tfshards import-memmap` takes it."),
    "lfs": _Format(
        "a Git LFS pointer, and not the data that it stands for",
        "Fetch the data with `git lfs pull`.",
        magic=(LFS_MAGIC,),
    ),
    "html": _Format(
        "a web page (HTML or XML), and not the data that its name promises",
        "A download may have got a login page, a preview or an error. Fetch the raw file.",
    ),
    "arrayrecord": _Format(
        "an ArrayRecord file", _OWN_READER, magic=(b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f",)
    ),
    "excel": _Format(
        "a spreadsheet or an office document",
        "Save it as CSV or as text, in UTF-8.",
        magic=(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1",),
    ),
    "7z": _Format("a 7z or RAR archive", _UNPACK, "7z", (b"7z\xbc\xaf\x27\x1c", b"Rar!\x1a\x07")),
    "lz4": _Format(
        "compressed with LZ4 or Snappy",
        "Decompress it.",
        magic=(b"\x04\x22\x4d\x18", b"\xff\x06\0\0sNaPpY"),
    ),
    "avro": _Format("an Avro file", _OWN_READER, magic=(b"Obj\x01\x02", b"Obj\x01\x04")),
    "sqlite": _Format("an SQLite database", _OWN_READER, magic=(b"SQLite format 3\0",)),
    "torch": _Format("a file of PyTorch's", _OWN_READER),
    "pdf": _Format("a PDF file", "Extract its text first.", magic=(b"%PDF-1.", b"%PDF-2.")),
    "image": _Format(
        "an image", _FILES, magic=(b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff\xe0", b"\xff\xd8\xff\xe1")
    ),
}
_BY_SUFFIX = {each: name for name, known in _FORMATS.items() for each in known.suffixes.split()}
_MAGIC = tuple(magic for known in _FORMATS.values() for magic in known.magic)
_ZIPPED = {"npz": "npz", "pt": "torch", "pth": "torch"}
_ZIPPED |= dict.fromkeys(["xlsx", "xlsm", "ods", "docx", "odt", "pptx"], "excel")
_DATA = re.compile(r"(\.(bin|idx|ds|np[yz]|h5|hdf5?)\b|[-_]of[-_]\d{4})[^/]*$", re.IGNORECASE)
_ARROW_STREAM = re.compile(rb"\xff{4}...\0\x10\0\0\0\0\0\x0a\0", re.DOTALL)
_TEXT = re.compile(rb"[^\0-\x08\x0e-\x1f]+")
_MARKUP_NAME = re.compile(r"\.(x?html?|xml|txt|md)\b[^/]*$", re.IGNORECASE)
_WEB_PAGE = re.compile(
    r"\s*(<\?xml[^>]*>\s*)?(<!--((?!-->).)*-->\s*)*<(!doctype\s+html|html|head|body|error)[\s>]",
    re.IGNORECASE | re.DOTALL,
)
_PANDAS_START = re.compile(r'\{"(0":\{|[^"]*":\{"\d+":|columns":\[|schema":\{"fields")')
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def _suffixes(name: str) -> list[str]:
    return ["", "", *storage.base_name(name).lower().split(".")[1:]]


def is_data(name: str) -> bool:
    """Whether a name is that of a file of many records, as opposed to a text or an image.

    >>> is_data("a.jsonl.gz"), is_data("news-00001-of-00100"), is_data("tales-1-of-3.txt")
    (True, True, False)
    """
    return by_name(name).format in (*TABLES, *ARCHIVES, "tfrecord") or bool(_DATA.search(name))


def by_name(name: str) -> Kind:
    """Returns the kind that a file's name suggests.

    >>> by_name("a/b.JSONL.zst")
    Kind(format='jsonl', compression='zst', is_guess=False)
    """
    return _by_endings(storage.base_name(name).partition(".")[2])


@functools.lru_cache(256)
def _by_endings(endings: str) -> Kind:
    *_, before, last = "", *endings.lower().split(".")
    packed = compression.BY_SUFFIX.get(last)
    return Kind(_BY_SUFFIX.get(last) or _BY_SUFFIX.get(before if packed else "", "unknown"), packed)


def identify(
    name: str, peek: Peek, encoding: str = "utf-8", *, given: str = "auto", is_table: bool = False
) -> Kind:
    """Returns a file's kind. Its first bytes override its name, and `given` overrides both.

    What a failed download leaves is never taken for data, unless `given` is `text`. With
    `is_table`, the file is meant as data whatever its name.
    """
    named, start = by_name(name), peek(START_BYTES)
    # Under the name of a compression, a page is wrong even where text would be right.
    if named.compression and _is_web_page(start, encoding):
        return Kind("html")
    # A TFRecord begins with a length, which can look like any compression's magic number, so
    # formats are checked before compressions.
    found, packed = _by_magic(start, name), None
    if not found and (packed := compression.by_magic(start) or named.compression):
        inside = functools.partial(compression.peek_inside, peek, packed)
        found = _by_magic(content := inside(START_BYTES), name)
        # Text and numbers can begin like compressed data by chance. So unless the name agrees, the
        # data must really decompress, and with zlib to a known format.
        if (found if packed == "zlib" else content) or packed == named.compression:
            peek, start = inside, content
        else:
            packed = named.compression
    is_table |= given != "auto" or (is_data(name) and not _MARKUP_NAME.search(name))
    if given != "text" and (found == "lfs" or (is_table and _is_web_page(start, encoding))):
        return Kind(found or "html")
    chosen = given if given != "auto" else found or named.format
    if chosen in ("jsonl", "json"):
        has_lines = given == "jsonl" or bool({"jsonl", "ndjson"} & set(_suffixes(name)))
        chosen = _json_format(start, peek, encoding, has_lines=has_lines)
    may_be_json = given == "auto" and chosen in ("text", "unknown")
    if may_be_json and _JSON_START.match(decoded_start(start, encoding)):
        return Kind(_json_format(start, peek, encoding), packed, is_guess=True)
    return Kind(chosen, packed)


def _is_web_page(start: bytes, encoding: str) -> bool:
    """Whether a text begins as a page does. A table's first cell may hold a whole page, too."""
    text = decoded_start(start, encoding)
    return bool(_WEB_PAGE.match(text)) and not re.match(r"(?i).*</html>[,;\t|]", text)


def _by_magic(start: bytes, name: str) -> str | None:
    if framing.record_length(start[: framing.HEADER_BYTES]) is not None:
        return "tfrecord"
    if start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in start[:257]:
        return "tar"
    if not start.startswith(_MAGIC):
        return "arrow" if _ARROW_STREAM.match(start) else None
    found = next(key for key, known in _FORMATS.items() if start.startswith(known.magic))
    return _ZIPPED.get(_suffixes(name)[-1], found) if found == "zip" else found


def decoded_start(start: bytes, encoding: str) -> str:
    """Decodes a file's first bytes leniently. Any bad bytes are reported later, by its reader."""
    try:
        return codecs.decode(start, encoding, "replace").removeprefix("\ufeff")
    except UnicodeError:
        return ""


def _json_format(start: bytes, peek: Peek, encoding: str, *, has_lines: bool = False) -> str:
    """Tells JSON Lines from an array, from objects of several lines, and from a wrapped table.

    With `has_lines`, the name says that a line is a row, even if there is only one.
    """
    if not re.search(r"\S.*[\r\n]\s*\S", text := decoded_start(start, encoding)):
        text = decoded_start(start := peek(_FIRST_LINE_BYTES), encoding)
    first, *rest = re.split(r"\s*[\r\n]", text.strip(), maxsplit=1)
    if first.startswith("[") and rest:
        return "jsonl" if _is_json(first) else "json"
    if first.startswith("[") or (rest and first.endswith(tuple("{[,"))):
        return "json"
    may_be_table = not rest and (not has_lines or _PANDAS_START.match(first))
    # A line that is broken stays JSON Lines, whose reader can skip it.
    return (
        "json" if may_be_table and (len(start) == _FIRST_LINE_BYTES or _is_json(first)) else "jsonl"
    )


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def is_text(start: bytes) -> bool:
    return bool(_TEXT.fullmatch(start))


def peek_at(url: str) -> Peek:
    return functools.lru_cache(2)(functools.partial(storage.read, url, 0))


def what(format: str) -> str:
    return _FORMATS[format].what


def describe(name: str, kind: Kind) -> str:
    """Returns a message that says what a file is, and which command can read it."""
    known = _FORMATS[kind.format]
    if kind.compression and kind.format == "unknown":
        return f"{name} is compressed. Decompress it."
    is_read = kind.format in (*TABLES, "text", "warc", "tar", "zip") or (
        kind.format == "tfrecord" and kind.compression in ("gz", "zlib")
    )
    if kind.compression and not is_read:
        return f"{name} is {known.what}, compressed. Decompress it first. Then {known.remedy}"
    return f"{name} is {known.what}. {known.remedy}"


def require(name: str, url: str, formats: Collection[str]) -> None:
    """Refuses a file that is compressed, or is plainly of another format."""
    kind = identify(name, peek := peek_at(url))
    if kind.format in TEXTS and not kind.compression and not is_text(peek(START_BYTES)):
        return  # Bare numbers may have any name, and may begin like JSON.
    if kind.compression or kind.format not in (*formats, "unknown"):
        raise InputError(describe(name, kind))
