"""Libraries that cannot load: found in the files, and by docker/loading.py in a real Python."""

import json
import re
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest
from native import BASE, OPS, ORIGIN, SUFFIX, Compiler, module
from support import ROOT, kiln, kiln_json, make_wheel

from kiln.checks import installed

SCHEMA = "#include <string>\nnamespace core { int parse(const std::string &)"
CTYPES = "import ctypes, os\nctypes.CDLL(os.path.dirname(__file__) + '/libbase.so', os.RTLD_GLOBAL)"
EACH = """
import glob
here = os.path.dirname(__file__) + '/lib'
for path in {}: ctypes.CDLL(path)
from . import _C
"""


@pytest.fixture
def cc(tmp_path):
    return Compiler(tmp_path)


@pytest.fixture
def unloadable(tmp_path):
    """Installs wheels, and maps each library of the last one that does not load to the cause."""

    def run(*wheels, backend="cpu", ours=True, prebuilt=False):
        venv.create(tmp_path / "venv", symlinks=True, clear=True)
        site = sysconfig.get_path("platlib", vars={"platbase": tmp_path / "venv"})
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        command = [tmp_path / "venv/bin/python", ROOT / "docker/loading.py", backend]
        command += [f"--prebuilt={wheels[-1].name}"] * prebuilt
        printed = subprocess.check_output([*command, *([wheels[-1].name] * ours)], text=True)
        return dict(json.loads(line.partition(" ")[2])[1:3] for line in printed.splitlines())

    return run


def in_files(wheel):
    return {each["path"]: each["cause"] for each in kiln_json("inspect", wheel)["unloadable"]}


def imported(wheel):
    """What importing the wheel's package prints."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := wheel.with_suffix(""))
    command = [sys.executable, "-c", "import eng"]
    return subprocess.run(command, cwd=site, capture_output=True, text=True).stderr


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


def like_torch(cc, code, outer=(), inner=()):
    """Its extension module needs libops, which needs libbase. Other code names both."""
    files = {"lib/libbase.so": cc("libbase.so", BASE), "lib/libfirst.so": cc("libfirst.so", "")}
    files["lib/libops.so"] = cc("libops.so", OPS, "-lbase", *inner)
    files[f"_C{SUFFIX}"] = cc("_C.so", module("_C"), "-lops", f"{ORIGIN}/lib", *outer)
    files["load.py"] = CTYPES.replace("/libbase", "/lib/libbase")
    first = CTYPES.replace("/libbase", "/lib/libfirst") + "\nDRIVERS = ['libcuda.so.*[0-9]']"
    return cc.wheel("eng", files | {"__init__.py": f"{first}\n{code}"})


@pytest.mark.parametrize(
    "code",
    [
        "from eng._C import *\nimport eng.load",
        "def later(): import eng._C\nimport eng._C",
        "import typing\nif typing.TYPE_CHECKING: import eng.load\nfrom . import _C  # libbase.so",
    ],
)
def test_no_rpath_where_the_package_loads_the_library_too_late(cc, unloadable, code):
    wheel = like_torch(cc, code)
    cause = "it needs libbase.so, which is eng/lib/libbase.so, but it has no RUNPATH"
    assert in_files(wheel) == {"eng/lib/libops.so": cause}
    assert "libbase.so: cannot open" in imported(wheel)


@pytest.mark.parametrize(
    ("code", "outer", "inner"),
    [
        ("from . import _C", [], [ORIGIN]),
        ("from . import _C", ["-Wl,--disable-new-dtags"], []),
        ("from . import load, _C", [], []),
        ("def start(): import eng.load\nstart()\nimport eng._C", [], []),
        ("try: from . import _C\nexcept ImportError: from . import load, _C", [], []),
        (EACH.format("glob.glob(f'{here}/libb*.so')"), [], []),
        (
            EACH.format("sorted(e.path for e in os.scandir(here) if e.name.endswith('.so'))"),
            [],
            [],
        ),
    ],
)
def test_an_rpath_or_an_earlier_load_that_leads_to_the_library(cc, code, outer, inner):
    wheel = like_torch(cc, code, outer, inner)
    assert (in_files(wheel), imported(wheel)) == ({}, "")


OWN = {
    "case": "template <int> int run(); template <> int run<64>() { return 1; } int x = run<96>();",
    "instance": "template <int N> int run() { return N; } extern template int run<96>();"
    "template int run<64>(); int x = run<96>();",
    "namespace": "namespace flash { int f() { return 1; } int backward(); int x = backward(); }",
}


@pytest.mark.parametrize("kind", OWN)
def test_a_symbol_of_its_own_beside_libraries_that_are_not_at_hand(cc, kind):
    cc("libamdhip64.so.7", "int hipInit(void) { return 0; }")
    cc("libblas.so", BASE)
    cc.wheel("core", {"libcore.so": cc("libcore.so", OPS, "-lblas")})
    source = OWN[kind] + 'extern "C" int hipInit(), base(); int y = hipInit() + base();'
    built = cc("libk.so", source, "-lcore", "-l:libamdhip64.so.7", language="c++")
    wheel = cc.wheel("eng", {"libk.so": built}, ["core", "einops"])
    said = kiln("inspect", wheel, "--strict", code=1).stderr
    assert re.search(r"libk.so cannot load: undefined symbol _Z\w*(runILi96|backward)\w+\n", said)


@pytest.mark.parametrize("is_theirs", [False, True])
def test_a_missing_case_of_a_template_that_an_unknown_library_may_own(cc, is_theirs):
    cc("libproto.so", BASE)
    source = f"namespace proto {{ {OWN['case']} {'int parse(); int y = parse();' * is_theirs} }}"
    wheel = cc.wheel("eng", {"libk.so": cc("libk.so", source, "-lproto", language="c++")})
    assert list(in_files(wheel)) == ([] if is_theirs else ["eng/libk.so"])


def test_an_undefined_function_beside_the_gpus_runtime(cc):
    cc("libcudart.so.13", "int cudaFree(void) { return 0; }")
    source = OPS + "int cudaFree(void); int release(void) { return cudaFree(); }"
    wheel = cc.wheel("eng", {"libops.so": cc("libops.so", source, "-l:libcudart.so.13")})
    assert in_files(wheel) == {"eng/libops.so": "undefined symbol base"}


@pytest.mark.parametrize(
    "code",
    [
        "int *x = new int;",
        "void f() { throw 1; }",
        "void g(); void f() { try { g(); } catch (...) {} } void g() {}",
    ],
)
def test_cpp_that_is_linked_without_its_runtime(cc, unloadable, code):
    bare = ("-nodefaultlibs", "-lc", "-lgcc_s")
    built = cc("_C.so", module("_C") + code, *bare, language="c++")
    wheel = cc.wheel("eng", {f"_C{SUFFIX}": built}, ["numpy"])
    assert "it is not linked with libstdc++" in kiln("inspect", wheel, "--strict", code=1).stderr
    assert "undefined symbol" in unloadable(wheel)[f"eng/_C{SUFFIX}"]
    # It may come with a library that this one needs, or with one that needs this one.
    files = {"libbase.so": cc("libbase.so", "int x;", language="c++")}
    files["libbare.so"] = cc("libbare.so", code, *bare, language="c++")
    files["libuser.so"] = cc("libuser.so", code, *bare, "-lbase", ORIGIN, language="c++")
    files["libtop.so"] = cc("libtop.so", "int y;", "-lbare", ORIGIN, language="c++")
    assert in_files(cc.wheel("eng", files)) == {}


def test_the_exception_that_stopped_an_extension_modules_start(cc, unloadable):
    code = "raise ImportError('initialization failed') from RuntimeError('needs Python 3.11')"
    start = f'PyObject *g = PyDict_New(); return PyRun_String("{code}", Py_file_input, g, g);'
    assert unloadable(cc.wheel("eng", {f"_C{SUFFIX}": cc("_C.so", module("_C", start))})) == {
        f"eng/_C{SUFFIX}": "ImportError: initialization failed, "
        "caused by RuntimeError: needs Python 3.11"
    }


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


def test_a_wheel_that_is_left_out_is_not_even_opened(cc, unloadable, tmp_path):
    wheel = cc.wheel("eng", {f"a{SUFFIX}": cc("m.so", module("a") + OPS)})
    assert list(unloadable(wheel, ours=False)) == [f"eng/a{SUFFIX}"]
    next(tmp_path.glob("venv/lib/*/*/eng-*/METADATA")).write_bytes(b"\xff is not text")
    command = [tmp_path / "venv/bin/python", ROOT / "docker/loading.py", "cpu"]
    assert subprocess.check_output([*command, f"--without={wheel.name}"]) == b""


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
    shared = installed.files_in_conflict([one, two])
    (warning,) = installed.conflict_warnings(shared, ())
    assert warning.startswith("one and two each hold dsl/a.py, with other contents")
    assert list(installed.conflict_warnings(shared, ["dsl/*"])) == []


def test_neither_a_c_library_nor_an_unlinked_sibling_brings_the_cpp_runtime(cc):
    cc("libz.so.1", BASE)
    code, bare = module("_C") + "int *x = new int;", ("-nodefaultlibs", "-lc", "-l:libz.so.1")
    files = {f"_C{SUFFIX}": cc("_C.so", code, *bare, language="c++")}
    files["libother.so"] = cc(
        "libother.so", "int *y = new int;", "-static-libstdc++", language="c++"
    )
    assert "it is not linked with libstdc++" in in_files(cc.wheel("eng", files))[f"eng/_C{SUFFIX}"]


def test_a_runpath_from_a_package_to_the_wheels_data(cc, tmp_path):
    files = {"eng-1.0.data/data/lib/libbase.so": cc("libbase.so", BASE)}
    files["eng/libops.so"] = cc("libops.so", OPS, "-lbase", f"{ORIGIN}/../../..")
    assert in_files(make_wheel(tmp_path / "eng-1.0-py3-none-linux_x86_64.whl", files)) == {}


def test_what_a_vendors_wheel_ships_for_others_to_load(cc, unloadable):
    cc("libgone.so", BASE)
    optional = 'if (!PyImport_ImportModule("framework")) return NULL;'
    files = {
        "libbase.so": cc("libbase.so", BASE),
        "libextra.so": cc("libextra.so", OPS),
        "libproxy.so": cc("libproxy.so", OPS, "-lbase"),
        f"frontend{SUFFIX}": cc("m.so", module("frontend", optional)),
        f"_C{SUFFIX}": cc("m.so", module("_C"), "-lgone"),
    }
    wheel = cc.wheel("eng", files)
    assert len(unloadable(wheel)) == 4
    assert list(unloadable(wheel, prebuilt=True)) == [f"eng/_C{SUFFIX}"]
