"""One rule says what a login is, and nothing that kiln keeps or prints holds one."""

import base64
import json
import subprocess
import time

import pytest
from fake_builder import Project

from kiln import receipt
from kiln.checks.leaks import Secrets
from kiln.errors import KilnError
from kiln.masking import Mask, find_logins, hide_login, secrets_of, without_login
from kiln.settings import Settings
from kiln.sources.kinds import LockQuery
from kiln.stack.lock import Lock

TOKEN = "madeUp0123456789abcdef"
CONDA = "ab-01234567-89ab-cdef-0123-456789abcdef"
SPELLINGS = {
    f"https://me:{TOKEN}@h.invalid/a": "https://h.invalid/a",
    f"https://{TOKEN}@h.invalid/a.git@v1": "https://h.invalid/a.git@v1",
    f"https://{TOKEN}:@h.invalid": "https://h.invalid",
    f"https://:{TOKEN}@h.invalid": "https://h.invalid",
    f"https://{TOKEN}:x-oauth-basic@h.invalid/a": "https://h.invalid/a",
    f"https://{TOKEN}:anything@h.invalid/a": "https://h.invalid/a",
    f"HTTPS://me:{TOKEN}@H.INVALID/a": "HTTPS://H.INVALID/a",
    f"a @ git+https://{TOKEN}@h.invalid/a@v1#egg=a": "a @ git+https://h.invalid/a@v1#egg=a",
    f"sparse+https://me:p@ss{TOKEN}@h.invalid/": "sparse+https://h.invalid/",
    f"https://me@corp.invalid:{TOKEN}@h.invalid/a": "https://h.invalid/a",
    f"https://me%40corp:%2F{TOKEN}%3D@[::1]:8/a": "https://[::1]:8/a",
    f"https://me:ab/{TOKEN}#?@h.invalid/a": "https://h.invalid/a",
    f"socks5h://me:{TOKEN}@h.invalid:1080": "socks5h://h.invalid:1080",
    f"me:{TOKEN}@h.invalid:3128": "h.invalid:3128",
    f"me:{TOKEN}@h.invalid:team/a.git": "h.invalid:team/a.git",
    f"ssh://git:{TOKEN}@h.invalid/a": "ssh://git@h.invalid/a",
    f"https://h.invalid/a.tar?token={TOKEN}": "https://h.invalid/a.tar",
    f"https://h.invalid/a?private_token={TOKEN}&sha=v1": "https://h.invalid/a?sha=v1",
    f"https://h.invalid/a?sv=1&sig={TOKEN}%3D#top": "https://h.invalid/a?sv=1#top",
    f"https://h/a?X-Amz-Credential={TOKEN}&X-Amz-Signature={TOKEN}": "https://h/a",
    f"with url: /a?apiKey={TOKEN} (Caused by": "with url: /a (Caused by",
    f"https://a:{TOKEN}@h1/s https://{TOKEN}@h2/s": "https://h1/s https://h2/s",
    f"https://a:{TOKEN}@h1,https://{TOKEN}@h2": "https://h1,https://h2",
    f"https://h.invalid/t/{CONDA}/conda-forge": "https://h.invalid/conda-forge",
}


@pytest.mark.parametrize(("text", "public"), SPELLINGS.items())
def test_every_spelling_of_a_login_is_found(text, public):
    token = TOKEN if TOKEN in text else CONDA
    assert without_login(text) == public
    hidden = hide_login(text)
    assert token not in hidden
    assert "***" in hidden
    assert hide_login(hidden) == hidden
    assert token not in str(KilnError(f"{text} failed", f"Correct {text}"))
    assert token.encode() not in Mask([])(f"error: {text}\n".encode())
    settings = Settings({"PIP_INDEX_URL": text})
    assert any(token.encode() in value for value in Secrets.of(settings).values)
    assert token not in str(settings.without_logins().mounts())


@pytest.mark.parametrize(
    "text",
    [
        "git@h.invalid:team/a.git@v1",
        "git@h.invalid:a.git@release/1",
        "ssh://git@h.invalid:22/a.git@v1",
        "git+ssh://git@h.invalid/a.git",
        "https://h.invalid:8443/a.git@v1",
        "https://h.invalid/@scope/a?ref=v1&author=me&key=a.tar.gz",
        "http://[::1]:5000/a@b",
        "file:///home/me@corp/a.tar",
        "debian:13@sha256:0123 docker-image://debian:13@sha256:0123",
        "mail me@h.invalid about https://h.invalid",
        "git clone https://$TOKEN@h.invalid/a https://me:${PASSWORD}@h.invalid/b?token=$TOKEN",
    ],
)
def test_an_address_without_a_login_stays_as_it_is(text):
    assert find_logins(text) == []


def test_a_secret_is_known_decoded_and_as_a_header():
    found = secrets_of({"https_proxy": "me:$p%40ss@proxy.invalid", "A": "https://me:$word@h"})
    header = base64.b64encode(b"me:$p@ss").decode()
    assert {"$p%40ss", "$p@ss", header, "$word"} <= found.keys()
    assert "me" not in found


def test_a_users_name_is_not_taken_for_a_leak_where_it_is_only_a_word():
    values = Secrets.of(Settings({"PIP_INDEX_URL": "https://developer@h.invalid/"})).values
    assert b"developer@" in values
    assert b"developer" not in values


@pytest.mark.parametrize("piece", ["://a", "a:@", "?a", "=a:", "://a:@", "a=", "?a=&"])
def test_a_long_line_is_masked_quickly(piece):
    started = time.process_time()
    Mask([])(f"@ {piece * 20_000}\n".encode())
    assert time.process_time() - started < 2


def test_the_sed_script_masks_a_password_with_any_characters():
    password = "a[b].*^$&\\1%2Fc"
    script = Settings({"PIP_INDEX_URL": f"https://me:{password}@h/"}).mounts()["kiln-mask"]
    printed = f"{password} {password.replace('%2F', '/')} abc\n"
    done = subprocess.run(["sed", script], input=printed, capture_output=True, text=True)
    assert done.stdout == "*** *** abc\n"


def test_a_projects_commands_get_only_the_logins_that_they_can_use():
    url = f"https://{TOKEN}@h.invalid/"
    settings = Settings({"PIP_INDEX_URL": url, "KILN_DEBIAN_MIRROR": url}, jobs=2)
    assert settings.for_commands(online=False).mounts() == {"kiln-settings": "KILN_JOBS=2\n"}
    assert settings.for_commands(online=True).env == {
        "PIP_INDEX_URL": url,
        "KILN_DEBIAN_MIRROR": "https://h.invalid/",
    }


def test_a_lock_and_a_receipt_that_hold_a_token_open_without_it(tmp_path):
    git, archive = f"https://{TOKEN}@h.invalid/a.git", f"https://h.invalid/a.tar?token={TOKEN}"
    pins = {"git": {f"{git}@v1": "1" * 40}, "archives": {archive: "2" * 64}}
    (tmp_path / "kiln.lock").write_text(json.dumps(pins))
    lock = Lock.read(tmp_path / "kiln.lock")
    assert lock.get(LockQuery("git", "https://h.invalid/a.git@v1")) == "1" * 40
    assert lock.get(LockQuery("archives", "https://h.invalid/a.tar")) == "2" * 64

    step = {"name": "a", "key": "k", "needs": [], "cached": False, "source": f"git {git}@v1"}
    document = dict.fromkeys(("kiln", "stack", "variant", "platform", "target", "builder"), "a")
    document |= {"gpu_archs": [], "wheels": [], "gpu_code": {}, "images": {}, "lock": pins}
    document["steps"] = [step | {"inputs": {"env": {"FROM": archive}}}]
    document["blueprint"] = {"stack": {"engine": {"source": {"git": git}}}}
    opened = receipt.parse(json.dumps(document).encode(), "receipt.json")
    assert opened.lock == lock
    assert opened.steps[0].source == "git https://h.invalid/a.git@v1"
    assert TOKEN not in opened.text()


def test_a_login_in_a_stack_reaches_no_receipt_and_no_record(tmp_path):
    project = Project.of(tmp_path, {"a": []})
    project.stack["components"]["a"]["env"] = {"FROM": f"https://{TOKEN}@h.invalid/a"}
    made = project.build(plan=project.plan("wheels"))
    assert made.blueprint.stack["components"]["a"]["env"] == {"FROM": "https://h.invalid/a"}
    kept = [*(tmp_path / "out").rglob("*.*"), *(tmp_path / "store").rglob("entry.json")]
    assert len(kept) > 2
    assert [path for path in kept if path.is_file() and TOKEN.encode() in path.read_bytes()] == []


def test_a_secret_that_is_an_address_also_hides_its_password():
    url = f"https://me:{TOKEN}@h.invalid/"
    assert Mask([url])(f"bad password {TOKEN}".encode()) == b"bad password ***"
    assert TOKEN.encode() in Secrets.of(Settings(secrets={"INDEX": url})).values
