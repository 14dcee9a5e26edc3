"""An S3 server on this machine, behind a relay that can fail, and rclone's mount of it."""

import math
import os
import re
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import ExitStack, suppress

from support.conda import conda_prefix
from support.mounts import PATIENCE, Mount

KEY, SECRET = "dummy-key", "dummy-secret"


class Relay(socketserver.ThreadingTCPServer):
    """Passes on a server's replies until it has `sent` its `limit` of bytes, and breaks off those under way.

    It then answers each request with the HTTP `status`. If that is None, it kills the server instead.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, server, port):
        super().__init__(("127.0.0.1", 0), None)
        self.server, self.port, self.lock = server, port, threading.Lock()
        self.sent, self.limit, self.status = 0, math.inf, None

    def finish_request(self, client, _address):
        with suppress(OSError):
            if self.sent < self.limit:
                self.connect(client)
            elif self.status:
                client.recv(1 << 16)
                client.sendall(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % self.status)

    def connect(self, client):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)  # or megabytes count that nobody reads
        with socket.create_connection(("127.0.0.1", self.port)) as server:
            threading.Thread(target=self.pass_requests, args=(client, server), daemon=True).start()
            while data := self.allow(server.recv(1 << 18)):
                client.sendall(data)
                if self.sent >= self.limit:
                    break

    def allow(self, data):
        with self.lock:
            data = data[: min(len(data), self.limit - self.sent)]
            self.sent += len(data)
            if self.sent >= self.limit and not self.status:
                self.server.kill()
            return data

    def fail_after(self, size, status):
        with self.lock:
            self.limit, self.status = self.sent + size, status

    def pass_requests(self, client, server):
        with suppress(OSError):
            while data := client.recv(1 << 16):
                server.sendall(data)
            server.shutdown(socket.SHUT_WR)


class ObjectStore(ExitStack):
    """Serves each folder in `root` as a bucket, which rclone knows as `store:BUCKET` under `environment`."""

    def __init__(self, root, scratch):
        super().__init__()
        self.scratch = scratch
        # Nothing of the user's own settings, credentials or proxies.
        self.environment = {
            "PATH": f"{conda_prefix('rclone') / 'bin'}:{os.environ['PATH']}",
            "HOME": str(scratch),
            "AWS_EC2_METADATA_DISABLED": "true",
            "RCLONE_CONFIG": "/dev/null",
        }
        self.server = self.start_server(root)
        self.relay = self.enter_context(Relay(self.server, self.await_port()))
        threading.Thread(target=self.relay.serve_forever, args=(0.02,), daemon=True).start()
        self.callback(self.relay.shutdown)
        remote = {
            "TYPE": "s3",
            "PROVIDER": "Rclone",
            "ENDPOINT": f"http://127.0.0.1:{self.relay.server_address[1]}",
            "ENV_AUTH": "false",
            "ACCESS_KEY_ID": KEY,
            "SECRET_ACCESS_KEY": SECRET,
        }
        self.environment |= {f"RCLONE_CONFIG_STORE_{key}": value for key, value in remote.items()}

    def start_server(self, root):
        command = ["rclone", "serve", "s3", root, "--addr=127.0.0.1:0", f"--auth-key={KEY},{SECRET}", "--etag-hash="]
        with (self.scratch / "server.log").open("wb") as log:
            server = self.enter_context(subprocess.Popen(command, stdout=log, stderr=log, env=self.environment))
        self.callback(server.kill)
        return server

    def await_port(self):
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(r"127\.0\.0\.1:(\d+)/", log := (self.scratch / "server.log").read_text())):
            assert self.server.poll() is None and time.monotonic() < deadline, log
            time.sleep(0.01)
        return int(found[1])

    def mount(self, bucket, flags):
        path = self.scratch / "bucket"
        path.mkdir(exist_ok=True)
        command = ["rclone", "mount", f"store:{bucket}", path, *flags]
        mount = Mount(command, path, self.scratch / "mount.log", self.environment)
        self.callback(mount.kill)
        return mount
