"""A hit runs no preprocessor, and still notices every change that the preprocessor would."""

import json
import uuid
import zipfile

import pytest
from demo import BUILD_WHEEL, one_step_project
from support import ROOT, write

ROCM = {"toolchain": "debian-rocm", "gpu_archs": "gfx942"}
CUDA = {"toolchain": "debian-cuda", "gpu_archs": "9.0"}


def found_by(build, folder, script, files, variant):
    """What a step's script writes to solo/found."""
    one_step_project(folder, build=f"{script}\n{BUILD_WHEEL}")
    stack = json.loads((folder / "kiln.yaml").read_text())
    stack["variants"] = {"cpu": variant or stack["variants"]["cpu"]}
    write(folder, files | {"kiln.yaml": json.dumps(stack)})
    with zipfile.ZipFile(build(folder, "bake", "--target", "wheels").wheel("solo")) as wheel:
        return wheel.read("solo/found").decode()


@pytest.mark.parametrize(
    ("compiler", "variant"), [("g++", None), ("$HIPCXX", ROCM)], ids=["gcc", "clang"]
)
def test_each_change_to_a_search_is_noticed(build, tmp_path, compiler, variant):
    script = f"python search_cases.py {compiler} {uuid.uuid4().hex} > solo/found"
    files = {"solo/search_cases.py": (ROOT / "tests/search_cases.py").read_text()}
    found = json.loads(found_by(build, tmp_path, script, files, variant))
    assert found["wrong"] == []
    assert found["compared"] >= 20
    assert found["preprocessed again"] == found["cannot have a manifest"]


def test_compilers_that_call_a_wrapper_do_not_wait_for_each_other(build, tmp_path):
    # As amdclang++ calls clang++. There are more calls at once than processes that serve hits.
    script = """
        install outer /opt/outer
        for n in $(seq 0 $(nproc --all)); do timeout 90 sccache /opt/outer -c a.c -o $n.o & done
        wait; test -f 0.o; echo done > solo/found
        """
    files = {"solo/outer": '#!/bin/sh\nsleep 1; exec sccache /usr/bin/gcc "$@"\n', "solo/a.c": ""}
    assert found_by(build, tmp_path, script, files, None) == "done\n"


def test_a_hit_writes_no_dependency_file_but_its_own(build, tmp_path):
    # Like a job of nvcc's, the first has its file in a folder of one compile.
    script = f"""
        for n in 1 2; do
            mkdir /build/compilers/scratch-$n; echo $n > a.d; sleep 0.5
            gcc -DRUN_{uuid.uuid4().hex} -MD -MF /build/compilers/scratch-$n/a.d -c a.c
            rm -r /build/compilers/scratch-$n
        done
        cp a.d solo/found
        """
    assert found_by(build, tmp_path, script, {"solo/a.c": ""}, None) == "2\n"


def test_a_miss_names_its_cause(build, tmp_path):
    command = f"gcc -DRUN_{uuid.uuid4().hex} -c a.c\n"
    one_step_project(tmp_path, build=command + BUILD_WHEEL)
    files = {"solo/a.c": '#include "a.h"\n', "solo/a.h": ""}
    build(write(tmp_path, files), "bake", "--target", "wheels")
    second = build(write(tmp_path, {"solo/a.h": "int more;\n"}), "bake", "--target", "wheels")
    profile = second.out / "profile.json"
    assert "a.h changed" in profile.read_text()


@pytest.mark.parametrize(
    ("command", "header", "variant"),
    [
        ("hipcc --offload-arch=gfx90a --offload-arch=gfx942 -x hip", "hip/hip_runtime.h", ROCM),
        pytest.param("nvcc -arch=sm_90", "cuda/std/array", CUDA, marks=pytest.mark.slow),
    ],
    ids=["HIP", "CUDA"],
)
def test_a_gpu_files_hit_runs_no_preprocessor(build, tmp_path, command, header, variant):
    once = f"{command} -c a.cu; sha256sum a.o; rm a.o; grep -c ^preproc /build/compilers/ledger"
    script = f"for _ in 1 2; do sleep 0.5; {once}; done > solo/found"
    source = f"#include <{header}>\n__global__ void run_{uuid.uuid4().hex}() {{}}\n"
    lines = found_by(build, tmp_path, script, {"solo/a.cu": source}, variant).splitlines()
    assert lines[:2] == lines[2:]
    assert int(lines[1]) >= 2
