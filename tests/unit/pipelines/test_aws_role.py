"""A job's AWS role, against fakes of the hosts' token services and of STS."""

import json
import os
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import parse_qs

import boto3
import pytest
from ci_hosts import Buildkite
from relay import relaying
from support import kiln, kiln_json, write
from wide_project import STACK

from kiln.errors import InputError, ServiceError
from kiln.pipelines import aws_role
from kiln.pipelines.ci_job import open_run
from kiln.pipelines.jobs import Inputs

MAIN, OTHER = (f"arn:aws:iam::123456789012:role/{name}" for name in ("main", "other"))
ASSUMED = """<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>
<AccessKeyId>{key}</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>
<Expiration>{end}</Expiration>
</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"""


@pytest.fixture
def service(monkeypatch):
    """Its keys name the role and the token, and are always about to expire."""

    def answer(request):
        if request.method == "GET":
            assert request.path == "/token?api-version=2.0&audience=sts.amazonaws.com"
            assert request.headers["Authorization"] == "Bearer of-the-job"
            token = json.dumps({"value": f"token{len(server.requests)}"})
            return (server.statuses.pop(0) if server.statuses else 200), {}, token.encode()
        form = parse_qs(request.body.decode())
        key = f"{form['RoleArn'][0]} {form['WebIdentityToken'][0]}"
        end = (datetime.now(UTC) + timedelta(minutes=1)).isoformat()
        return 200, {}, ASSUMED.format(key=key, end=end).encode()

    with relaying() as server:
        server.answer, server.statuses = answer, []
        for name, value in {
            "GITHUB_ACTIONS": "true",
            "GITHUB_REF": "refs/heads/main",
            "ACTIONS_ID_TOKEN_REQUEST_URL": f"http://{server.address}/token?api-version=2.0",
            "ACTIONS_ID_TOKEN_REQUEST_TOKEN": "of-the-job",
            "AWS_ENDPOINT_URL_STS": f"http://{server.address}",
            "AWS_DEFAULT_REGION": "us-east-1",
        }.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(aws_role, "RENEWAL_SECONDS", 0.02)
        yield server


def assumed(project, said=None, more=""):
    write(project, {"kiln.yaml": f"{STACK}  aws_role: {MAIN}\n  {more}\n"})
    run = open_run(None, project, None, None, Inputs())
    return aws_role.assumed(run, run.loaded.stack.ci, ([] if said is None else said).append)


def test_the_role_is_assumed_again_with_a_new_token_after_a_failed_renewal(wide, service):
    before, said, service.statuses = dict(os.environ), [], [200, 503]
    with assumed(wide, said):
        file = Path(os.environ["AWS_WEB_IDENTITY_TOKEN_FILE"])
        assert file.stat().st_mode & 0o077 == 0
        credentials = boto3.Session().get_credentials()
        first, deadline = credentials.access_key, time.monotonic() + 20
        while (later := credentials.access_key) == first and time.monotonic() < deadline:
            time.sleep(0.02)
    assert first != later
    assert {first.split()[0], later.split()[0]} == {MAIN}
    assert "was not renewed" in said[0]
    assert not file.exists()
    assert dict(os.environ) == before
    assert kiln_json("pipeline", "github", cwd=wide)["permissions"]["id-token"] == "write"


def test_a_pull_request_gets_its_own_role_or_none(wide, service, monkeypatch):
    monkeypatch.setenv("GITHUB_EVENT_NAME", "pull_request")
    own, said = f"pull_requests: {{aws_role: '{OTHER}'}}", []
    with assumed(wide):
        assert "AWS_ROLE_ARN" not in os.environ
    assert service.requests == []
    with assumed(wide, more=own):
        assert os.environ["AWS_ROLE_ARN"] == OTHER
    monkeypatch.delenv("ACTIONS_ID_TOKEN_REQUEST_URL")
    with assumed(wide, said, own):
        assert "AWS_ROLE_ARN" not in os.environ
    assert "a fork" in said[0]


def test_without_a_token_planning_and_jobs_stop_at_once(wide, service, monkeypatch):
    service.statuses = [500] * 3
    with pytest.raises(ServiceError, match="no identity token"), assumed(wide):
        pass
    for words in (["buildkite"], ["job", "prune"]):
        assert "no identity token" in kiln("pipeline", *words, cwd=wide, code=75).stderr
    monkeypatch.delenv("ACTIONS_ID_TOKEN_REQUEST_URL")
    with pytest.raises(InputError, match="Write the workflow again"), assumed(wide):
        pass


def test_buildkites_agent_gives_the_token(wide, service, tmp_path, monkeypatch):
    build = Buildkite(wide, tmp_path, {})
    for name, value in (build.env | {"PATH": f"{build.folder}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)
    with assumed(wide):
        assert boto3.Session().get_credentials().access_key.startswith(f"{MAIN} identity-")
