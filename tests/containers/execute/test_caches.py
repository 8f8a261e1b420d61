"""Stores, sccache and forced rebuilds, on both builders."""

import json
import re
import uuid
import zipfile

import pytest
from demo import BUILD_WHEEL, demo_project, one_step_project, with_keys
from s3_server import BUCKET, login
from support import kiln, kiln_json, write

C_FILE = "int {name}(int x) {{ return x + 1; }}"


def ran(built):
    return {step["name"]: step["reasons"] for step in built.receipt["steps"] if not step["cached"]}


def test_another_builder_on_another_runner_takes_all_from_s3(build, builder, s3, tmp_path):
    project, url = demo_project(tmp_path / "project"), s3.new_url()
    first = build(project, builder, "--store", url)
    # With the engine's wheel stored, nothing may ask for the kernels' files.
    for sha256 in first.step("kernels")["outputs"].values():
        (blob,) = [key for key in s3.objects(url) if key.endswith(sha256)]
        s3.client.delete_object(Bucket=BUCKET, Key=blob)
    before = s3.objects(url)

    stores = ["--store", tmp_path / "empty", "--read-store", f"{url}&anonymous"]
    assert all(step["cached"] for step in kiln_json("plan", "cpu", *stores, cwd=project)["steps"])
    second = build(project, "bake", *stores)
    assert ran(second) == {}
    assert "warning" not in second.log
    assert second.hashes == first.hashes
    assert (
        second.receipt["images"]["runtime"]["digest"]
        == first.receipt["images"]["runtime"]["digest"]
    )
    assert second.step("alpha")["builder"] == builder

    write(project, {"gamma/gamma/new.py": ""})
    third = build(project, "bake", *stores, "--target", "wheels")
    assert ran(third)["gamma"] == ["gamma/gamma/new.py added"]
    assert ran(third).keys() == {"toolchain", "gamma", "engine"}
    assert ran(third)["engine"] == ["pins gamma"]
    assert s3.objects(url) == before


def test_a_truncated_wheel_is_reported_and_built_again(build, builder, tmp_path):
    project, options = (
        one_step_project(tmp_path / "project"),
        ["--store", tmp_path / "store", "--target", "wheels"],
    )
    first = build(project, builder, *options)
    raw_and_finished = list(tmp_path.glob("store/v1/*/output/wheels/*.whl"))
    for stored in raw_and_finished:
        stored.write_bytes(stored.read_bytes()[:100])
    second = build(project, builder, *options)
    assert [f"is damaged: wheels/{e.name}" in second.log for e in raw_and_finished] == [True, True]
    assert second.hashes == first.hashes
    kiln("store", "verify", "--store", tmp_path / "store")


def test_force_gets_past_both_caches_and_leaves_the_entry(build, builder, tmp_path):
    one_step_project(tmp_path, build=f"date +%N > solo/when.txt; {BUILD_WHEEL} # {uuid.uuid4()}")
    first = build(tmp_path, builder, "--target", "wheels")
    forced = build(tmp_path, builder, "--target", "wheels", "--force", "solo")
    assert ran(forced)["solo"] == ["forced"]
    assert forced.hashes != first.hashes
    assert "came out differently" in forced.log
    assert build(tmp_path, builder, "--target", "wheels").hashes == first.hashes


def compiling_project(folder):
    """A stack of a new name has an empty sccache in the builder, as on a fresh runner."""
    command = f"gcc -c one.c; gcc -c two.c; env > solo/env.txt; {BUILD_WHEEL}"
    one_step_project(folder, build=command, env={"RUN": uuid.uuid4().hex})
    files = {f"solo/{name}.c": C_FILE.format(name=name) for name in ("one", "two")}
    return write(with_keys(folder, name=uuid.uuid4().hex), files)


def test_sccache_on_s3_is_cold_then_warm_and_its_keys_stay_secret(build, builder, s3, tmp_path):
    options = ["--target", "wheels", "--sccache", s3.new_url()]
    env = {"KILN_NETWORK": "host"}
    cold = build(compiling_project(tmp_path / "cold"), builder, *options, env=env)
    warm = build(compiling_project(tmp_path / "warm"), "bake", *options, env=env)
    assert cold.step("solo")["sccache"] == {"C/C++": {"hits": 0, "misses": 2}}
    assert warm.step("solo")["sccache"] == {"C/C++": {"hits": 2, "misses": 0}}
    assert cold.step("solo")["warnings"] == []
    seen_by_the_build = zipfile.ZipFile(cold.wheel("solo")).read("solo/env.txt").decode()
    for text in (seen_by_the_build, json.dumps(cold.receipt), cold.log):
        assert "canary" not in text
        assert "SCCACHE_BUCKET" not in text


@pytest.mark.parametrize(("suffix", "warnings"), [("", 1), ("&anonymous", 0)])
def test_an_unwritable_sccache_is_told_from_a_read_only_one(build, s3, tmp_path, suffix, warnings):
    options = ["--target", "wheels", "--sccache", s3.new_url() + suffix]
    built = build(
        compiling_project(tmp_path),
        "bake",
        *options,
        env={"KILN_NETWORK": "host", **login("reader")},
    )
    assert built.log.count("warning: solo: sccache's cache is unwritable") == warnings


@pytest.mark.parametrize(
    ("compiler", "warnings"),
    [
        # The wrapper takes this for a call from another compiler, and stands aside.
        ("KILN_IN_SCCACHE=1 /usr/bin/hipcc", 1),
        pytest.param("HIP_CLANG_LAUNCHER=env /usr/bin/hipcc", 0, marks=pytest.mark.slow),
        pytest.param("/usr/bin/hipcc", 0, marks=pytest.mark.slow),
        ("hipcc", 0),
    ],
)
def test_hip_that_bypasses_sccache_is_reported(build, tmp_path, compiler, warnings):
    command = f"gcc -c host.c; {compiler} -x hip --offload-arch=gfx942 -c gpu.hip; {BUILD_WHEEL}"
    one_step_project(tmp_path, build=command)
    stack = json.loads((tmp_path / "kiln.yaml").read_text())
    stack["variants"] = {"rocm": {"toolchain": "debian-rocm", "gpu_archs": "gfx942"}}
    files = {
        "kiln.yaml": json.dumps(stack),
        "solo/host.c": C_FILE.format(name="host"),
        "solo/gpu.hip": "#include <hip/hip_runtime.h>\n__global__ void zero(int *x) { *x = 0; }",
    }
    built = build(write(tmp_path, files), "bake", "--target", "wheels", variant="rocm")
    assert built.log.count("warning: solo: HIP bypasses sccache") == warnings


def test_a_cache_in_the_builder_is_sized_and_its_loss_is_explained(build, tmp_path):
    """A renamed stack has a new cache mount, as after the builder has collected the old one."""

    def build_as(name, size=None):
        command = f"gcc -c one.c; gcc -c two.c; sccache -s > solo/stats.txt; {BUILD_WHEEL}"
        env = {"RUN": uuid.uuid4().hex} | ({"SCCACHE_CACHE_SIZE": size} if size else {})
        one_step_project(compiling_project(project), build=command, env=env)
        with_keys(project, name=name)
        for note in store.glob("v1/notes/*--cpu--*"):
            note.rename(note.with_name(name + note.name[len(name) :]))
        return build(project, "bake", "--target", "wheels", "--store", store)

    project, store = tmp_path / "project", tmp_path / "store"
    first = build_as(uuid.uuid4().hex)
    stats = zipfile.ZipFile(first.wheel("solo")).read("solo/stats.txt").decode()
    assert 10 <= int(re.search(r"Max cache size +(\d+) GiB", stats)[1]) <= 100
    assert "sccache" not in "".join(re.findall("(?m)^(?:note|warning).*", first.log))
    second = build_as(uuid.uuid4().hex, "1K")
    assert "note: solo: sccache started empty, though the step was built before" in second.log
    assert "warning: solo: this step's objects fill sccache's" in second.log
