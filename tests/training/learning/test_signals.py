"""Signals get the network that suits them, learn from every recording, and answer alike in every format."""

import numpy as np
import pytest
import torch
from convserve.training import inspect, quantize, train
from convserve.training.data.dataset import gather
from convserve.training.data.signal_augment import Sensor, following_windows, slide, triples_of
from convserve.training.data.split import split
from convserve.training.learning.probes import choose_for_signals
from convserve.training.networks.layers import Spectral, build
from convserve.training.networks.presets import Nature, design
from convserve.training.options import Options
from rich.console import Console
from support import assert_same

import convserve
from convserve.errors import InputError

LABELS = np.arange(120) % 2
STEPS = np.arange(512)


def tones(random):
    """Two close tones in noise, at any phase."""
    cycles = np.where(LABELS, 0.1, 0.11)[:, None] * STEPS + random.random((120, 1))
    return np.sin(2 * np.pi * cycles) + random.normal(0, 0.5, cycles.shape)


def sweeps(random):
    """A tone that rises or falls, so both classes have one spectrum."""
    rising = np.sin(2 * np.pi * (0.05 * STEPS + 0.0003 * STEPS**2 + random.random((120, 1))))
    return np.where(LABELS[:, None], rising, rising[:, ::-1]) + random.normal(0, 0.3, rising.shape)


def bands(random):
    """A narrow band, a thousandth as high as the smooth background whose scale and slope vary."""
    background = (2 + np.sin(STEPS / 90)) * random.normal(1, 0.03, (120, 1)) + random.normal(0, 2e-4, (120, 1)) * STEPS
    band = 0.003 * np.exp(-(((STEPS - 300) / 3) ** 2)) * LABELS[:, None]
    return 100 + background + band + random.normal(0, 2e-4, background.shape)


def bumps(random):
    """A slow bump or dip, anywhere."""
    bump = np.exp(-(((STEPS - random.uniform(50, 450, (120, 1))) / 15) ** 2))
    return np.where(LABELS[:, None], bump, -bump) + random.normal(0, 0.02, bump.shape)


def saved(folder, make, seed=0):
    np.savez(folder / f"{seed}.npz", x=make(np.random.default_rng(seed)), y=LABELS)
    return folder / f"{seed}.npz"


def gathered(path, **flags):
    return gather(path, Options.checked(flags), Console(quiet=True))


@pytest.mark.parametrize(
    ("make", "flags", "arch"),
    [
        (tones, {}, "spectrum"),
        (sweeps, {}, "spectrogram"),
        (bands, {}, "profile"),
        (bumps, {}, "cnn1d"),
        (bands, {"epochs": 3}, "cnn1d"),
        (tones, {"widths": "8,8"}, "cnn1d"),
        (tones, {"epochs": 3}, "spectrogram"),
    ],
)
def test_the_choice_suits_the_signals_and_the_flags(tmp_path, make, flags, arch):
    data = gathered(saved(tmp_path, make))
    assert choose_for_signals(data, split(data, None), Options.checked(flags)).arch == arch


@pytest.mark.parametrize(
    ("make", "flags", "said"),
    [
        (tones, {}, "Chose spectrum"),
        (bands, {}, "Chose profile"),
        (sweeps, {"arch": "spectrogram", "epochs": 12}, "Training spectrogram"),
    ],
)
def test_each_front_end_takes_raw_samples_in_every_format(tmp_path, capsys, make, flags, said):
    test = saved(tmp_path, make, seed=1)
    result = train(saved(tmp_path, make), "m", test=test, store=tmp_path, runs=tmp_path / "runs", **flags)
    assert said in capsys.readouterr().out
    assert result.test.accuracy >= 0.98
    sample = np.load(test)["x"][0]
    for signal in (sample, np.zeros(512), 1e-7 * sample, np.pad(sample[:100], 206)):
        assert_same(*(convserve.load("m", tmp_path, format=name).predict(signal) for name in ("onnx", "torchscript")))
    np.save(tmp_path / "one.npy", sample)
    assert "Predicted 0" in inspect("m", tmp_path / "one.npy", output=tmp_path / "m.png", store=tmp_path)
    if make is sweeps:
        assert quantize("m", test, store=tmp_path).accuracy >= 0.98


def test_the_front_end_is_the_fourier_transform():
    x = torch.randn(3, 2, 300, generator=torch.Generator().manual_seed(0))
    window = torch.hann_window(64)
    power = (torch.fft.rfft(x.unfold(2, 64, 20) * window).abs() / window.norm()).square().mT
    front_end = Spectral(frame=64, hop=20, averaged=1, floor=1e-12, level_share=1).build((2, 300))
    torch.testing.assert_close(front_end(x).exp(), power, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("arch", ["spectrogram", "spectrum"])
@pytest.mark.parametrize("shape", [(1, 64), (3, 101), (1, 1000), (12, 5000), (1, 220_500)])
def test_spectral_networks_take_any_length(arch, shape):
    network = build(design(Options(arch=arch), shape, 3, Nature(rate=44_100))[1], shape)
    assert network(torch.zeros(2, *shape)).isfinite().all()
    assert network.head.in_features < 2100


def test_what_a_network_cannot_do_is_refused():
    with pytest.raises(InputError, match="64 steps or more"):
        design(Options(arch="spectrum"), (1, 40), 2)
    with pytest.raises(InputError, match="--epochs does not apply"):
        design(Options(arch="profile", epochs=3), (1, 40), 2)


def log(folder, header, turned=True):
    """Four people, each with a stretch of two activities."""
    random, lines = np.random.default_rng(0), [f"who,label,{header}"]
    for person in range(4):
        for label, swing in (("calm", 1), ("lively", 3)):
            gravity = np.roll([9.0, 0, 0], person * turned)
            values = gravity + random.normal(0, swing, (1000, 3))
            lines += [f"p{person},{label},{x:.3f},{y:.3f},{z:.3f}" for x, y, z in values]
    (folder / "log.csv").write_text("\n".join(lines))
    return folder / "log.csv"


def test_only_a_sensors_axes_are_turned_and_only_as_far_as_they_vary(tmp_path):
    def sensor(*arguments):
        data = gathered(log(tmp_path, *arguments), window=100, group="who")
        return Sensor(data, np.arange(len(data.items))), triples_of(data)

    worn, triples = sensor("acc_z,acc_y,acc_x")
    assert triples == ((2, 1, 0),)
    assert worn.turn > 5 * sensor("x,y,z", False)[0].turn
    assert sensor("flux,load,heat")[1] == ()


def test_windows_slide_only_within_a_stretch(tmp_path):
    data = gathered(log(tmp_path, "x,y,z"), window=100, stride=60, group="who")
    x, indices = torch.from_numpy(data.samples), np.delete(np.arange(len(data.items)), 5)
    following = following_windows(data, indices)
    assert (following == torch.arange(len(indices))).sum() == 8 + 1  # each stretch's last, and that before the gap
    stretch = torch.cat([x[0], x[1, :, 40:]], 1).unfold(1, 100, 1).transpose(0, 1)
    slid = slide(x[[0] * 20], x[[1] * 20], torch.full((20,), 60))
    starts = [(stretch == window).all(2).all(1).nonzero().item() for window in slid]
    assert len(set(starts)) > 5


def test_no_recording_is_lost_to_validation(tmp_path):
    flags = {"window": 10, "group": "who", "epochs": 3}
    result = train(log(tmp_path, "x,y,z"), "m", store=tmp_path, runs=tmp_path / "runs", quiet=True, **flags)
    manifest = result.publication.bundle.manifest
    assert (manifest.training["samples"], manifest.training["validation_samples"]) == (800, 200)
    assert manifest.layers[0]["kind"] == "magnitudes"
    assert result.validation.accuracy > 0.8


@pytest.mark.parametrize(("cycles", "share"), [((0.08, 0.09), 1 / 4), ((0.47, 0.49), None)])
def test_a_slower_rate_is_allowed_only_if_it_holds_what_the_model_hears(tmp_path, cycles, share):
    random = np.random.default_rng(0)
    x = np.sin(2 * np.pi * (np.where(LABELS, *cycles)[:, None] * STEPS + random.random((120, 1))))
    # A tone that stops short gets ragged ends when it is resampled, which would make it unfamiliar.
    np.savez(tmp_path / "x.npz", x=x * np.hanning(len(STEPS)) + random.normal(0, 1e-4, x.shape), y=LABELS)
    result = train(tmp_path / "x.npz", "m", store=tmp_path, runs=tmp_path / "runs", quiet=True, rate=1000, epochs=30)
    assert result.publication.bundle.manifest.input.lowest_rate_share == share
