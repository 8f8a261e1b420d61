"""The shard action: runs a step's container to compile one share of its files into sccache."""

import uuid
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from kiln.builders.protocol import Task
from kiln.execute.compile import Compile
from kiln.execute.results import Facts, Output
from kiln.plan.steps import BuildStep
from kiln.tasks import in_thread


class CompileShard(Compile):
    """It has the compile's key, so that it runs only if that must. It stores nothing."""

    async def perform(self, found: Output | None) -> Output:
        return found or await self.run()

    async def prepare(self) -> tuple[BuildStep, Task]:
        step, task = await super().prepare()
        assert step.shard is not None
        shard = replace(step.shard, seconds=await in_thread(self._known_seconds))
        # The builder's own cache must not answer, as sccache may have lost the objects since.
        return replace(step, shard=shard, nonce=uuid.uuid4().hex), task

    async def run(self) -> Output:
        facts = await self.run_container()
        await self.shared.toolchain_stored.wait()
        return Output(facts, is_new=True)

    def _known_seconds(self) -> Mapping[str, float]:
        """What each file took in the step's latest build, which every shard reads alike."""
        last, stores = self.shared.last_builds.get(self.step.name), self.context.stores
        record = stores.record(last.key) if last else None
        if record and (earlier := Facts.of(record.report).made_from):
            record = stores.record(earlier[0])
        seconds = defaultdict[str, float](float)
        for source, took, *_ in Facts.of(record.report).compiles if record else ():
            seconds[source] += took
        return dict(seconds)
