"""A file to records, through any compression, tar or zip around it. Nothing is unpacked under a member's name."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from convserve.errors import InputError, LimitError, damaged, unreadable
from convserve.inputs import datasets, folders
from convserve.inputs.files import IMAGE_SUFFIXES, open_zipped, read_file, stored_array_records, zip_kind
from convserve.inputs.formats import sniff
from convserve.inputs.images import image_file
from convserve.inputs.raw import ImageFile, Reading, Record
from convserve.inputs.stored_arrays import StoredArray
from convserve.limits import MIB, Limits

COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
}
DAMAGE = (*datasets.DAMAGE, tarfile.TarError, UnicodeDecodeError)
DEEPEST = 4  # a compressed tar is two layers
LARGEST_IMAGE_FILE = 512 * MIB


def records_or_error(open_file: Callable[[], Any], reading: Reading, name: str, depth: int = 0) -> Iterator[Record]:
    """A file that cannot be read, or not to its end, gives a record that says so."""
    has_begun = False
    try:
        for record in records(open_file, reading, name, depth):
            has_begun = True
            yield record
    except InputError as error:
        yield Record(name, None, error.at("The rest of the file is not scored") if has_begun else error)


def records(open_file: Callable[[], Any], reading: Reading, name: str, depth: int = 0) -> Iterator[Record]:
    if depth > DEEPEST:
        raise LimitError(f"Archives and compression are nested more than {DEEPEST} deep. Unpack the outer ones.")
    try:
        with io.BufferedReader(open_file(), 1 << 16) as stream:
            yield from _by_content(stream, reading, name, depth)
    except DAMAGE as error:
        raise damaged(error) from None
    except OSError as error:
        raise unreadable(error) from None


def read_image(open_file: Callable[[], Any], size: int, limits: Limits) -> ImageFile:
    if size > LARGEST_IMAGE_FILE:
        raise LimitError(f"The file has {size:,} bytes, and the limit for an image is {LARGEST_IMAGE_FILE:,}.")
    try:
        with open_file() as stream:
            return image_file(stream.read(), limits)
    except DAMAGE as error:
        raise damaged(error) from None
    except OSError as error:
        raise unreadable(error) from None


def _by_content(stream: io.BufferedReader, reading: Reading, name: str, depth: int) -> Iterator[Record]:
    start = stream.peek(1024)
    if opener := next((opener for magic, opener in COMPRESSIONS.items() if re.match(magic, start)), None):
        yield from records(partial(opener, stream), reading, name, depth + 1)
    elif start[257:262] == b"ustar":
        yield from _tar(stream, reading, name, depth)
    elif datasets.IDX_IMAGES.fullmatch(name):
        yield from stored_array_records(StoredArray.of_idx(stream), reading, name, None)
    elif depth and sniff(start) in ("zip", "Parquet"):  # these are read from the end, which an archive makes slow
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield from _seekable(copy, reading, name, depth)  # type: ignore[arg-type]
    else:
        yield from _seekable(stream, reading, name, depth)


def _seekable(stream: io.BufferedReader, reading: Reading, name: str, depth: int) -> Iterator[Record]:
    if sniff(stream.peek(1024)) == "zip":
        with zipfile.ZipFile(stream) as archive:
            kind = zip_kind(archive)
            if kind == "zip" or (kind == "npz" and name.lower().endswith(".zip")):
                for member in archive.infolist():
                    if not member.is_dir():
                        opener = partial(open_zipped, archive, member)
                        yield from _member(opener, member.filename, member.file_size, reading, name, depth)
                _check_none_is_missing(stream, len(archive.infolist()))
                return
        stream.seek(0)
    yield from read_file(stream, reading, name)


def _check_none_is_missing(stream: io.BufferedReader, listed: int) -> None:
    """zipfile stops without a word at a damaged entry of the directory, whose last record counts the members."""
    stream.seek(max(0, stream.seek(0, io.SEEK_END) - 66_000))
    declared = int.from_bytes(stream.read().rpartition(b"PK\5\6")[2][6:8], "little")
    if listed < declared:
        raise zipfile.BadZipFile(f"its directory lists only {listed:,} of its members")


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of the archive, which would lose rows unnoticed."""

    __slots__ = ()

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise EOFError(str(error)) from None


def _tar(stream: io.BufferedReader, reading: Reading, name: str, depth: int) -> Iterator[Record]:
    with tarfile.open(fileobj=stream, mode="r:", tarinfo=_StrictHeader) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # or it would grow with the archive
            if not member.isdir():
                yield from _member(
                    partial(_open_tarred, archive, member), member.name, member.size, reading, name, depth
                )
    while stream.read(MIB):  # a compressed stream's checksum comes last
        pass


def _open_tarred(archive: tarfile.TarFile, member: tarfile.TarInfo) -> Any:
    if not member.isfile():
        raise InputError("This is a link or a device, not a file. Pack with tar --dereference --hard-dereference.")
    return archive.extractfile(member)


def _member(
    open_file: Callable[[], Any], path: str, size: int, reading: Reading, archive: str, depth: int
) -> Iterator[Record]:
    name = f"{archive}:{path.removeprefix('./')}"
    if folders.holds_clutter(path) or datasets.IDX_LABELS.fullmatch(path):
        return
    if not path.lower().endswith(IMAGE_SUFFIXES):
        yield from records_or_error(open_file, reading, name, depth + 1)
        return
    yield Record(name, None, partial(read_image, open_file, size, reading.limits)).opened()
