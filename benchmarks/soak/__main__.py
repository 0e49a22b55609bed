"""The built-in server under load and faults, on loopback. Exits with 1 if a check fails.

    python -m benchmarks.soak [--requests 1000000] [--only CHECK ...]

Needs Linux, wrk and the bench extra.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import uvloop

import convserve
from convserve.store.versions import Store

from .changes import kill, sigterm, swaps
from .pressure import limits, many, memory, neighbours, overload, schema, worst
from .rig import SAMPLES

ON_TRAINED_MODELS = swaps, sigterm, kill, memory, neighbours, limits, schema
CHECKS = {check.__name__: check for check in (*ON_TRAINED_MODELS, overload, worst, many)}


def train_models(home):
    where = {"store": home / "model_store", "runs": home / "runs", "epochs": 1, "quiet": True}
    for seed in (0, 1):
        convserve.training.train(SAMPLES, "digits", arch="lenet", seed=seed, **where)
    convserve.training.train(SAMPLES / "BasicMotions_TRAIN.ts", "motion", **where)
    store = Store(home / "model_store")
    for version in ("digits:2", "motion:1"):  # After one epoch, the gate may have held them back.
        store.promote(store.find(version))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    arguments, failed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as scratch:
        for check in map(CHECKS.get, arguments.only):
            home = Path(scratch, "trained" if check in ON_TRAINED_MODELS else check.__name__)
            if not home.exists():
                home.mkdir()
                if check in ON_TRAINED_MODELS:
                    train_models(home)
            passed, text = uvloop.run(check(home, arguments.requests))
            print("ok  " if passed else "FAIL", text, flush=True)
            failed |= not passed
    sys.exit(failed)


if __name__ == "__main__":
    main()
