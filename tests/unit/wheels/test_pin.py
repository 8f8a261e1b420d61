"""kiln pin"""

import hashlib
import json

import pytest
from support import kiln, make_wheel, write

from kiln.wheels import requirements
from kiln.wheels.pins import Pinner

TORCH = "2.9.1+git12.rocm57.h0a1b2c3d"


@pytest.fixture
def wheels(tmp_path):
    for name in (f"torch-{TORCH}", "flash_attn-2.8.3+rocm57.h1"):
        make_wheel(tmp_path / f"out/wheels/{name}-py3-none-any.whl", {})
    return tmp_path / "out/wheels"


def pin(wheels, text, *options, code=0):
    file = wheels.parent.with_name("requirements.txt")
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return kiln("pin", file, "--wheels", wheels, *options, code=code)


def test_included_files_are_judged_as_pip_reads_them(wheels, tmp_path):
    files = {
        "more/gpu.txt": "-r common.txt\ntorch>=2  # why\n",
        "more/common.txt": "numpy\n",
        "plain.txt": "six\n",
    }
    write(tmp_path, files)
    assert pin(wheels, "-r more/gpu.txt\n--requirement=plain.txt\n").stdout.splitlines() == [
        "-r more/common.txt",
        f"torch=={TORCH}  # why",
        "--requirement=plain.txt",
        "flash-attn==2.8.3+rocm57.h1",
    ]
    write(tmp_path, {"more/common.txt": "six @ https://example.invalid/six.zip\n"})
    assert "direct URL: six @" in pin(wheels, "-r more/gpu.txt", "--release", code=1).stderr
    write(tmp_path, {"plain.txt": "torch<2\n"})
    assert "has the constraint torch<2" in pin(wheels, "-c plain.txt", code=1).stderr
    assert "includes itself" in pin(wheels, "-r requirements.txt", code=2).stderr
    assert "gone.txt, which" in pin(wheels, "-r gone.txt").stderr


@pytest.mark.parametrize(
    ("line", "expected", "is_outside"),
    [
        ("torch~=2.9.0", "torch==V", False),
        ("torch", "torch==V", False),
        ("  Torch[x]>=2  # why", "torch[x]==V  # why", False),
        ("torch==2.9.1+git12", "torch==V", False),
        ("torch @ https://example.invalid/t.whl#sha256=1", "torch==V", False),
        ("-e git+https://example.invalid/t.git@v1#egg=torch", "torch==V", False),
        (
            "https://example.invalid/torch-2.9%2Bcu128-cp313-cp313-linux_x86_64.whl",
            "torch==V",
            False,
        ),
        ("./dist/torch-2.9-py3-none-any.whl", "torch==V", False),
        ("torch>=2 ; sys_platform == 'linux'", 'torch==V; sys_platform == "linux"', False),
        ("torch \\\n  <2.9", "torch==V", True),
    ],
)
def test_each_spelling_is_replaced_by_the_built_version(wheels, line, expected, is_outside):
    warnings = []
    pinner = Pinner.of_wheels(wheels.glob("torch-*"), warnings.append, public=False)
    lines = list(requirements.pin_file(f"{line}\n", pinner, release=True))
    assert lines == [f"{expected.replace('V', TORCH)}\n"]
    assert bool(warnings) == is_outside


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_other_lines_stay_and_other_wheels_are_added(wheels, encoding):
    kept = ["# from git+https://example.invalid \\", "-r common.txt", "", "torchvision>=1  # é"]
    done = pin(wheels, "\r\n".join([*kept, "Flash.Attn==2"]).encode(encoding), "--release")
    assert done.stdout.splitlines() == [*kept, "flash-attn==2.8.3+rocm57.h1", f"torch=={TORCH}"]
    assert "warning: flash-attn 2.8.3+rocm57.h1 is pinned, which is outside Flash" in done.stderr


def test_public_pins_have_no_local_part(wheels):
    assert pin(wheels, "", "--public").stdout == "flash-attn==2.8.3\ntorch==2.9.1\n"


def test_a_file_with_hashes_gets_the_wheels(wheels):
    digest = hashlib.sha256(next(wheels.glob("torch-*")).read_bytes()).hexdigest()
    lines = pin(wheels, "torch==2.9.1 \\\n  --hash=sha256:00\n").stdout.splitlines()
    assert lines[0] == f"torch=={TORCH} --hash=sha256:{digest}"
    assert lines[1].startswith("flash-attn==2.8.3+rocm57.h1 --hash=sha256:")
    assert "has hashes" in pin(wheels, "torch --hash=sha256:00", "--public", code=2).stderr


def test_the_name_comes_from_the_metadata(wheels):
    make_wheel(wheels / "amd_aiter-1-py3-none-any.whl", {}).rename(
        wheels / "aiter-1-py3-none-any.whl"
    )
    assert pin(wheels, "amd.aiter\n").stdout.startswith("amd-aiter==1\n")


@pytest.mark.parametrize("line", ["x @ git+https://example.invalid/x", "https://example.invalid/x"])
def test_a_release_refuses_a_direct_url(wheels, line):
    assert line in pin(wheels, line).stdout
    done = pin(wheels, line, "--release", code=1)
    assert (done.stdout, line in done.stderr) == ("", True)


def test_two_wheels_of_one_project_are_refused(wheels):
    make_wheel(wheels / "torch-2.8-py3-none-any.whl", {})
    assert "are both wheels of torch" in pin(wheels, "", code=2).stderr


def test_a_receipt_names_the_engine_and_the_wheels_that_must_be_there(wheels):
    engine = make_wheel(wheels / "motor-1-py3-none-any.whl", {})
    listed = [{"step": "engine", "filename": engine.name}]
    (wheels.parent / "receipt.json").write_text(json.dumps({"wheels": listed}))
    assert "motor" not in pin(wheels, "").stdout
    engine.unlink()
    assert f"{engine.name} is in" in pin(wheels, "", code=2).stderr
