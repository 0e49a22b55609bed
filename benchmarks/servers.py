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
QUIET_LOG = '<Configuration><Loggers><Root level="off"/></Loggers></Configuration>'


def _free_ports():
    """Runs of five."""
    for port in range(21000, 30000, 5):
        with suppress(OSError):
            for offset in range(5):
                socket.create_server(("127.0.0.1", port + offset)).close()
            yield port


PORTS = _free_ports()


@contextmanager
def started(arguments, folder: Path, cores=CORES[:1], python=sys.executable):
    """Yields a function that lists the server's processes."""
    command = ["taskset", "-c", ",".join(map(str, cores)), str(python), *map(str, arguments)]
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


def torchserve_arguments(folder: Path, port: int, properties=(), is_quiet=False) -> list:
    """For Python to run the real TorchServe on five ports, with every archive in the folder."""
    apis = ["inference", "management", "metrics"]
    lines = [f"{api}_address=http://127.0.0.1:{port + offset}" for offset, api in enumerate(apis)]
    lines += [f"grpc_inference_port={port + 3}", f"grpc_management_port={port + 4}", "number_of_gpu=0", *properties]
    (folder / "config.properties").write_text("\n".join(lines))
    (folder / "log.xml").write_text(QUIET_LOG)
    command = ["-m", "ts.model_server", "--start", "--foreground", "--ncs", "--disable-token-auth", "--models", "all"]
    command += ["--model-store", folder, "--ts-config", folder / "config.properties"]
    return command + ["--log-config", folder / "log.xml"] * is_quiet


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
