"""A registry in memory that follows the distribution API and Docker's token scheme."""

import base64
import json
import re
import uuid
from collections import defaultdict
from dataclasses import dataclass, field

from hosted.network import reply

from kiln.oci.image import digest_of

STORAGE = "blobs.storage.test"
ROUTE = re.compile(r"/v2/(.+)/(manifests|blobs/uploads|blobs|tags)/([^/]*)")
EVERYTHING = frozenset({"pull", "push", "delete"})


class Refusal(Exception):
    def __init__(self, status, code, message="", headers=None):
        self.answer = reply({"errors": [{"code": code, "message": message}]}, status, headers)


@dataclass
class Repository:
    blobs: dict = field(default_factory=dict)
    manifests: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)

    def children(self, digest):
        return [each["digest"] for each in json.loads(self.manifests[digest]).get("manifests", ())]

    def has_parent(self, digest):
        return any(digest in self.children(other) for other in self.manifests)

    def tags_of(self, digest):
        return [tag for tag, held in self.tags.items() if held == digest]

    def remove(self, digest):
        del self.manifests[digest]
        self.tags = {tag: held for tag, held in self.tags.items() if held != digest}


class Registry:
    """Each hosted registry overrides what it does differently."""

    # The name in an image's reference, the prefix of its repositories, and the token service.
    name = realm = ""
    prefix = "acme"
    username = "me"
    page = 1000

    def __init__(self):
        self.repositories, self.uploads, self.tokens = {}, {}, {}
        self.rights = defaultdict(lambda: EVERYTHING)
        # A pattern of the tags that cannot change.
        self.immutable = None
        self.passwords = [self.new_password()]
        self.on_expiry = lambda: None

    @property
    def password(self):
        return self.passwords[-1]

    def new_password(self):
        return uuid.uuid4().hex

    def expire(self):
        """Time passes, until every token and the credential helper's password have expired."""
        self.tokens.clear()
        self.passwords.append(self.new_password())
        self.on_expiry()

    @property
    def services(self):
        return {self.name: self.answer, STORAGE: self.storage}

    def create(self, name):
        """What a user has to do before the first push."""

    def answer(self, request):
        try:
            if str(request.url.copy_with(query=None)) == self.realm:
                return self.token(request)
            name, kind, last = ROUTE.fullmatch(request.url.path).groups()
            reads = request.method in ("GET", "HEAD") and kind != "blobs/uploads"
            action = "pull" if reads else "delete" if request.method == "DELETE" else "push"
            self.authorize(request, name, action)
            if kind == "blobs/uploads" and not last:
                return self.open_upload(request, name)
            if name not in self.repositories:
                raise Refusal(404, "NAME_UNKNOWN", "repository name not known to registry")
            method = "get" if request.method == "HEAD" else request.method.lower()
            handler = getattr(self, f"{method}_{kind.rpartition('/')[2].removesuffix('s')}")
            return handler(request, self.repositories[name], last)
        except Refusal as refusal:
            return refusal.answer

    def has_password(self, request):
        pair = base64.b64encode(f"{self.username}:{self.password}".encode()).decode()
        return request.headers.get("Authorization") == f"Basic {pair}"

    def token(self, request):
        if "Authorization" in request.headers and not self.has_password(request):
            raise self.wrong_password()
        scopes = [each.split(":") for each in request.url.params.get_list("scope")]
        self.tokens[token := uuid.uuid4().hex] = {
            (scope[1], action)
            for scope in scopes
            if len(scope) == 3 and self.has_password(request)
            for action in self.granted(scope[1], set(scope[2].split(",")))
        }
        return reply({"token": token, "expires_in": 300})

    def wrong_password(self):
        return Refusal(401, "UNAUTHORIZED", "incorrect username or password")

    def granted(self, name, asked):
        return asked & self.rights[name]

    def access(self, request):
        """None without a token that is valid."""
        return self.tokens.get(request.headers.get("Authorization", "").removeprefix("Bearer "))

    def may(self, request, name, action):
        return (name, action) in (self.access(request) or ())

    def authorize(self, request, name, action):
        if not self.may(request, name, action):
            raise self.denial(request, name, action)

    def denial(self, request, name, action):
        return self.challenge(f"repository:{name}:{'pull,push' if action == 'push' else action}")

    def challenge(self, scope):
        fields = f'realm="{self.realm}",service="{self.name}"' + (scope and f',scope="{scope}"')
        headers = {"WWW-Authenticate": f"Bearer {fields}"}
        return Refusal(401, "UNAUTHORIZED", "authentication required", headers)

    def for_push(self, name):
        return self.repositories.setdefault(name, Repository())

    def open_upload(self, request, name):
        repository = self.for_push(name)
        digest, source = map(request.url.params.get, ("mount", "from"))
        if source and self.may_mount(request, source):
            blobs = self.repositories.get(source, Repository()).blobs
            if digest in blobs:
                repository.blobs[digest] = blobs[digest]
                return 201, {}, b""
        self.uploads[upload := uuid.uuid4().hex] = bytearray()
        return 202, {"Location": f"/v2/{name}/blobs/uploads/{upload}", "Range": "0-0"}, b""

    def may_mount(self, request, source):
        self.authorize(request, source, "pull")
        return True

    def held(self, upload):
        if upload not in self.uploads:
            raise Refusal(404, "BLOB_UPLOAD_UNKNOWN")
        return self.uploads[upload]

    def progress(self, request, upload):
        return {"Location": request.url.path, "Range": f"0-{max(len(self.held(upload)) - 1, 0)}"}

    def get_upload(self, request, repository, upload):
        return 204, self.progress(request, upload), b""

    def patch_upload(self, request, repository, upload):
        start, end = map(int, request.headers["Content-Range"].split("-"))
        if (start, end + 1 - start) != (len(self.held(upload)), len(request.body)):
            raise Refusal(416, "RANGE_INVALID")
        self.held(upload).extend(request.body)
        return 202, self.progress(request, upload), b""

    def put_upload(self, request, repository, upload):
        content = bytes(self.held(upload)) + request.body
        del self.uploads[upload]
        if digest_of(content) != request.url.params["digest"]:
            raise Refusal(400, "DIGEST_INVALID")
        repository.blobs[request.url.params["digest"]] = content
        return 201, {}, b""

    def get_blob(self, request, repository, digest):
        if digest not in repository.blobs:
            raise Refusal(404, "BLOB_UNKNOWN")
        if request.method == "HEAD":
            return 200, {}, repository.blobs[digest]
        return 307, {"Location": f"https://{STORAGE}/{digest}"}, b""

    def storage(self, request):
        if "Authorization" in request.headers:
            return 400, {}, b"only one way to authenticate is allowed"
        digest = request.url.path[1:]
        holder = next(each for each in self.repositories.values() if digest in each.blobs)
        start = int(request.headers.get("Range", "bytes=0-")[6:-1])
        return 206 if start else 200, {}, holder.blobs[digest][start:]

    def find(self, repository, reference):
        if (digest := repository.tags.get(reference, reference)) not in repository.manifests:
            raise Refusal(404, "MANIFEST_UNKNOWN")
        return digest

    def get_manifest(self, request, repository, reference):
        content = repository.manifests[digest := self.find(repository, reference)]
        headers = {"Content-Type": json.loads(content)["mediaType"]}
        return 200, headers | {"Docker-Content-Digest": digest}, content

    def put_manifest(self, request, repository, reference):
        document, digest = json.loads(request.body), digest_of(request.body)
        parts = [*document.get("manifests", ()), *document.get("layers", ())]
        if any(each["digest"] not in repository.blobs | repository.manifests for each in parts):
            raise Refusal(400, "MANIFEST_BLOB_UNKNOWN")
        if reference in repository.tags and re.fullmatch(self.immutable or "", reference):
            raise self.immutable_tag(reference)
        repository.manifests[digest] = request.body
        if reference != digest:
            repository.tags[reference] = digest
        return 201, {"Docker-Content-Digest": digest}, b""

    def delete_manifest(self, request, repository, reference):
        raise Refusal(405, "UNSUPPORTED", "The operation is unsupported.")

    def get_tag(self, request, repository, _):
        due = sorted(tag for tag in repository.tags if tag > request.url.params.get("last", ""))
        size = min(self.page, int(request.url.params["n"]))
        if len(due) <= size:
            return reply({"tags": due})
        link = f'<{request.url.path}?n={size}&last={due[size - 1]}>; rel="next"'
        return reply({"tags": due[:size]}, headers={"Link": link})
