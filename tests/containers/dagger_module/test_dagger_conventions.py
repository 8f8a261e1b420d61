"""What `dagger call` says and keeps, and the checks, services and toolchains of Dagger."""

import json
import re
import uuid
import zipfile

import httpx
import pytest
import s3_server
import servers
from calls import call, dagger, install, serving, suggestion, traced, typed
from demo import BUILD_WHEEL, one_step_project, with_keys
from releases import run, small_image
from support import ROOT, commit, kiln, write

from kiln.host.state import HostState
from kiln.oci.reference import Reference

pytestmark = pytest.mark.dagger

# On a base image of its own, a toolchain is installed anew. This one has no compiler to install.
PYTHON_ONLY = {"backend": "cpu", "python": "3.13", "packages": ["python3-venv"]}


def copy_debian(docker_client, name, **options):
    """The base image of the tests' toolchains, under another name."""
    debian = (
        HostState.load().image_overrides().get("docker.io/library/debian:13-slim", "debian:13-slim")
    )
    # Docker cannot push an index of which it has pulled one platform. A commit has only that one.
    container = docker_client.containers.create(docker_client.images.pull(debian), "true")
    container.commit().tag(name)
    container.remove()
    assert "error" not in docker_client.images.push(name, **options)
    docker_client.images.remove(name)


def test_a_bare_call_names_its_steps_and_ends_with_what_to_do_next(tmp_path):
    project = one_step_project(tmp_path, env={"RUN": uuid.uuid4().hex})
    with_keys(project, name=f"a{uuid.uuid4().hex}")
    first = traced("build-cpu", "--source", project)
    assert "solo: first build DONE" in first
    assert "withExec" not in first
    assert len(first.splitlines()) < 150
    command = suggestion(first, "Export the wheels:")
    assert command.startswith(f"dagger -m {ROOT} call ")
    assert command.endswith(" build-cpu wheels export --path dist/wheels --wipe")
    # No span of the set-up lasts into the build.
    assert not re.search("(the store|read the project) DONE", first.partition("Building")[2])

    receipt = tmp_path / "receipt.json"
    second = traced("build-cpu", "--source", project, "receipt", "export", "--path", receipt)
    assert "solo: cached CACHED" in second
    assert "first build" not in second
    assert all(step["cached"] for step in json.loads(receipt.read_text())["steps"])


def test_pins_last_until_they_are_updated(registry, docker_client, tmp_path):
    moving = f"{registry}/{uuid.uuid4().hex}:main"
    copy_debian(docker_client, moving)
    toolchain = PYTHON_ONLY | {"image": moving, "python_packages": ["build", "hatchling"]}
    variants = {"cpu": {"toolchain": toolchain}}
    project = with_keys(one_step_project(tmp_path), name=f"a{uuid.uuid4().hex}", variants=variants)
    build = ["build-cpu", "--source", project, "target", "--step=solo"]
    lock = suggestion(traced(*build), "To commit them:")
    assert lock.endswith(" lock export --path kiln.lock")

    image = small_image(tmp_path, "linux/amd64", "moved")
    run(lambda client: client.push(Reference.parse(moving), image, tmp_path))
    assert "solo: cached CACHED" in traced(*build)
    assert (
        json.loads(call("lock", "--source", project, "contents"))["images"][moving] != image.digest
    )
    call("lock", "--source", project, f"--update={moving}", "contents")
    assert (
        json.loads(call("lock", "--source", project, "contents"))["images"][moving] == image.digest
    )
    # A release takes no pin from the engine.
    message = call(*build, "release", "--version=1.0", ok=False)
    assert f"Run `{lock}`" in message


def test_a_login_for_the_base_image_keeps_the_engines_cache(docker_client, tmp_path):
    with servers.registry_with_password(tmp_path / "registry") as address:
        base = f"{address}/debian:13"
        copy_debian(docker_client, base, auth_config={"username": "me", "password": "sesame"})
        (tmp_path / "logins").write_text(f"{address}=me:sesame\n")
        toolchain = PYTHON_ONLY | {"image": base, "setup": "date +%s%N > /made"}
        access = [f"--registry=tcp://{address}", f"--logins=file://{tmp_path / 'logins'}"]
        made = set()
        for name in ("first", "second"):
            project = one_step_project(tmp_path / name)
            with_keys(project, variants={"cpu": {"toolchain": toolchain}})
            shell = ["shell", "--step=solo", "file", "--path=/made", "contents"]
            made.add(call(*access, "build-cpu", "--source", project, *shell))
        assert len(made) == 1


def test_what_a_module_cannot_reach_is_named(registry, tmp_path):
    project = one_step_project(tmp_path / "a")
    message = call("build-cpu", "--source", project, "publish", "--address=127.0.0.1:1/x", ok=False)
    assert f"--registry leads to port {registry.partition(':')[2]}" in message
    project = one_step_project(tmp_path / "b", source={"git": "git://127.0.0.1:1/x", "ref": "main"})
    assert "is on your loopback" in call("build-cpu", "--source", project, ok=False)


def test_without_a_source_the_project_is_the_folder_of_the_call(tmp_path):
    commit(tmp_path, {"README": ""})
    project = one_step_project(tmp_path / "below")
    assert "solo cpu on linux/amd64" in call("plan", cwd=project)


def test_a_cached_call_repeats_the_warnings_of_steps_and_of_the_check(tmp_path):
    # The step warns of an object with GPU code that no compiler of kiln's has seen.
    project = one_step_project(tmp_path, build=f"printf '.hip_fatbin\\0' > gpu.o; {BUILD_WHEEL}")
    write(project, {"solo/solo/__init__.py": f"raise RuntimeError('{uuid.uuid4()}')"})
    first, second = (traced("build-cpu", "--source", project) for _ in range(2))
    warnings = set(re.findall(r"(?m)^\d+ *: warning: (.*?)(?: DONE .*)?$", first))
    assert {warning.partition(":")[0] for warning in warnings} == {"solo", "runtime"}
    assert "check: cached" in second
    assert [warning for warning in warnings if warning not in second] == []


def test_the_engine_resolves_an_image_that_the_module_cannot_reach(tmp_path):
    # Any engine can pull this one, as the module runs on it.
    toolchain = {"backend": "cpu", "python": "3.11", "image": "python:3.11-slim"}
    project = one_step_project(tmp_path, prefix="/opt/solo", build="true")
    with_keys(project, name=f"a{uuid.uuid4().hex}", variants={"cpu": {"toolchain": toolchain}})
    # With a stand-in for the image, this pins only the Python packages.
    stand_in = f"--image-overrides=python:3.11-slim=127.0.0.1:1/x@sha256:{'0' * 64}"
    call(stand_in, "lock", "--source", project, "export", "--path", project / "kiln.lock")
    (tmp_path / "mirrors").write_text("https_proxy=http://127.0.0.1:1\n")
    mirrors = f"--mirrors=file://{tmp_path / 'mirrors'}"
    (digest,) = json.loads(call(mirrors, "lock", "--source", project, "contents"))[
        "images"
    ].values()
    query = '{container {from(address: "python:3.11-slim") {imageRef}}}'
    assert digest in dagger("query", "--no-mod", input=query).stdout


def test_a_steps_shell_builds_in_the_toolchain_that_the_command_line_installed(build, tmp_path):
    setup = f"date +%s%N > /made # {uuid.uuid4()}"
    project = one_step_project(tmp_path, setup=setup, build=f"cp /made solo; {BUILD_WHEEL}")
    wheel = zipfile.ZipFile(build(project, "dagger", "--target=solo").wheel("solo"))
    command = "--args=sh,-c,cat /made && ls && kiln-build >&2 && ls $KILN_OUT"
    shell = ["shell", "--step=solo", "with-exec", "--use-entrypoint", command, "stdout"]
    said = call("build-cpu", "--source", project, *shell)
    # Dagger 1.0 caches by API version, and gives the command line a newer one than the module.
    if " v0." in dagger("version").stdout:
        assert said.startswith(wheel.read("solo/made").decode())
    assert re.search(r"(?s)pyproject.toml\nsolo\n.*solo-1.0-.*whl", said)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A project that has kiln as a toolchain, and this machine's mirrors in its .env file."""
    project = one_step_project(tmp_path_factory.mktemp("installed"))
    (port,) = s3_server.free_ports(1)
    areas = {
        "imports": {"command": "python tests/check.py"},
        # It does not run, so nobody has to pass its secret.
        "gpu": {"command": "false", "gpus": 1, "secrets": ["MODEL_TOKEN"]},
    }
    runtime = {
        "entrypoint": ["python", "-m", "http.server", str(port), "-d", "/etc"],
        "ports": [port],
    }
    with_keys(project, tests={"files": ["tests"], "areas": areas}, runtime=runtime)
    kiln("lock", cwd=project)
    commit(project, {".gitignore": "__pycache__\n", "tests/check.py": "import solo\n"})
    install(project)
    commit(project, {})
    return project, port


def test_as_a_toolchain_it_checks_the_lock_the_gates_and_the_tests(installed):
    project = installed[0]
    said = dagger("check", cwd=project).stderr
    assert all(f"kiln:check-{name}" in said for name in ("lock", "gates", "tests"))
    write(project, {"tests/check.py": "import absent\n"})
    said = dagger("check", "kiln:check-tests", cwd=project, ok=False).stderr
    assert "No module named 'absent'" in said


def test_as_a_toolchain_it_suggests_a_command_that_works(installed):
    project = installed[0]
    said = dagger("call", "kiln", "build-cpu", "summary", cwd=project).stdout
    command = suggestion(said, "Export the wheels:")
    assert command == "dagger call kiln build-cpu wheels export --path dist/wheels --wipe"
    typed(command, project)
    assert list(project.glob("dist/wheels/solo-*.whl"))


def test_as_a_toolchain_it_serves_the_image_on_its_port(installed):
    project, port = installed
    with serving("dagger up", project, url := f"http://127.0.0.1:{port}/os-release"):
        assert "Debian" in httpx.get(url, trust_env=False).text
