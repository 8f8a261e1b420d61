"""One uv lock serves both CPUs, though a base wheel has another version on each."""

import subprocess

from fake_builder import Project
from indices import INSTALLERS, put
from support import make_wheel, write

from kiln.plan.planner import Request, make_plan
from kiln.stack.load import load
from kiln.stack.lock import Lock
from kiln.wheels import metadata
from kiln.wheels.metadata import read, versions_of
from kiln.wheels.stamp import stamp

BOTH = ["linux/amd64", "linux/arm64"]


def stamped(project, platform):
    """The wheels of one platform, stamped as its plan says."""
    plan = make_plan(load(None, project.folder), Lock(), Request("cpu", platform=platform), {})
    folder, made = project.folder / platform, []
    for step in plan.build_steps:
        raw = folder / f"raw/{step.name}-1.0-py3-none-linux_{step.stamp.machine}.whl"
        make_wheel(raw, {}, ["core>=1; extra == 'more'"] if step.name == "engine" else [])
        pinned = [each for each in made if each.name.partition("-")[0] in step.pinned]
        made.append(
            stamp(
                raw,
                [],
                step.stamp,
                step.content_key,
                versions_of(map(read, pinned)),
                (),
                folder,
                print,
            )
        )
        assert step.name == "engine" or f".k{step.key[:8]}-" in made[-1].name
    return made


def two_platforms(folder):
    project = Project.of(folder, {"core": [], "extra": []}, engine={"needs": ["core"]})
    project.stack["variants"]["cpu"]["platforms"] = BOTH
    project.stack["components"]["extra"]["platforms"] = BOTH[:1]
    project.plan()
    return project


def test_uv_locks_once_and_installs_on_both(tmp_path, public):
    project = two_platforms(tmp_path)
    del project.stack["components"]["extra"]
    project.plan()
    built = {platform: stamped(project, platform) for platform in BOTH}
    assert len({tuple(metadata.read(made[-1]).requires) for made in built.values()}) == 1
    for platform in BOTH:
        put(tmp_path / platform, tmp_path / "index", 1, variant="cpu", platforms=BOTH)
    text = f"""
        [project]
        name = "user"
        version = "1"
        requires-python = ">=3.11"
        dependencies = ["engine==1.0+cpu"]
        [[tool.uv.index]]
        url = "file://{tmp_path}/index/nightly/cpu/"
        """
    user, uv = write(tmp_path / "user", {"pyproject.toml": text}), INSTALLERS["uv"][0]
    index = f"--index=file://{tmp_path}/index/nightly/cpu/"
    for made, machine in zip(built.values(), ("x86_64", "aarch64"), strict=True):
        sync = [uv, "sync", "-n", index, "--dry-run", f"--python-platform={machine}-manylinux_2_28"]
        done = subprocess.run(sync, cwd=user, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert f"core=={metadata.read(made[0]).version}" in done.stderr


def test_a_component_of_one_platform_is_required_there_alone(tmp_path):
    requires = metadata.read(stamped(two_platforms(tmp_path), BOTH[0])[-1]).requires
    (extra,) = (each for each in requires if each.startswith("extra"))
    assert extra.endswith('; platform_machine == "x86_64"')


def test_a_change_for_the_other_platform_compiles_nothing_here(tmp_path):
    project = two_platforms(tmp_path)
    before = project.plan().steps
    project.stack["components"]["core"]["when"] = {BOTH[1]: {"env": {"A": "1"}}}
    after = project.plan().steps
    assert {name for name in before if before[name].key != after[name].key} == {"engine", "runtime"}
    assert before["engine"].raw.key == after["engine"].raw.key
