import fcntl
import gc
import os
import shutil
from pathlib import Path

import pytest
import s3_server
from hypothesis import settings
from support import ROOT

from kiln.host import engines

# No test may act with the user's own cloud account or stores, or as part of CI's own build.
for name in [
    name
    for name in os.environ
    if name.startswith(("AWS_", "TWINE_", "BUILDKITE", "GITHUB_", "CI_MERGE_", "CI_COMMIT_"))
    or name.startswith(("KILN_STORE", "KILN_IMAGE_STORE", "KILN_SCCACHE", "KILN_LAYER_CACHE"))
    or name.startswith(("KILN_NIGHTLY", "KILN_INPUT_"))
]:
    del os.environ[name]
os.environ.update(
    DO_NOT_TRACK="1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    HF_HUB_DISABLE_TELEMETRY="1",
    DAGGER_NO_NAG="1",
    DAGGER_NO_UPDATE_CHECK="1",
    NO_COLOR="1",
    PATH=os.pathsep.join([os.environ["PATH"], str(ROOT / ".venv/tools/bin")]),
    **s3_server.login("writer"),
)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

pytest_plugins = ["hosted.fixtures"]

# As in kiln's main(): imports make many objects and no garbage.
gc.set_threshold(50_000)

NOTES = pytest.StashKey[list]()
# Session fixtures that cost too much to make in each worker.
MADE_ONCE = {"debian", "spare"}


def pytest_addoption(parser):
    parser.addoption("--require-dagger", action="store_true", help="fail without a Dagger engine")


def leave_out(config, items, unwanted):
    config.hook.pytest_deselected(items=unwanted)
    items[:] = [item for item in items if item not in unwanted]


def pytest_itemcollected(item):
    if "s3" in item.fixturenames:
        item.add_marker("s3")
    if "package_server" in item.fixturenames:
        item.add_marker("installers")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    yield
    leave_out_what_cannot_run(config, items)
    group_for_workers(items)


def group_for_workers(items):
    """One worker runs a whole file, so a module's fixtures are made once.

    The files that use a fixture of MADE_ONCE form one group. It is the longest, so it goes first.
    """
    sharing = {item.path for item in items if MADE_ONCE.intersection(item.fixturenames)}
    for item in items:
        group = "shared" if item.path in sharing else str(item.path.relative_to(ROOT))
        item.add_marker(pytest.mark.xdist_group(group))
    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=lambda item: item.path not in sharing)


def leave_out_what_cannot_run(config, items):
    notes = config.stash[NOTES] = []
    on_s3 = [item for item in items if item.get_closest_marker("s3")]
    if on_s3 and not s3_server.find_weed():
        how = "Put SeaweedFS's weed on PATH, or install micromamba and run make again."
        if os.environ.get("CI"):
            raise pytest.UsageError(f"there is no S3 server. {how}")
        leave_out(config, items, on_s3)
        notes.append(f"S3 was NOT tested: {len(on_s3)} tests were not run. {how}")
    needs = {item: mark.args for item in items if (mark := item.get_closest_marker("needs"))}
    for program in sorted({name for names in needs.values() for name in names}):
        if not shutil.which(program):
            how = "Put it on PATH, or install micromamba and run make again."
            if os.environ.get("CI"):
                raise pytest.UsageError(f"there is no {program}. {how}")
            leave_out(config, items, [item for item in items if program in needs.get(item, ())])
            notes.append(f"{program} was NOT tested. {how}")
    if on_dagger := [item for item in items if item.get_closest_marker("dagger")]:
        if version := engines.find_dagger():
            notes.append(f"Dagger: {len(on_dagger)} tests were for engine {version}.")
        elif config.getoption("--require-dagger"):
            raise pytest.UsageError(f"no Dagger engine answers. {engines.NO_DAGGER}")
        else:
            leave_out(config, items, on_dagger)
            notes.append(
                f"Dagger was NOT tested: no engine answers, so the {len(on_dagger)} tests of "
                "`make test-dagger` were not run. Only Bake was tested."
            )


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["notes"] = session.config.stash.get(NOTES, [])


def pytest_testnodedown(node):
    """Only the workers collect tests. Each has the same notes, and the controller prints them."""
    if notes := getattr(node, "workeroutput", {}).get("notes"):
        node.config.stash[NOTES] = notes


def pytest_unconfigure(config):
    if not hasattr(config, "workeroutput"):
        for note in config.stash.get(NOTES, []):
            print(note)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """While a test that is marked `alone` runs, the other workers wait between two tests."""
    if not hasattr(item.config, "workerinput"):
        return (yield)
    folder = Path(item.config.option.basetemp).parent
    with (folder / "running.lock").open("w") as running:
        # A test that waits to be alone holds the queue, so that no later test gets ahead of it.
        with (folder / "queue.lock").open("w") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(
                running, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH
            )
        return (yield)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with s3_server.serving(tmp_path_factory.mktemp("s3")) as server:
        yield server
