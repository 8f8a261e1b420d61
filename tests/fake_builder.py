"""A builder without containers, for the scheduler's tests. All else in a build is real."""

import hashlib
import io
import json
import sys
import tarfile
import tempfile
import time
import zipfile
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import anyio
from rich.console import Console
from support import make_wheel

from kiln.builders.protocol import Capacity, ContainerError
from kiln.errors import first_leaf
from kiln.execute.build import Outputs, build
from kiln.execute.context import Context
from kiln.execute.delivery import Delivery
from kiln.files import sha256_file
from kiln.oci.image import Image, Layer
from kiln.oci.registry import Registries
from kiln.plan.actions import force
from kiln.plan.planner import Request, make_plan
from kiln.report.progress import Progress
from kiln.settings import Settings
from kiln.sources.fetcher import Fetcher
from kiln.sources.git import HostGit
from kiln.stack.load import load
from kiln.stack.lock import Lock
from kiln.store.images import ImageStore
from kiln.store.layered import Stores, open_store

LARGE = Capacity(4, 64 << 30)
TOOLCHAIN = {"backend": "cpu", "image": f"localhost/fake@sha256:{'0' * 64}", "python": "3.12"}


@dataclass
class FakeBuilder:
    """A step's wheel holds its source's files, and a hash of all that it was shown."""

    failing: set = field(default_factory=set)
    seconds: dict = field(default_factory=dict)
    capacity: Capacity = LARGE
    name: str = "fake"
    # What each step's container reports of its compiles.
    compiles: dict = field(default_factory=dict)
    # The steps in the order that they started, what each was shown, and the most at once.
    ran: list = field(default_factory=list)
    shown: dict = field(default_factory=dict)
    most_at_once: int = 0
    connections: int = 0
    _running: int = 0

    @asynccontextmanager
    async def connect(self):
        self.connections += 1
        yield

    async def prepare(self, image, task):
        return self.capacity

    async def export(self, image, task):
        tar = task.folder / "layer.tar"
        with tarfile.open(tar, "w") as archive:
            archive.addfile(tarfile.TarInfo("empty"))
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{sha256_file(tar)}"]}
        config = {"architecture": "amd64", "os": "linux", "config": {}, "rootfs": rootfs}
        return Image(config, (Layer.compress(tar),))

    async def run(self, step, task):
        if step.script:
            task.out.mkdir()
            zipfile.ZipFile(task.out / "bytecode.zip", "w").close()
            return
        started = time.monotonic()
        self.ran.append(step.name)
        self.shown[step.name] = {path.name for path in task.needs.iterdir()}
        self._running += 1
        self.most_at_once = max(self.most_at_once, self._running)
        try:
            await anyio.sleep(self.seconds.get(step.name, 0))
        finally:
            self._running -= 1
        if step.name in self.failing:
            task.log.write_text(f"{step.name}.c:1:1: error: it was told to fail\n")
            raise ContainerError
        files = {f"{step.name}/{name}": data for name, data in files_in(task.source).items()}
        seen = joined((name.partition("-")[0], data) for name, data in versions_in(task.needs))
        files[f"{step.name}/seen.txt"] = hashlib.sha256(seen).hexdigest().encode()
        if step.output == "files":
            (task.out / "files").mkdir(parents=True)
            (task.out / "files/kernels.txt").write_bytes(joined(files.items()))
        else:
            make_wheel(task.out / f"wheels/{step.name}-1.0-py3-none-any.whl", files)
        report = {"online": False, "jobs": task.jobs, "sccache": {"C": {"hits": 0, "misses": 1}}}
        report |= {"seconds": time.monotonic() - started}
        report |= {"compiles": self.compiles.get(step.name, [])}
        (task.out / "report.json").write_text(json.dumps(report))
        (task.out / "build.log").write_text("built\n")


def joined(files):
    return b"".join(f"{name} {len(data)}\n".encode() + data for name, data in files)


def files_in(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def versions_in(needs):
    """Of a wheel, a build can depend on its version. Of the kernels, on their bytes."""
    for name, data in files_in(needs).items():
        yield name, name.split("-")[1].encode() if name.endswith(".whl") else data


@dataclass
class Project:
    """A stack whose every source is a folder with one file."""

    folder: Path
    stack: dict

    @classmethod
    def of(cls, folder, needs, **more):
        """`needs` maps each component to those that it needs."""
        components = {name: {"needs": list(wanted)} for name, wanted in needs.items()}
        variants = {"cpu": {"toolchain": dict(TOOLCHAIN)}}
        return cls(folder, {"name": "fake", "variants": variants, "components": components, **more})

    def __post_init__(self):
        self.log = io.StringIO()
        self.store = open_store(str(self.folder / "store"))
        engine = self.stack.get("engine")
        parts = {**self.stack["components"], "engine": engine}
        parts["kernels"] = engine.get("kernels") if engine else None
        for name, part in parts.items():
            if part is not None:
                part |= {"source": {"path": name}, "build": "true"}
                (self.folder / name).mkdir(parents=True)
                (self.folder / name / "code.txt").write_text(name)

    def plan(self, target=None):
        (self.folder / "kiln.yaml").write_text(json.dumps(self.stack))
        return make_plan(load(None, self.folder), Lock(), Request("cpu", target=target), {})

    def build(self, builder=None, plan=None, forced=(), secrets=None, wheels=None, **options):
        """Returns the receipt. The images' check is the only part that is left out."""
        plan = force(plan or self.plan(), forced)
        work = Path(tempfile.mkdtemp(dir=self.folder))
        (work / "logs").mkdir()
        settings = Settings(secrets=secrets or {})
        context = Context(
            builder or FakeBuilder(),
            Stores(self.store),
            ImageStore(Registries(settings.tls)),
            Fetcher(settings, HostGit(), lambda _: None, work),
            Progress(Console(file=self.log, width=sys.maxsize)),
            work,
            work / "logs",
            refused=self.folder / "refused",
        )

        async def unchecked(*_):
            return Delivery()

        outputs = Outputs(self.folder / "out", wheels=wheels)
        try:
            return anyio.run(build, plan, replace(context, **options), outputs, unchecked)[1]
        except ExceptionGroup as group:
            raise first_leaf(group) from None
