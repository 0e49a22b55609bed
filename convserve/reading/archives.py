"""Compressed files, tar and zip. Nothing is unpacked under a member's name."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import IO, Any

from convserve.errors import InputError
from convserve.items import File, Item
from convserve.limits import MIB
from convserve.reading.array_files import read_npz
from convserve.reading.datasets.clutter import holds_clutter
from convserve.reading.datasets.folders import chosen_files
from convserve.reading.options import ReadOptions
from convserve.reading.tables.binary import read_xlsx


def _read_compressed(library: Any, stream: IO[bytes], item: Item, _: ReadOptions) -> list[Item]:
    labels = item.value.labels if type(item.value) is File else None
    return [replace(item, value=File(partial(library.open, stream), labels=labels))]


read_gzip, read_bzip2, read_xz = (partial(_read_compressed, library) for library in (gzip, bz2, lzma))


def read_zip(stream: IO[bytes], item: Item, options: ReadOptions) -> Iterator[Item]:
    """A workbook and NumPy's .npz are zip archives too."""
    with zipfile.ZipFile(stream) as archive:
        names = archive.namelist()
        files = [File(partial(_open_zipped, archive, member), member.file_size) for member in archive.infolist()]
        if "xl/workbook.xml" in names:
            yield from read_xlsx(stream, item, options)
        elif any(name.endswith(".npy") for name in names) and not item.id.lower().endswith(".zip"):
            yield from read_npz(dict(zip(names, files, strict=True)), item, options)
        else:
            yield from _members((file for file in map(Item, names, files) if not file.id.endswith("/")), item, options)
            _check_none_is_missing(stream, len(names))


def read_tar(stream: IO[bytes], item: Item, options: ReadOptions) -> Iterator[Item]:
    with tarfile.open(fileobj=stream, mode="r:", tarinfo=_StrictHeader) as archive:

        def files() -> Iterator[Item]:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # Otherwise it would grow with the archive.
                if not member.isdir():
                    yield Item(
                        member.name.removeprefix("./"), File(partial(_open_tarred, archive, member), member.size)
                    )

        yield from _members(files(), item, options)
    while stream.read(MIB):  # A compressed stream's checksum comes last.
        pass


def _members(files: Iterator[Item], archive: Item, options: ReadOptions) -> Iterator[Item]:
    wanted = (file for file in files if not holds_clutter(file.id))
    for index, file in enumerate(chosen_files(wanted, options, archive.label)):
        id = archive.id if file.id == "." else f"{archive.id}:{file.id}"  # All of it may be one set of files.
        yield Item(id, file.value, file.error, file.label, file.group, place=(*archive.place, index))


def _open_zipped(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    if member.header_offset < 0:
        raise zipfile.BadZipFile("its directory points before its start")
    try:
        return archive.open(member)
    except RuntimeError:  # NotImplementedError is one too.
        raise InputError("The file is encrypted, or compressed in an unusual way. Unpack the archive first.") from None


def _open_tarred(archive: tarfile.TarFile, member: tarfile.TarInfo) -> Any:
    if not member.isfile():
        raise InputError("This is a link or a device, not a file. Pack with tar --dereference --hard-dereference.")
    return archive.extractfile(member)


def _check_none_is_missing(stream: IO[bytes], listed: int) -> None:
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
