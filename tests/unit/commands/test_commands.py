"""What holds for every command: where its options come from, and what it imports."""

import inspect
import subprocess
import sys
from dataclasses import fields

import pytest
import typer.main
from fake_builder import Project
from support import kiln as run_kiln

import kiln
from kiln.cli import app
from kiln.commands.options import BuildOptions, PlanOptions, option_of

HEAVY = {"boto3", "dagger", "docker", "httpx", "pydantic", "rich"}
# Runs the command line, and then prints the libraries that it has imported.
IMPORTS = """
import atexit, sys
atexit.register(lambda: print("imported:", *sys.modules))
from kiln.cli import main
main()
"""


def heavy_imports(*arguments, cwd):
    said = subprocess.check_output([sys.executable, "-c", IMPORTS, *arguments], cwd=cwd, text=True)
    return HEAVY & set(said.rpartition("imported:")[2].split())


@pytest.mark.parametrize(
    ("command", "function", "kind"),
    [("build", "run_build", BuildOptions), ("plan", "plan_build", PlanOptions)],
)
def test_each_option_is_a_flag_with_its_help_and_a_keyword(command, function, kind):
    flags = {each.name: each for each in typer.main.get_command(app).commands[command].params}
    for field in fields(kind):
        assert flags[field.name].help.startswith(option_of(field.type).help)
    keywords = inspect.signature(getattr(kiln, function)).parameters
    assert list(keywords) == ["stack", *(field.name for field in fields(kind))]


def test_the_api_refuses_a_keyword_that_is_no_option_of_the_command(project):
    with pytest.raises(TypeError, match="push"):
        kiln.plan_build(stack=kiln.load_stack(source=project), push="r.example/a")


def test_a_command_reads_only_the_variables_of_its_own_options(project):
    env = {"KILN_SCCACHE": "/no/bucket", "KILN_LAYER_CACHE": "Bad/Name"}
    assert "first build" in run_kiln("plan", "cpu", cwd=project, env=env).stdout
    assert "not an S3 address" in run_kiln("build", "cpu", cwd=project, env=env, code=2).stderr


def test_quick_commands_import_no_library_that_they_do_not_use(tmp_path):
    project = Project.of(tmp_path, {"a": []})
    project.stack["variants"]["cpu"]["toolchain"] |= {"extends": "debian-cpu", "python": None}
    project.plan()
    project.build(plan=kiln.plan_build(kiln.load_stack(source=tmp_path), target="wheels").plan)
    warm = ["cpu", "--target=wheels", "--store=store"]
    assert heavy_imports("--help", cwd=tmp_path) == set()
    assert heavy_imports("plan", *warm, cwd=tmp_path) == {"pydantic"}
    built = heavy_imports("build", *warm, "--builder=bake", cwd=tmp_path)
    assert built == {"pydantic"}


def test_the_dagger_module_starts_without_the_rest_of_kiln():
    code = "import sys, kiln.dagger_module; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    packages = {name.split(".")[1] for name in loaded if name.startswith("kiln.")}
    assert packages == {"commands", "dagger_module", "errors", "masking", "resources", "tasks"}
    assert "pydantic" not in loaded
