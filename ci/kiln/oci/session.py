"""One try of one request to a repository, with whatever logging in it takes."""

import logging
from contextlib import aclosing

import httpx

from kiln.oci.bodies import Body, as_stream
from kiln.oci.logins import Account
from kiln.oci.reference import Reference
from kiln.oci.refusals import HiddenError, is_denial, refusal
from kiln.oci.retries import reaching, timeout
from kiln.oci.tokens import Grant, Scopes, Tokens

_log = logging.getLogger(__name__)


class Session:
    def __init__(
        self, client: httpx.AsyncClient, origin: str, reference: Reference, account: Account
    ) -> None:
        self.reference = reference
        self._client = client
        self._url = httpx.URL(f"{origin}/v2/{reference.repository}/")
        self._tokens = Tokens(client, reference, account)
        self._said_hidden = False

    async def send(
        self,
        method: str,
        path: str | httpx.URL,
        *,
        headers: dict[str, str] | None = None,
        body: Body = b"",
        or_missing: bool = False,
        stream: bool = False,
        committing: int = 0,
    ) -> httpx.Response:
        """With `stream`, the caller reads and closes a successful answer."""
        url = self._url.join(path)
        scopes, renewals = self._scopes(method, url), 0
        with reaching(self.reference.registry):
            while True:
                grant = await self._tokens.grant(scopes)
                response = await self._send(method, url, headers or {}, body, grant, committing)
                if not (stream and response.is_success):
                    await response.aread()
                # The first may only have named the token service, and the second a further scope.
                if not is_denial(response) or renewals == 2:
                    break
                renewals += await self._tokens.replace(scopes, grant, response)
        if response.is_success or (or_missing and response.status_code == 404):
            return response
        error = refusal(self.reference, response)
        is_lookup = or_missing and method in ("GET", "HEAD")
        if not (is_lookup and response.status_code == 401 and self._tokens.hides_repositories):
            raise error
        if grant.login is None:
            raise HiddenError(error.cause, error.next_step)
        if not self._said_hidden:
            self._said_hidden = True
            name = self.reference.name
            _log.warning("warning: %s does not exist yet, or this login may not read it.", name)
        return httpx.Response(404, request=response.request)

    def _scopes(self, method: str, url: httpx.URL) -> Scopes:
        reads = method in ("GET", "HEAD") and "/blobs/uploads/" not in url.path
        own = f"repository:{self.reference.repository}:{'pull' if reads else 'pull,push'}"
        source = url.params.get("from") if method == "POST" else None
        return (own, f"repository:{source}:pull") if source else (own,)

    async def _send(
        self,
        method: str,
        url: httpx.URL,
        headers: dict[str, str],
        body: Body,
        grant: Grant,
        committing: int,
    ) -> httpx.Response:
        # An upload may be sent on to another host, which must not see the credentials.
        if url.netloc == self._url.netloc:
            headers = headers | grant.headers
        content = as_stream(body)
        async with aclosing(content.chunks()) as chunks:
            request = self._client.build_request(
                method,
                url,
                headers=headers | ({"Content-Length": str(content.size)} if content.size else {}),
                # Bytes can be sent again after a redirect.
                content=body if isinstance(body, bytes) and len(body) < 1 << 20 else chunks,
                timeout=timeout(committing=committing),
            )
            return await self._client.send(request, stream=True)
