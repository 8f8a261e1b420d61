"""`prune` against `promote`, on a real registry: one stalls at each write while the other runs."""

import json
import ssl
import threading
from contextlib import suppress
from functools import cache, partial
from itertools import count

import fake_builder
import pytest
from indices import sha
from relay import relaying
from releases import Project, run

from kiln.errors import KilnError
from kiln.execute.build import Outputs
from kiln.oci import attachments
from kiln.oci.catalogue import Catalogue
from kiln.oci.reference import Reference
from kiln.oci.registry import ImageCopy
from kiln.receipt import Receipt
from kiln.release.channel import Channel, Retention
from kiln.release.images import promotion
from kiln.release.images.layout import layouts
from kiln.release.images.prune import prune_images
from kiln.stack.load import load
from kiln.stack.lock import Lock

RECEIPT = Receipt(
    **dict.fromkeys(("kiln", "stack", "target", "builder", "variant", "platform"), "any"),
    **{"gpu_archs": [], "steps": [], "gpu_code": {}, "images": {}, "wheels": [], "lock": Lock()},
)


@pytest.fixture(autouse=True)
def _one_tls_context(monkeypatch):
    """Loading the certificates for each client would take most of the time."""
    monkeypatch.setattr(ssl, "create_default_context", cache(ssl.create_default_context))


def two_nightlies(tmp_path, registry):
    project = Project.create(tmp_path, registry, ["cu130"], tags=["{name}"], base_tags=[])
    for number in (1, 2):
        project.stage(number, receipt=RECEIPT).promote(number)
    return project


def through(relay, project):
    staging, public = (
        name.replace(relay.target, relay.address) for name in (project.staging, project.public)
    )
    return layouts(load(None, project.folder), (), staging, [public])


def stall(relay, number, action, dies=False):
    """Runs `action` before write `number`. If the client `dies`, that write is its last."""
    writes, lock, reached = count(), threading.Lock(), []

    def answer(request):
        with lock:
            if reached and dies:
                return 400, {}, b""
            if request.writes and next(writes) == number:
                reached.append(request)
                try:
                    action()
                except KilnError as error:
                    reached.append(error)
        return None

    relay.answer = answer
    return reached


def prune(chosen):
    return run(lambda client: prune_images(Catalogue(client), chosen, lambda _: Retention(1)))


def revert(project):
    """Commit 3 has the image of commit 1."""
    return project.stage(3, receipt=RECEIPT, like=1)


def roll_back(chosen):
    return run(lambda c: promotion.roll_back(Catalogue(c), chosen, Channel.nightly, sha(1), None))


def assert_whole(project, *names):
    """Every tag has its images, and these names their receipts too."""
    assert set(names) <= project.tags()

    async def check(client):
        for repository in map(Reference.parse, (project.public, project.staging)):
            copying, tags = ImageCopy(client), await Catalogue(client).tags(repository)
            for tag in (tag for tag in tags if not tag.startswith("sha256-")):
                children = (await client.fetch(repository.tagged(tag))).children
                await copying.load(repository, children)
                if tag in names:
                    image = repository.at(children[0].digest)
                    assert await attachments.read_file(client, image, "receipt")

    run(check)


RIVALS = {
    "a revert": (lambda project: revert(project).promote(3), ["nightly", f"nightly-{sha(3)}"]),
    "a release": (lambda project: project.promote(1, "1.0.dev1"), ["v1.0.dev1"]),
    "a rollback": (lambda project: roll_back(project.layouts), ["nightly", f"nightly-{sha(1)}"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("rival", RIVALS)
def test_a_prune_that_stalls_at_any_deletion_breaks_no_name(tmp_path, registry, rival):
    (action, names), passed = RIVALS[rival], 0
    with relaying(registry) as relay:
        for number in count():
            project = two_nightlies(tmp_path, registry)
            reached = stall(relay, number, lambda project=project: action(project))
            prune(through(relay, project))
            if not reached:
                break
            # What is half deleted can no longer be released or rolled back to, and kiln says so.
            refused = reached[1:]
            assert not (refused and rival == "a revert"), refused
            assert_whole(project, *(["nightly"] if refused else names))
            passed += not refused
    assert number > 5
    assert passed > 2


@pytest.mark.slow
def test_the_next_prune_mends_what_one_broke_as_it_was_killed(tmp_path, registry):
    with relaying(registry) as relay:
        for number in count():
            project = two_nightlies(tmp_path, registry)
            revert(project)
            reached = stall(relay, number, lambda project=project: project.promote(3), dies=True)
            with suppress(KilnError):
                prune(through(relay, project))
            if not reached:
                break
            prune(project.layouts)
            assert_whole(project, "nightly", f"nightly-{sha(3)}")
    assert number > 3


@pytest.mark.slow
@pytest.mark.parametrize("rival", ["a revert", "a rollback"])
def test_a_promotion_that_stalls_at_any_write_ends_whole(tmp_path, registry, rival):
    with relaying(registry) as relay:
        for number in count():
            project = revert(two_nightlies(tmp_path, registry))
            chosen = through(relay, project)
            reached = stall(relay, number, lambda project=project: prune(project.layouts))
            if rival == "a rollback":
                roll_back(chosen)
            else:
                run(
                    lambda client, chosen=chosen: promotion.promote(
                        Catalogue(client), chosen, Channel.nightly, sha(3), []
                    )
                )
            if not reached:
                break
            assert not reached[1:]
            assert_whole(project, *(["nightly"] if rival == "a revert" else []))
            assert project.shown("nightly") == {"1.0.dev3" if rival == "a revert" else "1.0.dev1"}
    assert number > 0


def test_a_prune_puts_back_the_image_that_a_promotion_named_as_it_was_deleted(tmp_path, registry):
    project = revert(two_nightlies(tmp_path, registry))
    image = project.manifest(f"nightly-{sha(1)}").children[0].digest

    def promote_first(request):
        if request.method == "DELETE" and request.path.endswith(image):
            project.promote(3)

    with relaying(registry) as relay:
        relay.answer = promote_first
        prune(through(relay, project))
    assert project.shown("nightly") == {"1.0.dev3"}
    assert f"nightly-{sha(1)}" not in project.tags()
    assert_whole(project, "nightly")


def test_a_build_stages_again_the_image_that_a_prune_took_before_it_had_a_name(
    tmp_path, registry, monkeypatch
):
    source = fake_builder.Project.of(tmp_path / "source", {"a": []})
    project = Project.create(tmp_path, registry, ["cu130"], tags=["{name}"], base_tags=[])

    def stage(number, chosen):
        outputs = partial(Outputs, stage=chosen[0], commit=sha(number))
        monkeypatch.setattr(fake_builder, "Outputs", outputs)
        source.build()

    def prune_first(request):
        if request.method == "PUT" and f"{sha(3)}--cu130--runtime" in request.path and not gone:
            gone.extend(prune(project.layouts))

    stage(1, project.layouts)
    project.promote(1)
    project.stage(2, "99").promote(2)
    with relaying(registry) as relay:
        gone, relay.answer = [], prune_first
        stage(3, through(relay, project))
    assert f"{project.public}:nightly-{sha(1)}" in gone
    project.promote(3)
    assert_whole(project, f"nightly-{sha(3)}")


def test_an_alias_that_the_stack_no_longer_gives_moves_or_is_named(tmp_path, registry):
    project = Project.create(tmp_path, registry, base_tags=[])
    project.ship(1)
    stack = json.loads((file := project.folder / "kiln.yaml").read_text())
    file.write_text(json.dumps(stack | {"default_variant": "cu130"}))
    (note,) = project.ship(2).notes
    assert ":nightly-aarch64 stays at 1.0.dev1" in note
    for former, current in {"-cu130": "", "-cu130-x86_64": "-x86_64"}.items():
        assert project.manifest(f"nightly{former}") == project.manifest(f"nightly{current}")
