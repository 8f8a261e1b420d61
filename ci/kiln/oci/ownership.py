"""Marks temporary images and containers with their run, so that a killed run's can be found."""

import uuid
from contextvars import ContextVar
from pathlib import Path

REPOSITORY = "localhost/kiln-unfinished"
LABEL = "kiln.run"
# In a work folder: its run has made something in Docker.
MARKER = ".docker"

WORK_FOLDER = ContextVar[Path | None]("work_folder", default=None)


def claim() -> str:
    """The run's name, for something that it is about to make in Docker."""
    if (folder := WORK_FOLDER.get()) is None:
        return "none"
    (folder / MARKER).touch()
    return folder.name


def temporary_name() -> str:
    return f"{REPOSITORY}:{claim()}-{uuid.uuid4().hex}"


def labels() -> dict[str, str]:
    return {LABEL: claim()}
