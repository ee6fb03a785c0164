"""`tfshards import-datastore`: a kNN datastore to a row dataset."""

from collections.abc import Sequence

from typing_extensions import Unpack

from tfshards._base.choices import DatastorePreset
from tfshards._build.build import build
from tfshards._build.options import RowOptions
from tfshards._build.signatures import takes
from tfshards._commands.keywords import RowKeywords
from tfshards._format.dataset import Dataset
from tfshards._sinks.row_shards import RowShards
from tfshards._sources.arrays.datastore import Datastores, find_stores
from tfshards._stages.shuffle import Shuffle
from tfshards._storage import storage


@takes(RowOptions)
def import_datastore(
    prefix: storage.PathLike,
    out_dir: storage.PathLike,
    *,
    dimension: int | None = None,
    preset: DatastorePreset | None = None,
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
    """
    stores = find_stores(prefix, langs, preset, dimension)
    source, rows = Datastores(stores, drop_unfilled), RowOptions(**options)
    return build("import-datastore", source, [Shuffle(rows.seed)], RowShards(out_dir, rows), rows)
