"""The check action: starts a finished image, to prove that what it holds loads and can start.

Its output is a mark that the image has passed. An image store keeps marks as tags, and otherwise
the store keeps them as empty entries.
"""

import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import anyio
from packaging.utils import NormalizedName, canonicalize_name

from kiln import resources
from kiln.binaries.elf import printable
from kiln.checks import installed as checks
from kiln.errors import KilnError, first_leaf, hints
from kiln.execute.results import Facts, Output
from kiln.execute.runner import Run, Runner
from kiln.files import sha256_json
from kiln.plan.steps import VENV, AssemblyStep, Plan
from kiln.report import failure
from kiln.stack.fields import PLATFORMS
from kiln.store.protocol import Entry
from kiln.tasks import each, in_thread
from kiln.wheels.linking import Problem

# The KIND of an image store's tags for marks.
CHECKED = "checked"

# Runs a command in the image, and returns its exit code and output.
RunInImage = Callable[[Sequence[str]], Awaitable[tuple[int, str]]]
# Checks an image, given the way to run commands in it.
Trial = Callable[[RunInImage], Awaitable[None]]
# A command, and the seconds that it may take.
_Command = tuple[list[str], int]

_PYTHON = (f"{VENV}/bin/python", "-c")
_INSTALLED = re.compile("(?m)^kiln-installed (.*)")
_TIME_LIMIT = 600
# A wheel may hold a thousand libraries.
_LOADING_LIMIT = 3600


def marks(plan: Plan, step: AssemblyStep) -> list[str]:
    """The marks that count for this build. A release takes no check of the engine alone."""
    may_be_partial = "engine" in plan.steps and not plan.release
    return [_mark(plan, step, False), *([_mark(plan, step, True)] if may_be_partial else [])]


def _mark(plan: Plan, step: AssemblyStep, engine_only: bool) -> str:
    """A mark says which image was started, because a base image may fail without the engine."""
    started = "itself" if step.name == plan.target else plan.target
    return sha256_json(["checked", step.check_key, started, engine_only])


class Check(Runner):
    """The check of one assembled image. Only the target's is started, and it covers the base."""

    def __init__(
        self, run: Run, step: AssemblyStep, start: Callable[[Trial], Awaitable[None]]
    ) -> None:
        """`start` hands the image to a container engine, and calls the trial there."""
        super().__init__(run, step.check_key, f"{step.name}-checked", {})
        self.step, self._start = step, start
        self._image, self._wheels = run.results.images[step.name], run.results.wheels
        self._log = self.context.logs / "check.log"

    async def find(self, *, download: bool = False) -> Output | None:
        images, step, image = self.context.images, self.step, self._image
        for mark in marks(self.plan, step):
            if await images.find(CHECKED, mark, image) and (
                place := await images.find(step.name, step.key, image)
            ):
                return Output(image=image.held_by(place), is_checked=True)
            if not images.own and await self._is_noted(sha256_json([mark, image.digest])):
                return Output(image=image, is_checked=True)
        return None

    async def run(self) -> Output:
        """All but the engine is skipped if it passed before and opened no file of the engine's."""
        beneath = self._key_beneath_engine()
        engine_only = bool(beneath and not self.plan.release and await self._is_noted(beneath))

        async def trial(run: RunInImage) -> None:
            if await self._try(run, engine_only=engine_only) and beneath:
                await self._note(beneath, "base-checked")

        await self._start(trial)
        return self.passed(Facts(engine_only=engine_only))

    def passed(self, facts: Facts) -> Output:
        return Output(facts, image=self._image, is_new=True, is_checked=True)

    async def store(self, output: Output) -> Output:
        """Keep the image and its mark."""
        if not output.is_new:
            return output
        images, step, work = self.context.images, self.step, self.context.work
        mark = _mark(self.plan, step, output.facts.engine_only)
        image = await images.put(step.name, step.key, self._image, work)
        await images.put(CHECKED, mark, image, work)
        if not images.own:
            await self._note(sha256_json([mark, image.digest]), self.label)
        return replace(output, image=image)

    async def _is_noted(self, key: str) -> bool:
        found = await in_thread(self.context.stores.peek, key, self.context.work, self.warn)
        return found is not None

    async def _note(self, key: str, label: str) -> None:
        record = self.record(label, seconds=0, inputs={})
        await in_thread(self.context.stores.own.put, key, Entry(record, self.context.work))

    def _key_beneath_engine(self) -> str | None:
        """A hash of all of the image but the layers of the engine's wheel, if it has one."""
        if "engine" not in self.step.wheels:
            return None
        engine, config = self._wheels["engine"], self._image.config
        layers = zip(config["rootfs"]["diff_ids"], config["history"], strict=True)
        others = [each for each, made in layers if not made["created_by"].endswith(engine.filename)]
        # What other packages can learn of the engine without opening its files.
        tops = [top for top in engine.wheel.tops if not top.endswith(".dist-info")]
        outside = [engine.wheel.name, tops, engine.wheel.entry_points]
        inputs = self.step.check_inputs
        return sha256_json(
            ["checked beneath the engine", inputs, config["config"], others, outside]
        )

    async def _try(self, run: RunInImage, *, engine_only: bool) -> bool:
        """Returns whether the other packages were tried, and opened no file of the engine's."""
        step = self.step

        async def attempt(command: Sequence[str], limit: int = _TIME_LIMIT) -> tuple[int, str]:
            with anyio.move_on_after(limit):
                return await run(command)
            return 124, f"error: it did not end within {limit} s"

        others, on_top = [name for name in step.wheels if name != "engine"], list[_Command]()
        if "engine" in step.wheels:
            engine = self._wheels["engine"].filename
            watching = [*_PYTHON, _script("watch.py"), engine]
            without = f"--without={engine}"
            below = [] if engine_only else self._commands(others, without, start=watching)
            on_top = self._commands(["engine"], "--only", is_top=True)
        else:
            below = self._commands(others, is_top=True)
        try:
            ended = await each(lambda both: attempt(*both), [*below, *on_top])
        except ExceptionGroup as group:
            raise first_leaf(group) from None
        outputs = [self._output_of(code, _INSTALLED.sub("", text, 1)) for code, text in ended]
        for warning in re.findall("(?m)^kiln-warning (.*)", "\n".join(outputs)):
            self.warn(
                f"{step.name}: {warning}. If that is expected, give its component `imports: []`"
            )
        self._judge_float_mode("\n".join(outputs))
        ours = {
            canonicalize_name(self._wheels[name].wheel.name): name
            for name in step.wheels
            if name in self._wheels
        }
        self._judge_installed(ended[-1][1], ours)
        self._judge_loading("\n".join(outputs), ours)
        if step.check:
            self._output_of(*await attempt(step.check))
        return bool(below) and all("\nkiln-unopened\n" in text for text in outputs[: len(below)])

    def _commands(
        self, steps: Sequence[str], *options: str, start: Sequence[str] = (), is_top: bool = False
    ) -> list[_Command]:
        """One loads the steps' libraries. Another imports them, as an import may print anything.

        With `is_top`, the second first lists the image's packages, and it also checks the entry
        point, the command and the health check. Each command costs a container.
        """
        backend = self.plan.toolchain.backend if self.plan.toolchain else "cpu"
        files = {name: self._wheels[name].filename for name in steps if name in self._wheels}
        prebuilt = {step.name for step in self.plan.build_steps if step.prebuilt}
        loading = [*start, *_PYTHON, _script("loading.py"), backend, *options, *files.values()]
        loading += [f"--prebuilt={file}" for name, file in files.items() if name in prebuilt]
        imports = self.step.imports
        arguments = [f"--module={module}" for name in steps for module in imports.get(name, ())]
        # A component may need a GPU to import, so it only has to if the stack names its modules.
        for name, file in files.items():
            if name not in imports:
                arguments.append(file if name == "engine" else f"--optional={file}")
            # A vendor's scripts often need packages that only some of its users install.
            if imports.get(name) if name == "engine" else name not in {*imports, *prebuilt}:
                arguments.append(f"--scripts={file}")
        arguments += [
            f"--prefix-file={path}" for path, n in self._prefix_files.items() if n in steps
        ]
        if is_top:
            commands = checks.commands_of(self._image.config["config"])
            arguments.append(f"--commands={json.dumps(commands)}")
            skipped = (
                name for name, listed in imports.items() if name in self._wheels and not listed
            )
            arguments += [f"--unimported={self._wheels[name].filename}" for name in skipped]
        scripts = [*["installed.py"] * is_top, *resources.PROBE_FILES]
        probe = [*start, *_PYTHON, _script(*scripts), *arguments]
        has_none = "--only" in options and not any(self._wheels[n].facts.libraries for n in files)
        loads = [] if has_none else [(loading, _LOADING_LIMIT)]
        return [*loads, *([(probe, _TIME_LIMIT)] if arguments else [])]

    @cached_property
    def _prefix_files(self) -> dict[str, str]:
        """Maps each dynamic binary and each program of the install prefixes to its step."""
        found, machine = dict[str, str](), PLATFORMS[self.plan.platform]
        for name in self.step.prefixes:
            facts = self.outputs[name].facts
            paths = [e.path for e in facts.libraries if e.machine == machine and e.needed]
            others = {each.path for each in facts.libraries} - {*paths}
            paths += [path for path in facts.prefix.get("programs", ()) if path not in others]
            found |= dict.fromkeys(paths, name)
        return found

    def _output_of(self, code: int, output: str) -> str:
        """Log what a command printed, and raise an error if it failed."""
        with self._log.open("a") as stream:
            stream.write(output)
        if broken := [json.loads(e) for e in re.findall("(?m)^kiln-cannot-start (.*)", output)]:
            raise KilnError(
                "\n".join(
                    f"the {self.step.name} image cannot use {subject}: {printable(cause)}"
                    for subject, cause in broken
                ),
                "Correct it in the stack's `runtime` or in the project, or add what it lacks to "
                f"runtime.packages or runtime.python_packages. {hints().full_log(self._log)}",
            )
        if code:
            module = re.search("(?m)^kiln-failed (.*)", output)
            output = output[: module.start()] if module else output
            raise KilnError(
                f"the {self.step.name} image failed its check with exit code {code}"
                + (f", as {module[1]} does not import:\n" if module else ":\n")
                + failure.first_error(output)[1],
                "If a package is missing, add it to the stack's runtime.packages or "
                f"runtime.python_packages. {hints().full_log(self._log)}",
            )
        return output

    def _judge_installed(self, output: str, ours: Mapping[NormalizedName, str]) -> None:
        """`ours` maps each package that the build made to its step."""
        listing = _INSTALLED.findall(output)[0]
        installed = checks.Installed.model_validate_json(listing)
        # An image that provides packages has its owner's conflicts, which no stack can mend.
        within = VENV if self.plan.toolchain and self.plan.toolchain.provides else ""
        built = [self._wheels[name].wheel for name in ours.values()]
        checks.check_installed(installed, built, self.step.conflicts, within)
        # Files that the stack's own wheels share were reported before the image was made.
        shared = {
            path: owners
            for path, owners in installed.shared_files.items()
            if {*map(canonicalize_name, owners)} - ours.keys()
        }
        for warning in checks.conflict_warnings(shared, self.step.shared_files):
            self.warn(warning)

    def _judge_float_mode(self, output: str) -> None:
        """Warn of an import that flushes subnormals, unless a step has named the library."""
        libraries = (e for name in self.step.wheels for e in self.outputs[name].facts.libraries)
        modules = re.findall("(?m)^kiln-flushes (.*)", output)
        if modules and not any(each.changes_float_mode for each in libraries):
            self.warn(
                f"{self.step.name}: importing {modules[0]} makes the whole process flush subnormal "
                "numbers to zero. Look for a library of it that was linked with -ffast-math"
            )

    def _judge_loading(self, output: str, ours: Mapping[NormalizedName, str]) -> None:
        """Only a fault in a step's own output is an error. Any other problem gets a warning."""
        step, faults, doubts = self.step, dict[str, list[Problem]](), dict[str, list[Problem]]()
        every = [pattern for patterns in step.optional_libraries.values() for pattern in patterns]
        for line in re.findall("(?m)^kiln-unloadable (.*)", output):
            package, path, cause, missing, is_fault = json.loads(line)
            name = ours.get(canonicalize_name(package)) or self._prefix_files.get(path)
            optional = step.optional_libraries.get(name, ()) if name else every
            found = faults if name and is_fault else doubts
            problems = checks.unexcused([Problem(path, cause, missing)], optional)
            found.setdefault(name or package, []).extend(problems)
        for problems in filter(None, doubts.values()):
            more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
            text = f"{step.name}: {problems[0]}{more}. {checks.LOADING_OVERRIDE}"
            self.warn(text.removesuffix("."))
        for name, problems in faults.items():
            checks.refuse_unloadable(name, problems)


def _script(*names: str) -> str:
    """The code of the last of these scripts, for `python -c`. It can import those before it."""
    *modules, main = ((name[:-3], (resources.DOCKER / name).read_text()) for name in names)
    # The working folder is the user's, and must not hide a module of the standard library.
    lines = ["import sys", "sys.path[:] = filter(None, sys.path)", "import types"]
    for name, text in modules:
        lines.append(f"sys.modules[{name!r}] = types.ModuleType({name!r})")
        lines.append(f"exec({text!r}, vars(sys.modules[{name!r}]))")
    return "\n".join([*lines, main[1]])
