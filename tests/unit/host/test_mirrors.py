import base64
import json

import pytest
from support import write

from kiln.errors import InputError
from kiln.host.logins import docker_login
from kiln.host.mirrors import host_settings
from kiln.oci.reference import Login


def test_pips_own_settings_and_the_proxies_are_taken(tmp_path, monkeypatch):
    write(
        tmp_path, {"pip.conf": "[global]\nindex-url = http://127.0.0.1:9/simple", "ca.pem": "PEM"}
    )
    for name in ("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "https_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:9")
    monkeypatch.setenv("KILN_CA_BUNDLE", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("KILN_DEBIAN_MIRROR", "http://127.0.0.1:9/debian")
    mounts = host_settings(jobs=3).mounts()
    assert mounts["kiln-ca"] == "PEM"
    assert set(mounts["kiln-settings"].splitlines()) >= {
        "PIP_INDEX_URL=http://127.0.0.1:9/simple",
        "https_proxy=http://127.0.0.1:9",
        "KILN_DEBIAN_MIRROR=http://127.0.0.1:9/debian",
        "KILN_JOBS=3",
    }


def test_an_unreadable_ca_bundle_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("KILN_CA_BUNDLE", str(tmp_path / "gone.pem"))
    with pytest.raises(InputError, match=r"gone\.pem cannot be read"):
        host_settings()


def test_logins_come_from_dockers_config_and_its_helpers(tmp_path, monkeypatch):
    config = {
        "auths": {"plain.example": {"auth": base64.b64encode(b"me:a:b").decode()}},
        "credHelpers": {"helped.example": "vault"},
    }
    helper = (
        '#!/bin/sh\nread -r server; echo "{\\"Username\\": \\"$server\\", \\"Secret\\": \\"$1\\"}"'
    )
    write(tmp_path, {"config.json": json.dumps(config), "docker-credential-vault": helper})
    (tmp_path / "docker-credential-vault").chmod(0o755)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert docker_login("plain.example") == Login("me", "a:b")
    assert docker_login("helped.example") == Login("helped.example", "get")
    assert docker_login("other.example") is None
