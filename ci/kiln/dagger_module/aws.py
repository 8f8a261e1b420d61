"""Gives boto3 the caller's `--aws` secret, and reads it again for as long as the call lasts."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import dagger

from kiln.errors import InputError
from kiln.files import write_private

# In memory, so that no snapshot of the module's container holds it.
_FILE = Path("/dev/shm/kiln-aws-credentials")
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_RENEW_SECONDS = 300
# The event loop keeps no task alive by itself.
_tasks: list[asyncio.Task[None]] = []


class AwsLogin:
    """Dagger reads a file:// secret, or runs a cmd:// one, each time that it is asked for it."""

    def __init__(self, read: Callable[[], Awaitable[dict[str, str]]]) -> None:
        self._read = read

    async def start(self) -> None:
        """This process serves one call, so its environment is the call's."""
        variables = await self._read()
        settings = {name: value for name, value in variables.items() if name not in _KEYS}
        os.environ.update({"AWS_EC2_METADATA_DISABLED": "true", **settings})
        if _write(variables) and not _tasks:
            os.environ["AWS_SHARED_CREDENTIALS_FILE"] = str(_FILE)
            _tasks.append(asyncio.create_task(self._keep_renewing()))

    async def renew(self) -> None:
        """If that fails, the last credentials stay, and may still be good."""
        with suppress(InputError, dagger.DaggerError):
            _write(await self._read())

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            await self.renew()


def _write(variables: dict[str, str]) -> bool:
    lines = [f"{name.lower()}={variables[name]}\n" for name in _KEYS if variables.get(name)]
    if lines:
        write_private(_FILE, "".join(["[default]\n", *lines]).encode())
    return bool(lines)
