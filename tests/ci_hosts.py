"""Fakes of Buildkite and GitHub Actions, from their docs. Each job is a real process."""

import json
import os
import re
import subprocess
import sys
import tempfile
import uuid
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path

import yaml
from support import git, write

AGENT = f"""#!{sys.executable}
import json, os, pathlib, sys, uuid
build, words = pathlib.Path(os.environ["FAKE_BUILD"]), sys.argv[1:]
if words[:2] == ["pipeline", "upload"]:
    (build / f"upload-{{uuid.uuid4().hex}}").write_text(sys.stdin.read())
elif words[:2] == ["meta-data", "get"]:
    print(json.loads((build / "answers").read_text()).get(words[2], words[4]), end="")
elif words[0] == "annotate":
    (build / f"said-{{words[4]}}").write_text(f"{{words[2]}}: {{sys.stdin.read()}}")
else:
    sys.exit(2)
"""


def require_valid(text, schema, folder):
    (file := Path(folder, f"{uuid.uuid4().hex}.yml")).write_text(text)
    commands = [[sys.executable, "-m", "check_jsonschema", f"--builtin-schema={schema}", file]]
    commands += [["actionlint", "-ignore", 'label ".*" is unknown', file]] * ("github" in schema)
    for command in commands:
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
        assert done.returncode == 0, done.stdout + done.stderr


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
            and all(self.codes.get(need) == 0 for need in step.get("depends_on", ()))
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

    def _take_uploads(self):
        for file in self.folder.glob("upload-*"):
            require_valid(file.read_text(), "vendor.buildkite", self.folder)
            text = re.sub(
                r"\$(\$|\{?(\w+)\}?)",
                lambda found: self.env.get(found[2], "") if found[2] else "$",
                file.read_text(),
            )
            for step in yaml.safe_load(text)["steps"]:
                assert step["key"] not in self.steps
                self.steps[step["key"]] = step
            file.unlink()

    @property
    def said(self):
        return "\n".join(file.read_text() for file in self.folder.glob("said-*"))


class GitHub(Host):
    def run(self, text, variables=(), **inputs):
        workflow, outputs = yaml.safe_load(text), {}
        jobs, self.results = workflow["jobs"], {}
        env = {"GITHUB_ACTIONS": "true", "GITHUB_RUN_ID": uuid.uuid4().hex}
        env |= {"GITHUB_EVENT_NAME": "push", "GITHUB_REF": "refs/heads/main", **self.env}
        env |= {f"GITHUB_{name}": str(self.folder / name) for name in ("OUTPUT", "STEP_SUMMARY")}
        for name in TopologicalSorter(
            {k: job.get("needs", ()) for k, job in jobs.items()}
        ).static_order():
            job = jobs[name]
            known = {f"inputs.{key}": value for key, value in inputs.items()}
            known |= {f"vars.{key}": value for key, value in dict(variables).items()}
            known |= {f"needs.plan.outputs.{key}": value for key, value in outputs.items()}
            known["needs.*.result"] = [self.results[need] for need in job.get("needs", ())]
            if not evaluate(job.get("if", "${{ always() }}"), known):
                self.results[name] = "skipped"
                continue
            (step,) = (step for step in job["steps"] if "run" in step)
            own = {
                k: as_text(evaluate(v, known)) for k, v in (workflow["env"] | step["env"]).items()
            }
            assert "${{" not in step["run"]
            self.results[name] = (
                "failure" if self.execute(name, step["run"], env | own) else "success"
            )
            if name == "plan" and self.results[name] == "success":
                lines = (self.folder / "OUTPUT").read_text().splitlines()
                outputs = dict(line.split("=", 1) for line in lines)
                assert outputs.keys() == job["outputs"].keys()
        return self

    @property
    def said(self):
        return (self.folder / "STEP_SUMMARY").read_text()


def evaluate(expression, known):
    """As much of GitHub's expressions as the workflow uses."""
    code = re.sub(r"!(?!=)", " not ", expression.removeprefix("${{").removesuffix("}}"))
    code = re.sub(r"\b(?:inputs|vars|needs|secrets)\.[\w.*]+", r"get('\g<0>')", code)
    functions = {
        "get": lambda name: known.get(name, ""),
        "contains": lambda listed, item: item in listed,
        "always": lambda: True,
        "cancelled": lambda: False,
    }
    return eval(code.replace("&&", "and").replace("||", "or").strip(), functions)


def as_text(value):
    return json.dumps(value) if isinstance(value, bool) else value
