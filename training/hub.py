"""Files of a model on the Hugging Face hub."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub

from convserve.errors import ConvserveError


class UnreachableError(ConvserveError):
    """The files are neither in the cache nor to be had from the hub."""


def download(repository: str, files: Sequence[str], announce: Callable[[str], None]) -> Path:
    """Return the folder that holds them, whose name is their revision.

    The cache comes first, so a repeated command has the same weights and needs no network.
    """
    with _explaining_failure(repository):
        paths = [huggingface_hub.try_to_load_from_cache(repository, file) for file in files]
        if not all(isinstance(path, str) for path in paths):
            announce(f"Downloading {repository} from the Hugging Face hub.")
            paths = [huggingface_hub.hf_hub_download(repository, file) for file in files]
    return Path(str(paths[0])).parent


def download_matching(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """The same, for files whose names are not known beforehand. The revision is the newest unless one is named."""
    with _explaining_failure(repository):
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))


@contextmanager
def _explaining_failure(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client and its transport raise many types
        raise UnreachableError(
            f"Cannot download {repository} ({type(error).__name__}). On a machine with a network, run "
            f"`hf download {repository} --local-dir FOLDER`. Copy that folder here, and name it instead: "
            "train takes it as --arch FOLDER, and import as FOLDER."
        ) from error
