"""Runs one job of a pipeline, and says on the build's page what came of it."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import anyio

from kiln import process
from kiln.errors import ServiceError
from kiln.host import annotations
from kiln.host.folders import own_folder
from kiln.host.work import work_folder
from kiln.pipelines.commands import Command, artifacts, commands, shown
from kiln.pipelines.jobs import Job, is_for_pypi, is_for_signing
from kiln.pipelines.planning import has_test_image
from kiln.pipelines.run import Run
from kiln.report import markdown, markup
from kiln.report.files import SUMMARY

# A command is told its places, and must not find others that this run may not use.
_UNSET = dict.fromkeys(("KILN_STORE", "KILN_IMAGE_STORE", "KILN_SCCACHE", "KILN_LAYER_CACHE"), "")
_PAUSE_SECONDS = 5


async def perform(run: Run, job: Job, retries: int, say: Callable[[str], None]) -> int:
    """Returns the exit code of its first command that fails."""
    if job.kind == "test-image" and await has_test_image(run, job.targets[0]):
        say("This commit's test image exists.")
        return 0
    own_folder()
    summary = Path(artifacts(job), SUMMARY)
    summary.unlink(missing_ok=True)
    with work_folder() as work:
        todo, code, printed = commands(run, job, work / "out"), 0, ""
        for command in todo:
            code, printed = await _attempts(command, _unset(job, command), retries, work, say)
            print(printed, end="", flush=True)
            if code:
                break
    # `kiln test` posts its own, if it gets that far.
    if job.kind == "test" and summary.is_file():
        return code
    if (
        text := _failure(job, command, code, summary)
        if code
        else _success(job, todo, printed, summary)
    ):
        annotations.post(text, "error" if code else "success", job.id, say)
    elif annotations.is_retry():
        # It takes the place of the failure that the earlier try posted.
        annotations.post(f"{markup.text(job.label)} passed on a retry.\n", "success", job.id, say)
    return code


def _unset(job: Job, command: Command) -> dict[str, str]:
    """A Buildkite agent gives every job the same variables. Only one command may use these."""
    uploads = command[:2] == ["publish", "pypi"]
    signs = any(word.startswith("--sign=") for word in command)
    names = [
        name
        for name in os.environ
        if (is_for_pypi(name) and not uploads) or (is_for_signing(job.ci, name) and not signs)
    ]
    return _UNSET | {name: "" for name in names if f"--secret={name}" not in command}


async def _attempts(
    command: Command, env: dict[str, str], retries: int, work: Path, say: Callable[[str], None]
) -> tuple[int, str]:
    output = work / "printed"
    # -P, as the project may have a folder named like one of kiln's imports.
    program = [sys.executable, "-P", "-m", "kiln", *command]
    for attempt in range(retries + 1):
        await anyio.sleep(_PAUSE_SECONDS * attempt**3)
        say(f"$ {shown(command)}")
        code = await process.run_logged(program, env=env, cwd=Path(), log=output, errors=False)
        if code != ServiceError.exit_code:
            break
    # A process that a signal ended, as a shell reports it.
    return (code if code >= 0 else 128 - code), output.read_text(errors="replace")


def _failure(job: Job, command: Command, code: int, summary: Path) -> str:
    if (
        command[0] == "build"
        and summary.is_file()
        and markdown.has_failed(text := summary.read_text())
    ):
        return text
    return markup.document(
        f"### Failed: {markup.text(job.label)}",
        f"This ended with exit code {code}, and the job's log says why:",
        markup.code(shown(command), "sh"),
    )


def _success(job: Job, done: Sequence[Command], printed: str, summary: Path) -> str | None:
    """Only what users can now install or pull is worth a word."""
    built, _, from_folder = (summary.read_text() if summary.is_file() else "").partition(
        markdown.INSTALL
    )
    title = f"### Published: {markup.text(job.label)}"
    if job.kind == "wheels" and (len(done) == 1 or "--dry-run" in done[-1]):
        return f"{built}In this job's artifacts:{from_folder}" if from_folder else built
    if job.kind in ("wheels", "index"):
        published = json.loads(printed)
        lines = [f"# {target}\n{command}" for target, command in published["commands"].items()]
        notes = map(markup.text, (*published["views"], *published["notes"]))
        head = built.rstrip() if job.kind == "wheels" else title
        return markup.document(head, *notes, markup.code("\n".join(lines), "sh"))
    if job.kind == "promote":
        report = json.loads(printed)
        pulls = "\n".join(f"docker pull {name}" for name in report["written"])
        notes = map(markup.text, report["notes"])
        return markup.document(title, markup.code(pulls, "sh") if pulls else None, *notes)
    return built if job.kind in ("images", "test-image") else None
