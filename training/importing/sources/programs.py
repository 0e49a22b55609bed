"""A .pt2 file from torch.export.

Torch unpickles parts of one, evaluates its expressions and writes its names into Python source. So without
--trust-code, torch gets only a copy that holds plain tensors, ATen operators, arithmetic and plain names.
"""

import ast
import io
import json
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from convserve.errors import InputError, shorten

from ..originals import ProgramOriginal

LARGEST = 2 << 30
PLAIN_FILE = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|data/weights/weight_\d+|data/constants/tensor_\d+"
)
JSON_FILE = re.compile(r"models/model\.json|data/(weights|constants)/model_\1_config\.json")
SAMPLE_INPUTS = "data/sample_inputs/model.pt"
NOT_NEEDED: dict[str, Any] = {"metadata": {}, "guards_code": [], "torch_version": ""}
PLAIN_TEXT = {
    "target": r"torch\.ops\.aten\.(?!from_file|save)\w+\.\w+|_operator\.(getitem|add|sub|mul|floordiv|mod|eq|[gl][et])",
    "as_float": r"-?Infinity|NaN",
    "path_name": r"(weight|tensor)_\d+",
    "type": r"cpu|cuda|builtins\.(tuple|list|dict)|collections\.OrderedDict",
}
PLAIN_NAME = r"[\w.]*"
ARITHMETIC = {"Symbol", "Integer", "Add", "Mul", "FloorDiv", "Mod", "PythonMod", "Max", "Min"}


def is_program(members: list[str]) -> bool:
    return any(name.endswith(("/archive_format", "serialized_exported_program.json")) for name in members)


def read_program(path: Path, trust_code: bool) -> ProgramOriginal:
    try:
        content = path.read_bytes() if trust_code else _plain_copy(path)
    except InputError as error:
        raise InputError(
            f"{path.name} comes from torch.export, and loading it could run code: it holds {error}. "
            "If you trust it, pass --trust-code."
        ) from None
    with warnings.catch_warnings(action="ignore"):
        return ProgramOriginal(torch.export.load(io.BytesIO(content)))


def _plain_copy(path: Path) -> bytes:
    copy = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
        if sum(member.file_size for member in source.infolist()) > LARGEST:
            raise ValueError("it unpacks to more than 2 GiB")
        for name, member in {member.partition("/")[2]: member for member in source.namelist()}.items():
            if PLAIN_FILE.fullmatch(name):
                target.writestr(f"model/{name}", source.read(member))
            elif JSON_FILE.fullmatch(name):
                target.writestr(f"model/{name}", json.dumps(_plain(json.loads(source.read(member)))))
            elif name == SAMPLE_INPUTS:
                target.writestr(f"model/{name}", b"")
            elif not name.startswith("extra/"):
                raise InputError(shorten(name or member))
    return copy.getvalue()


def _plain(value: Any, key: str = "") -> Any:
    """Return the value without its notes for debugging, or raise an error that names what is not plain."""
    if key in NOT_NEEDED:
        return NOT_NEEDED[key]
    if key == "use_pickle" and value:
        raise InputError("a pickled object")
    if isinstance(value, dict):
        return {_plain(name): _plain(part, name) for name, part in value.items()}
    if isinstance(value, list):
        return [_plain(part, key) for part in value]
    if not isinstance(value, str):
        return value
    if key in ("in_spec", "out_spec", "context"):  # These hold JSON as text.
        return json.dumps(_plain(json.loads(value)))
    if _is_arithmetic(value) if key == "expr_str" else re.fullmatch(PLAIN_TEXT.get(key, PLAIN_NAME), value, re.ASCII):
        return value
    raise InputError(shorten(value))


def _is_arithmetic(text: str) -> bool:
    for node in ast.walk(ast.parse(text, mode="eval")):
        if isinstance(node, ast.Name):
            is_plain = node.id in ARITHMETIC
        elif isinstance(node, ast.Constant):
            is_plain = isinstance(node.value, int) or bool(re.fullmatch(r"[su]\d+", str(node.value)))
        else:
            is_plain = isinstance(node, ast.Expression | ast.Call | ast.keyword | ast.Load | ast.UnaryOp | ast.USub)
        if not is_plain:
            return False
    return True
