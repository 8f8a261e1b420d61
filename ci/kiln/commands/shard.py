"""`build --shard`: compiles one share of a step into sccache, for the step's own build to find."""

import re
from dataclasses import replace

from kiln.commands.build import PostingReporter, build_request, open_job
from kiln.commands.environment import Environment
from kiln.commands.options import BuildOptions
from kiln.errors import InputError, MissingRequirementsError
from kiln.execute.build import build_shard
from kiln.plan.actions import sharded
from kiln.plan.steps import Plan, Shard
from kiln.report.profile import recording
from kiln.s3.location import S3Location
from kiln.stack.loaded import LoadedStack

MOST_SHARDS = 256


async def run_shard(env: Environment, loaded: LoadedStack, options: BuildOptions, text: str) -> str:
    """Compiles the shard that `text` names, as in 2/8, and returns what it did, in words."""
    shard = _parsed(text)
    _refuse_mistakes(options)
    if not options.sccache:
        env.say("warning: without --sccache, only this builder will find the shard's objects")
    with recording():
        async with open_job(env, loaded, options, build_request(env, loaded, options)) as job:

            async def replan(asked: MissingRequirementsError) -> Plan | None:
                again = await job.context.replan(asked) if job.context.replan else None
                return again and sharded(again, shard)

            plan, context = sharded(job.plan, shard), replace(job.context, replan=replan)
            output = await build_shard(plan, context, PostingReporter(replace(job, plan=plan)))
    title = f"Shard {text} of {plan.target}"
    if not output.is_new:
        return f"{title} has nothing to do: the step's compile is stored."
    counts = output.facts.sccache.values()
    hits, misses = (sum(each[outcome] for each in counts) for outcome in ("hits", "misses"))
    return f"{title} added {misses} to sccache's objects, and found {hits} there."


def _parsed(text: str) -> Shard:
    found = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= MOST_SHARDS:
        raise InputError(
            f'--shard "{text}" names no shard',
            f"Pass I/N, such as 2/8. I counts from 1 to N, and N is at most {MOST_SHARDS}.",
        )
    return Shard(int(found[1]), int(found[2]))


def _refuse_mistakes(options: BuildOptions) -> None:
    if not options.target:
        raise InputError("--shard needs a step", "Pass --target STEP, as in --target engine.")
    for name in ("push", "stage", "tag", "sbom", "sign", "attach_toolchain"):
        if getattr(options, name):
            flag = f"--{name.replace('_', '-')}"
            raise InputError(f"a shard makes no image for {flag}", f"Leave out {flag} or --shard.")
    if options.sccache and S3Location.parse(options.sccache).anonymous:
        raise InputError(
            "a shard cannot write to an anonymous sccache", "Leave ?anonymous out of --sccache."
        )
