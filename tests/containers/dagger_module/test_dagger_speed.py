"""The time of an unchanged call, beside an empty module's. Nothing else may run meanwhile.

The engine must have no custom certificates, which add seconds to the start of each container.
"""

import time
from statistics import median

import pytest
from calls import call, dagger, s3_access, settings
from demo import demo_project
from support import ROOT, commit, kiln, write

pytestmark = [pytest.mark.dagger, pytest.mark.proof, pytest.mark.alone]

EMPTY = {
    "dagger.json": '{"name": "empty", "engineVersion": "v0.21.8", "sdk": {"source": "python"}}',
    "pyproject.toml": """
        [project]
        name = "empty"
        version = "1"
        requires-python = ">=3.11"
        dependencies = ["dagger-io", "gql<4.1"]
        [build-system]
        requires = ["hatchling"]
        build-backend = "hatchling.build"
        [tool.uv.sources]
        dagger-io = {path = "sdk", editable = true}
        """,
    "src/empty/__init__.py": """
        from dagger import function, object_type

        @object_type
        class Empty:
            @function
            def cached(self) -> str:
                return ""

            @function(cache="never")
            def uncached(self) -> str:
                return ""
        """,
}


def test_an_unchanged_call_takes_little_more_than_an_empty_modules(s3, tmp_path):
    project, empty = demo_project(tmp_path / "project"), write(tmp_path / "empty", EMPTY)
    commit(empty, {})
    kiln("lock", cwd=project)
    build = ["build-cpu", "--source", project]
    without_service = [word for word in settings() if not word.startswith("--registry")]
    in_s3 = [f"--store={s3.new_url()}", *s3_access(s3, tmp_path)]
    calls = {
        "kiln, with a store in S3": lambda: call(*in_s3, *build),
        "kiln, with --registry": lambda: call(*build),
        "kiln": lambda: dagger("call", *without_service, *build, cwd=ROOT),
        "empty": lambda: dagger("call", "uncached", cwd=empty),
        "empty, from the cache": lambda: dagger("call", "cached", cwd=empty),
    }
    seconds = {name: [] for name in calls}
    for _ in range(6):
        for name, run in calls.items():
            started = time.monotonic()
            run()
            seconds[name].append(time.monotonic() - started)
    # The first round builds and installs.
    medians = {name: round(median(each[1:]), 2) for name, each in seconds.items()}
    print(medians)
    assert max(medians["kiln"], medians["kiln, with --registry"]) <= 1.5 * medians["empty"]
