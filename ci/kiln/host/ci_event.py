"""What started this build, from the variables of the CI host."""

import re
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Event:
    """Its texts are anyone's. None of them may reach a pipeline, a shell or a tag as it is."""

    host: str | None = None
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
                host="buildkite",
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
                host="github",
                branch="" if is_tag else ref.removeprefix("refs/heads/"),
                tag=ref.removeprefix("refs/tags/") if is_tag else "",
                scheduled=nightly or event == "schedule",
                build=build,
            )
        number = get("CI_MERGE_REQUEST_IID")
        branch = get("CI_MERGE_REQUEST_TARGET_BRANCH_NAME" if number else "CI_COMMIT_BRANCH")
        return cls(None, number, branch, scheduled=nightly)
