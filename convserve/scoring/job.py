"""One scoring job, from the first file to the finished output."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from time import monotonic
from typing import Any

from convserve.cpus import cpu_budget
from convserve.drift import Drift
from convserve.engines import Device, Format, choose_engine, has_a_gpu
from convserve.errors import ConvserveError, InputError
from convserve.reading import uris
from convserve.reading.options import ReadOptions, TableFlags
from convserve.reading.tables.names import listed
from convserve.scoring.chunks import Chunker
from convserve.scoring.devices import faster_device
from convserve.scoring.inputs import Inputs
from convserve.scoring.journal import State, open_journal
from convserve.scoring.listing import Listing
from convserve.scoring.output import Output, kind_of
from convserve.scoring.processes import scoring_here
from convserve.scoring.progress import progress_bar
from convserve.scoring.ray_session import ray_session
from convserve.scoring.scorer import Scored, Scorer
from convserve.segments import least_windows_of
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
    drift: Drift | None  # It is None if no sample was scored.

    def __str__(self) -> str:
        counts = f"{self.scored:,} scored and {self.errors:,} with an error"
        told = f"Wrote {self.output}: {counts}, by {self.model}, in {self.seconds:.1f} s."
        told += f"\n{self.drift}" if self.drift else ""
        return f"{told}\nThe first error: {self.first_error}" if self.errors else told


def score(
    name: str,
    input: str | Path,
    output: str | Path,
    *,
    store: str | Path = "model_store",
    top_k: int = 1,
    all_probabilities: bool = False,
    keep: str | Sequence[str] | None = None,
    segments: bool = False,
    overwrite: bool = False,
    ray: str | None = None,
    workers: int | None = None,
    device: Device = "auto",
    format: Format = "auto",
    quiet: bool = False,
    **table: Any,
) -> Summary:
    """Write a row to `output` for each sample of `input`. The keywords are the flags of `convserve score`."""
    started, say = monotonic(), _silent if quiet else _to_stderr
    if top_k < 1 or (workers is not None and workers < 1):
        raise InputError("--top-k and --workers must be at least 1.")
    output, flags = str(output), TableFlags(**table)
    kind, inputs = kind_of(uris.shown(output)), Inputs.of(input, output, overwrite)
    bundle = Store(store).find(name)
    is_a_choice = not ray and device == "auto" and has_a_gpu()
    engine = (format, device, ray and "Ray") if ray or is_a_choice else choose_engine(bundle, format, device)
    with open_journal(output) as journal:
        listing = Listing.of(inputs.source, inputs.files(), journal.listing_path)
        identity = {
            "the input": listing.fingerprint,
            "an option": repr((flags, keep, top_k, all_probabilities, segments, ReadOptions().limits)),
            "the engine": repr(engine),
            "convserve's version": metadata.version("convserve"),
        }
        bundle, state = _resume_or_start(journal.earlier(), identity, bundle, name, Store(store), say)
        labels, kept = bundle.manifest.labels, tuple(listed(keep))
        options = ReadOptions.for_model(bundle.manifest.input, labels, flags=flags, keep=kept)
        lone_name = f"{Path(inputs.source.path).name}:" if inputs.source.file else ""
        top_k = min(top_k, len(labels))
        rows = Output(kind, labels, bundle.version, options.windowed, kept, top_k, all_probabilities, lone_name)
        rows = replace(rows, tells_unfamiliar=bundle.manifest.tells_unfamiliar)
        if segments:
            rows = replace(rows, segment_windows=_least_windows(bundle))
        chunker = Chunker(listing, options, skipped=state.chunks)
        scorer = Scorer(bundle.in_memory(), inputs.source, options, rows, device, format)
        if is_a_choice:
            scorer.device = state.device = state.device or faster_device(scorer, listing, workers or cpu_budget())
        journal.begin(state, rows.header())

        def status() -> tuple[int, int]:
            return max(chunker.position, journal.state.position), journal.state.rows

        with _results(scorer, chunker, ray, workers, say) as results, progress_bar(listing.size, status, quiet=quiet):
            try:
                for scored in results:
                    journal.add(scored)
            except ConvserveError:
                journal.save()  # The cause may pass, and then the same command goes on from here.
                raise
        if not (state := journal.state).rows:
            raise InputError(f"There are no samples in {inputs.source.shown}.")
        journal.publish(rows)
    scored_rows, seconds = state.rows - state.errors, monotonic() - started
    drift = Drift.of(state.tally, bundle.manifest)
    return Summary(str(bundle), uris.shown(output), scored_rows, state.errors, state.first_error, seconds, drift)


def _least_windows(bundle: Bundle) -> int:
    contract = bundle.manifest.input
    if contract.kind != "signal" or not contract.windows:
        raise InputError(f"--segments joins windows, and {bundle} was not trained with --window.")
    return least_windows_of(contract)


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


@contextmanager
def _results(
    scorer: Scorer, chunker: Chunker, ray: str | None, workers: int | None, say: Callable[[str], None]
) -> Iterator[Iterator[Scored]]:
    if ray:
        with ray_session(ray):
            from convserve.scoring.cluster import score_on_ray

            with closing(score_on_ray(scorer, chunker, workers)) as results:
                yield results
        return
    scorer.format, scorer.device = choose_engine(scorer.bundle, scorer.format, scorer.device)
    if scorer.device != "cpu":
        say(f"Scoring on {scorer.device}.")
    with scoring_here(scorer, chunker, workers or cpu_budget()) as results_here:
        yield results_here


def _to_stderr(message: str) -> None:
    print(message, file=sys.stderr)


def _silent(message: str) -> None:
    pass
