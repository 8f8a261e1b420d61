"""A hit runs no preprocessor, and still notices every change that the preprocessor would."""

import json
import uuid
import zipfile

import pytest
from demo import BUILD_WHEEL, one_step_project
from support import ROOT, write

ROCM = {"toolchain": "debian-rocm", "gpu_archs": "gfx942"}


@pytest.mark.parametrize(
    ("compiler", "variant"), [("g++", None), ("$HIPCXX", ROCM)], ids=["gcc", "clang"]
)
def test_each_change_to_a_search_is_noticed(build, tmp_path, compiler, variant):
    command = f"python search_cases.py {compiler} {uuid.uuid4().hex} > solo/found.json"
    one_step_project(tmp_path, build=f"{command}\n{BUILD_WHEEL}")
    stack = json.loads((tmp_path / "kiln.yaml").read_text())
    stack["variants"] = {"cpu": variant or stack["variants"]["cpu"]}
    cases = (ROOT / "tests/search_cases.py").read_text()
    write(tmp_path, {"kiln.yaml": json.dumps(stack), "solo/search_cases.py": cases})
    with zipfile.ZipFile(build(tmp_path, "bake", "--target", "wheels").wheel("solo")) as wheel:
        found = json.loads(wheel.read("solo/found.json"))
    assert found["wrong"] == []
    assert found["compared"] >= 20
    assert found["preprocessed again"] == found["cannot have a manifest"]


def test_a_miss_names_its_cause(build, tmp_path):
    command = f"gcc -DRUN_{uuid.uuid4().hex} -c a.c\n"
    one_step_project(tmp_path, build=command + BUILD_WHEEL)
    files = {"solo/a.c": '#include "a.h"\n', "solo/a.h": ""}
    build(write(tmp_path, files), "bake", "--target", "wheels")
    second = build(write(tmp_path, {"solo/a.h": "int more;\n"}), "bake", "--target", "wheels")
    profile = second.out / "profile.json"
    assert "a.h changed" in profile.read_text()
