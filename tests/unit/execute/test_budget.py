from dataclasses import replace

import anyio
import pytest
from demo import demo_project
from hypothesis import given, settings
from hypothesis import strategies as st
from support import write

from kiln.builders.protocol import Capacity
from kiln.errors import InputError
from kiln.execute.budget import RESERVE, Budget, path_lengths
from kiln.plan.planner import Request, make_plan
from kiln.stack.load import load
from kiln.stack.lock import Lock

GB = 10**9


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = demo_project(tmp_path_factory.mktemp("demo"))
    return make_plan(load(None, folder), Lock(), Request("cpu"), {})


def simulate(step, capacity, costs, lengths=None, parallel=4):
    """Run steps of these costs. Returns, for each start, the job counts of all that then run."""
    lengths = lengths or dict.fromkeys(costs, 1)
    budget, running, starts = Budget(capacity, None, parallel, lengths), {}, []

    async def run(name):
        async with budget.claim(replace(step, name=name, memory_per_job=costs[name])) as jobs:
            running[name] = jobs
            starts.append(dict(running))
            await anyio.sleep(0.01)
            del running[name]

    async def main():
        async with anyio.create_task_group() as tasks:
            for name in costs:
                tasks.start_soon(run, name)

    anyio.run(main)
    return starts


@pytest.mark.parametrize(("memory", "jobs"), [(850 * GB, 36), (32 * GB, 1)])
def test_nvcc_threads_and_the_reserve_set_the_job_count(project, memory, jobs):
    stack = """
        name: x
        variants: {cuda: {toolchain: debian-cuda, gpu_archs: 9.0}}
        components: {alpha: {source: {path: alpha}, memory_per_job: 5GB, env: {NVCC_THREADS: 4}}}
        """
    loaded = load(None, write(project, {"kiln.yaml": stack}))
    step = make_plan(loaded, Lock(), Request("cuda"), {}).steps["alpha"]
    assert simulate(step, Capacity(96, memory), {"a": step.memory_per_job}) == [{"a": jobs}]


def test_large_steps_take_turns_with_the_longest_path_first(plan):
    costs, lengths = dict.fromkeys("abc", 40 * GB), {"a": 10, "b": 30, "c": 20}
    starts = simulate(plan.steps["alpha"], Capacity(8, 64 * GB), costs, lengths)
    assert starts == [{"b": 1}, {"c": 1}, {"a": 1}]


def test_small_steps_overlap(plan):
    starts = simulate(plan.steps["alpha"], Capacity(8, 64 * GB), dict.fromkeys("abc", GB))
    assert starts[-1] == {"a": 8, "b": 8, "c": 8}


def test_a_step_that_cannot_fit_is_refused(plan):
    budget = Budget(Capacity(8, 64 * GB), None, 4, {})
    with pytest.raises(InputError, match=r"takes 80\.0 GB, but the builder has 64\.0 GB"):
        budget.require_room(replace(plan.steps["alpha"], memory_per_job=80 * GB))


def test_a_path_is_as_long_as_the_slowest_chain_after_it(plan):
    seconds = dict.fromkeys(plan.steps, 1) | {"beta": 100, "gamma": 50}
    lengths = path_lengths(plan, seconds)
    assert (lengths["alpha"], lengths["gamma"], lengths["kernels"]) == (103, 52, 3)


@settings(max_examples=20)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=6), st.integers(1, 64), st.integers(1, 4))
def test_every_step_runs_and_together_they_stay_in_the_budget(plan, sizes, cpus, parallel):
    costs = {str(index): size * GB for index, size in enumerate(sizes)}
    starts = simulate(plan.steps["alpha"], Capacity(cpus, 64 * GB), costs, parallel=parallel)
    assert len(starts) == len(costs)
    for running in starts:
        assert len(running) <= parallel
        assert all(1 <= jobs <= cpus for jobs in running.values())
        assert sum(jobs * costs[name] for name, jobs in running.items()) <= 64 * GB * (1 - RESERVE)
