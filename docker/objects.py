"""Gets a compile's outputs from sccache, or runs the compiler and puts them there.

sccache only stores. It is shown a stand-in compiler, whose preprocessor prints kiln's key and whose
object is a file with all the outputs. So the real compiler runs as the project called it, with its
own arguments, environment and limits, and sccache needs to know neither its flags nor its release.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import launcher
from compile_key import Compile, UncacheableError

STAND_IN = launcher.WORK / "stand-in"
# Without $PUT a miss fails, and sccache stores nothing. With it, the object is there already.
STAND_IN_SCRIPT = """#!/bin/sh
case " $* " in *" -E "*) printf 'compiler_id=gcc\\n%s\\n' "$KEY"; exit ;; esac
[ -n "$PUT" ] || exit 3
"""
_MISS = 3

Done = subprocess.CompletedProcess[bytes]


class Compiler:
    def __init__(self, sccache: str, name: str, program: str) -> None:
        self.sccache, self.name, self.program = sccache, name, program

    def run(self, arguments: Sequence[str]) -> Done:
        with launcher.scratch() as scratch:
            try:
                found = Compile(self.name, self.program, launcher.expanded(arguments), scratch)
            except UncacheableError as reason:
                return self._uncached(arguments, str(reason))
            if found.is_header:
                # It holds the times of its headers, and the compiler checks them.
                if not (done := self._uncached(arguments, "a precompiled header")).returncode:
                    found.name_header()
                return done
            packed = scratch / "outputs"
            asked = self._sccache(found.key, packed, put=False)
            if not asked.returncode:
                launcher.note("hits", found.language)
                return _unpack(packed, found.outputs)
            if asked.returncode != _MISS:
                return self._uncached(arguments, "a failure of sccache", asked)
            if (done := self._compile(arguments)).returncode or launcher.PREFLIGHT in os.environ:
                return done
            if found.inputs_changed():
                launcher.note("uncached", "an input that changed meanwhile")
                return done
            if not Path(found.outputs[0]).is_file():
                launcher.note("uncached", "other outputs")
                return done
            _pack(packed, found.outputs, done)
            launcher.note("misses", found.language)
            if (stored := self._sccache(found.key, packed, put=True)).returncode:
                _note_failure(stored)
            return done

    def _compile(self, arguments: Sequence[str]) -> Done:
        command = [self.name, *arguments]
        return subprocess.run(
            command, executable=self.program, capture_output=True, close_fds=False
        )

    def _uncached(self, arguments: Sequence[str], reason: str, failure: Done | None = None) -> Done:
        if not (done := self._compile(arguments)).returncode:
            launcher.note("uncached", reason)
            if failure:
                _note_failure(failure)
        return done

    def _sccache(self, key: str, packed: Path, *, put: bool) -> Done:
        env = {"SCCACHE_SERVER_UDS": launcher.SOCKET, "KEY": key, "PUT": "1" if put else ""}
        command = [self.sccache, str(STAND_IN), "-c", "kiln.c", "-o", packed.name]
        return subprocess.run(command, cwd=packed.parent, env=env, capture_output=True)


def finish(done: Done) -> int:
    """Print what the compiler did, and return its exit code."""
    sys.stdout.buffer.write(done.stdout)
    sys.stderr.buffer.write(done.stderr)
    if done.returncode >= 0:
        return done.returncode
    # The step looks for these words, and then retries with fewer jobs.
    sys.stderr.buffer.write(b"the compiler was terminated by signal %d\n" % -done.returncode)
    return 128 - done.returncode


def _note_failure(done: Done) -> None:
    said = " ".join(done.stderr.decode(errors="replace").split())
    launcher.note("failures", said[:300] or f"exit code {done.returncode}")


def _pack(packed: Path, outputs: Sequence[str], done: Done) -> None:
    """A line with the size of each part, and then the parts. An absent output has no size."""
    files = [path.read_bytes() if path.is_file() else None for path in map(Path, outputs)]
    parts = [done.stdout, done.stderr, *files]
    sizes = [None if part is None else len(part) for part in parts]
    with packed.open("wb") as stream:
        stream.writelines([json.dumps(sizes).encode(), b"\n", *filter(None, parts)])


def _unpack(packed: Path, outputs: Sequence[str]) -> Done:
    with packed.open("rb") as stream:
        sizes = json.loads(stream.readline())
        done = Done([], 0, stream.read(sizes[0]), stream.read(sizes[1]))
        for path, size in zip(map(Path, outputs), sizes[2:], strict=True):
            if size is not None:
                path.unlink(missing_ok=True)
                path.write_bytes(stream.read(size))
    return done
