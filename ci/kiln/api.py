"""The Python API. Each function blocks, and does what the command of the same purpose does."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import anyio

from kiln.commands import build, inspection
from kiln.commands.options import BuildOptions, Place, PlanOptions
from kiln.commands.plan import Forecast, forecast
from kiln.errors import first_leaf
from kiln.host.environment import Host
from kiln.receipt import Receipt, read
from kiln.report.inspection import Inspection
from kiln.stack.loaded import LoadedStack

P = ParamSpec("P")
T = TypeVar("T")
Options = TypeVar("Options")


def _with_keywords(
    kind: Callable[P, Options], **defaults: Any
) -> Callable[[Callable[[LoadedStack, Options], T]], Callable[Concatenate[LoadedStack, P], T]]:
    """Replaces a function's `options` by one keyword argument for each field of that class."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @wraps(function)
        def call(stack: LoadedStack, **keywords: Any) -> T:
            make: Callable[..., Options] = kind
            return function(stack, make(**defaults | keywords))

        own = inspect.signature(function)
        fields = inspect.signature(kind).parameters.values()
        keywords = [each.replace(default=defaults.get(each.name, each.default)) for each in fields]
        vars(call)["__signature__"] = own.replace(parameters=[own.parameters["stack"], *keywords])
        return call

    return decorate


def load_stack(
    stack: Place | None = None,
    source: Place = ".",
    *,
    variant: str | None = None,
    platform: str | None = None,
    use: Sequence[str] = (),
    python: str | None = None,
    build_args: Mapping[str, str] | None = None,
) -> LoadedStack:
    """Load one variant of a stack file or a shipped stack, by default the first of kiln.yaml."""
    host = Host(Path(source), None if stack is None else str(stack))
    return host.load_stack(variant, use, platform, python, build_args)


@_with_keywords(PlanOptions)
def plan_build(stack: LoadedStack, options: PlanOptions) -> Forecast:
    """List a build's steps, and why each would run. It needs no container engine."""
    return _run(lambda: forecast(Host(), stack, options))


@_with_keywords(BuildOptions, annotate=False)
def run_build(stack: LoadedStack, options: BuildOptions) -> Receipt:
    """Build the wheels and images, write the output folder, and return its receipt."""
    return _run(lambda: build.run_build(Host(), stack, options))


def inspect_binaries(
    path: Place, *, gpu: str | None = None, require_archs: str | None = None
) -> Inspection:
    """Read the GPU code and the ABI needs of a wheel, a library or a folder."""
    return inspection.inspect(Path(path), gpu, require_archs)


def read_receipt(path: Place) -> Receipt:
    """Read a receipt.json, or the one in a build's output folder."""
    return read(Path(path))


def _run(job: Callable[[], Awaitable[T]]) -> T:
    try:
        return anyio.run(job)
    except ExceptionGroup as group:
        raise first_leaf(group) from None
