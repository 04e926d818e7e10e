"""The files that set the project up agree with each other, and with what is installed."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PROJECT["project"]["optional-dependencies"]
PYTHON = (ROOT / ".python-version").read_text().strip()


def test_every_file_names_the_python_that_runs_the_tests():
    assert f"{sys.version_info.major}.{sys.version_info.minor}" == PYTHON
    assert PROJECT["project"]["requires-python"] == f">={PYTHON}"
    assert PROJECT["tool"]["mypy"]["python_version"] == PYTHON
    assert PROJECT["tool"]["ruff"]["target-version"] == f"py{PYTHON.replace('.', '')}"
    assert f"FROM python:{PYTHON}-slim" in (ROOT / "Dockerfile").read_text()


def test_the_extra_all_has_every_feature_and_the_image_installs_it():
    (everything,) = map(Requirement, EXTRAS["all"])
    assert everything.extras == EXTRAS.keys() - {"all", "dev", "bench"}
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert "/src[all]" in dockerfile
    required = {each.name: each for each in map(Requirement, PROJECT["project"]["dependencies"])}
    pinned = dict(re.findall(r"(torch\w*)==([\d.]+)", dockerfile))
    assert pinned.keys() == {"torch", "torchvision"}
    assert all(number in required[name].specifier for name, number in pinned.items())


def test_the_installed_libraries_meet_the_requirements():
    for line in [*PROJECT["project"]["dependencies"], *EXTRAS["onnx"], *EXTRAS["text"]]:
        requirement = Requirement(line)
        assert version(requirement.name) in requirement.specifier, line


@pytest.fixture
def make(tmp_path):
    """Runs make on a copy of the set-up files, and returns what it would do."""
    for name in ("Makefile", "pyproject.toml", ".python-version", ".ci/find-python"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "PYTHON", "VENV"))
    }

    def run(*arguments):
        options = {"cwd": tmp_path, "env": inherited, "capture_output": True, "text": True}
        return subprocess.run(["make", *arguments], **options)

    return run


def test_make_rebuilds_only_an_environment_of_another_python(make, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / ".venv"], check=True)
    (tmp_path / ".venv" / ".installed").touch()
    assert make("--dry-run", "demo").stdout == ".venv/bin/python train.py\n"
    (tmp_path / ".python-version").write_text("3.99\n")
    assert "-m venv --clear .venv" in make("--dry-run", "demo").stdout

    missing, wrong = make("demo"), make("demo", f"PYTHON={sys.executable}")
    assert missing.returncode == wrong.returncode == 2
    assert "uv python install 3.99" in missing.stderr
    assert "which is not Python 3.99" in wrong.stderr
    assert (tmp_path / ".venv" / ".installed").exists()
