"""What a Beam worker does with an element: it runs a bundle of steps, and saves their results."""

import contextlib
import hashlib
import importlib.metadata
import json
import pickle
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tfshards import __version__
from tfshards._base.errors import Error, StorageError, WorkerError
from tfshards._storage import storage
from tfshards._storage.outages import patiently

# User code runs in one thread at a time, since it seeds the global `random` and `np.random`. Each
# thread loads its own context, so that no tokenizer is shared between threads.
_USER_CODE = threading.Lock()
_loaded = threading.local()


class Piece(NamedTuple):
    """The byte range of one pickle in a wave's file.

    Its digest travels with the pipeline, so a worker can detect a file that was altered in storage.
    """

    start: int
    stop: int
    sha256: str


def masked(content: bytes, key: bytes, start: int) -> bytes:
    """Encrypts or decrypts the pickle at byte `start`, since a URL in it may have a password.

    A driver that is killed leaves its wave's file behind, and the key travels with the pipeline.
    """
    mask = hashlib.shake_256(key + start.to_bytes(8, "big")).digest(len(content))
    return (np.frombuffer(content, np.uint8) ^ np.frombuffer(mask, np.uint8)).tobytes()


class Wave(NamedTuple):
    url: str
    key: bytes
    context: Piece
    versions: dict[str, str]
    runs_user_code: bool

    def result_url(self, bundle: Piece) -> str:
        return f"{self.url}-{bundle.start:016d}.json"

    def load(self, piece: Piece) -> Any:
        content = masked(storage.read(self.url, piece.start, piece.stop), self.key, piece.start)
        if hashlib.sha256(content).hexdigest() != piece.sha256:
            raise StorageError(f"{self.url} is not what the driver wrote.")
        return pickle.loads(content)


def versions(packages: Iterable[str]) -> dict[str, str]:
    found = {"tfshards": __version__}
    for name in {*packages} - {*found}:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def run_bundle(element: tuple[int, int, str], wave: Wave) -> None:
    """Runs a bundle of steps, and saves their results or their error for the driver.

    A storage error is raised instead, so that Beam's runner may try the bundle again.
    """
    bundle = Piece(*element)
    if not storage.info(wave.url):  # The driver has finished or abandoned this wave.
        return
    try:
        report = _report(bundle, wave)
        storage.write(wave.result_url(bundle), json.dumps(report).encode(), sync=False)
    except StorageError:
        if storage.info(wave.url):
            raise


def _report(bundle: Piece, wave: Wave) -> dict[str, Any]:
    try:
        with _USER_CODE if wave.runs_user_code else contextlib.nullcontext():
            context = _context(wave)
            return {"results": [patiently(step.run, context) for step in wave.load(bundle)]}
    except StorageError:
        raise
    except Error as error:
        return {"error": type(error).__name__, "message": str(error)}


def _context(wave: Wave) -> Any:
    if getattr(_loaded, "url", None) != wave.url:
        here = versions(wave.versions)
        for name, version in wave.versions.items():
            if here.get(name) != version:
                raise WorkerError(
                    f"A Beam worker has {name} {here.get(name, 'missing')}, and the driver has "
                    f"{version}. Install the same on both, so that the output is the same."
                )
        _loaded.context, _loaded.url = wave.load(wave.context), wave.url
    return _loaded.context
