"""Serves the compiles that hit the cache without a run of the preprocessor.

Its processes run launcher.py's own code in the caller's folder and environment. They only save the
imports, and keep the hashes of headers. Any other call gets no answer, and its caller does it.
Run as: hit_server.py DESCRIPTOR, with a listening socket.
"""

import compileall
import marshal
import os
import socket
import sys
from contextlib import suppress
from typing import NoReturn


def main(descriptor: str) -> NoReturn:
    sys.path.append(folder := os.path.dirname(__file__))
    # Each compile that misses imports these scripts.
    compileall.compile_dir(folder, quiet=1)
    listener = socket.socket(fileno=int(descriptor))
    for _ in range(len(os.sched_getaffinity(0))):
        if not os.fork():
            break
    while True:
        # Whatever goes wrong here, the caller does the compile itself and reports what it meets.
        with suppress(Exception), listener.accept()[0] as caller, caller.makefile("rb") as question:
            caller.sendall(_answer(*marshal.loads(question.read())))
        os.chdir("/")


def _answer(folder: bytes, umask: int, env: dict[bytes, bytes], arguments: list[bytes]) -> bytes:
    import launcher

    os.chdir(folder)
    os.umask(umask)
    for name in os.environb.keys() - env.keys():
        del os.environb[name]
    os.environb.update(env.items() - os.environb.items())
    done = launcher.restore(*map(os.fsdecode, arguments))
    return marshal.dumps((done.stdout, done.stderr)) if done else b""


if __name__ == "__main__":
    main(*sys.argv[1:])
