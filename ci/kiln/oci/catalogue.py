"""Lists and deletes a repository's images, each kind of registry in its own way."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import httpx
from anyio import to_thread

from kiln.oci import hub
from kiln.oci.ecr import Ecr
from kiln.oci.reference import DOCKER_HUB, Reference
from kiln.oci.registry import Registries

# The most that ECR allows.
_PAGE = 1000


@dataclass
class Catalogue:
    registries: Registries
    hub_api: str = hub.API

    async def tags(self, repository: Reference) -> list[str]:
        if (ecr := Ecr.of(repository.registry)) and not ecr.account:
            return await to_thread.run_sync(ecr.public_tags, repository.repository)
        connection, found = await self.registries.connection(repository), list[str]()
        answer = await connection.request("GET", f"tags/list?n={_PAGE}", or_missing=True)
        while answer.is_success:
            found += answer.json().get("tags") or []
            if "next" not in answer.links:
                break
            answer = await connection.request("GET", answer.url.join(answer.links["next"]["url"]))
        return found

    async def delete(self, repository: Reference, digest: str, tags: Iterable[str]) -> None:
        """Remove a manifest. `tags` must be all of its tags, as they all go with it."""
        if repository.registry == DOCKER_HUB:
            for tag in tags:
                await self._hub.delete_tag(repository.tagged(tag))
        elif ecr := Ecr.of(repository.registry):
            await to_thread.run_sync(ecr.delete, repository.repository, digest)
        else:
            connection = await self.registries.connection(repository)
            await connection.request("DELETE", f"manifests/{digest}", or_missing=True)

    @cached_property
    def _hub(self) -> hub.Hub:
        registries = self.registries
        client = registries.client(local=httpx.URL(self.hub_api).scheme == "http")
        return hub.Hub(client, registries.logins(DOCKER_HUB), self.hub_api)
