"""Reading a model that was made elsewhere, with all that its files say about its input and its labels."""

from dataclasses import replace
from pathlib import Path

from convserve.errors import InputError

from ..originals import Original
from .files import read_file
from .found import HUB, Found
from .mar import is_mar, read_mar


def read_source(source: str, arch: str | None, trust_code: bool) -> Found:
    path = Path(source)
    if source.startswith(HUB) or path.is_dir():
        from .folders import read_folder, read_hub  # Importing timm takes seconds.

        found = read_hub(source, trust_code) if source.startswith(HUB) else read_folder(path, trust_code)
    elif not path.exists():
        raise InputError(f"There is no file or folder {source}. A model on the Hugging Face Hub is {HUB}ORG/NAME.")
    else:
        found = read_mar(path, trust_code) if is_mar(path) else read_file(path, trust_code)
    found = replace(found, origin={"imported_from": path.resolve().name, **found.origin})
    if not arch:
        return found
    if isinstance(found.model, Original):
        raise InputError("--arch is for a state_dict. This model has its own architecture.")
    from .architectures import as_architecture

    built = as_architecture(found.model, arch)
    return replace(
        built,
        preparation=found.preparation.over(built.preparation) if not found.hint else found.preparation,
        labels=found.labels or built.labels,
        name=found.name,
        version=found.version,
        origin=found.origin | {"arch": arch},
        hint=found.hint,
    )
