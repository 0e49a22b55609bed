"""One scoring job's CPU seconds, as JSON: python -m benchmarks.driver_share STORE MODEL INPUT OUTPUT [ray]

The driver is all that cannot be spread over a cluster: the command's own process and, on Ray, the task that cuts the
input. Imports and Ray's own start come before the count, since they do not grow with the job. The actors' start counts
among all processes. Ray Data polls in the driver for as long as a job lasts, so a busy machine overstates the share.
"""

import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil

from convserve import samples
from convserve.scoring.job import score
from convserve.scoring.ray_session import ray_session


def machine_seconds() -> float:
    """Ray's actors are counted among nobody's children once they end, so nothing else may run on the machine."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def measured(job) -> dict[str, float]:
    everyone, driver = machine_seconds(), time.process_time()
    job()
    return {"driver": time.process_time() - driver, "all": machine_seconds() - everyone}


def on_ray(job, first_job, scratch: Path) -> dict[str, float]:
    with ray_session("local"):
        from convserve.scoring import cluster

        class TimedChunks(cluster._Chunks):
            def _blocks(self):
                start = time.process_time()
                yield from super()._blocks()
                (scratch / "seconds").write_text(str(time.process_time() - start))

        with patch.object(cluster, "_Chunks", TimedChunks):
            first_job(ray="auto")  # Ray Data imports much, and starts its helpers, in its first job.
            seconds = measured(partial(job, ray="auto"))
    return seconds | {"driver": seconds["driver"] + float((scratch / "seconds").read_text())}


if __name__ == "__main__":
    store, model, source, output, *ray = sys.argv[1:]
    scoring = partial(score, output=output, store=store, overwrite=True, device="cpu", quiet=True)
    job, first_job = (
        partial(scoring, model, source),
        partial(scoring, "lenet", Path(samples.__file__).with_name("seven.png")),
    )
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(on_ray(job, first_job, Path(scratch)) if ray else measured(job)))
