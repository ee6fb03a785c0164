"""Which client serves a URL, and how to ask each kind for just a range of bytes."""

import contextlib
import datetime
import functools
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tfshards._base.errors import OptionError, missing_extra

LOCAL = LocalFileSystem()
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_EXTRAS |= {"http": "http", "https": "http"}
_CHAIN = re.compile(r"^\w+::|::\w+://")  # Anywhere else, `::` is part of a name.
# What the file systems call a value that changes when a file's content does.
_STAMP_KEYS = (
    *("ETag", "etag", "blob_id", "xet_hash", "generation", "Content-MD5"),
    *("mtime", "LastModified", "last_modified", "Last-Modified", "modify", "created"),
)
_GCS_EXTENSIONS = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"
_CREDENTIALS_LIFETIME = datetime.timedelta(minutes=10)

# A forked process must never finalize its parent's clients, whose sockets it shares.
_clients: dict[int, Any] = {}
_obstore_clients: dict[tuple[int, str], Any] = {}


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


def filesystem(url: str) -> Any:
    if "://" not in url:
        return LOCAL
    protocol = protocol_of(url)
    try:
        kind = fsspec.get_filesystem_class(protocol.split("::")[0])
        # Other processes write here too, so no listing may be remembered.
        options: dict[str, Any] = {"use_listings_cache": False} if kind.async_impl else {}
        if _CHAIN.search(url):
            return fsspec.core.url_to_fs(url, **options)[0]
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
    if protocol_of(url) not in ("s3", "s3a") or _CHAIN.search(url) or not _has_obstore:
        return client.cat_file(url, start=start, end=stop)
    bucket, key, version = client.split_path(url)
    if (place := (id(client), bucket)) not in _obstore_clients:
        _obstore_clients[place] = _obstore_client(client, bucket)
    # obstore would take a key that begins with `/` for a different key.
    if (store := _obstore_clients[place]) and not version and not key.startswith("/"):
        with contextlib.suppress(Exception):
            return bytes(store.get_range(key, start=start, end=stop))
    # After any failure of obstore, s3fs tries too, since it knows more settings and follows a
    # bucket to its region.
    return client.cat_file(url, start=start, end=stop)


def _obstore_client(client: Any, bucket: str) -> Any:
    """Returns an obstore client set up like an s3fs client, or None if there can be none.

    A range request takes obstore a fraction of the time that it takes s3fs.
    """
    try:
        from obstore.store import S3Store
    except ImportError:
        return None
    settings = client.s3.meta
    if client.req_kw or client.s3_additional_kwargs or settings.config.proxies:
        return None

    def credentials() -> dict[str, Any]:
        found = fsspec.asyn.sync(client.loop, client.s3._get_credentials().get_frozen_credentials)
        expiry = datetime.datetime.now(datetime.timezone.utc) + _CREDENTIALS_LIFETIME
        keys = {"access_key_id": found.access_key, "secret_access_key": found.secret_key}
        return {**keys, "token": found.token, "expires_at": expiry}

    signing: Any = {"skip_signature": True} if client.anon else {"credential_provider": credentials}
    return S3Store(
        bucket,
        endpoint=settings.endpoint_url,
        region=settings.region_name or "us-east-1",
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
        **signing,
    )
