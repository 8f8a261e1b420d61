"""An image is built again from its name alone, and what differs is named."""

import json
import re
import shlex
import shutil
import subprocess
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
from calls import call
from demo import BUILD_WHEEL, FILES, STACK, demo_project, one_step_project
from servers import git_server
from support import Built, commit, git, kiln, kiln_json, python_project, write

ELSEWHERE = {"umask": 0o077, "env": {"TZ": "Pacific/Kiritimati"}}
PATCH = "--- a/gamma/__init__.py\n+++ b/gamma/__init__.py\n@@ -1 +1 @@\n-OLD = 1\n+NEW = 1\n"


@dataclass
class Release:
    project: Path
    built: Built
    name: str


def reproduce(name, builder, *options, cwd, code=0):
    arguments = [name, "--builder", builder, "--jobs=1", *options]
    return kiln_json("reproduce", *arguments, cwd=cwd, code=code, **ELSEWHERE)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with git_server(folder) as address:
        yield folder, f"git://{address}"


@pytest.fixture(scope="module")
def publish(build, served, registry, tmp_path_factory):
    """Commits the demo with these files over it, and pushes its image with the toolchain."""
    store, images = tmp_path_factory.mktemp("store"), f"{registry}/{uuid.uuid4().hex}"

    def run(files, *options):
        name = uuid.uuid4().hex
        project = write(demo_project(served[0] / name), files)
        kiln("lock", cwd=project)
        commit(project, {})
        git(project, "tag", "v1.2.0")
        git(project, "remote", "add", "origin", f"{served[1]}/{name}")
        places = ["--store", store, "--image-store", images, "--attach-toolchain"]
        built = build(project, "bake", *places, "--push", f"{registry}/{name}:v1", *options)
        return Release(project, built, f"{registry}/{name}:v1")

    return run


@pytest.fixture(scope="module")
def release(publish):
    stack = STACK.replace("{path: gamma}}", "{path: gamma}, patches: new.patch}")
    return publish({"kiln.yaml": stack, "new.patch": PATCH, "gamma/gamma/__init__.py": "OLD = 1\n"})


def test_an_image_comes_out_the_same_from_its_name(
    release, builder, docker_client, run_in, tmp_path
):
    # Neither a later commit nor the state of the checkout counts.
    commit(release.project, {"csrc/triple.c": f"#error {builder}"})
    tag = f"localhost/kiln-test:{uuid.uuid4().hex}"
    found = reproduce(release.name, builder, "--out=out", "--tag", tag, cwd=tmp_path)
    try:
        assert run_in(tag, "python", "-c", "import motor; print(motor.triple(2))") == "6\n"
    finally:
        for name in (tag, f"{tag}-base"):
            docker_client.images.remove(name)
    assert found["identical"]
    assert {each["name"]: each["found"] for each in found["outputs"]} == release.built.hashes
    assert found["image"]["found"] == release.built.receipt["images"]["runtime"]["digest"]

    again = Built(tmp_path / "out", json.loads((tmp_path / "out/receipt.json").read_text()), "")
    toolchain = release.built.receipt["images"]["toolchain"]["digest"]
    for name in ("alpha", "beta", "gamma", "kernels", "engine"):
        step = again.step(name)
        assert (step["cached"], step["sccache"], step["jobs"]) == (False, {}, 1)
        assert (step["builder"], step["toolchain"]) == (builder, toolchain)


@pytest.fixture(scope="module")
def timed(publish):
    """Its build asks the clock itself, as kiln gives __TIME__ a fixed value."""
    code = FILES["csrc/triple.c"] + 'const char *built_at(void) { return "built at " NOW; }\n'
    cmake = f"""{FILES["csrc/CMakeLists.txt"]}
        execute_process(COMMAND date +%T OUTPUT_VARIABLE now OUTPUT_STRIP_TRAILING_WHITESPACE)
        target_compile_definitions(kernels PRIVATE NOW="${{now}}")
        """
    return publish({"csrc/triple.c": code, "csrc/CMakeLists.txt": cmake})


@pytest.mark.slow
def test_a_library_that_holds_the_time_is_named(timed, tmp_path):
    done = kiln("reproduce", timed.name, "--builder=bake", cwd=tmp_path, code=1)
    assert re.search(r"(?m)^same +alpha-", done.stdout)
    assert re.search(
        r"(?m)^DIFFERENT +motor-1\.2\.0\+cpu-\S+\.whl\n  motor/libkernels\.so: it holds the time"
        r".*__TIME__.*'built at [\d:]{8}' became 'built at [\d:]{8}' in \.rodata\n"
        r"DIFFERENT +the runtime image",
        done.stdout,
    )
    assert "did not come out the same" in done.stderr


@pytest.mark.slow
def test_a_receipt_with_other_sources_names_the_file_and_the_source(release, tmp_path):
    changed = shutil.copytree(release.project, tmp_path / "copy", ignore=lambda *_: [".git"])
    write(changed, {"csrc/triple.c": FILES["csrc/triple.c"], "gamma/gamma/more.py": ""})
    found = reproduce(release.built.out, "bake", "--source", changed, cwd=tmp_path, code=1)
    differing = {each["step"]: each for each in found["outputs"] if each["cause"]}
    assert differing.keys() == {"gamma"}
    gamma = differing["gamma"]
    assert (gamma["file"], gamma["cause"]) == ("gamma/more.py", "only the rebuild has it")
    assert gamma["inputs"] == ['"gamma" was built with other source']


@pytest.mark.slow
def test_edit_writes_a_project_that_is_ready_for_one_change(release, build, tmp_path):
    words = shlex.split(kiln("reproduce", release.name, "--edit=mine", cwd=tmp_path).stdout)
    assert words == ["kiln", "build", "cpu", "--source", "mine", "--version", "1.2.0"]
    keys = {step["name"]: step["key"] for step in release.built.receipt["steps"]}

    def changed():
        plan = kiln_json("plan", *words[2:], cwd=tmp_path)
        return {step["name"] for step in plan["steps"] if step["key"] != keys[step["name"]]}

    assert changed() == set()
    write(tmp_path, {"mine/sources/project/csrc/half.c": "int half(int x) { return x >> 1; }"})
    assert changed() == {"kernels", "engine", "runtime"}
    assert (
        "not an empty"
        in kiln("reproduce", release.name, "--edit=mine", cwd=tmp_path, code=2).stderr
    )


def test_diff_of_two_images(release, timed):
    found = kiln_json("diff", release.name, timed.name)
    assert {"commit", "kernels", "gamma patches"} <= {c["name"] for c in found["pins"]}
    old, new = (each.built.receipt["images"]["runtime"]["layers"] for each in (release, timed))
    assert found["pull"] == sum(layer["size"] for layer in new if layer not in old)
    assert 0 < found["pull"] < 100_000 < found["total"]
    same = kiln("diff", release.name, release.built.out).stdout
    assert same.startswith("No pin, package, GPU code, ABI need or size differs.\nTo pull: 0 B of")
    packages = release.built.receipt["images"]["system"]["config"]["kiln.packages"]
    assert any(each.startswith("libc6=") for each in packages)
    assert any(each.startswith("pip==") for each in packages)


@pytest.mark.slow
def test_a_git_source_a_prefix_and_globbed_files_hold(build, served, registry, tmp_path):
    """Without an image store, so the toolchain is built again too."""
    files = {f"part{index}.c": f"int part{index}() {{ return {index}; }}" for index in range(12)}
    commit(served[0] / "parts", files)
    listing = "import os; print(*(f for f in os.listdir() if f.endswith('.c')))"
    command = f'mkdir -p $KILN_OUT/opt/x; cc -shared $LDFLAGS $(python -c "{listing}") -o x.so'
    project = one_step_project(
        tmp_path / "project",
        source={"git": f"{served[1]}/parts"},
        prefix="/opt/x",
        build=f"{command}; stat -c %a . part0.c > modes; cp x.so modes $KILN_OUT/opt/x",
    )
    name = f"{registry}/{uuid.uuid4().hex}:v1"
    build(project, "bake", "--push", name)
    done = kiln("reproduce", name, "--builder=bake", cwd=tmp_path, **ELSEWHERE)
    assert "the toolchain is built again" in done.stderr
    assert "same       /opt/x\nsame       the runtime image" in done.stdout


@pytest.mark.needs("cosign", "syft")
@pytest.mark.slow
def test_attachments_leave_the_digest_alone_and_follow_a_promotion(build, registry, tmp_path):
    def cosign(*arguments):
        env = {"COSIGN_PASSWORD": "sesame", "HOME": str(tmp_path)}
        command = [shutil.which("cosign"), *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    def is_signed(image, key="ours"):
        options = [f"--key={key}.pub", "--insecure-ignore-tlog", "--new-bundle-format=false"]
        return cosign("verify", *options, image).returncode == 0

    for name in ("ours", "theirs"):
        assert cosign("generate-key-pair", f"--output-key-prefix={name}").returncode == 0
    public, project = f"{registry}/{uuid.uuid4().hex}", one_step_project(tmp_path / "project")
    stack = json.loads((project / "kiln.yaml").read_text())
    stack["release"] = {"staging": f"{public}/ci", "repositories": public}
    write(project, {"kiln.yaml": json.dumps(stack)})
    kiln("lock", cwd=project)
    sha = commit(project, {})
    signing, env = ["--sign", tmp_path / "ours.key"], {"COSIGN_PASSWORD": "sesame"}
    wrong = kiln("build", "cpu", "--stage", *signing, cwd=project, code=2).stderr
    assert "cosign cannot use the key" in wrong

    digest = build(project, "bake").receipt["images"]["runtime"]["digest"]
    staged = build(project, "bake", "--stage", "--sbom", *signing, env=env)
    assert staged.receipt["images"]["runtime"]["digest"] == digest
    kiln("promote", "--channel=nightly", *signing, cwd=project, env=env)

    assert is_signed(f"{public}@{digest}")
    assert is_signed(f"{public}:nightly-cpu")
    assert not is_signed(f"{public}:nightly-cpu", "theirs")
    sbom = json.loads(cosign("download", "sbom", f"{public}@{digest}").stdout)
    assert {"libc6", "solo"} <= {package["name"] for package in sbom["packages"]}
    assert kiln_json("diff", f"{public}:nightly-cpu", staged.out)["pins"] == []
    assert staged.receipt["blueprint"]["checkouts"]["project"]["commit"] == sha


def test_a_receipts_commands_get_no_login_and_no_secret_unasked(build, registry, tmp_path):
    command = f"echo \"SEEN = '${{no_proxy%%:sesame*}}'\" > solo/__init__.py; {BUILD_WHEEL}"
    project = one_step_project(tmp_path / "project", build=command, secrets="TOKEN", network="true")
    env = {"TOKEN": "a-secret-of-mine", "no_proxy": "127.0.0.1,x://y"}
    options = ["--target=solo", "--secret=TOKEN", "--image-store", f"{registry}/{uuid.uuid4().hex}"]
    built = build(project, "bake", *options, "--store", tmp_path / "store", env=env)
    again = ["reproduce", built.out, "--source", project, "--builder=bake"]
    assert "needs the secret TOKEN" in kiln(*again, env=env, code=2).stderr

    env["no_proxy"] = "127.0.0.1,x://me:sesame-seeds@y"
    assert kiln_json(*again, "--secret=TOKEN", env=env)["identical"]
    assert "x://me'" in kiln(*again, "--secret=TOKEN", "--trust", env=env, code=1).stdout


@pytest.mark.slow
def test_a_shell_has_the_sources_and_needs_of_a_step_that_failed(refused, store, tmp_path):
    project = write(demo_project(tmp_path), {"beta/setup.py": "import alpha, missing_module"})
    assert "kiln shell beta --variant cpu\n" in refused(project, "bake", "--target=beta")
    script = """
        cat setup.py; echo; python -c 'import alpha; print(alpha.answer())'; echo "$BETA_TEXT"
        grep -c missing_module /cache/build.log.last
        ! kiln-build > /dev/null 2>&1
        echo 'import setuptools; setuptools.setup(name="beta", version="1")' > setup.py
        kiln-build > /dev/null 2>&1; ls "$KILN_OUT"; cat; exit 7
        """
    arguments = ["beta", "--store", store("bake"), "--", "sh", "-ec", script]
    lines = kiln("shell", *arguments, cwd=project, code=7, input="typed\n").stdout.splitlines()
    assert lines[-6:-4] == ["import alpha, missing_module", "42"]
    assert lines[-4].startswith("$(touch /pwned)")
    assert lines[-2:] == ["beta-1-py3-none-any.whl", "typed"]
    assert (project / "beta/setup.py").read_text() == "import alpha, missing_module"
    assert "has no shell" in kiln("shell", "system", cwd=project, code=2).stderr


@pytest.mark.dagger
def test_dagger_call_reproduces_bakes_image_and_names_a_difference(release, timed, tmp_path):
    git(tmp_path, "clone", "--quiet", "--branch=v1.2.0", str(release.project), "clone")
    said = call("reproduce", "--image", release.name, "--source", tmp_path / "clone")
    assert (
        f"same       the runtime image, {release.built.receipt['images']['runtime']['digest']}"
        in said
    )
    said = call("reproduce", "--image", timed.name, "--source", timed.project, ok=False)
    assert "motor/libkernels.so: it holds the time" in said


@pytest.mark.dagger
def test_bake_reproduces_what_dagger_call_published(served, registry, tmp_path):
    name = uuid.uuid4().hex
    project = write(one_step_project(served[0] / name), python_project("solo", "MINE = 1"))
    origin = ["with-origin", f"--repository={served[1]}/{name}", "--commit", commit(project, {})]
    images = f"--image-store={registry}/{name}/images"
    address = f"--address={registry}/{name}"
    pushed = call(images, "build-cpu", "--source", project, *origin, "publish", address).strip()
    assert reproduce(pushed, "bake", cwd=tmp_path)["identical"]
