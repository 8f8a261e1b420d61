import os
import subprocess
import sys

import pytest

from ember import library
from ember.errors import LibraryError


@pytest.mark.parametrize(
    ("targets", "gpu", "runs"),
    [
        ("sm_80 sm_90", "sm_90", True),
        ("sm_80", "sm_86", True),
        ("sm_86", "sm_80", False),
        ("sm_80", "sm_90", False),
        ("compute_80", "sm_120", True),
        ("compute_90", "sm_89", False),
        ("sm_90a", "sm_90", True),
        ("sm_100a compute_100a", "sm_103", False),
        ("sm_100f", "sm_103", True),
        ("compute_100f", "sm_120", False),
        ("gfx90a gfx942", "gfx942:sramecc+:xnack-", True),
        ("gfx90a:xnack+", "gfx90a:sramecc+:xnack-", False),
        ("gfx1100", "gfx1101", False),
    ],
)
def test_which_code_runs_on_which_gpu(targets, gpu, runs):
    assert library.runs_on(targets.split(), gpu) is runs


def test_a_foreign_gpu_is_named_with_the_targets():
    with pytest.raises(LibraryError, match=r"this GPU is gfx950, but .* built only for \w"):
        library.load("cpu").require("gfx950")


@pytest.mark.parametrize(
    ("command", "content", "cause"),
    [
        (["info"], None, "is missing"),
        (["info"], b"not a library", "does not load"),
        (["generate", ".", "hello", "--device", "cpu"], None, "is missing"),
    ],
)
def test_a_missing_or_broken_library_is_an_error(tmp_path, command, content, cause):
    if content:
        (tmp_path / "libember_cpu.so").write_bytes(content)
    done = subprocess.run(
        [sys.executable, "-m", "ember", *command],
        env={**os.environ, "EMBER_LIBRARY_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert f"error: the cpu kernel library {cause}" in done.stderr
    assert "Traceback" not in done.stderr
