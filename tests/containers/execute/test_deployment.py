"""The runtime image as a cluster runs it: its settings, any user, a read-only root, bytecode."""

import json
import shutil

import pytest
from support import kiln, python_project, wait_until, write

SITE = "/opt/venv/lib/python3.13/site-packages"
# torch and Triton do all of this as they start.
STARTS = """
    import getpass, os, pathlib, pwd, tempfile
    (pathlib.Path.home() / ".cache" / getpass.getuser()).mkdir(parents=True, exist_ok=True)
    tempfile.mkdtemp()
    NAME = pwd.getpwuid(os.getuid()).pw_name
    """
RUNTIME = {
    "user": "1000",
    "workdir": "/srv/my app",
    "ports": [8000, "9000/udp"],
    "entrypoint": ["python"],
    "cmd": ["-m", "http.server", "--bind", "127.0.0.1", "8000"],
    "healthcheck": {
        "command": ["python", "-c", "import socket; socket.create_connection(('127.0.0.1', 8000))"],
        "interval": "1s",
        "retries": 60,
    },
    "files": {"/bin/greet": "greet.sh", "/srv/my app/templates": "templates", "/tmp/": "note.txt"},
}
FILES = {
    **python_project("motor", STARTS, folder="engine"),
    **python_project("alpha", "WORDS = {'a', 'b', 'c'}\nok = lambda x: x in {'d', 'e', 'f'}\n"),
    "alpha/alpha/template.py": "def {{ name }}():\n",
    "greet.sh": "#!/bin/sh\necho hello\n",
    "note.txt": "a note",
    "templates/chat/$HOME.jinja": "{{ text }}",
}


def project(folder, **runtime):
    stack = {
        "name": "deployed",
        "variants": {"cpu": {"toolchain": "debian-cpu"}},
        "components": {"alpha": {"source": {"path": "alpha"}}},
        "engine": {"source": {"path": "engine", "verbatim": "*.py"}, "needs": ["alpha"]},
        "runtime": runtime,
    }
    write(folder, {"kiln.yaml": json.dumps(stack), **FILES})
    (folder / "greet.sh").chmod(0o700)
    return folder


@pytest.fixture(scope="module")
def deployed(build, builder, tmp_path_factory):
    return build(project(tmp_path_factory.mktemp("deployed"), **RUNTIME), builder)


@pytest.fixture(scope="module")
def plain(build, tmp_path_factory):
    return build(project(tmp_path_factory.mktemp("plain")), "bake")


def check_settings(image, docker_client, run_in):
    config = docker_client.images.get(image).attrs["Config"]
    assert (config["User"], config["WorkingDir"]) == ("1000", "/srv/my app")
    assert set(config["ExposedPorts"]) == {"8000/tcp", "9000/udp"}
    assert config["Cmd"] == RUNTIME["cmd"]
    assert config["Healthcheck"] == {
        "Test": ["CMD", *RUNTIME["healthcheck"]["command"]],
        "Interval": 10**9,
        "Retries": 60,
    }
    script = "id -u; touch mine ~/mine; cat templates/chat/*.jinja /tmp/note.txt; stat -c %a /tmp"
    assert run_in(image, "sh", "-ec", script) == "1000\n{{ text }}a note1777\n"
    # /bin is a link, which a folder of that name in the layer would hide.
    assert run_in(image, "/usr/bin/greet", user="0") == "hello\n"


def test_the_runtime_keys_do_what_a_dockerfiles_instructions_do(deployed, docker_client, run_in):
    check_settings(deployed.image, docker_client, run_in)
    container = docker_client.containers.run(
        deployed.image, detach=True, network_mode="none", read_only=True
    )
    try:
        state = docker_client.api.inspect_container
        wait_until(lambda: state(container.id)["State"]["Health"]["Status"] == "healthy", 60)
    finally:
        container.remove(force=True)


@pytest.mark.slow
def test_plain_bake_gives_the_same_settings(plain_bake, docker_client, run_in, tmp_path):
    images = plain_bake(project(tmp_path, **RUNTIME))
    check_settings(f"{images}/deployed:cpu", docker_client, run_in)


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize(("user", "name"), [("0", "root"), ("12345:0", "user12345")])
def test_it_starts_under_any_user_id(plain, run_in, user, name, read_only):
    command = ("python", "-c", "import motor; print(motor.NAME)")
    assert run_in(plain.image, *command, user=user, read_only=read_only) == f"{name}\n"


def bytecode(run_in, image, package):
    listed = run_in(image, "find", f"{SITE}/{package}", "-name", "*.pyc", "-printf", "%f\n")
    return listed.split()


def test_python_uses_the_bytecode_as_it_is(plain, run_in):
    assert bytecode(run_in, plain.image, "alpha") == ["__init__.cpython-313.pyc"]
    said = run_in(plain.image, "sh", "-c", "python -v -c 'import alpha' 2>&1")
    assert f"code object from '{SITE}/alpha/__pycache__/__init__.cpython-313.pyc'" in said


def test_verbatim_files_have_bytecode_when_asked(plain, build, run_in, tmp_path):
    assert bytecode(run_in, plain.image, "motor") == []
    asked = build(project(tmp_path, verbatim_bytecode=True), "bake")
    assert bytecode(run_in, asked.image, "motor") == ["__init__.cpython-313.pyc"]


def test_a_missing_file_is_refused_before_anything_is_built(tmp_path):
    project(tmp_path, **RUNTIME)
    shutil.rmtree(tmp_path / "templates")
    message = kiln("plan", "cpu", cwd=tmp_path, code=2).stderr
    assert "runtime.files names templates, which does not exist" in message
