"""What SageMaker and Vertex AI tell a container through its environment."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryDirectory

from convserve.errors import ConvserveError
from convserve.flags import DEFAULT_STORE
from convserve.limits import MIB
from convserve.reading import uris

SAGEMAKER_PORT, VERTEX_PORT = "SAGEMAKER_BIND_TO_PORT", "AIP_HTTP_PORT"
SAGEMAKER_MODELS = "/opt/ml/model"
PLAIN_PATH = re.compile(r"[\w./:~-]*")


def on_sagemaker() -> bool:
    return bool(os.environ.get(SAGEMAKER_PORT))


def vertex_routes() -> list[str]:
    """Return the paths for predictions and for health. One that is not set is empty."""
    paths = []
    for variable in ("AIP_PREDICT_ROUTE", "AIP_HEALTH_ROUTE"):
        path = os.environ.get(variable, "")
        if not PLAIN_PATH.fullmatch(path):
            raise ConvserveError(f"{variable} must be a plain path, such as /predict, and is {path!r}.")
        paths.append(path and "/" + "/".join(filter(None, path.split("/"))))
    return paths


@contextmanager
def platform_store(store: str) -> Iterator[str]:
    """Yield the store to serve: the one that the user named, or else the one that the platform provides."""
    artifacts = os.environ.get("AIP_STORAGE_URI")
    if store != DEFAULT_STORE:
        yield store
    elif on_sagemaker():
        yield SAGEMAKER_MODELS
    elif artifacts and uris.is_uri(artifacts):
        with TemporaryDirectory(prefix="convserve-") as folder:  # Vertex AI never changes them, so one copy does.
            try:
                _copy(*uris.locate(artifacts), Path(folder))
            except OSError as error:
                raise ConvserveError(f"Cannot copy AIP_STORAGE_URI, {uris.shown(artifacts)}: {error}") from None
            yield folder
    else:
        yield artifacts or store


def _copy(storage: uris.ObjectStore, folder: str, copy: Path) -> None:
    copy.mkdir(exist_ok=True)
    for name, file in storage.entries(folder):
        if name in ("", ".", ".."):  # An object may have any name.
            continue
        if file is None:
            _copy(storage, f"{folder}/{name}", copy / name)
        else:
            with file.open() as source, (copy / name).open("wb") as target:
                copyfileobj(source, target, 16 * MIB)
