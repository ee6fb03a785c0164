"""How a manifest says what its dataset was made from."""

from typing import Any, TypedDict


class RecipeInputs(TypedDict, total=False):
    """The inputs of a command. If the input was an iterable, only `repeatable` is present.

    Attributes:
        repeatable: Whether they can be read again, which a pipe or an iterable cannot.
        count: The number of files.
        size: The total size of the files in bytes.
        sha256: A digest of the URL, size and stamp of every file.
        files: The `url`, `size` and `stamp` of each of the first thousand files.
        taken: What an append compares its inputs with, unless a file of the dataset lists that.
        unstamped: Present if a later file has no time or ETag that would show a change.
    """

    repeatable: bool
    count: int
    size: int
    sha256: str
    files: list[dict[str, Any]]
    taken: list[list[Any]]
    unstamped: bool


class Recipe(TypedDict, total=False):
    """What decides a dataset's bytes. It is empty in a manifest that another program wrote.

    `options` has only those of the command's options that decide the bytes.
    """

    command: str
    options: dict[str, Any]
    inputs: RecipeInputs


class JobRecipe(Recipe, total=False):
    """The recipe of an unfinished job, and what else a rerun needs in order to keep its work.

    Attributes:
        software: The version of each package that does the work.
        division: What decides how the input is divided into tasks, without deciding the output.
        replacing: Whether finished files are staged, since an older dataset has their names.
        total_weight: What the weights of all the tasks add up to, if that is known.
    """

    software: dict[str, str]
    division: dict[str, Any]
    replacing: bool
    total_weight: int | None
