"""Copies a directory of the engine into the function's own file system."""

import tempfile
from pathlib import Path

import dagger

from kiln import process
from kiln.dagger_module.volume_service import base_container
from kiln.errors import KilnError
from kiln.tasks import in_thread


async def export_tree(directory: dagger.Directory, target: Path) -> Path:
    """Sends it as one tar file, because Dagger's export of many files can deadlock.

    See https://github.com/dagger/dagger/issues/6355.
    """
    container = base_container().with_mounted_directory("/tree", directory)
    archive = container.with_exec(["tar", "-cf", "/tree.tar", "-C", "/tree", "."]).file("/tree.tar")
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        file = await archive.export(str(Path(folder, "tree.tar")))
        done = await in_thread(process.run, ["tar", "-xof", file, "-C", str(target)])
    if not done.ok:
        raise KilnError(
            f"the module cannot unpack its files: {done.complaint}",
            "Check the free space of the Dagger engine.",
        )
    return target
