import shutil

import numpy as np
import pytest
import soundfile
from convserve.training import train
from PIL import Image
from support import running

from convserve.store.versions import Store


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder of low and high tones, and one of pictures with a red or a green square on orange and blue."""
    home, random = tmp_path_factory.mktemp("pages"), np.random.default_rng(0)
    for label, hertz in [("low", 500), ("high", 3000)]:
        (home / "tones" / label).mkdir(parents=True)
        for take in range(10):
            tone = 0.3 * np.sin(2 * np.pi * hertz * np.arange(2000) / 8000) + random.normal(0, 0.01, 2000)
            soundfile.write(home / f"tones/{label}/{take}.wav", tone, 8000)
    for label, colour in [("red", (250, 0, 0)), ("green", (0, 250, 0))]:
        (home / "squares" / label).mkdir(parents=True)
        for take in range(16):
            pixels = np.full((28, 28, 3), (230, 100, 0)) + random.integers(0, 20, (28, 28, 3))
            pixels[14:], pixels[8:20, 8:20] = (0, 140, 255), colour
            Image.fromarray(pixels.astype(np.uint8)).save(home / f"squares/{label}/{take}.png")
    return home


@pytest.fixture(scope="session")
def gallery(store, files):
    """A server with every kind of model. Version 2 of digits and of shakes has other labels, and is not the default."""
    own = Store(shutil.copytree(store, files / "store"))
    for name, arch in [("tones", "linear"), ("squares", "lenet")]:
        train(files / name, name, arch=arch, epochs=30, store=files / "store", runs=files / "runs", quiet=True)
    calm = np.random.default_rng(0).normal(0, 0.1, (3000, 3))
    np.savetxt(files / "calm.csv", calm, "%.4f", ",", header="x,y,z", comments="")
    train(
        files / "calm.csv", "vigil", one_class=True, window=30, store=files / "store", runs=files / "runs", quiet=True
    )
    marked = tuple(f"<b id=injected>{digit}</b>" for digit in range(10))
    for name, labels in [("digits", marked), ("shakes", ("rest", "tremble"))]:
        bundle = own.open(name, "1")
        own.promote(bundle)
        contents = {file: bundle.read(file) for file in bundle.manifest.files}
        own.publish(name, bundle.manifest.model_copy(update={"labels": labels}), contents)
    with running("serve", "--store", files / "store", "--workers", 1, "--no-auth") as server:
        yield server


@pytest.fixture(scope="session")
def faulty_log(log_text):
    """610 rows at 50 Hz that rest and shake in turns of 150. Row 400 lacks a value, and ten rows fill no window."""
    lines = log_text(610).splitlines()
    time, _, *others = lines[401].split(",")
    lines[401] = ",".join([time, "NaN", *others])
    return "\n".join(lines) + "\n"
