"""The manylinux toolchain, and a variant with several Pythons."""

import json
import re
import subprocess
import sys
import zipfile

import pytest
from demo import BUILD_WHEEL
from native import module
from support import ROOT, commit, kiln, kiln_json, write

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


def extension(start="", more="", **options):
    """A project with one extension module, whose start function begins with `start`."""
    return {
        "setup.py": f"""
            from setuptools import Extension, setup
            modules = [Extension("eng", ["m.c"], **{options})]
            setup(name="eng", version="1.0", ext_modules=modules{more})
            """,
        "m.c": module("eng", start),
    }


def with_stack(folder, files, pythons, **engine):
    variant = {"toolchain": "manylinux-cpu", "pythons": pythons}
    stack = {
        "name": "eng",
        "variants": {"cpu": variant},
        "engine": {"source": {"path": "."}, **engine},
    }
    write(folder, files | {"kiln.yaml": json.dumps(stack)})
    kiln("lock", cwd=folder)
    commit(folder, {})
    return folder


def test_each_pythons_wheel_is_loaded_and_reproduced(build, run_in, tmp_path):
    openmp = "int omp_get_max_threads(void); omp_get_max_threads();"
    files = extension(openmp, extra_link_args=["-fopenmp"])
    built = build(with_stack(tmp_path, files, ["3.12", "3.13"]), "bake", "--locked")
    assert run_in(built.image, "python", "-V").startswith("Python 3.12")
    other = read(built.out / "python3.13")
    assert (other.images["runtime"].checked, other.images["runtime"].loaded) == (True, None)
    wheels = sorted(built.out.rglob("*.whl"), key=lambda wheel: wheel.name)
    for wheel in wheels:
        # Debian's libgomp would need a newer glibc than the compiler's own.
        assert int(wheel.name.split("manylinux_2_")[1].split("_")[0]) <= 28
        with zipfile.ZipFile(wheel) as archive:
            assert b"pkg:conda/libgomp@" in archive.read(
                "eng-1.0+cpu.dist-info/sboms/kiln.cdx.json"
            )

    again = kiln_json("reproduce", built.out, "--builder=bake", f"--source={tmp_path}")
    assert again["identical"]
    assert [each["name"] for each in again["outputs"]] == [wheel.name for wheel in wheels]


def test_an_abi3_wheel_is_built_once_and_loaded_on_each_python(store, tmp_path):
    start = 'if (Py_Version >= 0x030d0000) return PyErr_Format(PyExc_ImportError, "too new");'
    stable = ', options={"bdist_wheel": {"py_limited_api": "cp312"}}'
    with_stack(tmp_path, extension(start, stable, py_limited_api=True), ["3.12", "3.13"])
    options = ["--builder=bake", "--store", store("bake"), "--locked", "--no-load"]
    said = kiln("build", "cpu", *options, cwd=tmp_path, code=1).stderr
    _, later = said.split("Python 3.13 takes the wheels that are already built")
    assert "too new" in later
    assert not re.search(r"\[engine\] running", later)
    (wheel,) = (tmp_path / "dist").rglob("*.whl")
    assert "-cp312-abi3-manylinux_" in wheel.name


def test_a_system_package_is_found_and_copied(build, run_in, tmp_path):
    # As a build system does, it names Debian's folders, and links a program to try the library.
    command = f"""
        flags="-isystem /usr/include -L/usr/lib/x86_64-linux-gnu -lsodium -lm"
        gcc try.c $flags -o /tmp/try && /tmp/try
        echo '#include <memory>' | g++ -E -x c++ - | grep single_threaded.h && exit 1
        {BUILD_WHEEL}"""
    files = extension("if (sodium_init() < 0) return NULL;", libraries=["sodium"])
    files["m.c"] = f"#include <sodium.h>\n{files['m.c']}"
    files["try.c"] = "#include <stdio.h>\n#include <sodium.h>\nint main() { return sodium_init(); }"
    packages = ["libc6-dev", "libsodium-dev"]
    built = build(with_stack(tmp_path, files, ["3.12"], packages=packages, build=command), "bake")
    shown = [sys.executable, "-m", "auditwheel", "show", built.wheel("engine")]
    tag = re.search(r'platform\s+tag:\s+"(\w+)"', subprocess.check_output(shown, text=True))[1]
    assert built.wheel("engine").name.endswith(f"-{tag}.whl")
    assert int(tag.split("_")[2]) > 28
    maps = run_in(built.image, "python", "-c", "import eng; print(open('/proc/self/maps').read())")
    assert "/eng.libs/libsodium-" in maps
