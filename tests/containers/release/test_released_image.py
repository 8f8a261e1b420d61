"""Each released commit, from this repository's history, makes an image. Today's kiln takes over."""

import json
import os
import subprocess
import uuid

import anyio
import pytest
from servers import git_server
from support import ROOT, commit, git, kiln, kiln_json, python_project, write

from kiln import read_receipt
from kiln.host import kiln_source
from kiln.receipt import UNNAMED_REVISION, KilnRevision
from kiln.stack.lock import Lock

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
        staging, public = ["--staging", f"{name}/staging"], ["--to", f"{name}/public"]
        build_it = ["build", "cpu", "--builder=bake", "--json", "--release", *places, *staging]
        receipt = json.loads(run_released(*build_it))
        index = tmp_path / "index"
        publish = ["publish", "wheels", "dist/cpu", "--to", index, "--channel", "release"]
        promote = ["promote", "--channel", "release", *staging, *public]
        run_released(*publish, "--no-rehearse")
        run_released(*promote)
        assert ("kiln_revision" in receipt) == (release is RELEASED)

        arguments = [f"{name}:v1", "--builder=bake", "--json", "--kiln", ROOT]
        done = kiln("reproduce", *arguments, cwd=tmp_path, env=env)
    # An installed kiln knows its revision by its files alone.
    assert (release.files[:12] if release is RELEASED else release.commit[:7]) in done.stderr
    found = json.loads(done.stdout)
    assert found["identical"]
    assert found["image"]["found"] == receipt["images"]["runtime"]["digest"]

    # Today's kiln reads all that the release stored, and finds nothing to change in it.
    store = ["--store", tmp_path / "cache/kiln/store"]
    assert read_receipt(project / "dist/cpu").model_dump(mode="json", exclude_unset=True) == receipt
    Lock.read(project / "kiln.lock").write(tmp_path / "again.lock")
    assert (tmp_path / "again.lock").read_bytes() == (project / "kiln.lock").read_bytes()
    assert kiln_json("store", "verify", *store) == {"entries": []}
    keys = {each["key"] for each in kiln_json("store", "ls", *store)["entries"]}
    old = {each["key"] for each in kiln_json("store", "gc", "--days", 0, *store)["entries"]}
    assert {s["key"] for s in receipt["steps"] if s["name"] in ("part", "engine")} <= keys - old
    pages = {path: path.read_bytes() for path in index.rglob("*") if path.is_file()}
    kiln(*publish, "--no-rehearse", cwd=project)
    assert {path: path.read_bytes() for path in index.rglob("*") if path.is_file()} == pages
    assert not kiln_json(*promote, cwd=project)["written"]

    built = build(project, "bake", *store)
    assert not built.step("part")["cached"]
    assert "kiln" in " ".join(built.step("part")["reasons"])
    # Only the toolchain's packages are pinned again, as they now have another sccache.
    moved = built.receipt["lock"]["python"].keys() ^ receipt["lock"]["python"].keys()
    assert [key for key in moved if "sccache" not in key] == []
