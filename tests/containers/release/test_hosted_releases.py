"""Push, promote and prune on a fake of each hosted registry, whose logins keep expiring."""

import json

import pytest
from hosted.fixtures import on, project_on, run
from hosted.registries import EVERY, ArtifactRegistry, DockerHub, Ghcr, Harbor, Quay
from indices import sha

from kiln.errors import InputError, ServiceError
from kiln.oci import attachments
from kiln.oci.catalogue import Catalogue
from kiln.oci.image import digest_of
from kiln.oci.reference import Reference
from kiln.release.channel import Retention
from kiln.release.images.prune import prune_images

AMD64 = "linux/amd64"


def prune(project, keep=1):
    return run(lambda c: prune_images(Catalogue(c), project.layouts, lambda _: Retention(keep)))


def attach_receipts(project, number):
    async def action(registries):
        index = await registries.fetch(project.layouts[0].staged(sha(number), "runtime", AMD64))
        image = project.layouts[0].staging.at(index.children[0].digest)
        await attachments.attach_file(registries, image, "receipt", b"{}", {})
        return attachments.place_of(image, image.digest, "receipt").tag

    return run(action)


@on(*EVERY)
def test_push_promote_and_prune_outlast_their_logins(fake, tmp_path):
    project, seen = project_on(fake, tmp_path, ["cu130"], tags=["{name}"]), set()

    def expire_before_each_kind_of_write(request):
        is_delete = "Delete" in request.headers.get("X-Amz-Target", "")
        if "/manifests/" in request.url.path or request.method == "DELETE" or is_delete:
            kind = request.method, "/ci/" in request.url.path
            if request.method not in ("GET", "HEAD") and kind not in seen:
                seen.add(kind)
                fake.expire()

    fake.network.before = expire_before_each_kind_of_write
    receipts = []
    for number in (1, 2):
        project.stage(number)
        receipts.append(attach_receipts(project, number))
        project.promote(number)
    public, staging = (fake.repositories[f"{fake.prefix}/{name}"] for name in ("engine", "ci"))
    old = public.children(public.tags[f"nightly-{sha(1)}"])
    assert len(prune(project)) == 4
    assert len(fake.passwords) > 3
    names = {name + end for name in ("nightly", f"nightly-{sha(2)}") for end in ("", "-base")}
    assert set(public.tags) == {*names, receipts[1]}
    assert {tag[:40] for tag in staging.tags} == {sha(2), receipts[1][:40]}
    for tag in names:
        assert set(public.children(public.tags[tag])) <= public.manifests.keys()
    # These two collect untagged manifests themselves.
    assert isinstance(fake, DockerHub | Quay) or not public.manifests.keys() & old
    # Within a registry, every layer was mounted.
    written = [r.url.path for r in fake.network.requests if r.body]
    assert not [path for path in written if "/engine/blobs/" in path]


@on(DockerHub)
def test_docker_hubs_pulls_do_not_grow_with_the_releases(fake, tmp_path):
    project = project_on(fake, tmp_path, ["cu130"], tags=["{name}"], base_tags=[])
    project.stage(1)
    receipt = attach_receipts(project, 1)
    project.promote(1)
    project.ship(2)
    public = fake.repositories["acme/engine"]
    # Releases of the old nightly's image, of which Hub's API does not list the latest yet.
    index = json.loads(public.manifests[public.tags[f"nightly-{sha(1)}"]])
    for number in range(30):
        content = json.dumps(index | {"annotations": {"release": str(number)}}).encode()
        public.manifests[digest_of(content)], public.tags[f"v{number}"] = (
            content,
            digest_of(content),
        )
    fake.pulls, fake.unlisted = 0, {"v29"}
    assert run(lambda client: client.resolve(Reference.parse("acme/engine:v1")))
    assert fake.pulls == 0
    assert len(prune(project)) == 3
    # Two nightlies, the old one's two staged images, and the unlisted release.
    assert fake.pulls == 5
    assert receipt in public.tags
    fake.pull_limit = 0
    with pytest.raises(ServiceError, match=r"(?s)pull rate limit.*docker login"):
        project.manifest("v1")


@on(Ghcr)
def test_ghcr_prunes_a_users_package_past_a_version_that_it_keeps(fake, tmp_path, caplog):
    fake.owner_kind, fake.prefix = "users", "me/nested"
    project = project_on(fake, tmp_path, ["cu130"], tags=["{name}"], base_tags=[])
    for number in (1, 2, 3):
        project.ship(number)
    public = fake.repositories["me/nested/engine"]
    fake.rights["me/nested/ci"] = {"pull", "push"}
    with pytest.raises(InputError, match="delete:packages"):
        prune(project)
    fake.rights.clear()
    fake.popular = {popular := public.tags[f"nightly-{sha(1)}"]}
    gone = [name for name in prune(project) if "/engine:" in name]
    assert gone == [f"{project.public}:nightly-{sha(2)}"]
    assert f"kept {popular}" in caplog.text
    assert set(public.children(popular)) <= public.manifests.keys()


@pytest.mark.slow
@on(Harbor, ArtifactRegistry)
def test_an_index_that_lost_its_tag_does_not_stop_a_prune(fake, tmp_path, caplog):
    project = project_on(fake, tmp_path, ["cu130"], tags=["{name}"], base_tags=[])
    project.stage(1, "0.9").ship(1)
    project.ship(2)
    assert len(prune(project)) == 3
    assert "referenced by" in caplog.text
