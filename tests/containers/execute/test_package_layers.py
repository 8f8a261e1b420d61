"""The image's Python packages: a layer for each large one, with the files that pip installs."""

import json
import random
import uuid

import pytest
import servers
from support import kiln, make_wheel, write

from kiln.store.layered import open_store

# Pygments is large and has a script. ninja is a program that kiln wraps.
REAL = ["pygments==2.19.2", "ninja==1.13.0"]
LISTING = """
    cd /opt/venv && find . -printf '%p %y %m %U:%G\\n' | sort
    find . -type f ! -name '*.pyc' | sort | xargs sha256sum
    """


def project(folder, toolchain="debian-cpu", **runtime):
    stack = {"name": "pinned", "variants": {"cpu": {"toolchain": toolchain}}, "runtime": runtime}
    return write(folder, {"kiln.yaml": json.dumps(stack)})


def layers(built):
    """The digest of each layer of Python packages, by its content."""
    listed = built.receipt["images"]["system"]["layers"]
    return {each["content"]: each["digest"] for each in listed if each["content"] != "system"}


def moved(old, new):
    had = {each["digest"] for each in old.receipt["images"][old.receipt["target"]]["layers"]}
    listed = new.receipt["images"][new.receipt["target"]]["layers"]
    return [each["content"] for each in listed if each["digest"] not in had]


@pytest.fixture(scope="module")
def pinned(build, builder, tmp_path_factory):
    folder = project(tmp_path_factory.mktemp("pinned"), python_packages=[*REAL, "six==1.16.0"])
    return build(folder, builder)


def test_a_new_pin_moves_and_installs_that_package_alone(pinned, build, builder, store, tmp_path):
    def entries():
        listed = kiln("store", "ls", "--json", "--store", store(builder)).stdout
        return {each["key"] for each in json.loads(listed)["entries"]}

    # No other test has put this pin into the store.
    before = entries()
    bumped = build(project(tmp_path, python_packages=[*REAL, "six==1.14.0"]), builder)
    assert moved(pinned, bumped) == ["six==1.14.0"]
    records = map(open_store(str(store(builder))).record, entries() - before)
    made = [(e.step, e.inputs.get("pin")) for e in records if e.step.startswith("system-")]
    assert made == [("system-package", "six==1.14.0")]
    assert "six==1.14.0" in bumped.receipt["images"]["system"]["config"]["kiln.packages"]


def test_the_layers_are_the_same_on_another_system_and_builder(
    pinned, build, registry, run_in, tmp_path
):
    """Nothing is shared with the first build, and a command runs on top of the packages."""
    setup = f"pygmentize -V >/seen && ninja --version >>/seen # {uuid.uuid4().hex}"
    runtime = {"before_packages": "touch /other", "setup": setup, "user": "1000"}
    project(tmp_path, python_packages=[*REAL, "six==1.16.0", "idna==3.10"], **runtime)
    other = build(tmp_path, "bake", "--image-store", f"{registry}/{uuid.uuid4().hex}")
    assert layers(other)["pygments==2.19.2"] == layers(pinned)["pygments==2.19.2"]
    assert len(layers(other).items() & layers(pinned).items()) >= 2
    first, second = run_in(other.image, "cat", "/seen").splitlines()
    assert "2.19.2" in first
    assert "1.13.0" in second


def test_python_takes_the_packages_bytecode_as_it_is(pinned, run_in):
    said = run_in(pinned.image, "sh", "-c", "python -v -c 'import six' 2>&1")
    assert "code object from '/opt/venv/lib/python3.13/site-packages/__pycache__/six." in said


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """An index of packages that share files and a folder, and the settings that name it."""
    folder, noise = tmp_path_factory.mktemp("index"), random.Random(1).randbytes(1_200_000)

    def publish(name, version, files):
        own = {f"space/{name}/v{version[0]}.py": f"NAME = {name!r}", **files}
        wheel = folder / f"kiln-test-{name}" / f"kiln_test_{name}-{version}-py3-none-any.whl"
        make_wheel(wheel, own)

    publish("a", "1.0", {"both/first.py": "'a'"})
    publish("b", "1.0", {"b.bin": noise, "both/first.py": "'b'", "both/second.py": "'b'"})
    publish("c", "1.0", {"c.bin": noise[::-1], "both/second.py": "'c'", "both/third.py": "'c'"})
    data = {"scripts/tool.py": "#!python\n", "headers/d.h": "", "data/share/d.txt": ""}
    data = {f"kiln_test_d-1.0.data/{path}": text for path, text in data.items()}
    publish("d", "1.0", {"both/third.py": "'d'", "d/template.py": "def {{ a }}", **data})
    for name, version in (("e", "1.0"), ("e", "2.0"), ("f", "1.0")):
        publish(name, version, {})
    with servers.file_server(folder) as address:
        yield {"PIP_EXTRA_INDEX_URL": f"http://{address}/", "KILN_NETWORK": "host"}


def test_the_files_are_those_that_pip_installs(index, build, run_in, tmp_path):
    """The toolchain's runtime has two of the packages already, one of them in another version."""
    lower = ["kiln-test-e==1.0", "kiln-test-f==1.0"]
    wanted = [*(f"kiln-test-{name}==1.0" for name in "abcdf"), "kiln-test-e==2.0", *REAL]
    toolchain = {"extends": "debian-cpu", "runtime": {"python_packages": lower}}
    ours = project(tmp_path / "ours", toolchain, python_packages=wanted)
    commands = [
        f"python -m pip install --no-deps {' '.join(each)}" for each in (lower, sorted(wanted))
    ]
    theirs = project(tmp_path / "theirs", setup=commands)
    ours, theirs = (build(each, "bake", "--target=system", env=index) for each in (ours, theirs))
    assert {"kiln-test-b==1.0", "kiln-test-c==1.0"} <= layers(ours).keys()
    found, expected = (run_in(each.image, "sh", "-ec", LISTING) for each in (ours, theirs))
    assert {*found.splitlines()} ^ {*expected.splitlines()} == set()
    packages = (
        each.receipt["images"]["system"]["config"]["kiln.packages"] for each in (ours, theirs)
    )
    assert next(packages) == next(packages)


def test_a_package_that_pip_refuses_fails_with_pips_reason(refused, tmp_path):
    kiln("lock", cwd=project(tmp_path, python_packages=["six==1.15.0"]))
    lock = json.loads((tmp_path / "kiln.lock").read_text())
    lock["python"]["3.13: six==1.15.0"]["six==1.15.0"] = ["0" * 64]
    (tmp_path / "kiln.lock").write_text(json.dumps(lock))
    assert "DO NOT MATCH THE HASHES" in refused(tmp_path, "bake", "--target=system")
