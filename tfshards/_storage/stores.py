"""Which client serves a URL, and how to ask each kind for just a range of bytes."""

import contextlib
import datetime
import functools
import os
import re
import sys
import time
from collections.abc import Mapping
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tfshards._base import log
from tfshards._base.errors import OptionError, missing_extra

LOCAL = LocalFileSystem()
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_EXTRAS |= {"http": "http", "https": "http"}
# Anywhere else, `::` is part of a name.
_CHAIN = re.compile(r"^\w+::|::\w+://|^(zip|tar)://.*::")
_FSSPEC_CACHES = re.compile(r"((simplecache|filecache|blockcache|cached)(://)?::)+(?=\w+://)")
# What the file systems call a value that changes when a file's content does.
_STAMP_KEYS = (
    *("ETag", "etag", "blob_id", "xet_hash", "generation", "Content-MD5"),
    *("mtime", "LastModified", "last_modified", "Last-Modified", "modify", "created"),
)
_GCS_EXTENSIONS = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"
_CREDENTIALS_LIFETIME = datetime.timedelta(minutes=10)
_OBSTORE_FAILURES, _OBSTORE_REST_SECONDS = 3, 600
# Those that would change where obstore sends a request, whom it trusts, or who pays.
_OBSTORES_OWN_VARIABLE = re.compile(
    "AWS_(VIRTUAL_HOSTED|S3_EXPRESS|PROXY_|ALLOW_INVALID|REQUEST_PAYER|SSE_|SERVER_SIDE)"
)

# A forked process must never finalize its parent's clients, whose sockets it shares.
_clients: dict[int, Any] = {}
_obstore_clients: dict[tuple[int, str], "_Obstore"] = {}


def _after_fork() -> None:
    """Stops using obstore in a forked child if the parent has imported it.

    obstore's threads stay in the parent, and the child would wait for them for ever.
    """
    global _has_obstore
    _has_obstore = _has_obstore and "obstore" not in sys.modules


_has_obstore = True
os.register_at_fork(after_in_child=_after_fork)


def protocol_of(url: str) -> str:
    return url.partition("://")[0]


def is_web(url: str) -> bool:
    return protocol_of(url) in ("http", "https")


def stamp_of(url: str, details: Mapping[str, Any]) -> str:
    """Returns a value that changes with a file's content, or the empty string if there is none."""
    keys = ("ETag", "Content-MD5") if is_web(url) and "?" in url else _STAMP_KEYS
    # A link's query may choose the file but is not recorded, so a time alone could match that of
    # another file.
    key = next(filter(details.get, keys), None)
    if key == "created" and isinstance(details[key], datetime.datetime):
        return str(details[key].timestamp())  # The listings of memory:// give it as a number.
    return str(details[key]) if key else ""


def without_fsspec_caches(url: str) -> str:
    """Leaves out `simplecache::` and its like, which hand out files that are half fetched."""
    if not (match := _FSSPEC_CACHES.match(url)):
        return url
    _warn_of_cache(match[0])
    return url[match.end() :]


@functools.cache
def _warn_of_cache(prefix: str) -> None:
    log.warning(f"`{prefix}` is ignored. To keep remote data on a disk, set TFSHARDS_CACHE_DIR.")


def _is_s3fs(kind: type) -> bool:
    return kind.__module__.startswith("s3fs.")


def filesystem(url: str) -> Any:
    if "://" not in url:
        return LOCAL
    if _CHAIN.search(url) and not is_web(url):
        raise OptionError(
            f"{url} is a chain of URLs. Give the URL of the file or the archive itself. To keep "
            "remote data on a disk, set TFSHARDS_CACHE_DIR."
        )
    protocol = protocol_of(url)
    try:
        kind = fsspec.get_filesystem_class(protocol)
        # Other processes write here too, so no listing may be remembered.
        options: dict[str, Any] = {"use_listings_cache": False} if kind.async_impl else {}
        if _is_s3fs(kind):
            options["fixed_upload_size"] = True  # Cloudflare R2 takes only parts of one size.
        if protocol == "hf":
            return _hub(kind, os.getpid(), repr(fsspec.config.conf.get("hf")))
        if is_web(url) and "?" in url and url.isascii() and " " not in url:
            options["encoded"] = True  # Quoting it again would break a signature.
        if kind.__name__ == "ExtendedGcsFileSystem" and _GCS_EXTENSIONS not in os.environ:
            # Its gRPC calls, which only special buckets need, crash any process that is forked.
            kind = sys.modules["gcsfs.core"].GCSFileSystem
        client = kind(**kind._get_kwargs_from_urls(url), **options)
    except ImportError as error:
        if protocol in _EXTRAS:
            raise missing_extra(_EXTRAS[protocol], f"{protocol}://", error) from error
        raise OptionError(f"{url}: {error}") from error
    except ValueError as error:
        raise OptionError(f"{url}: {error}.") from error
    return _clients.setdefault(id(client), client) if kind.async_impl else client


@functools.cache
def _hub(kind: type, pid: int, settings: str) -> Any:
    """Returns one Hugging Face client for each process and configuration.

    fsspec would make one for each thread, and each would ask the hub for the same listings.
    """
    return kind()


def read_range(url: str, start: int, stop: int) -> bytes:
    """Asks a store for no more than these bytes. Errors are the library's own."""
    client = filesystem(url)
    if protocol_of(url) == "hf":  # Its `cat_file` reads 5 MB ahead.
        with client.open(url, "rb", cache_type="none") as file:
            file.seek(start)
            return file.read(stop - start)
    if _is_s3fs(type(client)) and _has_obstore:
        bucket, key, version = client.split_path(url)
        if (place := (id(client), bucket)) not in _obstore_clients:
            _obstore_clients[place] = _Obstore(client, bucket)
        # obstore would take a key that begins with `/` for a different key.
        if not version and not key.startswith("/"):
            return _obstore_clients[place].read(url, key, start, stop)
    return client.cat_file(url, start=start, end=stop)


class _Obstore:
    """Reads ranges of a bucket with obstore, which takes a fraction of the time that s3fs takes.

    After any failure s3fs tries too, since it knows more settings and follows a bucket to its
    region. Where only s3fs succeeds, obstore gets a rest, so that no range is asked for twice.
    """

    def __init__(self, client: Any, bucket: str) -> None:
        self._client, self._store = client, None
        self._failures, self._rests_until = 0, 0.0
        with contextlib.suppress(Exception):  # It may be missing, or refuse a setting.
            self._store = _store_like(client, bucket)

    def read(self, url: str, key: str, start: int, stop: int) -> bytes:
        if not self._store or time.monotonic() < self._rests_until:
            return self._client.cat_file(url, start=start, end=stop)
        with contextlib.suppress(Exception):
            data, self._failures = self._store.get_range(key, start=start, end=stop), 0
            return bytes(data)
        data = self._client.cat_file(url, start=start, end=stop)
        self._failures += 1
        if self._failures >= _OBSTORE_FAILURES:
            self._rests_until = time.monotonic() + _OBSTORE_REST_SECONDS
        return data


def _store_like(client: Any, bucket: str) -> Any:
    """Returns an obstore client set up like an s3fs client, or None if there can be none."""
    from botocore import UNSIGNED
    from obstore.store import S3Store

    settings = client.s3.meta
    if client.req_kw or client.s3_additional_kwargs or settings.config.proxies:
        return None
    # obstore also takes settings from `AWS_` variables, of which some mean nothing to s3fs.
    if any(map(_OBSTORES_OWN_VARIABLE.match, os.environ)):
        return None

    def credentials() -> dict[str, Any]:
        found = fsspec.asyn.sync(client.loop, client.s3._get_credentials().get_frozen_credentials)
        expiry = datetime.datetime.now(datetime.timezone.utc) + _CREDENTIALS_LIFETIME
        keys = {"access_key_id": found.access_key, "secret_access_key": found.secret_key}
        return {**keys, "token": found.token, "expires_at": expiry}

    is_anonymous = settings.config.signature_version is UNSIGNED
    options: Any = {} if is_anonymous else {"credential_provider": credentials}
    if "AWS_ENDPOINT_URL_S3" in os.environ:  # It would win over `endpoint`.
        options["aws_endpoint_url_s3"] = settings.endpoint_url
    return S3Store(
        bucket,
        endpoint=settings.endpoint_url,
        region=settings.region_name or "us-east-1",
        skip_signature=is_anonymous,
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
        **options,
    )
