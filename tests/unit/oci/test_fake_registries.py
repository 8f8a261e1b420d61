"""Logins, uploads and refusals, on the fakes of the hosted registries."""

import base64
import json
import os
import socket
from dataclasses import replace
from pathlib import Path

import pytest
import releases
from hosted.fixtures import on, project_on, repository, run
from hosted.network import Break
from hosted.registries import ArtifactRegistry, DockerHub, Ecr, EcrPublic, Ghcr, Harbor, Quay
from releases import small_image

from kiln.errors import InputError, KilnError, ServiceError
from kiln.host.logins import host_login
from kiln.oci import attachments, blobs
from kiln.oci.catalogue import Catalogue
from kiln.oci.image import digest_of
from kiln.oci.reference import Reference
from kiln.store.images import ImageStore

AMD64 = "linux/amd64"


def add_blob(place, content, origin=None):
    async def action(registries):
        async def body():
            return content

        await (await registries.connection(place)).add_blob(digest_of(content), origin, body)

    run(action)


@on(Quay)
def test_nothing_leaves_the_loopback(fake):
    with pytest.raises(AssertionError, match=r"tried to reach quay\.io"):
        socket.getaddrinfo("quay.io", 443)
    with pytest.raises(ServiceError, match="502"):
        run(lambda client: client.resolve(Reference("unknown.test", "a")))
    assert set(fake.network.strays) == {"unknown.test:443"}
    fake.network.strays.clear()


@pytest.mark.parametrize("trouble", ["request lost", "answer lost", "login expired"])
@on(DockerHub, Ecr, Ghcr, Quay, Harbor)
def test_a_large_upload_goes_on_where_it_was(fake, trouble, monkeypatch):
    monkeypatch.setattr(blobs, "CHUNK", 1 << 16)
    place = repository(fake)
    chunk, count = blobs.chunk_size(place), iter(range(1, 99))
    content = os.urandom(1024) * (chunk * 5 // 2048)

    def on_the_second_chunk(request):
        if request.method == "PATCH" and next(count) == 2:
            if trouble != "login expired":
                raise Break
            fake.expire()

    setattr(fake.network, "after" if trouble == "answer lost" else "before", on_the_second_chunk)
    add_blob(place, content)
    assert fake.repositories[place.repository].blobs == {digest_of(content): content}
    sent = [r for r in fake.network.requests if "/uploads/" in r.url.path]
    assert [r.method for r in sent].count("POST") == 1
    assert len(content) <= sum(len(r.body) for r in sent) <= len(content) + chunk


@pytest.mark.parametrize("hook", ["before", "after"])
@on(ArtifactRegistry)
def test_where_there_are_no_chunks_a_layer_is_sent_again_if_it_is_missing(fake, hook, monkeypatch):
    monkeypatch.setattr(blobs, "CHUNK", 100)
    count = iter(range(99))

    def lose_the_first(request):
        if request.method == "PUT" and not next(count):
            fake.expire()
            raise Break

    setattr(fake.network, hook, lose_the_first)
    add_blob(place := repository(fake), content := os.urandom(1000))
    assert fake.repositories[place.repository].blobs == {digest_of(content): content}
    sent = [r.method for r in fake.network.requests if r.body]
    assert sent == ["PUT"] * (2 if hook == "before" else 1)


@on(DockerHub, Quay)
def test_an_upload_goes_on_from_the_middle_of_a_chunk(fake, monkeypatch):
    monkeypatch.setattr(blobs, "CHUNK", 100)

    def keep_half(request):
        if request.headers.get("Content-Range") == "100-199":
            fake.network.before = lambda _: None
            next(iter(fake.uploads.values())).extend(request.body[:50])
            raise Break

    fake.network.before = keep_half
    add_blob(place := repository(fake), content := os.urandom(250))
    assert fake.repositories[place.repository].blobs == {digest_of(content): content}
    ranges = [r.headers["Content-Range"] for r in fake.network.requests if r.method == "PATCH"]
    assert ranges[2:] == (["100-199", "200-249"] if isinstance(fake, Quay) else ["150-249"])


@on(Harbor)
def test_an_upload_outlasts_many_breaks_and_a_registry_that_forgets_it(fake, monkeypatch):
    monkeypatch.setattr(blobs, "CHUNK", 100)
    count = iter(range(1, 99))

    def lose_every_other(request):
        if request.method == "PATCH" and (number := next(count)) % 2 == 0:
            if number == 2:
                fake.uploads.clear()
            raise Break

    fake.network.before = lose_every_other
    add_blob(place := repository(fake), content := os.urandom(1000))
    assert fake.repositories[place.repository].blobs == {digest_of(content): content}


@on(Harbor)
def test_a_registry_that_refuses_chunks_gets_the_layer_whole(fake, monkeypatch):
    monkeypatch.setattr(blobs, "CHUNK", 100)
    fake.network.before = lambda request: (405, {}, b"") if request.method == "PATCH" else None
    add_blob(place := repository(fake), content := os.urandom(1000))
    assert fake.repositories[place.repository].blobs == {digest_of(content): content}


@on(DockerHub, Ghcr, Harbor)
def test_a_refused_mount_becomes_an_upload(fake):
    source, target = repository(fake, "ci"), repository(fake)
    add_blob(source, b"layer")
    fake.rights[source.repository] = set()
    add_blob(target, b"layer", source)
    assert digest_of(b"layer") in fake.repositories[target.repository].blobs
    mounts = {r.status for r in fake.network.requests if "mount" in r.url.params}
    assert mounts == {403 if isinstance(fake, Ghcr) else 401}


@on(DockerHub, Ghcr, Quay, Harbor, ArtifactRegistry)
def test_a_login_that_may_only_pull_is_told_so_before_the_build(fake):
    add_blob(place := repository(fake), b"layer")
    fake.rights[place.repository] = {"pull"}
    with pytest.raises(InputError, match=f"docker login {fake.name}"):
        run(lambda client: client.check_push(place))


@on(Quay, DockerHub)
def test_a_repository_that_does_not_exist_yet_is_a_miss(fake, caplog):
    warnings = []

    def get(registries):
        store = ImageStore.open(registries, None, [f"{fake.name}/acme/main"])
        return store.get("system", "key", warnings.append)

    assert run(get) is None
    assert "acme/main does not exist yet" in caplog.text
    assert releases.run(get) is None
    assert "without a login" in warnings[0]
    # Without a login, a release must not take a private repository for an empty one.
    with pytest.raises(InputError, match="docker login"):
        releases.run(lambda client: Catalogue(client).tags(repository(fake)))


@on(Quay)
def test_a_wrong_password_is_no_miss_and_a_failing_helper_is_worth_a_retry(fake):
    async def ask_twice(registries, between):
        await registries.resolve(repository(fake))
        fake.on_expiry = between
        fake.expire()
        await registries.resolve(repository(fake))

    write_login, login = fake.on_expiry, Path(os.environ["DOCKER_CONFIG"], "login")
    with pytest.raises(InputError, match="incorrect username or password"):
        run(lambda registries: ask_twice(registries, lambda: None))
    write_login()
    with pytest.raises(ServiceError, match="credential helper"):
        run(lambda registries: ask_twice(registries, login.unlink))


@on(Ecr)
def test_ecr_needs_its_repository_and_boto3_replaces_an_expired_docker_login(fake):
    def log_in(password):
        entry = {"auth": base64.b64encode(f"AWS:{password}".encode()).decode()}
        path = Path(os.environ["DOCKER_CONFIG"], "config.json")
        path.write_text(json.dumps({"auths": {fake.name: entry}}))

    log_in(own := fake.new_password())
    assert host_login(fake.name).password == own
    log_in(fake.new_password(hours=-1))
    with pytest.raises(InputError, match=r"(?s)acme/absent.*Create the repository"):
        run(lambda client: client.check_push(Reference(fake.name, "acme/absent")))


@on(EcrPublic)
def test_ecr_public_says_400_of_an_expired_token(fake):
    async def action(registries):
        connection = await registries.connection(repository(fake))
        for _ in range(2):
            assert not await connection.has_blob(digest_of(b""))
            fake.expire()

    run(action)
    assert ("HEAD", 400) in [(r.method, r.status) for r in fake.network.requests]


@on(Ecr, Harbor, ArtifactRegistry)
def test_with_immutable_tags_a_rerun_passes_and_a_change_is_explained(fake, tmp_path):
    fake.immutable = ".*"
    project = project_on(fake, tmp_path, ["cu130"], tags=["{name}"], base_tags=[])
    first, other = (small_image(tmp_path, AMD64, text) for text in ("first", "other"))
    place = project.layouts[0].staging.tagged("fixed")

    async def action(registries):
        for number in (1, 2):
            pushed = await registries.push(place, first, tmp_path)
            await attachments.attach_file(registries, pushed, "receipt", b"%d" % number, {})
        assert await attachments.read_file(registries, pushed, "receipt") == b"1"
        await registries.push(place, other, tmp_path)

    with pytest.raises(KilnError, match=r"(?s)ci:fixed is sha256.*immutable tags"):
        run(action)
    project.stage(1).stage(1)


@on(Harbor)
def test_two_builds_of_one_key_both_keep_their_image_under_immutable_tags(fake, tmp_path):
    fake.immutable, place = ".*", repository(fake)
    first, other = (small_image(tmp_path, AMD64, text) for text in ("first", "other"))
    run(lambda client: client.push(place, first, tmp_path))

    def take_the_tag(request):
        if request.method == "PUT":
            fake.repositories[place.repository].tags["v1-system-key"] = first.digest

    fake.network.before = take_the_tag
    kept = run(lambda client: ImageStore(client, place).put("system", "key", other, tmp_path))
    assert kept.origin == replace(place, tag=f"v1-system-key-{other.digest[7:23]}")
