import json
import os
import re
import subprocess

import pytest
import yaml
from ci_hosts import Buildkite, GitHub, require_valid
from demo import HOSTILE
from github_expressions import evaluate
from relay import relaying
from support import ROOT, commit, git, kiln, kiln_json, write
from wide_project import NIGHTLY, STACK, rehearse

PULL_REQUEST = {
    "BUILDKITE": "true",
    "BUILDKITE_PULL_REQUEST": "7",
    "BUILDKITE_PULL_REQUEST_BASE_BRANCH": "main",
    "BUILDKITE_BRANCH": "main",
}


@pytest.fixture
def project(wide):
    return wide


def steps_of(project, *options, env=None):
    found = kiln_json("pipeline", "buildkite", *options, cwd=project, env=env)
    return {step["key"]: step for step in found["steps"]}


def commands_of(project, *options, env=None):
    return kiln("pipeline", "job", *options, "--dry-run", cwd=project, env=env).stdout


@pytest.mark.needs("actionlint")
def test_each_host_accepts_its_pipeline(project, tmp_path):
    git(project, "tag", "v2.0")
    for options in ([], ["--nightly"], ["--release", "--version=2.0", "--gpu-archs=gfx942 8.0"]):
        text = kiln("pipeline", "buildkite", *options, cwd=project).stdout
        require_valid(text, "vendor.buildkite", tmp_path)
    for options in ([], ["--retry"]):
        text = kiln("pipeline", "github", *options, cwd=project).stdout
        require_valid(text, "vendor.github-workflows", tmp_path)


@pytest.mark.needs("actionlint")
def test_the_repositorys_own_workflows_are_valid_and_current(tmp_path):
    for file in (ROOT / ".github/workflows").iterdir():
        require_valid(text := file.read_text(), "vendor.github-workflows", tmp_path)
        for action in re.findall(r"uses: (.*)", text):
            assert re.fullmatch(r"[\w/-]+@[0-9a-f]{40} # v[\d.]+", action)
        if command := text.partition("\n")[0].partition("# Written by: kiln ")[2]:
            assert kiln(*command.split()).stdout == text, "run make reference"


def test_jobs_follow_the_plan_on_their_platforms_runners(project):
    steps = steps_of(project)
    assert steps["step--rocm--amd64--beta"]["depends_on"] == ["step--rocm--amd64--alpha"]
    assert steps["step--rocm--amd64--beta"]["agents"] == {"queue": "big", "zone": "eu"}
    assert steps["test--rocm--amd64--kernels--1"]["agents"] == {"queue": "mi300"}
    assert steps["wheels--cpu--arm64"]["agents"] == {"queue": "arm64"}
    assert "agents" not in steps["wheels--cuda13__0--amd64"]
    assert "test--cpu--amd64--kernels--0" not in steps
    assert {key.partition("--")[0] for key in steps} == {"step", "wheels", "test", "release"}
    causes = steps["wheels--cpu--arm64"]["retry"]["automatic"]
    assert {cause.get("exit_status") for cause in causes} == {-1, 75, None}
    jobs = rehearse(project, NIGHTLY).placed
    assert jobs["wheels--cpu--arm64"]["runs-on"] == ["ubuntu-24.04-arm"]
    assert {"TOKEN", "AWS_ACCESS_KEY_ID"} <= jobs["wheels--cpu--arm64"]["env"].keys()
    assert "TOKEN" not in jobs["prune"]["env"]


def test_a_nightly_waits_for_its_variant_and_a_release_for_all(project):
    needs = steps_of(project, "--nightly")["promote--nightly--cpu"]["depends_on"]
    assert {"manifest--cpu", "index--nightly--cpu--arm64", "test--cpu--arm64--quick"} <= set(needs)
    assert all("--cpu" in need for need in needs)
    git(project, "tag", "v2.0")
    steps = steps_of(project, "--release", "--version=2.0")
    assert (
        "release--test--rocm--amd64--kernels--0"
        in steps["release--promote--release--cpu"]["depends_on"]
    )
    assert list(steps)[-1] == "release--pypi"
    for key in ("release--index--release--rocm--amd64", "release--promote--release--cpu"):
        assert "release--pypi-check" in steps[key]["depends_on"]
    trial = commands_of(project, "pypi-check", "--release", "--version=2.0")
    assert trial.endswith("kiln publish pypi dist/amd64 --dry-run\n")
    assert not any("nightly" in key or "prune" in key for key in steps)


def test_a_releases_gpu_list_goes_to_the_variants_of_each_maker(project):
    git(project, "tag", "v2.0")
    release = ["--release", "--version=2.0", "--gpu-archs=gfx90a,8.0"]
    assert "release--step--rocm--amd64--beta" not in steps_of(project, *release)
    assert "--gpu-archs=gfx90a " in commands_of(project, "wheels--rocm--amd64", *release)
    assert "--gpu-archs=8.0 " in commands_of(project, "pypi", *release)
    assert "--gpu-archs" not in commands_of(project, "wheels--cpu--amd64", *release)


def test_a_tagged_commits_wheels_wait_for_their_release(project):
    assert "kiln publish wheels" in commands_of(project, "wheels--cpu--amd64")
    git(project, "tag", "v2.0")
    assert "kiln publish" not in commands_of(project, "wheels--cpu--amd64")
    assert not any(key.startswith("index") for key in steps_of(project, "--nightly"))


def test_every_pythons_wheel_is_loaded_before_any_is_published(project):
    def builds(*options, env=None):
        text = commands_of(project, "wheels--cpu--amd64", *options, env=env)
        return re.findall(r"--target=(\w+)|--wheels=none|--no-check", text)

    assert builds() == ["wheels"]
    stack = STACK.replace("platforms: linux/amd64 linux/arm64", "pythons: 3.12 3.13")
    commit(project, {"kiln.yaml": stack.replace("debian-cpu", "manylinux-cpu")})
    assert builds(env=PULL_REQUEST) == ["wheels"]
    assert builds() == ["runtime", "wheels"]
    git(project, "tag", "v2.0")
    assert builds("--release", "--version=2.0") == ["runtime", "wheels"]


def test_another_stack_of_the_commit_has_another_test_image(project):
    commit(project, {"other.yaml": "extends: kiln.yaml\nname: other\n"})
    options = ["test--cpu--amd64--quick", "--image-store=r.example/shared"]
    images = {
        commands_of(project, *options, *more).partition("--image=")[2]
        for more in ([], ["--stack=other.yaml"])
    }
    assert len(images) == 2


def test_an_area_that_no_runner_can_take_is_named(project):
    warned = kiln("pipeline", "buildkite", cwd=project).stderr
    assert '"kernels" is not tested for wide cuda13.0' in warned
    assert warned.count("is not tested") == 1


def test_github_does_not_pass_when_the_plans_output_is_dropped(project):
    jobs = kiln_json("pipeline", "github", cwd=project)["jobs"]
    (step,) = jobs["passed"]["steps"]
    known = {"needs.*.result": ["success", "skipped"]}
    known |= {f"needs.plan.outputs.{name}": "[]" for name in jobs["plan"]["outputs"]}
    assert evaluate(step["env"]["PASSED"], known)
    del known["needs.plan.outputs.test--cpu"]
    assert not evaluate(step["env"]["PASSED"], known)


@pytest.mark.parametrize(
    "env",
    [
        PULL_REQUEST,
        {"BUILDKITE": "true", "BUILDKITE_BRANCH": "side"},
        {"BUILDKITE": "true", "BUILDKITE_BRANCH": "wip", "BUILDKITE_TAG": "wip"},
    ],
)
def test_a_pull_request_or_side_branch_writes_apart_and_cannot_publish(project, env):
    env = env | {"BUILDKITE_SOURCE": "schedule"}
    kinds = {key.partition("--")[0] for key in steps_of(project, env=env)}
    assert kinds == {"step", "wheels", "test"}
    places = {
        "KILN_STORE": "s3://builds/a?region=x",
        "KILN_SCCACHE": "s3://builds/b",
        "KILN_IMAGE_STORE": "r.example/c",
    }
    (command,) = commands_of(project, "wheels--cpu--amd64", env=env | places).splitlines()
    for words in (
        "'--store=s3://builds/a/pull-requests?region=x' '--read-store=s3://builds/a?region=x'",
        "--image-store=r.example/c-pull-requests --read-image-store=r.example/c ",
        "--sccache=s3://builds/b/pull-requests ",
    ):
        assert words in command
    refused = kiln("pipeline", "job", "promote--nightly--cpu", cwd=project, env=env, code=2)
    assert "not for a pull request" in refused.stderr


def test_a_branch_name_or_title_never_enters_a_pipeline(project):
    names = ("BRANCH", "MESSAGE", "PULL_REQUEST_BASE_BRANCH", "TAG", "PULL_REQUEST_LABELS")
    env = PULL_REQUEST | {f"BUILDKITE_{name}": f"marked\n- command: {HOSTILE}" for name in names}
    assert "marked" not in kiln("pipeline", "buildkite", cwd=project, env=env).stdout


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ({"kiln-version": f"2.0 {HOSTILE}"}, "is not a public version"),
        ({"kiln-version": "2.1"}, "names the version 2.1"),
        ({"kiln-version": ""}, "needs its version"),
        ({"kiln-version": "2.0", "kiln-gpu-archs": "$(id)"}, "is not a GPU architecture"),
        ({"kiln-version": "2.0", "kiln-gpu-archs": "gfx950"}, "cannot compile"),
    ],
)
def test_the_gate_refuses_a_wrong_answer(project, tmp_path, answers, cause):
    git(project, "tag", "v2.0")
    build = Buildkite(project, tmp_path, {})
    build.steps = {
        key: step | {"depends_on": step["depends_on"][:1] * (key != "release")}
        for key, step in steps_of(project).items()
        if key.startswith("release")
    }
    assert build.run(answers).codes == {"release": 0, "release--plan": 2}
    assert cause in build.logs["release--plan"]


def test_githubs_inputs_stay_text_and_a_failed_plan_fails_the_run(project, tmp_path):
    workflow = kiln("pipeline", "github", cwd=project).stdout
    build = GitHub(project, tmp_path, {}).run(workflow, version=f"$(touch {tmp_path}/ran)\ndue=[]")
    assert build.codes == {"plan": 2, "passed": 1}
    assert not (tmp_path / "ran").exists()


def test_a_workflow_that_the_stack_has_outgrown_says_so(project, tmp_path):
    workflow = kiln("pipeline", "github", cwd=project).stdout
    commit(
        project,
        {"kiln.yaml": STACK.replace("  areas:", "  areas:\n    new: {command: x, secrets: NEW}")},
    )
    assert "Write it again" in GitHub(project, tmp_path, {}).run(workflow).logs["plan"]


def test_jobs_find_a_stack_in_a_subfolder(project):
    git(project, "mv", "kiln.yaml", "other.yaml")
    (project / "deep").mkdir()
    for name in ("alpha", "beta", "motor", "tests", "other.yaml"):
        git(project, "mv", name, "deep")
    steps = steps_of(project / "deep", f"--stack={project}/deep/other.yaml")
    assert "--stack=other.yaml --source=deep" in steps["wheels--cpu--amd64"]["command"]


@pytest.mark.parametrize(
    ("host", "change", "cause"),
    [
        ("github", "setup: echo ${{ github.head_ref }}", "GitHub would paste"),
        ("buildkite", r"setup: echo \$HOME", "upload would change"),
        ("buildkite", "store: relative/folder", "each job's own workspace"),
        ("buildkite", "builder: podman", "is not bake"),
        ("buildkite", "variants: rocn", 'Did you mean "rocm"?'),
    ],
)
def test_a_setting_that_cannot_work_is_refused(project, host, change, cause):
    write(project, {"kiln.yaml": f"{STACK.partition('ci:' + chr(10))[0]}ci:\n  {change}\n"})
    assert cause in kiln("pipeline", host, cwd=project, code=2).stderr


def test_in_ci_a_gap_in_the_lock_is_refused(project):
    write(project, {"kiln.yaml": STACK.replace("  areas:", "  python_packages: six\n  areas:")})
    assert "jobs refuse that" in kiln("pipeline", "buildkite", cwd=project).stderr
    assert (
        "kiln lock" in kiln("pipeline", "buildkite", cwd=project, env=PULL_REQUEST, code=2).stderr
    )


@pytest.mark.slow
def test_exit_75_is_retried(project):
    with relaying() as registry:
        registry.answer = lambda request: (503, {"Retry-After": "0"}, b"")
        write(project, {"kiln.yaml": STACK.replace("r.example", registry.address)})
        done = kiln("pipeline", "job", "manifest--cpu", "--retries=1", cwd=project, code=75)
    assert done.stderr.count("$ kiln manifest cpu") == 2


@pytest.mark.parametrize(
    ("message", "is_retried"),
    [
        ("The self-hosted runner lost communication with the server. Verify the machine", True),
        ("Process completed with exit code 1.", False),
    ],
)
def test_only_a_lost_runner_starts_a_github_run_again(project, tmp_path, message, is_retried):
    workflow = yaml.safe_load(kiln("pipeline", "github", "--retry", cwd=project).stdout)
    gh = f"""
        #!/bin/sh
        case "$*" in
            */jobs*) echo 5;;
            */5/annotations*) echo {json.dumps(message)};;
            *) echo "gh $*";;
        esac
        """
    (write(tmp_path, {"gh": gh}) / "gh").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "GH_REPO": "o/r", "RUN": "9"}
    script = workflow["jobs"]["retry"]["steps"][0]["run"]
    printed = subprocess.check_output(["bash", "-ec", script], env=env, text=True)
    assert printed == "gh run rerun 9 --failed\n" * is_retried
