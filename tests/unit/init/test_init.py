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
from support import ROOT, commit, kiln, kiln_json, python_project, write

from kiln.cli import reference
from kiln.plan.planner import Request, make_plan
from kiln.sources import tree
from kiln.stack import schema
from kiln.stack.load import load
from kiln.stack.lock import read_locks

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
    assert stack.engine.runtime.python_packages == ()


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        ({}, [], "neither a pyproject.toml nor a setup.py"),
        ({"pyproject.toml": "[project"}, [], "cannot be read"),
        ({"pyproject.toml": "project = 1"}, [], "cannot be read"),
        (extensions.HIP, ["rocn"], 'Did you mean "rocm"?'),
        (extensions.HIP, ["--gpu-archs=mi300"], "is not a GPU architecture"),
        (extensions.CUDA, ["--pythons=3.9"], 'no Python "3.9"'),
        (
            {"pyproject.toml": "project.requires-python = '>=3.12.3,!=3.13.*'"},
            ["--pythons=3.11 3.12"],
            'not 3.11\n  Start again with: kiln init --pythons "3.12 3.14"',
        ),
        ({"setup.py": "setup(python_requires='3.12')"}, [], "setup.py cannot be read"),
        (extensions.HIP | {"kiln.yaml": "mine"}, [], "exists"),
    ],
)
def test_init_refuses_and_writes_nothing(tmp_path, files, options, cause):
    before = {f: f.read_bytes() for f in write(tmp_path, files).rglob("*") if f.is_file()}
    assert cause in kiln("init", *options, cwd=tmp_path, code=2).stderr
    assert {f: f.read_bytes() for f in tmp_path.rglob("*") if f.is_file()} == before


def test_init_warns_of_a_python_that_the_project_refuses(tmp_path):
    project = write(tmp_path, {"setup.py": "setup(python_requires='<3.13')"})
    assert 'has 3.13. Start again with: kiln init --pythons "3.11 3.12"' in (
        kiln("init", cwd=project).stderr
    )


@pytest.mark.parametrize("is_release", [True, False])
def test_a_source_release_keeps_the_sources_that_its_gitignore_hides(tmp_path, is_release):
    hidden = ["src/models/a.cpp", "src/models/a.h", "models/a.gguf", "build/temp/probe.c"]
    files = {"setup.py": "", ".gitignore": "models/\nbuild/\n"} | dict.fromkeys(hidden, "")
    commit(tmp_path, files | ({"PKG-INFO": "Name: motor"} if is_release else {}))
    exclude = initialised(tmp_path, {}).engine.source.exclude
    taken = tree.scan(tmp_path, tmp_path, exclude, ()).files.keys() & hidden
    assert sorted(taken) == (hidden[:2] if is_release else [])


@pytest.mark.parametrize(
    ("files", "is_dynamic"),
    [
        ({"setup.py": "setup(install_requires=for_this_gpu())"}, True),
        ({"pyproject.toml": "[project]\ndynamic = ['dependencies']"}, True),
        ({"setup.py": "setup(install_requires=['six'])"}, False),
        ({"setup.py": "setup()"}, False),
    ],
)
def test_dependencies_that_a_build_works_out_are_taken_from_its_wheel(tmp_path, files, is_dynamic):
    assert initialised(tmp_path, files).engine.dynamic_dependencies == is_dynamic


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
        eval "$(kiln --show-completion)"
        COMP_WORDS=({typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _kiln_completion kiln; echo "${{COMPREPLY[@]}}"
        """
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert (
        set(subprocess.check_output(["bash", "-c", script], env=env, text=True).split()) == offered
    )


@pytest.mark.parametrize(
    ("files", "packages"),
    [
        ({"setup.py": "setup(extras_require={'docs': ['sphinx']})"}, ["pytest"]),
        ({"setup.py": "setup(extras_require={'Tests': ['six', '=', 'six']})"}, ["six", "pytest"]),
        (
            {
                "pyproject.toml": """
                    [project]
                    name = "My_Motor"
                    [project.optional-dependencies]
                    test = ["my-motor[quick]", "Pillow", "far @ https://example.org/far.zip"]
                    quick = ["pytest>=8", "my-motor[test]"]
                    [dependency-groups]
                    testing = [{include-group = "quick"}]
                    quick = ["idna"]
                    """
            },
            ["pytest>=8", "pillow", "idna"],
        ),
    ],
)
def test_the_tests_get_the_packages_that_the_project_declares_for_them(tmp_path, files, packages):
    stack = initialised(tmp_path, files | {"tests/test_it.py": ""})
    assert sorted(stack.tests.python_packages) == sorted(packages)


def test_a_package_of_the_tests_cannot_bring_a_public_copy_of_the_project(tmp_path):
    setup = "setup(name='ContourPy', extras_require={'test': ['matplotlib']})"
    stack = initialised(tmp_path, {"setup.py": setup, "tests/test_it.py": ""})
    assert list(stack.engine.provides) == ["contourpy"]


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
    assert initialised(tmp_path, files).engine.runtime.python_packages == ()
    loaded = load(None, tmp_path)
    plan = make_plan(loaded, read_locks(loaded), Request("cpu"), {})
    assert "".join(each.requirements for each in plan.steps["system"].image.layers) == "six>=1"


def test_only_files_that_the_build_cannot_need_are_verbatim(tmp_path):
    files = dict.fromkeys(
        (f"src/a/{name}.py" for name in ("__init__", "_version", "gen", "ops", "sub/__init__")), ""
    ) | {"setup.py": "open('src/a/gen.py')", "tests/__init__.py": "", "tests/test_a.py": ""}
    assert initialised(tmp_path / "a", files).engine.source.verbatim == (
        "/src/a/**/*.py",
        *(f"!/src/a/{name}.py" for name in ("__init__", "_version", "gen")),
    )
    for number, setup in enumerate(["import a", "from Cython.Build import cythonize", "exec(x)"]):
        stack = initialised(tmp_path / str(number), files | {"setup.py": setup})
        assert not stack.engine.source.verbatim


@pytest.mark.parametrize(
    ("files", "manifest"),
    [
        ({"pyproject.toml": "build-system.requires = ['maturin']"}, "Cargo.toml"),
        ({"setup.py": "import setuptools_rust; x('./src/_a/Cargo.toml')"}, "src/_a/Cargo.toml"),
    ],
)
def test_rust_gets_its_compiler_and_its_crates(tmp_path, files, manifest):
    engine = initialised(tmp_path, files | {manifest: "", "tools/Cargo.toml": ""}).engine
    assert (engine.crates, engine.conda_environments) == ((manifest,), {"rust": ("rust",)})


def test_vendored_kernels_bring_their_libraries_and_their_switch(tmp_path):
    files = python_project("plain", folder=".") | {"vendor/x/a.cu": "#include <nvml.h>"}
    files["vendor/x/CMakeLists.txt"] = """
        option(X_CUDA "Use CUDA"  OFF)
        option(X_CUDA_GRAPHS "Not this one" OFF)
        if (DEFINED ENV{SOURCE_DATE_EPOCH})
        add_library(x a.cu)
        target_link_libraries(x CUDA::cublasLt)
        """
    said = kiln("init", "cuda", "--pythons=3.12,3.14", cwd=write(tmp_path, files)).stderr
    assert said.count("env:") == 1
    assert 'env: {CMAKE_ARGS: "-DX_CUDA=ON"}' in said
    assert "See what vendor/x/CMakeLists.txt turns off" in said
    stack = load(None, tmp_path).stack
    variant = stack.variants["cuda"]
    assert (variant.toolchain.extends, variant.pythons) == ("manylinux-cuda", ("3.12", "3.14"))
    assert variant.toolchain.python_packages == ("cuda-toolkit[cublas,nvml]==13.0.*",)
    assert variant.toolchain.runtime.python_packages == ("cuda-toolkit[cublas,cudart]==13.0.*",)
    assert stack.engine.gpu_libraries == ("*.so*",)


@pytest.mark.parametrize(
    ("flags", "is_forced"),
    [
        ("['-gencode', 'arch=compute_80,code=sm_80']", True),
        ("""[f"--offload-arch={os.getenv('GPUS', 'native')}"]""", True),
        ("['-gencode', 'arch=compute_80,code=sm_80', 'arch=compute_90a,code=sm_90a']", False),
        ("[] if os.getenv('TORCH_CUDA_ARCH_LIST') else ['arch=compute_80,code=sm_80']", False),
        ("[]", False),
    ],
)
def test_a_fixed_list_of_gpus_gives_way_to_the_variants(tmp_path, flags, is_forced):
    files = {"a.cu": "", "setup.py": f"setup(name='a', sources=['a.cu'], nvcc={flags})"}
    assert initialised(tmp_path, files).engine.force_gpu_archs == is_forced


def test_torch_brings_cudas_libraries_but_not_every_header(tmp_path):
    source = "#include <cublas_v2.h>\n#include <cuda_profiler_api.h>\n"
    stack = initialised(tmp_path, extensions.TORCH | {"a.cu": source}, "cuda")
    assert stack.variants["cuda"].toolchain.python_packages == ("cuda-toolkit[profiler]==13.0.*",)
