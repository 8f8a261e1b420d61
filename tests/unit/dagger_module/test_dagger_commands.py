"""The commands that a call suggests. Those of a toolchain are tested on an engine."""

import anyio
import pytest
from support import ROOT, write

from kiln.dagger_module.commands import Commands


def called_on(source, stack):
    commands = Commands()
    anyio.run(commands.learn, source, stack)
    return commands


def test_kilns_own_checkout_needs_no_module_and_no_source():
    said = called_on(ROOT, "debian").call("build-rocm", "--gpu-archs", "gfx90a;gfx942")
    assert said == "dagger call build-rocm --stack debian --gpu-archs 'gfx90a;gfx942'"


@pytest.mark.parametrize("config", [None, '{"name": "mine"}', "{", "[]", '{"toolchains": [1]}'])
def test_a_project_without_the_toolchain_needs_both(tmp_path, config):
    write(tmp_path, {"dagger.json": config} if config else {})
    said = called_on(tmp_path, "kiln.yaml").lock("--update", "torch")
    assert said == "dagger -m KILN call lock --source . --update torch export --path kiln.lock"
