"""What a gate refuses can be looked at, and costs no second compile."""

import subprocess
import zipfile

import pytest
from fake_builder import FakeBuilder, Project

from kiln.errors import KilnError
from kiln.oci.image import Image

CHAIN = {"a": [], "b": ["a"]}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """The bytes of a library that needs libvendor.so.1."""
    folder = tmp_path_factory.mktemp("library")
    (folder / "empty.c").write_text("int x;\n")
    compiler = ["cc", "-shared", "-fPIC", "empty.c", "-o"]
    subprocess.run([*compiler, "libvendor.so.1"], cwd=folder, check=True)
    linking = ["-L.", "-Wl,--no-as-needed", "-l:libvendor.so.1"]
    subprocess.run([*compiler, "libown.so", *linking], cwd=folder, check=True)
    return (folder / "libown.so").read_bytes()


def wheels(receipt):
    return {wheel.filename: wheel.sha256 for wheel in receipt.wheels}


def from_cold(project):
    for key in list(project.store.keys()):
        project.store.discard(key)
    return wheels(project.build(plan=project.plan("wheels")))


@pytest.mark.parametrize("step", ["a", "engine"])
def test_raising_a_limit_compiles_nothing_again(tmp_path, step):
    project = Project.of(tmp_path, CHAIN, engine={"needs": ["b"]}, checks={"wheel_size": "5KB"})
    (tmp_path / step / "big.txt").write_text("x" * 9000)
    with pytest.raises(KilnError, match=r"checks\.wheel_size") as raised:
        project.build(first := FakeBuilder())
    assert f"What was refused is in {tmp_path / 'refused' / step}" in str(raised.value)
    with zipfile.ZipFile(next(tmp_path.glob(f"refused/{step}/wheels/*.whl"))) as kept:
        assert len(kept.read(f"{step}/big.txt")) == 9000

    with pytest.raises(KilnError, match=r"checks\.wheel_size"):
        project.build(unmended := FakeBuilder())
    assert unmended.ran == []
    project.stack["checks"]["wheel_size"] = "1MB"
    receipt = project.build(mended := FakeBuilder())
    assert sorted(first.ran + mended.ran) == ["a", "b", "engine"]
    assert wheels(receipt) == from_cold(project)


@pytest.mark.parametrize("step", ["a", "kernels", "engine"])
def test_taking_a_library_pattern_back_compiles_nothing_again(tmp_path, library, step):
    class WithKernels(FakeBuilder):
        async def run(self, each, task):
            await super().run(each, task)
            if each.name == step == "kernels":
                (task.out / "files/libown.so").write_bytes(library)

    project = Project.of(tmp_path, CHAIN, engine={"kernels": {}})
    (tmp_path / step / "libown.so").write_bytes(library)
    patterns = project.stack["variants"]["cpu"]["toolchain"]["external_libraries"] = ["libown*"]
    with pytest.raises(KilnError, match="bundles"):
        project.build(first := WithKernels(), project.plan("wheels"), keep_going=True)
    patterns.append("!libown*")
    project.build(mended := WithKernels(), project.plan("wheels"))
    assert sorted(first.ran + mended.ran) == ["a", "b", "engine", "kernels"]


def test_a_new_library_pattern_changes_only_the_tag_of_what_passed(tmp_path, library):
    project = Project.of(tmp_path, CHAIN, engine={"needs": ["b"]})
    (tmp_path / "a/libown.so").write_bytes(library)
    before = project.build(plan=project.plan("wheels"))
    assert "-linux_x86_64" in before.wheels[0].filename
    project.stack["variants"]["cpu"]["toolchain"]["external_libraries"] = ["libvendor*"]
    after = project.build(builder := FakeBuilder(), project.plan("wheels"))
    assert (builder.connections, builder.ran) == (0, [])
    assert "-manylinux_" in after.wheels[0].filename
    assert [each.version for each in after.wheels] == [each.version for each in before.wheels]
    assert [bool(r.steps[1].warnings) for r in (before, after)] == [True, False]
    assert wheels(after) == from_cold(project)


def test_a_refused_output_is_never_taken_for_a_finished_one(tmp_path):
    project = Project.of(tmp_path, {"a": []}, checks={"wheel_size": "1KB"})
    (tmp_path / "a/big.txt").write_text("x" * 9000)
    with pytest.raises(KilnError):
        project.build()
    assert project.store.record(project.plan().steps["a"].key) is None
    with pytest.raises(KilnError, match="--force a compiles it again"):
        project.build()
    with pytest.raises(KilnError, match="wheel_size"):
        project.build(forced := FakeBuilder(), forced=["a"])
    assert forced.ran == ["a"]


def test_an_output_with_a_secret_is_kept_nowhere(tmp_path, library):
    project = Project.of(tmp_path, {"a": []})
    project.stack["components"]["a"]["external_libraries"] = "libown*"
    (tmp_path / "a/libown.so").write_bytes(library + b"a-long-password")
    # Another check would refuse it too, and keep it.
    with pytest.raises(KilnError, match="TOKEN"):
        project.build(plan=project.plan("wheels"), secrets={"TOKEN": "a-long-password"})
    assert list(project.store.keys()) == []
    assert not (tmp_path / "refused").exists()


def test_a_refused_image_is_kept_as_a_layout(tmp_path):
    project = Project.of(tmp_path, {"a": [], "b": []}, checks={"image_size": "1KB"})
    with pytest.raises(KilnError, match="What was refused is in") as raised:
        project.build()
    image = Image.read_layout(tmp_path / str(raised.value).rpartition(" ")[2])
    assert len(image.layers) == 3
