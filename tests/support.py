"""Helpers that tests share."""

import csv
import io
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import requests
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from convserve import samples
from convserve.answers import nested
from convserve.limits import Limits
from convserve.predictor import Predictor
from convserve.preprocessing import preprocessor_for
from convserve.reading.options import ReadOptions
from convserve.reading.sources import read
from convserve.store.contract import ImageContract, SignalContract
from convserve.store.versions import Store

SAMPLES = Path(samples.__file__).parent
SEVEN = SAMPLES / "seven.png"
WALKING = SAMPLES / "walking.json"
CONVSERVE = [sys.executable, "-m", "convserve"]
GREY = ImageContract(shape=(1, 28, 28))
COLOUR = ImageContract(shape=(3, 12, 20), background="white")
SIGNAL = SignalContract(shape=(3, 8))


def tensor(payload, contract, limits=None, labels=()):
    """What a request becomes on the way to a model with this contract, nested as its reply would be."""
    path = Predictor.__new__(Predictor)  # It has no engine.
    path.limits, path.preprocessor = limits or Limits(), preprocessor_for(contract)
    path.options = ReadOptions.for_model(contract, labels, limits=path.limits, is_request=True)
    [items] = path.prepare([path.read(payload)])
    if isinstance(items, Exception):
        raise items
    return nested(items, [item.error or item.value for item in items])


def samples_in(value):
    if isinstance(value, list):
        return [sample for part in value for sample in samples_in(part)]
    return [] if isinstance(value, Exception) else [value]


def prepared(source, contract, labels=(), **options):
    items = read(source, ReadOptions.for_model(contract, labels, **options))
    return [item for chunk in preprocessor_for(contract).stream(items) for item in chunk]


def sample_digits():
    return list(read(SAMPLES, ReadOptions(labelled=True, split="train")))


def encoded(image, format="PNG", **options):
    stream = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(stream, format, **options)
    return stream.getvalue()


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def best(answer):
    return next(iter(answer))


def assert_same(answer, expected):
    assert best(answer) == best(expected)
    for label in answer.keys() | expected.keys():
        # Labels that tie for fifth place may swap.
        got, wanted = (ranking.get(label, min(ranking.values())) for ranking in (answer, expected))
        assert got == pytest.approx(wanted, abs=1e-4)


def republish(store, name="motion"):
    bundle = Store(store).open(name, "1")
    files = {file: bundle.read(file) for file in bundle.manifest.files}
    return Store(store).publish(name, bundle.manifest, files).bundle


def require(program):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


def free_ports(count=3):
    """The first of several free ports in a row, below the range that clients draw from."""
    for port in np.random.default_rng().integers(12000, 30000, 100).tolist():
        try:
            with ExitStack() as held:
                for offset in range(count):
                    held.enter_context(socket.create_server(("127.0.0.1", port + offset)))
            return port
        except OSError:
            continue
    raise RuntimeError("no free ports")


def metrics_of(server, metric, by, model, **labels):
    """A model's values of one metric, by one of its labels."""
    text, wanted = requests.get(f"http://127.0.0.1:{server.port + 2}/metrics").text, labels | {"model_name": model}
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {s.labels[by]: s.value for s in samples if s.name == metric and wanted.items() <= s.labels.items()}


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


@contextmanager
def started(*arguments, **env):
    """Python with these arguments. It and its descendants are ended afterwards."""
    with subprocess.Popen([sys.executable, *map(str, arguments)], env=os.environ | env) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()


@contextmanager
def running(*arguments, program=CONVSERVE, env=None, ready="Ctrl-C stops", **options):
    """A convserve server on a port of its own."""
    port = free_ports()
    with tempfile.NamedTemporaryFile() as log:
        command = [*program, *map(str, arguments), "--port", str(port)]
        with subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}), **options) as process:
            try:
                output = Path(log.name).read_text
                eventually(lambda: ready in output() or process.poll() is not None, 240)
                assert process.poll() is None, output()
                yield SimpleNamespace(url=f"http://127.0.0.1:{port}", port=port, process=process, output=output)
            finally:
                process.terminate()
