"""Turns a failed container into an error, with the exit code that its cause calls for.

What kiln's own script found comes as a `StepFailure`. What other programs found, such as compilers,
apt, pip and the builder, is searched for in the log, which is never held in memory whole.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from kiln.errors import (
    InputError,
    KilnError,
    MissingRequirementsError,
    OfflineError,
    ServiceError,
    hints,
)
from kiln.files import write_text
from kiln.report.text import duration
from kiln.sources import declared

# Patterns of error lines, the most specific first. Of the lines that match one pattern the first
# counts, as later errors usually follow from it.
_ERRORS = [
    re.compile(pattern)
    for pattern in (
        r":\d+: (fatal )?error\b|\(\d+\): (catastrophic )?error\b|undefined reference to "
        r"|multiple definition of "
        r"|^(\S+/)?(nvcc|ptxas|nvlink|clang\S*|gcc|g\+\+|cc1\w*|cc|c\+\+|ld\S*) ?(: )?(fatal|error)"
        r"|^CMake Error|^error\[E\d+\]|^\S+:\d+:\d+: ERROR: ",
        r"^E: |^ERROR: (?!failed to|target)|^[\w.]*(Error|Exception): ",
        r"^(error|fatal): |^[\w.+-]+: (fatal )?error: |: not found$",
        r"^ERROR: ",
    )
]
# Lines that only repeat that a child process failed. The cause stands above the first of them.
_ECHO = re.compile(
    r"^ninja: build stopped|^g?make(\[\d+\])?: \*\*\* \[|^subprocess\.CalledProcessError: "
    r"|^RuntimeError: Error compiling objects"
    r"|^error: (command .* failed with exit|subprocess-exited-with-error)"
    r"|^ERROR:? (Backend subprocess exited|Failed building wheel)"
    r"|^ERROR: (.*: )?process .* did not complete"
)
# A quick filter: every line that matches a pattern above holds one of these.
_WORD = re.compile(
    r"rror|RROR|fatal|E: |Exception|not found|ined ref|\*\*\*|build stopped|Traceback"
    r"|ple defin"
)
_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f]")
# How many lines an excerpt has from its error on, and how many are kept from before it.
_AFTER, _BEFORE = 4, 10
# The rank of a step's own message, which is that of a plain "error:" line, and of no error at all.
_OWN_RANK, UNKNOWN = 2, len(_ERRORS)

_OUTAGE = re.compile(
    r"^E: Failed to fetch|Temporary failure (resolving|in name resolution)|NewConnectionError"
    r"|ReadTimeoutError|Could not resolve host|ProxyError|too many 5\d\d error|Failed to connect to"
    r"|urlopen error"
)
# What downloaders say in a container without a network: curl, wget, git, CMake, meson, and the
# libraries of Python, Rust, Go, Node and Java.
_NO_NETWORK = re.compile(
    _OUTAGE.pattern + r"(?! \[Errno 2\])|(Couldn't|unable to) resolve host|Network is unreachable"
    r"|Name or service not known|(Could not|Couldn't) connect to server|Each download failed"
    r"|on failed download|is the internet available|^requests\.exceptions\.ConnectionError"
    r"|failed to lookup address|dial (tcp|udp)|EAI_AGAIN|ENOTFOUND|UnknownHostException"
)
# A line that follows from a failed download, or that speaks of one.
_OF_A_DOWNLOAD = re.compile(
    r"(?i)download|fetch|clon(e|ing)|retriev|populate|ExternalProject|submodule|internet|network"
    r"|connect|urlopen|https?://|Could not find a version|No matching distribution"
    r"|^(tar|gzip|xz|bzip2|unzip): |^Traceback |above exception|^kiln[-:]|^FAILED: "
)
# A line that only says that a child process has failed.
_OF_A_CHILD = re.compile(
    r"(?i)(build|cmake|make|command|configur\w+|process|cargo|maturin)\b.*(fail|non-zero|exit)"
    r"|fail\w* to (build|run)"
)
# A compiler's message, or a line of source that it quotes.
_OF_A_COMPILER = re.compile(r"^\S+:\d+(:\d+)?: (fatal |error|warning|note)|^\s*\d+ +\|")
_URL = re.compile(r"""https?://[^\s'"<>]*[\w/]""")
# The folder in which CMake's FetchContent downloads a dependency.
_FETCH_CONTENT = re.compile(r"(?<=/fc-stamp/)[\w.+-]+|[\w.+-]+(?=-subbuild/|-populate')")
# A failed attempt that was retried. Only pip's last one, with no retries left, is an outage.
_RETRIED = re.compile(r"(?i)^\s*(warning|w|ign|err):(?!.*Retry\(total=0\b)")
# pip prints this both for a missing version and for an index that it could not reach.
_NO_VERSION = re.compile(r"ERROR: (Could not find a version|No matching distribution)")
# The builder's final error after it lost its engine or a registry.
_BUILDER_LOST = re.compile(
    r"(?m)^ERROR: (?!.*did not complete).*(failed to do request|Cannot connect to the Docker"
    r"|\bEOF\b|code = (Unavailable|Canceled)|connection (refused|reset)|closing transport"
    r"|failed to receive status|status[^\n]*: (5\d\d|429)\b|i/o timeout|connection attempts failed"
    r"|broken pipe|[Ss]erver disconnected|no active session)"
)
# What the build back ends for Rust say without a compiler, and cargo without its crates.
_NO_RUST = re.compile(
    r"can't find Rust compiler|Do you have cargo|cargo: (command )?not found"
    r"|failed to get `\S+` as a dependency of package"
)
# maturin asks for this package, which downloads Rust, when it finds no cargo.
_RUST_INSTALLER = "puccinialin"
_TAIL_BYTES = 1 << 16


class StepFailure(BaseModel, frozen=True):
    """Why docker/step.py gave up. A builder keeps it in a result file beside the step's log."""

    kind: Literal[
        # A command of the build exited with an error. Its output has the cause.
        "command_failed",
        "timeout",
        # A compiler was killed, even with one job.
        "out_of_memory",
        "sccache_unavailable",
        "missing_requirements",
        # The kernel cannot keep the build offline while sccache is online.
        "no_filter",
        "other",
    ]
    # The error as the script wrote it to the log.
    message: str
    # Whether the build ran without a network.
    offline: bool
    # The name of the whole log, in the step's cache mount.
    log: str = Field(pattern="^[0-9a-f]{32}$")
    # For "timeout", the limit.
    seconds: int = 0
    # For "missing_requirements", what the build back end asks for.
    requirements: tuple[str, ...] = ()

    @staticmethod
    def file_of(log: Path) -> Path:
        return log.with_suffix(".failure.json")

    @classmethod
    def save(cls, printed: bytes, log: Path) -> None:
        """Keep the JSON that a step printed, unless the builder cut it short."""
        with suppress(ValidationError):
            write_text(cls.file_of(log), cls.model_validate_json(printed).model_dump_json())

    @classmethod
    def read(cls, log: Path) -> "StepFailure | None":
        """None if no step reported a failure, as when a layer or the builder itself failed."""
        file = cls.file_of(log)
        return cls.model_validate_json(file.read_bytes()) if file.exists() else None


@dataclass(frozen=True)
class Excerpt:
    """The lines of a log that most likely show why it failed."""

    # The index of the pattern in _ERRORS. UNKNOWN is for the last lines before the failure.
    rank: int
    lines: list[str]
    # The lines above the error.
    before: list[str]

    def __str__(self) -> str:
        return "\n".join(f"    {line[:300]}" for line in self.lines)


def explain(what: str, log: Path) -> KilnError:
    """The error for a failed container. `what` names it, as in 'step "torch"'."""
    failure = StepFailure.read(log)
    if failure and failure.kind == "timeout":
        return timed_out(what, failure.seconds, log)
    log.touch()
    found = find_excerpt(_lines_of(log), failure)
    with log.open("rb") as raw:
        raw.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        tail = raw.read().decode(errors="replace")
    where = hints().full_log(log)
    kind, requirements = (failure.kind, failure.requirements) if failure else (None, ())
    if kind == "out_of_memory":
        return KilnError(
            f"{what} was killed for memory, even with one job:\n{found}",
            f"Give the builder more memory. {where}",
        )
    if full := re.search(r"(?im)^.*no space left on device.*", f"{found}\n{tail[-2000:]}"):
        return KilnError(
            f"{what} ran out of disk space:\n    {full[0].strip()[:300]}",
            hints().free_disk(log.parent),
        )
    if "Cache export is not supported for the docker driver" in tail:
        return InputError(
            "--layer-cache cannot be written from Docker's classic image store",
            "Give Docker the containerd image store, name a BuildKit builder with --builder "
            "bake:NAME, or leave out the layer cache.",
        )
    if kind == "sccache_unavailable":
        return ServiceError(
            f"{what} failed, as sccache could not open its cache:\n{found}",
            f"Check the bucket of --sccache, and renew the credentials. {where}",
        )
    is_offline = bool(failure and failure.offline)
    if is_offline and (_NO_RUST.search(tail) or any(_RUST_INSTALLER in r for r in requirements)):
        return KilnError(
            f"{what} compiles Rust, and lacks cargo or its crates:\n{found}",
            "Add both to it, with the path of its manifest:\n    conda_environments: {rust: rust}\n"
            f"    crates: Cargo.toml\n  {where}",
        )
    if kind == "missing_requirements":
        return _missing_requirements(what, requirements)
    if is_offline and (download := _failed_download(_lines_of(log))):
        return _offline_error(what, download, where)
    # A step that reported its failure did not lose its builder.
    lost = None if failure else _BUILDER_LOST.search(tail[-2000:])
    if is_offline or not (lost or _is_outage(found)):
        return KilnError(f"{what} failed:\n{found}", where)
    shown = f"    {lost.string[lost.start() :].splitlines()[0][:300]}" if lost else found
    return ServiceError(
        f"{what} could not reach a mirror, a cache, a registry or the engine:\n{shown}",
        f"{hints().check_network()} {where}",
    )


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


def first_error(log: str) -> tuple[int, str]:
    """The rank (lower is surer) and the lines of the likeliest cause, or else the log's end."""
    found = find_excerpt(log.splitlines())
    return found.rank, str(found)


def find_excerpt(log: Iterable[str], failure: StepFailure | None = None) -> Excerpt:
    """Read a log once. The message of `failure` competes with the errors of other programs."""
    best: Excerpt | None = None
    recent = deque[str](maxlen=_BEFORE)
    # The lines above the first echo, or above the traceback that ends in it.
    leading: list[str] | None = None
    above_traceback: list[str] = []
    own = failure and failure.message.partition("\n")[0].rstrip()
    is_own_an_echo = bool(failure and failure.kind == "command_failed")
    due = 0
    for raw in log:
        if best and due:
            best.lines.extend(_clean([raw]))
            # Cargo's errors are chains, with the cause at the end.
            is_chained = raw.rstrip().endswith("Caused by:") and len(best.lines) < _BEFORE
            due = _AFTER - 1 if is_chained else due - 1
        elif best and best.rank == 0:
            break
        if (is_own := raw.rstrip() == own) or _WORD.search(raw):
            line = _plain(raw).strip()
            if line.startswith("Traceback ("):
                above_traceback = _clean(recent)
            elif is_own_an_echo if is_own else _ECHO.search(line):
                if leading is None:
                    is_traceback = line.startswith("subprocess.")
                    leading = [*(above_traceback if is_traceback else _clean(recent)), line]
            elif (rank := _rank(line, is_own)) < (best.rank if best else UNKNOWN):
                best, due = Excerpt(rank, [line], _clean(recent)), _AFTER - 1
        recent.append(raw)
    return best or Excerpt(UNKNOWN, leading or _clean(recent), [])


def _lines_of(log: Path) -> Iterator[str]:
    with log.open(encoding="utf-8", errors="replace") as stream:
        yield from iter(partial(stream.readline, _TAIL_BYTES), "")


def _failed_download(log: Iterable[str]) -> Excerpt | None:
    """The download that ended a build. One does not count if the build went on after it."""
    found: Excerpt | None = None
    # In a CMake error that may be about something else: the download that had failed before it.
    doubted: Excerpt | None = None
    recent, about = deque[str](maxlen=_AFTER), deque[str](maxlen=_BEFORE)
    is_final = in_cmake_error = has_compile_error = is_chained = False
    for line in filter(None, map(_plain, log)):
        is_indented, text = line[0].isspace(), line.strip()
        rank = _rank(text, is_own=False) if _WORD.search(text) else UNKNOWN
        in_cmake_error = text.startswith("CMake Error") or (in_cmake_error and is_indented)
        is_quoted = bool(_OF_A_COMPILER.search(line))
        is_related = not is_quoted and bool(_OF_A_DOWNLOAD.search(text))
        is_echo = found and (_ECHO.search(text) or (not is_quoted and _OF_A_CHILD.search(text)))
        doubted = doubted if in_cmake_error else None
        if text.startswith("CMake Error"):
            recent.clear()
        recent.append(line)
        if is_related:
            about.append(line)
        if not is_quoted and _NO_NETWORK.search(text) and not _RETRIED.match(text):
            # Python may print a script's remark long after the compiler's error that followed it.
            if (rank < UNKNOWN or in_cmake_error or not has_compile_error) and not is_final:
                found, is_final = Excerpt(rank, [*recent], [*about]), in_cmake_error
        elif is_related and in_cmake_error:
            found = found or doubted
            is_final = bool(found)
            if found and _URL.search(text) and not any(map(_URL.search, found.lines)):
                found.lines.append(line)
        elif is_related or is_echo or (is_chained and not is_indented):
            is_final |= bool(found and _ECHO.search(text))
            is_chained = "was the direct cause" in text or (is_chained and rank == UNKNOWN)
        elif rank == 0 or not (is_indented or (is_final and rank == UNKNOWN)):
            doubted, found, is_final = found if in_cmake_error else None, None, False
            has_compile_error |= rank == 0
    return found


def _offline_error(what: str, download: Excerpt, where: str) -> OfflineError:
    addresses = [line for line in (*download.before, *download.lines) if _URL.search(line)]
    lines = dict.fromkeys(line.strip() for line in (*download.lines, *addresses[-1:]))
    advice = "Give it what it downloads as `inputs` or `python_packages`, or set network: true. "
    if names := _FETCH_CONTENT.findall("\n".join(download.before)):
        name, variable = names[-1].upper(), re.sub(r"\W", "_", names[-1].upper())
        advice += (
            "CMake's FetchContent takes an input, from a `url` or from `git`, like this:\n"
            f"    inputs: {{{variable}: {{source: {{url: ADDRESS}}}}}}\n"
            f"    env: {{CMAKE_ARGS: -DFETCHCONTENT_SOURCE_DIR_{name}=/build/inputs/{variable}}}"
            "\n  "
        )
    shown = Excerpt(download.rank, [*lines], [])
    return OfflineError(
        f"{what} tried to use the network, which it does not have:\n{shown}", advice + where
    )


def _plain(line: str) -> str:
    """A line without its terminal escapes."""
    return _ESCAPES.sub("", line[:2000]).rstrip()


def _rank(line: str, is_own: bool) -> int:
    rank = next((rank for rank, error in enumerate(_ERRORS) if error.search(line)), UNKNOWN)
    return min(rank, _OWN_RANK) if is_own else rank


def _clean(lines: Iterable[str]) -> list[str]:
    return [line for line in map(_plain, lines) if line and not line.startswith("kiln-")]


def _missing_requirements(what: str, requirements: Sequence[str]) -> KilnError:
    error = MissingRequirementsError(
        f"{what} failed, as the project asks for {', '.join(requirements)}",
        "Add that to python_packages. Or build once without --locked, --release and --keep-going, "
        "which locks it, and commit the lock.",
    )
    with suppress(ValueError):
        asked = sorted({*map(declared.normal, requirements)})
        error.requirements = tuple(text for text in asked if declared.DIRECT not in text)
    return error


def _is_outage(found: Excerpt) -> bool:
    """Whether the error is a network outage. One that the build recovered from does not count."""
    lines = found.lines + (found.before[-3:] if _NO_VERSION.match("".join(found.lines)) else [])
    return found.rank > 0 and any(_OUTAGE.search(x) and not _RETRIED.match(x) for x in lines)
