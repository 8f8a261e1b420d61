"""The ways to build a workload.

On a runner, each leaves wheels in out/wheels and pushes REPOSITORY:cpu. On a developer's machine,
each leaves the image in the engine, and starts it once.
"""

import hashlib
import os
import shlex
import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from benchmarks.rig import KILN, Rig, run
from benchmarks.workload import HERE, Workload
from kiln import process
from kiln.builders.jobs import write_layer
from kiln.files import write_private
from kiln.host.environment import host_fetcher
from kiln.host.mirrors import host_settings
from kiln.lock import locked_plan
from kiln.plan.planner import Request
from kiln.plan.steps import ImageStep
from kiln.s3.location import S3Location
from kiln.stack.load import load
from kiln.store.sccache import sccache_env


@dataclass
class Contender:
    """One way to build, with a project, a repository and S3 prefixes that no other shares."""

    name: str
    rig: Rig
    kind: Callable[[Path], Workload]
    # Whether it is on a developer's machine, and not on a runner that is emptied before each row.
    is_warm: bool = False
    prefix: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        self.workload = self.kind(self.rig.work / "projects" / self.prefix)
        self.workload.create(self.rig.parent)
        self.folder = self.workload.folder
        # Stacks of one name share their caches in a builder.
        self.workload.edit_stack("name: bench", f"name: b{self.prefix[:8]}")
        self.repository = f"{self.rig.registry_meter.address}/{self.prefix}"
        self.sccache = self.rig.s3_url(f"{self.prefix}/sccache")

    def prepare(self) -> None:
        """What is done before the clock starts."""
        run([*KILN, "lock"], self.folder)
        if not self.is_warm:
            shutil.rmtree(self.folder / "out", ignore_errors=True)
            self.empty()

    def empty(self) -> None:
        self.rig.empty_docker()

    def build(self) -> None:
        raise NotImplementedError

    def answer(self) -> str:
        start = ["docker", "run", "--rm", "--network=none"]
        start += [] if self.is_warm else ["--pull=always"]
        return run([*start, f"{self.repository}:cpu", "python", "-m", "motor"]).strip()


class Kiln(Contender):
    def caches(self) -> list[str]:
        if self.is_warm:
            return [] if self.workload.HAS_IMAGE else [f"--sccache={self.sccache}"]
        stores = [f"--store={self.rig.s3_url(f'{self.prefix}/store')}", f"--sccache={self.sccache}"]
        return [*stores, f"--image-store={self.repository}/cache"]

    def build(self) -> None:
        words = ["--builder=bake", "--out=out", *self.caches()]
        if not self.is_warm:
            words += ["--locked", "--no-check", f"--push={self.repository}"]
            words += ["--wheels=engine"] if self.workload.ONLY_ENGINE else []
        else:
            words.append(
                f"--tag={self.repository}" if self.workload.HAS_IMAGE else "--target=wheels"
            )
        run([*KILN, "build", "cpu", *words], self.folder)


@dataclass
class DaggerCall(Kiln):
    """One call, which leaves the receipt and no wheel."""

    # The command that empties the Dagger engine.
    emptying: str = ""

    def empty(self) -> None:
        """The module is installed off the clock, as kiln is for the other contenders."""
        run(shlex.split(self.emptying))
        run(["dagger", "functions"], HERE.parent)

    def build(self) -> None:
        if not self.is_warm:
            words = ["without-check", "with-push", f"--address={self.repository}"]
        else:
            words = [] if self.workload.HAS_IMAGE else ["target", "--step=wheels"]
        self._call(*words, "receipt", "export", f"--path={self.folder}/out/receipt.json")

    def answer(self) -> str:
        if not self.is_warm:
            return super().answer()
        return self._call("image", "with-exec", "--args=python,-m,motor", "stdout").strip()

    def _call(self, *words: str) -> str:
        keys = "".join(f"{k}={v}\n" for k, v in os.environ.items() if k.startswith("AWS_"))
        secrets = {"kiln-settings": "", "kiln-ca": "", **host_settings().mounts(), "aws": keys}
        for name, text in secrets.items():
            write_private(self.rig.work / "secrets" / name, text.encode())
        folder = self.rig.work / "secrets"
        settings = [f"--mirrors=file://{folder}/kiln-settings", f"--ca-bundle={folder}/kiln-ca"]
        settings.append(f"--registry=tcp://{self.rig.registry_meter.address}")
        if caches := self.caches():
            settings += [
                f"--aws=file://{folder}/aws",
                f"--storage=tcp://{self.rig.s3_meter.address}",
            ]
        call = ["dagger", "call", *settings, *caches, "build-cpu", f"--source={self.folder}"]
        return run([*call, *words], HERE.parent)


class Baseline(Contender):
    def prepare(self) -> None:
        """The baselines are handed their source releases, which kiln downloads on the clock."""
        super().prepare()
        for name in ("inputs", "out"):
            shutil.rmtree(self.folder / name, ignore_errors=True)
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
                # The system image ends with a layer of kiln's own, which no other contender needs.
                layer = step.image.layers[0]
                write_layer(layer, folder / f"{step.name}-recipe")
        for step in plan.build_steps:
            if step.name in self.workload.FETCHED:
                await fetcher.fetch(step.source, folder / step.name)

    def bake(self, target: str, **variables: str) -> None:
        env = {
            "PARENT": self.rig.parent,
            "REPOSITORY": self.repository,
            "INPUTS": ",".join(path.name for path in self.folder.glob("inputs/*")),
            "STAGES": "wheels,runtime" if self.workload.HAS_IMAGE else "wheels",
            "LOCAL": str(self.is_warm).lower(),
        }
        options = ["--progress=plain", "--provenance=false", "--allow=network.host"]
        env |= self.workload.variables | variables
        run(["docker", "buildx", "bake", *options, target], self.folder, env)

    def check(self) -> None:
        if self.is_warm and self.workload.HAS_IMAGE:
            self.answer()


class TunedBake(Baseline):
    def build(self) -> None:
        self.bake("tuned")
        self.check()


class Monolith(Baseline):
    def build(self) -> None:
        self.bake("monolith", BASE_HASH=self._base() if self.workload.HAS_IMAGE else "")
        container = run(["docker", "create", "--network=none", "localhost/wheels", "-"]).strip()
        (self.folder / "out").mkdir()
        run(["docker", "cp", f"{container}:/", "out/wheels"], self.folder)
        self.check()

    def _base(self) -> str:
        digest = hashlib.sha256()
        for path in (self.folder / "Dockerfile", *sorted(self.folder.glob("inputs/*/*"))):
            digest.update(path.read_bytes())
        base = digest.hexdigest()[:16]
        inspect = (
            ["image", "inspect"] if self.is_warm else ["buildx", "imagetools", "inspect", "--raw"]
        )
        if not process.run(["docker", *inspect, f"{self.repository}:{base}-base"]).ok:
            self.bake("foundation", BASE_HASH=base)
        return base
