"""`build_knn`: from a dataset's keys to a FAISS index."""

import contextlib
import dataclasses
import math
import operator
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfshards._base import log
from tfshards._base.choices import Metric
from tfshards._base.errors import DatasetError, OptionError, check_choice, check_int
from tfshards._base.words import counted, without_secrets
from tfshards._build.progress import progress_bar
from tfshards._format import references
from tfshards._format.ranges import Ranges
from tfshards._format.selection import Selection, opened
from tfshards._format.stored import Stored
from tfshards._memory import knn_folder
from tfshards._memory.knn import KnnIndex
from tfshards._memory.knn_folder import About, Content
from tfshards._memory.knn_keys import Keys
from tfshards._storage import storage

_EXACT_ROWS = 100_000
_UNCOMPRESSED_VALUES = 1 << 32
_CODE_BYTES = 64
_MAX_LISTS, _PROBED_LISTS = 1 << 13, 32
_LEAST_SAMPLE, _SAMPLE_PER_LIST = 1 << 16, 64
_CHECKED_KEYS, _CHECKED_QUANTILE, _ERROR_GROWTH = 1 << 12, 0.98, 2


def build_knn(
    dataset: storage.PathLike | Selection,
    out_dir: storage.PathLike,
    *,
    field: str = "keys",
    factory: str = "auto",
    metric: Metric = "l2",
    seed: int = 0,
    overwrite: bool = False,
) -> KnnIndex:
    """Builds a FAISS index of a field of vectors, saves it in a folder, and returns it.

    The keys are streamed, so only the index and its training sample must fit in memory. Rows whose
    key is all zeros, or is not finite, are counted and left out. If the folder has an index from
    before the dataset grew, only the new rows are added. With `auto`, it is built afresh if it has
    been outgrown, or if the new keys are unlike those that it was trained on.

    Args:
        dataset: A dataset of rows, or a selection of one.
        out_dir: The folder for the index, or its URL.
        field: The field that holds the keys.
        factory: A string for `faiss.index_factory`, such as `IVF4096,PQ64`. With `auto`, the search
            is exact for up to 100,000 rows, and approximate for more.
        metric: `l2` for the squared Euclidean distance, or `ip` for the inner product.
        seed: The seed that chooses the keys to train on.
        overwrite: Build it afresh, and replace any index that the folder has.
    """
    knn_folder.import_faiss()
    check_choice("metric", metric, Metric)
    if not isinstance(factory, str):
        raise OptionError(f'factory must be a string, such as "IVF4096,PQ64"; got {factory!r}.')
    data, folder = opened(dataset), storage.to_url(out_dir)
    keys, manifest = Keys(data, field), data.manifest
    members = data.choice.numbers if data.choice else Ranges.below(data.count)
    about = About(
        path=references.relative_path(data.path, folder),
        absolute_path=without_secrets(data.path),
        shards=len(manifest.shards),
        sha256=references.content_digest(manifest),
        field=field,
        factory=auto_factory(data.count, keys.width) if factory == "auto" else factory,
        is_auto=factory == "auto",
        metric=metric,
        seed=check_int("seed", seed, 0),
        copied=knn_folder.small_fields(manifest.schema, field),
        runs=len(members.starts),
    )
    storage.make_folder(folder)
    if (old := knn_folder.found_in(folder)) is None:
        knn_folder.check_free(folder)
    content = None
    if old and overwrite is not True:
        content = _earlier(folder, old, about, data, members)
        about = dataclasses.replace(about, copied=old.copied, error=old.error)
        if content.members.count == members.count:
            about = dataclasses.replace(about, factory=old.factory, crc32c=old.crc32c)
            if about != old:  # The dataset has moved, or has grown outside the selection.
                knn_folder.describe(folder, about)
            return KnnIndex(data.whole, about, content)
        if old.factory != about.factory:
            log.info(f"{data.name} has outgrown {old.factory}, so its index is built afresh.")
            content = None
        elif _coding_error(content.faiss_index, about, keys) > _ERROR_GROWTH * old.error:
            log.info(f"{data.name} has keys of a new kind, so its index is built afresh.")
            content = None
    if content is None:
        about, index = _trained(about, keys)
        about = dataclasses.replace(about, error=_coding_error(index, about, keys))
        content = Content(index, Ranges.below(0), b"")
    content = _filled(content, members, about, data, keys)
    knn_folder.write(folder, about, content)
    return KnnIndex(data.whole, about, content)


def auto_factory(rows: int, width: int) -> str:
    """Chooses a kind of index that is quick to search, and fits in memory.

    >>> auto_factory(10**5, 1024), auto_factory(10**6, 1024), auto_factory(10**8, 1024)
    ('Flat', 'IVF1024,SQ8', 'IVF8192,PQ64np')
    >>> auto_factory(10**8, 100)
    'Pad128,IVF8192,PQ64np'
    """
    if rows <= _EXACT_ROWS:
        return "Flat"
    lists = min(2 ** round(math.log2(rows) / 2), _MAX_LISTS)
    if width <= _CODE_BYTES or rows * width <= _UNCOMPRESSED_VALUES:
        return f"IVF{lists},SQ8"
    padding = f"Pad{width + -width % _CODE_BYTES}," if width % _CODE_BYTES else ""
    # "np" saves minutes of training for polysemous codes, which a search does not use.
    return f"{padding}IVF{lists},PQ{_CODE_BYTES}np"


def _earlier(folder: str, old: About, new: About, data: Stored, members: Ranges) -> Content:
    """Reads a folder's index, if it is what this call would have built before any appends."""

    def refusal(difference: str) -> DatasetError:
        return DatasetError(
            f"{folder} holds an index {difference}. Choose another folder, or replace it with "
            "overwrite=True."
        )

    if not old.fits(data):
        raise refusal(f"of another dataset, or of a later version: {old.absolute_path}")
    for name in ("field", "metric", "seed", *([] if old.is_auto and new.is_auto else ["factory"])):
        if (was := getattr(old, name)) != getattr(new, name):
            raise refusal(f"with {name}={was!r}, and not {getattr(new, name)!r}")
    content = knn_folder.read(folder, old)
    if members.part(0, content.members.count).combined(content.members, operator.ne).count:
        raise refusal(f"of other rows of {data.path}")
    return content


def _trained(about: About, keys: Keys) -> tuple[About, Any]:
    """Returns an empty index that is ready for keys, and takes row numbers as their ids."""
    faiss = knn_folder.import_faiss()
    metric = faiss.METRIC_L2 if about.metric == "l2" else faiss.METRIC_INNER_PRODUCT
    with _explained(about):
        index = faiss.index_factory(keys.width, about.factory, metric)
    inverted = faiss.try_extract_index_ivf(index)
    if inverted:
        inverted.nprobe = min(_PROBED_LISTS, inverted.nlist)
    if not index.is_trained:
        size = max(_LEAST_SAMPLE, _SAMPLE_PER_LIST * inverted.nlist if inverted else 0)
        sample = keys.sample(size, about.seed)
        if about.is_auto and 2 * len(sample) < _LEAST_SAMPLE:  # Nearly all its rows are unfilled.
            return _trained(dataclasses.replace(about, factory="Flat"), keys)
        if not len(sample):
            raise keys.none_usable()
        log.info(f"Training {about.factory} on {counted(len(sample), 'key')}.")
        with _explained(about):
            index.train(sample)
    is_transformed = isinstance(index, faiss.IndexPreTransform)
    inner = faiss.downcast_index(index.index) if is_transformed else index
    has_ids = isinstance(inner, faiss.IndexIVF | faiss.IndexIDMap)
    return about, index if has_ids else faiss.IndexIDMap(index)


def _coding_error(index: Any, about: About, keys: Keys) -> float:
    """Returns the squared distance within which nearly all keys lie from their compressed form.

    It is 0 unless `auto` has compressed them, since FAISS cannot tell it for every kind of index.
    """
    if not about.is_auto or about.factory == "Flat":
        return 0.0
    sample = keys.sample(_CHECKED_KEYS, about.seed + 1)
    errors = index.sa_decode(index.sa_encode(sample)).astype(np.float64) - sample
    return float(np.quantile((errors**2).sum(1), _CHECKED_QUANTILE))


def _filled(content: Content, members: Ranges, about: About, data: Stored, keys: Keys) -> Content:
    """Adds the members that an index has not been offered yet."""
    index, first, copies = content.faiss_index, content.members.count, bytearray(content.copies)
    schema = {name: data.manifest.schema[name] for name in about.copied}
    with progress_bar("build_knn", members.count - first, "row") as bar:
        for count, vectors, numbers, columns in keys.blocks(first, schema):
            with _explained(about):
                index.add_with_ids(vectors, numbers)
            rows = np.empty(count, knn_folder.row_dtype(schema, about.copied))
            for name, values in columns.items():
                rows[name] = values
            copies += rows.tobytes()
            bar.update(count)
    if not index.ntotal:
        raise keys.none_usable()
    keys.report_left_out()
    return Content(index, members, copies)


@contextlib.contextmanager
def _explained(about: About) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = re.sub(r"(?s)^Error in .*?:\d+: (Error: .*? failed: )?", "", str(error))
        raise OptionError(
            f"FAISS cannot build factory={about.factory!r} from these keys: {reason.rstrip('.')}. "
            'Choose another, or "auto".'
        ) from None
