"""Nothing outlives kiln, and a Ctrl-C ends it in seconds whatever it is doing."""

import signal
import socket
import subprocess
import sys
import textwrap
import time
from functools import partial

import anyio
import docker
import pytest
from support import is_running, wait_until

from kiln.errors import ServiceError
from kiln.host.engines import work_folder
from kiln.oci import daemon


def started(code, cwd):
    """A program that has printed its first line."""
    command = [sys.executable, "-uc", textwrap.dedent(code)]
    child = subprocess.Popen(command, cwd=cwd, stdout=subprocess.PIPE, text=True)
    child.stdout.readline()
    return child


@pytest.fixture
def work(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "kiln/work"


def test_a_killed_run_takes_its_programs_and_its_work_folder_along(tmp_path, work):
    code = """
        import anyio, threading
        from pathlib import Path
        from kiln import process
        from kiln.host.engines import work_folder
        with work_folder() as work:
            print()
            quick = ["sh", "-c", "echo $$ > child; exec sleep 600"]
            threading.Thread(target=process.run, args=[quick]).start()
            logged = ["sh", "-c", "sleep 600 & sleep 1; echo $! > grandchild; wait"]
            anyio.run(lambda: process.run_logged(logged, env={}, cwd=Path(), log=work / "log"))
    """
    with started(code, tmp_path) as kiln:
        files = [tmp_path / "child", tmp_path / "grandchild"]
        wait_until(lambda: all(file.exists() and file.read_text() for file in files))
        pids = [int(file.read_text()) for file in files]
        assert all(map(is_running, pids))
        kiln.kill()
    wait_until(lambda: not any(map(is_running, pids)) and not any(work.iterdir()))


def test_the_next_run_removes_a_dead_runs_folder_and_no_other(work):
    for name in ("dead/.lock", "dead/step/file", "of-a-release-without-locks/file"):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).touch()
    with work_folder() as first:
        (first / "file").touch()
        with work_folder():
            assert (first / "file").exists()
    assert [path.name for path in work.iterdir()] == ["of-a-release-without-locks"]


def test_ctrl_c_does_not_wait_for_a_thread_that_cannot_be_cancelled(tmp_path):
    code = """
        import anyio, time
        from kiln.cli import common
        common._SECONDS_TO_STOP = 0.2
        common.run(lambda: anyio.to_thread.run_sync(lambda: (print(), time.sleep(600))))
    """
    with started(code, tmp_path) as kiln:
        kiln.send_signal(signal.SIGINT)
        assert kiln.wait(30) == 130


def test_a_frozen_engine_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(daemon, "PING_SECONDS", 0.01)
    monkeypatch.setattr(daemon, "SILENT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        client, began = docker.DockerClient(address, version="1.44"), time.monotonic()
        with pytest.raises(ServiceError, match="Docker has not answered"):
            anyio.run(daemon.while_answering, client, partial(anyio.sleep, 600))
    assert time.monotonic() - began < 30
