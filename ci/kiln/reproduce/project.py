"""Writes a receipt out as a project, and refuses one that reaches for anything outside it."""

import base64
import binascii
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import yaml
from anyio import to_thread

from kiln.binaries.region import printable
from kiln.errors import InputError, choices
from kiln.plan.resolved_stack import SOURCES, Origin, ResolvedStack, public_url
from kiln.receipt import Receipt
from kiln.reproduce import maker
from kiln.sources import tracked, tree
from kiln.sources.git import Git, HostGit
from kiln.sources.kinds import GitSource
from kiln.stack.load import DEFAULT_STACK, load
from kiln.stack.loaded import LoadedStack


class UnsafeReceiptError(InputError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"the receipt {printable(what)}",
            "Kiln takes nothing from this machine on a receipt's word, and has run nothing.",
        )


def resolved_stack_of(receipt: Receipt) -> ResolvedStack:
    if receipt.blueprint is None:
        raise InputError(
            "the receipt does not hold its stack, as an earlier kiln wrote it",
            f"Check out {printable(receipt.commit or 'its sources')}, build, and run kiln diff.",
        )
    return receipt.blueprint


async def write_project(
    receipt: Receipt, root: Path, given: Mapping[str, Path], git: Git, warn: Callable[[str], None]
) -> LoadedStack:
    """`given` names, for some of the checkouts, a folder to take them from."""
    resolved, root = resolved_stack_of(receipt), root.resolve()
    if other := maker.other_kiln(receipt):
        warn(f"{other}. {maker.ADVICE}")
    for name in given.keys() - resolved.checkouts.keys():
        raise InputError(
            f'--source: the build has no checkout "{name}"', choices(name, resolved.checkouts)
        )
    root.mkdir(parents=True, exist_ok=True)
    stack = yaml.safe_dump(
        maker.with_its_toolchain(resolved.stack, receipt), sort_keys=False, width=100
    )
    (root / DEFAULT_STACK).write_text(stack, encoding="utf-8")
    receipt.lock.write((root / DEFAULT_STACK).with_suffix(".lock"))
    for name, encoded in resolved.patches.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (root / name).write_bytes(base64.b64decode(encoded, validate=True))
        except binascii.Error:
            raise InputError("a patch in the receipt is damaged", "Fetch it again.") from None
    for name, origin in resolved.checkouts.items():
        await _fetch(name, origin, given.get(name), root / SOURCES / name, git, warn)
        tracked.save(root / SOURCES / name)
    loaded = load(DEFAULT_STACK, root, (), receipt.variant, receipt.platform)
    _require_contained(loaded, root)
    return loaded


async def _fetch(
    name: str,
    origin: Origin,
    folder: Path | None,
    target: Path,
    git: Git,
    warn: Callable[[str], None],
) -> None:
    advice = f"Pass --source {name}=DIR, with a clone or a copy of it."
    if folder and origin.commit and not origin.dirty and tracked.has_commits(folder.resolve()):
        await HostGit().checkout(GitSource(name, str(folder.resolve()), origin.commit), target)
    elif folder:
        files = await to_thread.run_sync(tree.scan, folder.resolve(), folder.resolve(), (), ())
        await to_thread.run_sync(files.copy_to, target)
    elif origin.url and origin.commit:
        if not public_url(origin.url):
            raise UnsafeReceiptError(f"names the repository {origin.url}, which is on this machine")
        if origin.dirty:
            warn(f'"{name}" had changes that its commit lacks. {advice}')
        try:
            await git.checkout(GitSource(name, origin.url, origin.commit), target)
        except InputError as error:
            raise InputError(error.cause, f"{advice} --trust lends git your logins.") from None
    else:
        raise InputError(f'the receipt does not say where the checkout "{name}" is from', advice)


def _require_contained(loaded: LoadedStack, root: Path) -> None:
    """Judges the stack as it was loaded, so that no `when` or alias can hide anything."""
    if loaded.files != (root / DEFAULT_STACK,) or "release" in loaded.root.entries:
        raise UnsafeReceiptError("names another stack, a recipe or a place to publish to")
    for part in loaded.parts():
        paths = [root / name for name in part.spec.patches]
        for spec, node in part.sources():
            if (url := spec.source.git) and not (public_url(url) and re.match(r"[^/]*:", url)):
                raise UnsafeReceiptError(f"names the repository {url}, which is on this machine")
            if (url := spec.source.url) and not url.startswith(("http:", "https:")):
                raise UnsafeReceiptError(f"names the archive {url}, which is on this machine")
            if spec.source.path:
                paths.append(loaded.path_of(node.find("source", "path")))
        for path in paths:
            if not path.resolve().is_relative_to(root):
                raise UnsafeReceiptError(f'names {path.resolve()} for "{part.name}"')
    for target in loaded.stack.runtime.files:
        path = loaded.path_of(loaded.root.find("runtime", "files", target))
        if not path.is_relative_to(root):
            raise UnsafeReceiptError(f"names {path} in runtime.files")
    # Planning reads requirements files, and would follow a link.
    for path in filter(Path.is_symlink, (root / SOURCES).rglob("*")):
        if path.exists() and not path.resolve().is_relative_to(root):
            raise UnsafeReceiptError(f"brings {path.relative_to(root)}, a link to {path.resolve()}")
