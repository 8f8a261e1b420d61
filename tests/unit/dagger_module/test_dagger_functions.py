"""Loads the Dagger module as its SDK does, up to the point of asking an engine."""

import json
import re
import subprocess
import sys

import pytest
from support import ROOT

# In a process of its own, as the SDK keeps one module and its environment names it.
LOAD = """
import json, anyio, dagger
from dagger.mod.cli import load_module

async def unsent(self):
    return "unsent"

dagger.Module.id = unsent
module = load_module()
assert anyio.run(module._typedefs) == "unsent"
print(json.dumps({
    name: {
        key: {
            "doc": function.doc,
            "cache": function.cache_policy,
            "arguments": {
                each.name: [each.doc, each.is_optional] for each in function.parameters.values()
            },
        }
        for key, function in kind.functions.items()
    }
    for name, kind in module._objects.items()
}))
"""


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    env = {"DAGGER_MAIN_OBJECT": "Kiln", "DAGGER_MODULE": "kiln", "DO_NOT_TRACK": "1"}
    folder = tmp_path_factory.mktemp("module")
    return json.loads(subprocess.check_output([sys.executable, "-c", LOAD], env=env, cwd=folder))


def test_each_build_function_takes_the_same_arguments(objects):
    kiln = objects["Kiln"]
    expected = ["source", "stack", "gpu_archs", "platform", "secrets", "use"]
    for name in ("build_rocm", "build_cuda", "build_cpu"):
        assert list(kiln[name]["arguments"])[: len(expected)] == expected
        assert all(optional for _, optional in kiln[name]["arguments"].values())
        assert ["variant", *kiln[name]["arguments"]] == list(kiln["build"]["arguments"])


def test_every_released_function_and_argument_is_registered(objects):
    text = (ROOT / "tests/fixtures/released/dagger-functions.txt").read_text()
    released = re.findall(r"(?m)^(Kiln|Build)\.(\w+)\(self,? ?(.*)\)|^(Kiln)\(\*, (.*)\)", text)
    assert len(released) > 20
    for kind, name, listed, constructor, settings in released:
        arguments = objects[kind or constructor][name]["arguments"]
        assert set(re.findall(r"\w+", listed or settings)) <= arguments.keys()


def test_every_function_and_argument_has_help(objects):
    for functions in objects.values():
        for name, function in functions.items():
            assert function["doc"], name
            assert [key for key, (doc, _) in function["arguments"].items() if not doc] == []


def test_what_touches_a_store_or_a_registry_is_never_cached(objects):
    never = {n for each in objects.values() for n, f in each.items() if f["cache"] == "never"}
    assert {"wheels", "image", "publish", "stage", "lock", "promote", "reproduce"} <= never
