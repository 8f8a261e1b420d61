"""What `kiln inspect` says of files that are not what they should be."""

import struct
import time
import zipfile

import pytest
from support import kiln, kiln_json, make_wheel

WHEEL = "tool-1.0-py3-none-any.whl"


def refusal(path, *options):
    started = time.monotonic()
    message = kiln("inspect", path, *options, code=2).stderr
    assert time.monotonic() - started < 20
    return message


def test_a_pure_wheel_has_nothing_to_show_and_runs_on_no_gpu(tmp_path):
    wheel = make_wheel(tmp_path / WHEEL, {"notes.txt": "CCOB is a magic number"})
    assert kiln_json("inspect", wheel)["libraries"] == []
    for options in (["--gpu", "h100"], ["--require-archs", "gfx942"]):
        assert "holds no GPU code" in kiln("inspect", wheel, *options, code=1).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--gpu", "h1000"], 'Did you mean "h100"?'),
        (["--require-archs", "hopper"], '"hopper" is not a GPU architecture'),
        (["--require-archs", " "], "is empty"),
    ],
)
def test_a_mistyped_option(tmp_path, options, message):
    assert message in refusal(make_wheel(tmp_path / WHEEL, {}), *options)


def test_other_files_are_refused(tmp_path):
    assert "there is no file" in refusal(tmp_path / "absent.so")
    (tmp_path / "notes").write_text("text")
    assert "is not a wheel, a shared library or GPU code" in refusal(tmp_path / "notes")
    wheel = make_wheel(tmp_path / WHEEL, {})
    wheel.write_bytes(wheel.read_bytes()[:-30])
    assert f"{WHEEL} cannot be read" in refusal(wheel)


def test_a_zip_bomb_is_refused_unopened(tmp_path):
    with (
        zipfile.ZipFile(tmp_path / WHEEL, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("bomb.so", "w") as stream,
    ):
        stream.write(b"\x7fELF" + bytes(140 << 20))
    assert "zip bomb" in refusal(tmp_path / WHEEL)


def test_files_that_share_their_bytes_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / WHEEL, "w") as archive:
        archive.writestr("a.so", bytes(100_000))
        archive.filelist *= 50
    assert "its files overlap" in refusal(tmp_path / WHEEL)


def test_a_name_cannot_steer_the_terminal(tmp_path):
    wheel = make_wheel(tmp_path / WHEEL, {"\x1b[2Jk.ptx": ".version 8.0\n.target sm_90a\n"})
    shown = kiln("inspect", wheel).stdout
    assert "\\x1b[2Jk.ptx" in shown
    assert "compute_90a" in shown


def test_millions_of_empty_parts_are_refused(tmp_path):
    (tmp_path / "k.fatbin").write_bytes(struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 0) * 2_000_000)
    assert "more than 300,000 pieces" in refusal(tmp_path / "k.fatbin")
