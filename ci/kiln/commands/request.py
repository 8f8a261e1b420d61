"""Turns a command's options into a request to the planner, with the checkout's revision."""

from kiln.host.checkout import revision_of
from kiln.plan.planner import Request
from kiln.stack.loaded import LoadedStack


def request_for(
    loaded: LoadedStack,
    gpu_archs: str | None,
    target: str | None,
    version: str | None,
    *,
    release: bool = False,
    with_changes: bool = True,
) -> Request:
    """Without `with_changes`, git is not asked for its status, which is slow in a large tree."""
    revision = revision_of(loaded, version, with_changes=with_changes)
    return Request(
        loaded.variant, gpu_archs, loaded.platform, target, revision=revision, release=release
    )
