"""TorchServe's own loader and service, with plain values in place of the frames that its Java front end reads."""

import io
import json
import logging
import sys
from pathlib import Path
from typing import Any

NO_STREAMING = "The handler streams its reply, and convserve does not serve streaming."
Request = tuple[bytes, list[tuple[bytes, bytes]], list[tuple[str, str, bytes]]]
"""An id, headers, and the name, content type and content of each field."""
Outcome = tuple[int, str] | list[tuple[int, dict[str, str], bytes]]
"""The status and message of a batch that failed, or else each request's status, headers and body."""
Reading = tuple[str, str, tuple[tuple[str, str], ...], float]
"""A metric's type, name, dimensions and value."""


class Headers(dict[str, Any]):
    """The server keeps no header's spelling, so a handler may ask for one in any."""

    def __missing__(self, name: str) -> Any:
        if name != name.lower():
            return self[name.lower()]
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or super().__contains__(str(name).lower())

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default


class NoStream:
    """It stands where a handler would write the early parts of a reply."""

    was_written = False

    def sendall(self, _: bytes) -> None:
        self.was_written = True
        raise NotImplementedError(NO_STREAMING)


class HandlerService:
    def __init__(self, plan: dict[str, Any]) -> None:
        import ts.service
        from ts.context import RequestProcessor
        from ts.metrics.caching_metric import CachingMetric
        from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl
        from ts.model_loader import TsModelLoader

        self._readings: list[Reading] = []
        self._decodes = plan["decodes"]
        ts.service.create_predict_response = _outcome
        ts.service.RequestProcessor = lambda headers: RequestProcessor(Headers(headers))
        CachingMetric.emit_metrics = lambda metric, _, value, dimensions: self._record(metric, value, dimensions)
        metrics = MetricsCacheYamlImpl(plan["metrics_config"] or str(Path(ts.__path__[0], "configs", "metrics.yaml")))
        metrics.initialize_cache()
        metrics.model_name = plan["load"]["model_name"]
        self._service = TsModelLoader().load(**plan["load"], metrics_cache=metrics)

    def predict(self, requests: list[Request]) -> Outcome:
        batch = [
            {
                "requestId": request_id,
                "headers": [{"name": name, "value": value} for name, value in headers],
                "parameters": [
                    {"name": name, "contentType": kind, "value": self._decoded(content, kind)}
                    for name, kind, content in fields
                ],
            }
            for request_id, headers, fields in requests
        ]
        stream = NoStream()
        self._service.set_cl_socket(stream)
        outcome: Outcome = self._service.predict(batch)
        return (501, NO_STREAMING) if stream.was_written else outcome

    def take_readings(self) -> list[Reading]:
        readings, self._readings = self._readings, []
        return readings

    def _decoded(self, content: bytes, content_type: str) -> object:
        try:
            if self._decodes and content_type == "application/json":
                return json.loads(content.decode())
            if self._decodes and content_type.startswith("text"):
                return content.decode()
        except (ValueError, RecursionError):
            logging.warning("A request is not valid %s, so the handler gets its bytes.", content_type)
        return bytearray(content)

    def _record(self, metric: Any, value: Any, dimensions: str) -> None:
        """The dimensions come as `name:value,name:value`, and a value may hold either sign."""
        values = []
        for name in reversed(metric.dimension_names):
            dimensions, _, last = f",{dimensions.lstrip(',')}".rpartition(f",{name}:")
            values.append((str(name), last))
        try:
            self._readings.append(
                (metric.metric_type.value, str(metric.metric_name), tuple(values[::-1]), float(value))
            )
        except (TypeError, ValueError):
            logging.warning("The metric %s is no number.", metric.metric_name)


def _outcome(outputs: Any, _: object, message: object, status: Any, context: Any = None) -> Outcome:
    if outputs is None:
        return int(status), str(message)
    if context.stopping_criteria:
        return 501, NO_STREAMING
    try:
        bodies = list(map(_encoded, outputs))
    except (TypeError, ValueError, RecursionError):
        logging.warning("The handler's output cannot be written as JSON.", exc_info=True)
        return 503, "Unsupported model output data type."
    answers = []
    for index, body in enumerate(bodies):
        headers = {str(name).lower(): str(value) for name, value in context.get_response_headers(index).items()}
        answers.append((int(context.get_response_status(index)[0] or 200), headers, body))
    return answers


def _encoded(output: object) -> bytes:
    if isinstance(output, bytes | bytearray):
        return bytes(output)
    if isinstance(output, str):
        return output.encode()
    torch = sys.modules.get("torch")
    if torch and isinstance(output, torch.Tensor):
        saved = io.BytesIO()
        torch.save(output, saved)
        return saved.getvalue()
    return json.dumps(output, indent=2).encode()
