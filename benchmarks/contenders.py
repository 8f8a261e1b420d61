"""The ways to build a workload.

On a runner, each leaves wheels in out/wheels and pushes REPOSITORY:cpu. On a developer's machine,
each leaves the image in the engine, and starts it once.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import anyio

from benchmarks.rig import OBJECT, Rig, complete, run
from benchmarks.workloads import HERE, Workload
from kiln import process
from kiln.builders.jobs import write_layer
from kiln.files import write_private
from kiln.host.environment import default_store, host_fetcher
from kiln.host.mirrors import host_settings
from kiln.lock import locked_plan
from kiln.plan.actions import scoped
from kiln.plan.planner import Request
from kiln.plan.steps import ImageStep, Plan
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
    # The most bytes that kiln's process held in the latest build.
    peak: int | None = None

    # Contenders of one family have the same keys in sccache.
    FAMILY: ClassVar[str]

    def __post_init__(self) -> None:
        self.workload = self.kind(self.rig.work / "projects" / self.prefix)
        self.workload.create(self.rig, f"b{self.prefix[:8]}")
        self.folder = self.workload.folder
        self.repository = f"{self.rig.registry_meter.address}/{self.prefix}"
        self.sccache = self.rig.s3_url(f"{self.prefix}/sccache")
        self.has_sccache_on_s3 = self.workload.SHARES_SCCACHE or not self.is_warm

    def prepare(self, change: str, number: int = 0) -> None:
        """What is done before the clock starts."""
        if change not in ("cold", "nothing"):
            self.workload.change(change, number)
            self.workload.commit(self.rig, lock=change == "pin")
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

    def misses(self) -> int:
        """How many files the latest build had to compile."""
        raise NotImplementedError

    def objects(self) -> int:
        """How many objects sccache has on S3. It writes one for each compiler that it runs."""
        names = self.rig.s3.objects(self.sccache)
        return sum(bool(OBJECT.fullmatch(name.partition("/sccache/")[2])) for name in names)

    def fill_sccache(self, saved: Path) -> None:
        """Give it the objects of an earlier build, so that it need not start with a cold one."""
        if self.has_sccache_on_s3:
            self.rig.upload(saved, self.sccache)
        else:
            for mount in self.mounts():
                self.rig.fill_mount(mount, saved)

    def save_sccache(self, saved: Path) -> None:
        if self.has_sccache_on_s3:
            self.rig.download(self.sccache, saved)
        else:
            for mount in self.mounts():
                self.rig.save_mount(mount, saved)

    def mounts(self) -> list[str]:
        """The ids of the builder's cache mounts that hold its sccache."""
        return []

    async def plan(self) -> Plan:
        request = Request("cpu", target=None if self.workload.HAS_IMAGE else "wheels")
        fetcher = host_fetcher(host_settings())
        return await locked_plan(load(None, self.folder), request, fetcher, print, frozen=True)


class Kiln(Contender):
    FAMILY = "kiln"

    def caches(self) -> list[str]:
        words = [f"--sccache={self.sccache}"] if self.has_sccache_on_s3 else []
        if self.is_warm:
            return words
        store = self.rig.s3_url(f"{self.prefix}/store")
        return [*words, f"--store={store}", f"--image-store={self.repository}/cache"]

    def build(self) -> None:
        words = ["--out=out", *self.caches(), *([] if self.is_warm else ["--locked"])]
        if not self.workload.HAS_IMAGE:
            words.append("--target=wheels")
        elif self.is_warm:
            words.append(f"--tag={self.repository}")
        else:
            words += ["--no-check", f"--push={self.repository}"]
            words += ["--wheels=engine"] if self.workload.ONLY_ENGINE else []
        self._build(*words)

    def build_shard(self, index: int, count: int) -> None:
        """A shard gets no image store, as none would find another's toolchain there in time."""
        caches = [word for word in self.caches() if not word.startswith("--image-store")]
        self._build("--locked", *caches, "--target=engine", f"--shard={index}/{count}")

    def steps_run(self) -> dict[str, dict[str, Any]]:
        steps = json.loads((self.folder / "out/receipt.json").read_bytes())["steps"]
        return {step["name"]: step for step in steps if not step["cached"]}

    def misses(self) -> int:
        """The profile leaves out kiln's own trial compiles, which sccache would count."""
        compiles = json.loads((self.folder / "out/profile.json").read_bytes())["compiles"]
        return sum(each["outcome"] == "miss" for each in compiles)

    def mounts(self) -> list[str]:
        steps = scoped(anyio.run(self.plan), default_store()).build_steps
        return [step.cache for step in steps]

    def _build(self, *words: str) -> None:
        self.peak = self.rig.kiln(["build", "cpu", "--builder=bake", *words], self.folder)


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
        words = [] if self.workload.HAS_IMAGE else ["target", "--step=wheels"]
        if self.workload.HAS_IMAGE and not self.is_warm:
            words = ["without-check", "with-push", f"--address={self.repository}"]
        self._call(*words, "receipt", "export", f"--path={self.folder}/out/receipt.json")

    def answer(self) -> str:
        if not self.is_warm:
            return super().answer()
        return self._call("image", "with-exec", "--args=python,-m,motor", "stdout").strip()

    def misses(self) -> int:
        counts = (n for step in self.steps_run().values() for n in step["sccache"].values())
        return sum(each["misses"] for each in counts)

    def mounts(self) -> list[str]:
        return []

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
    FAMILY = "baseline"

    def prepare(self, change: str, number: int = 0) -> None:
        """The baselines are handed their source releases, which kiln downloads on the clock."""
        super().prepare(change, number)
        self._misses = 0
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        if change == "pin" or not (self.folder / "inputs").exists():
            shutil.rmtree(self.folder / "inputs", ignore_errors=True)
            anyio.run(self._write_inputs, self.folder / "inputs")
        sccache = sccache_env(S3Location.parse(self.sccache)) if self.has_sccache_on_s3 else {}
        secrets = {"kiln-settings": "", "kiln-ca": "", **host_settings().mounts()}
        secrets["sccache"] = "".join(f"{k}={shlex.quote(v)}\n" for k, v in sccache.items())
        for name, text in secrets.items():
            write_private(self.folder / "secrets" / name, text.encode())
        self._variables = self.workload.variables()

    def misses(self) -> int:
        return self._misses

    def mounts(self) -> list[str]:
        return ["baseline"]

    async def _write_inputs(self, folder: Path) -> None:
        plan = await self.plan()
        for step in plan.steps.values():
            if isinstance(step, ImageStep):
                # The system image ends with a layer of kiln's own, which no other contender needs.
                write_layer(step.image.layers[0], folder / f"{step.name}-recipe")
        for step in plan.build_steps:
            if step.name in self.workload.FETCHED:
                await host_fetcher(host_settings()).fetch(step.source, folder / step.name)

    def bake(self, target: str, **variables: str) -> None:
        env = {
            "REPOSITORY": self.repository,
            "INPUTS": ",".join(path.name for path in self.folder.glob("inputs/*")),
            "STAGES": "wheels,runtime" if self.workload.HAS_IMAGE else "wheels",
            "LOCAL": str(self.is_warm).lower(),
        }
        options = ["--progress=plain", "--provenance=false", "--allow=network.host"]
        command = ["docker", "buildx", "bake", *options, target]
        said = complete(command, self.folder, env | self._variables | variables).errors
        # Two targets may both print a stage's output, under the same numbers.
        lines = set(re.findall(r"(?m)^(#\d+ \S+) Cache misses +(\d+)$", said))
        self._misses += sum(int(count) for _, count in lines)

    def check(self) -> None:
        if self.is_warm and self.workload.HAS_IMAGE:
            self.answer()


class TunedBake(Baseline):
    def build(self) -> None:
        self.bake("tuned")
        self.check()


class Monolith(Baseline):
    def build(self) -> None:
        self.bake("monolith", BASE_HASH=self._base())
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
