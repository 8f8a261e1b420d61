"""A change costs nothing in proportion to a base that did not change."""

import json
import re
import subprocess
import sys
import uuid
import zipfile
from pathlib import Path

import pytest
from demo import BUILD_WHEEL
from fake_builder import FakeBuilder, Project
from large import BASE_SIZE, edit_python, large_project
from support import python_project, write

from kiln.oci import daemon
from kiln.oci.registry import Registries
from kiln.settings import Settings
from kiln.store.images import ImageStore


def traffic():
    """The bytes that this process, and the children that it has waited for, read and wrote."""
    return sum(map(int, re.findall(r"[rw]char: (\d+)", Path("/proc/self/io").read_text())))


@pytest.fixture(scope="module")
def large(build, builder, tmp_path_factory):
    project = large_project(tmp_path_factory.mktemp("large"))
    return project, build(project, builder)


def test_dependents_share_one_installed_copy(large):
    def seen(step):
        with zipfile.ZipFile(large[1].wheel(step)) as wheel:
            return json.loads(wheel.read(f"{step}/seen.json"))

    first, second = seen("one"), seen("two")
    assert first == second
    assert first["path"] == "/opt/venv/lib/python3.13/site-packages/heavy/__init__.py"
    assert (first["size"], first["data time"]) == (BASE_SIZE, 315532800)


def test_neither_no_change_nor_a_python_edit_reads_the_base(large, build, builder, run_in):
    project, cold = large
    written = cold.wheel("heavy").stat().st_ctime_ns
    for number, check in enumerate(("stored", "done")):
        edit_python(project, number)
        before = traffic()
        built = build(project, builder, "--out", cold.out)
        assert traffic() - before < BASE_SIZE
        assert f"[check] {check}" in built.log
        assert cold.wheel("heavy").stat().st_ctime_ns == written
        assert run_in(built.image, "python", "-m", "motor") == f"{number} 0\n"


def test_a_python_edit_that_breaks_the_engine_still_fails_the_check(large, refused, builder):
    write(large[0], {"engine/motor/__init__.py": "import absent\n"})
    try:
        assert "No module named 'absent'" in refused(large[0], builder)
    finally:
        write(large[0], {"engine/motor/__init__.py": ""})


def test_a_kernel_edit_starts_no_container_for_the_engine(large, build, builder, run_in):
    project, value = large[0], int(uuid.uuid4().hex[:6], 16)
    edit_python(project, 0)
    write(project, {"csrc/one.c": f"int one(void) {{ return {value}; }}\n"})
    built = build(project, builder)
    assert built.step("kernels")["sccache"] == {"C/C++": {"hits": 1, "misses": 1}}
    assert [
        step["name"] for step in built.receipt["steps"] if step["jobs"] and not step["cached"]
    ] == ["kernels"]
    assert run_in(built.image, "python", "-m", "motor") == f"0 {value}\n"


@pytest.mark.slow
def test_a_large_need_replaces_the_toolchains_version_of_it(large, build, builder, tmp_path):
    project = large_project(tmp_path)
    stack = json.loads((project / "kiln.yaml").read_text())
    site = "/opt/venv/lib/python3.13/site-packages"
    stack["components"]["one"] |= {
        "setup": f"cd {site} && mkdir heavy heavy-0.1.dist-info && touch heavy/old.py && "
        "echo heavy/old.py,, > heavy-0.1.dist-info/RECORD",
        "build": f"ls -d {site}/heavy-* {site}/heavy/*.py > one/seen.txt; {BUILD_WHEEL}",
    }
    stack["components"]["heavy"] = json.loads((large[0] / "kiln.yaml").read_text())["components"][
        "heavy"
    ]
    write(project, {"kiln.yaml": json.dumps(stack)})
    with zipfile.ZipFile(build(project, builder, "--target=one").wheel("one")) as wheel:
        names = [Path(line).name for line in wheel.read("one/seen.txt").decode().split()]
    assert [name.partition("+")[0] for name in names] == ["heavy-1.0", "__init__.py"]


def test_the_bytecodes_image_is_pulled_while_a_component_compiles(registry, tmp_path):
    class Noting(FakeBuilder):
        async def prepare(self, image, task):
            self.ran.append(image.base)
            return await super().prepare(image, task)

    def build():
        registries = Registries(Settings().tls)
        images = ImageStore.open(registries, repository, None)
        return project.build(builder := Noting(), images=images), builder.ran

    project = Project.of(tmp_path, {"a": []}, engine={"kernels": {}})
    repository = f"{registry}/{uuid.uuid4().hex}"
    system = build()[0].images["system"].stored
    write(tmp_path, {"a/code.txt": "new"})
    assert sorted(build()[1]) == [system, "a"]
    write(tmp_path, {"kernels/code.txt": "new"})
    assert build()[1] == ["kernels"]


@pytest.fixture(scope="module")
def pure(build, tmp_path_factory):
    """An engine without native code, and its first build."""
    stack = {"name": "pure", "variants": {"cpu": {"toolchain": "debian-cpu"}}}
    stack["engine"] = {"source": {"path": "motor", "verbatim": "*.py"}}
    files = {"kiln.yaml": json.dumps(stack), **python_project("motor")}
    project = write(tmp_path_factory.mktemp("pure"), files)
    return project, build(project, "bake").image


def test_an_unchanged_image_is_named_without_dockers_library(pure, store, docker_client):
    project, image = pure
    code = "import sys; sys.modules['docker'] = None; from kiln.cli import main; main()"
    command = [sys.executable, "-c", code, "build", "cpu", "--builder=bake"]
    command += [f"--store={store('bake')}", f"--tag={image}-again"]
    subprocess.run(command, cwd=project, check=True)
    assert docker_client.images.get(f"{image}-again").id == docker_client.images.get(image).id
    for name in (f"{image}-again", f"{image}-again-base"):
        docker_client.images.remove(name)


def test_a_python_edit_starts_one_container_and_lists_no_images(pure, build, monkeypatch):
    started, run = [], daemon.run
    monkeypatch.setattr(daemon, "run", lambda *given: started.append(given) or run(*given))
    monkeypatch.setattr(daemon, "_images", None)
    build(write(pure[0], {"motor/motor/__init__.py": f"# {uuid.uuid4()}"}), "bake")
    assert len(started) == 1
