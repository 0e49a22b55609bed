"""A few totals for each model, small enough for the supervisor to tell every worker, in the shape of Triton's."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

Usage = Counter[Any]
"""A key is a model and the kind of count."""
KINDS = ("requests", "seconds", "waited", "failed", "failed seconds", "batches")


def usage_in(counts: Mapping[tuple[Any, ...], float]) -> Usage:
    usage: Any = Counter()
    for key, value in counts.items():
        if key[0] in KINDS:
            kind, model, _, detail = key
            usage[model, kind] += value
            if kind == "batches":
                usage[model, "samples"] += detail * value
    return Counter(usage)


def described(usage: Usage, model: tuple[str, str]) -> dict[str, object]:
    requests, seconds, waited, failed, failed_seconds, batches = (usage[model, kind] for kind in KINDS)
    durations = {
        "success": (requests - failed, seconds - failed_seconds),
        "fail": (failed, failed_seconds),
        "queue": (requests, waited),
        "compute_infer": (requests, seconds - waited),
    }
    return {
        "name": model[0],
        "version": model[1],
        "inference_count": int(usage[model, "samples"]),
        "execution_count": int(batches),
        "inference_stats": {
            name: {"count": int(count), "ns": max(0, int(taken * 1e9))} for name, (count, taken) in durations.items()
        },
    }
