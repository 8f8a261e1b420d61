"""Each released commit, from this repository's history, makes an image. Today's kiln takes over."""

import json
import os
import subprocess
import uuid

import anyio
import pytest
from servers import git_server
from support import ROOT, commit, git, kiln, python_project, write

from kiln.host import kiln_source
from kiln.receipt import UNNAMED_REVISION, KilnRevision

pytestmark = pytest.mark.slow

RELEASED = KilnRevision(
    files="a55c3b3a5c6d37a15c3f1dffbfbac9787ee593b363bd3621ab253ddb1dfb956c",
    commit="337dd315fb2df0ede6b877960dc3a8107acb52aa",
)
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


@pytest.mark.parametrize("release", [UNNAMED_REVISION, RELEASED], ids=["ad4ea18", "337dd31"])
def test_an_image_of_a_release_reproduces_and_its_lock_and_store_serve(
    build, registry, tmp_path, release
):
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", env["XDG_CACHE_HOME"])
        checkout = anyio.run(kiln_source.check_out, str(ROOT), release, tmp_path, pytest.fail)
        released = anyio.run(kiln_source.install, checkout, tmp_path, print)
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
        assert ("kiln_revision" in receipt) == (release is RELEASED)

        arguments = [f"{name}:v1", "--builder=bake", "--json", "--kiln", ROOT]
        done = kiln("reproduce", *arguments, cwd=tmp_path, env=env)
    assert release.commit[:7] in done.stderr
    found = json.loads(done.stdout)
    assert found["identical"]
    assert found["image"]["found"] == receipt["images"]["runtime"]["digest"]

    # Today's kiln uses the store that the release has written to.
    built = build(project, "bake", "--store", tmp_path / "cache/kiln/store")
    assert not built.step("part")["cached"]
    assert "kiln" in " ".join(built.step("part")["reasons"])
    # Only the toolchain's packages are pinned again, as they now have another sccache.
    moved = built.receipt["lock"]["python"].keys() ^ receipt["lock"]["python"].keys()
    assert [key for key in moved if "sccache" not in key] == []
