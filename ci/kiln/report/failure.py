"""Finds, in the log of a failed step, the lines that say why."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

from kiln.errors import InputError, KilnError, ServiceError
from kiln.report.units import duration

# The most telling kind first. Within a kind the first match counts, as later ones follow from it.
_KINDS = [
    re.compile(pattern)
    for pattern in (
        r"\S:\d+(:\d+)?: (fatal )?error\b|\S\(\d+\): (catastrophic )?error\b"
        r"|^(\S+/)?(nvcc|ptxas|nvlink|clang\S*|gcc|g\+\+|cc1\w*|cc|c\+\+|ld\S*) ?(: )?(fatal|error)"
        r"|undefined reference to |^CMake Error",
        r"^E: |^ERROR: (?!failed to|target)|^[\w.]*(Error|Exception): ",
        r"^(error|kiln): |: not found$",
        r"^ERROR: ",
    )
]
_OUTAGE = re.compile(
    r"^E: Failed to fetch|Temporary failure (resolving|in name resolution)|NewConnectionError"
    r"|ReadTimeoutError|Could not resolve host|ProxyError|too many 5\d\d error"
    r"|failed to do request|Cannot connect to the Docker daemon|error reading from server: EOF"
    r"|^kiln: sccache could not open its cache"
)
_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f]")
_SHOWN_LINES = 4


def first_error(log: str) -> tuple[int, str]:
    """The likeliest cause's rank (lower is surer) and its lines, or else the log's end."""
    lines = _ESCAPES.sub("", log).splitlines()
    for rank, kind in enumerate(_KINDS):
        for index, line in enumerate(lines):
            if kind.search(line[:1000]):
                following = islice(lines, index, index + _SHOWN_LINES)
                return rank, "\n".join(f"    {each[:300]}" for each in following if each.strip())
    return len(_KINDS), "\n".join(f"    {each[:300]}" for each in lines[-_SHOWN_LINES:])


def explain(what: str, log: Path) -> KilnError:
    text = log.read_text(errors="replace") if log.exists() else ""
    rank, excerpt = first_error(text)
    if late := re.search(r"(?m)^kiln: timed out after (\d+) s$", text):
        return timed_out(what, int(late[1]), log)
    if "\nkiln: a compiler was killed for memory" in text:
        return KilnError(
            f"{what} was killed for memory, even with one job:\n{excerpt}",
            f"Give the builder more memory. The full log is {log}",
        )
    if rank > 0 and any(_OUTAGE.search(line) for line in text.splitlines()):
        if "\nnote: this step has no network" in text:
            return KilnError(
                f"{what} tried to use the network, which it does not have:\n{excerpt}",
                "Give it what it downloads as `inputs` or `python_packages`, or set network: true. "
                f"The full log is {log}",
            )
        return ServiceError(
            f"{what} could not reach a mirror, a cache, a registry or the engine:\n{excerpt}",
            f"Check with `kiln doctor`, then try again. The full log is {log}",
        )
    return KilnError(f"{what} failed:\n{excerpt}", f"The full log is {log}")


def timed_out(what: str, seconds: int, log: Path) -> KilnError:
    return KilnError(
        f"{what} did not end within its timeout of {duration(seconds)}",
        f"Raise its `timeout`, or see where it hangs. The full log is {log}",
    )


def of_several(failures: Mapping[str, KilnError], blocked: Sequence[str]) -> KilnError:
    """One error for a build that kept going. It has the failures' exit code if they share one."""
    lines = [f"{len(failures)} of the steps failed: {', '.join(failures)}\n"]
    lines += [f"[{name}] {error}\n" for name, error in failures.items()]
    lines += [f"These could not finish without them: {', '.join(blocked)}."] if blocked else []
    codes = {error.exit_code for error in failures.values()}
    kind = next((k for k in (InputError, ServiceError) if codes == {k.exit_code}), KilnError)
    several = kind("\n".join(lines), "All other steps are in the store, and will not run again.")
    several.step = next((error.step for error in failures.values() if error.step), None)
    return several
