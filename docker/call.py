"""What a compiler's wrapper runs. It asks hit_server.py first, and otherwise runs launcher.py.

Run as: call.py SCCACHE NAME PROGRAM ARGUMENT...
A hit costs little more than the start of this script, so it imports only what is built in.
"""

import _socket
import marshal
import posix
import sys

SOCKET = "/build/compilers/hits.sock"
# Set for a compiler, so that those it calls are not cached again, as nvcc calls gcc.
NESTED = "KILN_IN_SCCACHE"


def ask() -> bytes:
    """What the compile printed, if the server has written its outputs from the cache."""
    if NESTED.encode() in posix.environ:
        # The server itself may be waiting for this call, with each of its processes.
        return b""
    posix.umask(umask := posix.umask(0))
    encoding = sys.getfilesystemencoding()
    arguments = [word.encode(encoding, "surrogateescape") for word in sys.argv[1:]]
    question = (posix.getcwdb(), umask, posix.environ, arguments)
    server = _socket.socket(_socket.AF_UNIX)
    try:
        server.connect(SOCKET)
        server.sendall(marshal.dumps(question))
        server.shutdown(_socket.SHUT_WR)
        return b"".join(iter(lambda: server.recv(1 << 16), b""))
    finally:
        server.close()


if __name__ == "__main__":
    try:
        stdout, stderr = marshal.loads(ask())
    except (OSError, EOFError):
        sys.path.append(__file__.rpartition("/")[0])
        import launcher

        launcher.main(*sys.argv[1:])
    sys.stdout.buffer.write(stdout)
    sys.stderr.buffer.write(stderr)
