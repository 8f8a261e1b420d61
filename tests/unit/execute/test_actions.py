"""The plan, the build and the store's commands walk one graph of actions."""

import json
from datetime import timedelta

import anyio
import pytest
from fake_builder import FakeBuilder, Project
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.errors import KilnError
from kiln.plan.actions import actions_of, keys_of
from kiln.store import history
from kiln.store.layered import Stores, open_store


def with_engine(folder):
    return Project.of(folder, {"a": [], "b": ["a"]}, engine={"needs": ["b"], "kernels": {}})


def test_each_step_is_a_chain_that_ends_in_its_key(tmp_path):
    plan = with_engine(tmp_path).plan()
    chains = {name: actions_of(step) for name, step in plan.steps.items()}
    assert {name: [action.kind for action in chain] for name, chain in chains.items()} == {
        "toolchain": ["image"],
        "system": ["image"],
        "a": ["compile", "finalize"],
        "b": ["compile", "finalize"],
        "kernels": ["compile"],
        "engine": ["compile", "bundle", "finalize"],
        "base": ["assemble"],
        "runtime": ["assemble"],
    }
    assert all(chain[-1].key == plan.steps[name].key for name, chain in chains.items())
    assert len(keys_of(plan)) == sum(map(len, chains.values()))


@settings(max_examples=10)
@given(st.data())
def test_the_plan_names_the_steps_that_the_build_then_runs(tmp_path_factory, data):
    project = with_engine(tmp_path_factory.mktemp("p"))
    project.build()
    for key in sorted(keys_of(project.plan())):
        if data.draw(st.booleans()):
            project.store.discard(key)
    foreseen = anyio.run(history.pending, project.plan(), Stores(project.store), ())
    assert {step.name for step in project.build().steps if not step.cached} == foreseen


@pytest.mark.parametrize("step", ["b", "engine"])
def test_removing_a_steps_entry_makes_it_compile_again(tmp_path, step):
    project = with_engine(tmp_path)
    project.build()
    history.remove(project.store, project.plan().steps[step].key)
    project.build(builder := FakeBuilder())
    assert builder.ran == [step]


def test_the_engine_compiles_beside_its_kernels(tmp_path):
    class Waiting(FakeBuilder):
        async def run(self, step, task):
            with anyio.fail_after(30):
                while step.name == "kernels" and "engine" not in self.ran:
                    await anyio.sleep(0.01)
            await super().run(step, task)

    Project.of(tmp_path, {}, engine={"kernels": {}}).build(builder := Waiting())
    assert builder.ran == ["engine", "kernels"]


def test_collection_keeps_every_entry_of_the_latest_build(tmp_path):
    project = with_engine(tmp_path)
    (tmp_path / "a/module.py").write_text("")
    project.build()
    kinds = {item.record.step.partition("-")[2] for item in history.items(project.store)}
    assert kinds == {"", "compile", "bundle", "layer", "bytecode", "checked"}
    assert history.collect(project.store, timedelta(), delete=True)[0] == []


def test_a_refused_compile_for_one_processor_never_leaves_a_shared_store(tmp_path, s3):
    class Native(FakeBuilder):
        async def run(self, step, task):
            await super().run(step, task)
            report = {"online": False, "native": ["a.c with -march=native"]}
            (task.out / "report.json").write_text(json.dumps(report))

    project, shared = Project.of(tmp_path, {"a": []}), open_store(s3.new_url())
    for stores in (Stores(shared), Stores(project.store, [shared])):
        with pytest.raises(KilnError, match="cannot go into a shared store"):
            project.build(Native(), project.plan("wheels"), stores=stores)
    project.stack["components"]["a"]["native_cpu"] = True
    project.build(builder := Native(), project.plan("wheels"), stores=Stores(shared))
    assert builder.ran == []
