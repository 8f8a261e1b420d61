"""Compiles a HIP file in parts that are cached apart: one for each GPU target, and the host's.

The parts are the jobs that clang itself would run, so the object has the same bytes.
"""

import hashlib
import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import launcher

if TYPE_CHECKING:
    from compile_cache import Compiler, Done

_TARGETS = re.compile(r"--(?:offload-arch|cuda-gpu-arch)=(.*)")
# With these, a part would write other bytes or other files than the same job of the whole.
_INSEPARABLE = re.compile(
    r"-g(split-dwarf|record-(command-line|gcc-switches)).*|-frecord-(command-line|gcc-switches)"
    r"|--(cuda|offload)-(host|device)-(only|device)|--cuda-compile-host-device|--coverage"
    r"|--no-(offload|cuda-gpu)-arch=.*|--(no-)?gpu-bundle-output|-emit-llvm|-fuse-cuid=random"
    r"|-f(test-coverage|profile-arcs)|--?serialize-diagnostics|-Wp,.*"
)
_DEPENDENCIES = re.compile(r"-M(M?D|[PGV])|-M[FTQ].+|--write-(user-)?dependencies")
_KILLED = re.compile(rb"Killed\b|signal 9\b")
_QUIET = "-Wno-unused-command-line-argument"


def cuid(arguments: Sequence[str], sources: Sequence[str]) -> list[str]:
    """A -cuid flag that leaves out the GPU targets, so that one's code does not depend on others.

    Clang names some symbols after this id. Its own is a hash of the path and of all arguments.
    """
    if len(sources) != 1 or any(word.startswith(("-cuid", "-fuse-cuid")) for word in arguments):
        return []
    words = [os.path.realpath(sources[0]), *(w for w in arguments if not _TARGETS.fullmatch(w))]
    return [f"-cuid={hashlib.sha256(os.fsencode(repr(words))).hexdigest()[:16]}"]


def run(compiler: "Compiler", arguments: Sequence[str]) -> "Done":
    split = _Split.of(compiler.program, compiler.name, arguments)
    done = split.run(compiler) if split else None
    # A part may fail for a flag that only the whole takes. The step retries a kill itself.
    if done is None or (done.returncode > 0 and not _KILLED.search(done.stderr)):
        split, done = None, compiler.run(arguments)
    if not done.returncode:
        launcher.note("hip", "split" if split else "whole")
    return done


@dataclass(frozen=True)
class _Split:
    # The arguments, less the targets.
    common: list[str]
    targets: list[str]
    bundler: list[str]
    # The driver's own warnings about the arguments.
    warnings: bytes

    @classmethod
    def of(cls, program: str, name: str, arguments: Sequence[str]) -> "_Split | None":
        """None unless clang would make code for each target, bundle it, and embed the bundle."""
        if any(map(_INSEPARABLE.fullmatch, arguments)):
            return None
        shown = subprocess.run([name, "-###", *arguments], executable=program, capture_output=True)
        lines = shown.stderr.splitlines(keepends=True)
        jobs = [shlex.split(os.fsdecode(line)) for line in lines if line.startswith(b' "')]
        if shown.returncode or len(jobs) < 4 or "clang-offload-bundler" not in jobs[-2][0]:
            return None
        *device, bundler, host = jobs
        targets = re.findall(r"amdhsa-[a-z]*-(gfx[^,\s]+)", " ".join(bundler))
        asked = {t for w in arguments if (m := _TARGETS.fullmatch(w)) for t in m[1].split(",")}
        linked = [job for job in device if "elf64_amdgpu" in job]
        inputs = [word for word in bundler if word.startswith("-input=")]
        if (
            "-fcuda-include-gpubinary" not in host
            or any("-dwarf-debug-flags" in job for job in jobs)
            or not len(targets) == len(linked) == len(asked) == len(inputs) - 1
        ):
            return None
        common = [word for word in arguments if not _TARGETS.fullmatch(word)]
        return cls(common, targets, bundler, b"".join(n for n in lines if b": warning: " in n))

    def run(self, compiler: "Compiler") -> "Done":
        """Compile the parts one at a time, as clang would, unless the project sets a job count."""
        asked = re.search(r"-(?:parallel|offload)-jobs=(\d+)", " ".join(self.common))
        with launcher.scratch() as folder:
            codes = [f"{folder}/{index}.hsaco" for index in range(len(self.targets))]
            bundle = folder / "bundle"
            said, pool = self.warnings, ThreadPoolExecutor(max(1, int(asked[1])) if asked else 1)
            devices = ([*self._device(*each)] for each in zip(self.targets, codes, strict=True))
            try:
                for done in pool.map(compiler.run, devices):
                    if done.returncode:
                        return done
                    said += done.stderr
            finally:
                pool.shutdown(cancel_futures=True)
            done = subprocess.run([*self._bundling(codes, bundle)], capture_output=True)
            if done.returncode:
                return done
            done = compiler.run([*self._host(bundle)])
        done.stderr = said + done.stderr
        return done

    def _device(self, target: str, output: str) -> Iterator[str]:
        words = iter(self.common)
        for word in words:
            if word in ("-o", "-MF", "-MT", "-MQ"):
                next(words, None)
            elif word in ("-Xclang", "-mllvm", "-Xlinker") or word.startswith(("-Xarch", "-Xoff")):
                yield from (word, next(words, ""))
            elif not (_DEPENDENCIES.fullmatch(word) or re.fullmatch(r"-o.*\.o", word)):
                yield word
        yield from (f"--offload-arch={target}", "--offload-device-only", "--no-gpu-bundle-output")
        yield from (_QUIET, "-o", output)

    def _bundling(self, codes: Sequence[str], bundle: Path) -> Iterator[str]:
        inputs = iter(codes)
        for word in self.bundler:
            if word.startswith("-input=") and word != f"-input={os.devnull}":
                yield f"-input={next(inputs)}"
            else:
                yield f"-output={bundle}" if word.startswith("-output=") else word

    def _host(self, bundle: Path) -> Iterator[str]:
        yield from (*self.common, *(f"--offload-arch={target}" for target in self.targets))
        yield from ("--offload-host-only", _QUIET, "-Xclang", "-fcuda-include-gpubinary")
        yield from ("-Xclang", str(bundle))
