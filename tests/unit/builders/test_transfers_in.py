"""Builders compare size and time, so each file that they are sent is dated by its content."""

import os
from dataclasses import dataclass, field

from fake_builder import FakeBuilder, Project

from kiln.builders import jobs
from kiln.builders.bakefile import Bakefile
from kiln.builders.protocol import Need, Task
from kiln.settings import Settings


@dataclass
class Watching(FakeBuilder):
    """Notes the size and time of what the step "b" is sent."""

    sent: dict = field(default_factory=dict)

    async def run(self, step, task):
        if step.name == "b":
            for name, folder in (("source", task.source), ("need", task.needs)):
                (file,) = (path for path in folder.rglob("*") if path.is_file())
                self.sent[name] = file.stat().st_mtime_ns
        await super().run(step, task)
        for path in task.out.rglob("*"):
            os.utime(path, (1_700_000_000, 1_700_000_000))


def test_only_a_file_with_the_same_content_has_the_same_time(tmp_path):
    project, sent = Project.of(tmp_path, {"a": [], "b": ["a"]}), []
    for a, b in ("11", "21", "22"):
        for name, text in (("a", a), ("b", b)):
            (file := tmp_path / name / "code.txt").write_text(text)
            os.utime(file, (1, 1))
        project.build(builder := Watching(), project.plan("wheels"))
        sent.append(builder.sent)
    assert sent[0]["need"] != sent[1]["need"] == sent[2]["need"]
    assert sent[0]["source"] == sent[1]["source"] != sent[2]["source"]


def test_a_jobs_files_are_dated_by_their_content(tmp_path):
    folders = [jobs.write_job(tmp_path / str(i), (), {"f": text}) for i, text in enumerate("aab")]
    first, same, other = ((folder / "f").stat().st_mtime_ns for folder in folders)
    assert first == same != other


def test_a_large_wheels_context_is_named_for_its_hash(tmp_path):
    step, names = Project.of(tmp_path, {"a": []}).plan("wheels").steps["a"], []
    for sha256 in ("1" * 64, "2" * 64):
        task = Task(tmp_path, tmp_path / "log", installs=[Need("big", "big.whl", sha256, None)])
        bake = Bakefile(tmp_path, "linux/amd64", Settings(), "default")
        bake.step(step, task.source, str(task.needs), task=task)
        bake.join("a")
        contexts = bake.targets["a"]["contexts"]
        names += [name for name, path in contexts.items() if path.endswith("large-needs/big")]
    assert len(set(names)) == 2
