"""What `dagger call reproduce` does."""

from dataclasses import replace
from pathlib import Path

import dagger

from kiln.builders.dagger import DaggerBuilder
from kiln.dagger_module.git import EngineGit
from kiln.dagger_module.inputs import ModuleInputs
from kiln.errors import InputError, KilnError
from kiln.execute.receipt import make_receipt
from kiln.plan.revision import PROJECT
from kiln.reproduce import original as originals
from kiln.reproduce.comparison import compare
from kiln.reproduce.original import OTHER_KILN_ADVICE
from kiln.reproduce.rebuild import rebuild, write_project


async def reproduce(
    inputs: ModuleInputs,
    image: str,
    receipt: dagger.File | None,
    platform: str | None,
    *,
    has_source: bool,
    trust: bool,
) -> str:
    if bool(image) == bool(receipt):
        raise InputError(
            "reproduce needs exactly one build to compare with", "Pass either --image or --receipt."
        )
    context = await inputs.context()
    if receipt:
        file = await receipt.export(str(context.work / ".original" / "receipt.json"))
        original = originals.of_file(Path(file), platform)
    else:
        original = await originals.of_image(image, context.registries, platform)
    assert isinstance(context.builder, DaggerBuilder)
    settings = replace(context.builder.settings, sccache={})
    builder = replace(context.builder, settings=settings if trust else settings.without_logins())
    fetcher = replace(context.fetcher, git=EngineGit(anonymous=True))
    context = replace(context, builder=builder, fetcher=fetcher)
    given = {PROJECT: await inputs.export()} if has_source else {}
    root, git = context.work / ".project", context.fetcher.git
    loaded = await write_project(original.receipt, root, given, git, context.progress.warn)
    results = await rebuild(original, loaded, context)
    comparison = await compare(original, results, make_receipt(results, {}, {}), context)
    if not comparison.identical:
        raise KilnError(
            f"it did not come out the same:\n{comparison}",
            f"Note that {comparison.other_kiln}. {OTHER_KILN_ADVICE}"
            if comparison.other_kiln
            else "kiln reproduce --out DIR keeps the new wheels.",
        )
    return str(comparison)
