"""Locks and receipts outlive the kiln that wrote them."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import anyio
import pytest
import yaml
from fake_builder import Project
from servers import git_server
from support import ROOT, commit, git, kiln, make_wheel, write

from kiln import resources
from kiln.errors import InputError
from kiln.execute.output import make_receipt
from kiln.execute.results import Results
from kiln.files import sha256_file
from kiln.host import kiln_source
from kiln.plan.planner import Request, all_queries, make_plan
from kiln.receipt import KilnRevision, current_revision, hash_checkout
from kiln.stack.load import load
from kiln.stack.lock import Lock, read_locks

RELEASED = ROOT / "tests/fixtures/released"
OVERRIDES = {"docker.io/library/debian:13-slim": f"localhost/debian@sha256:{'0' * 64}"}


@pytest.mark.parametrize("stack", ["debian", "release", "vllm"])
def test_a_released_lock_pins_all_of_a_shipped_stack_but_what_the_changelog_names(stack):
    """The release asked these questions. For `release` and `vllm`, the answers are made up."""
    loaded = load(stack, RELEASED / "shipped")
    # A user's lock leans on the one that ships with the stack `debian`.
    locks = [Lock.read(loaded.lock_file)]
    locks += [Lock.read(resources.STACKS / "debian.lock")] if stack == "debian" else []
    wants = all_queries(loaded, locks[0], OVERRIDES)
    missing = [want.key for want in wants if all(lock.get(want) is None for lock in locks)]
    unnamed = [key for key in missing if "sccache==0.16.0" not in key]
    assert unnamed == [], "a change to a recipe or toolchain has broken --locked for its users"


def receipt_of(project):
    loaded = load(None, project)
    plan = make_plan(loaded, read_locks(loaded), Request("cpu"), {})
    return json.loads(make_receipt(Results(plan, "bake"), {}, {}).text())


def test_a_receipt_brings_a_toolchain_that_kiln_no_longer_ships(
    project, tmp_path_factory, monkeypatch
):
    root = tmp_path_factory.mktemp("upgrade")
    with monkeypatch.context() as earlier:
        shipped = shutil.copytree(resources.TOOLCHAINS, root / "toolchains")
        (shipped / "debian-cpu.yaml").rename(shipped / "gone.yaml")
        write(shipped, {"debian-cpu.yaml": "{extends: gone, packages: m4, env: {OLD: '1'}}"})
        earlier.setattr(resources, "TOOLCHAINS", shipped)
        receipt = receipt_of(project)
    assert (receipt["toolchain"]["name"], receipt["toolchain"]["python"]) == ("debian-cpu", "3.13")
    assert receipt["toolchain"]["definitions"][1]["packages"] == ["m4"]
    (root / "receipt.json").write_text(json.dumps(receipt))
    kiln("reproduce", root / "receipt.json", "--source", project, "--edit", root / "again")
    keys = [
        [step["key"] for step in each["steps"]] for each in (receipt, receipt_of(root / "again"))
    ]
    assert keys[0] == keys[1] != [step["key"] for step in receipt_of(project)["steps"]]


def test_a_toolchain_has_one_parent(project):
    stack = yaml.safe_load((project / "kiln.yaml").read_text())
    stack["variants"]["cpu"]["toolchain"] = {"extends": "debian-cpu", "parent": {"python": "3.12"}}
    (project / "kiln.yaml").write_text(json.dumps(stack))
    with pytest.raises(InputError, match="both `extends` and `parent`"):
        load(None, project)


@pytest.mark.parametrize(
    ("revision", "said"),
    [
        (None, "it names none, so it is of release 0.1.0, commit ad4ea18"),
        ({"files": "1" * 64, "commit": "2" * 40, "dirty": True}, "222222222222 with uncommitted"),
    ],
)
def test_reproduce_says_that_another_kiln_made_a_receipt(project, tmp_path_factory, revision, said):
    root = tmp_path_factory.mktemp("other")
    (root / "receipt.json").write_text(
        json.dumps(receipt_of(project) | {"kiln_revision": revision})
    )
    done = kiln("reproduce", root, "--source", project, "--edit", root / "again")
    assert "another revision of kiln made the receipt" in done.stderr
    assert said in done.stderr
    assert "--kiln SOURCE" in done.stderr


def test_a_build_names_this_kiln(tmp_path):
    assert Project.of(tmp_path, {"a": []}).build().kiln_revision == current_revision()


@pytest.mark.slow
def test_a_checkout_a_wheel_and_a_copy_without_git_are_one_revision(tmp_path):
    def revision_in(folder):
        code = "import kiln.receipt as r; print(r.current_revision().model_dump_json())"
        env = os.environ | {"PYTHONPATH": str(folder)}
        return json.loads(subprocess.check_output([sys.executable, "-c", code], env=env))

    checkout = tmp_path / "kiln"
    for name in ("ci", "docker", "bake"):
        shutil.copytree(ROOT / name, checkout / name)
    for name in ("pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, checkout)
    files = current_revision().files
    assert revision_in(checkout / "ci") == {"files": files, "commit": None, "dirty": None}
    head = commit(checkout, {})

    # The wheel is built from the sdist, which has no .git.
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, checkout]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert revision_in(tmp_path / "site") == {"files": files, "commit": head, "dirty": False}

    write(checkout, {"docker/new.sh": ""})
    changed = revision_in(checkout / "ci")
    assert (changed["commit"], changed["dirty"]) == (head, True)
    assert changed["files"] != files


# A kiln that says how it was called. Its build back end needs nothing but Python.
BACKEND = """
import zipfile
METADATA = "Metadata-Version: 2.1\\nName: kiln\\nVersion: 1"
def build_wheel(folder, *_, **__):
    with zipfile.ZipFile(f"{folder}/kiln-1-py3-none-any.whl", "w") as wheel:
        wheel.write("ci/kiln/__main__.py", "kiln/__main__.py")
        wheel.writestr("kiln-1.dist-info/METADATA", METADATA)
        wheel.writestr("kiln-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr("kiln-1.dist-info/RECORD", "")
    return "kiln-1-py3-none-any.whl"
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


def revise(source, name, **files):
    main = f"import sys, pinned; print({name!r}, pinned.VERSION, *sys.argv[1:]); sys.exit(7)"
    head = commit(source, {"ci/kiln/__main__.py": main, **files})
    return KilnRevision(files=hash_checkout(source), commit=head, dirty=False)


def test_the_receipts_revision_runs_with_its_own_pins(project, public, tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    old = make_wheel(public / "pinned-1.0-py3-none-any.whl", {"pinned.py": "VERSION = 1"})
    make_wheel(public / "pinned-2.0-py3-none-any.whl", {"pinned.py": "VERSION = 2"})
    files = {"backend.py": BACKEND, "pyproject.toml": PYPROJECT}
    files["requirements/dev.txt"] = f"pinned==1.0 --hash=sha256:{sha256_file(old)}"
    wanted = revise(root / "kiln", "first", **files)
    revise(root / "kiln", "second", **{"requirements/dev.txt": "pinned==2.0"})
    receipt = receipt_of(project) | {"kiln_revision": wanted.model_dump()}
    (project / "receipt.json").write_text(json.dumps(receipt))
    options = ["--jobs=2", "--source=engine", "--secret=A=/dev/stdin", "--trust", "--json"]
    env = {"PYTHONPATH": str(ROOT / "ci")}
    with git_server(root) as address:
        for source, installs in ((f"git+git://{address}/kiln", True), (root / "kiln", False)):
            arguments = ["reproduce", "receipt.json", "--kiln", source, *options]
            done = kiln(*arguments, cwd=project, env=env, code=7)
            assert done.stdout.split() == [
                "first",
                "1",
                "reproduce",
                *options,
                "--",
                "receipt.json",
            ]
            assert ("Installing that kiln" in done.stderr) == installs


@pytest.fixture
def found(tmp_path_factory):
    """The name of the revision that is taken from a source, and the warnings."""

    def run(source, wanted):
        work, warnings = tmp_path_factory.mktemp("work"), []
        folder = anyio.run(kiln_source.check_out, str(source), wanted, work, warnings.append)
        return (folder / "ci/kiln/__main__.py").read_text().split("'")[1], warnings

    return run


def test_a_revision_is_found_by_its_files_alone(tmp_path, found):
    wanted = revise(tmp_path, "first")
    revise(tmp_path, "second")
    assert found(tmp_path, KilnRevision(files=wanted.files)) == ("first", [])
    # As after a rebase.
    assert found(tmp_path, KilnRevision(files=wanted.files, commit="1" * 40)) == ("first", [])


def test_uncommitted_changes_are_run_only_from_a_folder_that_has_them(tmp_path, found):
    base = revise(tmp_path, "first").commit
    write(tmp_path, {"ci/kiln/__main__.py": "'edited'"})
    wanted = KilnRevision(files=hash_checkout(tmp_path), commit=base, dirty=True)
    assert found(tmp_path, wanted) == ("edited", [])
    git(tmp_path, "stash", "--quiet")
    name, (warning,) = found(tmp_path, wanted)
    assert name == "first"
    assert "changes that no commit has" in warning


def test_a_receipt_cannot_choose_a_commit_outside_the_branches_and_tags(tmp_path, found):
    own = revise(tmp_path, "own")
    proposed = revise(tmp_path, "proposed")
    git(tmp_path, "update-ref", "refs/pull/1/head", "HEAD")
    git(tmp_path, "reset", "--quiet", "--hard", own.commit)
    for source in (tmp_path, tmp_path.as_uri()):
        with pytest.raises(InputError, match="no branch or tag there has the receipt's kiln"):
            found(source, proposed)


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "there is no folder"), ("ci", "Name the top folder of a clone of kiln")],
)
def test_a_source_that_is_no_clone_is_refused(tmp_path, found, name, message):
    wanted = revise(tmp_path, "own")
    with pytest.raises(InputError, match=message):
        found(tmp_path / name, wanted)
