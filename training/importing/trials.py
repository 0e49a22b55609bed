"""Checks that an imported model, as it will be fed, answers to what it is shown."""

from pathlib import Path

import numpy as np
from PIL import Image

from convserve import samples
from convserve.engines import LOGITS
from convserve.errors import InputError
from convserve.items import Array
from convserve.reports.evaluation import Evaluation

from .conversion import Converted
from .feed import Feed
from .preparation import Preparation, as_flags

PICTURES = [*sorted(Path(__file__).with_name("pictures").glob("*.jpg")), Path(samples.__file__).with_name("seven.png")]
AMPLITUDES = (0.1, 1, 10, 100)  # in deviations, since --std is optional for a signal
LEAST_MOVEMENT = 1e-5
FAR = 20  # Ranges of pixels that differ by this factor are in different units.
# Fed 255 times too little, trained networks move a logit by about 0.1, where they should move it by 3 or more.
# Untrained ones move little too, but by a larger share of the distance between their classes.
FAINT, FAINT_SHARE = 0.5, 0.1
SATURATED, ABSURD = 60, 1000  # distances between logits, where trained networks have about 20
AS_BYTES, AS_FRACTIONS = as_flags([0], [1 / 255]), as_flags([0], [1])
LEAST_GAIN_OVER_CHANCE = 0.2
OVERRULE = "If the flags are right, show it on labelled samples with --check DATA."


def trial_inputs(feed: Feed) -> Array:
    """Return real pictures, or waves of several speeds, levels and sizes."""
    channels, *sides = feed.shape
    if len(sides) == 2:
        return np.stack([_picture(path, channels, *sides) for path in PICTURES])
    random, time = np.random.default_rng(0), np.linspace(0, 2 * np.pi, sides[0])
    amplitudes = np.repeat(AMPLITUDES, 3)[:, None, None]
    size = len(amplitudes), channels, 1
    cycles, levels = random.uniform(1, max(2, sides[0] / 4), size), random.uniform(-1, 1, size)
    waves = amplitudes * (levels + np.sin(cycles * time))
    return np.asarray(feed.mean.numpy() + feed.std.numpy() * waves, np.float32)


def check_listens(logits: Array) -> None:
    if np.ptp(_centred(logits), axis=0).max() <= LEAST_MOVEMENT:
        raise InputError(
            "The model gives the same answer to every input that was tried. Check that it was saved with its trained "
            f"weights, and check --mean and --std. {OVERRULE}"
        )


def check_pixel_range(converted: Converted, feed: Feed, stated: Preparation, pictures: Array) -> None:
    mend = _contradiction(converted, feed, stated) or _better_range(converted, feed, pictures)
    if mend:
        black, white = feed.pixel_range()
        raise InputError(f"The flags give the model pixels from {black:.4g} to {white:.4g}, but {mend}. {OVERRULE}")


def _contradiction(converted: Converted, feed: Feed, stated: Preparation) -> str | None:
    if stated.mean and stated.std and not 1 / FAR < float(feed.std.mean()) / np.mean(stated.std) < FAR:
        return f"its own files say {as_flags(stated.mean, stated.std)}"
    (black, white), (gain, offset) = feed.pixel_range(), converted.own_scaling
    is_fed_bytes = white - black > FAR
    loses_contrast = FAR * abs(gain) * (white - black) < max(1, abs(gain * black + offset))
    if loses_contrast and not is_fed_bytes:
        return f"its graph scales pixels from 0 to 255 by itself. Pass {AS_BYTES}"
    normalises_twice = black < -0.1 and np.allclose([gain, offset], [white - black, black], rtol=0.05)
    if normalises_twice or (is_fed_bytes and abs(gain) > 1.5):
        return f"its graph scales pixels from 0 to 1 by itself. Pass {AS_FRACTIONS}"
    return None


def _better_range(converted: Converted, feed: Feed, pictures: Array) -> str | None:
    """A model for one subject may rightly give all these pictures one label, so that alone refuses nothing."""
    logits, (black, white) = converted.logits[-len(pictures) :], feed.pixel_range()
    is_fed_bytes = white - black > FAR
    is_saturated = is_fed_bytes and _width(logits) > SATURATED
    is_faint = not is_fed_bytes and _movement(logits) < min(FAINT, FAINT_SHARE * _width(logits))
    if not (is_faint or is_saturated) or not feed.dtype.is_floating_point:
        return None
    other_range = pictures if is_saturated else pictures * 255
    mended = converted.engine(other_range * feed.std.numpy() + feed.mean.numpy())[LOGITS]
    labels, mended_labels = _labels_given(logits), _labels_given(mended)
    tells_apart = labels < mended_labels and mended_labels >= min(logits.shape[1], 2 * labels + 1)
    if _width(mended) > SATURATED or not (tells_apart or _width(logits) > ABSURD):
        return None
    if is_faint:
        return f"it tells pictures apart only from 0 to 255. Pass {AS_BYTES}"
    return f"they swamp it. Pass the mean and deviation that it was trained with, or for none, {AS_FRACTIONS}"


def measure(result: Evaluation, classes: int, data: str | Path) -> dict[str, float]:
    """Return the metrics of a model that is not published yet, if it does clearly better than chance."""
    chance = _chance(result, classes)
    if result.accuracy - chance < LEAST_GAIN_OVER_CHANCE * (1 - chance):
        raise InputError(
            f"On {data} the model is right for {result.accuracy:.1%} of {result.samples:,} samples, where chance gives "
            f"{chance:.1%}, so nothing was published. Check the labels' order, --mean, --std, --bgr and --resize."
        )
    return {"check_accuracy": result.accuracy, "check_samples": result.samples}


def _chance(result: Evaluation, classes: int) -> float:
    """This is the accuracy that the same answers would have if they were dealt out at random."""
    if len(result.totals) == 1:
        return 1 / classes
    agreeing = sum(count * result.totals[predicted] for (_, predicted), count in result.confusion.items())
    return agreeing / result.samples**2


def _picture(path: Path, channels: int, height: int, width: int) -> Array:
    with Image.open(path) as image:
        pixels = np.asarray(image.convert("L" if channels == 1 else "RGB").resize((width, height)), np.float32)
    return np.atleast_3d(pixels / 255).transpose(2, 0, 1)


def _centred(logits: Array) -> Array:
    centred: Array = logits - logits.mean(axis=1, keepdims=True)
    return centred


def _labels_given(logits: Array) -> int:
    return len(set(logits.argmax(axis=1).tolist()))


def _width(logits: Array) -> float:
    """How far apart the classes lie for a typical picture."""
    return float(np.median(np.ptp(logits, axis=1)))


def _movement(logits: Array) -> float:
    """How far a typical class moves from picture to picture."""
    return float(np.median(np.ptp(_centred(logits), axis=0)))
