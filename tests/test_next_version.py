"""The loop of docs/next-version.md, and its alerts and dashboard in a real Prometheus."""

import base64
import json
import re
import shlex
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import requests
import yaml
from convserve.training import train
from support import encoded, eventually, free_ports, metrics_of, require, running

import convserve
from convserve import drift
from convserve.store.versions import Store

ROOT = Path(__file__).parent.parent
MONITORING = ROOT / "deploy/monitoring"
ALERTS = {
    "confidence": "ConvserveConfidenceFell",
    "unfamiliar share": "ConvserveUnfamiliarInput",
    "label mix": "ConvserveLabelMixMoved",
}


def commands():
    blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", (ROOT / "docs/next-version.md").read_text())
    return [shlex.split(line, comments=True) for line in "".join(blocks).splitlines()]


def parts(seed, count, is_dark=False):
    """Labels and pictures. Under the new lighting, a bright scratch on grey has become a dark one on white."""
    random = np.random.default_rng(seed)
    for index in range(count):
        pixels = random.normal(80, 12, (16, 16))
        if is_scratched := index % 2:
            pixels[random.integers(2, 14), 2:14] += 110
        pixels = 300 - pixels if is_dark else pixels
        yield ("good", "scratched")[is_scratched], encoded(pixels.clip(0, 255).astype(np.uint8))


def write(folder, labelled):
    for index, (label, picture) in enumerate(labelled):
        (folder / label).mkdir(parents=True, exist_ok=True)
        (folder / label / f"{index}.png").write_bytes(picture)


def send(server, model, labelled):
    pictures = [base64.b64encode(picture).decode() for _, picture in labelled]
    reply = requests.post(f"{server.url}/predictions/{model}", json=pictures)
    assert reply.ok, reply.text
    return reply.headers["x-model-version"], [next(iter(answer)) for answer in reply.json()]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("loop")
    write(home / "parts", parts(0, 300))
    assert commands()[0] == ["convserve", "train", "parts/", "--name", "parts"]
    train(home / "parts", "parts", epochs=8, store=home / "model_store", runs=home / "runs", quiet=True)
    shelf = Store(home / "model_store")
    first = shelf.open("parts")
    for name in ("steady", "shifted", "skewed"):
        shelf.publish(name, first.manifest, {file: first.read(file) for file in first.manifest.files})
    return home


@pytest.fixture(scope="module")
def serving(home):
    with running(*commands()[1][1:], "--workers", 1, cwd=home) as server:
        yield server


def test_from_the_first_model_to_its_replacement(home, serving, cli, monkeypatch):
    monkeypatch.chdir(home)
    _, _, score, move, retrain, shadow, share, models, promote = commands()

    def run(words):
        status, out, errors = cli(*words[1:])
        assert status == 0, errors
        return out

    today, truth = list(parts(1, 200, is_dark=True)), [label for label, _ in parts(2, 60)]
    write(home / "today", today), write(home / "checked", [*parts(2, 60), *parts(3, 60, is_dark=True)])
    assert send(serving, "parts", parts(2, 60)) == ("1", truth)
    assert send(serving, "parts", parts(3, 60, is_dark=True))[1] != truth
    assert "has drifted" in run(score)

    send(serving, "parts", today)
    label_of = {picture: label for label, picture in today}
    unreviewed, reviewed = (home / path for path in (move[1].removesuffix("/good/FILE"), Path(move[2]).parent))
    eventually(lambda: sum(file.read_bytes() in label_of for file in unreviewed.glob("*/*")) >= 120)
    for file in unreviewed.glob("*/*"):
        if label := label_of.get(file.read_bytes()):
            file.rename(reviewed / label / file.name)

    told = run([*retrain, "--epochs", 12])
    assert "that nobody has reviewed" in told and "on 120 samples of --test that neither learned from" in told
    assert "It is not the default: promotion was turned off. To switch" in told

    run(shadow)
    eventually(lambda: metrics_of(serving, "convserve_trial_share", "model_version", "parts") == {"2": 0})
    assert send(serving, "parts", parts(3, 60, is_dark=True))[0] == "1"
    eventually(lambda: metrics_of(serving, "convserve_comparisons_total", "outcome", "parts")["disagreed"])
    run(share)
    assert re.search(r"parts:2 +10% ", run(models))
    eventually(lambda: send(serving, "parts", today[:1])[0] == "2")

    run(promote)
    eventually(lambda: not metrics_of(serving, "convserve_trial_share", "model_version", "parts"))
    version, labels = send(serving, "parts", parts(4, 60, is_dark=True))
    assert version == "2" and np.mean(np.array(labels) == truth) > 0.9


@contextmanager
def prometheus(server, folder):
    """It has the shipped files, but looks at this server five times a second, and its alerts do not wait."""
    require("prometheus")
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "200ms", "evaluation_interval": "200ms"}
    [job] = config["scrape_configs"]
    job["static_configs"] = [{"targets": [f"127.0.0.1:{server.port + 2}"]}]
    job["authorization"]["credentials_file"] = "key"
    (folder / "key").touch()
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    (folder / "alerts.yml").write_text((MONITORING / "alerts.yml").read_text().replace("for: 15m", "for: 0s"))
    address = f"127.0.0.1:{free_ports(1)}"

    def query(expression):
        with suppress(requests.ConnectionError):
            reply = requests.get(f"http://{address}/api/v1/query", {"query": expression})
            assert reply.status_code != 400, reply.text
            return reply.json()["data"]["result"] if reply.ok else []
        return []

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", *flags, "--log.level=error"], cwd=folder) as process:
        try:
            yield query
        finally:
            process.kill()


def test_alerts_are_quiet_on_held_out_data_and_fire_on_shifted_data(home, serving, tmp_path):
    inputs = {
        "steady": list(parts(5, 300)),
        "shifted": list(parts(6, 300, is_dark=True)),
        "skewed": [part for part in parts(7, 600) if part[0] == "scratched"],
    }
    expected = {}
    for name, labelled in inputs.items():
        write(tmp_path / name, labelled)
        job = convserve.score(name, tmp_path / name, tmp_path / f"{name}.csv", store=home / "model_store", workers=1)
        expected[name] = job.drift
    assert expected["steady"].signs == [] and expected["skewed"].signs == ["label mix"]
    assert {"confidence", "unfamiliar share"} <= set(expected["shifted"].signs)

    shelf = Store(home / "model_store")
    first = shelf.open("skewed")
    opposite = first.manifest.model_copy(update={"labels": first.manifest.labels[::-1]})
    for name, manifest in [("steady", first.manifest), ("skewed", opposite)]:
        files = {file: first.read(file) for file in manifest.files}
        shelf.start_trial(shelf.publish(name, manifest, files, promote=False).bundle, 0)
    wanted = {(name, ALERTS[sign]) for name, found in expected.items() for sign in found.signs}
    wanted.add(("skewed", "ConvserveTrialDisagrees"))

    with prometheus(serving, tmp_path) as query:

        def firing():
            return {(row["metric"]["model_name"], row["metric"]["alertname"]) for row in query("ALERTS")}

        eventually(lambda: len(query('convserve_comparisons_total{outcome="agreed", model_name!="parts"}')) == 2)
        assert not firing()
        for name, labelled in inputs.items():
            send(serving, name, labelled)
        eventually(lambda: len(query('version:convserve_comparisons:increase1h{model_name!="parts"} >= 300')) == 2)
        eventually(lambda: firing() >= wanted)
        assert {alert for alert in firing() if alert[0] != "parts"} == wanted

        for name, found in expected.items():
            figures = {"confidence:mean": found.confidence, "unfamiliar:ratio": found.unfamiliar}
            for series, value in (figures | {"label_mix_moved:ratio": found.mix_moved}).items():
                [row] = query(f'version:convserve_{series}1h{{model_name="{name}", model_version="1"}}')
                assert float(row["value"][1]) == pytest.approx(value, abs=0.02)

        for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
            for target in panel["targets"]:
                asked = target["expr"].replace("$__rate_interval", "1m")
                eventually(lambda asked=asked: any(query(asked.replace("$model", name)) for name in inputs), 10)


def test_the_rules_have_the_limits_that_score_has():
    [group] = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    limits = {rule["alert"]: re.findall(r" (\d[\d.]*)", rule["expr"]) for rule in group["rules"] if "alert" in rule}
    ours = [[drift.MOST_CONFIDENCE_LOST], [drift.MOST_UNFAMILIAR], [drift.MOST_MIX_MOVED, drift.MIX_NOISE]]
    for alert, values in zip(ALERTS.values(), ours, strict=True):
        assert list(map(float, limits[alert])) == [*values, drift.LEAST_SAMPLES]
