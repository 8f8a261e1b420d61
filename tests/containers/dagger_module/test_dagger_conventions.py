"""What `dagger call` says and keeps, and the checks, services and toolchains of Dagger."""

import json
import os
import re
import shlex
import signal
import subprocess
import uuid
import zipfile

import httpx
import pytest
import s3_server
import servers
from calls import call, dagger, settings_file, traced
from demo import BUILD_WHEEL, one_step_project, with_keys
from releases import run, small_image
from support import ROOT, commit, kiln, wait_until, write

from kiln.host import engines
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
    export = "build-cpu --source . wheels export --path dist/wheels --wipe"
    assert f"Export the wheels: dagger -m KILN call {export}" in first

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
    lock = "dagger -m KILN call lock --source . export --path kiln.lock"
    assert lock in traced(*build)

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


def test_another_project_never_gets_kilns_own_stack(tmp_path):
    commit(one_step_project(tmp_path), {})
    assert "Add --source ." in call("build-rocm", cwd=tmp_path, ok=False)


def test_a_steps_shell_builds_in_the_toolchain_that_the_command_line_installed(build, tmp_path):
    setup = f"date +%s%N > /made # {uuid.uuid4()}"
    project = one_step_project(tmp_path, setup=setup, build=f"cp /made solo; {BUILD_WHEEL}")
    wheel = zipfile.ZipFile(build(project, "dagger", "--target=solo").wheel("solo"))
    command = "--args=sh,-c,cat /made && ls && kiln-build >&2 && ls $KILN_OUT"
    shell = ["shell", "--step=solo", "with-exec", "--use-entrypoint", command, "stdout"]
    said = call("build-cpu", "--source", project, *shell)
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
    # Dagger takes a local toolchain only from inside the project's repository.
    for name in ("dagger.json", "pyproject.toml", "bake", "ci", "docker"):
        (project / "tools/kiln").mkdir(parents=True, exist_ok=True)
        subprocess.run(["cp", "-R", ROOT / name, project / "tools/kiln"], check=True)
    kiln("lock", cwd=project)
    commit(
        project,
        {".gitignore": "__pycache__\n", "tests/check.py": "import solo\n", ".env": settings_file()},
    )
    dagger("init", cwd=project)
    dagger("toolchain", "install", "./tools/kiln", cwd=project)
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
    dagger(*shlex.split(re.search("Export the wheels: dagger (.*)", said)[1]), cwd=project)
    assert list(project.glob("dist/wheels/solo-*.whl"))


def test_as_a_toolchain_it_serves_the_image_on_its_port(installed):
    project, port = installed
    command = [engines.dagger_cli(), "--silent", "up"]
    with subprocess.Popen(command, cwd=project, start_new_session=True) as child:

        def answers():
            assert child.poll() is None
            try:
                return (
                    "Debian"
                    in httpx.get(f"http://127.0.0.1:{port}/os-release", trust_env=False).text
                )
            except httpx.TransportError:
                return False

        try:
            wait_until(answers, 300)
        finally:
            os.killpg(child.pid, signal.SIGKILL)
