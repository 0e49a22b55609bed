import importlib
import sys
from dataclasses import astuple
from json import dumps
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from convserve import load
from convserve.errors import InputError, shorten
from convserve.flags import DEFAULT_STORE, DeviceFlag, FormatFlag, Model, StoreFlag, TableFlags
from convserve.inputs.raw import ColumnFlags
from convserve.reports import evaluation
from convserve.reports.page import write_report


def column_flags(table: TableFlags | None) -> ColumnFlags:
    return ColumnFlags.parse(*astuple(table or TableFlags()))


def located(data: Path) -> Path:
    """A public data set's name stands for its download."""
    return data if data.exists() else Path(importlib.import_module("convserve.training.data.named").locate(data))


def predict(
    name: Model,
    files: list[Path],
    /,
    *,
    table: TableFlags | None = None,
    store: StoreFlag = DEFAULT_STORE,
    device: DeviceFlag = "auto",
    format: FormatFlag = "auto",
) -> None:
    """Classify files, printing a line of JSON per sample.

    Args:
        files: Images, signals, tables or folders of them.
    """
    predictor = load(name, store, device=device, format=format)
    failed = False
    for file in files:
        try:
            for row, answer in predictor.stream(file, column_flags(table)):
                window = {} if row.start is None else {"start": row.start}
                if isinstance(answer, InputError):
                    failed = True
                    place = "" if row.start is None else f", window from step {row.start}"
                    print(f"Error: {row.id}{place}: {answer}", file=sys.stderr)
                else:
                    line = {"id": row.id, **window, "label": next(iter(answer)), "probabilities": answer}
                    print(dumps(line))
        except InputError as error:
            failed = True
            print(f"Error: {error}", file=sys.stderr)
    if failed:
        sys.exit(1)


def evaluate(
    name: Model,
    data: Path,
    /,
    *,
    json: Annotated[bool, Parameter(negative=())] = False,
    report: Path | None = None,
    table: TableFlags | None = None,
    store: StoreFlag = DEFAULT_STORE,
    device: DeviceFlag = "auto",
    format: FormatFlag = "auto",
) -> None:
    """Measure a model on labelled data.

    Args:
        data: Anything that train reads. Of an IDX folder, the t10k files are read.
        json: Print JSON, whose "accuracy" is from 0 to 1.
        report: Also write a one-page HTML report to this file.
    """
    predictor = load(name, store, device=device, format=format)
    result = evaluation.evaluate(predictor, located(data), column_flags(table))
    if report:
        write_report(report, str(predictor.bundle), f"Measured on {result.samples:,} samples of {data.name}.", result)
    if json:
        details = ("samples", "seen_in_training", "precision", "recall", "skipped")
        print(
            dumps(
                {"model": str(predictor.bundle), **result.metrics, **{name: getattr(result, name) for name in details}}
            )
        )
        return
    print(f"{predictor.bundle} {result.describe()}")
    for label, recall in result.recall.items():
        unknown = "" if label in predictor.labels else "  (not a class of this model)"
        print(f"  {recall:7.2%} of {result.totals[label]:>7,}  {shorten(label)}{unknown}")
