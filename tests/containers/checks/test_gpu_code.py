"""`kiln inspect` and the GPU gate, on what real compilers made and beside their own tools."""

import json
import random
import re
import struct
import time
import zlib
from collections import Counter

import pytest
import zstandard
from gpu_code import section
from support import kiln, kiln_json, make_wheel, write

from kiln.binaries.library import of_path
from kiln.errors import InputError

KERNEL = "__global__ void double_it(float *x) { x[0] *= 2; }\n"
HIP = f"#include <hip/hip_runtime.h>\n{KERNEL}"
LOOSE_AMD = ["gfx906", "gfx90a:xnack+", "gfx942:sramecc+:xnack-", "gfx1151"]
LOOSE_NVIDIA = ["sm_80", "sm_90", "sm_90a", "sm_120a"]

ROCM_BUILD = f"""
hipcc --offload-arch=gfx942 --offload-arch=gfx1151 -fPIC -shared k.hip -o $KILN_OUT/libwhole.so
hipcc --offload-arch=gfx942 -fPIC -shared k.hip -o $KILN_OUT/libdropped.so
for target in {" ".join(LOOSE_AMD)}; do
  /usr/bin/clang-17 -x c /dev/null -target amdgcn-amd-amdhsa -mcpu=$target -nogpulib \\
    -o $KILN_OUT/$target.co
done
objcopy -O binary -j .hip_fatbin $KILN_OUT/libwhole.so bundle
clang-offload-bundler-17 --list --type=o --input=bundle > $KILN_OUT/bundler.txt
readelf --wide --version-info $KILN_OUT/libwhole.so > $KILN_OUT/readelf.txt
"""
CUDA_BUILD = f"""
link="-shared -Xcompiler -fPIC -cudart none k.cu -gencode arch=compute_100a,code=sm_100a"
more="-gencode arch=compute_90a,code=sm_90a -gencode arch=compute_120f,code=sm_120f"
more="$more -gencode arch=compute_80,code=compute_80"
nvcc $link $more --compress-mode none -o $KILN_OUT/libwhole.so
nvcc $link $more -Xfatbin -compress-all -o $KILN_OUT/libpacked.so
nvcc $link -o $KILN_OUT/libdropped.so
nvcc -ptx -arch=compute_80 k.cu -o $KILN_OUT/k.ptx
for target in {" ".join(LOOSE_NVIDIA)}; do
  $CUDA_HOME/bin/ptxas -arch=$target $KILN_OUT/k.ptx -o $KILN_OUT/$target.cubin
done
$CUDA_HOME/bin/cuobjdump $KILN_OUT/libpacked.so > $KILN_OUT/cuobjdump.txt
"""
VARIANTS = {
    "rocm": ("gfx942 gfx1151", {"build": ROCM_BUILD}),
    "cuda": ("9.0a 10.0a", {"build": CUDA_BUILD, "python_packages": "nvidia-cuda-cuobjdump"}),
}


def project(folder, variant, excused):
    asked, kernels = VARIANTS[variant]
    kernels = {"source": {"path": "csrc"}, "missing_gpu_archs": excused, **kernels}
    stack = {
        "name": "samples",
        "variants": {variant: {"toolchain": f"debian-{variant}", "gpu_archs": asked}},
        "engine": {"source": {"path": "csrc"}, "build": "false", "kernels": kernels},
    }
    return write(folder, {"kiln.yaml": json.dumps(stack), "csrc/k.hip": HIP, "csrc/k.cu": KERNEL})


@pytest.fixture(scope="module")
def samples(build, refused, store, tmp_path_factory):
    """For each variant: the gate's refusal, and the files once their gaps are declared."""
    made = {}
    for variant, dropped in (("rocm", "gfx1151"), ("cuda", "9.0a")):
        folder, options = tmp_path_factory.mktemp(variant), ["--target", "kernels"]
        excused = {"*.cubin": "10.0a", "*.ptx": "10.0a"}
        message = refused(project(folder, variant, excused), "bake", *options, variant=variant)
        project(folder, variant, excused | {"libdropped.so": dropped})
        built = build(folder, "bake", *options, variant=variant)
        assert built.step("kernels")["cached"], "a refusal cost a second compile"
        made[variant] = message, built.out / "kernels"
    return made


@pytest.fixture(scope="module")
def rocm(samples):
    return samples["rocm"][1]


@pytest.fixture(scope="module")
def cuda(samples):
    return samples["cuda"][1]


def code_in(path):
    (library,) = of_path(path)
    return library.gpu_code


def test_a_library_that_drops_an_architecture_fails_the_build(samples):
    assert '"kernels": libdropped.so lacks gfx1151: it holds gfx942\n' in samples["rocm"][0]
    assert '"kernels": libdropped.so lacks sm_90a: it holds sm_100a\n' in samples["cuda"][0]
    assert "libwhole" not in samples["rocm"][0] + samples["cuda"][0]


def test_amd_code_is_what_llvm_lists(rocm):
    listed = re.findall(r"amdhsa--(\S+)", (rocm / "bundler.txt").read_text())
    assert sorted(code_in(rocm / "libwhole.so")) == sorted(listed) == ["gfx1151", "gfx942"]
    assert [next(iter(code_in(rocm / f"{target}.co"))) for target in LOOSE_AMD] == LOOSE_AMD


def test_symbol_versions_are_what_readelf_lists(rocm):
    listed = re.findall(r"Name: (\S+)  Flags", (rocm / "readelf.txt").read_text())
    (library,) = of_path(rocm / "libwhole.so")
    assert sorted(v for versions in library.versions.values() for v in versions) == sorted(listed)
    assert library.versions["libc.so.6"]["GLIBC_2.2.5"].startswith("__cxa_")


def test_nvidia_code_is_what_cuobjdump_lists_compressed_or_not(cuda):
    listing = re.findall(
        r"Fatbin (elf|ptx) code:\n=+\narch = sm_(\w+)", (cuda / "cuobjdump.txt").read_text()
    )
    listed = Counter(f"{'sm' if kind == 'elf' else 'compute'}_{arch}" for kind, arch in listing)
    assert set(listed) == {"sm_90a", "sm_100a", "sm_120f", "compute_80"}
    for name in ("libwhole.so", "libpacked.so"):
        assert {target: code.count for target, code in code_in(cuda / name).items()} == listed
    assert (cuda / "libpacked.so").stat().st_size < (cuda / "libwhole.so").stat().st_size
    assert code_in(cuda / "libpacked.so")["sm_90a"] == code_in(cuda / "libwhole.so")["sm_90a"]
    assert [next(iter(code_in(cuda / f"{t}.cubin"))) for t in LOOSE_NVIDIA] == LOOSE_NVIDIA


def compressed(bundle, version, method):
    """Debian's LLVM 17 cannot write these. `make proof` reads those of real ROCm releases."""
    body = (zlib.compress, zstandard.compress)[method](bundle)
    layout = {1: "<4sHHI8x", 2: "<4sHHII8x", 3: "<4sHHQQ8x"}[version]
    sizes = [struct.calcsize(layout) + len(body), len(bundle)][version == 1 :]
    packed = struct.pack(layout, b"CCOB", version, method, *sizes) + body
    return packed + bytes(-len(packed) % 4096)


@pytest.mark.parametrize(("version", "method"), [(1, 0), (1, 1), (2, 0), (2, 1), (3, 1)])
def test_compressed_bundles_hold_the_same(rocm, tmp_path, version, method):
    bundle = section((rocm / "libwhole.so").read_bytes(), ".hip_fatbin")
    (tmp_path / "k.co").write_bytes(compressed(bundle, version, method) * 2)
    once, twice = code_in(rocm / "libwhole.so"), code_in(tmp_path / "k.co")
    assert {t: (2, 2 * code.size) for t, code in once.items()} == {
        t: (code.count, code.size) for t, code in twice.items()
    }


def test_some_libraries_are_told_from_none(cuda, tmp_path):
    def inspected(other, code):
        files = {"k/libk_cuda130.so": "libwhole.so", other: "libdropped.so"}
        files = {path: (cuda / name).read_bytes() for path, name in files.items()}
        wheel = make_wheel(tmp_path / "k-1-py3-none-any.whl", files)
        return kiln("inspect", wheel, "--gpu", "a100", code=code)

    assert "1 of its 2 libraries have code" in inspected("k/libk_cuda118.so", 0).stdout
    assert "only if it does without k/libmla.so" in inspected("k/libmla.so", 1).stderr


def test_will_it_run_here(cuda, tmp_path):
    files = {f"k/{name}": (cuda / name).read_bytes() for name in ("libwhole.so", "libdropped.so")}
    wheel = make_wheel(tmp_path / "k-1-py3-none-any.whl", files)
    assert "On sm_100: it runs" in kiln("inspect", wheel, "--gpu", "b200").stdout
    found = kiln_json("inspect", wheel, "--gpu", "b300", code=1)
    assert found["gpu"]["loads"] == {"k/libwhole.so": "compute_80", "k/libdropped.so": None}
    assert found["libraries"][0]["gpu_archs"] == ["sm_90a", "sm_100a", "sm_120f", "compute_80"]
    assert "will not run on mi300x" in kiln("inspect", wheel, "--gpu", "mi300x", code=1).stderr
    message = kiln("inspect", wheel, "--require-archs", "9.0a;10.0a", code=1).stderr
    assert "k/libdropped.so lacks sm_90a" in message


def damaged(content, noise):
    if noise.random() < 0.15:
        return content[: noise.randrange(len(content))]
    magics = rb"\x7fELF|CCOB|__CLANG_OFFLOAD|\x50\xed\x55\xba|PK\x01\x02|PK\x05\x06"
    # Headers, the tables at a library's start, and the section table at its end.
    spots = [(found.start(), 160) for found in re.finditer(magics, content)]
    spots += [(0, 4096), (max(0, len(content) - 2200), 2200)] * 2
    changed = bytearray(content)
    for _ in range(noise.randint(1, 6)):
        start, width = noise.choice(spots)
        place, size = start + noise.randrange(width), noise.choice([1, 2, 4, 8])
        changed[place : place + size] = noise.choice(
            [bytes(size), b"\xff" * size, noise.randbytes(size)]
        )
    return bytes(changed)


def test_a_damaged_file_is_read_or_refused_at_once(rocm, cuda, tmp_path):
    seeds = [
        (path).read_bytes()
        for path in (
            rocm / "libwhole.so",
            rocm / "gfx906.co",
            cuda / "libpacked.so",
            cuda / "sm_90a.cubin",
        )
    ]
    bundle = section(seeds[0], ".hip_fatbin")
    seeds += [bundle, compressed(bundle, 1, 0), compressed(bundle, 3, 1)]
    seeds.append(section(seeds[2], ".nv_fatbin"))
    seeds.append(make_wheel(tmp_path / "k-1-py3-none-any.whl", {"k.so": seeds[2]}).read_bytes())
    noise, outcomes = random.Random(6), Counter()
    for index in range(9000):
        (tmp_path / "sample").write_bytes(damaged(seeds[index % len(seeds)], noise))
        started = time.process_time()
        try:
            of_path(tmp_path / "sample")
            outcomes["read"] += 1
        except InputError:
            outcomes["refused"] += 1
        assert time.process_time() - started < 2, index
    assert min(outcomes["read"], outcomes["refused"]) > 1000
