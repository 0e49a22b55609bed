"""Each process counts in plain dicts, which costs a request almost nothing. The supervisor sums and renders."""

import socket
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate

LATENCY_BUCKETS = (0.0002, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
BATCH_BUCKETS = (1, 2, 4, 8, 16, 32)
LATENCY, BATCH_SIZE, QUEUE_DEPTH = "convserve_request_duration_seconds", "convserve_batch_size", "convserve_queue_depth"
FAMILIES = {
    "Requests2XX": ("counter", "Replies with a 2xx status."),
    "Requests4XX": ("counter", "Replies with a 4xx status."),
    "Requests5XX": ("counter", "Replies with a 5xx status."),
    "ts_inference_requests_total": ("counter", "Prediction requests."),
    "ts_inference_latency_microseconds": ("counter", "Time from a whole request to its reply, summed."),
    "ts_queue_latency_microseconds": ("counter", "Time that requests waited for the engine, summed."),
    LATENCY: ("histogram", "Time from a whole request to its reply."),
    BATCH_SIZE: ("histogram", "Samples in a forward pass."),
    "convserve_predictions_total": ("counter", "Samples by predicted label."),
    QUEUE_DEPTH: ("gauge", "Requests that are waiting or running."),
    "convserve_workers": ("gauge", "Worker processes that are serving."),
    "convserve_model_ready": ("gauge", "1 if the store's default version is the one being served."),
}

Labels = tuple[tuple[str, str], ...]
Series = tuple[str, str, Labels]
"""A family, a suffix such as _bucket, and labels."""
Snapshot = dict[Series, float]


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds, self.counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def series(self, family: str, labels: Labels) -> Iterator[tuple[Series, float]]:
        totals = list(accumulate(self.counts))
        for bound, count in zip([*map(str, self._bounds), "+Inf"], totals, strict=True):
            yield (family, "_bucket", (*labels, ("le", bound))), count
        yield (family, "_sum", labels), self.sum
        yield (family, "_count", labels), totals[-1]


class ModelMetrics:
    def __init__(self) -> None:
        self.latency = Histogram(LATENCY_BUCKETS)
        self.batch_size = Histogram(BATCH_BUCKETS)
        self.queue_seconds = 0.0
        self.labels: Counter[str] = Counter()


class Metrics:
    """Keyed only by models that exist, so no client can make it grow. Only the event loop writes to it."""

    def __init__(self) -> None:
        self.by_status = [0] * 6
        # By name, version, and whether the URL named the version.
        self.models: defaultdict[tuple[str, str, bool], ModelMetrics] = defaultdict(ModelMetrics)

    def snapshot(self) -> Snapshot:
        return add_up([series] for series in self._series())

    def _series(self) -> Iterator[tuple[Series, float]]:
        host = socket.gethostname()
        for digit in (2, 4, 5):
            yield (f"Requests{digit}XX", "", (("Level", "Host"), ("Hostname", host))), self.by_status[digit]
        for (name, version, is_named), counted in list(self.models.items()):
            theirs = ("model_name", name), ("model_version", version if is_named else "default"), ("hostname", host)
            yield ("ts_inference_requests_total", "", theirs), sum(counted.latency.counts)
            yield ("ts_inference_latency_microseconds", "", theirs), counted.latency.sum * 1e6
            yield ("ts_queue_latency_microseconds", "", theirs), counted.queue_seconds * 1e6
            ours = ("model_name", name), ("model_version", version)
            yield from counted.latency.series(LATENCY, ours)
            yield from counted.batch_size.series(BATCH_SIZE, ours)
            for label, count in list(counted.labels.items()):
                yield ("convserve_predictions_total", "", (*ours, ("label", label))), count


def add_up(parts: Iterable[Iterable[tuple[Series, float]]]) -> Snapshot:
    total: Snapshot = {}
    for part in parts:
        for series, value in part:
            total[series] = total.get(series, 0) + value
    return total


def render(snapshot: Snapshot, only: Collection[str]) -> bytes:
    """Prometheus text. The client library would rename TorchServe's counters by adding _total."""
    lines = {
        family: [f"# HELP {family} {text}", f"# TYPE {family} {kind}"] for family, (kind, text) in FAMILIES.items()
    }
    for (family, suffix, labels), value in snapshot.items():
        pairs = ",".join(f'{name}="{_escaped(text)}"' for name, text in labels)
        lines[family].append(f"{family}{suffix}{pairs and '{' + pairs + '}'} {float(value)}")
    return "".join(f"{line}\n" for family in lines if family in only or not only for line in lines[family]).encode()


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
