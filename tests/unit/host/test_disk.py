import shutil
import threading

import pytest
from fake_builder import FakeBuilder, Project
from support import ROOT, kiln, kiln_json

from kiln.host import engines
from kiln.host.state import cache_dir
from kiln.store.layered import open_store
from kiln.store.protocol import note_use


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """The default store of a machine without Docker, so that no test frees a real one's cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("KILN_STORE", raising=False)
    for name in ("find_docker", "find_buildx", "dagger_cli"):
        monkeypatch.setattr(engines, name, lambda: None)
    return open_store(str(cache_dir() / "store"))


@pytest.fixture
def projects(tmp_path, store):
    """The name of one starts with the other's, and both have the component `common`."""
    made = {}
    for name, own in (("app", "left"), ("app-cpu", "right")):
        made[name] = Project.of(tmp_path / name, {"common": [], own: []}, name=name)
        made[name].store = store
        made[name].build(plan=made[name].plan("wheels"))
        engines.note_project(name, "cpu", cache_dir() / "logs" / name)
    return made


def compiled_again(project):
    project.build(builder := FakeBuilder(), project.plan("wheels"))
    return builder.ran


def listed(*words):
    return {(row["project"], row["kind"]): row for row in kiln_json("disk", *words)["rows"]}


def test_freeing_a_project_leaves_what_another_uses(projects):
    before = listed()
    assert {project for project, _ in before} == {"app", "app-cpu", "(shared)"}
    would = kiln_json("disk", "app", "--free", "--dry-run")["freed"]
    assert listed() == before
    assert kiln_json("disk", "app", "--free")["freed"] == would > 0
    assert {project for project, _ in listed()} <= {"app-cpu", "(shared)"}
    assert [path.name for path in cache_dir().glob("logs/*")] == ["app-cpu"]
    assert compiled_again(projects["app-cpu"]) == []
    assert compiled_again(projects["app"]) == ["left"]


def test_all_frees_what_is_shared_too_and_nothing_that_is_not_kilns(projects, store):
    (cache_dir() / "downloads").mkdir()
    (cache_dir() / "downloads" / ("0" * 64)).write_text("unclaimed")
    (mine := store.root / "mine.txt").write_text("the user's")
    kiln("disk", "--free", "--all")
    assert listed() == {}
    assert mine.exists()


def test_a_project_that_is_being_built_stays(projects):
    with engines.work_folder() as work:
        engines.note_project("app", "cpu", work)
        assert "stays: a build is running" in kiln("disk", "--free", "--all").stdout
    assert compiled_again(projects["app"]) == []
    assert compiled_again(projects["app-cpu"]) == ["right"]


def test_an_entry_that_another_machines_build_holds_stays(projects, store):
    note_use(store, keys := list(store.keys()), running=True)
    kiln("disk", "--free", "--all")
    assert list(store.keys()) == keys


def test_a_build_that_starts_waits_until_the_freeing_ends(tmp_path):
    start = threading.Thread(target=engines.note_project, args=["app", "cpu", tmp_path])
    with engines.no_new_builds():
        start.start()
        start.join(0.2)
        assert engines.project_of(tmp_path) is None
    start.join()
    assert engines.project_of(tmp_path) == ("app", "cpu")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--free"], "Name projects, or pass --all"),
        (["ap", "--free"], 'holds nothing of "ap"'),
        (["?", "--free"], "holds nothing of"),
        (["app", "--free", "--all"], "Leave out --all"),
    ],
)
def test_an_unclear_request_frees_nothing(projects, store, words, said):
    keys = list(store.keys())
    assert said in kiln("disk", *words, code=2).stderr
    assert list(store.keys()) == keys


def test_ls_tells_rows_of_one_step_apart(projects):
    (line,) = (line for line in kiln("store", "ls").stdout.splitlines() if " right " in line)
    assert line.split()[-3:-1] == ["app-cpu", "cpu"]
    assert line.split()[-1].startswith("1.0+cpu.")


def test_a_released_store_is_listed_by_its_notes_and_freed(store):
    shutil.copytree(ROOT / "tests/fixtures/released/store", store.root)
    entries = kiln_json("store", "ls")["entries"]
    assert {(each["project"], each["variant"]) for each in entries} >= {("kept", "cpu")}
    kiln("disk", "kept", "--free")
    assert {*store.keys()} == {each["key"] for each in entries if not each["project"]}
