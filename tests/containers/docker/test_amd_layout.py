"""The settings of `amd-rocm` and kiln's wrappers, on AMD's layout around Debian's compilers."""

import json
import uuid
import zipfile

import pytest
import yaml
from gpu_code import amd_bundles
from support import ROOT, python_project, write

from kiln import resources

GPUS = {"gfx90a", "gfx942"}
# Without HIP's headers, a file compiles in a fraction of the time.
KERNEL = """
__attribute__((device)) int on_the_gpu = 0x{number};
extern "C" int answer() {{ return 0x{number}; }}
"""
CMAKE = """
cmake_minimum_required(VERSION 3.25)
project(kernels LANGUAGES CXX HIP)
add_library(language SHARED language.hip)
find_package(hip REQUIRED)
add_library(package SHARED package.cpp)
target_link_libraries(package PRIVATE hip::device)
install(TARGETS language package DESTINATION motor)
"""
BUILD = """
mkdir "$KILN_OUT/motor"
echo '#include <hip/hip_runtime.h>' > headers.hip
hipcc --offload-arch=gfx942 --offload-host-only -M headers.hip | grep '/opt/rocm.*/hip_runtime.h'
flags="-nogpuinc -fPIC --offload-arch=gfx90a --offload-arch=gfx942"
hipcc $flags -c hipcc.hip
hipcc $flags -shared hipcc.o -o "$KILN_OUT/motor/libhipcc.so"
amdclang++ $flags -c amdclang.hip
amdclang++ $flags --hip-link -shared amdclang.o -o "$KILN_OUT/motor/libamdclang.so"
cmake -B /build/cmake -G Ninja --install-prefix "$KILN_OUT" -DCMAKE_PREFIX_PATH="$ROCM_PATH" \\
    -DCMAKE_CXX_COMPILER=amdclang++ -DCMAKE_CXX_FLAGS=-nogpuinc -DCMAKE_HIP_FLAGS=-nogpuinc \\
    -DCMAKE_HIP_ARCHITECTURES="$KILN_GPU_ARCHS" -DGPU_TARGETS="$KILN_GPU_ARCHS"
cmake --build /build/cmake
cmake --install /build/cmake
cat /opt/rocm/llvm/bin/*.cfg > "$KILN_OUT/motor/configuration.txt"
"""
SOURCES = ["hipcc.hip", "amdclang.hip", "language.hip", "package.cpp"]
LOAD = """
import ctypes, pathlib
answers = {ctypes.CDLL(p).answer() for p in pathlib.Path(__file__).parent.glob("*.so")}
"""


def toolchain():
    """All of the shipped `amd-rocm` but its images, their size and what it installs with apt."""
    shipped = yaml.safe_load((resources.TOOLCHAINS / "amd-rocm.yaml").read_text())
    layout = (ROOT / "tests/amd_layout.sh").read_text()

    def on_debian(settings):
        apart = ("extends", "image", "before_packages", "packages", "disk")
        kept = {key: value for key, value in settings.items() if key not in apart}
        return kept | {"setup": [layout, *settings.get("setup", [])]}

    return on_debian(shipped) | {"extends": "debian-rocm", "runtime": on_debian(shipped["runtime"])}


def project(folder, **parts):
    variants = {"rocm": {"toolchain": toolchain(), "gpu_archs": sorted(GPUS)}}
    stack = {"name": f"amd{uuid.uuid4().hex}", "variants": variants, **parts}
    return write(folder, {"kiln.yaml": json.dumps(stack)})


@pytest.fixture(scope="module")
def kernels(build, tmp_path_factory):
    """A project with a library for each way to compile HIP, its build, and what each answers."""
    folder, number = tmp_path_factory.mktemp("amd"), uuid.uuid4().hex[:6]
    files = {f"csrc/{name}": KERNEL.format(number=number) for name in SOURCES}
    files |= {"csrc/CMakeLists.txt": CMAKE, **python_project("motor", LOAD, folder="engine")}
    step = {"source": {"path": "csrc"}, "build": BUILD, "gpu_libraries": "motor/*.so"}
    project(write(folder, files), engine={"source": {"path": "engine"}, "kernels": step})
    return folder, build(folder, "bake", variant="rocm"), int(number, 16)


def test_hipcc_amdclang_and_cmake_compile_with_amds_configuration(kernels, run_in):
    _, built, answer = kernels
    assert "warning" not in built.log
    assert "+rocm72-" in built.wheel("engine").name
    assert "manylinux" in built.wheel("engine").name
    with zipfile.ZipFile(built.wheel("engine")) as wheel:
        configuration = wheel.read("motor/configuration.txt").decode()
        for name in SOURCES:
            library = wheel.read(f"motor/lib{name.partition('.')[0]}.so")
            assert amd_bundles(library) == [GPUS], name
            # Only -frtlib-add-rpath, of rocm.cfg, leaves this folder in a library.
            assert b"/opt/rocm-7.2.3/lib" in library, name
    assert configuration.startswith("@rocm.cfg\n" * 5)
    found = run_in(built.image, "python", "-c", "import motor; print(motor.answers)")
    assert found == f"{{{answer}}}\n"


def test_each_of_those_compiles_is_cached(kernels, build):
    folder, first, _ = kernels
    write(folder, {"csrc/unrelated.txt": ""})
    second = build(folder, "bake", "--target=kernels", variant="rocm")
    # A part for each GPU, and the host's.
    parts = len(SOURCES) * (len(GPUS) + 1)
    assert first.step("kernels")["sccache"]["HIP"]["misses"] >= parts
    assert second.step("kernels")["sccache"]["HIP"]["hits"] >= parts
    assert second.step("kernels")["sccache"]["HIP"]["misses"] == 0


@pytest.mark.slow
def test_a_prefix_below_opt_rocm_leaves_its_link(build, run_in, tmp_path):
    made = '"$KILN_OUT/opt/rocm/extra"'
    extra = {"prefix": "/opt/rocm/extra", "build": f"mkdir -p {made}; echo extra > {made}/note"}
    both = ["/opt/rocm/.info/version", "/opt/rocm/extra/note"]
    user = {"source": {"path": "user"}, "needs": ["extra"]}
    user["build"] = f'cat {" ".join(both)}; python -m build -wn --outdir "$KILN_OUT"'
    project(write(tmp_path, python_project("user")), components={"extra": extra, "user": user})
    image = build(tmp_path, "bake", "--target=base", variant="rocm").image
    assert run_in(image, "readlink", "/opt/rocm") == "/etc/alternatives/rocm\n"
    assert run_in(image, "cat", *both) == "7.2.3\nextra\n"
