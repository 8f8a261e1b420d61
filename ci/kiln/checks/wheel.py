"""The checks of a step's output: its CPUs, GPU code, system requirements, size and secrets."""

import re
import tarfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.version import Version

from kiln.binaries.archs import best_for, gpu_of
from kiln.binaries.elf import printable
from kiln.binaries.library import Library, gpu_gaps, open_wheel
from kiln.checks.leaks import Secrets
from kiln.errors import KilnError, NoGpuCodeError, hints
from kiln.plan.steps import BuildStep, Plan
from kiln.report.text import size
from kiln.stack.fields import PLATFORMS
from kiln.wheels import linking, pins, tags
from kiln.wheels.metadata import WheelSummary

_MOST_SHOWN = 5


# How paths spell a CPU. A longer spelling comes before one that it starts with.
_CPU_NAME = re.compile(
    r"(?<![a-z0-9])(x86[_-]64|amd64|x64|aarch64|arm64|sbsa|ppc64le|s390x|i[36]86|x86|armv7l|armhf)"
    r"(?![a-z0-9])"
)
# In an image, a top-level Python package or a folder such as /opt/tool. A wheel is one package.
_PACKAGE = re.compile(r"/.*/(?:site|dist)-packages/[^/]+|/[^/]+/[^/]+|")


_NATIVE_FLAG = re.compile(r"(?:-march|-mcpu|target-cpu)=native\b")

# The folders that kiln makes for a build. Others under /build may be a project's own words.
_BUILD_PATH = r"/(?:build/(?:out|src|inputs|cmake|skbuild|compilers)|in/(?:needs|source))"
# In these files, which other builds read, any path under /build counts.
_BUILD_RECIPE = re.compile(r".*(\.(pc|cmake|la|pth|mk)|-config)")
# Documents, and the sources that a build generates with their origin in them.
_NEVER_USED = re.compile(r".*\.dist-info/.*|.*\.(md|rst|txt|html|log|map|c|cc|cpp|cxx|cu|hip|d)")
_COMMENT = re.compile(r"\s*(#(?![!a-z])|#line|//|/?\*)")
_LARGEST_TEXT = 1 << 20


def check_libraries(plan: Plan, step: BuildStep, libraries: Sequence[Library]) -> list[str]:
    """Check the libraries of a step's output, and return the warnings."""
    machine, subject = PLATFORMS[plan.platform], f'"{step.name}"'
    check_cpus(plan, {e.path: e.machine for e in libraries if e.machine}, f"{subject}: {{path}}")
    warnings = _check_gpu_code(plan, step, libraries)
    own = [each for each in libraries if each.machine == machine]
    if plan.checks.manylinux and not (step.prefix or step.image_only):
        _check_manylinux(subject, own, machine, plan.checks.manylinux)
    for each in [] if step.prebuilt or step.prefix else own:
        # auditwheel gives a library that it copies in a hash after its name.
        names = {re.sub(r"-[0-9a-f]{8}(?=\.)", "", name) for name in each.names}
        if any(tags.matches(name, step.external_libraries) for name in names):
            raise KilnError(
                f"{subject} bundles {each.path}, which its users must get from elsewhere",
                'Leave it out. If this wheel provides it, add "!PATTERN" to external_libraries.',
            )
    return warnings


def check_wheel(
    plan: Plan, step: BuildStep, name: str, size: int, about: WheelSummary, file: Callable[[], Path]
) -> None:
    """Check a finished wheel. `file` may download it, so it is called only to explain an error."""
    if step.image_only:
        return
    budget = plan.checks.wheel_size
    if budget and size > budget:
        with open_wheel(file()) as archive:
            paths = {member.filename: member.compress_size for member in archive.infolist()}
        raise over_budget(name, size, "wheel_size", budget, paths)
    if plan.checks.manylinux and "-linux_" in name:
        raise KilnError(
            f"{name} has no manylinux tag, which checks.manylinux asks for",
            f"It needs a library that not every Linux has: `{hints().inspect(step.name)}` lists "
            "them. Take it out of external_libraries to get a copy, or link it statically.",
        )
    is_guess = step.stamp and step.stamp.is_engine and not step.stamp.version
    if plan.release and is_guess and not any(Version(about.version).release):
        raise KilnError(
            f"a release needs a version, and {name} has its project's fall-back",
            f"Tag the commit, or pass {hints().option('--version')}.",
        )
    for text in about.requires if plan.release else ():
        if (requirement := pins.parse(text)) and requirement.url:
            raise KilnError(
                f'"{step.name}": a release cannot require a direct URL: {text}',
                "Require a version of it, or build it as a component.",
            )


def check_for_secrets(wheel: Path, secrets: Secrets, only: Collection[str] | None = None) -> None:
    if secrets.values:
        with open_wheel(wheel) as archive:
            for name in archive.namelist() if only is None else only:
                with archive.open(name) as stream:
                    secrets.refuse_in(stream, f"{name} of {wheel.name}")


def over_budget(
    subject: str, found: int, key: str, budget: int, paths: Mapping[str, int]
) -> KilnError:
    """The error for an exceeded size limit. It names the biggest of `paths`, and their folders."""
    folders = Counter[str]()
    for path, count in paths.items():
        folders[f"{path.rpartition('/')[0]}/"] += count
    lines = [f"{subject} is {size(found)}, over the {size(budget)} of checks.{key}"]
    for title, sizes in (("files", Counter(paths)), ("folders, by their own files", folders)):
        lines.append(f"  Its biggest {title}:")
        lines += [
            f"  {size(n):>10}  {printable(path)}" for path, n in sizes.most_common(_MOST_SHOWN)
        ]
    return KilnError("\n".join(lines), f"Make it smaller, or raise checks.{key}.")


def check_cpus(plan: Plan, cpus: Mapping[str, str], where: str) -> dict[str, str]:
    """Refuse a binary for another CPU, unless its package also has it for this platform.

    Vendors add stubs for cross-compiling and helpers for other CPUs. Such a file has a CPU's name
    in its path, and a twin for this platform, which a wrong download lacks.

    `cpus` maps each binary's path to its CPU. In `where`, {path} stands for that path. Returns the
    binaries that pass only because `checks.foreign_binaries` lists them.
    """
    machine = PLATFORMS[plan.platform]
    native = {_cpu_neutral_name(path) for path, cpu in cpus.items() if cpu == machine}
    excused = {}
    for path, cpu in cpus.items():
        if cpu == machine or (_CPU_NAME.search(path) and _cpu_neutral_name(path) in native):
            continue
        if not tags.matches(path, plan.checks.foreign_binaries):
            raise foreign(where.replace("{path}", path), cpu, plan.platform)
        excused[path] = cpu
    return excused


def foreign(subject: str, machine: str, platform: str) -> KilnError:
    return KilnError(
        f"{subject} is for {machine}, but the platform is {platform}",
        "Build or download it for this platform, or list it in checks.foreign_binaries.",
    )


def native_flags_in_env(step: BuildStep) -> list[str]:
    """The uses of -march=native in a step's `env`. The compiler launcher reports other uses."""
    found = (
        (name, _NATIVE_FLAG.search(value)) for name, value in step.env.items() if "FLAGS" in name
    )
    return [f"with {flag[0]} in {name}" for name, flag in found if flag and not step.prebuilt]


def check_native_cpu(step: BuildStep, compiles: Sequence[str], shared_as: str | None) -> list[str]:
    """Refuse to share code for the builder's own processor, which may crash on another.

    `shared_as` says how other machines would get the output. If none would, a warning is returned.
    """
    if step.native_cpu or not compiles:
        return []
    cause = f"compiles {compiles[0]}, so its code may run only on the builder's kind of processor"
    if shared_as:
        raise KilnError(
            f'"{step.name}" {cause}, and cannot go into {shared_as}',
            "Name a processor, as in -march=x86-64-v3. If every machine is alike, or the code is "
            "chosen at run time, give it `native_cpu: true`.",
        )
    return [f"it {cause}. If that is meant, give it `native_cpu: true`"]


def unmatched_patterns(step: BuildStep, libraries: Sequence[Library]) -> list[str]:
    """A warning for each pattern of the step that matches no library of its output.

    A toolchain's patterns are for all steps, so one of those counts only if it narrowly misses.
    """
    paths = {each.path for each in libraries}
    names = {name for each in libraries for name in (*each.names, *each.needed)}
    subjects = {
        "missing_gpu_archs": (paths, "no library's path"),
        "optional_libraries": (paths | names, "no library that it has or needs"),
        "external_libraries": (names, "the name of no library that it has or needs"),
    }
    uncovered = {_stem(n): n for n in sorted(names) if not tags.matches(n, step.external_libraries)}
    warnings = []
    for each in step.patterns:
        (candidates, what), text = subjects[each.key], each.text.removeprefix("!")
        if each.key == "missing_gpu_archs":
            is_met = not step.gpu_archs or any(fnmatchcase(path, text) for path in candidates)
        else:
            is_met = any(tags.matches(name, [text]) for name in candidates)
        if is_met:
            continue
        if not each.is_shared:
            warnings.append(each.unmatched(what))
        elif close := get_close_matches(_stem(text), uncovered, 1, 0.85):
            warnings.append(each.unmatched(f"nothing, though the step has {uncovered[close[0]]}"))
    return warnings


def build_paths(output: Path, libraries: Sequence[Library]) -> dict[str, str]:
    """Each file of a wheel or an install prefix's tar that names a folder of the build, and that.

    `libraries` are its libraries, with their linkage.
    """
    found = {}
    for each in libraries:
        if linkage := each.linkage:
            folders = (f for f in linkage.search_path if f"{f}/".startswith(linking.BUILD_FOLDERS))
            if path := next(folders, linkage.output_path):
                found[each.path] = path
    for name, content in _small_files(output):
        if b"\0" in content or not (b"/build/" in content or b"/in/" in content):
            continue
        folder = rf"{_BUILD_PATH}|/build/\w+" if _BUILD_RECIPE.fullmatch(name) else _BUILD_PATH
        pattern = re.compile(
            rf"(?:^|[\s\"'=:;,(\[!]|-[IL]|file://)((?:{folder})(?![\w.-])[\w./+-]*)"
        )
        lines = content.decode(errors="replace").splitlines()
        matches = (pattern.search(line) for line in lines if not _COMMENT.match(line))
        if match := next(filter(None, matches), None):
            found[printable(name)] = match[1]
    return found


def flaws(
    plan: Plan,
    step: BuildStep,
    libraries: Sequence[Library],
    unoptimised: Mapping[str, str],
    paths: Mapping[str, str],
) -> list[str]:
    """Warnings of files that load and work, but that their author cannot have meant.

    `unoptimised` maps the name that a library was linked under to a source of it that was compiled
    without optimisation. `paths` is what `build_paths` found.
    """
    warnings = []
    sources = {_stem(name): source for name, source in unoptimised.items()}
    slow = [(e.path, sources[_stem(e.path)]) for e in libraries if _stem(e.path) in sources]
    slow = [each for each in slow if ".so" in each[0]]
    # A developer's build may be unoptimised on purpose, but hardly by way of these variables.
    variables = [n for n in ("CFLAGS", "CXXFLAGS") if "-O" not in step.env.get(n, "-O")]
    if slow and (plan.release or variables):
        advice = (
            f"{variables[0]} in `env` can replace the build's default flags, so add -O2 to it"
            if variables
            else "Compile it with -O2, or choose the project's release build type"
        )
        warnings.append(
            f"{_first_of([path for path, _ in slow])} is not optimised: {slow[0][1]} was compiled "
            f"without optimisation. {advice}"
        )
    if changing := [each.path for each in libraries if each.changes_float_mode]:
        warnings.append(
            f"loading {_first_of(changing)} changes the floating-point mode of the whole process, "
            "as by flushing subnormal numbers to zero. Link it without -ffast-math, -Ofast or -mpc"
        )
    for name, path in sorted(paths.items())[:_MOST_SHOWN]:
        warnings.append(
            f"{name} names {path}, a path of the build that no user has. Make it relative, with "
            "$ORIGIN in a RUNPATH or ${pcfiledir} in a pkg-config file, or leave the file out"
        )
    if rest := sorted(paths)[_MOST_SHOWN:]:
        warnings.append(f"{_first_of(rest)} also names a path of the build")
    return warnings


def symbol_needed(library: Library, version: str, symbol: str) -> str:
    return f"{library.path} needs {version}" + (f" for {symbol}" if symbol else "")


def _cpu_neutral_name(path: str) -> tuple[str, str]:
    """A binary's package and file name, with any CPU's name replaced by a star."""
    neutral = _CPU_NAME.sub("*", path)
    package = _PACKAGE.match(neutral)
    return package[0] if package else "", neutral.rpartition("/")[2]


def _check_gpu_code(plan: Plan, step: BuildStep, libraries: Sequence[Library]) -> list[str]:
    """Check GPU code against the variant's GPU list. Returns a warning for each tolerated gap."""
    warnings = []
    if step.prebuilt:
        warnings = _check_prebuilt_gpu_code(step, libraries)
    elif gaps := list(gpu_gaps(libraries, step.gpu_archs, step.missing_gpu_archs)):
        raise _gpu_gap_error(
            step, gaps, "Add `force_gpu_archs: true`, make it follow $KILN_GPU_ARCHS"
        )
    compiled = [each.path for each in libraries if each.gpu_code]
    for pattern in step.gpu_libraries if plan.gpu_archs else ():
        if not any(fnmatchcase(path, pattern) for path in compiled):
            raise NoGpuCodeError(
                f'"{step.name}": no library that matches {pattern} holds GPU code',
                "Take a wheel that was built for this kind of GPU, or correct gpu_libraries."
                if step.prebuilt
                else "See in its log why it was built for the CPU, or correct gpu_libraries.",
            )
    return warnings


def _check_prebuilt_gpu_code(step: BuildStep, libraries: Sequence[Library]) -> list[str]:
    """Each GPU must load all of `gpu_libraries`, and at least one library of the wheel.

    The vendor was never given the GPU list, and ships optional libraries for only some GPUs.
    """

    def gaps(judged: Sequence[Library], archs: Sequence[str]) -> list[str]:
        return list(gpu_gaps(judged, archs, step.missing_gpu_archs, exact=False))

    held = [target for each in libraries for target in each.gpu_code]
    unserved = [a for a in step.gpu_archs if not best_for(gpu_of(a), held)]
    required = [e for e in libraries if any(fnmatchcase(e.path, p) for p in step.gpu_libraries)]
    if refused := gaps(required, step.gpu_archs) or gaps(libraries, unserved):
        raise _gpu_gap_error(step, refused, "Build it from source, take that GPU off the list")
    return gaps(libraries, step.gpu_archs)


def _gpu_gap_error(step: BuildStep, gaps: Sequence[str], remedy: str) -> KilnError:
    return KilnError(
        "\n".join(f'"{step.name}": {gap}' for gap in gaps),
        f"{remedy}, or declare the gap in its missing_gpu_archs.",
    )


def _check_manylinux(
    subject: str, libraries: Sequence[Library], machine: str, ceiling: str
) -> None:
    glibc = tuple(map(int, ceiling.split(".")))
    policy = [each for each in tags.policies(machine) if each.glibc <= glibc][-1]
    if excess := [symbol_needed(*need) for need in policy.exceeding(libraries)]:
        # auditwheel's table skips some versions, and then the one before applies.
        tag = f"manylinux_{'_'.join(map(str, policy.glibc))}"
        raise KilnError(
            "\n".join(f"{subject}: {need}, which {tag} lacks" for need in excess[:10]),
            "Build it on a toolchain with an older system, or raise checks.manylinux.",
        )


def _stem(library: str) -> str:
    """A library's name or pattern, less its folder, `lib`, hash, suffix and wildcards."""
    name = library.rpartition("/")[2].lower().strip("*").removeprefix("lib")
    return re.sub(r"(-[0-9a-f]{8})?[.*].*", "", name)


def _first_of(names: Sequence[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if names[1:] else "")


def _small_files(output: Path) -> Iterator[tuple[str, bytes]]:
    """The files that may be settings or scripts. A link's content is its target."""
    if output.suffix == ".whl":
        with open_wheel(output) as wheel:
            for file in wheel.infolist():
                if file.file_size <= _LARGEST_TEXT and not _NEVER_USED.fullmatch(file.filename):
                    yield file.filename, wheel.read(file)
        return
    with tarfile.open(output) as archive:
        for member in archive:
            if member.issym():
                yield f"/{member.name}", member.linkname.encode(errors="replace")
            elif member.size > _LARGEST_TEXT or _NEVER_USED.fullmatch(member.name):
                continue
            elif stream := archive.extractfile(member):
                yield f"/{member.name}", stream.read()
