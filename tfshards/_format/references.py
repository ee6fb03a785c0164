"""How a saved plan, selection or kNN index names a dataset: by its content, and by two paths."""

import dataclasses
import hashlib
import json
import posixpath
from collections.abc import Iterator, Mapping

from tfshards._base.errors import DatasetError, StorageError
from tfshards._base.words import without_secrets
from tfshards._format.manifest import Manifest, find_manifest
from tfshards._format.stored import Stored
from tfshards._storage import storage


@dataclasses.dataclass(frozen=True)
class Reference:
    """A dataset's `relative_path`, its full path, and the `content_digest` of its first shards."""

    path: str
    absolute_path: str
    shards: int
    sha256: str

    def fits(self, data: Stored) -> bool:
        return content_digest(data.manifest, self.shards) == self.sha256

    def find(self, folder: str, noun: str, file: str) -> Stored:
        """Opens the dataset. The reference lies in `file`, in the `folder` of a saved `noun`."""
        places, others = places_of(self.path, self.absolute_path, storage.real_url(folder)), []
        for data in datasets_at(places, {}):
            if self.fits(data):
                return data
            others.append(data.path)
        if others:
            raise DatasetError(
                f"{others[0]} has been replaced since the {noun} {folder} was made from it: its "
                f"content differs. Put that dataset back, or make the {noun} again."
            )
        raise DatasetError(
            f"The dataset of the {noun} {folder} is not at {', nor at '.join(places)}. Put it "
            f'back, or write its new place as the "path" in the {noun}\'s {file}.'
        )


def content_digest(manifest: Manifest, shards: int | None = None) -> str:
    """Hashes what decides the values in a dataset, or in its first `shards`, and nothing else."""
    content = [
        manifest.kind,
        sorted([name, f.dtype, f.shape, f.stored_as] for name, f in manifest.schema.items()),
        manifest.token_key,
        manifest.samples_per_record,
        sorted(manifest.shared_fields),
        [[each.size, each.crc32c, each.records, each.tokens] for each in manifest.shards[:shards]],
    ]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def is_same_dataset(one: Stored, other: Stored) -> bool:
    """Whether they have the same content, or one has grown from the other."""
    shards = min(len(one.manifest.shards), len(other.manifest.shards))
    return content_digest(one.manifest, shards) == content_digest(other.manifest, shards)


def relative_path(path: str, folder: str) -> str:
    """Returns a path relative to a folder, or unchanged if it is in another store or bucket."""
    (root, inside), (own_root, start) = (_split(each) for each in (path, storage.real_url(folder)))
    if root != own_root:
        return without_secrets(path)
    relative = posixpath.relpath(inside, start)
    if relative.startswith("..") and not root:  # A link may lead to the same folder.
        relative = min(relative, posixpath.relpath(storage.real_url(path), start), key=len)
    return relative


def _split(url: str) -> tuple[str, str]:
    """Divides a URL into its store and the path within that store.

    >>> _split("s3://bucket/a/b"), _split("/a/b")
    (('s3://bucket', '/a/b'), ('', '/a/b'))
    """
    if storage.is_local(url):
        return "", url
    protocol, _, rest = url.partition("://")
    bucket, _, inside = rest.partition("/")
    return f"{protocol}://{bucket}", f"/{inside}"


def places_of(path: str, absolute: str, folder: str) -> list[str]:
    """Returns where to look for a dataset that a file in `folder` names by these two paths."""
    if storage.is_local(path) and not path.startswith("/"):
        root, inside = _split(folder)
        path = root + posixpath.normpath(posixpath.join(inside, path))
    places = list(dict.fromkeys(map(storage.to_url, (path, absolute))))
    is_one = len(places) == 2 and storage.real_url(places[0]) == storage.real_url(places[1])
    return places[1:] if is_one else places


def datasets_at(places: list[str], known: Mapping[str, Stored]) -> Iterator[Stored]:
    """Yields the datasets that are there. Those that are `known` are not opened again."""
    for url in places:
        try:
            if data := known.get(without_secrets(storage.real_url(url))):
                yield data
            elif find_manifest(url):
                yield Stored(url)
        except StorageError as error:
            if storage.is_local(url):
                raise
            raise type(error)(
                f"{error} A saved plan or selection holds no credentials. If its datasets need "
                "any, give them through fsspec's configuration."
            ) from error.__cause__
