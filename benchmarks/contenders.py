"""The ways to build the workload. Each leaves out/wheels, and pushes REPOSITORY:cpu."""

import hashlib
import shlex
import shutil
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from benchmarks.rig import KILN, Rig, run
from benchmarks.workload import COMPONENTS, Workload
from kiln import process
from kiln.builders.jobs import write_layer
from kiln.files import write_private
from kiln.host.clients import host_fetcher
from kiln.host.mirrors import host_settings
from kiln.lock import locked_plan
from kiln.plan.planner import Request
from kiln.plan.steps import ImageStep
from kiln.stack.load import load
from kiln.store.location import S3Location
from kiln.store.sccache import sccache_env


@dataclass
class Contender:
    """One way to build, with a project, a repository and S3 prefixes that no other shares."""

    name: str
    rig: Rig
    prefix: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        self.workload = Workload.create(self.rig.work / "projects" / self.prefix, self.rig.parent)
        self.folder = self.workload.folder
        self.repository = f"{self.rig.registry_meter.address}/{self.prefix}"
        self.sccache = self.rig.s3_url(f"{self.prefix}/sccache")

    def prepare(self) -> None:
        """What is done before the clock starts."""
        run([*KILN, "lock"], self.folder)
        shutil.rmtree(self.folder / "out", ignore_errors=True)

    def build(self) -> None:
        raise NotImplementedError


@dataclass
class Kiln(Contender):
    builder: str = "bake"
    # The command that empties the Dagger engine.
    empty: str | None = None

    def prepare(self) -> None:
        super().prepare()
        if self.empty:
            run(shlex.split(self.empty))

    def build(self) -> None:
        options = {
            "--builder": self.builder,
            "--store": self.rig.s3_url(f"{self.prefix}/store"),
            "--image-store": f"{self.repository}/cache",
            "--sccache": self.sccache,
            "--push": self.repository,
            "--out": "out",
        }
        words = [word for option in options.items() for word in option]
        run([*KILN, "build", "cpu", "--locked", "--no-check", *words], self.folder)


class Baseline(Contender):
    def prepare(self) -> None:
        """The baselines are handed their source releases, which kiln downloads on the clock."""
        super().prepare()
        shutil.rmtree(self.folder / "inputs", ignore_errors=True)
        anyio.run(self._write_inputs, self.folder / "inputs")
        sccache = sccache_env(S3Location.parse(self.sccache))
        secrets = {"kiln-settings": "", "kiln-ca": "", **host_settings().mounts()}
        secrets["sccache"] = "".join(f"{k}={shlex.quote(v)}\n" for k, v in sccache.items())
        for name, text in secrets.items():
            write_private(self.folder / "secrets" / name, text.encode())

    async def _write_inputs(self, folder: Path) -> None:
        fetcher = host_fetcher(host_settings())
        plan = await locked_plan(load(None, self.folder), Request("cpu"), fetcher, print)
        for step in plan.steps.values():
            if isinstance(step, ImageStep):
                (layer,) = step.image.layers
                write_layer(layer, folder / f"{step.name}-recipe")
        for step in plan.build_steps:
            if step.name in COMPONENTS:
                await fetcher.fetch(step.source, folder / step.name)

    def bake(self, target: str, **variables: str) -> None:
        env = {"PARENT": self.rig.parent, "REPOSITORY": self.repository, **variables}
        options = ["--progress=plain", "--provenance=false", "--allow=network.host"]
        run(["docker", "buildx", "bake", *options, target], self.folder, env)


class TunedBake(Baseline):
    def build(self) -> None:
        self.bake("tuned")


class Monolith(Baseline):
    def build(self) -> None:
        digest = hashlib.sha256()
        for path in (self.folder / "Dockerfile", *sorted(self.folder.glob("inputs/*/*"))):
            digest.update(path.read_bytes())
        base = digest.hexdigest()[:16]
        inspect = ["docker", "buildx", "imagetools", "inspect", "--raw"]
        if not process.run([*inspect, f"{self.repository}:{base}-base"]).ok:
            self.bake("foundation", BASE_HASH=base)
        self.bake("monolith", BASE_HASH=base)
        container = run(["docker", "create", "--network=none", "localhost/wheels", "-"]).strip()
        (self.folder / "out").mkdir()
        run(["docker", "cp", f"{container}:/", "out/wheels"], self.folder)
