"""A registry's login, which is asked for again whenever the registry refuses it."""

import base64
from collections.abc import Callable
from dataclasses import dataclass, field

import anyio
from anyio import to_thread

from kiln.errors import ServiceError
from kiln.oci.reference import DOCKER_HUB

# The user name under which Docker keeps a refresh token.
REFRESH_TOKEN = "<token>"


@dataclass(frozen=True)
class Login:
    username: str
    password: str = field(repr=False)

    @classmethod
    def decode(cls, encoded: str) -> "Login":
        return cls(*base64.b64decode(encoded).decode().partition(":")[::2])

    @property
    def header(self) -> str:
        return "Basic " + base64.b64encode(f"{self.username}:{self.password}".encode()).decode()


Logins = Callable[[str], Login | None]


class Account:
    """The current login for one registry. Its repositories share it."""

    def __init__(self, registry: str, logins: Logins) -> None:
        self._registry = registry
        self._logins = logins
        self._known: list[Login | None] = []
        self._asking = anyio.Lock()

    @classmethod
    def of(cls, registry: str, login: "Login | Account | None") -> "Account":
        return login if isinstance(login, Account) else cls(registry, lambda _: login)

    async def login(self) -> Login | None:
        async with self._asking:
            if not self._known:
                self._known = [await self._ask()]
            return self._known[0]

    async def renew(self, refused: Login | None) -> bool:
        """Whether there is another login to try."""
        async with self._asking:
            if self._known == [refused]:
                fresh = await self._ask()
                if refused and not fresh:
                    raise ServiceError(
                        f"the login for {self._registry} was refused, and there is no new one",
                        "Check that your credential helper works, then try again.",
                    )
                self._known = [fresh]
            return self._known != [refused]

    async def _ask(self) -> Login | None:
        return await to_thread.run_sync(self._logins, self._registry, abandon_on_cancel=True)


def server_of(registry: str) -> str:
    """What Docker's configuration knows a registry by."""
    return f"https://index.{DOCKER_HUB}/v1/" if registry == DOCKER_HUB else registry
