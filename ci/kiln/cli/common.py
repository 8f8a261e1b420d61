"""What the commands share: how options become flags, and how a command runs async code."""

import inspect
import json
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from functools import wraps
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, get_args, get_origin

import typer

from kiln.commands import options
from kiln.commands.options import Option, option_of
from kiln.errors import Hints, InputError, KilnError, using_hints
from kiln.host.environment import Host

if TYPE_CHECKING:
    from kiln.stack.loaded import LoadedStack

T = TypeVar("T")

RESUME = "Run the same command again to finish."
_SECONDS_TO_STOP = 8
_COMPLETIONS = {"builder": lambda: ["dagger", "bake"]}


def _variants(context: typer.Context) -> list[str]:
    """The stack's variants, for the shell's completion, which must never fail."""
    from kiln.stack.load import load

    with suppress(KilnError, OSError):
        given = context.params
        return list(load(given.get("stack"), Path(given.get("source") or ".")).stack.variants)
    return []


Variant = Annotated[
    str,
    typer.Argument(
        help="A variant of the stack, such as rocm, cuda or cpu.", autocompletion=_variants
    ),
]
OnlyVariant = Annotated[
    str | None,
    typer.Argument(
        help="The variant to use.  [default: the stack's default variant, or its only one]",
        autocompletion=_variants,
    ),
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Say what would change, and change nothing.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]


@dataclass(frozen=True)
class Project:
    """The options that say which project a command is for."""

    stack: options.Stack = None
    source: options.Source = Path()

    def host(self, work: Path | None = None) -> Host:
        return Host(self.source, self.stack, check_types=False, work=work)


@dataclass(frozen=True)
class Selection(Project):
    """The options that say how a variant of the stack is loaded."""

    use: options.Use = ()
    platform: options.Platform = None
    python: options.Python = None
    build_args: options.BuildArgs = field(default_factory=dict)

    def load(self, variant: str | None) -> "LoadedStack":
        return self.host().load_stack(
            variant, self.use, self.platform, self.python, self.build_args
        )


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the signature from which Typer makes its flags.

    A parameter with an `Option` gets the flag that this declares. A parameter whose type is a
    dataclass gets a flag for each field or, as `Annotated[Class, "a b"]`, for the fields a and b.
    """
    flat: list[Parameter] = []
    groups: dict[str, tuple[type, list[str]]] = {}
    for name, own in inspect.signature(command).parameters.items():
        is_annotated = get_origin(own.annotation) is Annotated
        kind, only = get_args(own.annotation)[:2] if is_annotated else (own.annotation, "")
        if isinstance(kind, type) and is_dataclass(kind):
            chosen = [each for each in fields(kind) if not only or each.name in only.split()]
            groups[name] = kind, [each.name for each in chosen]
            flat += [_flag(each.name, each.type, each.default) for each in chosen]
        else:
            flat.append(_flag(name, own.annotation, own.default))

    @wraps(command)
    def call(**given: Any) -> None:
        wording = Hints(_repeated(given))
        for name, (kind, names) in groups.items():
            # An option that is left out keeps its field's default.
            values = {each: value for each in names if (value := given.pop(each)) is not None}
            given[name] = kind(**{n: _READERS.get(n, _same)(value) for n, value in values.items()})
        with using_hints(wording):
            command(**given)

    vars(call)["__signature__"] = inspect.Signature(flat)
    call.__annotations__ = {each.name: each.annotation for each in flat}
    return call


def _repeated(given: Mapping[str, Any]) -> dict[str, list[str]]:
    """The values of the flags that a suggested command needs, to mean the same project."""
    found = {"--use": given.get("use"), "--build-arg": given.get("build_args")}
    for name in ("source", "stack", "staging"):
        # The --source of `reproduce` is a list of checkouts, and no project.
        if isinstance(value := given.get(name), str | Path) and value != Path():
            found[f"--{name}"] = [str(value)]
    return {flag: list(values) for flag, values in found.items() if values}


def read_secrets(arguments: Sequence[str]) -> dict[str, str]:
    return dict(map(_read_secret, arguments))


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def show(outcome: Any, as_json: bool) -> None:
    """Print a dataclass, as JSON or in its own words."""
    print(json.dumps(asdict(outcome), indent=2) + "\n" if as_json else outcome, end="")


def run(
    job: Callable[[], Awaitable[T]],
    if_stopped: str = "Finished steps are in the store, and no output was written.",
) -> T:
    """Run a job. Ctrl-C and SIGTERM cancel it, and kiln exits once it has cleaned up."""
    import anyio
    import anyio.abc

    received: list[int] = []

    def leave() -> None:
        """Exits although a thread cannot be cancelled. The work folder's watcher cleans up."""
        show_cursor = "\x1b[?25h\n" if sys.stderr.isatty() else ""
        say(f"{show_cursor}Interrupted. {if_stopped}")
        os._exit(128 + received[0])

    deadline = threading.Timer(_SECONDS_TO_STOP, leave)

    async def watch(scope: anyio.CancelScope, *, task_status: anyio.abc.TaskStatus[None]) -> None:
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            task_status.started()
            async for number in signals:
                received.append(number)
                scope.cancel()
                if len(received) == 1:
                    deadline.start()

    async def supervised() -> list[T]:
        outcome = []
        async with anyio.create_task_group() as tasks:
            with anyio.CancelScope() as scope:
                await tasks.start(watch, scope)
                outcome.append(await job())
            tasks.cancel_scope.cancel()
        return outcome

    try:
        outcome = anyio.run(supervised)
    except Exception:
        # A terminal interrupts the builder's process too, which then looks like a failed step.
        if not received:
            raise
        outcome = []
    finally:
        deadline.cancel()
    if not outcome:
        say(f"Interrupted. {if_stopped}")
        raise typer.Exit(128 + received[0])
    return outcome[0]


def _flag(name: str, annotation: Any, default: Any) -> Parameter:
    if option := option_of(annotation):
        kind = get_args(annotation)[0]
        if option.repeated:
            kind, default = list[str] | None, None
        elif name in _READERS or kind not in (bool, int, int | None, Path):
            kind = str | None
        annotation = Annotated[kind, _typer_option(name, option, default)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _typer_option(name: str, option: Option, default: Any) -> Any:
    flag = option.flag or f"--{name.replace('_', '-')}"
    return typer.Option(
        f"{flag}/--no-{flag[2:]}" if default is True else flag,
        metavar=option.metavar,
        envvar=option.variable,
        min=option.minimum,
        autocompletion=_COMPLETIONS.get(name),
        help=option.help + (f"  [default: {option.otherwise}]" if option.otherwise else ""),
    )


def _same(value: T) -> T:
    return value


def _read_secret(argument: str) -> tuple[str, str]:
    name, from_file, file = argument.partition("=")
    # The argument is never quoted back: by mistake, it may hold the value itself.
    try:
        return name, Path(file).read_text().removesuffix("\n") if from_file else os.environ[name]
    except (KeyError, OSError, UnicodeDecodeError):
        problem = "its file cannot be read as text" if from_file else "no such variable is set"
        raise InputError(
            f"--secret {name}: {problem}",
            "Write --secret NAME to pass a variable, or --secret NAME=FILE to pass a file.",
        ) from None


def _read_args(texts: Sequence[str]) -> dict[str, str]:
    from kiln.stack.arguments import parse

    return parse(texts, os.environ)


def _read_steps(text: str) -> list[str] | None:
    return None if text == "all" else [] if text == "none" else text.replace(",", " ").split()


def _read_size(text: str) -> int | None:
    from pydantic import TypeAdapter, ValidationError

    from kiln.stack.fields import Memory

    try:
        return int(TypeAdapter(Memory).validate_python(text)) if text else None
    except ValidationError:
        raise InputError(
            f"--memory {text} is not an amount of memory", "Write it as 64GiB."
        ) from None


# For the options whose text on the command line is not yet their value.
_READERS: dict[str, Callable[[Any], Any]] = {
    "build_args": _read_args,
    "secrets": read_secrets,
    "wheels": _read_steps,
    "memory": _read_size,
}
