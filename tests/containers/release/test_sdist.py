"""A release's sdist: made by the project's back end, and installed by pip from a package server."""

import subprocess
import sys
import tarfile

import pytest
import servers
from support import commit, git, kiln, kiln_json, python_project, write

STACK = """
name: sdist
default_variant: cpu
variants: {cpu: {toolchain: debian-cpu}}
engine: {source: {path: motor, verbatim: "motor/*.py"}}
"""
NATIVE = {
    "motor/setup.py": """
        from setuptools import Extension, setup
        core = Extension("motor.core", ["core.c"])
        setup(name="Big.Motor", version="0.1", packages=["motor"], ext_modules=[core])
        """,
    "motor/motor/__init__.py": "from motor.core import ANSWER",
    "motor/answer.h": "#define ANSWER 42\n",
    "motor/core.c": """
        #include <Python.h>
        #include "answer.h"
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "core", NULL, -1, NULL};
        PyMODINIT_FUNC PyInit_core(void) {
            PyObject *module = PyModule_Create(&definition);
            PyModule_AddIntConstant(module, "ANSWER", ANSWER);
            return module;
        }
        """,
}
SDIST = "big_motor-2.0.tar.gz"


def tagged(folder, files):
    write(folder, {"kiln.yaml": STACK, **files})
    kiln("lock", cwd=folder)
    commit(folder, {})
    git(folder, "tag", "v2.0")
    return folder


def test_pip_builds_the_sdist_that_a_release_uploads(build, builder, tmp_path):
    project = tagged(tmp_path / "project", NATIVE | {"motor/MANIFEST.in": "include answer.h"})
    built = build(project, builder, "--release", "--target=wheels")
    with servers.package_server(tmp_path / "pypi") as address:
        upload = ["publish", "pypi", built.out, f"--repository-url=http://{address}/"]
        login = {"TWINE_USERNAME": "me", "TWINE_PASSWORD": "sesame"}
        done = kiln_json(*upload, cwd=project, env=login)
        assert done["uploaded"] == [built.wheel("engine").name, SDIST]
        pip = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--target=site"]
        subprocess.run([*pip, f"http://{address}/packages/{SDIST}"], cwd=tmp_path, check=True)
        code = "import motor, importlib.metadata as m; print(motor.ANSWER, m.version('big-motor'))"
        printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "site")
        assert printed == b"42 2.0\n"

        original = (built.out / "sdist" / SDIST).read_bytes()
        (built.out / "sdist" / SDIST).write_bytes(original + b"\0")
        assert "is not the receipt's" in kiln(*upload, cwd=project, env=login, code=2).stderr
        again = build(project, builder, "--target=sdist", "--force=sdist")
        assert not again.step("sdist")["cached"]
        assert "differs" not in again.log
        assert (again.out / SDIST).read_bytes() == original


@pytest.mark.slow
def test_an_sdist_that_lacks_a_file_is_refused(refused, tmp_path):
    message = refused(tagged(tmp_path, NATIVE), "bake", "--target=sdist")
    assert "answer.h: No such file" in message
    assert "MANIFEST.in" in message


@pytest.mark.slow
def test_a_static_version_becomes_the_releases_and_the_sdist_is_reproduced(build, tmp_path):
    built = build(project := tagged(tmp_path, python_project("motor")), "bake", "--target=sdist")
    with tarfile.open(built.out / "motor-2.0.tar.gz") as archive:
        assert b'version = "2.0"' in archive.extractfile("motor-2.0/pyproject.toml").read()
        assert {(member.uid, member.uname) for member in archive} == {(0, "")}
    options = ["--builder=bake", f"--source={project}"]
    assert kiln_json("reproduce", built.out, *options, cwd=project)["identical"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "cause"),
    [
        ('os.environ.get("KILN_VERSION", "0.1")', "builds a wheel of version 0.1"),
        ('".".join("01")', "gives its sdist the version 0.1, and the release is 2.0"),
    ],
)
def test_an_sdist_of_another_version_is_refused(refused, tmp_path, version, cause):
    setup = f"import os, setuptools\nsetuptools.setup(name='motor', version={version})"
    project = tagged(tmp_path, {"motor/setup.py": setup, "motor/motor/__init__.py": ""})
    assert cause in refused(project, "bake", "--target=sdist")


BACK_ENDS = {
    "setuptools-scm": {
        "motor/pyproject.toml": """
            [build-system]
            requires = ["setuptools", "setuptools-scm"]
            build-backend = "setuptools.build_meta"
            [project]
            name = "motor"
            dynamic = ["version"]
            [tool.setuptools_scm]
            """,
    },
    "meson-python": {
        "motor/pyproject.toml": """
            [build-system]
            requires = ["meson-python"]
            build-backend = "mesonpy"
            [project]
            name = "motor"
            version = "0.1"
            """,
        "motor/meson.build": """
            project('motor')
            python = import('python').find_installation()
            python.install_sources('motor/__init__.py', subdir: 'motor')
            """,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_a_back_end_that_asks_git_gets_every_file(build, tmp_path, back_end):
    files = BACK_ENDS[back_end] | {"motor/motor/__init__.py": "CODE = 1", "motor/notes.txt": ""}
    built = build(tagged(tmp_path, files), "bake", "--target=sdist")
    with tarfile.open(built.out / "motor-2.0.tar.gz") as archive:
        assert archive.extractfile("motor-2.0/motor/__init__.py").read() == b"CODE = 1"
        assert "motor-2.0/notes.txt" in archive.getnames()
