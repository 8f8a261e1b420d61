"""Fakes of Buildkite and GitHub Actions, from their docs. Each job is a real process."""

import json
import os
import re
import subprocess
import sys
import tempfile
import uuid
from dataclasses import dataclass, field
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import yaml
from check_jsonschema.builtin_schemas import get_builtin_schema
from github_expressions import as_text, evaluate, filled, is_true
from jsonschema.validators import validator_for
from ruamel.yaml import YAML
from support import git, write

AGENT = f"""#!{sys.executable} -S
import json, os, pathlib, sys, time, uuid
build, words = pathlib.Path(os.environ["FAKE_BUILD"]), sys.argv[1:]
if words[:2] == ["pipeline", "upload"]:
    (build / f"upload-{{time.time_ns()}}").write_text(sys.stdin.read())
elif words[:2] == ["meta-data", "get"]:
    print(json.loads((build / "answers").read_text()).get(words[2], words[4]), end="")
elif words == ["oidc", "request-token", "--audience", "sts.amazonaws.com"]:
    print(f"identity-{{uuid.uuid4().hex}}")
elif words[0] == "annotate":
    (build / f"said-{{words[4]}}").write_text(f"{{words[2]}}: {{sys.stdin.read()}}")
else:
    sys.exit(2)
"""


@cache
def validator(schema):
    content = get_builtin_schema(schema)
    return validator_for(content)(content)


def require_valid(text, schema, folder):
    # GitHub reads YAML 1.2, where the key `on` is no boolean.
    validator(schema).validate(YAML(typ="safe", pure=True).load(text))
    if "github" in schema:
        (file := Path(folder, f"{uuid.uuid4().hex}.yml")).write_text(text)
        command = ["actionlint", "-ignore", 'label ".*" is unknown', file]
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
        assert done.returncode == 0, done.stdout + done.stderr


def key_of(need):
    """The key in an entry of Buildkite's `depends_on`."""
    return need["step"] if isinstance(need, dict) else need


@dataclass
class Host:
    """One build of the repository's HEAD."""

    repository: Path
    scratch: Path
    env: dict
    # Each job's exit code, output and workspace, in the order in which they ran.
    codes: dict = field(default_factory=dict)
    logs: dict = field(default_factory=dict)
    workspaces: dict = field(default_factory=dict)

    def __post_init__(self):
        self.folder = Path(tempfile.mkdtemp(dir=self.scratch))

    def execute(self, name, script, env):
        job = Path(tempfile.mkdtemp(dir=self.folder))
        git(job, "clone", "--quiet", str(self.repository), "workspace")
        path = os.pathsep.join(
            [str(self.folder), str(Path(sys.executable).parent), os.environ["PATH"]]
        )
        env = {**os.environ, **self.env, **env, "PATH": path, "XDG_CACHE_HOME": str(job / "cache")}
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", script],
            cwd=job / "workspace",
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.codes[name], self.logs[name] = done.returncode, done.stdout
        self.workspaces[name] = job / "workspace"
        return done.returncode

    def require_green(self):
        assert not {name: self.logs[name] for name, code in self.codes.items() if code}, "\n".join(
            self.logs[name] for name, code in self.codes.items() if code
        )


class Buildkite(Host):
    def __post_init__(self):
        super().__post_init__()
        write(self.folder, {"buildkite-agent": AGENT})
        (self.folder / "buildkite-agent").chmod(0o755)
        own = {
            "BUILDKITE": "true",
            "BUILDKITE_BUILD_ID": uuid.uuid4().hex,
            "FAKE_BUILD": str(self.folder),
        }
        self.env = {
            "BUILDKITE_BRANCH": "main",
            "BUILDKITE_PULL_REQUEST": "false",
            **own,
            **self.env,
        }
        self.steps = {"start": {"command": "kiln pipeline buildkite --upload"}}

    def run(self, answers=None):
        """Up to the gate, or with answers through it."""
        while ready := [
            (key, step)
            for key, step in self.steps.items()
            if key not in self.codes
            and all(map(self._is_met, step.get("depends_on", ())))
            and ("command" in step or answers)
        ]:
            key, step = ready[0]
            if "block" in step:
                assert answers.keys() <= {each["key"] for each in step["fields"]}
                (self.folder / "answers").write_text(json.dumps(answers))
                self.codes[key] = 0
            else:
                self.execute(key, step["command"], {"BUILDKITE_STEP_ID": key})
                self._take_uploads()
        return self

    def _is_met(self, need):
        if isinstance(need, dict) and need["allow_failure"]:
            return need["step"] in self.codes
        return self.codes.get(need) == 0

    @property
    def passed(self):
        return not any(
            code and not self.steps[key].get("soft_fail") for key, code in self.codes.items()
        )

    def _take_uploads(self):
        for file in sorted(self.folder.glob("upload-*")):
            require_valid(file.read_text(), "vendor.buildkite", self.folder)
            text = re.sub(
                r"\$(\$|\{?(\w+)\}?)",
                lambda found: self.env.get(found[2], "") if found[2] else "$",
                file.read_text(),
            )
            steps = yaml.safe_load(text)["steps"]
            assert len(steps) <= 500
            for step in steps:
                assert step["key"] not in self.steps
                assert all(key_of(need) in self.steps for need in step["depends_on"])
                self.steps[step["key"]] = step
            file.unlink()

    @property
    def said(self):
        return "\n".join(file.read_text() for file in self.folder.glob("said-*"))


class GitHub(Host):
    """Its runners are self-hosted, whatever their labels. A row is named by its first ID."""

    def run(self, text, variables=(), secrets=(), identity=(), **inputs):
        """`secrets` may hold those of an environment, as `ENVIRONMENT/NAME`.

        `identity` are the variables of a job that may ask for an identity token.
        """
        self.identity = dict(identity)
        assert len(text.encode()) <= 512_000
        self.workflow, self.secrets = yaml.safe_load(text), dict(secrets)
        # Of each row that ran, and of each job that ran none.
        self.results, self.placed, self.outputs = {}, {}, {}
        env = {"GITHUB_ACTIONS": "true", "GITHUB_RUN_ID": uuid.uuid4().hex}
        env |= {"GITHUB_EVENT_NAME": "push", "GITHUB_REF": "refs/heads/main", **self.env}
        env |= {f"GITHUB_{name}": str(self.folder / name) for name in ("OUTPUT", "STEP_SUMMARY")}
        given = {f"inputs.{key}": value for key, value in inputs.items()}
        given |= {f"vars.{key}": value for key, value in dict(variables).items()}
        given |= {"github.ref": env["GITHUB_REF"], "runner.environment": "self-hosted"}
        given["github.ref_type"] = "tag" if "/tags/" in env["GITHUB_REF"] else "branch"
        jobs, self.stages = self.workflow["jobs"], {}
        order = TopologicalSorter({name: job.get("needs", ()) for name, job in jobs.items()})
        for name in order.static_order():
            known = given | {f"needs.plan.outputs.{k}": v for k, v in self.outputs.items()}
            results = {f"needs.{n}.result": self.stages[n] for n in jobs[name].get("needs", ())}
            known |= results | {"needs.*.result": list(results.values())}
            self.stages[name] = self._run_job(name, jobs[name], known, env)
        return self

    def _run_job(self, name, job, known, env):
        try:
            if not is_true(evaluate(job.get("if", "true"), known)):
                return self.results.setdefault(name, "skipped")
            rows = [None]
            if strategy := job.get("strategy"):
                assert strategy["fail-fast"] is False
                rows = evaluate(strategy["matrix"]["row"], known)
                assert 0 < len(rows) <= 256
        except json.JSONDecodeError:
            return self.results.setdefault(name, "failure")
        results = {
            self._run_row(row[0][0] if row else name, job, known | {"matrix.row": row}, env)
            for row in rows
        }
        return next(each for each in ("failure", "cancelled", "success") if each in results)

    def _run_row(self, name, job, known, env):
        assert name not in self.results
        self.placed[name] = placed = {
            key: filled(job.get(key), known)
            for key in ("runs-on", "timeout-minutes", "environment")
        }
        placed["permissions"] = job.get("permissions", self.workflow["permissions"])
        for prefix in ("", f"{placed['environment']}/"):
            known = known | {
                f"secrets.{key.removeprefix(prefix)}": value for key, value in self.secrets.items()
            }
        steps = [step for step in job["steps"] if is_true(evaluate(step.get("if", "true"), known))]
        (step,) = (step for step in steps if "run" in step)
        assert "${{" not in step["run"]
        variables = self.workflow["env"] | step["env"]
        placed["env"] = own = {key: as_text(filled(v, known)) for key, v in variables.items()}
        if placed["permissions"].get("id-token") == "write":
            env = env | self.identity
        self.results[name] = result = self.conclusion(
            name, self.execute(name, step["run"], env | own)
        )
        if "outputs" in job and result == "success":
            text = (self.folder / "OUTPUT").read_text()
            assert len(text.encode("utf-16")) <= 1_000_000
            outputs = dict(line.split("=", 1) for line in text.splitlines())
            assert outputs.keys() == job["outputs"].keys()
            masked = [line for k, v in own.items() if k in self.secrets for line in v.splitlines()]
            self.outputs = {k: v for k, v in outputs.items() if not any(m in v for m in masked)}
        return result

    def conclusion(self, name, code):
        return "failure" if code else "success"

    @property
    def said(self):
        return (self.folder / "STEP_SUMMARY").read_text()


class TrustedPublishing:
    """GitHub's token service and PyPI's exchange, as in PyPI's docs and its warehouse/oidc."""

    def __init__(self):
        self.knows_publisher, self.status = True, 200
        self.identities, self.tokens = [], []

    def __call__(self, request):
        if request.path == "/_/oidc/audience":
            return self.status, {}, b'{"audience": "testpypi"}'
        if request.path == "/token?api-version=2.0&audience=testpypi":
            assert request.headers["Authorization"] == "Bearer of-the-job"
            self.identities.append(f"identity-{len(self.tokens)}")
            return 200, {}, json.dumps({"value": self.identities[-1]}).encode()
        if (request.method, request.path) == ("POST", "/_/oidc/mint-token"):
            # An identity token is taken once.
            self.identities.remove(json.loads(request.body)["token"])
            if not self.knows_publisher:
                why = "valid token, but no corresponding publisher"
                errors = [{"code": "invalid-publisher", "description": why}]
                refusal = {"message": "Token request failed", "errors": errors}
                return 422, {}, json.dumps(refusal).encode()
            self.tokens.append(f"pypi-minted-{len(self.tokens)}")
            return 200, {}, json.dumps({"success": True, "token": self.tokens[-1]}).encode()
        return None
