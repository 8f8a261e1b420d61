"""`kiln publish pypi`, through twine to a real package server."""

import pytest
import servers
from indices import sha, with_receipt
from relay import relaying
from support import kiln, kiln_json, make_wheel

pytestmark = pytest.mark.installers

TAGS = [f"py3-none-manylinux_2_28_{machine}" for machine in ("aarch64", "x86_64")]
NAMES = [f"motor-1.0-{tag}.whl" for tag in TAGS]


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
        (str, "v1.1", "tagged v1.1, but was built as version 1.0"),
        (other_variant, "v1.0", "has a local version"),
    ],
)
def test_nothing_is_uploaded_unless_all_of_it_can_be(pypi, tmp_path, change, tag, message):
    change(tmp_path)
    code = 2 if change is other_variant else 1
    assert message in kiln(*pypi.command, "--tag", tag, cwd=tmp_path, code=code).stderr
    assert not pypi.writes
