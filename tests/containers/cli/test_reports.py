"""The summary and the page that a build leaves."""

import json
import re
import shlex
import subprocess
import sys
import uuid
from html.parser import HTMLParser

from demo import BUILD_WHEEL, demo_project, one_step_project
from support import kiln

MARKUP = "</pre><script>alert(1)</script> ``` ![x](http://127.0.0.1/x) | @all"


def tags_of(page):
    found, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.update([tag, *dict(attributes)])
    parser.feed(page)
    return found


def test_a_passed_build_says_what_ran_and_why(build, builder, registry, docker_client, tmp_path):
    project, posted = demo_project(tmp_path / "project"), tmp_path / "posted"
    # With the system image stored, the edit alone decides the critical path.
    build(project, builder)
    (project / "csrc/half.c").write_text(
        f"int half(int x) {{ return x / {uuid.uuid4().int % 10**9 + 2}; }}"
    )
    built = build(
        project,
        builder,
        f"--push={registry}/{uuid.uuid4().hex}",
        env={"GITHUB_STEP_SUMMARY": str(posted)},
    )
    summary, page = ((built.out / name).read_text() for name in ("summary.md", "report.html"))
    assert posted.read_text().strip() == summary.strip()
    assert summary.startswith("### Build passed: demo cpu")
    assert re.search(
        r"\| kernels \| built \| .* \| csrc/half.c changed \| C/C\+\+ \d/\d \|", summary
    )
    assert "| alpha | stored |" in summary
    assert re.search("Critical path: .*kernels → engine → runtime → check → push", page)
    assert "Layers of the runtime image" in page
    rows = json.loads((built.out / "profile.json").read_text())["rows"]
    assert {("kernels", "build"), ("check", "run the image"), ("push", "push the images")} <= {
        (row["step"], row["what"]) for row in rows
    }
    assert not tags_of(page) & {"script", "link", "img", "src", "href"}

    for name in re.findall(r"(?m)^docker pull .* (\S+)$", summary):
        docker_client.api.pull(name)
        assert docker_client.images.get(name).labels["kiln.variant"] == "cpu"
        docker_client.images.remove(name)
    (install,) = re.findall(r"(?m)^pip install .*", summary)
    elsewhere = ["--dry-run", "--no-index", "--python-version=3.13", "--only-binary=:all:"]
    done = subprocess.check_output(
        [sys.executable, "-m", *shlex.split(install), *elsewhere], cwd=built.out, text=True
    )
    assert "motor-1.0" in done.splitlines()[-1]


def test_a_failed_build_says_so_and_its_error_stays_text(store, docker_client, tmp_path):
    project = one_step_project(tmp_path, build=f"echo {shlex.quote(f'error: {MARKUP}')}; exit 1")
    kiln(
        "build",
        "cpu",
        "--builder=bake",
        "--store",
        store("bake"),
        "--report=kept",
        cwd=project,
        code=1,
    )
    summary, page = (
        (project / "kept" / name).read_text() for name in ("summary.md", "report.html")
    )
    assert summary.startswith("### Build failed")
    assert MARKUP in summary.split("````")[1]
    assert "| solo | failed |" in summary
    assert "pip install" not in summary
    assert "alert(1)" in page
    assert "script" not in tags_of(page)


def test_a_build_that_fails_after_its_wheels_is_not_reported_as_passed(
    store, docker_client, tmp_path
):
    project = one_step_project(tmp_path / "project", build=BUILD_WHEEL)
    (project / "kiln.yaml").write_text(
        (project / "kiln.yaml").read_text()[:-1] + ', "runtime": {"check": ["false"]}}'
    )
    env = {"GITHUB_STEP_SUMMARY": str(tmp_path / "posted")}
    kiln("build", "cpu", "--builder=bake", "--store", store("bake"), cwd=project, env=env, code=1)
    assert (tmp_path / "posted").read_text().startswith("### Build failed")
    assert "| check | failed |" in (tmp_path / "posted").read_text()
