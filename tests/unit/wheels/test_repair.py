"""The repair of real libraries: what docker/linked.py finds, and what auditwheel then copies."""

import importlib
import json
import os
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from installer.sources import WheelFile
from native import BASE, OPS, SUFFIX, Compiler, module
from support import ROOT, make_wheel

from kiln.wheels import linking, metadata, repair, tags

MACHINE = os.uname().machine
TOP = "int op(void); int top(void) { return op(); }"
OPENMP = "int omp_get_max_threads(void); int f(void) { return omp_get_max_threads(); }"
MAIN = b"int op(void); int main(void) { return op(); }"


@dataclass
class Repaired:
    wheel: Path
    tag: str
    problem: str | None

    @property
    def copies(self):
        with zipfile.ZipFile(self.wheel) as archive:
            names = [Path(name) for name in archive.namelist() if "libs/" in name]
        return sorted(name.name.partition("-")[0] for name in names)

    def search_path(self, name):
        found = linking.of_built_wheel(self.wheel)
        return next(each.linkage.search_path for each in found if name in each.path)


@pytest.fixture
def cc(tmp_path):
    """A compiler whose folder holds libops, which needs libbase."""
    compiler = Compiler(tmp_path)
    compiler("libbase.so", BASE)
    compiler("libops.so", OPS, "-lbase")
    return compiler


@pytest.fixture
def repaired(cc, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docker")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(cc.folder))
    linked = importlib.reload(importlib.import_module("linked"))
    spec = {"prefixes": {"maths": str(cc.folder)}, **repair.for_container(MACHINE)}

    def run(wheel, pinned=(), external=(), of_toolchain=(), folder="repaired"):
        found = linked.collect(wheel, spec, [], tmp_path / "out")
        target = tags.Target(12, MACHINE)
        settings = target, metadata.read(wheel).requires, pinned, external, of_toolchain
        if (needs := repair.Needs(linking.of_built_wheel(wheel), found, *settings)).patches:
            tools = tmp_path / "out", repair.find_patchelf()
            wheel = repair.repair(wheel, needs, *tools, tmp_path / folder)
        libraries = linking.of_built_wheel(wheel)
        provided = repair.Needs(libraries, found, *settings).provided
        return Repaired(wheel, *tags.measure_platform_tag(libraries, MACHINE, external, provided))

    return run


def installed(wheel, folder):
    """Install it where no library of the build can be found, and return a way to run things."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "uv", "pip", "install", "-q", "--offline", "--no-cache"]
    subprocess.run([*pip, f"--python={folder}/bin/python", wheel], check=True)
    return lambda name, *words: subprocess.run([folder / name, *words], env={}).returncode


def program(cc, *options):
    command = ["gcc", "-x", "c", "-", "-L.", "-lops", "-Wl,-rpath-link,.", *options, "-o", "main"]
    subprocess.run(command, input=MAIN, cwd=cc.folder, check=True)
    return (cc.folder / "main").read_bytes()


def with_programs(wheel):
    """Makes each file of .data executable."""
    with zipfile.ZipFile(wheel) as archive:
        files = [(info, archive.read(info)) for info in archive.infolist()]
    with zipfile.ZipFile(wheel, "w") as archive:
        for info, content in files:
            info.external_attr = (0o100755 if ".data/" in info.filename else 0o100644) << 16
            archive.writestr(info, content)
    return wheel


def test_every_binary_finds_its_copies_wherever_pip_installs_it(cc, repaired, tmp_path):
    extension = cc("_C.so", f"{TOP}\n{module('_C', 'if (top() != 7) return NULL;')}", "-lops")
    files = {f"eng/_C{SUFFIX}": extension, f"eng-1.0.data/platlib/more/_C{SUFFIX}": extension}
    files["eng-1.0.data/scripts/tool"] = files["eng-1.0.data/data/libexec/helper"] = program(cc)
    files["eng-1.0.data/data/lib/libown.so"] = cc("libown.so", "int own;")
    beside = ["-Wl,--no-as-needed,-rpath,$ORIGIN/../lib", "-lown"]
    files["eng-1.0.data/scripts/relative"] = program(cc, *beside)
    raw = with_programs(make_wheel(tmp_path / f"eng-1.0-py3-none-linux_{MACHINE}.whl", files))
    done = repaired(raw)
    assert done.tag.startswith("manylinux_")
    assert done.copies == ["libbase", "libbase", "libops", "libops"]
    assert repaired(raw, folder="again").wheel.read_bytes() == done.wheel.read_bytes()

    run = installed(done.wheel, tmp_path / "venv")
    assert (
        run("bin/python", "-c", "import eng._C") == run("bin/python", "-c", "import more._C") == 0
    )
    assert [run(name) for name in ("bin/tool", "bin/relative", "libexec/helper")] == [7, 7, 7]


def test_the_sbom_names_the_package_of_each_copy(cc, repaired):
    done = repaired(cc.wheel("eng", {"k.so": cc("k.so", f"{TOP}{OPENMP}", "-lops", "-fopenmp")}))
    with zipfile.ZipFile(done.wheel) as archive:
        listed = json.loads(archive.read(f"eng-1.0.dist-info/{repair.SBOM}"))["components"]
        recorded = {row[0] for row, _, _ in WheelFile(archive).get_contents() if row[1]}
    places = {each["evidence"]["occurrences"][0]["location"]: each["purl"] for each in listed}
    assert places.keys() == {name for name in recorded if name.startswith("eng.libs/")}
    purls = {Path(name).name.partition("-")[0]: purl for name, purl in places.items()}
    assert purls["libops"] == purls["libbase"] == "pkg:generic/maths"
    assert "/libgomp1@" in purls["libgomp"]


@pytest.mark.parametrize("name", ["libcudart.so.13", "libamdhip64.so.6", "libtorch_cpu.so"])
def test_a_vendors_library_is_not_copied_and_neither_are_its_needs(cc, repaired, name, monkeypatch):
    monkeypatch.setattr(linking, "BUILD_FOLDERS", ("/build/",))
    cc(name, TOP, "-lops")
    cc("libother.so", "int other;")
    options = [f"-l:{name}", "-lother", f"-Wl,-rpath,{cc.folder}:/absent:$ORIGIN/../../../lib"]
    done = repaired(cc.wheel("eng", {"k.so": cc("k.so", "int x;", *options)}))
    assert (done.copies, done.problem) == (["libother"], None)
    kept = ["$ORIGIN/../eng.libs", str(cc.folder), "$ORIGIN/../../../lib"]
    assert done.search_path("k.so") == kept


def test_a_pinned_wheels_library_is_not_copied(cc, repaired):
    done = repaired(cc.wheel("eng", {"k.so": cc("k.so", TOP, "-lops")}), pinned={"libops.so"})
    assert (done.copies, done.problem) == ([], None)


@pytest.mark.parametrize(
    ("requires", "settings", "copies", "is_portable"),
    [
        ([], {}, ["libgomp"], True),
        (["torch; extra == 'gpu'"], {}, ["libgomp"], True),
        (["Torch>=2"], {}, [], True),
        (["torch; sys_platform == 'linux'"], {}, [], True),
        (["torch; sys_platform == 'darwin'"], {}, ["libgomp"], True),
        (["torch; python_version < '3.12'"], {}, ["libgomp"], True),
        ([], {"pinned": {"libc10.so"}}, [], True),
        (["torch; extra == 'gpu'"], {"external": ["libgomp"]}, [], True),
        ([], {"external": ["libgomp"]}, [], False),
        ([], {"external": ["libgomp"], "of_toolchain": ["libgomp"]}, [], False),
    ],
)
def test_openmp_is_copied_unless_torch_brings_it(
    cc, repaired, requires, settings, copies, is_portable
):
    done = repaired(cc.wheel("eng", {"k.so": cc("k.so", OPENMP, "-fopenmp")}, requires), **settings)
    assert (done.copies, done.tag.startswith("manylinux_")) == (copies, is_portable)


def test_torch_itself_gets_no_openmp_that_its_extensions_could_not_share(cc, repaired):
    done = repaired(cc.wheel("torch", {"libc10.so": cc("libc10.so", OPENMP, "-fopenmp")}))
    assert (done.copies, done.tag) == ([], f"linux_{MACHINE}")


def test_a_need_of_a_copy_that_stays_outside_costs_the_tag(cc, repaired):
    wheel = cc.wheel("eng", {"k.so": cc("k.so", TOP, "-lops")})
    done = repaired(wheel, external=["libbase"])
    assert (done.copies, done.tag) == (["libops"], f"linux_{MACHINE}")
    assert "needs libbase.so, which not every Linux has. Take it out of external" in done.problem


def test_a_library_that_is_needed_by_its_path_is_copied(cc, repaired):
    path = f"{cc.folder}/libplain.so"
    (cc.folder / "base.c").write_text(BASE)
    subprocess.run(["gcc", "-shared", "-fPIC", "base.c", "-o", path], cwd=cc.folder, check=True)
    done = repaired(cc.wheel("eng", {"k.so": cc("k.so", OPS, "-x", "none", path)}))
    assert (done.copies, done.problem) == (["libplain"], None)


def test_a_library_that_loads_the_systems_drivers_is_copied_only_on_request(cc, repaired):
    cc("libibverbs.so.1", BASE)
    wheel = cc.wheel("eng", {"k.so": cc("k.so", OPS, "-l:libibverbs.so.1")})
    assert (repaired(wheel).copies, repaired(wheel).tag) == ([], f"linux_{MACHINE}")
    assert repaired(wheel, external=["!libibverbs"]).copies == ["libibverbs"]


def test_a_static_librarys_call_of_a_newer_glibc_is_in_the_tag(cc, repaired):
    call = "long __isoc23_strtol(void); long f(void) { return __isoc23_strtol(); }"
    done = repaired(cc.wheel("eng", {"k.so": cc("k.so", call, "-nostdlib")}))
    assert done.tag == f"manylinux_2_38_{MACHINE}"
