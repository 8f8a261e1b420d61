"""The two ends of the socket through which a step's requests to S3 are signed."""

import io
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from relay import relaying
from stores import refusal

from kiln.builders import signer
from kiln.checks.leaks import Secrets
from kiln.errors import KilnError
from kiln.s3.location import S3Location
from kiln.settings import Settings
from kiln.store.sccache import SccacheBucket


@pytest.fixture
def log_in(tmp_path, monkeypatch):
    def write(token):
        keys = "aws_access_key_id=some-key-id\naws_secret_access_key=secret-canary"
        file.write_text(f"[default]\n{keys}\naws_session_token={token}\n")

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    write("first/token")
    return write


def test_only_sccaches_requests_are_signed_and_every_token_is_a_secret(log_in):
    bucket = SccacheBucket(S3Location.parse("s3://builds/cache?region=eu-south-2"))
    settings = Settings().with_sccache(bucket)
    log_in("second/token")
    url = urlsplit(bucket.sign("PUT", "cache/a/b"))
    assert (url.netloc, url.path) == ("s3.eu-south-2.amazonaws.com", "/builds/cache/a/b")
    query = parse_qs(url.query)
    assert query["X-Amz-Security-Token"] == ["second/token"]
    assert query["X-Amz-Credential"][0].endswith("/eu-south-2/s3/aws4_request")
    for key in ("store/a", "cachet", "cache/../store/a", "cache/", ""):
        assert bucket.sign("GET", key) is None
    assert bucket.sign("DELETE", "cache/a") is None
    for token in (b"first/token", b"second/token"):
        with pytest.raises(KilnError, match="holds sccache's AWS_SESSION_TOKEN"):
            Secrets.of(settings).refuse_in(io.BytesIO(token), "a wheel")


@pytest.mark.parametrize("folder", ["short", "long" * 30])
def test_the_relay_serves_only_sccache_and_passes_on_no_secret(
    log_in, script, monkeypatch, tmp_path, folder
):
    relay = script("sccache_server")
    (tmp_path / folder).mkdir()
    with relaying() as server:
        server.answer = lambda request: (
            (400, {}, b"<Error><Code>ExpiredToken</Code><Token-0>first/token</Token-0></Error>")
            if request.writes
            else refusal(404, "NoSuchKey")
        )
        address = f"s3://builds/cache?region=x&endpoint=http://{server.address}"
        bucket, failures = SccacheBucket(S3Location.parse(address)), []
        remote = {"SCCACHE_ENDPOINT": f"http://{server.address}", relay.SIGNED: "true"}
        with signer.serving(bucket, tmp_path / folder) as socket:
            monkeypatch.setattr(relay, "SIGNER", str(socket))
            with relay.relayed(remote, failures) as env:
                client = httpx.Client(base_url=env["SCCACHE_ENDPOINT"], trust_env=False)
                assert client.get("/builds/cache/a").status_code == 403
                client.headers["Authorization"] = f"Credential={env['AWS_ACCESS_KEY_ID']}/"
                assert client.get("/builds/store/a").status_code == 403
                assert server.requests == []
                assert client.get("/builds/cache/a").status_code == 404
                refused = client.put("/builds/cache/a", content=b"object")
    assert (refused.status_code, failures) == (400, ["ExpiredToken"])
    assert "first" not in refused.text
    assert server.writes[0].body == b"object"
    assert not socket.exists()
