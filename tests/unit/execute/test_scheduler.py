"""Scheduling, stores and failures, on a builder that takes no time."""

from pathlib import Path

import anyio
import pytest
from fake_builder import FakeBuilder, Project
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from kiln.errors import KilnError, ServiceError
from kiln.execute import budget, compile
from kiln.report import failure, progress
from kiln.store import history

DIAMOND = {"a": [], "b": ["a"], "c": ["a"], "d": ["b", "c"], "e": []}


@pytest.fixture(autouse=True, scope="module")
def no_gathering():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(budget, "_GATHERING", 0)
        yield


def results_of(receipt):
    images = {name: image.digest for name, image in receipt.images.items()}
    return images, {wheel.filename: wheel.sha256 for wheel in receipt.wheels}


@st.composite
def stacks(draw):
    names = draw(st.permutations("abcde"))[: draw(st.integers(1, 5))]

    def some(of):
        return [name for name in of if draw(st.booleans())]

    needs = {name: some(names[:index]) for index, name in enumerate(names)}
    engine = {"needs": some(names)}
    engine |= {"kernels": {"needs": some(names)}} if draw(st.booleans()) else {}
    return needs, {"engine": engine} if draw(st.booleans()) else {}


@settings(max_examples=40)
@given(stacks(), st.data())
def test_any_state_of_the_store_ends_in_the_same_bytes(tmp_path_factory, stack, data):
    project = Project.of(tmp_path_factory.mktemp("p"), stack[0], **stack[1])
    plan = project.plan()
    steps = {step.name: step for step in plan.build_steps}
    cold = project.build(plan=plan)

    def some(of):
        return {each for each in sorted(of) if data.draw(st.booleans())}

    for key in sorted(project.store.keys()):
        if data.draw(st.booleans()):
            project.store.discard(key)
    held = {n for n, s in steps.items() if project.store.record(s.key)}
    held |= {n for n, s in steps.items() if project.store.record(s.raw.key)}
    due = steps.keys() - held - ({"kernels"} if "engine" in held else set())
    # An engine that lacks only its kernels needs no container.
    due -= {n for n, s in steps.items() if project.store.record(s.for_container.key)}
    failing = some(due) if data.draw(st.booleans()) else set()
    seconds = dict.fromkeys(some(steps), 0.005)
    parallel = data.draw(st.integers(1, 3))

    first = FakeBuilder(failing, seconds)
    if failing:
        with pytest.raises(KilnError, match="told to fail"):
            project.build(first, plan, parallel=parallel, keep_going=True)
        # Exactly those that wait for no failure were tried.
        free = {name for name in due if not failing & steps[name].for_container.dependencies.keys()}
        assert set(first.ran) == free
    second = FakeBuilder(seconds=seconds)
    assert results_of(project.build(second, plan, parallel=parallel)) == results_of(cold)
    assert sorted([*(name for name in first.ran if name not in failing), *second.ran]) == sorted(
        due
    )
    for builder in (first, second):
        assert builder.most_at_once <= parallel
        assert builder.shown == {
            name: set(steps[name].for_container.dependencies) for name in builder.ran
        }


DAMAGE = {
    "none": lambda path: None,
    "gone": lambda path: path.unlink(),
    "empty": lambda path: (path.unlink(), path.touch()),
    "garbled": lambda path: (path.unlink(), path.write_bytes(b"\xff{")),
    "other JSON": lambda path: (path.unlink(), path.write_text('{"format": 1, "steps": [1]}')),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
}


@settings(max_examples=20)
@given(stacks(), st.data())
def test_any_damage_to_the_store_ends_in_the_same_bytes(tmp_path_factory, stack, data):
    project = Project.of(tmp_path_factory.mktemp("p"), stack[0], **stack[1])
    cold = project.build()
    for path in sorted(filter(Path.is_file, (project.folder / "store").rglob("*"))):
        if data.draw(st.booleans()):
            DAMAGE[data.draw(st.sampled_from(list(DAMAGE)))](path)
    assert results_of(project.build()) == results_of(cold)
    project.build(idle := FakeBuilder())
    assert idle.ran == []


def test_a_step_waits_for_what_its_stored_need_needs(tmp_path):
    project = Project.of(tmp_path, {"a": [], "b": ["a"], "c": ["b"]})
    project.build()
    for name in "ac":
        history.remove(project.store, project.plan().steps[name].key)
    project.build(builder := FakeBuilder(seconds={"a": 0.05}))
    assert builder.ran == ["a", "c"]


def test_an_unchanged_build_does_not_connect_and_an_edit_runs_its_dependents(tmp_path):
    project = Project.of(tmp_path, DIAMOND)
    project.build()
    project.build(idle := FakeBuilder())
    assert (idle.connections, idle.ran) == (0, [])
    (tmp_path / "b/code.txt").write_text("edited")
    receipt = project.build(builder := FakeBuilder())
    assert builder.ran == ["b", "d"]
    assert {step.name: step.reasons for step in receipt.steps}["b"] == ["b/code.txt changed"]


def test_a_forced_step_runs_alone(tmp_path):
    project = Project.of(tmp_path, DIAMOND)
    project.build()
    project.build(builder := FakeBuilder(), forced=["b"])
    assert builder.ran == ["b"]


def test_a_damaged_entry_is_built_again(tmp_path):
    project = Project.of(tmp_path, DIAMOND)
    cold = project.build()
    for wheel in tmp_path.glob("store/v1/*/output/wheels/c-*"):
        wheel.write_text("torn")
    assert results_of(project.build(builder := FakeBuilder())) == results_of(cold)
    assert builder.ran == ["c"]
    assert "is damaged" in project.log.getvalue()


def test_the_first_failure_stops_the_others(tmp_path):
    project = Project.of(tmp_path, DIAMOND)
    with pytest.raises(KilnError, match=r'step "a" failed:\n.*a\.c:1:1') as raised:
        project.build(FakeBuilder({"a"}, {"a": 0.05, "e": 600}))
    assert raised.value.step == "a"
    assert "[e] stopped" in project.log.getvalue()
    assert not (tmp_path / "out").exists()


def test_keep_going_lists_every_failure_and_what_waited_for_one(tmp_path):
    project = Project.of(tmp_path, DIAMOND)
    with pytest.raises(KilnError) as raised:
        project.build(FakeBuilder({"b", "e"}, {"c": 0.05}), keep_going=True)
    message = str(raised.value)
    assert "2 of the steps failed: e, b" in message
    assert "b.c:1:1: error" in message
    assert "e.c:1:1: error" in message
    assert "without them: d, base, runtime." in message
    assert "[c] done" in project.log.getvalue()
    assert "[d] blocked" in project.log.getvalue()
    assert not (tmp_path / "out").exists()


def test_several_failures_are_worth_a_retry_only_if_each_is():
    outage, error = ServiceError("down", "Retry."), KilnError("wrong", "Mend it.")
    assert failure.of_several({"a": outage, "b": outage}, []).exit_code == 75
    assert failure.of_several({"a": outage, "b": error}, []).exit_code == 1


def test_a_builder_that_hangs_is_left_after_the_steps_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(compile, "_GRACE_SECONDS", -0.95)
    project = Project.of(tmp_path, {"a": []})
    key = project.plan().steps["a"].key
    project.stack["components"]["a"]["timeout"] = "1s"
    assert project.plan().steps["a"].key == key
    with pytest.raises(KilnError, match=r'"a" did not end within its timeout of 1\.0s'):
        project.build(FakeBuilder(seconds={"a": 600}))


def test_a_log_gets_a_heartbeat_with_the_steps_own_progress(tmp_path, monkeypatch):
    class Talking(FakeBuilder):
        async def run(self, step, task):
            task.log.write_text("#9 1.5 kiln-progress a: 1/9\n#9 2.5 kiln-progress a: 3/9\n")
            await super().run(step, task)

    monkeypatch.setattr(progress, "HEARTBEAT_SECONDS", 0.02)
    project = Project.of(tmp_path, {"a": []})
    project.build(Talking(seconds={"a": 0.5}))
    beats = [line for line in project.log.getvalue().splitlines() if "[a] running for" in line]
    assert any(line.endswith("s: 3/9") for line in beats)


def test_an_engine_that_only_waits_for_its_pins_says_so_and_is_not_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "HEARTBEAT_SECONDS", 0.02)
    project = Project.of(tmp_path, {"slow": []}, engine={})
    shown = progress.Progress(Console(file=project.log, width=1000))

    class Slow(FakeBuilder):
        async def run(self, step, task):
            if step.name == "slow":
                with anyio.fail_after(30):
                    while "engine needs slow" not in project.log.getvalue():
                        await anyio.sleep(0.01)
                await anyio.sleep(0.3)
            await super().run(step, task)

    project.build(Slow(), progress=shown)
    waiting = project.log.getvalue().partition("engine needs slow")[2].partition("[slow] done")[0]
    assert "[slow] running for" in waiting
    assert "[engine]" not in waiting
    (engine,) = (span for span in shown.spans() if span.name == "engine")
    assert engine.state == "done"
    assert engine.seconds < engine.end - 0.3
