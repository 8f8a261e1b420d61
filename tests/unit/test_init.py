import json
import os
import subprocess
import sys
from pathlib import Path

import extensions
import jsonschema
import pytest
import yaml
from demo import HOSTILE, STACK
from support import ROOT, kiln, kiln_json, python_project, write

from kiln.cli import reference
from kiln.stack import schema
from kiln.stack.load import load

VALIDATOR = jsonschema.Draft7Validator(json.loads(schema.render()))


def initialised(folder, files, *options):
    kiln("init", *options, cwd=write(folder, files))
    VALIDATOR.validate(yaml.safe_load((folder / "kiln.yaml").read_text()))
    assert json.loads((folder / ".kiln/schema.json").read_text()) == VALIDATOR.schema
    return load(None, folder).stack


@pytest.mark.parametrize(
    ("files", "options", "variants"),
    [
        (extensions.HIP, [], ["rocm"]),
        (extensions.CUDA, [], ["cuda"]),
        (extensions.HIP | {"other.cu": ""}, [], ["cuda", "rocm"]),
        (extensions.HIP | {"third_party/other.cu": ""}, [], ["rocm"]),
        (python_project("plain", folder="."), [], ["cpu"]),
        (extensions.TORCH, ["rocm", "cuda"], ["rocm", "cuda"]),
        (extensions.CUDA, ["--gpu-archs=gfx942"], ["rocm"]),
    ],
)
def test_each_variant_that_the_sources_call_for_plans(tmp_path, files, options, variants):
    assert list(initialised(tmp_path, files, *options).variants) == variants
    for variant in variants:
        assert "engine" in [
            step["name"] for step in kiln_json("plan", variant, cwd=tmp_path)["steps"]
        ]


def test_a_setup_py_is_read_and_never_run(tmp_path):
    setup = f"""
        import pybind11, torch
        open("ran", "w")
        setup(name={HOSTILE!r}, install_requires=["torch==2.13.0", "Rich>=1,<99", "x @ https://x.example/x.zip"])
        """
    stack = initialised(tmp_path, {"setup.py": setup, "a.cu": ""})
    assert not (tmp_path / "ran").exists()
    assert stack.name.startswith("touch-pwned-id")
    assert stack.components["torch"].source.wheel == "torch==2.13.0"
    assert stack.engine.python_packages == ("pybind11",)
    assert stack.engine.runtime.python_packages == ("rich<99,>=1",)


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        ({}, [], "neither a pyproject.toml nor a setup.py"),
        ({"pyproject.toml": "[project"}, [], "cannot be read"),
        ({"pyproject.toml": "project = 1"}, [], "cannot be read"),
        (extensions.HIP, ["rocn"], 'Did you mean "rocm"?'),
        (extensions.HIP, ["--gpu-archs=mi300"], "is not a GPU architecture"),
        (extensions.HIP | {"kiln.yaml": "mine"}, [], "exists"),
    ],
)
def test_init_refuses_and_writes_nothing(tmp_path, files, options, cause):
    before = {f: f.read_bytes() for f in write(tmp_path, files).rglob("*") if f.is_file()}
    assert cause in kiln("init", *options, cwd=tmp_path, code=2).stderr
    assert {f: f.read_bytes() for f in tmp_path.rglob("*") if f.is_file()} == before


def test_a_gpu_that_debians_compiler_lacks_gets_amds(tmp_path):
    stack = initialised(tmp_path, extensions.HIP, "--gpu-archs=gfx950")
    assert stack.variants["rocm"].toolchain.extends == "amd-rocm"


def test_the_schema_takes_every_shipped_file():
    jsonschema.Draft7Validator.check_schema(VALIDATOR.schema)
    stacks = ROOT / "ci/stacks"
    for text in (
        STACK,
        *(file.read_text() for file in (*stacks.glob("*.yaml"), *ROOT.glob("kiln*.yaml"))),
    ):
        VALIDATOR.validate(yaml.safe_load(text))
    for file in stacks.glob("toolchains/*.yaml"):
        VALIDATOR.validate({"variants": {"a": {"toolchain": yaml.safe_load(file.read_text())}}})
    for file in stacks.glob("recipes/*.yaml"):
        recipe = yaml.safe_load(file.read_text())
        VALIDATOR.validate(
            {"engine": recipe} if "kernels" in recipe else {"components": {"a": recipe}}
        )


@pytest.mark.parametrize(
    "text",
    [
        "variant: {}",
        "components: {a: {sorce: {path: a}}}",
        "engine: {when: {rocm: {neds: a}}}",
        "components: {a: {backends: [metal]}}",
        "engine: {network: maybe}",
    ],
)
def test_the_schema_marks_a_mistake(text):
    assert not VALIDATOR.is_valid(yaml.safe_load(text))


def test_the_generated_files_are_current():
    assert (ROOT / "kiln.schema.json").read_text() == schema.render(), "run make reference"
    assert (ROOT / "docs/commands.md").read_text() == reference.render(), "run make reference"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("kiln pi", {"pin", "pipeline"}),
        ("kiln build c", {"cpu"}),
        ("kiln build --stack debian c", {"cpu", "cuda"}),
        ("kiln build --stack absent c", set()),
        ("kiln test --ag", {"--against"}),
    ],
)
def test_bash_completes(project, typed, offered):
    script = f"""
        eval "$(kiln --show-completion bash)"
        COMP_WORDS=({typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _kiln_completion kiln; echo "${{COMPREPLY[@]}}"
        """
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert (
        set(subprocess.check_output(["bash", "-c", script], env=env, text=True).split()) == offered
    )


def test_pytests_configuration_goes_with_the_tests(tmp_path):
    files = extensions.HIP | {"conftest.py": "", "setup.cfg": "[tool:pytest]", "tox.ini": "[tox]"}
    assert initialised(tmp_path, files).tests.files == ("tests", "conftest.py", "setup.cfg")


def test_kernels_that_a_package_only_ships_make_no_gpu_variant(tmp_path):
    files = python_project("plain", folder=".") | {"plain/kernels/mask.cu": ""}
    files["CMakeLists.txt"] = "project(plain LANGUAGES CXX)\nset(CMAKE_CUDA_STANDARD 17)"
    assert list(initialised(tmp_path / "a", files).variants) == ["cpu"]
    files["CMakeLists.txt"] = "project(plain LANGUAGES CXX CUDA)"
    assert list(initialised(tmp_path / "b", files).variants) == ["cuda"]


def test_dynamic_dependencies_come_from_a_source_releases_metadata(tmp_path):
    files = {
        "pyproject.toml": "[project]\nname = 'a'\ndynamic = ['dependencies']",
        "PKG-INFO": "Name: a\nRequires-Dist: Six>=1\nRequires-Dist: idna; extra == 'all'\n\nText",
    }
    assert initialised(tmp_path, files).engine.runtime.python_packages == ("six>=1",)
