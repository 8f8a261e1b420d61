"""Gives a test the fake of a hosted registry, and this machine's login for it."""

import json
import os

import pytest
import releases
from hosted.network import serving
from hosted.registries import Ecr
from releases import Project

from kiln.host.logins import host_login
from kiln.oci.reference import Reference


def on(*kinds):
    return pytest.mark.parametrize("fake", kinds, indirect=True, ids=lambda kind: kind.__name__)


def run(action):
    return releases.run(action, host_login)


@pytest.fixture(name="fake")
def fake_registry(request, tmp_path, monkeypatch):
    """Amazon's registries have boto3 alone. The others have a credential helper."""
    fake, config = request.param(), tmp_path / "docker"
    config.mkdir()
    monkeypatch.setenv("DOCKER_CONFIG", str(config))
    if not isinstance(fake, Ecr):
        (config / "config.json").write_text(json.dumps({"credHelpers": {fake.name: "fake"}}))
        (config / "docker-credential-fake").write_text(f"#!/bin/sh\ncat {config}/login\n")
        (config / "docker-credential-fake").chmod(0o755)
        monkeypatch.setenv("PATH", str(config), prepend=os.pathsep)

        def write_login():
            (config / "new").write_text(
                json.dumps({"Username": fake.username, "Secret": fake.password})
            )
            (config / "new").replace(config / "login")

        fake.on_expiry = write_login
        write_login()
    monkeypatch.setattr("kiln.oci.session.FIRST_WAIT", 0)
    with serving(fake.services, tmp_path, monkeypatch) as fake.network:
        yield fake


def repository(fake, name="engine"):
    fake.create(f"{fake.prefix}/{name}")
    return Reference(fake.name, f"{fake.prefix}/{name}")


def project_on(fake, folder, variants=("cpu",), **release):
    places = repository(fake, "ci").name, repository(fake).name
    return Project.at(folder / "project", *places, variants, logins=host_login, **release)
