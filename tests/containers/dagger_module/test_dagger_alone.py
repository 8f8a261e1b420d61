"""A user who has only Dagger: from nothing to a served image, by the commands that kiln prints."""

import json
import shutil
import uuid

import httpx
import pytest
from calls import call, dagger, install, serving, settings, settings_file, suggestion, typed
from demo import BUILD_WHEEL, one_step_project, with_keys
from s3_server import login
from source_releases import checkout
from support import ROOT, commit, git, write

pytestmark = pytest.mark.dagger


def test_a_source_release_goes_from_init_to_a_reproduced_image(registry, tmp_path):
    project, name = checkout("markupsafe==3.0.2", tmp_path), f"{registry}/{uuid.uuid4().hex}"
    install(project)

    def kiln(*arguments, ok=True):
        return dagger("call", "kiln", *arguments, cwd=project, ok=ok)

    said = kiln("build-cpu", ok=False).stderr
    assert "there is no stack kiln.yaml in the project's folder" in said
    assert suggestion(said, "Write one with") == "dagger call kiln init export --path ."
    said = dagger("call", "--auto-apply", "kiln", "init", cwd=project).stderr
    assert (project / ".kiln/schema.json").is_file()
    assert "kiln.yaml exists" in kiln("init", ok=False).stderr
    typed(suggestion(said, "and then:"), project)
    locked = (project / "kiln.lock").read_text()
    (project / "kiln.lock").unlink()
    dagger("generate", "--auto-apply", cwd=project)
    assert (project / "kiln.lock").read_text() == locked
    stack = f"default_variant: cpu\n{(project / 'kiln.yaml').read_text()}"
    commit(project, {"kiln.yaml": stack, ".gitignore": "/dist/\n"})
    assert "engine: " in kiln("plan").stdout

    typed(suggestion(kiln("build-cpu").stderr, "Export the wheels:"), project)
    (wheel,) = project.glob("dist/wheels/*.whl")
    assert "markupsafe/_speedups" in kiln("inspect", "--file", wheel, "--strict").stdout
    assert "engine: cached" in kiln("plan").stdout
    assert "kiln:check-gates" in dagger("check", cwd=project).stderr

    kiln("build-cpu", "release", "--version=3.0.2", "output", "export", "--path=dist/release")
    assert list(project.glob("dist/release/sdist/*.tar.gz"))

    pushed = kiln(f"--image-store={name}/cache", "build-cpu", "publish", "--address", name)
    image = pushed.stdout.strip()
    kiln("build-cpu", "with-version", "--version=4.0", "receipt", "export", "--path=dist/new.json")
    assert "4.0" in kiln("diff", "--old", image, "--new-receipt=dist/new.json").stdout

    again = [f"--image-store={name}/cache", "reproduce", "--image", image]
    assert "add --source . to the call" in kiln(*again, ok=False).stderr
    assert f"same       the runtime image, {image.partition('@')[2]}" in (
        kiln(*again, "--source", ".").stdout
    )


def test_the_debian_stack_serves_a_model_that_needs_no_download(tmp_path):
    for name in ("engine", "csrc"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    commit(tmp_path, {})
    install(tmp_path)
    write(tmp_path, {".env": f"{settings_file()}KILN_SERVE_STACK=debian\nKILN_SERVE_VARIANT=cpu\n"})
    said = dagger("call", "kiln", "build-cpu", "--stack=debian", "summary", cwd=tmp_path).stdout
    request = {"model": "demo", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    for command in (suggestion(said, "Run the image:"), "dagger up"):
        with serving(command, tmp_path, "http://127.0.0.1:8000/health"):
            url = "http://127.0.0.1:8000/v1/chat/completions"
            answer = httpx.post(url, json=request, timeout=120, trust_env=False)
            assert answer.raise_for_status().json()["usage"]["completion_tokens"] == 4


def test_suggestions_run_with_the_arguments_of_the_call_that_made_them(s3, registry, tmp_path):
    library = "echo 'int x;' | cc -xc -shared -o solo/libtorch_own.so -"
    linking = f"{library.replace('solo/libtorch_own', 'libabsent')}; cc -shared -o solo/user.so"
    modes = f"fails) exit 3;; refused) {library};; links) {linking} -Wl,--no-as-needed -L. -labsent"
    script = f'test -n "$TOKEN"; case $(cat mode) in {modes};; esac'
    step = {"secrets": ["TOKEN"], "python_packages": ["idna==3.10"]}
    step["external_libraries"] = ["libabsent.so"]
    project = one_step_project(tmp_path, build=f"{script}; {BUILD_WHEEL}", **step)
    name = f"a{uuid.uuid4().hex}"
    with_keys(
        project,
        name=name,
        release={"staging": f"{registry}/{name}", "repositories": [f"{registry}/{name}-public"]},
    )
    files = {"secrets": "TOKEN=sesame\n", "solo/mode": "fails", "solo/solo/run.txt": name}
    files["aws"] = "".join(f"{key}={value}\n" for key, value in login("writer").items())
    commit(project, files | {".gitignore": "/dist/\n/refused/\n/ca.pem\n"})
    access = ["--aws=file://aws", f"--storage={s3.endpoint.replace('http', 'tcp')}"]
    given = [f"--store={s3.new_url()}", *access]
    for word in settings():
        if word.startswith("--ca-bundle="):
            shutil.copy(word.partition("=")[2], project / "ca.pem")
            given.append("--ca-bundle=ca.pem")
    secrets = "--secrets=file://secrets"

    said = call(*given, "build-cpu", secrets, "wheels", cwd=project, ok=False)
    assert "cannot spell" not in said
    assert "exit 3" in typed(suggestion(said, "For the full log:"), project)
    typed(suggestion(said, "To commit them:"), project)
    assert json.loads((project / "kiln.lock").read_text())["format"] == 1

    write(project, {"solo/mode": "refused"})
    said = call(*given, "build-cpu", secrets, "wheels", cwd=project, ok=False)
    typed(suggestion(said, "To look at it:"), project)
    assert list(project.glob("refused/solo/wheels/*.whl"))

    write(project, {"solo/mode": "links"})
    with_keys(project, checks={"manylinux": "2.39"})
    said = call(*given, "build-cpu", secrets, "wheels", cwd=project, ok=False)
    assert "libabsent.so" in typed(suggestion(said, "not every Linux has:"), project)

    # `manifest` takes no secrets, and so cannot pass any on.
    with_keys(project, components={"solo": {"source": {"path": "solo"}}}, checks={})
    head = commit(project, {})
    git(project, "tag", "v1.0")
    said = call(*given, "manifest", "--commit", head, cwd=project, ok=False)
    assert f"{head}--cpu" in typed(suggestion(said, "At that commit, run:"), project)
    assert f"{head}--cpu--runtime@" in call(*given, "manifest", "--commit", head, cwd=project)

    commit(project, {"solo/solo/run.txt": "again"})
    call(
        *given, "build-cpu", "with-version", "--version=1.0", "stage", "--commit", head, cwd=project
    )
    promote = ["promote", "--channel=nightly", "--commit", head]
    typed(suggestion(call(*given, *promote, cwd=project, ok=False), "Run this again:"), project)
    call(*given, *promote, cwd=project)


def test_suggestions_mend_a_lock_and_a_stack(tmp_path):
    def pack(text):
        files = write(project / "solo", {"solo/__init__.py": text})
        shutil.make_archive(project / "a,b", "tar", files)

    project = one_step_project(tmp_path / "lock", source={"url": "a,b.tar"})
    pack("old = 1")
    commit(project, {".env": settings_file()})
    call("lock", "export", "--path=kiln.lock", cwd=project)
    for function, lead in (("build-cpu", "To accept it, run"), ("check-lock", "To update it, run")):
        pack(f"new = {function!r}" * len(function) * 100)
        typed(suggestion(call(function, cwd=project, ok=False), lead), project)
        assert "nothing has moved" in call("check-lock", cwd=project)

    project = tmp_path / "init"
    commit(project, {"setup.py": "setup(python_requires='<3.13')", ".env": settings_file()})
    said = call("init", "--variants=cpu", "--pythons=3.13", cwd=project, ok=False)
    typed(suggestion(said, "Start again with:"), project)
    assert "3.12" in (project / "kiln.yaml").read_text()


def test_a_profile_covers_the_whole_call(tmp_path):
    project = one_step_project(tmp_path, build=f"gcc -c one.c; {BUILD_WHEEL}")
    write(project, {"solo/one.c": f"int a{uuid.uuid4().hex};"})
    stop = ["build-cpu", "--source", project, "target", "--step=solo"]
    profile = json.loads(call(*stop, "profile", "contents"))
    assert "solo" in profile["critical_path"]
    assert {"start-up", "read the project"} <= {row["what"] for row in profile["rows"]}


def test_shards_fill_the_cache_for_the_steps_own_build(tmp_path):
    project = one_step_project(tmp_path, build=f"gcc -c one.c; gcc -c two.c; {BUILD_WHEEL}")
    write(project, {f"solo/{name}.c": f"int a{uuid.uuid4().hex};" for name in ("one", "two")})
    build = ["build-cpu", "--source", project]
    assert "names no shard" in call(*build, "shard", "--step=solo", "--shard=3/2", ok=False)
    for shard in ("1/2", "2/2"):
        assert f"Shard {shard} of solo" in call(*build, "shard", "--step=solo", f"--shard={shard}")
    receipt = json.loads(call(*build, "target", "--step=solo", "receipt", "contents"))
    assert receipt["steps"][-1]["sccache"] == {"C/C++": {"hits": 2, "misses": 0}}


def test_a_build_argument_reaches_the_image_and_the_suggested_commands(tmp_path):
    project = with_keys(
        one_step_project(tmp_path), args={"A": "0"}, runtime={"labels": {"a": "$A"}}
    )
    commit(project, {".env": settings_file()})
    said = call("build-cpu", '--build-args="A=1,2"', "summary", cwd=project)
    command = suggestion(said, "Run the image:").replace("terminal", "label --name a")
    assert typed(command, project).strip() == "1,2"
