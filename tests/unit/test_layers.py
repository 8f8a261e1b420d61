import io
import os
import tarfile

import pytest
import zstandard
from support import make_wheel

from kiln.build.layers import wheel_layers
from kiln.errors import KilnError
from kiln.oci.reference import Reference

SITE = "opt/venv/lib/python3.13/site-packages"
FILES = {
    "tool/__init__.py": "",
    "tool/libk.so": "native",
    "tool-1.0.dist-info/entry_points.txt": "[console_scripts]\ntool = tool:main\n",
}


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
