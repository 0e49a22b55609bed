"""A large table in parts, which other processes read for themselves. Together they give the rows of the whole."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from convserve.items import File
from convserve.reading.tables.table import Block

LEAST_PARTS = 8  # Fewer would leave workers idle, so such a table's blocks are read here and dealt out.


class Part(NamedTuple):
    """Some work on a file. It can be pickled, and touches only these ranges of bytes."""

    ranges: tuple[range, ...]
    read: Callable[[File], Any]


@dataclass
class Divisible:
    """The `rest` of a table that can also be read in `parts`, from its first row. Each gives blocks.

    There may turn out to be none, and then the table is read as any other.
    """

    blocks: Iterable[Block]
    parts: Iterable[Part]

    def __iter__(self) -> Iterator[Block]:
        return iter(self.blocks)


def bytes_in(file: File, span: range) -> bytes:
    with file.open() as stream:
        stream.seek(span.start)
        pieces, left = [], len(span)
        while left and (piece := stream.read(left)):
            pieces.append(piece)
            left -= len(piece)
    return b"".join(pieces)
