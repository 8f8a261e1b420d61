"""Damaged stores, and S3 servers that are elsewhere, silent, killed or careless."""

import os
import random
import shutil
import signal
import subprocess
import threading
import time

import pytest
from fake_builder import Project
from indices import put, wheels
from relay import relaying
from s3_server import BUCKET
from stores import KEY, WHEELS, contents, make_entry, refusal, relayed
from support import KILN, kiln

from kiln.errors import ServiceError
from kiln.release.index import open_storage
from kiln.s3 import client as aws
from kiln.s3.location import S3Location
from kiln.store.history import items
from kiln.store.layered import Stores, open_store
from kiln.store.protocol import DamagedEntryError, Record
from kiln.store.sccache import sccache_env


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


DAMAGE = {
    "gone": remove,
    "empty": lambda path: (remove(path), path.touch()),
    "noise": lambda path: (remove(path), path.write_bytes(bytes(range(255, 0, -1)))),
    "folder": lambda path: (remove(path), path.mkdir()),
    "dead link": lambda path: (remove(path), path.symlink_to("absent")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_build_mends_any_damage_to_a_folder(tmp_path, damage):
    project = Project.of(tmp_path, {"a": []})
    plan = project.plan("a")
    expected, key = project.build(plan=plan).wheels, plan.steps["a"].key
    for pattern in ("*/output/*/*", "*/output", "*/entry.json", key, "notes/fake*", "notes", "C*"):
        for path in list((project.store.root / "v1").glob(pattern)):
            DAMAGE[damage](path)
        assert project.build(plan=plan).wheels == expected, pattern
        assert [item.problem for item in items(project.store, verify_in=tmp_path)] == [None, None]
        assert len(project.store.notes()) == 2, pattern


def test_a_garbled_record_is_damaged_or_says_the_same(tmp_path):
    record = make_entry(tmp_path, report={"jobs": 4, "packages": ["a"]}, toolchain="x").record
    whole, chance, refused = record.dump().encode(), random.Random(16), 0
    for at in range(len(whole)):
        garbled = whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :]
        try:
            read = Record.parse(garbled, "store", KEY)
            assert (read.report, read.toolchain) == (record.report, record.toolchain)
            assert read.files.keys() == record.files.keys()
        except DamagedEntryError:
            refused += 1
    assert refused > len(whole) / 2


def test_an_entry_that_vanishes_before_its_download_is_a_miss(s3, tmp_path):
    with relayed(s3) as (relay, url, direct):
        open_store(direct).put(KEY, make_entry(tmp_path))
        collector = open_store(direct)
        relay.answer = lambda request: "json" not in request.path and not collector.discard(KEY)
        assert Stores(open_store(url)).get(KEY, tmp_path, pytest.fail) is None


def test_a_damaged_entry_that_cannot_be_removed_fails_no_build(s3, tmp_path):
    with relayed(s3) as (relay, url, direct):
        stores, warnings = Stores(open_store(url)), []
        stores.own.put(KEY, make_entry(tmp_path))
        blob = next(name for name in s3.objects(direct) if KEY in name and "entry" not in name)
        s3.client.put_object(Bucket=BUCKET, Key=blob, Body=b"")
        relay.answer = lambda request: request.method == "DELETE" and refusal(403, "AccessDenied")
        assert stores.get(KEY, tmp_path, warnings.append) is None
        assert "cannot be removed" in warnings[1]
        assert contents(stores.put(KEY, make_entry(tmp_path), tmp_path, warnings.append)) == WHEELS


@pytest.mark.parametrize(
    ("status", "told", "env", "option", "region"),
    [
        (200, "eu-west-1", {}, "", "eu-west-1"),
        (301, "eu-west-1", {"AWS_REGION": "us-west-2"}, "", "eu-west-1"),
        (403, "ap-south-1", {"AWS_DEFAULT_REGION": "us-west-2"}, "", "ap-south-1"),
        (200, None, {"AWS_REGION": "us-west-2"}, "", "us-west-2"),
        (500, None, {"AWS_DEFAULT_REGION": "us-west-1"}, "", "us-west-1"),
        (200, "eu-west-1", {"AWS_REGION": "us-west-2"}, "?region=auto", "auto"),
        (200, None, {}, "", "us-east-1"),
    ],
)
def test_sccache_and_an_index_get_the_region_of_the_bucket(
    monkeypatch, no_pauses, status, told, env, option, region
):
    """The clients are those for AWS itself. Only what they send goes to the loopback instead."""
    make = aws._client

    def redirect(request, **_):
        request.url = f"http://{server.address}/"

    def on_loopback(*arguments):
        client = make(*arguments)
        client.meta.events.register("before-send.s3", redirect)
        return client

    monkeypatch.setattr(aws, "_client", on_loopback)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with relaying() as server:
        server.answer = lambda _: (status, {"x-amz-bucket-region": told} if told else {}, b"")
        found = sccache_env(S3Location.parse(f"s3://builds/cache{option}"))
        url = open_storage(f"s3://builds/wheels{option}").url
    endpoint = f"https://s3.{region}.amazonaws.com".replace(".us-east-1", "")
    assert (found["SCCACHE_REGION"], found["SCCACHE_ENDPOINT"]) == (region, endpoint)
    assert url == f"{endpoint}/builds/wheels/"


def test_a_store_takes_up_credentials_that_are_rewritten(s3, tmp_path, monkeypatch):
    def log_in(user):
        lines = [f"aws_access_key_id={user}-id", f"aws_secret_access_key={user}-canary-key"]
        file.write_text("\n".join(["[default]", *lines]))

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    log_in("expired")
    store = open_store(s3.new_url())
    with pytest.raises(ServiceError, match="Renew"):
        store.record(KEY)
    log_in("writer")
    assert store.put(KEY, make_entry(tmp_path))
    file.write_text("[defau")
    assert store.record(KEY)


def test_credentials_that_cannot_be_renewed_are_an_error(s3, monkeypatch):
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", "2020-01-01T00:00:00Z")
    with pytest.raises(ServiceError, match=r"still expired.*\n.*Log in"):
        open_store(s3.new_url()).record(KEY)


@pytest.mark.parametrize("refuses", [False, True])
def test_a_server_without_conditional_writes_is_probed_once_and_loses_nothing(
    s3, tmp_path, caplog, refuses
):
    def careless(request):
        if not (request.writes and {"If-Match", "If-None-Match"} & request.headers.keys()):
            return None
        conditional.append(request)
        if refuses:
            return refusal(501, "NotImplemented")
        s3.client.put_object(Bucket=BUCKET, Key=request.path.split("/", 2)[2], Body=request.body)
        return 200, {}, b""

    with relayed(s3) as (relay, url, _):
        relay.answer, conditional, store = careless, [], open_store(url)
        store.check_writable()
        probes = len(conditional)
        assert store.put(KEY, make_entry(tmp_path))
        assert not store.put(KEY, make_entry(tmp_path, {"wheels/x.whl": "late"}))
        assert contents(Stores(store).get(KEY, tmp_path, pytest.fail)) == WHEELS
        assert len(conditional) == probes
        assert caplog.text.count("does not honour conditional writes") == 1

        index = open_storage(url)
        assert index.swap("index.html", b"first", None)
        seen = index.read("index.html")
        assert index.swap("index.html", b"second", seen)
        assert not index.swap("index.html", b"stale", seen)
        assert not index.swap("index.html", b"stale", None)
        assert caplog.text.count("does not honour conditional writes") == 2


def test_a_server_with_conditional_writes_gets_no_warning(s3, tmp_path, caplog):
    open_store(s3.new_url()).check_writable()
    url = s3.new_url()
    for number in (1, 2):
        put(wheels(tmp_path, f"1.0.dev{number}"), url, number)
    assert caplog.text == ""


def test_a_silent_server_is_named_and_waited_for_once(tmp_path, monkeypatch, caplog, no_pauses):
    monkeypatch.setattr(aws, "TIMEOUT_SECONDS", 0.3)
    many, ended = {str(number): str(number) for number in range(100)}, threading.Event()
    with relaying() as server:
        server.answer = lambda _: ended.wait() and (500, {}, b"")
        store = open_store(f"s3://kiln/store?endpoint=http://{server.address}")
        with pytest.raises(ServiceError, match=f"{server.address} gave no answer"):
            store.put(KEY, make_entry(tmp_path, many))
        with pytest.raises(ServiceError, match="gave no answer"):
            store.notes()
        ended.set()
    assert len(server.requests) <= aws.TRANSFER.max_concurrency * aws.ATTEMPTS
    assert caplog.text.count(f"{server.address} does not answer") == 1


@pytest.mark.slow
def test_a_build_gives_a_silent_server_up_within_two_minutes(project):
    with relaying() as server:
        ended, started = threading.Event(), time.monotonic()
        server.answer = lambda _: ended.wait() and (500, {}, b"")
        url = f"s3://kiln/store?endpoint=http://{server.address}"
        done = kiln("plan", "cpu", "--store", url, cwd=project, code=75)
        ended.set()
    assert time.monotonic() - started < 120
    assert f"{server.address} does not answer" in done.stderr


@pytest.mark.parametrize("how", ["before", "within", "garbled"])
def test_an_answer_that_breaks_off_is_an_outage_and_not_damage(s3, tmp_path, no_pauses, how):
    def die(request):
        if request.method == "HEAD":
            return None
        if how == "before":
            raise ConnectionResetError
        status, headers, body = relay.forward(request)
        relay.hangs_up = True
        return (status, headers, body[:5]) if how == "within" else (200, {}, b"<ListBucketRe")

    with relayed(s3) as (relay, url, _):
        store, entry = open_store(url), make_entry(tmp_path)
        store.put(KEY, entry)
        relay.answer = die
        calls = [store.notes, lambda: store.record(KEY)]
        calls.append(lambda: store.fetch(KEY, entry.record, tmp_path))
        for call in calls[:1] if how == "garbled" else calls:
            with pytest.raises(ServiceError, match="s3://kiln/"):
                call()


@pytest.mark.parametrize("stalls", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ctrl_c_ends_a_large_upload_in_seconds(s3, tmp_path, stalls):
    folder = wheels(tmp_path, "1.0")
    with (next(folder.glob("base*"))).open("r+b") as wheel:
        # A zip file is read from its end.
        content = wheel.read()
        wheel.seek(1 << 20)
        wheel.write(os.urandom(20 << 20) + content)
    begun, ended = threading.Event(), threading.Event()

    def slowly(request):
        if "partNumber" in request.path:
            begun.set()
            ended.wait(60 if stalls else 1)

    with relayed(s3) as (relay, url, direct):
        relay.answer = slowly
        options = ["--to", url, "--variant=rocm", f"--commit={'1' * 40}", "--no-rehearse"]
        with subprocess.Popen([*KILN, "publish", "wheels", folder, *options]) as child:
            assert begun.wait(60)
            child.send_signal(signal.SIGINT)
            assert child.wait(10) == 130
        ended.set()
    if stalls:
        kiln("publish", "wheels", folder, *options[2:], "--to", direct)
    prefix = direct.partition("?")[0].split("/", 3)[3]
    assert not s3.client.list_multipart_uploads(Bucket=BUCKET, Prefix=prefix).get("Uploads")
