"""Locking and fetching, against real git repositories and a package index on the loopback."""

import hashlib
import json
import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import anyio
import pytest
from support import ROOT, commit, git, kiln, make_wheel, python_project, suggested, write

from kiln.errors import InputError, KilnError
from kiln.host.environment import host_fetcher
from kiln.host.mirrors import host_settings
from kiln.plan.planner import Request, make_plan
from kiln.stack.load import load
from kiln.stack.lock import read_locks

# An image by digest needs no registry to be locked.
TOOLCHAIN = f"{{extends: debian-cpu, image: 'debian@sha256:{'0' * 64}'}}"
WHEELS = [
    "tool-1.0-py3-none-any.whl",
    "tool-1.0-cp312-cp312-manylinux_2_17_x86_64.whl",
    "tool-1.0-cp313-cp313-manylinux_2_17_aarch64.whl",
    "tool-1.0-cp313-cp313-manylinux_2_17_x86_64.whl",
    "tool-1.0-cp313-cp313-manylinux_2_39_x86_64.whl",
]
BUILD_SYSTEM = "[build-system]\nrequires = ['Hatchling>=1', 'setuptools<999']"


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def index(tmp_path, monkeypatch):
    folder = tmp_path / "index/tool"
    for name in WHEELS:
        make_wheel(folder / name, {"tool.py": name})
    sdist = write(tmp_path / "sdist/tool-1.0", {"pyproject.toml": BUILD_SYSTEM})
    shutil.make_archive(folder / "tool-1.0", "gztar", sdist.parent)
    needs = ["tool", "huge; extra == 'all'"]
    make_wheel(tmp_path / "index/user/user-1.0-py3-none-any.whl", {}, needs)
    make_wheel(tmp_path / "index/vendor/tool/tool-1.0+gpu-py3-none-any.whl", {})
    for project in {path.parent for path in folder.parent.rglob("*.whl")}:
        # Some indices give no hashes, as for the source release here.
        links = {p.name: f"#sha256={sha256(p)}" * (p.suffix == ".whl") for p in project.iterdir()}
        page = [f'<a href="{quote(name)}{rest}">{name}</a>' for name, rest in links.items()]
        (project / "index.html").write_text("\n".join(page))
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder.parent))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    yield folder
    server.shutdown()
    server.server_close()


def lock(folder, component, code=0, options=()):
    stack = (
        f"name: x\nvariants: {{cpu: {{toolchain: {TOOLCHAIN}}}}}\ncomponents:\n  one: {component}"
    )
    done = kiln("lock", *options, cwd=write(folder, {"kiln.yaml": stack}), code=code)
    return done.stderr if code else json.loads((folder / "kiln.lock").read_text())


def fetch(folder):
    loaded = load(None, folder)
    source = make_plan(loaded, read_locks(loaded), Request("cpu"), {}).steps["one"].source
    anyio.run(host_fetcher(host_settings()).fetch, source, folder / "fetched")
    return sorted(str(p.relative_to(folder / "fetched")) for p in (folder / "fetched").rglob("*"))


def test_the_locked_commit_is_fetched_after_its_branch_moved(tmp_path):
    first = commit(tmp_path / "repo", {"old": ""})
    component = "{source: {git: repo, ref: main}}"
    assert lock(tmp_path, component)["git"] == {"repo@main": first}
    commit(tmp_path / "repo", {"new": ""})
    assert lock(tmp_path, component)["git"] == {"repo@main": first}
    assert fetch(tmp_path) == ["old"]


def test_an_annotated_tag_pins_its_commit_and_an_unused_pin_is_dropped(tmp_path):
    first = commit(tmp_path / "repo", {"old": ""})
    git(tmp_path / "repo", "tag", "--annotate", "v1", "--message", "v1")
    second = commit(tmp_path / "repo", {"new": ""})
    assert lock(tmp_path, "{source: {git: repo}}")["git"] == {"repo@HEAD": second}
    assert lock(tmp_path, "{source: {git: repo, ref: v1}}")["git"] == {"repo@v1": first}
    refusal = lock(tmp_path, "{source: {git: repo, ref: v2}}", code=2)
    assert "kiln.yaml:4: " in refusal
    assert 'no branch or tag "v2"' in refusal


def test_submodules_come_with_a_commit(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    commit(tmp_path / "inner", {"header.h": ""})
    commit(tmp_path / "repo", {"main.c": ""})
    git(tmp_path / "repo", "submodule", "--quiet", "add", "../inner", "third_party")
    commit(tmp_path / "repo", {})
    lock(tmp_path, "{source: {git: repo}}")
    assert fetch(tmp_path) == [".gitmodules", "main.c", "third_party", "third_party/header.h"]


def test_only_the_named_submodules_are_fetched(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    commit(tmp_path / "inner", {"header.h": ""})
    commit(tmp_path / "repo", {"main.c": ""})
    for name in ("wanted", "unwanted"):
        git(tmp_path / "repo", "submodule", "--quiet", "add", "../inner", name)
    commit(tmp_path / "repo", {})
    lock(tmp_path, "{source: {git: repo}, submodules: [wanted]}")
    assert [name for name in fetch(tmp_path) if "/" in name] == ["wanted/header.h"]


def test_a_short_commit_is_pinned_in_full(tmp_path):
    first = commit(tmp_path / "repo", {"old": ""})
    commit(tmp_path / "repo", {"new": ""})
    pins = lock(tmp_path, f"{{source: {{git: repo, ref: {first[:7]}}}}}")
    assert list(pins["git"].values()) == [first]
    assert "no commits of" in lock(tmp_path, "{source: {git: repo, ref: 0000000}}", code=2)


TWO = "{source: {git: a}}\n  two: {source: {git: b}}"


def test_check_reports_drift_and_update_moves_one_pin(tmp_path):
    old = {f"{name}@HEAD": commit(tmp_path / name, {name: ""}) for name in "ab"}
    assert "git a@HEAD is not pinned" in lock(tmp_path, TWO, 1, ["--check"])
    assert not (tmp_path / "kiln.lock").exists()
    lock(tmp_path, TWO)
    assert lock(tmp_path, TWO, 0, ["--check"])["git"] == old
    new = {f"{name}@HEAD": commit(tmp_path / name, {"new": ""}) for name in "ab"}
    report = lock(tmp_path, TWO, 1, ["--check"])
    assert all(f"git {key} has moved: {old[key]} -> {new[key]}" in report for key in old)
    pins = lock(tmp_path, TWO, 0, ["--update", "two"])
    assert pins["git"] == old | {"b@HEAD": new["b@HEAD"]}
    assert {key.partition(":")[0] for key in pins["requirements"]} == {*pins["git"].values()}
    assert 'Did you mean "two"?' in lock(tmp_path, TWO, 2, ["--update", "twoo"])


def test_the_advice_on_drift_mends_the_stack_that_was_checked(tmp_path):
    project = tmp_path / "my project"
    for name in "ab":
        commit(project / name, {name: ""})
    lock(project, TWO)
    for suffix in ("yaml", "lock"):
        (project / f"kiln.{suffix}").rename(project / f"other.{suffix}")
    commit(project / "b", {"new": ""})
    check = ["lock", "--check", "--source", project, "--stack", "other.yaml"]
    said = kiln(*check, cwd=tmp_path, code=1).stderr
    assert "run `kiln lock --update two --source" in said
    suggested(said, "To update it, run", tmp_path)
    kiln(*check, cwd=tmp_path)


def test_the_advice_on_a_changed_archive_accepts_it(tmp_path):
    def pack(text):
        shutil.make_archive(tmp_path / "a", "tar", write(tmp_path / "files", {"text": text}))

    pack("old")
    before = lock(tmp_path, "{source: {url: a.tar}}")["archives"]
    pack("new")
    said = kiln("build", "cpu", cwd=tmp_path, code=1).stderr
    suggested(said, "To accept it, run", tmp_path)
    after = json.loads((tmp_path / "kiln.lock").read_text())["archives"]
    assert after == {"a.tar": sha256(tmp_path / "a.tar")} != before


def test_an_update_that_fails_loses_no_pin(tmp_path):
    for name in "ab":
        commit(tmp_path / name, {name: ""})
    before = lock(tmp_path, TWO)
    shutil.rmtree(tmp_path / "b")
    lock(tmp_path, TWO, 2, ["--update", "two"])
    assert json.loads((tmp_path / "kiln.lock").read_text()) == before
    assert "git b@HEAD is gone" in lock(tmp_path, TWO, 1, ["--check"])


def test_a_lock_with_use_keeps_the_stacks_own_pins(tmp_path):
    old = {f"{name}@HEAD": commit(tmp_path / name, {name: ""}) for name in "ab"}
    lock(tmp_path, TWO)
    used = lock(tmp_path, TWO, 0, ["--use", "two=ref:main"])
    assert used["git"] == old | {"b@main": old["b@HEAD"]}
    assert lock(tmp_path, TWO)["git"] == old


def own_python(pins):
    shipped = json.loads((ROOT / "ci/stacks/debian.lock").read_text())["python"]
    return {key: list(found) for key, found in pins["python"].items() if key not in shipped}


def test_a_sources_build_system_is_locked_where_the_toolchain_lacks_it(tmp_path, index):
    pins = lock(tmp_path, "{source: {sdist: tool==1.0}}")
    assert list(pins["requirements"].values()) == [["hatchling>=1", "setuptools<999"]]
    assert own_python(pins) == {}
    commit(tmp_path / "repo", {"pyproject.toml": BUILD_SYSTEM.replace("Hatchling", "user")})
    assert own_python(lock(tmp_path, "{source: {git: repo}}")) == {
        "3.13: user>=1 within setuptools<999": ["tool==1.0", "user==1.0"]
    }


def test_a_prebuilt_wheel_brings_its_dependencies_but_none_that_the_stack_builds(tmp_path, index):
    assert own_python(lock(tmp_path, "{source: {wheel: user==1.0}}")) == {
        "3.13: tool without user": ["tool==1.0"]
    }
    ours = "{source: {sdist: tool==1.0}, provides: tool, runtime: {python_packages: [user]}}"
    assert own_python(lock(tmp_path, ours)) == {"3.13: user without tool": ["user==1.0"]}


def test_a_sources_requirements_files_are_followed_and_urls_are_refused(tmp_path, index):
    files = {
        "r/gpu.txt": "-r all.txt\n--extra-index-url https://x.example\nfar @ https://x.example/f.whl",
        "r/all.txt": "Tool >= 1  # a comment",
    }
    commit(tmp_path / "repo", files)
    component = "{source: {git: repo}, runtime: {requirements: r/gpu.txt}"
    assert "asks for far by URL" in lock(tmp_path, component + "}", code=2)
    assert "has --extra-index-url" in lock(tmp_path, component + ", without: far}", code=2)
    pins = lock(tmp_path, component + ", without: far, ignored_options: --extra-index-url}")
    assert own_python(pins) == {"3.13: tool>=1": ["tool==1.0"]}
    assert "x.example" not in json.dumps(pins)


def test_a_named_index_serves_a_wheel_and_stays_out_of_the_lock(tmp_path, index, monkeypatch):
    component = "{source: {wheel: tool==1.0+gpu, index: the-vendor}}"
    assert "set KILN_INDEX_THE_VENDOR" in lock(tmp_path, component, code=2)
    address = f"{os.environ['PIP_INDEX_URL']}vendor/"
    pins = lock(tmp_path, f"{component}\nindexes: {{the-vendor: '{address}'}}")
    assert "127.0.0.1" not in json.dumps(pins)
    monkeypatch.setenv("KILN_INDEX_THE_VENDOR", address)
    (tmp_path / "kiln.lock").unlink()
    assert lock(tmp_path, component) == pins
    assert fetch(tmp_path) == ["tool-1.0+gpu-py3-none-any.whl"]


def test_a_release_is_locked_by_hash_and_a_changed_one_is_refused(tmp_path, index):
    pins = lock(tmp_path, "{source: {sdist: Tool==1.0}}")
    assert pins["sdists"] == {"tool==1.0": {"tool-1.0.tar.gz": sha256(index / "tool-1.0.tar.gz")}}
    (index / "tool-1.0.tar.gz").write_bytes(b"tampered")
    shutil.rmtree(host_fetcher(host_settings()).downloads)
    with pytest.raises(KilnError, match="but the lock says"):
        fetch(tmp_path)


def test_the_wheel_for_the_toolchains_python_and_platform_is_fetched(tmp_path, index):
    lock(tmp_path, "{source: {wheel: tool==1.0}}")
    assert fetch(tmp_path) == ["tool-1.0-cp313-cp313-manylinux_2_17_x86_64.whl"]


def test_python_packages_are_locked_with_hashes_and_no_address(tmp_path, index):
    write(tmp_path, python_project("one"))
    pins = lock(tmp_path, "{source: {path: one}, python_packages: [tool]}")
    hashes = pins["python"]["3.13: tool"]["tool==1.0"]
    assert sha256(index / WHEELS[3]) in hashes
    assert "127.0.0.1" not in json.dumps(pins)


def test_a_missing_release_is_bad_input_but_a_dead_index_is_an_outage(tmp_path, index, monkeypatch):
    assert "kiln.yaml:4: the package index has no sdist" in lock(
        tmp_path, "{source: {sdist: tool==2}}", 2
    )
    monkeypatch.setenv("PIP_INDEX_URL", "http://me:hunter2@127.0.0.1:9/")
    outage = lock(tmp_path, "{source: {sdist: tool==1.0}}", code=75)
    assert "the package index failed" in outage
    assert "hunter2" not in outage


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n<<<<<<< HEAD\n"git": {}}', "kiln.lock:2: "),
        ('{"format": 2}', "cannot read format 2"),
        ('{"git": {"r@main": "--orphan"}}', "git > r@main"),
        (json.dumps({"sdists": {"a==1": {"../a.tar.gz": "0" * 64}}}), "sdists > a==1"),
        (json.dumps({"python": {"3.13: a": {"--index-url=x": []}}}), "python > 3.13: a"),
    ],
)
def test_a_damaged_lock_is_refused(project, text, cause):
    (project / "kiln.lock").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_locks(load(None, project))
