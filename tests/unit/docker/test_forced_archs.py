"""`force_gpu_archs`, from a variant's list to a compiler's arguments."""

import pytest

from kiln.binaries.archs import compiler_flags

SM = "-gencode=arch=compute_86,code=sm_86 -gencode=arch=compute_90a,code=sm_90a"
CUDA = f"{SM} -gencode=arch=compute_90a,code=compute_90a"
HIP = "--offload-arch=gfx90a:xnack- --offload-arch=gfx942"
LISTS = {"cuda": ["8.6", "9.0a+PTX"], "rocm": ["gfx90a:xnack-", "gfx942"]}


@pytest.mark.parametrize(
    ("backend", "command", "becomes"),
    [
        ("cuda", "nvcc -gencode arch=compute_75,code=sm_75 -c a.cu -arch=all", f"{CUDA} -c a.cu"),
        ("cuda", "nvcc -c --generate-code=arch=compute_75,code=[sm_75] a.cu", f"-c {CUDA} a.cu"),
        ("cuda", "nvcc -arch compute_75 -code sm_75 -dlink a.o", f"{CUDA} -dlink a.o"),
        ("cuda", "nvcc -arch=sm_75 --ptx a.cu", None),
        ("cuda", "nvcc -c a.cu", f"-c a.cu {CUDA}"),
        ("cuda", "nvcc -x cu -c a.cpp", f"-x cu -c a.cpp {CUDA}"),
        ("cuda", "nvcc -shared a.o", f"-shared a.o {CUDA}"),
        ("cuda", "nvcc -E a.cu", None),
        ("cuda", "nvcc -cubin a.cu", None),
        ("cuda", "nvcc --version", None),
        ("cuda", "clang -arch x86_64 -c a.c", None),
        ("rocm", "clang++ --offload-arch=native -c a.hip --offload-arch=gfx900", f"{HIP} -c a.hip"),
        ("rocm", "gcc -march=x86-64 -c a.c", None),
    ],
)
def test_the_variants_list_takes_the_place_of_the_projects(script, backend, command, becomes):
    name, *arguments = command.split()
    forced = compiler_flags(backend, LISTS[backend])
    replace = script("launcher").with_forced_archs
    assert replace(name, tuple(arguments), forced) == tuple(
        becomes.split() if becomes else arguments
    )
    assert replace(name, tuple(arguments), []) == tuple(arguments)


def test_nvcc_gets_no_second_list_beside_that_of_a_variable(script, monkeypatch):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", CUDA)
    assert script("launcher").with_forced_archs("nvcc", ("a.cu",), CUDA.split()) == ("a.cu",)
