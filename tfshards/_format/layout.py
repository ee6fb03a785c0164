"""The names of the files in a dataset's folder."""

import re

MANIFEST = "manifest.json"
TOKENIZER = "tfshards-tokenizer.json"
PIECES = "tfshards-tokenizer.model"  # Replaces `TOKENIZER` for a SentencePiece model.
COLUMNS = "tfshards-columns.json"  # How the fields nest, if they came from a table.
EXPORT = "export.json"  # Lists the files of an export.
# Replaces `EXPORT` where other programs read every file in the folder.
HIDDEN_EXPORT = ".tfshards-export.json"
WORK = ".tfshards-work"  # Exists only while a dataset is being written.
JOB = "job.json"  # In `WORK`.

TOKEN_SHARD = re.compile(r"tokens-\d{5,}\.tfrecord")
SHARD = re.compile(rf"{TOKEN_SHARD.pattern}|rows-\d{{5,}}-of-\d{{5,}}\.tfrecord")
INDEX = re.compile(
    r"(index|origins)-\d{5,}\.bin"
    r"|tfshards-(fields(-\d{5,})?\.sqlite|(inputs-\d{5,}|columns)\.json)"
)
SELECTION = re.compile(r"selection-[0-9a-f]{16}\.bin")
_DATA_FILE = re.compile(
    "|".join([SHARD.pattern, INDEX.pattern, *map(re.escape, [TOKENIZER, PIECES])])
)


def token_shard(number: int) -> str:
    return f"tokens-{number:05d}.tfrecord"


def row_shard(number: int, count: int) -> str:
    return f"rows-{number:05d}-of-{count:05d}.tfrecord"


def shard_index(number: int) -> str:
    return f"index-{number:05d}.bin"


def origins_of(index_name: str) -> str:
    return index_name.replace("index", "origins")


def field_index(part: int) -> str:
    """Names a file of the field index. Part 0 is the first write, and each append adds a part."""
    return f"tfshards-fields-{part:05d}.sqlite" if part else "tfshards-fields.sqlite"


def input_list(part: int) -> str:
    return f"tfshards-inputs-{part:05d}.json"


def is_data_file(name: str) -> bool:
    """Whether this is the name of a shard, an index or another file that the format defines.

    >>> is_data_file("tokens-00003.tfrecord"), is_data_file("../tokens-00003.tfrecord")
    (True, False)
    """
    return bool(_DATA_FILE.fullmatch(name))


def is_plain_name(name: str) -> bool:
    """Whether a job may give this name to a further file of its own, such as a table of indices.

    >>> is_plain_name("notes_0.npy"), is_plain_name("../notes"), is_plain_name(MANIFEST)
    (True, False, False)
    """
    return bool(re.fullmatch(r"\w[\w.-]*", name)) and name != MANIFEST
