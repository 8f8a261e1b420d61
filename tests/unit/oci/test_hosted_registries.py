"""Docker Hub's and ECR's own APIs, against fakes on the loopback."""

import base64
import json
import ssl

import anyio
import pytest
from relay import relaying

from kiln.errors import InputError, KilnError
from kiln.host.logins import host_login
from kiln.oci.catalogue import Catalogue
from kiln.oci.image import Manifest
from kiln.oci.reference import Login, Reference
from kiln.oci.registry import Registries

PRIVATE = Reference("123456789012.dkr.ecr.eu-west-1.amazonaws.com", "team/engine")
PUBLIC = Reference("public.ecr.aws", "alias/team/engine")
DIGEST = "sha256:" + "a" * 64
GRANT = {"authorizationToken": base64.b64encode(b"AWS:pass:word").decode()}


@pytest.fixture
def api(monkeypatch):
    with relaying() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{server.address}")
        yield server


def reply(body, status=200):
    return status, {"Content-Type": "application/json"}, json.dumps(body).encode()


def on(api, action):
    async def main():
        logins = {"docker.io": Login("me", "sesame")}.get
        async with Registries(ssl.create_default_context, logins) as registries:
            return await action(Catalogue(registries, f"http://{api.address}"))

    return anyio.run(main)


@pytest.mark.parametrize(
    ("repository", "data", "region"),
    [(PRIVATE, [GRANT], "eu-west-1"), (PUBLIC, GRANT, "us-east-1")],
)
def test_ecr_logs_in_through_boto3(api, repository, data, region):
    api.answer = lambda _: reply({"authorizationData": data})
    assert host_login(repository.registry) == Login("AWS", "pass:word")
    (request,) = api.requests
    assert request.headers["X-Amz-Target"].endswith(".GetAuthorizationToken")
    assert f"/{region}/" in request.headers["Authorization"]


def test_without_credentials_only_the_public_ecr_is_read(api, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert host_login(PUBLIC.registry) is None
    with pytest.raises(InputError, match="credentials"):
        host_login(PRIVATE.registry)


@pytest.mark.parametrize("repository", [PRIVATE, PUBLIC])
def test_ecr_deletes_by_digest_and_its_failures_count(api, repository):
    def delete(code):
        api.answer = lambda _: reply({"failures": [{"failureCode": code, "failureReason": "why"}]})
        on(api, lambda catalogue: catalogue.delete(repository, DIGEST, ["old"]))

    delete("ImageNotFound")
    asked = json.loads(api.requests[0].body)
    assert asked["repositoryName"] == "team/engine"
    assert asked["imageIds"] == [{"imageDigest": DIGEST}]
    with pytest.raises(KilnError, match=r"kept sha256:a+: why"):
        delete("ImageReferencedByManifestList")


def test_the_public_ecrs_tags_are_paged_past_an_empty_page(api):
    pages = {
        None: {"imageTagDetails": [{"imageTag": "a"}], "nextToken": "2"},
        "2": {"imageTagDetails": [], "nextToken": "3"},
        "3": {"imageTagDetails": [{"imageTag": "b"}]},
    }
    api.answer = lambda request: reply(pages[json.loads(request.body).get("nextToken")])
    assert on(api, lambda catalogue: catalogue.tags(PUBLIC)) == ["a", "b"]


def test_docker_hub_deletes_each_tag_through_a_busy_spell_and_an_expired_token(api):
    statuses, tokens = iter([429, 204, 401, 204, 404]), iter(["first", "second"])

    def answer(request):
        if request.path == "/v2/auth/token":
            assert json.loads(request.body) == {"identifier": "me", "secret": "sesame"}
            return reply({"access_token": next(tokens)})
        return next(statuses), {"Retry-After": "0"}, b""

    api.answer = answer
    on(api, lambda catalogue: catalogue.delete(Reference.parse("acme/engine"), DIGEST, "abc"))
    deletes = [(r.path, r.headers["Authorization"]) for r in api.requests if r.method == "DELETE"]
    assert deletes == [
        (f"/v2/repositories/acme/engine/tags/{tag}/", f"Bearer {token}")
        for tag, token in zip("aabbc", ["first"] * 3 + ["second"] * 2, strict=True)
    ]


def test_a_manifest_is_sent_again_while_another_writer_links_its_blob(api):
    errors = [{"code": "DIGEST_INVALID"}, {"code": "MANIFEST_BLOB_UNKNOWN"}]
    answers = iter([reply({"errors": errors}, 400), reply({}, 201)])
    api.answer = lambda _: next(answers)
    place, index = Reference(api.address, "team/engine", "v1"), Manifest.index([], {})

    async def put():
        async with Registries(ssl.create_default_context) as registries:
            await registries.put(place, index)

    anyio.run(put)
    assert [request.method for request in api.requests] == ["PUT", "PUT"]


def test_a_hub_token_that_may_not_delete_is_named(api):
    api.answer = lambda r: reply({"access_token": "x"}, 200 if r.method == "POST" else 403)
    with pytest.raises(InputError, match="right to delete"):
        on(api, lambda catalogue: catalogue.delete(Reference.parse("acme/engine"), DIGEST, "a"))
