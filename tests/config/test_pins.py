"""The pins, resolved against the wheels that the package index has for each platform.

An install proves too little: the build of torch that is at hand may need less than the one that a user gets.
"""

import os
import subprocess
import sys

import pytest
import yaml

from tests.projects import ROOT

pytestmark = pytest.mark.slow
LINUX, APPLE_SILICON = "x86_64-manylinux_2_28", "aarch64-apple-darwin"


def resolve(platform, *requirements, python="3.11"):
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--python-version", python]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    command += ["--python-platform", platform, *requirements]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("platform", "python"), [(LINUX, "3.11"), (APPLE_SILICON, "3.11"), (APPLE_SILICON, "3.14"), (LINUX, "3.15")]
)
def test_the_constraints_can_be_installed_with_every_extra(platform, python):
    """Without `--only-binary`, a version would pass that has to be compiled for an hour."""
    wheels = [f"--only-binary={name}" for name in ("numpy", "scipy", "contourpy", "pandas", "pyarrow", "tokenizers")]
    pinned = ["pyproject.toml", "--all-extras", "--constraint", "envs/constraints.txt"]
    resolved = resolve(platform, *pinned, *wheels, python=python)
    assert resolved.returncode == 0, resolved.stderr
    assert ("\nnvidia-" in resolved.stdout) == (platform == LINUX)


@pytest.mark.parametrize("platform", [LINUX, APPLE_SILICON])
@pytest.mark.parametrize("name", ["snakelm", "extras"])
def test_the_conda_environments_can_be_installed(tmp_path, platform, name):
    packages = yaml.safe_load((ROOT / "envs" / f"{name}.yaml").read_text())["dependencies"][-1]["pip"]
    (tmp_path / "requirements.txt").write_text("\n".join(packages))
    resolved = resolve(platform, tmp_path / "requirements.txt")
    assert resolved.returncode == 0, resolved.stderr


def test_a_pin_that_only_the_cpu_build_of_torch_allows_is_found(tmp_path):
    (tmp_path / "requirements.txt").write_text("torch==2.13.0\ntriton==3.9.0\n")
    assert "triton" in resolve(LINUX, tmp_path / "requirements.txt").stderr
