"""The CI job that kiln runs in, if there is one: what started it, and how to post to its page."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from kiln import process
from kiln.commands.environment import AnnotationStyle
from kiln.files import sha256_json


@dataclass(frozen=True)
class Event:
    """What started the CI build, read from the CI provider's variables.

    Anyone can choose these texts, so none may reach a pipeline, a shell or a tag unescaped.
    """

    provider: str | None = None
    pull_request: str = ""
    # The branch that is built, or the one that a pull request is to be merged into.
    branch: str = ""
    tag: str = ""
    scheduled: bool = False
    build: str = ""

    @classmethod
    def of(cls, env: Mapping[str, str]) -> "Event":
        def get(name: str) -> str:
            return env.get(name, "")

        nightly = get("KILN_NIGHTLY") in ("1", "true")
        if get("BUILDKITE") == "true":
            number = get("BUILDKITE_PULL_REQUEST").removeprefix("false")
            return cls(
                provider="buildkite",
                pull_request=number,
                branch=get("BUILDKITE_PULL_REQUEST_BASE_BRANCH" if number else "BUILDKITE_BRANCH"),
                tag=get("BUILDKITE_TAG"),
                scheduled=nightly or get("BUILDKITE_SOURCE") == "schedule",
                build=get("BUILDKITE_BUILD_ID"),
            )
        if get("GITHUB_ACTIONS") == "true":
            event, ref, build = get("GITHUB_EVENT_NAME"), get("GITHUB_REF"), get("GITHUB_RUN_ID")
            if event.startswith(("pull_request", "merge_group")):
                found = re.match(r"refs/pull/([0-9]+)/", ref)
                number = found[1] if found else f"run-{build}"
                return cls("github", number, get("GITHUB_BASE_REF"), build=build)
            is_tag = ref.startswith("refs/tags/")
            return cls(
                provider="github",
                branch="" if is_tag else ref.removeprefix("refs/heads/"),
                tag=ref.removeprefix("refs/tags/") if is_tag else "",
                scheduled=nightly or event == "schedule",
                build=build,
            )
        number = get("CI_MERGE_REQUEST_IID")
        branch = get("CI_MERGE_REQUEST_TARGET_BRANCH_NAME" if number else "CI_COMMIT_BRANCH")
        return cls(None, number, branch, scheduled=nightly)


def annotate(
    markdown: str, style: AnnotationStyle, subject: str, warn: Callable[[str], None]
) -> None:
    """Posts Markdown. A retried job replaces its post on that subject. A failure only warns."""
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
    """Whether an earlier try of this job may have left a post on the build's page."""
    return os.environ.get("BUILDKITE_RETRY_COUNT", "0") != "0"
