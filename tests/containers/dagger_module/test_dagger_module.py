"""`dagger call`, end to end."""

import hashlib
import json
import uuid
import zipfile

import httpx
import pytest
from calls import call, s3_access, suggestion
from demo import BUILD_WHEEL, demo_project, one_step_project, with_keys
from support import ROOT, kiln_json, write

from kiln.oci.image import MANIFEST

pytestmark = pytest.mark.dagger


def hashes(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return demo_project(tmp_path_factory.mktemp("demo"))


# The tests that need no toolchain come first. Meanwhile, those that run beside them install it.
def test_bad_input_is_refused_with_its_place(tmp_path):
    write(tmp_path, {"kiln.yaml": "name: x\nvariant: {}\n"})
    assert 'kiln.yaml:2: unknown key "variant"' in call("build-cpu", "--source", tmp_path, ok=False)
    quick = ["--stack", "debian", "--gpu-archs", "gfx950"]
    assert "asks for gfx950" in call("build-rocm", *quick, ok=False)


def test_the_default_call_says_how_long_it_takes_and_takes_use():
    message = call("build-rocm", "--use", "gdrcopy", ok=False)
    assert message.index("six hours") < message.index('variant "rocm" does not have "gdrcopy"')


def test_a_folder_is_refused_as_a_calls_store(demo):
    assert "is a folder" in call("--store=here", "build-cpu", "--source", demo, ok=False)


def test_lock_pins_a_release_and_python_packages(tmp_path):
    one_step_project(tmp_path, source={"sdist": "six==1.16.0"}, python_packages=["idna==3.10"])
    lock = json.loads(call("lock", "--source", tmp_path, "contents"))
    assert list(lock["sdists"]["six==1.16.0"]) == ["six-1.16.0.tar.gz"]
    assert lock["requirements"] == {"six-1.16.0.tar.gz: pyproject.toml": []}
    assert list(lock["python"]["3.13: idna==3.10"]) == ["idna==3.10"]


def test_build_rocm_runs_the_main_job_and_gives_bakes_wheels(build, tmp_path):
    baked = build(ROOT, "bake", "--stack=debian", "--target=wheels", variant="rocm")
    call("build-rocm", "--stack", "debian", "output", "export", "--path", tmp_path)
    assert hashes(tmp_path / "wheels") == baked.hashes
    receipt = json.loads((tmp_path / "receipt.json").read_text())
    assert receipt["gpu_archs"] == ["gfx90a", "gfx942", "gfx1100"]
    assert receipt["images"].keys() == {"system", "base", "runtime"}
    keys = [step["key"] for step in kiln_json("plan", "rocm", "--stack=debian")["steps"]]
    assert [step["key"] for step in receipt["steps"]] == keys
    assert receipt["gpu_code"] == baked.receipt["gpu_code"]
    in_image = ["image", "with-exec", "--args=sh,-c,ember info && pip list", "stdout"]
    said = call("build-rocm", "--stack", "debian", *in_image)
    assert all(word in said for word in ("gfx942", "amdsmi", "msgspec"))


def test_base_and_target_stop_early_and_export_bakes_wheels(demo, build, tmp_path):
    call(
        "build-cpu",
        "--source",
        demo,
        "target",
        "--step=beta",
        "wheels",
        "export",
        "--path",
        tmp_path,
    )
    assert sorted(name.partition("-")[0] for name in hashes(tmp_path)) == ["alpha", "beta"]
    assert hashes(tmp_path) == build(demo, "bake", "--target=beta").hashes
    listing = call("build-cpu", "--source", demo, "base", "wheels", "entries")
    assert [name.partition("-")[0] for name in listing.split()] == ["alpha", "beta", "gamma"]


def test_a_version_is_given_and_a_dirty_one_is_no_release(demo):
    listing = call(
        "build-cpu", "--source", demo, "with-version", "--version=v2.0-3-gabc", "wheels", "entries"
    )
    assert "motor-2.1.dev3+cpu-" in listing
    dirty = ["release", "--version=v2.0-0-gabc-dirty", "wheels", "entries"]
    assert "a release needs a clean tree" in call("build-cpu", "--source", demo, *dirty, ok=False)


def test_publish_pushes_an_image_that_docker_runs(demo, registry, docker_client):
    name = f"{registry}/{uuid.uuid4().hex}"
    pushed = call("build-cpu", "--source", demo, "publish", "--address", name).strip()
    assert pushed.startswith(f"{name}:cpu@sha256:")
    assert docker_client.containers.run(f"{name}:cpu", network_mode="none", remove=True) == b"42\n"
    docker_client.images.remove(f"{name}:cpu")
    repository, digest = name.partition("/")[2], pushed.partition("@")[2]
    url = f"http://{registry}/v2/{repository}/manifests/cpu"
    manifest = httpx.get(url, headers={"Accept": MANIFEST}, trust_env=False)
    assert manifest.headers["Docker-Content-Digest"] == digest


def test_a_bare_call_builds_and_a_failure_leads_to_its_log(tmp_path):
    def project(name, command):
        folder = with_keys(one_step_project(tmp_path / name, build=command), name="logged")
        return write(folder, {"solo/bad.c": "int f(void) { return first; }\n"})

    def log(folder):
        return call("build-cpu", "--source", folder, "log", "--step", "solo")

    mine = project("mine", "gcc -c bad.c")
    message = call("build-cpu", "--source", mine, ok=False)
    assert " solo/bad.c:1:22: error:" in message
    assert suggestion(message, "For the full log:").endswith("build-cpu log --step solo")
    call("build-cpu", "--source", project("other", "exit 7"), ok=False)
    assert "+ sh -ec 'gcc -c bad.c'" in log(mine)
    assert "+ sh -ec 'exit 7'" in log(project("never-built", "true"))


def test_secrets_reach_the_step(tmp_path):
    token = uuid.uuid4().hex
    command = f'printf %s "$TOKEN" | sha256sum > solo/proof.txt; {BUILD_WHEEL} # {uuid.uuid4()}'
    project = one_step_project(tmp_path / "project", secrets=["TOKEN"], build=command)
    (tmp_path / "secrets").write_text(f"TOKEN={token}\n")
    arguments = ["--source", project, "--secrets", f"file://{tmp_path / 'secrets'}"]
    call("build-cpu", *arguments, "wheels", "export", "--path", tmp_path / "out")
    (wheel,) = (tmp_path / "out").iterdir()
    proof = zipfile.ZipFile(wheel).read("solo/proof.txt").decode()
    assert proof.startswith(hashlib.sha256(token.encode()).hexdigest())


def test_a_call_shares_its_stores_with_the_command_line(s3, registry, tmp_path):
    command = f"gcc -c one.c; {BUILD_WHEEL}"
    project = one_step_project(tmp_path / "project", build=command, env={"RUN": uuid.uuid4().hex})
    write(project, {"solo/one.c": "int one;"})
    stores = [f"--store={s3.new_url()}", f"--image-store={registry}/{uuid.uuid4().hex}"]
    sccache = s3.new_url()
    access = s3_access(s3, tmp_path)
    arguments = [*stores, f"--sccache={sccache}", *access, "build-cpu", "--source", project]
    first = json.loads(call(*arguments, "receipt", "contents"))
    stored = [key for key in s3.objects(sccache) if "sccache_check" not in key]
    manifests = [key for key in stored if "/manifests/" in key]
    assert manifests
    assert len(stored) - len(manifests) == 1, stored

    push = f"--push={registry}/{uuid.uuid4().hex}"
    second = kiln_json("build", "cpu", "--builder=bake", *stores, push, cwd=project)
    assert all(step["cached"] for step in second["steps"])
    assert second["images"]["runtime"]["stored"] == first["images"]["runtime"]["stored"]

    write(project, {"solo/solo/new.py": ""})
    third = json.loads(call(*arguments, "receipt", "contents"))
    solo = next(step for step in third["steps"] if step["name"] == "solo")
    assert solo["reasons"] == ["solo/solo/new.py added"]
    assert solo["toolchain"] == first["images"]["toolchain"]["digest"]
    assert solo["sccache"] == {"C/C++": {"hits": 1, "misses": 0}}
