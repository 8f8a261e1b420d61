"""Turns the log of a failed step into an error, with the exit code that its cause calls for."""

import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kiln.errors import (
    InputError,
    KilnError,
    MissingRequirementsError,
    OfflineError,
    ServiceError,
    hints,
)
from kiln.report.text import duration
from kiln.sources import declared

# MERGED: (excerpt) Finds the lines of a log that say why a step failed. It reads a log of any
# MERGED: size once.

# The most telling kind first. Within a kind the first match counts, as later ones follow from it.
_KINDS = [
    re.compile(pattern)
    for pattern in (
        r":\d+: (fatal )?error\b|\(\d+\): (catastrophic )?error\b|undefined reference to "
        r"|multiple definition of "
        r"|^(\S+/)?(nvcc|ptxas|nvlink|clang\S*|gcc|g\+\+|cc1\w*|cc|c\+\+|ld\S*) ?(: )?(fatal|error)"
        r"|^CMake Error|^error\[E\d+\]|^\S+:\d+:\d+: ERROR: ",
        r"^E: |^ERROR: (?!failed to|target)|^[\w.]*(Error|Exception): ",
        r"^(error|fatal|kiln): |^[\w.+-]+: (fatal )?error: |: not found$",
        r"^ERROR: ",
    )
]
# These only say that something else failed, so the cause stands above the first of them.
_ECHO = re.compile(
    r"^ninja: build stopped|^g?make(\[\d+\])?: \*\*\* \[|^subprocess\.CalledProcessError: "
    r"|^kiln: \S+ ended with exit code|^RuntimeError: Error compiling objects"
    r"|^error: (command .* failed with exit|subprocess-exited-with-error)"
    r"|^ERROR:? (Backend subprocess exited|Failed building wheel)"
    r"|^ERROR: (.*: )?process .* did not complete"
)
# What every line of the patterns above holds. Most lines have none of it, and are passed quickly.
_WORD = re.compile(
    r"rror|RROR|fatal|E: |kiln: |Exception|not found|ined ref|\*\*\*|build stopped|Traceback"
    r"|ple defin"
)
_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f]")
_AFTER, _BEFORE = 4, 10

UNKNOWN = len(_KINDS)


@dataclass(frozen=True)
class Excerpt:
    # The kind of error, lower for surer. UNKNOWN is for the last lines before the failure.
    rank: int
    lines: list[str]
    # The lines above an error.
    before: list[str]

    def __str__(self) -> str:
        return "\n".join(f"    {line[:300]}" for line in self.lines)


def find_excerpt(log: Iterable[str]) -> Excerpt:
    best: Excerpt | None = None
    recent = deque[str](maxlen=_BEFORE)
    # The lines above the first echo, or above the traceback that ends in it.
    leading: list[str] | None = None
    above_traceback: list[str] = []
    due = 0
    for raw in log:
        if best and due:
            best.lines.extend(_clean([raw]))
            # Cargo's errors are chains, with the cause at the end.
            is_chained = raw.rstrip().endswith("Caused by:") and len(best.lines) < _BEFORE
            due = _AFTER - 1 if is_chained else due - 1
        elif best and best.rank == 0:
            break
        if _WORD.search(raw):
            line = plain(raw).strip()
            if line.startswith("Traceback ("):
                above_traceback = _clean(recent)
            elif _ECHO.search(line):
                if leading is None:
                    is_traceback = line.startswith("subprocess.")
                    leading = [*(above_traceback if is_traceback else _clean(recent)), line]
            else:
                for rank, kind in enumerate(_KINDS[: best.rank if best else None]):
                    if kind.search(line):
                        best, due = Excerpt(rank, [line], _clean(recent)), _AFTER - 1
                        break
        recent.append(raw)
    return best or Excerpt(UNKNOWN, leading or _clean(recent), [])


def plain(line: str) -> str:
    return _ESCAPES.sub("", line[:2000]).rstrip()


def _clean(lines: Iterable[str]) -> list[str]:
    return [line for line in map(plain, lines) if line and not line.startswith("kiln-")]


# MERGED: (failure)

_OUTAGE = re.compile(
    r"^E: Failed to fetch|Temporary failure (resolving|in name resolution)|NewConnectionError"
    r"|ReadTimeoutError|Could not resolve host|ProxyError|too many 5\d\d error|Failed to connect to"
    r"|urlopen error"
)
_DOWNLOAD = re.compile(r"(?m)^(urllib\.error\.URLError|requests\.exceptions\.ConnectionError): ")
# A try that another follows. Only pip's last one, which has no retries left, is an outage.
_RETRIED = re.compile(r"(?i)^\s*(warning|w|ign|err):(?!.*Retry\(total=0\b)")
# What pip says when it could not reach the index, too.
_NO_VERSION = re.compile(r"ERROR: (Could not find a version|No matching distribution)")
# The builder's own last words, when it or its registry went away.
_BUILDER_LOST = re.compile(
    r"(?m)^ERROR: (?!.*did not complete).*(failed to do request|Cannot connect to the Docker"
    r"|\bEOF\b|code = (Unavailable|Canceled)|connection (refused|reset)|closing transport"
    r"|failed to receive status|status[^\n]*: (5\d\d|429)\b|i/o timeout|connection attempts failed"
    r"|broken pipe|[Ss]erver disconnected|no active session)"
)
# What the build back ends for Rust say without a compiler, and cargo without its crates.
_NO_RUST = re.compile(
    r"asks for .*puccinialin|can't find Rust compiler|Do you have cargo|cargo: (command )?not found"
    r"|failed to get `\S+` as a dependency of package"
)
_TAIL_BYTES = 1 << 16


def first_error(log: str) -> tuple[int, str]:
    """The likeliest cause's rank (lower is surer) and its lines, or else the log's end."""
    found = find_excerpt(log.splitlines())
    return found.rank, str(found)


def explain(what: str, log: Path) -> KilnError:
    log.touch()
    with log.open(encoding="utf-8", errors="replace") as stream:
        found = find_excerpt(iter(partial(stream.readline, _TAIL_BYTES), ""))
    with log.open("rb") as raw:
        raw.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        tail = raw.read().decode(errors="replace")
    where = hints().full_log(log)
    if late := re.search(r"(?m)^kiln: timed out after (\d+) s$", tail):
        return timed_out(what, int(late[1]), log)
    if "\nkiln: a compiler was killed for memory" in tail:
        return KilnError(
            f"{what} was killed for memory, even with one job:\n{found}",
            f"Give the builder more memory. {where}",
        )
    if full := re.search(r"(?im)^.*no space left on device.*", f"{found}\n{tail[-2000:]}"):
        return KilnError(
            f"{what} ran out of disk space:\n    {full[0].strip()[:300]}",
            f"Free the builder's disk, as with `docker buildx prune`, or the one of {log.parent}.",
        )
    if "Cache export is not supported for the docker driver" in tail:
        return InputError(
            "--layer-cache cannot be written from Docker's classic image store",
            "Give Docker the containerd image store, name a BuildKit builder with --builder "
            "bake:NAME, or leave out the layer cache.",
        )
    if "\nkiln: sccache could not open its cache" in tail:
        return ServiceError(
            f"{what} failed, as sccache could not open its cache:\n{found}",
            f"Check the bucket of --sccache, and renew the credentials. {where}",
        )
    is_offline = "\nnote: this step has no network" in tail
    if is_offline and _NO_RUST.search(tail):
        return KilnError(
            f"{what} compiles Rust, and lacks cargo or its crates:\n{found}",
            "Add both to it, with the path of its manifest:\n    conda_environments: {rust: rust}\n"
            f"    crates: Cargo.toml\n  {where}",
        )
    if asked := re.search(r"(?m)^kiln: the project asks for (.*): add that to python_pack", tail):
        return _missing(what, asked[1])
    # A step that said how it failed was not cut off.
    lost = None if re.search("(?m)^kiln: ", tail) else _BUILDER_LOST.search(tail[-2000:])
    # Python reports a failed download as a chain of errors, and only the last one says so.
    ends_in_download = is_offline and _DOWNLOAD.search(tail[-2000:])
    if not (lost or ends_in_download or _is_outage(found)):
        return KilnError(f"{what} failed:\n{found}", where)
    if is_offline:
        return OfflineError(
            f"{what} tried to use the network, which it does not have:\n{found}",
            "Give it what it downloads as `inputs` or `python_packages`, or set network: true. "
            + where,
        )
    shown = f"    {lost.string[lost.start() :].splitlines()[0][:300]}" if lost else found
    return ServiceError(
        f"{what} could not reach a mirror, a cache, a registry or the engine:\n{shown}",
        f"Check with `kiln doctor`, then try again. {where}",
    )


def _missing(what: str, listed: str) -> KilnError:
    error = MissingRequirementsError(
        f"{what} failed, as the project asks for {listed}",
        "Add that to python_packages. Or build once without --locked, --release and --keep-going, "
        "which locks it, and commit the lock.",
    )
    with suppress(InputError):
        lines = listed.replace(", ", "\n")
        asked = declared.requirements(lambda _: lines, "its answer", what)
        error.requirements = tuple(text for text in asked if declared.DIRECT not in text)
    return error


def _is_outage(found: Excerpt) -> bool:
    """Only the error itself counts, and not a fault that the build got over before it."""
    lines = found.lines + (found.before[-3:] if _NO_VERSION.match("".join(found.lines)) else [])
    return found.rank > 0 and any(_OUTAGE.search(x) and not _RETRIED.match(x) for x in lines)


def timed_out(what: str, seconds: int, log: Path) -> KilnError:
    return KilnError(
        f"{what} did not end within its timeout of {duration(seconds)}",
        f"Raise its `timeout`, or see where it hangs. {hints().full_log(log)}",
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
