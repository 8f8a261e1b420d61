import importlib
import os

import pytest
import servers
from demo import demo_project
from support import git

from kiln import resources


@pytest.fixture
def script(monkeypatch):
    """Imports a module of docker/."""
    monkeypatch.syspath_prepend(resources.DOCKER)
    return importlib.import_module


@pytest.fixture(autouse=True)
def own_folders(tmp_path_factory, monkeypatch):
    """Unit tests see neither this machine's caches nor its engines."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "cache"))
    monkeypatch.setenv("KILN_HOST_DIR", str(home / "host"))
    monkeypatch.setenv("DOCKER_CONFIG", str(home / "docker"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{home}/absent.sock")
    monkeypatch.setenv("_EXPERIMENTAL_DAGGER_CLI_BIN", str(home / "absent"))


@pytest.fixture(scope="session")
def package_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("public")
    with servers.package_server(folder) as address:
        yield folder, f"http://{address}/simple/"


@pytest.fixture
def public(package_server, monkeypatch):
    """The folder of an empty package index, which is the only one that pip and uv know."""
    folder, url = package_server
    for wheel in folder.glob("*.whl"):
        wheel.unlink()
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    settings = {"PIP_INDEX_URL": url, "PIP_CONFIG_FILE": os.devnull, "UV_NO_CONFIG": "1"}
    for name, value in (settings | {"UV_DEFAULT_INDEX": url}).items():
        monkeypatch.setenv(name, value)
    return folder


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return demo_project(tmp_path)


@pytest.fixture(scope="session")
def wide_origin(tmp_path_factory):
    import wide_project

    return wide_project.make(tmp_path_factory.mktemp("locked"))


@pytest.fixture
def wide(wide_origin, tmp_path, monkeypatch):
    git(tmp_path, "clone", "--quiet", str(wide_origin), "project")
    monkeypatch.setenv("KILN_STORE", str(tmp_path / "store"))
    return tmp_path / "project"
