"""The actions that make a step's wheel without a container: download, bundle, repair, finalize.

Their base class also measures and judges what a container compiled.
"""

import gzip
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from kiln.binaries import library
from kiln.binaries.library import Library
from kiln.builders.protocol import Task
from kiln.checks import installed
from kiln.checks import wheel as checks
from kiln.errors import InputError, KilnError, hints
from kiln.execute.context import Context
from kiln.execute.results import Facts, Output, StoredFiles
from kiln.execute.runner import Run, Runner, refused_folder
from kiln.files import link_files, sha256_json
from kiln.plan import cache_versions
from kiln.plan.actions import Action
from kiln.plan.steps import PREFIX_FILE, BuildStep, Plan
from kiln.sources.kinds import FolderSource
from kiln.stack.fields import PLATFORMS
from kiln.store.directory import DirectoryStore
from kiln.store.protocol import Entry
from kiln.tasks import in_thread
from kiln.wheels import linking, metadata, repair, rewrite, tags
from kiln.wheels.stamp import stamp, with_version

_SHOWN_PROBLEMS = 5
_MEND_THE_BUILD = "Fix the part of the build that makes that file."


class BuildRunner(Runner):
    """An action of a component, the kernels or the engine."""

    def __init__(self, run: Run, action: Action, task: Task) -> None:
        assert isinstance(action.step, BuildStep)
        self.action, self.step, self.task = action, action.step, task
        label = self.step.name if action.is_last else f"{self.step.name}-{action.kind}"
        super().__init__(run, action.key, label, self.subject.inputs)
        self.machine = PLATFORMS[self.plan.platform]

    @property
    def subject(self) -> BuildStep:
        """The step as far as this action takes it."""
        return self.step

    async def judge(self, output: Output) -> None:
        await self._check_named_refs(output.facts)
        if self.subject.lacks_kernels:
            return
        try:
            warnings = await in_thread(self._check, output)
        except KilnError as error:
            await in_thread(self._set_aside, error, output)
            raise
        for warning in warnings if self.action.is_last else ():
            self.warn(f"{self.step.name}: {warning}")

    def put(self, entry: Entry) -> Entry:
        stores, work = self.context.stores, self.context.work
        if self.step.name in self.plan.forced:
            # The step's last action reports a difference for all of them.
            warn = self.warn if self.action.is_last else lambda _: None
            return stores.put_forced(self.key, entry, work, warn)
        earlier = self.action.previous if self.action.kind == "finalize" else None
        like = (earlier.key, self.previous.files.entry()) if earlier else None
        return stores.put(self.key, entry, work, self.warn, like)

    def measured(self, folder: Path, facts: Facts) -> Facts:
        """`facts`, with what the output's files show. It blocks."""
        try:
            if self.step.prefix:
                libraries = library.of_tar(tar := folder / PREFIX_FILE)
                contents = installed.prefix_contents(tar, self.step.prefix)
                paths = checks.build_paths(tar, libraries)
                return replace(facts, libraries=libraries, prefix=contents, build_paths=paths)
            if self.step.output == "files":
                return replace(facts, libraries=library.of_folder(folder / "files"))
            (wheel,) = folder.glob("wheels/*")
            if self.step.prebuilt:
                libraries, paths = library.of_wheel(wheel, None, linkage=True), {}
            else:
                libraries = linking.of_built_wheel(wheel)
                paths = checks.build_paths(wheel, libraries)
        except InputError as error:
            return replace(facts, unreadable=error.cause)
        unloadable = self._unloadable(wheel, libraries)
        return replace(facts, libraries=libraries, unloadable=unloadable, build_paths=paths)

    def continued(self, folder: Path, facts: Facts, hashes: dict[str, str] | None = None) -> Output:
        """A new output that was made from the previous action's. It blocks."""
        assert self.action.previous is not None
        record, is_new = self.previous.files.record, self.previous.is_new
        facts = replace(facts, made_from=[*facts.made_from, self.action.previous.key], compiles=())
        if not is_new:
            # No compiler ran in this build.
            facts = replace(facts, jobs=None, sccache={}, hip={}, uncached=None)
        return self.made(folder, facts, hashes, record.toolchain, record.seconds if is_new else 0)

    def refuse_secrets(self, folder: Path) -> None:
        """An output that holds a secret is kept nowhere, so this comes before it is stored."""
        secrets = self.context.secrets
        for file in filter(Path.is_file, sorted(folder.rglob("*"))) if secrets.values else ():
            if file.suffix == ".whl":
                checks.check_for_secrets(file, secrets)
            opener: Callable[[Path, str], Any] = gzip.open if self.step.is_sdist else open
            with opener(file, "rb") as stream:
                secrets.refuse_in(stream, f'{file.name} of "{self.step.name}"')

    def _unloadable(self, wheel: Path, libraries: list[Library]) -> list[linking.Problem]:
        own = [each for each in libraries if each.machine == self.machine]
        seen = [
            self.outputs[name] for name in self.step.dependencies if self.outputs[name].facts.wheel
        ]
        needed = {name for each in own for name in each.needed}
        # The dependencies' wheels are downloaded only if it links to one of their libraries.
        is_linked = any(needed & each.names for other in seen for each in other.facts.libraries)
        others = {each.files.path(): each.facts.libraries for each in seen if is_linked}
        return linking.problems(wheel, own, others, [each.wheel.name for each in seen])

    def _check(self, output: Output) -> list[str]:
        """Returns the warnings."""
        step, facts = self.step, output.facts
        if facts.unreadable:
            raise KilnError(f'"{step.name}": {facts.unreadable}', _MEND_THE_BUILD)
        if facts.made_from_placeholder:
            raise KilnError(
                f'{facts.made_from_placeholder} of "{step.name}" was made from a verbatim file, '
                "and is no plain copy",
                'Take that file out of the source\'s `verbatim`, with a pattern like "!FILE".',
            )
        checks.check_libraries(self.plan, step, facts.libraries)
        shared = shared_as(self.plan, self.context) or facts.shared_as
        # The kernels' own step gives the warning, but a store may hold only the engine's wheel.
        checks.check_native_cpu(step, facts.native_kernels, shared)
        warnings = checks.check_native_cpu(step, facts.native, shared)
        problems = installed.unexcused(facts.unloadable, step.optional_libraries)
        # Nobody here can mend a vendor's wheel, so the image's check decides on it.
        certain = [each for each in problems if each.is_certain and not step.prebuilt]
        installed.refuse_unloadable(step.name, certain)
        tried = installed.unexcused(facts.load_failures, step.optional_libraries)
        installed.refuse_unloadable(step.name, tried)
        for each in problems[:_SHOWN_PROBLEMS]:
            warnings.append(f"{each}. {installed.LOADING_OVERRIDE}".removesuffix("."))
        if facts.wheel:
            size = output.files.record.size
            checks.check_wheel(
                self.plan, step, output.filename, size, facts.wheel, output.files.path
            )
        # The kernels' flaws are named with the engine's wheel, which ships them.
        if step.output != "files":
            found = facts.libraries, facts.unoptimised, facts.build_paths
            warnings += checks.flaws(self.plan, step, *found)
        return warnings + checks.unmatched_patterns(step, facts.libraries)

    async def _check_named_refs(self, facts: Facts) -> None:
        """Check each `named_in` that the output's own container did not. This needs the source."""
        step = self.step
        if not (due := [each for each in named_refs(step) if each not in facts.named_in]):
            return
        patches = (line for _, patch in step.patches for line in patch.splitlines())
        added = b"\n".join(line for line in patches if line.startswith(b"+"))
        async with self.context.fetcher.opened(step.source) as read:
            for variable, file, ref in due:
                if ref not in (await in_thread(read, file) or "") and ref.encode() not in added:
                    raise KilnError(
                        f'"{step.name}": the input {variable} is at {ref}, which {file} does not '
                        "name",
                        "Give the input the ref that this source asks for.",
                    )

    def _set_aside(self, error: KilnError, output: Output) -> None:
        """Copy a refused output to where the user can look at it, unless it holds a secret."""
        if output.files.is_local:
            with suppress(KilnError, OSError):
                self.refuse_secrets(made := output.files.entry().folder)
                folder = link_files(made, refused_folder(self.step.name, self.context))
                error.next_step += f"\n  {hints().refused_output(folder)}"


class Download(BuildRunner):
    """Fetches a prebuilt wheel. Nothing of this build is in it, so it can hold no secret."""

    async def fetch(self) -> None:
        self._folder = self.new_folder()
        await self.context.fetcher.fetch(self.step.source, self._folder / "wheels")

    async def run(self) -> Output:
        return await in_thread(self._describe)

    def _describe(self) -> Output:
        (wheel,) = self._folder.glob("wheels/*")
        facts = self.measured(self._folder, Facts())
        if not facts.unreadable:
            warnings = checks.check_libraries(self.plan, self.step, facts.libraries)
            facts = replace(facts, warnings=warnings, wheel=metadata.summary_of(wheel))
        for warning in facts.warnings:
            self.warn(f"{self.step.name}: {warning}")
        # The download was checked against that hash.
        return self.made(self._folder, facts, {f"wheels/{wheel.name}": self.step.source.pin})


class Bundle(BuildRunner):
    """Adds the kernels to the engine's compiled wheel, so that new kernels need no container."""

    stores_refused = True

    @property
    def subject(self) -> BuildStep:
        return self.step.raw

    async def run(self) -> Output:
        return await in_thread(self._bundle)

    def _bundle(self) -> Output:
        kernels, folder = self.outputs["kernels"], self.new_folder()
        files = kernels.files.entry().folder / "files"
        wheel = self.previous.files.path()
        _, names = rewrite.add_kernels(wheel, files, self.machine, folder / "wheels")
        self.refuse_secrets(folder)
        for each in (self.previous, kernels):
            repair.add_kept(each.files.entry().folder, folder)
        facts = replace(
            self.previous.facts,
            linked=[*self.previous.facts.linked, *kernels.facts.linked],
            kernel_files=names,
            native_kernels=kernels.facts.native,
            unoptimised={**self.previous.facts.unoptimised, **kernels.facts.unoptimised},
            shared_as=self.previous.facts.shared_as or kernels.facts.shared_as,
        )
        return self.continued(folder, self.measured(folder, facts))


class Repair(Runner):
    """Copies libraries into a raw wheel. Its output outlasts a new version and a verbatim edit."""

    def __init__(self, run: Run, step: str, raw: Output, needs: repair.Needs) -> None:
        inputs = {
            "wheel": raw.files.record.files,
            "repair": sha256_json([needs.copies, needs.patches, needs.kept_folders]),
            "kiln": {"repair": cache_versions.REPAIR, "zlib": cache_versions.deflate_identity()},
        }
        super().__init__(run, sha256_json(["repair", inputs]), f"{step}-repair", inputs)
        self._step, self._raw, self._needs = step, raw, needs

    async def run(self) -> Output:
        return await in_thread(self._repair)

    def _repair(self) -> Output:
        folder, raw, patchelf = self.new_folder(), self._raw.files, repair.find_patchelf()
        try:
            wheel = repair.repair(
                raw.path(), self._needs, raw.entry().folder, patchelf, folder / "wheels"
            )
            libraries = linking.of_built_wheel(wheel)
        except KilnError as error:
            raise KilnError(f'"{self._step}": {error.cause}', error.next_step) from None
        paths = checks.build_paths(wheel, libraries)
        return self.made(folder, Facts(libraries=libraries, build_paths=paths))


class Finalize(BuildRunner):
    """Turns a raw wheel into the step's wheel: its copies, verbatim files, version, pins, tag."""

    async def fetch(self) -> None:
        if self.step.verbatim and isinstance(self.step.source, FolderSource):
            self._verbatim = await in_thread(self.step.source.verbatim_files.contents)

    async def run(self) -> Output:
        step, facts, files = self.step, self.previous.facts, self.previous.files
        assert step.stamp is not None
        requires = await in_thread(lambda: metadata.read(files.path()).requires)
        pinned = [each for name in step.pinned for each in self.outputs[name].facts.libraries]
        needs = step.stamp.needs(facts.libraries, facts.linked, requires, tags.names_of(pinned))
        if step.stamp.repairs and needs.patches:
            runner = Repair(self.shared, step.name, self.previous, needs)
            repaired = await self.shared.output_of(runner)
            files, found = repaired.files, repaired.facts
            facts = replace(facts, libraries=found.libraries, build_paths=found.build_paths)
            facts = replace(facts, made_from=[*facts.made_from, runner.key])
        return await in_thread(self._finalize, files, facts, needs)

    def _finalize(self, files: StoredFiles, facts: Facts, needs: repair.Needs) -> Output:
        step, wheel = self.step, files.path()
        assert step.stamp is not None
        if step.verbatim:
            raw, wheel = wheel, self.task.folder / wheel.name
            filled = self._fill(raw, wheel)
            checks.check_for_secrets(wheel, self.context.secrets, filled)
            libraries = [*facts.libraries, *self._libraries_among(wheel, filled)]
            facts = replace(facts, libraries=libraries, verbatim_files=sorted(filled))
        if step.verbatim or facts.kernel_files:
            # These get a layer of their own, which an edit to a verbatim file leaves as it is.
            apart = {*facts.kernel_files, *(each.path for each in facts.libraries if step.verbatim)}
            names = rewrite.kernels_in_package(wheel, apart - {*facts.verbatim_files})
            digest = rewrite.kernels_hash(wheel, names)
            facts = replace(facts, kernel_files=names, kernels_hash=digest)
        pinned = [self.outputs[name] for name in step.pinned]
        folder, hashes, warnings = self.new_folder(), dict[str, str](), list[str]()
        wheel = stamp(
            wheel,
            facts.libraries,
            step.stamp,
            step.content_key,
            metadata.versions_of(each.wheel for each in pinned),
            replace(needs, libraries=facts.libraries).provided,
            folder / "wheels",
            warnings.append,
            hashes,
        )
        if step.stamp.is_engine and (problem := metadata.version_disagreement(wheel)):
            warnings.append(f"{problem}. Read it with importlib.metadata.version()")
        for warning in warnings:
            self.warn(f"{step.name}: {warning}")
        warnings = list(dict.fromkeys([*facts.warnings, *warnings]))
        facts = replace(facts, warnings=warnings, wheel=metadata.summary_of(wheel))
        return self.continued(folder, facts, {f"wheels/{wheel.name}": hashes[wheel.name]})

    def _fill(self, raw: Path, target: Path) -> dict[str, bytes]:
        """Write the wheel with the real files and version. Returns the replaced members."""
        contents = {name: self._verbatim.pop(name) for name in self.step.verbatim}
        version, names = self.step.deferred_version, self.previous.facts.version_files
        with ZipFile(raw) as archive:
            versioned = {n: with_version(archive.read(n), version) for n in names if version}
        return rewrite.fill_verbatim(raw, contents, target, versioned)

    def _libraries_among(self, wheel: Path, members: Mapping[str, bytes]) -> list[Library]:
        names = {name for name, content in members.items() if library.may_be_binary(name, content)}
        try:
            return library.of_wheel(wheel, names) if names else []
        except InputError as error:
            raise KilnError(f'"{self.step.name}": {error.cause}', _MEND_THE_BUILD) from None


def named_refs(step: BuildStep) -> list[list[str]]:
    """A step's `named_in` checks, each as its input's variable, the file and the ref."""
    return [[name, *extra.named_in] for name, extra in step.extras.items() if extra.named_in]


def shared_as(plan: Plan, context: Context) -> str | None:
    """How other machines would get this build's outputs, if they would."""
    if plan.release:
        return "a release"
    return None if isinstance(context.stores.own, DirectoryStore) else "a shared store"
