"""Errors that a user can mend. Each class owns its HTTP status and its TorchServe type name."""

import gzip
import json
import lzma
import reprlib
import tarfile
import zipfile
import zlib

# The standard library raises these for a compressed file or an archive that is damaged.
DAMAGE = (
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    NotImplementedError,
    UnicodeDecodeError,
)


def json_line(value: object) -> bytes:
    """Escapes whatever a message may quote, broken Unicode included."""
    return json.dumps(value).encode() + b"\n"


class ConvserveError(Exception):
    status = 500
    type = "InternalServerException"

    def json(self) -> bytes:
        """TorchServe's error shape."""
        return json_line({"code": self.status, "type": self.type, "message": str(self)})


class InputError(ConvserveError, ValueError):
    status = 400
    type = "BadRequestException"

    def at(self, place: str) -> "InputError":
        return self.__class__(f"{place}: {self}")


class LayoutError(InputError):
    """The user must say more about the tables, so skipping this one would not help."""


class SourceError(ConvserveError):
    """The input changed, or could not be reached. That is no fault of a sample, so it stops the job."""


class LimitError(InputError):
    status = 413
    type = "RequestTooLargeException"


class UnauthorizedError(ConvserveError):
    status = 401
    type = "InvalidKeyException"


class RouteNotFoundError(ConvserveError):
    status = 404
    type = "ResourceNotFoundException"


class ModelNotFoundError(ConvserveError):
    status = 404
    type = "ModelNotFoundException"


class VersionNotFoundError(ModelNotFoundError):
    type = "ModelVersionNotFoundException"

    @classmethod
    def of(cls, name: str, version: object, advice: str = "") -> "VersionNotFoundError":
        """The words are TorchServe's, which its clients may look for."""
        return cls(f"Model version: {str(version)[:100]} does not exist for model: {name}{advice}")


class MethodNotAllowedError(ConvserveError):
    status = 405
    type = "MethodNotAllowedException"

    def __init__(self, allowed: str, message: str = "") -> None:
        super().__init__(message or f"This route takes {allowed}.")
        self.allowed = allowed


class InvalidModelError(ConvserveError):
    status = 400
    type = "InvalidModelException"


class ForbiddenError(ConvserveError):
    status = 403
    type = "InvalidModelVersionException"


class ConflictError(ConvserveError):
    status = 409
    type = "ConflictStatusException"


class UnavailableError(ConvserveError):
    status = 503
    type = "ServiceUnavailableException"


class BundleError(UnavailableError):
    """A stored model is damaged, or gives wrong answers on this machine."""


class StoreWriteError(UnavailableError):
    """The store is full, read-only or out of reach."""


def damaged(error: Exception) -> InputError:
    return InputError(f"The file is damaged or cut short ({error}).")


def is_out_of_memory(error: BaseException) -> bool:
    """Torch and ONNX Runtime tell it only in their words."""
    phrases = ("can't allocate memory", "out of memory", "bad_alloc", "Failed to allocate")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)


def missing_extra(purpose: str, extra: str) -> ConvserveError:
    return ConvserveError(
        f"{purpose} needs the '{extra}' extra. Install convserve again with it: "
        f"in a checkout, pip install '.[{extra}]'."
    )


def escaped(text: str) -> str:
    """A file's name may hold bytes that are no text. Spell those out, so that it can be written as UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def shorten(value: object) -> str:
    """A user's value as it is quoted in a message."""
    text = (
        reprlib.repr(value) if isinstance(value, list | dict) else repr(value[:60] if isinstance(value, str) else value)
    )
    return text if len(text) <= 40 else text[:37] + "..."


def some(columns: list[str]) -> str:
    shown = list(map(shorten, columns[:6] + columns[6:][-2:]))
    return ", ".join(shown if len(columns) <= 8 else [*shown[:6], "...", *shown[6:]])
