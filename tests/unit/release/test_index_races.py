"""`prune` against `publish`: one stalls or dies at each of its steps, while the other runs."""

import json
import posixpath
import shutil
import threading
from contextlib import suppress
from functools import cache
from itertools import count
from urllib.parse import unquote

import pytest
from indices import sha
from support import make_wheel

from kiln.release.channel import Channel, Retention
from kiln.release.index import open_storage
from kiln.release.index.prune import prune_wheels
from kiln.release.index.publish import PublishOptions, publish
from kiln.release.index.wheel_set import WheelSet


class Killed(BaseException):
    pass


class Stepped:
    """A storage that calls `action` before step `number`: a write, or a read that decides one."""

    def __init__(self, storage, number, action, dies=False):
        self.storage, self.number, self.action, self.dies = storage, number, action, dies
        self.steps, self.lock, self.reached = count(), threading.Lock(), False

    def __getattr__(self, method):
        real = getattr(self.storage, method)
        if not callable(real):
            return real

        def step(*arguments):
            name = arguments[0] if arguments else ""
            is_page = name.endswith(("/", ".html", "index.json"))
            with self.lock:
                if self.reached and self.dies:
                    raise Killed
                # One page of each project stands for its other forms.
                counts = method != "read" and name.endswith("index.json") if is_page else True
                if counts and next(self.steps) == self.number:
                    self.reached = True
                    self.action()
                return real(*arguments)

        return step


@pytest.fixture(params=["folder", pytest.param("s3", marks=[pytest.mark.s3, pytest.mark.slow])])
def two_nightlies(request, tmp_path):
    """Makes an index whose old nightly has base wheel 1, and whose new one has base wheel 2."""

    def fill(storage):
        for number in (1, 2):
            publisher(tmp_path, number, number)(storage)
        return storage

    if request.param == "s3":
        return lambda: fill(open_storage(request.getfixturevalue("s3").new_url()))
    fill(open_storage(str(tmp_path / "index")))
    copies = (shutil.copytree(tmp_path / "index", tmp_path / f"copy{n}") for n in count())
    return lambda: open_storage(str(next(copies)))


@cache
def publisher(root, number, base, channel=Channel.nightly, **options):
    folder, version = root / f"{number}-{base}", f"1.0.dev{number}"
    if not folder.exists():
        make_wheel(folder / f"base-2.0+k{base}-py3-none-any.whl", {})
        make_wheel(folder / f"motor-{version}-py3-none-any.whl", {}, [f"base==2.0+k{base}"])
    wheel_set = WheelSet.read(folder)
    options = {"variant": "rocm", "tags": [f"v{version}"]} | options
    order = PublishOptions(commit=sha(number), channel=channel, **options)
    return lambda storage: publish(storage, wheel_set, order, None)


def prune(storage):
    return prune_wheels(storage, lambda _: Retention(1))


def linked(storage, top=""):
    pages = [n for n in storage.names() if n.startswith(top) and n.endswith("/index.json")]
    return {
        posixpath.normpath(posixpath.join(posixpath.dirname(page), unquote(file["url"]))) + end
        for page in pages
        for file in json.loads(storage.read(page).content).get("files", ())
        for end in ("", ".metadata")
    }


def assert_whole(storage, *views):
    assert linked(storage) <= storage.names().keys()
    for view in views:
        assert len(linked(storage, view)) == 4, view


def assert_no_waste(storage):
    prune(storage)
    assert {name for name in storage.names() if "/_files/" in name} == linked(storage)


RIVALS = {
    "a revert": ({"number": 3, "base": 1}, ["nightly/rocm/", f"{sha(3)}/rocm/"]),
    "another variant": ({"number": 1, "base": 1, "variant": "cuda"}, ["nightly/cuda/"]),
    "the old nightly's release": (
        {"number": 1, "base": 1, "channel": Channel.release},
        ["1.0.dev1/rocm/", f"{sha(1)}/rocm/"],
    ),
    "the old nightly again": ({"number": 1, "base": 1}, ["nightly/rocm/"]),
}
every_race = pytest.mark.parametrize(
    ("rival", "dies"),
    [
        pytest.param(rival, dies, marks=[pytest.mark.slow] * (dies or rival != "a revert"))
        for rival in RIVALS
        for dies in (False, True)
    ],
)


@every_race
def test_a_prune_that_stalls_at_any_step_breaks_no_link(two_nightlies, tmp_path, rival, dies):
    options, views = RIVALS[rival]
    put = publisher(tmp_path, **options)
    for number in count():
        storage = two_nightlies()
        stepped = Stepped(storage, number, lambda storage=storage: put(storage), dies)
        with suppress(Killed):
            prune(stepped)
        if not stepped.reached:
            break
        assert_whole(storage, *views)
        assert_no_waste(storage)
        assert_whole(storage, *views)
    assert number > 15


@every_race
def test_a_publish_that_stalls_at_any_step_ends_whole(two_nightlies, tmp_path, rival, dies):
    options, views = RIVALS[rival]
    put = publisher(tmp_path, **options)
    for number in count():
        storage = two_nightlies()
        stepped = Stepped(storage, number, lambda storage=storage: prune(storage), dies)
        try:
            put(stepped)
        except Killed:
            assert linked(storage, "nightly/") <= storage.names().keys()
            put(storage)
        if not stepped.reached:
            break
        assert_whole(storage, *views)
    assert number > 8


@pytest.mark.slow
def test_a_prune_that_is_overtaken_by_a_prune_and_a_publish_breaks_no_link(two_nightlies, tmp_path):
    put = publisher(tmp_path, 1, 1, Channel.release)
    for number in count():
        storage = two_nightlies()
        stepped = Stepped(storage, number, lambda storage=storage: (prune(storage), put(storage)))
        prune(stepped)
        if not stepped.reached:
            break
        assert_whole(storage, "1.0.dev1/rocm/", f"{sha(1)}/rocm/")


def test_a_former_default_variant_leaves_no_link_to_pruned_wheels(tmp_path):
    storage = open_storage(str(tmp_path / "index"))
    publisher(tmp_path, 1, 1, is_default=True)(storage)
    assert linked(storage, "nightly/motor/")
    publisher(tmp_path, 2, 2)(storage)
    assert len(prune(storage)) == 1
    assert_whole(storage, "nightly/")
