"""Applies a lock to the parts of a stack, and notes each question that it asks of it."""

import re
from dataclasses import dataclass, field
from typing import Any

from packaging import tags
from packaging.utils import parse_wheel_filename

from kiln.plan.steps import Layer
from kiln.sources import tree
from kiln.sources.kinds import FolderSource, GitSource, PinnedSource, ReleaseSource
from kiln.stack.fields import PLATFORMS
from kiln.stack.load import LoadedStack, Part
from kiln.stack.lock import Lock, Want
from kiln.stack.model import Additions

_NEWEST_GLIBC = 45


@dataclass
class Pins:
    loaded: LoadedStack
    lock: Lock
    stand_ins: dict[str, str]
    asked: list[Want] = field(default_factory=list)

    def _ask(self, want: Want) -> Any:
        if want not in self.asked:
            self.asked.append(want)
        return self.lock.get(want)

    def image(self, name: str) -> str:
        """A stand-in is this machine's own, so it wins over the lock and is never written to it."""
        if name in self.stand_ins or "@" in name:
            return self.stand_ins.get(name, name)
        digest = self._ask(Want("images", name))
        return f"{name}@{digest}" if digest else name

    def layers(self, python: str, *additions: Additions) -> tuple[Layer, ...]:
        return tuple(
            Layer(python, each.packages, self._requirements(python, each), each.setup)
            for each in additions
            if each.packages or each.python_packages or each.setup
        )

    def _requirements(self, python: str, additions: Additions) -> str:
        wanted = additions.python_packages
        if not wanted:
            return ""
        pins = self._ask(Want("python", f"{python}: {', '.join(wanted)}", (python, *wanted)))
        if pins is None:
            return "\n".join(wanted)
        return "".join(
            " --hash=sha256:".join([name, *hashes]) + "\n" for name, hashes in sorted(pins.items())
        )

    def source(self, part: Part, python: str, platform: str) -> PinnedSource:
        source = part.spec.source
        if source.git:
            url, name = source.git, source.release
            if not re.match(r"[^/]*:", url):
                url = str((self.loaded.folder_of(part.node.find("source")) / url).resolve())
            commit = self._ask(Want("git", name, (url, source.ref or "HEAD")))
            return GitSource(name, url, commit or "")
        if source.sdist:
            files = self._ask(Want("sdists", source.sdist)) or {"": ""}
            return ReleaseSource("sdist", source.sdist, min(files), files[min(files)])
        if source.wheel:
            if not (files := self._ask(Want("wheels", source.wheel))):
                return ReleaseSource("wheel", source.wheel, "", "")
            if not (filename := _best_wheel(list(files), python, platform)):
                raise part.node.find("source").error(
                    f"{source.wheel} has no wheel for Python {python} on {platform}",
                    "Choose another version, or build it from an sdist or git source.",
                )
            return ReleaseSource("wheel", source.wheel, filename, files[filename])
        return FolderSource(str(source.path), self._tree(part), source.verbatim)

    def _tree(self, part: Part) -> tree.Tree:
        loaded = self.loaded
        # A comment in the stack must not rebuild the project that it lies in.
        skip = {loaded.lock_file, *loaded.files, *(f.with_suffix(".lock") for f in loaded.files)}
        found = tree.scan(
            loaded.source_folder(part), loaded.project, part.spec.source.exclude, skip
        )
        has_project = bool({"pyproject.toml", "setup.py"} & found.files.keys())
        expected, present = (
            ("CMakeLists.txt", "CMakeLists.txt" in found.files)
            if part.name == "kernels"
            else ("pyproject.toml or setup.py", has_project)
        )
        if not present and not part.spec.build:
            raise part.node.find("source").error(
                f'the source of "{part.name}" has no {expected}',
                "Correct the path, check its .gitignore, or give a `build` command.",
            )
        return found


def _best_wheel(filenames: list[str], python: str, platform: str) -> str | None:
    """Prefer native to pure, and the oldest glibc, as the image's is not known while planning."""
    machine = PLATFORMS[platform]
    glibcs = ["1", "2010", "2014", *(f"_2_{minor}" for minor in range(5, _NEWEST_GLIBC + 1))]
    platforms = [*(f"manylinux{glibc}_{machine}" for glibc in glibcs), f"linux_{machine}"]
    version = (3, int(python.partition(".")[2]))
    cpython = f"cp3{version[1]}"
    for tag in (
        *tags.cpython_tags(version, [cpython], platforms),
        *tags.compatible_tags(version, cpython, platforms),
    ):
        for filename in sorted(filenames):
            if tag in parse_wheel_filename(filename)[3]:
                return filename
    return None
