"""The manylinux toolchain, and a variant with several Pythons."""

import subprocess
import sys
import zipfile

import pytest
from support import ROOT, commit, kiln, kiln_json

from kiln.receipt import read

pytestmark = pytest.mark.slow

PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
PROJECT = {
    "setup.py": """
        from setuptools import Extension, setup
        sources = ["module.cpp", "modern.cpp"]
        modern = Extension("modern", sources, extra_compile_args=["-std=c++20", "-O0"])
        setup(name="modern", version="1.0", ext_modules=[modern], py_modules=["plain"])
        """,
    "module.cpp": """
        #include <Python.h>
        extern "C" void show();
        static PyMethodDef methods[] = {
            {"show", [](PyObject *, PyObject *) { show(); Py_RETURN_NONE; }, METH_NOARGS}, {}};
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "modern", nullptr, 0, methods};
        PyMODINIT_FUNC PyInit_modern() { return PyModule_Create(&definition); }
        """,
    "modern.cpp": (ROOT / "tests/fixtures/modern.cpp").read_text(),
    "plain.py": "",
    ".gitignore": "/index\n/site\n",
}
SHOW = ["-c", "import modern; modern.show()"]
SHOWN = "early\n1.5  42 nullptr\n3.14\n7word\n1\n2.25\n5\n1\n"


def test_one_build_gives_portable_wheels_for_every_python(build, run_in, tmp_path):
    commit(tmp_path, PROJECT)
    kiln("init", "--pythons", " ".join(PYTHONS), cwd=tmp_path)
    kiln("lock", cwd=tmp_path)
    commit(tmp_path, {})
    built = build(tmp_path, "bake", "--locked")
    assert run_in(built.image, "python", *SHOW) == SHOWN

    wheels = sorted(built.out.rglob("*.whl"), key=lambda wheel: wheel.name)
    assert [wheel.name.split("-")[2] for wheel in wheels] == ["cp311", "cp312", "cp313", "cp314"]
    for wheel in wheels:
        assert int(wheel.name.split("manylinux_2_")[1].split("_")[0]) <= 28
        with zipfile.ZipFile(wheel) as archive:
            library = next(name for name in archive.namelist() if name.endswith(".so"))
            assert b"/opt/conda/python/lib" not in archive.read(library)
            assert b"/opt/conda/gcc/lib\0" not in archive.read(library)
    # modern.cpp includes no header of Python's.
    last = read(built.out / "python3.14").steps[-1]
    assert sum(each["hits"] for each in last.sccache.values()) >= 1

    done = kiln_json(
        "publish", "wheels", built.out, "--to=index", "--channel=nightly", cwd=tmp_path
    )
    assert sorted(done["commands"]) == [f"Python {each} on x86_64" for each in PYTHONS]
    assert (done["rehearsed"], done["limits"], done["notes"]) == (True, [], [])
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target=site", "modern"]
    subprocess.run(
        [*pip, f"--index-url={tmp_path.as_uri()}/index/nightly/cpu"], cwd=tmp_path, check=True
    )
    assert (
        subprocess.check_output([sys.executable, *SHOW], cwd=tmp_path / "site", text=True) == SHOWN
    )

    one = build(tmp_path, "bake", "--locked", "--python=3.14")
    assert one.step("engine")["cached"]
    assert run_in(one.image, "python", *SHOW) == SHOWN
