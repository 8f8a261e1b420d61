"""The one way in which an action meets the caches: find it, or run it; judge it; store it."""

import shutil
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import anyio

from kiln.execute.budget import Budget
from kiln.execute.context import Context
from kiln.execute.results import Facts, Output, Results, StoredFiles
from kiln.masking import without_logins
from kiln.plan.steps import ImageRecipe
from kiln.report.profile import timed
from kiln.store.history import LastBuild
from kiln.store.protocol import Entry, Record
from kiln.tasks import in_thread


@dataclass
class Run:
    """What the actions of one run of a plan share."""

    results: Results
    context: Context
    last_builds: Mapping[str, LastBuild] = field(default_factory=dict)
    # How the builder gets the toolchain. It is set before any compile starts.
    toolchain: ImageRecipe | None = None
    # Set once the image store has the toolchain, which is exported beside the first compiles.
    toolchain_stored: anyio.Event = field(default_factory=anyio.Event)
    locks: defaultdict[str, anyio.Lock] = field(default_factory=lambda: defaultdict(anyio.Lock))
    _performed: dict[str, Output] = field(default_factory=dict)

    async def output_of(self, runner: "Runner") -> Output:
        """Perform an action that the plan does not list, once for all that ask for it."""
        async with self.locks[runner.key]:
            if runner.key not in self._performed:
                self._performed[runner.key] = await runner.perform(await runner.find())
        return self._performed[runner.key]


class Runner(ABC):
    """Does one action. Each kind of action is a subclass, which needs only `run`."""

    # A compile is stored before it is judged, so that a refusal costs no second compile.
    stores_refused: ClassVar[bool] = False
    # What the profile calls its `run`, if not the name of its class.
    activity: ClassVar[str] = ""
    # The output of the step's previous action, which the executor sets.
    previous: Output

    def __init__(self, run: Run, key: str, label: str, inputs: Mapping[str, Any]) -> None:
        """`label` and `inputs` go into the record, for `kiln store ls`."""
        self.shared, self.key, self.label, self.inputs = run, key, label, inputs
        self.plan, self.outputs = run.results.plan, run.results.outputs
        self.context, self.warn = run.context, run.context.progress.warn
        self._started = time.monotonic()

    async def fetch(self) -> None:  # noqa: B027
        """Copy or download its sources. This comes first, so that the user can go on editing."""

    def turn(self, budget: Budget | None) -> AbstractAsyncContextManager[None]:
        """Wait for, and hold, what the action needs of the builder's memory."""
        return nullcontext()

    async def perform(self, found: Output | None) -> Output:
        """Run the action unless its output was `found`. The output is judged either way."""
        self._started = time.monotonic()
        if (output := found) is None:
            with timed(self.activity or type(self).__name__.lower()):
                output = await self.run()
        if self.stores_refused:
            with timed("store"):
                output = await self.store(output)
        with timed("gates"):
            await self.judge(output)
        if not self.stores_refused:
            with timed("store"):
                output = await self.store(output)
        return output

    async def find(self, *, download: bool = False) -> Output | None:
        """Ask the stores. Without `download`, a remote store gives only the record for now."""
        stores = self.context.stores
        ask = stores.get if download else stores.peek
        found = await in_thread(ask, self.key, self.context.work, self.warn)
        return self.stored(found) if found else None

    @abstractmethod
    async def run(self) -> Output:
        """Make the output, usually with `made`."""

    async def judge(self, output: Output) -> None:  # noqa: B027
        """Raise an error if today's stack refuses the output. Its settings are in no key."""

    async def store(self, output: Output) -> Output:
        """Keep a new output. If another build stored one first, that one is returned."""
        if not output.is_new:
            return output
        return replace(self.stored(await in_thread(self.put, output.files.entry())), is_new=True)

    def put(self, entry: Entry) -> Entry:
        return self.context.stores.put(self.key, entry, self.context.work, self.warn)

    def stored(self, found: Entry | Record) -> Output:
        """The output that a store's answer stands for."""
        if isinstance(found, Entry):
            return Output(Facts.of(found.record.report), StoredFiles.of(found))
        stores, lock = self.context.stores, threading.Lock()
        download = cache(partial(stores.require, self.key, found, self.context.work, self.warn))

        def entry() -> Entry:
            with lock:
                return download()

        return Output(Facts.of(found.report), StoredFiles(found, entry, is_local=False))

    def made(
        self,
        folder: Path,
        facts: Facts,
        hashes: Mapping[str, str] | None = None,
        toolchain: str | None = None,
        earlier_seconds: float = 0,
    ) -> Output:
        """A new output, of the files in `folder`. It blocks to hash those that `hashes` lacks."""
        record = self.record(
            self.label,
            seconds=round(time.monotonic() - self._started + earlier_seconds, 1),
            toolchain=toolchain,
            **without_logins({"inputs": dict(self.inputs), "report": facts.report()}),
        )
        return Output(facts, StoredFiles.of(Entry(record.of(folder, hashes), folder)), is_new=True)

    def record(self, label: str, **fields: Any) -> Record:
        """A new record, which says who made it."""
        plan, builder = self.plan, self.context.builder.name
        return Record(
            step=label, project=plan.stack, variant=plan.variant, builder=builder, **fields
        )

    def new_folder(self) -> Path:
        """An empty folder that lasts as long as the build."""
        return Path(tempfile.mkdtemp(prefix=f"{self.label}--", dir=self.context.work))


def refused_folder(step: str, context: Context) -> Path:
    """The place for a step's refused output, from which an earlier one is removed."""
    folder = (context.refused or context.logs / "refused") / step
    shutil.rmtree(folder, ignore_errors=True)
    return folder
