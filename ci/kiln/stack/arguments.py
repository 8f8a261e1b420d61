"""Puts the values of a stack's `args` into it, by Docker's rules for ARG.

Values get them as text. Shell commands get them as variables, so no shell ever parses a value.
Nothing after the loader knows of arguments, and so each key holds exactly those that its step uses.
"""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from pydantic import Field

from kiln.errors import InputError, choices
from kiln.stack import fields as f
from kiln.stack import variables
from kiln.stack.document import Node, validate
from kiln.stack.layering import is_section, sections

_TEST = re.compile(r"tests/(areas|benchmarks)/[^/]+")
_COMMANDS = ("before_packages", "setup", "after_wheels", "build", "command")
# As in Docker, what a container runs gets no arguments.
_LEFT = ("entrypoint", "cmd", "check", "healthcheck")
# An item of these lists may stand for several, as it would in a shell.
_SPLIT = ("packages", "ports")
_WITH_KEYS = ("files", "early_files", "labels")

# Each declared name, and its value if it has one.
Values = Mapping[str, str | None]


class _Declared(f.Model):
    args: dict[f.Variable, f.EnvValue | None] = Field(default_factory=dict)


def parse(texts: Iterable[str], environ: Mapping[str, str]) -> dict[str, str]:
    """Reads each NAME=VALUE. A NAME alone takes that variable's value, if it is set."""
    given = {}
    for name, has_value, value in (text.partition("=") for text in texts):
        if not name:
            raise InputError("--build-arg has no name", "Write it as NAME=VALUE.")
        if has_value or name in environ:
            given[name] = value if has_value else environ[name]
    return given


def values_of(root: Node, given: Mapping[str, str], platform: str) -> Values:
    """The stack's arguments. A default may refer to those before it."""
    if "args" not in root.entries:
        return {}
    declared = validate(_Declared, replace(root, value={"args": root.entries["args"]})).args
    system, _, machine = platform.partition("/")
    automatic = {"TARGETPLATFORM": platform, "TARGETOS": system, "TARGETARCH": machine}
    known: dict[str, str] = {}
    for name, default in declared.items():
        if name in given:
            known[name] = given[name]
        elif default is not None:
            try:
                known = variables.applied([(name, default)], known)
            except ValueError as error:
                raise _unset(root.find("args", name), error) from None
        elif name in automatic:
            known[name] = automatic[name]
    return {name: known.get(name) for name in declared}


def applied(root: Node, values: Values) -> Node:
    """The stack with these values in it."""
    if not (values or any("args" in node.entries for _, node in sections(root))):
        return root
    rest = replace(root, value={k: v for k, v in root.entries.items() if k not in ("args", "ci")})
    return replace(root, value=root.entries | _Filler(values).node(rest, ()).entries)


@dataclass(frozen=True)
class _Filler:
    values: Values

    def node(self, node: Node, path: tuple[str, ...]) -> Node:
        if isinstance(node.value, str):
            return replace(node, value=self._text(node, node.value))
        if isinstance(node.value, list):
            items = (each for item in node.value for each in self._items(item, path))
            return replace(node, value=list(items))
        if not node.value:
            return node
        if is_section(path) or _TEST.fullmatch("/".join(path)):
            return self._section(node, path)
        has_keys = bool(path) and path[-1] in _WITH_KEYS
        entries = {
            self._text(each, key) if has_keys else key: self.node(each, (*path, key))
            for key, each in node.value.items()
        }
        return replace(node, value=entries)

    def _items(self, item: Node, path: tuple[str, ...]) -> list[Node]:
        """An item that an empty argument leaves empty is dropped."""
        filled = self.node(item, path)
        if filled == item or not isinstance(filled.value, str):
            return [filled]
        texts = filled.value.split() if path[-1] in _SPLIT else [filled.value]
        return [replace(item, value=text) for text in texts if text]

    def _text(self, node: Node, text: str) -> str:
        try:
            return variables.with_arguments(text, self.values)
        except ValueError as error:
            raise _unset(node, error) from None

    def _section(self, node: Node, path: tuple[str, ...]) -> Node:
        """A mapping with commands. Its own `args` names those that all its commands get."""
        entries, is_image = dict(node.entries), path[-1] == "runtime"
        listed = self._listed(entries.pop("args", None) if is_section(path) else None)
        # As in Docker, a variable of `env` hides an argument of its name from what follows it.
        hidden: set[str] = set()
        if is_image and isinstance((below := node.find("inherited_env")).value, list):
            envs = [self._image_env(each, hidden) for each in below.value]
            entries["inherited_env"] = replace(below, value=envs)
        if is_image and "env" in entries:
            entries["env"] = self._image_env(entries["env"], hidden)
        elif "env" in entries:
            hidden.update(entries["env"].entries)
        for key, each in entries.items():
            if key in _COMMANDS:
                sees_env = key not in ("before_packages", "setup")
                entries[key] = self._commands(each, listed, hidden if sees_env else ())
            elif key not in _LEFT and not (is_image and key in ("env", "inherited_env")):
                entries[key] = self.node(each, (*path, key))
        if listed and not is_image and path != ("tests",):
            # The build itself gets them too, even if it is the default one.
            env = entries.get("env", replace(node, value=None))
            own = {name: replace(node, value=self.values[name]) for name in listed}
            if not env.value or env.entries:
                entries["env"] = replace(env, value=own | env.entries)
        return replace(node, value=entries)

    def _listed(self, node: Node | None) -> list[str]:
        if node is None or node.value is None:
            return []
        names = node.value.split() if isinstance(node.value, str) else node.plain()
        if not isinstance(names, list):
            raise node.error(
                "here, args is a list of names", "Give defaults in the stack's `args`."
            )
        for name in map(str, names):
            if name not in self.values:
                raise node.error(f'the stack\'s `args` has no "{name}"', choices(name, self.values))
        return [name for name in names if self.values[name] is not None]

    def _commands(self, node: Node, listed: Collection[str], hidden: Collection[str]) -> Node:
        if isinstance(node.value, list):
            return replace(node, value=[self._commands(e, listed, hidden) for e in node.value])
        if not isinstance(node.value, str):
            return node
        named = {*listed, *re.findall(r"\w+", node.value)} - {*hidden}
        pairs = [(name, self.values.get(name)) for name in sorted(named)]
        words = [f"{name}={shlex.quote(value)}" for name, value in pairs if value is not None]
        return replace(node, value=f"export {' '.join(words)}; {node.value}") if words else node

    def _image_env(self, env: Node, hidden: set[str]) -> Node:
        """The image's own variables are expanded later. Adds the names that it sets to `hidden`."""
        entries = dict(env.entries)
        for name, node in entries.items():
            if isinstance(node.value, str):
                values = {key: value for key, value in self.values.items() if key not in hidden}
                try:
                    text = variables.env_with_arguments(node.value, values)
                except ValueError as error:
                    raise _unset(node, error) from None
                entries[name] = replace(node, value=text)
            hidden.add(name)
        return replace(env, value=entries) if entries else env


def _unset(node: Node, error: ValueError) -> InputError:
    cause, _, advice = str(error).rpartition("\n")
    if isinstance(error, variables.UnsetError):
        advice = "Pass it as a build argument, or give it a default in `args`."
    return node.error(cause, advice)
