"""A fork follows upstream: its inputs' refs, its bases, and taking those prebuilt."""

import json
import shutil

import pytest
from support import commit, git, kiln, write

from kiln.errors import InputError
from kiln.plan.planner import Request, make_plan
from kiln.stack.load import load
from kiln.stack.lock import Lock

# An image by digest needs no registry to be locked.
TOOLCHAIN = {"extends": "debian-cpu", "image": f"debian@sha256:{'0' * 64}"}
PYPROJECT = "[project]\nname = 'motor'\ndependencies = {}\n"


def stack(folder, engine, **keys):
    whole = {"name": "fork", "variants": {"cpu": {"toolchain": TOOLCHAIN}}, "engine": engine}
    return write(folder, {"kiln.yaml": json.dumps(whole | keys)})


def fork(folder, source=None, **changes):
    """Its engine has two inputs, which it names at v1. Each also has a v2."""
    for name in ("gemm", "attention"):
        for tag in ("v1", "v2"):
            commit(folder / name, {"file": tag})
            git(folder / name, "tag", tag)
    inputs = {
        name.upper(): {
            "source": {"git": name, "ref": "v1"},
            "named_in": f"{name}.cmake",
            "ref_pattern": r"^\s*GIT_TAG\s+(\S+)",
        }
        | changes
        for name in ("gemm", "attention")
    }
    merge(folder, gemm="v1", attention="v1")
    write(folder, {"motor/pyproject.toml": ""})
    return stack(folder, {"source": source or {"path": "motor"}, "inputs": inputs})


def merge(folder, **refs):
    for name, ref in refs.items():
        text = f"# Was: GIT_TAG old\r\nFetchContent_Declare(\r\n  GIT_TAG {ref}\r\n)\r\n"
        write(folder, {f"motor/{name}.cmake": text})


def locked(folder):
    return set(json.loads((folder / "kiln.lock").read_text())["git"])


def test_a_merge_moves_every_input_and_needs_only_a_lock(tmp_path):
    assert "warning" not in kiln("lock", cwd=fork(tmp_path)).stderr
    merge(tmp_path, gemm="v2", attention="v2")
    for command in (["plan", "cpu"], ["lock"]):
        said = kiln(*command, cwd=tmp_path).stderr
        for name in ("gemm", "attention"):
            assert said.count(f"{name}.cmake has moved the input {name.upper()} from v1 to v2") == 1
    assert locked(tmp_path) == {"gemm@v2", "attention@v2"}
    assert "warning" not in kiln("plan", "cpu", cwd=tmp_path).stderr


def test_update_without_a_name_moves_every_pin(tmp_path):
    merge(fork(tmp_path), gemm="main", attention="main")
    kiln("lock", cwd=tmp_path)
    names = ("gemm", "attention")
    for name in names:
        commit(tmp_path / name, {"file": "3"})
    assert "has moved" in kiln("lock", "--check", cwd=tmp_path, code=1).stderr
    kiln("lock", "--update", "--source", tmp_path)
    pins = json.loads((tmp_path / "kiln.lock").read_text())["git"]
    assert pins == {f"{name}@main": git(tmp_path / name, "rev-parse", "HEAD") for name in names}


def test_inputs_that_cannot_follow_are_all_refused_before_anything_is_built(tmp_path):
    merge(fork(tmp_path, ref_pattern=None), gemm="v2")
    (tmp_path / "motor/attention.cmake").unlink()
    for command, code in ((["plan", "cpu"], 0), (["lock"], 0), (["bake", "cpu"], 1)):
        said = kiln(*command, cwd=tmp_path, code=code).stderr
        assert "the input GEMM is at v1, which gemm.cmake does not name" in said
        assert "which attention.cmake does not name; that file is gone" in said
    assert "inputs: {NAME: null}" in said


def test_locking_a_new_archive_names_the_refs_that_it_asks_for(tmp_path):
    merge(fork(tmp_path, {"url": "motor.tar"}), gemm="v2")
    shutil.make_archive(tmp_path / "motor", "tar", tmp_path, "motor")
    said = kiln("lock", cwd=tmp_path).stderr
    assert "GEMM is at v1, which gemm.cmake does not name; it names v2" in said
    assert "ATTENTION" not in said


def test_a_file_that_a_patch_changes_keeps_the_stacks_ref(tmp_path):
    merge(fork(tmp_path), gemm="v2")
    engine = json.loads((tmp_path / "kiln.yaml").read_text())["engine"] | {"patches": "back.patch"}
    write(stack(tmp_path, engine), {"back.patch": "--- a/gemm.cmake\n+++ b/gemm.cmake\n"})
    kiln("lock", cwd=tmp_path)
    assert locked(tmp_path) == {"gemm@v1", "attention@v1"}


def test_a_ref_that_is_no_ref_is_never_given_to_git(tmp_path):
    merge(fork(tmp_path), gemm="--upload-pack=x")
    assert "GEMM is at v1, which gemm.cmake does not name" in kiln("lock", cwd=tmp_path).stderr
    assert locked(tmp_path) == {"gemm@v1", "attention@v1"}


@pytest.mark.parametrize(("pattern", "message"), [("(", "no regular"), ("TAG .*", "0 groups")])
def test_a_bad_pattern_is_refused(tmp_path, pattern, message):
    with pytest.raises(InputError, match=message):
        load(None, fork(tmp_path, ref_pattern=pattern))


BASES = {
    "torch": {"source": {"git": "https://git.example/t", "ref": "1234567", "version": "2.13.0"}},
    "vision": {
        "source": {"git": "https://git.example/v", "ref": "v0.28.0"},
        "provides": "torchvision",
        "needs": ["torch"],
    },
    "ucx": {"prefix": "/opt/ucx", "build": "true"},
    "nixl": {"source": {"sdist": "nixl==1.0"}, "needs": ["ucx"]},
    "assets": {"prefix": "/opt/assets", "build": "true"},
}


def on_bases(folder, *dependencies, bases=BASES):
    write(folder, {"motor/pyproject.toml": PYPROJECT.format(list(dependencies))})
    return stack(folder, {"source": {"path": "motor"}, "needs": ["torch"]}, components=bases)


def warnings(folder, *uses):
    return make_plan(load(None, folder, uses), Lock(), Request("cpu"), {}).warnings


def test_every_base_that_the_engine_contradicts_is_listed(tmp_path):
    assert not warnings(on_bases(tmp_path, "torch==2.13.0+cpu", "nixl<1; sys_platform=='win32'"))
    on_bases(tmp_path, "torch==2.14.0", "TorchVision>=0.29", "nixl==1.*")
    assert warnings(tmp_path) == (
        '"torch" is at 2.13.0, but the engine\'s pyproject.toml asks for torch==2.14.0',
        '"vision" is at 0.28.0, but the engine\'s pyproject.toml asks for torchvision>=0.29',
    )
    # The stack's `version` was that of its own ref.
    assert not warnings(tmp_path, "torch=ref:7654321", "vision=ref:v0.29.2")


def sources(folder, *uses):
    return {part.name: part.spec.source.release for part in load(None, folder, uses).parts()}


def test_prebuilt_takes_the_engines_versions_and_leaves_out_the_rest(tmp_path):
    on_bases(tmp_path, "torch==2.14.0", "torchvision==0.29.2")
    expected = {"torch": "torch==2.14.0", "vision": "torchvision==0.29.2", "assets": ""}
    assert sources(tmp_path, "prebuilt") == expected | {"engine": ""}
    assert "does not ask for them: nixl, ucx" in load(None, tmp_path, ["prebuilt"]).stack.notice
    assert not warnings(tmp_path, "prebuilt")
    chosen = sources(tmp_path, "prebuilt@vendor", "nixl")
    assert (chosen["torch"], chosen["nixl"]) == ("torch==2.14.0 from vendor", "nixl==1.0")
    assert "ucx" in chosen


def test_prebuilt_guesses_no_version(tmp_path):
    on_bases(tmp_path, "torch==2.13.0", "torchvision")
    assert sources(tmp_path, "prebuilt")["vision"] == "torchvision==0.28.0"
    with pytest.raises(InputError, match='does not pin "vision"') as raised:
        sources(on_bases(tmp_path, "torch==2.14.0", "torchvision"), "prebuilt")
    assert "--use vision=wheel:torchvision==VERSION" in raised.value.next_step
    with pytest.raises(InputError, match="checkout"):
        sources(tmp_path, "prebuilt", "engine=sdist:motor==1.0")


def test_a_component_named_prebuilt_is_still_turned_on_by_that_name(tmp_path):
    bases = BASES | {"prebuilt": {"source": {"wheel": "six==1.16.0"}, "optional": True}}
    chosen = sources(on_bases(tmp_path, bases=bases), "prebuilt")
    assert (chosen["prebuilt"], chosen["nixl"]) == ("six==1.16.0", "nixl==1.0")


def test_a_lock_keeps_its_pin_of_a_former_ref_until_it_is_updated(tmp_path):
    def pins(*options, **source):
        kiln("lock", *options, cwd=stack(tmp_path, {"source": {"git": "gemm", **source}}))
        return list(json.loads((tmp_path / "kiln.lock").read_text())["git"].values())

    first, head = git(fork(tmp_path) / "gemm", "rev-parse", "v1", "main").split()
    assert pins(ref="main") == pins(ref="v1", former_ref="main") == [head]
    assert pins("--update=engine", ref="v1", former_ref="main") == [first]
