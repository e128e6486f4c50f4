"""What the server's benchmarks share."""

import contextlib
import http.client
import json
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from measuring import YOKE

YOKE_SERVER = (YOKE, "server", "--log-level", "ERROR", "--no-disk-cache")


@dataclass
class Server:
    port: int

    def send(self, path: str, body: object = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=3600)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(
            "GET" if body is None else "POST", path, data, {"Content-Type": "application/json"}
        )
        return connection

    def ask(self, path: str, body: object = None) -> Any:
        with contextlib.closing(self.send(path, body)) as connection:
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(response.read().decode())
            return json.load(response)


@contextlib.contextmanager
def serving(*command: object) -> Iterator[Server]:
    """Runs yoke's server or llama.cpp's on a free port of the loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = Server(probe.getsockname()[1])
    process = subprocess.Popen([*map(str, command), "--port", str(server.port)], stdin=subprocess.DEVNULL)
    try:
        while True:
            if process.poll() is not None:
                raise SystemExit(f"{command[0]} ended with {process.returncode}")
            with contextlib.suppress(ConnectionError):
                server.ask("/health")
                break
            time.sleep(0.1)
        yield server
    finally:
        process.terminate()
        process.wait()
