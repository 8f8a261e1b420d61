import json
import random
import re
import time

import anyio
import pytest
from fake_builder import FakeBuilder, Project

from kiln.errors import KilnError
from kiln.report.build_report import short_profile
from kiln.report.profile import Profile, recording, timed


def profile_of(project):
    return json.loads((project.folder / "out/profile.json").read_text())


def seconds_of(rows):
    return {(row["step"], row["what"]): row["seconds"] for row in rows}


def test_the_critical_path_follows_the_dependency_that_ended_last(tmp_path):
    project = Project.of(tmp_path, {"quick": [], "slow": [], "top": ["quick", "slow"]})
    builder, plan = FakeBuilder(seconds={"quick": 0.6, "slow": 1.5, "top": 0.2}), project.plan()
    started = time.monotonic()
    with recording():
        project.build(builder, plan)
    wall, profile = time.monotonic() - started, profile_of(project)
    rows = seconds_of(profile["rows"])
    assert [s for s in profile["critical_path"] if s in builder.seconds] == ["slow", "top"]
    assert rows["slow", "build"] >= 1.49
    assert seconds_of(profile["beside"])["quick", "build"] >= 0.6
    assert sum(rows.values()) == pytest.approx(profile["seconds"])
    assert 1.7 <= profile["seconds"] <= wall + 0.01


def test_a_wait_for_memory_has_a_row(tmp_path):
    project = Project.of(tmp_path, {"first": [], "second": []})
    project.build(FakeBuilder(seconds={"first": 0.4, "second": 0.4}), parallel=1)
    rows = profile_of(project)["rows"]
    assert max(row["seconds"] for row in rows if "--parallel" in row["what"]) >= 0.4


def test_a_failed_build_has_the_path_to_its_failure(tmp_path):
    project = Project.of(tmp_path, {"broken": [], "other": []})
    with pytest.raises(KilnError):
        project.build(FakeBuilder({"broken"}, {"broken": 0.2, "other": 30}))
    (file,) = tmp_path.glob("*/logs/profile.json")
    assert json.loads(file.read_text())["critical_path"][-1] == "broken"


def test_the_reports_name_slow_files_and_misses_as_text(tmp_path):
    hostile = "<script>|\x1b[2J.c"
    compiles = [[f"hit{n}.c", 1.0, "hit", ""] for n in range(20)]
    compiles += [[f"miss{n}.c", 0.5, "miss", "a.h changed"] for n in range(60)]
    compiles += [["big.c", 90.0, "hit", ""], [hostile, 2.0, "uncached", "a plug-in"]]
    project = Project.of(tmp_path, {"solo": []})
    with recording() as whole:
        receipt = project.build(FakeBuilder(compiles={"solo": compiles}))
    summary, page = ((tmp_path / "out" / n).read_text() for n in ("summary.md", "report.html"))
    assert "| solo | big.c | 1m 30s | hit |  |" in summary
    assert "61 of 82 compiles missed" in summary
    assert "| a.h changed | 60 |" in summary
    assert all(f"<td>miss{n}.c<td>0.5s<td>miss<td>a.h changed" in page for n in range(60))
    lines = short_profile(Profile.of(whole))
    assert "61 of 82: a.h changed (60), not cacheable: a plug-in (1)" in lines
    assert not re.search("<script|\x1b", summary + page)
    assert "\x1b" not in lines
    assert "big.c" not in receipt.text()
    # A stored step has compiled nothing in this build.
    project.build()
    assert profile_of(project)["compiles"] == []


def test_a_step_from_the_builders_cache_has_compiled_nothing():
    with recording() as whole:
        with timed("run", "solo") as call:
            pass
        call.add_container(500, [["a.c", 400, "miss", ""]])
    assert Profile.of(whole).compiles == []


def test_an_export_that_outlasts_its_step_is_on_the_path_of_what_waits_for_it():
    async def build():
        async def export():
            with timed("export"):
                await anyio.sleep(0.3)

        with timed("steps"):
            async with anyio.create_task_group() as tasks:
                with timed("prepare", "toolchain"):
                    tasks.start_soon(export)
        with timed("finish"):
            await anyio.sleep(0.05)

    with recording(time.monotonic() - 2) as whole:
        anyio.run(build)
    rows = {str(row): row.seconds for row in Profile.of(whole).rows}
    assert rows["start-up"] == pytest.approx(2, abs=0.1)
    assert rows["toolchain: export"] >= 0.29


@pytest.mark.parametrize("seed", range(5))
def test_the_rows_of_any_graph_add_up_to_the_wall_time(seed):
    choose = random.Random(seed)

    async def build():
        async def step(index):
            with timed("step", str(index)):
                for need in choose.sample(range(index), min(index, 2)):
                    with timed("wait", awaited=str(need)):
                        await ended[need].wait()
                    with timed("work"):
                        await anyio.sleep(choose.random() / 100)
            ended[index].set()

        ended = [anyio.Event() for _ in range(12)]
        async with anyio.create_task_group() as tasks:
            for index in range(12):
                tasks.start_soon(step, index)

    with recording() as whole:
        anyio.run(build)
    rows = Profile.of(whole).rows
    assert all(row.seconds > 0 for row in rows)
    assert sum(row.seconds for row in rows) == pytest.approx(whole.end - whole.start, abs=0.0051)
