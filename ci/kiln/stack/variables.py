"""Expands the values of `runtime.env`, and a stack's `args`, by Docker's rules for ENV.

A value is read as the VALUE of `ENV NAME="VALUE"`, except that a quote outside `${...}` is plain
text: in a stack, the quoting is YAML's.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

# Names and their unexpanded values, in order. Each is one ENV instruction.
Assignments = Sequence[tuple[str, str]]

# Docker also takes the shell's special parameters for names. They are never set.
_NAME = r"\d+|[-@*#?$!]|\w+"
_OPERATOR = r":?[-+?]|##?|%%?|//?"
_REFERENCE = re.compile(r"(\\?)\$\{?(\w+)")
_ADVICE = "Write it as $NAME, ${NAME} or ${NAME:-DEFAULT}, and a plain dollar sign as \\$."


class UnsetError(ValueError):
    """A `${NAME:?MESSAGE}` has no value."""


def check(value: str) -> str:
    """Returns `value`. Raises ValueError, with a cause and a next step, if it is malformed."""
    list(_Reader(value, None).pieces())
    return value


def names_in(value: str) -> list[str]:
    """The variables that a value may refer to."""
    return sorted(set(re.findall(r"\$\{?(\w+)", value)))


def applied(assignments: Assignments, before: Mapping[str, str]) -> dict[str, str]:
    """The environment after these assignments. Raises ValueError for an unmet `${NAME:?}`."""
    env = dict(before)
    for name, value in assignments:
        env[name] = "".join(text for text, _ in _Reader(value, env).pieces())
    return env


def with_arguments(text: str, arguments: Mapping[str, str | None]) -> str:
    """Expands the references to these names in plain text. Any other dollar sign stays."""
    known = {name: value for name, value in arguments.items() if value is not None}
    done, reader = "", _Reader(text, known)
    while found := _REFERENCE.search(text, reader.at):
        done += text[reader.at : found.start()]
        if found[2] in arguments and not found[1]:
            reader.at = found.start() + 1
            done += reader.reference()
        else:
            reader.at = found.end()
            done += found[0].removeprefix("\\") if found[2] in arguments else found[0]
    return done + text[reader.at :]


def env_with_arguments(value: str, arguments: Mapping[str, str | None]) -> str:
    """A value of `runtime.env` with these names expanded. The others are left to the image."""
    if not arguments.keys() & names_in(value):
        return value
    known = {name: text for name, text in arguments.items() if text is not None}
    # Inside an argument's ${...}, each of the image's variables is kept between two NULs.
    others = {name: f"\0{name}\0" for name in names_in(value) if name not in arguments}

    def quoted(found: re.Match[str]) -> str:
        name = found[1] or found[2]
        return re.sub(r"\W", r"\\\g<0>", known.get(name, "")) if name in arguments else found[0]

    done = ""
    for text, source in _Reader(value, known | others).pieces():
        if source and not ((head := _REFERENCE.match(source)) and head[2] in arguments):
            done += re.sub(r"\\.|\$(\w+)|\$\{(\w+)\}", quoted, source)
        else:
            done += re.sub("\0(\\w+)\0", r"${\1}", re.sub(r"[$\\]", r"\\\g<0>", text))
    return done


def undefined(assignments: Assignments, before: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each variable whose value has a plain `$OTHER` that is not set, and that reference."""
    known = set(before)
    for name, value in assignments:
        known.add(name)
        for _, source in _Reader(value, None).pieces():
            if (plain := re.fullmatch(rf"\$\{{?({_NAME})}}?", source)) and plain[1] not in known:
                yield name, source


def instruction(name: str, value: str) -> str:
    """The Dockerfile line that makes this assignment."""
    pieces = list(_Reader(value, None).pieces())
    quoted = "".join(source or re.sub(r'(["$\\])', r"\\\1", text) for text, source in pieces)
    # Docker splits NAME=VALUE at spaces before it reads `${...}`, and a quote in there misleads it.
    separator = " " if any('"' in source for _, source in pieces) else "="
    return f'ENV {name}{separator}"{quoted}"'


@dataclass
class _Reader:
    value: str
    # None only checks the syntax.
    env: Mapping[str, str] | None
    at: int = field(default=0, init=False)

    def pieces(self) -> Iterator[tuple[str, str]]:
        """Each piece's text, and its source if it is a reference."""
        while self.at < len(self.value):
            start = self.at
            if self._take(r"\$"):
                yield self.reference(), self.value[start : self.at]
            else:
                yield self._take(r"\\[$\\]|.")[-1], ""

    def _take(self, pattern: str) -> str:
        found = re.compile(pattern, re.DOTALL).match(self.value, self.at)
        self.at = found.end() if found else self.at
        return found[0] if found else ""

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"{self.value!r} has {problem}\n{_ADVICE}")

    def reference(self) -> str:
        """Reads what follows a dollar sign."""
        env = self.env or {}
        if not self._take(r"\{"):
            return env.get(name, "") if (name := self._take(_NAME)) else "$"
        if not (name := self._take(_NAME)):
            raise self._error("a ${ without a name")
        value = env.get(name, "")
        if self._take("}"):
            return value
        if not (operator := self._take(_OPERATOR)):
            raise self._error(f"a ${{{name} that Docker would not take")
        if operator[0] == "/":
            pattern = re.compile("".join(self._pattern(self._word("/", raw=True))))
            new = self._word("}", raw=True)
            return pattern.sub(lambda _: new, value, count=0 if operator == "//" else 1)
        if operator[0] in "#%":
            return _trimmed(value, self._pattern(self._word("}", raw=True)), operator)
        word, is_set = self._word("}"), bool(value) if operator[0] == ":" else name in env
        if operator[-1] == "+":
            return word if is_set else ""
        if operator[-1] == "?" and not is_set and self.env is not None:
            raise UnsetError(
                f"{name}: {word or 'it is not set'}\nSet it in an earlier entry, or in the image."
            )
        return value if is_set else word

    def _word(self, end: str, *, raw: bool = False) -> str:
        """Reads up to `end`, with a shell's quotes and escapes. `raw` keeps the backslashes."""
        text, is_quoted = "", False
        while is_quoted or not self._take(end):
            if self._take(r"\$"):
                text += self.reference()
            elif self._take('"'):
                is_quoted = not is_quoted
            elif not is_quoted and (literal := self._take("'[^']*'")):
                text += literal[1:-1]
            elif piece := self._take(r'\\["$\\]|.' if is_quoted else r"\\.|[^']"):
                text += piece if raw else piece[-1]
            else:
                raise self._error("a quote or a ${ that is not closed")
        return text

    def _pattern(self, word: str) -> list[str]:
        """A pattern of * and ?, as the parts of a regular expression."""
        parts = re.findall(r"(?s)\\.|.", word)
        if any(len(part) > 1 and part[1] not in "*?\\/}" for part in parts):
            raise self._error("a pattern with an escape that Docker would not take")
        return [{"*": ".*", "?": "."}.get(part) or re.escape(part[-1]) for part in parts]


def _trimmed(value: str, pattern: list[str], operator: str) -> str:
    """Removes a prefix (#) or a suffix (%): the shortest, or the longest for a doubled operator."""
    way = 1 if operator[0] == "#" else -1
    parts = [".*?" if part == ".*" and len(operator) == 1 else part for part in pattern]
    return re.sub("^" + "".join(parts[::way]), "", value[::way], count=1)[::way]
