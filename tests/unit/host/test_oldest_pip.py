"""A new virtual environment keeps its own pip if kiln allows that, so the oldest one must work."""

import re
import subprocess
import sys

import pytest
from indices import sha
from support import ROOT, kiln_json, make_wheel

pytestmark = pytest.mark.installers


def test_it_rehearses_a_wheel_that_requires_a_newer_python_than_kilns(tmp_path):
    (oldest,) = re.findall(r'"pip>=([\d.]+)[,"]', (ROOT / "pyproject.toml").read_text())
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "--target", tmp_path / "site", f"pip=={oldest}"], check=True)
    newer = sys.version_info.minor + 1
    name = f"motor-1.0-cp3{newer}-cp3{newer}-manylinux_2_28_x86_64.whl"
    make_wheel(tmp_path / "wheels" / name, {"motor.py": ""}, python=f">=3.{newer}")
    options = ["--to", tmp_path / "index", "--variant=cpu", f"--commit={sha(1)}"]
    env = {"PYTHONPATH": str(tmp_path / "site")}
    assert kiln_json("publish", "wheels", tmp_path / "wheels", *options, env=env)["rehearsed"]
