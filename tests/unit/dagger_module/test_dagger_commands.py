"""The commands that a call suggests. Those of a toolchain are tested on an engine."""

import anyio
import dagger
import pytest
from support import ROOT, write

from kiln.dagger_module.hints import CallHints, reporting
from kiln.dagger_module.inputs import SOURCE
from kiln.errors import hints
from kiln.report import failure
from kiln.stack.document import shown


def called_on(source, stack):
    commands = CallHints()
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


def test_a_call_words_an_error_s_next_step_and_leaves_its_cause_alone(tmp_path):
    write(tmp_path, {"engine.log": "error: source/a.c says to run `kiln lock`\n"})
    with pytest.raises(dagger.DaggerError) as raised, reporting():
        raise failure.explain('"engine"', tmp_path / "engine.log")
    assert "error: source/a.c says to run `kiln lock`" in str(raised.value)
    assert str(raised.value).endswith("end the same call with: log --step engine")
    assert hints().full_log(tmp_path) == f"The full log is {tmp_path}"


def test_a_call_names_files_from_the_top_of_its_source():
    with reporting():
        assert shown(SOURCE / "source" / "kiln.yaml") == "source/kiln.yaml"
