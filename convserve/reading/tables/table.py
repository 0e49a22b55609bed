"""A table is a header, if it has one, and blocks of cells that are read as they are needed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import numpy as np

from convserve.errors import DAMAGE, InputError, shorten
from convserve.items import Array
from convserve.reading.tables.cells import UNDECODABLE, numbers

BLOCK_CELLS = 200_000
MAX_COLUMNS = 1_000_000
QUOTED_CELLS = 1000  # This many unreadable cells are kept for messages.


class NoRowsError(InputError):
    """There is at most a header."""


class EmptyRowError(InputError):
    """A row between others has cells, but nothing in them."""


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
    is_text: bool = False  # Bytes that were no UTF-8 stand in its cells as replacement characters.
    rate: float | None = None  # Some formats state it, in hertz.
    files: tuple[str, ...] = ()  # It was joined from these sensors' files.
    always_listed: set[str] = field(default_factory=set)
    """With one of these meanings of a row, even one sample is answered with a list."""

    @cached_property
    def width(self) -> int:
        """Without a header, the most common length of a row."""
        if self.names:
            return len(self.names)
        counts = np.bincount(_lengths(self.head.cells))
        return max(1, len(counts) - 1 - int(counts[::-1].argmax()))

    def blocks(self, text_columns: Sequence[int] = (), ragged: bool = False) -> Iterator[Block]:
        """Each is at least `width` wide. Unless rows may be `ragged`, a longer row is a fault.

        So is one with a bad byte in the columns whose text is used.
        """
        for block in chain([self.head], self.rest):
            if block.width < self.width:
                padding = np.full((len(block.lines), self.width - block.width), None)
                block = Block(np.hstack([block.cells, padding]), block.lines, block.faults)
            elif block.width > self.width and not ragged:
                for row in np.flatnonzero(_lengths(block.cells) > self.width).tolist():
                    block.faults[row] = InputError(f"Line {block.lines[row]} has more cells than the others.")
            for column in text_columns if self.is_text and type(block) is Block else ():
                for row, cell in enumerate(block.column(column).tolist()):
                    if cell and UNDECODABLE in cell:
                        block.faults[row] = not_utf8(f"Line {block.lines[row]}, {self.column(column)},")
            yield block

    def column(self, index: int) -> str:
        return _column(self.names, index)

    @classmethod
    def of_blocks(cls, names: list[str] | None, blocks: Iterator[Block]) -> "Table":
        head = next(blocks, None)
        if head is None or head.width * len(head.lines) == 0:
            raise head.faults[0] if head and head.faults else NoRowsError("The table has no rows of numbers.")
        return cls(names, head, blocks)

    @classmethod
    def of_rows(cls, names: list[str] | None, rows: Iterable[Row]) -> "Table":
        return cls.of_blocks(names, _blocks(rows, len(names or ())))


class Places:
    """Where in a table a value stood, and what stood there if it was no number. It travels without its table."""

    def __init__(self, table: Table, features: list[int]) -> None:
        self._names, self._row_word, self._features = table.names, table.row_word, features
        self._unreadable: dict[tuple[int, int], object] = {}
        self._faults: dict[int, InputError] = {}

    def note(self, block: Block, values: Array) -> None:
        for row, feature in np.argwhere(np.isnan(values))[: QUOTED_CELLS - len(self._unreadable)].tolist():
            self._unreadable[block.lines[row], feature] = block.cells[row, self._features[feature]]
            if row in block.faults:
                self._faults[block.lines[row]] = block.faults[row]

    def of_cell(self, line: int, feature: int) -> str:
        """A negative `feature` stands for the whole line."""
        place = f"{self._row_word} {line}"
        if line in self._faults:
            return f"{place} ({self._faults[line]})"
        if feature < 0:
            return place
        content = self._unreadable.get((line, feature))
        quoted = "" if content is None or content == "" else f" ({shorten(content)})"
        return f"{place}, {_column(self._names, self._features[feature])}{quoted}"

    def in_steps(self, lines: Array, channel: int, step: int) -> str:
        return self.of_cell(int(lines[step]), channel)

    def in_rows(self, lines: Sequence[int] | Array, channel: int, step: int) -> str:
        return self.of_cell(int(lines[max(0, channel)]), -1 if channel < 0 else step)


@contextmanager
def up_to_damage[T](lines: Iterator[T]) -> Iterator[Iterator[T]]:
    """Where a compressed file breaks off, the lines end. The error comes after those before it have been used."""
    damage: list[Exception] = []

    def whole_lines() -> Iterator[T]:
        try:
            yield from lines
        except DAMAGE as error:
            damage.append(error)

    try:
        yield whole_lines()
    except InputError:
        if not damage:
            raise
    if damage:
        raise damage[0]


def not_utf8(place: str) -> InputError:
    return InputError(f"{place} is not UTF-8 text. Save the table as 'CSV UTF-8'.")


def _column(names: list[str] | None, index: int) -> str:
    return f"column {shorten(names[index])}" if names and index < len(names) else f"column {index} (counted from 0)"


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
