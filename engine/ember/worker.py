"""Steps the engine on a thread of its own, for an asyncio server."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor

from ember.engine import Engine, Output, Sequence
from ember.errors import EmberError

log = logging.getLogger(__name__)


class Worker:
    """Gathers requests into the engine's batch, and hands each its own outputs."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._arrivals: asyncio.Queue[Sequence] = asyncio.Queue()
        self._inboxes: dict[Sequence, asyncio.Queue[Output | EmberError]] = {}

    async def generate(self, sequences: list[Sequence]) -> AsyncGenerator[Output, None]:
        """Yield the outputs of these sequences as they come. Leaving early cancels them."""
        inbox: asyncio.Queue[Output | EmberError] = asyncio.Queue()
        for sequence in sequences:
            self._inboxes[sequence] = inbox
            self._arrivals.put_nowait(sequence)
        try:
            unfinished = len(sequences)
            while unfinished:
                output = await inbox.get()
                if isinstance(output, EmberError):
                    raise output
                unfinished -= output.finish_reason is not None
                yield output
        finally:
            for sequence in sequences:
                sequence.cancelled = True
                del self._inboxes[sequence]

    async def run(self) -> None:
        """Step whenever there is work, until cancelled. The queues change only between steps."""
        engine, loop = self._engine, asyncio.get_running_loop()
        # Always the same thread, as OpenMP keeps a team of threads for each one that calls it.
        with ThreadPoolExecutor(1, "engine") as thread:
            while True:
                while not self._arrivals.empty() or not (engine.running or engine.waiting):
                    engine.waiting.append(await self._arrivals.get())
                present = [*engine.running, *engine.waiting]
                try:
                    for output in await loop.run_in_executor(thread, engine.step):
                        self._deliver(output.sequence, output)
                except Exception as error:
                    log.exception("a step failed, and its sequences with it")
                    for sequence in engine.running.copy():
                        engine.remove(sequence)
                    for sequence in set(present).difference(engine.waiting):
                        self._deliver(sequence, EmberError(f"the engine failed: {error}"))

    def _deliver(self, sequence: Sequence, item: Output | EmberError) -> None:
        if inbox := self._inboxes.get(sequence):
            inbox.put_nowait(item)
