"""The Python API. Each function blocks, and does what the command of the same purpose does."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TypeVar

import anyio

from kiln.commands.build import Job, run_job
from kiln.commands.plan import Forecast, forecast
from kiln.commands.request import request_for
from kiln.errors import first_leaf
from kiln.receipt import Receipt, read
from kiln.report.inspection import Inspection
from kiln.stack.load import load
from kiln.stack.loaded import LoadedStack

T = TypeVar("T")
Place = str | PathLike[str]


def load_stack(
    stack: Place | None = None,
    source: Place = ".",
    *,
    variant: str | None = None,
    platform: str | None = None,
    use: Sequence[str] = (),
    python: str | None = None,
) -> LoadedStack:
    """Load one variant of a stack file or a shipped stack, by default the first of kiln.yaml."""
    return load(_text(stack), Path(source), use, variant, platform, python)


def plan_build(
    stack: LoadedStack,
    *,
    gpu_archs: str | None = None,
    target: str | None = None,
    version: str | None = None,
    store: Place | None = None,
    read_stores: Sequence[Place] = (),
    image_store: str | None = None,
    read_image_stores: Sequence[str] = (),
) -> Forecast:
    """List a build's steps, and why each would run. It needs no container engine."""
    request = request_for(stack, gpu_archs, target, version, with_changes=False)
    others = [str(each) for each in read_stores]
    return _run(
        lambda: forecast(stack, request, _text(store), others, image_store, read_image_stores)
    )


def run_build(
    stack: LoadedStack,
    *,
    out: Place | None = None,
    gpu_archs: str | None = None,
    target: str | None = None,
    version: str | None = None,
    release: bool = False,
    locked: bool = False,
    builder: str | None = None,
    tag: str | None = None,
    push: str | None = None,
    secrets: Mapping[str, str] | None = None,
    store: Place | None = None,
    read_stores: Sequence[Place] = (),
    image_store: str | None = None,
    read_image_stores: Sequence[str] = (),
    sccache: str | None = None,
    jobs: int | None = None,
    keep_going: bool = False,
    wheels: Sequence[str] | None = None,
) -> Receipt:
    """Build the wheels and images, write the output folder, and return its receipt."""
    job = Job(
        stack,
        request_for(stack, gpu_archs, target, version, release=release),
        Path(out or Path("dist", stack.variant)),
        builder=builder,
        tag=tag,
        push=push,
        secrets=dict(secrets or {}),
        store=_text(store),
        read_stores=[str(each) for each in read_stores],
        image_store=image_store,
        read_image_stores=read_image_stores,
        sccache=sccache,
        jobs=jobs,
        locked=locked,
        keep_going=keep_going,
        wheels=wheels,
    )
    return _run(lambda: run_job(job))


def inspect_binaries(
    path: Place, *, gpu: str | None = None, require_archs: str | None = None
) -> Inspection:
    """Read the GPU code and the ABI needs of a wheel, a library or a folder."""
    return Inspection.of(Path(path), gpu, require_archs)


def read_receipt(path: Place) -> Receipt:
    """Read a receipt.json, or the one in a build's output folder."""
    return read(Path(path))


def _text(place: Place | None) -> str | None:
    return None if place is None else str(place)


def _run(job: Callable[[], Awaitable[T]]) -> T:
    try:
        return anyio.run(job)
    except ExceptionGroup as group:
        raise first_leaf(group) from None
