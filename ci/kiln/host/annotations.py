"""Shows Markdown on the page of the CI build that this process runs in, if there is one."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from kiln import process
from kiln.files import sha256_json

Style = Literal["success", "warning", "error"]


def post(markdown: str, style: Style, subject: str, warn: Callable[[str], None]) -> None:
    """A job that is retried replaces what it said of the same subject. A failure only warns."""
    env = os.environ
    if summary := env.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(summary).open("a", encoding="utf-8") as stream:
                stream.write(f"{markdown}\n")
        except OSError as error:
            warn(f"the job summary was not written: {error.strerror}")
    elif env.get("BUILDKITE") == "true":
        context = f"kiln-{sha256_json([subject, env.get('BUILDKITE_STEP_ID')])[:16]}"
        command = ["buildkite-agent", "annotate", "--style", style, "--context", context]
        if not (done := process.run(command, stdin=markdown, timeout=60)).ok:
            warn(f"the annotation was not posted: {done.complaint}")


def is_retry() -> bool:
    """Whether this job may have posted before, to a page that still shows that."""
    return os.environ.get("BUILDKITE_RETRY_COUNT", "0") != "0"
