import re
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

pytestmark = pytest.mark.filterwarnings("ignore:::kubernetes_validate", "ignore:::jsonschema")
ROOT = Path(__file__).parent.parent


def test_the_manifests_match_kubernetes_schemas():
    for name in yaml.safe_load((ROOT / "deploy/kustomization.yaml").read_text())["resources"]:
        manifest = yaml.safe_load((ROOT / "deploy" / name).read_text())
        kubernetes_validate.validate(manifest, "1.32", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest | {"spec": manifest["spec"] | {"typo": 1}}, "1.32", strict=True)


def test_compose_builds_real_targets_and_publishes_on_loopback():
    stages = re.findall(r"(?m)^FROM \S+ AS (\S+)", (ROOT / "Dockerfile").read_text())
    for service in yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"].values():
        assert "image" in service or service["build"]["target"] in stages
        mounted = [volume.partition(":")[0] for volume in service.get("volumes", []) if volume.startswith("./")]
        assert all((ROOT / path).exists() for path in mounted)
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))


def test_the_health_check(server):
    command = [sys.executable, "-m", "convserve.server.healthcheck"]
    env = {"CONVSERVE_PORT": str(server.port)}
    assert [subprocess.run(command + path, env=env).returncode for path in ([], ["/nope"])] == [0, 1]


def test_kserves_runtime_has_real_flags_and_a_valid_container(cli, monkeypatch):
    runtime, service = yaml.safe_load_all((ROOT / "deploy/kserve.yaml").read_text())
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}}
    kubernetes_validate.validate(pod | {"spec": {"containers": runtime["spec"]["containers"]}}, "1.32", strict=True)
    [model_format], [container] = runtime["spec"]["supportedModelFormats"], runtime["spec"]["containers"]
    assert service["spec"]["predictor"]["model"]["modelFormat"]["name"] == model_format["name"]
    served = []
    monkeypatch.setattr("convserve.server.workers.supervisor.run", served.append)
    assert cli(*container["args"])[0] == 0
    assert (served[0].store, served[0].port) == ("/mnt/models", container["readinessProbe"]["httpGet"]["port"])
