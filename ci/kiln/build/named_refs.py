"""Holds a stored output to `named_in`, which a container checks, and which is in no key."""

import tarfile
import tempfile
import zipfile
from pathlib import Path

from anyio import to_thread

from kiln.build.context import Context
from kiln.errors import KilnError
from kiln.plan.steps import BuildStep
from kiln.sources.kinds import Download
from kiln.store.protocol import Record

# In a step's report: the checks that its container has passed.
PASSED = "named_in"


def checks_of(step: BuildStep) -> list[list[str]]:
    """Each as its input's variable, the file and the ref."""
    return [[name, *extra.named_in] for name, extra in step.extras.items() if extra.named_in]


async def recheck(step: BuildStep, record: Record, context: Context) -> None:
    """The source is fetched only for a check that the output's own build did not have."""
    due = [each for each in checks_of(step) if each not in record.report.get(PASSED, [])]
    if not due:
        return
    patches = (line for _, patch in step.patches for line in patch.splitlines())
    added = b"\n".join(line for line in patches if line.startswith(b"+"))
    with tempfile.TemporaryDirectory(dir=context.work) as folder:
        await context.fetcher.fetch(step.source, root := Path(folder, "source"))
        for variable, file, ref in due:
            if isinstance(step.source, Download):
                content = await to_thread.run_sync(_in_archive, root / step.source.filename, file)
            else:
                content = (root / file).read_bytes() if (root / file).is_file() else b""
            if ref.encode() not in content and ref.encode() not in added:
                raise KilnError(
                    f'"{step.name}": the input {variable} is at {ref}, which {file} does not name',
                    "Give the input the ref that this source asks for.",
                )


def _in_archive(archive: Path, file: str) -> bytes:
    def is_wanted(name: str) -> bool:
        return Path(file).parts in (Path(name).parts, Path(name).parts[1:])

    if not tarfile.is_tarfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            return b"".join(map(zipped.read, filter(is_wanted, zipped.namelist())))
    with tarfile.open(archive) as tar:
        found = (tar.extractfile(each) for each in tar if each.isfile() and is_wanted(each.name))
        return b"".join(stream.read() for stream in found if stream)
