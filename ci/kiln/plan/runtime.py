"""Plans what an image needs in order to run its packages: variables, tools and an account."""

import posixpath
import re
import shlex
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache

from packaging.utils import canonicalize_name
from pydantic import Field

from kiln import resources
from kiln.plan import cache_versions
from kiln.plan.steps import VENV, InstallLayer
from kiln.stack import document, variables
from kiln.stack.fields import Model
from kiln.stack.loaded import LoadedStack, Part
from kiln.stack.model import Installable, Runtime, StackRuntime

# These tools go by file times, so they run through docker/build_tool.py, which explains why. The
# real programs are in REAL_TOOLS, and MARKS has a dated file for each layer without a wheel.
BUILD_TOOLS = ("make", "ninja")
REAL_TOOLS = f"{VENV}/libexec"
MARKS = "/var/lib/kiln"
BUILD_TOOL = "build_tool.py"

# Adds what is missing of $user, $group and $workdir. A slim image may have no useradd.
_ACCOUNT = """
free() { n=1000; while getent "$1" $n >/dev/null; do n=$((n + 1)); done; echo $n; }
number() { case $2 in *[!0-9]*) free "$1" ;; *) echo "$2" ;; esac; }
name() { case $2 in *[!0-9]*) echo "$2" ;; *) echo "$1$2" ;; esac; }
if [ -n "$group" ] && ! getent group "$group" >/dev/null; then
    echo "$(name group "$group"):x:$(number group "$group"):" >>/etc/group
fi
gid=$(getent group "${group:-0}" | cut -d: -f3)
if ! getent passwd "$user" >/dev/null; then
    login=$(name user "$user") uid=$(number passwd "$user")
    echo "$login:x:$uid:$gid::/home/$login:/bin/sh" >>/etc/passwd
    install -d -m 770 -o "$uid" -g "$gid" "/home/$login"
fi
uid=$(getent passwd "$user" | cut -d: -f3)
[ -d "$workdir" ] || install -d -m 775 -o "$uid" -g "$gid" "$workdir"
"""

# Installs the system packages whose tests fail. Only the container can tell which those are, so
# this runs install.sh, which knows the mirrors, on a job of its own.
_MISSING_PACKAGES = """\
job=$(mktemp -d) && touch "$job/python" "$job/packages"
{tests}
if [ -s "$job/packages" ] && command -v apt-get >/dev/null; then
    cp /kiln/install.sh "$job" && sh "$job/install.sh" masked
elif [ -s "$job/packages" ]; then
    echo "warning: the image has no apt-get, and lacks" $(cat "$job/packages") >&2
fi
rm -r "$job"
"""


class RuntimeNeed(Model):
    """One entry of ci/stacks/needs/runtime.yaml, which explains these keys."""

    distributions: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    packages: dict[str, str] = Field(default_factory=dict)
    env: dict[str, str] = Field(default_factory=dict)
    search_paths: dict[str, tuple[str, ...]] = Field(default_factory=dict)


def needs_of(loaded: LoadedStack, python_packages: Iterable[str]) -> list[RuntimeNeed]:
    """The needs of an image with the stack's wheels, and these packages from the lock."""
    names = {*python_packages, *loaded.toolchain.provides}
    runtimes: list[Runtime] = [link.runtime for link in loaded.toolchain.chain]
    for part in loaded.parts():
        if isinstance(part.spec, Installable):
            names.update(_names_of(loaded, part, part.spec))
            runtimes.append(part.spec.runtime)
    for each in (*runtimes, loaded.stack.runtime):
        conda = (spec for specs in each.conda_environments.values() for spec in specs)
        debian = (name[8:] for name in each.packages if name.startswith("python3-"))
        names.update(re.split("[=<>!~/ ]", text)[0] for text in (*conda, *debian))
    names = {str(canonicalize_name(name)) for name in names}
    return [
        need
        for need in _shipped_needs()
        if loaded.toolchain.backend in need.backends
        or any(fnmatchcase(name, pattern) for pattern in need.distributions for name in names)
    ]


def install_commands(needs: Iterable[RuntimeNeed], python: str) -> tuple[str, ...]:
    """The `setup` that installs those of the needs' system packages that the image lacks."""
    tests = [
        f'({test}) >/dev/null 2>&1 || echo {name.format(python=python)} >>"$job/packages"'
        for need in needs
        for name, test in need.packages.items()
    ]
    return (_MISSING_PACKAGES.format(tests="\n".join(tests)),) if tests else ()


def last_layer(loaded: LoadedStack, needs: Sequence[RuntimeNeed]) -> InstallLayer:
    """The system image's last layer, which sees all that the stack itself has added."""
    python = loaded.toolchain.python
    setup = (*install_commands(needs, python), *_account_commands(loaded.stack.runtime))
    return InstallLayer(python, (), "", (*setup, _wrapping_command()), scripts=(BUILD_TOOL,))


def after_wheels(runtime: StackRuntime) -> InstallLayer | None:
    """The layer of `runtime.after_wheels`, if the stack has such commands."""
    start = f"cd {shlex.quote(runtime.workdir)}; " if runtime.workdir else ""
    commands = tuple(start + command for command in runtime.after_wheels)
    return InstallLayer("", (), "", commands) if commands else None


def stages(
    layers: Sequence[InstallLayer], needs: Sequence[RuntimeNeed]
) -> tuple[InstallLayer, ...]:
    """The system image's layers, with the Python packages of each as a stage of their own.

    What kiln adds in the last layer goes beneath the last of those stages, so that a new pin
    installs no system package. That layer also stays on top if a command follows the packages.
    """
    *own, last = layers
    final = max((number for number, layer in enumerate(own) if layer.requirements), default=None)
    if final is None:
        return ()
    found, nothing = list[InstallLayer](), InstallLayer(last.python, (), "", ())
    for number, layer in enumerate(own):
        if not layer.requirements:
            found.append(layer)
            continue
        first = replace(layer, requirements="", setup=())
        packages = replace(nothing, requirements=layer.requirements)
        if number == len(own) - 1 and not layer.setup:
            return (*found, *([first] if first != nothing else []), last, packages)
        if number == final:
            first = replace(first, setup=install_commands(needs, last.python))
        # The first stage with a Python makes the virtual environment.
        if first != nothing or not any(each.python for each in found):
            found.append(first)
        found += [packages, *([replace(nothing, setup=layer.setup)] if layer.setup else [])]
    return (*found, last)


def spare_layers(parts: int) -> int:
    """How many layers to leave above the system image. It rarely changes, as it is in a key."""
    # Beside the parts: runtime.files, after_wheels, and the tests' packages and files.
    return max(16, -(-(parts + 4) // 8) * 8)


def wrapper(tool: str) -> str:
    """The script that takes the place of one of the BUILD_TOOLS."""
    return f'#!/bin/sh\nexec {VENV}/bin/python -IS {REAL_TOOLS}/{BUILD_TOOL} {tool} "$@"\n'


def environment(
    loaded: LoadedStack, parts: Mapping[str, Part], needs: Collection[RuntimeNeed]
) -> variables.Assignments:
    """An image's variables, in the order in which they are set over the system image's."""
    specs = (part.spec for part in _dependencies_first(parts))
    runtimes: list[Runtime] = [link.runtime for link in loaded.toolchain.chain]
    runtimes += [spec.runtime for spec in specs if isinstance(spec, Installable)]
    paths = [pair for need in needs for pair in need.search_paths.items()]
    env = [("VIRTUAL_ENV", VENV), ("PATH", f"{VENV}/bin:$PATH")]
    env += [(name, f"${{{name}:-{text}}}") for need in needs for name, text in need.env.items()]
    env += [_appending(name, folders) for name, folders in paths]
    env += [pair for each in (*runtimes, loaded.stack.runtime) for pair in each.assignments]
    for name, folders in paths:
        if lost := [folder for folder in folders if folder not in _value(name, env).split(":")]:
            env.append(_appending(name, lost))
    return tuple(env)


@cache
def _shipped_needs() -> list[RuntimeNeed]:
    entries = document.read(resources.RUNTIME_NEEDS).entries
    return [document.validate(RuntimeNeed, node) for node in entries.values()]


def _names_of(loaded: LoadedStack, part: Part, spec: Installable) -> Iterator[str]:
    """Every name that a part's wheel may have, as far as is known before it is built."""
    source = spec.source
    yield from (part.name, *spec.provides)
    if release := source.wheel or source.sdist:
        yield release.partition("==")[0]
    elif address := source.git or source.url:
        yield re.split(r"\.|-v?\d", posixpath.basename(address.rstrip("/")))[0]
    elif source.path:
        project = loaded.source_folder(part) / spec.subdirectory
        with suppress(OSError, ValueError, KeyError, TypeError):
            yield str(
                tomllib.loads((project / "pyproject.toml").read_text("utf-8"))["project"]["name"]
            )


def _account_commands(runtime: StackRuntime) -> tuple[str, ...]:
    """The `setup` that adds `runtime.user` and `runtime.workdir`."""
    if not (runtime.user or runtime.workdir):
        return ()
    user, _, group = (runtime.user or "0").partition(":")
    values = {"user": user, "group": group, "workdir": runtime.workdir or "/"}
    return (" ".join(f"{name}={shlex.quote(value)}" for name, value in values.items()) + _ACCOUNT,)


def _wrapping_command() -> str:
    """The `setup` that puts a wrapper before each of the BUILD_TOOLS that the image has."""
    lines = [
        f"mkdir -p {REAL_TOOLS} {MARKS} && touch {MARKS}/system",
        f"cp /kiln/{BUILD_TOOL} {REAL_TOOLS} # version {cache_versions.BUILD_TOOL}",
    ]
    for tool in BUILD_TOOLS:
        own, real = f"{VENV}/bin/{tool}", f"{REAL_TOOLS}/{tool}"
        # An image that is built on one of kiln's has the wrapper already.
        lines += [
            f"if found=$(command -v {tool}) && ! grep -qsF {BUILD_TOOL} {own}; then",
            f'    ln -sf "$(readlink -f "$found")" {real}',
            f"    [ -L {own} ] || [ ! -f {own} ] || {{ rm {real} && mv {own} {real}; }}",
            f"    rm -f {own} && printf %s {shlex.quote(wrapper(tool))} >{own} && chmod 755 {own}",
            "fi",
        ]
    return "\n".join(lines)


def _dependencies_first(parts: Mapping[str, Part]) -> Iterable[Part]:
    """The parts by name, but each after those that it needs, and the engine last."""
    ordered: dict[str, Part] = {}

    def add(name: str) -> None:
        if name in parts and name not in ordered:
            for need in sorted(parts[name].spec.needs):
                add(need)
            ordered[name] = parts[name]

    for name in sorted(parts, key=lambda name: (name == "engine", name)):
        add(name)
    return ordered.values()


def _appending(name: str, folders: Sequence[str]) -> tuple[str, str]:
    # An empty entry in a search path would stand for the working folder.
    return name, f"${{{name}:+${name}:}}{':'.join(folders)}"


def _value(name: str, assignments: variables.Assignments) -> str:
    """A variable's value on an image that sets none, or nothing if that is an error."""
    try:
        return variables.applied(assignments, {})[name]
    except ValueError:
        return ""
