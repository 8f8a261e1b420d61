"""Answers a registry's challenges: with the login itself, or with a token for the scopes needed."""

import math
import re
import time
from collections import defaultdict
from dataclasses import dataclass, field

import anyio
import httpx
from pydantic import BaseModel

from kiln.oci.logins import REFRESH_TOKEN, Account, Login
from kiln.oci.reference import DOCKER_HUB, Reference
from kiln.oci.refusals import parsed, refusal
from kiln.oci.retries import is_busy

# Such as ("repository:acme/engine:pull,push",). To mount a blob takes one for each repository.
Scopes = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Grant:
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    login: Login | None = None
    renew_at: float = math.inf


_ANONYMOUS = Grant()


class _Token(BaseModel):
    token: str | None = None
    access_token: str | None = None
    expires_in: float | None = None


class Tokens:
    def __init__(self, client: httpx.AsyncClient, reference: Reference, account: Account) -> None:
        self._client = client
        self._reference = reference
        self._account = account
        # The token service's realm and name, once a challenge has named them.
        self._service: dict[str, str] = {}
        self._basic = _ANONYMOUS
        self._grants: dict[Scopes, Grant] = {}
        # What challenges have asked for, beside the scopes that kiln expected.
        self._challenged: dict[Scopes, set[str]] = defaultdict(set)
        self._asking = anyio.Lock()

    @property
    def hides_repositories(self) -> bool:
        """Quay and Docker Hub answer 401 for a repository that does not exist."""
        is_quay = self._service.get("realm", "").endswith("/v2/auth")
        return is_quay or self._reference.registry == DOCKER_HUB

    async def grant(self, scopes: Scopes) -> Grant:
        async with self._asking:
            known = self._grants.get(scopes)
            if self._service and not (known and time.monotonic() < known.renew_at):
                self._grants[scopes] = await self._bearer(scopes)
            return self._grants.get(scopes, self._basic)

    async def replace(self, scopes: Scopes, refused: Grant, denial: httpx.Response) -> bool:
        """Get another grant. Returns False if another request has done so meanwhile."""
        async with self._asking:
            if self._grants.get(scopes, self._basic) is not refused:
                return False
            if refused.headers:
                await self._account.renew(refused.login)
            challenge = denial.headers.get("WWW-Authenticate", "")
            fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
            is_bearer = challenge.lower().startswith("bearer") and "realm" in fields
            if is_bearer:
                self._service = fields
                self._challenged[scopes].update(fields.get("scope", "").split())
            login = await self._account.login()
            # Harbor answers any refused token with a Basic challenge.
            wants_login = login and challenge and not is_bearer
            if self._service and not wants_login:
                self._grants[scopes] = await self._bearer(scopes)
            elif login:
                self._basic = Grant({"Authorization": login.header}, login)
                if self._service:
                    self._grants[scopes] = self._basic
            return True

    async def _bearer(self, scopes: Scopes) -> Grant:
        asked, login = _merged([*scopes, *self._challenged[scopes]]), await self._account.login()
        response = await self._ask(asked, login)
        if response.is_error and not is_busy(response) and await self._account.renew(login):
            response = await self._ask(asked, login := await self._account.login())
        if not response.is_success:
            raise refusal(self._reference, response)
        answer = parsed(_Token, response)
        headers = {"Authorization": f"Bearer {answer.token or answer.access_token}"}
        # Renewed early, so that no large body is sent only to be refused.
        return Grant(headers, login, time.monotonic() + 0.8 * (answer.expires_in or 60))

    async def _ask(self, scopes: list[str], login: Login | None) -> httpx.Response:
        realm = self._service["realm"]
        service = {"service": self._service["service"]} if "service" in self._service else {}
        if login and login.username == REFRESH_TOKEN:
            form = {"grant_type": "refresh_token", "refresh_token": login.password}
            form |= {"client_id": "kiln", "scope": " ".join(scopes), **service}
            return await self._client.post(realm, data=form)
        url = httpx.URL(realm).copy_merge_params({"scope": scopes}).copy_merge_params(service)
        return await self._client.get(url, headers={"Authorization": login.header} if login else {})


def _merged(scopes: list[str]) -> list[str]:
    """One scope for each resource, with all of its actions."""
    actions: dict[str, set[str]] = defaultdict(set)
    for scope in scopes:
        resource, _, listed = scope.rpartition(":")
        actions[resource].update(listed.split(","))
    return [f"{name}:{','.join(sorted(each))}".lstrip(":") for name, each in actions.items()]
