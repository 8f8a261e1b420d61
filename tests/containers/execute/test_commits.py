"""A commit that edits only Python runs no build, unless the build uses the version from git."""

import json
import zipfile

import pytest
from support import commit, git

MODULE = """
#include <Python.h>
int major = MAJOR;
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C"};
PyMODINIT_FUNC PyInit__C(void) { return PyModule_Create(&module); }
"""
PROJECT = '[project]\nname = "eng"\ndynamic = ["version"]\n'
SCM = f"""
[build-system]
requires = ["setuptools", "setuptools-scm>=8"]
build-backend = "setuptools.build_meta"
{PROJECT}
[tool.setuptools_scm]
version_file = "eng/_version.py"
"""
HATCH = f"""
[build-system]
requires = ["hatchling", "hatch-vcs"]
build-backend = "hatchling.build"
{PROJECT}
[tool.hatch.version]
source = "vcs"
[tool.hatch.build.hooks.vcs]
version-file = "eng/_version.py"
"""
SKBUILD = f"""
[build-system]
requires = ["scikit-build-core", "setuptools-scm>=8"]
build-backend = "scikit_build_core.build"
{PROJECT}
[tool.scikit-build]
metadata.version.provider = "scikit_build_core.metadata.setuptools_scm"
[tool.setuptools_scm]
version_file = "eng/_version.py"
"""
CMAKE = "cmake_minimum_required(VERSION 3.25)\nproject(eng NONE)\n"
SETUP = """
import os, subprocess
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

class Build(build_ext):
    def run(self):
        subprocess.run(["true"], env={{**os.environ}})
        self.define = [("MAJOR", str({major}).split(".")[0] + " + 0x51515100")]
        super().run()

setup(packages=["eng"], ext_modules=[Extension("eng._C", ["m.c"])], cmdclass={{"build_ext": Build}})
"""
HOOK = """
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

class Hook(BuildHookInterface):
    def initialize(self, version, build_data):
        with open("eng/major", "wb") as file:
            file.write(bytes([int(self.metadata.version.split(".")[0]) % 99]) + b"QQQ")
"""
# With -S, Python loads no hook. No verbatim file is packed, as it would count as read.
UNWATCHED = """
export PYTHONPATH="$(python -c 'import site; print(*site.getsitepackages(), sep=":")')"
sed -i 's/packages=."eng"./packages=[]/' setup.py
python -S setup.py bdist_wheel --dist-dir "$KILN_OUT"
"""
IN_FILE = "grep -h ^__version__.= eng/_version.py build/*/eng/_version.py | head -1 | cut -d\\' -f2"


def native(major):
    return {"pyproject.toml": SCM, "setup.py": SETUP.format(major=major), "m.c": MODULE}


def two_commits(folder, build, files, tag):
    """Builds the tag v3.0 and then a commit that edits Python. Returns the second build."""
    engine = {"source": {"path": ".", "verbatim": "/eng/*.py"}}
    engine |= {"build": "sh build.sh"} if "build.sh" in files else {}
    stack = {"name": "case", "variants": {"cpu": {"toolchain": "debian-cpu"}}, "engine": engine}
    python = {"eng/__init__.py": "", "eng/serve.py": "X = 1\n"}
    commit(folder, {"kiln.yaml": json.dumps(stack), ".gitignore": "kiln.lock\n", **python, **files})
    git(folder, "tag", "v3.0")
    build(folder, "bake", "--target=wheels")
    commit(folder, {"eng/serve.py": "X = 2\n"})
    if tag:
        git(folder, "tag", tag)
    return build(folder, "bake", "--target=wheels")


def members(built):
    with zipfile.ZipFile(built.wheel("engine")) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist()}


BY_HAND = """
import os, pathlib, setuptools
version = os.environ.get("KILN_VERSION", "0.0")
pathlib.Path("eng/_version.py").write_text(f"__version__ = {version!r}\\n")
setuptools.setup(name="eng", version=version, packages=["eng"])
"""
FILLED = {
    "setuptools-scm": native(0),
    "hatch-vcs": {"pyproject.toml": HATCH},
    "scikit-build-core": {"pyproject.toml": SKBUILD, "CMakeLists.txt": CMAKE},
    "setup.py": {"setup.py": BY_HAND},
}


def cases(projects):
    """All but the first are slow."""
    slow = [pytest.mark.slow]
    return [
        pytest.param(f, id=n, marks=slow * bool(i)) for i, (n, f) in enumerate(projects.items())
    ]


@pytest.mark.parametrize("files", cases(FILLED))
def test_a_back_ends_version_file_is_filled_in(build, tmp_path, files):
    warm = two_commits(tmp_path, build, files, None)
    assert warm.step("engine")["jobs"] is None
    assert b"= '3.1.dev1'\n" in members(warm)["eng/_version.py"]
    # A build that names the variable is told the real version.
    stack = json.loads((tmp_path / "kiln.yaml").read_text())
    stack["engine"]["env"] = {"UNUSED": "KILN_VERSION"}
    (tmp_path / "kiln.yaml").write_text(json.dumps(stack))
    told = build(tmp_path, "bake", "--target=wheels")
    assert told.step("engine")["jobs"]
    assert told.wheel("engine").read_bytes() == warm.wheel("engine").read_bytes()


WRITES_AND_USES = SETUP.format(major='subprocess.getoutput("cat v")').replace(
    "class Build", 'with open("v", "w") as f: f.write(os.environ["KILN_VERSION"])\nclass Build'
)
USES = {
    "metadata": native("self.distribution.get_version()"),
    "variable": native('os.environ["KILN_" + "VERSION"]'),
    "shell": native('subprocess.getoutput("echo $KILN_VERSION")'),
    "scm": native('__import__("setuptools_scm").get_version()'),
    "file": native(f"subprocess.getoutput({f'({IN_FILE}) 2>/dev/null'!r})"),
    "unwatched": native("self.distribution.get_version()") | {"build.sh": UNWATCHED},
    "written": native(0) | {"setup.py": WRITES_AND_USES},
    "hook": {"pyproject.toml": HATCH + "[tool.hatch.build.hooks.custom]\n", "hatch_build.py": HOOK},
}


@pytest.mark.parametrize("files", cases(USES))
def test_a_build_that_uses_its_version_gets_the_real_one(build, tmp_path, files):
    warm = two_commits(tmp_path, build, files, "v7.0")
    assert "uses the version" not in warm.log, "the first build's finding was not kept"
    (made,) = (data for name, data in members(warm).items() if "_C." in name or "major" in name)
    assert b"\x07QQQ" in made
