"""Gives a CI job its AWS role, through an identity token file that is renewed while the job runs.

Every AWS SDK assumes the role again when its one-hour session ends, and reads the file each time.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kiln.errors import InputError, KilnError
from kiln.files import write_private
from kiln.host.engines import work_folder
from kiln.pipelines import buildkite
from kiln.pipelines.jobs import CiRun
from kiln.release import identity
from kiln.stack.model import Ci

_AUDIENCE = "sts.amazonaws.com"
# The tokens of both CI providers last five minutes, so a few renewals in a row may fail.
RENEWAL_SECONDS = 60
# An AWS SDK would prefer these keys to the role.
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


@contextmanager
def assumed(run: CiRun, ci: Ci, say: Callable[[str], None]) -> Iterator[None]:
    """Assumes the run's role, for this process and for those that it starts."""
    role = ci.aws_role if run.is_trusted else ci.pull_requests.aws_role
    if role and run.event.provider == "github" and not os.environ.get(identity.GITHUB_URL):
        if run.is_trusted:
            raise InputError(
                "GitHub gives this job no identity token, which ci.aws_role needs",
                "Write the workflow again with `kiln pipeline github`, and commit it.",
            )
        say("warning: GitHub gives a fork no identity token, so this job has no AWS role")
        role = None
    if not (role and run.event.provider):
        yield
        return
    fetch = _github_token if run.event.provider == "github" else _buildkite_token
    with work_folder() as folder:
        file, ended, before = folder / "token", threading.Event(), dict(os.environ)
        write_private(file, fetch().encode())

        def renew() -> None:
            while not ended.wait(RENEWAL_SECONDS):
                try:
                    write_private(file, fetch().encode())
                except (KilnError, OSError) as error:
                    say(f"warning: the token for the AWS role was not renewed: {error}")

        os.environ.update(AWS_ROLE_ARN=role, AWS_WEB_IDENTITY_TOKEN_FILE=str(file))
        for name in _KEYS:
            os.environ.pop(name, None)
        (thread := threading.Thread(target=renew, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            os.environ.clear()
            os.environ.update(before)


def _github_token() -> str:
    return identity.github_token(os.environ, _AUDIENCE)


def _buildkite_token() -> str:
    return buildkite.agent("oidc", "request-token", "--audience", _AUDIENCE, seconds=60).strip()
