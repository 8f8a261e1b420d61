"""One suite for a store in a folder and for one on a real S3 server."""

import json
import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from s3_server import BUCKET, login
from support import kiln, kiln_json, write

from kiln.errors import InputError, KilnError, ServiceError
from kiln.s3.client import TRANSFER
from kiln.store.history import History, LastBuild
from kiln.store.layered import Stores, open_store
from kiln.store.protocol import DamagedEntryError, Entry, Record

KEY, OTHER, THIRD = "a" * 64, "b" * 64, "c" * 64
WHEELS = {f"wheels/{name}.whl": f"content of {name}" for name in "xyz"}


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.s3)])
def location(request, tmp_path):
    return (
        request.getfixturevalue("s3").new_url()
        if request.param == "s3"
        else str(tmp_path / "store")
    )


@pytest.fixture
def store(location):
    opened = open_store(location)
    opened.check_writable()
    return opened


@pytest.fixture
def entry(tmp_path):
    def make(files=WHEELS, **fields):
        folder = write(tmp_path / uuid.uuid4().hex, files)
        return Entry(
            Record(step="alpha", builder="bake", seconds=1, inputs={}, **fields).of(folder), folder
        )

    return make


@pytest.fixture
def overwrite(request, location, store):
    """Change a stored file behind kiln's back."""

    def change(key, name, content):
        if not location.startswith("s3:"):
            folder = store.root / "v1" / key
            (folder / name if name == "entry.json" else folder / "output" / name).write_text(
                content
            )
            return
        s3 = request.getfixturevalue("s3")
        last = name if name == "entry.json" else store.record(key).files[name]
        (blob,) = [each for each in s3.objects(location) if each.endswith(f"{key}/{last}")]
        s3.client.put_object(Bucket=BUCKET, Key=blob, Body=content)

    return change


def contents(entry):
    return {name: (entry.folder / name).read_text() for name in entry.record.files}


def test_an_entry_is_missed_then_found_and_never_replaced(store, entry, tmp_path):
    assert store.record(KEY) is None
    assert store.put(KEY, entry())
    assert not store.put(KEY, entry({"wheels/x.whl": "other"}))
    assert contents(store.fetch(KEY, store.record(KEY), tmp_path)) == WHEELS


def test_a_write_that_dies_after_some_wheels_is_a_miss(store, entry):
    dying = entry()
    (dying.folder / "wheels/z.whl").unlink()
    with pytest.raises((OSError, KilnError)):
        store.put(KEY, dying)
    assert store.record(KEY) is None
    assert list(store.keys()) == []
    assert store.put(KEY, entry())


@pytest.mark.parametrize("name", ["wheels/y.whl", "entry.json"])
def test_a_truncated_file_is_reported_and_makes_way(store, entry, overwrite, tmp_path, name):
    store.put(KEY, entry())
    overwrite(KEY, name, "con")
    warnings = []
    assert Stores(store).get(KEY, tmp_path, warnings.append) is None
    assert name in warnings[0]
    assert store.put(KEY, entry())
    assert contents(Stores(store).get(KEY, tmp_path, pytest.fail)) == WHEELS


def test_a_record_cannot_name_a_file_outside_its_entry(store, entry, overwrite):
    store.put(KEY, entry())
    record = json.loads(store.record(KEY).model_dump_json())
    overwrite(KEY, "entry.json", json.dumps(record | {"files": {"../../escaped": "0" * 64}}))
    with pytest.raises(DamagedEntryError):
        store.record(KEY)


def test_racing_builds_all_go_on_with_one_whole_entry(store, entry, tmp_path):
    def put(number):
        mine = entry({"a": f"a{number}", "b": f"b{number}"})
        return contents(Stores(store).put(KEY, mine, tmp_path, pytest.fail))

    with ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(put, range(8))
    assert others == [first] * 7
    assert first["a"][1] == first["b"][1]


def test_a_store_beneath_is_read_and_never_changed(store, entry, overwrite, tmp_path):
    store.put(KEY, entry())
    store.put(OTHER, entry())
    overwrite(OTHER, "wheels/x.whl", "")
    layered, warnings = Stores(open_store(str(tmp_path / "own")), [store]), []
    assert contents(layered.get(KEY, tmp_path, pytest.fail)) == WHEELS
    assert layered.get(OTHER, tmp_path, warnings.append) is None
    layered.put(THIRD, entry(), tmp_path, pytest.fail)
    assert (list(store.keys()), list(layered.own.keys()), len(warnings)) == (
        [KEY, OTHER],
        [THIRD],
        1,
    )


def test_ls_verify_and_rm(location, store, entry, overwrite):
    for key in (KEY, OTHER):
        store.put(key, entry())
    listed = kiln_json("store", "ls", "--store", location)["entries"]
    assert [(each["key"], each["step"], each["size"]) for each in listed] == [
        (KEY, "alpha", 36),
        (OTHER, "alpha", 36),
    ]
    overwrite(OTHER, "wheels/x.whl", "content of X")
    assert "wheels/x.whl" in kiln("store", "verify", "--store", location, code=1).stdout
    kiln("store", "verify", "--repair", "--store", location)
    assert list(store.keys()) == [KEY]
    kiln("store", "rm", "aaaa", "--store", location)
    assert list(store.keys()) == []


def test_gc_keeps_the_young_and_the_latest_build(location, store, entry):
    long_ago = datetime.now(UTC) - timedelta(days=40)
    store.put(KEY, entry(created=long_ago))
    store.put(OTHER, entry(created=long_ago))
    store.put(THIRD, entry())
    latest = History(steps={"alpha": LastBuild(key=OTHER, inputs={})})
    store.write_note("demo--cpu--amd64.json", latest.model_dump_json().encode())
    planned = kiln_json("store", "gc", "--dry-run", "--store", location)["entries"]
    assert ([each["key"] for each in planned], len(list(store.keys()))) == ([KEY], 3)
    kiln("store", "gc", "--store", location)
    assert list(store.keys()) == [OTHER, THIRD]


def test_what_a_lost_race_uploaded_is_swept_once_it_is_old(s3, entry, tmp_path):
    url = s3.new_url()
    store = open_store(url)
    store.put(KEY, entry())
    store.put(KEY, entry({"wheels/x.whl": "loser"}))
    now = datetime.now(UTC)
    assert store.leftovers(now - timedelta(hours=1), delete=True) == 0
    assert store.leftovers(now + timedelta(hours=1), delete=True) == len("loser")
    assert len(s3.objects(url)) == len(WHEELS) + 1
    assert contents(store.fetch(KEY, store.record(KEY), tmp_path)) == WHEELS


def test_a_large_file_goes_up_in_parts(s3, entry, tmp_path):
    url, large = s3.new_url(), entry({"big.whl": os.urandom(20 << 20).hex()})
    open_store(url).put(KEY, large)
    (blob,) = [each for each in s3.objects(url).values() if each["Size"] == 40 << 20]
    assert blob["ETag"].strip('"').endswith("-3")
    assert open_store(url).fetch(KEY, large.record, tmp_path).record == large.record


def test_wrong_credentials_are_an_error_and_not_a_miss(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "expired")
    with pytest.raises(ServiceError, match="Renew the credentials"):
        open_store(s3.new_url()).record(KEY)


def test_a_reader_and_an_anonymous_user_read_but_cannot_write(s3, entry, tmp_path, monkeypatch):
    url = s3.new_url()
    open_store(url).put(KEY, entry())
    for name, value in login("reader").items():
        monkeypatch.setenv(name, value)
    reader = open_store(url)
    for name in login("reader"):
        monkeypatch.delenv(name)
    for store in (reader, open_store(f"{url}&anonymous")):
        assert contents(Stores(store).get(KEY, tmp_path, pytest.fail)) == WHEELS
        with pytest.raises(KilnError):
            store.check_writable()
    with pytest.raises(InputError, match="Unable to locate credentials"):
        open_store(url).record(KEY)


def test_a_missing_bucket_is_bad_input(s3):
    with pytest.raises(InputError, match="Create the bucket"):
        open_store(f"s3://absent?endpoint={s3.endpoint}").record(KEY)


def test_a_503_is_an_error_and_not_a_miss(project):
    class Overloaded(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Overloaded) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"s3://kiln?endpoint=http://127.0.0.1:{server.server_port}"
        done = kiln("plan", "cpu", "--store", url, cwd=project, code=75)
        server.shutdown()
    assert "503" in done.stderr


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("gs://bucket", "not an S3 address"),
        ("s3://bucket/../up", "not an S3 address"),
        ("s3://bucket?endpont=x", 'Did you mean "endpoint"'),
        ("s3://bucket?endpoint=host", "not an HTTP address"),
        ("s3://id:key@bucket", "an S3 address holds credentials"),
    ],
)
def test_a_bad_address_is_refused(url, words):
    with pytest.raises(InputError, match=words):
        open_store(url)


@pytest.mark.s3
def test_a_file_of_many_parts_and_many_such_files_come_back_from_s3(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(TRANSFER, "multipart_chunksize", 1000)
    files = {f"files/{n}": f"{n:05}" * 2400 for n in range(TRANSFER.max_request_concurrency + 1)}
    store, folder = open_store(s3.new_url()), write(tmp_path / "made", files)
    record = Record(step="alpha", builder="bake", seconds=1, inputs={}).of(folder)
    store.put(KEY, Entry(record, folder))
    fetched = store.fetch(KEY, record, tmp_path).folder
    assert {name: (fetched / name).read_text() for name in files} == files
