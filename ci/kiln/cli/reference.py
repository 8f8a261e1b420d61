"""Prints docs/commands.md from the command line's own help."""

from collections.abc import Iterator
from typing import Any

import typer.main

from kiln.cli import app


def render() -> str:
    root = typer.main.get_command(app)
    lines = [
        "# Command reference",
        "",
        "`make reference` writes this page from `--help`. Exit codes are 0 for done, 1 when a",
        "build or check failed, 2 for bad input, and 75 when a service failed and a retry may",
        "help. `KILN_TRACEBACK=1` shows where an error arose, and `kiln --install-completion`",
        "sets up bash, zsh or fish.",
    ]
    for name, command in _commands("kiln", root):
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        usage = " ".join([name, *(_argument(each) for each in arguments)])
        lines += ["", f"## `{usage}`", "", " ".join(command.help.split())]
        rows = [_row(each) for each in command.params if each.help]
        lines += ["", "| | Meaning |", "| --- | --- |", *rows] if rows else []
    return "\n".join(lines) + "\n"


def _commands(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    for word, each in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", each)
    if not hasattr(command, "commands"):
        yield name, command


def _argument(parameter: Any) -> str:
    name = str(parameter.name.upper())
    return str(parameter.metavar or (name if parameter.required else f"[{name}]"))


def _row(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        name = _argument(parameter)
    else:
        value = parameter.metavar or parameter.name.upper()
        name = ", ".join([*parameter.opts, *parameter.secondary_opts])
        name += "" if parameter.is_flag else f" {value}"
    meaning = " ".join(parameter.help.split()).replace("[default: ", "Default: ")
    meaning = meaning.removesuffix("]") + "." if meaning.endswith("]") else meaning
    meaning += f" Also `${parameter.envvar}`." if parameter.envvar else ""
    meaning += " May be repeated." if parameter.multiple else ""
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in (f"`{name}`", meaning)) + " |"


if __name__ == "__main__":
    print(render(), end="")
