import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import commit, git, kiln, kiln_json, python_project, write

from kiln.stack.model import Benchmark
from kiln.testing import against
from kiln.testing.against import ResultChange
from kiln.testing.areas import Case, read_junit, render_junit
from kiln.testing.sandbox import Gpus

STACK = """
name: chosen
variants:
  cpu: {toolchain: debian-cpu}
engine: {source: {path: motor}}
tests:
  run_all: [/cmake/]
  areas:
    kernels: {command: "true", paths: [csrc/, "!*.md"], shards: 2}
    python: {command: "true", paths: "/motor/**/*.py"}
    lint: {command: "true"}
    gpu: {command: "true", gpus: 2}
"""
SPEC = Benchmark.model_validate({"command": "", "lower": "*ms", "higher": "*score"})


@pytest.fixture
def fork(tmp_path):
    commit(tmp_path, {**python_project("motor"), "kiln.yaml": STACK, "csrc/a.cu": "a"})
    git(tmp_path, "switch", "--quiet", "--create", "work")
    return tmp_path


def running(project, *options, env=None):
    listed = kiln_json("test", "--list", *options, cwd=project, env=env)["areas"]
    return [each["area"] for each in listed if each["runs"]]


@pytest.mark.parametrize(
    ("changed", "areas"),
    [
        ("README", ["lint"]),
        ("csrc/notes.md", ["lint"]),
        ('csrc/ü "b".cu', ["kernels", "lint"]),
        ("motor/motor/x.py", ["python", "lint"]),
        ("cmake/x", ["kernels", "python", "lint"]),
        ("kiln.lock", ["kernels", "python", "lint"]),
    ],
)
def test_areas_follow_the_changed_paths(fork, changed, areas):
    write(fork, {changed: "new"})
    assert running(fork) == areas
    commit(fork, {})
    assert running(fork) == areas


def test_changes_count_from_the_merge_base_and_on_both_sides_of_a_rename(fork):
    git(fork, "switch", "--quiet", "main")
    commit(fork, {"motor/motor/theirs.py": ""})
    git(fork, "switch", "--quiet", "work")
    git(fork, "mv", "csrc/a.cu", "elsewhere")
    commit(fork, {})
    assert running(fork) == ["kernels", "lint"]
    assert running(fork, "--base=HEAD") == ["lint"]


def test_all_run_on_the_main_branch_and_without_a_merge_base(fork):
    assert len(running(fork, env={"BUILDKITE": "true", "BUILDKITE_BRANCH": "main"})) == 3
    env = {"GITHUB_ACTIONS": "true", "GITHUB_EVENT_NAME": "pull_request"}
    assert running(fork, env=env | {"GITHUB_BASE_REF": "main"}) == ["lint"]
    assert len(running(fork, env=env | {"GITHUB_BASE_REF": "--output=$(id)"})) == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--area=kernel"], 'Did you mean "kernels"?'),
        (["--area=kernels", "--shard=2"], "counted from 0"),
        (["--shard=0"], "Name one with --area"),
        (["--area=gpu"], "Pass --gpus"),
        (["--gpus=all"], "is for the CPU"),
        (["--base=nowhere"], "git knows no commit"),
        (["--all", "--area=lint"], "Give one of them"),
        (["--max-broken=1"], "Pass --against"),
        (["--out=mine"], "is not from kiln test"),
    ],
)
def test_a_wrong_option_is_refused(fork, options, cause):
    write(fork, {"mine/runs/precious": "data"})
    assert cause in kiln("test", *options, cwd=fork, code=2).stderr
    assert (fork / "mine/runs/precious").read_text() == "data"


def test_each_makers_gpus_are_passed_in_its_way():
    assert Gpus.parse("0,2", "cuda").host_config["device_requests"][0]["DeviceIDs"] == ["0", "2"]
    assert Gpus.parse("all", "cuda").host_config["device_requests"][0]["Count"] == -1
    amd = Gpus.parse("1", "rocm")
    assert (amd.host_config["devices"], amd.env) == (
        ["/dev/kfd", "/dev/dri"],
        {"ROCR_VISIBLE_DEVICES": "1"},
    )


def test_a_damaged_junit_file_is_a_failure_and_other_xml_is_nothing(tmp_path):
    good = '<testsuite><testcase classname="a" name="b"><skipped/></testcase></testsuite>'
    coloured = good.replace("<skipped/>", "<failure>\x1b[31mboom</failure>")
    write(
        tmp_path,
        {"1/good.xml": good, "2.xml": coloured, "3.xml": good[:-5], "4.xml": "<coverage/>"},
    )
    found = [(case.name, case.result) for case in read_junit(tmp_path)]
    assert found == [("a::b", "skipped"), ("a::b", "failed"), ("command", "failed")]


def test_a_moved_submodule_runs_the_areas_of_its_files(fork, tmp_path_factory):
    commit(other := tmp_path_factory.mktemp("other"), {"x.py": ""})
    git(fork, "-c", "protocol.file.allow=always", "submodule", "add", "-q", str(other), "motor/sub")
    commit(fork, {})
    commit(fork / "motor/sub", {"x.py": "new"})
    commit(fork, {})
    assert running(fork, "--base=HEAD~") == ["python", "lint"]


@pytest.mark.parametrize(
    ("here", "there", "is_broken"),
    [("failed", "missing", True), ("missing", "passed", True), ("missing", "failed", False)],
)
def test_only_a_failure_that_upstream_shares_is_excused(here, there, is_broken):
    assert ResultChange("area", "test", here, there, soft=False).is_broken == is_broken


@given(st.binary())
def test_any_output_fits_in_junit(tmp_path_factory, output):
    case = Case.of_command(1, "exit code 1", output.decode(errors="replace"))
    folder = write(tmp_path_factory.mktemp("junit"), {"a.xml": render_junit({"area": ([case], 1)})})
    assert [each.result for each in read_junit(folder)] == ["failed"]


def test_numbers_are_named_by_their_path_and_their_rows_texts():
    rows = [{"kernel": "norm", "shape": shape, "ms": 1, "bytes": 2} for shape in ("big", "small")]
    document = {"rows": rows, "all": [{"ms": 3}], "score": float("nan"), "ok_ms": True}
    printed = f"[1] log\n{json.dumps(document, indent=0)}\n[2] done\n".encode()
    assert against.read_figures(printed, SPEC) == {
        "rows.norm big.ms": 1,
        "rows.norm small.ms": 1,
        "all.0.ms": 3,
    }
    assert against.read_figures(b"nothing", SPEC) is None


def test_noise_is_rarely_a_change_and_a_change_is_found_despite_an_outlier():
    chance = random.Random(1)

    def verdict(shift, outlier=0):
        here, there = (
            [{"ms": chance.gauss(mean, 1)} for _ in range(5)] for mean in (100 + shift, 100)
        )
        there[0]["ms"] += outlier
        return against.compare_figures("b", SPEC, here, there)[0].verdict

    assert sum(verdict(0) != "within noise" for _ in range(1000)) < 30
    assert sum(verdict(15, outlier=500) == "too much worse" for _ in range(1000)) > 990
    assert verdict(-15) == "better"


def test_a_number_that_is_gone_fails_and_a_new_one_does_not():
    found = against.compare_figures("b", SPEC, [{"new_ms": 1}], [{"old_ms": 1}])
    assert [(each.verdict, each.fails) for each in found] == [("new", False), ("missing", True)]
