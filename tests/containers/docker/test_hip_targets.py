"""HIP is cached for each GPU target, and gives the objects that the compiler itself gives."""

import json
import shutil
import uuid
import zipfile

import debian_sources
import pytest
import yaml
from demo import BUILD_WHEEL, one_step_project, with_keys
from rocm_source.debian_sources import checks_validity
from support import ROOT, write

from kiln.host.mirrors import host_settings
from kiln.sources.index import Index

# Runs a command through kiln's wrappers. Then the real clang compiles each HIP file again, whole,
# from the arguments that the launcher would give it.
COMPARE = """
import filecmp, json, os, subprocess, sys
from pathlib import Path
sys.path.append("/kiln")
import hip, launcher

wrapper = Path(os.environ["HIPCXX"]).resolve()
noting = 'python -c "import json, os, sys; print(json.dumps([os.getcwd(), *sys.argv[1:]]))" "$@"'
head, _, last = wrapper.read_text().rstrip().rpartition("\\n")
wrapper.write_text(f"{head}\\n{noting} >> /build/calls\\n{last}\\n")
subprocess.run(sys.argv[1], shell=True, check=True, stdout=sys.stderr)
same = {}
for folder, *words in map(json.loads, open("/build/calls")):
    sources = [*filter(launcher.SOURCE.fullmatch, words)]
    if launcher.is_hip_compile(words) and "CMakeScratch" not in folder + sources[0]:
        made = Path(folder, words[words.index("-o") + 1])
        made.rename(ours := made.with_suffix(".ours"))
        real = wrapper.with_name(f"kiln-{wrapper.name}")
        cuid = hip.cuid(words, [os.path.join(folder, sources[0])])
        subprocess.run([real, *words, *cuid], cwd=folder, check=True)
        same[made.name] = filecmp.cmp(made, ours, shallow=False)
print(json.dumps(same))
"""
KERNEL = """
#include <hip/hip_runtime.h>
__device__ static int v;
__global__ void {}(int *x) {{ *x = v + 0x{}; }}
"""
TWO = "--offload-arch=gfx90a --offload-arch=gfx942:xnack-"


def clang_21():
    """The toolchain of `make proof-rocm`, less its libraries."""
    stack = yaml.safe_load((ROOT / "tests/rocm_source/toolchain.yaml").read_text())
    toolchain = stack["variants"]["rocm"]["toolchain"]
    del toolchain["runtime"]
    if not checks_validity():
        setting = "echo 'Acquire::Check-Valid-Until \"false\";' > /etc/apt/apt.conf.d/validity"
        toolchain["before_packages"].insert(0, setting)
    return toolchain | {"packages": ["hipcc", "libamdhip64-dev"]}


CLANGS = [
    pytest.param(17, marks=pytest.mark.slow),
    pytest.param(21, marks=pytest.mark.proof),
]


@pytest.fixture
def step(build, tmp_path):
    """Runs a command in a step, and returns the step's receipt and which objects were the same."""
    name = f"hip{uuid.uuid4().hex}"

    def run(clang, command, gpus="gfx90a;gfx942", compare=True, **keys):
        write(tmp_path, {"solo/compare.py": COMPARE, "solo/command.sh": command})
        start = "python compare.py 'sh -e command.sh'" if compare else "sh -e command.sh; echo {}"
        one_step_project(tmp_path, build=f"{start} > solo/same.json; {BUILD_WHEEL}", **keys)
        toolchain = "debian-rocm" if clang == 17 else clang_21()
        variants = {"cpu": {"toolchain": toolchain, "gpu_archs": gpus}}
        built = build(with_keys(tmp_path, name=name, variants=variants), "bake", "--target=solo")
        with zipfile.ZipFile(built.wheel("solo")) as wheel:
            return built.step("solo"), json.loads(wheel.read("solo/same.json"))

    return run


@pytest.mark.parametrize("clang", CLANGS)
def test_another_list_compiles_only_its_new_targets(step, clang, tmp_path):
    write(tmp_path, {f"solo/{n}.hip": KERNEL.format(n, uuid.uuid4().hex[:6]) for n in "ab"})
    flags = "$(for gpu in $(echo $KILN_GPU_ARCHS | tr ';' ' '); do echo --offload-arch=$gpu; done)"
    command = f"""
        for name in a b; do hipcc {flags} -fPIC -c $name.hip -o $name.o; done
        gcc -shared a.o b.o -o both.so
        """
    # The host's part holds the code of every target, so a new list compiles it again.
    for gpus, hits, misses in (
        ("gfx90a;gfx942", 0, 3),
        ("gfx908;gfx90a;gfx942", 2, 2),
        ("gfx942", 1, 1),
    ):
        receipt, same = step(clang, command, gpus, compare=hits == 2)
        assert receipt["sccache"]["HIP"] == {"hits": 2 * hits, "misses": 2 * misses}
        assert receipt["hip"] == {"split": 2, "whole": 0}
        assert same == ({"a.o": True, "b.o": True} if hits == 2 else {})


@pytest.mark.parametrize("clang", CLANGS)
def test_flags_change_no_byte_and_what_cannot_be_split_is_counted(step, clang, tmp_path):
    write(tmp_path, {"solo/a.hip": KERNEL.format("a", uuid.uuid4().hex[:6])})
    ways = ["-g -Wall -Werror -Xarch_gfx90a -DX -MD -MT a -MF a.d", "-fgpu-rdc"]
    ways += ["--offload-compress"] if clang == 21 else []
    lines = [f"$HIPCXX -O2 {TWO} {way} -c a.hip -o {n}.o" for n, way in enumerate(ways)]
    receipt, same = step(clang, "\n".join([*lines, "grep -q hip_runtime.h a.d"]))
    assert list(same.values()) == [True] * len(ways)
    assert receipt["hip"] == {"split": len(ways) - 1, "whole": 1}


@pytest.mark.proof
@pytest.mark.parametrize("clang", [17, 21])
def test_embers_objects_are_the_compilers_own(step, clang, tmp_path):
    shutil.copytree(ROOT / "csrc", tmp_path / "solo/csrc")
    command = """
        cmake -S csrc -B /build/cmake -G Ninja -DCMAKE_BUILD_TYPE=Release \\
            -DEMBER_BACKEND=rocm "-DCMAKE_HIP_ARCHITECTURES=$KILN_GPU_ARCHS"
        cmake --build /build/cmake
        """
    receipt, same = step(clang, command)
    assert list(same.values()) == [True] * len(list(ROOT.glob("csrc/gpu/*.cu")))
    assert receipt["hip"]["whole"] == 0


# As torch's build does for its own headers, and its CUDAExtension for an extension's sources.
HIPIFY = """
import os
from hipify import hipify_python
for folder in ("torch", "conv"):
    hipify_python.hipify(
        project_directory=os.path.abspath(folder),
        output_directory=os.path.abspath(folder),
        includes=["*"],
        is_pytorch_extension=folder == "conv",
        show_progress=False,
    )
"""
TORCH_FLAGS = (
    "-fPIC -D__HIP_PLATFORM_AMD__=1 -DUSE_ROCM=1 -DCUDA_HAS_FP16=1 -D__HIP_NO_HALF_OPERATORS__=1 "
    "-D__HIP_NO_HALF_CONVERSIONS__=1 -O3 -std=c++17 -fno-gpu-rdc "
    # These stand in for the headers that torch's own CMake writes.
    "-DC10_USING_CUSTOM_GENERATED_MACROS -DC10_HIP_NO_CMAKE_CONFIGURE_FILE"
)


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    """causal-conv1d's kernels, and of torch's source its hipify and the headers of c10."""
    work, index, pin = (
        tmp_path_factory.mktemp("extension"),
        Index(host_settings()),
        "causal-conv1d==1.7.0",
    )
    ((name, sha256),) = index.files(pin, "sdist").items()
    index.download(pin, name, sha256, work / name)
    shutil.unpack_archive(work / name, work / "release")
    shutil.copytree(next(work.glob("release/*/csrc")), work / "solo/conv")
    torch = debian_sources.unpack("pytorch", work)
    shutil.copytree(torch / "c10", work / "solo/torch/c10")
    shutil.copytree(torch / "torch/utils/hipify", work / "solo/hipify")
    return write(work / "solo", {"convert.py": HIPIFY})


@pytest.mark.proof
@pytest.mark.parametrize("clang", [17, 21])
def test_a_torch_extensions_objects_are_the_compilers_own(step, clang, extension, tmp_path):
    shutil.copytree(extension, tmp_path / "solo")
    compiling = f"hipcc -Itorch {TORCH_FLAGS} {TWO} -c conv/causal_conv1d_update.hip -o update.o"
    receipt, same = step(clang, f"python convert.py\n{compiling}")
    assert same == {"update.o": True}
    assert receipt["hip"] == {"split": 1, "whole": 0}
