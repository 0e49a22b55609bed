"""WAV, FLAC, Ogg, MP3 and AIFF, through libsndfile. A clip is decoded only when a preprocessor asks."""

import io
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from convserve.errors import InputError, LayoutError, missing_extra
from convserve.items import Array, Item, Signal
from convserve.reading.options import ReadOptions
from convserve.reading.recordings.pieces import pieces
from convserve.reading.tables.names import listed
from convserve.store.contract import Columns, SignalContract

BLOCK_FRAMES = 1 << 18
CUT_SHORT = re.compile(r"data : (\d+) \(should be (\d+)\)")
UNKNOWN_SIZE = 0x7FFF0000  # A recorder that writes to a pipe declares at least this many bytes.


@dataclass(frozen=True)
class EncodedSound:
    """It stands for an array of [channels, steps] until NumPy asks for that."""

    content: bytes
    shape: tuple[int, int]
    picked: list[int]

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def nbytes(self) -> int:
        return 4 * self.size

    def __array__(self, *_: object, **__: object) -> Array:
        with _opened(_Memory(self.content)) as sound:
            return np.concatenate([block for (block,) in _blocks(sound, self.picked)]).T


class _Memory(io.BytesIO):
    def seek(self, offset: int, whence: int = 0) -> int:
        """The library's C code cannot take an exception, and a damaged header may point anywhere."""
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            return -1


def read_sound(stream: IO[bytes], item: Item, options: ReadOptions) -> Iterator[Item]:
    contract = options.contract
    if contract and contract.kind == "image":
        raise InputError(f"Got a sound, but the model takes {contract.describe()}.")
    if isinstance(stream, io.BytesIO) or not isinstance(contract, SignalContract) or not contract.windows:
        content = stream.read()
        with _opened(_Memory(content)) as sound:
            options.limits.check("max_values", sound.frames * sound.channels, "values")
            signal, picked = _without_values(sound, options)
            item.value = signal._replace(values=EncodedSound(content, (len(picked), sound.frames), picked))
        yield item
        return
    with tempfile.TemporaryFile() as copy:  # The library would take a failure of the stream for the sound's end.
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        with _opened(copy.fileno()) as sound:
            signal, picked = _without_values(sound, options)
            for first_step, (values,) in pieces(_blocks(sound, picked), contract, contract.pace(signal.rate, None)):
                yield replace(item, value=signal._replace(values=values.T, first_step=first_step))


def _without_values(sound: Any, options: ReadOptions) -> tuple[Signal, list[int]]:
    """Choose the channels. Unless they are named, a model with one channel gets their mean."""
    stored = options.columns.features if options.columns and options.columns.width else ()
    named = listed(options.flags.channels) or list(map(str, stored))
    if not all(channel.isdecimal() and int(channel) < sound.channels for channel in named):
        error = LayoutError if options.flags.channels else InputError
        raise error(f"The channels {', '.join(named)} are wanted, but the sound has {sound.channels}, counted from 0.")
    picked = list(map(int, named))
    columns = Columns(rows="steps", features=tuple(picked), width=sound.channels) if picked else None
    signal = Signal(np.empty(0), columns=columns, rate=sound.samplerate, is_sound=True)
    return signal, picked or list(range(sound.channels))


def _blocks(sound: Any, picked: list[int]) -> Iterator[tuple[Array]]:
    """No more is read than the header declared, since that is what the limits were checked against."""
    left = sound.frames
    while left and len(block := sound.read(min(left, BLOCK_FRAMES), "float32", always_2d=True)):
        left -= len(block)
        yield (block[:, picked],)
    is_an_estimate = sound.format == "MP3" and left < sound.frames
    if left and not is_an_estimate:
        raise InputError(f"The sound is cut short: {left:,} of its {sound.frames:,} steps are missing.")


@contextmanager
def _opened(stream: IO[bytes] | int) -> Iterator[Any]:
    try:
        import soundfile
    except ImportError:
        raise missing_extra("Reading sound", "recordings") from None
    try:
        with soundfile.SoundFile(stream, closefd=False) as sound:
            sizes = CUT_SHORT.search(sound.extra_info)
            if (sizes and int(sizes[2]) + 1 < int(sizes[1]) < UNKNOWN_SIZE) or not 0 < sound.frames < 2**62:
                raise InputError("The sound is empty or cut short.")
            yield sound
    except soundfile.LibsndfileError as error:
        raise InputError(f"The sound is damaged, or in an unusual encoding ({error.error_string})") from None
