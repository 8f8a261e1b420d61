"""An index on S3: what installers get from it, also after a kill or a race."""

import shlex
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import httpx
import pytest
import servers
from indices import install, publish_command, put, sha, wheels
from relay import relaying
from support import KILN, kiln_json

from kiln.errors import KilnError
from kiln.release.channel import Channel, Retention
from kiln.release.index import open_storage
from kiln.release.index.prune import prune_wheels
from kiln.release.index.view import Place

pytestmark = pytest.mark.usefixtures("public")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with servers.plain_s3(tmp_path_factory.mktemp("moto")) as server:
        yield server


@pytest.fixture(params=["plain", pytest.param("s3", marks=pytest.mark.s3)])
def server(request):
    return request.getfixturevalue(request.param)


def through(relay, url):
    return url.replace(relay.target, relay.address)


def contents(server, url):
    return {key.partition("/")[2]: each["ETag"] for key, each in server.objects(url).items()}


def test_the_printed_command_installs(server, tmp_path):
    done = publish_command(wheels(tmp_path, "1.0"), server.new_url(), 1, "--channel=nightly")
    (command,) = done["commands"].values()
    for installer in ("pip", "uv"):
        assert install(installer, tmp_path / installer, *shlex.split(command)[2:]) == ["1.0"] * 2


def test_a_plain_endpoint_serves_folders_with_the_right_headers(plain, tmp_path):
    view = put(wheels(tmp_path, "1.0"), plain.new_url(), 1).views[-1]
    for installer in ("pip", "uv"):
        assert (
            install(installer, tmp_path / installer, "--extra-index-url", view, "motor")
            == ["1.0"] * 2
        )

    def headers(url):
        found = httpx.get(url, trust_env=False).raise_for_status().headers
        return found["Content-Type"], found["Cache-Control"]

    for page in ("", "motor/", "motor/index.html"):
        assert headers(view + page) == ("text/html; charset=utf-8", "no-store")
    listing = httpx.URL(f"{view}motor/index.json")
    assert headers(listing) == ("application/vnd.pypi.simple.v1+json", "no-store")
    wheel = listing.join(httpx.get(listing, trust_env=False).json()["files"][0]["url"])
    assert headers(wheel) == ("application/octet-stream", "max-age=31536000, immutable")


@pytest.mark.slow
def test_a_publish_that_fails_at_any_write_leaves_a_whole_build(plain, tmp_path):
    old, new = wheels(tmp_path, "1.0"), wheels(tmp_path, "2.0")

    def release(folder, url, version):
        return put(folder, url, version, Channel.release, tags=[version]).views[-1]

    reference, seen = plain.new_url(), []
    release(old, reference, "1.0")
    release(new, reference, "2.0")
    expected = contents(plain, reference)
    with relaying(plain.endpoint.removeprefix("http://")) as relay:
        for number in count():
            root = release(old, url := plain.new_url(), "1.0")
            relay.break_from(number)
            try:
                release(new, through(relay, url), "2.0")
                break
            except KilnError:
                engine, base = install("pip", tmp_path / f"site{number}", "-i", root, "motor")
            assert engine == base
            seen.append(engine)
            release(new, url, "2.0")
            assert contents(plain, url) == expected
    assert seen[0] == "1.0"
    assert seen[-1] == "2.0"


def test_a_killed_publish_is_finished_by_the_next(server, tmp_path):
    url, new = server.new_url(), wheels(tmp_path, "1.0.dev2")
    flat = put(wheels(tmp_path, "1.0.dev1"), url, 1).views[-1] + "wheels.html"
    with relaying(server.endpoint.removeprefix("http://")) as relay:

        def kill_at_the_switch(request):
            if request.writes and "/nightly/rocm/motor/" in request.path:
                child.kill()
                return 400, {}, b""
            return None

        relay.answer = kill_at_the_switch
        options = ["--variant=rocm", f"--commit={sha(2)}", "--channel=nightly", "--no-rehearse"]
        child = subprocess.Popen(
            [*KILN, "publish", "wheels", new, "--to", through(relay, url), *options]
        )
        assert child.wait() == -9
    reading = ["--no-index", "--find-links", flat, "motor"]
    assert install("pip", tmp_path / "before", *reading) == ["1.0.dev1"] * 2
    put(new, url, 2)
    assert install("pip", tmp_path / "after", *reading) == ["1.0.dev2"] * 2


@pytest.mark.slow
def test_a_publisher_that_is_overtaken_at_any_write_leaves_the_newer_build(server, tmp_path):
    folders = {number: wheels(tmp_path, f"1.0.dev{number}") for number in (5, 10, 20)}
    with relaying(server.endpoint.removeprefix("http://")) as relay:
        for number in count():
            url, writes, lock, overtaken = server.new_url(), count(), threading.Lock(), []

            def overtake(request, at=number, url=url, writes=writes, lock=lock, done=overtaken):
                with lock:
                    if request.writes and "/nightly/" in request.path and next(writes) == at:
                        done.append(put(folders[20], url, 20))

            put(folders[5], url, 5)
            relay.answer = overtake
            put(folders[10], through(relay, url), 10)
            if not overtaken:
                break
            storage = open_storage(url)
            for page in ("motor/index.html", "base/index.html", "base/index.json", "wheels.html"):
                text = storage.read(f"nightly/rocm/{page}").content.decode()
                shown = [n for n in folders if any(w.name in text for w in folders[n].iterdir())]
                assert shown == [20], (number, page)
    assert number > 8


def test_racing_publishers_end_with_the_newest(server, tmp_path):
    folders = {number: wheels(tmp_path, f"1.0.dev{number}") for number in range(1, 5)}

    def publish(url, number):
        publish_command(folders[number], url, number, "--channel=nightly", "--no-rehearse")

    for url in (server.new_url(), str(tmp_path / "index")):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(publish, [url] * 4, reversed(folders)))
        flat = ["--no-index", "--find-links", f"{open_storage(url).url}nightly/rocm/wheels.html"]
        assert install("pip", tmp_path / sha(url), *flat, "motor") == ["1.0.dev4"] * 2


@pytest.mark.slow
def test_pruning_pages_to_the_end_and_leaves_no_page(server, tmp_path):
    url = server.new_url()
    prefix = url.partition("?")[0].split("/", 3)[3]
    with ThreadPoolExecutor(8) as pool:
        # These sort before every commit, and fill the first page.
        keys = (f"{prefix}/-/{number}" for number in range(1001))
        list(pool.map(lambda key: server.client.put_object(Bucket="kiln", Key=key), keys))
    for number in (1, 2):
        put(wheels(tmp_path, f"1.0.dev{number}"), url, number)
    assert len(kiln_json("prune", "--index", url, "--keep=1", cwd=tmp_path)["wheels"]) == 1
    assert not [key for key in server.objects(url) if sha(1) in key]


def test_a_prune_deletes_an_old_nightly_whose_commit_can_then_be_published_again(server, tmp_path):
    url, old = server.new_url(), wheels(tmp_path, "1.0.dev1")
    put(old, url, 1)
    put(wheels(tmp_path, "1.0.dev2"), url, 2)
    assert len(prune_wheels(storage := open_storage(url), lambda _: Retention(1))) == 1
    assert not [name for name in storage.names() if sha(1) in name and not name.endswith("/")]
    put(old, url, 1)
    assert all(storage.read(file.path) for file in Place(sha(1), "rocm").read(storage).files)
