"""The Open Inference Protocol's tensors, with Triton's binary data and classification."""

import struct
from typing import Any

import numpy as np
import orjson

from convserve.answers import Answers
from convserve.errors import InputError, shorten
from convserve.items import Array, Item
from convserve.predictor import Predictor
from convserve.reading.arrays import from_tensor
from convserve.reading.json_text import parse_request_json
from convserve.server.http.replies import Reply
from convserve.server.protocols.torchserve import Prediction

JSON_LENGTH = b"inference-header-content-length"
OUTPUTS = {"probabilities": "FP32", "label": "BYTES", "unfamiliar": "BOOL"}
BINARY_TYPES = {"BOOL": "?", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8"}
BINARY_TYPES |= {f"{sign}INT{8 * size}": f"<{sign.lower() or 'i'}{size}" for sign in ("", "U") for size in (1, 2, 4, 8)}
LENGTH = struct.Struct("<I")


class Inference(Prediction):
    is_plain = False

    def read(self, predictor: Predictor) -> list[Item]:
        request = self.request
        declared = request.headers.get(JSON_LENGTH, b"%d" % len(request.body)).strip()
        if not (declared.isdigit() and len(declared) < 12 and 0 < int(declared) <= len(request.body)):
            raise InputError("Send JSON, and any Inference-Header-Content-Length as its length in bytes.")
        body = _typed(parse_request_json(request.body[: int(declared)], predictor.limits), dict, "The request")
        self._id = None if body.get("id") is None else _typed(body["id"], str, "id")
        self._outputs = _requested_outputs(body, outputs_of(predictor))
        inputs = _typed(body.get("inputs"), list, "inputs")
        if len(inputs) != 1:
            raise InputError(f"Got {len(inputs)} inputs. The model takes one: {predictor.contract.describe()}.")
        tensor = _typed(inputs[0], dict, "The input")
        datatype = _typed(tensor.get("datatype"), str, "datatype")
        if datatype != "BYTES" and datatype not in BINARY_TYPES:
            raise InputError(f"The datatype {shorten(datatype)} is not one of BYTES, {', '.join(BINARY_TYPES)}.")
        if (size := _parameters(tensor).get("binary_data_size")) is None:
            data = _typed(tensor.get("data"), list | np.ndarray, "data")
            return predictor.read(data if datatype == "BYTES" else from_tensor(data, tensor.get("shape"), datatype))
        raw = memoryview(request.body)[int(declared) :]
        if size != len(raw):
            raise InputError(f"binary_data_size is {shorten(size)}, but {len(raw):,} bytes follow the JSON.")
        if datatype == "BYTES":
            return predictor.read(_split_elements(raw, predictor))
        if len(raw) % np.dtype(BINARY_TYPES[datatype]).itemsize:
            raise InputError(f"{len(raw):,} bytes are no whole number of {datatype} values.")
        return predictor.read(from_tensor(np.frombuffer(raw, BINARY_TYPES[datatype]), tensor.get("shape"), datatype))

    def entries(self, answers: Answers) -> list[Any]:
        """One entry holds these samples' part of each output."""
        return [[_values(answers, name, classes) for name, _, classes in self._outputs]]

    def entry_bytes(self, classes: int, label_bytes: int) -> int:
        total = 0
        for name, is_binary, listed in self._outputs:
            if name == "unfamiliar":
                total += len("false,")
            elif listed or name == "label":
                total += min(classes, listed or 1) * (label_bytes + 18)
            else:
                total += classes * (4 if is_binary else 22)
        return total

    def write(self, items: list[Item], entries: list[Any]) -> Reply | Exception:
        for item in items:
            if item.error:  # A tensor has no place for a window that failed.
                return item.error
        outputs, tail = [], []
        for (name, is_binary, _), *parts in zip(self._outputs, *entries, strict=True):
            values = parts[0] if len(parts) == 1 else np.concatenate(parts)
            is_text = values.dtype == object
            output: dict[str, object] = {"name": name, "datatype": "BYTES" if is_text else OUTPUTS[name]}
            output["shape"] = values.shape
            if is_binary:
                tail.append(b"".join(map(_element, values.flat)) if is_text else values.tobytes())
                output["parameters"] = {"binary_data_size": len(tail[-1])}
            else:
                output["data"] = values.ravel().tolist()
            outputs.append(output)
        answer = {"model_name": self.model.bundle.name, "model_version": self.model.bundle.version, "outputs": outputs}
        head = orjson.dumps(answer if self._id is None else answer | {"id": self._id.encode(errors="replace").decode()})
        if not tail:
            return Reply(200, head, self.model.headers)
        headers = b"%s%s: %d\r\n" % (self.model.headers, JSON_LENGTH, len(head))
        return Reply(200, b"".join([head, *tail]), headers, b"application/octet-stream")


def outputs_of(predictor: Predictor) -> dict[str, str]:
    """Return the datatype of each output that this model has."""
    can_tell = predictor.bundle.manifest.tells_unfamiliar
    return {name: datatype for name, datatype in OUTPUTS.items() if can_tell or name != "unfamiliar"}


def _values(answers: Answers, output: str, classes: int) -> Array:
    if output == "unfamiliar":
        assert answers.unfamiliar is not None
        return answers.unfamiliar
    if classes:
        rows = zip(answers.probabilities, answers.best(classes).tolist(), strict=True)
        return np.array([[f"{row[i]:f}:{i}:{answers.labels[i]}" for i in best] for row, best in rows], object)
    return answers.probabilities if output == "probabilities" else np.array(answers.best_labels(), object)


def _typed(value: Any, kind: Any, what: str) -> Any:
    if not isinstance(value, kind):
        expected = {dict: "an object", str: "a string", int: "a whole number"}.get(kind, "a list")
        raise InputError(f"{what} must be {expected}, not {shorten(value)}.")
    return value


def _parameters(holder: dict[str, Any]) -> Any:
    return _typed(holder.get("parameters") or {}, dict, "parameters")


def _requested_outputs(body: dict[str, Any], offered: dict[str, str]) -> list[tuple[str, bool, int]]:
    """Each output's name, whether it goes as binary, and how many classes it lists."""
    all_binary = _parameters(body).get("binary_data_output", False)
    requested = {}
    for output in _typed(body.get("outputs") or [{"name": name} for name in offered], list, "outputs"):
        name = _typed(_typed(output, dict, "An output").get("name"), str, "An output's name")
        if name not in offered:
            raise InputError(f"There is no output {shorten(name)}. The model has {', '.join(offered)}.")
        classes = _typed(_parameters(output).get("classification", 0), int, "classification")
        requested[name] = name, bool(_parameters(output).get("binary_data", all_binary)), min(max(0, classes), 10**6)
    return list(requested.values())


def _element(text: str) -> bytes:
    return LENGTH.pack(len(text.encode())) + text.encode()


def _split_elements(raw: memoryview, predictor: Predictor) -> list[bytes]:
    elements: list[bytes] = []
    while raw:
        if len(raw) < LENGTH.size or (end := LENGTH.size + LENGTH.unpack_from(raw)[0]) > len(raw):
            raise InputError("A BYTES element is cut short. Each is a 4-byte length, then its bytes.")
        elements.append(bytes(raw[LENGTH.size : end]))
        predictor.limits.check("max_samples", len(elements), "samples")
        raw = raw[end:]
    return elements
