"""The commands. Their flags, defaults and help come from the functions of the same names."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Command:
    """A command.

    Attributes:
        name: With `_` for `-`, also the name of its function in `tfshards`.
        arguments: Its positional arguments, as the help shows them. `...` means one or more.
        summary: One line for the list of commands, which must not wait for any import.
        example: Its arguments in a typical call.
        writes: Whether it writes a dataset, and so takes the flags of `WriteOptions`.
    """

    name: str
    arguments: str
    summary: str
    example: str
    writes: bool = False


COMMANDS = {
    command.name: command
    for command in [
        Command(
            "tokenize",
            "INPUT...",
            "Text, JSON Lines or Parquet to token shards",
            "'corpus/*.jsonl.zst' --tokenizer=gpt2 --out_dir=data/train",
            writes=True,
        ),
        Command(
            "adopt",
            "INPUT...",
            "Index existing TFRecord files where they lie",
            "'pile/*.tfrecords' --token_key=text --out_dir=data/pile",
            writes=True,
        ),
        Command("inspect", "DATASET", "What a dataset holds, and how it was made", "data/train"),
        Command("head", "DATASET", "A few records, with tokens as text", "data/train --count=2"),
        Command("verify", "DATASET", "Name every damaged file", "data/train"),
    ]
}
