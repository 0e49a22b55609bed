"""A server, and clients that keep it busy."""

import asyncio
import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

from convserve import samples
from convserve.store.versions import Store

from ..servers import PORTS

SAMPLES = Path(samples.__file__).parent
SEVEN = (SAMPLES / "seven.png").read_bytes()
MIB = 1 << 20


class Client:
    """One keep-alive connection."""

    def __init__(self, port):
        self.port, self.streams = port, None

    async def call(self, method, path, body=b""):
        reader, writer = self.streams or await asyncio.open_connection("127.0.0.1", self.port)
        self.streams = None
        head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer soak\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode())
        writer.write(body)
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines)
        content = await reader.readexactly(int(headers["content-length"]))
        if headers.get("connection") == "close":
            writer.close()
        else:
            self.streams = reader, writer
        return int(first.split()[1]), headers, content


@asynccontextmanager
async def serving(home, workers):
    port = next(PORTS)
    command = [sys.executable, "-m", "convserve", "serve", "--port", str(port), "--workers", str(workers)]
    env = os.environ | {"CONVSERVE_MANAGEMENT_KEY": "soak", "CONVSERVE_API_KEY": ""}
    with subprocess.Popen(command, cwd=home, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:

        async def pids():
            name = Store(home / "model_store").names()[0]
            described = json.loads((await Client(port + 1).call("GET", f"/models/{name}"))[2])[0]
            return [worker["pid"] for worker in described["workers"] if worker["status"] == "READY"]

        try:
            process.stdout.readline()
            yield SimpleNamespace(port=port, process=process, pids=pids)
        finally:
            process.terminate()


@asynccontextmanager
async def load(port, clients=64):
    """Counts (status, version, probability of 7) while the block runs. A client that is refused stops."""
    seen, stop = Counter(), asyncio.Event()

    async def hammer():
        client = Client(port)
        while not stop.is_set():
            try:
                status, headers, body = await client.call("POST", "/predictions/digits", SEVEN)
                seen[status, headers.get("x-model-version"), json.loads(body).get("7")] += 1
            except ConnectionRefusedError:
                return
            except (OSError, asyncio.IncompleteReadError):
                seen["lost", None, None] += 1

    tasks = [asyncio.create_task(hammer()) for _ in range(clients)]
    await asyncio.sleep(1)
    yield seen
    stop.set()
    await asyncio.wait_for(asyncio.gather(*tasks), 30)


def failures(seen):
    return sum(count for (status, _, _), count in seen.items() if status != 200)
