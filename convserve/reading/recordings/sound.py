"""WAV, FLAC, Ogg, MP3 and AIFF, through libsndfile. A clip is decoded only when a preprocessor asks.

A plain WAV, which is a header and 16-bit steps and nothing else, is read here, since opening it in the library takes
several times as long as that.
"""

import io
import re
import shutil
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple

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
PLAIN_WAV = struct.Struct("<4sI8sIHHiIHH4sI")
MOST_PLAIN_CHANNELS = 64


class _Form(NamedTuple):
    """These have the library's names, so that one of its open files can stand in."""

    frames: int
    channels: int
    samplerate: int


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
        if form := _plain_form(self.content):
            steps = np.frombuffer(self.content, "<i2", offset=PLAIN_WAV.size).reshape(form.frames, form.channels)
            scaled: Array = steps.T[self.picked].astype(np.float32)  # Casting within the product is slower.
            scaled *= np.float32(2**-15)
            return scaled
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
        form = _plain_form(content) or _form(content)
        options.limits.check("max_values", form.frames * form.channels, "values")
        signal, picked = _without_values(form, options)
        item.value = signal._replace(values=EncodedSound(content, (len(picked), form.frames), picked))
        yield item
        return
    with tempfile.TemporaryFile() as copy:  # The library would take a failure of the stream for the sound's end.
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        with _opened(copy.fileno()) as sound:
            signal, picked = _without_values(sound, options)
            for first_step, (values,) in pieces(_blocks(sound, picked), contract, contract.pace(signal.rate, None)):
                yield replace(item, value=signal._replace(values=values.T, first_step=first_step))


def _form(content: bytes) -> _Form:
    with _opened(_Memory(content)) as sound:
        return _Form(sound.frames, sound.channels, sound.samplerate)


def _plain_form(content: bytes) -> _Form | None:
    """Every field of the header must be just what the channels, the rate and the file's size call for."""
    if (size := len(content) - PLAIN_WAV.size) <= 0:
        return None
    header = PLAIN_WAV.unpack_from(content)
    channels, rate = header[5:7]
    step = 2 * channels
    expected = b"RIFF", len(content) - 8, b"WAVEfmt ", 16, 1, channels, rate, rate * step, step, 16, b"data", size
    is_plain = header == expected and 0 < channels <= MOST_PLAIN_CHANNELS and rate > 0 and size % step == 0
    return _Form(size // step, channels, rate) if is_plain else None


def _without_values(sound: _Form, options: ReadOptions) -> tuple[Signal, list[int]]:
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
