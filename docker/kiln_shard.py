"""`pytest -p kiln_shard` runs this shard's tests alone."""

import os
import zlib

import pytest


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    shard, shards = int(os.environ["KILN_SHARD"]), int(os.environ["KILN_SHARDS"])
    # By name, because each shard may collect in another order.
    own = {item for item in items if zlib.crc32(item.nodeid.encode()) % shards == shard}
    config.hook.pytest_deselected(items=[item for item in items if item not in own])
    if items and not own:
        config.pluginmanager.register(_NothingLeft())
    items[:] = [item for item in items if item in own]


class _NothingLeft:
    """A shard whose tests all fell to the others has passed."""

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK
