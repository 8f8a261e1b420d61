import os

import pytest
from hypothesis import settings

from kiln.machine import engines

os.environ.update(
    DO_NOT_TRACK="1",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    DAGGER_NO_NAG="1",
    NO_COLOR="1",
)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

DAGGER_NOTE = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption("--require-dagger", action="store_true", help="fail without a Dagger engine")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    on_dagger = [item for item in items if item.get_closest_marker("dagger")]
    if not on_dagger:
        return
    if version := engines.find_dagger():
        config.stash[DAGGER_NOTE] = f"Dagger: {len(on_dagger)} tests were for engine {version}."
        return
    if config.getoption("--require-dagger"):
        pytest.exit(f"no Dagger engine answers. {engines.NO_DAGGER}", returncode=1)
    config.hook.pytest_deselected(items=on_dagger)
    items[:] = [item for item in items if item not in on_dagger]
    config.stash[DAGGER_NOTE] = (
        f"Dagger was NOT tested: no engine answers, so the {len(on_dagger)} tests of "
        "`make test-dagger` were not run. Only Bake was tested."
    )


def pytest_unconfigure(config):
    if note := config.stash.get(DAGGER_NOTE, None):
        print(note)
