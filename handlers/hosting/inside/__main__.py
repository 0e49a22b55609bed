"""One handler's process: load the handler, then answer batches until the supervisor goes."""

import gc
import logging
import os
import signal
import socket
import sys
from contextlib import suppress

from .deferring import deferring_imports
from .service import HandlerService
from .wire import LINE_BREAK, Wire

NOTHING_IS_INSTALLED = ". Install what the archive needs beside convserve, which installs nothing for it."


class OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return super().format(record).replace("\n", LINE_BREAK)


def main() -> None:
    wire = Wire(socket.socket(fileno=int(sys.argv.pop())))
    wire.socket.set_inheritable(False)
    # A service manager may signal every process at once, and this one must outlast the server's draining.
    signal.signal(signal.SIGTERM, lambda *_: None)
    logging.basicConfig(stream=sys.stdout, level=logging.INFO)
    logging.root.handlers[0].setFormatter(OneLine())
    plan = wire.receive()
    _enter(plan["load"]["model_dir"])
    try:
        gc.disable()  # Importing torch makes a million objects, and none of them is garbage.
        with deferring_imports():
            service = HandlerService(plan)
    except Exception as error:
        cause = _cause(error)
        logging.error("The handler failed to load.", exc_info=cause)
        advice = NOTHING_IS_INSTALLED if isinstance(cause, ModuleNotFoundError) else ""
        wire.send(f"{type(cause).__name__}: {cause}{advice}")
        return
    gc.freeze()
    gc.enable()
    wire.send(None)
    with suppress(EOFError, ConnectionError):
        while True:
            outcome = service.predict(wire.receive())
            wire.send((outcome, service.take_readings()))


def _enter(folder: str) -> None:
    """Have the archive's modules come first, as in TorchServe, even if one of them is convserve."""
    os.chdir(folder)
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    for name in [name for name in sys.modules if name.partition(".")[0] == "convserve"]:
        del sys.modules[name]


def _cause(error: Exception) -> BaseException:
    """After any ImportError the loader tries its stock handlers, and that failure would hide the first."""
    is_no_stock_handler = isinstance(error, ModuleNotFoundError) and str(error.name).startswith("ts.torch_handler.")
    return error.__context__ if is_no_stock_handler and error.__context__ else error


if __name__ == "__main__":
    main()
