"""Turning a store's failures into messages, and waiting out those that may pass."""

import contextlib
import errno
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tfshards._base import log
from tfshards._base.errors import OptionError, StorageError
from tfshards._base.words import without_secrets

Result = TypeVar("Result")

_PATIENCE = "TFSHARDS_RETRY_SECONDS"
_DEFAULT_SECONDS = 330  # An outage of five minutes, and time for the store to start.
_LONGEST_WAIT = 10
_LOG_SECONDS = 60
# The stores' libraries raise errors of their own, which are not subclasses of OSError.
_LIBRARIES = {
    *("aiobotocore", "aiohttp", "azure", "botocore", "fsspec", "gcsfs", "google", "s3fs"),
    *("httpx", "httpx2", "huggingface_hub", "requests"),
}
# The errors of a lost connection. They are listed by name, since most of their libraries are not
# imported.
_CONNECTION_ERRORS = {
    *("ConnectionError", "TimeoutError", "IncompleteRead", "gaierror"),
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("HTTPClientError", "IncompleteReadError", "ResponseStreamingError"),  # botocore
    *("NetworkError", "RemoteProtocolError", "TimeoutException"),  # httpx
}
# S3 and its like send these with the status 400, and their own clients try again.
_PASSING_CODES = {
    *("RequestTimeout", "RequestTimeoutException", "PriorRequestNotComplete", "IncompleteBody"),
    *("SlowDown", "Throttling", "ThrottlingException", "RequestThrottled", "RequestLimitExceeded"),
}
_DENIED = (401, 403)
TOO_MANY_FILES = "Raise the limit, as with `ulimit -n 4096`, or pass fewer --workers."


class OutageError(StorageError):
    """The store cannot be reached or is overloaded, which may pass."""


class ForbiddenError(StorageError):
    """HTTP 403. A bucket that may not be listed says so of a missing file too."""


class GaveUpError(StorageError):
    """An outage has outlasted the time allowed for retries, `TFSHARDS_RETRY_SECONDS`."""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    """Returns the HTTP status behind an error of any of the libraries."""
    for each in _causes(error):
        response: Any = getattr(each, "response", None)
        found = [getattr(response, "status_code", None), *map(vars(each).get, ("status", "code"))]
        if isinstance(response, dict):
            found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        for status in found:
            if isinstance(status, int) and 400 <= status < 600:
                return status
    return None


def _s3_code(error: BaseException) -> str | None:
    response = getattr(error, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _is_transient(error: BaseException) -> bool:
    if _PASSING_CODES.intersection(map(_s3_code, _causes(error))):
        return True
    if status := _status(error):
        return status in (408, 429) or (status >= 500 and status != 501)
    names = {kind.__name__ for each in _causes(error) for kind in type(each).__mro__}
    return bool(names & _CONNECTION_ERRORS) and "SSLCertVerificationError" not in names


def is_absence(error: OSError) -> bool:
    """Whether a file is really missing. fsspec reports any failed HTTP request as that."""
    is_reported = isinstance(error, FileNotFoundError | NotADirectoryError)
    return is_reported and _status(error) in (None, 404, 410) and not _is_transient(error)


@contextlib.contextmanager
def reporting(url: str) -> Iterator[None]:
    """Turns a failure of the file system into a message that names `url`."""
    try:
        yield
    except Exception as error:
        is_remote = "://" in url
        if not (isinstance(error, OSError) or (is_remote and _is_of_a_library(error))):
            raise
        kind = _kind_of(error) if is_remote else StorageError
        # A traceback would print the cause, whose message may contain the URL's signature.
        cause = error if without_secrets(url) == url else None
        raise kind(f"{url}: {_reason(error, url)}.") from cause


def _kind_of(error: Exception) -> type[StorageError]:
    if _is_transient(error):
        return OutageError
    # gcsfs keeps no status.
    is_forbidden = _status(error) == 403 or str(error).startswith("Forbidden")
    return ForbiddenError if is_forbidden else StorageError


def _is_of_a_library(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    modules = type(error).__module__, frame.f_globals.get("__name__", "")
    return any(module.partition(".")[0] in _LIBRARIES for module in modules)


def _reason(error: Exception, url: str) -> str:
    if isinstance(error, FileNotFoundError) and "://" in url:
        if is_absence(error):
            return "No such file or directory"
        error = error.__cause__ or error  # type: ignore[assignment]
    if getattr(error, "errno", None) == errno.EMFILE:
        return f"{os.strerror(errno.EMFILE)}. {TOO_MANY_FILES.rstrip('.')}"
    text = " ".join((getattr(error, "strerror", None) or str(error)).split())
    if "requester pays" in text.lower():
        return (
            """the requester pays for this bucket. Set FSSPEC_GS='{"requester_pays": "PROJECT"}'"""
        )
    if (status := _status(error)) in _DENIED:
        said = "" if url.startswith("http") else f": {text[:200].rstrip('.')}"
        return f"access is denied (HTTP {status}{said}). Check the credentials or the link's expiry"
    return text[:300].rstrip(".") or type(error).__name__


class _Outage:
    """The times of the current outage, which a whole process shares.

    This gives all threads, and any clean-up afterwards, one deadline instead of one each.
    """

    began = last_failure = last_logged = float("-inf")


def patiently(function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls a function that is safe to repeat, and goes on trying during an outage."""
    try:
        return function(*arguments)
    except OutageError as error:
        first = error
    import tenacity  # Imported late, since most runs never need it.

    patience, now = _patience(), time.monotonic()
    if now - _Outage.last_failure > _LOG_SECONDS:
        _Outage.began = now
    deadline = _Outage.began + patience

    def should_stop(error: Any) -> bool:
        now = _Outage.last_failure = time.monotonic()
        if now < deadline and now - _Outage.last_logged > _LOG_SECONDS:
            _Outage.last_logged = now
            log.warning(f"{error} Trying again for up to {deadline - now:.0f} s.")
        return now >= deadline or not threading.main_thread().is_alive()

    try:
        if should_stop(first):
            raise first
        result = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(OutageError),
            wait=tenacity.wait_random_exponential(max=_LONGEST_WAIT),
            stop=lambda state: should_stop(state.outcome and state.outcome.exception()),
            reraise=True,
        )(function, *arguments)
    except OutageError as error:
        raise GaveUpError(f"{str(error).rstrip('.')}, for {patience:g} s.") from None
    _Outage.last_failure = _Outage.last_logged = float("-inf")
    return result


def _patience() -> float:
    try:
        return max(float(value := os.environ.get(_PATIENCE, _DEFAULT_SECONDS)), 0)
    except ValueError:
        raise OptionError(f"{_PATIENCE} must be a number of seconds; got {value!r}.") from None
