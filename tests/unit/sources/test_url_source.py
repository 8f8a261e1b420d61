import hashlib
import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest
from support import write

from kiln import InputError, KilnError, ServiceError, load_stack
from kiln.host.environment import host_fetcher
from kiln.lock import drift, lock_stack, locked_plan
from kiln.plan.planner import Request, make_plan
from kiln.settings import Settings
from kiln.stack.lock import Lock, read_locks

TOOLCHAIN = {"extends": "debian-cpu", "image": f"localhost/fake@sha256:{'0' * 64}"}
FILES = {"tool-1.0/pyproject.toml": '[build-system]\nrequires = ["setuptools"]\n'}


@pytest.fixture
def site(tmp_path):
    """The address at which the test's folder is served."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def archive(folder, kind="gztar", root="files", files=FILES):
    write(folder / "files", files)
    return shutil.move(shutil.make_archive(folder / "made", kind, folder / root), folder / "tool")


def stack(folder, url):
    components = {"tool": {"source": {"url": url}}}
    document = {"name": "u", "variants": {"cpu": {"toolchain": TOOLCHAIN}}}
    write(folder, {"kiln.yaml": json.dumps(document | {"components": components})})
    return load_stack(source=folder)


def lock(loaded, *update):
    return anyio.run(lock_stack, loaded, host_fetcher(Settings()), print, update)


def step(loaded):
    return make_plan(loaded, read_locks(loaded), Request("cpu"), {}).steps["tool"]


@pytest.mark.parametrize("kind", ["gztar", "xztar", "tar", "zip"])
@pytest.mark.parametrize("root", ["files", "files/tool-1.0"])
def test_an_archive_is_locked_by_its_hash_and_its_requirements_are_read(tmp_path, site, kind, root):
    sha256 = hashlib.sha256(archive(tmp_path, kind, root).read_bytes()).hexdigest()
    pins = lock(stack(tmp_path, f"{site}/tool?download=1"))
    assert pins.archives == {f"{site}/tool?download=1": sha256}
    assert pins.requirements == {f"{sha256}: pyproject.toml": ["setuptools"]}
    assert Lock.read(tmp_path / "kiln.lock") == pins


def test_the_key_holds_the_hash_and_not_the_address(tmp_path, site):
    keys = set()
    for url in (f"{site}/tool", archive(tmp_path).as_uri(), "tool"):
        lock(loaded := stack(tmp_path, url))
        keys.add(step(loaded).key)
    assert len(keys) == 1


def test_an_archive_that_changed_is_refused_until_its_pin_is_moved(tmp_path, site):
    archive(tmp_path)
    first, fetcher = lock(loaded := stack(tmp_path, f"{site}/tool")), host_fetcher(Settings())
    shutil.rmtree(fetcher.downloads)
    archive(tmp_path, files={"tool-1.0/more.py": ""})
    with pytest.raises(KilnError, match="but the lock says"):
        anyio.run(fetcher.fetch, step(loaded).source, tmp_path / "fetched")
    assert "has moved" in "".join(anyio.run(drift, loaded, fetcher))
    assert lock(loaded).archives == first.archives != lock(loaded, "tool").archives


@pytest.mark.parametrize(
    ("url", "kind", "message"),
    [
        ("{site}/absent.tar.gz", InputError, r"kiln\.yaml:1: .* cannot be downloaded: 404"),
        ("{site}/kiln.yaml", InputError, "not an archive that kiln can unpack"),
        ("absent.zip", InputError, "there is no file absent.zip"),
        ("ftp://127.0.0.1/a.tar", InputError, "not the address of an archive"),
        ("https://me:hunter2@127.0.0.1/a.tar", InputError, "holds a login"),
        ("http://127.0.0.1:9/a.tar", ServiceError, "cannot be downloaded"),
    ],
)
def test_a_wrong_address_names_its_cause(tmp_path, site, url, kind, message):
    with pytest.raises(kind, match=message) as raised:
        lock(stack(tmp_path, url.format(site=site)))
    assert "hunter2" not in str(raised.value)


def test_a_token_in_the_query_is_sent_but_never_locked(tmp_path, site):
    archive(tmp_path)
    pins = lock(loaded := stack(tmp_path, f"{site}/tool?token=first0123&download=1"))
    assert [*pins.archives] == [f"{site}/tool?download=1"]
    assert "token=first0123" in step(loaded).source.url
    assert "first0123" not in (tmp_path / "kiln.lock").read_text() + str(step(loaded).source)
    renewed = stack(tmp_path, f"{site}/tool?token=second0123&download=1")
    assert step(renewed).key == step(loaded).key


@pytest.mark.parametrize("as_address", [False, True])
def test_a_replaced_local_archive_is_refused_though_the_old_one_is_cached(tmp_path, as_address):
    file = archive(tmp_path)
    lock(loaded := stack(tmp_path, file.as_uri() if as_address else "tool"))
    fetcher, request = host_fetcher(Settings()), Request("cpu", target="tool")
    anyio.run(locked_plan, loaded, request, fetcher, print)
    archive(tmp_path, files={"tool-1.0/more.py": ""})
    with pytest.raises(KilnError, match="but the lock says"):
        anyio.run(locked_plan, loaded, request, fetcher, print)
    with pytest.raises(KilnError, match="but the lock says"):
        anyio.run(fetcher.fetch, step(loaded).source, tmp_path / "fetched")
    file.unlink()
    with pytest.raises(InputError, match="there is no file"):
        anyio.run(locked_plan, loaded, request, fetcher, print)
