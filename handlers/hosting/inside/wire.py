"""Messages between the supervisor and a handler's process. They hold built-in values only, so no class is shared."""

import marshal
import socket
import struct
from typing import Any

LENGTH = struct.Struct("<Q")
LINE_BREAK = "\x1f"  # It stands for a newline in a log record, so that a traceback stays one line of output.


class Wire:
    def __init__(self, end: socket.socket) -> None:
        self.socket, self._reader = end, end.makefile("rb")

    def send(self, message: Any) -> None:
        frame = marshal.dumps(message)
        self.socket.sendall(LENGTH.pack(len(frame)) + frame)

    def receive(self) -> Any:
        """Raise EOFError if the other end has gone."""
        head = self._reader.read(LENGTH.size)
        if len(head) < LENGTH.size:
            raise EOFError
        return marshal.loads(self._reader.read(LENGTH.unpack(head)[0]))

    def close(self) -> None:
        self._reader.close()
        self.socket.close()
