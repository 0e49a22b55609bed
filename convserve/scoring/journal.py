"""A job's progress on disk, in a hidden folder beside the output, so that a killed job can resume."""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel

from convserve.drift import Tally
from convserve.errors import ConvserveError, escaped
from convserve.reading import uris
from convserve.scoring.output import Output
from convserve.scoring.scorer import Scored
from convserve.store.storage import write_durably

SAVE_SECONDS = 1.0


class State(BaseModel):
    version: str
    identity: dict[str, str]
    """Everything that the rows depend on, by what it is called in a message."""
    chunks: int = 0
    bytes: int = 0
    rows: int = 0
    errors: int = 0
    first_error: str = ""
    position: int = 0
    tally: Tally = Tally()
    broken_file: str | None = None
    """It broke off in one of its parts, so its later parts give no rows."""
    device: str | None = None
    """It was found to be the faster, and the job stays on it."""


class Journal:
    """Rows are appended to one file. The state counts only those that are safely on disk."""

    state: State

    def __init__(self, folder: Path, rows_file: BinaryIO, output: str) -> None:
        self._folder, self._file, self._output = folder, rows_file, output
        self._saved_at, self.listing_path = time.monotonic(), folder / "files"

    def earlier(self) -> State | None:
        with suppress(OSError, ValueError):
            state = State.model_validate_json((self._folder / "state.json").read_bytes())
            return state if state.chunks and state.bytes <= os.fstat(self._file.fileno()).st_size else None
        return None

    def begin(self, state: State, header: bytes) -> None:
        self.state = state
        self.save()  # before the rows of another job are cut off
        self._file.truncate(state.bytes)
        if not state.chunks:
            state.bytes = self._file.write(header)

    def add(self, scored: Scored) -> None:
        state = self.state
        if scored.part_of == state.broken_file:
            scored = Scored(b"", 0, 0, "", scored.position, Tally())
        self._file.write(scored.content)
        self.state = state.model_copy(  # in one step, since Ctrl-C may come at any
            update={
                "chunks": state.chunks + 1,
                "bytes": state.bytes + len(scored.content),
                "rows": state.rows + scored.rows,
                "errors": state.errors + scored.errors,
                "first_error": state.first_error or escaped(scored.first_error),
                "position": scored.position,
                "tally": state.tally.plus(scored.tally),
                "broken_file": scored.part_of if scored.breaks_off else state.broken_file,
            }
        )
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.save()

    def publish(self, output: Output) -> None:
        self.save()
        finished = self._folder / "rows"
        if output.segment_windows:
            output.write_segments(finished, finished := self._folder / "segments")
        if output.kind == "parquet":
            output.write_parquet(finished, finished := self._folder / "rows.parquet")
        with finished.open("rb") as file:
            os.fsync(file.fileno())
        if uris.is_uri(self._output):
            uris.upload(finished, self._output)
        else:
            finished.replace(self._output)
        shutil.rmtree(self._folder, ignore_errors=True)

    def save(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        write_durably(self._folder / "state.json", self.state.model_dump_json().encode())
        self._saved_at = time.monotonic()


@contextmanager
def open_journal(output: str) -> Iterator[Journal]:
    """For a URI, the folder is in the working directory."""
    if uris.is_uri(output):
        folder = Path(f".convserve-{hashlib.sha256(uris.shown(output).encode()).hexdigest()[:12]}.partial")
    else:
        folder = Path(output).with_name(f".{Path(output).name}.partial")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "rows").open("ab") as file, (folder / "rows").open("ab") as lock:
        os.register_at_fork(after_in_child=lock.close)  # A worker would hold it for a moment after the job was killed.
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConvserveError(f"Another job is writing {uris.shown(output)}.") from None
        journal = Journal(folder, file, output)
        try:
            yield journal
        finally:
            if not journal.earlier():
                shutil.rmtree(folder, ignore_errors=True)
