"""Whether the standard variables ask for traces. If they do not, OpenTelemetry is never imported."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from convserve.errors import ConvserveError, missing_extra
from convserve.server.telemetry.logs import log
from convserve.server.telemetry.metrics import Record

Trace = Callable[[list[Record]], None]


@contextmanager
def tracing() -> Iterator[Trace | None]:
    """Yield what turns records into spans, if anything does.

    A cluster may set the variables for all its pods, so one that cannot be obeyed is logged and stops no server.
    """
    tracer = None
    if exporters := _exporters():
        try:
            from convserve.server.telemetry.spans import Tracer

            tracer = Tracer(exporters)
        except ImportError:
            log("not tracing", "error", reason=str(missing_extra("Tracing", "tracing")))
        except (ConvserveError, ValueError) as error:
            log("not tracing", "error", reason=str(error))
    if tracer:
        with closing(tracer):
            yield tracer.record
    else:
        yield None


def _exporters() -> list[str]:
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return []
    has_endpoint = os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    names = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    return [name for name in names.lower().replace(",", " ").split() if name != "none"]
