"""Where a text table can be cut, so that each part, read alone, gives the rows that it has within the whole.

What a line means can depend on its neighbours: a quote may be open, empty rows are faults only if data follows, and a
last row may be a total. So a cut comes right after a plain row of data, which no quote from above can reach. A row has
a bounded number of lines, so that can be seen from the lines nearby.
"""

import io
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from operator import length_hint
from typing import NamedTuple

import numpy as np

from convserve.errors import InputError
from convserve.items import File
from convserve.limits import MIB
from convserve.reading.options import ReadOptions
from convserve.reading.tables.cells import is_number, text
from convserve.reading.tables.delimited.dialect import Dialect, text_lines, with_dialect
from convserve.reading.tables.delimited.splitting import MOST_LINES_IN_A_ROW, next_row, split
from convserve.reading.tables.header import HEAD_ROWS, SUMMARY, table_with_header
from convserve.reading.tables.parts import LEAST_PARTS, Part, bytes_in
from convserve.reading.tables.table import Block, Row

PART_LINES = 8000
PART_BYTES = range(MIB, 16 * MIB)
SEARCHED_LINES = 3 * MOST_LINES_IN_A_ROW  # A cut is looked for in about this many lines at the end of a range.
MOST_LEAD_ROWS = 4 * HEAD_ROWS


class Cut(NamedTuple):
    offset: int
    lines: int  # This many lie before it.
    width: int  # The row before it has this many cells.


START = Cut(0, 0, 1)


def parts_of(file: File, names: list[str] | None, options: ReadOptions) -> Iterator[Part]:
    """Rows are named by their lines, so workers first count the lines of each range and find a cut in it."""
    size, share_out = file.size or 0, options.share_out
    if not share_out or size < LEAST_PARTS * PART_BYTES.start:
        return
    cutter = _Cutter.of(file, names, replace(options, share_out=None))
    if not cutter or size < LEAST_PARTS * cutter.part_bytes or cutter.may_end_in_a_total(file):
        return
    step, last, lines_above = cutter.part_bytes, START, 0
    spans = [range(start, start + step + 1) for start in range(0, size - step, step)]
    surveys = share_out(Part((span,), partial(cutter.search.survey, span)) for span in spans)
    for lines, found in surveys:
        cut = found and found._replace(lines=lines_above + found.lines)
        if cut and cut.lines > cutter.lead[-1][0] + 2 * MOST_LINES_IN_A_ROW:  # The first lines have rules of their own.
            yield cutter.part(last, cut.offset)
            last = cut
        lines_above += lines
    yield cutter.part(last, size)


@dataclass(frozen=True)
class _Search:
    dialect: Dialect
    names: list[str] | None
    window_bytes: int = 0

    def survey(self, span: range, file: File) -> tuple[int, Cut | None]:
        """Count the lines that end before the range's last byte, and find a cut near its end."""
        content = bytes_in(file, span)
        codes = np.frombuffer(content, np.uint8)
        ends = np.count_nonzero(codes[:-1] == ord("\n"))
        if b"\r" in content:
            ends += np.count_nonzero((codes[:-1] == ord("\r")) & (codes[1:] != ord("\n")))
        lines = content[-self.window_bytes :].splitlines(keepends=True)[1:]  # The first and the last may not be whole.
        if not (found := self.first_cut(self.decoded(lines[:-1]))):
            return int(ends), None
        below = lines[found[0] :]
        offset = span.start + len(content) - sum(map(len, below))
        return int(ends), Cut(offset, int(ends) - len(below) + 1, found[1])

    def decoded(self, lines: list[bytes]) -> list[str]:
        return list(self.dialect.cleaned(line.decode(errors="replace") for line in lines))

    def first_cut(self, lines: list[str]) -> tuple[int, int] | None:
        """Return the lines before it, and its row's width. Any line may be a row's first, so each is tried as one."""
        reach = MOST_LINES_IN_A_ROW  # A row that began above these lines may take this many.
        for start, line in enumerate(lines):
            if start < reach and '"' not in line:
                continue
            below = iter(lines[start + 1 :])
            cells, _ = next_row(deque([line]), below, self.dialect.separator, 1)
            end = len(lines) - length_hint(below)
            if start >= reach and end < len(lines) and self.is_data(cells) and self._is_one_row(lines[start:end]):
                return end, len(cells)
            reach = max(reach, end)
        return None

    def is_data(self, cells: object) -> bool:
        if not (isinstance(cells, list) and any(map(is_number, cells))) or SUMMARY.fullmatch(cells[0].strip()):
            return False
        return not self.names or any(text(cell) != name for cell, name in zip(cells, self.names, strict=False))

    def _is_one_row(self, lines: list[str]) -> bool:
        """Lines with as many separators as each other may be whole rows between two stray quotes."""
        counts = Counter(line.count(self.dialect.separator or " ") for line in lines)
        return all(times == 1 for separators, times in counts.items() if separators)


@dataclass(frozen=True)
class _Cutter:
    search: _Search
    lead: list[Row]  # The header is found from these first rows, so each part is read as if it followed them.
    part_bytes: int
    options: ReadOptions

    @classmethod
    def of(cls, file: File, names: list[str] | None, options: ReadOptions) -> "_Cutter | None":
        start = bytes_in(file, range(PART_BYTES.stop // 8)).splitlines(keepends=True)[:-1]
        lines, dialect = with_dialect(text_lines(io.BytesIO(b"".join(start))))
        search, lead, data_rows = _Search(dialect, names), [], 0
        for row in islice(split(lines, dialect.separator), MOST_LEAD_ROWS):
            lead.append(row)
            data_rows += search.is_data(row[1])
            if data_rows == HEAD_ROWS:
                line_bytes = sum(map(len, start)) // len(start)
                search = replace(search, window_bytes=SEARCHED_LINES * line_bytes)
                return cls(search, lead, min(max(PART_LINES * line_bytes, PART_BYTES.start), PART_BYTES.stop), options)
        return None

    def may_end_in_a_total(self, file: File) -> bool:
        """Whether a last row is a total depends on the sum of all the others."""
        size, search = file.size or 0, self.search
        end = bytes_in(file, range(max(0, size - search.window_bytes), size))
        lines = search.decoded(end.splitlines(keepends=True)[1:])
        if not (found := search.first_cut(lines)):
            return True
        try:
            rows = list(split(lines[found[0] :], search.dialect.separator, width=found[1]))
        except InputError:
            return True
        return any(isinstance(cells, list) and cells and SUMMARY.fullmatch(cells[0].strip()) for _, cells in rows)

    def part(self, cut: Cut, end: int) -> Part:
        return Part((range(cut.offset, end),), partial(self._blocks, cut, end))

    def _blocks(self, cut: Cut, end: int, file: File) -> Iterator[Block]:
        content, dialect = bytes_in(file, range(cut.offset, end)), self.search.dialect
        newline = "" if b"\r" in content else "\n"  # One kind of line break is quicker to find.
        lines = io.TextIOWrapper(io.BytesIO(content), "utf-8" if cut.offset else "utf-8-sig", "replace", newline)
        rows: Iterable[Row]
        if cut.offset:
            rows = chain(self.lead, split(dialect.cleaned(lines), dialect.separator, cut.lines + 1, cut.width))
        else:
            rows = split(with_dialect(lines)[0], dialect.separator)
        table = table_with_header(rows, self.options)
        for block in chain([table.head], table.rest):
            if block.lines[0] > cut.lines:
                yield block
            elif block.lines[-1] > cut.lines:
                first = sum(line <= cut.lines for line in block.lines)
                faults = {row - first: fault for row, fault in block.faults.items() if row >= first}
                yield Block(block.cells[first:], block.lines[first:], faults)
