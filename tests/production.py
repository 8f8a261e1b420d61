"""The shipped production stacks, planned without a lock."""

from support import ROOT

from kiln.plan.planner import Request, make_plan
from kiln.stack.load import load
from kiln.stack.lock import Lock

OPTIONS = ["flashinfer-cubins", "gdrcopy", "lmcache", "mooncake", "nixl"]
BUILDS = [
    (stack, name, platform)
    for stack in ("release", "vllm")
    for name, variant in load(stack, ROOT).stack.variants.items()
    for platform in variant.platforms
]


def loaded(stack, variant, platform=None, use=()):
    """With every option on that the platform has, and these further arguments of --use."""
    options = [name for name in OPTIONS if (name, platform) != ("lmcache", "linux/arm64")]
    options = options if variant.startswith("cuda") else []
    return load(stack, ROOT, [*options, *use], variant, platform)


def plan(stack, variant, platform=None, use=(), gpu_archs=None):
    view = loaded(stack, variant, platform, use)
    return make_plan(view, Lock(), Request(variant, gpu_archs, platform), {})
