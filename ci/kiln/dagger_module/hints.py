"""Words errors and suggested commands for the caller of a Dagger function."""

import json
import logging
import re
import shlex
import tomllib
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dagger

from kiln.dagger_module.inputs import SOURCE
from kiln.errors import Hints, KilnError, first_leaf, using_hints
from kiln.masking import hide_login
from kiln.resources import DEFAULT_STACK

# Only kiln's own checkout has this file.
_OWN_FILE = "ci/kiln/dagger_module/main.py"
# The files that say how the module is reached from a project.
PROJECT_FILES = ("dagger.json", "dagger.toml", _OWN_FILE)
_BEFORE = "before the function's name"
BEHIND_A_MIRROR = f"Behind a mirror, put --mirrors, --ca-bundle or --image-overrides {_BEFORE}."
_DESCRIBED = '"$(git describe --tags --long --dirty)"'
_OPTIONS = {
    "--no-rehearse": "--rehearse=false",
    "--release": f"`release --version {_DESCRIBED}`",
    "--version": "the version, with `release --version`",
}
GIT_DIR = '--git-dir "$(git rev-parse --git-common-dir)"'


@dataclass
class CallHints(Hints):
    """How this call was made, so that it can suggest commands which its caller can type."""

    # What reaches the module in the project's folder.
    start: tuple[str, ...] = ("dagger", "call")
    # The constructor's arguments, as a shell takes them.
    arguments: list[str] = field(default_factory=list)
    # The flags of this call whose values a module cannot see.
    unseen: list[str] = field(default_factory=list)
    has_source: bool = False
    stack: str = DEFAULT_STACK
    # The arguments that change the stack as it is loaded.
    loading: Sequence[str] = ()
    # The `--secrets` argument.
    secrets: Sequence[str] = ()
    # The functions and arguments that gave the build, if this call has one.
    build: Sequence[str] = ()
    lock_file: str = "kiln.lock"

    async def locate(
        self, project: Path, name: str, address: Callable[[], Awaitable[str]]
    ) -> dict[str, str]:
        """Finds how the module `name` is reached from the project. Returns its settings there."""
        if (entry := _installed(project).get(name)) is not None:
            self.start = ("dagger", "call", *([] if entry.get("entrypoint") else [name]))
            return {key: str(value) for key, value in entry.get("settings", {}).items()}
        if not (project / _OWN_FILE).is_file():
            self.start = ("dagger", "-m", await address(), "call")
        return {}

    def repeat(self, given: Mapping[str, str | None], defaults: Mapping[str, str]) -> None:
        """Takes the constructor's arguments by flag, with None for a value that is not known.

        `defaults` are those that the project gives every call, by the argument's name.
        """
        usual = {name.lower().replace("-", ""): value for name, value in defaults.items()}
        for flag, value in given.items():
            default = usual.get(flag.replace("-", ""))
            if default is not None and _is_same(flag, value, default):
                continue
            if flag == "--git-dir":
                self.arguments.append(GIT_DIR)
            elif value is None:
                self.unseen.append(flag)
            else:
                self.arguments.append(shlex.join([flag, value]))

    def command(self, *words: str) -> str:
        return hide_login(" ".join([shlex.join(self.start), *self.arguments, shlex.join(words)]))

    def call(self, function: str, *words: str) -> str:
        """The command for a function that takes the stack."""
        stack = ("--stack", self.stack) if self.stack != DEFAULT_STACK else ()
        return self.command(function, *stack, *words)

    def build_function(self, variant: str) -> list[str]:
        is_usual = variant in ("rocm", "cuda", "cpu")
        function = [f"build-{variant}"] if is_usual else ["build", "--variant", variant]
        return [*function, *self.loading, *self.secrets]

    def of_build(self, *words: str) -> str:
        """The command for another function of this call's build."""
        return self.call(*self.build, *words)

    def completed(self, text: str) -> str:
        """Adds what the commands in a text leave out, if it has any."""
        notes = ["Run it in the folder of --source."] if self.has_source else []
        if self.unseen:
            notes.append(f"Add your {' and '.join(self.unseen)}, which a module cannot spell.")
        has_command = shlex.join(self.start) in text
        return f"{text}\n  {' '.join(notes)}" if notes and has_command else text

    def lock(self, *update: str) -> str:
        words = list_argument("--update", update)
        return self.call("lock", *self.loading, *words, "export", "--path", self.lock_file)

    def init(self, backends: Sequence[str] = (), *options: str) -> str:
        variants = list_argument("--variants", backends)
        return self.command("init", *variants, *options, "export", "--path", ".")

    def stage(self, variant: str, platform: str, commit: str) -> str:
        build = self.call(*self.build_function(variant), "--platform", platform)
        return f"{build} with-version --version {_DESCRIBED} stage --commit {commit}"

    def manifest(self, variant: str, commit: str) -> str:
        return self.call("manifest", "--variants", variant, "--commit", commit)

    def inspect(self, step: str) -> str:
        inspect = self.command("inspect", "--as-json", "--file")
        return f"{self._export_refused()} && {inspect} refused/{shlex.quote(step)}/wheels/*.whl"

    def option(self, flag: str) -> str:
        return _OPTIONS.get(flag, flag)

    def untagged(self, subject: str, version: str) -> tuple[str, str]:
        return (
            f"a release needs its git tag, and a module cannot read the tags of {subject}",
            f"Add --tag v{version} to the call, if that is the commit's tag.",
        )

    def pass_checkout(self, name: str) -> str:
        from kiln.plan.revision import PROJECT

        if name == PROJECT:
            return "In a clone or a copy of it, add --source . to the call."
        return f"Only `kiln reproduce --source {name}=DIR` can take it from a folder."

    def other_kiln(self) -> str:
        return "To run that one, give `dagger -m` its checkout or git address."

    def repair_store(self) -> str:
        return "Call again. From a store in S3, first remove it with: kiln store verify --repair"

    def check_network(self) -> str:
        return f"Check that the Dagger engine can reach it, then try again. {BEHIND_A_MIRROR}"

    def free_disk(self, logs: Path) -> str:
        return "Free the disk of the Dagger engine."

    def pass_secret(self, name: str) -> str:
        return f"Pass it in --secrets, as a line {name}=VALUE."

    def full_log(self, log: Path) -> str:
        if not self.build or log.stem in ("toolchain", "system", "check"):
            return "The full log is in the trace above."
        return f"For the full log: {self.of_build('log', '--step', log.stem)}"

    def refused_output(self, folder: Path) -> str:
        return f"To look at it: {self._export_refused()}" if self.build else ""

    def force(self, step: str) -> str:
        return ""

    def bootstrap(self) -> str:
        return (
            " Give the Dagger engine a mirror of that registry, or name a copy of the image: put "
            f"--image-overrides IMAGE=REFERENCE {_BEFORE}."
        )

    def report_page(self, page: Path) -> str:
        return ""

    def pass_gpus(self) -> str:
        return "Run it with: kiln test --gpus all"

    def without_gpus(self) -> str:
        return ""

    def path(self, path: Path) -> str:
        return str(path.relative_to(SOURCE)) if path.is_relative_to(SOURCE) else super().path(path)

    def _export_refused(self) -> str:
        return self.of_build("refused", "export", "--path", "refused", "--wipe")


# A process of the module runs one function.
CALL = CallHints()


def list_argument(flag: str, items: Sequence[str]) -> list[str]:
    """The words that pass these items. Dagger reads each value of a list as a line of CSV."""
    quoted = ('"{}"'.format(t.replace('"', '""')) if {",", '"'} & {*t} else t for t in items)
    return [word for item in quoted for word in (flag, item)]


def as_typed(text: str) -> str:
    """Names the files of the uploaded copy as their owner does. Programs such as git quote them."""
    top = rf"(?<![\w./-]){re.escape(str(SOURCE))}"
    return re.sub(rf"{top}(?![\w/-])", "the project's folder", re.sub(f"{top}/", "", text))


@contextmanager
def reporting() -> Iterator[None]:
    """Show the caller kiln's own error, with hints that hold outside the module's container."""
    try:
        with using_hints(CALL):
            yield
    except Exception as raised:
        error = first_leaf(raised)
        if not isinstance(error, KilnError):
            raise
        # The SDK would log a traceback, which says nothing to the user.
        logging.getLogger("dagger.mod").disabled = True
        raise dagger.DaggerError(CALL.completed(as_typed(str(error)))) from None


def _installed(project: Path) -> dict[str, dict[str, Any]]:
    """A project's modules by name: those of Dagger 1.0, or else the toolchains of 0.21.

    Under -m, Dagger has not read these files, which may then hold anything.
    """
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        modules = tomllib.loads((project / "dagger.toml").read_text("utf-8"))["modules"]
        return {
            n: {**each, "settings": {**each.get("settings", {})}} for n, each in modules.items()
        }
    with suppress(OSError, ValueError, LookupError, TypeError):
        config = json.loads((project / "dagger.json").read_bytes())
        return {each["name"]: {} for each in config["toolchains"]}
    return {}


def _is_same(flag: str, value: str | None, default: str) -> bool:
    """Whether an argument is the project's default, as far as a module can tell."""
    if value and flag in ("--registry", "--storage"):
        return value.rpartition(":")[2] == default.rpartition(":")[2]
    return value in (None, default) or "$" in default
