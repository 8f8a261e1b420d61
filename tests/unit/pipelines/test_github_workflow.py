"""The workflow's size, its order, and GitHub's limits. No job builds anything here."""

import json
import os
import re
import subprocess
import time
from itertools import pairwise
from types import SimpleNamespace

import pytest
import yaml
from ci_hosts import Buildkite, key_of, require_valid
from hypothesis import given
from hypothesis import strategies as st
from relay import relaying
from support import ROOT, commit, git, kiln, kiln_json, write
from wide_project import NIGHTLY, STACK, rehearse

from kiln.pipelines import github
from kiln.pipelines.github import waves

PULL_REQUEST = {"GITHUB_EVENT_NAME": "pull_request", "GITHUB_REF": "refs/pull/7/merge"}
VLLM = """
extends: vllm
release: {index: s3://downloads/wheels, staging: r.example/ci, repositories: r.example/engine}
tests: {areas: {quick: {command: "true", shards: 8}}}
ci: {store: s3://builds/kiln, environment: release, pypi: true, secrets: KEY}
"""


def change(project, *replacements, **ci):
    stack = STACK
    for old, new in replacements:
        assert old in stack
        stack = stack.replace(old, new)
    lines = "".join(f"  {key}: {value}\n" for key, value in ci.items())
    write(project, {"kiln.yaml": stack + lines})


def chain(count):
    """Components for the variant cpu, of which each needs the one before it."""
    names = ["alpha", *(f"link{number}" for number in range(count))]
    lines = [
        f"  {name}: {{source: {{path: beta}}, needs: {need}, variants: cpu}}\n"
        for need, name in pairwise(names)
    ]
    return "engine:", "".join([*lines, "engine:"])


def workflow_of(project):
    return kiln("pipeline", "github", cwd=project).stdout


def require_order(build, project, *options):
    """Buildkite's pipeline says which jobs are due, and what each must wait for."""
    steps = kiln_json("pipeline", "buildkite", *options, cwd=project)["steps"]
    needs = {
        step["key"].removeprefix("release--"): [
            key_of(need).removeprefix("release--") for need in step["depends_on"]
        ]
        for step in steps
        if step["key"] not in ("release", "release--plan")
    }
    assert sorted(build.ran) == sorted(needs)
    names = list(build.workflow["jobs"])[1:-1]
    places = {
        job: (stage, row, position)
        for stage in names
        for row, (jobs, _, _) in enumerate(json.loads(build.outputs[stage]))
        for position, job in enumerate(jobs)
    }
    for job, need in ((job, need) for job, own in needs.items() for need in own):
        shares_a_runner = places[need][:2] == places[job][:2] and places[need] < places[job]
        assert shares_a_runner or places[need][0] in build.workflow["jobs"][places[job][0]]["needs"]
    assert build.results["passed"] == "success"


@pytest.mark.needs("actionlint")
def test_vllms_workflow_is_small_and_stays_off_standard_runners(tmp_path):
    write(tmp_path, {"kiln.yaml": VLLM, "tests/test_it.py": ""})
    done = kiln("pipeline", "github", cwd=tmp_path)
    assert len(done.stdout.encode()) < 100_000
    require_valid(done.stdout, "vendor.github-workflows", tmp_path)
    assert "standard runners are too small for rocm, cuda," in done.stderr
    assert yaml.safe_load(done.stdout)["jobs"]["plan"]["runs-on"] == ["self-hosted", "linux", "x64"]


def test_this_repositorys_workflow_is_short():
    assert (ROOT / ".github/workflows/kiln.yml").read_text().count("\n") < 340


def test_more_steps_and_shards_leave_the_workflow_as_it_is_and_run_in_order(wide):
    before = workflow_of(wide)
    change(wide, chain(9), ("shards: 2", "shards: 5"))
    assert workflow_of(wide) == before
    build = rehearse(wide, NIGHTLY, before)
    require_order(build, wide, "--nightly")
    assert "step--cpu--arm64--link8" in build.ran
    assert build.placed["step--rocm--amd64--beta"]["runs-on"] == ["big", "zone=eu"]
    assert build.placed["test--rocm--amd64--kernels--4"]["runs-on"] == ["mi300"]


def test_a_release_runs_in_order_with_a_step_that_only_its_gpu_list_has(wide):
    change(wide, ("gpu_archs: gfx90a gfx942", "gpu_archs: gfx90a"))
    git(wide, "tag", "v2.0")
    build = rehearse(wide, {"GITHUB_REF": "refs/tags/v2.0"}, version="2.0", gpu_archs="gfx942")
    require_order(build, wide, "--release", "--version=2.0", "--gpu-archs=gfx942")
    assert {"step--rocm--amd64--beta", "promote--release--cpu", "pypi"} <= set(build.ran)


@given(
    st.lists(st.sets(st.integers(0, 40), max_size=3), max_size=40),
    st.integers(1, 5),
    st.sets(st.integers(0, 40), max_size=4),
)
def test_any_graph_fits_the_waves_in_order(edges, most, sharded):
    steps = [
        SimpleNamespace(id=number, needs={need % number for need in needs if number})
        for number, needs in enumerate(edges)
    ]
    found, done = waves(steps, most, sharded), []
    assert len(found) <= most
    for wave in found:
        earlier = set(done)
        for batch in wave:
            for position, job in enumerate(batch):
                assert job.needs <= earlier | {each.id for each in batch[:position]}
                if job.id in sharded and most > len(sharded):
                    assert job.needs <= earlier
                done.append(job.id)
    assert sorted(done) == list(range(len(steps)))


def test_a_chain_shares_a_runner_before_steps_that_could_run_side_by_side():
    needs = {"a": "", "b": "a", "c": "b", "x": "c", "y": "c", "z": "c"}
    found = waves([SimpleNamespace(id=name, needs=own) for name, own in needs.items()], 2)
    names = [["".join(job.id for job in batch) for batch in wave] for wave in found]
    assert names == [["abc"], ["x", "y", "z"]]


def test_more_jobs_than_a_matrix_takes_share_runners(wide):
    change(wide, ("paths: motor/", "shards: 150"), variants="cpu")
    build = rehearse(wide, failing="test--cpu--arm64--quick--149")
    assert len([job for job in set(build.ran) if job.startswith("test--")]) == 300
    for name, log in build.logs.items():
        if "--arm64" in log and name != "plan":
            assert build.placed[name]["runs-on"] == ["ubuntu-24.04-arm"]
    assert build.results["passed"] == "failure"


def test_a_failure_ends_its_row(wide):
    change(wide, ("setup: '", "setup: 'set +e; IFS=,; "), variants="rocm", waves=1)
    build = rehearse(wide, failing="step--rocm--amd64--alpha")
    assert build.logs["step--rocm--amd64--alpha"] == "step--rocm--amd64--alpha\n"
    assert (
        "step--rocm--amd64--engine"
        in build.placed["step--rocm--amd64--alpha"]["env"]["KILN_JOB_IDS"]
    )
    assert build.results["passed"] == "failure"


@pytest.mark.parametrize(
    "fault",
    [
        {"failing": "test--rocm--amd64--kernels--1"},
        {"failing": "step--rocm--amd64--alpha"},
        {"too_slow": "step--rocm--amd64--alpha"},
    ],
)
def test_a_broken_variant_holds_back_its_own_nightly_and_every_release(wide, fault):
    workflow = workflow_of(wide)
    nightly = rehearse(wide, NIGHTLY, workflow, **fault)
    promoted = {job for job in nightly.ran if job.startswith(("promote", "prune"))}
    assert promoted == {"promote--nightly--cpu", "promote--nightly--cuda13__0"}
    assert "index--nightly--rocm--amd64" not in nightly.ran
    git(wide, "tag", "v2.0")
    release = rehearse(wide, {}, workflow, version="2.0", **fault)
    assert not [job for job in release.ran if re.match("index|promote|pypi$", job)]
    assert nightly.results["passed"] == release.results["passed"] == "failure"


def test_a_job_gets_only_its_own_secrets_and_a_pull_request_none_of_a_releases(wide):
    own = ("    cpu: {gpu_runner: never}", "    linux/arm64: {secrets+: ARM}")
    change(wide, own, ("gpus: 1,", "gpus: 1, secrets: MODELS,"))
    secrets = {"AWS_ACCESS_KEY_ID": "for-anyone", "release/AWS_ACCESS_KEY_ID": "for-releases"}
    main = rehearse(wide, NIGHTLY, secrets=secrets)
    require_order(main, wide, "--nightly")
    del main.placed["passed"]
    for name, job in main.placed.items():
        assert job["env"]["AWS_ACCESS_KEY_ID"] == "for-releases"
        assert ("MODELS" in job["env"]) == ("--kernels--" in name)
        assert ("ARM" in job["env"]) == ("--arm64" in name)
    untrusted = rehearse(wide, PULL_REQUEST, secrets=secrets, nightly=True)
    assert {job.partition("--")[0] for job in untrusted.ran} == {"step", "wheels", "test"}
    assert "for-releases" not in json.dumps(untrusted.placed)


@pytest.mark.parametrize("value", ["cpu", "ubuntu", '{\n"type": "service_account"\n}'])
def test_a_secret_that_resembles_the_plan_does_not_make_github_drop_it(wide, value):
    change(wide, variants="cpu")
    build = rehearse(wide, secrets={"AWS_ACCESS_KEY_ID": value})
    assert "wheels--cpu--amd64" in build.ran
    assert build.results["passed"] == "success"


def test_a_jobs_limit_fits_its_runner_and_its_steps_timeout(wide):
    change(wide, ("needs: alpha, variants", "timeout: 20h, needs: alpha, variants"))
    limits = {name: job["timeout-minutes"] for name, job in rehearse(wide).placed.items()}
    assert limits["step--cpu--amd64--alpha"] == 360
    assert limits["step--rocm--amd64--alpha"] == 720
    assert limits["step--rocm--amd64--beta"] == 20 * 60 + 30
    steps = {step["key"]: step for step in kiln_json("pipeline", "buildkite", cwd=wide)["steps"]}
    assert steps["step--rocm--amd64--beta"]["timeout_in_minutes"] == 20 * 60 + 30


@pytest.mark.parametrize(
    ("replacements", "ci", "cause"),
    [
        (
            [],
            {"timeout": "7h"},
            "ci.timeout is 7h 00m, but GitHub ends a job on ubuntu-24.04 after",
        ),
        ([], {"timeout": "121h", "runner": "own"}, "after 120h"),
        ([("secrets: TOKEN", "timeout: 6h")], {}, 'kiln.yaml:8: the timeout of "alpha" is 6h'),
        ([("paths: motor/", "timeout: 6h")], {}, "Make it at most 5h 30m"),
        (
            [("needs: alpha}", "needs: alpha, timeout: 3h}"), ("secrets: TOKEN", "timeout: 3h")],
            {"waves": 1},
            "raise ci.waves",
        ),
        ([], {"large": "true", "runner": "ubuntu-latest"}, "6 hours and 14 GB of disk"),
        (
            [("alpha: {", "torch: {source: {path: beta}}\n  alpha: {")],
            {"runner": "ubuntu-22.04"},
            "14 GB",
        ),
        ([], {"runner": "ubuntu-slim"}, "after 15 minutes"),
    ],
)
def test_what_a_runner_cannot_finish_is_refused_when_written(wide, replacements, ci, cause):
    change(wide, *replacements, **ci)
    assert cause in kiln("pipeline", "github", cwd=wide, code=2).stderr


@pytest.mark.parametrize(
    ("module", "limit", "cause"),
    [(github, "_MOST_BYTES", "over 500 KB"), (github, "_MOST_CHARACTERS", "over the 1 MB")],
)
def test_what_is_too_large_for_github_is_refused_when_written(
    wide, monkeypatch, module, limit, cause
):
    monkeypatch.setattr(module, limit, 1000)
    assert cause in kiln("pipeline", "github", cwd=wide, code=2).stderr


@pytest.mark.needs("jq")
@pytest.mark.parametrize("before", [None, {"cgroup-parent": "/job", "features": {"cdi": True}}])
def test_a_hosted_runners_docker_gets_the_containerd_store_and_keeps_its_settings(
    wide, tmp_path, before
):
    step = kiln_json("pipeline", "github", cwd=wide)["jobs"]["wave1--cpu"]["steps"][0]
    assert step["if"] == "runner.environment == 'github-hosted'"
    if before:
        write(tmp_path, {"daemon.json": json.dumps(before)})
    sudo = 'sudo() { case "$1" in cat|tee) "$1" daemon.json;; *) echo "$*";; esac; }'
    command = ["bash", "-eo", "pipefail", "-c", f"{sudo}\n{step['run']}"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ, text=True)
    assert printed.endswith("systemctl restart docker\n")
    after = json.loads((tmp_path / "daemon.json").read_text())
    assert after["features"].pop("containerd-snapshotter") is True
    assert after == (before or {"features": {}})


def test_the_upload_token_and_the_signing_key_reach_only_the_jobs_that_use_them(wide):
    names = "AWS_ACCESS_KEY_ID TWINE_PASSWORD PYPI_USER SIGNER COSIGN_PASSWORD"
    change(
        wide,
        ("secrets: AWS_ACCESS_KEY_ID", f"secrets: {names}"),
        ("setup: '", "setup: 'export TWINE_USERNAME=$PYPI_USER; "),
        sign="env://SIGNER",
        variants="cuda13.0",
    )
    git(wide, "tag", "v2.0")
    release = rehearse(wide, {"GITHUB_REF": "refs/tags/v2.0"}, version="2.0")
    assert release.results["passed"] == "success"
    del release.placed["passed"]
    for name, job in release.placed.items():
        expected = {"AWS_ACCESS_KEY_ID"}
        expected |= {"TWINE_PASSWORD", "PYPI_USER"} if name == "pypi" else set()
        expected |= (
            {"SIGNER", "COSIGN_PASSWORD"} if name.startswith(("images", "promote")) else set()
        )
        assert job["env"].keys() & names.split() == expected, name
    assert {"plan", "pypi", "images--cuda13__0--amd64"} <= release.placed.keys()


def test_a_job_that_pulls_its_image_gets_no_secret_of_a_step_and_cannot_push(wide):
    change(wide, image_store="localhost:1/cache", permissions="{packages: write}", variants="cpu")
    jobs = kiln_json("pipeline", "github", cwd=wide)["jobs"]
    for name, pushes in {"plan": False, "test--cpu": False, "package--cpu": True}.items():
        assert ("secrets.TOKEN" in json.dumps(jobs[name])) == pushes
        assert (jobs[name].get("permissions", {}).get("packages") != "read") == pushes
    assert jobs["passed"]["permissions"] == {}
    for step, needs in {"system": False, "alpha": True, "engine": True}.items():
        said = kiln("pipeline", "job", f"step--cpu--amd64--{step}", "--dry-run", cwd=wide).stdout
        assert ("--secret=TOKEN" in said) == needs


@pytest.mark.parametrize("host", ["github", "buildkite"])
def test_a_login_is_written_into_no_pipeline(wide, host):
    change(wide, ("setup: '", "setup: 'echo https://me:hunter22@git.example/x; "))
    said = kiln("pipeline", host, cwd=wide, code=2).stderr
    assert "ci.setup holds a login" in said
    assert "hunter22" not in said


def test_pull_requests_may_not_be_given_the_store_of_releases(wide, tmp_path):
    change(wide, pull_requests=f"{{store: '{tmp_path}/shared/'}}")
    said = kiln("pipeline", "buildkite", f"--store={tmp_path}/shared", cwd=wide, code=2).stderr
    assert "which releases read" in said


def test_a_reviewer_sees_which_jobs_publish_and_with_what(wide):
    text = workflow_of(wide)
    jobs = yaml.safe_load(text)["jobs"]
    listed = re.findall(r"(?m)^#   ([\w-]+): ", text)
    assert listed == [name for name in jobs if re.match("index|promote|pypi$|prune", name)]
    access = "Secrets: AWS_ACCESS_KEY_ID, TOKEN. May write: id-token."
    assert f"#   pypi: Publish to PyPI. {access}\n" in text
    own = text.partition(f"\n  pypi: # {access}\n")[2].partition("\n  passed:")[0]
    assert "kiln pipeline job pypi " in own
    assert "AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}" in own
    names = [job["name"] for name, job in jobs.items() if name not in ("plan", "passed")]
    assert len(set(names)) == len(names)
    for name in listed:
        assert "github.ref == 'refs/heads/main' || github.ref_type == 'tag'" in jobs[name]["if"]


def test_only_the_upload_can_prove_itself_to_pypi_and_only_without_a_password(wide):
    def identified():
        document = kiln_json("pipeline", "github", cwd=wide)
        assert "id-token" not in document["permissions"]
        jobs = document["jobs"].items()
        return {
            n: job["environment"] for n, job in jobs if "id-token" in job.get("permissions", ())
        }

    assert "'release'" in identified().pop("pypi")
    change(wide, ("  environment: release\n", ""))
    assert identified() == {"pypi": "pypi"}
    change(wide, ("secrets: AWS_ACCESS_KEY_ID", "secrets: TWINE_PASSWORD"))
    assert identified() == {}
    change(wide, ("  environment: release\n", ""), aws_role="arn:aws:iam::123456789012:role/r")
    assert "Set ci.environment" in kiln("pipeline", "github", cwd=wide).stderr


def test_the_check_for_pypi_gets_the_address_and_not_the_password(wide):
    change(wide, ("secrets: AWS_ACCESS_KEY_ID", "secrets: TWINE_PASSWORD TWINE_REPOSITORY_URL"))
    jobs = kiln_json("pipeline", "github", cwd=wide)["jobs"]
    given = {name: re.findall(r"secrets.TWINE_(\w+)", json.dumps(jobs[name])) for name in jobs}
    assert {name: own for name, own in given.items() if own} == {
        "pypi-check": ["REPOSITORY_URL"],
        "pypi": ["PASSWORD", "REPOSITORY_URL"],
    }


SCCACHE = "s3://builds/objects"
SHARDED = ("needs: alpha}", "needs: alpha, shards: 3}")
SHARDS = [f"shard--cuda13__0--amd64--engine--{number}" for number in (1, 2, 3)]


def with_shards(project, *replacements, **ci):
    settings = {"store": project.parent / "shared", "sccache": SCCACHE, "variants": "cuda13.0"}
    given = {key: value for key, value in (settings | ci).items() if value}
    change(project, *(replacements or [SHARDED]), **given)


@pytest.mark.needs("actionlint")
def test_shards_run_after_a_steps_dependencies_and_before_its_own_job(wide, tmp_path):
    keys = kiln_json("plan", "cuda13.0", cwd=wide)["steps"]
    with_shards(wide)
    assert kiln_json("plan", "cuda13.0", cwd=wide)["steps"] == keys
    require_valid(workflow_of(wide), "vendor.github-workflows", tmp_path)
    require_valid(kiln("pipeline", "buildkite", cwd=wide).stdout, "vendor.buildkite", tmp_path)
    require_order(build := rehearse(wide), wide)
    assert [job for job in build.ran if job.startswith("shard")] == SHARDS
    steps = {step["key"]: step for step in kiln_json("pipeline", "buildkite", cwd=wide)["steps"]}
    assert steps[SHARDS[0]]["depends_on"] == ["step--cuda13__0--amd64--alpha"]
    assert [key for key, step in steps.items() if step.get("soft_fail")] == SHARDS
    assert steps["step--cuda13__0--amd64--engine"]["depends_on"] == [
        "step--cuda13__0--amd64--alpha",
        *({"step": shard, "allow_failure": True} for shard in SHARDS),
    ]
    command = kiln("pipeline", "job", SHARDS[2], "--dry-run", cwd=wide).stdout
    assert f"--sccache={SCCACHE} --secret=TOKEN --locked --target=engine --shard=3/3 " in command


@pytest.mark.parametrize("fault", ["failing", "too_slow"])
def test_a_broken_shard_stops_nothing_and_a_broken_dependency_stops_its_shards(wide, fault):
    with_shards(wide)
    build = rehearse(wide, NIGHTLY, **{fault: SHARDS[1]})
    assert build.results[SHARDS[1]] != "success"
    assert {"step--cuda13__0--amd64--engine", "promote--nightly--cuda13__0"} <= set(build.ran)
    assert build.results["passed"] == "success"
    build = rehearse(wide, **{fault: "step--cuda13__0--amd64--alpha"})
    assert not [job for job in build.ran if "engine" in job]
    assert build.results["passed"] == "failure"


def test_too_few_waves_never_put_shards_before_a_dependency(wide):
    own = ("needs: link1, variants", "shards: 2, needs: link1, variants")
    with_shards(wide, chain(5), own, SHARDED, variants="cpu", waves=1)
    require_order(build := rehearse(wide), wide)
    assert {"shard--cpu--arm64--link2--2", "shard--cpu--amd64--engine--3"} <= set(build.ran)


@pytest.mark.parametrize(
    ("ci", "advice"),
    [
        ({"sccache": None}, "Set ci.sccache to an S3 address"),
        ({"sccache": f"'{SCCACHE}?anonymous'"}, "without `anonymous`"),
        ({"store": None}, "each shard would build its dependencies again. Set ci.store"),
    ],
)
def test_shards_that_could_not_help_are_left_out_with_what_to_set(wide, monkeypatch, ci, advice):
    monkeypatch.delenv("KILN_STORE")
    with_shards(wide, **ci)
    done = kiln("pipeline", "buildkite", cwd=wide)
    assert advice in done.stderr
    assert "shard--" not in done.stdout
    if "sccache" in ci:
        assert advice in kiln("pipeline", "job", SHARDS[0], cwd=wide, code=2).stderr


def test_the_repositorys_variable_may_name_the_shards_cache(wide):
    with_shards(wide, sccache=None)
    done = kiln("pipeline", "github", cwd=wide)
    assert "Set ci.sccache, or the repository variable KILN_SCCACHE" in done.stderr
    assert SHARDS[0] not in rehearse(wide, workflow=done.stdout).ran
    assert (
        SHARDS[0] in rehearse(wide, workflow=done.stdout, variables={"KILN_SCCACHE": SCCACHE}).ran
    )


def test_shards_share_a_cache_with_their_step_and_only_trusted_ones_with_releases(wide):
    with_shards(wide)
    commit(wide, {})
    git(wide, "tag", "v2.0")

    def cache_of(*options, env=None):
        jobs = (SHARDS[0], "step--cuda13__0--amd64--engine")
        said = (kiln("pipeline", "job", j, "--dry-run", *options, cwd=wide, env=env) for j in jobs)
        (cache,) = {re.search(r"--sccache=(\S+)", done.stdout)[1] for done in said}
        return cache

    assert cache_of(env={"GITHUB_ACTIONS": "true", **PULL_REQUEST}) == f"{SCCACHE}/pull-requests"
    assert cache_of("--release", "--version=2.0") == SCCACHE
    assert cache_of("--release", "--version=2.0", "--force").startswith(f"{SCCACHE}/forced/")


@pytest.mark.slow
@pytest.mark.needs("actionlint")
def test_more_shards_than_a_host_takes_at_once_all_run(wide, tmp_path):
    with_shards(wide, ("needs: alpha}", "needs: alpha, timeout: 5h, shards: 256}"), variants="cpu")
    commit(wide, {})
    assert len([job for job in set(rehearse(wide).ran) if job.startswith("shard")]) == 512
    build = Buildkite(wide, tmp_path, {})
    assert build.execute("start", build.steps["start"]["command"], {}) == 0
    build._take_uploads()
    assert len([key for key in build.steps if key.startswith("shard")]) == 512


def test_a_shard_stops_itself_before_its_host_would_cancel_it(wide, tmp_path):
    with relaying() as silent:
        silent.answer = lambda request: time.sleep(30)
        store = f"'s3://builds/kiln?endpoint=http://{silent.address}&region=x'"
        with_shards(wide, store=store, sccache=store, timeout="2s")
        env = {"GITHUB_STEP_SUMMARY": tmp_path / "summary", "TOKEN": "of-alpha"}
        env |= {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
        done = kiln("pipeline", "job", SHARDS[0], cwd=wide, env=env, code=1)
    assert "before its job's time limit" in done.stderr
    assert "The step's own job compiles the rest" in (tmp_path / "summary").read_text()
