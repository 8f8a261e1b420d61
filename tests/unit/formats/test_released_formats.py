"""What a release stored opens whole. It wrote the fixtures, from the project beside them."""

import json
import shutil
import subprocess
import sys

import pytest
from support import ROOT, kiln, kiln_json, make_wheel

from kiln import read_receipt
from kiln.files import sha256_json
from kiln.host.state import HostState, host_dir
from kiln.plan.planner import Request, make_plan
from kiln.release.index import open_storage
from kiln.release.index.view import Place
from kiln.report.reasons import reasons
from kiln.stack.load import load
from kiln.stack.lock import Lock
from kiln.store.history import LastBuild
from kiln.store.layered import Stores, open_store


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/released", tmp_path / "old")


def test_a_lock_is_written_back_as_it_was(old):
    Lock.read(old / "project/kiln.lock").write(old / "again.lock")
    assert (old / "again.lock").read_bytes() == (old / "project/kiln.lock").read_bytes()


def test_a_lock_still_pins_all_of_its_stack(old):
    host_dir().mkdir()
    shutil.copy(old / "host.json", host_dir())
    assert HostState.load().model_dump() == json.loads((old / "host.json").read_text())
    done = kiln("plan", "more", cwd=old / "project")
    assert "six: first build" in done.stdout
    assert done.stderr == ""


def test_a_receipt_loses_nothing(old):
    stored = json.loads((old / "output/receipt.json").read_text())
    receipt = read_receipt(old / "output")
    assert receipt.model_dump(mode="json", exclude_unset=True) == stored
    assert [wheel.name for wheel in receipt.wheels] == ["part", "motor"]


def test_a_store_gives_the_wheels_of_its_receipt(old, tmp_path):
    receipt, stores = read_receipt(old / "output"), Stores(open_store(str(old / "store")))
    keys = {step.name: step.key for step in receipt.steps}
    for wheel in receipt.wheels:
        entry = stores.get(keys[wheel.step], tmp_path, pytest.fail)
        assert entry.record.files == {f"wheels/{wheel.filename}": wheel.sha256}
    # The note of the latest build keeps all three entries, the unstamped wheel's too.
    assert len(kiln_json("store", "ls", "--store", old / "store")["entries"]) == 3
    assert kiln_json("store", "gc", "--days", 0, "--store", old / "store") == {"entries": []}


def test_an_index_takes_the_same_build_again_without_a_change(old):
    def files():
        return {path: path.read_bytes() for path in (old / "index").rglob("*") if path.is_file()}

    before = files()
    options = ["--to", old / "index", "--channel", "nightly", "--no-rehearse"]
    kiln("publish", "wheels", old / "output", *options, cwd=old)
    assert files() == before


def test_an_index_moves_on_and_still_serves_its_release(old):
    make_wheel(old / "next/motor-1.1.dev1-py3-none-any.whl", {})
    options = ["--to", old / "index", "--variant", "cpu", "--commit", "b" * 40, "--no-rehearse"]
    kiln("publish", "wheels", old / "next", "--channel", "nightly", *options, cwd=old)
    nightly = Place("nightly", "cpu").read(open_storage(str(old / "index")))
    assert nightly.builds[0].top_level == {"motor": "1.1.dev1"}
    assert "leads" in json.loads((old / "index/nightly/cpu/_kiln.json").read_text())["builds"][0]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", old / "site", "motor"]
    subprocess.run([*pip, "--index-url", (old / "index/1.0/cpu").as_uri()], check=True)
    code = [sys.executable, "-c", "import motor; print(motor.TWICE)"]
    assert subprocess.check_output(code, cwd=old / "site") == b"84\n"


def test_a_prebuilt_wheel_that_a_release_stored_is_measured_again(old):
    """Its entry there has the hash of its pin as its key, and lacks some of today's facts."""
    plan = make_plan(
        load(None, old / "project"), Lock.read(old / "project/kiln.lock"), Request("more"), {}
    )
    six = plan.steps["six"]
    released = LastBuild(
        key=sha256_json({"source": six.source.pin}), inputs={"source": six.source.pin}
    )
    assert six.key != released.key
    assert reasons(six, released) == ["kiln was upgraded, and its keys have changed"]
