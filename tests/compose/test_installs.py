"""fedward as a user installs it, away from the checkout."""

import json
import re
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from engine import ROOT, docker, run

from harness import SMALL_MS, summary


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_demo(source, tmp_path):
    """The libraries are borrowed, to save gigabytes. The image shows that the declared ones are enough."""
    run(sys.executable, "-m", "venv", "--without-pip", venv := tmp_path / "venv")
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-deps", requirement)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    found = run(venv / "bin/python", "-c", "import fedward; print(fedward.__file__)", cwd=tmp_path)
    assert Path(found.strip()).is_relative_to(venv)
    small = [f"--set={setting}" for setting in SMALL_MS]
    run(venv / "bin/fedward", "demo", "ms", "--out", "out", "--patients=150", *small, cwd=tmp_path)
    assert summary(tmp_path / "out")["sites"] == 10


def test_a_sites_install_has_nothing_that_only_an_extra_needs(image):
    def names(requirements):
        return {re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-") for requirement in requirements}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = names(each for extra in project["optional-dependencies"].values() for each in extra)
    listed = docker("run", "--rm", "--network=none", image, "python", "-m", "pip", "list", "--format=json")
    installed = names(package["name"] for package in json.loads(listed))
    assert names(project["dependencies"]) <= installed
    assert not installed & ((extras | {"xgboost", "captum", "imbalanced-learn"}) - {project["name"]})
