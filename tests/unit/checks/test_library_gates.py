"""What the gates for libraries let through and refuse, with the shipped recipes' settings."""

import production
import pytest

from kiln.binaries.library import Code, Library
from kiln.checks.wheel import check_cpus, check_libraries
from kiln.errors import KilnError

SITE = "/opt/venv/lib/python3.12/site-packages"
ALL = "sm_75 sm_80 sm_90 sm_100 sm_120"


def judge(name, libraries, variant="cuda", prebuilt=False, gpu_archs=None):
    """`libraries` maps each path to its targets."""
    use = [f"{name}=wheel:{name}==1.0"] if prebuilt else []
    plan = production.plan("release", variant, use=use, gpu_archs=gpu_archs)
    held = [
        Library(path, 1, "x86_64", gpu_code=dict.fromkeys(targets.split(), Code(1, 1)))
        for path, targets in libraries.items()
    ]
    return check_libraries(plan, plan.steps[name], held)


@pytest.mark.parametrize("name", ["libtorchaudio.abi3.so", "libtorchcodec_core7.so"])
def test_a_library_whose_name_starts_like_torchs_is_not_torchs(name):
    assert judge("torchaudio", {f"torchaudio/lib/{name}": ""}, "cpu") == []


@pytest.mark.parametrize(
    "name", ["libtorch.so", "libtorch-0123abcd.so", "libtorch_cpu.so", "libc10.so", "libc10_hip.so"]
)
def test_torchs_libraries_belong_in_torch_alone(name):
    assert judge("torch", {f"torch/lib/{name}": ""}, "cpu") == []
    with pytest.raises(KilnError, match=f"bundles torchaudio.libs/{name}"):
        judge("torchaudio", {f"torchaudio.libs/{name}": ""}, "cpu")


def test_a_gap_in_a_vendors_side_library_is_a_warning_and_in_a_built_one_an_error():
    torch = {"torch/lib/libtorch_cuda.so": ALL, "torch/lib/linalg.so": "sm_80 sm_90"}
    warnings = judge("torch", torch, prebuilt=True, gpu_archs="7.5 9.0")
    assert warnings == ["torch/lib/linalg.so lacks sm_75: it holds sm_80 sm_90"]
    with pytest.raises(KilnError, match=r"linalg\.so lacks sm_75"):
        judge("torch", torch, gpu_archs="7.5 9.0")


def test_a_vendors_main_library_must_load_on_each_gpu():
    torch = {"torch/lib/libtorch_cuda.so": "sm_80 sm_90", "torch/lib/linalg.so": ALL}
    with pytest.raises(KilnError, match=r"libtorch_cuda\.so lacks sm_75 sm_100 sm_120:") as refusal:
        judge("torch", torch, prebuilt=True)
    assert "Build it from source" in refusal.value.next_step


def test_a_vendors_wheel_must_have_some_code_for_each_gpu():
    libraries = {"triton/a.so": "sm_75 sm_80", "triton/b.so": "sm_90 sm_100"}
    with pytest.raises(KilnError, match=r"a\.so lacks sm_120: "):
        judge("triton", libraries, prebuilt=True)
    assert len(judge("triton", libraries | {"triton/c.so": "sm_120"}, prebuilt=True)) == 3


def test_a_rocm_torchvision_without_hip_code_is_refused():
    assert judge("torchvision", {"torchvision/_C.so": "gfx942"}, "rocm", gpu_archs="gfx942") == []
    with pytest.raises(KilnError, match=r"no library that matches torchvision/_C\*\.so"):
        judge("torchvision", {"torchvision/_C.so": ""}, "rocm")


@pytest.mark.parametrize(
    ("foreign", "native", "passes"),
    [
        (f"{SITE}/kit/lib/stubs/aarch64-linux-gnu/libk.so", f"{SITE}/kit/lib/libk.so", True),
        ("kit/attach_arm64.so", "kit/attach_x86_64.so", True),
        ("/opt/kit-arm64/bin/kit", "/opt/kit-amd64/bin/kit", True),
        # A wrong download, though its path is honest and something else is native.
        ("kit/_C.cpython-312-aarch64-linux-gnu.so", "kit/libother.so", False),
        (f"{SITE}/kit/aarch64/libk.so", f"{SITE}/other/libk.so", False),
        ("/opt/kit-arm64/bin/ls", "/usr/bin/ls", False),
        # Nothing says that this one is meant for another CPU.
        ("kit/plugins/libk.so", "kit/libk.so", False),
    ],
)
def test_a_binary_for_another_cpu_needs_a_native_twin_in_its_package(foreign, native, passes):
    plan, refusal = production.plan("release", "cpu"), None
    try:
        check_cpus(plan, {foreign: "aarch64", native: "x86_64"}, "{path}")
    except KilnError as error:
        refusal = error.cause
    expected = None if passes else f"{foreign} is for aarch64, but the platform is linux/amd64"
    assert refusal == expected
