"""Lays out, for a step's container, the outputs of the steps that it sees."""

from dataclasses import replace
from pathlib import PurePath

from kiln.build.context import Context
from kiln.build.lookup import entry_of
from kiln.build.results import Results
from kiln.builders.protocol import Need, Task
from kiln.files import link_or_copy
from kiln.plan.steps import BuildStep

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
            top, folder = (
                task.large_needs if is_shared else task.needs,
                entry.lasting or entry.folder,
            )
            for file in record.files:
                link_or_copy(entry.folder / file, top / name / file)
        if is_shared:
            ((file, sha256),) = record.files.items()
            installs.append(Need(name, PurePath(file).name, sha256, folder))
    return replace(task, installs=tuple(installs))
