"""Holds a stored output to `named_in`, which a container checks, and which is in no key."""

from anyio import to_thread

from kiln.errors import KilnError
from kiln.execute.context import Context
from kiln.plan.steps import BuildStep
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
    async with context.fetcher.opened(step.source) as read:
        for variable, file, ref in due:
            if (
                ref not in (await to_thread.run_sync(read, file) or "")
                and ref.encode() not in added
            ):
                raise KilnError(
                    f'"{step.name}": the input {variable} is at {ref}, which {file} does not name',
                    "Give the input the ref that this source asks for.",
                )
