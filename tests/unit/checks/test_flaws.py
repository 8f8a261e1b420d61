"""Libraries that load, but change the floating-point mode or ship a path of the build."""

import io
import subprocess
import sys
import tarfile
from dataclasses import replace

import pytest
from fake_builder import Project
from native import BASE, Compiler
from support import ROOT, kiln

from kiln.binaries import library
from kiln.checks.installed import prefix_contents
from kiln.checks.wheel import build_paths, check_libraries, flaws, unmatched_patterns
from kiln.errors import KilnError

SETS_MODE = "_mm_setcsr(_mm_getcsr() | 0x8040);"
INTRINSICS = "#include <xmmintrin.h>\n"
CONSTRUCTOR = f"{INTRINSICS}__attribute__((constructor)) static void start(void) "


@pytest.fixture
def cc(tmp_path):
    return Compiler(tmp_path)


def plan_of(folder, toolchain=(), **component):
    project = Project.of(folder, {"alpha": []})
    project.stack["components"]["alpha"] |= component
    for variant in project.stack["variants"].values() if toolchain else ():
        variant["toolchain"] = {"extends": "debian-cpu", "external_libraries": list(toolchain)}
    plan = project.plan()
    return plan, plan.steps["alpha"]


def tar_of(path, files):
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.mode, member.size = 0o755, len(content)
            if isinstance(content, str):
                member.type, member.linkname, member.size = tarfile.SYMTYPE, content, 0
            archive.addfile(member, io.BytesIO(content) if member.size else None)
    return path


def startup_file():
    return subprocess.check_output(["gcc", "-print-file-name=crtfastmath.o"], text=True).strip()


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (BASE, ["-x", "none", startup_file(), "-s"]),
        (BASE, ["-x", "none", startup_file(), "-fuse-ld=gold"]),
        (f"{CONSTRUCTOR}{{ {SETS_MODE} }}", ["-O0"]),
        (f"{CONSTRUCTOR}{{ {SETS_MODE} }}", ["-O2", "-mavx"]),
        (f"{INTRINSICS}void on_request(void) {{ {SETS_MODE} }}", ["-O2"]),
        (f"int x; {chr(10)}{CONSTRUCTOR}{{ x = _mm_getcsr(); }}", ["-O2"]),
        (BASE, ["-O3"]),
    ],
)
def test_a_library_is_named_exactly_if_loading_it_flushes_subnormals(cc, tmp_path, source, options):
    libraries = library.of_wheel(cc.wheel("eng", {"libk.so": cc("libk.so", source, *options)}))
    code = "import ctypes, sys; ctypes.CDLL('./libk.so'); print(sys.float_info.min / 2 == 0)"
    flushes = subprocess.check_output([sys.executable, "-c", code], cwd=cc.folder) == b"True\n"
    warnings = flaws(*plan_of(tmp_path / "p"), libraries, {}, {})
    assert ["eng/libk.so changes the floating-point" in w for w in warnings] == [True] * flushes


def test_a_lower_precision_of_the_x87_unit(cc):
    cc("libk.so", BASE, "-mpc64")
    assert "changes the floating-point mode" in kiln("inspect", cc.folder / "libk.so").stdout


@pytest.mark.parametrize(
    ("commands", "slow"),
    [
        ("gcc -c a.c; gcc -O2 -c b.c -o x/b.o; gcc -shared a.o x/b.o -o libk.so", "a.c"),
        ("gcc -O2 -O0 -shared a.c -olibk.so", "a.c"),
        ("gcc -O0 -c a.c; gcc -Os -c b.c c.c; gcc -shared a.o b.o c.o -o libk.so", None),
        ("gcc tool.c -o tool; gcc -c unused.c; gcc -O3 -shared a.c b.S -o libk.so", None),
        ("nvcc -c a.cu; nvcc --shared a.o -o libk.so", None),
        ("nvcc -G -c a.cu; g++ -shared a.o -o libk.so", "a.cu"),
        ("rustc --crate-name k --crate-type cdylib lib.rs", "the crate k"),
        ("rustc --crate-name k --crate-type cdylib -C opt-level=3 lib.rs", None),
    ],
)
def test_which_commands_give_an_unoptimised_library(tmp_path, monkeypatch, commands, slow):
    monkeypatch.syspath_prepend(ROOT / "docker")
    import launcher
    import sccache_server

    monkeypatch.setattr(launcher, "LEDGER", tmp_path / "ledger")
    # A source under /tmp is taken for a build system's probe.
    monkeypatch.chdir("/")
    for compiler, *words in map(str.split, commands.split(";")):
        launcher._note_optimisation(compiler, words)
    launcher._write_notes()
    assert list(sccache_server.facts().get("unoptimised", {}).values()) == [slow] * bool(slow)


def test_files_that_name_a_folder_of_the_build(cc):
    named = {
        "k.pc": "prefix=/build/out/eng\n",
        "other.pc": "Libs: -L/build/meson/lib -lk\n",
        "kConfig.cmake": 'set(DIRS "/usr/include;/build/src/include")\n',
        "paths.py": "DATA = '/build/out/share'\n",
        "config.h": '#define ROOT "/in/needs/core"\n',
        "librun.so": cc("librun.so", BASE, "-Wl,-rpath,$ORIGIN:/build/cmake"),
        "libdata.so": cc("libdata.so", 'const char *where(void) { return "/build/out/share"; }'),
    }
    harmless = {
        "fine.pc": "# made in /build/src\nprefix=${pcfiledir}/build/out\n",
        "own.py": "A = f'{root}/build/src'; B = '/build/output'; C = 'https://x.example/build/src'",
        "generated.c": '"/build/src/a.pyx"',
        "libfile.so": cc("libfile.so", 'const char *file(void) { return "/build/src/k.c"; }'),
    }
    wheel = cc.wheel("eng", named | harmless)
    found = build_paths(wheel, library.of_wheel(wheel, linkage=True))
    assert found.keys() == {f"eng/{name}" for name in named}
    assert (found["eng/k.pc"], found["eng/librun.so"]) == ("/build/out/eng", "/build/cmake")


def test_a_prefixs_script_and_link_into_the_build(tmp_path):
    files = {"opt/x/bin/tool": b"#!/build/src/venv/bin/python\n", "opt/x/lib/a": "/build/out/b"}
    found = build_paths(tar_of(tmp_path / "files.tar", files), [])
    assert list(found) == ["/opt/x/bin/tool", "/opt/x/lib/a"]


def test_a_prefix_adds_the_usual_folders_that_it_fills(tmp_path):
    names = ["sbin/d", "libexec/x/helper", "lib64/liba.so.1", "lib/x86_64-linux-gnu/libb.so"]
    files = {f"opt/x/{name}": b"." for name in (*names, "lib/plugins/p.so", "share/data")}
    assert prefix_contents(tar_of(tmp_path / "files.tar", files), "/opt/x") == {
        "PATH": ["/opt/x/bin", "/opt/x/sbin"],
        "LD_LIBRARY_PATH": ["/opt/x/lib", "/opt/x/lib/x86_64-linux-gnu", "/opt/x/lib64"],
        "programs": ["/opt/x/sbin/d", "/opt/x/libexec/x/helper"],
    }


def test_an_unoptimised_library_is_named_in_a_release_or_where_env_caused_it(cc, tmp_path):
    libraries = library.of_wheel(cc.wheel("eng", {"libk.so.1": cc("libk.so.1", BASE)}))
    plan, step = plan_of(tmp_path / "p")
    slow = {"libk.so.1.2": "k.c", "libtest.so": "test.c"}
    assert flaws(plan, step, libraries, slow, {}) == []
    (warning,) = flaws(replace(plan, release=True), step, libraries, slow, {})
    assert warning.startswith("eng/libk.so.1 is not optimised: k.c was compiled")
    (warning,) = flaws(plan, replace(step, env={"CFLAGS": "-DX"}), libraries, slow, {})
    assert "add -O2 to it" in warning


@pytest.fixture
def bundled(cc):
    built = cc("librocblas-1a2b3c4d.so.5", BASE)
    return library.of_wheel(cc.wheel("eng", {"librocblas-1a2b3c4d.so.5.0.7": built}))


@pytest.mark.parametrize("pattern", ["librocblas.so", "librocblas", "librocblas.so.5.0"])
def test_a_pattern_without_a_version_matches_every_version(tmp_path, bundled, pattern):
    with pytest.raises(KilnError, match="bundles eng/librocblas"):
        check_libraries(*plan_of(tmp_path / "p", [pattern]), bundled)


@pytest.mark.parametrize("pattern", ["rocblas*", "librocbals*", "librocblas.so.4", "librocBLAS*"])
def test_a_toolchains_pattern_that_narrowly_misses(tmp_path, bundled, pattern):
    _, step = plan_of(tmp_path / "p", [pattern, "libmpi*"])
    (warning,) = unmatched_patterns(step, bundled)
    assert f'"{pattern}" in external_libraries matches nothing, though the step has' in warning
