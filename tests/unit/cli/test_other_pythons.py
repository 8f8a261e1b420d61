"""Kiln works on a Python that was built against an old C library, as conda's is."""

import subprocess
import sys

from relay import relaying

SCRIPT = """
import os, pathlib, socket, ssl, sys
vars(socket).pop("TCP_NOTSENT_LOWAT", None)
def posix_spawn(*arguments, setsid=False, real=os.posix_spawn, **options):
    if setsid:
        raise NotImplementedError("posix_spawn: setsid unavailable on this platform")
    return real(*arguments, **options)
os.posix_spawn = posix_spawn

import anyio
from kiln import process
from kiln.oci.reference import Reference
from kiln.oci.registry import Registries

async def ask():
    async with Registries(lambda: ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)) as registries:
        return await registries.resolve(Reference.parse(f"{sys.argv[1]}/engine:absent"))
print(anyio.run(ask))
pid = process.start_daemon(["/bin/sleep", "60"], env={}, log=pathlib.Path("log"))
print(os.getsid(pid) == pid)
os.kill(pid, 9)
"""


def test_a_registry_is_asked_and_a_daemon_starts(tmp_path):
    with relaying() as server:
        server.answer = lambda _: (404, {}, b"")
        command = [sys.executable, "-c", SCRIPT, server.address]
        assert subprocess.check_output(command, cwd=tmp_path, text=True).split() == ["None", "True"]
