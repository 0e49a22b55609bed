"""The Open Inference Protocol's tensors, with Triton's binary data and classification."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from convserve.answers import Answers
from convserve.errors import InputError, shorten
from convserve.items import Array, Item
from convserve.predictor import Predictor
from convserve.reading.arrays import from_tensor
from convserve.reading.json_text import parse_request_json
from convserve.server.http.compression import compressed_if_asked
from convserve.server.http.replies import Reply
from convserve.server.protocols.torchserve import Prediction

JSON_LENGTH = b"inference-header-content-length"
OUTPUTS = {"probabilities": "FP32", "label": "BYTES", "unfamiliar": "BOOL"}
EXPLAINED = {"label": "BYTES", "importance": "FP32", "input": "FP32"}
OUTPUT_TYPES = {"f": "FP32", "O": "BYTES", "?": "BOOL"}  # by NumPy's letters
BINARY_TYPES = {"BOOL": "?", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8"}
BINARY_TYPES |= {f"{sign}INT{8 * size}": f"<{sign.lower() or 'i'}{size}" for sign in ("", "U") for size in (1, 2, 4, 8)}
LENGTH = struct.Struct("<I")


class Output(NamedTuple):
    name: str
    is_binary: bool
    classes: int = 0  # If it is not 0, the output lists this many of the best classes, as text.


class Inference(Prediction):
    """Another transport replaces `read` and `reply`."""

    is_plain = False

    def read(self, predictor: Predictor) -> list[Item]:
        request = self.request
        declared = request.headers.get(JSON_LENGTH, b"%d" % len(request.body)).strip()
        if not (declared.isdigit() and len(declared) < 12 and 0 < int(declared) <= len(request.body)):
            raise InputError("Send JSON, and any Inference-Header-Content-Length as its length in bytes.")
        body = _typed(parse_request_json(request.body[: int(declared)], predictor.limits), dict, "The request")
        self._id = None if body.get("id") is None else _typed(body["id"], str, "id")
        all_binary = bool(_parameters(body).get("binary_data_output"))
        self.choose_outputs(predictor, _requested_outputs(body, all_binary), all_binary)
        tensor = _typed(only_input(_typed(body.get("inputs"), list, "inputs"), predictor), dict, "The input")
        datatype, shape = checked_datatype(_typed(tensor.get("datatype"), str, "datatype")), tensor.get("shape")
        if (size := _parameters(tensor).get("binary_data_size")) is None:
            return read_values(_typed(tensor.get("data"), list | np.ndarray, "data"), shape, datatype, predictor)
        raw = memoryview(request.body)[int(declared) :]
        if size != len(raw):
            raise InputError(f"binary_data_size is {shorten(size)}, but {len(raw):,} bytes follow the JSON.")
        return read_raw(raw, shape, datatype, predictor)

    def choose_outputs(self, predictor: Predictor, requested: list[Output], all_binary: bool = True) -> None:
        """A request that names no output gets all."""
        offered = EXPLAINED if self.explains else outputs_of(predictor)
        for output in requested:
            if output.name not in offered:
                raise InputError(f"There is no output {shorten(output.name)}. The model has {', '.join(offered)}.")
        once = {name: Output(name, is_binary, min(max(0, classes), 10**6)) for name, is_binary, classes in requested}
        self._outputs = list(once.values()) or [Output(name, all_binary) for name in offered]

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
        outputs = zip(self._outputs, zip(*entries, strict=True), strict=True)
        return self.reply(
            [(output, parts[0] if len(parts) == 1 else np.concatenate(parts)) for output, parts in outputs]
        )

    def reply(self, outputs: list[tuple[Output, Array]]) -> Reply:
        tensors, tail = [], []
        for output, values in outputs:
            tensor: dict[str, object] = {"name": output.name, "datatype": datatype_of(values), "shape": values.shape}
            if output.is_binary:
                tail.append(as_raw(values))
                tensor["parameters"] = {"binary_data_size": len(tail[-1])}
            else:
                tensor["data"] = values.ravel().tolist()
            tensors.append(tensor)
        answer = {"model_name": self.model.bundle.name, "model_version": self.model.bundle.version, "outputs": tensors}
        head = orjson.dumps(answer if self._id is None else answer | {"id": self._id.encode(errors="replace").decode()})
        if not tail:
            return compressed_if_asked(Reply(200, head, self.model.headers), self.request.headers)
        headers = b"%s%s: %d\r\n" % (self.model.headers, JSON_LENGTH, len(head))
        reply = Reply(200, b"".join([head, *tail]), headers, b"application/octet-stream")
        return compressed_if_asked(reply, self.request.headers)


class TensorExplanation(Inference):
    explains = True

    def write(self, items: list[Item], entries: list[Any]) -> Reply | Exception:
        """Each entry is one sample's explanation."""
        types = [(output.name, object if output.name == "label" else np.float32) for output in self._outputs]
        return super().write(items, [[np.array([entry[name]], kind) for name, kind in types] for entry in entries])


def only_input(inputs: Sequence[Any], predictor: Predictor) -> Any:
    if len(inputs) != 1:
        raise InputError(f"Got {len(inputs)} inputs. The model takes one: {predictor.contract.describe()}.")
    return inputs[0]


def checked_datatype(datatype: str) -> str:
    if datatype != "BYTES" and datatype not in BINARY_TYPES:
        raise InputError(f"The datatype {shorten(datatype)} is not one of BYTES, {', '.join(BINARY_TYPES)}.")
    return datatype


def read_values(values: list[Any] | Array, shape: Any, datatype: str, predictor: Predictor) -> list[Item]:
    return predictor.read(values if datatype == "BYTES" else from_tensor(values, shape, datatype))


def read_raw(raw: memoryview, shape: Any, datatype: str, predictor: Predictor) -> list[Item]:
    if datatype == "BYTES":
        return predictor.read(_split_elements(raw, predictor))
    if len(raw) % np.dtype(BINARY_TYPES[datatype]).itemsize:
        raise InputError(f"{len(raw):,} bytes are no whole number of {datatype} values.")
    return predictor.read(from_tensor(np.frombuffer(raw, BINARY_TYPES[datatype]), shape, datatype))


def datatype_of(values: Array) -> str:
    return OUTPUT_TYPES[values.dtype.char]


def as_raw(values: Array) -> bytes:
    return b"".join(map(_element, values.flat)) if values.dtype == object else values.tobytes()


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


def _requested_outputs(body: dict[str, Any], all_binary: bool) -> list[Output]:
    requested = []
    for output in _typed(body.get("outputs") or [], list, "outputs"):
        name = _typed(_typed(output, dict, "An output").get("name"), str, "An output's name")
        classes = _typed(_parameters(output).get("classification", 0), int, "classification")
        requested.append(Output(name, bool(_parameters(output).get("binary_data", all_binary)), classes))
    return requested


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
