"""Collection spares what is in use or was used lately, and takes what killed builds left."""

import json
import os
import shutil
import subprocess
import sys
from datetime import timedelta
from itertools import count

import pytest
from fake_builder import FakeBuilder, Project
from s3_server import BUCKET, login
from stores import KEY, OTHER, THIRD, WHEELS, contents, days_ago, make_entry
from support import python_project, write

from kiln.plan.planner import Request, make_plan
from kiln.report.reasons import reasons
from kiln.stack.load import load
from kiln.stack.lock import Lock
from kiln.store import history, protocol
from kiln.store.history import collect
from kiln.store.layered import Stores, open_store


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.s3)])
def store(request, tmp_path):
    on_s3 = request.param == "s3"
    return open_store(request.getfixturevalue("s3").new_url() if on_s3 else str(tmp_path / "store"))


def collected(store, days=30):
    return {item.key for item in collect(store, timedelta(days=days), delete=True)[0]}


def use_notes(store):
    return [name for name in store.notes() if protocol.is_use_note(name)]


def backdate_uses(store, days):
    for name in use_notes(store):
        note = json.loads(store.read_note(name)) | {"at": days_ago(days).isoformat()}
        store.write_note(name, json.dumps(note).encode())


def backdate_entries(store, days):
    for file in store.root.glob("v1/*/entry.json"):
        fields = json.loads(file.read_text()) | {"created": days_ago(days).isoformat()}
        file.write_text(json.dumps(fields))


def test_age_counts_from_the_last_use(store, tmp_path):
    for key in (KEY, OTHER):
        store.put(key, make_entry(tmp_path, created=days_ago(90)))
    assert Stores(store).get(KEY, tmp_path, pytest.fail)
    backdate_uses(store, 20)
    assert collected(store) == {OTHER}
    assert collected(store) == set()
    assert collected(store, 19) == {KEY}
    assert use_notes(store) == []


@pytest.mark.parametrize("user", ["reader", "writer"])
def test_a_store_that_is_only_read_is_never_written(s3, tmp_path, monkeypatch, user):
    url = s3.new_url()
    open_store(url).put(KEY, make_entry(tmp_path))
    before = s3.objects(url)
    for name, value in login(user).items():
        monkeypatch.setenv(name, value)
    stores = Stores(open_store(str(tmp_path / "own")), [open_store(url)])
    stores.hold([KEY])
    assert contents(stores.get(KEY, tmp_path, pytest.fail)) == WHEELS
    stores.release()
    assert s3.objects(url) == before


def test_a_killed_build_holds_its_entries_for_two_days(store, tmp_path):
    store.put(KEY, make_entry(tmp_path, created=days_ago(90)))
    Stores(store).hold([KEY])
    backdate_uses(store, 1.9)
    assert collected(store, 0) == set()
    backdate_uses(store, 2.1)
    assert collected(store, 0) == {KEY}


def test_no_age_reaches_what_a_running_build_found_or_made(store, tmp_path):
    project = Project.of(tmp_path / "project", {"a": [], "b": ["a"], "c": ["b"]})
    project.store = store
    project.build(plan=project.plan("a"))
    store.discard_note("fake--cpu--amd64.json")
    store.put(THIRD, make_entry(tmp_path))
    removed = set()

    class Collecting(FakeBuilder):
        async def run(self, step, task):
            removed.update(collected(store, 0))
            await super().run(step, task)

    receipt = project.build(Collecting())
    assert removed == {THIRD}
    assert [step.name for step in receipt.steps if step.cached] == ["a"]
    # Once the build has ended, only being the latest keeps an entry.
    store.discard_note("fake--cpu--amd64.json")
    assert collected(store, 0) >= {step.key for step in project.plan().build_steps}


@pytest.mark.parametrize("ends", [False, True])
def test_what_a_build_found_stays_whenever_it_starts_during_a_collection(store, tmp_path, ends):
    class Stalling:
        """Starts a build before call `number` to the store."""

        def __getattr__(self, name):
            if next(calls) == number:
                build.hold([KEY])
                found.append(build.record(KEY))
                if ends:
                    build.release()
            return getattr(store, name)

    for number in count():  # noqa: B007
        store.put(KEY, make_entry(tmp_path, created=days_ago(90)))
        for name in store.notes():
            store.discard_note(name)
        # The note of the same build on the same day, which this one replaces.
        protocol.note_use(store, [KEY])
        calls, found, build = count(), [], Stores(store)
        gone = collected(Stalling(), 0)
        if not found:
            break
        assert not (found[0] and gone)
        assert not found[0] or contents(build.get(KEY, tmp_path, pytest.fail)) == WHEELS
    assert number > 5


def test_each_python_has_a_latest_build_of_its_own(store, tmp_path):
    stack = """
name: many
variants: {cpu: {toolchain: manylinux-cpu, pythons: 3.12 3.13}}
engine: {source: {path: motor}}
"""
    first = load(None, write(tmp_path, python_project("motor") | {"kiln.yaml": stack}))
    plans = [make_plan(s, Lock(), Request("cpu"), {}) for s in (first, *first.other_pythons())]
    store.write_note("many--cpu--amd64.json", b'{"steps": {"engine": {"key": "a", "inputs": {}}}}')
    for plan in plans:
        store.put(plan.steps["engine"].key, make_entry(tmp_path, created=days_ago(90)))
        history.write(store, plan, {"engine": history.LastBuild.of(plan.steps["engine"])})
    assert collected(store, 0) == set()
    assert "a" not in history.current_keys(store)
    for plan in plans:
        past = history.read(Stores(store), plan)["engine"]
        assert reasons(plan.steps["engine"], past) == ["not in the store"]


def test_one_other_build_does_not_make_the_usual_entries_old(tmp_path):
    project = Project.of(tmp_path, {"a": [], "b": ["a"]})
    usual = {step.key for step in project.build().steps if step.name in "ab"}
    backdate_entries(project.store, 90)
    backdate_uses(project.store, 90)
    (tmp_path / "a/code.txt").write_text("a trial")
    project.build()
    assert not usual & history.current_keys(project.store)
    assert collected(project.store) == set()
    backdate_uses(project.store, 31)
    old = collected(project.store)
    assert old >= usual
    assert not old & {step.key for step in project.plan().steps.values()}


def test_an_entry_that_a_build_holds_outlasts_its_removal(store, tmp_path):
    store.put(KEY, make_entry(tmp_path))
    entry = Stores(store).get(KEY, tmp_path, pytest.fail)
    store.discard(KEY)
    assert contents(entry) == WHEELS


def test_a_killed_write_to_a_folder_is_cleared_by_the_next_build_and_a_live_one_is_not(tmp_path):
    code = """
import sys, pathlib
from kiln.store import directory
from kiln.store.protocol import Entry, Record
directory.write_text = lambda *_: (print(flush=True), input())
store, folder = map(pathlib.Path, sys.argv[1:])
record = Record(step="a", builder="bake", seconds=1, inputs={}).of(folder)
directory.DirectoryStore(store).put("a" * 64, Entry(record, folder))
"""
    store = open_store(str(tmp_path / "store"))
    command = [sys.executable, "-c", code, store.root, make_entry(tmp_path).folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        store.check_writable()
        assert store.leftovers(days_ago(1), delete=True) == 0
        assert len(list(store.root.rglob("*.whl"))) == len(WHEELS)
        writer.kill()
    assert store.leftovers(days_ago(1), delete=False) == 36
    store.check_writable()
    assert [path.name for path in store.root.glob("v1/*")] == ["CACHEDIR.TAG"]


def test_what_another_machine_left_in_a_folder_goes_after_a_day(tmp_path):
    store = open_store(str(tmp_path / "store"))
    folder = shutil.copytree(make_entry(tmp_path).folder, store.root / "v1/.partial-1")
    (folder / "lock-elsewhere").touch()
    (note := store.root / "v1/.1.partial").write_text("half")
    store.check_writable()
    assert collect(store, timedelta(0), delete=True) == ([], 0)
    for path in (folder, note):
        os.utime(path, (days_ago(2).timestamp(),) * 2)
    assert collect(store, timedelta(0), delete=True) == ([], 40)
    assert [path.name for path in store.root.glob("v1/*")] == ["CACHEDIR.TAG"]


def test_unfinished_uploads_go_with_the_rerun_or_once_they_are_old(s3, tmp_path):
    url = s3.new_url()
    store, top = open_store(url), url.partition("?")[0].split("/", 3)[3] + "/v1/"
    for key in (KEY, OTHER):
        place = {"Bucket": BUCKET, "Key": f"{top}{key}/{THIRD}"}
        begun = s3.client.create_multipart_upload(**place)
        s3.client.upload_part(**place, UploadId=begun["UploadId"], PartNumber=1, Body=b"part")
    s3.client.put_object(Bucket=BUCKET, Key=f"{top}{KEY}/{OTHER}", Body=b"of a killed build")

    def unfinished():
        listed = s3.client.list_multipart_uploads(Bucket=BUCKET, Prefix=top)
        return [each["Key"].split("/")[2] for each in listed.get("Uploads", [])]

    store.put(KEY, make_entry(tmp_path))
    assert unfinished() == [OTHER]
    assert len([name for name in s3.objects(url) if KEY in name]) == len(WHEELS) + 1
    assert store.leftovers(days_ago(1), delete=True) == 0
    assert store.leftovers(days_ago(-1), delete=False) == len("part")
    assert unfinished() == [OTHER]
    store.leftovers(days_ago(-1), delete=True)
    assert unfinished() == []
