"""The commands. Their flags, defaults and help come from the functions of the same names."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tfshards


@dataclasses.dataclass(frozen=True)
class Command:
    """A command.

    Attributes:
        name: The command's name. With `-` replaced by `_`, it names a function in `tfshards`.
        arguments: Its positional arguments, as the help shows them. `...` means one or more, and
            brackets mean that there may be none.
        summary: One line for the list of commands. It is kept here so that the list can be shown
            without importing any command.
        example: Its arguments in a typical call.
        second: The parameter that gets its second positional argument, if it has one.
    """

    name: str
    arguments: str
    summary: str
    example: str
    second: str | None = None

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(tfshards, self.name.replace("-", "_"))


# By the user's job, as in the manual.
GROUPS = {
    "Prepare": [
        Command(
            "tokenize",
            "INPUT...",
            "Text files, tables or archives to token shards",
            "'corpus/*.jsonl.zst' --tokenizer=gpt2 --out_dir=data/train",
        ),
        Command(
            "tokenize-chat",
            "INPUT...",
            "Conversations to token shards with a loss mask",
            "chats.jsonl --tokenizer=gpt2 --chat_template=chat.jinja --out_dir=data/chat",
        ),
        Command(
            "pack",
            "DATASET...",
            "Whole documents to rows of one length",
            "data/chat --seq_len=2048 --out_dir=data/packs",
        ),
        Command(
            "import-table",
            "[INPUT...]",
            "CSV, JSON, Parquet or Arrow tables to row shards",
            "reviews.csv --tokenize=text --tokenizer=gpt2 --out_dir=data/reviews",
        ),
        Command(
            "import-files",
            "INPUT...",
            "A folder for each label, or WebDataset tars, to row shards",
            "photos --seed=0 --out_dir=data/photos",
        ),
        Command(
            "import-hdf5",
            "INPUT...",
            "HDF5 files to row shards",
            "hdf5 --preset=bert --seed=0 --out_dir=data/bert",
        ),
        Command(
            "import-memmap",
            "NAME=PATH...",
            ".npy, .npz and headerless arrays to row shards",
            "'x=arrays/x*.npy' y=arrays/y.bin --dtype=y:int32 --out_dir=data/xy",
        ),
        Command(
            "import-datastore",
            "PREFIX",
            "A kNN datastore to row shards",
            "knn/dstore --preset=fp32 --out_dir=data/knn",
        ),
        Command(
            "import-tokens",
            "INPUT...",
            "The token files of nanoGPT, Megatron and others to token shards",
            "train.bin --dtype=uint16 --eos_id=50256 --out_dir=data/nano",
        ),
        Command(
            "convert",
            "PLUGIN",
            "The rows of a MindRecord plug-in to row shards",
            "my_plugin --index_fields=label --out_dir=data/rows -- --data_dir=raw",
        ),
        Command(
            "adopt",
            "INPUT...",
            "Index existing TFRecord files where they lie",
            "'neo/*.tfrecords' --token_key=text --out_dir=data/neo",
        ),
    ],
    "Curate": [
        Command(
            "select",
            "DATASET",
            "Filter or sample a dataset, without a copy",
            "data/train --where='num_tokens >= 64' --out_dir=data/long",
        ),
        Command(
            "split",
            "DATASET",
            "Divide a dataset by shares or by a field, without a copy",
            "data/train --shares=train:98,validation:2 --out_dir=data/parts",
        ),
        Command(
            "dedup",
            "DATASET",
            "Leave out equal or similar documents, without a copy",
            "data/train --near --against=data/parts/validation --out_dir=data/unique",
        ),
        Command(
            "overlap",
            "DATASET|PLAN",
            "The documents that hold test items, and the steps that trained on them",
            "data/train --items=reviews.csv --out_dir=data/leaks",
        ),
    ],
    "Investigate": [
        Command(
            "inspect",
            "DATASET|PLAN|FILE...",
            "What a dataset holds and how it was made, or a plan's stages",
            "data/train",
        ),
        Command(
            "head", "DATASET|FILE...", "A few records, with tokens as text", "data/train --count=2"
        ),
        Command(
            "query",
            "DATASET",
            "Count and find rows by an indexed field",
            "data/rows --field=label --value=3",
        ),
        Command(
            "find",
            "DATASET|PLAN TEXT",
            "The documents that hold a string, and the steps that trained on them",
            "data/train '12 times 12' --ignore_case",
            second="text",
        ),
        Command(
            "trace",
            "PLAN",
            "What a step of a run gets, or at which step a document comes",
            "plan.json --step=41200",
        ),
    ],
    "Operate": [
        Command(
            "reshard",
            "DATASET...",
            "Merge, split, shuffle or re-encode datasets and TFRecord files",
            "data/wiki data/books --seed=0 --out_dir=data/both",
        ),
        Command(
            "export",
            "DATASET",
            "A dataset to Parquet, JSON Lines, HDF5 or arrays, or for TFDS or DALI",
            "data/knn --to=npy --out_dir=knn-back",
        ),
        Command("verify", "DATASET|FILE...", "Name every damaged file", "data/train"),
    ],
}
COMMANDS = {command.name: command for group in GROUPS.values() for command in group}
