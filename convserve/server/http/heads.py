"""A request's URL and headers once they are admitted, and a memory of those that were seen lately.

Clients repeat their heads, apart from the ids and addresses that a proxy stamps on each request. Those headers have no
say in how a request is parsed, routed or admitted, so two heads that differ only in their values share that work.
"""

import re
from dataclasses import dataclass

from convserve.server.http.app import SMALL_BODY, Call

Headers = dict[bytes, bytes]
REMEMBERED_HEADS, REMEMBERED_HEAD_BYTES = 2048, 2048
# It matches a line of plain text, which any parser reads alike. Every other line must repeat to the byte.
STAMP = re.compile(rb"(\r\n(?:[xX]-[\w-]++|[tT]raceparent): )([!-~][ -~]*+)(?<! )(?![^\r])")


@dataclass(slots=True)
class Head:
    call: Call
    headers: Headers
    reply_headers: bytes  # whole lines that any reply to it has
    body_bytes: int = 0  # as declared
    keep_alive: bytes | None = None  # the line that says so, if one is needed; None closes the connection
    is_compressed: bool = False


class RecentHeads:
    def __init__(self) -> None:
        self._known: dict[tuple[bytes, ...], tuple[Head, list[bytes]]] = {}
        """By all but the values of its stamps: a head, and the names of those stamps."""

    def recall(self, raw_head: bytes, body: bytes) -> tuple[Head, Headers] | None:
        """Return the head of a whole request like an earlier one, and this one's own headers."""
        if len(raw_head) > REMEMBERED_HEAD_BYTES:
            return None
        parts = STAMP.split(raw_head)
        values = parts[2::3]
        del parts[2::3]
        head, names = self._known.get(tuple(parts)) or (None, ())
        if not head or head.body_bytes != len(body):
            return None
        headers = head.headers.copy()
        for index, name in enumerate(names):
            headers[name] = values[index]
        return head, headers

    def remember(self, raw_head: bytes, head: Head) -> None:
        """Only an ordinary request is remembered, and only if the parser found in it the very same stamps."""
        is_ordinary = not head.is_compressed and b"expect" not in head.headers and 0 < head.body_bytes <= SMALL_BODY
        if not is_ordinary or not 0 < len(raw_head) <= REMEMBERED_HEAD_BYTES:
            return
        parts = STAMP.split(raw_head)
        names = [line.strip(b"\r\n: ").lower() for line in parts[1::3]]
        if [head.headers.get(name) for name in names] == parts[2::3]:
            del parts[2::3]
            if len(self._known) >= REMEMBERED_HEADS:
                self._known.clear()
            self._known[tuple(parts)] = head, names
