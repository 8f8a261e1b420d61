"""A step's output: printed and logged, with secrets masked."""

import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

# How compilers, sccache, make and the shell report the signal that the kernel's OOM killer sends.
_KILLED = re.compile(
    rb"Killed signal terminated|execute command: Killed|(killed by|due to|terminated by) signal 9\b"
    rb"|\] (Killed|Error 137)$|^Killed$",
    re.IGNORECASE,
)


class StepError(Exception):
    pass


class Console:
    def __init__(self, log: Path, secrets: Iterable[str]) -> None:
        self._log = log.open("wb", buffering=0)
        # Output is masked line by line, so a secret of several lines is too.
        lines = {line.strip().encode() for secret in secrets for line in secret.splitlines()}
        self._secrets = sorted(filter(None, lines), key=len, reverse=True)
        self.saw_kill = False
        self.warnings: list[str] = []

    def warn(self, text: str) -> None:
        """Say something that kiln repeats to the user."""
        self.warnings.append(text)
        self.say(f"warning: {text}")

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
            self.saw_kill |= bool(_KILLED.search(line.rstrip()))
            self._write(line)
        if child.wait():
            self.saw_kill |= child.returncode in (-9, 137)
            raise StepError(f"{Path(command[0]).name} ended with exit code {child.returncode}")

    def _write(self, line: bytes) -> None:
        for secret in self._secrets:
            line = line.replace(secret, b"***")
        self._log.write(line)
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()
