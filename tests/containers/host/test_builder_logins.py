"""The credential helper through which a builder gets the logins that boto3 gives."""

import base64
import json
import os
import subprocess
import uuid
from pathlib import Path

import dagger
import pytest
import servers
from hosted.fixtures import on, run
from hosted.registries import Ecr
from releases import small_image
from support import write

from kiln.host.builders import bake_builder, choose_builder
from kiln.host.logins import builder_env
from kiln.oci.reference import Reference
from kiln.settings import Settings

ON_ECR = [f"{Ecr.name}/base:1"]


@pytest.fixture
def private_image(fake, tmp_path, monkeypatch):
    """No engine can reach the fake of ECR, so it pulls this image, through the same helper."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    with servers.registry_with_password(tmp_path / "private") as address:
        auths = {f"http://{address}": {"auth": base64.b64encode(b"me:sesame").decode()}}
        write(Path(os.environ["DOCKER_CONFIG"]), {"config.json": json.dumps({"auths": auths})})
        image = small_image(tmp_path, "linux/amd64", uuid.uuid4().hex)
        yield run(lambda client: client.push(Reference(address, "base"), image, tmp_path))


@on(Ecr)
def test_the_helper_gives_a_fresh_login_each_time(fake, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert builder_env(["debian:13", "public.ecr.aws/a/b"]) == {}
    env = os.environ | builder_env(ON_ECR)
    helpers = json.loads(Path(env["DOCKER_CONFIG"], "config.json").read_text())["credHelpers"]
    fake.expire()
    command = [f"docker-credential-{helpers[fake.name]}", "get"]
    answer = json.loads(subprocess.check_output(command, input=fake.name.encode(), env=env))
    assert (answer["Username"], answer["Secret"]) == ("AWS", fake.password)
    own = {"credHelpers": {fake.name: "ecr-login"}}
    write(Path(os.environ["DOCKER_CONFIG"]), {"config.json": json.dumps(own)})
    assert builder_env(ON_ECR) == {}


@on(Ecr)
def test_buildkit_pulls_through_the_helper(fake, private_image, docker_client, tmp_path):
    builder = bake_builder(Settings(), pulls=ON_ECR)
    assert '"auth"' not in Path(builder.env["DOCKER_CONFIG"], "config.json").read_text()
    write(tmp_path / "context", {"Dockerfile": f"FROM {private_image}\n"})
    command = [*builder.buildx, "build", f"--output={tmp_path / 'out'}", tmp_path / "context"]
    subprocess.run(command, env={**os.environ, **builder.env}, check=True)
    assert list((tmp_path / "out").rglob("noise"))


@pytest.mark.dagger
@on(Ecr)
def test_dagger_pulls_through_the_helper(fake, private_image, tmp_path):
    builder, before = (
        choose_builder("dagger", Settings(), tmp_path, pulls=ON_ECR)[0],
        {**os.environ},
    )

    async def pull(_):
        async with builder.connect():
            session = builder.real.session
            service = session.loopback(private_image.host, private_image.port)
            container = session.client.container(platform=dagger.Platform("linux/amd64"))
            pulled = container.from_(str(private_image), registry_service=service)
            return await pulled.rootfs().glob("**/noise")

    assert run(pull)
    assert os.environ["DOCKER_CONFIG"] == before["DOCKER_CONFIG"]
