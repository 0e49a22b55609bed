"""The product as a newcomer gets it: a wheel, installed outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
import requests
from support import SEVEN, best, require, running

ROOT = Path(__file__).parent.parent


def test_every_source_file_goes_into_the_wheel():
    """An editable install finds a folder or a file that pyproject.toml leaves out, so no other test would miss it."""
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    folders, files = {}, set()
    for package, folder in setup["package-dir"].items():
        files |= {file for file in (ROOT / folder).rglob("[!.]*.*") if "__pycache__" not in file.parts}
        for module in (ROOT / folder).rglob("*.py"):
            folders[".".join([package, *module.parent.relative_to(ROOT / folder).parts])] = module.parent
    assert sorted(setup["packages"]) == sorted(folders)
    for package, patterns in setup["package-data"].items():
        files -= {file for pattern in patterns for file in folders[package].glob(pattern)}
    assert not [file for file in files if file.suffix != ".py"]


@pytest.fixture(scope="module")
def base_install(tmp_path_factory):
    home = tmp_path_factory.mktemp("install")
    ignore = shutil.ignore_patterns(".*", "model_store", "runs", "build", "*.egg-info")
    venv.create(home / "env", with_pip=False)
    source = shutil.copytree(ROOT, home / "source", ignore=ignore)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", home, source], check=True, capture_output=True)
    install = ["--python", home / "env/bin/python", "install", "--no-compile", *home.glob("*.whl")]
    subprocess.run([*pip, *install], check=True, capture_output=True)
    return home


def test_the_base_install_serves_without_torch(base_install, store):
    program = [base_install / "env/bin/convserve"]
    assert not list(base_install.glob("env/lib/*/site-packages/torch"))
    with running("serve", "--store", store, program=program, cwd=base_install) as server:
        assert best(requests.post(f"{server.url}/predictions/digits", SEVEN.read_bytes()).json()) == "7"
    (base_install / "home").mkdir()
    scoring = [*program, "score", "digits", SEVEN, "--output", "scores.csv", "--store", store]
    subprocess.run(scoring, check=True, cwd=base_install, env={"HOME": base_install / "home"})
    assert not list((base_install / "home").iterdir())  # where ONNX Runtime's telemetry would keep its device id
    for arguments in (["train", store, "--name", "m"], ["demo", "--port", str(server.port)]):
        refusal = subprocess.run([*program, *arguments], capture_output=True, text=True, cwd=base_install)
        assert "'train' extra" in refusal.stderr and "Traceback" not in refusal.stderr


def test_the_demos_curl_lines_work_as_pasted(base_install, own_store, tmp_path):
    require("curl")
    shutil.rmtree(own_store / "motion")
    borrowed = {"PYTHONPATH": sysconfig.get_path("purelib")}  # torch, without installing it again
    program = [base_install / "env/bin/convserve"]
    with running(
        "demo", "--store", own_store, program=program, env=borrowed, cwd=tmp_path, ready="walking.json"
    ) as demo:
        assert "sample model motion" in demo.output() and "sample model digits" not in demo.output()
        lines = [line for line in demo.output().splitlines() if line.startswith("  curl")]
        answers = [json.loads(subprocess.run(line, shell=True, capture_output=True).stdout) for line in lines]
    assert list(map(best, answers)) == ["7", "Walking"] and str(base_install) in lines[0]
