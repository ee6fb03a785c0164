"""A real S3 server on loopback, and a relay that counts what passes."""

import collections
import contextlib
import http.client
import http.server
import json
import os
import random
import signal
import socket
import subprocess
import threading
import time

import fsspec

from tests.support.jobs import wait_until

HOST, KEY, SECRET = "127.0.0.1", "dummy-key", "dummy-secret"


def free_ports(count):
    """Below the range that the system hands out, so that no connection takes one meanwhile."""
    ports = set()
    while len(ports) < count:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port := random.SystemRandom().randrange(20_000, 32_000)))
            ports.add(port)
    return list(ports)


def environment(port):
    """Leaves the clients nothing to look for elsewhere."""
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_GCE_CHECK": "true",
    }


def aim_at(port, monkeypatch):
    for name, value in environment(port).items():
        monkeypatch.setenv(name, value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()


def wait_for_bucket(url):
    def works():
        with contextlib.suppress(OSError):
            fs = fsspec.filesystem("s3")
            fs.makedirs(url, exist_ok=True)
            fs.pipe_file(f"{url}/probe", b"x" * 9999)
            return fs.cat_file(f"{url}/probe")

    wait_until(works)


class Server:
    """SeaweedFS, which keeps its data and its ports when it is started again."""

    def __init__(self, folder):
        self._folder = folder
        parts = ("s3", "master", "volume", "filer")
        names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = self._ports["s3.port"]
        keys = [{"accessKey": KEY, "secretKey": SECRET}]
        user = {"name": "test", "credentials": keys, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))

    def start(self):
        flags = {
            "dir": ".",
            "ip": HOST,
            "ip.bind": HOST,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "master.electionTimeout": "1s",
            "volume.max": 100,
            "volume.minFreeSpace": 0,
            "volume.preStopSeconds": 0,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.sock",
            **self._ports,
        }
        with (self._folder / "log").open("ab") as log:
            command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        wait_until(self._answers)

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()[-2000:]
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    def kill(self):
        self._process.send_signal(signal.SIGKILL)
        self._process.wait()


@contextlib.contextmanager
def relay(target, delay=0, refuse=lambda request, status: None):
    """Yields a port that passes requests on to `target`, and the requests and bytes by file type.

    `refuse` sees each request and its status, and may return another status and S3's error code.
    """
    requests, sent, lock = collections.Counter(), collections.Counter(), threading.Lock()

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            time.sleep(delay)
            with contextlib.closing(http.client.HTTPConnection(HOST, target)) as connection:
                content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                connection.request(self.command, self.path, content, dict(self.headers))
                response = connection.getresponse()
                body = response.read()
            with lock:
                kind = os.path.splitext(self.path.partition("?")[0])[1]
                requests[kind] += 1
                sent[kind] += len(body)
            status, headers = response.status, response.getheaders()
            if refusal := refuse(self, status):
                status, code = refusal
                error = f"<Error><Code>{code}</Code><Message>No</Message></Error>"
                body = b"" if self.command == "HEAD" else error.encode()
                headers = [("Content-Length", len(body))]
            self.send_response_only(status)
            for name, value in headers:
                if name.lower() == "transfer-encoding":
                    name, value = "Content-Length", len(body)
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    class Relay(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Relay((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port, requests, sent
        server.shutdown()
