"""Docker Hub's own API, since its registry deletes no manifest that has a tag."""

from dataclasses import dataclass

import httpx

from kiln.errors import InputError, ServiceError
from kiln.oci.connection import Login, refusal
from kiln.oci.reference import Reference
from kiln.oci.retries import retrying

API = "https://hub.docker.com"


@dataclass
class Hub:
    client: httpx.AsyncClient
    login: Login | None
    api: str = API
    _token: str = ""

    @retrying
    async def delete_tag(self, reference: Reference) -> None:
        try:
            response = await self._delete(reference) if self._token else None
            # A token lasts ten minutes.
            if response is None or response.status_code == 401:
                await self._log_in(reference)
                response = await self._delete(reference)
        except httpx.TransportError as error:
            raise ServiceError(
                f"Docker Hub cannot be reached: {error!r}", "Check your proxy, then try again."
            ) from error
        if response.status_code == 403:
            raise InputError(
                f"Docker Hub does not let this login delete {reference}",
                "Log in with an access token that has the right to delete.",
            )
        if not (response.is_success or response.status_code == 404):
            raise refusal(reference, response)

    async def _delete(self, reference: Reference) -> httpx.Response:
        return await self.client.delete(
            f"{self.api}/v2/repositories/{reference.repository}/tags/{reference.tag}/",
            headers={"Authorization": f"Bearer {self._token}"},
        )

    async def _log_in(self, reference: Reference) -> None:
        if self.login is None:
            raise InputError("there is no login for Docker Hub", "Run docker login.")
        grant = {"identifier": self.login.username, "secret": self.login.password}
        response = await self.client.post(f"{self.api}/v2/auth/token", json=grant)
        if not response.is_success:
            raise refusal(reference, response)
        self._token = response.json()["access_token"]
