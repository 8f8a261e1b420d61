"""No edit passes for its commit: with git, and with only the index, as in a Dagger module."""

import hashlib
import os
import shutil
import textwrap

import anyio
import pytest
from checkouts import add_submodule, stack, track, update_submodules
from support import commit, git, python_project, write

from kiln import KilnError
from kiln.dagger_module.checkouts import as_git_writes_it
from kiln.dagger_module.inputs import LARGE
from kiln.host.checkout import revision_of
from kiln.plan.changes import with_changes, without_history
from kiln.plan.planner import Request, make_plan
from kiln.sources.git import HostGit
from kiln.sources.kinds import GitSource
from kiln.stack.load import load
from kiln.stack.lock import Lock

LONG_AGO = (10**9, 10**9)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("original")
    track(root / "lib", {"lib.c": "1"})
    project = write(root / "project", python_project("solo", folder=".") | {"kernel.c": "1"})
    (project / "link").symlink_to("kernel.c")
    own = stack("{path: ., exclude: '!made.h'}")
    commit(project, own | {".gitignore": "*.h\n"})
    add_submodule(project, "../lib", "lib")
    commit(project, {})
    return project


@pytest.fixture
def project(original, tmp_path):
    return shutil.copytree(original, tmp_path / "project", symlinks=True)


def same_size_and_time(project):
    git(project, "config", "core.trustctime", "false")
    os.utime(project / "kernel.c", LONG_AGO)
    git(project, "update-index", "--refresh")
    (project / "kernel.c").write_text("2")
    os.utime(project / "kernel.c", LONG_AGO)


def mode_only(project):
    git(project, "config", "core.fileMode", "false")
    (project / "kernel.c").chmod(0o755)


def hidden(flag, name, edit):
    def apply(project):
        git((project / name).parent, "update-index", flag, (project / name).name)
        edit(project / name)

    return apply


def append(path):
    path.write_text(path.read_text() + "\n# more\n")


def relink(path):
    path.unlink()
    path.symlink_to("pyproject.toml")


EDITS = {
    "content": lambda project: append(project / "kernel.c"),
    "staged": lambda project: (append(project / "kernel.c"), git(project, "add", "kernel.c")),
    "same size and time": same_size_and_time,
    "mode only": mode_only,
    "skipped": hidden("--skip-worktree", "kernel.c", append),
    "assumed and deleted": hidden("--assume-unchanged", "kernel.c", os.unlink),
    "assumed link": hidden("--assume-unchanged", "link", relink),
    "assumed stack": hidden("--assume-unchanged", "kiln.yaml", append),
    "assumed in a submodule": hidden("--assume-unchanged", "lib/lib.c", append),
    "untracked": lambda project: write(project, {"new.c": ""}),
    "untracked in a submodule": lambda project: write(project, {"lib/new.c": ""}),
    "ignored and seen": lambda project: write(project, {"made.h": ""}),
}


def changes(project, version=None, uses=(), release=False):
    loaded = load(None, project, uses)
    request = Request("cpu", revision=revision_of(loaded, version), release=release)
    return with_changes(loaded, make_plan(loaded, Lock(), request, {})).revision.changes


def lose_history(project):
    for head in list(project.glob(".git/**/HEAD")):
        head.unlink()


@pytest.mark.parametrize("has_git", [True, False])
@pytest.mark.parametrize("edit", [None, *EDITS])
def test_an_edit_is_a_change_whatever_hides_it(project, edit, has_git):
    if edit:
        EDITS[edit](project)
    if not has_git:
        lose_history(project)
    assert bool(changes(project, "1.2.3")) == bool(edit)
    if edit:
        with pytest.raises(KilnError, match=r"needs a clean tree|built from its commit"):
            changes(project, "1.2.3", release=True)


@pytest.mark.parametrize("key", ["files", "early_files"])
def test_a_late_edit_to_a_file_that_the_image_copies_is_a_change(project, key):
    own = stack("{path: ., exclude: apt.key}")["kiln.yaml"]
    runtime = f"\nruntime: {{{key}: {{/etc/apt.key: apt.key}}}}\n"
    commit(project, {"kiln.yaml": textwrap.dedent(own) + runtime, "apt.key": "1"})
    loaded = load(None, project)
    request = Request("cpu", revision=revision_of(loaded, None))
    append(project / "apt.key")
    plan = with_changes(loaded, make_plan(loaded, Lock(), request, {}))
    assert plan.revision.changes == ("apt.key",)


def test_an_edit_after_git_was_asked_is_a_change(project):
    loaded = load(None, project)
    request = Request("cpu", revision=revision_of(loaded, None))
    append(project / "kernel.c")
    plan = with_changes(loaded, make_plan(loaded, Lock(), request, {}))
    assert plan.revision.changes == ("kernel.c",)
    assert plan.resolved_stack.checkouts["project"].dirty


def test_a_source_from_another_folder_must_be_a_clean_checkout(project, tmp_path):
    other = write(tmp_path / "other", python_project("solo", folder="."))
    uses = [f"solo=path:{other}"]
    assert "../other/pyproject.toml" in changes(project, uses=uses)
    commit(other, {})
    assert changes(project, uses=uses) == ()
    append(other / "pyproject.toml")
    assert changes(project, uses=uses) == ("pyproject.toml",)


def test_what_git_converts_or_a_call_leaves_out_is_no_change(project, tmp_path):
    weights = b"weights"
    pointer = "version https://git-lfs.github.com/spec/v1\n"
    pointer += f"oid sha256:{hashlib.sha256(weights).hexdigest()}\nsize {len(weights)}\n"
    attributes = "*.bat text eol=crlf\nid.c ident\n"
    commit(project, {".gitattributes": attributes, "a.bat": "a\nb\n", "id.c": "$Id$\n"})
    git(tmp_path, "clone", "--quiet", project, clone := tmp_path / "clone")
    assert (clone / "a.bat").read_bytes() == b"a\r\nb\r\n"
    assert changes(clone) == ()
    track(clone, {"w.bin": pointer, "dist/a.whl": ""})
    (clone / "w.bin").write_bytes(weights)
    (clone / "dist/a.whl").unlink()
    lose_history(clone)
    assert without_history(clone, (), LARGE, is_described=False) == []


@pytest.mark.parametrize("wanted", [None, (), ("third",), ("third/l*",)])
def test_the_dagger_engines_checkout_becomes_the_hosts(tmp_path, monkeypatch, wanted):
    settings = write(tmp_path, {"config": '[protocol "file"]\nallow = always\n'}) / "config"
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(settings))
    track(tmp_path / "deep", {"deep.c": ""})
    track(tmp_path / "lib", {"lib.c": ""})
    add_submodule(tmp_path / "lib", "../deep", "deep")
    commit(tmp_path / "lib", {})
    track(top := tmp_path / "top", {"top.c": ""})
    add_submodule(top, "../lib", "third/lib")
    add_submodule(top, "../deep", "other")
    source = GitSource("top", str(top), commit(top, {}), wanted)
    anyio.run(HostGit().checkout, source, tmp_path / "host")
    # As the engine does it.
    git(tmp_path, "clone", "--quiet", top, engine := tmp_path / "engine")
    update_submodules(engine)
    shutil.rmtree(engine / ".git")
    as_git_writes_it(engine, wanted)

    def listing(folder):
        return {path.relative_to(folder): path.lstat().st_mode for path in folder.rglob("*")}

    assert listing(engine) == listing(tmp_path / "host")
