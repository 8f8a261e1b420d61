"""What another machine needs, beside the lock, to plan a build again. It names no host path."""

import base64
import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from kiln.masking import without_login
from kiln.plan import patches
from kiln.plan.revision import Clone, Revision
from kiln.stack.fields import GitUrl, Name
from kiln.stack.loaded import LoadedStack, Part
from kiln.stack.lock import Commit
from kiln.wheels.platform_pins import Elsewhere

# The folder of the checkouts, beside the stack, and the name of the one that holds the project.
SOURCES = "sources"
PROJECT = "project"
# Keys that have done their work once a variant is chosen. A timeout would be too short for a
# reproduction, which has no sccache.
_SETTLED = ("recipe", "variants", "backends", "platforms", "optional", "patches", "timeout")
_KEPT = ("format", "name", "indexes", "runtime", "checks")

PatchPath = Annotated[str, Field(pattern=r"^patches/[0-9]+/[^/\x00]*[^/\x00.]$")]


class Origin(BaseModel):
    """Where a checkout came from, as far as the build could tell."""

    url: GitUrl | None = None
    commit: Commit | None = None
    dirty: bool | None = None


class ResolvedStack(BaseModel):
    # A whole stack of one variant, with no `extends`, `recipe` or `when`.
    stack: dict[str, Any]
    # Each patch that it names, in base64.
    patches: dict[PatchPath, str] = {}
    checkouts: dict[Name, Origin] = {}
    # The version that the engine was given.
    version: Annotated[str, Field(pattern=r"^[0-9][0-9a-z.!]*$")] | None = None


def resolve(
    loaded: LoadedStack,
    gpu_archs: Sequence[str],
    revision: Revision,
    elsewhere: Elsewhere | None = None,
) -> ResolvedStack:
    whole, parts = loaded.root.plain(), list(loaded.parts())
    variant = whole["variants"][loaded.variant]
    variant |= {"gpu_archs": list(gpu_archs), "platforms": [loaded.platform]}
    variant |= {"pythons": [loaded.toolchain.python]} if loaded.pythons else {}
    stack = {key: whole[key] for key in _KEPT if whole.get(key)}
    stack["variants"] = {loaded.variant: variant}
    if loaded.stack.default_variant == loaded.variant:
        stack["default_variant"] = loaded.variant
    resolver = _Resolver(loaded, revision.clones, ResolvedStack(stack={}, version=revision.version))
    resolved = {part.name: resolver.part(part, {each.name for each in parts}) for part in parts}
    if files := loaded.stack.runtime.files:
        stack["runtime"] |= {"files": {target: resolver.file(target) for target in files}}
    engine, kernels = resolved.pop("engine", None), resolved.pop("kernels", None)
    stack["components"] = resolved
    if engine:
        stack["engine"] = engine | ({"kernels": kernels} if kernels else {})
        # This stack has one platform, so it could not work them out again.
        stack["engine"] |= {"other_platforms": elsewhere} if elsewhere else {}
    return resolver.made.model_copy(update={"stack": stack})


def public_url(remote: str) -> str | None:
    """A remote's address without its login. A folder has none."""
    address = re.sub("[?#].*", "", without_login(remote, literal=True))
    is_remote = re.fullmatch(r"[\w.-]+@[\w.-]+:\S+|(?i:https?|git|ssh)://[^\s/]+/\S*", address)
    return address if is_remote else None


class _Resolver:
    def __init__(self, loaded: LoadedStack, clones: Sequence[Clone], made: ResolvedStack) -> None:
        self.loaded = loaded
        self.clones = sorted(clones, key=lambda clone: -len(clone.folder.parts))
        self.made = made
        self.names = {self._clone_of(loaded.project).folder: PROJECT}

    def part(self, part: Part, present: set[str]) -> dict[str, Any]:
        plain = {key: value for key, value in part.node.plain().items() if key not in _SETTLED}
        plain["needs"] = [need for need in part.spec.needs if need in present]
        plain["patches"] = []
        for name, content in patches.read(part):
            plain["patches"].append(f"patches/{len(self.made.patches)}/{name}")
            self.made.patches[plain["patches"][-1]] = base64.b64encode(content).decode()
        if part.spec.source.wheel:
            plain.pop("inputs", None)
        places = [plain, *(plain.get("inputs") or {}).values()]
        for place, (spec, node) in zip(places, part.sources(), strict=True):
            if spec.source.path:
                folder = self.loaded.path_of(node.find("source", "path"))
                place["source"]["path"] = self._path(folder, part.name)
                if own := self._own_files(folder):
                    # Last, so that no other pattern lets them back in.
                    last = place["checkout"] if place.get("checkout") else place["source"]
                    listed = last.get("exclude") or []
                    last["exclude"] = [*([listed] if isinstance(listed, str) else listed), *own]
        return {k: v for k, v in plain.items() if v or k not in ("needs", "patches")}

    def file(self, target: str) -> str:
        """The source of an entry of `runtime.files`."""
        path = self.loaded.path_of(self.loaded.root.find("runtime", "files", target))
        if path.is_dir():
            return self._path(path, "files")
        return f"{self._path(path.parent, 'files')}/{path.name}"

    def _own_files(self, folder: Path) -> list[str]:
        """Patterns for the stack's files, which are never source."""
        inside = (file for file in self.loaded.own_files if file.is_relative_to(folder))
        return sorted(f"/{glob.escape(file.relative_to(folder).as_posix())}" for file in inside)

    def _path(self, folder: Path, user: str) -> str:
        clone = self._clone_of(folder)
        if clone.folder not in self.names:
            taken = user in self.names.values()
            self.names[clone.folder] = f"checkout-{len(self.names)}" if taken else user
        name = self.names[clone.folder]
        self.made.checkouts[name] = Origin(
            url=public_url(clone.url), commit=clone.commit, dirty=clone.dirty
        )
        return Path(SOURCES, name, folder.relative_to(clone.folder)).as_posix()

    def _clone_of(self, folder: Path) -> Clone:
        candidates = (*self.clones, Clone(self.loaded.project), Clone(folder))
        return next(clone for clone in candidates if folder.is_relative_to(clone.folder))
