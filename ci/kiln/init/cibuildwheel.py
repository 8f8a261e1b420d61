"""Translates a project's [tool.cibuildwheel] into keys of a stack, and lists what has none.

The options are read as cibuildwheel reads them for Linux on x86-64: the table itself, then its
`linux` table, and then each of the `overrides` that selects the Python.
"""

import posixpath
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from kiln.errors import InputError
from kiln.init.survey import Survey, debian_packages
from kiln.plan.steps import WORKSPACE
from kiln.sources import declared

# Where a step's container has the source.
_SOURCE = "/build/src"
_IMAGE = "manylinux-x86_64-image"
# The glibc that the manylinux toolchains build for, and that of each of the older images.
_GLIBC = 28
_NAMED_IMAGES = {"manylinux1": 5, "manylinux2010": 12, "manylinux2014": 17}
_COMMANDS = ("before-all", "before-build", "before-test", "test-command", "repair-wheel-command")
_READ = {
    *(*_COMMANDS, _IMAGE, "build", "skip", "archs", "environment", "config-settings"),
    *(f"test-{name}" for name in ("requires", "extras", "groups", "sources", "environment")),
    *("linux", "overrides", "select", "inherit"),
}
# A build's identifier, and the kind of wheel that kiln cannot make if cibuildwheel selects it.
_OTHER_BUILDS = {
    **{f"cp3{minor}-manylinux_x86_64": f"Python 3.{minor}" for minor in (9, 10, 15)},
    "cp314t-manylinux_x86_64": "free-threaded Python",
    "cp313-musllinux_x86_64": "musl",
}
_PIP = re.compile(r"(?:(?:uv|python[\d.]* -m) )?pip[\d.]* install ")
_SYSTEM = re.compile(r"(?:sudo )?(yum|dnf|microdnf|apt|apt-get|apk)\b")
# A command that installs Rust, which the stack takes from conda-forge.
_RUSTUP = re.compile(r"rustup|\.cargo/env")
# A step's source is whole and has no .git, and its compiler cache is kiln's.
_NEEDLESS = re.compile(r"(git (config|submodule|clean|fetch)|s?ccache) [^|&;\n]*$")
_DOWNLOADS = re.compile(
    r"\b(curl|wget|git (clone|submodule)|conan|vcpkg|npm ci|uv sync"
    r"|(pip[\d.]*|pipx|apt|apt-get|npm|cargo|go|conda|mamba) (-\S+ )*install)\b"
)
_NEEDS_RPM = re.compile(r"\b(yum|dnf)\b.* install\b|/opt/(rh|python)/")
# The RPMs for which a toolchain needs nothing more.
_NEEDLESS_RPM = re.compile(
    r"cmake3?|epel-release|gcc(-c\+\+)?|git|make|ninja-build|python3-devel|which"
)


@dataclass
class Commands:
    """What runs around a build or its tests. What a command only installed is a key instead."""

    packages: list[str] = field(default_factory=list)
    python_packages: list[str] = field(default_factory=list)
    requirements: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    # Shell commands that set the variables which `env` cannot hold, and then all others.
    lines: list[str] = field(default_factory=list)
    # The text of the commands and scripts that were left out.
    dropped: str = ""


@dataclass
class Build(Commands):
    # Each is a word for a shell, such as -Ccmake.define.X=ON.
    config_settings: list[str] = field(default_factory=list)
    external_libraries: list[str] = field(default_factory=list)


@dataclass
class Tests(Commands):
    extras: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    # The paths that its command names, from the project's folder.
    files: list[str] = field(default_factory=list)


@dataclass
class Cibuildwheel:
    table: Mapping[str, Any]
    # Reads the source, in which the project lies at `subdirectory`.
    read: declared.Read
    subdirectory: str
    has_rust: bool
    # A sentence for each setting that was not carried over.
    left_out: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, found: Survey) -> "Cibuildwheel | None":
        if found.cibuildwheel is None:
            return None
        table, read = (
            _checked(found.cibuildwheel, dict, "the table"),
            declared.in_folder(found.place.source),
        )
        return cls(table, read, found.place.subdirectory, bool(found.crates))

    def pythons(self, known: Sequence[str], runs_on: Callable[[str], bool]) -> list[str]:
        """Returns those of the `known` Pythons that it builds for."""
        others = [
            kind
            for identifier, kind in _OTHER_BUILDS.items()
            if self._builds(identifier) and runs_on(re.sub(r"cp3(\d+).*", r"3.\1", identifier))
        ]
        archs = self._words("archs", "")
        others += [a for a in archs if a not in ("auto", "auto64", "native", "x86_64")]
        if others:
            self.left_out.append(f"it also builds for {', '.join(others)}, and this stack does not")
        overrides = self._overrides()
        if unread := sorted(
            {k for t in (self.table, self._linux(), *overrides) for k in t} - _READ
        ):
            self.left_out.append(f"a stack has no key for {', '.join(unread)}")
        fitting = [*filter(runs_on, known)]
        # A project with an abi3 wheel often builds for one old Python alone.
        return [each for each in fitting if self._builds(_identifier(each))] or fitting[:1]

    def manylinux(self, pythons: Sequence[str]) -> str | None:
        """Returns the newest glibc that its images promise, if the toolchains can keep that.

        They cannot where Debian's packages, which need a newer one, replace those of the image.
        """
        found = []
        for image in sorted({word for each in pythons for word in self._words(_IMAGE, each)}):
            named = re.fullmatch(
                r"(?:quay\.io/pypa/)?(manylinux(?:_2_)?(\d+))(_x86_64\b.*)?", image
            )
            if not named:
                self.left_out.append(f"{_IMAGE}: add what {image} holds to the toolchain")
            elif (minor := _NAMED_IMAGES.get(named[1], int(named[2]))) < _GLIBC:
                self.left_out.append(f"{_IMAGE}: the wheels may need glibc 2.{_GLIBC}, not {image}")
            else:
                found.append(minor)
        if any(each.packages or each.dropped for each in map(self.build, pythons)):
            self.left_out.append(f"{_IMAGE}: a library from `packages` raises the wheels' tag")
            return None
        return f"2.{max(found)}" if found else None

    def build(self, python: str) -> Build:
        found, places = Build(), {"project": _SOURCE, "package": self._below(_SOURCE)}
        for option in ("before-all", "before-build"):
            if command := self._without_installs(found, option, python):
                command = _filled(command, places)
                # Each had a shell of its own, which started at the source's top.
                start = "" if self.subdirectory == "." else f"cd {_SOURCE}\n"
                found.lines.append(f"sh -c {shlex.quote(start + command)}")
        self._add_environment(found, "environment", python, places)
        for name, values in self._config_settings(python).items():
            found.config_settings += (shlex.quote(f"-C{name}={_filled(v, places)}") for v in values)
        for command in self._commands("repair-wheel-command", python):
            if re.search(r"\bauditwheel\b.* repair\b", command):
                found.external_libraries += re.findall(
                    r"""--exclude[= ]+["']?([^\s"']+)""", command
                )
            else:
                self.left_out.append(f"repair-wheel-command: kiln does not run `{command}`")
        return found

    def tests(self, python: str, home: str) -> Tests | None:
        """`home` is the folder of the stack, as a path in the source. Only its files are tested."""
        if not (command := " && ".join(self._commands("test-command", python))):
            return None
        found = Tests(extras=self._words("test-extras", python))
        found.extras = [extra for word in found.extras for extra in word.split(",") if extra]
        found.groups = self._words("test-groups", python)
        self._add_requirements(found, self._words("test-requires", python), "test-requires")
        before = self._without_installs(found, "before-test", python)
        commands = [*filter(None, [before]), command]
        paths = self._words("test-sources", python)
        for place, rest in re.findall(r"\{(project|package)\}([\w./-]*)", " ".join(commands)):
            paths.append(f"{self.subdirectory if place == 'package' else '.'}/{rest}")
        found.files = [posixpath.relpath(path, home) for path in paths]
        found.requirements = [
            posixpath.relpath(self._below(".", f), home) for f in found.requirements
        ]
        package = posixpath.join(WORKSPACE, posixpath.relpath(self.subdirectory, home))
        places = {"project": WORKSPACE, "package": posixpath.normpath(package)}
        # The test image has the stack's folder, which may lie below the source's top.
        if home != ".":
            commands = [each.replace(f"{{project}}/{home}", "{project}") for each in commands]
        self._add_environment(found, "test-environment", python, places)
        found.lines += (_filled(each, places) for each in commands)
        return found

    def _below(self, top: str, name: str = ".") -> str:
        return posixpath.normpath(posixpath.join(top, self.subdirectory, name))

    def _builds(self, identifier: str) -> bool:
        build, skip = self._words("build", "") or ["*"], self._words("skip", "")
        return _selects(build, identifier) and not _selects(skip, identifier)

    def _linux(self) -> Mapping[str, Any]:
        return dict(_checked(self.table.get("linux", {}), dict, "linux"))

    def _overrides(self) -> list[Mapping[str, Any]]:
        listed = _checked(self.table.get("overrides", []), list, "overrides")
        return [_checked(each, dict, "overrides") for each in listed]

    def _values(self, option: str, python: str) -> list[Any]:
        """Returns the option's values that hold for a Python. `inherit` makes them several."""
        selected = (
            each
            for each in self._overrides()
            if python and _selects(_split(each.get("select", ""), "select"), _identifier(python))
        )
        found: list[Any] = []
        for table in (each for each in (self.table, self._linux(), *selected) if option in each):
            rules = table.get("inherit", {})
            if not isinstance(rules, dict):
                pairs = re.findall(r"([\w-]+)(?:\s*:\s*(\w+))?", str(rules))
                rules = {name: rule or "append" for name, rule in pairs}
            own, rule = table[option], str(rules.get(option))
            found = {"append": [*found, own], "prepend": [own, *found]}.get(rule, [own])
        return found

    def _words(self, option: str, python: str) -> list[str]:
        return [word for value in self._values(option, python) for word in _split(value, option)]

    def _commands(self, option: str, python: str) -> list[str]:
        """Returns an option's commands, split where a shell would surely end one at `&&`."""
        listed = [v if isinstance(v, list) else [v] for v in self._values(option, python)]
        found = []
        for text in (_checked(each, str, option).strip() for value in listed for each in value):
            text = re.sub(r"\s*\\\n\s*", " ", text)
            bare = _unquoted(text)
            if re.search(r"[(`#]|<<|\{\s|\b(if|for|while|case)\b", bare):
                found.append(text)
                continue
            ends = [*re.finditer(r"&&|[;\n]|$", bare)]
            starts = [0, *(end.end() for end in ends)]
            found += (text[at : end.start()].strip() for at, end in zip(starts, ends, strict=False))
        return [*filter(None, found)]

    def _without_installs(self, found: Commands, option: str, python: str) -> str:
        """Moves what an option's commands install into keys, and returns the other commands.

        Those are all left out if one cannot run, as the others most likely rely on it.
        """
        kept = []
        for command in self._commands(option, python):
            # Of `yum install A || apt-get install B || apk add C`, one is enough.
            choices = [each.strip() for each in command.split("||")]
            first = next((each for each in choices if re.match("(sudo )?apt", each)), choices[0])
            is_plain = not re.search(r"[;&|<>]|[$`\n]", _unquoted(first)) and "$" not in first
            if is_plain and _SYSTEM.match(first):
                self._add_system_packages(found, first, option)
            elif is_plain and (pip := _PIP.match(first)):
                self._add_requirements(found, _split(first[pip.end() :], option), option)
            elif not (_NEEDLESS.match(command) or (self.has_rust and _RUSTUP.search(command))):
                kept.append(command)
        scripts = [self.read(path) for command in kept for path in self._scripts_of(command)]
        joined, text = " && ".join(kept), "\n".join([*kept, *filter(None, scripts)])
        if None in scripts:
            reason = "needs a script that the source lacks"
        elif _NEEDS_RPM.search(text):
            reason = "is for the manylinux image. Give Debian's packages in `packages`"
        elif _DOWNLOADS.search(text):
            reason = (
                "downloads, and a step is offline. Use `packages`, or a component with `prefix`"
            )
        else:
            return joined
        self.left_out.append(f"{option}: `{joined}` {reason}")
        found.dropped += text
        return ""

    def _scripts_of(self, command: str) -> Iterator[str]:
        """Yields the project's scripts that a command starts."""
        command = _filled(command, {"project": ".", "package": self.subdirectory})
        start = r"""^(?:(?:bash|sh|source|\.|python[\d.]*) +(?:-\w+ +)*)?["']?"""
        if script := re.match(rf"{start}([\w.][\w./-]*\.(?:sh|py))\b", command):
            yield posixpath.normpath(script[1])

    def _add_system_packages(self, found: Commands, command: str, option: str) -> None:
        words = [word for word in _split(command, option) if not word.startswith("-")]
        if "install" not in words:
            return
        for name in words[words.index("install") + 1 :]:
            if re.match("(sudo )?apt", command) and re.fullmatch(r"[a-z0-9.+-]+", name):
                found.packages.append(name)
            elif known := debian_packages(name.removesuffix("-devel")):
                found.packages += known
            elif not _NEEDLESS_RPM.fullmatch(name):
                self.left_out.append(f"{option}: add Debian's name for {name} to `packages`")

    def _add_requirements(self, found: Commands, words: Sequence[str], option: str) -> None:
        """Takes the arguments of `pip install`."""
        remaining = iter(words)
        for word in remaining:
            if file := re.fullmatch(r"(?:-r|--requirement=?) *(.*)", word):
                places = {"project": ".", "package": self.subdirectory}
                path = _filled(file[1] or next(remaining, ""), places)
                name = posixpath.relpath(path or ".", self.subdirectory)
                if self.read(path) is not None and not name.startswith("../"):
                    found.requirements.append(name)
                else:
                    self.left_out.append(f"{option}: the project has no {path}")
            elif re.fullmatch(r"-[ifce]|--(\w+-)*(url|links|constraint|editable|binary)", word):
                self.left_out.append(f"{option}: pip's {word} {next(remaining, '')} is left out")
            elif not word.startswith("-") and word != "pip":
                try:
                    is_usable = not Requirement(word).url and not word.endswith(".whl")
                except InvalidRequirement:
                    is_usable = False
                if is_usable:
                    found.python_packages.append(word)
                else:
                    self.left_out.append(f"{option}: {word} is no package of an index")

    def _add_environment(
        self, found: Commands, option: str, python: str, places: Mapping[str, str]
    ) -> None:
        """A stack's `env` is not expanded, so a value that a shell works out becomes a command."""
        assignments: list[tuple[str, str]] = []
        for value in self._values(option, python):
            if isinstance(value, dict):
                assignments += ((name, f'"{text}"') for name, text in value.items())
            else:
                word = r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\$\([^)]*\)|`[^`]*`|\\.|[^\s'"])*"""
                assignments += re.findall(rf"(\w+)=({word})", _checked(value, str, option))
        exports: list[str] = []
        for name, text in assignments:
            text = _filled(text, places)
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise _unreadable(option)
            if self.has_rust and re.search(r"\.cargo/bin|^RUSTUP_", f"{name} {text}"):
                continue
            if _NEEDS_RPM.search(text) or name.startswith(("PIP_", "UV_")):
                self.left_out.append(f"{option}: {name} is for cibuildwheel's container")
            elif re.fullmatch(r"\W?/[\w/.-]+\W?", text) and name in found.dropped:
                self.left_out.append(f"{option}: {name} is a folder of a command that is left out")
            # A command that has read or set this variable must come before its new value.
            elif re.search(r"[$`]", text) or re.search(rf"\b{name}\b", " ".join(exports)):
                exports.append(f"export {name}={text}")
            else:
                found.env[name] = " ".join(_split(text, option))
        found.lines[:0] = exports

    def _config_settings(self, python: str) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for value in self._values("config-settings", python):
            own: dict[str, list[str]] = {}
            if isinstance(value, dict):
                own = {k: [*map(str, v if isinstance(v, list) else [v])] for k, v in value.items()}
            for word in () if isinstance(value, dict) else _split(value, "config-settings"):
                own.setdefault(word.partition("=")[0], []).append(word.partition("=")[2])
            found |= own
        return found


def _identifier(python: str) -> str:
    return f"cp{python.replace('.', '')}-manylinux_x86_64"


def _selects(patterns: Sequence[str], identifier: str) -> bool:
    words = (word for text in patterns for word in text.split())
    return any(fnmatchcase(identifier, each) for word in words for each in _expanded(word))


def _expanded(pattern: str) -> Iterator[str]:
    """Expands braces as a shell does, as in cp3{11,12} and cp3{9..12}."""
    if not (braces := re.search(r"\{([^{}]*)\}", pattern)):
        yield pattern
        return
    span = re.fullmatch(r"(\d{1,3})\.\.(\d{1,3})", braces[1])
    for each in range(int(span[1]), int(span[2]) + 1) if span else braces[1].split(","):
        yield from _expanded(f"{pattern[: braces.start()]}{each}{pattern[braces.end() :]}")


def _unquoted(command: str) -> str:
    """Returns a command of the same length, with its quoted parts blanked."""
    return re.sub(r"""'[^']*'|"[^"]*\"""", lambda quoted: "_" * len(quoted[0]), command)


def _filled(text: str, places: Mapping[str, str]) -> str:
    """Fills in {project} and {package}. /project is where cibuildwheel puts the first."""
    placeholder = r"(?<!\$)\{(project|package)\}|(?<![\w./}-])/project(?![\w.-])"
    return re.sub(placeholder, lambda found: places[found[1] or "project"], text)


def _split(value: object, option: str) -> list[str]:
    if isinstance(value, list):
        return [_checked(each, str, option) for each in value]
    try:
        return shlex.split(_checked(value, str, option))
    except ValueError:
        raise _unreadable(option) from None


def _checked(value: Any, kind: type, option: str) -> Any:
    if not isinstance(value, kind):
        raise _unreadable(option)
    return value


def _unreadable(option: str) -> InputError:
    return InputError(
        f"pyproject.toml: {option} in [tool.cibuildwheel] cannot be read",
        "Write it as cibuildwheel takes it.",
    )
