import re
import sys
from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from convserve.errors import InputError
from convserve.flags import DEFAULT_STORE, SWITCH, DeviceFlag, FormatFlag, ModelName, StoreFlag, Tables, section
from convserve.scoring import job

TOO_MANY_ERRORS = 3
COLUMNS = section("Columns of the output", 1)
JOB = section("The job", 4)


def score(
    name: ModelName,
    input: str,
    /,
    *more: Annotated[str, Parameter(show=False)],
    output: str,
    top_k: Annotated[int, COLUMNS] = 1,
    all_probabilities: Annotated[bool, SWITCH, COLUMNS] = False,
    keep: Annotated[str | None, COLUMNS] = None,
    segments: Annotated[bool, SWITCH] = False,
    max_errors: Annotated[str, JOB] = "0",
    overwrite: Annotated[bool, SWITCH] = False,
    ray: Annotated[str | None, JOB] = None,
    workers: Annotated[int | None, JOB] = None,
    table: Tables = None,
    store: StoreFlag = DEFAULT_STORE,
    device: DeviceFlag = "auto",
    format: FormatFlag = "auto",
) -> None:
    """Score any amount of data into a file. If it is interrupted, the same command resumes it.

    Args:
        input: A file, a folder, a quoted glob, an archive, or a URI such as s3://bucket/photos.
        output: A .csv, .parquet or .jsonl file, or a URI.
        top_k: How many labels each row gets.
        all_probabilities: Add a column for each label.
        keep: Columns of the input to carry through, separated by commas.
        segments: Write a row for each stretch of one state, and not for each window.
        max_errors: Exit with 3 if more rows than this have an error. A number, or a share such as 0.5%.
        overwrite: Replace a finished output.
        ray: Run on Ray: local, auto or a cluster's HOST:PORT.
        workers: Processes, or Ray actors. Default: one for each core.
    """
    if more:
        raise InputError("Got several inputs. Name their folder, or put the pattern in quotes, as in 'photos/*.jpg'.")
    if not re.fullmatch(r"\d+|\d*\.?\d+%", max_errors):
        raise InputError(f"--max-errors takes a whole number or a share such as 0.5%, not {max_errors!r}.")
    summary = job.score(
        name,
        input,
        output,
        store=store,
        top_k=top_k,
        all_probabilities=all_probabilities,
        keep=keep,
        segments=segments,
        overwrite=overwrite,
        ray=ray,
        workers=workers,
        device=device,
        format=format,
        **(asdict(table) if table else {}),
    )
    print(summary)
    tolerated = float(max_errors.rstrip("%")) * ((summary.scored + summary.errors) / 100 if "%" in max_errors else 1)
    if summary.errors > tolerated or not summary.scored:
        reason = f"more errors than --max-errors {max_errors} allows" if summary.scored else "no row without an error"
        print(f"Error: The output is complete, but has {reason}.", file=sys.stderr)
        sys.exit(TOO_MANY_ERRORS)
