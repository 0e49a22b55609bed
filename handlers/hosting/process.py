"""One handler's process, as the supervisor sees it. Its methods block, so threads call them."""

import socket
import subprocess
import sys
import threading
from datetime import UTC, datetime
from typing import IO, Any

from convserve.errors import ConvserveError
from convserve.server.telemetry.logs import log

from .inside.service import Outcome, Reading, Request
from .inside.wire import LINE_BREAK, Wire
from .tether import Tether

LONGEST_LINE = 16_384


class HandlerLostError(ConvserveError):
    """The process crashed, or was ended because it hung."""


class HandlerProcess:
    def __init__(self, label: str, plan: dict[str, Any], environment: dict[str, str]) -> None:
        self._label, self._plan = label, plan
        self.gpu: int | None = plan["load"]["gpu_id"]
        self.started = datetime.now(UTC)
        self.is_loaded = False
        self._tether = Tether("kill -9 0")  # This ends the whole group, and so whatever the handler has started.
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "convserve.handlers.hosting.inside", str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                process_group=self._tether.group,
            )
        self._wire, self.pid = Wire(ours), self._process.pid
        self._talking = threading.Lock()
        threading.Thread(target=self._log_output, args=[self._process.stdout], daemon=True).start()

    def load(self, seconds: float) -> None:
        if failure := self._ask(self._plan, seconds, "startupTimeout"):
            raise HandlerLostError(failure)
        self.is_loaded = True

    def predict(self, requests: list[Request], seconds: float) -> tuple[Outcome, list[Reading]]:
        outcome, readings = self._ask(requests, seconds, "responseTimeout")
        return outcome, readings

    def wait(self) -> int:
        return self._process.wait()

    def end(self) -> None:
        self.is_loaded = False
        self._tether.pull()
        self._process.kill()  # The handler may have left its group.

    def close(self) -> None:
        self.end()
        self.wait()
        with self._talking:
            self._wire.close()

    def _ask(self, message: object, seconds: float, setting: str) -> Any:
        try:
            with self._talking:
                self._wire.socket.settimeout(seconds)
                self._wire.send(message)
                return self._wire.receive()
        except (EOFError, OSError) as error:
            self.end()
            if isinstance(error, TimeoutError):
                log("a handler hung", "error", model=self._label, handler=self.pid, seconds=seconds)
                raise HandlerLostError(f"It took longer than its {setting} of {seconds:g} s.") from None
            raise HandlerLostError(f"Its process ended with code {self.wait()}.") from None

    def _log_output(self, output: IO[bytes]) -> None:
        with output:
            while line := output.readline(LONGEST_LINE):
                if text := line.decode(errors="replace").rstrip().replace(LINE_BREAK, "\n"):
                    log("handler output", model=self._label, handler=self.pid, text=text)
