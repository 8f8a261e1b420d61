"""A fetched commit has the same bytes on every machine, and no server can hold kiln for ever."""

import os
import socket
import threading
import time
from contextlib import contextmanager, suppress

import anyio
import pytest
import servers
from checkouts import add_submodule, stack, track
from support import commit, git, write

from kiln import InputError, ServiceError, load_stack
from kiln.host.environment import host_fetcher
from kiln.lock import lock_stack
from kiln.settings import Settings
from kiln.sources import timeouts
from kiln.sources.kinds import GitSource, LockQuery

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"


def fetch(url, pin, folder, **keys):
    sources = {"got": GitSource("repo", str(url), pin, **keys)}
    return anyio.run(host_fetcher(Settings()).fetch_all, sources, folder)


def contents(folder):
    paths = (path for path in folder.rglob("*") if not path.is_dir())
    return {str(p.relative_to(folder)): (p.lstat().st_mode, p.read_bytes()) for p in paths}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repositories")
    track(folder / "inner", {"old.h": "1\n"})
    own = {".gitattributes": "*.bin filter=lfs\n*.bat eol=crlf\n", "w.bin": POINTER, "a.bat": "1\n"}
    track(folder / "outer", own | {"a.c": "$Id$\n"})
    (folder / "outer/link").symlink_to("a.c")
    for name in ("lib", "optional"):
        add_submodule(folder / "outer", "../inner", name)
    git(folder / "outer", "config", "-f", ".gitmodules", "submodule.optional.update", "none")
    # The submodules are then at no branch's tip.
    commit(folder / "inner", {"new.h": ""})
    return folder / "outer", commit(folder / "outer", {})


def test_no_setting_of_git_changes_a_fetched_byte(repository, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    fetch(*repository, tmp_path / "plain")
    plain = contents(tmp_path / "plain/got")
    assert (plain["a.bat"][1], plain["lib/old.h"][1]) == (b"1\r\n", b"1\n")

    attributes, hook = "* text eol=crlf ident\n", "#!/bin/sh\necho >> a.c\n"
    settings = f"""
        [core]
        autocrlf = true
        symlinks = false
        hooksPath = {tmp_path}/template/hooks
        attributesFile = {tmp_path}/config/git/attributes
        [init]
        templateDir = {tmp_path}/template
        [filter "lfs"]
        smudge = echo content
        [submodule "lib"]
        update = none
        [url "{repository[0].parent}/"]
        insteadOf = mirror:
        """
    write(tmp_path, dict.fromkeys(["config/git/config", "system"], settings))
    write(
        tmp_path, dict.fromkeys(["config/git/attributes", "template/info/attributes"], attributes)
    )
    for name in ("post-checkout", "reference-transaction"):
        (write(tmp_path, {f"template/hooks/{name}": hook}) / "template/hooks" / name).chmod(0o755)
    for name, value in {
        "XDG_CONFIG_HOME": tmp_path / "config",
        "GIT_CONFIG_SYSTEM": tmp_path / "system",
        "GIT_CONFIG_PARAMETERS": "'core.eol=crlf'",
        "GIT_TEMPLATE_DIR": tmp_path / "template",
        "GIT_DEFAULT_HASH": "sha256",
        "GIT_DIR": repository[0] / ".git",
    }.items():
        monkeypatch.setenv(name, str(value))
    # The settings that say how to reach a server still count.
    fetch("mirror:./outer", repository[1], tmp_path / "set")
    assert contents(tmp_path / "set/got") == plain


def test_what_a_commit_lacks_is_named(repository, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="transport 'file' not allowed"):
        fetch(*repository, tmp_path / "refused")
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    assert fetch(*repository, tmp_path / "all") == [
        "git repo has an empty submodule: optional",
        "git repo has a Git LFS pointer in place of a file: w.bin",
    ]
    assert fetch(*repository, tmp_path / "none", submodules=(), unchecked=("*.bin",)) == []
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/up").symlink_to("../x")
    assert fetch(tmp_path / "linked", commit(tmp_path / "linked", {}), tmp_path / "link") == [
        "git repo has a link to something outside it: up"
    ]


@contextmanager
def serving(handle):
    """A server on the loopback, and the list of its connections."""
    connections = []

    def accept():
        with suppress(OSError):
            while connection := server.accept()[0]:
                connections.append(connection)
                threading.Thread(target=handle, args=[connection], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{server.getsockname()[1]}", connections
    for connection in connections:
        connection.close()


def half_an_answer(connection):
    connection.recv(4096)
    connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\nsome")


@pytest.mark.parametrize(
    ("section", "url", "handle"),
    [
        ("git", "git://{}/a", str),
        ("git", "http://me:hunter2@{}/a", str),
        ("archives", "http://{}/a.tar", str),
        ("archives", "http://{}/a.tar", half_an_answer),
        ("sdists", "http://me:hunter2@{}/simple/", str),
        pytest.param("python", "http://{}/simple/", str, marks=pytest.mark.slow),
    ],
)
def test_a_silent_server_is_named_and_given_up(section, url, handle, monkeypatch, capsys):
    monkeypatch.setattr(timeouts, "SILENCE_SECONDS", 0.4)
    with serving(handle) as (address, _):
        url = url.format(address)
        arguments = {"git": (url, "main"), "archives": (url,), "python": ("3.12", "a")}
        target = "cp312-linux_x86_64"
        want = LockQuery(section, "a==1", arguments.get(section, ()), target=target)
        with pytest.raises(ServiceError, match=f"{address}.* gave no answer in 0.4 s") as raised:
            anyio.run(host_fetcher(Settings({"PIP_INDEX_URL": url})).resolve, want)
    said = capsys.readouterr().err
    assert said.startswith("Waiting for")
    assert address in said
    assert "hunter2" not in said + str(raised.value)


def test_a_lock_waits_for_a_silent_server_once(tmp_path, monkeypatch):
    monkeypatch.setattr(timeouts, "SILENCE_SECONDS", 0.4)
    with serving(str) as (address, connections):
        write(tmp_path, stack("{sdist: a==1}", "inputs: {B: {source: {sdist: b==1}}}"))
        fetcher = host_fetcher(Settings({"PIP_INDEX_URL": f"http://{address}/"}))
        with pytest.raises(ServiceError, match="gave no answer"):
            anyio.run(lock_stack, load_stack(source=tmp_path), fetcher, print)
    assert len(connections) == 1


@pytest.mark.parametrize("stops", [False, True])
def test_a_slow_fetch_goes_on_for_as_long_as_it_moves(tmp_path, monkeypatch, stops):
    monkeypatch.setattr(timeouts, "SILENCE_SECONDS", 1.5)
    (write(tmp_path, {"big/data": ""}) / "big/data").write_bytes(data := os.urandom(1 << 20))
    pin = commit(tmp_path / "big", {})

    def relay(client):
        def requests():
            with suppress(OSError):
                while chunk := client.recv(4096):
                    upstream.sendall(chunk)
                upstream.shutdown(socket.SHUT_WR)

        with socket.create_connection(origin.split(":")) as upstream, suppress(OSError):
            threading.Thread(target=requests, daemon=True).start()
            sent = 0
            while (chunk := upstream.recv(1 << 14)) and not (stops and sent > 1 << 16):
                client.sendall(chunk)
                sent += len(chunk)
                time.sleep(len(chunk) / 400_000)

    with servers.git_server(tmp_path) as origin, serving(relay) as (address, _):
        if stops:
            with pytest.raises(ServiceError, match="gave no answer"):
                fetch(f"git://{address}/big", pin, tmp_path)
        else:
            fetch(f"git://{address}/big", pin, tmp_path)
            assert (tmp_path / "got/data").read_bytes() == data
