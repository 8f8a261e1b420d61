import json
import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import extensions
import jsonschema
import pytest
import yaml
from demo import HOSTILE, STACK
from support import ROOT, commit, kiln, kiln_json, python_project, suggested, write

from kiln.cli import reference
from kiln.plan.planner import Request, make_plan
from kiln.sources import switches, tree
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
            "not 3.11\n  Start again with: kiln init --pythons '3.12 3.14'",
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
    said = kiln("init", "cpu", "--source", project).stderr
    assert "warning" not in suggested(said, "has 3.13. Start again with:").stderr
    assert load(None, project).stack.variants["cpu"].pythons == ("3.11", "3.12")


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
        ("['-arch=native']", True),
        ("['-arch', 'sm_70']", True),
        ("['-DCMAKE_CUDA_ARCHITECTURES=native']", True),
        ("['-arch=' + os.getenv('TORCH_CUDA_ARCH_LIST'), '-march=native']", False),
    ],
)
def test_a_fixed_list_of_gpus_gives_way_to_the_variants(tmp_path, flags, is_forced):
    files = {"a.cu": "", "setup.py": f"setup(name='a', sources=['a.cu'], nvcc={flags})"}
    assert initialised(tmp_path, files).engine.force_gpu_archs == is_forced


def test_torch_brings_cudas_libraries_but_not_every_header(tmp_path):
    source = "#include <cublas_v2.h>\n#include <cuda_profiler_api.h>\n"
    stack = initialised(tmp_path, extensions.TORCH | {"a.cu": source}, "cuda")
    assert stack.variants["cuda"].toolchain.python_packages == ("cuda-toolkit[profiler]==13.0.*",)


def planned_steps(folder, variant):
    loaded = load(None, folder, variant=variant)
    return make_plan(loaded, read_locks(loaded), Request(variant), {}).steps


@pytest.mark.parametrize(
    ("line", "is_forced"),
    [
        ('set(CMAKE_CUDA_ARCHITECTURES native CACHE STRING "" FORCE)', True),
        ('set_target_properties(scale PROPERTIES CUDA_ARCHITECTURES "native")', True),
        ("set(CMAKE_CUDA_ARCHITECTURES 60 70)", True),
        ("set(CMAKE_HIP_ARCHITECTURES native)", True),
        ('set(CMAKE_CUDA_ARCHITECTURES "80;90a")', False),
        ('message(STATUS "${CMAKE_CUDA_ARCHITECTURES}")', False),
    ],
)
def test_cmakes_own_list_of_gpus_gives_way_to_the_variants(tmp_path, line, is_forced):
    files = extensions.CUDA | {"cmake/gpus.cmake": line}
    assert initialised(tmp_path, files).engine.force_gpu_archs == is_forced


@pytest.mark.parametrize("more", ["", "class CUDAExtension: pass", "if gpu: f'-arch=sm_{gpu}'"])
def test_a_script_that_gives_nvcc_no_gpu_gets_the_variants(tmp_path, more):
    files = {"setup.py": f"run(['nvcc', 'a.cu'])\n{more}", "a.cu": ""}
    initialised(tmp_path, files, "--gpu-archs=9.0")
    engine = planned_steps(tmp_path, "cuda")["engine"]
    assert engine.env["KILN_GPU_FLAGS"] == "-gencode=arch=compute_90,code=sm_90"
    assert engine.command is None


def below(folder, files):
    return {f"{folder}/{name}": text for name, text in files.items()}


WORKSPACE = {
    "Cargo.toml": "workspace.members = ['core', 'python']",
    "Cargo.lock": "",
    "pyproject.toml": "[tool.ruff]",
    "examples/demo/setup.py": "",
    "tools/pyproject.toml": "project.name = 'tools'",
    "python/Cargo.toml": "package.name = 'motor'",
    "python/pyproject.toml": "build-system.requires = ['maturin']\nproject.name = 'motor'",
    "python/motor/__init__.py": "",
    "python/motor/ops.py": "",
    "python/tests/test_it.py": "",
}


@pytest.mark.parametrize("save", [commit, write])
@pytest.mark.parametrize(("home", "tests"), [(".", "python/tests"), ("python", "tests")])
def test_a_project_below_the_top_gets_its_workspace(tmp_path, save, home, tests):
    save(tmp_path, WORKSPACE)
    stack = initialised(tmp_path / home, {})
    engine = planned_steps(tmp_path / home, "cpu")["engine"]
    assert (stack.name, engine.subdirectory, stack.tests.files) == ("motor", "python", (tests,))
    assert "Cargo.lock" in engine.source.tree.files
    assert "python/tests/test_it.py" not in engine.source.tree.files
    assert list(engine.verbatim) == ["python/motor/ops.py"]


@pytest.mark.parametrize(
    ("files", "path", "variant"),
    [
        ({"setup.py": "setup()"}, ".", "cpu"),
        ({"setup.py": "setup(sources=['../../core/a.cu'])"}, "../..", "cuda"),
        ({"setup.py": "Path(__file__).parents[2]"}, "../..", "cuda"),
        (
            {"setup.py": "", "CMakeLists.txt": "include(${PROJECT_SOURCE_DIR}/../x)"},
            "../..",
            "cuda",
        ),
        ({"pyproject.toml": "project.readme = '../../README.md'"}, "../..", "cpu"),
        (
            {
                "pyproject.toml": "build-system.requires = ['maturin']\n"
                "tool.maturin.manifest-path = '../../core/Cargo.toml'"
            },
            "../..",
            "cpu",
        ),
    ],
)
def test_a_project_gets_the_top_only_if_it_reaches_there(tmp_path, files, path, variant):
    core = {"core/a.cu": "", "core/Cargo.toml": "", "core/Cargo.lock": ""}
    commit(tmp_path, core | below("bindings/python", files))
    stack = initialised(tmp_path / "bindings/python", {})
    assert (stack.engine.source.path, list(stack.variants)) == (path, [variant])
    assert "engine" in planned_steps(tmp_path / "bindings/python", variant)


def test_of_several_projects_init_chooses_none(tmp_path):
    write(tmp_path, python_project("a") | python_project("b"))
    assert "several Python projects: a, b" in kiln("init", cwd=tmp_path, code=2).stderr


def test_tests_that_the_build_names_stay_in_its_source(tmp_path):
    files = extensions.HIP | {"CMakeLists.txt": "project(a HIP)\nadd_subdirectory(tests)"}
    assert initialised(tmp_path, files).engine.source.exclude == ()


@pytest.mark.parametrize(
    ("setup", "is_needed"),
    [
        ("import os, torch", True),
        ("def flags():\n import torch\nsetup(flags())", True),
        ("def unused():\n import torch", False),
        ("def probe():\n try:\n  import torch\n except Exception:\n  return\nprobe()", False),
        ("try:\n import torch\nexcept ImportError:\n raise SystemExit('no torch')", True),
        ("try:\n from torch.utils import cpp_extension\nexcept ImportError:\n pass", True),
        ("# as cpp_extension does\ntry:\n import torch\nexcept ImportError:\n pass", False),
        ("import helper", True),
        ("import torchvision", False),
    ],
)
def test_torch_is_a_component_only_if_the_build_needs_it(tmp_path, setup, is_needed):
    stack = initialised(tmp_path, {"setup.py": setup, "helper.py": "import torch"}, "rocm")
    assert ("torch" in stack.components) == is_needed
    assert stack.variants["rocm"].toolchain.extends == ("amd-rocm" if is_needed else "debian-rocm")


@pytest.mark.parametrize("variants", [["rocm"], ["cuda", "rocm", "cpu"]])
def test_no_variant_compiles_torch(tmp_path, variants):
    said = kiln("init", *variants, cwd=write(tmp_path, extensions.TORCH)).stderr
    assert "KILN_INDEX_TORCH_ROCM" in said
    for variant in variants:
        torch = planned_steps(tmp_path, variant)["torch"]
        assert torch.prebuilt
        assert ("+rocm" in torch.source.release) == (variant == "rocm")


SWITCHES = """
    import os
    def flag(name, default="0"):
        return os.getenv(name, default) == "1"
    if os.environ.get("M_BUILD_LEGACY_CUDA") != "1" or not flag("FORCE_CUDA"):
        sources = []
    hip = os.getenv("M_WITH_HIP", "no").lower()
    if hip in ("yes", "1") and os.getenv("M_DEVICE", "cpu") in ("cuda", "rocm"):
        major = os.environ.get("M_CUDA_MAJOR")
        if not major:
            raise RuntimeError("set M_CUDA_MAJOR")
    home, key = os.environ.get("CUDAHOME"), os.environ["M_KEY"]
    os.getenv("M_FORCE_BUILD", "FALSE") == "TRUE"
    flag("M_NO_CUDA"), flag("USE_CUDA_GRAPHS"), flag("USE_CUDA", "1"), os.getenv("CUDA_VERSION")
    macros = [("WITH_CUDA", None)]
    """


def test_each_variant_gets_all_the_variables_that_setup_py_wants(tmp_path):
    files = {"setup.py": SWITCHES, "vendor/x/setup.py": "os.getenv('X_USE_CUDA')", "a.cu": ""}
    said = kiln("init", "cuda", "rocm", "cpu", cwd=write(tmp_path, files)).stderr
    assert said.count("may fail without") == said.count("may fail without M_KEY") == 1
    env = {v: load(None, tmp_path, variant=v).stack.engine.env for v in ("cuda", "rocm", "cpu")}
    assert env["cpu"] == {"M_FORCE_BUILD": "TRUE"}
    assert env["rocm"] == env["cpu"] | {"M_WITH_HIP": "yes", "M_DEVICE": "rocm"}
    assert env["cuda"] == env["cpu"] | {
        "M_BUILD_LEGACY_CUDA": "1",
        "FORCE_CUDA": "1",
        "M_DEVICE": "cuda",
        "M_CUDA_MAJOR": "13",
        "CUDAHOME": "/usr/local/cuda",
    }


def test_an_error_names_the_variables_that_are_lacking_in_one_line():
    lines = switches.for_gpu([("setup.py", dedent(SWITCHES))], "cuda", {"M_DEVICE": "cuda"})
    assert lines == ['env: {M_BUILD_LEGACY_CUDA: "1", FORCE_CUDA: "1"}']


def test_the_projects_one_cmake_option_for_the_gpu_is_turned_on(tmp_path):
    files = extensions.CUDA | {"cmake/options.cmake": 'option(SCALE_USE_CUDA "GPU" OFF)'}
    assert initialised(tmp_path, files).engine.env == {"CMAKE_ARGS": "-DSCALE_USE_CUDA=ON"}


def test_portable_wheels_get_a_version_that_pypi_takes(tmp_path):
    stack = initialised(tmp_path, extensions.CUDA, "rocm", "cuda", "cpu", "--pythons=3.12")
    assert stack.default_variant == "cuda"
    assert planned_steps(tmp_path, "cuda")["engine"].stamp.local == ""


def with_cibuildwheel(table):
    start = "[project]\nname = 'motor'\nrequires-python = '>=3.10'\n"
    start += "optional-dependencies.fast = ['idna']\n[tool.cibuildwheel]\n"
    return {"pyproject.toml": start + dedent(table)}


@pytest.mark.parametrize(
    ("table", "options", "pythons"),
    [
        ("", [], "3.11 3.12 3.13 3.14"),
        ("build = 'cp3{9..12}-* cp314-win*'", [], "3.11 3.12"),
        ("build = ['cp31{2,3}-*']\nskip = ['*musl*', 'cp312-manylinux_x86_64']", [], "3.13"),
        ("build = 'cp310-*'", [], "3.11"),
        ("build = 'cp312-*'", ["--pythons=3.14"], "3.14"),
    ],
)
def test_cibuildwheel_chooses_the_pythons(tmp_path, table, options, pythons):
    stack = initialised(tmp_path, with_cibuildwheel(table), *options)
    variant = stack.variants[stack.default_variant]
    assert (variant.toolchain.extends, " ".join(variant.pythons)) == ("manylinux-cpu", pythons)


def test_cibuildwheels_settings_become_keys_and_the_rest_is_said(tmp_path):
    table = """
        build = "cp31{2,3}-*"
        archs = ["x86_64", "s390x"]
        container-engine = "podman"
        environment = {LOST = "1"}
        manylinux-x86_64-image = "manylinux2014"
        before-build = "pip install -U 'cython<4' -r {project}/build.txt"
        test-command = "pytest {project}/checks -x"
        test-requires = "six"
        test-extras = ["fast"]
        test-environment = "QUICK=1"
        [tool.cibuildwheel.macos]
        before-all = "brew install x"
        [tool.cibuildwheel.linux]
        environment = 'ON=true EMPTY= CFLAGS="-O2 -g"'
        before-all = ["yum install -y zlib-devel odd-devel cmake || apk add zlib", "sh rpm.sh"]
        repair-wheel-command = "auditwheel repair --exclude libfar.so.1 -w {dest_dir} {wheel}"
        [[tool.cibuildwheel.overrides]]
        select = "cp313-*"
        inherit.environment = "append"
        environment.NEW = "3.10"
        [[tool.cibuildwheel.overrides]]
        select = "*-musllinux*"
        before-all = "apk add x"
        """
    files = {"build.txt": "", "checks/test_it.py": "", "rpm.sh": "dnf -y install x"}
    said = kiln("init", cwd=write(tmp_path, with_cibuildwheel(table) | files)).stderr
    stack = load(None, tmp_path).stack
    engine, tests = stack.engine, stack.tests
    assert engine.env == {"ON": "true", "EMPTY": "", "CFLAGS": "-O2 -g"}
    assert load(None, tmp_path, python="3.13").stack.engine.env == engine.env | {"NEW": "3.10"}
    assert (engine.packages, engine.python_packages) == (("zlib1g-dev",), ("cython<4",))
    assert (engine.requirements, engine.external_libraries) == (("build.txt",), ("libfar.so.1",))
    assert engine.build is None
    assert (tests.files, tests.python_packages) == (("checks",), ("idna", "pytest", "six"))
    area = tests.areas["all"]
    assert (area.command, area.env) == ("pytest /workspace/checks -x", {"QUICK": "1"})
    for word in ("s390x", "musl", "container-engine", "macos", "odd-devel", "rpm.sh", "2014"):
        assert word in said
        assert word in (tmp_path / "kiln.yaml").read_text()


def test_cibuildwheels_commands_and_config_settings_reach_the_build(tmp_path):
    table = f"""
        environment = {{A = "a b", B = "$A:$(echo c)"}}
        before-all = "mkdir one && cd one && echo $B > made"
        before-build = ["if true; then cat one/made; fi"]
        config-settings = {{"cmake.args" = ["-DA=1", "-DB=2"], odd = {json.dumps(HOSTILE)}}}
        """
    engine = initialised(tmp_path, with_cibuildwheel(table)).engine
    write(tmp_path, {"bin/python": '#!/bin/sh\nshift 6; printf "%s\\n" "$@"'})
    (tmp_path / "bin/python").chmod(0o755)
    env = engine.env | {"PATH": f"{tmp_path}/bin:{os.defpath}"}
    printed = subprocess.check_output(["sh", "-ec", engine.build], env=env, cwd=tmp_path, text=True)
    assert printed == f"a b:c\n-Ccmake.args=-DA=1\n-Ccmake.args=-DB=2\n-Codd={HOSTILE}\n"
    assert not engine.network


@pytest.mark.parametrize(("script", "is_kept"), [("make $LIB", True), ("curl -O $LIB", False)])
def test_a_script_of_cibuildwheels_is_kept_unless_it_downloads(tmp_path, script, is_kept):
    table = """
        before-all = "git submodule update; bash {project}/get.sh; make -C /project"
        environment = {LIB = "/usr/local", OTHER = "/opt"}
        manylinux-x86_64-image = "manylinux_2_34"
        """
    stack = initialised(tmp_path, with_cibuildwheel(table) | {"get.sh": script})
    engine = stack.engine
    assert ("bash /build/src/get.sh && make -C /build/src" in str(engine.build)) == is_kept
    assert ("step is offline" in (tmp_path / "kiln.yaml").read_text()) != is_kept
    assert (list(engine.env), engine.network) == (["LIB"] * is_kept + ["OTHER"], False)
    assert stack.checks_of("cpu").manylinux == ("2.34" if is_kept else None)


@pytest.mark.parametrize(
    "table",
    ["build = 3", "overrides = {}", "linux = []", "environment = {'a b' = 1}", "before-all = [1]"],
)
def test_a_table_that_cibuildwheel_would_refuse_writes_nothing(tmp_path, table):
    write(tmp_path, with_cibuildwheel(table))
    assert "[tool.cibuildwheel] cannot be read" in kiln("init", cwd=tmp_path, code=2).stderr
    assert not (tmp_path / "kiln.yaml").exists()


def cargo_lock(**crates):
    return "".join(f"[[package]]\nname = '{k}'\ndependencies = {v}\n" for k, v in crates.items())


@pytest.mark.parametrize(
    ("name", "text", "packages"),
    [
        ("src/meson.build", "dependency('cairo', version: '>1')", "libcairo2-dev pkgconf"),
        ("meson.build", "dependency('zlib', required: false)", ""),
        ("CMakeLists.txt", "find_package(ZLIB 1.2 REQUIRED)\nfind_package(PNG)", "zlib1g-dev"),
        ("CMakeLists.txt", "pkg_check_modules(Z REQUIRED libzstd>=1)", "libzstd-dev pkgconf"),
        ("CMakeLists.txt", "project(a C Fortran)\n# find_package(GSL REQUIRED)", "gfortran"),
        ("tests/CMakeLists.txt", "find_package(ZLIB REQUIRED)", ""),
        ("setup.py", "Extension(libraries=['m', 'snappy'])", "libsnappy-dev"),
        ("Cargo.lock", cargo_lock(digits=["tls"], tls=["openssl-sys 1.0"]), "libssl-dev pkgconf"),
        ("Cargo.lock", cargo_lock(digits=["openssl-sys", "openssl-src"]), ""),
        ("Cargo.lock", cargo_lock(digits=[], other=["openssl-sys"]), ""),
    ],
)
def test_a_library_that_the_build_requires_is_installed(tmp_path, name, text, packages):
    engine = initialised(tmp_path, extensions.RUST | {name: text}).engine
    assert " ".join(engine.packages) == packages
    assert ("libx11-6" in engine.runtime.packages) == ("cairo" in packages)
