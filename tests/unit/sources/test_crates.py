"""Crates are read from a Cargo.lock, and their mirror and conda's from the machine's settings."""

import pytest
from support import commit, python_project, write

from kiln.errors import InputError
from kiln.host.mirrors import host_settings
from kiln.plan.planner import Request, make_plan
from kiln.sources.crates import DEFAULT_REGISTRY
from kiln.stack.load import load
from kiln.stack.lock import Lock

STACK = """
name: rusty
variants: {cpu: {toolchain: debian-cpu}}
engine: {source: {path: .}, crates: rust/bindings/Cargo.toml}
"""
COMMIT = "c" * 40
PROJECT = python_project("motor", folder=".") | {
    "kiln.yaml": STACK,
    "rust/bindings/Cargo.toml": '[package]\nversion = "1.0.0"\n[dependencies]\nitoa = "1"\n',
}


def cargo_lock(name="itoa", source=DEFAULT_REGISTRY):
    own = '[[package]]\nname = "motor"\nversion = "1.0.0"\n'
    crate = f'name = "{name}"\nversion = "1.0.15+x"\nsource = "{source}"\nchecksum = "{"a" * 64}"'
    return f"{own}[[package]]\n{crate}\n"


def planned(folder, files):
    return make_plan(load(None, write(folder, files)), Lock(), Request("cpu"), {})


def crate_wants(plan):
    return [want.key for want in plan.unlocked if want.section == "crates"]


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_workspaces_lock_gives_a_layer_that_outlasts_edits(tmp_path, saved):
    first = planned(tmp_path, PROJECT | {"rust/Cargo.lock": saved(cargo_lock())})
    layer = first.steps["engine"].image.layers[-1]
    assert '{package = "itoa", version = "=1.0.15",' in layer.setup[0]
    assert "motor" not in layer.setup[0]
    assert not crate_wants(first)
    edited = planned(tmp_path, {"rust/bindings/src/lib.rs": "// new"})
    assert edited.steps["engine"].image.layers[-1] == layer
    assert edited.steps["engine"].key != first.steps["engine"].key


def test_a_crate_from_git_is_an_input_whose_commit_is_in_the_key(tmp_path):
    def engine(commit):
        lock = cargo_lock(source=f"git+https://me:secret@git.example/a?branch=b%2Fc#{commit}")
        return planned(tmp_path, PROJECT | {"rust/Cargo.lock": lock}).steps["engine"]

    (extra,) = (first := engine(COMMIT)).extras.values()
    assert (extra.source.pin, extra.source.crates) == (COMMIT, ("itoa 1.0.15+x",))
    assert "secret" not in str(extra.source)
    assert '"branch" = "b/c"' in first.image.layers[-1].setup[0]
    assert engine("d" * 40).inputs["inputs"] != first.inputs["inputs"]


def test_a_members_own_lock_gives_way_to_its_workspaces(tmp_path):
    files = {"rust/Cargo.toml": "[workspace]", "rust/bindings/Cargo.lock": cargo_lock("stale")}
    plan = planned(tmp_path, PROJECT | files | {"rust/Cargo.lock": cargo_lock()})
    assert '"itoa"' in plan.steps["engine"].image.layers[-1].setup[0]


def test_without_a_cargo_lock_only_other_dependencies_need_new_pins(tmp_path):
    manifest = "rust/bindings/Cargo.toml"
    commit(tmp_path, PROJECT | {".gitignore": "Cargo.lock", "rust/Cargo.lock": cargo_lock()})
    (first,) = crate_wants(planned(tmp_path, {}))
    assert crate_wants(planned(tmp_path, {manifest: PROJECT[manifest].replace("1.0", "2.0")})) == [
        first
    ]
    assert crate_wants(planned(tmp_path, {manifest: PROJECT[manifest] + 'ryu = "1"'})) != [first]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"rust/Cargo.lock": "<<<<<<< HEAD"}, "rust/Cargo.lock of path . cannot be read"),
        ({"rust/Cargo.lock": cargo_lock("a\\nEND\\n$(id)")}, "is no crate"),
        ({"rust/Cargo.lock": cargo_lock(source="sparse+https://own.example/")}, "network: true"),
        ({"rust/Cargo.lock": cargo_lock(source="git+https://git.example/a#1")}, "and a commit"),
        ({"rust/Cargo.lock": cargo_lock(source=f"git+ext::sh#{COMMIT}")}, "a git address"),
        ({"rust/bindings/Cargo.toml": "package.edition.workspace = true"}, "a Cargo workspace"),
        ({"rust/bindings/Cargo.toml": "package.workspace = '../../..'"}, "a Cargo workspace"),
        ({"rust/bindings/Cargo.toml": "dependencies.a.path = '../../../a'"}, "crate ../../../a"),
        ({"kiln.yaml": STACK.replace("rust/", "../")}, "not a path inside the source"),
        ({"kiln.yaml": STACK.replace("bindings/", "")}, "has no rust/Cargo.toml"),
    ],
)
def test_a_mistake_is_named(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        planned(tmp_path, PROJECT | files)


@pytest.mark.parametrize(
    "table", ["[source.ours]\nregistry", "[registries.ours]\nindex"], ids=["source", "registry"]
)
def test_the_mirrors_are_those_of_cargo_and_conda(tmp_path, monkeypatch, table):
    config = f'source.crates-io.replace-with = "ours"\n{table} = "sparse+https://m.example/"'
    write(tmp_path, {"config.toml": config, "condarc": "channel_alias: https://m.example/c/"})
    monkeypatch.setenv("CARGO_HOME", str(tmp_path))
    monkeypatch.setenv("CONDARC", str(tmp_path / "condarc"))
    env = host_settings().env
    assert env["KILN_CARGO_REGISTRY"] == "sparse+https://m.example/"
    assert env["KILN_CONDA_CHANNEL"] == "https://m.example/c/conda-forge"
