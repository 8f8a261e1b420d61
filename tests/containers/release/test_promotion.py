"""`kiln manifest`, `kiln promote` and `kiln prune`, on real registries."""

import base64
import json
import os
import subprocess
import threading
from itertools import count

import httpx
import pytest
import servers
from docker.errors import APIError
from indices import sha
from meter import metering
from relay import relaying
from releases import Project, run
from support import KILN, commit, git, write

from kiln.errors import KilnError
from kiln.host import engines
from kiln.oci import attachments
from kiln.oci.reference import Reference
from kiln.oci.registry import ImageCopy
from kiln.receipt import Receipt
from kiln.stack.lock import Lock

SUFFIXES = ["", "-x86_64", "-aarch64", "-base", "-cu130", "-cu130-x86_64", "-cu130-base"]


def named(*names):
    return {name + suffix for name in names for suffix in SUFFIXES}


def port_of(address):
    return int(address.rpartition(":")[2])


@pytest.fixture
def project(tmp_path, registry):
    return Project.create(tmp_path, registry)


@pytest.fixture
def relay(registry):
    with relaying(registry) as relay:
        yield relay


@pytest.fixture
def pulled(docker_client):
    def pull(name, platform="linux/amd64"):
        events = list(docker_client.api.pull(name, platform=platform, stream=True, decode=True))
        assert not [event for event in events if "error" in event]
        docker_client.images.remove(name)

    return pull


def is_whole(project, tag):
    """Whether every manifest and blob behind a tag is there."""
    children = project.manifest(tag).children
    run(lambda client: ImageCopy(client).load(Reference.parse(project.public), children))
    return bool(children)


def test_a_manifest_waits_for_every_platform(project):
    command = ["manifest", "--commit", sha(1)]
    project.stage(1, skip=["linux/arm64"])
    assert '"cpu" is not staged for linux/arm64' in project.kiln(*command, code=1).stderr
    first = json.loads(project.kiln(*command, "--if-ready", "--json").stdout)
    assert [name.split("--")[1] for name in first["written"]] == ["cu130"] * 2
    project.stage(1).kiln(*command)
    joined = Reference.parse(f"{project.staging}:{sha(1)}--cpu--runtime")
    children = run(lambda client: client.fetch(joined)).children
    assert [child.runs_on for child in children] == ["linux/amd64", "linux/arm64"]

    project.stage(1, note="again")
    with pytest.raises(KilnError, match="staged again"):
        project.promote(1)


def test_buildkits_attestations_are_kept(tmp_path, registry, docker_client, pulled):
    project, buildx = (
        Project.create(tmp_path, registry, ["cpu"], base_tags=[]),
        engines.find_buildx(),
    )
    write(tmp_path / "context", {"Dockerfile": "FROM scratch\nCOPY Dockerfile /\n"})
    options = []
    for arch in ("amd64", "arm64"):
        name = f"{project.staging}-built:{arch}"
        command = ["build", f"--platform=linux/{arch}", "--provenance=true", "--push", "-t", name]
        subprocess.run(
            [*buildx.command, *command, tmp_path / "context"],
            env=os.environ | buildx.env,
            check=True,
        )
        docker_client.images.remove(name)
        options += ["--add", name]
    project.kiln("manifest", "cpu", "--commit", sha(1), "--version=1.0", *options)
    project.promote(1, "1.0")
    platforms = [child.runs_on for child in project.manifest("latest").children]
    assert platforms == ["linux/amd64", "unknown/unknown", "linux/arm64", "unknown/unknown"]
    assert project.manifest("v1.0-aarch64").children == project.manifest("latest").children[2:]
    assert is_whole(project, "latest")
    pulled(f"{project.public}:latest")


def test_a_nightly_gets_every_name_and_no_layer_passes_the_client(tmp_path, registry, pulled):
    with metering(port_of(registry)) as meter:
        project = Project.create(tmp_path, meter.address).stage(1, size=1 << 20)
        command = ["promote", "--channel=nightly", "--commit", sha(1)]
        assert project.kiln(*command, "--dry-run").stdout.count("would write") == 14
        assert not project.tags()
        meter.reset()
        project.kiln(*command)
        assert not meter.pulled
        assert meter.sent + meter.received < 1 << 19
        assert project.tags() == named("nightly", f"nightly-{sha(1)}")
        assert project.kiln(*command).stdout == "Nothing to write.\n"
        pulled(f"{project.public}:nightly")


def test_between_registries_only_missing_layers_pass_with_a_login(tmp_path, registry):
    with (
        servers.registry_with_password(tmp_path / "private") as address,
        metering(port_of(address)) as meter,
    ):
        project = Project.create(tmp_path, registry, ["cpu"], public=meter.address)
        command = ["promote", "--channel=nightly", "--commit"]
        env = {"DOCKER_CONFIG": str(tmp_path)}
        project.stage(1, size=1 << 20).stage(2, size=1 << 20)
        assert "docker login" in project.kiln(*command, sha(1), env=env, code=2).stderr
        auths = {meter.address: {"auth": base64.b64encode(b"me:sesame").decode()}}
        write(tmp_path, {"config.json": json.dumps({"auths": auths})})
        for number, layers in ((1, 4), (2, 2)):
            meter.reset()
            project.kiln(*command, sha(number), env=env)
            assert meter.sent >> 20 == layers
        assert project.kiln("prune", "--keep=1", env=env).stdout.count("/engine:") == 4


def test_tokens_and_retries(tmp_path, registry, relay):
    project = Project.create(tmp_path, registry, ["cpu"], public=relay.address).stage(1)
    troubles = [(429, {"Retry-After": "1"}, b""), (503, {}, b"")]

    def answer(request):
        if request.path.startswith("/token"):
            is_known = b"refresh_token=kept" in request.body
            return 200 if is_known else 401, {}, b'{"access_token": "granted"}'
        if request.headers.get("Authorization") != "Bearer granted":
            challenge = f'Bearer realm="http://{relay.address}/token",service="x",scope="y"'
            return 401, {"WWW-Authenticate": challenge}, b""
        return troubles.pop() if troubles and "digest=" in request.path else None

    relay.answer = answer
    write(
        tmp_path, {"config.json": json.dumps({"auths": {relay.address: {"identitytoken": "kept"}}})}
    )
    project.kiln(
        "promote", "--channel=nightly", "--commit", sha(1), env={"DOCKER_CONFIG": str(tmp_path)}
    )
    relay.mend()
    assert not troubles
    assert is_whole(project, "nightly")


def test_aliases_move_only_forward(project):
    project.ship(20)
    assert "is newer" in project.ship(10).notes[0]
    for number, version in enumerate(("0.18.1", "0.19.0rc1", "0.17.2"), 30):
        project.ship(number, version)
    assert project.shown("nightly") == {"1.0.dev20"}
    assert project.shown("latest") == {"0.18.1"}
    assert project.tags() >= named("v0.19.0rc1", "v0.17.2", f"nightly-{sha(10)}")


def test_all_is_checked_before_the_first_write(tmp_path, relay):
    project = Project.create(tmp_path, relay.address)
    project.ship(1, "1.0")
    project.stage(2, "1.0").stage(3, "2.0", skip=["linux/arm64"]).stage(4, "2.0")
    image = Reference.parse(f"{project.staging}:{sha(4)}--cu130--runtime--x86_64")
    (child,) = run(lambda client: client.fetch(image)).children
    layer = run(lambda client: client.fetch(image.at(child.digest))).blobs[-1].digest
    httpx.delete(f"http://{relay.address}/v2/{image.repository}/blobs/{layer}", trust_env=False)
    relay.requests.clear()
    for number, version, message in [
        (2, "1.0", "v1.0 exists, and is another image"),
        (2, "1.1", "tagged v1.1, but was built as version 1.0"),
        (3, "2.0", "not staged for linux/arm64"),
        (4, "2.0", f"{layer} is missing"),
    ]:
        with pytest.raises(KilnError, match=message):
            project.promote(number, version)
    assert not relay.writes


def test_a_release_takes_its_commit_and_tag_from_git(project, monkeypatch):
    head = commit(project.folder, {})
    monkeypatch.setattr("releases.sha", lambda _: head)
    project.stage(1, "1.0")
    assert "needs a git tag" in project.kiln("promote", "--channel=release", code=1).stderr
    git(project.folder, "tag", "v1.0")
    on_request = {"GITHUB_EVENT_NAME": "pull_request"}
    assert (
        "pull request"
        in project.kiln("promote", "--channel=release", env=on_request, code=2).stderr
    )
    project.kiln("promote", "--channel=release")
    assert project.tags() == named("v1.0", "latest")


def test_a_rollback_goes_back_one_or_to_a_name_and_resumes(tmp_path, relay):
    project = Project.create(tmp_path, relay.address)
    for number in (1, 2, 3):
        project.ship(number)
        project.ship(number + 10, f"{number}.0")
    back = ["promote", "--rollback", "--channel=nightly"]
    relay.break_from(5)
    project.kiln(*back, code=1)
    relay.mend()
    project.kiln(*back)
    assert project.shown("nightly") == {"1.0.dev2"}
    project.kiln(*back, "--commit", sha(1)[:8])
    assert project.shown("nightly") == {"1.0.dev1"}
    assert "has no nightly before" in project.kiln(*back, code=1).stderr
    project.kiln("promote", "--rollback", "--channel=release", "--tag=v1.0")
    assert project.shown("latest") == {"1.0"}
    project.ship(14, "3.1")
    assert project.shown("latest") == {"3.1"}


@pytest.mark.slow
def test_a_promotion_that_fails_at_any_write_leaves_whole_images(tmp_path, relay, pulled):
    tags = ["{name}", "{name}-{arch}"]
    for number in count():
        project = Project.create(tmp_path, relay.address, ["cpu"], tags=tags, base_tags=[])
        project.ship(1, "1.0")
        project.stage(2, "2.0")
        relay.break_from(number)
        try:
            project.promote(2, "2.0")
            break
        except KilnError:
            relay.mend()
        pulled(f"{project.public}:latest".replace(relay.address, relay.target))
        assert all(is_whole(project, tag) for tag in project.tags())
        assert "2.0" not in project.shown("latest") or "v2.0" in project.tags()
        project.promote(2, "2.0")
        assert project.shown("latest") == {"2.0"}
        assert len(project.tags()) == 9
    assert number > 10


def test_a_killed_promotion_is_finished_by_the_next(tmp_path, relay):
    project = Project.create(tmp_path, relay.address)
    project.ship(1)
    project.stage(2)

    def kill_among_the_aliases(request):
        if request.writes and request.path.endswith("/nightly-x86_64"):
            child.kill()
            return 400, {}, b""
        return None

    relay.answer = kill_among_the_aliases
    command = ["promote", "--channel=nightly", "--commit", sha(2)]
    child = subprocess.Popen([*KILN, *command], cwd=project.folder)
    assert child.wait() == -9
    relay.mend()
    assert project.shown("nightly") == {"1.0.dev1", "1.0.dev2"}
    project.kiln(*command)
    assert project.shown("nightly") == {"1.0.dev2"}


@pytest.mark.parametrize(
    "moment", [f"nightly-{sha(10)}", "nightly-base", "nightly", "nightly-cu130"]
)
def test_a_promotion_that_is_overtaken_leaves_the_newer_one(tmp_path, relay, moment):
    project, once = Project.create(tmp_path, relay.address).stage(10).stage(20), threading.Lock()

    def overtake(request):
        if request.writes and request.path.endswith(f"/{moment}") and once.acquire(blocking=False):
            project.promote(20)

    relay.answer = overtake
    project.promote(10)
    assert once.locked()
    assert project.shown("nightly") == {"1.0.dev20"}


def one_tag_a_page(relay):
    """This registry gives all tags at once, so the relay cuts them up as the API lays down."""

    def answer(request):
        url = httpx.URL(request.path)
        if not url.path.endswith("/tags/list"):
            return None
        request.path = url.path
        tags = sorted(json.loads(relay.forward(request)[2])["tags"])
        first, *more = [tag for tag in tags if tag > url.params.get("last", "")]
        link = {"Link": f'<{url.path}?n=1&last={first}>; rel="next"'} if more else {}
        return 200, link, json.dumps({"tags": [first]}).encode()

    return answer


@pytest.mark.slow
def test_pruning_takes_exactly_the_old_nightlies_of_a_variant(tmp_path, registry, relay, pulled):
    own = {"cu130": {"tags": "{variant}-{name}", "base_tags": []}}
    project = Project.create(tmp_path, registry, pinned=sha(1)[:10], when=own)
    for number in range(1, 21):
        project.ship(number)
    before, doomed = project.tags(), project.manifest(f"nightly-{sha(2)}").children[0]
    relay.answer = one_tag_a_page(relay)
    command = ["prune", "cpu", "--json", "--to", project.public.replace(registry, relay.address)]
    command += ["--staging", project.staging]
    planned = json.loads(project.kiln(*command, "--dry-run").stdout)["images"]
    assert project.tags() == before
    assert json.loads(project.kiln(*command).stdout)["images"] == planned
    gone = {f"nightly-{sha(n)}{suffix}" for n in range(2, 7) for suffix in SUFFIXES[:4]}
    assert before - project.tags() == gone
    assert {"nightly-x86_64", f"cu130-nightly-{sha(2)}"} <= project.tags()
    assert not [tag for tag in project.tags(project.staging) if tag.startswith(f"{sha(2)}--cpu")]
    assert all(is_whole(project, tag) for tag in ("nightly-base", f"nightly-{sha(1)}-base"))
    with pytest.raises((APIError, AssertionError)):
        pulled(f"{project.public}@{doomed.digest}")


def test_attachments_follow_an_image_and_go_with_it(project):
    staging = Reference.parse(project.staging)

    async def attach(client, number):
        index = await client.fetch(project.layouts[0].staged(sha(number), "runtime", "linux/amd64"))
        image = staging.at(index.children[0].digest)
        await attachments.attach_file(client, image, "receipt", b"{}", {})
        return attachments.place_of(staging, image.digest, "receipt").tag

    tags = []
    for number in (1, 2):
        project.stage(number)
        tags.append(run(lambda client, number=number: attach(client, number)))
        project.promote(number)
    assert set(tags) <= project.tags()
    project.kiln("prune", "--keep=1")
    for repository in (project.public, project.staging):
        assert set(tags) & project.tags(repository) == {tags[1]}


def test_pruning_spares_what_a_kept_tag_refers_to(project):
    for number in (1, 2, 3, 4):
        project.ship(number)
    project.kiln("promote", "--rollback", "--channel=nightly", "--commit", sha(1))
    image = Reference.parse(project.public).at(
        project.manifest(f"nightly-{sha(2)}").children[0].digest
    )

    async def tag_by_hand(client):
        await client.put(image.tagged("known-good"), await client.fetch(image))

    run(tag_by_hand)
    project.kiln("prune", "--keep=1")
    assert project.tags() == {"known-good"} | named(
        "nightly", *(f"nightly-{sha(n)}" for n in (1, 4))
    )


@pytest.mark.parametrize(
    ("release", "message"),
    [
        ({"tags": ["{name}"]}, "two images would be named"),
        ({"tags": ["{name}-$(id)"]}, "is not a template of a tag"),
        ({"tags": ["{variant}"]}, "is not a template of a tag"),
        ({"names": {"commit": "nightly"}}, "is not a template of a tag"),
        ({"keep": 0}, "keep"),
    ],
)
def test_bad_templates_are_refused(tmp_path, registry, release, message):
    project = Project.create(tmp_path, registry, **release)
    assert (
        message in project.kiln("promote", "--channel=nightly", "--commit", sha(1), code=2).stderr
    )


def test_a_release_whose_gpu_lost_kernels_is_not_promoted(tmp_path, registry):
    def receipt(count):
        about = dict.fromkeys(("kiln", "stack", "variant", "platform", "target", "builder"), "any")
        empty = {"gpu_archs": [], "steps": [], "wheels": [], "gpu_code": {}, "images": {}}
        held = {"engine": {"eng/_C.so": {"sm_90": count}}}
        return Receipt(**about, **empty, lock=Lock(), gpu_libraries=held)

    project = Project.create(tmp_path, registry, ["cu130"])
    project.stage(1, "1.0", receipt=receipt(5)).promote(1, "1.0")
    project.stage(2, "1.1", receipt=receipt(4))
    command = ["promote", "--channel=release", f"--commit={sha(2)}", "--tag=v1.1"]
    assert "had 5 code objects for sm_90, and has 4" in project.kiln(*command, code=1).stderr
    assert project.shown("latest") == {"1.0"}
    project.kiln(*command, "--allow-dropped-kernels")
    assert project.shown("latest") == {"1.1"}
