"""Running the store in the real TorchServe, in the foreground."""

import http.client
import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from convserve.cpus import cpu_budget
from convserve.engines import Device, Format
from convserve.errors import BundleError, ConvserveError, VersionNotFoundError, missing_extra
from convserve.limits import Limits
from convserve.predictor import Predictor
from convserve.server.settings import CommonSettings
from convserve.store.manifest import Bundle
from convserve.store.versions import Store

from .archiving import write_archive

LOOPBACK = "127.0.0.1"
START_SECONDS = 180


def launch(settings: CommonSettings) -> None:
    java, frontend = find_java(), _find_frontend()
    settings.check()
    device, format = settings.device, settings.format
    bundles = _default_bundles(Store(settings.store), device, format)
    workers = settings.workers or max(1, min(cpu_budget() // (2 * len(bundles)), 4))  # the JVM needs the other half
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A folder of its own holds the archives and worker sockets, so no state outlives the run.
    with tempfile.TemporaryDirectory(prefix="convserve-") as scratch, suppress(KeyboardInterrupt):
        home = Path(scratch)
        for bundle in bundles:
            write_archive(bundle, home / f"{bundle.name}.mar", format=format, device=device, workers=workers)
        properties = _properties(settings, [bundle.name for bundle in bundles])
        (home / "config.properties").write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
        # The `torchserve` script would leave this JVM behind when it is itself stopped.
        command = [
            *(java, f"-Dmodel_server_home={frontend.parent.parent}", f"-Djava.io.tmpdir={home}"),
            *(
                f"-Dlog4j.configurationFile={Path(__file__).with_name('log4j2.xml').as_uri()}",
                "-XX:+UseSerialGC",
            ),
            *("-cp", str(frontend / "*"), "org.pytorch.serve.ModelServer", "--python", sys.executable),
            *("-f", "config.properties", "-s", str(home), "-ncs", "--disable-token-auth"),
        ]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TS_")}
        with subprocess.Popen(command, cwd=home, env=environment | {"OPENBLAS_NUM_THREADS": "1"}) as server:
            try:
                _wait_until_ready(server, settings.port + 1, bundles)
                served = ", ".join(map(str, bundles))
                print(f"TorchServe is serving {served} at {settings.url}. Ctrl-C stops.", flush=True)
                raise ConvserveError(f"TorchServe ended with code {server.wait()}.")
            finally:
                server.terminate()
                server.wait()


def find_java() -> str:
    home = os.environ.get("JAVA_HOME")
    if java := shutil.which("java", path=str(Path(home) / "bin") if home else None):
        return java
    raise ConvserveError(
        f"TorchServe needs Java 17 or later, and there is no java {f'in JAVA_HOME ({home})' if home else 'on PATH'}. "
        "Install it (Debian, Ubuntu: apt install default-jre-headless), or use convserve serve, which needs none."
    )


def _find_frontend() -> Path:
    package, *others = map(importlib.util.find_spec, ("ts", "torch", "yaml"))
    if not (package and package.origin and all(others)):
        raise missing_extra("Running TorchServe", "torchserve")
    return Path(package.origin).parent / "frontend"


def _default_bundles(store: Store, device: Device, format: Format) -> list[Bundle]:
    """Each is opened here first, since TorchServe would retry a broken one for minutes."""
    bundles = []
    for name in store.names():
        try:
            bundles.append(Predictor(store.open(name), device=device, format=format).bundle)
        except (BundleError, VersionNotFoundError) as error:
            print(f"Not serving {name}: {error}", file=sys.stderr)
    if not bundles:
        raise ConvserveError(f"There is no model to serve in {store}. Make one with convserve train.")
    return bundles


def _properties(settings: CommonSettings, names: list[str]) -> dict[str, object]:
    """Management and gRPC have no key, so they stay on loopback whatever the host."""
    host, port, device = settings.host, settings.port, settings.device
    tls = {"certificate_file": settings.tls_cert, "private_key_file": settings.tls_key}
    with ExitStack() as held:  # gRPC cannot be turned off, so it gets two ports that are free
        grpc = [held.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(2)]
    body_bytes = min(settings.limits.max_body_bytes, 2**31 - 1)
    return {
        "inference_address": f"http{'s' * bool(settings.tls_cert)}://{host}:{port}",
        **{name: file.resolve() for name, file in tls.items() if file},
        "management_address": f"http://{LOOPBACK}:{port + 1}",
        "metrics_address": f"http://{host}:{port + 2}",
        "grpc_inference_address": LOOPBACK,
        "grpc_management_address": LOOPBACK,
        "grpc_inference_port": grpc[0],
        "grpc_management_port": grpc[1],
        "load_models": ",".join(f"{name}.mar" for name in names),
        "allowed_urls": "(?!)",  # matches nothing
        "max_request_size": body_bytes,
        "max_response_size": max(body_bytes, Limits.max_body_bytes),
        "decode_input_request": "false",
        "metrics_mode": "prometheus",
        "disable_system_metrics": "true",
        "number_of_netty_threads": max(1, cpu_budget() // 2),
        **({"number_of_gpu": 0} if device == "cpu" else {}),
    }


def _wait_until_ready(server: "subprocess.Popen[bytes]", management_port: int, bundles: list[Bundle]) -> None:
    """/ping is healthy while models are still loading, so ask for the workers' status."""
    deadline = time.monotonic() + START_SECONDS
    while not all(_is_ready(management_port, bundle.name) for bundle in bundles):
        if server.poll() is not None or time.monotonic() > deadline:
            raise ConvserveError("TorchServe did not start, for the reason above. It needs Java 17 or later.")
        time.sleep(0.2)


def _is_ready(management_port: int, name: str) -> bool:
    with (
        suppress(OSError, http.client.HTTPException),
        closing(http.client.HTTPConnection(LOOPBACK, management_port, timeout=10)) as client,
    ):
        client.request("GET", f"/models/{name}")
        reply = client.getresponse()
        workers = json.load(reply)[0]["workers"] if reply.status == 200 else []
        return bool(workers) and all(worker["status"] == "READY" for worker in workers)
    return False
