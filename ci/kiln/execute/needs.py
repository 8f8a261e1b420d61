"""Lays out, for a step's container, the outputs of the steps that it sees."""

import shutil
from dataclasses import replace
from pathlib import Path, PurePath

from kiln.builders.protocol import Need, Task
from kiln.execute.context import Context
from kiln.execute.lookup import entry_of
from kiln.execute.results import Results
from kiln.files import link_or_copy
from kiln.plan.steps import BuildStep
from kiln.sources.tree import date_by_content

# Below this size, installing a wheel in each step is quicker than one more container.
SHARED_SIZE = 16 << 20


def lay_out(step: BuildStep, task: Task, results: Results, context: Context) -> Task:
    """Returns the task with the large wheels that its builder is to install. It blocks."""
    installs = []
    task.needs.mkdir()
    for name in step.sees:
        record, folder = results.records[name], None
        is_shared = name in results.outlines and record.size >= SHARED_SIZE and not step.reads_needs
        (task.needs / name).mkdir()
        if not (is_shared and all(map(context.builder_has, record.files.values()))):
            entry = entry_of(name, results, context)
            folder = entry.lasting or entry.folder
            for file, sha256 in record.files.items():
                if is_shared:
                    link_or_copy(entry.folder / file, task.large_needs / name / file)
                else:
                    _copy(entry.folder / file, task.needs / name / file, sha256)
        if is_shared:
            ((file, sha256),) = record.files.items()
            installs.append(Need(name, PurePath(file).name, sha256, folder))
    return replace(task, installs=tuple(installs))


def _copy(source: Path, target: Path, sha256: str) -> None:
    """A link would share its time with the store's file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    target.chmod(0o755 if source.stat().st_mode & 0o100 else 0o644)
    date_by_content(target, sha256)
