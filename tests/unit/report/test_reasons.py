import pytest
from support import kiln, write

from kiln.host.environment import open_stores
from kiln.plan.planner import Request, make_plan
from kiln.report.reasons import reasons
from kiln.stack.load import load
from kiln.stack.lock import Lock, read_locks
from kiln.store import history
from kiln.store.history import LastBuild


def plan(project, **request):
    loaded = load(None, project)
    return make_plan(loaded, read_locks(loaded), Request("cpu", **request), {})


def explain(before, after):
    return {
        name: reasons(step, LastBuild.of(before.steps[name]))
        for name, step in after.steps.items()
        if step.key != before.steps[name].key
    }


def edit(project, old, new):
    (project / "kiln.yaml").write_text((project / "kiln.yaml").read_text().replace(old, new))


def test_files_are_named_and_so_is_the_nearest_need(project):
    before = plan(project)
    write(project, {"alpha/alpha.c": "edited", "csrc/new.c": ""})
    (project / "csrc/half.c").unlink()
    assert explain(before, plan(project)) == {
        "alpha": ["alpha/alpha.c changed"],
        "beta": ["needs alpha"],
        "base": ["needs alpha", "needs beta"],
        "kernels": ["csrc/half.c removed", "csrc/new.c added"],
        "engine": ["needs beta", "needs kernels"],
        "runtime": ["needs alpha", "needs beta", "needs engine"],
    }


@pytest.mark.parametrize(
    ("old", "new", "step", "expected"),
    [
        ("{path: gamma}", "{path: gamma}, env: {A: b}", "gamma", ["env A added"]),
        ("{path: gamma}", "{path: gamma}, build: make", "gamma", ["build changed"]),
        ("{path: gamma}", "{path: gamma}, packages: [bison]", "gamma", ["package bison added"]),
        ("{path: gamma}", "{path: gamma}, setup: id", "gamma", ["setup changed"]),
        ("debian-cpu", "{extends: debian-cpu, packages: m4}", "toolchain", ["package m4 added"]),
        ("debian-cpu", "{extends: debian-cpu, packages: m4}", "gamma", ["needs toolchain"]),
        ("needs: [alpha]", "needs: []", "beta", ["no longer needs alpha"]),
    ],
)
def test_a_change_to_the_stack_is_named(project, old, new, step, expected):
    before = plan(project)
    edit(project, old, new)
    assert explain(before, plan(project))[step] == expected


def test_a_moved_pin_and_a_new_gpu_list_are_named(project):
    edit(project, "{path: gamma}", "{git: repo}")
    edit(project, "debian-cpu", "debian-rocm, gpu_archs: gfx942")
    Lock(git={"repo@HEAD": "4a1f" * 10}).write(project / "kiln.lock")
    before = plan(project)
    Lock(git={"repo@HEAD": "9c2e" * 10}).write(project / "kiln.lock")
    assert explain(before, plan(project, gpu_archs="gfx90a"))["gamma"] == [
        "source 4a1f4a1f -> 9c2e9c2e",
        "GPU list gfx942 -> gfx90a",
    ]


def test_plan_prints_the_reason_and_the_last_time(project):
    assert "kernels: first build\n" in kiln("plan", "cpu", cwd=project).stdout
    before = plan(project)
    history.write(
        open_stores(None).own, before, {"kernels": LastBuild.of(before.steps["kernels"], 125)}
    )
    write(project, {"csrc/half.c": "edited"})
    assert (
        "kernels: csrc/half.c changed (last took 2m 05s)\n"
        in kiln("plan", "cpu", cwd=project).stdout
    )
