"""OpenTelemetry spans, made from the records of requests that have had their replies."""

import os
import re
import time
from collections.abc import Iterable
from importlib import import_module

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter

from convserve.errors import ConvserveError
from convserve.server.telemetry.metrics import Record

OTLP_MODULES = {"http/protobuf": "http", "grpc": "grpc"}


class Tracer:
    """The SDK reads the standard variables for the sampler, the resource, the propagators and the exporter."""

    def __init__(self, exporters: list[str]) -> None:
        is_named = SERVICE_NAME in OTELResourceDetector().detect().attributes
        self._provider = TracerProvider(resource=Resource.create({} if is_named else {SERVICE_NAME: "convserve"}))
        for name in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
        self._tracer = self._provider.get_tracer("convserve")

    def record(self, records: Iterable[Record]) -> None:
        offset = time.time() - time.perf_counter()
        for (call, status, error, model), request_id, *times, headers in records:
            if call.route.is_open and not error:  # Probes and pages would bury the predictions.
                continue
            arrived, started, ended = (int((moment + offset) * 1e9) for moment in times)
            carrier = {name.decode("latin-1"): value.decode("latin-1") for name, value in headers.items()}
            route = call.route.path.replace("[", "").replace("]", "") if call.version else _required(call.route.path)
            name = f"{call.method} {route}".strip()
            span = self._tracer.start_span(name, propagate.extract(carrier), trace.SpanKind.SERVER, start_time=arrived)
            if not span.is_recording():
                continue
            if call.method == "gRPC":
                span.set_attribute("rpc.system", "grpc")
            else:
                span.set_attribute("http.request.method", call.method)
            span.set_attributes({"http.route": route, "url.path": call.path[:200], "http.response.status_code": status})
            span.set_attribute("convserve.request_id", request_id.decode())
            if error:
                span.set_attribute("error.type", error)
            if status >= 500:
                span.set_status(trace.StatusCode.ERROR)
            if model:
                span.set_attributes({"convserve.model.name": model[0], "convserve.model.version": model[1]})
                self._tracer.start_span("batch", trace.set_span_in_context(span), start_time=started).end(ended)
            span.end(ended)

    def close(self) -> None:
        self._provider.shutdown()


def _required(path: str) -> str:
    return re.sub(r"\[.*?\]", "", path)


def _exporter(name: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter()
    if name != "otlp":
        raise ConvserveError(f"OTEL_TRACES_EXPORTER may be otlp, console or none, and not {name!r}.")
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol and protocol not in OTLP_MODULES:
        raise ConvserveError(f"The OTLP protocol may be http/protobuf or grpc, and not {protocol!r}.")
    module = import_module(
        f"opentelemetry.exporter.otlp.proto.{OTLP_MODULES[protocol or 'http/protobuf']}.trace_exporter"
    )
    exporter: SpanExporter = module.OTLPSpanExporter()
    return exporter
