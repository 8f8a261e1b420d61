import io
import os
import tarfile
import time

import pytest
import zstandard
from support import make_wheel, write

from kiln.errors import KilnError
from kiln.execute.packing import around, prefix_layers, wheel_layers
from kiln.oci.layers import Folders
from kiln.oci.reference import Reference

SITE = "opt/venv/lib/python3.13/site-packages"
FILES = {
    "tool/__init__.py": "",
    "tool/libk.so": "native",
    "tool-1.0.dist-info/entry_points.txt": "[console_scripts]\ntool = tool:main\n",
}
VENDOR = Folders(
    links={
        "/opt/rocm": "/etc/alternatives/rocm",
        "/etc/alternatives/rocm": "/opt/rocm-7.2.3",
        "/opt/rocm-7.2.3/llvm": "lib/llvm",
        "/opt/venv/lib64": "lib",
        "/bin": "usr/bin",
    },
    owners={"/opt/rocm-7.2.3/lib": (0o775, 0, 44), "/tmp": (0o1777, 0, 0)},
)


def members_of(layer):
    content = zstandard.ZstdDecompressor().stream_reader(layer.layer.file.read_bytes()).read()
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        return {member.name: member for member in tar}


def test_a_prefix_below_a_link_leaves_the_link_and_the_folders_owners(tmp_path):
    write(tmp_path, {"made/opt/rocm/llvm/bin/tool": "tool", "made/opt/rocm/lib/libx.so": ""})
    with tarfile.open(tmp_path / "files.tar", "w") as tar:
        tar.add(tmp_path / "made/opt", "opt")
    beneath = around("/opt/rocm", VENDOR)
    assert {"/bin", "/opt/venv/lib64", "/tmp"}.isdisjoint([*beneath.links, *beneath.owners])
    members = members_of(*prefix_layers(tmp_path / "files.tar", "/opt/rocm", tmp_path, beneath))
    files = [name for name, member in members.items() if member.isfile() and name[:4] != "var/"]
    assert files == ["opt/rocm-7.2.3/lib/libx.so", "opt/rocm-7.2.3/lib/llvm/bin/tool"]
    assert {f"/{name}" for name in members}.isdisjoint(VENDOR.links)
    assert (members["opt/rocm-7.2.3/lib"].mode, members["opt/rocm-7.2.3/lib"].gid) == (0o775, 44)


def test_a_wheels_data_below_a_link_leaves_the_link(tmp_path):
    wheel = make_wheel(tmp_path / "tool-1.0-py3-none-any.whl", {"tool-1.0.data/data/lib64/x": ""})
    members = members_of(
        *wheel_layers(wheel, "3.13", [], tmp_path, beneath=around("/opt/venv", VENDOR))
    )
    assert "opt/venv/lib/x" in members
    assert "opt/venv/lib64" not in members


def files_of(layer):
    content = zstandard.ZstdDecompressor().stream_reader(layer.layer.file.read_bytes()).read()
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        return {m.name: (m.mode, tar.extractfile(m).read()) for m in tar if m.isfile()}


def test_kernels_and_python_are_installed_into_separate_layers(tmp_path):
    wheel = make_wheel(tmp_path / "tool-1.0-py3-none-any.whl", FILES)
    kernels, python = map(files_of, wheel_layers(wheel, "3.13", ["tool/libk.so"], tmp_path))
    assert kernels == {f"{SITE}/tool/libk.so": (0o644, b"native")}
    assert f"{SITE}/tool/__init__.py" in python
    mode, script = python["opt/venv/bin/tool"]
    assert (mode, script.splitlines()[0]) == (0o755, b"#!/opt/venv/bin/python")


def test_a_layers_files_have_one_time_that_follows_its_content(tmp_path):
    def times(folder, code):
        files = FILES | {"tool/__init__.py": code}
        wheel = make_wheel(tmp_path / folder / "tool-1.0-py3-none-any.whl", files)
        layers = wheel_layers(wheel, "3.13", ["tool/libk.so"], tmp_path)
        return [{member.mtime for member in members_of(each).values()} for each in layers]

    ([kernels], [first]), ([same], [second]) = times("a", "A = 1"), times("b", "A = 2")
    assert times("c", "A = 1") == [{same}, {first}] == [{kernels}, {first}]
    assert first != second
    years = {time.gmtime(each - 86400).tm_year for each in (kernels, first, second)}
    assert years <= {*range(1980, 1998)}


def test_a_layer_does_not_depend_on_the_umask(tmp_path):
    wheel = make_wheel(tmp_path / "tool-1.0-py3-none-any.whl", FILES)
    (first,) = wheel_layers(wheel, "3.13", [], tmp_path)
    usual = os.umask(0o077)
    try:
        (second,) = wheel_layers(wheel, "3.13", [], tmp_path)
    finally:
        os.umask(usual)
    assert first.layer.digest == second.layer.digest


def test_a_wheel_cannot_write_outside_its_layer(tmp_path):
    wheel = make_wheel(tmp_path / "tool-1.0-py3-none-any.whl", {"../" * 7 + "escaped": ""})
    with pytest.raises(KilnError, match="outside the wheel"):
        wheel_layers(wheel, "3.13", [], tmp_path)
    assert list(tmp_path.rglob("escaped")) == []


@pytest.mark.parametrize(
    ("text", "full", "on_loopback"),
    [
        ("debian:13", "docker.io/library/debian:13", False),
        ("rocm/dev-ubuntu-22.04", "docker.io/rocm/dev-ubuntu-22.04", False),
        ("localhost/a", "localhost/a", True),
        ("127.0.0.1:5000/a/b:c", "127.0.0.1:5000/a/b:c", True),
        ("127.0.0.1.example/a", "127.0.0.1.example/a", False),
    ],
)
def test_image_names(text, full, on_loopback):
    assert (str(Reference.parse(text)), Reference.parse(text).on_loopback) == (full, on_loopback)


@pytest.mark.filterwarnings("error")
def test_a_wheels_own_bytecode_is_left_out_without_a_warning(tmp_path):
    files = FILES | {"tool/__pycache__/__init__.cpython-313.pyc": ""}
    wheel = make_wheel(tmp_path / "tool-1.0-py3-none-any.whl", files)
    (installed,) = map(files_of, wheel_layers(wheel, "3.13", [], tmp_path))
    assert [name for name in installed if name.endswith((".py", ".pyc"))] == [
        f"{SITE}/tool/__init__.py"
    ]
