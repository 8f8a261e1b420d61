"""What this checkout has changed, for choosing test areas."""

import os
from collections.abc import Callable

from kiln.errors import InputError
from kiln.host import checkout
from kiln.host.ci_event import Event
from kiln.stack.loaded import LoadedStack
from kiln.testing.selection import Changes


def changes_of(loaded: LoadedStack, base: str | None, warn: Callable[[str], None]) -> Changes:
    """Where git cannot tell, every area runs: a missed test costs more than a needless one."""
    event, main = Event.of(os.environ), loaded.stack.ci.main_branch
    if (
        not base
        and not event.pull_request
        and (event.tag or event.scheduled or event.branch == main)
    ):
        return Changes(everything="this is a build of the main branch or of a tag")
    top = checkout.top_of(loaded.project)
    if base and not (top and checkout.resolved(top, base)):
        raise InputError(f"--base: git knows no commit {base}", "Fetch it, or pass --all.")
    branch = (event.pull_request and event.branch) or main
    for ref in [base] if base else [f"refs/remotes/origin/{branch}", f"refs/heads/{branch}"]:
        if top and (paths := checkout.changed_since(top, ref)) is not None:
            own = [file for file in loaded.own_files if file.is_relative_to(top)]
            names = [file.relative_to(top).as_posix() for file in own]
            return Changes(paths, "the merge base", own=names)
    warn("git finds no merge base, so every area runs. Fetch the history, or pass --base")
    return Changes(everything="there is no merge base")
