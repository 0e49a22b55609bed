"""One scoring job, from the first file to the finished output."""

import os
import sys
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from time import monotonic

from convserve.cpus import cpu_budget
from convserve.engines import Device, Format, choose_engine
from convserve.errors import ConvserveError, InputError
from convserve.inputs.raw import ColumnFlags, Listed, Reading
from convserve.limits import Limits
from convserve.scoring import uris
from convserve.scoring.chunks import Chunker
from convserve.scoring.journal import State, open_journal
from convserve.scoring.processes import score_here
from convserve.scoring.progress import progress_bar
from convserve.scoring.ray_session import ray_session
from convserve.scoring.rows import Rows, kind_of
from convserve.scoring.scorer import Scored, Scorer
from convserve.scoring.sources import Source
from convserve.store.contract import Rows as RowMeaning
from convserve.store.manifest import Bundle, checksum
from convserve.store.versions import Store


@dataclass(frozen=True)
class Summary:
    model: str
    output: str
    scored: int
    errors: int
    first_error: str
    seconds: float

    def __str__(self) -> str:
        counts = f"{self.scored:,} scored and {self.errors:,} with an error"
        told = f"Wrote {self.output}: {counts}, by {self.model}, in {self.seconds:.1f} s."
        return f"{told}\nThe first error: {self.first_error}" if self.errors else told


def score(
    name: str,
    input: str | Path,
    output: str | Path,
    *,
    store: str | Path = "model_store",
    top_k: int = 1,
    all_probabilities: bool = False,
    keep: Listed = None,
    overwrite: bool = False,
    ray: str | None = None,
    workers: int | None = None,
    device: Device = "auto",
    format: Format = "auto",
    quiet: bool = False,
    label: str | None = None,
    id: Listed = None,
    time: str | None = None,
    channels: Listed = None,
    rows: RowMeaning | None = None,
) -> Summary:
    """Write a row to `output` for each sample of `input`. The keywords are the flags of `convserve score`."""
    started, say = monotonic(), _silent if quiet else _to_stderr
    if top_k < 1 or (workers is not None and workers < 1):
        raise InputError("--top-k and --workers must be at least 1.")
    output, flags = str(output), ColumnFlags.parse(label, id, time, channels, rows, keep)
    kind, source = kind_of(uris.shown(output)), _source(str(input), output)
    _refuse_to_overwrite(source, output, overwrite)
    bundle, survey = Store(store).find(name), source.survey()
    identity = {
        "the input": survey.fingerprint,
        "an option": repr((flags, top_k, all_probabilities, Limits.for_own_files())),
        "convserve's version": metadata.version("convserve"),
    }
    with open_journal(output) as journal:
        bundle, state = _resume_or_start(journal.earlier(), identity, bundle, name, Store(store), say)
        layout = Rows.of(bundle, kind, flags.keep, top_k, all_probabilities)
        manifest = bundle.manifest
        reading = Reading(manifest.input, Limits.for_own_files(), manifest.labels, flags, scoring=True)
        chunker = Chunker(source, reading, skipped=state.chunks)
        results = _results(Scorer(bundle.in_memory(), layout, device, format), chunker, ray, workers, say)
        journal.begin(state, layout.header())

        def status() -> tuple[int, int]:
            return max(chunker.position, journal.state.position), journal.state.rows

        with progress_bar(survey.bytes, status, quiet=quiet), closing(results):
            for scored in results:
                journal.add(scored)
        if not (state := journal.state).rows:
            raise InputError(f"There are no samples in {source}.")
        journal.publish(layout)
    scored_rows = state.rows - state.errors
    return Summary(str(bundle), uris.shown(output), scored_rows, state.errors, state.first_error, monotonic() - started)


def _source(input: str, output: str) -> Source:
    written = uris.open_uri(output)[1] if uris.is_uri(output) else os.path.abspath(output)  # noqa: PTH100
    return Source(input, str(Path.cwd()), written)


def _refuse_to_overwrite(source: Source, output: str, overwrite: bool) -> None:
    if uris.is_uri(output):
        exists, is_input = uris.is_file(output), uris.shown(output) == str(source)
    elif Path(output).is_dir():
        raise InputError(f"{output} is a folder. Name a file.")
    else:
        exists = Path(output).exists()
        is_input = exists and Path(source.given).exists() and Path(output).samefile(source.given)
    if is_input:
        raise InputError("The output would replace the input. Name another file.")
    if exists and not overwrite:
        raise InputError(f"{uris.shown(output)} exists. Pass --overwrite to replace it.")


def _resume_or_start(
    earlier: State | None, identity: dict[str, str], bundle: Bundle, name: str, store: Store, say: Callable[[str], None]
) -> tuple[Bundle, State]:
    """A job that began with the default keeps that version, even if the default has moved since."""

    def with_model(bundle: Bundle) -> dict[str, str]:
        return identity | {"the model": f"{bundle} {checksum(bundle.manifest.model_dump_json().encode())}"}

    if earlier:
        pinned = bundle
        if ":" not in name:
            with suppress(ConvserveError):
                pinned = store.open(name, earlier.version)
        changed = [what for what, value in with_model(pinned).items() if earlier.identity.get(what) != value]
        if not changed:
            moved = "" if pinned == bundle else f" The default is now {bundle}: name it to start again with that."
            say(f"Resuming after {earlier.rows:,} rows, with {pinned}.{moved}")
            return pinned, earlier
        say(f"Starting again, since {' and '.join(changed)} changed after the unfinished run.")
    return bundle, State(version=bundle.version, identity=with_model(bundle))


def _results(
    scorer: Scorer, chunker: Chunker, ray: str | None, workers: int | None, say: Callable[[str], None]
) -> Generator[Scored, None, None]:
    if ray:
        with ray_session(ray):
            from convserve.scoring.cluster import score_on_ray

            yield from score_on_ray(scorer, chunker, workers)
        return
    scorer.format, scorer.device = choose_engine(scorer.bundle, scorer.format, scorer.device)
    if scorer.device != "cpu":
        say(f"Scoring on {scorer.device}.")
    yield from score_here(scorer, chunker, workers or cpu_budget())


def _to_stderr(message: str) -> None:
    print(message, file=sys.stderr)


def _silent(message: str) -> None:
    pass
