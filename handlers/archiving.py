"""A bundle to a .mar that carries the runtime's own source, so TorchServe needs no convserve."""

import ast
import io
import json
import re
import zipfile
from datetime import datetime
from importlib import metadata
from pathlib import Path

import convserve
from convserve.engines import Device, Format
from convserve.errors import InputError
from convserve.limits import MAX_BATCH
from convserve.store.manifest import CPU_ONNX, MANIFEST, ONNX, TORCHSCRIPT, Bundle
from convserve.store.storage import write_durably

RUNTIME_PACKAGES = ("store", "engines", "reading", "preprocessing")
HANDLER_MODULES = ("__init__", "base", "envelope", "image", "vector")
HANDLERS = {"image": "convserve.handlers.image", "signal": "convserve.handlers.vector"}
CUSTOM_HANDLER = "custom_handler.py"


def requirements(bundle: Bundle, format: Format) -> list[str]:
    """What the handler imports, beside the torch and PyYAML that every TorchServe worker needs."""
    needed = {"numpy", "orjson", "pi-heif", "pillow", "pydantic", "pysimdjson", "python-dateutil"}
    if format != "torchscript":
        needed.add("onnxruntime")
    contract = bundle.manifest.input
    if contract.kind == "signal" and (contract.rate or (contract.time_step and contract.preprocessing >= 2)):
        needed |= {"soundfile", "soxr"}
    lines = [line.partition(";")[0] for line in metadata.requires("convserve") or ()]
    return [line for line in lines if re.split(r"[^\w-]", line)[0] in needed]


def write_archive(
    bundle: Bundle,
    path: Path,
    *,
    format: Format = "auto",
    device: Device = "auto",
    workers: int = 1,
    handler: Path | None = None,
) -> None:
    models = {"onnx": [ONNX], "torchscript": [TORCHSCRIPT]}.get(format) or [
        file for file in (ONNX, TORCHSCRIPT) if file in bundle.manifest.files
    ]
    if ONNX in models and CPU_ONNX in bundle.manifest.files:
        models.append(CPU_ONNX)
    members = {f"bundle/{file}": bundle.read(file) for file in models}
    members[f"bundle/{MANIFEST}"] = bundle.manifest.model_dump_json(indent=2).encode()
    members |= _runtime_source()
    if handler:
        members[CUSTOM_HANDLER] = handler.read_bytes()
        try:
            ast.parse(members[CUSTOM_HANDLER])
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{handler} is not Python: {error}") from None
    members["requirements.txt"] = "".join(f"{line}\n" for line in requirements(bundle, format)).encode()
    members["model-config.yaml"] = _model_config(format, device, workers).encode()
    members["MAR-INF/MANIFEST.json"] = json.dumps(
        {
            "createdOn": f"{datetime.now():%d/%m/%Y %H:%M:%S}",
            "runtime": "python",
            "archiverVersion": "0.12.0",
            "model": {
                "modelName": bundle.name,
                "modelVersion": bundle.version,
                "handler": CUSTOM_HANDLER if handler else HANDLERS[bundle.manifest.input.kind],
                "configFile": "model-config.yaml",
                "requirementsFile": "requirements.txt",
            },
        },
        indent=2,
    ).encode()
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    write_durably(path, zipped.getvalue())


def _runtime_source() -> dict[str, bytes]:
    root = Path(convserve.__file__).parent
    files = [file for file in root.glob("*.py") if file.name != "__main__.py"]
    files += [file for package in RUNTIME_PACKAGES for file in (root / package).rglob("*.py")]
    source = {f"convserve/{file.relative_to(root).as_posix()}": file.read_bytes() for file in sorted(files)}
    here = Path(__file__).parent
    return source | {f"convserve/handlers/{name}.py": (here / f"{name}.py").read_bytes() for name in HANDLER_MODULES}


def _model_config(format: Format, device: Device, workers: int) -> str:
    lines = [
        f"minWorkers: {workers}",
        f"maxWorkers: {workers}",
        f"batchSize: {MAX_BATCH}",
        "maxBatchDelay: 1",  # TorchServe reads 0 as unset, and then waits 100 ms
        "jobQueueSize: 1024",
        *([] if device == "auto" else [f"deviceType: {'cpu' if device == 'cpu' else 'gpu'}"]),
        "handler:",
        f"  format: {format}",
        f"  needsGpu: {'true' if device == 'cuda' else 'false'}",
    ]
    return "\n".join(lines) + "\n"
