"""A key changes with all that can change the bytes of its output, and with nothing else."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import golden
import production
import pytest
from fake_builder import TOOLCHAIN, FakeBuilder, Project
from support import ROOT, commit, make_wheel, write

from kiln import resources
from kiln.binaries.library import Library
from kiln.builders import jobs
from kiln.errors import KilnError
from kiln.execute import packing
from kiln.execute.images import assemble, normalised
from kiln.execute.layers import layers_key
from kiln.files import EPOCH, sha256_file
from kiln.oci.image import Image, Layer
from kiln.oci.layers import Folders
from kiln.plan import cache_versions, steps
from kiln.plan.planner import Request, make_plan
from kiln.plan.revision import Revision
from kiln.report.reasons import reasons
from kiln.sources.tree import scan
from kiln.stack.load import load
from kiln.stack.lock import Lock
from kiln.store.history import LastBuild
from kiln.wheels import rewrite, stamp
from kiln.wheels.metadata import read, versions_of

STACK = {
    "name": "golden",
    "variants": {
        "gpu": {
            "toolchain": TOOLCHAIN | {"backend": "rocm", "packages": ["g++"], "setup": ["true"]},
            "gpu_archs": ["gfx942"],
        }
    },
    "components": {
        "library": {"source": {"url": "library.tar"}, "prefix": "/opt/library", "build": "make"},
        "vendor": {"source": {"wheel": "vendor==1.0"}},
        "part": {
            "source": {"git": "repository", "ref": "v1.0"},
            "needs": ["library", "vendor"],
            "patches": ["fix.patch"],
            "inputs": {"MORE": {"source": {"git": "repository", "ref": "v1.0"}}},
            "env": {"FLAG": "1"},
        },
    },
    "engine": {
        "source": {"path": "engine", "verbatim": "*.py"},
        "needs": ["part"],
        "kernels": {"source": {"path": "csrc"}},
    },
    "runtime": {"env": {"A": "b"}, "labels": {"c": "d"}, "entrypoint": ["motor"]},
}
FILES = {"fix.patch": "", "csrc/CMakeLists.txt": "", "engine/setup.cfg": "", "engine/motor.py": ""}
LOCK = Lock(
    git={"repository@v1.0": "1" * 40},
    archives={"library.tar": "2" * 64},
    wheels={"vendor==1.0": {"vendor-1.0-py3-none-any.whl": "3" * 64}},
)
COMPILED = {"library", "part", "kernels", "engine", "engine, unstamped"}
IMAGES = {"base", "runtime"}
PYTHON = "".join(f"def f{n}():\n    return {n * n}\n" for n in range(300))
CONTENT = {
    "tool/__init__.py": PYTHON,
    "tool/é b.txt": "text",
    "tool/libk.so": "native",
    "tool-1.0.data/scripts/run": "#!python\n",
    "tool-1.0.data/headers/tool.h": "",
    "tool-1.0.dist-info/entry_points.txt": "[console_scripts]\ntool = tool:main\n",
}


@pytest.fixture
def planned(tmp_path):
    """Gives the steps of STACK, with values changed at paths such as `engine.timeout`."""
    write(tmp_path, FILES | {"engine/pyproject.toml": ""})

    def run(changes=None):
        stack = json.loads(json.dumps(STACK))
        for path, value in (changes or {}).items():
            *parents, last = path.split(".")
            place = stack
            for name in parents:
                place = place.setdefault(name, {})
            place[last] = value
        (tmp_path / "kiln.yaml").write_text(json.dumps(stack))
        plan = make_plan(load(None, tmp_path), LOCK, Request("gpu", revision=Revision("2.0")), {})
        found = plan.steps | {"engine, unstamped": plan.steps["engine"].raw}
        # A key is worked out when it is first asked for.
        assert all(step.key for step in found.values())
        return found

    return run


@pytest.fixture
def any_zlib(monkeypatch):
    """For golden values, which must hold on every machine."""
    monkeypatch.setattr(cache_versions, "deflate_identity", lambda: "zlib")


@pytest.fixture
def other_zlib(monkeypatch):
    """Calling it gives this process a zlib that makes other bytes, as zlib-ng does."""
    real = zlib.compressobj

    def swap():
        monkeypatch.setattr(zlib, "compressobj", lambda _, *rest: real(1, *rest))
        cache_versions.deflate_identity.cache_clear()

    yield swap
    cache_versions.deflate_identity.cache_clear()


@pytest.fixture
def container(monkeypatch):
    """Imports one of the scripts that run in a step's container."""
    monkeypatch.syspath_prepend(resources.DOCKER)
    return importlib.import_module


def changed(before, after):
    return {name for name in before if before[name].key != after[name].key}


def test_golden_keys(planned, any_zlib):
    for name, step in planned().items():
        golden.check(f"step {name}", step.key)


def test_golden_output_of_a_container(planned, container, tmp_path):
    key = planned()["kernels"].key
    wheel = make_wheel(tmp_path / "tool-1.0-py3-none-any.whl", CONTENT)
    packed = container("packing").repack(wheel, tmp_path / "packed", recompress=True)
    golden.check("packed wheel", key, golden.digest(golden.listing(packed)), "BUILD")

    made = write(tmp_path / "made", {"opt/x/lib/libx.so.1": "native", "opt/x/bin/x": "script"})
    (made / "opt/x/bin/x").chmod(0o700)
    (made / "opt/x/lib/libx.so").symlink_to("libx.so.1")
    container("packing").pack_prefix(made, "/opt/x", EPOCH, tmp_path)
    golden.check("packed prefix", key, sha256_file(tmp_path / steps.PREFIX_FILE), "BUILD")


def stamped(step, wheel, folder):
    pinned = make_wheel(folder / "part-1.0+gpu.k01234567-py3-none-any.whl", {})
    library = Library(
        "tool/libk.so", "x86_64", 6, None, ("libc.so.6",), {"libc.so.6": {"GLIBC_2.34": "f"}}, {}
    )
    return stamp.stamp(
        wheel,
        [library],
        step.stamp,
        step.content_key,
        versions_of([read(pinned)]),
        [],
        folder,
        print,
    )


@pytest.mark.parametrize("name", ["part", "engine"])
def test_golden_stamped_wheel(planned, any_zlib, tmp_path, name):
    step, requires = planned()[name], ["Part[x] >=1 ; python_version>'3'", "other"]
    wheel = make_wheel(tmp_path / "tool-1.0-py3-none-any.whl", CONTENT, requires)
    made = stamped(step, wheel, tmp_path / "out")
    golden.check(f"wheel of {name}", step.key, sha256_file(made), "STAMP", made.name)


def test_golden_verbatim_files(planned, any_zlib, container, tmp_path):
    wheel = make_wheel(tmp_path / "tool-1.0-py3-none-any.whl", {"a.py": rewrite.placeholder("a")})
    packed = container("packing").repack(wheel, tmp_path / "packed", recompress=True)
    rewrite.fill_verbatim(packed, {"a": (write(tmp_path, {"a": PYTHON}) / "a").read_bytes()}, wheel)
    found = golden.digest(golden.listing(wheel))
    golden.check("filled wheel", planned()["engine"].key, found, "STAMP")


def test_golden_layers_and_image(planned, any_zlib, tmp_path):
    wheel = make_wheel(tmp_path / "tool-1.0-py3-none-any.whl", CONTENT)
    with tarfile.open(tmp_path / "files.tar", "w") as prefix:
        prefix.addfile(tarfile.TarInfo("opt/library/lib/empty"))
    tests = write(tmp_path / "tests", {"a/test_b.py": PYTHON})
    packed = [
        *packing.wheel_layers(wheel, "3.12", ["tool/libk.so"], tmp_path),
        *packing.prefix_layers(tmp_path / "files.tar", "/opt/library", tmp_path, Folders()),
        packing.workspace_layer(scan(tests, tests, (), ()), tmp_path),
    ]
    key = layers_key({wheel.name: sha256_file(wheel)}, "3.12", ["tool/libk.so"], None, Folders())
    golden.check("layers", key, packing.as_image(packed, "linux/amd64").digest, "LAYER")

    digest, runtime = f"sha256:{'4' * 64}", planned()["runtime"]
    config = {"architecture": "amd64", "os": "linux", "rootfs": {"diff_ids": [digest]}}
    config["config"] = {"Env": ["PATH=/bin"], "Cmd": ["sh"]}
    layer = Layer(digest, "application/vnd.oci.image.layer.v1.tar+zstd", 1)
    image = assemble(
        normalised(Image(config, (layer,))), [packing.WheelLayer(layer, digest, "a")], runtime
    )
    golden.check("image", runtime.key, image.digest, "IMAGE", image.config_bytes.decode())


def test_new_bytes_under_an_old_key_are_never_recorded(tmp_path, monkeypatch):
    file = tmp_path / "golden.json"
    monkeypatch.setenv("KILN_UPDATE_GOLDEN", "1")
    golden.check("wheel", "key", "bytes", "STAMP", file=file)
    with pytest.raises(AssertionError, match=r"raise STAMP in ci/kiln/plan/cache_versions\.py"):
        golden.check("wheel", "key", "other bytes", "STAMP", file=file)
    monkeypatch.delenv("KILN_UPDATE_GOLDEN")
    with pytest.raises(AssertionError, match="every user builds it again"):
        golden.check("wheel", "other key", "bytes", "STAMP", file=file)


def test_a_comment_in_every_file_of_kiln_changes_no_key_of_the_production_stack(tmp_path):
    for folder in ("ci", "docker", "bake"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for file in tmp_path.rglob("*"):
        if file.suffix in (".py", ".sh", ".Dockerfile", ".hcl", ".yaml"):
            file.write_text(f"{file.read_text()}\n# A comment.\n")
    code = """
import kiln, production
print(kiln.__file__, *(step.key for step in production.plan("vllm", "rocm").steps.values()))
"""
    env = os.environ | {"PYTHONPATH": f"{tmp_path / 'ci'}:{ROOT / 'tests'}"}
    where, *keys = subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split()
    assert where.startswith(str(tmp_path))
    ours = production.plan("vllm", "rocm")
    assert keys == [step.key for step in ours.steps.values()]


def test_settings_that_only_judge_an_output_change_no_key(planned):
    before = planned()
    judging = {
        "checks": {"manylinux": "2.28", "wheel_size": "1MB", "layer_size": "1MB"},
        "checks.conflicts": {"tool": ["part"]},
        "runtime.check": ["motor", "--help"],
        "components.part.imports": "part",
        "components.part.gpu_libraries": "part/*.so",
        "components.part.missing_gpu_archs": {"part/*.so": ["gfx942"]},
        "components.part.inputs.MORE.named_in": "pins.txt",
        "components.part.timeout": "2h",
        "components.part.memory_per_job": "2GiB",
        "engine.kernels.timeout": "1h",
    }
    after = planned(judging)
    assert changed(before, after) == set()
    assert before["runtime"].check_key != after["runtime"].check_key


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("INSTALL", {"toolchain", "system", *COMPILED, *IMAGES}),
        ("BUILD", COMPILED | IMAGES),
        ("STAMP", COMPILED - {"library", "kernels"} | IMAGES),
        ("LAYER", IMAGES),
        ("IMAGE", IMAGES),
    ],
)
def test_a_cache_version_reaches_its_outputs_and_no_others(planned, monkeypatch, name, expected):
    before = planned()
    pasts = {each: LastBuild.of(step) for each, step in before.items()}
    monkeypatch.setattr(cache_versions, name, getattr(cache_versions, name) + 1)
    after = planned()
    assert changed(before, after) == expected
    said = {reason for each in expected for reason in reasons(after[each], pasts[each])}
    assert f"kiln's {name.lower()} code changed" in said


def test_the_epoch_and_the_version_scheme_change_keys_by_themselves(planned, monkeypatch):
    before, layer = planned(), layers_key({}, "3.12", [], None, Folders())
    with monkeypatch.context() as patch:
        patch.setattr(steps, "EPOCH", EPOCH + 1)
        assert changed(before, planned()) == COMPILED | IMAGES
        assert layers_key({}, "3.12", [], None, Folders()) != layer
    monkeypatch.setattr(stamp, "_version", lambda own, spec, key: f"{own.public}+{key[:9]}")
    assert changed(before, planned()) == COMPILED - {"library", "kernels"} | IMAGES


def test_the_order_of_layers_is_in_an_images_key(planned):
    base = planned()["base"]
    backwards = replace(base, wheels=dict(reversed(base.wheels.items())))
    assert backwards.key != base.key


def test_another_zlib_compiles_nothing_and_changes_no_wheel_that_kiln_adds_nothing_to(
    planned, other_zlib, container, tmp_path
):
    wheel = make_wheel(tmp_path / "tool-1.0-py3-none-any.whl", CONTENT)
    packed = container("packing").repack(wheel, tmp_path / "packed", recompress=True)
    before = planned()
    first = stamped(before["part"], packed, tmp_path / "first")
    other_zlib()
    after = planned()
    # Kiln adds the kernels to the unstamped wheel itself.
    assert changed(before, after) == {"part", "base", "engine", "engine, unstamped", "runtime"}
    for name in ("part", "engine"):
        assert before[name].for_container.key == after[name].for_container.key
        assert before[name].content_key == after[name].content_key
    assert stamped(before["part"], packed, tmp_path / "second").read_bytes() == first.read_bytes()
    with zipfile.ZipFile(first) as archive:
        assert archive.testzip() is None


def test_the_libraries_that_shape_bytes_are_pinned_and_in_the_keys(planned, monkeypatch):
    pinned = (ROOT / "pyproject.toml").read_text()
    for name in ("auditwheel", *cache_versions.layer_libraries()):
        assert f'"{name}=={importlib.metadata.version(name)}"' in pinned
    before, layer = planned(), layers_key({}, "3.12", [], None, Folders())
    monkeypatch.setattr(cache_versions, "layer_libraries", lambda: {"zstandard": "9"})
    assert changed(before, planned()) == IMAGES
    assert layers_key({}, "3.12", [], None, Folders()) != layer


def test_a_new_table_of_auditwheel_tags_a_wheel_again_without_a_compile(tmp_path, monkeypatch):
    project = Project.of(tmp_path, {"a": [], "b": ["a"]})
    first = project.build()
    monkeypatch.setattr(cache_versions, "manylinux_policies", lambda _: "newer")
    second = project.build(builder := FakeBuilder())
    assert builder.ran == []
    assert [step.cached for step in second.steps if step.name in "ab"] == [False, False]
    assert second.wheels == first.wheels


def test_a_stored_wheel_is_held_to_a_new_limit(tmp_path):
    project = Project.of(tmp_path, {"a": []})
    project.build()
    project.stack["checks"] = {"wheel_size": "0.1KB"}
    with pytest.raises(KilnError, match="wheel_size"):
        project.build(builder := FakeBuilder())
    assert builder.ran == []


@pytest.mark.parametrize("kind", ["path", "url"])
def test_a_stored_wheel_is_held_to_a_new_named_in(tmp_path, kind):
    project, head = Project.of(tmp_path, {"a": []}), commit(tmp_path / "more", {"file": ""})
    write(tmp_path, {"a/pins.txt": "more==main"})
    shutil.make_archive(tmp_path / "a", "tar", tmp_path, "a")
    more = {"source": {"git": "more", "ref": "main"}}
    source = {"path": "a"} if kind == "path" else {"url": "a.tar"}
    project.stack["components"]["a"] |= {"source": source, "inputs": {"MORE": more}}
    lock = Lock(git={"more@main": head}, archives={"a.tar": sha256_file(tmp_path / "a.tar")})

    def compiled():
        project.plan()
        plan = make_plan(load(None, tmp_path), lock, Request("cpu"), {})
        project.build(builder := FakeBuilder(), plan)
        return builder.ran

    assert compiled() == ["a"]
    more["named_in"] = "pins.txt"
    assert compiled() == []
    more["named_in"] = "code.txt"
    with pytest.raises(KilnError, match=r"MORE is at main, which code\.txt does not name"):
        compiled()


class ForeignSystem(FakeBuilder):
    async def export(self, image, task):
        program = bytearray(Path(sys.executable).read_bytes()[:64])
        # The ELF header's number for s390x.
        program[18:20] = (22).to_bytes(2, "little")
        (task.folder / "tool").write_bytes(program)
        tar = Path(shutil.make_archive(task.folder / "foreign", "tar", task.folder, "tool"))
        return Image((await super().export(image, task)).config, (Layer.compress(tar),))


@pytest.mark.parametrize(
    ("checks", "message"),
    [({}, "is for s390x"), ({"foreign_binaries": "/tool", "image_size": "0.01KB"}, "image_size")],
)
def test_a_stored_system_image_is_held_to_new_checks(tmp_path, checks, message):
    project = Project.of(tmp_path, {"a": []}, checks={"foreign_binaries": "/tool"})
    project.build(ForeignSystem(), project.plan("system"))
    project.stack["checks"] = checks
    with pytest.raises(KilnError, match=message):
        project.build(FakeBuilder(), project.plan("system"))


@pytest.mark.parametrize("change", ["script", "cache version"])
def test_a_builders_own_cache_sees_every_change(planned, monkeypatch, tmp_path, change):
    def contexts(name):
        step = planned()["part"]
        layer = jobs.write_layer(step.image.layers[0], tmp_path / name / "layer")
        folders = layer, jobs.write_step(step, tmp_path / name / "step")
        return [{file.name: file.read_bytes() for file in each.iterdir()} for each in folders]

    before = contexts("before")
    if change == "script":
        docker = shutil.copytree(resources.DOCKER, tmp_path / "docker")
        (docker / "enter.sh").write_text("exec env A=1 $@")
        monkeypatch.setattr(resources, "DOCKER", docker)
    else:
        monkeypatch.setattr(cache_versions, "INSTALL", 0)
        monkeypatch.setattr(cache_versions, "BUILD", 0)
    assert all(old != new for old, new in zip(before, contexts("after"), strict=True))
