import importlib
import shlex
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import active_children, get_context
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from convserve import samples
from convserve.auth import API_KEY, key_from
from convserve.server.settings import Settings
from convserve.server.workers import supervisor
from convserve.store.versions import Store

SAMPLES = Path(samples.__file__).parent
DATA = {"digits": SAMPLES, "motion": SAMPLES / "BasicMotions_TRAIN.ts"}
# The runs are short, so that the demo soon serves.
OPTIONS: dict[str, dict[str, object]] = {
    "digits": {"arch": "lenet", "handwriting": True, "epochs": 10},
    "motion": {"epochs": 150},
}
EXAMPLES = {"digits": SAMPLES / "seven.png", "motion": SAMPLES / "walking.json"}


def demo(*, serve: bool = True, settings: Annotated[Settings | None, Parameter(name="*")] = None) -> None:
    """Train the sample models that are missing, then serve.

    Args:
        serve: With --no-serve, stop after training.
    """
    signal.signal(signal.SIGTERM, _stop)  # As PID 1, a process ignores a signal for which it has no handler.
    settings = settings or Settings()
    if serve:
        settings.check()
    if missing := [name for name in DATA if not Store(settings.store).versions(name)]:
        # In a process of its own, so that the server does not keep torch in memory.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(_train, missing, settings).result()
    if not serve:
        return
    key = ' -H "Authorization: Bearer $CONVSERVE_API_KEY"' if key_from(API_KEY) else ""
    lines = [
        f"  curl{key} {settings.url}/predictions/{name} -T {shlex.quote(str(file))}" for name, file in EXAMPLES.items()
    ]
    supervisor.run(settings, greeting="\n".join(["Try, in another terminal:", *lines]))


def _stop(number: int, _: object) -> None:
    for child in active_children():
        child.terminate()
    sys.exit(128 + number)


def _train(names: list[str], settings: Settings) -> None:
    train = importlib.import_module("convserve.training").train
    for name in names:
        print(f"Training the sample model {name}.", flush=True)
        train(DATA[name], name, store=settings.store, device=settings.device, examples=True, **OPTIONS[name])
