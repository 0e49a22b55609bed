"""The output's columns, and its rows as CSV or JSON Lines. Parquet is made from JSON Lines at the end."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson

from convserve.answers import Answers
from convserve.errors import InputError, escaped, missing_extra
from convserve.items import Array, Item
from convserve.segments import answers_of, noted, segments

Kind = Literal["csv", "jsonl", "parquet"]
KINDS: dict[str, Kind] = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}

DECIMALS = 8
ROW_GROUP_BYTES = 4 << 20
FORMULA = re.compile(r"[\t\r]|\s*(?![-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*$)[-+=@]")
MAY_HOLD_FORMULA = re.compile(r"\0\s*[-+=@\t\r]")


def kind_of(output: str) -> Kind:
    kind = KINDS.get(Path(output).suffix.lower())
    if kind is None:
        raise InputError(f"The output's name must end in .csv, .parquet or .jsonl, and {output} does not.")
    if kind == "parquet":
        _pyarrow()
    return kind


@dataclass(frozen=True)
class Output:
    kind: Kind
    labels: tuple[str, ...]
    version: str
    has_windows: bool
    kept: tuple[str, ...]
    top_k: int
    all_probabilities: bool
    id_prefix: str  # The only input needs no name before its rows' ids.
    tells_unfamiliar: bool = False
    segment_windows: int = 0  # With --segments, a state must last this many windows.

    @cached_property
    def columns(self) -> dict[str, str]:
        """Each has a name and an Arrow type."""
        columns = {"id": "string"}
        if self.has_windows:
            columns |= {"start": "int64", "end": "int64", "start_time": "string", "end_time": "string"}
        for rank in ["", *(f"_{rank}" for rank in range(2, self.top_k + 1))]:
            columns |= {f"label{rank}": "string", f"probability{rank}": "float64"}
        columns |= {"model_version": "string", "error": "string"}
        if self.tells_unfamiliar:
            columns["unfamiliar"] = "bool"
        if self.all_probabilities:
            columns |= {f"p_{label}": "float64" for label in self.labels}
        for name in self.kept:
            while name in columns:
                name = f"input_{name}"
            columns[name] = "string"
        return columns

    def header(self) -> bytes:
        return _csv([_as_text(list(self.columns))]) if self.kind == "csv" and not self.segment_windows else b""

    def encode(self, items: list[Item], answers: Answers) -> bytes:
        """There is an answer for each item that has no error."""
        if self.segment_windows:
            return noted(items, answers)
        errors = [item.error and str(item.error) for item in items]
        text = _as_text if self.kind == "csv" else _as_unicode

        def spread(values: Array) -> list[Any]:
            found = iter(values.tolist())
            return [None if error else next(found) for error in errors] if any(errors) else list(found)

        columns: list[Sequence[Any]] = [text([item.id.removeprefix(self.id_prefix) for item in items])]
        if self.has_windows:
            starts, ends, *clocks = zip(
                *(item.span[:4] if item.span else (None, None, "", "") for item in items), strict=True
            )
            columns += [starts, ends, *([moment or None for moment in text(clock)] for clock in clocks)]
        labels, rounded = np.array(text(self.labels), object), answers.probabilities.astype(np.float64).round(DECIMALS)
        for ranked in answers.best(self.top_k).T:
            columns += [spread(labels[ranked]), spread(rounded[np.arange(len(ranked)), ranked])]
        columns += [[self.version] * len(items), [error and text([error])[0] for error in errors]]
        if self.tells_unfamiliar and (unfamiliar := answers.unfamiliar) is not None:
            columns.append(spread(np.where(unfamiliar, "true", "false") if self.kind == "csv" else unfamiliar))
        columns += map(spread, rounded.T if self.all_probabilities else ())
        if self.kept:
            columns += map(text, zip(*(item.kept or [""] * len(self.kept) for item in items), strict=True))
        rows = zip(*columns, strict=True)
        if self.kind == "csv":
            return _csv(rows)
        names = _as_unicode(list(self.columns))
        return b"\n".join([*(orjson.dumps(dict(zip(names, row, strict=True))) for row in rows), b""])

    def write_segments(self, windows: Path, output: Path) -> None:
        plain = replace(self, segment_windows=0)
        with windows.open("rb") as lines, output.open("wb") as file:
            file.write(plain.header())
            stretches = segments(lines, self.segment_windows)
            while group := list(islice(stretches, 1024)):
                answers = answers_of(self.labels, [mean for _, mean in group if mean is not None])
                file.write(plain.encode([item for item, _ in group], answers))

    def write_parquet(self, json_lines: Path, output: Path) -> None:
        pyarrow = _pyarrow()
        schema = pyarrow.schema(list(self.columns.items()))
        options = pyarrow.json.ParseOptions(explicit_schema=schema)
        with json_lines.open("rb") as source, pyarrow.parquet.ParquetWriter(output, schema) as writer:
            while group := source.read(ROW_GROUP_BYTES) + source.readline():
                whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(group) + 1)
                writer.write_table(pyarrow.json.read_json(io.BytesIO(group), whole, options))


def _as_unicode(cells: Sequence[str]) -> Sequence[str]:
    return cells if "".join(cells).isascii() else list(map(escaped, cells))


def _as_text(cells: Sequence[str]) -> Sequence[str]:
    """An apostrophe keeps a spreadsheet from running a cell as a formula. A number such as -1 needs none."""
    if MAY_HOLD_FORMULA.search("\0".join(["", *cells])):
        cells = [f"'{cell}" if FORMULA.match(cell) else cell for cell in cells]
    return _as_unicode(cells)


def _csv(rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _pyarrow() -> Any:
    try:
        import pyarrow.json
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("Writing Parquet", "tables") from None
    return pyarrow
