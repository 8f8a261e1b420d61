"""Whatever a project does with its compilers gives what it gives without kiln, cached once."""

import json
import uuid
import zipfile

import pytest
from demo import BUILD_WHEEL, one_step_project
from support import ROOT, write

C_FILE = "int {name}(void) {{ return 0x{unique}; }}\n"
HIP_FILE = "#include <hip/hip_runtime.h>\n__global__ void set(int *x) {{ *x = 0x{unique}; }}\n"
CUDA_FILE = "__global__ void set(int *x) {{ *x = 0x{unique}; }}\n"
CMAKE_FILE = """
    cmake_minimum_required(VERSION 3.20)
    project(own C)
    find_program(CACHE_PROGRAM sccache REQUIRED)
    set(CMAKE_C_COMPILER_LAUNCHER ${CACHE_PROGRAM})
    add_library(own SHARED launched.c)
    """
CUDA = {"toolchain": "debian-cuda", "gpu_archs": "9.0"}
ROCM = {"toolchain": "debian-rocm", "gpu_archs": "gfx942"}


def source(template, name=""):
    """A file that no cache has seen."""
    return template.format(name=name, unique=uuid.uuid4().hex[:7])


def answers(commands):
    """A script that writes down what each of these prints, and how it ends."""
    return "".join(
        f"echo '$' {index}; ({command}) 2>&1; echo ended with $?\n"
        for index, command in enumerate(commands)
    )


@pytest.fixture(scope="module")
def run(build, run_in, tmp_path_factory):
    """Runs a script in a step. `plain` runs another in its toolchain, without kiln."""

    class Run:
        def __init__(self, script, files, variant=None, **component):
            command = f"{{\n{script}\n}} > solo/output.txt\n{BUILD_WHEEL}"
            self.folder = one_step_project(
                tmp_path_factory.mktemp("compilers"), build=command, **component
            )
            stack = json.loads((self.folder / "kiln.yaml").read_text())
            # Steps of one name take turns at their cache.
            stack["name"] = "compilers"
            stack["variants"] = {"cpu": variant or stack["variants"]["cpu"]}
            write(self.folder, {"kiln.yaml": json.dumps(stack)})
            write(self.folder / "solo", files)
            self.built = build(self.folder, "bake", "--target", "wheels")
            self.counts = self.built.step("solo")["sccache"]
            with zipfile.ZipFile(self.built.wheel("solo")) as wheel:
                self.output = wheel.read("solo/output.txt").decode()

        def plain(self, script):
            image = build(self.folder, "bake", "--target", "toolchain").image
            enter = "export LC_ALL=C.UTF-8; mkdir /build; cp -R /in /build/src; cd /build/src"
            volumes = [f"{self.folder / 'solo'}:/in:ro"]
            return run_in(image, "sh", "-c", f"{enter}\n{script}", volumes=volumes)

    return Run


def test_a_project_that_uses_sccache_itself_is_cached_once(run):
    ways = {
        "bare": "gcc",
        "launcher": "sccache gcc",
        "twice": "sccache sccache gcc",
        "paths": "/opt/venv/bin/sccache /usr/bin/gcc",
        "variable": "$CC",
        "path_in_variable": "$CXX -x c",
        "python": "$(python -c 'import sysconfig; print(sysconfig.get_config_var(\"CC\"))')",
        "no_environment": "env -i PATH=$PATH gcc",
        "own_copy": "./own/sccache gcc",
    }
    compiles = [f"{way} -c {name}.c -o {name}.o" for name, way in ways.items()]
    script = [
        "mkdir own; cp /opt/venv/bin/.kiln/sccache own/sccache",
        "sccache --start-server",
        *compiles,
        "sccache --zero-stats; sccache --stop-server; rm *.o",
        *compiles,
        "sccache --show-stats --stats-format=json",
    ]
    files = {f"{name}.c": source(C_FILE, name) for name in ways}
    done = run("\n".join(script), files, env={"CC": "sccache gcc", "CXX": "/usr/bin/g++ -O1"})
    assert done.counts == {"C/C++": {"hits": len(ways), "misses": len(ways)}}
    assert json.loads(done.output)["stats"]["cache_hits"]["counts"] == {"C/C++": len(ways)}
    assert "warning" not in done.built.log


def test_cmake_may_find_sccache_and_launch_with_it(run):
    script = """
        cmake -B /build/own -G Ninja -DCMAKE_PREFIX_PATH=/opt/venv >&2
        cmake --build /build/own >&2
        cmake --build /build/own --clean-first >&2
        """
    done = run(script, {"CMakeLists.txt": CMAKE_FILE, "launched.c": source(C_FILE, "launched")})
    assert done.counts == {"C/C++": {"hits": 1, "misses": 1}}


def test_gcc_answers_as_it_does_without_kiln(run):
    commands = [
        "gcc --version",
        "c++ -dumpfullversion -dumpversion",
        "gcc -c good.c -dumpversion",
        "gcc -c good.c -print-file-name=libgcc.a",
        "gcc -print-search-dirs",
        "gcc -E good.c",
        "gcc -MM -c good.c",
        "gcc -x c -c - -o piped.o < good.c && sha256sum piped.o",
        "gcc -c good.c -o /dev/null && test -c /dev/null",
        "gcc -c bad.c",
        "gcc -c absent.c",
        "gcc -c --no-such-option good.c",
        *["gcc -Wall -c warns.c && sha256sum warns.o"] * 2,
        *["gcc -c good.c -MD -MF good.d && cat good.d && rm good.d"] * 2,
        *["gcc -c good.c -fstack-usage && cat good.su && rm good.su"] * 2,
        "gcc -shared good.o -o good.so && sha256sum good.so",
        "gcc good.o",
        'echo "$CC$CXX"',
    ]
    files = {
        "good.c": source(C_FILE, "good"),
        "bad.c": "int bad(void) { return missing; }\n",
        "warns.c": "void warns(void) { int unused; }\n",
    }
    script = answers(commands)
    done = run(f"set +e\n{script}", files)
    assert done.output == done.plain(script)
    assert "warning: solo" not in done.built.log


def test_what_cannot_be_cached_still_compiles_and_is_counted(run):
    files = {
        "odd": '#!/bin/sh\n[ "$1" = -c ] && echo compiled "$2"\n',
        "a.c": "int a;",
        "embeds.c": '__asm__(".incbin \\"a.c\\"");',
    }
    script = "chmod +x odd; sccache ./odd -c a.c; gcc -c embeds.c; gcc -fstack-usage -c a.c"
    done = run(script, files)
    assert done.output == "compiled a.c\n"
    assert done.built.step("solo")["uncached"] == {
        "a file that the assembler includes": 1,
        "other outputs": 1,
    }
    assert (done.counts, "warning" in done.built.log) == ({}, False)


def test_a_failure_of_sccache_costs_no_compile_and_is_explained(run):
    breaking = "printf '#!/bin/sh\\necho out of order >&2; exit 2' > /build/broken"
    script = f"""
        real=/opt/venv/bin/.kiln/sccache; mv $real /build/real
        {breaking}; install /build/broken $real
        gcc -c a.c; mv /build/real $real; ls a.o
        """
    done = run(script, {"a.c": source(C_FILE, "a")})
    assert done.output == "a.o\n"
    assert (
        "on 1 of the compiles, which then ran without it. It said: out of order" in done.built.log
    )


def test_files_that_use_a_precompiled_header_are_cached(run):
    script = """
        for _ in 1 2; do gcc -x c-header -c all.h -o all.h.gch; gcc -include all.h -c a.c; done
        """
    done = run(script, {"all.h": "#include <stdio.h>\n", "a.c": source(C_FILE, "a")})
    assert done.counts == {"C/C++": {"hits": 1, "misses": 1}}
    assert done.built.step("solo")["uncached"] == {"a precompiled header": 2}


def compare(run, seed, cases, languages, variant=None):
    files = {"compile_cases.py": (ROOT / "tests/compile_cases.py").read_text()}
    done = run(
        f"python compile_cases.py {seed} {cases} {languages} # {uuid.uuid4()}", files, variant
    )
    found = json.loads(done.output)
    assert found["differences"] == []
    assert found["compared"] >= 3 * cases
    assert sum(each["hits"] for each in done.counts.values()) >= cases // 2
    assert "warning: solo" not in done.built.log


@pytest.mark.parametrize(
    ("languages", "cases", "variant"),
    [("C C++", 36, None), ("clang", 8, ROCM), ("HIP", 2, ROCM), ("CUDA", 2, CUDA)],
)
def test_a_warm_cache_gives_the_bare_compilers_bytes(run, languages, cases, variant):
    compare(run, 1, cases, languages, variant)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 3])
@pytest.mark.parametrize(
    ("languages", "cases", "variant"),
    [("C C++", 72, None), ("clang HIP", 29, ROCM), ("CUDA", 13, CUDA)],
)
def test_a_warm_cache_gives_the_bare_compilers_bytes_in_every_way(
    run, seed, languages, cases, variant
):
    compare(run, seed, cases, languages, variant)


def test_a_toolchain_that_cannot_compile_stops_the_step_before_its_build(refused, tmp_path):
    one_step_project(tmp_path, build="sleep 600", env={"CXX": "g++ -nostdinc++"})
    message = refused(write(tmp_path, {"solo/late.cpp": ""}), "bake", "--target=wheels")
    assert "cannot compile and link a small C++ file" in message
    assert "new: No such file" in message


def test_a_hit_restores_an_object_that_the_bundler_wrote(run):
    command = "$HIPCXX -nogpuinc --offload-arch=gfx942 -fgpu-rdc -c a.hip; sha256sum a.o; rm a.o\n"
    done = run(command * 2, {"a.hip": source(C_FILE, "a")}, ROCM)
    first, second = done.output.splitlines()
    assert (second, done.counts) == (first, {"HIP": {"hits": 1, "misses": 1}})


@pytest.mark.slow
def test_hip_is_cached_beneath_hipcc_however_that_is_called(run):
    # Without the variable, this hipcc is like those that never had it.
    ways = ["env -u HIP_CLANG_LAUNCHER /usr/bin/hipcc", "hipcc", "sccache hipcc"]
    flags = "-x hip --offload-arch=gfx942 -cuid=same -c gpu.hip -o gpu.o && sha256sum gpu.o"
    questions = ["command -v hipcc", "hipconfig --hipclangpath", "$HIPCXX --version"]
    questions += ["hipcc --offload-arch=gfx942 --version"]
    done = run(
        answers([*(f"{way} {flags}" for way in ways), f"$HIPCXX {flags}", *questions]),
        {"gpu.hip": source(HIP_FILE)},
        ROCM,
    )
    assert done.counts == {"HIP": {"hits": 4, "misses": 4}}
    plain = answers([*[f"hipcc {flags}"] * len(ways), f"$HIPCXX {flags}", *questions])
    assert done.output == done.plain(f"HIPCXX=/usr/bin/clang++-17\n{plain}")
    assert "warning: solo" not in done.built.log


@pytest.mark.slow
def test_forced_archs_give_the_object_of_the_variants_list(run):
    command = "hipcc -x hip --offload-arch={} -cuid=same -c gpu.hip -o gpu.o && sha256sum gpu.o"
    done = run(command.format("native"), {"gpu.hip": source(HIP_FILE)}, ROCM, force_gpu_archs=True)
    assert done.output == done.plain(command.format("gfx942"))


@pytest.mark.proof
def test_nvcc_answers_as_without_kiln_and_is_cached_by_its_path(run):
    nvcc = "/usr/local/cuda/bin/nvcc"
    questions = answers(
        [
            f'{nvcc} .c -Xcompiler "-dumpfullversion -dumpversion" 2>&1 | grep "^[0-9]"',
            f"{nvcc} --version",
            f"{nvcc} --no-such-option",
            f"{nvcc} -c bad.cu",
        ]
    )
    compiles = "".join(f"{way} -c gpu.cu -o gpu.o\n" for way in (nvcc, "nvcc", "sccache nvcc"))
    files = {"gpu.cu": source(CUDA_FILE), "bad.cu": "int bad() { return missing; }\n"}
    done = run(f"{compiles}set +e\n{questions}", files, CUDA)
    assert done.counts["CUDA"] == {"hits": 2, "misses": 1}
    assert done.output == done.plain(questions)
    assert "warning: solo" not in done.built.log


@pytest.mark.proof
def test_an_nvcc_that_is_newer_than_sccache_is_cached(run):
    ways = ("nvcc", "sccache nvcc", "nvcc -rdc=true")
    script = "".join(f"{way} -c gpu.cu -o gpu.o; grep -c nv_fatbin gpu.o\n" for way in ways)
    done = run(
        f"{script}gcc -c host.c; nvcc --version",
        {"gpu.cu": source(CUDA_FILE), "host.c": source(C_FILE, "host")},
        CUDA,
        python_packages=[f"nvidia-{each}==13.3.*" for each in ("cuda-nvcc", "cuda-crt", "nvvm")]
        + ["nvidia-cuda-runtime==13.3.*"],
    )
    assert "release 13.3" in done.output
    assert done.counts == {"C/C++": {"hits": 0, "misses": 1}, "CUDA": {"hits": 1, "misses": 2}}
    assert "warning: solo" not in done.built.log
