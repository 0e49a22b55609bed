"""`--keep-unsure`: inputs that a model was unsure of or found unfamiliar, saved for a person to label."""

import fcntl
import io
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import orjson
from PIL import Image

from convserve.items import Array, Item, Sample, Signal
from convserve.reading.datasets.kept import README, REVIEWED, UNREVIEWED, KeptFolder, file_name, folder_name
from convserve.reading.images import ImageFile
from convserve.server.settings import Settings
from convserve.server.telemetry import metrics
from convserve.server.telemetry.logs import log
from convserve.server.watching import Answered, Sideline, Watcher, with_samples
from convserve.store.contract import Contract
from convserve.store.manifest import Bundle

BLOCK = 4096  # A file takes whole blocks of the disk.
USAGE = ".usage"
RECOUNT_SECONDS = 10
MOST_EMPTY_FOLDERS = 200
LOUDEST_WAV = 1.5  # Resampling overshoots full scale a little. Anything louder is in other units, and must not clip.
INSTRUCTIONS = """\
convserve serve keeps here the inputs that {name} was unsure of or found unfamiliar.

unreviewed/ has them in folders by the model's own answer, which may well be wrong.
Move each to reviewed/LABEL/, under its right label, or delete it if it belongs to no class.
A new folder in reviewed/ is a new class.

To train on the old data and the reviewed files:

    convserve train OLD_DATA THIS_FOLDER --name {name}
"""


class Allowance:
    """The room for unreviewed files. Workers share its count through a file, which they lock."""

    def __init__(self, root: Path, limit_bytes: float) -> None:
        self._root, self._limit = root, limit_bytes
        self._counted_at = float("-inf")

    def write(self, path: Path, content: bytes) -> bool:
        """Return whether there was room. Files are counted anew at first, and when full, as a person may move some."""
        needed = _on_disk(len(content))
        self._root.mkdir(parents=True, exist_ok=True)
        with (self._root / USAGE).open("a+b", buffering=0) as usage:
            fcntl.flock(usage, fcntl.LOCK_EX)
            recorded = os.pread(usage.fileno(), 32, 0)
            used = int(recorded) if recorded.isdigit() and self._counted_at > 0 else self._count()
            if used + needed > self._limit and time.monotonic() - self._counted_at > RECOUNT_SECONDS:
                used = self._count()
            has_room = used + needed <= self._limit
            usage.truncate(0)
            usage.write(b"%d" % (used + needed if has_room else used))
            if has_room:
                staged = self._root / ".staged"
                staged.write_bytes(content)
                path.parent.mkdir(parents=True, exist_ok=True)
                staged.replace(path)
        return has_room

    def _count(self) -> int:
        self._counted_at = time.monotonic()
        used = 0
        for file in self._root.glob(f"*/{UNREVIEWED}/*/*"):
            with suppress(FileNotFoundError):
                used += _on_disk(file.stat().st_size)
        return used


class Keeper:
    def __init__(self, root: Path, limit_bytes: float, unsure_below: float) -> None:
        self._root, self._unsure_below = root, unsure_below
        self._allowance, self._sideline = Allowance(root, limit_bytes), Sideline()
        self._last_problem: str | None = None

    def watch(self, batch: Answered) -> None:
        answers = batch.answers
        is_wanted = answers.probabilities.max(axis=1) < self._unsure_below
        if answers.unfamiliar is not None:
            is_wanted |= answers.unfamiliar
        rows = np.flatnonzero(is_wanted).tolist()
        if rows and not self._sideline.offer(self._keep(batch, rows), batch.bytes_held):
            _count(batch.predictor.bundle, "skipped", len(rows))

    def _keep(self, batch: Answered, rows: list[int]) -> Iterator[None]:
        bundle, labels = batch.predictor.bundle, batch.answers.best_labels()
        items = list(with_samples(batch.prepared))
        for row in rows:
            request, item = items[row]
            content, suffix = _as_file(batch.samples[row], item, batch.read[request], bundle.manifest.input)
            try:
                outcome = self._save(bundle, labels[row], file_name(content, suffix), content)
            except OSError as error:
                outcome = "failed"
                self._report(f"Cannot write to {self._root}: {error.strerror}.")
            _count(bundle, outcome, 1)
            yield

    def _save(self, bundle: Bundle, label: str, name: str, content: bytes) -> str:
        folder = self._root / bundle.name
        if not KeptFolder(folder).exists():
            _lay_out(folder, bundle)
        if any(folder.glob(f"*/*/{name}")):
            return "repeated"
        if not self._allowance.write(folder / UNREVIEWED / folder_name(label) / name, content):
            self._report(f"{self._root} is full. Review or delete some files, or raise --keep-megabytes.")
            return "full"
        self._last_problem = None
        return "kept"

    def _report(self, problem: str) -> None:
        if problem != self._last_problem:
            log("not keeping unsure inputs", "warning", reason=problem)
        self._last_problem = problem


def keepers(settings: Settings) -> tuple[Watcher, ...]:
    if not settings.keep_unsure:
        return ()
    return (Keeper(settings.keep_unsure, settings.keep_megabytes * 1e6, settings.unsure_below).watch,)


def _lay_out(folder: Path, bundle: Bundle) -> None:
    (folder / REVIEWED).mkdir(parents=True, exist_ok=True)
    for label in bundle.manifest.labels[:MOST_EMPTY_FOLDERS]:
        (folder / REVIEWED / folder_name(label)).mkdir(exist_ok=True)
    (folder / README).write_text(INSTRUCTIONS.format(name=bundle.name))


def _as_file(sample: Sample, item: Item, read: list[Item], contract: Contract) -> tuple[bytes, str]:
    """Return a content and a suffix that a person can open, and that the model would take as a request."""
    original = next((each.value for each in read if each.place == item.place), None)
    if isinstance(original, ImageFile):
        return original.content, original.format.lower()
    if contract.kind == "image" and (pixels := _in_8_bits(sample)) is not None:
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return file.getvalue(), "png"
    sound = next((each.value for each in read if isinstance(each.value, Signal) and each.value.is_sound), None)
    if sound and contract.kind == "signal" and np.abs(sample).max() < LOUDEST_WAV:
        import soundfile  # It is there, since it has read this sound.

        # Float WAV files carry the time of writing, which would give a repeated sound a new name.
        rate = round(contract.rate or sound.rate or 1)
        soundfile.write(file := io.BytesIO(), sample.T, rate, "PCM_24", format="WAV")
        return file.getvalue(), "wav"
    return orjson.dumps(np.ascontiguousarray(sample), option=orjson.OPT_SERIALIZE_NUMPY), "json"


def _in_8_bits(sample: Sample) -> Array | None:
    """Return the pixels as Pillow takes them, unless rounding would change them."""
    levels = sample.transpose(1, 2, 0) * 255
    pixels = np.rint(levels).astype(np.uint8)
    if np.abs(levels - pixels).max() > 0.05:
        return None
    return pixels[..., 0] if len(sample) == 1 else pixels


def _on_disk(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _count(bundle: Bundle, outcome: str, samples: int) -> None:
    metrics.events.append((("unsure", (bundle.name, bundle.version), None, outcome), samples))
