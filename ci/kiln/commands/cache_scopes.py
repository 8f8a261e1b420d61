"""The variables from which bake/ci.hcl derives the scopes of the layer caches."""

import os

from kiln.host import checkout
from kiln.host.ci import Event
from kiln.oci.reference import Reference
from kiln.stack.loaded import LoadedStack


def layer_cache(repository: str, loaded: LoadedStack) -> dict[str, str]:
    event, home = Event.of(os.environ), checkout.home_of(loaded)
    here = "" if event.host or event.pull_request else checkout.branch_of(home)
    return {
        "KILN_LAYER_CACHE": Reference.of_repository(repository, "--layer-cache").name,
        "KILN_PULL_REQUEST": event.pull_request,
        # Buildkite calls a tag a branch too, and anyone may push a branch of that name.
        "KILN_BRANCH": "" if event.tag else event.branch or here,
        "KILN_COMMIT": checkout.resolved(home, "HEAD"),
        "KILN_PARENT_COMMIT": checkout.resolved(home, "HEAD^"),
        "KILN_MAIN_BRANCH": loaded.stack.ci.main_branch,
    }
