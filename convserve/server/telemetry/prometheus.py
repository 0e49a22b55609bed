"""The counts of all processes as Prometheus text. Only the supervisor imports this."""

import socket
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, cast

from prometheus_client import Metric
from prometheus_client.openmetrics.exposition import generate_latest

from convserve.drift import CONFIDENCE_BUCKETS
from convserve.server.telemetry.metrics import LATENCY_BUCKETS
from convserve.server.workers.orders import Status

BATCH_BUCKETS = (1, 2, 4, 8, 16, 32)
LATENCY, BATCH_SIZE = "convserve_request_duration_seconds", "convserve_batch_size"
PREDICTIONS, TRAINING_SHARE = "convserve_predictions_total", "convserve_training_label_share"
CONFIDENCE, VALIDATION_CONFIDENCE = "convserve_confidence", "convserve_validation_confidence"
UNFAMILIAR, UNSURE = "convserve_unfamiliar_total", "convserve_unsure_inputs_total"
COMPARISONS, TRIAL_SHARE = "convserve_comparisons_total", "convserve_trial_share"
WITH_LABELS = {PREDICTIONS, TRAINING_SHARE}  # These name a model's labels, which are private.
FAMILIES = {
    "Requests2XX": ("counter", "Replies with a 2xx status."),
    "Requests4XX": ("counter", "Replies with a 4xx status."),
    "Requests5XX": ("counter", "Replies with a 5xx status."),
    "ts_inference_requests_total": ("counter", "Prediction requests."),
    "ts_inference_latency_microseconds": ("counter", "Time from a whole request to its reply, summed."),
    "ts_queue_latency_microseconds": ("counter", "Time that requests waited for the engine, summed."),
    LATENCY: ("histogram", "Time from a whole request to its reply."),
    BATCH_SIZE: ("histogram", "Samples in a forward pass."),
    PREDICTIONS: ("counter", "Samples by predicted label."),
    TRAINING_SHARE: ("gauge", "Each label's share of the training data."),
    CONFIDENCE: ("histogram", "Each sample's highest probability."),
    VALIDATION_CONFIDENCE: ("gauge", "The mean of the highest probability on held-out data."),
    UNFAMILIAR: ("counter", "Samples that are unlike the training data."),
    UNSURE: ("counter", "Samples for --keep-unsure, by what became of them."),
    COMPARISONS: ("counter", "Samples on which a version on trial was compared with the default, by outcome."),
    TRIAL_SHARE: ("gauge", "The share of requests that a version on trial answers. A shadow has 0."),
    "convserve_queue_depth": ("gauge", "Requests that are waiting or running."),
    "convserve_workers": ("gauge", "Worker processes that are serving."),
    "convserve_model_ready": ("gauge", "1 if the store's default version is the one being served."),
}

Point = tuple[str, str, dict[str, str], float]
"""A family, a suffix such as _bucket, labels and a value. Points that differ only in value add up."""


def render(counts: Mapping[Any, float], statuses: list[Status], only: set[str], own: Sequence[Metric] = ()) -> bytes:
    """The supervisor's `own` metrics join those of the workers that have the same name."""
    points = [(each.name, s.name.removeprefix(each.name), s.labels, s.value) for each in own for s in each.samples]
    totals: defaultdict[tuple[str, str, Any], float] = defaultdict(float)
    for family, suffix, labels, value in [*_points(counts), *_gauges(statuses), *points]:
        totals[family, suffix, tuple(labels.items())] += value
    families = {each.name: Metric(each.name, each.documentation, each.type) for each in own}
    families |= {name: Metric(name, text, kind) for name, (kind, text) in FAMILIES.items()}
    for (family, suffix, labels), value in totals.items():
        families[family].add_sample(family + suffix, dict(labels), value)
    wanted = [metric for name, metric in families.items() if name in only]
    # The library's other writer would add _total to TorchServe's counters. This one's text is valid in both formats.
    return cast(bytes, cast(Any, generate_latest)(SimpleNamespace(collect=lambda: wanted)))


def _gauges(statuses: list[Status]) -> Iterator[Point]:
    yield "convserve_queue_depth", "", {}, sum(status.queued for status in statuses)
    yield "convserve_workers", "", {}, len(statuses)
    for name in {name for status in statuses for name in [*status.served, *status.problems] if name}:
        yield "convserve_model_ready", "", {"model_name": name}, all(name not in status.problems for status in statuses)
    for (name, version), share in {key: share for status in statuses for key, share in status.trials.items()}.items():
        yield TRIAL_SHARE, "", {"model_name": name, "model_version": version}, share


def _points(counts: Mapping[Any, float]) -> Iterator[Point]:
    host = socket.gethostname()
    for digit in (2, 4, 5):
        replies = sum(counts.get(("replies", status), 0) for status in range(100 * digit, 100 * digit + 100))
        yield f"Requests{digit}XX", "", {"Level": "Host", "Hostname": host}, replies
    for key, value in counts.items():
        if key[0] == "replies":
            continue
        kind, (name, version), version_in_url, detail = key
        ours = {"model_name": name, "model_version": version}
        theirs = {"model_name": name, "model_version": version_in_url or "default", "hostname": host}
        if kind == "requests":
            yield "ts_inference_requests_total", "", theirs, value
            yield from _buckets(LATENCY, ours, LATENCY_BUCKETS, (*LATENCY_BUCKETS, float("inf"))[detail], value)
        elif kind == "seconds":
            yield "ts_inference_latency_microseconds", "", theirs, value * 1e6
            yield LATENCY, "_sum", ours, value
        elif kind == "waited":
            yield "ts_queue_latency_microseconds", "", theirs, value * 1e6
        elif kind == "batches":
            yield from _buckets(BATCH_SIZE, ours, BATCH_BUCKETS, detail, value)
            yield BATCH_SIZE, "_sum", ours, detail * value
        else:
            yield from _about_answers(kind, ours, detail, value, counts.get(("loads", (name, version), None, None), 1))


def _about_answers(kind: str, model: dict[str, str], detail: Any, value: float, loads: float) -> Iterator[Point]:
    match kind:
        case "label":
            yield PREDICTIONS, "", model | {"label": detail}, value
        case "training share":
            yield TRAINING_SHARE, "", model | {"label": detail}, value / loads
        case "confident":
            yield from _buckets(CONFIDENCE, model, CONFIDENCE_BUCKETS, (*CONFIDENCE_BUCKETS, 1)[detail], value)
        case "confidence":
            yield CONFIDENCE, "_sum", model, value
        case "validation confidence":
            yield VALIDATION_CONFIDENCE, "", model, value / loads
        case "unfamiliar":
            yield UNFAMILIAR, "", model, value
        case "unsure":
            yield UNSURE, "", model | {"outcome": detail}, value
        case "compared":
            yield COMPARISONS, "", model | {"outcome": detail}, value


def _buckets(family: str, labels: dict[str, str], bounds: tuple[float, ...], seen: float, times: float) -> list[Point]:
    buckets = [(family, "_bucket", labels | {"le": str(bound)}, times if seen <= bound else 0) for bound in bounds]
    return [*buckets, (family, "_bucket", labels | {"le": "+Inf"}, times), (family, "_count", labels, times)]
