"""`kiln publish pypi`, through twine to a real package server."""

import base64
import io
import re
import tarfile
import zipfile

import pytest
import servers
from ci_hosts import TrustedPublishing
from indices import sha, with_receipt
from relay import relaying
from support import kiln, kiln_json, make_wheel

pytestmark = pytest.mark.installers

TAGS = [f"py3-none-manylinux_2_28_{machine}" for machine in ("aarch64", "x86_64")]
NAMES = [f"motor-1.0-{tag}.whl" for tag in TAGS]
SDIST = "motor-1.0.tar.gz"


@pytest.fixture
def pypi(tmp_path, monkeypatch):
    monkeypatch.setenv("TWINE_USERNAME", "me")
    monkeypatch.setenv("TWINE_PASSWORD", "sesame")
    monkeypatch.chdir(tmp_path)
    for tag in TAGS:
        make_wheel(tmp_path / f"pypi/base-2.0-{tag}.whl", {})
        make_wheel(tmp_path / f"out/base-2.0+cu130.k1-{tag}.whl", {})
        make_wheel(tmp_path / f"out/motor-1.0-{tag}.whl", {}, ["base==2.0", "absent; extra == 'x'"])
    with servers.package_server(tmp_path / "pypi") as address, relaying(address) as relay:
        relay.command = ["publish", "pypi", "out", "--repository-url", f"http://{relay.address}/"]
        yield relay


def make_sdist(path, *headers, version=None):
    top = path.name.removesuffix(".tar.gz")
    name, _, own = top.rpartition("-")
    lines = ["Metadata-Version: 2.2", f"Name: {name}", f"Version: {version or own}", *headers]
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        for file, text in {"PKG-INFO": "\n".join(lines), "pyproject.toml": ""}.items():
            member = tarfile.TarInfo(f"{top}/{file}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))


def test_the_sdist_is_uploaded_last_and_its_absence_is_named(pypi, tmp_path):
    command = [*pypi.command, "--tag=v1.0"]
    assert "There is no sdist" in kiln(*command, "--dry-run", cwd=tmp_path).stdout
    for name in ("motor-1.0", "base-2.0"):
        make_sdist(tmp_path / f"out/{name}.tar.gz")
    assert kiln_json(*command, cwd=tmp_path)["uploaded"] == [*NAMES, SDIST]
    assert (tmp_path / "pypi" / SDIST).read_bytes() == (tmp_path / "out" / SDIST).read_bytes()
    assert kiln_json(*command, cwd=tmp_path)["present"] == [*NAMES, SDIST]


@pytest.fixture
def trusted(pypi, tmp_path, monkeypatch):
    for name in ("TWINE_USERNAME", "TWINE_PASSWORD"):
        monkeypatch.delenv(name)
    for name, value in {
        "HOME": str(tmp_path),
        "PYTHON_KEYRING_BACKEND": "keyring.backends.null.Keyring",
        "GITHUB_WORKFLOW_REF": "acme/motor/.github/workflows/kiln.yml@refs/tags/v1.0",
        "ACTIONS_ID_TOKEN_REQUEST_URL": f"http://{pypi.address}/token?api-version=2.0",
        "ACTIONS_ID_TOKEN_REQUEST_TOKEN": "of-the-job",
    }.items():
        monkeypatch.setenv(name, value)
    pypi.answer = TrustedPublishing()
    return pypi.answer


def logins(pypi):
    headers = (request.headers["Authorization"] for request in pypi.writes if request.path == "/")
    return [base64.b64decode(header.removeprefix("Basic ")).decode() for header in headers]


def test_a_github_job_uploads_each_file_with_a_token_for_its_identity(pypi, trusted, tmp_path):
    done = kiln(*pypi.command, "--tag=v1.0", cwd=tmp_path)
    assert logins(pypi) == ["__token__:pypi-minted-0", "__token__:pypi-minted-1"]
    assert not re.search("minted|identity-", done.stdout + done.stderr)


def test_a_refused_identity_says_what_to_set_and_a_login_still_works(pypi, trusted, tmp_path):
    command, trusted.status = [*pypi.command, "--tag=v1.0"], 429
    kiln(*command, cwd=tmp_path, code=75)
    trusted.status, trusted.knows_publisher = 200, False
    said = kiln(*command, cwd=tmp_path, code=1).stderr
    assert "no corresponding publisher" in said
    assert "add a trusted publisher for acme/motor/.github/workflows/kiln.yml and" in said
    assert not logins(pypi)
    trusted.knows_publisher = True
    kiln(*command, cwd=tmp_path, env={"TWINE_USERNAME": "me", "TWINE_PASSWORD": "sesame"})
    assert logins(pypi) == ["me:sesame"] * 2


def with_header(header):
    def change(root):
        with zipfile.ZipFile(wheel := root / "out" / NAMES[1]) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        files["motor-1.0.dist-info/METADATA"] += f"{header}\n".encode()
        with zipfile.ZipFile(wheel, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)

    return change


def with_sdist(name, *headers, **options):
    return lambda root: make_sdist(root / "out" / name, *headers, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_header("Classifier: Private :: Do Not Upload"), "has the classifier"),
        (with_header("Classifier: Topic :: Kilns"), '"Topic :: Kilns" is no classifier'),
        (with_header(f"Summary: {'long ' * 200}"), "summary has over 512"),
        (with_header(f"Project-URL: {'a' * 33}, https://a.example"), "over 32 characters"),
        (with_sdist(SDIST, "Requires-Dist: x @ https://a.example/x.zip"), "a direct URL"),
        (with_sdist("Motor-1.0.tar.gz"), "must start with motor-"),
        (with_sdist("motor-0.9.tar.gz"), "not of the wheels' version 1.0"),
        (with_sdist(SDIST, version="0.9"), "it says it is version 0.9"),
        (lambda root: (root / "out" / SDIST).write_text("cut"), "cannot be read"),
    ],
)
def test_what_pypi_would_refuse_is_found_without_asking_it(pypi, tmp_path, change, message):
    change(tmp_path)
    index = f"--index-url=http://{pypi.address}/simple/"
    command = ["publish", "pypi", "out", index, "--tag=v1.0", "--dry-run"]
    assert message in kiln(*command, cwd=tmp_path, code=2).stderr


def test_a_half_done_upload_is_finished_and_base_wheels_stay(pypi, tmp_path):
    command = [*pypi.command, "--tag=v1.0"]
    assert kiln_json(*command, "--dry-run", cwd=tmp_path)["uploaded"] == NAMES
    assert not pypi.writes
    pypi.break_from(1)
    assert "twine upload failed" in kiln(*command, cwd=tmp_path, code=1).stderr
    pypi.mend()
    done = kiln_json(*command, cwd=tmp_path)
    assert [done["present"], done["uploaded"]] == [NAMES[:1], NAMES[1:]]
    for name in NAMES:
        assert (tmp_path / "pypi" / name).read_bytes() == (tmp_path / "out" / name).read_bytes()
    assert not list(tmp_path.glob("pypi/*cu130*"))


def test_every_python_is_uploaded_as_one_release(pypi, tmp_path):
    names = [f"motor-1.0-cp3{n}-cp3{n}-manylinux_2_28_x86_64.whl" for n in (11, 12)]
    for folder, name in zip(("many", "many/python3.12"), names, strict=True):
        make_wheel(tmp_path / folder / "wheels" / name, {}, ["base==2.0"])
        with_receipt(tmp_path / folder, commit=sha(1), pythons=["3.11", "3.12"])
    command = [word.replace("out", "many") for word in pypi.command]
    assert kiln_json(*command, "--tag=v1.0", cwd=tmp_path)["uploaded"] == names
    assert sorted(path.name for path in tmp_path.glob("pypi/motor*")) == names


def requiring(*requirements):
    return lambda root: make_wheel(root / "out" / NAMES[1], {}, ["base", *requirements])


def another_sdist(root):
    make_sdist(root / "out" / SDIST)
    make_sdist(root / "pypi/Motor-1.0.tar.gz")


def other_variant(root):
    for name in NAMES:
        (root / "out" / name).unlink()
        make_wheel(root / "out" / name.replace("1.0", "1.0+rocm7"), {}, ["base"])


@pytest.mark.parametrize(
    ("change", "tag", "message"),
    [
        (lambda root: (root / f"pypi/base-2.0-{TAGS[0]}.whl").unlink(), "v1.0", "on aarch64"),
        (requiring("absent>=1"), "v1.0", "requires absent>=1, which PyPI cannot give"),
        (requiring("base==2.0+cu130.k1"), "v1.0", "cannot give to anyone"),
        (requiring("x @ https://example.invalid/x.zip"), "v1.0", "cannot give to anyone"),
        (lambda root: make_wheel(root / "pypi" / NAMES[1], {"a": ""}), "v1.0", "other bytes"),
        (another_sdist, "v1.0", "has Motor-1.0.tar.gz, with other bytes"),
        (str, "v1.1", "tagged v1.1, but was built as version 1.0"),
        (other_variant, "v1.0", "has a local version"),
    ],
)
def test_nothing_is_uploaded_unless_all_of_it_can_be(pypi, tmp_path, change, tag, message):
    change(tmp_path)
    code = 2 if change is other_variant else 1
    assert message in kiln(*pypi.command, "--tag", tag, cwd=tmp_path, code=code).stderr
    assert not pypi.writes
