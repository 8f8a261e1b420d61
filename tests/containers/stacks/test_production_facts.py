"""What each production recipe relies on, against upstream's source releases."""

import json
import re
import tarfile
from fnmatch import fnmatch

import production
import pytest
from support import ROOT, kiln, write

from kiln.host.mirrors import host_settings
from kiln.plan import upstream
from kiln.sources import declared
from kiln.sources.index import Index

pytestmark = pytest.mark.proof

BASE = "vllm==0.31.0:docker/Dockerfile.rocm_base"
ROCM = "vllm==0.31.0:docker/Dockerfile.rocm"
FLASH = "flash-attn==2.8.3:setup.py"
FLASHINFER = "flashinfer-python==0.7.0.post1"
CONNECTORS = "vllm==0.31.0:requirements/kv_connectors*"
VLLM = ["setup.py", "CMakeLists.txt", "cmake/*", "vllm/envs.py", "docker/Dockerfile*"]
EVIDENCE = {
    "torch": [BASE, "vllm==0.31.0:requirements/cuda.txt"],
    "torchvision": [BASE],
    "torchaudio": [BASE],
    "triton": [ROCM, BASE, "vllm==0.31.0:cmake/external_projects/triton_kernels.cmake"],
    "triton-kernels": [ROCM, "vllm==0.22.0:docker/Dockerfile.rocm_base"],
    "amdsmi": [BASE],
    "flash-attn": [BASE, FLASH],
    "aiter": [BASE],
    "mori": [BASE],
    "ucx": [ROCM],
    "nixl": [ROCM, CONNECTORS],
    "flashinfer": [f"{FLASHINFER}:build_backend.py", "vllm==0.31.0:requirements/cuda.txt"],
    "flashinfer-cubins": [
        f"{FLASHINFER}:flashinfer/__main__.py",
        f"{FLASHINFER}:flashinfer/jit/env.py",
    ],
    "gdrcopy": ["vllm==0.31.0:tools/install_gdrcopy.sh"],
    "lmcache": [CONNECTORS, "lmcache==0.5.4:setup*.py", "lmcache==0.5.4:*.egg-info/SOURCES.txt"],
    "mooncake": [CONNECTORS],
    "kernels": [f"vllm==0.31.0:{name}" for name in VLLM],
    "engine": [f"vllm==0.31.0:{name}" for name in VLLM],
}
# What that evidence does not show. docs/production.md links to this list.
UNSEEN = {
    "torch": "BLAS BUILD_TEST PYTORCH_BUILD_NUMBER PYTORCH_BUILD_VERSION USE_NNPACK "
    "USE_CUDA USE_ROCM USE_SYSTEM_NCCL version.txt github.com/pytorch/pytorch",
    "torchvision": "BUILD_VERSION FORCE_CUDA version.txt",
    "torchaudio": "BUILD_VERSION version.txt",
    "triton": "3.7.1",
    "mori": "MORI_SKIP_PRECOMPILE",
    "gdrcopy": "github.com/NVIDIA/gdrcopy",
}
# These belong to kiln, the shell, make and Python's build tools.
COMMON = re.compile(
    r"KILN_.*|CC|CXX|CMAKE_LIBRARY_PATH|DESTDIR|LD_LIBRARY_PATH"
    r"|--(wheel|no-isolation|skip-\S+|outdir|build-lib|dist-dir)"
)
_FACT = re.compile(
    r"(?<![\w-])(--[a-z][\w-]+|-D\w+|[A-Z][A-Z0-9]*_[A-Z0-9_]+|/opt/rocm/[\w/]+\w|[\w/]+\.(?:py|sh|txt))"
)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """release(NAME==VERSION) is the folder of that source release."""
    index, root = Index(host_settings()), tmp_path_factory.mktemp("releases")

    def unpacked(pin):
        if not (root / pin).exists():
            ((name, sha256),) = index.files(pin, "sdist").items()
            index.download(pin, name, sha256, root / name)
            with tarfile.open(root / name) as archive:
                archive.extractall(root / pin, filter="data")
        return next((root / pin).iterdir())

    return unpacked


def parts(name):
    for stack, variant, platform in production.BUILDS:
        if stack == "vllm":
            yield from (
                p for p in production.loaded(stack, variant, platform).parts() if p.name == name
            )


def facts(part):
    spec = part.spec
    found = {*spec.env, *spec.inputs, *spec.requirements, *_FACT.findall(spec.build or "")}
    found |= {fact for value in spec.env.values() for fact in _FACT.findall(value)}
    found |= {*getattr(spec, "runtime", spec).env}
    for each, _ in part.sources():
        source = each.source
        found |= {each.subdirectory, *(each.submodules or ())}
        if source.git:
            # vLLM's Dockerfiles shorten some commits.
            ref = source.ref[:7] if len(source.ref) == 40 else source.ref.removeprefix("v")
            found |= {source.git.removeprefix("https://").removesuffix(".git"), ref}
    return {fact.removeprefix("/") for fact in found if not COMMON.fullmatch(fact)}


def is_in(text, fact):
    """A variable counts only by its whole name."""
    return re.search(rf"\b{fact}\b" if re.fullmatch("[A-Z_]+", fact) else re.escape(fact), text)


@pytest.mark.parametrize("name", EVIDENCE)
def test_upstream_names_each_ref_script_path_flag_and_variable(release, name):
    # The pinned release itself is the evidence for its own address and version.
    text = "github.com/vllm-project/vllm 0.31.0"
    for entry in EVIDENCE[name]:
        pin, _, pattern = entry.partition(":")
        files = [
            p for p in release(pin).rglob("*") if fnmatch(p.relative_to(release(pin)), pattern)
        ]
        assert files, entry
        text += "".join(path.read_text() for path in files if path.is_file())
    unseen = {fact for part in parts(name) for fact in facts(part) if not is_in(text, fact)}
    assert unseen == set(UNSEEN.get(name, "").split())


def test_every_component_has_evidence():
    names = {p.name for build in production.BUILDS for p in production.loaded(*build).parts()}
    assert names == EVIDENCE.keys()


def test_each_download_of_vllms_cmake_is_an_input_at_its_ref(release):
    root = release("vllm==0.31.0")
    inputs = [each for part in parts("kernels") for each in part.spec.inputs.values()]
    for each in inputs:
        assert each.source.ref in (root / each.named_in).read_text()
    text = "".join(p.read_text() for p in (root / "CMakeLists.txt", *root.glob("cmake/**/*.cmake")))
    settings = re.findall(r'(?:GIT_REPOSITORY|_REPO|TRITON_GIT)\s+"?(https://[^\s"]+)', text)
    assert set(settings) == {each.source.git for each in inputs}


@pytest.mark.parametrize("variant", ["rocm", "cuda", "cuda12.9.1-ubuntu22.04", "cpu"])
def test_vllms_requirements_lock_beside_the_stacks_wheels(tmp_path, variant):
    """The images and the git sources are out of reach, so others replace them."""
    loaded = production.loaded("vllm", variant, "linux/amd64")
    images = {"image": "debian:13-slim", "runtime": {"image": "debian:13-slim"}}
    toolchain = {"extends": loaded.stack.variants[variant].toolchain.extends, **images}
    own = {"toolchain": toolchain, "gpu_archs": "gfx942" if variant == "rocm" else "9.0"}
    empty = {"source": {"path": "empty"}, "requirements": None, "runtime": {"requirements": None}}
    stack = {
        "name": "locked",
        "variants": {variant: {"toolchain": toolchain} if variant == "cpu" else own},
        "components": {
            part.name: {"recipe": part.name, **(empty if part.spec.source.git else {})}
            for part in loaded.parts()
            if part.name not in ("kernels", "engine")
        },
        "engine": {
            "recipe": "vllm",
            "source": {"sdist": "vllm==0.31.0"},
            "kernels": {"inputs": None},
        },
    }
    stack["variants"][variant]["platforms"] = loaded.stack.variants[variant].platforms
    write(tmp_path, {"kiln.yaml": json.dumps(stack), "empty/setup.py": ""})
    kiln("lock", cwd=tmp_path)
    locked = json.loads((tmp_path / "kiln.lock").read_text())["python"].values()
    names = {pin.partition("==")[0] for pins in locked for pin in pins}
    assert "transformers" in names
    assert "torch" not in names


def vllm_fork(tmp_path, root):
    stack = {"extends": "vllm", "name": "fork", "engine": {"source": {"path": str(root)}}}
    return write(tmp_path, {"kiln.yaml": json.dumps(stack)})


def test_each_pattern_finds_the_ref_that_the_recipe_has(release):
    root = release("vllm==0.31.0")
    for part in parts("kernels"):
        for each in upstream.named_inputs(part, declared.in_folder(root)):
            assert each.named_ref == each.spec.source.ref


def test_a_plan_lists_all_that_a_newer_vllm_has_moved(release, tmp_path):
    older = kiln("plan", "cuda", cwd=vllm_fork(tmp_path, release("vllm==0.31.0"))).stderr
    assert not re.search("the input|asks for", older)
    newer = kiln("plan", "cuda", cwd=vllm_fork(tmp_path, release("vllm==0.35.0"))).stderr
    assert len(re.findall("has moved the input", newer)) == 6
    assert re.findall(r"the input (\w+) .* that file is gone", newer) == ["QUTLASS_SRC_DIR"]
    bases = {"torch", "torchvision", "torchaudio", "flashinfer"}
    assert set(re.findall(r'"(\w+)" is at .* asks for', newer)) == bases
    assert "asks for" not in kiln("plan", "cuda", "--use=prebuilt", cwd=tmp_path).stderr


@pytest.mark.parametrize("variant", ["rocm", "cuda", "cpu"])
def test_the_manuals_fork_agrees_with_that_vllm(release, tmp_path, variant):
    page = (ROOT / "docs/production.md").read_text()
    stack = re.search(r"(?s)```yaml\n(extends: vllm\n.*?)```", page)[1]
    stack = stack.replace("{path: .}", f"{{path: {release('vllm==0.35.0')}}}")
    said = kiln("plan", variant, cwd=write(tmp_path, {"kiln.yaml": stack})).stderr
    assert not re.search("does not name|asks for", said)
