"""The output's columns, and its rows as CSV or JSON Lines. Parquet is made from JSON Lines at the end."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson

from convserve.errors import InputError, missing_extra
from convserve.inputs.raw import Window
from convserve.items import Array
from convserve.predictor import best_first
from convserve.store.manifest import Bundle

Kind = Literal["csv", "jsonl", "parquet"]
KINDS: dict[str, Kind] = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
Line = tuple[str, Window | None, tuple[str, ...], str | None]
"""A row's id, window, carried cells and error."""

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
class Rows:
    kind: Kind
    labels: tuple[str, ...]
    version: str
    first_window: Window | None  # of a model that cuts logs into windows
    kept: tuple[str, ...]
    top_k: int
    all_probabilities: bool

    @classmethod
    def of(cls, bundle: Bundle, kind: Kind, kept: tuple[str, ...], top_k: int, all_probabilities: bool) -> "Rows":
        contract, labels = bundle.manifest.input, bundle.manifest.labels
        window = Window(0, contract.shape[1]) if contract.kind == "signal" and contract.windows else None
        return cls(kind, labels, bundle.version, window, kept, min(top_k, len(labels)), all_probabilities)

    @cached_property
    def columns(self) -> dict[str, str]:
        """Names and Arrow types."""
        columns = {"id": "string"}
        if self.first_window:
            columns |= {"start": "int64", "end": "int64", "start_time": "string", "end_time": "string"}
        for rank in ["", *(f"_{rank}" for rank in range(2, self.top_k + 1))]:
            columns |= {f"label{rank}": "string", f"probability{rank}": "float64"}
        columns |= {"model_version": "string", "error": "string"}
        if self.all_probabilities:
            columns |= {f"p_{label}": "float64" for label in self.labels}
        for name in self.kept:
            while name in columns:
                name = f"input_{name}"
            columns[name] = "string"
        return columns

    def header(self) -> bytes:
        return _csv([_as_text(list(self.columns))]) if self.kind == "csv" else b""

    def encode(self, lines: list[Line], probabilities: Array) -> bytes:
        """`probabilities` has a row for each line that has no error."""
        ids, windows, carried, errors = zip(*lines, strict=True)
        text = _as_text if self.kind == "csv" else _as_unicode

        def spread(values: Array) -> list[Any]:
            found = iter(values.tolist())
            return [None if error else next(found) for error in errors] if any(errors) else list(found)

        columns: list[Sequence[Any]] = [text(ids)]
        if self.first_window:
            starts, ends, *clocks = zip(*(window or (None, None, "", "") for window in windows), strict=True)
            columns += [starts, ends, *([moment or None for moment in text(clock)] for clock in clocks)]
        probabilities = probabilities.reshape(-1, len(self.labels))
        labels, rounded = np.array(text(self.labels), object), probabilities.astype(np.float64).round(DECIMALS)
        for ranked in best_first(probabilities, self.top_k).T:
            columns += [spread(labels[ranked]), spread(rounded[np.arange(len(ranked)), ranked])]
        columns += [[self.version] * len(lines), [error and text([error])[0] for error in errors]]
        columns += map(spread, rounded.T if self.all_probabilities else ())
        columns += map(text, zip(*(cells or [""] * len(self.kept) for cells in carried), strict=True))
        rows = zip(*columns, strict=True)
        if self.kind == "csv":
            return _csv(rows)
        names = _as_unicode(list(self.columns))
        return b"\n".join([*(orjson.dumps(dict(zip(names, row, strict=True))) for row in rows), b""])

    def write_parquet(self, json_lines: Path, output: Path) -> None:
        pyarrow = _pyarrow()
        schema = pyarrow.schema(list(self.columns.items()))
        options = pyarrow.json.ParseOptions(explicit_schema=schema)
        with json_lines.open("rb") as source, pyarrow.parquet.ParquetWriter(output, schema) as writer:
            while group := source.read(ROW_GROUP_BYTES) + source.readline():
                whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(group) + 1)
                writer.write_table(pyarrow.json.read_json(io.BytesIO(group), whole, options))


def _as_unicode(cells: Sequence[str]) -> Sequence[str]:
    """A file's name may hold bytes that are no text."""
    if "".join(cells).isascii():
        return cells
    return [cell.encode(errors="backslashreplace").decode() for cell in cells]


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
