"""Every error that kiln reports. Each has an exit code, a cause and a next step."""

from collections.abc import Iterable
from difflib import get_close_matches

from kiln.masking import hide_login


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
