"""What a call adds to the Dagger engine. No other test may use the engine meanwhile."""

import json

import pytest
from calls import call, dagger
from large import BASE_SIZE, edit_python, large_project

pytestmark = [pytest.mark.dagger, pytest.mark.alone]


def engine_bytes():
    query = "{engine {localCache {entrySet {diskSpaceBytes}}}}"
    answer = json.loads(dagger("query", "--no-mod", input=query).stdout)
    return answer["engine"]["localCache"]["entrySet"]["diskSpaceBytes"]


def test_an_export_leaves_one_version_and_the_base_costs_the_engine_once(tmp_path):
    project, out = large_project(tmp_path / "project"), tmp_path / "wheels"

    def export(version):
        versioned = ["with-version", f"--version={version}", "wheels", "export", "--wipe"]
        call("build-cpu", "--source", project, *versioned, "--path", out)
        assert [wheel.name.split("-")[1] for wheel in out.glob("motor-*")] == [f"{version}+cpu"]

    def runs(number):
        command = ["image", "with-exec", "--args=python,-m,motor", "stdout"]
        assert (
            call("build-cpu", "--source", edit_python(project, number), *command) == f"{number} 0\n"
        )

    runs(0)
    export("1.0")
    before = engine_bytes()
    export("1.0")
    runs(1)
    assert engine_bytes() - before < 50e6 < BASE_SIZE
    export("2.0")
