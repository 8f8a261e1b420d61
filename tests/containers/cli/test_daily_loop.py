"""Editing a kernel and running one test, and building on an image that a team already has."""

import json
import re
import uuid

import pytest
from support import kiln, write

pytestmark = pytest.mark.slow

SETUP = """
    from glob import glob
    from setuptools import Extension, setup
    setup(name="motor", version="1", ext_modules=[Extension("motor", sorted(glob("csrc/*.c")))])
    """
TEST = """
    import ctypes, importlib.util
    library = ctypes.CDLL(importlib.util.find_spec("motor").origin)
    def test_first():
        print("first is", library.first())
    def test_other():
        assert False
    """
MODULE = """
    #include <Python.h>
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "motor"};
    PyMODINIT_FUNC PyInit_motor(void) { return PyModule_Create(&module); }
    """
LOOP = """
    kiln-build >&2
    pytest -qs -p no:cacheprovider /checkout/tests -k first | grep 'first is'
    sccache --show-stats | grep -m1 '^Cache misses'
    """


@pytest.fixture
def project(tmp_path, docker_client):
    name = f"loop{uuid.uuid4().hex[:8]}"
    stack = {
        "name": name,
        "variants": {"cpu": {"toolchain": "debian-cpu"}},
        "engine": {"source": {"path": ".", "exclude": ["/tests"]}},
        "tests": {"python_packages": ["pytest"], "areas": {"all": {"command": "pytest tests"}}},
    }
    files = {"kiln.yaml": json.dumps(stack), "setup.py": SETUP, "tests/test_motor.py": TEST}
    files |= {"csrc/module.c": MODULE, "csrc/first.c": "int first(void) { return 1; }"}
    yield write(tmp_path / "a, b", files)
    for volume in docker_client.volumes.list(filters={"name": f"kiln-{name}-"}):
        volume.remove()


def test_an_edit_in_the_checkout_takes_one_compile_in_this_shell_and_the_next(project):
    def shell(script):
        words = ["shell", "engine", "--mount", "--keep", "--", "sh", "-ec", script]
        return re.findall(
            r"(?m)(?:first is|Cache misses) +(\d+)$", kiln(*words, cwd=project).stdout
        )

    edit = "echo 'int first(void) { return 2; }' > /checkout/csrc/first.c"
    assert shell(f"{LOOP}\n{edit}\n{LOOP}") == ["1", "2", "2", "3"]
    (project / "csrc/first.c").rename(project / "csrc/renamed.c")
    write(project, {"csrc/renamed.c": "int first(void) { return 3; }"})
    assert shell(LOOP) == ["3", "1"]
    left = {path.name for path in project.iterdir()} - {".kiln"}
    assert left == {"kiln.yaml", "kiln.lock", "setup.py", "tests", "csrc"}


def test_arguments_reach_the_tests_as_they_were_typed(project):
    kiln("test", "--all", cwd=project, code=1)
    done = kiln("test", "--all", "--json", "--", "-k", "first or not other", cwd=project)
    assert '"passed": 1' in done.stdout
    assert "Put -- before" in kiln("test", "cpu", "first", cwd=project, code=2).stderr


def test_an_image_with_its_own_packages_is_toolchain_and_runtime(
    registry, docker_client, build, refused, tmp_path
):
    """As in many teams' images, its packages lie in a virtual environment of its own."""
    theirs = {"name": "theirs", "variants": {"cpu": {"toolchain": "debian-cpu"}}}
    theirs["runtime"] = {
        "setup": "/usr/bin/python3 -m venv /app && /app/bin/pip install six==1.16.0"
    }
    image = f"{registry}/{uuid.uuid4().hex}"
    made = build(write(tmp_path / "a", {"kiln.yaml": json.dumps(theirs)}), "bake").image
    container = docker_client.containers.run(made, "rm -r /opt/venv", detach=True, network="none")
    container.wait()
    container.commit(image, changes="ENV PATH=/app/bin:/usr/bin:/bin")
    container.remove()
    assert "error" not in docker_client.images.push(image)
    docker_client.images.remove(image)

    def project_on(*provides):
        toolchain = {"backend": "cpu", "image": image, "python": "3.13", "provides": provides}
        stack = {
            "name": "ours",
            "variants": {"cpu": {"toolchain": toolchain}},
            "engine": {
                "source": {"path": "."},
                "runtime": {"python_packages": ["python-dateutil"]},
            },
        }
        files = {
            "kiln.yaml": json.dumps(stack),
            "pyproject.toml": "[build-system]\nrequires = ['setuptools', 'six']",
            "setup.py": """
                import setuptools, six
                setuptools.setup(name="motor", version=six.__version__, install_requires=["six"])
                """,
            "motor.py": "import six, dateutil.parser\nprint(six.__file__)",
        }
        return write(tmp_path / "b", files)

    built = build(project_on("six"), "bake")
    assert built.wheel("engine").name.startswith("motor-1.16.0")
    said = docker_client.containers.run(built.image, "python -m motor", remove=True, network="none")
    assert said.startswith(b"/app/lib/")
    assert "has no torch" in refused(project_on("six", "torch"), "bake")
