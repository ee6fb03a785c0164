"""Searching a dataset's vectors for their nearest neighbours."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfshards._base import log
from tfshards._base.errors import DatasetError, OptionError, check_int
from tfshards._base.words import counted, without_secrets
from tfshards._format import taking
from tfshards._format.batched import padding_row
from tfshards._format.selection import Selection, opened
from tfshards._format.stored import Stored
from tfshards._memory import knn_folder
from tfshards._memory.knn_folder import About, Content
from tfshards._storage import storage

_MAX_NEIGHBOURS = 1 << 20


class KnnIndex:
    """Finds the rows whose keys are nearest to some queries. `build_knn` and `load_knn` give one.

    Attributes:
        index: The FAISS index, whose ids are row numbers. You can tune it or replace it, for
            example with its copy on a GPU.
        factory: FAISS's name for the kind of index, such as `Flat` or `IVF1024,SQ8`.
    """

    def __init__(self, data: Stored, about: About, content: Content) -> None:
        self.index, self.factory = content.faiss_index, about.factory
        self._data, self._members, self._metric = data, content.members, about.metric
        dtype = knn_folder.row_dtype(data.manifest.schema, about.copied)
        rows = np.ndarray(content.members.count, dtype, content.copies)
        self._copies = {name: rows[name] for name in about.copied}

    def __repr__(self) -> str:
        size, path = counted(self.index.ntotal, "key"), without_secrets(self._data.path)
        return f"<tfshards.memory.KnnIndex {self.factory} of {size} of {path!r}>"

    def search(
        self, queries: Any, k: int, fields: str | Sequence[str] = ()
    ) -> dict[str, np.ndarray]:
        """Returns the `distances`, the `numbers` and some fields of each query's neighbours.

        Each is an array of `[queries, k, ...]`, with the nearest neighbour first. If fewer than `k`
        are found, the rest have the number -1, fields of zeros, and an infinite distance, which is
        negative for inner products.

        Args:
            queries: An array whose last axis is as long as a key. The results have its other axes.
            k: The number of neighbours to find for each query.
            fields: The dataset's fields to give for each neighbour, as `Dataset.take` gives them.
        """
        schema = taking.fields_of(self._data, self._data.manifest.schema, fields or ())
        if taken := sorted(schema.keys() & {"distances", "numbers"}):
            raise OptionError(
                f'The result has its own "{taken[0]}". Get that field with data.take(numbers).'
            )
        queries, k = self._checked(queries), check_int("k", k, 1, _MAX_NEIGHBOURS)
        if queries.size:
            distances, numbers = self.index.search(queries.reshape(-1, self.index.d), k)
        else:  # FAISS would divide by zero, which ends the process.
            distances, numbers = np.zeros((0, k), np.float32), np.zeros((0, k), np.int64)
        is_found = numbers >= 0
        is_full = is_found.all()
        wanted = numbers.ravel() if is_full else numbers[is_found]
        fetched = {name: field for name, field in schema.items() if name not in self._copies}
        values = taking.take(self._data, wanted, fetched) if fetched else {}
        if copied := [name for name in schema if name in self._copies]:
            edges = self._members.edges
            places = wanted - edges[0] if len(edges) == 2 else self._members.before(wanted)
            values |= {name: self._copies[name][places] for name in copied}
        result = {"distances": distances.ravel(), "numbers": numbers.ravel()}
        for name, field in schema.items():
            result[name] = values[name]
            if not is_full:
                result[name] = padding_row(field).repeat(numbers.size, 0)
                result[name][is_found.ravel()] = values[name]
        if not is_full:
            result["distances"][~is_found.ravel()] = np.inf if self._metric == "l2" else -np.inf
        shape = (*queries.shape[:-1], k)
        return {name: each.reshape(shape + each.shape[1:]) for name, each in result.items()}

    def _checked(self, given: Any) -> np.ndarray:
        try:
            queries = np.asarray(given).astype(np.float32, casting="same_kind", copy=False)
        except (TypeError, ValueError, RuntimeError) as error:
            raise OptionError(f"queries must be an array of real numbers: {error}") from None
        if queries.shape[-1:] != (self.index.d,):
            raise OptionError(
                f"The last axis of queries must be {self.index.d:,}, like the keys; got the shape "
                f"{list(queries.shape)}."
            )
        if not (is_finite := np.isfinite(queries)).all():
            place = np.argwhere(~is_finite)[0].tolist()
            raise OptionError(f"queries must be finite; got {queries[tuple(place)]} at {place}.")
        return queries


def load_knn(
    path: storage.PathLike, dataset: storage.PathLike | Selection | None = None
) -> KnnIndex:
    """Loads an index that `build_knn` saved, and opens its dataset.

    It raises an error unless that dataset has the content that the index was built from.

    Args:
        path: The index's folder, or its URL.
        dataset: The dataset, if it has moved. By default it is looked for relative to the index,
            and then where it was.
    """
    folder = storage.to_url(path)
    if (about := knn_folder.found_in(folder)) is None:
        raise DatasetError(f"{folder} has no {knn_folder.ABOUT}. Give the out_dir of build_knn.")
    if dataset is None:
        data = about.find(folder, "index", knn_folder.ABOUT)
    elif not about.fits(data := opened(dataset).whole):
        raise DatasetError(
            f"The index {folder} was built from {about.absolute_path}, and {data.path} has other "
            "content. Give that dataset, or build an index for this one."
        )
    if later := sum(shard.records for shard in data.manifest.shards[about.shards :]):
        log.warning(
            f"{data.path} has gained {counted(later * data.manifest.samples_per_record, 'row')} "
            f"since {folder} was built. To search them too, run build_knn again."
        )
    return KnnIndex(data, about, knn_folder.read(folder, about))
