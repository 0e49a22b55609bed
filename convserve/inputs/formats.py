"""Telling what a payload is by its content, since clients often send the wrong Content-Type."""

import re

SIGNATURES = {
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "JSON": rb"(?:\xef\xbb\xbf)?\s*(?:\{|\"(?:data:|[A-Za-z0-9+/]{20}[^,;\t])|\[\s*[-+.\d\[\]{\"nNItf])",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "WebP": rb"RIFF....WEBP",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "npy": rb"\x93NUMPY",
    "multipart": rb"(?:\r\n)?--[^\r\n]{1,70}\r?\n(?i:content-)",
    "form": rb"(?:data|body|file|image)=",
    "zip": rb"PK\x03\x04",
    "Parquet": rb"PAR1[\0-\x1f]",
    "HEIC": rb"....ftyp(?:hei[cxms]|hev[cx]|m[is]f1)",
    "AVIF": rb"....ftypavi[fs]",
    "PDF": rb"%PDF-",
    "SVG": rb"\s*(?:<\?xml[^>]*>\s*)?<svg",
    "gzip": rb"\x1f\x8b",
    "xls": rb"\xd0\xcf\x11\xe0",
    "pickle": rb"\x80[\x02-\x05]",
}
IMAGES = ("PNG", "JPEG", "BMP", "GIF", "WebP", "TIFF")
_AS_IMAGE = "Convert it to JPEG or PNG."
REFUSED = {
    "HEIC": _AS_IMAGE,
    "AVIF": _AS_IMAGE,
    "PDF": _AS_IMAGE,
    "SVG": _AS_IMAGE,
    "gzip": "Decompress it first.",
    "xls": "Save it as .xlsx or CSV.",
    "pickle": "Loading a pickle can run code. Save the array with numpy.save.",
}
ONE_LIST = re.compile(rb"\s*\[\s*[\[{]")  # of rows, as opposed to a row on each line
_ANY = re.compile(b"|".join(b"(?P<%s>%s)" % (name.encode(), sign) for name, sign in SIGNATURES.items()), re.S)


def sniff(content: bytes) -> str:
    """A key of SIGNATURES, or "text"."""
    match = _ANY.match(content, 0, 1024)
    return match.lastgroup if match and match.lastgroup else "text"
