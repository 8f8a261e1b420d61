"""One suite, run on both builders."""

import hashlib
import io
import json
import os
import re
import signal
import subprocess
import tarfile
import time
import uuid
import zipfile
from contextlib import suppress
from pathlib import Path

import anyio
import httpx
import pytest
import zstandard
from demo import BUILD_WHEEL, HOSTILE, demo_project, one_step_project
from releases import run, small_image
from support import KILN, commit, kiln, python_project, write

from kiln.builders.protocol import Task
from kiln.oci.reference import Reference
from kiln.plan.steps import ImageRecipe
from kiln.report.failure import StepFailure
from kiln.settings import Settings


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return demo_project(tmp_path_factory.mktemp("demo"))


@pytest.fixture(scope="module")
def demo(build, builder, project):
    return build(project, builder)


def ran(built):
    return {step["name"] for step in built.receipt["steps"] if not step["cached"]}


def test_the_receipt_has_the_hash_of_each_wheel_on_disk(demo, builder):
    on_disk = {
        p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in demo.out.glob("wheels/*")
    }
    assert on_disk == demo.hashes
    assert sorted(name.partition("-")[0] for name in on_disk) == ["alpha", "beta", "gamma", "motor"]
    assert json.loads((demo.out / "receipt.json").read_text()) == demo.receipt
    assert demo.receipt["builder"] == demo.step("alpha")["builder"] == builder


def test_a_step_sees_the_wheels_that_it_needs_and_no_others(demo, run_in):
    code = "import beta; print(beta.ANSWER, beta.SAW_GAMMA, beta.MOUNTED)"
    assert run_in(demo.image, "python", "-c", code) == "42 False ['alpha']\n"


def test_values_from_the_stack_stay_text(demo, run_in, docker_client):
    code = "import beta, os; print(beta.TEXT); print(os.environ['DEMO_TEXT'])"
    assert run_in(demo.image, "python", "-c", code) == f"{HOSTILE}\n{HOSTILE}\n"
    assert docker_client.images.get(demo.image).labels["demo.text"] == HOSTILE


def test_the_entry_point_runs_the_engine_on_its_kernels(demo, docker_client):
    assert docker_client.containers.run(demo.image, network_mode="none", remove=True) == b"42\n"
    assert demo.wheel("engine").name == "motor-1.0+cpu-py2.py3-none-manylinux_2_5_x86_64.whl"


def test_each_wheel_has_a_layer_and_the_kernels_have_their_own(demo):
    base, runtime = (demo.receipt["images"][name]["layers"] for name in ("base", "runtime"))
    engine = demo.wheel("engine").name
    assert runtime[: len(base)] == base
    assert [layer["content"] for layer in runtime if layer["content"] != "system"] == [
        *(demo.wheel(name).name for name in ("alpha", "gamma", "beta")),
        f"kernels of {engine}",
        engine,
    ]


def test_the_image_holds_no_compiler_cache_or_setting(demo, run_in):
    script = "command -v gcc sccache; ls -d /kiln /cache /build /run/secrets/* 2>/dev/null; env"
    output = run_in(demo.image, "sh", "-c", script)
    assert not re.search(r"gcc|sccache|^/|proxy|MIRROR|PIP_|CERT", output, re.I | re.M), output


def test_compilers_go_through_sccache(demo):
    assert sum(demo.step("alpha")["sccache"]["C/C++"].values()) == 1
    assert sum(demo.step("kernels")["sccache"]["C/C++"].values()) >= 2


def test_a_second_build_runs_nothing_and_gives_the_same_image(demo, build, builder, project):
    again = build(project, builder, "--jobs", "1")
    assert ran(again) == set()
    assert (
        again.receipt["images"]["runtime"]["digest"] == demo.receipt["images"]["runtime"]["digest"]
    )


def test_a_python_edit_leaves_the_kernels_and_all_layers_but_one(demo, build, builder, tmp_path):
    demo_project(tmp_path)
    write(tmp_path, {"engine/motor/new.py": f"# {uuid.uuid4()}"})
    edited = build(tmp_path, builder)
    assert ran(edited) == {"toolchain", "engine", "runtime"}
    before, after = (each.receipt["images"]["runtime"]["layers"] for each in (demo, edited))
    assert before[:-1] == after[:-1]
    assert before[-1] != after[-1]


def test_a_kernel_edit_compiles_that_file_alone(build, builder, tmp_path):
    def misses_after_editing(file):
        write(tmp_path, {file: f"int f{uuid.uuid4().hex}(int x) {{ return x; }}"})
        built = build(tmp_path, builder, "--target", "kernels")
        assert (built.out / "kernels/motor/libkernels.so").read_bytes().startswith(b"\x7fELF")
        return built.step("kernels")["sccache"]["C/C++"]["misses"]

    demo_project(tmp_path)
    misses_after_editing("csrc/half.c")
    # CMake probes the compiler in folders with random names, which always miss.
    probes = misses_after_editing("csrc/unused.c")
    assert misses_after_editing("csrc/half.c") == probes + 1


def test_target_base_stops_at_the_base_wheels_and_image(demo, build, builder, project, run_in):
    base = build(project, builder, "--target", "base")
    assert [wheel["step"] for wheel in base.receipt["wheels"]] == ["alpha", "gamma", "beta"]
    code = "import alpha, importlib.util as u; print(alpha.answer(), u.find_spec('motor'))"
    assert run_in(base.image, "python", "-c", code) == "42 None\n"


def test_target_step_stops_there(demo, build, builder, project):
    built = build(project, builder, "--target", "beta")
    assert sorted(p.name.partition("-")[0] for p in built.out.glob("wheels/*")) == ["alpha", "beta"]
    assert built.receipt["images"] == {}


def test_a_pushed_image_has_the_receipts_digest_and_runs(
    demo, build, builder, project, registry, docker_client
):
    repository = f"test/{uuid.uuid4().hex}"
    images = build(project, builder, "--push", f"{registry}/{repository}").receipt["images"]
    for step, tag in (("runtime", "cpu"), ("base", "cpu-base")):
        manifest = httpx.get(
            f"http://{registry}/v2/{repository}/manifests/{tag}",
            headers={"Accept": "application/vnd.oci.image.manifest.v1+json"},
            trust_env=False,
        )
        assert manifest.headers["Docker-Content-Digest"] == images[step]["digest"]
    pulled = docker_client.images.pull(f"{registry}/{repository}", "cpu")
    assert (
        docker_client.containers.run(pulled.tags[-1], network_mode="none", remove=True) == b"42\n"
    )
    docker_client.images.remove(f"{registry}/{repository}:cpu")


def test_independent_steps_run_side_by_side(build, builder, tmp_path):
    def component(name):
        clock = f"date +%s.%N >> {name}/times.txt"
        command = f"{clock}; sleep 8; {clock}; {BUILD_WHEEL} # {uuid.uuid4()}"
        return {"source": {"path": name}, "build": command}

    stack = {"name": "pair", "variants": {"cpu": {"toolchain": "debian-cpu"}}}
    stack["components"] = {name: component(name) for name in ("left", "right")}
    files = {"kiln.yaml": json.dumps(stack), **python_project("left"), **python_project("right")}
    built = build(write(tmp_path, files), builder, "--target", "wheels")
    starts, ends = zip(
        *(
            map(float, zipfile.ZipFile(built.wheel(name)).read(f"{name}/times.txt").split())
            for name in ("left", "right")
        ),
        strict=True,
    )
    assert max(starts) < min(ends)


def test_git_and_prebuilt_sources_are_built_as_locked(build, builder, tmp_path, run_in):
    upstream = tmp_path / "upstream"
    commit(upstream, python_project("vcs", "STATE = 'locked'", folder="."))
    stack = """
        name: pinned
        variants: {cpu: {toolchain: debian-cpu}}
        components:
          vcs: {source: {git: upstream, ref: main}}
          six: {source: {wheel: six==1.16.0}}
        """
    kiln("lock", cwd=write(tmp_path, {"kiln.yaml": stack}))
    commit(upstream, {"vcs/__init__.py": "STATE = 'moved'"})
    built = build(tmp_path, builder, "--locked")
    code = "import six, vcs; print(six.__version__, vcs.STATE)"
    assert run_in(built.image, "python", "-c", code) == "1.16.0 locked\n"


def test_a_secret_reaches_its_step_and_nothing_else(build, builder, store, tmp_path, docker_client):
    token, password = f"canary{uuid.uuid4().hex}", f"canary{uuid.uuid4().hex}"
    command = (
        'echo "got $TOKEN via $http_proxy"; printf %s "$TOKEN" | sha256sum > solo/proof.txt; '
        f"{BUILD_WHEEL} # {uuid.uuid4()}"
    )
    one_step_project(tmp_path / "project", secrets=["TOKEN"], build=command, network="true")
    # A build of this project calls no HTTP server but those on the loopback.
    proxy = {"http_proxy": f"http://me:{password}@127.0.0.1:9", "no_proxy": "127.0.0.1,localhost"}
    env = {"TOKEN": token, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    build(demo_project(tmp_path / "demo"), builder)
    built = build(tmp_path / "project", builder, "--secret", "TOKEN", env=env | proxy)

    with zipfile.ZipFile(built.wheel("solo")) as wheel:
        assert (
            wheel.read("solo/proof.txt").split()[0].decode()
            == hashlib.sha256(token.encode()).hexdigest()
        )
    (log,) = tmp_path.glob("cache/kiln/logs/*/solo.log")
    assert "got *** via http://me:***@127.0.0.1:9" in log.read_text()
    entry = store(builder) / "v1" / built.step("solo")["key"]
    files = [*(tmp_path / "cache").rglob("*"), *built.out.rglob("*"), *entry.rglob("*")]
    contents = [path.read_bytes() for path in files if path.is_file()]
    with tarfile.open(
        fileobj=io.BytesIO(b"".join(docker_client.api.get_image(built.image)))
    ) as saved:
        for member in filter(tarfile.TarInfo.isfile, saved):
            blob = saved.extractfile(member).read()
            zstd = blob.startswith(zstandard.FRAME_HEADER)
            contents.append(
                zstandard.ZstdDecompressor().stream_reader(blob).read() if zstd else blob
            )
    for content in (*contents, built.log.encode()):
        assert token.encode() not in content
        assert password.encode() not in content


def test_a_failed_step_shows_the_first_error_and_keeps_its_whole_log(builder, refused, tmp_path):
    # More output follows the error than either builder keeps.
    command = "gcc -c solo/bad.c || { seq 600000; exit 1; }"
    one_step_project(tmp_path, build=command)
    write(
        tmp_path,
        {"solo/solo/bad.c": "int f(void) { return first; }\nint g(void) { return second; }\n"},
    )
    message = refused(tmp_path, builder, "--target", "wheels")
    assert "[solo] failed" in message
    assert re.search(r"bad\.c:1:\d+: error: .first. undeclared", message)
    assert "second" not in message
    log = Path(re.search(r"The full log is (\S+)", message)[1]).read_text()
    assert "second" in log
    assert "".join(f"{n}\n" for n in range(1, 600001)) in log


def test_a_build_that_prints_kilns_words_fails_for_its_own_reason(builder, refused, tmp_path):
    words = ["kiln: timed out after 3 s", "kiln: sccache could not open its cache"]
    prints = "".join(f"echo {each}; " for each in words)
    one_step_project(tmp_path, build=f"{prints}echo ValueError: $((6 * 7)); exit 1")
    # The second build runs the step again, as no builder caches a failure.
    logs = set()
    for _ in range(2):
        message = refused(tmp_path, builder, "--target", "wheels")
        assert 'step "solo" failed:\n    ValueError: 42' in message
        log = Path(re.search(r"The full log is (\S+)", message)[1])
        logs.add(StepFailure.read(log).log)
    assert len(logs) == 2


def test_an_unknown_system_package_is_named(builder, refused, tmp_path):
    one_step_project(tmp_path, packages=["no-such-package"])
    message = refused(tmp_path, builder, "--target", "wheels")
    assert "E: Unable to locate package no-such-package" in message


def test_an_engine_that_does_not_import_fails_and_gets_no_name(
    demo, builder, refused, tmp_path, docker_client, registry
):
    demo_project(tmp_path)
    write(tmp_path, {"engine/motor/__init__.py": "import left_out"})
    name = uuid.uuid4().hex
    message = refused(tmp_path, builder, "--tag", name, "--push", f"{registry}/{name}")
    assert "No module named 'left_out'" in message
    assert docker_client.images.list(name) == []
    assert (
        not httpx.get(f"http://{registry}/v2/{name}/tags/list", trust_env=False).json().get("tags")
    )


def processes_with(word):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if path.read_bytes() == f"sleep\0{word}\0".encode():
                found.append(path)
    return found


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.2)
    return condition()


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)],
    ids=["ctrl-c", "term"],
)
def test_an_interrupt_stops_the_container_and_writes_nothing(
    builder, store, tmp_path, send, number
):
    seconds = f"600.{uuid.uuid4().int % 10**9}"
    one_step_project(tmp_path, build=f"sleep {seconds}")
    options = [
        "--builder",
        builder,
        "--store",
        store(builder),
        "--out",
        "out",
        "--target",
        "wheels",
    ]
    child = subprocess.Popen(
        [*KILN, "build", "cpu", *options],
        cwd=tmp_path,
        env={**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache")},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        assert wait_until(lambda: processes_with(seconds) or child.poll() is not None, 400)
        send(child.pid, number)
        message = child.communicate(timeout=60)[1]
    finally:
        child.kill()
    assert child.returncode == 128 + number, message
    assert "Interrupted" in message
    assert "Traceback" not in message
    assert wait_until(lambda: not processes_with(seconds), 30)
    assert not (tmp_path / "out").exists()
    assert list((tmp_path / "cache/kiln/work").iterdir()) == []


@pytest.mark.dagger
def test_two_sessions_start_on_one_new_base_image_at_once(registry, tmp_path):
    from kiln.builders.dagger import DaggerBuilder
    from kiln.host.dagger_session import HostSession

    name = uuid.uuid4().hex
    image, place = small_image(tmp_path, "linux/amd64", name), Reference.parse(f"{registry}/{name}")
    base = str(run(lambda client: client.push(place, image, tmp_path)))
    recipe, task = ImageRecipe(base, base, "linux/amd64", ()), Task(tmp_path, tmp_path / "log")

    async def overtake():
        first, second = (DaggerBuilder(HostSession(task.log), Settings()) for _ in range(2))
        async with first.connect(), second.connect():
            # The first session has described its container, and the second runs ahead of it.
            await (await first._image(recipe, task)).id()
            return await second.export(recipe, task)

    assert anyio.run(overtake).config["config"]["User"] == "root"


@pytest.mark.dagger
def test_both_builders_give_the_same_wheels(build, project):
    assert build(project, "bake").hashes == build(project, "dagger").hashes


@pytest.mark.dagger
def test_without_docker_dagger_checks_the_image_and_writes_an_archive(
    build, tmp_path, docker_client
):
    # An image is checked once, so this one must be new.
    project = write(demo_project(tmp_path), {"engine/motor/new.py": f"# {uuid.uuid4()}"})
    built = build(project, "dagger", env={"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"})
    assert "[check] done" in built.log
    (image,) = docker_client.images.load((built.out / "runtime.tar").read_bytes())
    assert docker_client.containers.run(image.id, network_mode="none", remove=True) == b"42\n"
    docker_client.images.remove(next(tag for tag in image.tags if "kiln-test" in tag))
