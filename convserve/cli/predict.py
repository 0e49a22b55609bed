import importlib
import sys
from json import dumps
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from convserve import load
from convserve.answers import TOP_K, position
from convserve.errors import InputError, shorten
from convserve.flags import DEFAULT_STORE, SWITCH, DeviceFlag, FormatFlag, ModelName, StoreFlag, Tables
from convserve.reading import uris
from convserve.reports import evaluation
from convserve.reports.page import write_report


def located(data: str) -> str:
    """A public data set's name stands for its download."""
    could_be_a_name = data.replace("-", "").isalnum() and not Path(data).exists()
    return str(importlib.import_module("convserve.training.data.named").locate(data)) if could_be_a_name else data


def predict(
    name: ModelName,
    files: list[str],
    /,
    *,
    top_k: Annotated[int, Parameter(validator=validators.Number(gt=0))] = TOP_K,
    table: Tables = None,
    store: StoreFlag = DEFAULT_STORE,
    device: DeviceFlag = "auto",
    format: FormatFlag = "auto",
) -> None:
    """Classify files, printing a line of JSON per sample.

    Args:
        files: Images, signals, tables, or folders, archives or URIs of them.
        top_k: How many labels each line gets.
    """
    predictor = load(name, store, device=device, format=format)
    failed = False
    for file in files:
        try:
            for item, answer in predictor.stream(file, table, top_k=top_k):
                window = position(item)
                if answer:
                    print(dumps({"id": item.id, **window, **answer.details()}))
                else:
                    failed = True
                    place = f", window from step {item.span.start}" if item.span else ""
                    print(f"Error: {item.id}{place}: {item.error}", file=sys.stderr)
        except InputError as error:
            failed = True
            print(f"Error: {error}", file=sys.stderr)
    if failed:
        sys.exit(1)


def evaluate(
    name: ModelName,
    data: str,
    /,
    *,
    json: Annotated[bool, SWITCH] = False,
    report: Path | None = None,
    table: Tables = None,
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
    result = evaluation.evaluate(predictor, located(data), table)
    if report:
        write_report(
            report,
            str(predictor.bundle),
            f"Measured on {result.samples:,} samples of {Path(uris.shown(data)).name}. "
            f"The accuracy has a {result.describe_interval()}.",
            result,
        )
    if json:
        details = ("samples", "seen_in_training", "precision", "recall", "skipped")
        print(
            dumps(
                {
                    "model": str(predictor.bundle),
                    **result.recorded_metrics,
                    **{name: getattr(result, name) for name in details},
                }
            )
        )
        return
    print(f"{predictor.bundle} {result.describe()}")
    for label, recall in result.recall.items():
        unknown = "" if label in predictor.labels else "  (not a class of this model)"
        print(f"  {recall:7.2%} of {result.sizes[label]:>7,}  {shorten(label)}{unknown}")
