"""A step's output: printed and logged, with secrets masked."""

import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path


class StepError(Exception):
    pass


class Console:
    def __init__(self, log: Path, secrets: Iterable[str]) -> None:
        self._log = log.open("wb", buffering=0)
        # Output is masked line by line, so a secret of several lines is too.
        lines = {line.strip().encode() for secret in secrets for line in secret.splitlines()}
        self._secrets = sorted(filter(None, lines), key=len, reverse=True)

    def say(self, text: str) -> None:
        self._write(f"{text}\n".encode())

    def run(
        self, command: Sequence[str], cwd: str | None = None, env: Mapping[str, str] | None = None
    ) -> None:
        self.say(f"+ {shlex.join(command)}")
        try:
            child = subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except FileNotFoundError as error:
            raise StepError(f"the toolchain has no {command[0]}: add it to packages") from error
        for line in child.stdout or ():
            self._write(line)
        if child.wait():
            raise StepError(f"{Path(command[0]).name} ended with exit code {child.returncode}")

    def _write(self, line: bytes) -> None:
        for secret in self._secrets:
            line = line.replace(secret, b"***")
        self._log.write(line)
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()
