"""A project with several variants, whose pipelines are written and planned but never build."""

import os
import re
import shlex
import subprocess

from ci_hosts import GitHub
from support import commit, kiln, python_project, write

STACK = """
name: wide
default_variant: cuda13.0
variants:
  rocm: {toolchain: {extends: debian-rocm, image: IMAGE}, gpu_archs: gfx90a gfx942}
  cuda13.0: {toolchain: {extends: debian-cuda, image: IMAGE}, gpu_archs: 9.0}
  cpu: {toolchain: {extends: debian-cpu, image: IMAGE}, platforms: linux/amd64 linux/arm64}
components:
  alpha: {source: {path: alpha}, secrets: TOKEN}
  beta: {source: {path: beta}, needs: alpha, variants: rocm, supported_gpu_archs: gfx942}
engine: {source: {path: motor}, needs: alpha}
release: {index: s3://downloads/wheels, staging: r.example/ci, repositories: r.example/engine}
tests:
  areas:
    quick: {command: "true", paths: motor/}
    kernels: {command: "true", gpus: 1, shards: 2}
ci:
  pypi: true
  environment: release
  secrets: AWS_ACCESS_KEY_ID
  setup: 'echo "$HOME ${PATH}" >/dev/null'
  when:
    rocm: {runner: big zone=eu, gpu_runner: mi300}
    cpu: {gpu_runner: never}
""".replace("IMAGE", f"r.example/never-pulled@sha256:{'0' * 64}")
NIGHTLY = {"GITHUB_EVENT_NAME": "schedule"}


def make(folder):
    files = {**python_project("alpha"), **python_project("beta"), **python_project("motor")}
    write(folder, files | {"kiln.yaml": STACK, "tests/test_it.py": ""})
    kiln("lock", cwd=folder)
    commit(folder, {})
    return folder


class Rehearsal(GitHub):
    """Plans with kiln. Every other script runs in a shell where kiln only names its job."""

    # The job that fails, and the one that GitHub ends at its time limit.
    failing = too_slow = None

    def execute(self, name, script, env):
        if planning := re.search(r'(?m)^kiln (.*) >>"\$GITHUB_OUTPUT"$', script):
            done = kiln(*shlex.split(planning[1]), cwd=self.repository, env=env, code=None)
            write(self.folder, {"OUTPUT": done.stdout})
            self.logs[name] = done.stderr
        else:
            kiln_function = f'kiln() {{ echo "$3"; test "$3" != "{self.failing}"; }}'
            command = ["bash", "-eo", "pipefail", "-c", f"{kiln_function}\n{script}"]
            done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
            self.logs[name] = done.stdout
        self.codes[name] = done.returncode
        return done.returncode

    def conclusion(self, name, code):
        return "cancelled" if name == self.too_slow else super().conclusion(name, code)

    @property
    def ran(self):
        return [job for name, log in self.logs.items() if name != "plan" for job in log.split()]


def rehearse(project, env=(), workflow=None, failing=None, too_slow=None, **options):
    build = Rehearsal(project, project.parent, dict(env))
    build.failing, build.too_slow = failing, too_slow
    return build.run(workflow or kiln("pipeline", "github", cwd=project).stdout, **options)
