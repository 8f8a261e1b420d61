"""Lists and deletes a repository's images, each kind of registry in its own way."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import httpx
from anyio import to_thread
from pydantic import BaseModel

from kiln.oci import ghcr, hub
from kiln.oci.ecr import Ecr
from kiln.oci.manifests import INDEX_TYPES
from kiln.oci.reference import DOCKER_HUB, GHCR, Reference
from kiln.oci.refusals import KeptError, RefusedError, parsed
from kiln.oci.registry import Registries
from kiln.tasks import each

# The most that ECR allows.
_PAGE = 1000
# How Artifact Registry and Harbor say that an index, or a rule, holds a manifest.
_HELD = re.compile("referenced by|referenced parents|immutable")


class _Tags(BaseModel):
    tags: list[str] | None = None


@dataclass(frozen=True)
class Tagged:
    digest: str
    # The digests of the manifests that it refers to, at any depth. An index precedes its own.
    parts: tuple[str, ...]


@dataclass
class Catalogue:
    registries: Registries
    hub_api: str = hub.API

    async def tags(self, repository: Reference) -> list[str]:
        if (ecr := Ecr.of(repository.registry)) and not ecr.account:
            name = repository.repository
            return await to_thread.run_sync(ecr.public_tags, name, abandon_on_cancel=True)
        connection, found = await self.registries.connection(repository), list[str]()
        answer = await connection.request("GET", f"tags/list?n={_PAGE}", or_missing=True)
        while answer.is_success:
            found += parsed(_Tags, answer).tags or []
            if "next" not in answer.links:
                break
            answer = await connection.request("GET", answer.url.join(answer.links["next"]["url"]))
        return found

    async def contents(self, repository: Reference, tags: Iterable[str]) -> dict[Reference, Tagged]:
        """What these tags stand for. On Docker Hub, only what its API lacks costs a pull."""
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
        """Remove a manifest. `tags` must be all of its tags, as they all go with it."""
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
    def _hub(self) -> hub.Hub:
        registries = self.registries
        client = registries.client(local=httpx.URL(self.hub_api).scheme == "http")
        return hub.Hub(client, registries.account(DOCKER_HUB), self.hub_api)

    @cached_property
    def _packages(self) -> ghcr.Packages:
        registries = self.registries
        return ghcr.Packages(registries.client(local=False), registries.account(GHCR))
