import pytest
from demo import demo_project


@pytest.fixture(autouse=True)
def own_folders(tmp_path_factory, monkeypatch):
    """Unit tests see neither this machine's caches nor its engines."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "cache"))
    monkeypatch.setenv("KILN_HOST_DIR", str(home / "host"))
    monkeypatch.setenv("DOCKER_CONFIG", str(home / "docker"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{home}/absent.sock")
    monkeypatch.setenv("_EXPERIMENTAL_DAGGER_CLI_BIN", str(home / "absent"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return demo_project(tmp_path)
