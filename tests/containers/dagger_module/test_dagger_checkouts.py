"""`dagger call` sees the files that git names, and none of the history."""

import json
import subprocess

import pytest
from calls import call
from checkouts import awkward_checkout, fill, stack
from demo import one_step_project
from support import commit, git, kiln, kiln_json, write

from kiln.dagger_module.inputs import NOT_SOURCE
from kiln.host import engines

pytestmark = pytest.mark.dagger


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = awkward_checkout(tmp_path_factory.mktemp("checkout"), stack(toolchain="debian-cpu"))
    kiln("lock", cwd=folder)
    git(folder, "add", "kiln.lock")
    git(folder, "commit", "--quiet", "--message", "lock")
    return folder


def key(output):
    return next(step["key"] for step in output["steps"] if step["name"] == "solo")


def key_of_a_call(folder, *options):
    build = ["build-cpu", "--source", folder, "target", "--step", "solo"]
    return key(json.loads(call(*options, *build, "receipt", "contents")))


def test_a_call_has_the_keys_of_a_checkout_and_of_a_linked_worktree(checkout, tmp_path):
    expected = key(kiln_json("plan", "cpu", cwd=checkout))
    assert key_of_a_call(checkout) == expected

    git(checkout, "worktree", "add", "--quiet", linked := tmp_path / "linked")
    # The two indexes differ, so that the wrong one shows.
    git(fill(linked), "add", "--force", "other.inc")
    own = key(kiln_json("plan", "cpu", cwd=linked))
    assert key_of_a_call(linked, "--git-dir", checkout / ".git") == own != expected
    said = call("build-cpu", "--source", linked, "target", "--step", "none", "wheels", ok=False)
    assert '--git-dir "$(git rev-parse --git-common-dir)"' in said


def test_reproduce_starts_without_a_source():
    assert "Pass either --image or --receipt" in call("reproduce", ok=False)


def test_of_git_only_the_indexes_are_uploaded(checkout):
    query = (
        f"{{host {{directory(path: {json.dumps(str(checkout))}, exclude: {json.dumps(NOT_SOURCE)})"
    )
    command = [engines.dagger_cli(), "--silent", "query", "--no-mod"]
    answer = subprocess.check_output(
        command, input=query + '{glob(pattern: ".git/**")}}}', text=True
    )
    names = json.loads(answer)["host"]["directory"]["glob"]
    files = {name for name in names if (checkout / name).is_file()}
    assert {".git/index", ".git/modules/vendor/lib/modules/index/index"} < files
    assert {name.rpartition("/")[2] for name in files} == {"index", "exclude"}


def test_an_edited_tree_is_not_released_under_a_plain_version(tmp_path):
    kiln("lock", cwd=(project := one_step_project(tmp_path)))
    commit(project, {})
    write(project, {"solo/solo/__init__.py": "edited = True"})
    start = ["build-cpu", "--source", ".", "release", "--version", "1.2.3"]
    assert "solo/solo/__init__.py" in call(*start, "wheels", "entries", ok=False, cwd=project)
