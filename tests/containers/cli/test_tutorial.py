"""The tutorial's commands, read from its page, against a local index and registry."""

import os
import re
import subprocess
import sys
import uuid
import zipfile
from pathlib import Path

import yaml
from support import ROOT

PAGE = (ROOT / "docs/tutorial.md").read_text()
IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "Test"), ("EMAIL", "test@example.invalid"))
}


def is_part_of(part, whole):
    if not isinstance(part, dict):
        return part == whole
    return all(key in whole and is_part_of(value, whole[key]) for key, value in part.items())


def test_the_tutorial_publishes_a_wheel_and_an_image(docker_client, registry, tmp_path):
    install, *blocks = re.findall(r"(?s)```sh\n(.*?)```", PAGE)
    # `make up` has done what the first block does.
    assert "kiln host up" in install
    # A release's tags never move, so each run needs repositories of its own.
    namespace = uuid.uuid4().hex
    script = "".join(blocks).replace("$KILN_REGISTRY/", f"$KILN_REGISTRY/{namespace}/")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {**os.environ, **IDENTITY, "PATH": path, "KILN_STORE": str(tmp_path / "store")}
    try:
        done = subprocess.run(
            ["bash", "-e", "-c", script],
            cwd=tmp_path,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    finally:
        for name in ("localhost/markupsafe", f"{registry}/{namespace}/markupsafe"):
            for image in docker_client.images.list(name):
                for tag in (tag for tag in image.tags if tag.startswith(name)):
                    docker_client.images.remove(tag)
    print(done.stdout)
    assert done.returncode == 0

    promised = re.findall(r"(?:prints|gives the reason) `(.*?)`", " ".join(PAGE.split()))
    assert len(promised) == 3
    assert [text for text in promised if text not in done.stdout] == []
    (project,) = (each.parent for each in tmp_path.glob("*/kiln.yaml"))
    shown = yaml.safe_load(re.search(r"(?s)```yaml\n(.*?)```", PAGE)[1])
    assert is_part_of(shown, yaml.safe_load((project / "kiln.yaml").read_text()))
    assert f"{registry}/{namespace}/markupsafe:latest-cpu" in done.stdout

    (wheel,) = (project / "dist/cpu/wheels").iterdir()
    assert wheel.name in (tmp_path / "index/3.0.2/cpu/markupsafe/index.html").read_text()
    (published,) = (tmp_path / "index").rglob("*.whl")
    assert published.read_bytes() == wheel.read_bytes()
    # MarkupSafe falls back to Python if its extension does not compile.
    with zipfile.ZipFile(published) as archive:
        assert any(name.endswith(".so") for name in archive.namelist())
