"""The table of formats, and the loop that applies it. Content decides, since names and Content-Types are often wrong.

A reader takes the content, the item that holds it and the options. It yields items, and may reuse the one that it was
given. What it finds inside but does not read itself, such as a member of an archive, it yields as it is.
"""

import errno
import io
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

from convserve.errors import DAMAGE, InputError, LayoutError, LimitError, SourceError, damaged
from convserve.items import File, Item
from convserve.limits import MIB
from convserve.reading import archives, array_files, forms
from convserve.reading.datasets.file_sets import FileSet
from convserve.reading.images import DECODERS, SUFFIXES, read_image
from convserve.reading.json_values import read_json, read_json_lines, read_value
from convserve.reading.options import ReadOptions, unusable
from convserve.reading.recordings.matlab import read_matlab
from convserve.reading.recordings.sensors import read_set
from convserve.reading.recordings.sound import read_sound
from convserve.reading.recordings.ts import read_ts
from convserve.reading.tables.binary import read_parquet
from convserve.reading.tables.delimited import read_delimited
from convserve.reading.tables.layout import with_columns_of
from convserve.reading.tables.plain import read_plain
from convserve.reading.tables.rows import read_table
from convserve.reading.tables.table import Table

Reader = Callable[[Any, Item, ReadOptions], Iterable[Item]]
SIGNATURE_BYTES = 1 << 16
DEEPEST = 4  # A compressed tar is two layers, and so is base64 in JSON in a form.
LARGEST_IMAGE_FILE = 512 * MIB


class Format(NamedTuple):
    name: str
    signature: bytes  # This regular expression matches the start of the content.
    reader: Reader
    takes: Literal["bytes", "stream", "seekable stream"] = "bytes"
    in_requests: bool = True


def _image(name: str, signature: bytes) -> Format:
    return Format(name, signature, partial(read_image, name))


def _refused(name: str, signature: bytes, remedy: str) -> Format:
    def refuse(*_: object) -> list[Item]:
        raise InputError(f"Got {name} data, which is not read here. {remedy}")

    return Format(name, signature, refuse, "stream")


AFTER_COMMENTS = rb"(?:\xef\xbb\xbf)?(?:\s*+[#%][^\n]*+\n)*+\s*+"
# A CSV may begin with a name in brackets or quotes too, but more follows it on its line.
JSON_START = (
    rb"\[\[?-?\d++\.\d++,|"  # Most requests begin so, and need no look ahead.
    rb"(?:\xef\xbb\xbf)?\s*+(?![\[{][^\[\]{}\n\"]{0,40}+[\]}][ \t]*+[^\s])"
    rb"(?:\[\s*+(?:[-+.\d\[\]{\"]|(?:null|NaN|Infinity|true|false)\b)|\{|\"(?:data:|[\w+/-]{20})[^\"]*+(?:\"\s*+)?\Z)"
)
FORMATS = [
    _image("PNG", rb"\x89PNG"),
    _image("JPEG", rb"\xff\xd8\xff"),
    Format("JSON", JSON_START, read_json),
    _image("GIF", rb"GIF8[79]a"),
    _image("BMP", rb"BM.{12}[\x0c-\x7c]\0\0\0"),
    _image("WebP", rb"RIFF....WEBP"),
    _image("TIFF", rb"II[*+]\0|MM\0[*+]"),
    _image("AVIF", rb"....ftyp(?:avi[fs]|m[is]f1(?:....){1,6}?avi[fs])"),
    _image("HEIC", rb"....ftyp(?:hei[cxms]|hev[cx]|m[is]f1)"),
    Format("WAV", rb"(?:RIFF|RF64)....WAVE", read_sound, "stream"),
    Format("FLAC", rb"fLaC[\0\x80]", read_sound, "stream"),
    Format("Ogg", rb"OggS\0", read_sound, "stream"),
    Format("MP3", rb"ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", read_sound, "stream"),
    Format("AIFF", rb"FORM....AIF[FC]", read_sound, "stream"),
    Format("MATLAB", rb"MATLAB \d\.\d MAT-file", read_matlab),
    Format("npy", rb"\x93NUMPY", array_files.read_npy, "stream"),
    Format("IDX", rb"\0\0\x08[\x01-\x04]", array_files.read_idx, "stream"),
    Format("multipart", rb"(?:\r\n)?--[^\r\n]{1,70}\r?\n(?i:content-)", forms.read_multipart),
    Format("form", rb"(?:[\w.%+-]{1,64}=[^&\n]{0,4096}&){0,50}?(?:data|body|file|image)=", forms.read_urlencoded),
    Format("Parquet", rb"PAR1[\0-\x1f]", read_parquet, "seekable stream", in_requests=False),
    Format("zip", rb"PK\x03\x04", archives.read_zip, "seekable stream", in_requests=False),
    Format("tar", rb".{257}ustar", archives.read_tar, "stream", in_requests=False),
    Format("gzip", rb"\x1f\x8b", archives.read_gzip, "stream", in_requests=False),
    Format("bzip2", rb"BZh[1-9]1AY&SY", archives.read_bzip2, "stream", in_requests=False),
    Format("xz", rb"\xfd7zXZ\0", archives.read_xz, "stream", in_requests=False),
    _refused("MP4", rb"....ftyp(?:M4A|mp4|isom|3gp|qt)", "Convert its sound to WAV, FLAC, Ogg or MP3."),
    _refused("WebM", rb"\x1a\x45\xdf\xa3", "Convert its sound to WAV, FLAC, Ogg or MP3."),
    _refused("PDF", rb"%PDF-", "Convert it to JPEG or PNG."),
    _refused("SVG", rb"\s*(?:<\?xml[^>]*>\s*)?<svg", "Convert it to JPEG or PNG."),
    _refused("xls", rb"\xd0\xcf\x11\xe0", "Save it as .xlsx or CSV."),
    _refused("pickle", rb"\x80[\x02-\x05]", "Loading a pickle can run code. Save the array with numpy.save."),
    _refused("ARFF", AFTER_COMMENTS + rb"(?i:@relation)", "Use the .ts or .tsv form of the data set."),
    Format("ts", AFTER_COMMENTS + rb"(?:@[^\n]*+\n\s*+)*?(?i:@data)\s", read_ts, "stream", in_requests=False),
]
# These three have no signature of their own.
JSON_LINES = Format("JSON Lines", b"", read_json_lines, "stream")
BASE64 = Format("base64", b"", forms.read_base64)
TEXT = Format("text", b"", read_delimited, "stream")


def signatures_of(formats: list[Format]) -> re.Pattern[bytes]:
    """The number of the group that matches tells the format."""
    return re.compile(b"|".join(b"(%s)" % format.signature for format in formats), re.S)


SIGNATURES = signatures_of(FORMATS)
JSON_LINES_NAME = re.compile(r"\.(jsonl|ndjson)(\.gz|\.bz2|\.xz)?$", re.I)
LIST_OF_ROWS = re.compile(rb"\s*\[\s*[\[{]")
UNREAD = {bytes, File, FileSet, Table}


def read_item(item: Item, options: ReadOptions, depth: int = 0) -> Iterator[Item]:
    """Yield all that an item holds. What cannot be read, or not to its end, gives an item with the error."""
    if item.error:
        yield item
        return
    has_begun = False
    try:
        if depth > DEEPEST:
            raise LimitError(f"Archives and encodings are nested more than {DEEPEST} deep. Unpack the outer ones.")
        if type(value := item.value) is bytes:
            parts = _parts_of_bytes(value, item, options)
        elif type(value) is File:
            parts = _parts_of_file(value, item, options, depth)
        elif type(value) is FileSet:
            parts = read_set(value, item, options, read_item)
        else:
            parts = read_table(value, item, options) if type(value) is Table else read_value(value, item, options)
        for part in parts:
            if type(part.value) in UNREAD:
                for found in read_item(part, options, depth + (type(part.value) in (bytes, File))):
                    options = options if options.contract else with_columns_of(found, options)
                    yield found
            else:
                yield part
            has_begun = True
        return
    except LayoutError as error:
        raise error.at(item.id) if type(item.value) is Table else error from None
    except InputError as error:
        failure = error.with_traceback(None)
    except DAMAGE as error:
        failure = damaged(error)
    except OSError as error:
        failure = _fault_of_the_file(error, item.id)
    yield replace(item, value=None, error=failure.at("The rest of the file is not scored") if has_begun else failure)


def format_of(start: bytes, name: str = "") -> Format:
    match = SIGNATURES.match(start, 0, SIGNATURE_BYTES)
    format = FORMATS[match.lastindex - 1] if match and match.lastindex else TEXT
    if name and format.name in ("JSON", "text") and JSON_LINES_NAME.search(name) and not LIST_OF_ROWS.match(start):
        return JSON_LINES
    could_be_base64 = format is TEXT and forms.BASE64.fullmatch(start, 0, 1024)
    if could_be_base64 and SIGNATURES.match(forms.from_base64(start[:1024]) or b""):
        return BASE64
    return format


def _fault_of_the_file(error: OSError, name: str) -> InputError:
    """Any other failure is the machine's or the network's. It stops the job, since the file may be sound."""
    if error.errno in (None, errno.EINVAL):  # Bzip2 reports damage so, and a false offset in a zip fails a seek.
        return damaged(error)
    if error.errno == errno.EACCES:
        return InputError(f"Cannot read the file: {error.strerror}.")
    raise SourceError(f"Cannot read {error.filename or name}: {error.strerror}.") from None


def _parts_of_bytes(content: bytes, item: Item, options: ReadOptions) -> Iterable[Item]:
    if len(content) > options.limits.max_body_bytes:
        options.limits.check("max_body_bytes", len(content), "bytes")
    format = format_of(content, item.id)
    if format is TEXT and (signal := read_plain(content, item, options)):
        return signal
    if format is TEXT and (not content or content.isspace()):
        raise unusable("an empty body" if options.is_request else "an empty file", options)
    if format is TEXT and item.id.lower().endswith(SUFFIXES):
        raise InputError(f"The file is not an image. Images are {', '.join(DECODERS)}.")
    if options.is_request and not format.in_requests:
        remedy = "Send an image, JSON, CSV or .npy, or give the file to convserve predict."
        raise InputError(f"Got {format.name} data, which is not read here. {remedy}")
    return format.reader(content if format.takes == "bytes" else io.BytesIO(content), item, options)


def _parts_of_file(file: File, item: Item, options: ReadOptions, depth: int) -> Iterator[Item]:
    item = Item(
        item.id, file, None, item.label, item.group, place=item.place
    )  # The caller's item must not come to hold the bytes.
    with file.open() as opened:
        if file.size is not None and file.size <= MIB:
            yield from _parts_of_bytes(opened.read(), item, options)
            return
        stream = io.BufferedReader(opened, SIGNATURE_BYTES)  # type: ignore[type-var]
        format = format_of(stream.peek(SIGNATURE_BYTES), item.id)
        if format.name in DECODERS and (file.size or 0) > LARGEST_IMAGE_FILE:
            raise LimitError(f"The file has {file.size:,} bytes, and the limit for an image is {LARGEST_IMAGE_FILE:,}.")
        if format.takes == "seekable stream" and depth:  # Going back is slow inside an archive.
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(stream, copy)
                copy.seek(0)
                yield from format.reader(copy, item, options)
        else:
            yield from format.reader(stream.read() if format.takes == "bytes" else stream, item, options)
