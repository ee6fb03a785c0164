"""The scripts have no `--overwrite`. Each replaces its own results, and no other dataset."""

from tfshards._base.errors import DatasetError
from tfshards._build.options import RowOptions
from tfshards._format.manifest import find_manifest
from tfshards._storage import storage


def replacing_own(out_dir: str, command: str) -> RowOptions:
    """Returns options that overwrite, unless `out_dir` holds another command's dataset."""
    old = find_manifest(storage.to_url(out_dir))
    if old and old.recipe.get("command") != command:
        raise DatasetError(
            f"{out_dir} holds a dataset made by {old.recipe.get('command')}. Choose another folder."
        )
    return RowOptions(overwrite=True)
