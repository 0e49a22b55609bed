"""Starting a server on a core of its own, and putting load on it with wrk."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

HERE = Path(__file__).parent
CORES = sorted(os.sched_getaffinity(0))


def _free_ports():
    """Runs of five."""
    for port in range(21000, 30000, 5):
        with suppress(OSError):
            for offset in range(5):
                socket.create_server(("127.0.0.1", port + offset)).close()
            yield port


PORTS = _free_ports()


@contextmanager
def started(arguments, folder: Path, cores=CORES[:1]):
    """Yields a function that lists the server's processes."""
    command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, *map(str, arguments)]
    env = os.environ | {"TMPDIR": str(folder), "TEMP": str(folder)}
    with subprocess.Popen(
        command, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        parent = psutil.Process(process.pid)

        def family():
            return [parent, *parent.children(recursive=True)]

        try:
            yield family
        finally:
            members = family()
            signal_all(members, "resume")
            process.terminate()
            signal_all(psutil.wait_procs(members, timeout=2)[1], "kill")


def signal_all(processes, action: str) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            getattr(process, action)()


def post(url: str, body: bytes, headers: dict, patience: float = 60) -> bytes:
    """Tries again while the server is starting."""
    deadline = time.monotonic() + patience
    while True:
        try:
            with urllib.request.urlopen(urllib.request.Request(url, body, headers), timeout=120) as reply:
                return reply.read()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def wrk(url: str, payloads: Path, headers: dict, clients: int, seconds: int) -> dict[str, float]:
    if not shutil.which("wrk") or len(CORES) < 2:
        raise SystemExit("This needs wrk (apt install wrk) and two cores.")
    command = ["taskset", "-c", CORES[-1], "wrk", "-t1", f"-c{clients}", f"-d{seconds}s", "--timeout", "10s"]
    command += [f"-H{name}: {value}" for name, value in headers.items()]
    command += ["-s", HERE / "load.lua", url, "--", payloads, len(list(payloads.iterdir()))]
    result = json.loads(subprocess.check_output(list(map(str, command))).splitlines()[-1])
    if result["errors"]:
        raise SystemExit(f"{result['errors']} requests to {url} failed.")
    time.sleep(0.3)  # the server works off what wrk left behind
    return result
