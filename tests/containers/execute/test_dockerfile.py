"""What a typical Dockerfile does, a stack does: on a real project, and on each builder."""

import json
import re
import shlex
import uuid

import debian_sources
import pytest
from support import commit, kiln, kiln_json, python_project, write

from kiln.host.mirrors import debian_mirrors

# Radicale's Dockerfile as a stack. The docs show it.
RADICALE = """
name: radicale
args: {VERSION: 3.5.3, DEPENDENCIES: bcrypt}
variants:
  cpu: {toolchain: debian-cpu}
default_variant: cpu
engine:
  source: {sdist: "radicale==${VERSION}"}
runtime:
  packages: [ca-certificates, openssl, passwd]
  python_packages: [$DEPENDENCIES]
  setup:
    - groupadd --gid 1000 radicale
    - useradd --uid 1000 --gid radicale --create-home --home-dir /var/lib/radicale radicale
  workdir: /app
  after_wheels: ln -s /opt/venv/* . && chown -R radicale:radicale .
  volumes: /var/lib/radicale
  ports: 5232
  entrypoint: [/app/bin/python, /app/bin/radicale]
  cmd: [--hosts, "0.0.0.0:5232,[::]:5232"]
  user: radicale
"""


@pytest.fixture(scope="module")
def run_in(docker_client):
    """Like the shared fixture, but it also removes the container's volumes."""

    def run(image, *command):
        container = docker_client.containers.run(
            image, entrypoint=list(command), network_mode="none", detach=True
        )
        try:
            assert container.wait()["StatusCode"] == 0, container.logs().decode()
            return container.logs(stderr=False).decode()
        finally:
            container.remove(v=True, force=True)

    return run


def instructions(dockerfile):
    """What follows each kind of instruction, in the file's order."""
    found = {}
    for line in dockerfile.read_text().replace("\\\n", " ").splitlines():
        if line.strip() and not line.startswith("#"):
            kind, rest = line.split(maxsplit=1)
            found.setdefault(kind, []).append(rest)
    return found


@pytest.mark.slow
def test_radicales_image_is_what_its_dockerfile_describes(build, docker_client, run_in, tmp_path):
    told = instructions(debian_sources.unpack("radicale", tmp_path) / "Dockerfile")
    compared = {"ARG", "RUN", "COPY", "WORKDIR", "VOLUME", "EXPOSE", "ENTRYPOINT", "CMD", "USER"}
    assert told.keys() == {"FROM", *compared}
    project = write(tmp_path / "project", {"kiln.yaml": RADICALE})
    built = build(project, "bake", "--build-arg", "VERSION=3.5.4")

    config = docker_client.images.get(built.image).attrs["Config"]
    assert [config["WorkingDir"], config["User"]] == [*told["WORKDIR"], *told["USER"]]
    assert [*config["Volumes"]] == told["VOLUME"]
    assert [*config["ExposedPorts"]] == [f"{port}/tcp" for port in told["EXPOSE"]]
    assert [config["Entrypoint"], config["Cmd"]] == [
        *map(json.loads, told["ENTRYPOINT"] + told["CMD"])
    ]
    defaults = dict(each.split("=") for each in told["ARG"])
    assert built.receipt["args"] == defaults | {"VERSION": "3.5.4"}

    def output(command):
        return run_in(built.image, "sh", "-ec", command).strip()

    assert output(f"{shlex.join(config['Entrypoint'])} --version") == "3.5.4"
    output(f"python -c 'import {defaults['DEPENDENCIES']}'")
    last = told["RUN"][-1]
    uid, gid, home = (re.search(rf"{key} (\S+)", last)[1] for key in ("--uid", " -g", "--home"))
    assert output("id -u; id -g; echo ~; touch ~/data").split() == [uid, gid, home]
    output(f"dpkg --status {last.partition('--no-cache ')[2]}")
    owner, folder = re.fullmatch(r"--chown=(\S+) .* (\S+)", told["COPY"][0]).groups()
    assert output(f"stat -c %U:%G {folder}/* | sort -u") == owner


TEXT = "a 'b' $(id) `id` \\ $HOME"
# A repository with one package, which the project's own source names.
REPOSITORY = """
    mkdir -p /opt/debs/tree/DEBIAN && cd /opt/debs && cp /opt/control tree/DEBIAN
    dpkg-deb --build tree ours.deb
    cp /opt/control Packages && echo "Filename: ./ours.deb" >>Packages
    echo "Size: $(stat -c %s ours.deb)" >>Packages
    echo "SHA256: $(sha256sum ours.deb | cut -c -64)" >>Packages
    """
STACK = {
    "name": "typical",
    "args": {"TEXT": "none", "OURS": "ours", "DATA": "/srv/${OURS} data", "TARGETARCH": None},
    "variants": {"cpu": {"toolchain": "debian-cpu"}},
    "engine": {"source": {"path": "engine"}},
    "runtime": {
        "early_files": {
            "/etc/apt/sources.list.d": "apt/ours.list",
            "/opt/control": "apt/control",
            "/": "root",
        },
        # Only a mirror can be reached from the machines that run these tests.
        "before_packages": [
            "prepare",
            "apt-get update && apt-get install --yes tree && rm -rf /tmp/*",
        ],
        "packages": ["$OURS"],
        "env": {"WHERE": "$DATA:$VIRTUAL_ENV", "OURS": "hidden"},
        "files": {"/srv/note": "apt/control"},
        "workdir": "/srv",
        "after_wheels": [
            'python -c "import motor" && test -f note',
            'printf "%s\\n" "$TEXT" "$WHERE" "$OURS" "$TARGETARCH" "$(id -u)" >seen',
            "date +%N >random",
        ],
        "user": "1000",
        "volumes": ["$DATA", "/cache"],
        "stop_signal": "SIGINT",
        "labels": {"text": "$TEXT"},
    },
}
FILES = {
    "kiln.yaml": json.dumps(STACK),
    "apt/ours.list": "deb [trusted=yes] file:/opt/debs ./\n",
    "apt/control": "Package: ours\nVersion: 1\nArchitecture: all\nMaintainer: a\nDescription: b\n",
    # /bin is a link in the image, and must stay one.
    "root/bin/prepare": f"#!/bin/sh -e{REPOSITORY}",
    ".gitignore": "dist\n",
    **python_project("motor", folder="engine"),
}


def typical_project(folder):
    write(folder, FILES)
    (folder / "root/bin/prepare").chmod(0o755)
    kiln("lock", cwd=folder)
    commit(folder, {})
    return folder


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return typical_project(tmp_path_factory.mktemp("typical"))


@pytest.fixture(scope="module")
def typical(build, builder, project):
    return build(project, builder, f"--build-arg=TEXT={TEXT}")


def check_typical(image, text, docker_client, run_in):
    config = docker_client.images.get(image).attrs["Config"]
    assert (config["StopSignal"], config["Labels"]["text"]) == ("SIGINT", text)
    assert config["Volumes"].keys() == {"/srv/ours data", "/cache"}
    assert not [each for each in config["Env"] if each.startswith(("TEXT=", "DATA="))]
    seen = run_in(image, "cat", "seen").splitlines()
    assert seen == [text, "/srv/ours data:/opt/venv", "hidden", "amd64", "0"]
    run_in(image, "sh", "-ec", "dpkg --status ours tree; test -L /bin")
    for mirror in debian_mirrors().values():
        host = shlex.quote(mirror.split("/")[2].rpartition("@")[2])
        run_in(image, "sh", "-c", f"! ls /var/lib/apt/lists | grep -F {host}")


def test_arguments_early_files_and_commands_after_the_wheels(typical, docker_client, run_in):
    check_typical(typical.image, TEXT, docker_client, run_in)


def test_the_commands_after_the_wheels_are_cached(typical, build, builder, project):
    again = build(project, builder, f"--build-arg=TEXT={TEXT}")
    assert (
        again.receipt["images"]["runtime"]["digest"]
        == typical.receipt["images"]["runtime"]["digest"]
    )


def test_it_reproduces_without_being_told_its_arguments(typical, project):
    found = kiln_json("reproduce", typical.out, "--builder=bake", "--source", project)
    assert found["identical"]
    assert found["image"]["found"] == typical.receipt["images"]["runtime"]["digest"]


@pytest.mark.slow
def test_plain_bake_does_the_same(plain_bake, docker_client, run_in, tmp_path):
    images = plain_bake(typical_project(tmp_path))
    check_typical(f"{images}/typical:cpu", "none", docker_client, run_in)


@pytest.mark.slow
def test_a_command_after_the_wheels_that_fails_is_quoted(refused, tmp_path):
    mark = uuid.uuid4().hex
    stack = {"name": "failing", "variants": STACK["variants"]}
    stack["runtime"] = {"after_wheels": f"echo 'error: {mark}' >&2; exit 3"}
    assert mark in refused(write(tmp_path, {"kiln.yaml": json.dumps(stack)}), "bake")
