"""`docker buildx bake` builds what `kiln bake` prints, with no kiln involved."""

import hashlib
import json
import uuid
import zipfile

import anyio
import production
import pytest
from demo import BUILD_WHEEL, HOSTILE, demo_project
from support import ROOT, buildx_bake, kiln, python_project, write

from kiln.builders.bakefile import render_graph
from kiln.settings import Settings


class NoSources:
    """Upstream's repositories are out of reach, and a graph's validity does not depend on them."""

    settings = Settings()

    async def fetch_all(self, sources, target):
        target.mkdir(parents=True)


def test_the_graph_gives_kilns_wheels_and_a_working_image(
    tmp_path, build, docker_client, run_in, plain_bake
):
    project = demo_project(tmp_path)
    namespace = plain_bake(project, KILN_REVISION="abc123")

    wheels = (project / "dist/cpu/wheels").iterdir()
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in wheels}
    assert hashes == build(project, "bake").hashes
    image = f"{namespace}/demo:cpu"
    assert docker_client.containers.run(image, network_mode="none", remove=True) == b"42\n"
    assert run_in(image, "printenv", "DEMO_TEXT") == f"{HOSTILE}\n"
    assert run_in(f"{image}-base", "python", "-c", "import beta; print(beta.ANSWER)") == "42\n"
    labels = docker_client.images.get(image).labels
    assert labels["org.opencontainers.image.title"] == "demo"
    assert labels["org.opencontainers.image.revision"] == "abc123"
    assert labels["demo.text"] == HOSTILE


def test_a_step_can_read_only_its_own_secrets(docker_client, tmp_path):
    secrets = {"none": [], "one": ["FIRST"], "both": ["FIRST", "SECOND"]}
    look = "(env; cat /run/secrets/kiln-secret* || true) > {}/seen.txt"
    components = {}
    # Each step is built in the session of the next one too.
    for name, needs in (("none", []), ("one", ["none"]), ("both", ["one"])):
        command = f"{look.format(name)}; {BUILD_WHEEL} # {uuid.uuid4()}"
        components[name] = {"source": {"path": name}, "build": command, "needs": needs}
        components[name]["secrets"] = secrets[name]
        write(tmp_path, python_project(name))
    stack = {"name": "three", "variants": {"cpu": {"toolchain": "debian-cpu"}}}
    write(tmp_path, {"kiln.yaml": json.dumps(stack | {"components": components})})
    (tmp_path / "graph.json").write_text(kiln("bake", "cpu", cwd=tmp_path).stdout)

    env = {"KILN_SECRETS": json.dumps({"SECOND": "canary-2"})}
    said = buildx_bake(tmp_path, "cpu-wheels", env=env, code=1)
    assert "kiln: the secret FIRST was not given: export a variable" in said
    buildx_bake(tmp_path, "cpu-wheels", env=env | {"FIRST": "canary-1"})
    for name, names in secrets.items():
        (wheel,) = tmp_path.glob(f"dist/cpu/wheels/{name}-*")
        seen = zipfile.ZipFile(wheel).read(f"{name}/seen.txt").decode()
        assert ("canary-1" in seen, "canary-2" in seen) == ("FIRST" in names, "SECOND" in names)


def test_the_rocm_graph_is_valid_and_shows_its_pins(tmp_path):
    graph = kiln("bake", "rocm", "--stack", "debian", "--source", ROOT, cwd=tmp_path).stdout
    (tmp_path / "graph.json").write_text(graph)
    resolved = json.loads(buildx_bake(tmp_path, "--print"))
    assert set(resolved["group"]["rocm"]["targets"]) == {
        f"rocm-{name}" for name in ("wheels", "base", "runtime", "check")
    }
    lock = json.loads((ROOT / "ci/stacks/debian.lock").read_text())
    (sha256,) = lock["sdists"]["amdsmi==6.1.2"].values()
    assert resolved["target"]["rocm-amdsmi"]["description"] == f"sdist amdsmi==6.1.2 at {sha256}"
    assert resolved["target"]["rocm-amdsmi--built"]["dockerfile"] == "step.Dockerfile"


@pytest.mark.parametrize(("stack", "variant", "platform"), production.BUILDS)
def test_every_production_variant_renders_to_a_valid_graph(tmp_path, stack, variant, platform):
    plan = production.plan(stack, variant, platform)
    graph = anyio.run(render_graph, plan, NoSources(), tmp_path / "bake", "default")
    (tmp_path / "graph.json").write_text(graph)
    targets = json.loads(buildx_bake(tmp_path, "--print"))["target"].values()
    assert {tuple(target["platforms"]) for target in targets} == {(platform,)}
    networks = [t["network"] for t in targets if t.get("dockerfile") == "step.Dockerfile"]
    wanted = ["default" if s.network else "none" for s in plan.build_steps if not s.prebuilt]
    assert sorted(networks) == sorted(wanted)
