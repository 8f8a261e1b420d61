"""Locking and fetching, against real git repositories and a package index on the loopback."""

import hashlib
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest
from support import commit, git, kiln, make_wheel, python_project, write

from kiln.errors import InputError, KilnError
from kiln.machine.mirrors import host_settings
from kiln.machine.wiring import host_fetcher
from kiln.plan.planner import Request, make_plan
from kiln.stack.load import load
from kiln.stack.lock import read_locks

# An image by digest needs no registry to be locked.
TOOLCHAIN = f"{{extends: debian-cpu, image: 'debian@sha256:{'0' * 64}'}}"
WHEELS = [
    "tool-1.0-py3-none-any.whl",
    "tool-1.0-cp312-cp312-manylinux_2_17_x86_64.whl",
    "tool-1.0-cp313-cp313-manylinux_2_17_aarch64.whl",
    "tool-1.0-cp313-cp313-manylinux_2_17_x86_64.whl",
    "tool-1.0-cp313-cp313-manylinux_2_39_x86_64.whl",
]


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def index(tmp_path, monkeypatch):
    folder = tmp_path / "index/tool"
    for name in WHEELS:
        make_wheel(folder / name, {"tool.py": name})
    (folder / "tool-1.0.tar.gz").write_bytes(b"source")
    links = [f"{n}#sha256={hashlib.sha256((folder / n).read_bytes()).hexdigest()}" for n in WHEELS]
    # Some indices give no hashes, as for this last file.
    page = [
        f'<a href="{link}">{link.partition("#")[0]}</a>' for link in [*links, "tool-1.0.tar.gz"]
    ]
    (folder / "index.html").write_text("\n".join(page))
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder.parent))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    yield folder
    server.shutdown()
    server.server_close()


def lock(folder, component, code=0):
    stack = (
        f"name: x\nvariants: {{cpu: {{toolchain: {TOOLCHAIN}}}}}\ncomponents:\n  one: {component}"
    )
    done = kiln("lock", cwd=write(folder, {"kiln.yaml": stack}), code=code)
    return done.stderr if code else json.loads((folder / "kiln.lock").read_text())


def fetch(folder):
    loaded = load(None, folder)
    source = make_plan(loaded, read_locks(loaded), Request("cpu"), {}).steps["one"].source
    anyio.run(host_fetcher(host_settings()).fetch, source, folder / "fetched")
    return sorted(str(p.relative_to(folder / "fetched")) for p in (folder / "fetched").rglob("*"))


def test_the_locked_commit_is_fetched_after_its_branch_moved(tmp_path):
    first = commit(tmp_path / "repo", {"old": ""})
    component = "{source: {git: repo, ref: main}}"
    assert lock(tmp_path, component)["git"] == {"repo@main": first}
    commit(tmp_path / "repo", {"new": ""})
    assert lock(tmp_path, component)["git"] == {"repo@main": first}
    assert fetch(tmp_path) == ["old"]


def test_an_annotated_tag_pins_its_commit_and_an_unused_pin_is_dropped(tmp_path):
    first = commit(tmp_path / "repo", {"old": ""})
    git(tmp_path / "repo", "tag", "--annotate", "v1", "--message", "v1")
    second = commit(tmp_path / "repo", {"new": ""})
    assert lock(tmp_path, "{source: {git: repo}}")["git"] == {"repo@HEAD": second}
    assert lock(tmp_path, "{source: {git: repo, ref: v1}}")["git"] == {"repo@v1": first}
    refusal = lock(tmp_path, "{source: {git: repo, ref: v2}}", code=2)
    assert "kiln.yaml:4: " in refusal
    assert 'no branch or tag "v2"' in refusal


def test_submodules_come_with_a_commit(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    commit(tmp_path / "inner", {"header.h": ""})
    commit(tmp_path / "repo", {"main.c": ""})
    git(tmp_path / "repo", "submodule", "--quiet", "add", "../inner", "third_party")
    commit(tmp_path / "repo", {})
    lock(tmp_path, "{source: {git: repo}}")
    assert fetch(tmp_path) == [".gitmodules", "main.c", "third_party", "third_party/header.h"]


def test_a_release_is_locked_by_hash_and_a_changed_one_is_refused(tmp_path, index):
    pins = lock(tmp_path, "{source: {sdist: Tool==1.0}}")
    assert pins["sdists"] == {
        "tool==1.0": {"tool-1.0.tar.gz": hashlib.sha256(b"source").hexdigest()}
    }
    (index / "tool-1.0.tar.gz").write_bytes(b"tampered")
    with pytest.raises(KilnError, match="but the lock says"):
        fetch(tmp_path)


def test_the_wheel_for_the_toolchains_python_and_platform_is_fetched(tmp_path, index):
    lock(tmp_path, "{source: {wheel: tool==1.0}}")
    assert fetch(tmp_path) == ["tool-1.0-cp313-cp313-manylinux_2_17_x86_64.whl"]


def test_python_packages_are_locked_with_hashes_and_no_address(tmp_path, index):
    write(tmp_path, python_project("one"))
    pins = lock(tmp_path, "{source: {path: one}, python_packages: [tool]}")
    hashes = pins["python"]["3.13: tool"]["tool==1.0"]
    assert hashlib.sha256((index / WHEELS[3]).read_bytes()).hexdigest() in hashes
    assert "127.0.0.1" not in json.dumps(pins)


def test_a_missing_release_is_bad_input_but_a_dead_index_is_an_outage(tmp_path, index, monkeypatch):
    assert "kiln.yaml:4: the package index has no sdist" in lock(
        tmp_path, "{source: {sdist: tool==2}}", 2
    )
    monkeypatch.setenv("PIP_INDEX_URL", "http://me:hunter2@127.0.0.1:9/")
    outage = lock(tmp_path, "{source: {sdist: tool==1.0}}", code=75)
    assert "the package index failed" in outage
    assert "hunter2" not in outage


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n<<<<<<< HEAD\n"git": {}}', "kiln.lock:2: "),
        ('{"format": 2}', "cannot read format 2"),
        ('{"git": {"r@main": "--orphan"}}', "git > r@main"),
        (json.dumps({"sdists": {"a==1": {"../a.tar.gz": "0" * 64}}}), "sdists > a==1"),
        (json.dumps({"python": {"3.13: a": {"--index-url=x": []}}}), "python > 3.13: a"),
    ],
)
def test_a_damaged_lock_is_refused(project, text, cause):
    (project / "kiln.lock").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_locks(load(None, project))
