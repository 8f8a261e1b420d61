"""A GitHub job's OIDC identity, and the upload token that trusted publishing gives for it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin

import httpx

from kiln.binaries.elf import printable
from kiln.errors import KilnError, ServiceError

if TYPE_CHECKING:
    import requests

# GitHub sets these in a job that has the permission `id-token: write`.
GITHUB_URL, _GITHUB_TOKEN = "ACTIONS_ID_TOKEN_REQUEST_URL", "ACTIONS_ID_TOKEN_REQUEST_TOKEN"


class UntrustedPublisherError(KilnError):
    """An index gave no upload token for the job's identity."""


def github_token(variables: Mapping[str, str], audience: str) -> str:
    url = httpx.URL(variables[GITHUB_URL]).copy_add_param("audience", audience)
    headers = {"Authorization": f"Bearer {variables.get(_GITHUB_TOKEN)}"}
    try:
        return str(httpx.get(url, headers=headers, timeout=30).raise_for_status().json()["value"])
    except (httpx.HTTPError, ValueError, KeyError) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise ServiceError(f"GitHub gave no identity token: {cause}", "Try again.") from None


def upload_token(session: "requests.Session", upload_url: str, variables: Mapping[str, str]) -> str:
    """Exchanges a new identity token for an API token, which PyPI accepts for 15 minutes."""

    def answer(response: "requests.Response", key: str) -> str:
        if response.status_code == 429 or response.status_code >= 500:
            response.raise_for_status()
        try:
            body: Any = response.json()
            if response.ok:
                return str(body[key])
            cause = "; ".join(each["description"] for each in body["errors"])
        except (ValueError, LookupError, TypeError):
            cause = f"it answered {response.status_code} {response.reason}"
        workflow = variables.get("GITHUB_WORKFLOW_REF", "").partition("@")[0] or "this workflow"
        raise UntrustedPublisherError(
            f"the index refused trusted publishing: {printable(cause)}",
            f"In the project's settings on PyPI, add a trusted publisher for {printable(workflow)} "
            "and this job's environment. Or give the job TWINE_PASSWORD.",
        )

    asked = session.get(urljoin(upload_url, "/_/oidc/audience"), timeout=30)
    identity = {"token": github_token(variables, answer(asked, "audience"))}
    minted = session.post(urljoin(upload_url, "/_/oidc/mint-token"), json=identity, timeout=30)
    return answer(minted, "token")
