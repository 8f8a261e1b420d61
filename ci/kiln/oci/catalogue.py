"""Lists and deletes a repository's images, each kind of registry in its own way."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import quote

import httpx
from anyio import to_thread
from pydantic import BaseModel, RootModel

from kiln.errors import InputError
from kiln.oci.ecr import Ecr
from kiln.oci.image import INDEX_TYPES
from kiln.oci.reference import DOCKER_HUB, GHCR, Account, Login, Reference
from kiln.oci.registry import Registries
from kiln.oci.session import (
    BusyError,
    KeptError,
    RefusedError,
    is_denial,
    parsed,
    reaching,
    refusal,
    retrying,
)
from kiln.tasks import each

_GITHUB_API = "https://api.github.com"
_HUB_API = "https://hub.docker.com"
# The most that ECR allows.
_TAGS_PER_PAGE = 1000
# The words in which Artifact Registry and Harbor say that an index or a rule holds a manifest.
_HELD = re.compile("referenced by|referenced parents|immutable")


@dataclass(frozen=True)
class Tagged:
    digest: str
    # The digests of the manifests that it refers to, at any depth. An index precedes its children.
    parts: tuple[str, ...]


@dataclass
class Hub:
    """Docker Hub's own API, which deletes tags, and lists images without counting a pull."""

    client: httpx.AsyncClient
    login: Login | Account | None
    api: str = _HUB_API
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
            page = parsed(_HubPage, answer) if answer.is_success else _HubPage()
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
                self._token = parsed(_HubToken, response).access_token
                return
            if not (may_renew and response.status_code == 401 and await self._account.renew(login)):
                raise refusal(reference, response)

    @property
    def _account(self) -> Account:
        return Account.of(DOCKER_HUB, self.login)


@dataclass
class GhcrPackages:
    """GitHub's packages API. It is needed because GHCR answers every DELETE with 405."""

    client: httpx.AsyncClient
    account: Account
    # Repository -> digest -> the path of that version.
    _versions: dict[str, dict[str, str]] = field(default_factory=dict)

    async def delete(self, repository: Reference, digest: str) -> None:
        if repository.name not in self._versions:
            self._versions[repository.name] = await self._list(repository)
        if (path := self._versions[repository.name].get(digest)) is None:
            return
        answer = await self._request(repository, "DELETE", path)
        # A version with over 5,000 downloads stays, and so does the last one with a tag.
        if answer.status_code == 400:
            raise KeptError(repository.name, digest, answer.text[:200])
        # GitHub also answers 404 if the token lacks the permission.
        if answer.status_code == 404 and (await self._request(repository, "GET", path)).is_success:
            raise _lacks_rights(repository)

    async def _list(self, repository: Reference) -> dict[str, str]:
        owner, _, name = repository.repository.partition("/")
        for kind in ("orgs", "users"):
            path = f"/{kind}/{owner}/packages/container/{quote(name, safe='')}/versions"
            answer = await self._request(repository, "GET", f"{path}?per_page=100")
            found: dict[str, str] = {}
            while answer.is_success:
                found |= {each.name: f"{path}/{each.id}" for each in parsed(_GhcrPage, answer).root}
                if "next" not in answer.links:
                    return found
                query = httpx.URL(answer.links["next"]["url"]).query.decode()
                answer = await self._request(repository, "GET", f"{path}?{query}")
        raise _lacks_rights(repository)

    @retrying
    async def _request(self, repository: Reference, method: str, path: str) -> httpx.Response:
        for may_renew in (True, False):
            if (login := await self.account.login()) is None:
                raise _lacks_rights(repository)
            headers = {"Authorization": f"Bearer {login.password}"}
            headers["Accept"] = "application/vnd.github+json"
            with reaching(GHCR):
                answer = await self.client.request(method, _GITHUB_API + path, headers=headers)
            if not (may_renew and answer.status_code == 401 and await self.account.renew(login)):
                break
        if answer.status_code == 403 and "rate limit" in answer.text:
            raise BusyError(f"{repository.name}: GitHub's API is at its rate limit", answer)
        if is_denial(answer):
            raise _lacks_rights(repository)
        if not (answer.is_success or answer.status_code in (400, 404)):
            raise refusal(repository, answer)
        return answer


@dataclass
class Catalogue:
    registries: Registries
    hub_api: str = _HUB_API

    async def tags(self, repository: Reference) -> list[str]:
        if (ecr := Ecr.of(repository.registry)) and not ecr.account:
            name = repository.repository
            return await to_thread.run_sync(ecr.public_tags, name, abandon_on_cancel=True)
        connection, found = await self.registries.connection(repository), list[str]()
        answer = await connection.request("GET", f"tags/list?n={_TAGS_PER_PAGE}", or_missing=True)
        while answer.is_success:
            found += parsed(_Tags, answer).tags or []
            if "next" not in answer.links:
                break
            answer = await connection.request("GET", answer.url.join(answer.links["next"]["url"]))
        return found

    async def contents(self, repository: Reference, tags: Iterable[str]) -> dict[Reference, Tagged]:
        """The manifests behind these tags. On Docker Hub, its API saves most of the pulls."""
        listed = await self._hub.images(repository) if repository.registry == DOCKER_HUB else {}

        async def read(place: Reference) -> Tagged | None:
            if listed and (digest := await self.registries.resolve(place)) in listed:
                return Tagged(digest, tuple(sorted(listed[digest] - {digest})))
            if (manifest := await self.registries.fetch(place)) is None:
                return None
            parts = [child.digest for child in manifest.children]
            for child in manifest.children:
                if child.mediaType in INDEX_TYPES and (inner := await read(place.at(child.digest))):
                    parts += inner.parts
            return Tagged(manifest.digest, tuple(dict.fromkeys(parts)))

        places = [repository.tagged(tag) for tag in tags]
        pairs = zip(places, await each(read, places), strict=True)
        return {place: found for place, found in pairs if found}

    async def delete(self, repository: Reference, digest: str, tags: Iterable[str]) -> None:
        """Deletes a manifest. `tags` must list all of its tags, because they are deleted too."""
        if repository.registry == DOCKER_HUB:
            for tag in tags:
                await self._hub.delete_tag(repository.tagged(tag))
        elif repository.registry == GHCR:
            await self._packages.delete(repository, digest)
        elif ecr := Ecr.of(repository.registry):
            name = repository.repository
            await to_thread.run_sync(ecr.delete, name, digest, abandon_on_cancel=True)
        else:
            connection = await self.registries.connection(repository)
            try:
                # Artifact Registry deletes no manifest that has a tag.
                for name in (*(tags if repository.is_googles else ()), digest):
                    await connection.request("DELETE", f"manifests/{name}", or_missing=True)
            except RefusedError as error:
                if _HELD.search(said := error.response.text):
                    raise KeptError(repository.name, digest, said[:200].strip()) from None
                raise

    @cached_property
    def _hub(self) -> Hub:
        registries = self.registries
        client = registries.client(local=httpx.URL(self.hub_api).scheme == "http")
        return Hub(client, registries.account(DOCKER_HUB), self.hub_api)

    @cached_property
    def _packages(self) -> GhcrPackages:
        registries = self.registries
        return GhcrPackages(registries.client(local=False), registries.account(GHCR))


class _GhcrVersion(BaseModel):
    id: int
    # The manifest's digest.
    name: str


_GhcrPage = RootModel[list[_GhcrVersion]]


class _HubToken(BaseModel):
    access_token: str


class _HubImage(BaseModel):
    digest: str | None = None


class _HubTag(_HubImage):
    images: list[_HubImage] | None = None


class _HubPage(BaseModel):
    results: list[_HubTag] = []
    next: str | None = None


class _Tags(BaseModel):
    tags: list[str] | None = None


def _lacks_rights(repository: Reference) -> InputError:
    return InputError(
        f"GitHub does not let this login delete from {repository.name}",
        "Use a token with read:packages and delete:packages, or give the workflow's "
        "repository the Admin role in the package's settings.",
    )
