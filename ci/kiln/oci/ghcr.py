"""GitHub's packages API, since its registry answers every DELETE with 405."""

from dataclasses import dataclass, field
from urllib.parse import quote

import httpx
from pydantic import BaseModel, RootModel

from kiln.errors import InputError
from kiln.oci.logins import Account
from kiln.oci.reference import GHCR, Reference
from kiln.oci.refusals import KeptError, is_denial, parsed, refusal
from kiln.oci.retries import BusyError, reaching, retrying

_API = "https://api.github.com"


class _Version(BaseModel):
    id: int
    # The manifest's digest.
    name: str


_Page = RootModel[list[_Version]]


@dataclass
class Packages:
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
        # 404 also stands for a right that the token lacks.
        if answer.status_code == 404 and (await self._request(repository, "GET", path)).is_success:
            raise _lacks_rights(repository)

    async def _list(self, repository: Reference) -> dict[str, str]:
        owner, _, name = repository.repository.partition("/")
        for kind in ("orgs", "users"):
            path = f"/{kind}/{owner}/packages/container/{quote(name, safe='')}/versions"
            answer = await self._request(repository, "GET", f"{path}?per_page=100")
            found: dict[str, str] = {}
            while answer.is_success:
                found |= {each.name: f"{path}/{each.id}" for each in parsed(_Page, answer).root}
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
                answer = await self.client.request(method, _API + path, headers=headers)
            if not (may_renew and answer.status_code == 401 and await self.account.renew(login)):
                break
        if answer.status_code == 403 and "rate limit" in answer.text:
            raise BusyError(f"{repository.name}: GitHub's API is at its rate limit", answer)
        if is_denial(answer):
            raise _lacks_rights(repository)
        if not (answer.is_success or answer.status_code in (400, 404)):
            raise refusal(repository, answer)
        return answer


def _lacks_rights(repository: Reference) -> InputError:
    return InputError(
        f"GitHub does not let this login delete from {repository.name}",
        "Use a token with read:packages and delete:packages, or give the workflow's "
        "repository the Admin role in the package's settings.",
    )
