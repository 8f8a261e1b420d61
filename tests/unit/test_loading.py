"""Libraries that cannot load: found in the files, and by docker/loading.py in a real Python."""

import json
import subprocess
import sysconfig
import venv
import zipfile

import pytest
from native import BASE, OPS, ORIGIN, SUFFIX, Compiler, module
from support import ROOT, kiln, kiln_json, make_wheel

from kiln.gates import shared_files

SCHEMA = "#include <string>\nnamespace core { int parse(const std::string &)"
CTYPES = "import ctypes, os\nctypes.CDLL(os.path.dirname(__file__) + '/libbase.so', os.RTLD_GLOBAL)"


@pytest.fixture
def cc(tmp_path):
    return Compiler(tmp_path)


@pytest.fixture
def unloadable(tmp_path):
    """Installs wheels, and maps each library of the last one that does not load to the cause."""

    def run(*wheels, backend="cpu", ours=True):
        venv.create(tmp_path / "venv", symlinks=True, clear=True)
        site = sysconfig.get_path("platlib", vars={"platbase": tmp_path / "venv"})
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        command = [tmp_path / "venv/bin/python", ROOT / "docker/loading.py", backend]
        printed = subprocess.check_output([*command, *([wheels[-1].name] * ours)], text=True)
        return dict(json.loads(line.partition(" ")[2])[1:3] for line in printed.splitlines())

    return run


def in_files(wheel):
    return {each["path"]: each["cause"] for each in kiln_json("inspect", wheel)["unloadable"]}


def test_a_sibling_that_only_the_build_folder_leads_to(cc, unloadable):
    files = {"libbase.so": cc("libbase.so", BASE)}
    wheel = cc.wheel("eng", files | {"libops.so": cc("libops.so", OPS, "-lbase", "-Wl,-rpath,/b")})
    cause = "it needs libbase.so, which is eng/libbase.so, but its RUNPATH is /b"
    assert in_files(wheel) == {"eng/libops.so": cause}
    assert cause in kiln("inspect", wheel, "--strict", code=1).stderr
    assert "libbase.so: cannot open" in unloadable(wheel)["eng/libops.so"]


@pytest.mark.parametrize(
    ("options", "code"), [(["-lbase", ORIGIN], ""), (["-lbase"], CTYPES), ([], CTYPES)]
)
def test_a_sibling_that_the_library_or_its_package_finds(cc, unloadable, options, code):
    files = {"libbase.so": cc("libbase.so", BASE), "libops.so": cc("libops.so", OPS, *options)}
    for name in ("__init__.py", "lazy.py"):
        wheel = cc.wheel("eng", files | {name: code})
        assert in_files(wheel) == unloadable(wheel) == {}


def test_a_plug_in_of_the_packages_extension_module(cc, unloadable):
    files = {"libbase.so": cc("libbase.so", module("libbase") + BASE)}
    files |= {"plugins/ops.so": cc("ops.so", OPS, "-lbase"), "__init__.py": "from . import libbase"}
    wheel = cc.wheel("eng", files)
    assert in_files(wheel) == unloadable(wheel) == {}


@pytest.mark.parametrize("abi", [0, 1])
def test_the_other_cpp_abi_than_the_required_wheels(cc, unloadable, abi):
    library = cc("libbase.so", SCHEMA + " { return 1; } }", language="c++")
    core = cc.wheel("core", {"libbase.so": library, "__init__.py": CTYPES})
    source = module("_C") + SCHEMA + '; }\nint registered = core::parse("add");'
    built = cc("_C.so", source, "-lbase", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", language="c++")
    wheel = cc.wheel("eng", {f"_C{SUFFIX}": built}, ["core", "numpy"])
    for found in (in_files(wheel), unloadable(core, wheel)):
        assert ["_ZN4core5parseERKSs" in cause for cause in found.values()] == [True] * (1 - abi)


def test_an_undefined_function_but_not_one_that_python_brings(cc, unloadable):
    sine = cc("libsine.so", "double sin(double); double f(double x) { return sin(x); }")
    wheel = cc.wheel("eng", {"libops.so": cc("libops.so", OPS), "libsine.so": sine})
    assert in_files(wheel) == {"eng/libops.so": "undefined symbol base"}
    assert unloadable(wheel) == {"eng/libops.so": "undefined symbol: base"}


def test_the_driver_may_be_absent_but_hides_nothing(cc, unloadable):
    cc("libcuda.so.1", "int cuInit(int x) { return 0; }")
    cc("libgone.so", BASE)
    uses = "int cuInit(int); int start(void) { return cuInit(0); }"
    files = {
        "fine.so": cc("fine.so", uses, "-l:libcuda.so.1"),
        "symbol.so": cc("symbol.so", uses + OPS, "-l:libcuda.so.1"),
        "library.so": cc("library.so", uses + OPS, "-l:libcuda.so.1", "-lgone"),
    }
    assert unloadable(cc.wheel("eng", files)) == {
        "eng/symbol.so": "undefined symbol: base",
        "eng/library.so": "libgone.so: cannot open shared object file",
    }


def test_a_sibling_that_the_package_loads_first_may_lack_the_driver(cc, unloadable):
    cc("libcuda.so.1", "int cuInit(int x) { return 0; }")
    cc("libgone.so", "int gone;")
    uses = "int cuInit(int); int start(void) { return cuInit(0); }"
    files = {
        "__init__.py": CTYPES,
        "libbase.so": cc("libbase.so", uses + BASE, "-l:libcuda.so.1"),
        "fine.so": cc("fine.so", OPS, "-lbase"),
        "other.so": cc("other.so", OPS + "extern int gone; int *g = &gone;", "-lbase", "-lgone"),
    }
    assert unloadable(cc.wheel("eng", files)) == {
        "eng/other.so": "libgone.so: cannot open shared object file"
    }


def test_whatever_else_stops_a_library(cc, unloadable):
    def raising(name, text):
        return cc("m.so", module(name, f'return PyErr_Format(PyExc_RuntimeError, "{text}");'))

    crash = "void abort(void); __attribute__((constructor)) void f(void) { abort(); }"
    files = {
        "crash.so": cc("crash.so", crash),
        f"old{SUFFIX}": raising("old", "compiled against NumPy 1"),
        f"gpu{SUFFIX}": raising("gpu", "No HIP GPUs are available"),
        "other.cpython-37m-x86_64-linux-gnu.so": cc("m.so", module("other")),
    }
    found = unloadable(cc.wheel("eng", files))
    assert "another Python" in found.pop("eng/other.cpython-37m-x86_64-linux-gnu.so")
    assert found == {
        "eng/crash.so": "it ends the process with a signal (Aborted)",
        f"eng/old{SUFFIX}": "RuntimeError: compiled against NumPy 1",
    }


def test_a_package_that_the_stack_only_installs_counts_if_it_is_unusable(cc, unloadable):
    cc("libgone.so", BASE)
    files = {f"a{SUFFIX}": cc("m.so", module("a")), f"b{SUFFIX}": cc("m.so", module("b"), "-lgone")}
    assert unloadable(cc.wheel("cv", files), ours=False) == {}
    broken = cc.wheel("cv", files | {"__init__.py": "from . import b"})
    assert list(unloadable(broken, ours=False)) == [f"cv/b{SUFFIX}"]


def test_of_alternatives_one_for_the_back_end_must_load(cc, unloadable):
    cc("libgone.so", BASE)
    gone = cc("k.so", OPS, "-lgone")
    files = {"libk_cpu.so": cc("k.so", BASE), "libk_cuda118.so": gone, "libk_rocm64.so": gone}
    assert unloadable(cc.wheel("eng", files)) == {}
    assert list(unloadable(cc.wheel("eng", files), backend="cuda")) == ["eng/libk_cuda118.so"]
    files["libk_cuda130.so"] = files["libk_cpu.so"]
    assert unloadable(cc.wheel("eng", files), backend="cuda") == {}


def test_an_alternative_is_not_excused_for_a_fault_of_its_own(cc, unloadable):
    files = {"libk_cpu.so": cc("k.so", BASE), "cu12/libk.so": cc("k.so", OPS)}
    assert list(unloadable(cc.wheel("eng", files))) == ["eng/cu12/libk.so"]
    assert unloadable(cc.wheel("eng", files | {"cu13/libk.so": files["libk_cpu.so"]})) == {}


def test_an_executable_stack_is_a_doubt(cc):
    wheel = cc.wheel("eng", {"libbase.so": cc("libbase.so", BASE, "-Wl,-z,execstack")})
    assert "may not load: it asks for an executable" in kiln("inspect", wheel, "--strict").stdout


def test_a_file_that_two_wheels_hold_with_other_contents(tmp_path):
    files = {"dsl/__init__.py": "", "dsl/a.py": "1"}
    one = make_wheel(tmp_path / "one-1-py3-none-any.whl", files)
    two = make_wheel(tmp_path / "two-1-py3-none-any.whl", files | {"dsl/a.py": "2"})
    shared = shared_files.in_wheels([one, two])
    (warning,) = shared_files.warnings(shared, ())
    assert warning.startswith("one and two each hold dsl/a.py, with other contents")
    assert list(shared_files.warnings(shared, ["dsl/*"])) == []
