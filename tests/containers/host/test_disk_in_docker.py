"""`kiln disk` on a real engine. Each test frees only projects that it has made itself."""

import json
import uuid
from contextlib import suppress

import pytest
from demo import one_step_project, with_keys
from docker.errors import APIError
from support import kiln, kiln_json


@pytest.mark.slow
def test_freeing_one_project_leaves_all_else(docker_client, tmp_path, request):
    first, env = f"d{uuid.uuid4().hex[:8]}", {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    second, derived = f"{first}-cpu", f"localhost/{first}-derived"

    def of(name):
        rows = kiln_json("disk", env=env)["rows"]
        return {row["kind"]: row for row in rows if row["project"] == name}

    def described(name):
        """A record's id changes while a build uses it, and its description does not."""
        records = docker_client.df()["BuildCache"]
        return sorted(r["Description"] for r in records if f"kiln.{name}--" in r["Description"])

    def clean_up():
        with suppress(APIError):
            docker_client.images.remove(derived)
        for name in (first, second):
            kiln("disk", name, "--free", env=env, code=None)

    request.addfinalizer(clean_up)
    for name in (first, second):
        project = with_keys(one_step_project(tmp_path / name), name=name)
        (project / "solo/owner.txt").write_text(name)
        # A layer of the system image that only this project has.
        with_keys(project, runtime={"setup": [f"head -c 3000000 /dev/urandom >/{name}"]})
        kiln("build", "cpu", "--builder=bake", "--no-check", cwd=project, env=env)
    kiln("shell", "solo", "--keep", "--", "touch", "/build/kept", cwd=tmp_path / first, env=env)
    container = docker_client.containers.create(
        f"localhost/{first}:cpu", network_mode="none", command="true"
    )
    container.commit(derived)
    container.remove()

    kinds = {"store", "logs", "images", "builder's layers", "sccache in the builder"}
    assert (held := of(first)).keys() >= kinds | {"shell --keep volumes"}
    assert held["builder's layers"]["size"] >= 3_000_000
    records = described(second)
    kiln("disk", first, "--free", env=env)

    assert of(first) == {}
    assert not docker_client.volumes.list(filters={"name": first})
    assert not docker_client.images.list(f"localhost/{first}")
    assert docker_client.images.get(derived)
    assert of(second).keys() >= kinds
    assert described(second) == records
    assert not described(first)
    again = kiln("build", "cpu", "--builder=bake", "--json", cwd=tmp_path / second, env=env)
    assert all(step["cached"] for step in json.loads(again.stdout)["steps"])
