"""Docker Hub's own API, which deletes tags, and lists images without counting a pull."""

from dataclasses import dataclass

import httpx
from pydantic import BaseModel

from kiln.errors import InputError
from kiln.oci.logins import Account, Login
from kiln.oci.reference import DOCKER_HUB, Reference
from kiln.oci.refusals import parsed, refusal
from kiln.oci.retries import reaching, retrying

API = "https://hub.docker.com"


class _Token(BaseModel):
    access_token: str


class _Image(BaseModel):
    digest: str | None = None


class _Tag(_Image):
    images: list[_Image] | None = None


class _Page(BaseModel):
    results: list[_Tag] = []
    next: str | None = None


@dataclass
class Hub:
    client: httpx.AsyncClient
    login: Login | Account | None
    api: str = API
    _token: str = ""

    async def delete_tag(self, reference: Reference) -> None:
        if await self._account.login() is None:
            raise InputError("there is no login for Docker Hub", "Run docker login.")
        path = f"/v2/repositories/{reference.repository}/tags/{reference.tag}/"
        await self._request(reference, "DELETE", path)

    async def images(self, repository: Reference) -> dict[str, set[str]]:
        """The digests that each tagged manifest refers to. The list may lag behind the registry."""
        namespace, _, name = repository.repository.partition("/")
        path = f"/v2/namespaces/{namespace}/repositories/{name}/tags"
        found: dict[str, set[str]] = {}
        query: bytes | None = b"page_size=100"
        while query:
            answer = await self._request(repository, "GET", f"{path}?{query.decode()}")
            page = parsed(_Page, answer) if answer.is_success else _Page()
            for tag in page.results:
                digests = {image.digest or "" for image in tag.images or ()}
                if tag.digest and digests and "" not in digests:
                    found[tag.digest] = digests
            query = httpx.URL(page.next).query if page.next else None
        return found

    @retrying
    async def _request(self, reference: Reference, method: str, path: str) -> httpx.Response:
        with reaching(DOCKER_HUB):
            response = await self._send(method, path) if self._token else None
            # A token lasts ten minutes.
            if response is None or response.status_code == 401:
                await self._log_in(reference)
                response = await self._send(method, path)
        if response.status_code == 403 and method == "DELETE":
            raise InputError(
                f"Docker Hub does not let this login delete {reference}",
                "Log in with an access token that has the right to delete.",
            )
        if not (response.is_success or response.status_code == 404):
            raise refusal(reference, response)
        return response

    async def _send(self, method: str, path: str) -> httpx.Response:
        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        return await self.client.request(method, self.api + path, headers=headers)

    async def _log_in(self, reference: Reference) -> None:
        for may_renew in (True, False):
            if (login := await self._account.login()) is None:
                return
            grant = {"identifier": login.username, "secret": login.password}
            response = await self.client.post(f"{self.api}/v2/auth/token", json=grant)
            if response.is_success:
                self._token = parsed(_Token, response).access_token
                return
            if not (may_renew and response.status_code == 401 and await self._account.renew(login)):
                raise refusal(reference, response)

    @property
    def _account(self) -> Account:
        return Account.of(DOCKER_HUB, self.login)
