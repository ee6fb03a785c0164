"""`tfshards import-datastore`: a kNN datastore to a row dataset."""

import re
from collections.abc import Sequence

from typing_extensions import Unpack

from tfshards._base.errors import as_names, check_choice, check_int
from tfshards._build.growth import Base
from tfshards._build.job import Job
from tfshards._build.options import RowKeywords, RowOptions, takes
from tfshards._build.recipe import make_recipe
from tfshards._build.row_writer import write_rows
from tfshards._format.dataset import Dataset
from tfshards._sources.arrays import datastore
from tfshards._storage import storage


@takes(RowOptions)
def import_datastore(
    prefix: storage.PathLike,
    out_dir: storage.PathLike,
    *,
    dimension: int | None = None,
    preset: str | None = None,
    langs: Sequence[str] = (),
    drop_unfilled: bool = False,
    **options: Unpack[RowKeywords],
) -> Dataset:
    """Imports a kNN-LM or kNN-MT datastore as the features `keys`, `vals` and perhaps `lang`.

    Args:
        prefix: The part of the files' paths before `_keys.npy`, `.subset.0_keys.npy` or
            `.subset.LANG.0_keys.npy`.
        out_dir: The dataset's folder.
        dimension: The width of a key. It follows from the files' sizes, and is checked if given.
        preset: The dtypes, which the files do not record: `fp32`, `fp16` or `knn-transformers`.
        langs: The languages to take, in order. By default, all that have subsets.
        drop_unfilled: Leave out the rows whose key is all zeros. They are counted either way.

    Returns:
        The dataset, opened.
    """
    write = RowOptions(**options)
    if preset is not None:
        check_choice("preset", preset, list(datastore.PRESETS))
    width = None if dimension is None else check_int("dimension", dimension, 1)
    url = re.sub(r"_(keys|vals)\.npy$", "", storage.to_url(prefix))
    found = datastore.find_prefixes(url, as_names("langs", langs))
    stores = [datastore.open_store(each, lang, preset, width) for each, lang in found]
    return write_stores(stores, out_dir, write, drop_unfilled)


def write_stores(
    stores: Sequence[datastore.Store],
    out_dir: storage.PathLike,
    write: RowOptions,
    drop_unfilled: bool,
) -> Dataset:
    if base := Base.of(storage.to_url(out_dir), write, "import-datastore"):
        new = set(base.new_among([file for store in stores for file in store.files]))
        if not (stores := [store for store in stores if new.intersection(store.files)]):
            return base.as_it_is()
    schema = datastore.checked_schema(stores)
    settings = {
        "keys": str(schema["keys"]),
        "drop_unfilled": bool(drop_unfilled),
        **write._recipe(),
    }
    files = [file for store in stores for file in store.files]
    recipe = make_recipe("import-datastore", settings, files)
    job = Job(storage.to_url(out_dir), write, recipe, inputs=files, base=base)
    return write_rows(job, datastore.store_source(stores, drop_unfilled), schema)
