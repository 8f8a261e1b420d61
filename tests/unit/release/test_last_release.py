"""What is published is held to the release before it."""

import pytest
from indices import put, sha, snapshot, wheels
from support import kiln, make_wheel, write

from kiln.errors import InputError, KilnError
from kiln.release import kernel_loss
from kiln.release.channel import Channel
from kiln.release.kernel_loss import AllowedKernelLoss

BEFORE = {
    "eng/_C.cpython-312-x86_64-linux-gnu.so": {"sm_80": 4, "sm_90": 4},
    "eng/b.so": {"gfx942": 2},
}
KEPT = {"eng/b.so": {"gfx942:xnack+": 2, "gfx942:xnack-": 2}}


@pytest.mark.parametrize(
    "after",
    [
        {"eng/_C.abi3.so": {"sm_80": 5, "sm_90": 1, "sm_90a": 3}},
        {"eng/_C.abi3.so": {"sm_80": 1, "sm_90": 1}, "eng/_moe.so": {"sm_80": 3, "sm_90": 3}},
    ],
)
def test_kernels_that_moved_are_not_lost(after):
    kernel_loss.check(BEFORE, after | KEPT, "1.0", AllowedKernelLoss())
    with pytest.raises(KilnError, match=r"eng/b.so had 2 code objects for gfx942, and has 0"):
        kernel_loss.check(BEFORE, after, "1.0", AllowedKernelLoss())


def test_another_librarys_gain_hides_no_loss():
    after = {"eng/_C.abi3.so": {"sm_80": 3, "sm_90": 4}, "eng/b.so": {"gfx942": 2, "sm_80": 9}}
    with pytest.raises(KilnError, match="had 4 code objects for sm_80, and has 3"):
        kernel_loss.check(BEFORE, after, "1.0", AllowedKernelLoss({"eng/_C*": ["9.0"]}))
    kernel_loss.check(BEFORE, after, "1.0", AllowedKernelLoss({"eng/_C*": ["8.0"]}))


def with_kernels(folder, version, count):
    files = {f"motor/k{n}.ptx": ".version 8.0\n.target sm_80\n" for n in range(count)}
    return make_wheel(folder / version / f"motor-{version}-py3-none-any.whl", files).parent


def test_a_release_with_fewer_kernels_is_not_published_unless_meant(tmp_path):
    index = tmp_path / "index"
    put(with_kernels(tmp_path, "1.0", 3), index, 1, Channel.release, tags=["v1.0"])
    before = snapshot(index)
    command = [
        "publish",
        "wheels",
        with_kernels(tmp_path, "1.1", 2),
        "--to",
        index,
        "--no-rehearse",
    ]
    command += ["--variant=rocm", f"--commit={sha(2)}", "--channel=release", "--tag=v1.1"]
    message = kiln(*command, cwd=tmp_path, code=1).stderr
    assert "motor/* had 3 code objects for compute_80, and has 2" in message
    assert "release.dropped_kernels" in message
    assert snapshot(index) == before
    kiln(*command, "--dry-run", "--allow-dropped-kernels", cwd=tmp_path)
    stack = """
        name: motor
        variants: {rocm: {toolchain: debian-cpu}}
        release: {dropped_kernels: {"motor/*": "8.0"}}
        """
    assert "published" in kiln(*command, cwd=write(tmp_path, {"kiln.yaml": stack})).stdout


def test_a_nightly_below_the_release_is_refused_unless_meant(tmp_path):
    index = tmp_path / "index"
    put(wheels(tmp_path, "1.1"), index, 1, Channel.release, tags=["v1.1"])
    with pytest.raises(InputError, match=r"1.1rc3.dev3, sorts below the release 1.1"):
        put(wheels(tmp_path, "1.1rc3.dev3"), index, 2)
    assert put(wheels(tmp_path, "1.1rc3.dev3"), index, 2, allow_older=True).views
    # A job that is run again finishes.
    assert put(wheels(tmp_path, "1.1rc3.dev3"), index, 2).views
