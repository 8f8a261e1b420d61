"""The compile action: runs one step's container, and suggests a fix for one that fails."""

import json
import posixpath
import re
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePath

import anyio

from kiln.builders.protocol import SESSION_LOG, Need, Task
from kiln.errors import KilnError, MissingRequirementsError, NoGpuCodeError, OfflineError, hints
from kiln.execute.budget import Budget
from kiln.execute.results import Facts, Output
from kiln.execute.wheels import BuildRunner, named_refs, shared_as
from kiln.files import link_or_copy, sha256_json
from kiln.plan.steps import MAIN_SOURCE, VERSION, BuildStep
from kiln.report import failure
from kiln.report.profile import Activity, timed
from kiln.report.progress import LiveStatus
from kiln.sources import switches
from kiln.sources.kinds import Download, FolderSource
from kiln.sources.tree import Listing, Tree, bringing_back, date_by_content
from kiln.tasks import in_thread
from kiln.wheels.rewrite import made_from_placeholder
from kiln.wheels.stamp import version_files

# Below this size, installing a wheel in each step is quicker than one more container.
SHARED_SIZE = 16 << 20
# A container ends itself at its timeout, with a whole log. This much later, kiln stops waiting.
_GRACE_SECONDS = 60
_LOST_CACHE = (
    "sccache started empty, though the step was built before. Either this builder is another, or "
    "it has collected its cache, as BuildKit and Dagger do by default after two days. To keep the "
    "cache, use --sccache, or see docs/caching.md."
)
_MEND_SDIST = (
    "pip must be able to build the sdist. If it lacks a file, list that in MANIFEST.in or in the "
    "back end's settings. To release wheels alone, give the engine `sdist: false`."
)

# As GCC and clang name a warning that -Werror made an error.
_WERROR = re.compile(r"(?m)^.*\.(c|cc|cpp|cxx|h|hpp):\d+.*\[-Werror(?:=|,-W)([\w+-]+)=?\]$")
# Where a step's container has its source. A compiler may also name a file from there, with a line.
_SOURCE = "/build/src/"
_FILE = re.compile(rf"(?<![\w./@+-])(?:{_SOURCE}[\w./@+-]*\w|[\w./@+-]+(?=[:(]\d))")
_OTHER_TOOLKIT = "CUDA compiler and CUDA toolkit headers are incompatible"
_NO_HEADER = re.compile(r"fatal error: (\S+): No such file")


class Compile(BuildRunner):
    stores_refused = True
    activity = "lay out the dependencies, and measure the output"

    @property
    def subject(self) -> BuildStep:
        return self.step.for_container

    async def fetch(self) -> None:
        for kept, laid_out in self._copies():
            _move(kept, laid_out)
        for warning in await self.context.fetcher.fetch_all(self.subject.sources, self.task.source):
            self.warn(warning)

    @asynccontextmanager
    async def turn(self, budget: Budget | None) -> AsyncIterator[None]:
        """With a budget, the job count follows from the compile's share of the memory."""
        if budget is None:
            yield
            return
        self.context.progress.describe(self.step.name, "needs memory, or a place among --parallel")
        async with budget.claim(self.step) as jobs:
            self.task = replace(self.task, jobs=jobs, measures=False)
            yield

    async def prepare(self) -> tuple[BuildStep, Task]:
        """Lay out the dependencies' outputs, and return what the builder is to be given."""
        assert self.shared.toolchain is not None
        step, toolchain = self.subject, self.plan.steps["toolchain"]
        # A step that is reused from another Python's plan keeps that Python's toolchain.
        if step.toolchain.inputs == toolchain.inputs:
            step = step.on(self.shared.toolchain)
        return step, await in_thread(self._lay_out_needs)

    async def run_container(self) -> Facts:
        """Leaves the output in the task's folder, and returns what the container reported."""
        status = LiveStatus(self.step.name, [self.task.log, self.context.logs / SESSION_LOG])
        self.context.progress.follow(self.step.name, status.latest)
        step, task = await self.prepare()
        limit = step.timeout and step.timeout + _GRACE_SECONDS
        try:
            with timed("run the container") as call, anyio.move_on_after(limit) as scope:
                await self.context.builder.run(step, task)
        finally:
            for kept, laid_out in self._copies():
                _move(laid_out, kept)
        if scope.cancelled_caught and step.timeout:
            raise failure.timed_out(f'step "{step.name}"', step.timeout, task.log)
        shutil.move(task.out / "build.log", task.log)
        return self._take_report(call)

    async def run(self) -> Output:
        step, task = self.subject, self.task
        facts, folder = await self.run_container(), self.new_folder()
        if step.placeholders and step.output == "wheels" and not facts.verbatim_read:
            facts = await in_thread(self._with_placeholders, facts)
        if facts.verbatim_read:
            return self.made(folder, facts)
        task.out.replace(folder)
        await in_thread(self.refuse_secrets, folder)
        if not step.lacks_kernels:
            facts = await in_thread(self.measured, folder, facts)
        with timed("wait for toolchain", awaited="toolchain"):
            await self.shared.toolchain_stored.wait()
        return await in_thread(self.made, folder, facts, None, self._toolchain_digest(facts))

    async def judge(self, output: Output) -> None:
        if not output.facts.verbatim_read:
            await super().judge(output)

    def _copies(self) -> Iterator[tuple[Path, Path]]:
        """Where each folder source's copy is kept between builds, and where this build has it.

        A build moves the copy to itself, so no other build can change it meanwhile.
        """
        if (top := self.context.source_copies) and not self.context.without_sccache:
            for name, source in self.subject.sources.items():
                if isinstance(source, FolderSource):
                    yield top / f"{self.step.name}--{name}", self.task.source / name

    def _take_report(self, call: Activity) -> Facts:
        """Remove the container's report from its output, and repeat the warnings in it."""
        name, file = self.step.name, self.task.out / "report.json"
        report = json.loads(file.read_bytes())
        file.unlink()
        call.add_container(report.get("seconds", 0), report.get("compiles", ()))
        if (facts := Facts.of(report)).verbatim_read:
            return facts
        for warning in facts.warnings:
            self.warn(f"{name}: {warning}")
        if report.get("cache_was_empty") and name in self.shared.last_builds and facts.sccache:
            self.context.progress.say(f"note: {name}: {_LOST_CACHE}")
        if report["online"] and not self.step.network:
            raise KilnError(
                f'"{name}" had a network, so its output cannot be stored as offline',
                "Use another builder, or set network: true.",
            )
        return replace(
            facts,
            network="on, as the stack asks" if report["online"] else "off",
            named_in=named_refs(self.step),
            shared_as=shared_as(self.plan, self.context) if facts.native else None,
        )

    def _with_placeholders(self, facts: Facts) -> Facts:
        """`facts`, with what became of the placeholders in the wheel. It blocks."""
        (wheel,) = self.task.out.glob("wheels/*")
        version = self.step.deferred_version
        if (names := version_files(wheel, version) if version else []) is None:
            return Facts(verbatim_read=[VERSION])
        made = made_from_placeholder(wheel, self.subject.placeholders)
        return replace(facts, version_files=names, made_from_placeholder=made)

    def _toolchain_digest(self, facts: Facts) -> str:
        """A toolchain that was never exported has no digest, so its packages stand for it."""
        if image := self.shared.results.images.get("toolchain"):
            return image.digest
        return f"packages:{sha256_json([facts.system_packages, facts.python_packages])}"

    def _lay_out_needs(self) -> Task:
        """Returns the task, with the large wheels that its builder is to install. It blocks."""
        task, installs = self.task, []
        task.needs.mkdir()
        for name in self.subject.dependencies:
            output, folder = self.outputs[name], None
            record = output.files.record
            is_large = output.facts.wheel is not None and record.size >= SHARED_SIZE
            is_shared = is_large and not self.step.reads_needs
            (task.needs / name).mkdir()
            if not (is_shared and all(map(self.context.builder_has, record.files.values()))):
                entry = output.files.entry()
                folder = entry.lasting or entry.folder
                for file, sha256 in record.files.items():
                    if is_shared:
                        link_or_copy(entry.folder / file, task.large_needs / name / file)
                    else:
                        _copy(entry.folder / file, task.needs / name / file, sha256)
            if is_shared:
                ((file, sha256),) = record.files.items()
                installs.append(Need(name, PurePath(file).name, sha256, folder))
        return replace(task, installs=tuple(installs))


def _move(folder: Path, target: Path) -> None:
    """It fails if another build has taken the folder, or has filled the target. That costs time."""
    with suppress(OSError):
        target.parent.mkdir(exist_ok=True)
        folder.rename(target)


def _copy(source: Path, target: Path, sha256: str) -> None:
    """A copy, because a link would share its time with the store's file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    target.chmod(0o755 if source.stat().st_mode & 0o100 else 0o644)
    date_by_content(target, sha256)


def add_switches(error: KilnError, step: BuildStep, task: Task) -> None:
    """Add to an error the line of the stack that the step's scripts or its log point to."""
    reason, toolkits = "The project has a switch for that", _toolkits(step)
    error.cause = _with_users_files(error.cause, step)
    if step.is_sdist and not isinstance(error, MissingRequirementsError):
        error.next_step = f"{_MEND_SDIST} {error.next_step}"
        return
    if isinstance(error, NoGpuCodeError) and not step.prebuilt:
        lines = switches.for_gpu(_scripts(step, task), step.env["KILN_BACKEND"], step.env)
    elif isinstance(error, OfflineError):
        lines = switches.for_source_build(_scripts(step, task), step.env)
    elif warning := _WERROR.search(error.cause):
        lines = [_allowing(warning[2], step, task, is_c=warning[1] == "c")]
        reason = "The project makes that warning an error, and a flag allows it"
    elif isinstance(step.source, FolderSource) and (header := _left_out(error, step.source.tree)):
        patterns = bringing_back([header], step.source.tree.files)
        lines = [f"source: {{exclude: {json.dumps(patterns)}}}"]
        reason = f"{header} exists, but git ignores it or `exclude` leaves it out"
    elif extra := _lacking(error, step):
        # Without a version, the lock would take the newest toolkit's wheel, not the compiler's.
        same = f"=={toolkits[0]}.*" if toolkits else ""
        lines = [f'python_packages: ["cuda-toolkit[{extra}]{same}"]']
        reason = "That header is in a wheel of NVIDIA's"
    elif _OTHER_TOOLKIT in error.cause and len(toolkits) > 1:
        compiler, headers = toolkits[0], toolkits[-1]
        lines = [
            f'python_packages: ["cuda-toolkit[cccl,crt,nvcc,nvvm]=={headers}.*"]',
            f'python_packages: ["cuda-toolkit=={compiler}.*"]',
        ]
        reason = f"The step's packages brought CUDA {headers}, and its nvcc is of CUDA {compiler}"
    else:
        return
    if lines:
        error.next_step = (
            f'{reason}. Add to "{step.name}" in the stack:\n'
            + "  or\n".join(f"    {line}\n" for line in lines[:3])
            + f"  If that does not help: {error.next_step}"
        )


def _with_users_files(text: str, step: BuildStep) -> str:
    """Names each file of a folder source by its place in the project, and not in the container."""
    if not isinstance(source := step.source, FolderSource):
        return text

    def renamed(found: re.Match[str]) -> str:
        path = posixpath.normpath(posixpath.join(_SOURCE, step.subdirectory, found[0]))
        name = path.removeprefix(_SOURCE)
        return hints().path(source.tree.folder / name) if name in source.tree.files else found[0]

    return _FILE.sub(renamed, text)


def _left_out(error: KilnError, tree: Tree) -> str | None:
    """The missing header, if it lies in the source's folder and the step did not get it."""
    if not (header := _NO_HEADER.search(error.cause)):
        return None
    end = posixpath.normpath(f"/{header[1].lstrip('/')}")
    every = Listing(tree.folder, tree.folder, ["!*"], ())
    hidden = (every.tracked | every.untracked).difference(tree.files)
    found = (name for name in hidden if f"/{name}".endswith(end) and "site-packages/" not in name)
    return min(found, default=None)


def _toolkits(step: BuildStep) -> list[str]:
    """The releases of CUDA that the step's layers install from wheels, the toolchain's first."""
    installed = "\n".join(layer.requirements for layer in step.image.layers)
    return list(dict.fromkeys(re.findall(r"(?m)^cuda-toolkit==(\d+\.\d+)", installed)))


def _lacking(error: KilnError, step: BuildStep) -> str | None:
    header = step.env.get("KILN_BACKEND") == "cuda" and _NO_HEADER.search(error.cause)
    return switches.cuda_extra_of(header[1]) if header else None


def _allowing(warning: str, step: BuildStep, task: Task, *, is_c: bool) -> str:
    with task.log.open("rb") as log:
        is_in_link = any(line.startswith(b"lto1: ") for line in log)
    if is_in_link:
        variable = "LDFLAGS"
    elif any(name == "CMakeLists.txt" for name, _ in _scripts(step, task)):
        variable = "CFLAGS" if is_c else "CXXFLAGS"
    else:
        # CMake ignores this one. But for the other two, setuptools drops Python's own -O2.
        variable = "CPPFLAGS"
    return switches.with_flag(variable, f"-Wno-error={warning}", step.env)


def _scripts(step: BuildStep, task: Task) -> switches.Scripts:
    if isinstance(step.source, FolderSource):
        return switches.scripts_in(step.source.tree.folder, step.source.tree.files)
    if not (fetched := task.source / MAIN_SOURCE).exists():
        return ()
    if isinstance(step.source, Download):
        return switches.scripts_in_archive(fetched / step.source.filename)
    return switches.scripts_in(fetched)
