"""Each builder reproduces the other's images of the shipped stack, Bake on an emptied engine."""

import uuid

import pytest
from servers import git_server
from support import ROOT, git, kiln_json

pytestmark = [pytest.mark.proof, pytest.mark.dagger]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    git(folder, "clone", "--quiet", str(ROOT), "kiln")
    with git_server(folder) as address:
        git(folder / "kiln", "remote", "set-url", "origin", f"git://{address}/kiln")
        yield folder / "kiln"


@pytest.fixture(scope="module")
def images(registry, tmp_path_factory):
    """A builder's image store and store, so that no image holds the other builder's work."""
    name, stores = uuid.uuid4().hex, tmp_path_factory.mktemp("stores")
    return lambda b: ["--image-store", f"{registry}/{name}/{b}", "--store", stores / b]


@pytest.mark.parametrize(("first", "second"), [("bake", "dagger"), ("dagger", "bake")])
@pytest.mark.parametrize("variant", ["cpu", "cuda", "rocm"])
def test_the_other_builder_gives_the_same_wheels_and_digest(
    build, checkout, images, spare, registry, tmp_path, variant, first, second
):
    name = f"{registry}/{uuid.uuid4().hex}:v1"
    options = ["--stack=debian", "--push", name, "--attach-toolchain", *images(first)]
    built = build(checkout, first, *options, variant=variant)
    env = {"TZ": "Pacific/Kiritimati", "XDG_CACHE_HOME": str(tmp_path / "another-cache")}
    if second == "bake":
        spare.empty()
        env |= spare.env
    options = ["--builder", second, "--jobs=1"]
    found = kiln_json("reproduce", name, *options, cwd=tmp_path, env=env, umask=0o077)
    assert {each["name"]: each["found"] for each in found["outputs"]} == built.hashes
    assert found["image"]["found"] == built.receipt["images"]["runtime"]["digest"]
    print(variant, first, second, found["image"]["found"], built.hashes)
