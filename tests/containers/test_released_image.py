"""The released commit, from this repository's history, makes an image. Today's kiln takes over."""

import json
import os
import subprocess
import uuid

import anyio
import pytest
from servers import git_server
from support import ROOT, commit, git, kiln, python_project, write

from kiln import own_revision
from kiln.host import kiln_environment, kiln_source

pytestmark = pytest.mark.slow

STACK = """
name: tiny
variants:
  cpu: {toolchain: debian-cpu}
components:
  part: {source: {path: part}, runtime: {python_packages: [six==1.16.0]}}
engine:
  source: {path: engine, verbatim: "*.py"}
  needs: [part]
"""
FILES = {"kiln.yaml": STACK, **python_project("part"), **python_project("motor", folder="engine")}


def test_an_image_of_the_released_commit_reproduces_and_its_lock_builds(build, registry, tmp_path):
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", env["XDG_CACHE_HOME"])
        checkout = anyio.run(
            kiln_source.check_out, str(ROOT), own_revision.UNNAMED, tmp_path, pytest.fail
        )
        released = anyio.run(kiln_environment.install, checkout, tmp_path, print)
    project, name = write(tmp_path / "served/tiny", FILES), f"{registry}/{uuid.uuid4().hex}"

    def run_released(*arguments):
        done = subprocess.run(
            [*released, *arguments], cwd=project, env=os.environ | env, stdout=subprocess.PIPE
        )
        assert done.returncode == 0
        return done.stdout

    with git_server(project.parent) as address:
        run_released("lock")
        commit(project, {".gitignore": "dist\n"})
        git(project, "tag", "v1.0")
        git(project, "remote", "add", "origin", f"git://{address}/tiny")
        places = ["--image-store", f"{name}/cache", "--attach-toolchain", "--push", f"{name}:v1"]
        receipt = json.loads(run_released("build", "cpu", "--builder=bake", "--json", *places))
        assert "kiln_revision" not in receipt

        arguments = [f"{name}:v1", "--builder=bake", "--json", "--kiln", ROOT]
        done = kiln("reproduce", *arguments, cwd=tmp_path, env=env)
    assert "release 0.1.0, commit ad4ea18" in done.stderr
    found = json.loads(done.stdout)
    assert found["identical"]
    assert found["image"]["found"] == receipt["images"]["runtime"]["digest"]

    # Today's kiln uses the store that the release has written to.
    built = build(project, "bake", "--locked", "--store", tmp_path / "cache/kiln/store")
    assert git(project, "status", "--short") == ""
    assert built.step("part")["reasons"] == ["kiln was upgraded, and its keys have changed"]
    assert built.receipt["lock"] == receipt["lock"]
