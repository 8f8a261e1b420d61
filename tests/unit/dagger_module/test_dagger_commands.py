"""The commands that a call suggests, and the settings that it reads. An engine runs them too."""

import json
import re

import anyio
import dagger
import gql
import pytest
from dagger._exceptions import QueryErrorValue
from support import ROOT, write

from kiln.dagger_module import checkouts, settings
from kiln.dagger_module.hints import CallHints, as_typed, reporting
from kiln.dagger_module.inputs import SOURCE
from kiln.dagger_module.main import Kiln
from kiln.errors import Hints, InputError, ServiceError, hints
from kiln.release.channel import require_tag
from kiln.report import failure
from kiln.stack.document import shown


def called_in(project, given=None, defaults=None, **fields):
    async def address():
        return "example.test/kiln@v1"

    commands = CallHints(**fields)
    installed = anyio.run(commands.locate, project, "kiln", address)
    commands.repeat(given or {}, (defaults or {}) | installed)
    return commands


def test_kilns_own_checkout_needs_no_module():
    said = called_in(ROOT, stack="debian").call("build-rocm", "--gpu-archs", "gfx90a;gfx942")
    assert said == "dagger call build-rocm --stack debian --gpu-archs 'gfx90a;gfx942'"


@pytest.mark.parametrize(
    ("files", "start"),
    [
        ({}, "dagger -m example.test/kiln@v1 call"),
        ({"dagger.json": '{"name": "mine"}'}, "dagger -m example.test/kiln@v1 call"),
        ({"dagger.json": "{", "dagger.toml": "["}, "dagger -m example.test/kiln@v1 call"),
        ({"dagger.json": '{"toolchains": [1]}'}, "dagger -m example.test/kiln@v1 call"),
        ({"dagger.toml": "modules = {kiln = 1}"}, "dagger -m example.test/kiln@v1 call"),
        ({"dagger.json": '{"toolchains": [{"name": "kiln"}]}'}, "dagger call kiln"),
        ({"dagger.toml": '[modules.kiln]\nsource = "x"'}, "dagger call kiln"),
        ({"dagger.toml": "[modules.kiln]\nentrypoint = true"}, "dagger call"),
    ],
)
def test_a_command_starts_as_the_project_reaches_the_module(tmp_path, files, start):
    said = called_in(write(tmp_path, files)).lock("torch")
    assert said == f"{start} lock --update torch export --path kiln.lock"


def test_a_command_repeats_the_arguments_that_the_project_does_not_give(tmp_path):
    write(tmp_path, {"dagger.toml": '[modules.kiln.settings]\nimageStore = "a.test/cache"'})
    given = {
        "--image-store": "a.test/cache",
        "--registry": "tcp://localhost:5000",
        "--store": "s3://b/pr?region=a&anonymous",
        "--git-dir": None,
        "--ca-bundle": None,
    }
    defaults = {"REGISTRY": "tcp://127.0.0.1:5000", "STORE": "s3://b/main"}
    commands = called_in(tmp_path, given, defaults)
    assert commands.completed(commands.call("plan")) == (
        "dagger call kiln --store 's3://b/pr?region=a&anonymous' "
        '--git-dir "$(git rev-parse --git-common-dir)" plan\n'
        "  Add your --ca-bundle, which a module cannot spell."
    )
    assert commands.completed("no command") == "no command"


def test_a_call_spells_every_hint_that_names_the_command_line():
    inherited = [name for name in vars(Hints) if name not in vars(CallHints) and name[0] != "_"]
    assert inherited == []


def test_a_call_words_an_error_s_next_step_and_leaves_its_cause_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("kiln.dagger_module.hints.CALL.build", ["build-cpu"])
    write(tmp_path, {"engine.log": "error: source/a.c says to run `kiln lock`\n"})
    with pytest.raises(dagger.DaggerError) as raised, reporting():
        raise failure.explain('"engine"', tmp_path / "engine.log")
    assert "error: source/a.c says to run `kiln lock`" in str(raised.value)
    assert str(raised.value).endswith("dagger call build-cpu log --step engine")
    assert hints().full_log(tmp_path) == f"The full log is {tmp_path}"


def test_a_call_does_not_say_that_a_commit_has_no_tag():
    with pytest.raises(dagger.DaggerError, match=r"(?s)cannot read the tags.*--tag v1\.2 "):  # noqa: SIM117
        with reporting():
            require_tag([], ["1.2"], "a" * 40)


def test_a_call_names_files_from_the_top_of_its_source():
    with reporting():
        assert shown(SOURCE / "source" / "kiln.yaml") == "source/kiln.yaml"
    said = as_typed(f"{SOURCE}/source/a in {SOURCE}, not /else{SOURCE}/b or {SOURCE}s/c")
    assert said == f"source/a in the project's folder, not /else{SOURCE}/b or {SOURCE}s/c"


@pytest.mark.parametrize(
    ("said", "kind", "advice"),
    [
        ("git error: exit status 128", ServiceError, "the engine can reach git.example.test,"),
        ('repository does not contain ref "x"', InputError, "Check the URL and the ref"),
    ],
)
def test_a_git_error_names_the_host_that_may_be_out_of_reach(said, kind, advice):
    error = dagger.QueryError([QueryErrorValue(said)], gql.gql("{git}"))

    async def fetch():
        with checkouts._git_errors("https://git.example.test/a/b.git", 5):
            raise error

    with pytest.raises(kind, match=re.escape(advice)):
        anyio.run(fetch)


def test_settings_come_from_the_engine_and_from_the_command_line_s_names(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {"HTTPS_PROXY": "http://e:1", "UV_INDEX_URL": "http://e/i"})
    write(tmp_path, {"custom/own.crt": "own", "bundle": "all"})
    monkeypatch.setattr(settings, "_CUSTOM_CA", tmp_path / "custom")
    monkeypatch.setattr(settings, "_SYSTEM_CA", tmp_path / "bundle")
    lines = [
        "export PIP_INDEX_URL='http://mine/i#x' # ours",
        "KILN_DEBIAN_MIRROR=http://mine/debian",
        "KILN_INDEX_AMD=$AMD",
        "KILN_CA_BUNDLE=/ca.pem",
        "APP_TOKEN=it's",
        "OTHER=1",
    ]
    dotenv = settings.read_dotenv(write(tmp_path, {".env": "\n".join(lines)}) / ".env")
    found = anyio.run(settings.read_settings, Kiln()._inputs(None, "kiln.yaml"), dotenv)
    assert found.ca_bundle == "all"
    assert found.env == {
        "https_proxy": "http://e:1",
        "PIP_INDEX_URL": "http://mine/i#x",
        "KILN_DEBIAN_MIRROR": "http://mine/debian",
    }
    unread, unexpanded = settings.dotenv_warnings(dotenv)
    assert unread == "Dagger ignores KILN_CA_BUNDLE in .env. Write it as KILN_CABUNDLE"
    assert unexpanded.startswith("KILN_INDEX_AMD in .env names a variable")
    assert "http" not in json.dumps([unread, unexpanded])
