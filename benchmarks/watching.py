"""What a shadow, a share and --keep-unsure cost the requests, on loopback.

    python -m benchmarks.watching [--rounds 5] [--seconds 3]

Rounds alternate between the servers, and ratios are taken within a round. Needs Linux, two cores and wrk.
"""

import argparse
import shutil
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from convserve.store.versions import Store

from .servers import PORTS, post, started, wrk
from .workloads import models, payloads, print_table, spread

CASES = {
    "Plain": (None, []),
    "`--shadow`": (0, []),
    "`--share 10%`": (0.1, []),
    "`--keep-unsure`, with every answer unsure": (None, ["--keep-unsure", "kept", "--unsure-below", 1]),
}


def store_with_trial(folder: Path, share: float | None) -> None:
    """The version on trial is a copy, so that it costs what the default does."""
    shutil.copytree(models() / "lenet", folder / "model_store/lenet")
    store = Store(folder / "model_store")
    first = store.open("lenet")
    if share is not None:
        files = {file: first.read(file) for file in first.manifest.files}
        store.start_trial(store.publish("lenet", first.manifest, files, promote=False).bundle, share)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3)
    arguments, bodies, urls = parser.parse_args(), payloads("lenet"), {}
    with ExitStack() as stack:
        for case, (share, flags) in CASES.items():
            folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), next(PORTS)
            store_with_trial(folder, share)
            command = ["-m", "convserve", "serve", "--port", port, "--device", "cpu", *flags]
            stack.enter_context(started(command, folder))
            urls[case] = f"http://127.0.0.1:{port}/predictions/lenet"
            post(urls[case], (bodies / "0").read_bytes(), {})
        rates, latencies = defaultdict(list), defaultdict(list)
        for _ in range(arguments.rounds):
            for case, url in urls.items():
                rates[case].append(wrk(url, bodies, {}, 64, arguments.seconds)["per_second"])
                latencies[case].append(wrk(url, bodies, {}, 1, arguments.seconds)["median_ms"])
    shares = {case: [ours / plain for ours, plain in zip(rates[case], rates["Plain"], strict=True)] for case in CASES}
    rows = [[case, spread(rates[case], 0), spread(shares[case], 2), spread(latencies[case], 3)] for case in CASES]
    print_table("Classic LeNet on one core", ["", "Requests a second", "Of plain", "Median ms, one client"], rows)


if __name__ == "__main__":
    main()
