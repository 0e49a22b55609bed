"""A TorchServe archive. Its handler never runs, and its model file runs only with --trust-code."""

import inspect
import json
import runpy
import sys
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

from torch import nn

from convserve.errors import DAMAGE, InputError
from convserve.store.manifest import MANIFEST

from ...checkpoint import Tensors
from ..conversion import cause_of
from ..originals import Original, TorchOriginal
from ..preparation import Preparation
from .files import members, read_file
from .found import Found
from .labels import read_labels

DESCRIPTION = "MAR-INF/MANIFEST.json"
LARGEST_ARCHIVE = 2 << 30  # unpacked; also the most that one ONNX file can hold
STOCK_HANDLER = "image_classifier"
STOCK_PREPARATION = Preparation((3, 224, 224), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), resize=256)


def is_mar(path: Path) -> bool:
    return DESCRIPTION in members(path)


def read_mar(path: Path, trust_code: bool) -> Found:
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as scratch:
        if sum(member.file_size for member in archive.infolist()) > LARGEST_ARCHIVE:
            raise InputError(f"{path.name} unpacks to more than 2 GiB.")
        folder = Path(scratch)
        try:
            described = dict(json.loads(archive.read(DESCRIPTION))["model"])
            weights, code = (folder / Path(described.get(key) or "").name for key in ("serializedFile", "modelFile"))
            archive.extractall(folder)
        except (ValueError, LookupError, TypeError, *DAMAGE) as error:
            raise InputError(f"{path.name} is damaged: {error}") from None
        if (folder / "bundle" / MANIFEST).is_file():
            raise InputError(f"{path.name} was made by convserve. Unzip its bundle/ folder to STORE/NAME/VERSION.")
        if not weights.is_file() or is_mar(weights):
            raise InputError(
                f"{path.name} has no serialized model. Only its handler can load it, and that is never run."
            )
        found = read_file(weights, trust_code)
        if code.is_file() and trust_code and not isinstance(found.model, Original):
            found = Found(_built_by(code, found.model))
        names, handler = folder / "index_to_name.json", described.get("handler")
        is_stock = handler == STOCK_HANDLER
        return replace(
            found,
            preparation=STOCK_PREPARATION if is_stock else found.preparation,
            labels=read_labels(names) if names.exists() else found.labels,
            name=described.get("modelName"),
            version=str(described.get("modelVersion", "1.0")),
            hint="" if is_stock else f"The archive's handler, {handler}, is never run, so say what it did.",
            needs_code=code.is_file(),
        )


def _built_by(code: Path, state: Tensors) -> Original:
    """As in TorchServe, the file defines one network, which takes no arguments and may import the files beside it."""
    sys.path.insert(0, str(code.parent))
    try:
        defined = runpy.run_path(str(code), run_name=code.stem).values()
        classes = [value for value in defined if inspect.isclass(value) and value.__module__ == code.stem]
        networks = [value for value in classes if issubclass(value, nn.Module)]
        if len(networks) != 1:
            raise ValueError(f"it must define one network, and it defines {len(networks)}")
        network = networks[0]()
        network.load_state_dict(state)
    except Exception as error:  # The file's own code may raise anything.
        raise InputError(f"The archive's {code.name} does not build its model: {cause_of(error)}") from None
    finally:
        sys.path.remove(str(code.parent))
        # Another archive may have files of the same names.
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__") if inspect.ismodule(module) else "").startswith(str(code.parent)):
                del sys.modules[name]
    return TorchOriginal(network)
