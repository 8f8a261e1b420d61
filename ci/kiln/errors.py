"""Every error that kiln reports. Each has an exit code, a cause and a next step."""

import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

from kiln.masking import hide_login

# The flags that decide which stack a command loads, and how.
_LOADING = ("--source", "--stack", "--use", "--build-arg")


class KilnError(Exception):
    """A build or a check failed."""

    exit_code = 1
    # The step whose container failed, if one did.
    step: str | None = None

    def __init__(self, cause: str, next_step: str) -> None:
        # Both can quote an address, or what a program printed.
        self.cause = hide_login(cause)
        self.next_step = hide_login(next_step)
        super().__init__(self.cause, self.next_step)

    def __str__(self) -> str:
        return hide_login(f"{self.cause}\n  {self.next_step}")


class NoGpuCodeError(KilnError):
    """A step of a GPU variant built for the CPU alone."""


class OfflineError(KilnError):
    """A step without a network tried to download something."""


class MissingRequirementsError(KilnError):
    """A project's build back end asks for Python packages that its step lacks."""

    requirements: tuple[str, ...] = ()


class DependenciesError(MissingRequirementsError):
    """The engine's wheel requires Python packages that the image may lack."""


class InputError(KilnError):
    """A stack, a lock or an argument is wrong."""

    exit_code = 2

    @classmethod
    def of_value(cls, where: str, error: ValueError) -> "InputError":
        """From a parser's error, whose last line is the next step."""
        cause, _, next_step = str(error).rpartition("\n")
        return cls(f"{where}: {cause}", next_step)


class ServiceError(KilnError):
    """An engine, a registry or a mirror failed, and a retry may help."""

    exit_code = 75


class Hints:
    """The parts of a message that differ between front ends, as the `kiln` command words them.

    Code that a Dagger function can reach takes these from `hints()`, and never writes them out.
    The Dagger module has a subclass. A sentence that can be empty starts with its own separator.
    """

    def __init__(self, given: Mapping[str, Sequence[str]] | None = None) -> None:
        """`given` has the values of the running command's flags, which a suggestion repeats."""
        self._given = given or {}

    def _command(self, words: Sequence[str], *flags: str) -> str:
        given = (w for flag in flags for value in self._given.get(flag, ()) for w in (flag, value))
        return shlex.join(["kiln", *words, *given])

    def lock(self, *update: str) -> str:
        """The command that adds missing pins to the lock, and moves those of these names."""
        words = [word for name in update for word in ("--update", name)]
        return self._command(["lock", *words], *_LOADING)

    def init(self, backends: Sequence[str] = (), *options: str) -> str:
        """The command that writes a stack."""
        return self._command(["init", *backends, *options], "--source")

    def stage(self, variant: str, platform: str, commit: str) -> str:
        """The command that stages one platform, in a checkout of `commit`."""
        words = ["build", variant, "--platform", platform, "--stage"]
        return self._command(words, *_LOADING, "--staging")

    def manifest(self, variant: str, commit: str) -> str:
        words = ["manifest", variant, "--commit", commit]
        return self._command(words, "--source", "--stack", "--staging")

    def inspect(self, step: str) -> str:
        """The command that lists the libraries which a step's refused wheel needs."""
        return "kiln inspect --json"

    def option(self, flag: str) -> str:
        """An option of the command line, as this front end takes it."""
        return flag

    def untagged(self, subject: str, version: str) -> tuple[str, str]:
        """The cause and the next step, when no git tag is known for a release's commit."""
        return (
            f"a release needs a git tag, and {subject} has none",
            f"Tag it v{version} and fetch the tags, or pass --tag where there is no checkout.",
        )

    def pass_checkout(self, name: str) -> str:
        """Says how to give `reproduce` one of a receipt's checkouts."""
        return f"Pass --source {name}=DIR, with a clone or a copy of it."

    def other_kiln(self) -> str:
        """Says how to reproduce a build with the kiln that made it."""
        return (
            "To run that one, give `kiln reproduce` a checkout or git address of kiln: "
            "--kiln SOURCE."
        )

    def repair_store(self) -> str:
        return "Remove it with: kiln store verify --repair"

    def check_network(self) -> str:
        """Says what to check when a container cannot reach a service."""
        return "Check with `kiln doctor`, then try again."

    def free_disk(self, logs: Path) -> str:
        return f"Free the builder's disk, as with `docker buildx prune`, or the one of {logs}."

    def pass_secret(self, name: str) -> str:
        return f"Pass --secret {name}."

    def full_log(self, log: Path) -> str:
        return f"The full log is {log}"

    def refused_output(self, folder: Path) -> str:
        """Says where to find the wheel or image that a check refused."""
        return f"What was refused is in {folder}"

    def force(self, step: str) -> str:
        """Says how to compile a step again, when its stored output was refused."""
        return f"\n  An earlier build made it. --force {step} compiles it again."

    def bootstrap(self) -> str:
        """Says how to get a base image when no registry can be reached."""
        return " Where no image can be pulled, `kiln host up` bootstraps Debian's."

    def report_page(self, page: Path) -> str:
        """Says where a failed build's HTML report is."""
        return f"The report is {page}"

    def pass_gpus(self) -> str:
        return "Pass --gpus all."

    def without_gpus(self) -> str:
        """Ends the reason why a test area that needs a GPU does not run."""
        return ", and --gpus was not given"

    def path(self, path: Path) -> str:
        """A path as the user would type it."""
        relative = os.path.relpath(path)
        return str(path) if relative.startswith("..") else relative


# A process serves one front end, and its threads raise errors too.
_hints = [Hints()]


def hints() -> Hints:
    """The wording of the front end that is running."""
    return _hints[-1]


@contextmanager
def using_hints(wording: Hints) -> Iterator[None]:
    _hints.append(wording)
    try:
        yield
    finally:
        _hints.pop()


def choices(wrong: str, valid: Iterable[str]) -> str:
    """The next step after a mistyped name: the nearest valid one, or else all of them."""
    names = sorted(valid)
    if nearest := get_close_matches(wrong, names, n=1):
        return f'Did you mean "{nearest[0]}"?'
    return f"Choose from: {', '.join(names)}." if names else "There is none to choose from."


def first_leaf(error: BaseException) -> BaseException:
    """The first plain exception inside the groups that concurrent tasks raise."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
