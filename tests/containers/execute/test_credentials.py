"""sccache and the store on a real S3 server, with credentials that expire during a build."""

import json
import re
import time
import uuid
import zipfile

import pytest
from calls import call
from demo import BUILD_WHEEL
from s3_server import login
from stores import refusal, relayed
from support import kiln, python_project, write

ONE_STORED = """sccache --show-stats --stats-format=json | grep -q '"cache_writes":1'"""


class Issuer:
    """Gives out credentials, and refuses all but the latest, as S3 refuses expired ones.

    The server behind the relay checks the signatures. The first credentials expire as soon as
    sccache has stored an object.
    """

    def __init__(self, folder, relay, url, direct):
        self.folder, self.relay, self.direct = folder, relay, direct
        self.store, self.sccache = (url.replace("?", f"/{name}?") for name in ("store", "cache"))
        self.issue("writer")
        relay.answer = self.answer

    def issue(self, user):
        self.user, keys = user, login(user)
        process = dict(zip(("AccessKeyId", "SecretAccessKey"), keys.values(), strict=True))
        # boto3 renews what has less than ten minutes left.
        soon = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 540))
        files = {
            "process.json": json.dumps(process | {"Version": 1, "Expiration": soon}),
            "config": f"[default]\ncredential_process = cat {self.folder}/process.json\n",
            "aws.env": "".join(f"{name}={value}\n" for name, value in keys.items()),
        }
        write(self.folder, files)

    def answer(self, request):
        if f"={self.user}-id" not in request.path + " ".join(request.headers.values()):
            return refusal(400, "ExpiredToken")
        answer = self.relay.forward(request)
        if request.writes and re.search("/cache/./././", request.path) and self.user == "writer":
            self.issue("renewed")
        return answer

    @property
    def process_env(self):
        config = {"AWS_CONFIG_FILE": str(self.folder / "config")}
        return {"KILN_NETWORK": "host", **config, **dict.fromkeys(login("writer"), "")}


@pytest.fixture
def issuer(s3, tmp_path):
    with relayed(s3) as found:
        yield Issuer(tmp_path / "aws", *found)


@pytest.fixture
def project(tmp_path):
    """The credentials expire between the two compiles of the first step."""
    look = "(env; cat /run/secrets/kiln-grant) > {}/seen.txt"
    commands = {
        "first": f"gcc -c one.c; until {ONE_STORED}; do sleep 0.1; done; gcc -c two.c",
        "second": "gcc -c three.c",
    }
    components = {
        name: {
            "source": {"path": name},
            "build": f"{command}; {look.format(name)}; {BUILD_WHEEL}",
            "env": {"RUN": uuid.uuid4().hex},
            "timeout": "5m",
        }
        for name, command in commands.items()
    }
    components["second"]["needs"] = ["first"]
    stack = {"name": "solo", "variants": {"cpu": {"toolchain": "debian-cpu"}}}
    files = {"kiln.yaml": json.dumps(stack | {"components": components})}
    for name, units in (("first", ("one", "two")), ("second", ("three",))):
        files |= python_project(name) | {f"{name}/{unit}.c": f"int {unit};" for unit in units}
    return write(tmp_path / "project", files)


def cached_objects(s3, issuer):
    return [name for name in s3.objects(issuer.direct) if re.search("/cache/./././", name)]


def test_credentials_are_renewed_within_a_step(build, builder, s3, issuer, project):
    options = ["--target", "wheels", "--store", issuer.store, "--sccache", issuer.sccache]
    built = build(project, builder, *options, env=issuer.process_env)
    assert issuer.user == "renewed"
    assert len(cached_objects(s3, issuer)) == 3
    assert "warning" not in built.log
    seen = zipfile.ZipFile(built.wheel("first")).read("first/seen.txt").decode()
    assert "SCCACHE_BUCKET" in seen
    for text in (seen, json.dumps(built.receipt), built.log):
        assert "canary" not in text
        assert "SSH_AUTH_SOCK" not in text
    planned = kiln("plan", "cpu", "--store", issuer.direct.replace("?", "/store?"), cwd=project)
    assert "first: cached" in planned.stdout
    assert "second: cached" in planned.stdout


def test_writes_that_expired_credentials_lose_are_reported(s3, issuer, project, tmp_path):
    options = ["--builder=bake", "--target=wheels", "--store", tmp_path / "store"]
    env = {"KILN_NETWORK": "host"}
    arguments = ["build", "cpu", *options, "--sccache", issuer.sccache]
    said = kiln(*arguments, cwd=project, env=env, code=75).stderr
    assert "warning: first: sccache lost 1 of its 2 writes (its credentials may" in said
    assert "ExpiredToken" in said
    assert "canary" not in said


@pytest.mark.dagger
def test_a_call_renews_its_credentials_and_shows_them_to_no_step(s3, issuer, project, tmp_path):
    access = [f"--aws=file://{issuer.folder}/aws.env", f"--storage=tcp://{issuer.relay.address}"]
    arguments = [f"--store={issuer.store}", f"--sccache={issuer.sccache}", *access, "build-cpu"]
    arguments += ["--source", project, "target", "--step=second"]
    call(*arguments, "output", "export", "--path", out := tmp_path / "out")
    receipt = json.loads((out / "receipt.json").read_text())
    (wheel,) = out.glob("wheels/first-*")
    seen = zipfile.ZipFile(wheel).read("first/seen.txt").decode()
    assert "SCCACHE_BUCKET" in seen
    assert "canary" not in seen
    warnings = {step["name"]: step["warnings"] for step in receipt["steps"]}
    assert "sccache lost 1 of its 2 writes" in warnings["first"][0]
    assert warnings["second"] == []
    assert len(cached_objects(s3, issuer)) == 2
