"""The version from git, and what is written into a wheel."""

import re
import subprocess
import zipfile

import pytest
from installer.sources import WheelFile
from packaging.version import Version
from support import commit, git, kiln, kiln_json, make_wheel, write

from kiln.errors import InputError
from kiln.host.checkout import revision_of
from kiln.plan.planner import Request, make_plan
from kiln.plan.revision import Revision
from kiln.plan.steps import VERSION
from kiln.stack.load import load
from kiln.stack.lock import Lock
from kiln.wheels import metadata
from kiln.wheels.metadata import read, version_disagreement, versions_of
from kiln.wheels.stamp import Stamp, stamp, version_placeholder


@pytest.mark.parametrize(
    ("described", "version"),
    [
        ("v1.2.3", "1.2.3"),
        ("v1.2.3-0-gabc1234-dirty", "1.2.3"),
        ("v1.2.9-5-gabc1234", "1.2.10.dev5"),
        ("1.2rc1-2-g1234567", "1.2rc2.dev2"),
        ("v1.2.post1-1-gabc", "1.2.post2.dev1"),
        ("v1.2.dev3-2-gabc", "1.2.dev5"),
    ],
)
def test_a_commit_sorts_after_its_tag(described, version):
    assert Revision.parse(described).version == version
    assert Version(version) >= Version(described.partition("-")[0])


@pytest.mark.parametrize("text", ["", "abc1234", "1.0+mine", "1.0; rm"])
def test_other_text_is_no_version(text):
    with pytest.raises(InputError, match="is not a public version"):
        Revision.parse(text)


def test_git_gives_the_version_the_commit_and_the_changes(project):
    def now(given=None):
        return revision_of(load(None, project), given)

    assert now() == Revision()
    first = commit(project, {})
    assert now() == Revision(None, first, ())
    git(project, "tag", "v0.3.0")
    second = commit(project, {"notes": "1"})
    git(project, "tag", "v1-nightly")
    write(project, {"out/.kiln-output": "receipt.json\n", "out/receipt.json": ""})
    assert now() == Revision("0.3.1.dev1", second, ())
    write(project, {"notes": "2", "engine/new.py": ""})
    assert now("7") == Revision("7", second, ("notes", "engine/new.py"))


def test_a_tag_that_git_shows_by_another_name_counts(project):
    commit(project, {})
    git(project, "tag", "--annotate", "--message=one", "release-one")
    git(project, "tag", "v1.0", "release-one")
    assert revision_of(load(None, project), None).version == "1.0"


def history(folder, *moves):
    """A move is a branch and the tags of a new commit on it. + annotates, and < merges."""
    commit(folder, {})
    for branch, *tags in map(str.split, moves):
        is_new = not git(folder, "branch", "--list", branch)
        git(folder, "checkout", "--quiet", *(["-b"] if is_new else []), branch)
        merged = [tag[1:] for tag in tags if tag[0] == "<"]
        how = ["merge", "--no-ff", *merged] if merged else ["commit", "--allow-empty"]
        git(folder, *how, "--quiet", "--message", f"{branch} {tags}")
        for tag in (tag for tag in tags if tag[0] != "<"):
            git(folder, "tag", *(["--message=x"] if tag[0] == "+" else []), tag.lstrip("+"))
    return revision_of(load(None, folder), None).version


@pytest.mark.parametrize(
    ("moves", "version"),
    [
        (["main +v1.7.0rc1 v1.7.0"], "1.7.0"),
        (["main v1.6.1.post1 +v1.6.1"], "1.6.1.post1"),
        (["main +v1.7.0rc1 v1.7.0", "main"], "1.7.1.dev1"),
        (["main v1.5.9", "main v1.5.10"], "1.5.10"),
        (["main v2020.1", "main v1.0.0", "main"], "1.0.1.dev1"),
        (["main v1.1.0rc2", "release v1.1.0", "main", "main"], "1.1.1.dev2"),
        (["main v1.1.0", "release v1.1.1", "release v1.1.2", "main"], "1.1.3.dev1"),
        (["main v1.0.0", "old", "main v2.0.0", "old"], "1.0.1.dev2"),
        (["main v1.0.0", "old", "main v2.0.0", "old v1.0.1", "main <old"], "2.0.1.dev3"),
    ],
)
def test_the_version_in_each_shape_of_history(project, moves, version):
    assert history(project, *moves) == version


def test_a_later_tag_leaves_an_earlier_commits_version_alone(project):
    history(project, "main v1.0.0", "main", "main v1.0.1")
    git(project, "checkout", "--quiet", "HEAD~")
    assert revision_of(load(None, project), None).version == "1.0.1.dev1"


def test_a_shallow_clone_is_not_released_under_a_fall_back(project, tmp_path_factory):
    scm = '[build-system]\nrequires = ["setuptools-scm"]\n[project]\ndynamic = ["version"]\n'
    history(write(project, {"engine/pyproject.toml": scm}), "main v1.0", "main")
    clone = tmp_path_factory.mktemp("shallow")
    git(clone, "clone", "--quiet", "--depth=1", f"file://{project}", ".")
    message = kiln("build", "cpu", "--release", cwd=clone, code=1).stderr
    assert "the checkout is shallow" in message
    assert "--version" in message
    assert "the checkout is shallow" in kiln("plan", "cpu", cwd=clone).stderr
    assert "shallow" not in kiln("plan", "cpu", "--version", "1.1", cwd=clone).stderr


def test_another_users_checkout_is_named_with_the_command_that_trusts_it(
    project, tmp_path_factory, monkeypatch
):
    history(project, "main v1.0")
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path_factory.mktemp("home") / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    refusal = kiln("build", "cpu", "--release", cwd=project, code=1).stderr
    assert f"git does not read {project}, which another user owns" in refusal
    assert "another user" not in kiln("plan", "cpu", "--version", "1.1", cwd=project).stderr
    warning = kiln("plan", "cpu", cwd=project).stderr
    subprocess.run(re.search("run `(.*)`", warning)[1], shell=True, check=True)
    assert "another user" not in kiln("plan", "cpu", cwd=project).stderr
    assert revision_of(load(None, project), None).version == "1.0"


def test_a_stated_version_that_the_metadata_contradicts(tmp_path):
    def said(code):
        files = {"motor/_version.py": code, "copied/__init__.py": "__version__ = '9'"}
        return version_disagreement(
            make_wheel(tmp_path / "motor-1.1.dev2+cpu-py3-none-any.whl", files)
        )

    assert said('__version__ = "1.0"').endswith("but motor/_version.py has __version__ 1.0")
    assert said("__version__ = version = '1.1.dev2'") is None


def test_a_release_refuses_a_dirty_tree_and_one_without_git(project):
    assert "not in a git checkout" in kiln("build", "cpu", "--release", cwd=project, code=1).stderr
    commit(project, {})
    write(project, {"alpha/alpha.c": ""})
    message = kiln("build", "cpu", "--release", cwd=project, code=1).stderr
    assert "needs a clean tree, but alpha/alpha.c changed" in message


def test_a_version_changes_the_engines_key_alone(project):
    def keys(*options):
        return {
            s["name"]: s["key"] for s in kiln_json("plan", "cpu", *options, cwd=project)["steps"]
        }

    before, after = keys(), keys("--version", "2")
    assert {name for name in before if before[name] != after[name]} == {"engine", "runtime"}


def test_only_a_build_that_works_out_its_version_is_told_it(project):
    def engine():
        request = Request("cpu", revision=Revision("2"))
        return make_plan(load(None, project), Lock(), request, {}).steps["engine"]

    assert "KILN_VERSION" not in engine().raw.env
    write(project, {"engine/pyproject.toml": '[project]\ndynamic = ["version"]\n'})
    told = [step.raw.env["KILN_VERSION"] for step in (engine(), engine().reading([VERSION]))]
    assert told == [version_placeholder("2"), "2"]


def stamped(folder, name, requires=(), pinned=(), *, engine=False, local="cu130", code=""):
    files = {"tool.py": code, f"{name}.data/scripts/tool": "#!python"}
    wheel = make_wheel(folder / f"raw/{name}-py3-none-any.whl", files, requires)
    spec = Stamp(engine, "3.1" if engine else None, local, "x86_64", ())
    return stamp(wheel, [], spec, "0a1b2c3d4e", versions_of(map(read, pinned)), (), folder, print)


def test_a_base_wheels_version_has_its_variant_and_key(tmp_path):
    wheel = stamped(tmp_path, "torch-2.9+git1")
    version = metadata.read(wheel).version
    assert str(version) == "2.9+git1.cu130.k0a1b2c3d"
    assert wheel.name == f"torch-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        listed = {row[0] for row, _, _ in WheelFile(archive).get_contents()}
        assert listed == set(archive.namelist())
        assert archive.read(f"torch-{version}.data/scripts/tool") == b"#!python"


@pytest.mark.parametrize(("local", "version"), [("cu130", "3.1+cu130"), ("", "3.1")])
def test_the_engine_requires_exactly_its_base_wheels(tmp_path, local, version):
    base = [stamped(tmp_path, name) for name in ("torch-2.9", "amd_aiter-1")]
    torch, aiter = (metadata.read(each).version for each in base)
    if not local:
        torch, aiter = torch.public, aiter.public
    requires = ["numpy>=2", "Torch>=2; extra == 'gpu'"]
    engine = metadata.read(stamped(tmp_path, "motor-0", requires, base, engine=True, local=local))
    assert str(engine.version) == version
    assert engine.requires == [
        "numpy>=2",
        f'torch=={torch}; extra == "gpu"',
        f"amd-aiter=={aiter}",
        f"torch=={torch}",
    ]


def test_the_rest_of_the_metadata_stays_as_it_was():
    text = "Name: a\nVersion: 1\nLicense: one\n  Version: two\nRequires-Dist: b\n\nVersion: body\n"
    changed = metadata.with_fields(text, {"Version": ["2"], "Requires-Dist": ["c", "d"]})
    assert changed.decode() == text.replace("1", "2").replace(" b\n", " c\nRequires-Dist: d\n")
