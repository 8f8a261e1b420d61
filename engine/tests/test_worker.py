import asyncio

import pytest
import torch

from ember.engine import Engine
from ember.errors import EmberError
from ember.sampling import Sampling
from ember.worker import Worker


def with_worker(engine, scenario):
    async def main():
        worker = Worker(engine)
        stepping = asyncio.create_task(worker.run())
        await asyncio.wait_for(scenario(worker), 60)
        stepping.cancel()

    asyncio.run(main())
    assert len(engine.cache.free) == engine.cache.storage.shape[2]


async def count_tokens(worker, sequence):
    return len([output async for output in worker.generate([sequence])])


def test_leaving_early_cancels_running_and_waiting_sequences(model):
    engine = Engine(str(model), max_batch=1)
    abandoned = [engine.prepare("a", Sampling(400)) for _ in range(2)]

    async def scenario(worker):
        stream = worker.generate(abandoned)
        await anext(stream)
        await stream.aclose()
        assert await count_tokens(worker, engine.prepare("a", Sampling(5))) == 5

    with_worker(engine, scenario)
    assert [len(s.tokens) - s.prompt_length for s in abandoned] in ([1, 0], [2, 0])


def test_a_failed_step_fails_its_requests_and_no_later_one(model):
    engine = Engine(str(model))
    engine.model.embedding[7] = torch.nan

    async def scenario(worker):
        with pytest.raises(EmberError, match="not finite"):
            await count_tokens(worker, engine.prepare([7], Sampling(5)))
        assert await count_tokens(worker, engine.prepare("a", Sampling(5))) == 5

    with_worker(engine, scenario)
