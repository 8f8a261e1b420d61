"""Which files a folder has in a git checkout, and what is said of those that it lacks."""

import os
import random
import shutil
import subprocess

import anyio
import pytest
from checkouts import SOURCE_FILES, awkward_checkout, stack, track
from hypothesis import given
from hypothesis import strategies as st
from support import commit, git, python_project, write

from kiln import InputError, KilnError
from kiln.host.checkout import revision_of
from kiln.host.environment import host_fetcher
from kiln.lock import locked_plan
from kiln.plan.planner import Request, make_plan
from kiln.settings import Settings
from kiln.sources import tree
from kiln.sources.checkout import save_tracked
from kiln.stack.load import load
from kiln.stack.lock import Lock

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return awkward_checkout(tmp_path_factory.mktemp("original"))


@pytest.fixture
def checkout(original, tmp_path):
    return shutil.copytree(original, tmp_path / "project", symlinks=True)


def files(folder, *exclude, project=None):
    project = project or folder
    return set(tree.scan(folder, project, exclude, [project / "kiln.yaml"]).files)


def without_history(folder):
    """As in a Dagger module, where git cannot be asked."""
    for head in list(folder.glob("**/.git/**/HEAD")):
        head.unlink()


def write_lock(folder):
    loaded = load(None, folder)
    lock = Lock()
    while wants := make_plan(loaded, lock, Request("cpu"), {}).unlocked:
        for want in wants:
            lock.set(want, {"build==1": ["0" * 64]})
    lock.write(loaded.lock_file)


def start(folder, release=False):
    """Plan as a build does, and return what it said."""
    loaded, said = load(None, folder), []
    request = Request("cpu", revision=revision_of(loaded, None), release=release)
    anyio.run(locked_plan, loaded, request, host_fetcher(Settings()), said.append)
    return said


def test_daggers_lock_is_not_source(checkout, tmp_path):
    locks = {"dagger.lock": "[]", "inner/dagger.lock": "[]"}
    assert files(write(tmp_path / "plain", locks | {"a.c": ""})) == {"a.c"}
    assert files(write(checkout, locks)) == SOURCE_FILES
    git(checkout, "add", *locks)
    assert files(checkout) == SOURCE_FILES
    assert files(checkout, "!/dagger.lock") == {*SOURCE_FILES, "dagger.lock"}


@pytest.mark.parametrize("prepare", [str, without_history])
def test_git_says_which_files_a_source_has(checkout, prepare):
    prepare(checkout)
    assert files(checkout) == SOURCE_FILES
    assert files(checkout / "dist", project=checkout) == {"bundle.js"}
    assert files(checkout / "vendor/lib/models", project=checkout) == {"models.h", "new.h"}
    assert files(checkout / "vendor", "/lib/*", "!/lib/index") == {"lib/index/deep.inc"}
    (checkout / "table.inc").unlink()
    assert files(checkout, "/vendor", "!*.o") == {
        *(name for name in SOURCE_FILES - {"table.inc"} if not name.startswith("vendor")),
        "new/file.o",
    }


def test_taking_back_an_exclusion_lets_no_ignored_file_in(checkout):
    assert files(checkout, "/*", "!/new") == {"new/file.c"}
    assert files(checkout, "/*", "!/new", "!/new/*.o") == {"new/file.c", "new/file.o"}
    assert files(checkout, "/*", "!/other.inc") == {"other.inc"}


def test_an_ignored_folder_that_the_stack_names_is_source(checkout):
    write(checkout, {"models/a.inc": "", "models/.gitignore": "b", "models/b": ""})
    assert files(checkout / "models", project=checkout) == {"a.inc", ".gitignore"}


def test_the_users_own_ignore_file_counts_and_a_hooks_variables_do_not(
    checkout, tmp_path, monkeypatch
):
    write(tmp_path, {"config/git/ignore": "*.c"})
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(checkout / ".git/index"))
    monkeypatch.setenv("GIT_DIR", str(checkout / ".git"))
    assert files(checkout) == SOURCE_FILES - {"new/file.c"}


@pytest.mark.parametrize("seed", range(6))
def test_with_and_without_git_the_files_are_those_that_git_lists(tmp_path, seed):
    pick = random.Random(seed)
    folders = ["", "a/", "a/b/", "b/", "b/a/c/", "é [x]/", f"{'long' * 25}/"]
    leaves = ["x.o", "x.c", "keep", 'q"\\', "line\nbreak\r", os.fsdecode(b"\xff.o")]
    names = [folder + leaf for folder in folders for leaf in leaves]
    patterns = [
        "*.o",
        "!x.o",
        "a/",
        "/b",
        "!b/",
        "keep",
        "a/*",
        "!keep",
        "**/c",
        "b/**",
        "!*.c",
        "*",
    ]
    write(tmp_path, dict.fromkeys(names, ""))
    write(tmp_path, {f"{f}.gitignore": "\n".join(pick.sample(patterns, 3)) for f in folders[:4]})
    git(tmp_path, "init", "--quiet")
    git(tmp_path, "--literal-pathspecs", "add", "--force", *pick.sample(names, 12))
    git(tmp_path, "update-index", f"--index-version={2 + seed % 3}")
    listed = subprocess.check_output(
        ["git", "ls-files", "-zco", "--exclude-standard"], cwd=tmp_path
    )
    expected = set(os.fsdecode(listed).split("\0")[:-1])
    assert files(tmp_path) == expected
    without_history(tmp_path)
    assert files(tmp_path) == expected


@pytest.mark.parametrize("form", ["--split-index", "--index-version=4"])
def test_an_index_that_only_git_can_read_is_named_where_there_is_no_git(tmp_path, form):
    track(tmp_path, stack() | python_project("solo", folder=".") | {"long" * 40: ""})
    write_lock(tmp_path)
    git(tmp_path, "update-index", form)
    assert start(tmp_path) == []
    without_history(tmp_path)
    assert "a git index that cannot be read" in start(tmp_path)[0]


def test_a_copy_of_a_commit_keeps_its_ignored_files(checkout, tmp_path):
    tree.scan(checkout, checkout, (), ()).copy_to(copy := tmp_path / "copy")
    save_tracked(copy)
    write(copy, {"later.o": "", "later.c": ""})
    assert files(copy) == SOURCE_FILES | {"later.c"}
    write(tmp_path, {"outside": "", "copy/.kiln/tracked-files": "../outside"})
    assert "../outside" not in files(copy)


def test_an_empty_submodule_is_refused_unless_the_stack_does_without(checkout):
    write_lock(checkout)
    git(checkout / "vendor/lib", "submodule", "-q", "deinit", "index")
    refusal = r'"solo" has an empty submodule: vendor/lib/index\n.*git submodule update.*unchecked'
    with pytest.raises(InputError, match=refusal):
        start(checkout)
    for allowed in (
        stack(more="unchecked: [/vendor/lib/index]"),
        stack(more="submodules: []"),
        stack("{path: ., exclude: /vendor}"),
    ):
        assert start(write(checkout, allowed)) == []
    with pytest.raises(InputError, match="It is an empty submodule"):
        start(write(checkout, stack("{path: vendor/lib/index}")))


def test_a_pointer_and_a_sparse_checkout_are_refused_and_a_link_is_named(tmp_path):
    project = tmp_path / "project"
    track(project, stack() | python_project("solo", folder=".") | {"data/w.bin": POINTER})
    write_lock(project)
    with pytest.raises(InputError, match=r"LFS pointer .*: data/w.bin\n.*git lfs pull.*unchecked"):
        start(project)
    git(project, "sparse-checkout", "set", "solo")
    with pytest.raises(InputError, match=r"the sparse checkout leaves out: data/w\.bin"):
        start(project)

    write(project, stack(more="unchecked: [/data, /known]") | {".gitignore": "*.o", "a.o": ""})
    links = {"up": "../x", "back": "../project/solo", "root": "/etc/hosts", "ignored": "a.o"}
    fine = {"solo/here": "../pyproject.toml", "folder": "solo", "made": "later", "known": "/x"}
    for name, target in (links | fine).items():
        (project / name).symlink_to(target)
    assert start(project) == [
        'warning: the source of "solo" has a link to something outside it: back, ignored, root, up'
    ]


def test_outside_a_checkout_a_pointer_is_only_named(tmp_path):
    write_lock(write(tmp_path, stack() | python_project("solo", folder=".") | {"w": POINTER}))
    assert "LFS pointer" in start(tmp_path)[0]


@pytest.mark.parametrize("name", ["kiln.lock", "kiln.yaml", "a.patch", "made/a.c"])
def test_a_release_refuses_an_input_that_git_ignores(tmp_path, name):
    more = "patches: [a.patch]\n    inputs: {MADE: {source: {path: made}}}"
    write(tmp_path, stack("{path: solo}", more) | python_project("solo"))
    write_lock(write(tmp_path, {"a.patch": "", "made/a.c": ""}))
    commit(tmp_path, {".gitignore": name.partition("/")[0]})
    assert start(tmp_path) == []
    with pytest.raises(
        KilnError, match=rf"its commit, which does not hold .*{name.split('/')[-1]}"
    ):
        start(tmp_path, release=True)
    git(tmp_path, "add", "--force", name)
    commit(tmp_path, {})
    assert start(tmp_path, release=True) == []


def test_no_setting_hides_a_change_from_a_release(checkout):
    commit(checkout, {})
    git(checkout, "config", "submodule.vendor/lib.ignore", "all")
    git(checkout, "update-index", "--assume-unchanged", "table.inc", "pyproject.toml")
    write(checkout, {"table.inc": "2"})
    assert revision_of(load(None, checkout), None).changes == ("vendor/lib", "table.inc")


NAMES = st.sampled_from(["a", "b", "a/a", "a/b", "a/b/c", "d/e"])
FILES = st.dictionaries(NAMES, st.sampled_from(["one", "two", "program", "link", "verbatim"]))


def laid_out(folder):
    def facts(path):
        if path.is_symlink():
            return path.readlink()
        status = path.stat()
        return status.st_mode, path.is_file() and (status.st_mtime_ns, path.read_bytes())

    return {path.relative_to(folder): facts(path) for path in folder.rglob("*")}


def tree_of(folder, files):
    folder.mkdir()
    for name, kind in files.items():
        if not any(other.startswith(f"{name}/") for other in files):
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(".") if kind == "link" else path.write_text(
                kind.replace("program", "one")
            )
            if kind == "program":
                path.chmod(0o755)
    found = tree.scan(folder, folder, (), ())
    return found.with_placeholders([name for name in found.files if files[name] == "verbatim"])


@given(FILES, FILES)
def test_an_updated_copy_equals_a_new_one(tmp_path_factory, before, after):
    top = tmp_path_factory.mktemp("copies")
    tree_of(top / "before", before).copy_to(top / "updated")
    later = tree_of(top / "after", after)
    later.copy_to(top / "updated")
    later.copy_to(top / "new")
    assert laid_out(top / "updated") == laid_out(top / "new")


def test_a_copy_is_written_again_only_where_it_differs(tmp_path):
    found = tree_of(tmp_path / "source", dict.fromkeys(["same", "edited", "cut"], "one"))
    found.copy_to(copy := tmp_path / "copy")
    whole, dated = laid_out(copy), (copy / "cut").stat().st_mtime_ns
    os.link(copy / "same", tmp_path / "link")
    (copy / "edited").write_text("two")
    # As after a loss of power.
    (copy / "cut").write_text("")
    os.utime(copy / "cut", ns=(dated, dated))
    found.copy_to(copy)
    assert laid_out(copy) == whole
    assert (copy / "same").samefile(tmp_path / "link")
