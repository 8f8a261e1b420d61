"""Where each hosted registry differs from the distribution API.

The rules come from each one's manual, from Quay's and Harbor's source, and from users' bug reports.
Pages are short, so that a few images fill several.
"""

import base64
import json
import re
import time
import uuid
from urllib.parse import unquote

from hosted.distribution import STORAGE, Refusal, Registry, Repository
from hosted.network import reply


def page_of(request, items, size):
    """The items of the page that was asked for, and the address of the next."""
    number = int(request.url.params.get("page", 1))
    more = str(request.url.copy_set_param("page", number + 1))
    return items[(number - 1) * size : number * size], more if len(items) > number * size else None


class DockerHub(Registry):
    name, realm = "docker.io", "https://auth.docker.io/token"

    def __init__(self):
        super().__init__()
        self.pulls, self.pull_limit = 0, 200
        # Tags that the API's list does not show yet.
        self.unlisted = set()

    @property
    def services(self):
        registry = dict.fromkeys(("registry-1.docker.io", "auth.docker.io"), self.answer)
        return {**registry, "hub.docker.com": self.api, STORAGE: self.storage}

    def granted(self, name, asked):
        if "push" in asked & self.rights[name]:
            self.for_push(name)
        return asked & self.rights[name] if name in self.repositories else ()

    def get_manifest(self, request, repository, reference):
        answer = super().get_manifest(request, repository, reference)
        if request.method == "GET":
            if self.pulls >= self.pull_limit:
                raise Refusal(429, "TOOMANYREQUESTS", "You have reached your pull rate limit.")
            self.pulls += 1
        return answer

    def api(self, request):
        if request.url.path == "/v2/auth/token":
            if json.loads(request.body) != {"identifier": self.username, "secret": self.password}:
                return reply({"message": "unauthorized"}, 401)
            self.tokens[token := uuid.uuid4().hex] = {"api"}
            return reply({"access_token": token})
        if self.access(request) != {"api"}:
            return reply({"message": "unauthorized"}, 401)
        if request.method == "DELETE":
            name, tag = re.fullmatch("/v2/repositories/(.+)/tags/(.+)/", request.url.path).groups()
            return 204 if self.repositories[name].tags.pop(tag, None) else 404, {}, b""
        found = re.fullmatch("/v2/namespaces/(.+)/repositories/(.+)/tags", request.url.path)
        repository = self.repositories["/".join(found.groups())]
        tags = [
            {"name": tag, "digest": digest, "images": [{"digest": each} for each in images]}
            for tag, digest in repository.tags.items()
            if tag not in self.unlisted
            for images in [repository.children(digest) or [digest]]
        ]
        results, more = page_of(request, tags, 10)
        return reply({"count": len(tags), "next": more, "results": results})


class Ecr(Registry):
    """It has no token service: each request carries the password that AWS's API gave."""

    name, username = "123456789012.dkr.ecr.eu-west-1.amazonaws.com", "AWS"
    api_host = "api.ecr.eu-west-1.amazonaws.com"
    expired = "Your authorization token has expired. Reauthenticate and try again."

    def __init__(self):
        super().__init__()
        self.first_parts = {}

    @property
    def services(self):
        return super().services | {self.api_host: self.api}

    def new_password(self, hours=12):
        fields = {"payload": uuid.uuid4().hex, "expiration": int(time.time()) + hours * 3600}
        return base64.b64encode(json.dumps(fields).encode()).decode()

    def create(self, name):
        self.repositories[name] = Repository()

    def for_push(self, name):
        if name not in self.repositories:
            raise Refusal(404, "NAME_UNKNOWN", f"The repository with name '{name}' does not exist")
        return self.repositories[name]

    def may(self, request, name, action):
        return self.has_password(request) and action in self.rights[name]

    def denial(self, request, name, action):
        if "Authorization" not in request.headers:
            challenge = f'Basic realm="https://{self.name}/",service="ecr.amazonaws.com"'
            return Refusal(401, "DENIED", "Not Authorized", {"WWW-Authenticate": challenge})
        reason = "User is not authorized" if self.has_password(request) else self.expired
        return Refusal(403, "DENIED", reason)

    def progress(self, request, upload):
        """Its count stays at the end of the first part."""
        return self.first_parts.setdefault(upload, super().progress(request, upload))

    def patch_upload(self, request, repository, upload):
        # Only the last part may be below 5 MiB.
        if len(request.body) > 10 << 20 or 0 < len(self.held(upload)) % (10 << 20) < 5 << 20:
            raise Refusal(400, "BLOB_UPLOAD_INVALID", "Invalid layer part size")
        return 201, *super().patch_upload(request, repository, upload)[1:]

    def immutable_tag(self, tag):
        reason = f"The image tag '{tag}' already exists and cannot be overwritten"
        return Refusal(400, "TAG_INVALID", f"{reason} because the repository is immutable.")

    def api(self, request):
        operation = request.headers["X-Amz-Target"].rpartition(".")[2]
        asked = json.loads(request.body)
        if operation == "GetAuthorizationToken":
            token = base64.b64encode(f"AWS:{self.password}".encode()).decode()
            return reply({"authorizationData": self.grants({"authorizationToken": token})})
        repository = self.repositories[self.path_of(asked["repositoryName"])]
        if operation == "DescribeImageTags":
            return reply({"imageTagDetails": [{"imageTag": tag} for tag in repository.tags]})
        assert operation == "BatchDeleteImage"
        digest = asked["imageIds"][0]["imageDigest"]
        if digest in repository.manifests and not repository.has_parent(digest):
            repository.remove(digest)
            return reply({"failures": []})
        is_held = digest in repository.manifests
        code = "ImageReferencedByManifestList" if is_held else "ImageNotFound"
        return reply({"failures": [{"failureCode": code, "failureReason": code}]})

    def grants(self, grant):
        return [grant]

    def path_of(self, name):
        return name


class EcrPublic(Ecr):
    name, realm = "public.ecr.aws", "https://public.ecr.aws/token/"
    api_host = "api.ecr-public.us-east-1.amazonaws.com"

    def may(self, request, name, action):
        return self.access(request) is not None and action in self.rights[name]

    def wrong_password(self):
        return Refusal(400, "DENIED", self.expired)

    def denial(self, request, name, action):
        if "Authorization" not in request.headers:
            return self.challenge("aws")
        if self.access(request) is None:
            return self.wrong_password()
        return Refusal(403, "DENIED", "Not Authorized")

    def get_manifest(self, request, repository, reference):
        status, headers, content = super().get_manifest(request, repository, reference)
        return status, {"Content-Type": headers["Content-Type"]}, content

    def get_tag(self, request, repository, _):
        raise Refusal(404, "NOT_FOUND")

    def grants(self, grant):
        return grant

    def path_of(self, name):
        return f"{self.prefix}/{name}"


class Ghcr(Registry):
    name, realm, page = "ghcr.io", "https://ghcr.io/token", 10

    def __init__(self):
        super().__init__()
        self.owner_kind, self.ids = "orgs", []
        # The digests that have over 5,000 downloads.
        self.popular = set()

    @property
    def services(self):
        return super().services | {"api.github.com": self.api}

    def wrong_password(self):
        return Refusal(403, "DENIED", "denied")

    def denial(self, request, name, action):
        """Its challenge names a pull, whatever the request was."""
        if self.access(request) is None:
            return self.challenge(f"repository:{name}:pull")
        return Refusal(403, "DENIED", "permission_denied: the token lacks a scope")

    def patch_upload(self, request, repository, upload):
        if len(request.body) > 4 << 20:
            raise Refusal(416, "REQUESTED_RANGE_NOT_SATISFIABLE", "the request body is too large")
        return super().patch_upload(request, repository, upload)

    def api(self, request):
        if request.headers["Authorization"] != f"Bearer {self.password}":
            return reply({"message": "Bad credentials"}, 401)
        route = rf"/{self.owner_kind}/(\w+)/packages/container/([^/]+)/versions(?:/(\d+))?"
        if not (found := re.fullmatch(route, request.url.raw_path.decode().partition("?")[0])):
            return reply({"message": "Not Found"}, 404)
        repository = self.repositories[name := f"{found[1]}/{unquote(found[2])}"]
        self.ids += [digest for digest in repository.manifests if digest not in self.ids]
        if not found[3]:
            every = [{"id": self.ids.index(each), "name": each} for each in repository.manifests]
            versions, more = page_of(request, every, 10)
            return reply(versions, headers={"Link": f'<{more}>; rel="next"'} if more else {})
        digest = self.ids[int(found[3])]
        if digest not in repository.manifests:
            return reply({"message": "Not Found"}, 404)
        if "delete" not in self.rights[name]:
            return reply({"message": "You need at least delete:packages scope."}, 403)
        if digest in self.popular:
            return reply({"message": "Versions with more than 5000 downloads stay."}, 400)
        if set(repository.tags.values()) == {digest}:
            return reply({"message": "You cannot delete the last tagged version."}, 400)
        repository.remove(digest)
        return 204, {}, b""


class Quay(Registry):
    name, realm, page = "quay.io", "https://quay.io/v2/auth", 10

    def granted(self, name, asked):
        """To ask for a push is what creates a repository."""
        if asked - {"pull", "push", "*"}:
            raise Refusal(400, "INVALID_REQUEST", "Unable to decode repository and actions")
        return DockerHub.granted(self, name, asked)

    def authorize(self, request, name, action):
        super().authorize(request, name, "push" if action == "delete" else action)

    def may_mount(self, request, source):
        return self.may(request, source, "pull")

    def get_upload(self, request, repository, upload):
        return 204, {"Range": f"bytes=0-{len(self.held(upload))}"}, b""

    def patch_upload(self, request, repository, upload):
        """It skips what it already has, except in a chunk that starts at 0."""
        start, held = int(request.headers["Content-Range"].partition("-")[0]), self.held(upload)
        if start > len(held):
            raise Refusal(416, "")
        held.extend(request.body[len(held) - start if start else 0 :])
        return 202, self.progress(request, upload), b""

    def delete_manifest(self, request, repository, digest):
        """Only its tags go. What has none is collected later."""
        if not (tags := repository.tags_of(digest)):
            raise Refusal(404, "MANIFEST_UNKNOWN")
        for tag in tags:
            del repository.tags[tag]
        return 202, {}, b""


class Harbor(Registry):
    name, realm = "harbor.example.test", "https://harbor.example.test/service/token"

    def may(self, request, name, action):
        by_password = self.has_password(request) and action in self.rights[name]
        return by_password or super().may(request, name, action)

    def denial(self, request, name, action):
        if "Authorization" not in request.headers:
            return super().denial(request, name, action)
        headers = {"WWW-Authenticate": 'Basic realm="harbor"'}
        return Refusal(401, "UNAUTHORIZED", f"unauthorized to access {name}: {action}", headers)

    def immutable_tag(self, tag):
        return Refusal(412, "PRECONDITION", f"'{tag}' is configured as immutable.")

    def delete_manifest(self, request, repository, reference):
        """An index takes along the children that nothing else holds."""
        if repository.has_parent(digest := self.find(repository, reference)):
            reason = "the deleting artifact is referenced by others"
            raise Refusal(412, "VIOLATE_FOREIGN_KEY_CONSTRAINT", reason)
        children = repository.children(digest)
        repository.remove(digest)
        for child in children:
            if not (repository.tags_of(child) or repository.has_parent(child)):
                repository.remove(child)
        return 202, {}, b""


class ArtifactRegistry(Registry):
    name, realm = "europe-docker.pkg.dev", "https://europe-docker.pkg.dev/v2/token"
    prefix, username = "project/images", "oauth2accesstoken"

    def authorize(self, request, name, action):
        super().authorize(request, name, "push" if action == "delete" else action)

    def denial(self, request, name, action):
        if self.access(request) is None:
            return self.challenge("")
        return Refusal(403, "DENIED", "Permission denied on resource (or it may not exist)")

    def patch_upload(self, request, repository, upload):
        raise Refusal(405, "UNSUPPORTED", "chunked uploads are not supported")

    def immutable_tag(self, tag):
        return Refusal(400, "MANIFEST_INVALID", "The repository has enabled tag immutability")

    def delete_manifest(self, request, repository, reference):
        digest, held = self.find(repository, reference), "Manifest is still referenced by"
        if reference != digest:
            del repository.tags[reference]
        elif repository.tags_of(digest):
            raise Refusal(400, "GOOGLE_MANIFEST_DANGLING_TAG", f"{held} one or more tags")
        elif repository.has_parent(digest):
            raise Refusal(400, "GOOGLE_MANIFEST_DANGLING_PARENT_IMAGE", f"{held} parent images")
        else:
            repository.remove(digest)
        return 202, {}, b""


EVERY = [DockerHub, Ecr, EcrPublic, Ghcr, Quay, Harbor, ArtifactRegistry]
