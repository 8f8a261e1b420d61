"""`kiln inspect` on vendors' own releases, beside cuobjdump and LLVM. It downloads about 1 GB."""

import re
import shutil
import struct
import subprocess
import sys
import zipfile
from collections import Counter

import pytest
from gpu_code import section
from support import KILN

from kiln.binaries.library import of_path

pytestmark = pytest.mark.proof

RELEASES = [
    "nvidia-cuda-cuobjdump==13.2.51",
    "nvidia-cublas==13.1.0.3",
    "nvidia-curand-cu12==10.3.10.19",
    "bitsandbytes==0.50.2",
]


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def vendor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vendor")
    output(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder, *RELEASES)
    for wheel in folder.glob("*.whl"):
        zipfile.ZipFile(wheel).extractall(folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def bundler(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("llvm") / "env"
    output("micromamba", "create", "--yes", "-p", prefix, "-c", "conda-forge", "clang-tools>=21")
    yield prefix / "bin/clang-offload-bundler"
    shutil.rmtree(prefix)


def test_cuda_libraries_hold_what_cuobjdump_lists(vendor):
    cuobjdump = vendor / "nvidia/cu13/bin/cuobjdump"
    cuobjdump.chmod(0o755)
    paths = [*vendor.glob("nvidia/*/lib/libcu*.so.*"), *vendor.glob("bitsandbytes/*_cuda*.so")]
    # cuobjdump 13 aborts on what CUDA 12.1 compiled.
    paths.remove(vendor / "bitsandbytes/libbitsandbytes_cuda121.so")
    assert len(paths) == 9
    for path in paths:
        listing = re.findall(
            r"Fatbin (elf|ptx) code:\n=+\narch = sm_(\w+)", output(cuobjdump, path)
        )
        listed = Counter(f"{'sm' if kind == 'elf' else 'compute'}_{arch}" for kind, arch in listing)
        (library,) = of_path(path)
        assert {target: code.count for target, code in library.gpu_code.items()} == listed, path


def test_compressed_rocm_libraries_hold_what_llvm_unpacks(vendor, bundler, tmp_path):
    versions = set()
    for path in vendor.glob("bitsandbytes/*_rocm*.so"):
        data, counts, sizes = section(path.read_bytes(), ".hip_fatbin"), Counter(), Counter()
        for start in (n for n in range(0, len(data), 4096) if data.startswith(b"CCOB", n)):
            versions.add(version := data[start + 4])
            (length,) = struct.unpack_from("<I" if version == 2 else "<Q", data, start + 8)
            (tmp_path / "bundle").write_bytes(data[start : start + length])
            options = ["--type=o", f"--input={tmp_path}/bundle"]
            for label in re.findall(r"hip\S+", output(bundler, "--list", *options)):
                wanted = [f"--targets={label}", f"--output={tmp_path}/code"]
                output(bundler, "--unbundle", *options, *wanted)
                target = label.partition("--")[2]
                assert list(of_path(tmp_path / "code")[0].gpu_code) == [target]
                counts[target] += 1
                sizes[target] += (tmp_path / "code").stat().st_size
        (library,) = of_path(path)
        found = {target: (code.count, code.size) for target, code in library.gpu_code.items()}
        assert found == {target: (counts[target], sizes[target]) for target in counts}, path
    assert versions == {2, 3}


def test_a_library_of_2_gb_takes_seconds_and_little_memory(vendor, tmp_path):
    source, large = vendor / "nvidia/cu13/lib/libcublasLt.so.13", tmp_path / "liblarge.so"
    code = section(source.read_bytes(), ".nv_fatbin")
    with (tmp_path / "code").open("wb") as stream:
        copies = -(-2 * 10**9 // len(code))
        stream.writelines([code] * copies)
    small = vendor / "nvidia/cu13/lib/libnvblas.so.13"
    output("objcopy", f"--add-section=.nv_fatbin={tmp_path}/code", small, large)
    (tmp_path / "code").unlink()
    timed = subprocess.run(
        ["/usr/bin/time", "--format=%e %M", *KILN, "inspect", large], capture_output=True, text=True
    )
    large.unlink()
    seconds, kilobytes = map(float, timed.stderr.split())
    print(f"{copies * len(code) / 1e9:.1f} GB: {seconds} s, {kilobytes / 1000:.0f} MB")
    assert re.search(rf"sm_90a +{1376 * copies} ", timed.stdout)
    assert seconds < 10
    assert kilobytes < 200_000
