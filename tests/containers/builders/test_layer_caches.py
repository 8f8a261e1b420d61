"""Bake's layers in a registry, by pull request, branch and commit."""

import json
import re
import uuid

import httpx
import pytest
from demo import HOSTILE, one_step_project
from support import ROOT, buildx_bake, commit, git, kiln, write

STACK = """
name: layered
variants:
  cpu: {toolchain: debian-cpu}
runtime:
  setup: cat /proc/sys/kernel/random/uuid >/made
"""
PULL_REQUEST = {
    "BUILDKITE": "true",
    "BUILDKITE_PULL_REQUEST": "7",
    "BUILDKITE_PULL_REQUEST_BASE_BRANCH": "main",
}


def scopes(project, **variables):
    """What the toolchain reads and writes, as Bake itself works that out."""
    env = {"KILN_LAYER_CACHE": "r.example/c", "KILN_COMMIT": "c0", "KILN_PARENT_COMMIT": "p0"}
    options = ["-f", ROOT / "bake/ci.hcl", "--print", "cpu-toolchain"]
    targets = json.loads(buildx_bake(project, *options, env=env | variables))["target"]
    (target,) = (each for name, each in targets.items() if "--" in name)
    tags = [
        [each["ref"].partition(":")[2] for each in target.get(key, ())]
        for key in ("cache-from", "cache-to")
    ]
    assert all(re.fullmatch(r"\w[\w.-]{0,127}", tag, re.ASCII) for each in tags for tag in each)
    return [[re.split(r"-[0-9a-f]{12}--", tag)[0] for tag in each] for each in tags]


def test_caches_are_read_in_order_and_written_to_the_builds_own_scope(tmp_path, docker_client):
    project = one_step_project(tmp_path)
    (project / "graph.json").write_text(kiln("bake", "cpu", cwd=project).stdout)
    assert scopes(project, KILN_PULL_REQUEST="7", KILN_BRANCH="next") == [
        ["pr-7", "branch-next", "commit-p0", "branch-main"],
        ["pr-7"],
    ]
    assert scopes(project, KILN_BRANCH="main") == [
        ["branch-main", "commit-p0"],
        ["branch-main", "commit-c0"],
    ]
    assert scopes(project, KILN_BRANCH=f"x,type=local,ü {HOSTILE * 4}")[1][0].startswith(
        "branch-x-type-local"
    )
    assert scopes(project, KILN_BRANCH="side")[1] == ["branch-side"]
    assert scopes(project, KILN_LAYER_CACHE="") == [[], []]


@pytest.mark.proof
def test_an_emptied_builder_takes_mains_layers_and_main_never_a_pull_requests(
    spare, registry, tmp_path
):
    name, project = uuid.uuid4().hex, tmp_path / "project"

    def top_layer(env):
        spare.empty()
        options = ["--builder=bake", "--target=system", "--no-load", "--no-check", "--json"]
        options += [f"--layer-cache={registry}/{name}", f"--store={tmp_path / uuid.uuid4().hex}"]
        done = kiln("build", "cpu", *options, "--out=../out", cwd=project, env=spare.env | env)
        return json.loads(done.stdout)["images"]["system"]["layers"][-1]["digest"]

    def tags():
        return set(httpx.get(f"http://{registry}/v2/{name}/tags/list").json()["tags"])

    commit(project, {"kiln.yaml": STACK})
    on_main, before = top_layer({}), tags()
    assert top_layer(PULL_REQUEST) == on_main
    write(project, {"kiln.yaml": STACK.replace("/made", "/other")})
    on_pull_request = top_layer(PULL_REQUEST)
    assert {tag[:5] for tag in tags() - before} == {"pr-7-"}
    git(project, "commit", "--quiet", "--all", "--message=merged")
    assert top_layer({}) != on_pull_request
