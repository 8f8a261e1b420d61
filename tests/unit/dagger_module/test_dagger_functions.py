"""Loads the Dagger module as its SDK does, up to the point of asking an engine."""

import json
import re
import subprocess
import sys

import pytest
from support import ROOT

from kiln.dagger_module import shortcut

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
            "returns": getattr(function.return_type, "__name__", ""),
            "arguments": {
                each.name: [each.doc, each.is_optional] for each in function.parameters.values()
            },
        }
        for key, function in kind.functions.items()
    }
    for name, kind in module._objects.items()
}))
"""
BOTH_WAYS = """
import json, sys, anyio
from dagger.mod.cli import load_module

async def main(chain, deferred, state={}):
    for kind, name, arguments in chain:
        state = await module.get_result(kind, state, name, arguments)
    return [await module.get_result("Build", each, "base", {}) for each in (state, deferred)]

module = load_module()
print(json.dumps(anyio.run(main, *map(json.loads, sys.argv[1:]))))
"""


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    env = {"DAGGER_MAIN_OBJECT": "Kiln", "DAGGER_MODULE": "kiln", "DO_NOT_TRACK": "1"}
    folder = tmp_path_factory.mktemp("module")
    return json.loads(subprocess.check_output([sys.executable, "-c", LOAD], env=env, cwd=folder))


def test_each_build_function_takes_the_same_arguments(objects):
    kiln = objects["Kiln"]
    expected = ["source", "stack", "gpu_archs", "platform", "secrets", "use", "build_args"]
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


def test_the_shortcut_answers_just_the_functions_that_return_a_build(objects):
    for kind, names in shortcut.GATHERING.items():
        returning = {n for n, f in objects[kind].items() if f["returns"] in ("Kiln", "Build")}
        assert names == returning


def test_deferred_functions_give_the_state_that_the_sdk_would(tmp_path):
    chain = [
        ["Kiln", "", {"store": "s3://a/b", "read_store": None}],
        ["Kiln", "build_rocm", {"stack": "debian", "gpu_archs": "gfx942", "use": ["a=ref:b"]}],
        ["Build", "with_version", {"version": "1.2"}],
    ]
    state = None
    for kind, name, arguments in chain:
        listed = [{"name": key, "value": json.dumps(value)} for key, value in arguments.items()]
        asked = {"parentName": kind, "name": name, "parent": json.dumps(state), "inputArgs": listed}
        state = shortcut.deferred(asked)
    assert shortcut.deferred(asked | {"name": "wheels"}) is None
    assert shortcut.deferred(asked | {"parentName": "", "name": ""}) is None

    env = {"DAGGER_MAIN_OBJECT": "Kiln", "DAGGER_MODULE": "kiln", "DO_NOT_TRACK": "1"}
    command = [sys.executable, "-c", BOTH_WAYS, json.dumps(chain), json.dumps(state)]
    stepwise, at_once = json.loads(subprocess.check_output(command, env=env, cwd=tmp_path))
    assert at_once == stepwise
    assert (at_once["variant"], at_once["described"], at_once["stop"]) == ("rocm", "1.2", "base")
    assert at_once["inputs"]["caches"]["store"] == "s3://a/b"
