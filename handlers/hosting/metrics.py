"""What handlers measure through `context.metrics`, kept for the metrics port."""

import re
import socket
import threading
from collections import defaultdict

from prometheus_client import Histogram, Metric

from convserve.server.telemetry.logs import log
from convserve.server.telemetry.metrics import events
from convserve.server.telemetry.prometheus import FAMILIES

from .inside.service import Reading

MOST_SERIES = 10_000
Labels = tuple[tuple[str, str], ...]


class HandlerMetrics:
    """Batches report from their threads. Counters add up over a model's processes, and a gauge is the latest value."""

    def __init__(self) -> None:
        self._series: dict[tuple[str, str, Labels], defaultdict[str | float, float]] = {}
        self._lock = threading.Lock()

    def observe(self, model: tuple[str, str], requests: int, readings: list[Reading]) -> None:
        events.append((("batches", model, None, requests), 1))
        with self._lock:
            for kind, name, labels, value in readings:
                if (kind, name, labels) not in self._series:
                    if len(self._series) == MOST_SERIES:
                        continue
                    self._series[kind, name, labels] = defaultdict(float)
                    if len(self._series) == MOST_SERIES:
                        log("handlers have too many metrics; new ones are dropped", "warning", most=MOST_SERIES)
                series = self._series[kind, name, labels]
                series["value"] = value if kind == "gauge" else series["value"] + value
                if kind == "histogram":
                    for bound in Histogram.DEFAULT_BUCKETS:
                        series[bound] += value <= bound

    def families(self) -> list[Metric]:
        with self._lock:
            series = [(*key, values.copy()) for key, values in self._series.items()]
        families: dict[str, Metric] = {}
        for kind, given_name, dimensions, values in series:
            name = _legal(given_name)
            family = families.setdefault(name, Metric(name, "A handler's metric.", kind))
            labels = {_legal(label): value for label, value in dimensions} | {"Hostname": socket.gethostname()}
            if name in FAMILIES or family.type != kind:
                continue
            if kind != "histogram":
                family.add_sample(name, labels, values["value"])
                continue
            for bound in Histogram.DEFAULT_BUCKETS:
                family.add_sample(f"{name}_bucket", labels | {"le": str(bound).replace("inf", "+Inf")}, values[bound])
            family.add_sample(f"{name}_count", labels, values[float("inf")])
            family.add_sample(f"{name}_sum", labels, values["value"])
        return [family for family in families.values() if family.samples]


def _legal(name: str) -> str:
    return re.sub(r"^(?![A-Za-z_])|[^A-Za-z0-9_]", "_", name)
