"""A table is a header, if it has one, and blocks of cells that are read as they are needed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from convserve.errors import InputError, shorten
from convserve.inputs.tables.cells import numbers
from convserve.items import Array

BLOCK_CELLS = 200_000
MAX_COLUMNS = 1_000_000


class NoRowsError(InputError):
    """There is at most a header."""


class Block:
    def __init__(self, cells: Array, lines: Sequence[int], faults: dict[int, InputError] | None = None) -> None:
        self.cells = cells  # [rows, columns], padded with None
        self.lines, self.faults, self.width = lines, faults or {}, cells.shape[1]  # faults are by row

    def column(self, index: int) -> Array:
        return self.cells[:, index]

    def numbers(self, columns: Sequence[int], decimal_comma: bool) -> Array:
        return numbers(self.cells[:, columns], decimal_comma)


class ParsedBlock(Block):
    """Some of its columns are numbers already. A Python object per cell is made only on demand."""

    def __init__(
        self,
        lines: Sequence[int],
        width: int,
        parsed: Sequence[int],
        values: Array,
        spell: Callable[[int], Array],
        decimal_comma: bool = False,
    ) -> None:
        self.lines, self.faults, self.width = lines, {}, width
        self.parsed, self.values, self._spell, self._decimal_comma = parsed, values, spell, decimal_comma

    @cached_property
    def cells(self) -> Array:  # type: ignore[override]
        return np.column_stack([self._spell(index) for index in range(self.width)])

    def column(self, index: int) -> Array:
        return self._spell(index)

    def numbers(self, columns: Sequence[int], decimal_comma: bool) -> Array:
        if decimal_comma != self._decimal_comma:
            return super().numbers(columns, decimal_comma)
        if list(columns) == list(self.parsed):
            return self.values
        places = {column: at for at, column in enumerate(self.parsed)}
        if not places.keys() & set(columns):
            return super().numbers(columns, decimal_comma)
        values = self.values.take([places.get(column, 0) for column in columns], axis=1)
        for at, column in enumerate(columns):
            if column not in places:
                values[:, at] = numbers(self._spell(column), decimal_comma)
        return values


Row = tuple[int, Sequence[object] | InputError | ParsedBlock]
"""A line number, and the line's cells, or why it has none, or a block of the lines from there on."""


@dataclass
class Table:
    names: list[str] | None
    head: Block
    rest: Iterable[Block] = ()
    decimal_comma: bool = False
    ordered: bool = True  # the keys of a JSON object have no order to bind by
    row_word: str = "line"

    @cached_property
    def width(self) -> int:
        """Without a header, the most common length of a row."""
        if self.names:
            return len(self.names)
        counts = np.bincount(_lengths(self.head.cells))
        return max(1, len(counts) - 1 - int(counts[::-1].argmax()))

    def blocks(self, ragged: bool = False) -> Iterator[Block]:
        """Each is at least `width` wide. Unless rows may be `ragged`, a longer row is a fault."""
        for block in chain([self.head], self.rest):
            if block.width < self.width:
                padding = np.full((len(block.lines), self.width - block.width), None)
                block = Block(np.hstack([block.cells, padding]), block.lines, block.faults)
            elif block.width > self.width and not ragged:
                for row in np.flatnonzero(_lengths(block.cells) > self.width).tolist():
                    block.faults[row] = InputError(f"Line {block.lines[row]} has more cells than the others.")
            yield block

    def cell(self, column: int, content: object) -> str:
        return self.column(column) + ("" if content is None or content == "" else f" ({shorten(content)})")

    def column(self, index: int) -> str:
        if self.names and index < len(self.names):
            return f"column {shorten(self.names[index])}"
        return f"column {index} (counted from 0)"

    @classmethod
    def of_blocks(cls, names: list[str] | None, blocks: Iterator[Block]) -> "Table":
        head = next(blocks, None)
        if head is None or head.width * len(head.lines) == 0:
            raise head.faults[0] if head and head.faults else NoRowsError("The table has no rows of numbers.")
        return cls(names, head, blocks)

    @classmethod
    def of_rows(cls, names: list[str] | None, rows: Iterable[Row]) -> "Table":
        return cls.of_blocks(names, _blocks(rows, len(names or ())))


def _blocks(rows: Iterable[Row], least_width: int) -> Iterator[Block]:
    held: list[Sequence[object]] = []
    lines: list[int] = []
    faults: dict[int, InputError] = {}
    width = least_width
    for line, cells in rows:
        size = 0 if isinstance(cells, InputError) else BLOCK_CELLS if isinstance(cells, Block) else len(cells)
        if (len(held) + 1) * max(width, size) > BLOCK_CELLS and held:
            yield Block(_grid(held, width), lines, faults)
            held, lines, faults, width = [], [], {}, least_width
        if isinstance(cells, Block):
            yield cells
            continue
        if isinstance(cells, InputError):
            faults[len(held)], cells = cells, ()
        held.append(cells)
        lines.append(line)
        width = max(width, size)
    if held:
        yield Block(_grid(held, width), lines, faults)


def _grid(rows: list[Sequence[object]], width: int) -> Array:
    padded = (row if len(row) == width else [*row, *[None] * (width - len(row))] for row in rows)
    return np.fromiter(chain.from_iterable(padded), object, len(rows) * width).reshape(len(rows), width)


def _lengths(cells: Array) -> Array:
    lengths: Array = cells.shape[1] - np.not_equal(cells[:, ::-1], np.array(None)).argmax(axis=1)
    return lengths
