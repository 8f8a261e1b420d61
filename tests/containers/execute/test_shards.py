"""Shards compile a step's files between them, and the step then finds every one in sccache."""

import json
import uuid

import pytest
from demo import BUILD_WHEEL, one_step_project, with_keys
from extensions import HIP, TORCH
from support import kiln, write

ROCM = {"toolchain": "debian-rocm", "gpu_archs": "gfx942"}
CUDA = {"toolchain": "debian-cuda", "gpu_archs": "9.0"}
# The newest torch may be for a later CUDA than the toolchain's.
TORCH_PACKAGES = ["torch", "numpy", "cuda-toolkit==13.0.*"]
FILES = 9
# Longer than a configure probe, as real sources are.
PADDING = f"/* {'.' * 5000} */\n"
GENERATOR = """
    #include <stdio.h>
    int f0(void), f1(void), f2(void);
    int main(void) { printf("int generated(void) { return %d; }\\n", f0() + f1() + f2()); }
    """
MAKEFILE = """
    FLAGS := $(shell cc -c checks/lacks.c -o lacks.o && echo -DWRONG)
    FLAGS += $(shell cc -c checks/has.c -o has.o && echo -DRIGHT) -fPIC -O1 -MD
    solo/all.so: $(patsubst %.c,%.o,$(wildcard f*.c)) generated.o
    \tcc -shared -Wl,--no-undefined $^ -o $@
    %.o: %.c
    \tcc $(FLAGS) -c $< -o $@ && test -f $*.d
    libtool.a: f0.o f1.o
    \tar rcs $@ $^
    libshared.so: f2.o
    \tcc -shared $^ -o $@
    generator: generator.o libtool.a libshared.so
    \tcc generator.o libtool.a -L. -lshared -Wl,-rpath,$(CURDIR) -o $@
    generated.c: generator
    \t./generator > $@
    """
CMAKE = """
    cmake_minimum_required(VERSION 3.20)
    project(solo C)
    include(CheckSymbolExists)
    check_symbol_exists(no_such_symbol stdio.h WRONG)
    check_symbol_exists(puts stdio.h RIGHT)
    configure_file(config.in config.h)
    include_directories(${CMAKE_BINARY_DIR})
    add_compile_options(-O1 -include config.h)
    add_library(tool STATIC f0.c f1.c)
    add_library(shared SHARED f2.c)
    add_executable(generator generator.c)
    target_link_libraries(generator tool shared)
    add_custom_command(OUTPUT generated.c COMMAND generator > generated.c DEPENDS generator)
    file(GLOB sources f[3-9].c)
    add_library(whole MODULE ${sources} generated.c)
    install(TARGETS whole generator DESTINATION ${CMAKE_BINARY_DIR}/installed)
    """
SETUP = """
    from glob import glob
    from setuptools import Extension, setup
    extension = Extension("solo.all", sorted(glob("f*.c")))
    setup(name="solo", version="1", packages=["solo"], ext_modules=[extension])
    """
BUILDS = {
    "make": "make -j2",
    "cmake": "cmake -B /build/b -G Ninja && cmake --build /build/b && cmake --install /build/b\n"
    "cp /build/b/installed/libwhole.so solo",
    "setuptools": "rm pyproject.toml; cp setup.txt setup.py",
}


def project(folder, command, **more):
    unique = uuid.uuid4().hex[:7]
    one_step_project(folder, build=f"{command}\n{BUILD_WHEEL}")
    sources = {
        f"f{n}.c": f"{PADDING}int f{n}(void) {{ return 0x{unique}; }}\n" for n in range(FILES)
    }
    files = {
        "generator.c": GENERATOR + PADDING + f"// {unique}\n",
        "checks/has.c": "#include <stdio.h>\n",
        "checks/lacks.c": "#include <absent.h>\n",
        "config.in": "#cmakedefine WRONG\n#cmakedefine RIGHT\n",
        "Makefile": MAKEFILE,
        "CMakeLists.txt": CMAKE,
        "setup.txt": SETUP,
    }
    # Under a name of its own, no other test's times decide its shares.
    with_keys(folder, name=f"shards-{unique}")
    write(folder / "solo", sources | files | more)
    return folder


@pytest.fixture
def shard(docker_client, store):
    def run(folder, builder, text, code=0):
        options = ["--builder", builder, "--store", store(builder), "--target", "solo"]
        return kiln("build", "cpu", *options, "--shard", text, cwd=folder, code=code)

    return run


def added(done):
    return int(done.stdout.split(" added ")[1].split()[0])


@pytest.mark.parametrize("system", BUILDS)
def test_the_step_finds_all_that_its_shards_compiled(build, shard, store, tmp_path, system):
    folder = project(tmp_path, BUILDS[system])
    before = {*store("bake").glob("v1/*/entry.json")}
    counts = [added(shard(folder, "bake", f"{index}/3")) for index in (1, 2, 3)]
    assert {*store("bake").glob("v1/*/entry.json")} == before
    assert not (folder / "dist").exists()
    # The first one also compiles what the generator needs.
    assert all(0 < count < FILES for count in counts)

    built = build(folder, "bake", "--target", "solo")
    found = built.step("solo")["sccache"]["C/C++"]
    assert found["misses"] == 0
    assert found["hits"] >= FILES
    assert b"kiln-placeholder" not in built.wheel("solo").read_bytes()
    assert "has nothing to do" in shard(folder, "bake", "1/3").stdout

    # Another store has another cache in the builder.
    alone = build(folder, "bake", "--target", "solo", "--store", tmp_path / "other")
    assert alone.step("solo")["sccache"]["C/C++"]["misses"] >= FILES
    assert alone.wheel("solo").read_bytes() == built.wheel("solo").read_bytes()


def test_a_lost_shard_costs_only_its_files(build, shard, builder, tmp_path):
    folder = project(tmp_path, BUILDS["setuptools"])
    compiled = added(shard(folder, builder, "2/2"))
    found = build(folder, builder, "--target", "solo").step("solo")["sccache"]["C/C++"]
    assert found == {"hits": compiled, "misses": FILES - compiled}
    assert compiled in (FILES // 2, FILES // 2 + 1)


def test_a_build_that_needs_real_objects_gets_them(shard, tmp_path):
    # No wrapper sees this use of the objects, and more files are compiled after it.
    checked = "for n in 0 1 2; do cc -c f$n.c; nm f$n.o | grep f$n; done"
    folder = project(tmp_path, f"{checked}\nfor f in f[3-9].c; do cc -c $f; done")
    assert added(shard(folder, "bake", "1/3")) == 3 + 2


@pytest.mark.parametrize(
    "command",
    [
        "for f in f[012].c generator.c; do cc -c $f; done\n"
        "ar csrDT libthin.a f?.o; cc generator.o libthin.a -o run; ./run",
        'python -c "import ctypes, os; '
        "os.system('ls f[012].c | xargs -n1 cc -fPIC -c; cc -shared f?.o -o all.so'); "
        "ctypes.CDLL('./all.so').f0()\"",
        "(mkdir /build/gone; trap 'rm -r /build/gone' EXIT; top=$PWD; cd /build/gone\n"
        "for n in 0 1 2; do cc -c $top/f$n.c; nm f$n.o | grep f$n; done)",
    ],
    ids=["thin archive", "loaded where it is compiled", "folder that a failure deletes"],
)
def test_a_shard_gets_past_a_use_of_its_code(shard, tmp_path, command):
    folder = project(tmp_path, f"{command}\nfor f in f[3-9].c; do cc -c $f; done")
    assert added(shard(folder, "bake", "1/3")) in (3 + 2, 4 + 2)


def test_an_archive_that_is_linked_whole_needs_no_other_share(shard, tmp_path):
    command = """
        for f in f?.c generator.c; do cc -fPIC -c $f; done; ar csr libown.a generator.o
        cc -shared -Wl,--no-undefined f?.o -Wl,--whole-archive libown.a -Wl,--no-whole-archive
        """
    assert added(shard(project(tmp_path, command), "bake", "1/3")) == 1 + 3


def test_a_shard_ends_if_its_build_always_fails(shard, tmp_path):
    archive = "test -f l.a || { for n in 0 1 2; do cc -c f$n.c; done; ar csr l.a f?.o; }"
    folder = project(tmp_path, f"{archive}\ncc -shared l.a -o l.so; false")
    shard(folder, "bake", "1/3", code=1)


def test_a_file_that_does_not_compile_fails_its_shard_alone(shard, tmp_path):
    folder = project(tmp_path, "cc -c f0.c", **{"f0.c": f"{PADDING}int broken(\n"})
    options = ["--builder", "bake", "--store", tmp_path / "store", "--target", "solo", "--json"]
    done = [
        kiln("build", "cpu", *options, "--shard", text, cwd=folder, code=None)
        for text in ("1/2", "2/2")
    ]
    failed, passed = sorted(done, key=lambda each: not each.returncode)
    assert (failed.returncode, passed.returncode) == (1, 0)
    assert "f0.c" in failed.stderr
    assert "added 0" in json.loads(passed.stdout)["summary"]


def test_shards_follow_the_last_known_times(build, shard, tmp_path):
    slow = "".join(f"int g{n}(int x) {{ return x * {n} % 7; }}\n" for n in range(1500))
    folder = project(
        tmp_path, "for f in f*.c; do cc -O2 $(cat flags) -c $f; done", **{"f4.c": slow}
    )
    build(write(folder, {"solo/flags": f"-DA{uuid.uuid4().hex}"}), "bake", "--target", "solo")
    write(folder, {"solo/flags": f"-DB{uuid.uuid4().hex}"})
    assert [added(shard(folder, "bake", text)) for text in ("1/2", "2/2")] == [1, FILES - 1]


@pytest.mark.parametrize(
    ("files", "variant", "packages"),
    [
        pytest.param(HIP, ROCM, ["scikit-build-core"], id="HIP"),
        pytest.param(TORCH, CUDA, TORCH_PACKAGES, id="torch", marks=pytest.mark.proof),
    ],
)
def test_gpu_files_are_shared_out(build, shard, tmp_path, files, variant, packages):
    kernel = f"__global__ void run_{uuid.uuid4().hex}() {{}}\n{PADDING}"
    (name,) = (name for name in files if name.startswith("scale."))
    files = {
        path: text.replace(f'"{name}"', f'"{name}", "b{name}"').replace(
            f" {name}", f" {name} b{name}"
        )
        for path, text in files.items()
    }
    files[f"b{name}"] = "#include <hip/hip_runtime.h>\n" * (variant is ROCM) + kernel
    files[name] += kernel.replace("run_", "also_")
    component = {"source": {"path": "solo"}, "python_packages": [*packages, "six"]}
    component["force_gpu_archs"] = True
    stack = {"name": "shards", "variants": {"cpu": variant}, "components": {"solo": component}}
    write(write(tmp_path, {"kiln.yaml": json.dumps(stack)}) / "solo", files)
    first, second = (added(shard(tmp_path, "bake", text)) for text in ("1/2", "2/2"))
    (found,) = build(tmp_path, "bake", "--target", "solo").step("solo")["sccache"].values()
    assert first == second > 0
    assert found == {"hits": first + second, "misses": 0}
