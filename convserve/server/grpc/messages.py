"""The messages of both gRPC APIs, with the fields that this server reads or writes. Protobuf passes over the rest.

They are built at import, since generated code is tied to one release of protobuf. They have a pool of their own,
since KServe's and Triton's clients both claim the same names in the default one.
"""

import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# A field is written as in a .proto file, with [] for `repeated`. A map is a list of entries on the wire.
FIELDS = {
    "Empty": "",
    # These belong to the Open Inference Protocol.
    "Live": "bool live=1",
    "Ready": "bool ready=1",
    "ServerMetadata": "string name=1; string version=2; string[] extensions=3",
    "ModelName": "string name=1; string version=2",
    "TensorMetadata": "string name=1; string datatype=2; int64[] shape=3",
    "ModelMetadata": (
        "string name=1; string[] versions=2; string platform=3; TensorMetadata[] inputs=4; TensorMetadata[] outputs=5"
    ),
    "ParameterValue": "int64 int64_param=2; uint64 uint64_param=5",
    "Parameter": "string key=1; ParameterValue value=2",
    "Contents": (
        "bool[] bool_contents=1; int32[] int_contents=2; int64[] int64_contents=3; uint32[] uint_contents=4; "
        "uint64[] uint64_contents=5; float[] fp32_contents=6; double[] fp64_contents=7; bytes[] bytes_contents=8"
    ),
    "Tensor": "string name=1; string datatype=2; int64[] shape=3; Contents contents=5",
    "RequestedOutput": "string name=1; Parameter[] parameters=2",
    "InferRequest": (
        "string name=1; string version=2; string id=3; Tensor[] inputs=5; RequestedOutput[] outputs=6; "
        "bytes[] raw_input_contents=7"
    ),
    "InferResponse": "string name=1; string version=2; string id=3; Tensor[] outputs=5; bytes[] raw_output_contents=6",
    # These belong to Triton's extensions of it.
    "InputConfig": "string name=1; DataType data_type=2; Format format=3; int64[] dims=4",
    "OutputConfig": "string name=1; DataType data_type=2; int64[] dims=3",
    "Config": "string name=1; int32 max_batch_size=4; InputConfig[] input=5; OutputConfig[] output=6",
    "ConfigResponse": "Config config=1",
    "Duration": "uint64 count=1; uint64 ns=2",
    "Durations": "Duration success=1; Duration fail=2; Duration queue=3; Duration compute_infer=5",
    "ModelStatistics": (
        "string name=1; string version=2; uint64 inference_count=4; uint64 execution_count=5; "
        "Durations inference_stats=6"
    ),
    "Statistics": "ModelStatistics[] model_stats=1",
    "IndexRequest": "bool ready=2",
    "IndexEntry": "string name=1; string version=2; string state=3; string reason=4",
    "Index": "IndexEntry[] models=1",
    # These belong to TorchServe.
    "Field": "string key=1; bytes value=2",
    "PredictionsRequest": "string name=1; string version=2; Field[] input=3",
    "Prediction": "bytes prediction=1",
    "Health": "string health=1",
}
ENUMS = {
    "DataType": {"TYPE_INVALID": 0, "TYPE_BOOL": 1, "TYPE_FP32": 11, "TYPE_STRING": 13},
    "Format": {"FORMAT_NONE": 0, "FORMAT_NCHW": 2},
}
FIELD = re.compile(r"(\w+)(\[\])? (\w+)=(\d+)")


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="convserve.proto", syntax="proto3")
    for name, values in ENUMS.items():
        file.enum_type.add(name=name, value=[{"name": value, "number": number} for value, number in values.items()])
    for name, fields in FIELDS.items():
        message = file.message_type.add(name=name)
        for kind, is_list, field_name, number in FIELD.findall(fields):
            label = "LABEL_REPEATED" if is_list else "LABEL_OPTIONAL"
            typed = {"type": f"TYPE_{kind.upper()}"} if kind.islower() else {"type_name": f".{kind}"}
            message.field.add(name=field_name, number=int(number), label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in FIELDS}


MESSAGES = _classes()
