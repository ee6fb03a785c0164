"""One loopback server that holds objects as Google Cloud Storage, the hub and a web site do.

It speaks as much of each protocol as gcsfs, `huggingface_hub` and fsspec use. An object called
`a/b` is `gs://bucket/a/b`, `hf://datasets/owner/repo/a/b` and `http://HOST:PORT/web/a/b`.
"""

import collections
import datetime
import gzip
import hashlib
import html
import http.server
import ipaddress
import json
import os
import ssl
import threading
import urllib.parse
import uuid
from pathlib import Path

import certifi
import fsspec
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.s3 import HOST

GS, HF = "gs://bucket", "hf://datasets/owner/repo"
_TIME = "2026-01-01T00:00:00.000Z"
_LEAST_CHUNK = 1 << 18


class Cloud:
    """Attributes:
    objects: Each object's bytes, by name.
    gzipped: The names of those that have `Content-Encoding: gzip`.
    refuse: Given a kind of request and a name, it may return a status and a message.
    requests: Their number, by kind. `grpc` counts connections that ask for HTTP/2.
    sent: The bytes of objects that were sent.
    """

    def __init__(self, folder):
        self.objects, self.gzipped, self.uploads = {}, set(), {}
        self.refuse, self.has_etags = lambda kind, name: None, True
        self.requests, self.sent, self.lock = collections.Counter(), 0, threading.Lock()
        self._trusted, context = _certificate(folder)
        self._plain, self._secure = (_Server(self, each) for each in (None, context))
        self.web = f"http://{HOST}:{self._plain.server_port}/web"

    def close(self):
        for server in (self._plain, self._secure):
            server.shutdown()
            server.server_close()

    def put(self, files, folder):
        self.objects.update({f"{folder}/{name}": data for name, data in files.items()})

    def files_of(self, folder):
        inside = (name for name in list(self.objects) if name.startswith(f"{folder}/"))
        return {name[len(folder) + 1 :]: self.objects[name] for name in inside}

    def count_afresh(self):
        self.requests.clear()
        self.sent = 0

    def aim(self, monkeypatch):
        """Points this process at the server, and its children at the same over TLS.

        gcsfs tries gRPC only over TLS. No client is left anything to look for elsewhere.
        """
        plain = self.web.removesuffix("/web")
        secure = f"https://{HOST}:{self._secure.server_port}"
        google, hub = {"token": "anon", "project": "test"}, {"endpoint": plain, "token": False}
        variables = {
            "STORAGE_EMULATOR_HOST": secure,
            "SSL_CERT_FILE": self._trusted,
            "FSSPEC_GS": json.dumps(google),
            "FSSPEC_HF": json.dumps(hub),
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "true",
            "GOOGLE_CLOUD_DISABLE_DIRECT_PATH": "true",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setitem(fsspec.config.conf, "gs", {**google, "endpoint_url": plain})
        monkeypatch.setitem(fsspec.config.conf, "hf", hub)


def _certificate(folder):
    """Returns a file of trusted certificates, and a context that serves the one added to it."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    name, day = x509.Name.from_rfc4514_string("CN=loopback"), datetime.timedelta(1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(HOST))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    public = builder.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem)
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "server.pem").write_bytes(secret + public)
    usual = Path(os.environ.get("SSL_CERT_FILE") or certifi.where()).read_bytes()
    (folder / "trusted.pem").write_bytes(usual + b"\n" + public)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem")
    context.set_alpn_protocols(["http/1.1", "h2"])
    return folder / "trusted.pem", context


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, cloud, context):
        super().__init__((HOST, 0), _Handler)
        self.cloud, self.context = cloud, context
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def finish_request(self, request, address):
        if not self.context:
            return super().finish_request(request, address)
        with self.context.wrap_socket(request, server_side=True) as secure:
            if secure.selected_alpn_protocol() == "h2":
                self.cloud.requests["grpc"] += 1
            else:
                super().finish_request(secure, address)

    def handle_error(self, request, address):
        """Clients are killed on purpose."""


class _RefusedError(Exception):
    pass


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        self.cloud, (path, _, query) = self.server.cloud, self.path.partition("?")
        self.query = dict(urllib.parse.parse_qsl(query))
        self.body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        if len(self.body) < size:
            raise ConnectionError
        first, *rest = map(urllib.parse.unquote, path.split("/")[1:])
        try:
            status, body, headers = getattr(self, f"_{first}")(*rest)
        except _RefusedError as refusal:
            status, message = refusal.args
            body, headers = {"error": {"code": status, "message": message}}, {}
            if status == 404:
                headers["X-Error-Code"] = "EntryNotFound"
        if not isinstance(body, bytes):
            body, headers["Content-Type"] = json.dumps(body).encode(), "application/json"
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_DELETE = do_GET

    def _begin(self, kind, name, *, must_exist=True):
        with self.cloud.lock:
            self.cloud.requests[kind] += 1
        if refusal := self.cloud.refuse(kind, name):
            raise _RefusedError(*refusal)
        if (data := self.cloud.objects.get(name)) is None and must_exist:
            raise _RefusedError(404, "No such object.")
        return data

    def _content(self, name):
        is_head = self.command == "HEAD"
        status, data = 200, self._begin("stat" if is_head else "read", name)
        headers = {"Accept-Ranges": "bytes"}
        if self.cloud.has_etags:
            headers["ETag"] = f'"{_digest(data)}"'
        if name in self.cloud.gzipped:  # It is sent decompressed and whole, whatever was asked.
            data = gzip.decompress(data)
        elif wanted := self.headers.get("Range"):
            first, last = wanted.removeprefix("bytes=").split("-")
            first, size = int(first), len(data)
            if not (data := data[first : int(last or size) + 1]):
                raise _RefusedError(416, "Request range not satisfiable")
            status, headers["Content-Range"] = 206, f"bytes {first}-{first + len(data) - 1}/{size}"
        with self.cloud.lock:
            self.cloud.sent += 0 if is_head else len(data)
        return status, data, headers

    def _under(self, prefix, *, deep=False):
        """Returns the objects, and the folders with a `/`, that directly follow a prefix."""
        self._begin("list", prefix, must_exist=False)
        rests = (n[len(prefix) :] for n in list(self.cloud.objects) if n.startswith(prefix))
        return sorted({prefix + (n if deep else "".join(n.partition("/")[:2])) for n in rests})

    def _web(self, *path):
        if (name := "/".join(path)) in self.cloud.objects:
            return self._content(name)
        self._begin("read", name, must_exist=False)
        if not (names := self._under(name.rstrip("/") + "/")):
            raise _RefusedError(404, "No such page.")
        links = "".join(f'<a href="/web/{html.escape(each)}">a</a>' for each in names)
        return 200, links.encode(), {"Content-Type": "text/html"}

    def _datasets(self, owner, repo, resolve, revision, *path):
        return self._content("/".join(path))

    def _api(self, datasets, owner, repo, verb="", revision="", *path):
        def entry(name):
            if (data := self.cloud.objects.get(name)) is None:
                return {"type": "directory", "path": name.rstrip("/"), "oid": "0"}
            return {"type": "file", "path": name, "oid": _digest(data), "size": len(data)}

        if verb == "tree":
            folder = "/".join(path)
            if not (names := self._under(folder and f"{folder}/")):
                raise _RefusedError(404, "No such folder.")
            return 200, list(map(entry, names)), {}
        if verb == "paths-info":
            (name,) = urllib.parse.parse_qs(self.body.decode())["paths"]
            data = self._begin("stat", name, must_exist=False)
            return 200, [entry(name)] if data is not None or self.cloud.files_of(name) else [], {}
        if verb == "commits":
            commit = {"id": "0", "authors": [], "date": _TIME, "title": "", "message": ""}
            return 200, [commit], {}
        return 200, {"id": f"{owner}/{repo}"}, {}

    def _about(self, name, data):
        generation = str(int(_digest(data)[:12], 16))
        about = {"kind": "storage#object", "bucket": "bucket", "name": name, "etag": generation}
        about |= {"size": str(len(data)), "generation": generation, "updated": _TIME}
        return about | ({"contentEncoding": "gzip"} if name in self.cloud.gzipped else {})

    def _download(self, *path):
        return self._content(path[-1])

    def _storage(self, version, b, bucket, o=None, name="", *rewrite):
        if o is None:
            return 200, {"kind": "storage#bucket", "name": bucket}, {}
        if not name:
            return 200, self._page(), {}
        if rewrite:
            data = self.cloud.objects[rewrite[-1]] = self._begin("copy", name)
            return 200, {"done": True, "resource": self._about(rewrite[-1], data)}, {}
        if self.command == "DELETE":
            self._begin("delete", name)
            self.cloud.objects.pop(name, None)
            return 204, b"", {}
        return 200, self._about(name, self._begin("stat", name)), {}

    def _page(self):
        names = self._under(self.query.get("prefix", ""), deep="delimiter" not in self.query)
        names = [name for name in names if name > self.query.get("pageToken", "")]
        shown = names[: min(int(self.query.get("maxResults", 1000)), 1000)]
        found = {name: self.cloud.objects.get(name) for name in shown}
        return {
            "kind": "storage#objects",
            "items": [self._about(*each) for each in found.items() if each[1] is not None],
            "prefixes": [name for name in shown if name.endswith("/")],
            **({"nextPageToken": shown[-1]} if shown != names else {}),
        }

    def _upload(self, *_):
        if "upload_id" not in self.query:
            self._begin("write", name := json.loads(self.body)["name"], must_exist=False)
            self.cloud.uploads[key := uuid.uuid4().hex] = name, bytearray()
            start = f"{'https' if self.server.context else 'http'}://{self.headers['Host']}"
            return 200, b"", {"Location": f"{start}/upload/o?upload_id={key}"}
        name, data = self.cloud.uploads[self.query["upload_id"]]
        if self.command == "DELETE":
            return 499, b"", {}
        self._begin("write", name, must_exist=False)
        first, _, rest = self.headers["Content-Range"].removeprefix("bytes ").partition("-")
        data[int(first) if rest else len(data) :] = self.body
        if rest.endswith("/*"):
            del data[len(data) // _LEAST_CHUNK * _LEAST_CHUNK :]
            return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
        self.cloud.objects[name] = bytes(data)
        return 200, self._about(name, bytes(data)), {}


def _digest(data):
    """Quick, and right for tests that change an object's size, start or end."""
    return hashlib.sha1(b"%d%s%s" % (len(data), data[:4096], data[-4096:])).hexdigest()
