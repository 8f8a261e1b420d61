"""Patches, inputs, install prefixes and the network, in real builds."""

import json
import tarfile
import zipfile
from textwrap import dedent

import pytest
from demo import BUILD_WHEEL, one_step_project
from support import commit, git, python_project, write

STACK = """
name: recipes
variants:
  cpu: {toolchain: debian-cpu}
components:
  library:
    source: {path: library}
    prefix: /opt/library
    patches: [seven.patch]
    build: sh install.sh
  linked:
    source: {path: mono}
    subdirectory: python
    needs: [library]
    image_only: true
    inputs:
      HEADERS: {source: {git: headers, ref: v1}, subdirectory: include, named_in: pins.txt}
    runtime: {python_packages: [six==1.16.0]}
  flit: {source: {path: flit}}
engine:
  source: {path: motor}
  needs: [flit, linked]
"""
FILES = {
    "kiln.yaml": STACK,
    "library/value.c": "int value(void) { return 6; }\n",
    "library/install.sh": """
        lib="$KILN_OUT/opt/library/lib"
        mkdir -p "$lib"
        gcc -shared -Wl,-soname,libvalue.so.1 value.c -o "$lib/libvalue.so.1"
        ln -s libvalue.so.1 "$lib/libvalue.so"
        """,
    "seven.patch": """
        --- a/value.c
        +++ b/value.c
        @@ -1 +1 @@
        -int value(void) { return 6; }
        +int value(void) { return 7; }
        """,
    "mono/pins.txt": "headers v1",
    "mono/python/linked.c": """
        #include "factor.h"
        int value(void);
        int product(void) { return FACTOR * value(); }
        """,
    "mono/python/setup.py": """
        import os
        from setuptools import Extension, setup
        options = {"include_dirs": [os.environ["HEADERS"]], "library_dirs": ["/opt/library/lib"]}
        extension = Extension("linked", ["linked.c"], libraries=["value"], **options)
        setup(name="linked", version="1.0", ext_modules=[extension], install_requires=["six"])
        """,
    # The toolchain lacks this build system, so the lock has to bring it.
    "flit/pyproject.toml": """
        [build-system]
        requires = ["flit_core>=3.9,<4"]
        build-backend = "flit_core.buildapi"
        [project]
        name = "by_flit"
        version = "1.0"
        description = ""
        """,
    "flit/by_flit.py": "",
    **python_project("motor"),
}
PRODUCT = """
import ctypes, importlib.util, six
print(ctypes.CDLL(importlib.util.find_spec("linked").origin).product())
"""
ROUTES = f"cat /proc/net/route > solo/routes.txt; {BUILD_WHEEL}"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("recipes"), FILES)
    commit(folder / "headers", {"include/factor.h": "#define FACTOR 6"})
    git(folder / "headers", "tag", "v1")
    return folder


@pytest.fixture(scope="module")
def built(project, build, builder):
    return build(project, builder)


def test_a_patched_prefix_and_an_input_reach_a_wheel_and_the_image(built, run_in):
    assert run_in(built.image, "python", "-c", PRODUCT) == "42\n"
    assert run_in(built.image, "readlink", "/opt/library/lib/libvalue.so") == "libvalue.so.1\n"
    layers = [layer["content"] for layer in built.receipt["images"]["runtime"]["layers"]]
    assert "/opt/library" in layers


def test_a_wheel_for_the_image_only_is_neither_delivered_nor_pinned(built):
    assert sorted(path.name.split("-")[0] for path in (built.out / "wheels").iterdir()) == [
        "by_flit",
        "motor",
    ]
    metadata = zipfile.ZipFile(built.wheel("engine")).read("motor-1.0+cpu.dist-info/METADATA")
    assert b"by-flit==" in metadata.replace(b"_", b"-")
    assert b"linked" not in metadata


def test_a_build_system_is_locked_and_the_record_names_its_toolchain(built):
    (pins,) = [pins for key, pins in built.receipt["lock"]["python"].items() if "flit" in key]
    (pin,) = pins
    step = built.step("flit")
    assert pin.replace("-", "_") in step["python_packages"]
    assert any(package.startswith("gcc=") for package in step["system_packages"])
    assert step["toolchain"].startswith("packages:")


def test_a_prefix_is_delivered_when_it_is_the_target(project, build):
    with tarfile.open(build(project, "bake", "--target", "library").out / "library.tar") as tar:
        assert tar.getmember("opt/library/lib/libvalue.so").issym()


@pytest.mark.slow
def test_plain_bake_builds_the_same_image(project, plain_bake, run_in):
    image = f"{plain_bake(project)}/recipes:cpu"
    assert run_in(image, "python", "-c", PRODUCT) == "42\n"
    assert len(list((project / "dist/cpu/wheels").iterdir())) == 2


def test_an_engines_patch_reaches_its_verbatim_files_and_its_kernels(build, tmp_path):
    stack = """
        name: patched
        variants: {cpu: {toolchain: debian-cpu}}
        engine:
          source: {path: ., verbatim: "*.py"}
          patches: both.patch
          kernels:
            checkout: {exclude: [/motor]}
            build: cp value.c "$KILN_OUT"
        """
    hunk = "--- a/motor/__init__.py\n+++ b/motor/__init__.py\n@@ -1 +1 @@\n-old\n+new\n"
    write(tmp_path, {"kiln.yaml": stack, "both.patch": dedent(FILES["seven.patch"]) + hunk})
    write(tmp_path, {"value.c": FILES["library/value.c"], **python_project("motor", "old\n", ".")})
    wheel = zipfile.ZipFile(build(tmp_path, "bake", "--target", "wheels").wheel("engine"))
    assert wheel.read("motor/__init__.py") == b"new\n"
    assert b"return 7" in wheel.read("value.c")


@pytest.mark.parametrize("network", [False, True])
def test_bake_gives_a_network_only_to_a_step_that_asks(build, builder, tmp_path, network):
    project = one_step_project(tmp_path, build=ROUTES, network=json.dumps(network))
    built = build(project, builder, "--target", "wheels")
    routes = zipfile.ZipFile(built.wheel("solo")).read("solo/routes.txt").splitlines()[1:]
    assert built.step("solo")["network"] == ("on, as the stack asks" if network else "off")
    assert bool(routes) == (network or builder == "dagger")


@pytest.mark.parametrize(
    ("component", "message"),
    [
        ({"patches": ["seven.patch"]}, "the patch seven.patch does not apply"),
        (
            {"prefix": "/opt/x", "build": 'touch "$KILN_OUT/stray"'},
            "the build wrote /stray, which is outside /opt/x",
        ),
        (
            {
                "inputs": {
                    "X": {"source": {"git": "x", "ref": "main"}, "named_in": "pyproject.toml"}
                }
            },
            "the input X is at main, which pyproject.toml does not name",
        ),
        ({"build": "pip download --retries 1 idna"}, "tried to use the network"),
    ],
)
def test_a_recipe_that_does_not_fit_its_source_says_so(refused, tmp_path, component, message):
    write(tmp_path, {"seven.patch": FILES["seven.patch"]})
    commit(tmp_path / "x", {"file": ""})
    assert message in refused(one_step_project(tmp_path, **component), "bake", "--target", "solo")


def test_what_a_components_setup_py_asks_for_is_installed(build, tmp_path):
    greedy = "from setuptools import setup; setup(name='greedy', setup_requires=['idna'])"
    project = one_step_project(
        write(tmp_path, {"greedy/setup.py": greedy}), source={"path": "greedy"}
    )
    packages = build(project, "bake", "--target", "solo").step("solo")["python_packages"]
    assert any(each.startswith("idna==") for each in packages)
