"""Image names (registry, repository, tag and digest), and the logins for registries."""

import base64
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from ipaddress import ip_address
from urllib.parse import urlsplit

import anyio
from anyio import to_thread

from kiln.errors import InputError, ServiceError

DOCKER_HUB = "docker.io"
GHCR = "ghcr.io"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_TAG = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
_HOST = re.compile(r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-f:]+\])(?::[0-9]{1,5})?")
_REST = re.compile(
    rf"(?P<repository>{_PART}(?:/{_PART})*)"
    rf"(?::(?P<tag>{_TAG}))?"
    r"(?:@(?P<digest>sha256:[0-9a-f]{64}))?"
)
# The user name under which Docker keeps a refresh token.
REFRESH_TOKEN = "<token>"


@dataclass(frozen=True)
class Reference:
    registry: str
    repository: str
    tag: str | None = None
    digest: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Reference":
        registry, slash, rest = text.partition("/")
        if not (slash and ("." in registry or ":" in registry or registry == "localhost")):
            registry, rest = DOCKER_HUB, text
        match = _REST.fullmatch(rest)
        if not match or not _HOST.fullmatch(registry):
            raise ValueError(
                f'"{text}" is not an image name\n'
                "Write it as [REGISTRY/]REPOSITORY[:TAG], with the repository in lower case."
            )
        repository = match["repository"]
        if registry == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(registry, repository, match["tag"], match["digest"])

    @classmethod
    def to_read(cls, text: str, option: str) -> "Reference":
        """Parses an option that names an image to read."""
        try:
            return cls.parse(text)
        except ValueError as error:
            raise InputError.of_value(option, error) from None

    @classmethod
    def to_write(cls, text: str, option: str) -> "Reference":
        """Parses an option that names where an image is pushed."""
        reference = cls.to_read(text, option)
        if reference.digest:
            raise InputError(f"{option} names a digest", "Remove it: the build decides the digest.")
        return reference

    @classmethod
    def of_repository(cls, text: str, option: str) -> "Reference":
        if (reference := cls.to_write(text, option)).tag:
            raise InputError(f"{option} names a tag", "Name only the repository: kiln tags it.")
        return reference

    def tagged(self, tag: str) -> "Reference":
        if not re.fullmatch(_TAG, tag):
            raise InputError(
                f"{tag!r} cannot be an image's tag",
                "A tag is up to 128 letters, digits and _ . - and starts with neither . nor -",
            )
        return Reference(self.registry, self.repository, tag)

    @property
    def name(self) -> str:
        return f"{self.registry}/{self.repository}"

    @property
    def host(self) -> str:
        return urlsplit(f"//{self.registry}").hostname or ""

    @property
    def port(self) -> int | None:
        return urlsplit(f"//{self.registry}").port

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def is_googles(self) -> bool:
        """Whether Google's Artifact Registry serves this image."""
        return bool(re.fullmatch(r".+\.pkg\.dev|(.+\.)?gcr\.io", self.registry))

    def at(self, digest: str) -> "Reference":
        return replace(self, digest=digest)

    def __str__(self) -> str:
        tag = f":{self.tag}" if self.tag else ""
        digest = f"@{self.digest}" if self.digest else ""
        return f"{self.name}{tag}{digest}"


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
    """The current login for one registry. It is looked up again when the registry refuses it."""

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
        """Looks the login up again after a refusal. Returns whether it is a different one."""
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


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def server_of(registry: str) -> str:
    """A registry's key in Docker's configuration file."""
    return f"https://index.{DOCKER_HUB}/v1/" if registry == DOCKER_HUB else registry
