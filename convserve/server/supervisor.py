"""The parent process: it owns the sockets, starts the workers and replaces any that dies."""

import ipaddress
import multiprocessing
import os
import signal
import socket
import sys
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from convserve.bundle.store import Store
from convserve.cpus import cpu_budget
from convserve.engines import resolve_device
from convserve.errors import ConvserveError
from convserve.server.settings import Settings

MOST_WORKERS = 16


def check(settings: Settings) -> None:
    """Refuse an unsafe address or a port that is taken."""
    try:
        family, _, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        if not (ipaddress.ip_address(address[0]).is_loopback or settings.api_key or settings.no_auth):
            raise ConvserveError(
                f"{settings.host} is open to other machines. Set CONVSERVE_API_KEY, or pass --no-auth."
            )
        # Without SO_REUSEPORT, or we would silently share the port with another convserve.
        socket.create_server(address[:2], family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ConvserveError(
            f"Cannot listen on {settings.host}:{settings.port}: {reason}. Choose another --port or --host."
        ) from None


def run(settings: Settings, greeting: str = "") -> None:
    check(settings)
    cpus = cpu_budget()
    count = settings.workers or (1 if resolve_device(settings.device) == "cuda" else min(cpus, MOST_WORKERS))
    threads = max(1, min(cpus // count, 4))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    family, _, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
    # A socket each, so that the kernel spreads connections evenly. They outlive a worker that dies.
    listeners = [socket.create_server(address[:2], family=family, backlog=2048, reuse_port=True) for _ in range(count)]
    context = multiprocessing.get_context("spawn")
    workers: dict[int, BaseProcess] = {}

    def start(index: int) -> Connection:
        receiver, sender = context.Pipe(duplex=False)
        workers[index] = context.Process(target=_work, args=(settings, listeners[index], threads, sender, index == 0))
        workers[index].start()
        sender.close()
        return receiver

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        served = [_await_ready(pipe) for pipe in [start(index) for index in range(count)]][0]  # noqa: RUF015
        if not served and Store(settings.store).names():
            raise ConvserveError(f"No model in {settings.store} can be served, for the reasons above.")
        models = ", ".join(served) or f"no models yet (watching {settings.store})"
        print(f"Serving {models} at {settings.url} with {count} worker{'s' * (count > 1)}. Ctrl-C stops.")
        print(greeting, end="\n" * bool(greeting), flush=True)
        while True:
            wait([worker.sentinel for worker in workers.values()])
            for index, worker in list(workers.items()):
                if not worker.is_alive():
                    print(
                        f"Worker {worker.pid} ended with code {worker.exitcode}; starting another.",
                        file=sys.stderr,
                    )
                    _await_ready(start(index))
    except KeyboardInterrupt:
        pass
    finally:
        for listener in listeners:
            listener.close()
        for worker in workers.values():
            worker.terminate()
        for worker in workers.values():
            worker.join()


def _work(settings: Settings, listener: socket.socket, threads: int, ready: Connection, is_first: bool) -> None:
    from convserve.server.worker import work  # only the children pay for ONNX Runtime

    work(settings, listener, threads, ready, is_first)


def _await_ready(pipe: Connection) -> list[str]:
    with pipe:
        try:
            return list(pipe.recv())
        except EOFError:
            raise ConvserveError("A worker failed to start, for the reason above.") from None
