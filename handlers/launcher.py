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
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from convserve.auth import API_KEY, MANAGEMENT_KEY, key_from
from convserve.cpus import cpu_budget
from convserve.engines import Device, Format
from convserve.errors import BundleError, ConvserveError, ModelNotFoundError, missing_extra
from convserve.limits import Limits
from convserve.predictor import Predictor
from convserve.server.settings import CommonSettings
from convserve.store.manifest import Bundle
from convserve.store.versions import Store

from .archiving import write_archive
from .gate import LOOPBACK, Address, call, gate

LOOPBACK_BROADCAST = "127.255.255.255"
START_SECONDS = 180


def launch(settings: CommonSettings) -> None:
    java, frontend = find_java(), _find_frontend()
    settings.check()
    device, format = settings.device, settings.format
    bundles = _default_bundles(Store(settings.store, outlast_outages=True), device, format)
    workers = settings.workers or max(1, min(cpu_budget() // (2 * len(bundles)), 4))  # the JVM needs the other half
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A folder of its own holds the archives and worker sockets, so no state outlives the run.
    with tempfile.TemporaryDirectory(prefix="convserve-") as scratch, suppress(KeyboardInterrupt):
        home = Path(scratch)
        for bundle in bundles:
            write_archive(bundle, home / f"{bundle.name}.mar", format=format, device=device, workers=workers)
        is_keyed = bool(key_from(API_KEY) or key_from(MANAGEMENT_KEY))
        management = home / "management" if is_keyed else settings.port + 1
        properties = _properties(settings, [bundle.name for bundle in bundles], management)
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
        with ExitStack() as running:
            if isinstance(management, Path):
                running.enter_context(gate(settings.port + 1, management))
            server = running.enter_context(_tethered(command, home, environment | {"OPENBLAS_NUM_THREADS": "1"}))
            _wait_until_ready(server, management, bundles)
            print(f"TorchServe is serving {', '.join(map(str, bundles))} at {settings.url}. Ctrl-C stops.", flush=True)
            raise ConvserveError(f"TorchServe ended with code {server.wait()}.")


@contextmanager
def _tethered(command: list[str], home: Path, environment: dict[str, str]) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a process that ends with this one. If this one is killed, a shell sees its input close, and tidies up."""
    with subprocess.Popen(command, cwd=home, env=environment) as server:
        watch = ["/bin/sh", "-c", 'read -r _; kill "$1"; rm -rf "$2"', "sh", str(server.pid), str(home)]
        with subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True) as watcher:
            try:
                yield server
            finally:
                server.terminate()
                watcher.kill()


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
    bundles = [bundle for name in store.names() if (bundle := _intact_default(store, name, device, format))]
    if not bundles:
        raise ConvserveError(f"There is no model to serve in {store}. Make one with convserve train.")
    for bundle in bundles:
        with suppress(BundleError):
            if trial := store.default(bundle.name).trial:
                print(f"{bundle} answers alone: only convserve serve tries version {trial.version}.", file=sys.stderr)
    return bundles


def _intact_default(store: Store, name: str, device: Device, format: Format) -> Bundle | None:
    """It is opened here first, since TorchServe would retry a broken one for minutes."""
    try:
        return Predictor(store.open(name), device=device, format=format).bundle
    except (BundleError, ModelNotFoundError) as error:
        problem = error
    with suppress(BundleError):
        for version in store.earlier_defaults(name):
            with suppress(BundleError, ModelNotFoundError):
                bundle = Predictor(store.open(name, version), device=device, format=format).bundle
                print(f"Serving {bundle}, an earlier default: {problem}", file=sys.stderr)
                return bundle
    print(f"Not serving {name}: {problem}", file=sys.stderr)
    return None


def _closed_address() -> str:
    """Linux lets a server listen on loopback's broadcast address, and lets no client connect to it."""
    with suppress(OSError), socket.create_server((LOOPBACK_BROADCAST, 0)) as probe, socket.socket() as client:
        client.settimeout(1)
        if client.connect_ex(probe.getsockname()):
            return LOOPBACK_BROADCAST
    print("On this system, local users can reach TorchServe's gRPC management with no key.", file=sys.stderr)
    return LOOPBACK


def _properties(settings: CommonSettings, names: list[str], management: Address) -> dict[str, object]:
    """Management and gRPC stay on this machine whatever the host."""
    is_gated = isinstance(management, Path)
    host, port, device = settings.host, settings.port, settings.device
    tls = {"certificate_file": settings.tls_cert, "private_key_file": settings.tls_key}
    with ExitStack() as held:  # gRPC cannot be turned off, so it gets two ports that are free
        grpc = [held.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(2)]
    body_bytes = min(settings.limits.max_body_bytes, 2**31 - 1)
    return {
        "inference_address": f"http{'s' * bool(settings.tls_cert)}://{host}:{port}",
        **{name: file.resolve() for name, file in tls.items() if file},
        "management_address": f"unix:{management}" if is_gated else f"http://{LOOPBACK}:{management}",
        "metrics_address": f"http://{host}:{port + 2}",
        "grpc_inference_address": LOOPBACK,
        "grpc_management_address": _closed_address() if is_gated else LOOPBACK,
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


def _wait_until_ready(server: "subprocess.Popen[bytes]", management: Address, bundles: list[Bundle]) -> None:
    """/ping is healthy while models are still loading, so ask for the workers' status."""
    deadline = time.monotonic() + START_SECONDS
    while not all(_is_ready(management, bundle.name) for bundle in bundles):
        if server.poll() is not None or time.monotonic() > deadline:
            raise ConvserveError("TorchServe did not start, for the reason above. It needs Java 17 or later.")
        time.sleep(0.2)


def _is_ready(management: Address, name: str) -> bool:
    with suppress(OSError, http.client.HTTPException):
        status, body = call(management, "GET", f"/models/{name}")
        workers = json.loads(body)[0]["workers"] if status == 200 else []
        return bool(workers) and all(worker["status"] == "READY" for worker in workers)
    return False
