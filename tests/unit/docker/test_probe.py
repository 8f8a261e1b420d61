"""docker/probe.py, on packages that are installed in a folder."""

import os
import subprocess
import sys
import zipfile

import pytest
from support import ROOT, make_wheel

PACKAGES = {
    "good": "import builtins; builtins.loaded = True",
    "leaning": "loaded",
    "broken": "raise ImportError('libgone.so.1 is missing')",
    "driven": "raise OSError('libcuda.so.1: cannot open shared object file')",
    "wrapped": "raise ImportError('initialization failed') from RuntimeError('too new\\na Python')",
    "handling": "try: import gone\nexcept ImportError: raise OSError('install it again')",
    "crashing": "import os; os.kill(os.getpid(), 9)",
}


@pytest.fixture
def probe(tmp_path):
    for name, code in PACKAGES.items():
        files = {f"{name}/__init__.py": code, "examples/__init__.py": "1 / 0"}
        with zipfile.ZipFile(make_wheel(tmp_path / f"{name}-1-py3-none-any.whl", files)) as wheel:
            wheel.extractall(tmp_path / "site")

    def run(*arguments):
        command = [sys.executable, ROOT / "docker/probe.py", *arguments]
        env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout.splitlines()

    return run


def test_a_wheel_is_imported_by_its_own_name(probe):
    assert probe("/in/good-1-py3-none-any.whl") == (0, ["imported good"])


def test_an_engine_that_only_lacks_the_driver_passes_unless_its_module_is_named(probe):
    code, lines = probe("/in/driven-1-py3-none-any.whl")
    assert (code, lines[-1]) == (0, "kiln-warning driven does not import without NVIDIA's driver")
    assert probe("--module=driven")[0] == probe("/in/broken-1-py3-none-any.whl")[0] == 1


def test_an_earlier_import_does_not_help_a_later_one(probe):
    code, lines = probe("--module=good", "--module=leaning")
    assert code == 1
    assert lines[-2:] == ["NameError: name 'loaded' is not defined", "kiln-failed leaning"]


def test_an_optional_wheel_that_fails_is_reported_with_its_cause(probe):
    code, lines = probe(*(f"--optional={name}-1.whl" for name in ("broken", "crashing", "good")))
    assert code == 0
    assert [line for line in lines if line.startswith(("kiln-", "imported"))] == [
        "kiln-warning broken does not import: ImportError: libgone.so.1 is missing",
        "kiln-warning crashing does not import: it was ended by a signal: Killed",
        "imported good",
    ]


def test_the_exception_behind_a_failed_import_is_named(probe):
    lines = probe("--optional=wrapped-1.whl", "--optional=handling-1.whl")[1]
    assert [line.partition("import: ")[2] for line in lines if line.startswith("kiln-")] == [
        "ImportError: initialization failed, caused by RuntimeError: too new a Python",
        "OSError: install it again, caused by ModuleNotFoundError: No module named 'gone'",
    ]
