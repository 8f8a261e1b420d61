import re
import subprocess
import sys

import pytest
from fake_builder import Project
from support import ROOT, kiln_json, make_wheel

import kiln


def test_a_plan_says_what_the_command_does(project):
    plan = kiln.plan_build(kiln.load_stack(source=project), target="beta")
    printed = kiln_json("plan", "cpu", "--target", "beta", cwd=project)["steps"]
    assert [(s.name, s.key, s.cached, s.reasons) for s in plan.steps] == [
        (s["name"], s["key"], False, ["first build"]) for s in printed
    ]


def test_a_stored_build_needs_no_engine_and_returns_its_receipt(tmp_path):
    project = Project.of(tmp_path, {"a": []})
    project.stack["variants"]["cpu"]["toolchain"] |= {"extends": "debian-cpu", "python": None}

    project.plan()
    stack, store = kiln.load_stack(source=tmp_path), tmp_path / "store"
    first = project.build(plan=kiln.plan_build(stack, target="wheels").plan)
    assert all(step.cached for step in kiln.plan_build(stack, target="a", store=store).steps)
    receipt = kiln.run_build(stack, target="wheels", store=store, out=tmp_path / "again")
    assert receipt.wheels == first.wheels
    assert kiln.read_receipt(tmp_path / "again") == receipt


def test_errors_are_plain_ones_of_three_kinds(project):
    with pytest.raises(kiln.InputError, match='no variant "gpu"'):
        kiln.load_stack(source=project, variant="gpu")
    with pytest.raises(kiln.InputError, match=r"receipt\.json cannot be read"):
        kiln.read_receipt(project)
    stack = kiln.load_stack(source=project)
    with pytest.raises(kiln.ServiceError):
        kiln.plan_build(stack, store="s3://bucket?endpoint=http://127.0.0.1:9&anonymous")


def test_a_wheel_without_gpu_code_does_not_run_on_a_gpu(tmp_path):
    found = kiln.inspect_binaries(make_wheel(tmp_path / "a-1-py3-none-any.whl", {}), gpu="h100")
    assert (found.libraries, found.gpu, found.runs) == ([], "sm_90", False)


def test_the_page_names_all_of_the_api():
    named = re.findall(r"(?m)^\| `(\w+)[`(]", (ROOT / "docs/python.md").read_text())
    assert set(kiln.__all__) <= set(named)


def test_importing_kiln_imports_none_of_its_libraries():
    code = "import kiln, sys; print({'pydantic', 'httpx', 'anyio'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"
