"""A store in an S3 bucket. Conditional writes stand in for a lock, and what has been read is kept in a local copy."""

import hashlib
import json
import os
import random
import shutil
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path

from convserve.errors import BundleError, StoreWriteError
from convserve.store.manifest import MANIFEST, Bundle, Manifest, parse_stored
from convserve.store.s3 import S3, S3Error
from convserve.store.storage import NAME, Storage

FRESH_SECONDS = 1  # A server asks about every model in turn, and one listing answers for all.
RETRY_SECONDS = 5
MOST_RACES = 30
LISTING = ".listing.json"
DOCUMENTS = ".documents"
PROBE = ".writable"  # It stays in the bucket, so that publishing needs no right to delete.


class Bucket(Storage):
    def __init__(self, s3: S3, outlast_outages: bool) -> None:
        self._s3, self._outlasts_outages = s3, outlast_outages
        self.root = _cache_folder() / _digest(f"{s3.endpoint} {s3}")
        self._lock = threading.Lock()
        self._tags: dict[str, str] | None = None
        self._versions: dict[str, list[str]] = {}
        self._fresh_until, self._is_away = 0.0, False

    @classmethod
    def at(cls, uri: str, outlast_outages: bool) -> "Bucket":
        """A server shares one for all its looks at the store. Any other caller starts from a new listing."""
        return _shared(uri) if outlast_outages else cls(S3(uri), outlast_outages=False)

    def __str__(self) -> str:
        return str(self._s3)

    def is_present(self) -> bool:
        return bool(self._listing())

    def names(self) -> list[str]:
        self._listing()
        return sorted(self._versions)

    def versions(self, name: str) -> list[str]:
        self._listing()
        return self._versions.get(name, [])

    def read(self, path: str) -> bytes | None:
        tag = self._listing().get(path)
        if tag is None:
            return None
        with suppress(OSError):
            return self._document(path, tag).read_bytes()
        content, tag = _get(self._s3, path)
        if content is not None:
            _keep(self._document(path, tag), content)
        return content

    def open(self, name: str, version: str) -> Bundle:
        folder = f"{name}/{version}"
        manifest = parse_stored(Manifest, self.read(f"{folder}/{MANIFEST}") or b"", f"{self}/{folder}/{MANIFEST}")
        download = partial(_download, self._s3, folder, self.root / folder)
        return Bundle(name, version, self.root / folder, manifest, download=download)

    def refresh(self) -> None:
        if not self._is_away:  # Waiting for a bucket that is away would show nothing new.
            with self._lock:
                self._list_again()

    def check_writable(self) -> None:
        with self.writing(""):
            self._s3.put_if(PROBE, b"", None)
            ignores_conditions = self._s3.put_if(PROBE, b"", None) or self._s3.put_if(PROBE, b"", '"another"')
        if ignores_conditions:
            raise StoreWriteError(f"{self} ignores conditional writes, so two writers could overwrite each other.")

    @contextmanager
    def writing(self, name: str) -> Iterator[None]:
        self._expire()
        try:
            yield
        except S3Error as error:
            raise StoreWriteError(f"Cannot write to the store, {self}: {error}") from None

    def update(self, path: str, change: Callable[[bytes | None], bytes]) -> None:
        for race in range(MOST_RACES):
            old, tag = self._s3.get(path)
            self._expire()  # The change must see at least what the last writer of this file saw.
            new = change(old)
            if new == old or self._s3.put_if(path, new, tag or None):
                self._expire()
                return
            time.sleep(random.uniform(0, 0.05 * race))
        raise S3Error(f"other writers kept changing {path}. Try again.")

    def add(self, name: str, files: Mapping[str, bytes], claim_version: Callable[[], str]) -> str:
        version, written = claim_version(), []
        try:
            for file in sorted(files, key=lambda file: file == MANIFEST):  # The manifest makes it a version.
                written.append(f"{name}/{version}/{file}")
                self._s3.put(written[-1], files[file])
        except BaseException:
            with suppress(S3Error):
                for path in reversed(written):
                    self._s3.delete(path)
            raise
        self._expire()
        return version

    def _expire(self) -> None:
        with self._lock:
            self._fresh_until = 0

    def _listing(self) -> dict[str, str]:
        """Return the ETag of each file."""
        # While one thread of a server waits for the bucket, the others go on with what is known.
        if self._lock.acquire(blocking=self._tags is None or not self._outlasts_outages):
            try:
                if time.monotonic() >= self._fresh_until:
                    self._list_again()
            finally:
                self._lock.release()
        return self._tags or {}

    def _list_again(self) -> None:
        try:
            tags = self._s3.tags()
        except S3Error as error:
            self._fall_back(f"Cannot read the store, {self}: {error}")
            return
        if tags != self._tags:
            self._adopt(tags)
            self._update_copy(tags)
        self._fresh_until, self._is_away = time.monotonic() + FRESH_SECONDS, False

    def _fall_back(self, problem: str) -> None:
        if self._outlasts_outages and self._tags is None:
            with suppress(OSError, ValueError):
                self._adopt(json.loads((self.root / LISTING).read_bytes()))
        if not self._outlasts_outages or self._tags is None:
            raise BundleError(problem) from None
        if not self._is_away:
            # It has the shape of the server's log, which the store cannot import.
            line = {"time": round(time.time(), 3), "level": "error", "event": "store", "pid": os.getpid()}
            print(
                json.dumps(line | {"reason": f"{problem} Its local copy serves meanwhile."}),
                file=sys.stderr,
                flush=True,
            )
        self._fresh_until, self._is_away = time.monotonic() + RETRY_SECONDS, True

    def _adopt(self, tags: dict[str, str]) -> None:
        versions: dict[str, list[str]] = {}
        for path in tags:
            match path.split("/"):
                case [name, version, file] if file == MANIFEST and NAME.fullmatch(name) and NAME.fullmatch(version):
                    versions.setdefault(name, []).append(version)
        self._versions, self._tags = versions, tags

    def _update_copy(self, tags: dict[str, str]) -> None:
        """Keep the listing for a start during an outage, and drop the copies of what the bucket no longer holds."""
        _keep(self.root / LISTING, json.dumps(tags).encode())
        current = {self._document(path, tag) for path, tag in tags.items()}
        with suppress(OSError):
            for folder in list(self.root.glob("[!.]*/*")):
                if folder.name not in self._versions.get(folder.parent.name, []):
                    shutil.rmtree(folder)
            for document in set(self.root.glob(f"{DOCUMENTS}/[!.]*")) - current:
                document.unlink()

    def _document(self, path: str, tag: str) -> Path:
        return self.root / DOCUMENTS / _digest(f"{path} {tag}")


@lru_cache(maxsize=8)
def _shared(uri: str) -> Bucket:
    return Bucket(S3(uri), outlast_outages=True)


def _get(s3: S3, path: str) -> tuple[bytes | None, str]:
    try:
        return s3.get(path)
    except S3Error as error:
        raise BundleError(f"Cannot read {s3}/{path}: {error}") from None


def _download(s3: S3, folder: str, copy: Path, file: str) -> bytes:
    content, _ = _get(s3, f"{folder}/{file}")
    if content is None:
        raise BundleError(f"Cannot read {s3}/{folder}/{file}: there is no such file.")
    _keep(copy / file, content)
    return content


def _keep(path: Path, content: bytes) -> None:
    """Several processes may write one copy at once. Where there is no room for it, the bucket still has the file."""
    staged = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        _cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        staged.write_bytes(content)
        staged.replace(path)
    except OSError:
        with suppress(OSError):
            staged.unlink()


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()) / "convserve" / "stores"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
