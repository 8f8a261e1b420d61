import os
import shutil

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

NOTES = pytest.StashKey[list]()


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


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    notes = config.stash[NOTES] = []
    on_s3 = [item for item in items if item.get_closest_marker("s3")]
    if on_s3 and not s3_server.find_weed():
        how = "Put SeaweedFS's weed on PATH, or install micromamba and run make again."
        if os.environ.get("CI"):
            pytest.exit(f"there is no S3 server. {how}", returncode=1)
        leave_out(config, items, on_s3)
        notes.append(f"S3 was NOT tested: {len(on_s3)} tests were not run. {how}")
    needs = {item: mark.args for item in items if (mark := item.get_closest_marker("needs"))}
    for program in sorted({name for names in needs.values() for name in names}):
        if not shutil.which(program):
            how = "Put it on PATH, or install micromamba and run make again."
            if os.environ.get("CI"):
                pytest.exit(f"there is no {program}. {how}", returncode=1)
            leave_out(config, items, [item for item in items if program in needs.get(item, ())])
            notes.append(f"{program} was NOT tested. {how}")
    if on_dagger := [item for item in items if item.get_closest_marker("dagger")]:
        if version := engines.find_dagger():
            notes.append(f"Dagger: {len(on_dagger)} tests were for engine {version}.")
        elif config.getoption("--require-dagger"):
            pytest.exit(f"no Dagger engine answers. {engines.NO_DAGGER}", returncode=1)
        else:
            leave_out(config, items, on_dagger)
            notes.append(
                f"Dagger was NOT tested: no engine answers, so the {len(on_dagger)} tests of "
                "`make test-dagger` were not run. Only Bake was tested."
            )


def pytest_unconfigure(config):
    for note in config.stash.get(NOTES, []):
        print(note)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with s3_server.serving(tmp_path_factory.mktemp("s3")) as server:
        yield server
