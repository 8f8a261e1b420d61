"""Source releases that know nothing of kiln, after `kiln init && kiln lock`. No file is edited."""

import json
import re
import zipfile

import pytest
import yaml
from rocm_source.debian_sources import checks_validity
from source_releases import add_to_engine, adopted
from support import ROOT

pytestmark = pytest.mark.proof

CONTOURS = """
import contourpy
(line,) = contourpy.contour_generator(z=[[0, 0], [2, 2]]).lines(1)
print(sorted(line.tolist()))
"""
TENSORS = """
import json, safetensors
header = json.dumps({"a": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}}).encode()
((name, tensor),) = safetensors.deserialize(len(header).to_bytes(8, "little") + header + b"hi")
print(name, bytes(tensor["data"]))
"""
TOKENS = """
import tiktoken
ranks = {b"a": 0, b"b": 1, b"ab": 2}
print(tiktoken.Encoding("", pat_str=".+", mergeable_ranks=ranks, special_tokens={}).encode("aba"))
"""
GRAMMAR = """
import xgrammar
print(str(xgrammar.Grammar.from_ebnf('root ::= "kiln"')).strip())
"""
MESSAGE = """
import zmq
context = zmq.Context()
receiver, sender = context.socket(zmq.PAIR), context.socket(zmq.PAIR)
receiver.bind("inproc://kiln"), sender.connect("inproc://kiln"), sender.send(b"hello")
print(receiver.recv().decode())
"""
COMPRESSED = """
import numpy, pcodec
packed = pcodec.standalone.simple_compress(numpy.arange(1000), pcodec.ChunkConfig())
print(len(packed) < 100, pcodec.standalone.simple_decompress(packed).sum())
"""
# These leave out flash attention's kernels, and most of the optimisers' time.
SMALL_LLAMA = (
    "-DGGML_CUDA_FA=OFF -DLLAVA_BUILD=OFF -DCMAKE_CXX_FLAGS_RELEASE=-O0 "
    "-DCMAKE_CUDA_FLAGS_RELEASE=-Ofc=max -DCMAKE_HIP_FLAGS_RELEASE=-O1"
)


@pytest.fixture
def built(build):
    def run(project, variant, *options):
        done = build(project, "bake", "--locked", *options, variant=variant)
        engine = done.step("engine")
        print(done.wheel("engine").name, engine["seconds"], engine["sccache"], engine["warnings"])
        assert engine["network"] == "off"
        assert done.receipt["images"]["runtime"]["checked"]
        return done

    return run


def named_switch(message):
    return re.search(r"(?m)^ +(env: \{.*\})$", message)[1]


@pytest.mark.parametrize(
    ("release", "code", "printed"),
    [
        ("fastsafetensors==0.5.0", "import fastsafetensors.cpp; print('loaded')", "loaded"),
        ("contourpy==1.4.0", CONTOURS, "[[0.0, 0.5], [1.0, 0.5]]"),
        ("safetensors==0.8.0", TENSORS, "a b'hi'"),
        # Its crate is one member of a Cargo workspace.
        ("pcodec==1.1.0", COMPRESSED, "True 499500"),
        # It has setuptools-rust, and no Cargo.lock.
        ("tiktoken==0.12.0", TOKENS, "[2, 0]"),
    ],
    ids=lambda value: value.partition("==")[0] if "==" in value else "",
)
def test_it_builds_and_works(built, run_in, tmp_path, release, code, printed):
    # The [tool.cibuildwheel] of these two asks for several Pythons.
    one_python = ["--pythons=3.13"] * release.startswith(("contourpy", "tiktoken"))
    project = adopted(release, tmp_path, *one_python)
    (variant,) = yaml.safe_load((project / "kiln.yaml").read_text())["variants"]
    done = built(project, variant)
    assert run_in(done.image, "python", "-c", code).strip() == printed
    assert any(each["misses"] + each["hits"] for each in done.step("engine")["sccache"].values())


def test_xgrammar_builds_for_the_cpu(built, refused, run_in, tmp_path):
    project = adopted("xgrammar==0.2.9", tmp_path, "--pythons=3.13")
    # It links C++17 and C++20 objects with -flto and -Werror, and their std::variant differs.
    add_to_engine(project, named_switch(refused(project, "bake", "--locked")))
    assert '"kiln"' in run_in(built(project, "cpu").image, "python", "-c", GRAMMAR)


def test_pyzmq_gets_copies_of_a_system_library_and_its_needs(built, run_in, tmp_path):
    project = adopted("pyzmq==27.3.0", tmp_path, "--pythons=3.12")
    # Without the package, it downloads libzmq.
    add_to_engine(project, "packages: [libzmq3-dev]")
    done = built(project, "cpu")
    assert run_in(done.image, "python", "-c", MESSAGE) == "hello\n"
    assert re.search(r"-manylinux_2_(3[89]|4[01])_", done.wheel("engine").name)
    with zipfile.ZipFile(done.wheel("engine")) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith("/sboms/kiln.cdx.json"))
        packages = {each["name"] for each in json.loads(wheel.read(name))["components"]}
    assert {"libzmq5", "libsodium23", "libkrb5-3"} <= packages


def test_a_project_that_would_download_a_prebuilt_wheel_is_compiled(built, tmp_path):
    project = adopted("causal-conv1d==1.7.0", tmp_path, "--gpu-archs=9.0", "--pythons=3.12")
    assert 'CAUSAL_CONV1D_FORCE_BUILD: "TRUE"' in (project / "kiln.yaml").read_text()
    # Its setup.py names nine architectures.
    assert built(project, "cuda").receipt["gpu_code"]["engine"].keys() == {"sm_90"}


def test_lmcache_gets_its_kernels_and_its_dependencies(build, built, run_in, tmp_path):
    project = adopted("lmcache==0.5.7.post1", tmp_path, "--gpu-archs=9.0", "--pythons=3.13")
    # Its setup.py adds CUDA's packages to those that its source release records.
    build(project, "bake", "--no-check", variant="cuda")
    assert '"cupy-cuda13x==' in (project / "kiln.lock").read_text()
    done = built(project, "cuda")
    assert done.receipt["gpu_code"]["engine"].keys() == {"sm_90"}
    assert run_in(done.image, "python", "-c", "import lmcache.utils; print(1)").endswith("1\n")


def rocm_6():
    """AMD's image cannot be pulled everywhere, so this is Debian's ROCm 6.4, with hipBLAS."""
    stack = yaml.safe_load((ROOT / "tests/rocm_source/toolchain.yaml").read_text())
    toolchain = stack["variants"]["rocm"]["toolchain"]
    if not checks_validity():
        setting = "echo 'Acquire::Check-Valid-Until \"false\";' > /etc/apt/apt.conf.d/validity"
        toolchain["before_packages"].insert(0, setting)
    toolchain["runtime"]["packages"] = ["libamdhip64-6", "libhipblas2"]
    headers = ["libamdhip64-dev", "libhipblas-dev", "libhipcub-dev", "librocblas-dev"]
    return toolchain | {"packages": ["hipcc", *headers]}


@pytest.mark.parametrize(
    ("variant", "gpu", "switch", "target"),
    [("cuda", "9.0", "GGML_CUDA", "sm_90"), ("rocm", "gfx1030", "GGML_HIP", "gfx1030")],
)
def test_llama_cpp_builds_for_a_gpu_with_one_line(built, tmp_path, variant, gpu, switch, target):
    def on_debian(text):
        assert f'# env: {{CMAKE_ARGS: "-D{switch}=ON"}}' in text
        return text.replace("amd-rocm", json.dumps(rocm_6()))

    project = adopted("llama-cpp-python==0.3.38", tmp_path, f"--gpu-archs={gpu}", edit=on_debian)
    add_to_engine(project, f"env: {{CMAKE_ARGS: -D{switch}=ON {SMALL_LLAMA}}}")
    done = built(project, variant)
    assert done.receipt["gpu_code"]["engine"].keys() == {target}
    with zipfile.ZipFile(done.wheel("engine")) as wheel:
        assert not [name for name in wheel.namelist() if "libcuda." in name]
