"""ModelInfer and Predictions: the queries whose samples arrive in protobuf."""

from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

import numpy as np

from convserve.errors import InputError
from convserve.items import Array, Item
from convserve.predictor import Predictor
from convserve.reading.forms import FIELDS
from convserve.server.grpc.messages import MESSAGES
from convserve.server.http.app import Request
from convserve.server.http.replies import Reply
from convserve.server.models import BundleModel
from convserve.server.protocols import Service, tensors
from convserve.server.protocols.tensors import Inference, Output
from convserve.server.protocols.torchserve import Prediction

CONTENTS = {"BOOL": "bool", "BYTES": "bytes", "FP32": "fp32", "FP64": "fp64", "INT64": "int64", "UINT64": "uint64"}
CONTENTS |= {f"{sign}INT{bits}": f"{sign.lower()}int" for sign in ("", "U") for bits in (8, 16, 32)}
InferResponse = MESSAGES["InferResponse"]


@dataclass(slots=True)
class GrpcRequest(Request):
    message: Any = None


class GrpcInference(Inference):
    request: GrpcRequest

    def read(self, predictor: Predictor) -> list[Item]:
        message = self.request.message
        self.choose_outputs(predictor, [Output(each.name, True, _classes(each)) for each in message.outputs])
        tensor = tensors.only_input(message.inputs, predictor)
        datatype, shape, raw = tensors.checked_datatype(tensor.datatype), tensor.shape[:], message.raw_input_contents
        if not raw:
            return tensors.read_values(_contents(tensor, predictor), shape, datatype, predictor)
        if len(raw) > 1 or tensor.contents.ByteSize():
            raise InputError("Send the input's data once: as its contents, or as one entry of raw_input_contents.")
        return tensors.read_raw(memoryview(raw[0]), shape, datatype, predictor)

    def reply(self, outputs: list[tuple[Output, Array]]) -> Reply:
        """Outputs are always raw, as Triton's are, since its client reads no others."""
        name, version = self.model.key
        response = InferResponse(name=name, version=version, id=self.request.message.id)
        for output, values in outputs:
            response.outputs.add(name=output.name, datatype=tensors.datatype_of(values), shape=values.shape)
            response.raw_output_contents.append(tensors.as_raw(values))
        return Reply(200, response.SerializeToString(), self.model.headers)


class GrpcPrediction(Prediction):
    def __init__(self, request: Request, model: BundleModel) -> None:
        super().__init__(request, model)
        fields = request.fields or {}
        names = [name for name in fields if name in FIELDS] or list(fields)
        self._has_one_input = len(names) == 1
        self.content = fields[names[0]] if self._has_one_input else b""

    def read(self, predictor: Predictor) -> list[Item]:
        if not self._has_one_input:
            raise InputError("Send the sample as the input named 'data'.")
        return super().read(predictor)


def infer(service: Service, request: Request) -> Coroutine[Any, Any, None] | None:
    if request.call.name in service.catalog.registry.archives:
        raise InputError(f"{request.call.name} is a TorchServe archive and declares no tensors. Call Predictions.")
    return GrpcInference.submit(service, request)


def _classes(output: Any) -> int:
    for parameter in output.parameters:
        if parameter.key == "classification":
            return int(parameter.value.int64_param or parameter.value.uint64_param)
    return 0


def _contents(tensor: Any, predictor: Predictor) -> list[bytes] | Array:
    if tensor.datatype not in CONTENTS:
        raise InputError(f"{tensor.datatype} data must be sent in raw_input_contents.")
    values = getattr(tensor.contents, f"{CONTENTS[tensor.datatype]}_contents")
    if tensor.datatype == "BYTES":
        predictor.limits.check("max_samples", len(values), "samples")
        return list(values)
    predictor.limits.check("max_values", len(values), "numbers")
    # Whole numbers become floats, as in JSON, so that the same check finds one that does not fit its datatype.
    return np.array(values, {"BOOL": bool, "FP32": np.float32}.get(tensor.datatype, np.float64))
