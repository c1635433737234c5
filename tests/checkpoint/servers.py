"""MinIO on loopback, and a proxy in front of it that is slow or unreliable."""

import contextlib
import os
import random
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

MINIO = shutil.which("minio") or shutil.which("minio", path=Path(sys.prefix, "minio/bin"))
HOW_TO_GET_MINIO = "needs MinIO: micromamba create -p .venv/minio -c conda-forge minio-server"
KEY = "dummy-key-4711"


def environment(port):
    """Without keys and an endpoint, a client would look for them on the network."""
    keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": KEY, "AWS_REGION": "us-east-1"}
    address = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "NO_PROXY": "*", "no_proxy": "*"}
    return keys | address | {"AWS_EC2_METADATA_DISABLED": "true"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def minio(folder, host="127.0.0.1"):
    """Gives its port. It has one bucket, called `bucket`."""
    port = free_port()
    Path(folder, "data/bucket").mkdir(parents=True)
    options = {"ROOT_USER": "dummy", "ROOT_PASSWORD": KEY}
    options |= dict.fromkeys(["UPDATE", "BROWSER", "CALLHOME_ENABLE"], "off")
    command = [MINIO, "server", "--quiet", "--certs-dir", f"{folder}/certs"]
    command += ["--address", f"{host}:{port}", f"{folder}/data"]
    variables = os.environ | {f"MINIO_{name}": value for name, value in options.items()}
    server = subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        for _ in range(300):
            with contextlib.suppress(OSError):
                direct.open(f"http://{host}:{port}/minio/health/cluster", timeout=1).close()
                break
            time.sleep(0.1)
        yield port
    finally:
        server.kill()
        server.wait()


class Proxy(contextlib.AbstractContextManager):
    """Forwards a port on loopback, and counts the bytes each way.

    `faults` is the share of requests that fail: with a 503, with a reset before or after the server
    has acted, or with half a reply. `latency` and `speed` hold for each connection.
    """

    def __init__(self, upstream, faults=0.0, latency=0.0, speed=None, seed=0):
        self.upstream, self.faults, self.latency, self.speed = upstream, faults, latency, speed
        self.sent = self.received = self.injected = 0
        self._chooser, self._listener = random.Random(seed), socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def __exit__(self, *error):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = (
                    self._listener.accept()[0],
                    socket.create_connection(("127.0.0.1", self.upstream)),
                )
                turn = {"is_request": False, "fault": None}
                for end in ends:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for arguments in ((*ends, turn, True), (*ends[::-1], turn, False)):
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, target, turn, is_request):
        buffer, due = memoryview(bytearray(2**19)), 0
        with contextlib.suppress(OSError):
            while count := source.recv_into(buffer):
                if is_request and not turn["is_request"]:
                    time.sleep(self.latency)
                    turn["fault"] = self._choose_fault()
                turn["is_request"] = is_request
                if self._strike(turn["fault"], is_request, source, target, buffer[: count // 2]):
                    break
                if self.speed:
                    due = max(due, time.monotonic() - 0.05) + count / self.speed
                    time.sleep(max(0, due - time.monotonic()))
                self.sent += count * is_request
                self.received += count * (not is_request)
                target.sendall(buffer[:count])
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()

    def _choose_fault(self):
        if self._chooser.random() >= self.faults:
            return None
        self.injected += 1
        return self._chooser.choice(["error", "lost request", "lost reply", "cut reply"])

    def _strike(self, fault, is_request, source, target, half):
        if fault not in (("error", "lost request") if is_request else ("lost reply", "cut reply")):
            return False
        client = source if is_request else target
        if fault == "error":
            client.sendall(
                b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
            )
        elif fault == "cut reply":
            client.sendall(half)
        else:  # which makes the close a reset
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return True
