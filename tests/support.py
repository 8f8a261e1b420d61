"""What unit tests and container tests share."""

import json
import os
import subprocess
import sys
import textwrap
import time
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kiln.host import engines

ROOT = Path(__file__).resolve().parent.parent
KILN = [sys.executable, "-m", "kiln"]


@dataclass
class Built:
    out: Path
    receipt: dict
    log: str

    @property
    def image(self):
        return self.receipt["images"][self.receipt["target"]]["loaded"]

    def step(self, name):
        return next(step for step in self.receipt["steps"] if step["name"] == name)

    def wheel(self, step):
        name = next(wheel["filename"] for wheel in self.receipt["wheels"] if wheel["step"] == step)
        return self.out / "wheels" / name

    @property
    def hashes(self):
        return {wheel["filename"]: wheel["sha256"] for wheel in self.receipt["wheels"]}


def kiln(*arguments, cwd=ROOT, env=None, code=0, **options):
    """Run the command line, and check its exit code."""
    done = subprocess.run(
        [*KILN, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        **options,
    )
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr.partition("error:")[0]
    return done


def kiln_json(*arguments, **options):
    return json.loads(kiln(*arguments, "--json", **options).stdout)


def buildx_bake(project, *arguments, env=None):
    buildx = engines.find_buildx()
    files = ["-f", ROOT / "bake/docker-bake.hcl", "-f", "graph.json"]
    done = subprocess.run(
        [*buildx.command, "bake", "--allow=network.host", *files, *arguments],
        cwd=project,
        env={**os.environ, **buildx.env, **(env or {})},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text).lstrip("\n"))
    return folder


def python_project(name, code="", folder=None):
    """The files of a pure Python project."""
    folder = folder or name
    return {
        f"{folder}/pyproject.toml": f"""
            [build-system]
            requires = ["hatchling"]
            build-backend = "hatchling.build"
            [project]
            name = "{name}"
            version = "1.0"
            """,
        f"{folder}/{name}/__init__.py": code,
    }


def make_wheel(path, files, requires=(), python=None):
    """Write a valid wheel, with these files beside its metadata."""
    name, version, *tag = path.stem.split("-")
    info = f"{name}-{version}.dist-info"
    files = {
        **files,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + (f"Requires-Python: {python}\n" if python else "")
        + "".join(f"Requires-Dist: {each}\n" for each in requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {'-'.join(tag)}\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for file, content in files.items():
            # A bare name would be stamped with the clock, and equal wheels would differ.
            archive.writestr(zipfile.ZipInfo(file), content)
    return path


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


def commit(folder, files):
    write(folder, files)
    if not (folder / ".git").exists():
        git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message", "change")
    return git(folder, "rev-parse", "HEAD")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.05)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def processes_with(text):
    """The ids of the processes whose command line or environment holds the text."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if any(text.encode() in (folder / n).read_bytes() for n in ("cmdline", "environ")):
                found.append(int(folder.name))
    return found
